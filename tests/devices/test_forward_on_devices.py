"""`p.forward` gives the same gradients on any placement of the model, and leaves its weights trainable."""

import torch
from support import tiny

import rikugan as rk


def gradients(model):
    p, push = rk.Prober(model, tiny.tokenizer()), torch.nn.Parameter(torch.zeros(model.config.hidden_size))
    change = p.low_rank(2)
    out = p.forward([tiny.IDS, tiny.IDS[:3]], rk.Edit.add("blocks.0.hook_mlp_out", push), weights=change)
    out.logits.log_softmax(-1)[:, 3].sum().backward()
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())
    return [each.grad.cpu() for each in (push, *change.parameters())]


def test_gradients_are_those_of_the_cpu(place):
    tiny.close(gradients(place(tiny.llama())), gradients(tiny.llama().cpu()), 1e-3)


def test_a_repair_is_trained_baked_and_read_back_where_the_model_is(place, tmp_path):
    p, keep = rk.Prober(place(tiny.llama())), [list(range(n, n + 2)) for n in range(8)]
    fix = p.repair.correct(tiny.IDS, 7, keep, layers=[2], steps=1)
    assert fix.report.cases[0].repaired > fix.report.cases[0].tuned
    fix.export(tmp_path / "lora", adapter=True)
    edit = rk.Edit.add("blocks.1.hook_resid_post", torch.arange(32) / 32)
    tiny.close(p.repair.bake(edit, keep).prober().run(tiny.IDS).logits(), p.run(tiny.IDS, edit).logits(), 1e-3)
