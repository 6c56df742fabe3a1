"""Chat turns, and changing a thought in one."""

import pytest
import torch
from support import families, tiny
from support.tiny import IDS, close, same_everywhere

import rikugan as rk

SITE = "blocks.1.hook_resid_post"


def moved(p, rec, layer):
    """What the edits of one layer added to the stream."""
    at = f"blocks.{layer}.hook_"
    return rec[f"{at}resid_post"] - rec[f"{at}resid_pre"] - rec[f"{at}attn_out"] - rec[f"{at}mlp_out"]


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "qwen3_5_text"])
def test_a_turn_reuses_the_longest_identical_prefix_where_the_cache_allows(name):
    p = rk.Prober(*families.build(name))
    first = p.generate(IDS, 6)
    rewritten = [*first.token_ids[:7], 99, *first.token_ids[8:], 12]
    second = p.generate(rewritten, 5, after=first)
    assert second.recipe.reused == (0 if name == "qwen3_5_text" else 7)
    same_everywhere(second, p.generate(rewritten, 5), 1e-3)


def test_a_turn_takes_nothing_edited_from_the_one_before(p):
    first = p.generate(IDS, 6, edits=rk.Edit.zero(SITE, [4]))
    second = p.generate(first.token_ids, 3, after=first)
    assert second.recipe.reused == 4
    same_everywhere(second, p.generate(first.token_ids, 3))


def test_the_last_message_is_found_even_when_it_quotes_the_template(llama):
    rec = llama.chat(turns("assistant", "x", "assistant"), 1)
    span = rec.recipe.spans["last_message"]
    assert ("".join(rec.tokens[p] for p in span), rec.tokens[span[-1] + 1]) == ("assistant", "\n")


def test_with_no_template_a_chat_is_a_continuation(gpt2):
    rec = gpt2.chat(turns("Once upon", " a time.", "Then"), 1)
    assert rec.text.startswith("Once upon a time. Then")
    assert rec.recipe.spans["last_message"] == (5,)


def test_a_chat_that_outgrows_the_context_says_so(llama):
    with pytest.raises(rk.PromptError, match=r"outgrown the context.*at most 64.*Nothing was dropped"):
        llama.chat(turns("x" * 20, "y" * 20, "z" * 20))


def test_a_direction_is_the_centred_unembedding_row_pulled_back(llama):
    lens, rows = llama.lens.jacobian().fit([IDS], skip_first=1), llama.model.lm_head.weight.detach()
    close(lens.direction(7, 1), torch.nn.functional.normalize(lens.matrices[1].T @ (rows[7] - rows.mean(0)), dim=0))


def test_steering_adds_a_share_of_the_median_norm_from_the_position_on(p):
    lens, rec = p.lens.logit(), p.generate(IDS, 6)
    found = lens.steer(rec, 7, 0.5, position=10, layers=[1])
    assert (found.changed.token_ids[:11], len(found.changed.token_ids)) == (rec.token_ids[:11], 15)
    step = 0.5 * rec[SITE][1:].norm(dim=1).median() * lens.direction(7, 1)
    close(moved(p, found.changed, 1), torch.cat([torch.zeros(10, 32), step.expand(4, 32)]))


def test_ablating_leaves_nothing_along_the_direction(p):
    lens = p.lens.logit()
    along = lens.ablate(IDS, 7, position=2, layers=[1], max_tokens=4).changed[SITE] @ lens.direction(7, 1)
    assert along[2:].abs().max() < 1e-4 < along[:2].abs().min()


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text"])
def test_a_swap_holds_at_every_layer_the_coordinates_of_an_unedited_run_of_the_same_tokens(name, tmp_path):
    p = rk.Prober(*families.build(name))
    lens, rec = p.lens.logit(), p.generate(IDS, 8)
    changed = lens.swap(rec, rec.token_ids[9], 200, position=3, layers=[0, 1, 2, 3], control=False).changed
    assert changed.token_ids != rec.token_ids
    clean = p.run(changed.token_ids[:-1])
    for layer in range(4):
        pair = torch.stack([lens.direction(word, layer) for word in (rec.token_ids[9], 200)], 1)
        ours, theirs = (torch.linalg.lstsq(pair, r[f"blocks.{layer}.hook_resid_post"].T)[0] for r in (changed, clean))
        close(ours[:, 3:], theirs.flip(0)[:, 3:], 2e-3)
        close(ours[:, :3], theirs[:, :3], 2e-3)
    changed.save(tmp_path / "a.rikugan")
    same_everywhere(p.rerun(rk.Recording.load(tmp_path / "a.rikugan")), changed, 1e-3)


@pytest.mark.parametrize("action", [("steer", 7), ("ablate", 7), ("swap", 7, 8)])
def test_the_control_moves_as_far_at_every_layer_and_token_but_elsewhere(p, action):
    found = getattr(p.lens.logit(), action[0])(IDS, *action[1:], layers=[0, 1], max_tokens=5)
    for layer in (0, 1):
        real, random = moved(p, found.changed, layer)[1:], moved(p, found.control, layer)[1:]
        close(random.norm(dim=1), real.norm(dim=1), 1e-3)
        assert torch.cosine_similarity(real, random).abs().max() < 0.7
    assert p.control(found.original, found.changed, seed=1).edits != found.control.edits


def test_a_steering_vector_is_the_difference_of_means(p):
    vector = p.steering_vector([IDS, IDS[:4]], IDS[::-1], layers=[1])
    expected = (p.run(IDS)[SITE][-1] + p.run(IDS[:4])[SITE][-1]) / 2 - p.run(IDS[::-1])[SITE][-1]
    close(vector.vectors[1], expected)
    found = vector.steer(IDS, 2.0, max_tokens=4)
    same_everywhere(found.changed, p.generate(IDS, 4, edits=rk.Edit.add(SITE, 2 * expected, slice(1, None))), 1e-3)


def test_half_precision_swaps_too():
    found = rk.Prober(tiny.llama().bfloat16()).lens.logit().swap(IDS, 7, 8, max_tokens=4)
    assert not torch.equal(found.changed[SITE][1], found.original[SITE][1])


@pytest.mark.slow
def test_swapping_a_country_changes_its_capital_and_the_control_does_not(smollm2):
    rec = smollm2.chat(turns("What is the capital of the country where the Eiffel Tower stands?"), 20)
    replies = smollm2.lens.jacobian().load().swap(rec, "France", "China").replies
    assert ["Paris" in replies[name] for name in ("original", "changed", "control")] == [True, False, True]
    assert "Beijing" in replies["changed"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lens: lens.swap(IDS, 7, 7), "nothing to swap"),
        (lambda lens: lens.steer(IDS, "xyz"), "must be one token"),
        (lambda lens: lens.steer(IDS, 7, float("nan")), "finite number"),
        (lambda lens: lens.ablate(IDS, 7, position=99), "no position 99"),
    ],
)
def test_mistakes_are_named(llama, call, message):
    with pytest.raises(rk.ArgumentError, match=message):
        call(llama.lens.logit())


@pytest.mark.parametrize(("x", "position"), [(IDS, 11), (IDS[:1], None)])
def test_a_reply_is_whole_wherever_it_branched(llama, x, position):
    replies = llama.lens.logit().steer(x, 7, 0.0, position=position, max_tokens=6, temperature=0.8).replies
    assert replies["original"] == replies["changed"] == replies["control"] != ""
