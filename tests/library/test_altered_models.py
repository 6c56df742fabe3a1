"""Models as people really hold them: cut about, half trained, in half precision, or under a global setting."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import families, tiny
from support.changing import SITE, TEXTS
from support.tiny import IDS, close

import rikugan as rk
from rikugan.model.loading import loader

OTHER = [*IDS[:3], 9, *IDS[4:]]
METRIC = rk.LogitDiff(3, 4)


def assert_generates_as_uncached(p):
    rec = p.generate(IDS, 6)
    with torch.no_grad():
        expected = p.model(torch.tensor([rec.token_ids[:-1]]), use_cache=False).logits[0]
    close(rec.logits(), expected)
    close(p.branch(rec, at=11).logits(), expected)


@pytest.mark.parametrize("bound_before", [False, True])
def test_a_model_without_its_first_block_is_refused(bound_before):
    model = tiny.llama()
    p = rk.Prober(model)
    del model.model.layers[0]
    with pytest.raises(rk.UnsupportedModelError, match=r"keep the numbers \[1, 2\].*p.prune.build"):
        (p if bound_before else rk.Prober(model)).generate(IDS, 3)
    for number, layer in enumerate(p.model.model.layers):
        layer.self_attn.layer_idx = number
    model.config.num_hidden_layers = 2
    assert p.shape.n_layers == 2
    assert_generates_as_uncached(p)


@pytest.mark.parametrize("gone", [1, 2])
def test_a_model_without_a_later_block_is_right(llama, gone):
    del llama.model.model.layers[gone]
    assert_generates_as_uncached(llama)


def test_blocks_that_moved_to_a_place_of_another_kind_are_refused():
    model = tiny.build(families.text_config("gemma2"))
    layers = model.model.layers
    layers[0], layers[1] = layers[1], layers[0]
    with pytest.raises(rk.UnsupportedModelError, match="removed, copied or moved"):
        rk.Prober(model)


def test_a_block_with_a_forward_of_its_own_is_checked():
    model = tiny.llama()
    forward = model.model.layers[1].forward
    model.model.layers[1].forward = lambda *args, **kwargs: forward(*args, **kwargs)
    assert_generates_as_uncached(rk.Prober(model))
    model.model.layers[1].forward = lambda *args, **kwargs: 2 * forward(*args, **kwargs)
    with pytest.raises(rk.UnsupportedModelError, match="parts sum to the residual"):
        rk.Prober(model)


def test_a_block_that_is_wrong_only_with_a_cache_runs_but_doesnt_generate(llama):
    mlp = llama.model.model.layers[1].mlp
    forward = mlp.forward
    mlp.forward = lambda x: forward(x) + x.cumsum(1)
    for _ in range(2):
        close(llama.run(IDS).logits(), llama.model(torch.tensor([IDS])).logits[0])
        with pytest.raises(rk.UnsupportedModelError, match="not with a cache"):
            llama.generate(IDS, 3)
        mlp.up_proj.weight.detach().mul_(2)


@pytest.mark.parametrize(
    ("make", "change", "named"),
    [
        (tiny.llama, {"num_hidden_layers": 2}, "layers.2"),
        (tiny.gpt2, {"n_layer": 2}, "h.2"),
        (tiny.llama, {"attention_bias": False}, "k_proj.bias"),
    ],
)
def test_weights_that_the_config_has_no_place_for_are_refused(tmp_path, make, change, named):
    config = tiny.save(tmp_path, make()) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(rk.ModelLoadError, match=f"no place for.*{named}"):
        rk.load(tmp_path)


def test_harmless_extras_still_load(tmp_path):
    file = tiny.save(tmp_path, model := tiny.gpt2()) / "model.safetensors"
    names = ["transformer.pooler.dense.weight", "v_head.summary.weight", "transformer.h.0.attn.masked_bias"]
    extras = {name: torch.ones(2) for name in [*names, "transformer.h.0.attn.bias", "transformer.h.1.attn.inv_freq"]}
    save_file(load_file(file) | extras, file, {"format": "pt"})
    assert rk.load(tmp_path).shape.fingerprint == rk.Prober(model).shape.fingerprint


# Gradients


def gradient_methods(p):
    return {
        "grad": lambda: p.grad(IDS, METRIC, "blocks.0.attn.hook_z")["blocks.0.attn.hook_z"],
        "grad inside": lambda: p.grad(IDS, METRIC, SITE)[SITE],
        "attribution": lambda: p.causal.attribution_patch().run(OTHER, source=IDS, metric=METRIC)["effect"],
        "eap": lambda: p.causal.eap_ig(steps=2).run(IDS, OTHER, metric=METRIC)["score"],
        "relevance": lambda: next(iter(p.attention.relevance().run(IDS, METRIC).tensors.values())),
        "integrated": lambda: next(iter(p.attention.attribution(steps=2).run(IDS, METRIC).tensors.values())),
        "jacobian": lambda: p.lens.jacobian([0]).fit(TEXTS[:1], progress=False).matrices[0],
    }


@pytest.mark.parametrize("frozen", [False, True])
def test_an_mlp_that_passes_no_gradient_fails_the_check_and_gives_no_gradient(llama, frozen):
    llama.model.requires_grad_(not frozen)
    llama.model.model.layers[1].mlp.register_forward_hook(lambda *given: given[2].detach())
    (failed,) = llama.check().failed
    assert "gradient" in failed.name
    for use in gradient_methods(llama).values():
        with pytest.raises(rk.UnsupportedModelError, match=r"No gradient passes.*dequantize=True"):
            use()
    assert llama.causal.patch().run(OTHER, source=IDS, metric=METRIC)["effect"].any()


def test_a_gradient_that_is_wrong_fails_the_check(llama):
    for layer in llama.model.model.layers:
        layer.mlp.register_forward_hook(lambda *given: given[2].detach() + 0 * given[2])
    assert [row.name for row in llama.check().failed] == ["gradients predict a small step"]


def test_a_quantised_checkpoint_can_be_unpacked(tmp_path):
    model = tiny.llama(attention_bias=False, hidden_size=32, intermediate_size=64, head_dim=8, num_key_value_heads=4)
    file, weights = tiny.save(tmp_path, model) / "model.safetensors", {}
    for name, weight in load_file(file).items():
        packed = name.endswith("_proj.weight")
        weights[name] = (4 * weight).to(torch.float8_e4m3fn) if packed else weight
        if packed:
            weights[f"{name}_scale_inv"] = torch.full([n // 32 for n in weight.shape], 0.25)
            model.get_parameter(name).data = weights[name].float() / 4
    save_file(weights, file, {"format": "pt"})
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = transformers.FineGrainedFP8Config(weight_block_size=(32, 32)).to_dict()
    (tmp_path / "config.json").write_text(json.dumps(config))
    p = rk.load(tmp_path, dequantize=True)
    assert p.check().ok
    close(p.run(IDS).logits(), rk.Prober(model).run(IDS).logits())


def every_method(p):
    return gradient_methods(p) | {
        "generate": lambda: p.branch(p.generate(IDS, 3), edits=rk.Edit.zero("blocks.0.attn.hook_v", [2])).logits(),
        "kl": lambda: p.causal.attribution_patch().run(OTHER, source=IDS, metric=rk.KL())["effect"],
        "patch": lambda: p.causal.patch().run(OTHER, source=IDS, metric=METRIC)["effect"],
        "edited grad": lambda: p.grad(IDS, METRIC, "hook_embed", edits=rk.Edit.scale(SITE, torch.ones(48)))["score"],
        "discover": lambda: p.causal.eap().discover(IDS, OTHER, metric=METRIC, selection="grown")["faithfulness"],
        "tuned": lambda: p.lens.tuned([0]).fit(TEXTS, progress=False).matrices[0],
        "dictionary": lambda: p.sae.topk(SITE, 16, 2).fit(TEXTS, tokens=64, batch=16).direction(0),
        "index": lambda: torch.tensor(p.index(SITE, TEXTS, rebuild=True).unit(3).maximum),
        "prune": lambda: p.prune.build(p.prune.heal([1], TEXTS, ridge=0.1)).model.layers[0].mlp.down_proj.weight,
        "check": lambda: torch.tensor(p.check().ok),
    }


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RIKUGAN_HOME", str(tmp_path_factory.mktemp("home")))
        return {name: use() for name, use in every_method(rk.Prober(tiny.llama(), tiny.tokenizer())).items()}


@pytest.mark.parametrize("name", every_method(None))
@pytest.mark.parametrize("setting", ["checkpointing", "inference mode", "built in inference mode", "no_grad"])
def test_training_and_inference_settings_change_no_result(setting, name, usual):
    with torch.inference_mode(setting == "built in inference mode"):
        model = tiny.llama()
    if setting == "checkpointing":
        model.train().gradient_checkpointing_enable()
    with torch.inference_mode("inference" in setting), torch.set_grad_enabled(setting == "checkpointing"):
        found = every_method(rk.Prober(model, tiny.tokenizer()))[name]()
    torch.testing.assert_close(found, usual[name], equal_nan=True, atol=1e-5, rtol=1e-4)


# Precision


def with_large_logits(dtype):
    """As in Pythia, every logit has a large share in common, which changes no probability."""
    model = tiny.build(families.text_config("gpt_neox"))
    model.gpt_neox.final_layer_norm.bias.data[0] = 40
    model.gpt_neox.final_layer_norm.weight.data[0] = 0
    model.get_output_embeddings().weight.data[:, 0] = 40
    return rk.Prober(model.half().to(dtype))


@pytest.mark.filterwarnings("ignore::rikugan.RikuganWarning")
def test_metrics_of_a_half_precision_model_are_unembedded_in_float32():
    def measured(p):
        return [
            *(p.causal.patch(site="z", over="head").run(OTHER, source=IDS, metric=m)["effect"] for m in metrics),
            p.grad(IDS, rk.LogProb(3), "blocks.0.attn.hook_z")["blocks.0.attn.hook_z"],
            p.grad(IDS, METRIC, "hook_embed")["score"],
            p.lens.logit().run(IDS, track=[3])["probs"],
        ]

    metrics = (METRIC, rk.LogProb(3), lambda logits: logits[-1, 3] - logits[-1, 4])
    for half, full in zip(
        measured(with_large_logits(torch.float16)), measured(with_large_logits(torch.float32)), strict=True
    ):
        assert (half - full).norm() < 0.03 * full.norm()


def test_a_model_that_fits_an_accelerator_with_room_to_work_loads_in_float32():
    gpu, billion = torch.device("cuda"), 10**9
    assert loader._precision(None, gpu, billion, 24 * billion) == torch.float32
    assert loader._precision(None, gpu, 5 * billion, 24 * billion) == "auto"
    assert loader._precision("bfloat16", gpu, billion, 24 * billion) == torch.bfloat16


@pytest.mark.parametrize("setting", ["high", "medium"])
def test_the_check_allows_for_products_in_a_lower_precision(setting):
    """Few processors round as TF32 does, so the projections are made to, by an amount that depends on the batch."""
    p = rk.Prober(tiny.llama())

    def rounded(module, args, output):
        return output * (1 + 5e-4 * (output.numel() % 7 / 7))

    for layer in p.model.model.layers:
        layer.self_attn.o_proj.register_forward_hook(rounded)
    assert not p.check().ok
    torch.set_float32_matmul_precision(setting)
    try:
        assert p.check().ok
        assert p.prune.build([1]).config.num_hidden_layers == 2
    finally:
        torch.set_float32_matmul_precision("highest")
