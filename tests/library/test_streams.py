"""Streams that are several, scaled or fed by per-layer embeddings, and shared K and V: against plain hooks."""

from contextlib import ExitStack
from functools import cache

import pytest
import torch
from support import families, methods, streams, tiny
from support.tiny import DEVICE, close, same_everywhere

import rikugan as rk
from rikugan.engine.sweep import sweeping
from rikugan.views import connections
from rikugan.views.inspector import inspect
from rikugan.views.schema import Unit

IDS = [45, 117, 63, 42, 88, 123, 211, 60, 31, 99, 140, 77]
METRIC = rk.LogitDiff(3, 4)
SLOW = pytest.mark.slow
KINDS = ["gemma4_text", "qwen4_text", pytest.param("deepseek_v4", marks=SLOW)]


@cache
def prober(name):
    return rk.Prober(*families.build(name))


def logits_under(p, *hooks, ids=IDS):
    with torch.no_grad(), ExitStack() as stack:
        for hook in hooks:
            stack.enter_context(hook)
        return p.model(torch.tensor([ids], device=DEVICE), use_cache=False).logits[0].cpu()


def halve(module, args, output):
    return output / 2


def test_an_edit_of_lent_values_reaches_the_layers_that_borrow_them():
    p = prober("gemma4_text")
    assert [layer.kv_from for layer in p.shape.layers] == [None, None, 0, 1]
    rec = p.run(IDS, rk.Edit.scale("blocks.1.attn.hook_v", 0.5))
    close(rec.logits(), logits_under(p, p.model.model.layers[1].self_attn.v_norm.register_forward_hook(halve)))
    close(rec["blocks.3.attn.hook_v"], p.run(IDS)["blocks.1.attn.hook_v"] / 2)
    with pytest.raises(rk.SiteError, match="layer 1's K and V"):
        rec["blocks.3.attn.hook_k"]


def test_an_edit_of_borrowed_values_is_of_that_layer_alone():
    p, halving = prober("gemma4_text"), lambda _, args: (args[0] / 2,)
    rec = p.run(IDS, rk.Edit.scale("blocks.2.attn.hook_v", 0.5))
    close(rec.logits(), logits_under(p, p.model.model.layers[2].self_attn.o_proj.register_forward_pre_hook(halving)))
    close(rec["blocks.0.attn.hook_v"], p.run(IDS)["blocks.0.attn.hook_v"])


@pytest.mark.parametrize("layer", [0, 2, 3])
def test_an_edit_of_shared_keys_and_values_lasts_through_a_generation_and_its_branches(layer):
    p = prober("gemma4_text")
    edits = [rk.Edit.scale(f"blocks.{layer}.attn.hook_{kind}", -2.0, [2, 4, 6, 7]) for kind in ("rot_k", "v")]
    rec = p.generate(IDS[:5], 7, edits=edits)
    same_everywhere(rec, p.run(rec.token_ids[:-1], edits), 5e-4)
    same_everywhere(p.branch(rec, 9), rec, 5e-4)
    same_everywhere(p.rerun(p.run(IDS), edits), p.run(IDS, edits), 5e-4)


def test_a_layers_own_embedding_is_a_site():
    p = prober("gemma4_text")
    zeroed = p.model.model.layers[1].register_forward_pre_hook(lambda _, args: (args[0], args[1] * 0))
    expected = logits_under(p, zeroed)
    for site in ("hook_layer_embed", "hook_layer_embed_out"):
        close(p.run(IDS, rk.Edit.zero(f"blocks.1.{site}")).logits(), expected)


@pytest.mark.parametrize("site", ["v", "rot_k", "z", "resid_mid", "layer_embed"])
def test_a_packed_sweep_equals_runs_of_the_whole_model(site, monkeypatch):
    p, skip = prober("gemma4_text"), rk.Edit.skip(1, [3, 5])
    kind = next(name.split(".", 2)[2] for name in p.sites() if name.startswith("blocks") and name.endswith(f"_{site}"))
    variants = [[rk.Edit.scale(f"blocks.{layer}.{kind}", -1.0, [at])] for layer in range(4) for at in (2, 9)]
    monkeypatch.setattr(sweeping, "run_whole", None)
    found = p.sweep(IDS, variants, METRIC, edits=[skip])["score"].flatten()
    logits = torch.stack([p.run(IDS, [skip, *edits]).logits(-1) for edits in variants])
    close(found, logits[:, 3] - logits[:, 4])


