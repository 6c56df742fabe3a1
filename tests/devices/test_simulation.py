"""The simulated device refuses and counts what it says it does. Otherwise the tests on it would prove nothing."""

import pytest
import torch
from support import tiny


def test_it_refuses_what_cuda_and_mps_refuse(rules):
    x = torch.ones(3, device="fake")
    for other in ("cpu", "fake:1"):
        with pytest.raises(RuntimeError, match="same device"):
            x + torch.ones(3, device=other)
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()
    with pytest.raises(RuntimeError, match="generator"):
        x.normal_(generator=torch.Generator())
    with pytest.raises(NotImplementedError, match="int64"):
        x.long()[None] @ x.long()[:, None]
    assert (x.double() * torch.tensor(2))[torch.tensor([0])].tolist() == [2]
    rules.mps = True
    for device in ("fake", "cpu"):
        with pytest.raises(TypeError, match="float64"):
            x.to(device, torch.float64)


def test_a_copy_that_does_not_block_arrives_when_its_own_device_is_waited_for(counting):
    x = torch.ones(2, 3, device="fake:1")
    with counting(cpu=True) as n:
        copy = (x @ x.T).to("cpu", non_blocking=True)
        torch.accelerator.synchronize(0)
        assert copy.isnan().all()
        torch.accelerator.synchronize(x.device)
        assert (copy @ copy).tolist() == [[18, 18], [18, 18]]
    assert (n.syncs, n.d2h_copies, n.d2h_bytes, n.device_flops, n.cpu_flops) == (2, 1, 16, 24, 16)


def test_memory_runs_out_and_freed_blocks_stay_reserved(rules):
    torch.accelerator.empty_cache()
    rules.memory = torch.accelerator.memory_allocated(0) + 10**7
    x = torch.empty(10**7, dtype=torch.uint8, device="fake")
    with pytest.raises(torch.OutOfMemoryError):
        x.clone()
    del x
    assert torch.accelerator.get_memory_info(0)[0] == 0
    torch.accelerator.empty_cache()
    assert torch.accelerator.get_memory_info(0)[0] >= 10**7


@pytest.mark.parametrize("build", [tiny.gpt2, tiny.llama])
def test_plain_transformers_gives_the_cpus_logits_in_each_placement(build, place, placement, device):
    ids, model = torch.tensor([tiny.IDS]), place(build())
    assert len({weight.device for weight in model.parameters()}) == (2 if placement in ("split", "offloaded") else 1)
    with torch.no_grad():
        tiny.close(model(ids.to(device)).logits, build().cpu()(ids).logits)
