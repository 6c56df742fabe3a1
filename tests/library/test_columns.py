"""A sweep's columns are named by what all its examples have there, and one example's by its own tokens."""

import csv

import pytest
from support.tiny import close

import rikugan as rk

pytestmark = pytest.mark.filterwarnings("ignore::rikugan.RikuganWarning")

# After BOS and a space, each letter is a token. The subjects are at positions 2-3, 4 and 5-6.
FACTS = [
    ("[[who:cd]]xxxxy", "[[who:ef]]xxxxy"),
    ("xx[[who:g]]xxxy", "xx[[who:h]]xxxy"),
    ("xxx[[who:ij]]xy", "xxx[[who:kl]]xy"),
]
MARKED = [rk.Pair(*map(rk.Prompt.marked, sides), " a", " b") for sides in FACTS]
UNMARKED = [rk.Pair(pair.clean.text, pair.corrupt.text, " a", " b") for pair in MARKED]


def ticks(figure):
    return [label.get_text() for label in figure.axes[0].get_xticklabels()]


@pytest.mark.parametrize(("pairs", "name"), [(MARKED, "who"), (UNMARKED, "difference")])
def test_subjects_in_different_places_share_a_column(llama, pairs, name):
    found = llama.causal.patch("resid_pre", layers=[0]).run(pairs)
    assert found.labels["span"] == [f"before {name}", name, f"after {name}", "last token"]
    assert found["normalized"][0].tolist() == pytest.approx([0, 1, 0, 0], abs=1e-3)
    subjects = [labels[1] for labels in found.metadata["example_labels"]["span"]]
    assert subjects == [f"{text} ({name})" for text in ("ef", "h", "kl")]
    assert ticks(found.plot(example=2))[1] == f"kl ({name})"


def test_prompts_of_different_lengths_need_no_marks_and_those_that_line_up_keep_their_positions(llama):
    patch = llama.causal.patch("resid_pre", layers=[0])
    assert "span" in patch.run([UNMARKED[0], rk.Pair("xcy", "xdy", " a", " b")]).labels
    assert "position" in patch.run([UNMARKED[0], rk.Pair("ghxxxxy", "ijxxxxy", " a", " b")]).labels
    assert "position" in patch.run(UNMARKED[0]).labels


def test_a_position_is_named_by_a_token_only_if_every_example_has_it(llama, tmp_path):
    with pytest.warns(rk.RikuganWarning, match="mixes unlike words"):
        found = llama.causal.patch("resid_pre", "position", [0]).run(MARKED)
    assert found.labels["position"][2:] == [*(f"{n} (varies)" for n in range(2, 7)), "7 x", "8 y"]
    (top,) = found.top(1, "normalized", example=1)
    assert (top["position"], top["normalized"]) == ("4 h", pytest.approx(1, abs=1e-3))
    assert ticks(found.plot(example=1))[4] == "4 h"

    found.to_csv(tmp_path / "one.csv", example=2)
    rows = list(csv.DictReader((tmp_path / "one.csv").read_text("utf-8-sig").splitlines()))
    assert [row["position"] for row in rows][5:7] == ["5 k", "6 l"]
    assert [float(row["effect"]) for row in rows] == pytest.approx(found["effect"][2, 0].tolist(), abs=1e-6)

    alike = [MARKED[0], rk.Pair(*map(rk.Prompt.marked, ("[[who:gh]]xxxxy", "[[who:ij]]xxxxy")), " a", " b")]
    assert llama.causal.patch("resid_pre", "position", [0]).run(alike).labels["position"][2] == "2 (who)"


def test_knocked_out_keys_are_named_in_the_same_way(llama):
    found = llama.causal.knockout(None, layers=[0], over="key").run(["cxy", "dxy"], rk.LogitDiff(" a", " b"))
    assert found.labels["key"][2:4] == ["2 (varies)", "3 x"]
    assert [labels[2] for labels in found.metadata["example_labels"]["key"]] == ["2 c", "2 d"]


@pytest.mark.parametrize("direction", ["denoise", "noise"])
def test_one_example_of_a_sweep_is_the_sweep_of_that_example(llama, direction):
    patch = llama.causal.patch("z", "head", direction=direction)
    whole, alone = patch.run(MARKED), patch.run(MARKED[1])
    drawn = whole.plot(quantity="normalized", example=1).axes[0]
    close(drawn.images[0].get_array().data, alone["normalized"].numpy())
    assert drawn.get_title().endswith("example 1 alone")
    close(whole.plot(quantity="score").axes[0].images[0].get_array().data, whole["score"].mean(0).numpy())


def test_a_partial_result_counts_the_examples_that_were_measured(llama):
    partials = []
    llama.causal.patch("z", "head").run(MARKED, progress=lambda state: partials.append(state.partial()))
    first = next(found for found in partials if found.metadata["n_finished"] == 1)
    assert first["count"].unique().tolist() == [1]
    assert first["baseline"].isnan().tolist() == [False, True, True]
    assert "1 of 3 examples" in first.plot().axes[0].get_title()
