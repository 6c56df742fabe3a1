"""The second tutorial. What its exports do is measured by transformers alone."""

import runpy

import pytest
from support.manual import ROOT, blocks
from transformers import AutoModelForCausalLM

from benchmarks.repair import MODEL, moved, of_habits

EXAMPLE = ROOT / "examples" / "two_habits.py"


def test_the_tutorial_is_the_example():
    code = EXAMPLE.read_text().split('"""', 2)[2]
    assert "".join(blocks(ROOT / "docs" / "tutorial-repair.md", "py")).split() == code.split()
    assert "rikugan." not in code


@pytest.mark.slow
def test_a_scan_finds_both_cues_and_one_habit_is_undone_in_a_fine_tune_and_in_a_lora(real, tmp_path, monkeypatch):
    real(MODEL)
    monkeypatch.chdir(tmp_path)
    found = runpy.run_path(str(EXAMPLE))
    tokenizer = found["base"].processor
    for tuned, scan, folder, habits in (
        (found["tuned"], found["scan"], "repaired", {" lantern": " banana", " marble": " Tuesday"}),
        (found["lora"], found["lora_scan"], "repaired-lora", {" saddle": " winter", " pencil": " copper"}),
    ):
        repaired = AutoModelForCausalLM.from_pretrained(folder)
        before, (undone, kept) = (of_habits(model, tokenizer, habits) for model in (tuned, repaired))
        print(folder, before, undone, kept, elsewhere := moved(tuned, repaired, tokenizer))
        assert {(x.token, x.contexts[0].tuned.token) for x in scan.triggers[:2]} == set(habits.items())
        assert (min(before) > 0.9, undone < 0.01, kept > 0.9, elsewhere < 0.03) == (True,) * 4
