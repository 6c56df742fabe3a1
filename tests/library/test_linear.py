"""The linearised pass: its rules, that scores add up in every family, and what happens when they don't."""

import gc
import weakref
from functools import cache

import pytest
import torch
from support import changing, families, tiny
from support.linear_by_hooks import scores_by_hooks
from support.tiny import IDS, close

import rikugan as rk
from rikugan.engine import planning
from rikugan.engine.forward import FINAL
from rikugan.engine.linear.passes import linearised
from rikugan.methods.sae.dictionary import Dictionary
from rikugan.methods.why import scores
from rikugan.methods.why.subject import subject_of
from rikugan.model import sites
from rikugan.model.sites import Site
from rikugan.views import contributions

pytestmark = pytest.mark.filterwarnings("error:There is a performance drop")
STREAM, NEURONS = "blocks.1.hook_resid_post", "blocks.1.mlp.hook_post"
SLOW = pytest.mark.slow
QUICK = ("gpt2", "granite", "gpt_oss", "qwen3_5_text", "qwen3_vl", "vit")


@cache
def prober(name, attention=None):
    return rk.Prober(*families.build(name, attention))


@pytest.fixture(scope="module")
def model():
    return rk.Prober(tiny.llama(mlp_bias=True), tiny.tokenizer())


def input_for(name):
    image = rk.sample_image()
    return image if name == "vit" else rk.Prompt("what?", image) if name in families.VISION else IDS


def why_of(p, x=IDS, **options):
    return p.why(x, 3, against=4, prove=False, **options)


def adds_up(why):
    close(why["token"].sum() + why["sink"] + why["bias"], why["linear"])
    assert not why.description.notices


def same(found, expected, tolerance=1e-5):
    assert found.tensors.keys() == expected.tensors.keys()
    for name, value in expected.tensors.items():
        close(found[name], value, tolerance)


def hooks_of(model):
    return [(len(m._forward_hooks), len(m._forward_pre_hooks), "forward" in vars(m)) for m in model.modules()]


@pytest.mark.parametrize("name", ["gpt2", "llama", "mixtral", "qwen3_5_text", pytest.param("gemma2", marks=SLOW)])
def test_scores_equal_a_linearisation_written_with_plain_hooks(name):
    p = prober(name)
    why, expected = why_of(p), scores_by_hooks(families.build(name, "eager")[0].cpu(), IDS, 3, 4, n_heads=4)
    assert {kind for kind, _ in expected} == {"token", "head", "neuron", "expert"} & why.tensors.keys()
    for (kind, layer), value in expected.items():
        assert value[1:].abs().max() > 1e-4
        close((why[kind] if layer is None else why[kind][layer])[1:], value[1:], 1e-5)


@pytest.mark.parametrize(
    ("name", "attention"),
    [
        pytest.param(name, attention, marks=() if name in QUICK and not attention else SLOW)
        for name in (*families.ALL, *families.MIXED, *families.BLOCKS)
        for attention in (None, "eager")
    ],
)
def test_every_family_adds_up_and_keeps_its_values(name, attention, monkeypatch):
    p, x = prober(name, attention), input_for(name)
    fed = subject_of(p.binding, x, None, None, None).fed
    given = ({} if name == "vit" else {"input_ids": torch.tensor([fed.ids])}) | (fed.media.inputs if fed.media else {})
    outputs, last = [], p.binding.parts.final_norm.in_the_model[-1].module
    with torch.no_grad(), last.register_forward_hook(lambda *x: outputs.append(x[2])):
        p.model(**{key: value.to(tiny.DEVICE) for key, value in given.items()})
    before, wanted = hooks_of(p.model), scores.scored_sites(p.shape)
    seeds = torch.randn(3, *outputs[0].shape[1:], generator=torch.Generator().manual_seed(0)).to(tiny.DEVICE)
    with linearised(p.binding, fed, wanted) as run:
        # torch multiplies Mamba's step in another order once the weight needs no gradient
        assert torch.allclose(run.values[FINAL], outputs[0][0], rtol=0, atol=1e-5 if name == "mamba" else 0)
        batch = run.pull({FINAL: seeds}, wanted, check=True)
        close(batch.tokens.sum(1) + batch.bias, (seeds * outputs[0]).sum((1, 2)), 1e-3)
        close(run.pull({FINAL: seeds[1:2]}, wanted).tokens[0], batch.tokens[1])
        assert not run.notices
    monkeypatch.setattr(planning, "graph_fits", lambda *_, **__: False)
    with linearised(p.binding, fed, (), read=wanted) as run:
        close(run.pull({FINAL: seeds}, wanted).gradients, batch.gradients)
    assert hooks_of(p.model) == before
    assert all(weight.grad is None and weight.requires_grad for weight in p.model.parameters())


