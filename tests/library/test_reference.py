"""Real checkpoints, against figures computed outside this project and against transformers itself."""

import json
from pathlib import Path

import pytest
import torch
from support.tiny import same_everywhere

import rikugan as rk
from rikugan.views import quantities


@pytest.fixture(params=["gpt2", "smollm2"])
def case(request):
    reference = json.loads((Path(__file__).parents[1] / "data" / f"{request.param}_basics.json").read_text())
    return request.getfixturevalue(request.param), reference


def test_top_tokens_norms_and_neuron_scores_agree_with_the_reference(case):
    p, reference = case
    for expected in reference["prompts"]:
        rec = p.run(expected["prompt"])
        assert rec.token_ids == expected["token_ids"]
        for found, wanted in zip(rec.predictions(), expected["top5"], strict=True):
            assert (found.id, found.token) == (wanted["id"], wanted["token"])
            assert found.prob == pytest.approx(wanted["prob"], abs=1e-4)
            assert found.logit == pytest.approx(wanted["logit"], abs=2e-3)
        heat = quantities.heat(rec, range(rec.n_positions))
        for part, name in enumerate(["resid_delta_norm", "attn_out_norm", "mlp_out_norm"]):
            torch.testing.assert_close(heat[:, part], torch.tensor(expected[name]), rtol=5e-4, atol=0)
        signed = rec["blocks.5.mlp.hook_post"][-1] * p.weights(5).W_out.norm(dim=1)
        drawn = quantities.neurons(rec, 5, rec.n_positions - 1)[2]
        for scores, name in ((signed, "top_neurons_layer5"), (drawn, "top_neurons_layer5_by_abs")):
            assert scores.topk(5).indices.tolist() == [row["neuron"] for row in expected[name]]
            assert scores.topk(5).values.tolist() == pytest.approx(
                [abs(row["score"]) for row in expected[name]], rel=5e-4
            )


def test_logits_are_the_unhooked_models_to_the_bit(case):
    p, _ = case
    rec = p.run("The Eiffel Tower is in")
    with torch.no_grad():
        ids = torch.tensor([rec.token_ids])
        assert torch.equal(rec.logits(), p.model(ids).logits[0])
        assert torch.equal(rec.logits(-1), p.model(ids, logits_to_keep=1).logits[0, -1])


def test_greedy_tokens_are_those_of_generate_and_the_recording_equals_one_uncached_run(case):
    p, _ = case
    rec = p.generate("The Eiffel Tower is in", max_tokens=12)
    prompt = torch.tensor([rec.token_ids[: rec.prompt_length]])
    assert rec.token_ids == p.model.generate(prompt, max_new_tokens=12, do_sample=False, pad_token_id=0)[0].tolist()
    same_everywhere(rec, p.run(rec.token_ids[:-1]), 2e-3)


@pytest.mark.slow
def test_the_self_check_passes_and_the_revision_is_known(case):
    p, _ = case
    assert p.check().ok
    assert len(p.shape.revision) == 40
    assert p.shape.dtype == "float32"


def test_a_chat_uses_the_template_and_ends_on_its_stop_token(smollm2):
    chat = [{"role": "user", "content": "What is the capital of France? Answer in one short sentence."}]
    rec = smollm2.generate(chat, max_tokens=40)
    template = smollm2.processor.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert rec.token_ids[: rec.prompt_length] == template
    assert "Paris" in rec.continuation
    assert (rec.stop_reason, rec.tokens[-1]) == ("stop_token", "<|im_end|>")


@pytest.mark.slow
def test_in_bfloat16_a_branch_repeats_its_parent_exactly(real):
    p = real("smollm2", dtype="bfloat16")
    parent = p.generate("Once upon a time there was", max_tokens=12, temperature=0.9, seed=3)
    idle = rk.Edit.scale("blocks.3.hook_resid_post", 1.0, positions=[2])
    for at, edits in ((parent.prompt_length, []), (parent.prompt_length + 5, []), (parent.prompt_length + 5, [idle])):
        branch = p.branch(parent, at=at, edits=edits)
        assert branch.token_ids == parent.token_ids
        assert torch.equal(branch["blocks.29.hook_resid_post"], parent["blocks.29.hook_resid_post"])


@pytest.mark.slow
def test_a_long_generation_fits_150_mb_with_every_site_readable_at_every_frame(gpt2):
    rec = gpt2.generate(list(range(1000, 1128)), max_tokens=200, stop_at_eos=False)
    assert (rec.n_frames, rec.n_positions) == (200, 327)
    assert rec.sites == list(gpt2.sites())
    for t in range(200):
        frame = rec.frame(t)
        for site in rec.sites if t in (0, 199) else rec.sites[t::200]:
            assert frame[site].shape[1 if "pattern" in site or "scores" in site else 0] == 128 + t
    rec.detach()
    assert rec.nbytes <= 150e6


@pytest.mark.slow
def test_gpt2s_context_limit_is_named(gpt2):
    with pytest.raises(rk.PromptError, match=r"empty.*1024"):
        gpt2.run("")
    with pytest.raises(rk.PromptError, match=r"1192 tokens.*at most 1024"):
        gpt2.run(" a" * 1192)
    with pytest.warns(rk.RikuganWarning, match="after 4 new tokens.*at most 1024"):
        rec = gpt2.generate(" a" * 1020, max_tokens=10, sites=["blocks.0.hook_resid_pre"])
    assert (len(rec.token_ids), rec.stop_reason) == (1024, "context")


def test_characters_that_span_tokens_stay_readable(gpt2):
    text = "鬱蒼 🧪 naïve"
    rec = gpt2.run(text)
    assert rec.text == text
    assert rec.tokens[:3] == ["鬱(1/3)", "鬱(2/3)", "鬱(3/3)"]
    assert rec.tokens[6:] == [" 🧪(1/3)", "🧪(2/3)", "🧪(3/3)", " naïve"]
    assert gpt2.run(rec.token_ids[:1]).tokens == ["<0xE9>"]
    for length in range(1, len(rec.token_ids)):
        for state in gpt2.stream(rec.token_ids[:length], max_tokens=2):
            shown = "".join(
                [*state.tokens, state.text, state.continuation, *(c.token for c in state.predictions(k=20))]
            )
            assert not set(shown) & set("Ġ\ufffd")


def test_a_short_and_a_long_prompt_in_one_batch_equal_their_solo_runs(gpt2):
    prompts = ["Hello there", "The Eiffel Tower is located in the"]
    found = gpt2.collect(prompts, "blocks.11.hook_resid_post")
    assert found["example"].bincount().tolist() == [2, 9]
    solo = torch.cat([rec["blocks.11.hook_resid_post"] for rec in gpt2.run(prompts)])
    torch.testing.assert_close(found["blocks.11.hook_resid_post"], solo, atol=2e-3, rtol=1e-4)


def test_a_one_token_metric_refuses_longer_answers(gpt2):
    with pytest.raises(rk.ArgumentError, match=r"two one-token answers.*New York"):
        gpt2.attention.direct_logits().run("I live in", rk.LogitDiff(" New York", " New Delhi"))