@pytest.mark.parametrize("name", KINDS)
def test_a_skipped_block_hands_on_the_stream_as_it_came(name):
    p = prober(name)
    passing = p.model.model.layers[2].register_forward_hook(lambda _, args, __: args[0])
    expected = logits_under(p, passing)
    close(p.run(IDS, rk.Edit.skip(2)).logits(), expected)
    why = p.why(IDS, 3, against=4, prove=False, edits=rk.Edit.skip(2))
    assert not why.description.notices
    assert why["bias"].abs() < 1e-4


def test_several_streams_lie_side_by_side_and_a_lens_reads_them_through_the_models_collapse():
    p = prober("deepseek_v4")
    rec, model = p.run(IDS), p.model.model
    with torch.no_grad():
        stacked = p.model(torch.tensor([IDS], device=DEVICE), output_hidden_states=True).hidden_states[2]
        read = p.model.lm_head(model.norm(model.hc_head(stacked)))[0]
        close(rec["blocks.2.attn.hook_in"], model.layers[2].input_layernorm(model.layers[2].attn_hc(stacked)[2])[0])
    assert (p.shape.n_streams, p.shape.d_model, p.shape.d_stream) == (3, 32, 96)
    close(rec["blocks.1.hook_resid_post"], stacked[0].flatten(1))
    assert p.lens.logit(top_k=1).run(IDS)["top_ids"][1, :, 0].tolist() == read.argmax(1).tolist()


def test_heads_over_compressed_keys_have_outputs_and_no_pattern():
    p = prober("deepseek_v4")

    def without_head_1(_, args):
        return (args[0].flatten(2).index_fill(2, torch.arange(16, 32, device=DEVICE), 0).view_as(args[0]),)

    expected = logits_under(p, p.model.model.layers[2].self_attn.o_a_proj.register_forward_pre_hook(without_head_1))
    rec = p.run(IDS, rk.Edit.zero("blocks.2.attn.hook_z", heads=[1]))
    close(rec.logits(), expected)
    assert inspect(rec, Unit(kind="head", layer=2, index=0)).connections.promoted
    with pytest.raises(rk.SiteError, match="summaries of many tokens"):
        rec["blocks.2.attn.hook_pattern"]


@pytest.mark.parametrize("attention", ["sdpa", pytest.param("eager", marks=SLOW)])
def test_past_an_indexers_budget_a_model_runs_and_only_its_patterns_are_refused(attention):
    config = families.text_config("qwen4_text", indexer_budget=4, indexer_compress_ratio=2)
    p = rk.Prober(
        families.randomized(families.hf.AutoModelForCausalLM.from_config(config, attn_implementation=attention))
    )
    ids = IDS + IDS[::-1]
    rec = p.generate(ids, 3)
    close(rec.logits(), logits_under(p, ids=rec.token_ids[:-1]), 3e-4)
    close(rec.read("blocks.1.attn.hook_pattern", range(5))[..., :5], p.run(ids[:5])["blocks.1.attn.hook_pattern"])
    for refused in (
        lambda: rec["blocks.1.attn.hook_pattern"],
        lambda: p.why(ids, 3),
        lambda: p.attention.profile().run(ids),
    ):
        with pytest.raises(rk.UnsupportedModelError, match="indexer"):
            refused()


def frozen_readers(p):
    """Hooks that give each sublayer, gate and norm scale the values of this first run, whatever the stream is."""
    model, kept = p.model.model, {}

    def same_output(module, args, output):
        return kept.setdefault(module, output)

    def same_shares(module, args, output):
        first = kept.setdefault(module, output)
        return tuple(x if x is args[0] else old for x, old in zip(output, first, strict=True))

    hooks = []
    for path, module in model.layers.named_modules():
        name = path.partition(".")[2]
        if name.endswith(("_hc", "hyper_connection")):
            hooks.append((module, same_shares))
        elif name == "post_per_layer_input_norm" or name == "mlp" or name in ("self_attn", "linear_attn"):
            hooks.append((module, same_output))
    return hooks


