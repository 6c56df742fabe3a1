"""Where prompts don't match token for token, a result says what was patched, and how much is within reach."""

import pytest
import torch
from support.tiny import close

import rikugan as rk

SHORT, LONG = (rk.Prompt.marked(f"x[[name:{name}]]yz") for name in ("q", "klm"))
METRIC = rk.LogitDiff(7, 9)


@pytest.mark.parametrize(
    ("run", "source", "uneven", "label"),
    [
        (LONG, SHORT, "end", "name (last 1 of 3 tokens)"),
        (SHORT, LONG, "end", "name (from the last 1 of 3 tokens)"),
        (SHORT, LONG, "mean", "name (mean of 3 source tokens)"),
        (LONG, SHORT, "mean", "name (1 source token in all 3)"),
        ([SHORT, LONG], [LONG, LONG], "end", "name (uneven in 1 of 2 pairs)"),
        (LONG, rk.Prompt.marked("x[[name:rst]]yz"), "end", "name"),
    ],
)
def test_a_spans_label_says_what_was_patched(llama, run, source, uneven, label):
    found = llama.causal.patch("resid_pre", "span", uneven=uneven).run(run, source, METRIC)
    assert found.labels["span"] == ["before name", label, "after name", "last token"]
    assert ("reach" in found.tensors) == (label != "name")


@pytest.mark.parametrize(("site", "stream"), [("resid_pre", "hook_resid_pre"), ("z", "hook_resid_post")])
def test_reach_is_the_effect_of_patching_every_match(llama, site, stream):
    def score(x, edits=()):
        logits = llama.run(x, edits).logits(-1)
        return logits[7] - logits[9]

    with pytest.warns(rk.RikuganWarning, match="don't match token for token"):
        found = llama.causal.patch(site, "span").run(LONG, SHORT, METRIC)
    own = [position for position, match in enumerate(found.metadata["alignment"][0]) if match]
    for layer in range(3):
        name = f"blocks.{layer}.{stream}"
        patched = score(LONG, rk.Edit.set(name, llama.run(SHORT)[name], own))
        close(found["reach"][layer], ((patched - score(LONG)) / (score(SHORT) - score(LONG))).expand(4), 1e-3)
    assert "patching every match reaches" in found.plot().axes[0].get_xlabel()


def test_all_layers_at_once_and_estimates_have_a_reach_too(llama):
    joint = llama.causal.patch("resid_post", "layer", joint=True).run(LONG, SHORT, METRIC)
    close(joint["reach"], torch.tensor(1.0))
    exact, guessed = (
        make("z").run(LONG, SHORT, METRIC) for make in (llama.causal.patch, llama.causal.attribution_patch)
    )
    close(guessed["reach"], exact["reach"])


def test_a_cell_that_falls_short_has_all_that_is_within_reach(gpt2):
    clean, corrupt = (
        rk.Prompt.marked(f"The company [[name:{x}]] is based in") for x in ("Toyota", "Volkswagen Group AG")
    )
    with pytest.warns(rk.RikuganWarning, match="at layer 0 moves the score by 0"):
        found = gpt2.causal.patch("resid_pre", "span", [0]).run(rk.Pair(clean, corrupt, " Japan", " Germany"))
    best = found.top(1)[0]
    assert best["span"] == "name (last 1 of 3 tokens)"
    assert best["reach"] < 0.8
    assert best["normalized"] == pytest.approx(best["reach"], abs=0.1)
