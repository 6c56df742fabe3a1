"""`rk.load` onto devices: where the weights go, in what precision, and what counts as free."""

import gc

import pytest
import torch
from support import families, placements, tiny
from support.workloads import TEXTS, alike

import rikugan as rk

pytestmark = pytest.mark.filterwarnings("ignore::rikugan.RikuganWarning")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"), tiny.llama().to("cpu", torch.bfloat16))


@pytest.fixture
def float32_bytes():
    return sum(weight.nbytes for weight in tiny.llama().parameters())


def leave_free(rules, n_bytes):
    gc.collect()
    torch.accelerator.empty_cache()
    rules.memory = torch.accelerator.memory_allocated(0) + n_bytes


@pytest.mark.parametrize(
    ("family", "placement"),
    [("gpt2", "mps"), ("gpt2", "split"), ("gpt2", "offloaded"), ("mixtral", "offloaded")],
    indirect=["placement"],
)
def test_a_model_loads_into_each_placement_and_is_pruned_there(family, placement, device, tmp_path):
    model, tokenizer = families.build(family)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    spread = placement in ("split", "offloaded")
    options = {"device_map": placements.device_map(model, placement, device.type)} if spread else {}
    p = rk.load(tmp_path / "model", offload_folder=tmp_path / "offloaded", **options)
    on_the_cpu = rk.load(tmp_path / "model", device="cpu")
    assert [p.binding.layer_device(layer).index for layer in range(4)] == [0, *[int(placement == "split")] * 3]
    assert not p.model.use_kernels
    assert p.check().ok
    assert p.shape.fingerprint == on_the_cpu.shape.fingerprint
    alike(p.generate(tiny.IDS, 2), on_the_cpu.generate(tiny.IDS, 2))

    plan = on_the_cpu.prune.heal([2], TEXTS[:1], ridge=1)
    small = p.prune.build(plan)
    assert {weight.device for weight in small.parameters()} == {weight.device for weight in p.model.parameters()}
    exported = rk.load(p.prune.export(plan, tmp_path / "small"), device="cpu")
    alike(exported.run(tiny.IDS).logits(), on_the_cpu.run(tiny.IDS, plan.edits).logits())


def test_blocks_that_pytorch_has_cached_count_as_free(folder, rules, device, float32_bytes):
    leave_free(rules, room := 10 * float32_bytes)
    torch.empty(room, dtype=torch.uint8, device=device)
    assert torch.accelerator.get_memory_info(0)[0] == 0
    assert rk.estimate(folder).free_bytes == room
    assert rk.load(folder).shape.dtype == "float32"


def test_a_model_that_was_dropped_makes_room(folder, rules, device, float32_bytes):
    leave_free(rules, room := 10 * float32_bytes)
    cycle = [torch.empty(room, dtype=torch.uint8, device=device)]
    cycle.append(cycle)
    del cycle
    assert rk.load(folder).shape.dtype == "float32"


def test_a_crowded_device_gets_the_checkpoints_precision_and_a_full_one_a_refusal(folder, rules, float32_bytes):
    leave_free(rules, int(1.5 * float32_bytes))
    assert rk.load(folder).shape.dtype == "bfloat16"
    leave_free(rules, float32_bytes // 4)
    with pytest.raises(rk.MemoryBudgetError, match="device_map='auto'"):
        rk.load(folder)
    with pytest.raises(rk.ArgumentError, match=r"no fake:2 device.*fake, cpu"):
        rk.load(folder, device="fake:2")
