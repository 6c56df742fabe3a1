"""The neurons inside experts, against plain hooks and changed weights in transformers' own models."""

import copy

import pytest
import torch
from support import experts, families, tiny
from support.tiny import DEVICE, close

import rikugan as rk

IDS = [45, 117, 63, 42, 88, 123, 211, 60, 31, 99, 140, 77]
OTHER = [45, 117, 12, 42, 88, 200, 211, 60, 31, 99, 140, 77]
LAYER = 1
ROUTER, SHARED = f"blocks.{LAYER}.mlp.hook_router", f"blocks.{LAYER}.mlp.hook_shared_post"
SLOW_KINDS = ("listed", "gpt_oss", "gemma4_text, experts", "qwen4_moe_text")
KINDS = ["deepseek_v3", "llama4_text", *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_KINDS)]


def site(expert, layer=LAYER):
    return f"blocks.{layer}.mlp.experts.{expert}.hook_post"


def build(name):
    model, tokenizer = families.build("deepseek_v3" if name == "listed" else name)
    return experts.unfused(model) if name == "listed" else model, tokenizer


@pytest.fixture(scope="module", params=KINDS)
def p(request):
    return rk.Prober(*build(request.param))


@pytest.fixture(scope="module")
def deepseek():
    return rk.Prober(*build("deepseek_v3"))


def busiest(rec):
    return int((rec[ROUTER] != 0).sum(0).argmax())


def logits_with_weights_scaled(p, expert, neurons, factor):
    """Scaling a neuron's row of the down projection is scaling the neuron."""
    model = copy.deepcopy(p.model)
    bank = model.get_submodule(p.sites()[ROUTER])
    with torch.no_grad():
        if isinstance(bank, torch.nn.ModuleList):
            rows = bank[expert].down_proj.weight.T
        else:
            rows = bank.down_proj[expert] if getattr(bank, "is_transposed", True) else bank.down_proj[expert].T
        rows[neurons] *= factor
        return model(torch.tensor([IDS], device=DEVICE)).logits[0].cpu()


def test_neurons_equal_plain_hooks_and_sum_to_the_mlps_output(deepseek):
    model, rec, seen = build("listed")[0], deepseek.run(IDS), {}
    mlp = model.model.layers[LAYER].mlp
    downs = {site(n): expert.down_proj for n, expert in enumerate(mlp.experts)} | {SHARED: mlp.shared_experts.down_proj}
    for name, down in downs.items():
        down.register_forward_pre_hook(lambda _, args, name=name: seen.update({name: args[0]}))
    with torch.no_grad():
        model(torch.tensor([IDS], device=DEVICE))
        seen, hooked = {}, seen
        total = downs[SHARED](rec[SHARED].to(DEVICE)).cpu()
        close(rec[SHARED], hooked[SHARED][0])
        for n, weight in enumerate(rec[ROUTER].T):
            assert not rec[site(n)][weight == 0].any()
            if weight.any():
                close(rec[site(n)][weight != 0], hooked[site(n)])
            total += weight[:, None] * downs[site(n)](rec[site(n)].to(DEVICE)).cpu()
    close(total, rec[f"blocks.{LAYER}.hook_mlp_out"])


def test_an_edit_equals_changed_weights_and_has_a_true_gradient(p):
    rec = p.run(IDS)
    expert, neurons = busiest(rec), [1, 4, 7]
    name = site(expert)
    edited = p.run(IDS, [rk.Edit.scale(name, -2, neurons=neurons)])
    close(edited.logits(), logits_with_weights_scaled(p, expert, neurons, -2), 3e-4)
    assert not torch.allclose(edited.logits(), rec.logits(), atol=1e-3)
    close(edited[name][:, neurons], -2 * rec[name][:, neurons])
    assert torch.equal(p.run(IDS, [rk.Edit.scale(name, 1)]).logits(), rec.logits())
    slope = p.grad(IDS, lambda logits: logits[-1, 3], [name])[name]
    up, down = (logits_with_weights_scaled(p, expert, neurons, factor)[-1, 3] for factor in (1.01, 0.99))
    assert float((slope * rec[name])[:, neurons].sum()) == pytest.approx(float(up - down) / 0.02, rel=0.03, abs=1e-3)