@pytest.mark.parametrize("name", ["granite", "mixtral", "qwen3_vl"])
def test_with_no_biases_every_layer_carries_the_whole_score_and_an_image_counts_as_tokens(name):
    p = prober(name)
    found = scores.scores_of(subject_of(p.binding, input_for(name), 3, 4, None))
    assert found.bias == 0
    assert found.tokens.sum() == pytest.approx(found.linear, abs=1e-4)
    for layer in range(2, 4):  # after DeepStack's additions
        assert found.parts[Site(layer, sites.RESID_POST)].sum() == pytest.approx(found.linear, abs=1e-4)


def test_the_bias_is_what_the_biases_add(model):
    """A head's output bias, and only it, is switched on."""
    p = rk.Prober(tiny.llama())
    for name, weight in p.model.named_parameters():
        weight.data *= not name.endswith("bias") or "1.self_attn.o_proj" in name
    why = scores.scores_of(subject_of(p.binding.latest(read=True), IDS, 3, 4, None))
    heads, whole = (why.parts[Site(1, kind)].sum() for kind in (sites.Z, sites.ATTN_OUT))
    assert abs(why.bias) > 0.01
    assert why.bias == pytest.approx(float(whole - heads), abs=1e-5)


@pytest.mark.parametrize("kernel", ["eager", "grouped_mm", "batched_mm"])
def test_only_the_chosen_experts_run_and_their_scores_are_what_they_add(kernel):
    model, processor = families.build("gpt_oss")
    model.set_experts_implementation(kernel)
    p, experts, widths = rk.Prober(model, processor), model.model.layers[1].mlp.experts, []
    with experts.register_forward_hook(lambda _, args, __: widths.append(args[1].shape[1])):
        why = why_of(p)
    assert widths == [2]
    close(why["expert"].sum(2), why["mlp"])
    same(why, why_of(prober("gpt_oss")))


def test_the_vision_tower_builds_no_graph():
    p, needs = prober("qwen3_vl"), []
    with p.model.model.visual.merger.register_forward_hook(lambda *call: needs.append(call[2].requires_grad)):
        why_of(p, input_for("qwen3_vl"))
    assert needs == [False]


def feature_edit(**fields):
    sizes = {"W_enc": (32, 24), "W_dec": (24, 32), "b_enc": (24,), "b_dec": (32,), "b_in": (32,)}
    tensors = {name: torch.linspace(-9, 9, torch.Size(size).numel()).sin().view(size) for name, size in sizes.items()}
    return Dictionary("topk", tensors=tensors, k=6, **fields).edit([1, 2, 7], clamp={3: 4.0}, steer={5: 2.0})


def written_in_place(x):
    x = x.clone()
    x[:, :3] = 2.5
    x[:, 3:9].mul_(x[:, 9:15]).add_(1).clamp_(max=1.2)
    made = torch.ones_like(x)
    made[:, :2].copy_(x[:, 7:9])
    made[:, 5:] -= x[:, 5:].masked_fill(x[:, 5:] > 1, 0.5)
    return torch.nn.functional.relu(made, inplace=True)


