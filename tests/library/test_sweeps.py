"""Every fast path against a naive loop of whole runs, on every family."""

import math
import threading

import pytest
import torch
from PIL import ImageOps
from support import families, tiny
from support.tiny import close

import rikugan as rk
from rikugan.engine.sweep import sweeping
from rikugan.model.inputs.images import sample_image

CLEAN = [45, 117, 63, 42, 88, 123, 211, 60]
CORRUPT = [45, 117, 99, 42, 88, 140, 211, 60]
METRIC = rk.LogitDiff(2, 4)


@pytest.fixture(scope="module", params=families.ALL)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def model(name):
    return rk.Prober(*families.build(name))


@pytest.fixture(scope="module")
def prompts(name):
    if name in families.LANGUAGE:
        return CLEAN, CORRUPT
    images = sample_image(), ImageOps.invert(sample_image())
    return images if name == "vit" else tuple(rk.Prompt("what?", image) for image in images)


def naive(p, x, *edits):
    logits = p.run(x, edits).logits(-1)
    return logits[2] - logits[4]


def patch_of(source, site, positions=None, **selectors):
    return rk.Edit.set(site, source[site], positions, **selectors)


def test_a_sweep_of_every_site_equals_whole_runs(name, model, prompts):
    clean, corrupt = prompts
    source = model.run(clean, sites=["default", "mlp.hook_in", "ln_final.hook_normalized"])
    sites = [s for s in source.sites if s.startswith(("blocks.1.", "blocks.3.", "ln_final")) and "deepstack" not in s]
    length = source.n_positions
    variants = [
        [patch_of(source, site, [(3 + 2 * n) % (length - 1), length - 1][: 1 + n % 2])] for n, site in enumerate(sites)
    ]
    variants += [[], [rk.Edit.skip(2), *variants[0]], [rk.Edit.zero("blocks.0.hook_resid_pre", [0])]]
    found = model.sweep(corrupt, variants, METRIC)
    close(found["score"][0], torch.stack([naive(model, corrupt, *edits) for edits in variants]))
    assert found.metadata["engine"] == ("whole" if "qwen3_5" in name else "packed")


def test_head_patching_equals_whole_runs(name, model, prompts):
    (clean, corrupt), found = prompts, model.causal.patch("z", "head").run(prompts[1], prompts[0], METRIC)
    source = model.run(clean)
    for layer in range(4):
        site = f"blocks.{layer}.attn.hook_z"
        if site not in source:
            assert (found["score"][0, layer].isnan().all(), str(layer) in found.metadata["missing"]) == (True, True)
            continue
        close(found["score"][0, layer, 1], naive(model, corrupt, patch_of(source, site, heads=[1])))


def test_path_patching_equals_its_four_runs(name, model, prompts):
    if "qwen3_5" in name:
        with pytest.raises(rk.UnsupportedModelError, match="layers 0, 1, 2 have no attention heads"):
            model.causal.path()
        return
    base, donor = map(model.run, prompts)
    frozen = [patch_of(base, f"blocks.{layer}.attn.hook_z") for layer in range(4)]
    third = [*frozen, patch_of(donor, "blocks.1.attn.hook_z", heads=[1])]
    close(model.causal.path().sweep(*prompts, METRIC)["score"][0, 1, 1], naive(model, prompts[0], *third))
    arrived = model.run(prompts[0], third)
    for letter in "qkv":
        site = f"blocks.2.attn.hook_{letter}"
        head = arrived[site].shape[1] - 1
        found = model.causal.path(f"2.{model.shape.layers[2].n_heads - 1}.{letter}").sweep(*prompts, METRIC)
        close(found["score"][0, 1, 1], naive(model, prompts[0], patch_of(arrived, site, heads=[head])))
        assert found.labels["layer"] == ["0", "1"]


@pytest.mark.parametrize("kind", ["resid_pre", "attn_out", "mlp_out", "resid_post", "k", "pattern"])
def test_position_patching_equals_whole_runs(p, kind):
    source, found = p.run(CLEAN), p.causal.patch(kind, "position").run(CORRUPT, source=CLEAN, metric=METRIC)
    names = [f"blocks.{layer}.{found.metadata['site']}" for layer in range(3)]
    expected = [[naive(p, CORRUPT, patch_of(source, site, [at])) for at in range(8)] for site in names]
    close(found["score"][0], torch.tensor(expected))


def test_neurons_by_position_jointly_and_under_standing_edits(p):
    source, standing = p.run(CLEAN), rk.Edit.scale("blocks.1.attn.hook_v", 0.5, [0, 3])
    method = p.causal.patch("mlp_post", ("neuron", "position"), layers=[0, 1], neurons=[7, 3], joint=True)
    found = method.run(CORRUPT, CLEAN, METRIC, edits=standing)
    assert (found.axes["score"], found.labels["neuron"]) == (("example", "neuron", "position"), ["7", "3"])
    for at in range(8):
        edits = [patch_of(source, f"blocks.{layer}.mlp.hook_post", [at], neurons=[3]) for layer in (0, 1)]
        close(found["score"][0, 1, at], naive(p, CORRUPT, standing, *edits))
    close(found["baseline"][0], naive(p, CORRUPT, standing))


