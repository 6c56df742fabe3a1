"""`make gpu-report` runs on the CPU with tiny models, so that it still works on the day that there is a GPU."""

import os
import sys

import pytest
from support import forked

import rikugan as rk
from benchmarks.sizes import models, report


@pytest.mark.slow
def test_every_stage_passes_and_is_written_to_one_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", forked.python())
    code = report.main(["--device", "cpu", "--tiny", "--minutes", "60", "--out", str(file := tmp_path / "report.md")])
    written = file.read_text("utf-8")
    assert (code, written.count(": passed, ")) == (0, 5), written
    for row in ("Recorded generation", "Gradients of 8 prompts", "Head sweep", "inspector"):
        assert written.count(row) == 2, row


def test_a_stage_that_fails_or_is_stopped_keeps_what_it_printed():
    failing = report.Stage("Failing", ["-c", "print('so far'); raise SystemExit('the cause')"], 1)
    passed, section = report.run(failing, 60, dict(os.environ))
    assert (passed, "FAILED" in section, "so far" in section, "the cause" in section) == (False, True, True, True)
    passed, section = report.run(
        report.Stage("Endless", ["-c", "import time; time.sleep(600)"], 1), 0.1, dict(os.environ)
    )
    assert (passed, "OUT OF TIME" in section) == (False, True)


def test_the_self_check_passes_with_a_tokenizer_that_knows_no_english():
    assert rk.Prober(*models.build("Llama-3.1-8B", "cpu", tiny=True)).check().ok
