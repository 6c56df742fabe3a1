"""Naming a why's parts gives the CPU's readings wherever the weights are, and leaves the weights there."""

import pytest
from support import tiny

import rikugan as rk
from rikugan.methods.why.naming.inspecting import unit_readings
from rikugan.views.schema import Unit

PARTS = [rk.WhyPart(kind=kind, layer=layer, index=3, position=4) for kind in ("head", "neuron") for layer in (0, 2)]
TEXTS = ["a quick brown fox", "jumps over"]


def readings(model):
    return rk.Prober(model, tiny.tokenizer()).why(tiny.IDS, prove=False).readings(PARTS, TEXTS).values()


def test_readings_are_the_cpus(place):
    for ours, theirs in zip(readings(place(tiny.llama())), readings(tiny.llama().cpu()), strict=True):
        assert (ours.source, ours.caption) == (theirs.source, theirs.caption)
        assert ours.standout == pytest.approx(theirs.standout, rel=1e-2)
        assert [x.tokens for x in ours.examples] == [x.tokens for x in theirs.examples]


def test_a_units_words_copy_under_a_hundredth_of_the_weights(device, counting):
    model = tiny.llama(hidden_size=256, head_dim=64, intermediate_size=768, vocab_size=4000).to(device)
    rec, size = rk.Prober(model).run(tiny.IDS), sum(weight.nbytes for weight in model.parameters())
    unit_readings(rec, [Unit(kind="head", layer=2, index=0)])
    with counting() as n:
        (reading,) = unit_readings(rec, [Unit(kind="neuron", layer=0, index=7)])
    assert reading.noise
    assert n.d2h_bytes < size / 100
