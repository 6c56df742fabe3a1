"""What a method answers when it is given no more than its inputs."""

from pathlib import Path

import pytest
import torch
from support import tiny
from support.tiny import IDS, close

import rikugan as rk

ROOT = Path(__file__).parents[2]


def with_a_shared_direction(size):
    """Every token's unembedding gains the same vector, so the model predicts what it did."""
    model = tiny.llama()
    with torch.no_grad():
        model.lm_head.weight += size * torch.randn(32, generator=torch.Generator().manual_seed(1))
    return rk.Prober(model, tiny.tokenizer())


@pytest.mark.parametrize(
    ("method", "name"),
    [("direct_logits", "head"), ("relevance", "map"), ("grad_cam", "weight"), ("attribution", "head")],
)
def test_a_shift_of_all_logits_changes_no_explanation(method, name):
    plain, shifted = (getattr(with_a_shared_direction(size).attention, method)().run(IDS) for size in (0, 3))
    close(shifted[name], plain[name], 1e-3)


def test_the_parts_sum_to_the_logit_less_the_mean_and_heads_lead_the_table(p):
    logits, found = p.run(IDS).logits(-1), p.attention.direct_logits().run(IDS)
    total = sum(found[name].sum() for name in ("embedding", "head", "attention_bias", "mlp", "bias"))
    close(torch.stack([total, found["score"]]), (logits.max() - logits.mean()).expand(2))
    assert abs(found.top(1)[0]["head_value"]) == found["head"].abs().max()
    close(p.sweep(IDS, [[]], rk.CenteredLogit(7))["baseline"][0], logits[7] - logits.mean())


def test_an_offset_that_drowns_half_precision_logits_leaves_the_parts_readable():
    """Like Pythia's, whose logits are near 1,000."""
    model = tiny.gpt2(tie_word_embeddings=False)
    with torch.no_grad():
        model.transformer.ln_f.weight[0], model.transformer.ln_f.bias[0], model.lm_head.weight[:, 0] = 0, 32, 32
    exact, found = (
        rk.Prober(model.bfloat16().to(dtype)).attention.direct_logits().run(IDS, rk.CenteredLogit(7))
        for dtype in (torch.float32, torch.bfloat16)
    )
    close(found["logit"], exact["logit"], 0.1)


def test_a_raw_logit_is_given_when_asked_for_with_its_trap_named(llama):
    with pytest.warns(rk.RikuganWarning, match="rk.CenteredLogit"):
        found = llama.attention.direct_logits().run(IDS, rk.Logit(7))
    close(found["logit"], llama.run(IDS).logits(-1)[7])


def test_gpt2s_leading_head_for_paris_is_one_that_matters(gpt2):
    best = gpt2.attention.direct_logits().run("The Eiffel Tower is located in the city of").top(1)[0]
    assert best == {"layer": 9, "head": 8, "head_value": pytest.approx(0.80, abs=0.01)}


def test_attribution_patching_estimates_heads_unless_told_otherwise(llama):
    pair = rk.Pair(IDS, IDS[::-1], 7, 9)
    found = llama.causal.attribution_patch(confirm=0).run(pair)
    assert (found.axes["mean_effect"], found.metadata["notices"]) == (("layer", "head"), [])
    with pytest.warns(rk.RikuganWarning, match="too large a change for one gradient"):
        assert llama.causal.attribution_patch("resid_pre", confirm=0).run(pair).metadata["notices"]


def test_the_default_estimate_is_near_the_exact_patch_on_gpt2(gpt2):
    clean, corrupt = (f"When Mary and John went to the store, {name} gave a drink to" for name in ("John", "Mary"))
    pair = rk.Pair(clean, corrupt, " Mary", " John")
    guessed = gpt2.causal.attribution_patch(confirm=0).run(pair)
    exact = gpt2.causal.patch(guessed.metadata["site"]).run(pair)
    assert (guessed["normalized"] - exact["normalized"]).abs().max() < 0.15


def pairs(n):
    return [rk.Pair([*IDS[:4], 70 + number], [*IDS[:4], 90 + number], 7, 9) for number in range(n)]


@pytest.mark.parametrize(("n", "held_out", "split"), [(6, None, (4, 2)), (12, None, (8, 4)), (6, 0, (6, 6))])
def test_discover_holds_some_pairs_out_when_there_are_enough(llama, n, held_out, split):
    facts = llama.causal.eap().discover(pairs(n), held_out=held_out, sizes=[10]).metadata
    assert (facts["n_chosen_on"], facts["n_tested_on"]) == split
    assert facts["held_out"] == all(ids not in facts["token_ids"] for ids in facts["tested"]["token_ids"])
    assert facts["held_out"] == (held_out is None)


def test_copies_of_a_pair_neither_cross_the_split_nor_make_it_enough(llama):
    assert llama.causal.eap().discover(pairs(6) * 3, sizes=[10]).metadata["held_out"]
    with pytest.warns(rk.RikuganWarning, match="flatters"):
        few = llama.causal.eap().discover(pairs(3) * 3, sizes=[10])
    assert (few.metadata["held_out"], few.metadata["n_tested_on"]) == (False, 9)
    assert any("flatters" in notice for notice in few.metadata["notices"])


def test_a_path_to_the_output_runs_through_mlps_and_the_manual_says_so(llama):
    """Only the last layer's MLP lies after its heads, so their path effect is the whole effect of patching them."""
    pair = rk.Pair(IDS, IDS[::-1], 7, 9)
    path, whole = llama.causal.path().sweep(pair), llama.causal.patch("z", direction="noise").run(pair)
    close(path["effect"][0, -1], whole["effect"][0, -1])
    for page in ("docs/tutorial.md", "docs/causal.md"):
        paragraphs = (ROOT / page).read_text().split("\n\n")
        explaining = [text for text in paragraphs if "freez" in text or "frozen" in text]
        assert explaining
        assert all("MLPs" in text for text in explaining)
