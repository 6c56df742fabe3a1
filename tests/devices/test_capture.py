"""What a capture and a gradient leave on the device, and jobs on a device that really fills up."""

import gc

import pytest
import torch
from support import tiny

import rikugan as rk
from rikugan.core import memory
from rikugan.engine import planning

pytestmark = pytest.mark.filterwarnings("ignore::rikugan.RikuganWarning")
PROMPTS = torch.randint(3, 280, (16, 24), generator=torch.Generator().manual_seed(0)).tolist()
OTHERS = [[*prompt[:2], 9, *prompt[3:]] for prompt in PROMPTS]
STREAM, PATTERN, METRIC = "blocks.2.hook_resid_post", "blocks.1.attn.hook_pattern", rk.LogitDiff(40, 41)


@pytest.fixture(scope="module")
def on_cpu():
    return rk.Prober(tiny.llama().cpu(), tiny.tokenizer())


@pytest.fixture(scope="module")
def on_device(device):
    return rk.Prober(tiny.llama().to(device), tiny.tokenizer())


def test_a_batch_is_right_wherever_the_model_lies(on_cpu, place):
    p, prompts = rk.Prober(place(tiny.llama()), tiny.tokenizer()), [PROMPTS[0][:5], PROMPTS[1][:9]]
    others, edit = [OTHERS[0][:5], OTHERS[1][:9]], rk.Edit.scale(PATTERN, 0.5, -1, heads=[1])
    for job in (
        lambda p: p.collect(prompts, ["hook_mlp_out", PATTERN], [0, -1], edits=edit).tensors,
        lambda p: p.grad(prompts, METRIC, ["hook_mlp_out", PATTERN], edits=edit).tensors,
        lambda p: p.causal.attribution_patch("pattern", confirm=0).run(prompts, others, METRIC)["effect"],
        lambda p: p.steering_vector(prompts, OTHERS[:2], [0, 2]).vectors,
    ):
        tiny.close(job(p), job(on_cpu))


@pytest.mark.parametrize("site", [STREAM, PATTERN])
def test_only_the_chosen_positions_leave_the_device(on_device, counting, site):
    with counting(cpu=True) as n:
        found = on_device.collect(PROMPTS, site, "last")[site]
    assert n.d2h_bytes <= 1.5 * found.nbytes
    assert n.cpu_flops == 0


def test_attribution_patching_copies_little_but_its_cells(on_device, counting):
    with counting(cpu=True) as n:
        found = on_device.causal.attribution_patch(confirm=0).run(PROMPTS, OTHERS, METRIC)["effect"]
    assert n.d2h_bytes <= 2 * found.nbytes
    assert n.cpu_flops < 0.001 * n.device_flops


def test_a_steering_vector_is_summed_on_the_device(on_device, counting):
    with counting() as n:
        on_device.steering_vector(PROMPTS, OTHERS, positions=slice(1, None))
    assert n.d2h_bytes < 0.1 * 2 * 16 * 24 * 32 * 4


@pytest.mark.parametrize(
    "job",
    [
        lambda p: p.collect(PROMPTS[:2], [STREAM, PATTERN]),
        lambda p: p.collect(PROMPTS[:2], STREAM),
        lambda p: p.grad(PROMPTS[:2], METRIC, [STREAM, PATTERN]),
        lambda p: p.causal.eap().run(PROMPTS[:2], OTHERS[:2], METRIC),
    ],
    ids=["whole pass", "ended early", "gradient", "circuit"],
)
def test_a_batch_is_freed_without_the_garbage_collector(on_device, simulation, job):
    job(on_device)
    gc.collect()
    before = torch.accelerator.memory_allocated(0)
    gc.disable()
    try:
        job(on_device)
        assert torch.accelerator.memory_allocated(0) == before
    finally:
        gc.enable()


def test_cached_blocks_are_free_and_the_setting_caps_a_device(device, rules, monkeypatch):
    before = memory.free_memory(device)
    held = torch.empty(10**6, device=device)
    assert memory.free_memory(device) == before - held.nbytes
    del held
    assert memory.free_memory(device) == before
    monkeypatch.setenv("RIKUGAN_MEMORY_MB", "5")
    assert memory.free_memory(device) == 5 * 10**6


def test_a_graph_is_sized_against_its_device_and_halved_if_that_was_wrong(on_cpu, on_device, rules, monkeypatch):
    def gradient(p):
        return p.grad(PROMPTS[:8], METRIC, "attn.hook_z").tensors

    def leave(n_bytes):
        memory.release_memory()
        rules.memory = torch.accelerator.memory_allocated(0) + n_bytes

    expected = gradient(on_cpu)
    leave(600_000)
    assert planning.rows_per_pass(on_device.binding, 24, graph=True) == 1
    monkeypatch.setattr(planning, "fitting", lambda *_: 10**6)
    tiny.close(gradient(on_device), expected)

    leave(20_000)
    with pytest.raises(rk.MemoryBudgetError, match="ran out of memory"):
        gradient(on_device)
    with pytest.raises(rk.MemoryBudgetError, match="ran out of memory"):
        on_device.run(PROMPTS[0])
    monkeypatch.setattr(memory, "_ALWAYS_FITS", 0)
    with pytest.raises(rk.MemoryBudgetError, match=r"This gradient would take .* is free on \w+:0"):
        gradient(on_device)
