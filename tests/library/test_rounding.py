"""In half precision, effects that rounding could explain are marked as such."""

import warnings

import pytest
import torch
from support import families, tiny
from support.tiny import IDS

import rikugan as rk
from rikugan.model.inputs.images import sample_image

PAIRS = [rk.Pair(IDS, IDS[::-1], 7, 9), rk.Pair(IDS, [*IDS[1:], 4], 7, 9)]
WEAK = 1


def prober(dtype):
    """Head 1 of each layer writes almost nothing. Every precision gets the very same weights."""
    model = tiny.llama()
    with torch.no_grad():
        for block in model.model.layers:
            block.self_attn.o_proj.weight[:, 12 * WEAK : 12 * (WEAK + 1)] *= 2**-10
    return rk.Prober(model.bfloat16().to(dtype), tiny.tokenizer())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("method", ["patch", "path", "ablate"])
def test_what_rounding_makes_is_marked_and_what_stands_out_is_true(dtype, method):
    def run(p):
        return p.causal.path().sweep(PAIRS) if method == "path" else getattr(p.causal, method)("z").run(PAIRS)

    exact, found = run(prober(torch.float32)), run(prober(dtype))
    marked, error = found["within_rounding"], (found["mean_effect"] - exact["mean_effect"]).abs()
    assert marked[:, WEAK].all()
    assert not marked.flatten()[exact["mean_effect"].abs().argmax()]
    assert (error < found["mean_effect"].abs() / 2)[~marked].all()
    assert not (found["significant"] & marked).any()
    assert "within_rounding" not in exact.tensors


def test_the_limit_is_measured_and_not_read_off_the_dtype():
    """A model that carries a large constant in its stream, as many do, loses more of the rest to rounding."""
    plain, loud = tiny.gpt2(), tiny.gpt2()
    with torch.no_grad():
        loud.transformer.wpe.weight += 30  # every layer norm takes this out again
    limits = [
        rk.Prober(model.half(), tiny.tokenizer()).causal.patch("z").run(PAIRS)["rounding"].mean()
        for model in (plain, loud)
    ]
    assert limits[1] > 5 * limits[0] > 0


def test_an_estimate_has_a_limit_of_its_own_and_confirmed_cells_have_theirs():
    exact, found = (prober(x).causal.attribution_patch().run(PAIRS) for x in (torch.float32, torch.bfloat16))
    assert ((found["effect"] - exact["effect"]).abs() <= found["rounding"]).float().mean() > 0.8
    assert found["rounding"][:, :, WEAK].max() < found["rounding"].max() / 100
    assert found["exact_within_rounding"].shape == found["mean_effect"].shape


def test_a_notice_and_the_figure_say_when_the_largest_effects_are_rounding():
    p = prober(torch.bfloat16)
    with pytest.warns(rk.RikuganWarning, match="Rounding in bfloat16 could explain"):
        found = p.causal.patch("z", heads=[WEAK]).run(PAIRS)
    assert all(cell["within_rounding"] for cell in [*found.top(3), *found.top(3, example=1)])
    for figure in (found.plot(), found.plot(example=1), p.causal.patch("z", "layer", heads=[WEAK]).run(PAIRS).plot()):
        figure.draw_without_rendering()
        assert "within the rounding of bfloat16" in figure.axes[0].get_xlabel()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert not p.sweep(IDS, [rk.Edit.skip(0)], rk.LogitDiff(7, 9))["within_rounding"].any()


def test_every_kind_of_sweep_measures_its_rounding():
    p, (short, long) = prober(torch.bfloat16), (rk.Prompt.marked(f"x[[name:{x}]]y") for x in ("q", "klm"))
    results = [
        p.causal.knockout([1], joint=True).run(PAIRS),
        p.causal.steer(torch.ones(32)).run(IDS, rk.KL()),
        p.causal.patch("resid_pre", "span").run(long, short, rk.LogitDiff("ab", "cde")),
        p.causal.attribution_patch("mlp_out", "position", align="end").run(long, short, rk.LogProb("ab")),
        p.causal.path("2.1.q").sweep(PAIRS),
    ]
    for name in ("vit", "llava"):
        model, processor = families.build(name)
        x = sample_image() if name == "vit" else rk.Prompt("what?", sample_image())
        results.append(rk.Prober(model.bfloat16(), processor).causal.regions(2).run(x))
    for found in results:
        assert torch.equal(found["rounding"].isnan(), found["effect"].isnan())
        assert found["rounding"].nan_to_num().max() > 0
        found.plot().draw_without_rendering()


def test_the_command_marks_them(rikugan, tmp_path):
    folder, file = tiny.save(tmp_path / "model", prober(torch.float32).model), tmp_path / "pairs.csv"
    file.write_text("clean,corrupt,answer,wrong\na b c,b a d, a, b\n")
    code, out, _ = rikugan("patch", folder, file, "--dtype", "bfloat16", "--top", 12)
    weak = [line for line in out.splitlines() if line.split()[:1] in (["0"], ["1"], ["2"]) and line.split()[1] == "1"]
    assert (code, len(weak)) == (0, 3)
    assert all(line.endswith("within rounding") for line in weak)