VECTOR = torch.linspace(-1, 1, 32)
EDITS = {
    "set": lambda: rk.Edit.set(NEURONS, 2.0, [3, 5], neurons=[1, 7]),
    "set all": lambda: rk.Edit.set("blocks.1.attn.hook_z", 0.5),
    "add": lambda: rk.Edit.add("blocks.1.hook_resid_mid", VECTOR, [2]),
    "embedding": lambda: rk.Edit.set("hook_embed", VECTOR, [2]),
    "skip": lambda: rk.Edit.skip(1),
    "keys": lambda: rk.Edit.zero("blocks.1.attn.hook_k"),
    "values": lambda: rk.Edit.set("blocks.1.attn.hook_v", 1.0, [2, 4], heads=[1]),
    "pattern": lambda: rk.Edit.add("blocks.1.attn.hook_pattern", 0.3, heads=[1], keys=[2]),
    "scores": lambda: rk.Edit.fn("blocks.2.attn.hook_attn_scores", lambda x: x / 3, [-1]),
    "features": lambda: feature_edit(site=STREAM, normalize="layer_norm"),
    "transcoder": lambda: feature_edit(site="blocks.1.mlp.hook_in", target="blocks.1.hook_mlp_out"),
    "by its norm": lambda: rk.Edit.fn(STREAM, lambda x: x + VECTOR * x.norm(dim=-1, keepdim=True) / 9),
    "arithmetic": lambda: rk.Edit.fn(STREAM, lambda x: (1 - x) / (2 + x.abs()) - torch.where(x > 0, 0.3, x)),
    "joined": lambda: rk.Edit.fn(STREAM, lambda x: torch.cat([x[:, :9], x.new_ones(len(x), 23)], 1)),
    "rms_norm": lambda: rk.Edit.fn(STREAM, lambda x: torch.nn.functional.rms_norm(x, [32], VECTOR.to(x))),
    "in place": lambda: rk.Edit.fn(STREAM, written_in_place),
}


@pytest.mark.parametrize("name", EDITS)
def test_under_an_edit_scores_add_up_to_the_edited_models_answer(model, name, monkeypatch):
    edit = EDITS[name]()
    why, logits = why_of(model, edits=edit), model.run(IDS, edit).logits(-1)
    adds_up(why)
    close(why["linear"], logits[3] - logits[4])
    monkeypatch.setattr(planning, "graph_fits", lambda *_, **__: False)
    same(why_of(model, edits=edit), why)


def test_what_an_edit_replaces_gets_no_credit(model):
    assert why_of(model, edits=EDITS["embedding"]())["token"][2] == 0
    why = why_of(model, edits=rk.Edit.set(STREAM, VECTOR))
    assert not why["token"].any()
    assert not why["neuron"][:2].any()
    assert why["neuron"][2].any()


def test_an_edit_of_the_routing_or_of_a_gate_adds_up():
    adds_up(why_of(prober("mixtral"), edits=rk.Edit.set("blocks.1.mlp.hook_router", 0.5, experts=[0, 1, 2])))
    adds_up(why_of(prober("qwen3_5_text"), edits=rk.Edit.set("blocks.3.attn.hook_gate", 0.9, heads=[1])))


@pytest.mark.parametrize("activation", ["relu2", "mish", "gelu_fast", "quick_gelu", "gelu_10", "leaky_relu"])
def test_any_activations_gain_is_held(activation):
    built = tiny.llama(hidden_act=activation, num_hidden_layers=1)
    why = why_of(rk.Prober(built))
    with built.model.layers[0].mlp.act_fn.register_forward_hook(lambda _, x, y: x[0] * (y / x[0]).detach()):
        same(why_of(rk.Prober(built)), why)
    adds_up(why)


@SLOW
def test_an_adapter_gives_the_scores_of_the_merged_model():
    adapted = changing.with_lora(tiny.llama())
    why = why_of(rk.Prober(adapted.get_base_model()))
    same(why, why_of(rk.Prober(adapted.merge_and_unload())), 1e-4)


