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
