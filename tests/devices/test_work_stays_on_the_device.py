"""Counts: heavy arithmetic is done on the model's device, and little comes back from it."""

import gc

import pytest
import torch
from support import tiny
from support.workloads import TEXTS, alike

import rikugan as rk

pytestmark = pytest.mark.filterwarnings("ignore::rikugan.RikuganWarning")

WIDTH = 128
WINDOWS = [tiny.IDS, tiny.IDS[::-1], tiny.IDS[1:], tiny.IDS[2:]]
MATRIX = 4 * WIDTH**2


def wide():
    """Its d_model² and its vocabulary are large beside a window's streams."""
    return tiny.llama(hidden_size=WIDTH, vocab_size=4000)


@pytest.fixture(scope="module")
def p(device):
    return rk.Prober(wide().to(device), tiny.tokenizer())


def weight_bytes(p):
    return sum(weight.nbytes for weight in p.model.parameters())


@pytest.mark.parametrize("placement", ["split", "offloaded"], indirect=True)
def test_a_pruned_model_is_built_and_evaluated_where_the_original_is(place, counting):
    p = rk.Prober(place(wide()), tiny.tokenizer())
    plan = rk.PrunePlan([2], {1: torch.eye(WIDTH) / 10})
    with counting(cpu=True) as n:
        found = p.prune.evaluate(plan, WINDOWS[:1])
    alike(found, rk.Prober(wide().cpu(), tiny.tokenizer()).prune.evaluate(plan, WINDOWS[:1], quick=True))
    assert n.cpu_flops == 0, n.where["cpu_flops"]


@pytest.mark.parametrize("placement", ["split", "offloaded"], indirect=True)
def test_a_distillation_is_trained_where_the_model_is_and_exported_from_there(place, counting, tmp_path):
    p, windows = rk.Prober(place(tiny.llama()), tiny.tokenizer()), [tiny.IDS, tiny.IDS[::-1], tiny.IDS[1:]]
    with counting(cpu=True) as n:
        small = p.prune.distill([1], windows)
    assert n.cpu_flops == 0, n.where["cpu_flops"]
    small.export(tmp_path / "small", evaluation=p.prune.evaluate(small, WINDOWS[3:], quick=True))


def test_evaluating_brings_back_no_weights_and_no_logits(p, counting):
    with counting() as one:
        p.prune.evaluate([1], WINDOWS[:1], quick=True)
    with counting() as four:
        p.prune.evaluate([1], WINDOWS, quick=True)
    assert four.d2h_bytes - one.d2h_bytes == 3 * 16, four.where["d2h_bytes"]
    in_identity = [size for line, size in one.where["d2h_bytes"].items() if "identity" in line]
    assert sum(in_identity) < weight_bytes(p) / 10


def test_healing_brings_back_a_windows_streams_and_not_its_moments(p, counting):
    with counting(cpu=True) as one:
        p.prune.heal([2], WINDOWS[:1], ridge=1)
    with counting() as four:
        p.prune.heal([2], WINDOWS, ridge=1)
    assert one.cpu_flops == 0, one.where["cpu_flops"]
    assert four.d2h_bytes - one.d2h_bytes < MATRIX


def test_the_tuned_lens_stays_on_the_device_until_its_fit_ends(p, counting):
    lens = p.lens.tuned()
    steps = lens.fitting(WINDOWS)
    next(steps)
    with counting(cpu=True) as n:
        next(steps)
    assert n.cpu_flops == 0, n.where["cpu_flops"]
    assert n.d2h_bytes + n.h2d_bytes < MATRIX
    assert sum(count for line, count in n.where["syncs"].items() if "tuned" in line) <= 2 * p.shape.n_layers + 2
    assert lens.matrices[0].is_cpu
    steps.close()
    assert all(tensor.is_cpu for tensor in (*lens.data.matrices.values(), *lens.data.carried.values()))


def test_on_a_crowded_device_they_work_in_pieces_and_give_the_same(p, rules):
    def work():
        plan = p.prune.heal([2], TEXTS, ridge=1)
        lens = p.lens.tuned([0, 1]).fit(TEXTS)
        return (
            dict(plan.corrections),
            dict(lens.matrices),
            lens.evaluate(TEXTS),
            p.prune.evaluate([1], TEXTS, quick=True),
        )

    expected = work()
    gc.collect()
    rules.memory = torch.accelerator.memory_allocated(0) + 1_000_000
    alike(work(), expected)