def test_a_hooks_trainable_vector_is_a_bias(model):
    vector = VECTOR.to(tiny.DEVICE, copy=True).requires_grad_()
    with model.model.model.layers[1].mlp.register_forward_hook(lambda _, __, y: y + vector):
        why = why_of(model)
    same(why, why_of(model, edits=rk.Edit.add("blocks.1.hook_mlp_out", VECTOR)))
    assert vector.grad is None


@pytest.mark.parametrize(
    ("function", "cause"),
    [(torch.cos, "no linear rule for Cos"), (torch.tanh, "through tanh"), (lambda x: x + x.detach(), "through detach")],
)
def test_scores_that_would_be_wrong_are_refused_with_their_cause(model, function, cause):
    with pytest.raises(rk.UnsupportedModelError, match=f"don't add up in layer 1.*{cause}"):
        why_of(model, edits=rk.Edit.fn(STREAM, function))


def test_a_projection_that_passes_no_gradient_is_refused(model):
    with (
        model.model.model.layers[1].self_attn.v_proj.register_forward_hook(lambda _, __, y: y.detach()),
        pytest.raises(rk.UnsupportedModelError, match=r"No gradient passes.*blocks\.1\.attn"),
    ):
        why_of(model)


@pytest.mark.parametrize(
    ("function", "code"),
    [(lambda x: x + x.cos() / 50, "not_conserved"), (lambda x: x.new_tensor(x.tolist()), "edit_outside_torch")],
)
def test_a_small_loss_and_an_edit_outside_torch_are_noticed(model, function, code):
    assert [each.code for each in why_of(model, edits=rk.Edit.fn(STREAM, function)).description.notices] == [code]


@pytest.mark.parametrize(("dtype", "error"), [(torch.float16, 0.01), (torch.bfloat16, 0.08)], ids=str)
def test_half_precision_agrees_and_is_not_refused(dtype, error):
    found, expected = (why_of(rk.Prober(tiny.llama().to(each))) for each in (dtype, torch.float32))
    assert not found.description.notices
    assert (found["neuron"] - expected["neuron"]).norm() < error * expected["neuron"].norm()


def test_float16_gradients_neither_vanish_nor_overflow():
    built = tiny.llama()
    built.model.embed_tokens.weight.data /= 300  # the first norm then multiplies gradients by about 1,000
    p = rk.Prober(built.half())
    with linearised(p.binding, subject_of(p.binding, IDS, 3, 4, None).fed, ()) as run:
        sizes = torch.tensor([1e-9, 1, 1e6], device=tiny.DEVICE)
        tokens = run.pull({FINAL: sizes[:, None, None] * run.values[FINAL].float().sign()}, []).tokens
    for size, found in zip(sizes, tokens, strict=True):
        assert (found / size - tokens[1]).norm() < 0.01 * tokens[1].norm()


def test_a_stop_of_all_cells_skips_the_work_and_a_detour_goes_round_it(model):
    neurons, before = Site(1, sites.MLP_POST), Site(1, sites.MLP_IN)
    fed, arrived = subject_of(model.binding, IDS, 3, 4, None).fed, []
    with linearised(model.binding, fed, [neurons, before]) as run:
        seeds = {FINAL: torch.stack([run.values[FINAL], run.values[FINAL].sign()])}
        masked = run.pull(seeds, [neurons], {neurons: torch.ones(1, dtype=torch.bool)})
        skipped = run.pull(seeds, [before], {neurons: None}, reduce=lambda _, g, x: arrived.append(x.any()) or g)
        around = run.pull(seeds, [], {neurons: None, before: None}, detours={neurons: (before, lambda g: g[..., :32])})
        seeded = run.pull({before: masked.gradients[neurons][..., :32]}, [])
    close(skipped.tokens, masked.tokens)
    assert arrived == [False], "it saw only the zeros that stand for a site that no gradient reached"
    close(around.tokens, skipped.tokens + seeded.tokens)


