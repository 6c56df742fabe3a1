"""Results with the sizes of a 70B model's, made of random numbers, and a method that hands them out."""

from contextlib import contextmanager
from functools import cache
from typing import Literal

import torch

import rikugan as rk
from rikugan.core.results.description import TopWords
from support.plugins import own_registry

LAYERS, HEADS, NEURONS, TOKENS, EDGES = 80, 64, 14_336, 3000, 1_000_000


def neurons(generator):
    effect = torch.randn(2, LAYERS, NEURONS, generator=generator) ** 3
    return rk.ProbeResult({"effect": effect}, {"effect": ("example", "layer", "neuron")})


def words(generator):
    shape, vocabulary = (LAYERS, TOKENS, 5), {str(token): f" w{token}" for token in range(2000)}
    tensors = {"ids": torch.randint(2000, shape, generator=generator), "probs": torch.rand(shape, generator=generator)}
    said = rk.ResultDescription(
        quantities=[rk.Quantity(name="top", title="top word", tensor="probs", at={"k": 0}, worded=True)],
        words=TopWords(ids="ids", scores="probs", vocabulary=vocabulary),
    )
    labels = {"pos": [f" t{position}" for position in range(TOKENS)]}
    return rk.ProbeResult(tensors, dict.fromkeys(tensors, ("layer", "pos", "k")), labels, description=said)


def circuit(generator):
    heads = [(layer, head) for layer in range(LAYERS) for head in range(HEADS)]
    nodes = [rk.GraphNode(name=f"{layer}.{head}", kind="head", layer=layer, index=head) for layer, head in heads]
    ends = torch.randint(len(nodes) - HEADS, (2, EDGES), generator=generator).sort(0).values
    tensors = {"flow": torch.randn(EDGES, generator=generator), "source": ends[0], "target": ends[1] + HEADS}
    said = rk.ResultDescription(graph=rk.SparseGraph(nodes=nodes, weight="flow"))
    return rk.ProbeResult(tensors, dict.fromkeys(tensors, ("edge",)), description=said)


@cache
def _results():
    return {make.__name__: make(torch.Generator().manual_seed(0)) for make in (neurons, words, circuit)}


@contextmanager
def large_results():
    """The results by kind. Meanwhile the method `large` gives the one of its `kind`."""
    with own_registry():

        @rk.register_method(
            "large", title="Large", question="What is it like?", returns="Noise.", reads="prompt", answer="unused"
        )
        class Large(rk.MethodOptions):
            kind: Literal["neurons", "words", "circuit"] = "neurons"
            """Which result."""

            def run(self, p, x, metric, progress, cancel):
                return _results()[self.kind]

        yield _results()
