"""Weight-based methods on adapted layers, against the model that PEFT itself merges."""

import peft
import pytest
import torch
import transformers
from support import adapters, families, tiny
from support.adapters import ENDS, PROJECTIONS, adapted, lora, merged
from support.methods import OF_IMAGES, OF_TEXT, same
from support.tiny import IDS, close
from torch.utils.flop_counter import FlopCounterMode

import rikugan as rk
from rikugan.model.specs.parts import Part
from rikugan.model.weights import stored
from rikugan.views.connections import connections
from rikugan.views.schema import Unit

pytestmark = pytest.mark.filterwarnings("ignore::rikugan.RikuganWarning", "ignore::UserWarning:peft")
TEXTS = ["a b c d e f " * 3, "b a a b f e " * 3]


def two_at_once():
    model = adapted()
    model.add_adapter("second", lora(r=3, target_modules=["v_proj", "down_proj"]))
    model.base_model.set_adapter(["default", "second"])
    return adapters.trained(model, 1)


def tied_gemma():
    sizes = {"num_hidden_layers": 3, "hidden_size": 32, "intermediate_size": 48, "head_dim": 8, "vocab_size": 300}
    return tiny.build(transformers.GemmaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2))


KINDS = {
    "rslora": lambda: adapted(lora(use_rslora=True)),
    "dora": lambda: adapted(lora(use_dora=True)),
    "ia3": lambda: adapted(peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"])),
    "two at once": two_at_once,
    "embeddings and head": lambda: adapted(lora(target_modules=["v_proj", *ENDS])),
    "whole copies": lambda: adapted(lora(modules_to_save=[*ENDS, "input_layernorm"])),
    "trained tokens": lambda: adapted(lora(trainable_token_indices=IDS[:3])),
    "gpt2": lambda: adapted(lora(target_modules=["c_attn", "c_proj", "c_fc"], fan_in_fan_out=True), tiny.gpt2()),
}


@pytest.fixture(scope="module")
def pair():
    model = adapted(lora(target_modules=[*PROJECTIONS, *ENDS]))
    return rk.Prober(model, tiny.tokenizer()), rk.Prober(merged(model), tiny.tokenizer())


@pytest.mark.parametrize("name", OF_TEXT)
def test_a_lora_gives_the_merged_models_numbers_in_every_method(name, pair):
    same(*map(OF_TEXT[name][1], pair), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", OF_IMAGES)
def test_a_lora_gives_the_merged_models_numbers_in_every_method_of_images(name):
    family, _, method = OF_IMAGES[name]
    model, processor = families.build(family)
    projections = [path for path, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    model, x = adapted(lora(target_modules=projections), model), rk.Prompt("what?", image=rk.sample_image())
    same(*(method(rk.Prober(each, processor), x) for each in (model, merged(model))), 2e-3)


def test_a_lora_gives_the_merged_models_views_lenses_and_healing(pair):
    def seen(p):
        rec, plan = p.run(IDS), p.prune.heal([1], TEXTS, ridge=0.1)
        linked = [connections(rec, Unit(kind=kind, layer=1, index=2), 4) for kind in ("head", "neuron")]
        return [
            rec.head_norms(1),
            p.lens.logit().direction("a", 1),
            p.lens.jacobian([1]).fit(TEXTS).direction("b", 1),
            plan.corrections[0],
            p.prune.build(plan)(torch.tensor([IDS])).logits,
            *(numbers_in(each.model_dump()) for each in linked),
        ]

    for found, expected in zip(*map(seen, pair), strict=True):
        assert expected.abs().max() > 0
        close(found, expected, 1e-3)
    assert pair[0].check().ok


def numbers_in(value):
    if isinstance(value, dict | list):
        inner = value.values() if isinstance(value, dict) else value
        return torch.cat([torch.zeros(0), *map(numbers_in, inner)])
    return torch.tensor([value] if isinstance(value, float) else [])


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_adapter_has_the_merged_weights_and_is_exported_merged(kind, tmp_path):
    model = KINDS[kind]()
    p, whole = rk.Prober(model), rk.Prober(merged(model))
    close(dict(p.weights(1)), dict(whole.weights(1)), 1e-5)
    close(*(each.lens.logit().direction(7, 1) for each in (p, whole)))
    exported = transformers.AutoModelForCausalLM.from_pretrained(p.prune.export([1], tmp_path / "out"))
    close(exported(torch.tensor([IDS])).logits[0], whole.run(IDS, [rk.Edit.skip(1)]).logits(), 1e-3)
    on = p.shape.fingerprint
    with model.disable_adapter():
        base = rk.Prober(tiny.gpt2() if kind == "gpt2" else tiny.llama())
        assert p.shape.fingerprint == base.shape.fingerprint != on
        close(dict(p.weights(1)), dict(base.weights(1)), 1e-6)
        close(*(each.prune.build([1]).state_dict() for each in (p, base)), 0)
    assert p.shape.fingerprint == on


def test_training_only_some_tokens_changes_the_model():
    model = adapted(peft.TrainableTokensConfig(token_indices=[5], target_modules=["embed_tokens"]))
    wrapped = adapted(lora(trainable_token_indices=[5]))
    for each in (model, wrapped):
        p = rk.Prober(each)
        before = p.shape.fingerprint
        with torch.no_grad():
            next(x for name, x in each.named_parameters() if "tokens_delta" in name).add_(1)
        assert p.shape.fingerprint != before


def test_an_adapter_on_scaled_and_tied_embeddings_is_exported_untied(tmp_path):
    model = adapted(lora(target_modules=["embed_tokens", "q_proj"]), tied_gemma())
    p = rk.Prober(model)
    exported = transformers.AutoModelForCausalLM.from_pretrained(p.prune.export([1], tmp_path / "out"))
    assert not exported.config.tie_word_embeddings
    close(exported(torch.tensor([IDS])).logits[0], p.run(IDS, [rk.Edit.skip(1)]).logits(), 1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_large_bias_doesnt_swallow_weights_in_half_precision(dtype):
    model = tiny.llama()
    model.model.layers[0].self_attn.k_proj.bias.data[::2] = 300  # as in Qwen2's first layer
    model = adapted(model=model.to(dtype))
    found, expected = (rk.Prober(each).weights(0).W_K for each in (model, merged(model)))
    assert (found - expected).norm() < 2 * torch.finfo(dtype).eps * expected.norm()


def test_reading_a_lora_costs_what_merging_does_and_keeps_nothing():
    layer = peft.inject_adapter_in_model(lora(target_modules=["0"]), torch.nn.Sequential(torch.nn.Linear(512, 256)))[0]
    held = set(vars(layer))
    with FlopCounterMode(display=False) as counted:
        stored(Part("layer", layer.eval()))
    assert counted.get_total_flops() < 0.1 * (2 * 512 * 512 * 256)
    assert set(vars(layer)) == held


def test_a_layer_that_is_not_linear_has_no_matrix():
    class Bottleneck(torch.nn.Linear):
        def forward(self, x):
            return (y := super().forward(x)) + 0.01 * y.relu()

    model = tiny.llama()
    model.model.layers[1].mlp.down_proj.__class__ = Bottleneck
    p = rk.Prober(model)
    assert p.run(IDS).predictions()
    with pytest.raises(rk.UnsupportedModelError, match=r"layers\.1\.mlp\.down_proj.*is not linear"):
        p.weights(1)
    with pytest.raises(rk.UnsupportedModelError, match="can't be pruned safely"):
        p.prune.build([0])


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "prompt tuning"),
        (peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "prefix tuning"),
        (lora(task_type="CAUSAL_LM", alora_invocation_tokens=[5]), "an activated LoRA"),
    ],
)
def test_an_adapter_outside_the_layers_is_refused_by_name(config, name):
    with pytest.raises(rk.UnsupportedModelError, match=f"adapted by {name}"):
        rk.Prober(peft.get_peft_model(tiny.llama(), config))