@pytest.mark.parametrize("by", ["its own code", "a hook on the last position"])
def test_a_model_that_minds_positions_outside_attention_is_run_whole(llama, by):
    block = llama.model.model.layers[1]
    plain = block.mlp.forward
    if by == "its own code":
        block.mlp.forward = lambda x: plain(x) + x.roll(1, 1) * (torch.arange(x.shape[1]) > 0)[:, None]
    else:
        block.register_forward_hook(lambda _, __, y: y.index_add(1, torch.tensor([y.shape[1] - 1]), y[:, -1:] / 2))
    source, found = llama.run(CLEAN), llama.causal.patch("resid_pre", "position", [0]).run(CORRUPT, CLEAN, METRIC)
    assert found.metadata["engine"] == "whole"
    close(found["score"][0, 0, 5], naive(llama, CORRUPT, patch_of(source, "blocks.0.hook_resid_pre", [5])))


def test_a_small_memory_budget_changes_only_the_batches(p, monkeypatch):
    sizes, run = [], sweeping.Pack.run
    monkeypatch.setattr(sweeping.Pack, "run", lambda pack: sizes.append(len(found := run(pack))) or found)
    roomy = p.causal.patch("z", "head").run(CORRUPT, CLEAN, METRIC)
    monkeypatch.setenv("RIKUGAN_MEMORY_MB", "0.15")
    close(p.causal.patch("z", "head").run(CORRUPT, CLEAN, METRIC)["score"], roomy["score"])
    assert sizes[0] == 13 > 3 * max(sizes[1:])


def test_cancelling_keeps_what_was_reported_and_leaves_no_hook(p):
    cancel, seen, before = threading.Event(), [], p.run(CLEAN).logits(-1)

    def report(state):
        seen.append(state.partial())
        cancel.set()

    with pytest.raises(rk.CancelledError):
        p.causal.patch("z", "head").run([CORRUPT] * 3, CLEAN, METRIC, progress=report, cancel=cancel)
    assert seen[-1]["score"].isnan().all((1, 2)).tolist() == [False, True, True]
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in p.model.modules())
    assert torch.equal(p.run(CLEAN).logits(-1), before)


def test_half_precision_and_offloaded_models_sweep_too(tmp_path):
    def sweep(p):
        found = p.causal.patch("z", "head").run(CORRUPT, CLEAN, METRIC)
        assert (found.metadata["engine"], found["score"].dtype) == ("packed", torch.float32)
        return found["score"]

    folder = tiny.save(tmp_path / "model")
    expected = sweep(rk.load(folder))
    close(sweep(rk.load(folder, dtype="bfloat16")), expected, 0.15)
    places = {
        "model.embed_tokens": "cpu",
        "model.rotary_emb": "cpu",
        "model.layers": "disk",
        "model.norm": "disk",
        "lm_head": "disk",
    }
    close(sweep(rk.load(folder, device_map=places, offload_folder=tmp_path / "offload")), expected)


@pytest.mark.parametrize(
    ("method", "edit"),
    [
        (lambda a: a.knockout([1, 2], over="head"), rk.Edit.set("x", -math.inf, slice(3, None), keys=[1, 2])),
        (lambda a: a.reweight(3.0, [1], [5, 7], over="head"), rk.Edit.add("x", math.log(3), [5, 7], keys=[1])),
        (lambda a: a.temperature(2.0, over="head"), rk.Edit.scale("x", 0.5)),
    ],
)
def test_attention_edits_equal_whole_runs(p, method, edit):
    found = method(p.attention).run(CLEAN, METRIC)
    close(found["score"][0, 1, 2], naive(p, CLEAN, edit.replace(site="blocks.1.attn.hook_attn_scores", heads=[2])))


def test_a_joint_knockout_leaves_no_way_round_through_the_tokens_between_its_keys(name, model, prompts):
    knockout = model.causal.knockout([2, 5] if name in families.LANGUAGE else "visual", joint=True)
    if "qwen3_5" in name:
        with pytest.warns(rk.RikuganWarning, match="Layers 0, 1, 2 have no scores to edit"):
            knockout.edits(prompts[0])
    elif name in ("llama", "gemma2", "idefics3", "mistral3"):
        found = knockout.run(list(prompts), METRIC)["score"]
        close(found, naive(model, prompts[0], *knockout.edits(prompts[0])).expand(2))


def test_reweighting_multiplies_a_weight_and_renormalises(p):
    site = "blocks.0.attn.hook_pattern"
    expected = p.run(CLEAN)[site][:, -1] * torch.tensor([1, 3, 1, 1, 1, 1, 1, 1])
    found = p.run(CLEAN, p.attention.reweight(3, [1], layers=[0]).edits(CLEAN))[site][:, -1]
    close(found, expected / expected.sum(-1, keepdim=True))


