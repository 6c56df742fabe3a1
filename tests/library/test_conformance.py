"""One suite for every family, against transformers' own eager outputs. RIKUGAN_TEST_DEVICE=cuda runs it on a GPU."""

import pytest
import torch
from support import families
from support.tiny import DEVICE, close, same_everywhere

import rikugan as rk
from rikugan.model.inputs.images import sample_image
from rikugan.model.specs import families as table
from rikugan.views import connections
from rikugan.views.export import replay
from rikugan.views.inspector import inspect
from rikugan.views.schema import Unit

IDS = [45, 117, 63, 42, 88, 123, 211, 60, 31, 99, 140, 77]
ONE_OF_EACH_KIND = ("gpt2", "gpt_neox", "llama", "gemma2", "gpt_oss", "qwen3_5_text", "llava", "qwen3_vl", "vit")


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=[pytest.mark.slow] * (name not in ONE_OF_EACH_KIND))
        for name in (*families.ALL, *families.MIXED, *families.BLOCKS)
    ],
)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def p(name):
    return rk.Prober(*families.build(name))


@pytest.fixture
def x(name):
    return sample_image() if name == "vit" else rk.Prompt("what?", sample_image()) if name in families.VISION else IDS


@pytest.fixture
def writes(name):
    return name != "vit"


def model_inputs(rec):
    ids = {} if rec.shape.task == "classify" else {"input_ids": torch.tensor([rec.token_ids[: rec.prompt_length]])}
    given = ids | ({} if rec.recipe.media is None else rec.recipe.media.inputs)
    return {name: tensor.to(DEVICE) for name, tensor in given.items()}


def test_every_row_of_the_table_is_tested():
    assert {
        table.listed(name.partition(",")[0]).name for name in (*families.ALL, *families.MIXED, *families.BLOCKS)
    } == {spec.name for spec in table.FAMILIES if not spec.skipped}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_self_check_passes(name, dtype):
    model, processor = families.build(name)
    report = rk.Prober(model.to(dtype), processor).check()
    assert report.ok, report


def test_sites_equal_the_eager_models_own_outputs(name, p, x):
    rec = p.run(x)
    with torch.no_grad():
        eager = families.build(name, "eager")[0](**model_inputs(rec), output_attentions=True, output_hidden_states=True)
    close(rec.logits(), eager.logits[0], 3e-4)
    patterns = [rec[site] for site in rec.sites if site.endswith("hook_pattern")]
    unpatterned = name in ("deepseek_v4", "mamba", "mamba2")
    eager_patterns = [] if unpatterned else [found for found in eager.attentions if found is not None]
    for ours, theirs in zip(patterns, eager_patterns, strict=True):
        close(ours, theirs[0])
    if name == "mamba":  # its hidden states begin after the first block
        eager.hidden_states = (p.model.get_input_embeddings()(model_inputs(rec)["input_ids"]), *eager.hidden_states)
    for layer in range(4):
        if layer == 0 or f"blocks.{layer - 1}.hook_deepstack" not in rec:
            close(rec[f"blocks.{layer}.hook_resid_pre"], eager.hidden_states[layer][0].flatten(1), 3e-4)


def test_generation_equals_transformers_and_one_uncached_run_and_branches_repeat_it(p, x, writes):
    if not writes:
        with pytest.raises(rk.ArgumentError, match="classifier"):
            p.generate(x)
        return
    rec = p.generate(x, max_tokens=7)
    theirs = p.model.generate(**model_inputs(rec), max_new_tokens=7, do_sample=False)
    assert rec.token_ids == theirs[0].tolist()
    p.run(
        rk.Prompt("other", sample_image().resize((30, 90))) if rec.layout.visual else IDS[:3]
    )  # must leave no state behind
    edit = rk.Edit.scale(f"blocks.1.{p.shape.layers[1].outputs[-1]}", 1.0, [rec.prompt_length - 2])
    for edits in ([], [edit]):
        branch = p.branch(rec, rec.prompt_length + 3, edits)
        assert branch.token_ids == rec.token_ids
        same_everywhere(branch, rec, 5e-4)
    if not rec.layout.visual:
        same_everywhere(rec, p.run(rec.token_ids[:-1]), 5e-4)


