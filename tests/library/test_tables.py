"""A result as rows: every value is there, and numbers are numbers."""

import csv

import pytest
import torch
from support.tiny import IDS

import rikugan as rk

METRIC = rk.LogitDiff(7, 9)


def table(result, path, name=None):
    result.to_csv(path, name)
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("name", ["head", "neuron"])
def test_a_tensor_named_after_its_axis_keeps_its_values(llama, tmp_path, name):
    found = llama.attention.direct_logits(neurons=True).run(IDS, METRIC)
    written = [float(row[f"{name}_value"]) for row in table(found, tmp_path / "a.csv", name)]
    assert written == pytest.approx(found[name].flatten().tolist(), rel=1e-6)
    best = found.top(2, name)[0]
    assert best[f"{name}_value"] == found[name][best["layer"], best[name]]
    assert abs(best[f"{name}_value"]) == found[name].abs().max()


def test_strengths_and_layers_are_numbers(llama, tmp_path):
    found = llama.causal.steer(torch.ones(32), [1], [-2, 0.5]).run(IDS, METRIC)
    assert [row["strength"] for row in table(found, tmp_path / "a.csv")] == ["-2", "0.5"]
    assert {(cell["layer"], cell["strength"]) for cell in found.top()} == {(1, -2), (1, 0.5)}


def test_text_that_looks_like_a_number_stays_text(llama, tmp_path):
    found = llama.sweep(IDS, {"-2": rk.Edit.skip(1), "9": []}, METRIC)
    assert [cell["variant"] for cell in found.top()] == ["-2", "9"]
    assert [row["variant"] for row in table(found, tmp_path / "a.csv")] == ["'-2", "9"]


def test_a_tensor_that_only_repeats_its_axis_gets_no_second_column():
    tensors = {"size": torch.tensor([0, 30]), "faithfulness": torch.tensor([0.0, 0.5])}
    curve = rk.ProbeResult(tensors, dict.fromkeys(tensors, ("size",)), {"size": ["0", "30"]})
    assert curve.top(1) == [{"size": 30, "faithfulness": 0.5}]
