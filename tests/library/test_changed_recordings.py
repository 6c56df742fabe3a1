"""A recording and a model that has changed never give a mixture of the two."""

import copy

import pytest
import torch
from support import tiny
from support.changing import with_lora
from support.tiny import IDS, close

import rikugan as rk

NOTHING = [rk.Edit.scale("blocks.1.hook_mlp_out", 1.0, [-1])]
DERIVED = "blocks.0.mlp.hook_pre"


def plain_logits(model, ids=IDS):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0]


def reuses(p, rec):
    return [
        lambda: p.rerun(rec, NOTHING),
        lambda: p.branch(rec, max_tokens=2),
        lambda: p.generate([*IDS, 5], 2, after=rec),
    ]


def assert_refused(uses):
    for use in uses:
        with pytest.raises(rk.OtherModelError, match="has changed"):
            use()


def gate(p):
    return p.model.model.layers[0].mlp.gate_proj.weight


def test_a_recording_with_an_adapter_off_is_not_continued_with_it_on(llama):
    wrapped = with_lora(llama.model)
    with wrapped.disable_adapter():
        off, expected = llama.run(IDS), plain_logits(llama.model)
    on = llama.run(IDS)
    assert_refused([*reuses(llama, off), lambda: off[DERIVED], lambda: llama.lens.logit().run(off)])
    close(off.logits(), expected)  # the adapter touches neither the final norm nor the unembedding
    close(llama.rerun(on, NOTHING).logits(), plain_logits(llama.model))
    with wrapped.disable_adapter():
        close(llama.rerun(off, NOTHING).logits(), expected)
        assert_refused(reuses(llama, on))


@pytest.mark.parametrize("read_before", [False, True])
@pytest.mark.parametrize("handle", [lambda weight: weight.data, torch.Tensor.detach], ids=["data", "counted"])
def test_a_write_in_place_is_refused_until_it_is_undone(llama, handle, read_before):
    rec, kept = llama.run(IDS), gate(llama).detach().clone()
    expected = (rec if read_before else rk.Prober(copy.deepcopy(llama.model)).run(IDS))[DERIVED]
    handle(gate(llama))[3] += 0.5
    assert_refused([lambda: rec[DERIVED], lambda: rec.frame(0)[DERIVED], *reuses(llama, rec)])
    handle(gate(llama)).copy_(kept)
    close(rec[DERIVED], expected)
    close(llama.rerun(rec, NOTHING).logits(), plain_logits(llama.model))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_recording_made_after_a_write_through_data_is_the_new_models(dtype, tmp_path):
    p = rk.Prober(tiny.llama().to(dtype))
    old = p.generate(IDS, 3)
    gate(p).data[3] += 0.5
    new, saved = p.generate(IDS, 3), p.run(IDS)
    saved.save(tmp_path / "a.rikugan")
    fresh = rk.Prober(copy.deepcopy(p.model))
    close(new[DERIVED], fresh.generate(IDS, 3)[DERIVED])
    assert p.branch(new).token_ids == new.token_ids
    assert_refused(reuses(p, old))
    fresh.attach(rk.Recording.load(tmp_path / "a.rikugan"))
    assert_refused([lambda: rk.Prober(tiny.llama().to(dtype)).attach(rk.Recording.load(tmp_path / "a.rikugan"))])


def test_a_write_that_was_undone_leaves_its_recording_to_neither_model(llama):
    kept = gate(llama).detach().clone()
    gate(llama).data[3] += 0.5
    rec = llama.run(IDS)
    gate(llama).data.copy_(kept)
    assert_refused([lambda: rec[DERIVED], *reuses(llama, rec)])


def test_a_recording_under_a_users_hook_is_continued_only_under_it(llama):
    with llama.model.model.layers[0].mlp.register_forward_hook(lambda *given: given[2] * 2):
        rec, expected = llama.run(IDS), plain_logits(llama.model)
        close(llama.rerun(rec, NOTHING).logits(), expected)
    close(rec.logits(), expected)
    assert_refused(reuses(llama, rec))


def test_a_generation_stops_when_the_model_changes_under_it(llama):
    stream = llama.stream(IDS, 5)
    next(stream)
    gate(llama).detach().mul_(2)
    assert_refused([lambda: next(stream)])


def test_a_recording_is_saved_with_what_is_still_true_of_it(llama, tmp_path):
    rec = llama.run(IDS)
    stream, last = rec["blocks.2.hook_resid_post"], plain_logits(llama.model)[-1].argmax()
    llama.model.lm_head.weight.data.neg_()
    assert_refused([rec.logits, lambda: rec.predictions(2)])
    rec.save(tmp_path / "a.rikugan")
    loaded = rk.Recording.load(tmp_path / "a.rikugan")
    assert torch.equal(loaded["blocks.2.hook_resid_post"], stream)
    assert loaded.predictions(-1)[0].id == last
    assert rk.Prober(tiny.llama()).attach(loaded).predictions(2)[0].id == plain_logits(tiny.llama())[2].argmax()


def test_a_proof_doesnt_call_the_users_function_again(llama):
    calls = []
    rec = llama.run(IDS, rk.Edit.fn("blocks.0.hook_mlp_out", lambda x: calls.append(1) or torch.rand_like(x), [4]))
    assert rec.logits().shape[0] == len(IDS)
    assert len(calls) == 1