@pytest.mark.parametrize("name", KINDS)
def test_a_direct_path_is_what_is_left_when_every_later_sublayer_and_share_is_held(name):
    p = prober(name)
    rec, layers, last = p.run(IDS), p.model.model.layers, []
    mlp = getattr(layers[1], "post_feedforward_layernorm", layers[1].mlp)
    with ExitStack() as stack:
        for module, hook in frozen_readers(p):
            stack.enter_context(module.register_forward_hook(hook))
        stack.enter_context(layers[3].register_forward_hook(lambda *call: last.append(call[2][0, -1].flatten().cpu())))
        logits_under(p)
        logits_under(p, mlp.register_forward_hook(lambda *call: call[2] * 0))
    paths, at = connections._Paths(rec, 1), len(IDS) - 1
    arrived = paths.onward(Unit(kind="neuron", layer=1), paths.at(1, "hook_mlp_out", at), at)[None]
    close(arrived, last[0] - last[1])
    effects = paths.logit_effects(arrived, at)
    direct = p.attention.direct_logits().run(IDS, METRIC)
    close(direct["mlp"][1], effects[3] - effects[4])
    assert direct.metadata["sum_error"] < 1e-4


@pytest.mark.parametrize("name", ["gemma4_text", "qwen4_text"])
def test_a_link_is_the_same_from_either_end(name):
    rec = prober(name).run(IDS)
    (later, *_), *_ = (
        group.links for group in connections.connections(rec, Unit(kind="neuron", layer=0, index=5), 7).downstream
    )
    paths, found = connections._Paths(rec, later.unit.layer), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(connections, "_SHOWN", 10**4)
        found = [link for group in paths.upstream(later.unit, 7) for link in group.links]
    (back,) = (x for x in found if x.unit == Unit(kind="neuron", layer=0, index=5) and x.via == later.via)
    assert back.value == pytest.approx(later.value, rel=1e-3)


REFUSED = {
    "gemma4_text": {"circuit"},
    "gemma4_text, experts": {"circuit"},
    "qwen4_moe_text": {"circuit", "path"},
}


@SLOW
@pytest.mark.parametrize("name", [*REFUSED, "deepseek_v4"])
def test_every_method_runs_or_says_why_not(name):
    p, refused = rk.Prober(prober(name).model, tiny.tokenizer()), set()
    for method, (_, call) in methods.OF_TEXT.items():
        try:
            call(p)
        except (rk.UnsupportedModelError, rk.SiteError):
            refused.add(method)
    if name == "deepseek_v4":  # its heads have no Q for a path to end at, but paths to the logits can be tested
        refused.remove("path")
        assert p.causal.path().sweep(methods.PAIRS)["effect"].any()
    assert refused == set(methods.OF_TEXT) - set(p.describe()["methods"])
    assert refused >= REFUSED.get(name, {"circuit", "rollout"})


@SLOW
@pytest.mark.parametrize("name", ["gemma4_unified_text", "qwen4_text", "deepseek_v4"])
def test_a_pruned_model_is_its_preview_and_its_measured_damage(name):
    p = prober(name)
    logits = p.run(IDS, rk.PrunePlan([2]).edits).logits()
    close(rk.Prober(p.prune.build([2])).run(IDS).logits(), logits, 3e-4)
    whole = p.run(IDS).logits().log_softmax(1)
    kl = (whole.exp() * (whole - logits.log_softmax(1))).sum(1)[:-1].mean()
    close(p.prune.damage([IDS])["score"][2], kl, 1e-3)


def test_what_needs_a_plain_stack_is_refused_by_its_cause():
    p = prober("gemma4_text")
    for refused in (lambda: p.prune.build([1]), lambda: p.prune.damage([IDS])):
        with pytest.raises(rk.UnsupportedModelError, match="K and V"):
            refused()
    with pytest.raises(rk.UnsupportedModelError, match="scales, normalises or mixes"):
        p.causal.eap_ig(2).discover(methods.PAIRS, held_out=0)


@SLOW
@pytest.mark.parametrize("name", ["gemma4_text", "deepseek_v4"])
def test_a_jacobian_lens_is_the_slope_of_all_the_streams(name):
    p, valid, last = prober(name), slice(3, len(IDS) - 1), []
    layers, shift = p.model.model.layers, torch.zeros(len(IDS), p.shape.d_stream, device=DEVICE, requires_grad=True)
    shifting = layers[1].register_forward_pre_hook(lambda _, args: (args[0] + shift.view_as(args[0]), *args[1:]))
    with shifting, layers[3].register_forward_hook(lambda *call: last.append(call[2][0, valid].flatten(1).sum(0))):
        p.model(torch.tensor([IDS], device=DEVICE), use_cache=False)
    row = torch.autograd.grad(last[0][-2], shift)[0][valid].mean(0)
    close(p.lens.jacobian(layers=[0]).fit([IDS], skip_first=3).matrices[0][-2], row, 1e-3)


