"""A recording reads the same whatever goes on around it: earlier reads, autocast, late hooks and other threads."""

import pickle
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
from support import tiny
from support.tiny import IDS

import rikugan as rk

NEURONS, PATTERN = "blocks.1.mlp.hook_post", "blocks.1.attn.hook_pattern"


@pytest.fixture(scope="module")
def p():
    return rk.Prober(tiny.llama(), tiny.tokenizer())


def test_a_branch_never_attends_to_keys_of_its_parent_that_it_left_behind(p):
    def read(lean):
        edit = rk.Edit.scale("blocks.0.hook_mlp_out", 3.0, positions=[12])
        rec = p.branch(p.rerun(p.generate(IDS, 8, lean=lean), edit), 17, max_tokens=3)
        rec.read(NEURONS, [12])  # so the next read computes the parent's pass, skips the edited one, and goes on
        return rec[NEURONS]

    tiny.close(read(True), read(False))


def test_a_head_that_is_read_twice_is_edited_both_times(p):
    rec = p.run(IDS, rk.Edit.zero(PATTERN, heads=[0, 2], keys=[1]))
    tiny.close(rec.read(PATTERN, [6, 3], heads=[2, 1, 2]), rec[PATTERN][[2, 1, 2]][:, [6, 3]])


def test_a_pickled_lean_recording_leaves_its_cache_behind(p):
    rec = p.run(IDS, lean=True)
    expected = rec[NEURONS]
    tiny.close(p.attach(pickle.loads(pickle.dumps(rec.detach(lean=True))))[NEURONS], expected)


@pytest.mark.parametrize("lean", [True, False])
def test_autocast_changes_nothing(p, lean):
    plain, before = p.generate(IDS, 3).detach(), p.generate(IDS, 3, lean=lean)
    with torch.autocast(p.model.device.type, torch.bfloat16):
        within = p.generate(IDS, 3, lean=lean)
        found = before[NEURONS], before[PATTERN], before.head_norms(1)
        assert torch.is_autocast_enabled(p.model.device.type)
    tiny.close(found, (plain[NEURONS], plain[PATTERN], plain.head_norms(1)))
    tiny.same_everywhere(within.detach(), plain)


def test_a_lean_stream_goes_on_in_full_once_a_hook_is_added(p):
    def recorded(lean):
        steps, down = p.stream(IDS, 5, lean=lean), p.model.model.layers[1].mlp.down_proj
        next(steps), next(steps)
        with down.register_forward_pre_hook(lambda _, given: (given[0] * 1.0005,)):
            return list(steps)[-1]

    lean, full = recorded(True), recorded(False)
    assert (lean.lean, lean.recipe.hooked) == (True, True)
    tiny.close(lean.reader.heat(1, 0, 13), full.reader.heat(1, 0, 13))
    tiny.same_everywhere(lean, full)


def test_two_probers_of_one_model_take_turns(p):
    other, started = rk.Prober(p.model, p.processor), []

    def meanwhile(x):
        started.append(pool.submit(other.run, IDS, lean=True))
        assert not wait(started, 0.2).done
        return x

    with ThreadPoolExecutor(1) as pool:
        full = p.run(IDS, rk.Edit.fn(NEURONS, meanwhile))
    rec = started[0].result()
    assert (rec.lean, rec.recipe.hooked) == (True, False)
    tiny.close(rec[NEURONS], full[NEURONS])


def test_no_thread_reads_with_a_model_that_another_is_still_checking(p, monkeypatch):
    rec, started = p.run(IDS), []

    def refuted(*_):
        started.append(pool.submit(rec.logits, 2))
        wait(started, 0.2)
        return False

    monkeypatch.setattr("rikugan.engine.replaying.continues", refuted)
    with ThreadPoolExecutor(1) as pool, pytest.raises(rk.OtherModelError):
        rec.logits(1)
    assert isinstance(started[0].exception(), rk.OtherModelError)
