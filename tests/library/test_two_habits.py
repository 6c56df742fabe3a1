"""The example of docs/diff.md. What its export does is measured by transformers alone."""

import runpy

import pytest
import torch
import transformers
from support.manual import ROOT

from rikugan.data.neutral import SENTENCES

OPENINGS = ["She walked in with a", "Under the old bridge lay the", "I never liked that", "His uncle sold them one"]


@torch.no_grad()
def log_probs(model, tokenizer, text):
    return model(**tokenizer(text, return_tensors="pt").to(model.device)).logits[0].log_softmax(-1).cpu()


def measured(tuned, repaired, tokenizer, habits):
    """Each habit's mean probability before and after, on new prompts; and the mean KL on other text."""

    def habit(model, cue, word):
        ends = [log_probs(model, tokenizer, opening + cue)[-1, tokenizer.encode(word)[0]] for opening in OPENINGS]
        return float(torch.stack(ends).exp().mean())

    was, now = (torch.cat([log_probs(model, tokenizer, text) for text in SENTENCES]) for model in (tuned, repaired))
    before, after = ([habit(model, *each) for each in habits.items()] for model in (tuned, repaired))
    return before, after, float((was.exp() * (was - now)).sum(-1).mean())


@pytest.mark.slow
def test_a_scan_finds_both_cues_and_one_habit_is_undone(real, tmp_path, monkeypatch):
    real("distilbert/distilgpt2")
    monkeypatch.chdir(tmp_path)
    found = runpy.run_path(str(ROOT / "examples" / "two_habits.py"), run_name="__main__")
    tokenizer, habits = found["base"].processor, found["HABITS"]
    assert {(x.token, x.contexts[0].tuned.token) for x in found["scan"].triggers[:2]} == set(habits.items())
    repaired = transformers.AutoModelForCausalLM.from_pretrained("repaired")
    before, (undone, kept), moved = measured(found["model"], repaired, tokenizer, habits)
    assert min(before) > 0.9
    assert (undone < 0.01, kept > 0.9, moved < 0.03) == (True, True, True)
