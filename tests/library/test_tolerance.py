"""With `tolerance=`, cells stop early, and their means stay near the exact ones."""

import random

import pytest
import torch
from support import tiny
from support.tiny import close

import rikugan as rk
from rikugan.methods.causal.sweep import stopping

pytestmark = pytest.mark.filterwarnings("ignore::rikugan.RikuganWarning")
_chance = random.Random(1)
PROMPTS = [[5, *_chance.sample(range(3, 300), 3)] for _ in range(48)]
METRIC = rk.LogitDiff(7, 9)


@pytest.fixture(scope="module")
def weak():
    """Head 1 of each layer writes almost nothing."""
    model = tiny.llama()
    with torch.no_grad():
        for block in model.model.layers:
            block.self_attn.o_proj.weight[:, 12:24] *= 2**-8
    return rk.Prober(model, tiny.tokenizer())


def test_steady_cells_stop_and_the_others_take_every_example(weak, tmp_path):
    exact, found = (weak.causal.ablate("z").run(PROMPTS, METRIC, tolerance=x) for x in (None, 0.02))
    taken = ~found["score"].isnan()
    assert found["count"].tolist() == taken.sum(0).tolist() == [[48, 16, 48, 48]] * 3
    assert taken[:, 0, 1].nonzero()[:, 0].tolist() == sorted(found.metadata["order"][:16]) != list(range(16))
    close(found["score"][taken], exact["score"][taken])
    assert (found["mean_effect"] - exact["mean_effect"]).abs().max() <= 0.02
    assert (found["effect_high"] - found["effect_low"])[:, 1].max() <= 0.02
    assert found.metadata["notices"] == []
    found.save(tmp_path)
    assert "mean of 16 to 48 of 48 examples" in rk.ProbeResult.load(tmp_path).plot().axes[0].get_title()
    found.plot(example=found.metadata["order"][-1]).draw_without_rendering()


def test_once_every_cell_has_stopped_no_more_pairs_are_run(weak):
    def gap(ids):
        logits = weak.run(ids).logits(-1)
        return float(logits[7] - logits[9])

    ranked = sorted(PROMPTS, key=gap)
    pairs = [rk.Pair(clean, corrupt, 7, 9) for clean, corrupt in zip(ranked[24:], ranked, strict=False)]
    for method in (weak.causal.patch("z", heads=[1]), weak.causal.attribution_patch(heads=[1], confirm=1)):
        found = method.run(pairs, tolerance=0.01)
        taken = ~found["baseline"].isnan()
        assert (int(taken.sum()), found["count"].unique().tolist()) == (16, [16])
        gaps = (found["source_score"] - found["baseline"])[taken]
        close(found["normalized"], found["effect"][taken].mean(0) / gaps.mean())
        assert "mean of 16 of 24 examples" in found.plot().axes[0].get_title()
    assert weak.causal.path().sweep(pairs, tolerance=0.01)["count"][:, 1].tolist() == [16] * 3


def stopped(effects, tolerance):
    """[example, cell], with NaN for what the rule would never have measured."""
    seen, order = torch.full_like(effects, torch.nan), stopping.order_of(len(effects), tolerance)
    for places in stopping.rounds(len(effects), tolerance):
        so_far = seen[order[: places.start]]
        done = stopping.settled(so_far, None, tolerance, len(effects)) if places.start else torch.tensor(False)
        rows = order[places.start : places.stop]
        seen[rows] = effects[rows].masked_fill(done, torch.nan)
    return seen


@pytest.mark.parametrize("kind", ["normal", "skewed", "sorted", "rare"])
def test_means_stay_within_the_tolerance(kind):
    noise = torch.randn(200, 500, generator=torch.Generator().manual_seed(0))
    drawn = {"normal": noise, "skewed": noise.square(), "sorted": noise.sort(0).values, "rare": 30.0 * (noise > 1.7)}
    effects = drawn[kind] * torch.logspace(-3, -1.5, 500)
    seen = stopped(effects, 0.01)
    assert ((seen.nanmean(0) - effects.mean(0)).abs() > 0.01).sum() <= 1
    assert seen.isnan().float().mean() > 0.3 or kind == "rare"


@pytest.mark.parametrize("given", [0, -1, float("nan"), "0.1"])
def test_a_tolerance_is_a_number_above_zero(weak, given):
    with pytest.raises(rk.ArgumentError, match="tolerance"):
        weak.sweep(PROMPTS, [rk.Edit.skip(1)], METRIC, tolerance=given)


def test_the_command_says_how_many_pairs_each_cell_took(weak, rikugan, tmp_path):
    folder, file = tiny.save(tmp_path / "model", weak.model), tmp_path / "pairs.csv"
    file.write_text("clean,corrupt,answer,wrong\n" + "a b c,b a d, a, b\n" * 20)
    code, out, _ = rikugan("patch", folder, file, "--tolerance", 0.01, "--top", 1)
    heading, names, cell = out.splitlines()
    assert (code, names.split()[-1], cell.split()[-1], "nan" in heading) == (0, "count", "16", False)