@SLOW
def test_a_tuned_lens_a_dictionary_and_a_why_by_features_take_several_streams():
    p, corpus = prober("qwen4_text"), [IDS, IDS[::-1]] * 3
    assert p.lens.tuned().fit(corpus).matrices[1].shape == (96, 96)
    sae = p.sae.topk(site="blocks.1.hook_resid_post", features=16, k=4).fit(corpus, tokens=200)
    why = p.why(IDS, 3, against=4, prove=False, dictionaries=sae)
    close(why["token"].sum() + why["sink"] + why["bias"], why["linear"], 1e-3)
    assert "feature" in {node.part.kind for node in why.graph(60).nodes}


@SLOW
def test_a_block_with_a_third_writer_is_refused_by_name_and_one_without_is_accepted():
    def built(**changes):
        config = families.text_config("qwen4_exp_text", **streams.LANGUAGE["qwen4_moe_text"], **changes)
        return families.randomized(families.hf.AutoModelForCausalLM.from_config(config))

    assert rk.Prober(built()).check().ok
    with pytest.raises(rk.UnsupportedModelError, match=r"layers\.0\.ple writes to the streams"):
        rk.Prober(built(ple_layer_ids=[1], ngram_vocab_size_base=50, split_ngram_parts=1, eos_token_id=2))


@SLOW
def test_gemma_4_loads_with_its_processor_and_takes_a_published_lens(tmp_path):
    for part in families.build("gemma4"):
        part.save_pretrained(tmp_path)
    p, prompt = rk.load(tmp_path), rk.Prompt("a", [rk.sample_image(), rk.sample_image().resize((40, 160))])
    assert p.run(prompt).layout.images[1].labels[-1] == "▦1/15,3"
    matrices = {layer: torch.randn(32, 32, generator=torch.Generator().manual_seed(layer)) for layer in range(3)}
    torch.save({"J": matrices, "n_prompts": 1, "source_layers": [0, 1, 2], "d_model": 32}, tmp_path / "lens.pt")
    with torch.no_grad():
        hidden = p.model(torch.tensor([IDS], device=p.model.device), output_hidden_states=True).hidden_states[2][0]
        read = p.model.lm_head(p.model.model.language_model.norm(hidden @ matrices[1].T.to(hidden)))
    found = p.lens.jacobian(top_k=1).load(tmp_path / "lens.pt").run(IDS)
    assert found["top_ids"][1, :, 0].tolist() == read.argmax(1).tolist()


@SLOW
def test_a_scaled_stream_is_recorded_lean():
    p, skip = prober("gemma4_text, experts"), rk.Edit.skip(1, [4])
    rec = p.generate(IDS, 3, lean=True, edits=skip)
    assert rec.lean
    assert "blocks.1.mlp.hook_shared_post" in rec
    same_everywhere(rec, p.generate(IDS, 3, edits=skip), 1e-3)


def test_post_norms_are_frozen_too():
    sizes = {name: families.TEXT[name] for name in ("vocab_size", "hidden_size", "intermediate_size")}
    config = families.hf.BertConfig(**sizes, num_hidden_layers=3, num_attention_heads=4, num_labels=5)
    p = rk.Prober(families.randomized(families.hf.BertForTokenClassification(config)), families.tokenizer())
    direct, at = p.attention.direct_logits().run(rk.Prompt("abcdef", spans={"answer": "d"}), rk.ClassScore(3)), 3
    assert direct.metadata["sum_error"] < 1e-4
    paths = connections._Paths(p.run("abcdef"), 0)
    arrived = paths.onward(Unit(kind="neuron", layer=0), paths.at(0, "hook_mlp_out", at), at)[None]
    close(direct["mlp"][0], arrived @ p.model.classifier.weight[3].detach())


@SLOW
def test_an_unlisted_model_with_hyper_connections_is_accepted_and_its_why_adds_up():
    sizes = {"q_lora_rank": 12, "kv_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 10}
    experts = {"n_routed_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    config = families.text_config("hy_v4", head_dim=None, index_head_dim=8, index_n_heads=2, **sizes, **experts)
    p = rk.Prober(families.randomized(families.hf.AutoModelForCausalLM.from_config(config)))
    why, logits = p.why(IDS, 3, against=4, prove=False), logits_under(p)[-1]
    assert (p.shape.n_streams, list(why.description.notices)) == (4, [])
    close(why["token"].sum() + why["sink"] + why["bias"], logits[3] - logits[4], 1e-3)