def test_sweeps_equal_single_runs(p):
    base, source = p.run(IDS), p.run(OTHER)
    for name in (site(busiest(base)), SHARED)[: 2 if p.shape.layers[LAYER].d_shared else 1]:
        swept = p.causal.ablate(name, ["neuron"], neurons=[2, 5]).run(IDS, rk.Logit(3))
        single = [p.run(IDS, [rk.Edit.zero(name, neurons=[n])]).logits(-1)[3] for n in (2, 5)]
        close(swept["effect"].flatten(), torch.stack(single) - base.logits(-1)[3], 3e-4)
        close(p.collect([IDS, OTHER], name)[name], torch.cat([base[name], source[name]]), 3e-4)


def test_they_are_stored_only_if_asked_for_or_edited(deepseek, tmp_path):
    rec = deepseek.run(IDS)
    name = site(busiest(rec))
    assert name in rec
    assert not [own for own in rec.segments[0].columns if ".experts." in own.kind]
    deepseek.run(IDS, sites=[f"blocks.{LAYER}.mlp.experts.*.hook_post"]).save(tmp_path / "a.rikugan")
    close(rk.Recording.load(tmp_path / "a.rikugan")[name], rec[name])
    edits = [rk.Edit.add(name, 1.0, neurons=[0])]
    full, lean = (deepseek.generate(IDS[:8], max_tokens=4, edits=edits, lean=lean) for lean in (False, True))
    whole = deepseek.run(full.token_ids[:-1], edits)
    for each in (name, site(0, 2), SHARED, f"blocks.{LAYER}.hook_mlp_out"):
        close(full[each], whole[each], 3e-4)
        close(lean[each], whole[each], 3e-4)


def test_a_why_scores_them_and_they_sum_to_their_experts_score(p):
    why = p.why(IDS, 3, against=4, prove=False)
    found = why.expert_neurons(10**6)
    assert abs(found[0].score) >= abs(found[-1].score) > 0
    assert why.score_of(found[0].part) == pytest.approx(found[0].score, rel=1e-4)
    if p.shape.family != "gpt-oss":  # whose experts add biases too
        expert = int(why["expert"][LAYER, -1].abs().argmax())
        own = [each.score for each in found if (each.part.site, each.part.position) == (site(expert), 11)]
        assert sum(own) == pytest.approx(float(why["expert"][LAYER, -1, expert]), rel=1e-3)


@pytest.mark.slow
def test_a_proof_removes_them_from_the_real_model():
    deepseek = rk.Prober(*build("deepseek_v3"))
    for name, weight in deepseek.model.named_parameters():
        weight.data *= 8 if name.endswith(("lm_head.weight", ".experts.down_proj")) else 1
    why = deepseek.why(IDS, prove=False).prove("expert neurons")
    assert any(".experts." in (part.site or "") for part in why.culprits)
    left = deepseek.run(IDS, why.edits).logits(-1).softmax(-1)[why.question.target_ids[0]]
    assert float(left) == pytest.approx(why.proof.prob_without, rel=1e-3)
    assert left < why.question.prob / 10
    with pytest.raises(rk.ArgumentError, match="takes experts whole"):
        why.graph()


@pytest.mark.slow
def test_patching_and_an_index_take_them(deepseek, tmp_path):
    p, name = deepseek, "mlp.experts.1.hook_post"
    base, source = p.run(IDS), p.run(OTHER)
    swept = p.causal.patch(name, ["layer"]).run(IDS, source=OTHER, metric=rk.Logit(3))
    for layer in (1, 2, 3):
        patched = p.run(IDS, [rk.Edit.set(site(1, layer), source[site(1, layer)])])
        close(swept["effect"].flatten()[layer], (patched.logits(-1) - base.logits(-1))[3], 3e-4)
    estimated = p.causal.attribution_patch(name, ["layer"]).run(IDS, source=OTHER, metric=rk.Logit(3))
    slope = p.grad(IDS, rk.Logit(3), site(1))[site(1)]
    close(estimated["effect"].flatten()[1], (slope * (source[site(1)] - base[site(1)])).sum(), 3e-4)
    texts = ["the quick brown fox jumps over the lazy dog", "pack my box with five dozen liquor jugs"]
    index = p.index(site(1), texts, out=tmp_path / "index")
    assert index.info.site == site(1)


