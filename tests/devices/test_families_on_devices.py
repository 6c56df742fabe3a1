"""Families with parts of their own (experts, sinks, windows, linear attention, towers), on a model that is spread out.

`RIKUGAN_TEST_DEVICE=fake pytest tests/library/test_conformance.py` runs every family on one simulated device.
"""

import pytest
import torch
from support import families, tiny
from support.workloads import alike

import rikugan as rk

pytestmark = pytest.mark.filterwarnings("ignore::rikugan.RikuganWarning")


def work(model, processor, x):
    p = rk.Prober(model, processor)
    rec, edit = p.generate(x, 2), rk.Edit.zero("blocks.3.attn.hook_z", heads=[1])
    metric, variants = rk.Logit(7), [rk.Edit.scale("blocks.0.hook_mlp_out", 0.5, [-1]), edit]
    branch = p.branch(rec, rec.prompt_length, rk.Edit.scale("blocks.1.hook_resid_pre", 2.0, [rec.prompt_length - 2]))
    return rec, branch, p.sweep(x, variants, metric), p.grad(x, metric, "hook_resid_pre")


@pytest.mark.parametrize("placement", ["split", "offloaded"], indirect=True)
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_text", "qwen3_vl"])
def test_a_family_gives_the_cpus_results(family, place):
    x = rk.Prompt("what?", rk.sample_image()) if family in families.VISION else tiny.IDS
    (model, processor), (reference, _) = families.build(family), families.build(family)
    alike(work(place(model), processor, x), work(reference.cpu(), processor, x))


def inside_experts(model, processor):
    p, site = rk.Prober(model, processor), "blocks.3.mlp.experts.1.hook_post"
    edit = rk.Edit.scale(site, 3.0, neurons=[2])
    scores = [each.score for each in p.why(tiny.IDS, 3, prove=False).expert_neurons(3)]
    return p.run(tiny.IDS)[site], p.sweep(tiny.IDS, [edit], rk.Logit(7)), torch.tensor(scores), p.check().ok


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "placement"), [("deepseek_v3", "split"), ("llama4_text", "offloaded")], indirect=["placement"]
)
def test_the_neurons_inside_experts_are_the_cpus(family, place):
    (model, processor), (reference, _) = families.build(family), families.build(family)
    alike(inside_experts(place(model), processor), inside_experts(reference.cpu(), processor))
