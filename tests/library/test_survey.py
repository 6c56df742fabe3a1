"""The survey of architectures: a sample of every kind, and that it can tell a wrong acceptance."""

import re

import pytest
import transformers as hf

import rikugan as rk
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


@pytest.mark.parametrize(
    ("model_type", "auto", "cause", "advised"),
    [
        ("albert", "AutoModelForMaskedLM", "runs the same block", False),
        ("deberta-v2", "AutoModelForMaskedLM", "`deberta-v2` has no row", True),
        ("t5gemma", "AutoModelForSeq2SeqLM", "encoder-decoder family `t5gemma`", False),
    ],
)
def test_a_refusal_names_its_cause_and_advises_a_spec_only_if_one_can_help(model_type, auto, cause, advised):
    with pytest.raises(rk.UnsupportedModelError, match=cause) as raised:
        rk.Prober(tiny_model(model_type, getattr(hf, auto)))
    assert ("ModelSpec" in str(raised.value)) == advised


def test_a_model_that_merges_its_patches_is_refused_for_that():
    config = hf.SwinConfig(image_size=32, embed_dim=8, depths=[1, 1], num_heads=[1, 2], window_size=2)
    with pytest.raises(rk.UnsupportedModelError, match="changes shape between blocks"):
        rk.Prober(hf.SwinForImageClassification(config))