def test_joint_edits_are_one_experiment(p):
    vector = torch.randn(32, generator=torch.Generator().manual_seed(0))
    steered = p.causal.steer(vector, [0, 1], torch.tensor([0.0, 2.0]), joint=True).run(CLEAN, METRIC)
    edits = [rk.Edit.add(f"blocks.{layer}.hook_resid_post", 2 * vector, slice(1, None)) for layer in (0, 1)]
    close(steered["score"][0], torch.stack([naive(p, CLEAN), naive(p, CLEAN, *edits)]))
    knocked = p.causal.knockout(over="key", joint=True).run(CLEAN, METRIC)
    edits = [rk.Edit.set(f"blocks.{n}.attn.hook_attn_scores", -math.inf, slice(3, None), keys=[2]) for n in range(3)]
    close(knocked["score"][0, 2], naive(p, CLEAN, *edits))
    with pytest.raises(rk.EditError, match="no key to attend to"):
        p.causal.knockout([0], queries=[0]).run(CLEAN, METRIC)


def test_ablation_by_zero_mean_and_resampling(p):
    site, reference = "blocks.1.attn.hook_z", [CORRUPT, CORRUPT[::-1][:5]]
    values = [p.run(x)[site] for x in reference]
    mean = torch.cat(
        [(values[0][:1] + values[1][:1]) / 2, torch.cat([v[1:] for v in values]).mean(0).expand(7, -1, -1)]
    )
    for mode, value, given in (("zero", 0, None), ("mean", mean, reference), ("resample", values[0], [CORRUPT])):
        expected = naive(p, CLEAN, rk.Edit.set(site, value, heads=[2]))
        close(p.causal.ablate(mode=mode).run(CLEAN, METRIC, reference=given)["score"][0, 1, 2], expected)
        close(
            naive(p, CLEAN, *p.causal.ablate(site, "layer", mode=mode, heads=[2]).edits(CLEAN, reference=given)),
            expected,
        )


@pytest.mark.parametrize(
    ("site", "over"), [("z", "head"), ("resid_pre", "position"), ("mlp_post", "neuron"), ("scores", "head")]
)
def test_attribution_is_the_slope_of_patching_and_its_best_cells_are_confirmed(p, site, over):
    p = rk.Prober(p.model.double())
    found = p.causal.attribution_patch(site, over, confirm=3).run(CORRUPT, CLEAN, METRIC)
    name = f"blocks.1.{found.metadata['site']}"
    step = 1e-3 * (p.run(CLEAN)[name] - p.run(CORRUPT)[name]).nan_to_num(0)
    choice = {"positions": [2]} if over == "position" else {f"{over}s": [2]}
    up, down = (naive(p, CORRUPT, rk.Edit.add(name, sign * step, **choice)) for sign in (1, -1))
    assert float(found["effect"][0, 1, 2]) == pytest.approx(float(up - down) / 2e-3, rel=0.01, abs=1e-5)
    exact, confirmed = p.causal.patch(site, over).run(CORRUPT, CLEAN, METRIC), ~found["exact_mean_effect"].isnan()
    close(found["exact_mean_effect"][confirmed], exact["mean_effect"][confirmed])
    assert found["mean_effect"][confirmed].abs().min() == found["mean_effect"].abs().flatten().topk(3).values[-1]


@pytest.mark.parametrize("site", ["hook_resid_post", "hook_mlp_out", "attn.hook_z"])
def test_an_edit_that_mixes_positions_sees_them_all(p, site):
    mixing = rk.Edit.fn(f"blocks.2.{site}", lambda x: x.mean(0, keepdim=True).expand_as(x))
    early = rk.Edit.zero("blocks.0.attn.hook_z", [3], heads=[1])
    for found in (p.sweep(CLEAN, [[early, mixing]], METRIC), p.sweep(CLEAN, [early], METRIC, edits=mixing)):
        close(found["score"][0, 0], naive(p, CLEAN, early, mixing))


def test_a_vector_with_a_row_for_each_layer_is_not_taken_for_positions(p):
    rows = torch.randn(3, 32, generator=torch.Generator().manual_seed(0))
    expected = p.causal.steer(dict(enumerate(rows))).run(CLEAN[:4], METRIC)["score"]
    for vector in (rows, list(rows)):
        close(p.causal.steer(vector).run(CLEAN[:4], METRIC)["score"], expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.ablate().run(CLEAN, METRIC, mode="mean"), "no option mode="),
        (lambda c: c.patch().run(CORRUPT, CLEAN, METRIC, edit=[]), "Did you mean 'edits'"),
        (lambda c: c.patch("z", head=[1]), "Did you mean 'heads'"),
        (lambda c: c.knockout([1], positions=[2]), "no option positions="),
        (lambda c: c.attribution_patch(joint=True), "count an effect again"),
        (lambda c: c.patch(positions=[8]).run(CORRUPT, CLEAN, rk.LogProb((7, 9))), "no position 8"),
        (lambda c: c.steer(torch.ones(2, 32)), r"shape \[2, 32\]"),
        (lambda c: c.steer({0: torch.ones(7, 32)}), r"shape \[1, 7, 32\]"),
    ],
)
def test_mistakes_are_named(llama, call, message):
    with pytest.raises(rk.ArgumentError, match=message):
        call(llama.causal)
