"""The linearised pass stays on the device, takes its seeds together, and needs little memory for a long prompt."""

import gc

import pytest
import torch
from support import families, tiny
from support.tiny import IDS, close

import rikugan as rk
from rikugan.engine import planning
from rikugan.engine.forward import FINAL
from rikugan.engine.linear.passes import linearised
from rikugan.methods.why.subject import subject_of

pytestmark = pytest.mark.filterwarnings("error:There is a performance drop")


def why_of(p, x=IDS):
    return p.why(x, 3, against=4, prove=False)


def test_scores_are_the_cpus_and_leave_the_weights_as_they_were(place, placement, counting):
    p = rk.Prober(place(tiny.llama()))
    with counting(cpu=True) as n:
        why = why_of(p)
    close(why.tensors, why_of(rk.Prober(tiny.llama().cpu())).tensors)
    assert n.cpu_flops == 0, n.where["cpu_flops"]
    assert placement == "offloaded" or n.syncs <= 10, n.where["syncs"]
    assert all(isinstance(weight, torch.nn.Parameter) and weight.requires_grad for weight in p.model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("placement", ["split", "offloaded"], indirect=True)
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_text", "qwen3_vl"])
def test_a_family_gives_the_cpus_scores(family, place):
    x = rk.Prompt("what?", rk.sample_image()) if family in families.VISION else IDS
    (model, processor), (reference, _) = families.build(family), families.build(family)
    close(
        why_of(rk.Prober(place(model), processor), x).tensors, why_of(rk.Prober(reference.cpu(), processor), x).tensors
    )


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_thirty_seeds_take_about_as_many_launches_as_one_and_no_waits(family, device, counting):
    p = rk.Prober(families.build(family)[0].to(device))
    with linearised(p.binding, subject_of(p.binding, IDS, 3, 4, None).fed, ()) as run:
        seeds = torch.randn(30, *run.values[FINAL].shape).to(device)
        with counting() as one:
            alone = run.pull({FINAL: seeds[7:8]}, []).tokens
        with counting() as all_together:
            together = run.pull({FINAL: seeds}, []).tokens
    close(together[7], alone[0])
    assert all_together.launches < 1.5 * one.launches
    assert all_together.syncs == 0, all_together.where["syncs"]


@pytest.mark.slow
@pytest.mark.parametrize("placement", ["one", "offloaded"], indirect=True)
def test_a_graph_that_does_not_fit_is_computed_again_by_block(place, rules, monkeypatch):
    def deep():
        return tiny.llama(num_hidden_layers=10, hidden_size=64, intermediate_size=1024)

    p, ids = rk.Prober(place(deep())), IDS * 7
    gc.collect()
    held = torch.accelerator.memory_allocated(0)
    torch.accelerator.reset_peak_memory_stats(0)
    whole = why_of(p, ids)
    rules.memory = held + (torch.accelerator.max_memory_allocated(0) - held) // 2
    found = why_of(p, ids)
    close((found["token"], found["head"]), (whole["token"], whole["head"]))
    monkeypatch.setattr(planning, "graph_fits", lambda *_, **__: True)  # as when the estimate is too low
    close(why_of(p, ids)["head"], whole["head"])
