"""The survey of architectures: a sample of every kind, and that it can tell a wrong acceptance."""

import re

import pytest
import transformers as hf

import rikugan as rk
from rikugan.model.specs.tasks import LOADERS
from scripts import survey_architectures as survey
from scripts.tiny_models import tiny_model

SAMPLE = {
    "text": ("arcee", "opt", "bloom", "qwen2_moe", "jamba", "granite_swa", "minicpm5_moe", "deepseek_v2"),
    "fill-mask": ("electra",),
    "seq2seq": ("t5",),
    "classify": ("vit",),
    "vision-language": ("llava",),
}


def published():
    accepted = survey.TARGET.read_text().partition("## Accepted")[2].partition("\n## ")[0]
    return set(re.findall(r"^\| `(.+?)` \| (.+?) \|", accepted, re.MULTILINE))


def test_the_manual_counts_at_least_140_types_and_none_that_is_wrong():
    text, n_types = survey.TARGET.read_text(), len({name for name, _ in published()})
    assert n_types >= 140
    assert f"**{n_types} model types are accepted.**" in text
    assert "## Bound but wrong" not in text


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "task"), [(name, task) for task, names in SAMPLE.items() for name in names])
def test_a_sample_of_the_accepted_still_is(model_type, task):
    assert (model_type, task) in published()
    found = survey.verdict(model_type, task)
    assert found.outcome == "accepted", found.detail


@pytest.mark.parametrize(("weight", "where"), [("lm_head", "logits"), ("model.layers.3.self_attn.q_proj", "")])
def test_another_model_is_told_apart(weight, where):
    model, eager = (tiny_model("llama", hf.AutoModelForCausalLM, attention=kernel) for kernel in (None, "eager"))
    p = rk.Prober(model)
    assert survey.disagreement(p, eager, "text") is None
    eager.get_submodule(weight).weight.data *= 1.05
    assert f"{where} is off by" in survey.disagreement(p, eager, "text")


def test_the_manual_has_no_refusal_that_only_says_what_was_looked_for():
    refused = survey.TARGET.read_text().partition("## Refused")[2].partition("\n## ")[0]
    vague = re.findall(r"^.*(?:was not found|\| It fails the test|doesn't fit it).*$", refused, re.MULTILINE)
    assert [row for row in vague if "The refusal gives a spec" not in row] == []


@pytest.mark.parametrize(
    ("model_type", "auto", "cause"),
    [
        ("albert", "MaskedLM", "runs the same block"),
        ("mvp", "Seq2SeqLM", "encoder-decoder family `mvp`"),
        ("xlm", "MaskedLM", r"several lists \(transformer.attentions"),
        ("perceiver", "MaskedLM", "For 5 tokens its blocks work on 8 positions"),
        ("reformer", "MaskedLM", "Beside the stream, its blocks hand on `hidden_states`"),
        ("fnet", "MaskedLM", "padding changes its values"),
        ("musicgen", "CausalLM", "4 tokens at each position"),
        ("gemma3n_text", "CausalLM", "4 streams, stacked before the batch"),
    ],
)
def test_what_no_spec_can_describe_is_named_and_no_spec_is_advised(model_type, auto, cause):
    with pytest.raises(rk.UnsupportedModelError, match=cause) as raised:
        rk.Prober(tiny_model(model_type, getattr(hf, f"AutoModelFor{auto}")))
    assert "ModelSpec" not in str(raised.value)


def test_the_spec_that_a_refusal_advises_gives_the_models_own_streams_and_logits():
    model_type, task = "rwkv", "text"
    model = tiny_model(model_type, getattr(hf, LOADERS[task].name))
    with pytest.raises(rk.UnsupportedModelError, match=f"`{model_type}` has no row") as raised:
        rk.Prober(model)
    p = rk.Prober(model, spec=survey.advised_spec(raised.value))
    assert survey.disagreement(p, model, task) is None
    with pytest.raises(rk.SiteError, match="takes each block whole"):
        p.shape.site("blocks.0.hook_mlp_out")


def test_a_model_that_merges_its_patches_is_refused_for_that():
    config = hf.SwinConfig(image_size=32, embed_dim=8, depths=[1, 1], num_heads=[1, 2], window_size=2)
    with pytest.raises(rk.UnsupportedModelError, match="changes shape between blocks"):
        rk.Prober(hf.SwinForImageClassification(config))
