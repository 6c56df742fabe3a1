"""A why about one part: which parts may be asked about, and what of each is explained.

For a neuron that is its activation, along its own sign. For a head it is the length of its output. For an expert it is
the log of its routing weight, which the linearised pass holds still, so its true gradient is taken at the MLP's input.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rikugan.core.errors import ArgumentError, index_in
from rikugan.engine.linear.passes import LinearPass
from rikugan.methods.why.features.activity import ActiveFeatures
from rikugan.methods.why.features.coders import coder_of, known_feature
from rikugan.methods.why.subject import Subject
from rikugan.model import sites
from rikugan.model.binding.tap import AttentionCall
from rikugan.model.sites import Site
from rikugan.views.why_schema import WhyNode, WhyPart

_NAME = re.compile(
    r"(?:(?P<site>[a-z.]*hook_[a-z_]+) )?"
    r"(?P<kind>[a-z]+) ?(?:(?P<layer>\d{1,6})(?:\.(?P<index>\d{1,9}))?)?@(?P<position>\d{1,9})"
)
_SITE_KINDS = {"head": sites.Z, "neuron": sites.MLP_POST, "expert": sites.ROUTER}


def asked_part(subject: Subject, given: WhyPart | WhyNode | str) -> WhyPart:
    """A head, neuron or expert that the model has, at a token that it read."""
    given = given.part if isinstance(given, WhyNode) else given
    found = _NAME.fullmatch(given.strip()) if isinstance(given, str) else None
    fields: Any = dict(given) if isinstance(given, WhyPart) else found and found.groupdict()
    if not fields:
        raise ArgumentError(f"A part is an rk.WhyPart or a name such as 'neuron 9.120@3', and this is {given!r:.80}.")
    if fields["kind"] not in (*_SITE_KINDS, "feature") or None in (fields["layer"], fields["index"]):
        raise ArgumentError(f"Only a head, neuron, expert or feature has causes to show, and this is {given!r:.80}.")
    part, shape = WhyPart(**fields), subject.binding.shape
    if part.kind == "neuron" and part.site is not None:
        raise ArgumentError(f"{part.name} lies inside an expert, and only a whole expert has causes to show.")
    if part.kind == "feature":
        part = known_feature(subject.coders, part)
    else:
        site = shape.site(Site(index_in(part.layer, shape.n_layers, "layer"), _SITE_KINDS[part.kind]).name)
        index_in(part.index, shape.widths[site][0], part.kind)
        if part.kind == "expert":
            shape.site(site.sibling(sites.MLP_IN).name)
    if index_in(part.position, len(subject.fed.ids), "position") < subject.first_blamed:
        raise ArgumentError("Position 0 reads only itself and is never blamed, so a part there has no causes to show.")
    return part


def seeded_sites(subject: Subject) -> list[Site]:
    """What a pass must watch for `part_seed`."""
    if (part := subject.part) is None:
        return []
    if part.kind == "feature":
        return [sites.parse(coder_of(subject.coders, part).site)]
    return [Site(part.layer, sites.MLP_IN if part.kind == "expert" else _SITE_KINDS[part.kind])]


def part_seed(subject: Subject, run: LinearPass) -> tuple[Site, Tensor]:
    """The site at which the gradient of `subject.part` starts, and its seed [pos, ...]."""
    (site,), part = seeded_sites(subject), subject.part
    assert part is not None
    values = run.values[site]
    seed = torch.zeros_like(values, dtype=torch.float32)
    if part.kind == "expert":
        seed[part.position] = _routing_gradient(subject, part, values[part.position])
    elif part.kind == "feature":
        active, cell = (
            ActiveFeatures(subject, coder_of(subject.coders, part), run.values),
            (part.position, part.index or 0),
        )
        seed[part.position] = (active.direction(*cell) * active.code(*cell).sign()).view(values.shape[1:])
    else:
        own = values[part.position, part.index].float()
        seed[part.position, part.index] = (own / own.norm()).nan_to_num(0)
    if not seed.any():
        state = "wasn't chosen, or was the only choice" if part.kind == "expert" else "is zero"
        raise ArgumentError(f"{part.name} {state}, so there is nothing to explain.")
    return site, seed


def with_own_bias(subject: Subject, run: LinearPass, seeded: Tensor) -> Tensor:
    """What is explained, from seed · value. A feature's activation also has its encoder's bias."""
    if (part := subject.part) is None or part.kind != "feature":
        return seeded
    return (
        ActiveFeatures(subject, coder_of(subject.coders, part), run.values).code(part.position, part.index or 0).abs()
    )


class _Routing:
    """Listens to one MLP."""

    weights: Tensor

    def visit(self, site: Site, value: Tensor) -> Tensor:
        if site.kind == sites.ROUTER:
            self.weights = value
        return value

    def attend(self, layer: int, call: AttentionCall) -> tuple[Tensor, Any]:
        return call.run()

    def rotate(self, layer: int, rotation: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return rotation(*args, **kwargs)


def _routing_gradient(subject: Subject, part: WhyPart, stream: Tensor) -> Tensor:
    binding, routing = subject.binding, _Routing()
    mlp, given = binding.parts.blocks[part.layer or 0].mlp, stream[None, None].clone().requires_grad_()
    assert mlp is not None
    with binding.observing(routing, {Site(part.layer, sites.ROUTER)}, grad=True):
        mlp.module(given)
        (gradient,) = torch.autograd.grad(routing.weights[0, part.index].float().log(), given)
    return gradient[0, 0].float().nan_to_num(0, 0, 0)