def test_every_site_takes_an_edit_and_has_a_true_gradient(p, x):
    base = p.run(x)
    names = list({name.split(".", 2)[-1]: name for name in base.sites}.values())
    slopes = p.grad(x, lambda logits: logits[-1, 3] - logits[-1, 4], names)
    for site in names:
        at = "text" if site == "hook_embed" else None
        edited = p.run(x, [rk.Edit.scale(site, 0.5, at)])
        close(edited.read(site, at), base.read(site, at) * 0.5)
        up, down = (p.run(x, [rk.Edit.scale(site, factor, at)]).logits(-1) for factor in (1.001, 0.999))
        expected = float((up[3] - up[4]) - (down[3] - down[4])) / 0.002
        assert float((slopes[site] * base[site].nan_to_num(neginf=0)).sum()) == pytest.approx(
            expected, rel=0.05, abs=6e-3
        ), site


def test_a_batch_equals_solo_runs(p, x, name):
    inputs = [x, sample_image().rotate(90)] if name == "vit" else [x, IDS[:2], IDS[:7]]
    site = "blocks.3.hook_resid_post"
    close(p.collect(inputs, site)[site], torch.cat([rec[site] for rec in p.run(inputs)]), 3e-4)


def test_it_saves_reruns_and_shows(p, x, tmp_path):
    rec = p.run(x)
    rec.save(tmp_path / "a.rikugan")
    loaded = rk.Recording.load(tmp_path / "a.rikugan")
    assert (loaded.layout, loaded.tokens) == (rec.layout, rec.tokens)
    edits = [rk.Edit.skip(2)]
    same_everywhere(p.rerun(loaded, edits), p.run(x, edits), 0)
    assert ("mlp/3" in replay.build(rec, 10**8).arrays) == p.shape.layers[3].has_mlp


def test_weights_and_connections_add_up(name, p, x):
    rec, w, layer = p.run(x), p.weights(3), p.shape.layers[3]
    if name.startswith("mamba"):
        close(torch.einsum("phd,hdm->pm", rec["blocks.3.attn.hook_z"], w.W_O), rec["blocks.3.hook_attn_out"])
        return
    norm, stream = p.binding.parts.blocks[3].attn_norm, rec["blocks.3.hook_resid_pre"]
    normed = norm.module(stream[None].to(DEVICE))[0].detach().cpu() if norm else stream
    latent = name.startswith("deepseek")  # no one matrix gives its Q, K or V
    if "W_V" in w or not (name in families.MIXED or latent):
        values, v_norm = torch.einsum("pm,hmd->phd", normed, w.W_V) + w.get("b_V", 0), p.binding.parts.blocks[3].v_norm
        close(v_norm.module(values) if v_norm else values, rec["blocks.3.attn.hook_v"], 3e-4)
    assert latent or w.W_Q.shape == (layer.n_heads, p.shape.d_model, layer.d_head)
    paths = connections._Paths(rec, 3)
    heads = sum(paths.written_by(Unit(kind="head", layer=3, index=head), 5) for head in range(layer.n_heads))
    bias = w.get("b_O", heads * 0).to(heads)
    close(heads + paths.after(3, "attn.hook_z", 5)(bias), rec["blocks.3.hook_attn_out"][5], 1e-3)
    if name != "deepseek_v4":
        keys = rec["blocks.3.attn.hook_pattern"][1, 5].nonzero().flatten().tolist()
        edges = sum(paths.written_by(Unit(kind="edge", layer=3, index=1, key=key), 5) for key in keys)
        close(edges, paths.written_by(Unit(kind="head", layer=3, index=1), 5), 1e-3)
    if layer.d_mlp:
        pre = "in" if w.W_gate is None else "gate"
        close(rec["blocks.3.mlp.hook_in"] @ w[f"W_{pre}"] + w.get(f"b_{pre}", 0), rec["blocks.3.mlp.hook_pre"], 3e-4)
        neurons = sum(paths.written_by(Unit(kind="neuron", layer=3, index=index), 5) for index in range(layer.d_mlp))
        close(neurons.cpu() + w.get("b_out", 0), rec["blocks.3.hook_mlp_out"][5], 1e-3)
    assert inspect(rec, Unit(kind="layer", layer=0)).connections.upstream or name == "nemotron_h"
    assert inspect(rec, Unit(kind="head", layer=3, index=1)).connections.upstream or latent
