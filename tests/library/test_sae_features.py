import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import families, tiny

import rikugan as rk
from rikugan.methods.sae import codes
from rikugan.methods.sae.dictionary import Dictionary

pytestmark = pytest.mark.filterwarnings("ignore:This dictionary fits poorly")
SITE, MLP_IN, MLP_OUT = "blocks.1.hook_resid_post", "blocks.1.mlp.hook_in", "blocks.1.hook_mlp_out"


@pytest.fixture(scope="module")
def model():
    return rk.Prober(tiny.llama(), tiny.tokenizer())


def random(kind="topk", site=SITE, width=32, **fields):
    torch.manual_seed(0)
    sizes = {"W_enc": (width, 24), "W_dec": (24, width), "b_enc": (24,), "b_dec": (width,), "b_in": (width,)}
    sizes |= {"threshold": (24,)} if kind in codes.THRESHOLDED else {}
    sizes |= {"b_gate": (24,), "r_mag": (24,)} if kind == "gated" else {}
    sizes |= {"W_skip": (width, width)} if "target" in fields else {}
    tensors = {name: 0.2 * torch.randn(size) for name, size in sizes.items()}
    return Dictionary(kind, site, tensors, 6 if kind in codes.COMPETING else None, **fields)


def bound(p, dictionary, tmp_path):
    dictionary.write(tmp_path / "a.sae")
    return p.sae.load(tmp_path / "a.sae", corpus=rk.Corpus([tiny.IDS]))


TRANSCODER = random(site=MLP_IN, target=MLP_OUT)
CASES = {kind: random(kind) for kind in codes.KINDS} | {name: random(normalize=name) for name in codes.NORMALIZATIONS}
CASES |= {"heads": random("jumprelu", "blocks.1.attn.hook_z", 48), "transcoder": TRANSCODER}


def expected_site(dictionary, rec, at):
    """With the strongest feature ablated, 3 clamped and 5 steered, by the definition."""
    x, y = rec[dictionary.site].flatten(1).float(), rec[dictionary.output_site].flatten(1).float()
    z = dictionary.encode(x)
    strongest, edited = 6 + int(z[at, 6:].abs().sum(0).argmax()), z.clone()
    edited[at, strongest], edited[at, 3] = 0, 4.0
    edited[at, 5] += 2.0
    edit = dictionary.edit(strongest, clamp={3: 4.0}, steer={5: 2.0}, positions=at)
    return edit, y + dictionary.decode(edited, x) - dictionary.decode(z, x)


@pytest.mark.parametrize("name", CASES)
def test_an_edit_keeps_the_error_term(model, name):
    dictionary = CASES[name]
    edit, expected = expected_site(dictionary, model.run(tiny.IDS), [2, 5, 6])
    as_json = rk.Edit.from_dict(json.loads(json.dumps(edit.to_dict())))
    tiny.close(model.run(tiny.IDS, edits=[as_json])[dictionary.output_site].flatten(1), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["topk", "transcoder"])
def test_no_change_is_exact_and_half_precision_rounds_once(name, dtype):
    p, dictionary = rk.Prober(tiny.llama().to(dtype)), CASES[name]
    plain = p.run(tiny.IDS, sites=["default", MLP_IN])
    silent = (dictionary.encode(plain[dictionary.site])[4] == 0).nonzero()[:, 0]
    unchanged = p.run(tiny.IDS, edits=[dictionary.edit(silent, steer={2: 0.0}, positions=[4])])
    assert torch.equal(unchanged.logits(-1), plain.logits(-1))
    edit, expected = expected_site(dictionary, plain, [2, 5])
    found = p.run(tiny.IDS, edits=[edit])[dictionary.output_site].float()
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0.51 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("name", ["gated", "transcoder"])
def test_edits_hold_in_generation_branches_batches_sweeps_and_files(model, name, tmp_path):
    dictionary = CASES[name]
    edit, site = dictionary.edit(range(6, 20), clamp={3: 9.0}), dictionary.output_site
    written = model.generate(tiny.IDS, 6, edits=[edit])
    assert written.token_ids != model.generate(tiny.IDS, 6).token_ids
    whole = model.run(written.token_ids[:-1], edits=[edit])
    tiny.close(written[site], whole[site])
    written.save(tmp_path / "a.rikugan")
    assert model.branch(model.attach(rk.Recording.load(tmp_path / "a.rikugan")), at=11).token_ids == written.token_ids

    both = model.collect([tiny.IDS[::-1], tiny.IDS[:5]], site, edits=[edit])
    tiny.close(both[site][both["example"] == 1], whole[site][:5])
    variants = [dictionary.edit(clamp={feature: 5.0}, positions=[feature, 8]) for feature in range(1, 5)]
    variants.append(rk.Edit.zero("blocks.0.hook_attn_out", [3]))
    expected = torch.stack([model.run(tiny.IDS, edits=[variant]).logits(-1)[7] for variant in variants])
    tiny.close(model.sweep(tiny.IDS, variants, rk.Logit(7))["score"][0], expected)


