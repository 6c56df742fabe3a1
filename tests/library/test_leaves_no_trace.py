"""The user's hooks, flags and process-wide functions are as they were after every call, failed or not."""

import gc
import threading
import weakref
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import tiny
from support.tiny import IDS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

import rikugan as rk


def state_of(model):
    modules = [(m.training, list(m._forward_hooks), list(m._forward_pre_hooks)) for m in model.modules()]
    patched = (dict(vars(ALL_ATTENTION_FUNCTIONS)), modeling_llama.apply_rotary_pos_emb)
    return modules, patched, [weight.requires_grad for weight in model.parameters()], model.config.to_dict()


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt, rk.CancelledError])
@pytest.mark.parametrize("method", ["run", "generate"])
def test_after_a_failure_our_hooks_are_gone_and_the_users_stays(p, failure, method):
    calls, cancel = [], threading.Event()
    p.binding.parts.blocks[0].mlp.module.register_forward_hook(lambda _, args, out: calls.append(1) or out * 2)
    baseline = p.model(torch.tensor([IDS])).logits[0].detach()
    p.model.train()
    p.binding.parts.blocks[1].whole.module.eval()
    before = state_of(p.model)

    def fail(x):
        if failure is not rk.CancelledError:
            raise failure
        cancel.set()
        return x

    with pytest.raises(failure):
        getattr(p, method)(IDS, edits=[rk.Edit.fn("blocks.1.attn.hook_pattern", fail)], cancel=cancel)
    assert state_of(p.model) == before
    assert torch.equal(p.run(IDS).logits(), baseline)
    assert len(calls) == 3


def test_no_hook_stands_while_a_stream_is_paused(p):
    before, stream = state_of(p.model), p.stream(IDS, max_tokens=5, edits=[rk.Edit.skip(0)])
    next(stream)
    assert state_of(p.model) == before


def test_a_stream_goes_on_after_the_user_has_cleared_all_hooks(llama):
    expected, stream = llama.generate(IDS, 4), llama.stream(IDS, 4)
    next(stream), next(stream)
    for module in llama.model.modules():
        module._forward_hooks, module._forward_pre_hooks = OrderedDict(), OrderedDict()
    tiny.same_everywhere(list(stream)[-1], expected, 0)


def test_another_model_or_thread_passes_through_untouched(llama):
    other, ids, seen = tiny.llama(seed=1), torch.tensor([IDS]), []
    expected = [other(ids).logits, llama.model(ids).logits]
    plain = llama.run(IDS, [rk.Edit.zero("blocks.1.attn.hook_q")])

    def meanwhile(x):
        with ThreadPoolExecutor(1) as pool:
            seen.extend([other(ids).logits, pool.submit(lambda: llama.model(ids).logits).result()])
        return x

    rec = llama.run(IDS, [rk.Edit.fn("blocks.1.hook_resid_pre", meanwhile), rk.Edit.zero("blocks.1.attn.hook_q")])
    assert all(map(torch.equal, seen, expected))
    tiny.same_everywhere(rec, plain, 0)


def test_two_probers_can_work_at_once():
    probers = [rk.Prober(tiny.llama(seed=seed)) for seed in range(3)]
    before = state_of(probers[0].model)

    def work(p):
        return p.generate(IDS, 30, edits=[rk.Edit.scale("blocks.1.attn.hook_k", 3)]).token_ids

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, probers)) == [work(p) for p in probers]
    assert state_of(probers[0].model) == before


@pytest.mark.slow
def test_200_runs_leave_nothing_behind_with_the_cycle_collector_off(p):
    def tensors():
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    def work():
        edits = [rk.Edit.zero("blocks.1.attn.hook_pattern", heads=[0]), rk.Edit.add("blocks.0.hook_resid_mid", 1.0)]
        return weakref.ref(p.branch(p.generate(IDS, 2, edits=edits), 9, max_tokens=1)), weakref.ref(p.run(IDS, edits))

    work()
    gc.collect()
    gc.disable()
    try:
        before = tensors()
        alive = [reference() for _ in range(200) for reference in work()]
        assert not any(alive)
        assert tensors() == before
    finally:
        gc.enable()