@pytest.mark.slow
def test_offloaded_and_half_precision_experts_give_the_same_neurons(deepseek, tmp_path):
    deepseek.model.save_pretrained(tmp_path / "model")
    placed = {"model.layers.1": "disk"} | {f"model.layers.{n}": "cpu" for n in (0, 2, 3)}
    placed |= dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), "cpu")
    offloaded = rk.load(tmp_path / "model", device_map=placed, offload_folder=tmp_path / "offload")
    rec = deepseek.run(IDS)
    name = site(busiest(rec))
    edits = [rk.Edit.zero(name, neurons=[1, 4])]
    close(offloaded.run(IDS)[name], rec[name])
    close(offloaded.run(IDS, edits).logits(), deepseek.run(IDS, edits).logits())
    model, tokenizer = build("deepseek_v3")
    half = rk.Prober(model.bfloat16(), tokenizer)
    assert all(layer.d_expert == 16 for layer in half.shape.layers[1:])
    late = half.run(IDS, [rk.Edit.zero(name, [8])])
    assert torch.equal(late.logits()[:8], half.run(IDS).logits()[:8])


@pytest.mark.slow
def test_a_recording_refuses_to_compute_them_with_changed_experts():
    p = rk.Prober(*build("deepseek_v3"))
    rec = p.run(IDS)
    with torch.no_grad():
        p.model.model.layers[LAYER].mlp.experts.gate_up_proj.mul_(2)
    with pytest.raises(rk.OtherModelError):
        rec[site(0)]


@pytest.mark.slow
def test_experts_that_read_a_projection_are_derived_and_are_nodes_of_a_graph():
    p = rk.Prober(tiny.build(families.text_config("nemotron_h", moe_latent_size=12)))
    name = site(1, 2)
    close(p.run(IDS)[name], p.run(IDS, sites=[name])[name])
    why = p.why(IDS, 3, prove=False)
    assert "expert" in {node.part.kind for node in why.graph(30).nodes}
    assert why.readings([rk.WhyPart(kind="expert", layer=2, index=1, position=11)], examples=False)


def test_what_has_no_such_site_says_why(deepseek):
    with pytest.raises(rk.SiteError, match="experts 0 to 5"):
        deepseek.run(IDS)[site(6)]
    with pytest.raises(rk.SiteError, match="has no experts"):
        deepseek.run(IDS)[site(0, 0)]


def test_experts_that_compute_something_else_get_no_sites():
    model, tokenizer = build("deepseek_v3")
    model.model.layers[LAYER].mlp.experts.register_forward_hook(lambda module, args, output: output * 1.01)
    p = rk.Prober(model, tokenizer)
    with pytest.raises(rk.SiteError, match="not their neurons"):
        p.run(IDS, [rk.Edit.zero(site(0))])
    assert p.run(IDS)[site(0, 2)].shape == (12, 16)


@pytest.mark.slow
def test_the_self_check_covers_them(p):
    report = p.check()
    assert report.ok, report
    assert next(row for row in report.rows if row.name.startswith("neurons sum")).error is not None


def test_latent_keys_are_edited_in_a_run_and_refused_in_a_generation(deepseek):
    edits = [rk.Edit.zero("blocks.1.attn.hook_v", [2])]
    assert not deepseek.run(IDS, edits)["blocks.1.attn.hook_v"][2].any()
    with pytest.raises(rk.EditError, match="doesn't cache"):
        deepseek.generate(IDS, max_tokens=2, edits=edits)


@pytest.mark.parametrize("step", [1, 2])
def test_llama_4_keeps_its_experts_in_the_layers_that_move_up(step):
    p = rk.Prober(tiny.build(families.text_config("llama4_text", interleave_moe_layer_step=step)))
    close(rk.Prober(p.prune.build([0])).run(IDS).logits(), p.run(IDS, rk.PrunePlan([0]).edits).logits(), 3e-4)