def test_an_edit_carries_only_what_it_needs():
    def shapes(edit):
        return {name: list(tensor.shape) for name, tensor in edit.tensors.items()}

    assert shapes(CASES["topk"].edit(steer={1: 2.0, 2: 1.0})) == {"push": [32]}
    assert shapes(CASES["jumprelu"].edit([1, 2]))["W_enc"] == [32, 2]
    assert shapes(TRANSCODER.edit(1)).keys() == {"W_enc", "b_enc", "b_in", "targets", "directions"}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d, p: d.edit(), "Say what to change"),
        (lambda d, p: d.edit(24), "no feature 24"),
        (lambda d, p: d.edit(3, clamp={3: 1.0}), "named twice"),
        (lambda d, p: d.edit(steer=3), "maps each feature"),
        (lambda d, p: d.edit(steer={3: float("nan")}), "finite"),
        (lambda d, p: d.encode(torch.ones(4, 31)), "reads 32 values"),
        (lambda d, p: d.decode(torch.ones(4, 23)), "24 features"),
        (lambda d, p: d.decode(torch.ones(4, 24)), r"decode\(codes, acts\)"),
        (lambda d, p: p.run(tiny.IDS, edits=[random(width=16).edit(1)]), "read 16 values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_named(model, call, message):
    with pytest.raises(rk.RikuganError, match=message):
        call(TRANSCODER, model)


def test_run_gives_the_features_of_each_token(model, tmp_path):
    sae = bound(model, CASES["abstopk"], tmp_path)
    found, x = sae.run("a b c", top_k=8), model.run("a b c")[SITE]
    tiny.close(found["codes"], z := sae.encode(x))
    assert found["top_features"][:, 0].tolist() == z.abs().argmax(1).tolist()
    assert (found["top_features"][:, 6:] == -1).all()
    assert found.labels["pos"] == list(model.run("a b c").tokens)
    tiny.close(found["error"], (x - sae.decode(z)).norm(dim=1) / x.norm(dim=1))
    assert not sae.run("a b c", edits=[rk.Edit.zero(SITE)])["codes"].diff(dim=0).any()
    found.save(tmp_path / "result")
    assert model.describe()["capabilities"]["sae.transcoder"]["available"]


def test_special_tokens_stay_out_of_a_profile_and_colours_stay_readable(tmp_path):
    model = tiny.llama()
    model.model.embed_tokens.weight.data[[1, 77]] *= torch.tensor([[1e5], [1e4]], device=tiny.DEVICE)
    p, windows = rk.Prober(model, tiny.tokenizer()), [[1, 5, 6, 7, 1, 8, 9], [1, *tiny.IDS, 1, 20]]
    sae = bound(p, CASES["relu"], tmp_path)
    found, collected = sae.profile(rk.Corpus(windows)), p.collect(windows, SITE)
    ids = torch.tensor([*windows[0], *windows[1]])
    z = sae.encode(collected[SITE])[ids != 1]
    tiny.close(found["density"], (z > 0).float().mean(0))
    tiny.close(found["max"], z.amax(0))
    tiny.close(found["mean"].nan_to_num(), (z.sum(0) / (z > 0).sum(0)).nan_to_num())
    assert found["max_token"].tolist() == ids[ids != 1][z.argmax(0)].where(z.any(0), -1).tolist()
    assert sum(bar.get_height() for bar in found.plot().axes[0].patches) == z.any(0).sum()

    result = sae.run([*windows[1], *range(30, 50), 77])
    assert result["codes"][-1].max() > 30 * z.max()
    assert 0.2 * z.max() < result.plot().axes[0].images[0].get_clim()[1] < 5 * z.max()


@pytest.mark.parametrize(
    ("family", "site", "width"),
    [("gpt2", SITE, 32), ("gemma2", "blocks.1.mlp.hook_post", 48), ("llama", "blocks.1.attn.hook_z", 48)],
)
def test_promoted_tokens_are_the_direct_path_to_the_logits(family, site, width, tmp_path):
    p = rk.Prober(*families.build(family)) if family == "gemma2" else rk.Prober(getattr(tiny, family)())
    sae = bound(p, random(site=site, width=width), tmp_path)
    found, direction = sae.profile(rk.Corpus([tiny.IDS]), features=[9, 2], top_k=5), sae.direction(2).to(tiny.DEVICE)
    with torch.no_grad():
        if family == "gpt2":
            direction = (direction - direction.mean()) * p.model.transformer.ln_f.weight
        elif family == "llama":
            direction = p.model.model.layers[1].self_attn.o_proj.weight @ direction * p.model.model.norm.weight
        else:
            block = p.model.model.layers[1]
            direction = block.mlp.down_proj.weight @ direction * (1 + block.post_feedforward_layernorm.weight)
            direction = direction * (1 + p.model.model.norm.weight)
        logits = p.model.lm_head.weight @ direction
    best = (logits - logits.mean()).topk(5)
    assert found["promoted_ids"][1].tolist() == best.indices.tolist()
    assert found["suppressed_ids"][1, 0] == logits.argmin().item()
    tiny.close(found["promoted_logits"][1], best.values, 1e-3)


def test_a_site_with_no_path_promotes_nothing(model, tmp_path):
    found = bound(model, replace(CASES["relu"], site=MLP_IN), tmp_path).profile(["a b"])
    assert "promoted_ids" not in found.tensors
    assert "no linear path" in found.metadata["no_promotion"]


def test_a_scale_is_refused_where_normalising_would_undo_it_and_measuring_reports(model):
    folder, texts, told = Path(__file__).parents[1] / "data" / "sae" / "saelens-layer-norm", [[5, 17, 3, 42]] * 2, []
    with pytest.raises(rk.ArgumentError, match="scale= doesn't apply"):
        model.sae.load(folder, scale=2.0)
    model.sae.load(folder, corpus=texts, progress=False).measure(texts, progress=told.append)
    assert told[-1][:2] == (2, 2)