def test_a_long_prompt_is_done_by_block_and_in_pieces_and_keeps_its_strongest_neurons(monkeypatch, tmp_path):
    p, ids = rk.Prober(tiny.llama(intermediate_size=400, num_hidden_layers=8, max_position_embeddings=200)), IDS * 20
    whole, rec, runs = why_of(p, ids), p.run(ids), []
    monkeypatch.setenv("RIKUGAN_MEMORY_MB", "4")
    monkeypatch.setattr(scores, "STRONGEST_NEURONS", 50)
    with p.model.model.layers[2].mlp.up_proj.register_forward_hook(lambda *_: runs.append(1)):
        why = why_of(p, ids)
    monkeypatch.delenv("RIKUGAN_MEMORY_MB")
    assert len(runs) == 2
    close(why["head"], whole["head"], 1e-5)
    close(why["neuron_total"], whole["neuron"].sum(2), 1e-5)
    assert [each.code for each in why.description.notices] == ["strongest_only"]
    with pytest.raises(rk.SiteError, match=r"too long.*strongest_score"):
        why["neuron"]
    top = whole.report().neurons
    assert [each.part for each in why.report().neurons] == [each.part for each in top]
    assert why.score_of(top[0].part) == pytest.approx(top[0].score, abs=1e-5)
    why.save(tmp_path)
    kept, part = contributions.ReportedWhy.of("id", rk.ProbeResult.load(tmp_path), why.report()), top[0].part
    row = contributions.scores(kept, rec, "mlp", part.layer, [part.position], None)[0]
    close(row[row.isfinite()], whole["neuron"][part.layer, part.position][row.isfinite()], 1e-5)
    assert row[part.index].isfinite()


@SLOW
def test_a_why_with_only_its_strongest_neurons_is_proved_by_block(model, monkeypatch):
    whole = model.why(IDS, progress=False)
    monkeypatch.setattr(planning, "CELLS_IN_A_TABLE", 10)
    monkeypatch.setattr(planning, "graph_fits", lambda *_, **__: False)
    why = model.why(IDS, progress=False)
    assert "neuron" not in why.tensors
    assert (why.proof.found, why.proof.prob_without < why.question.prob / 10) == (whole.proof.found, True)
    assert why.culprits[0].name in str(why)
    assert len(why.graph(5, progress=False).nodes) > 5


@pytest.mark.parametrize("fits", [True, False])
def test_the_graph_is_freed_without_the_garbage_collector(model, fits, monkeypatch):
    monkeypatch.setattr(planning, "graph_fits", lambda *_, **__: fits)
    storages = []

    def note(module, args):
        storages.append(weakref.ref(args[0].untyped_storage()))

    gc.disable()
    try:
        with model.model.model.layers[1].mlp.down_proj.register_forward_pre_hook(note):
            why_of(model)
        assert {storage() for storage in storages} == {None}
    finally:
        gc.enable()


def test_an_earlier_position_is_the_recordings_own_prediction_or_is_refused(model):
    for edit in (rk.Edit.set(STREAM, torch.randn(9, 32), slice(0, 9)), rk.Edit.fn(STREAM, lambda x: x.clamp(-1, 1))):
        rec = model.run(IDS, edit)
        why = model.why(rec, position=4, prove=False)
        assert why.question.prob == pytest.approx(rec.predictions(4)[0].prob, rel=1e-4)
    with pytest.raises(rk.ArgumentError, match="calls a function"):
        model.why(model.run(IDS, rk.Edit.fn(STREAM, lambda x: x - x.mean(0))), position=4)
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 6, "factor": 4.0}
    p = rk.Prober(tiny.llama(rope_parameters=rope | {"short_factor": [1.0] * 6, "long_factor": [5.0] * 6}))
    rec = p.run(IDS)
    assert p.why(rec, position=6, prove=False).question.prob == pytest.approx(rec.predictions(6)[0].prob, rel=1e-4)
    with pytest.raises(rk.ArgumentError, match="Past 6 tokens"):
        p.why(rec, position=5)
