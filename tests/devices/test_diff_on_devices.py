"""A diff gives the CPU's numbers wherever the tuned model is placed, with the base on another device."""

import pytest
import torch
from support import tiny

import rikugan as rk

PROMPTS = [[5, 17, 3], [60, 42, 31], [9, 42, 7], [8, 23, 11]]


def results(place):
    tuned = tiny.llama().cpu()
    for weight in (tuned.model.layers[2].self_attn.o_proj.weight, tuned.model.layers[2].input_layernorm.weight):
        weight.data[:2] *= -1
    d = rk.diff(tiny.llama().cpu(), place(tuned))
    found = (d.scan(PROMPTS), d.at(PROMPTS[0]), d.weights(1), d.activations(PROMPTS), d.locate(PROMPTS))
    return [{name: x for name, x in each.tensors.items() if not name.endswith(("_low", "_high"))} for each in found]


@pytest.mark.parametrize("placement", ["split", "offloaded"], indirect=True)
def test_every_call_gives_the_same(place):
    torch.testing.assert_close(results(place), results(lambda model: model), atol=1e-3, rtol=1e-3, equal_nan=True)
