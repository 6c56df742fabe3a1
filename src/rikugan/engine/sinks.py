"""Attention sinks: the tokens on which a model parks its attention, whose activations say nothing of the text.

Position 0 is one whatever stands there, with a stream tens or hundreds of times the usual length. Some models make
more, as Pythia does of the first full stop. Whatever averages, contrasts or indexes activations leaves them out, and
reads text after a BOS, so that no word stands at position 0.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from rikugan.model import sites
from rikugan.model.shape import ModelShape
from rikugan.model.sites import Site

SINK_NORM = 5
"""A later token is a sink if its stream is more than so many times the median length."""


def every_stream(shape: ModelShape) -> list[Site]:
    return [Site(layer, sites.RESID_POST) for layer in range(shape.n_layers)]


def streams_around(wanted: Iterable[Site]) -> set[Site]:
    """The streams that show a sink at these sites: what enters their blocks, and what leaves them."""
    found = set()
    for site in wanted:
        if site.layer:  # the first block is given embeddings, whose lengths mean nothing
            found.add(Site(site.layer - 1, sites.RESID_POST))
        if site.layer is not None and site.kind != sites.RESID_PRE:
            found.add(Site(site.layer, sites.RESID_POST))
    return found


def lengths_of(stream: Tensor) -> Tensor:
    """[..., d_model] -> [...], in float32."""
    return stream.float().norm(dim=-1)


def find_sinks(n_positions: int, lengths: Iterable[Tensor]) -> Tensor:
    """[pos], on the CPU. `lengths` are [pos] each, of one text's stream at some layers."""
    found = torch.arange(n_positions) == 0
    if n_positions > 1 and (listed := [each.cpu() for each in lengths]):
        later = torch.stack(listed)[:, 1:]
        # An infinite length is an overflow. It must reach the caller, which reports it.
        found[1:] = ((later > SINK_NORM * later.median(1, keepdim=True).values) & later.isfinite()).any(0)
    return found
