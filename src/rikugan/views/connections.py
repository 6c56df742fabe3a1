"""What feeds a unit and what it feeds, along the direct path through the stream at one position.

A unit writes a vector to the stream. A later unit reads it through its norm, frozen at the observed scale, and its
input weights. These are linear effects with nothing recomputed in between: they only suggest what to ablate.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from rikugan.core.errors import UnsupportedModelError
from rikugan.model import sites
from rikugan.model.norms import FrozenNorm, freeze
from rikugan.model.weights import attention_weights, mlp_weights
from rikugan.recording.recording import Recording
from rikugan.views import quantities
from rikugan.views.overrides import overridden
from rikugan.views.schema import Connections, Link, LinkGroup, TokenEffect, Unit

_SHOWN = 8


def connections(rec: Recording, unit: Unit, position: int) -> Connections:
    if unit.kind == "expert":
        raise UnsupportedModelError(
            "An expert's own output isn't recorded, so it has no connections. Ablate it to see its effect."
        )
    binding = rec.binding("connections")
    with binding.using():
        paths = _Paths(rec)
        written = paths.written_by(unit, position) * (not is_overridden(unit, paths.overridden))
        # A classifier reads its class token only, so no other position has a direct path to the logits.
        effects = (
            paths.logit_effects(written, position)
            if written.any() and not (binding.classifies and position)
            else torch.zeros(0)
        )
        ranked = (effects.topk(min(_SHOWN, len(effects)), largest=largest) for largest in (True, False))
        promoted, suppressed = (
            [
                TokenEffect(token=binding.vocabulary.label(int(token)), effect=float(effect))
                for effect, token in zip(*top, strict=True)
            ]
            for top in ranked
        )
        return Connections(
            upstream=[group for group in paths.upstream(unit, position) if group.links],
            downstream=[group for group in paths.downstream(unit, written, position) if group.links],
            promoted=promoted,
            suppressed=suppressed,
        )


def is_overridden(unit: Unit, outputs: set[str]) -> bool:
    """Whether an edit changed the unit's output after the values that it is computed from."""
    attention = [f"{unit.layer}.attn"]
    later = {"neuron": [f"{unit.layer}.mlp"], "head": attention, "edge": [*attention, f"{unit.layer}.{unit.index}"]}
    return not outputs.isdisjoint(later.get(unit.kind, ()))


class _Paths:
    def __init__(self, rec: Recording) -> None:
        self.rec = rec
        self.binding = rec.binding("connections")
        self.overridden = overridden(rec)

    def at(self, layer: int, kind: str, position: int) -> Tensor:
        return quantities.read(self.rec, layer, kind, [position])[0]

    def has(self, layer: int, kind: str) -> bool:
        return kind in self.rec.shape.layers[layer].paths

    def weight(self, layer: int, name: str) -> Tensor | None:
        return (attention_weights if name[-1] in "QKVO" else mlp_weights)(self.binding, layer).get(name)

    def head_writes(self, layer: int, z: Tensor, position: int) -> Tensor:
        """z [head, d_head] -> [head, d_model]"""
        return self.after(layer, sites.Z, position)(torch.einsum("hd,hdm->hm", z, self.weight(layer, "W_O")))

    def neuron_directions(self, layer: int) -> Tensor:
        """[neuron, d_model], before `after`."""
        directions = self.weight(layer, "W_out")
        assert directions is not None
        return directions

    def after(self, layer: int, kind: str, position: int) -> FrozenNorm:
        """What lies between the heads' or neurons' projection and the stream: any post-norm, and any multiplier."""
        block = self.binding.parts.blocks[layer]
        projection, norm = (block.o_proj, block.attn_post) if kind == sites.Z else (block.mlp_down, block.mlp_post)
        projected = torch.zeros(self.rec.shape.d_model)
        if norm and projection:
            projected = self.binding.call(
                projection, self.at(layer, kind, position).flatten()[None].to(self.binding.dtype)
            )[0].float()
        frozen = freeze(self.binding, norm, projected)
        return FrozenNorm(frozen.gain * block.multiplier, frozen.centres)

    def written_by(self, unit: Unit, position: int) -> Tensor:
        layer, index = unit.layer, unit.index
        if unit.kind == "layer":
            return self.at(layer, sites.RESID_POST, position) - self.at(layer, sites.RESID_PRE, position)
        if unit.kind == "neuron":
            direction = self.after(layer, sites.MLP_POST, position)(self.neuron_directions(layer)[index])
            return self.at(layer, sites.MLP_POST, position)[index] * direction
        z = self.at(layer, sites.Z, position)
        if unit.kind == "edge":
            weight = quantities.pattern(self.rec, layer, [position], index)[0, 0, unit.key]
            values = self.at(layer, sites.V, unit.key)
            z = weight * values.repeat_interleave(len(z) // len(values), 0)
            z = z * self.at(layer, sites.GATE, position) if self.has(layer, sites.GATE) else z
        return self.head_writes(layer, z, position)[index]

    def logit_effects(self, written: Tensor, position: int) -> Tensor:
        """Before any soft cap, and less the mean over the vocabulary, which the softmax ignores."""
        binding = self.binding
        stream = self.at(self.rec.shape.n_layers - 1, sites.RESID_POST, position)
        normed = freeze(binding, binding.parts.final_norm, stream)(written)
        with_it, without = binding.call(
            binding.parts.unembed, torch.stack([normed, normed * 0]).to(binding.dtype)
        ).float()
        effects = binding.readout.uncapped(with_it - without)
        return effects - effects.mean()

    def attn_norm(self, layer: int, position: int) -> FrozenNorm:
        return freeze(
            self.binding, self.binding.parts.blocks[layer].attn_norm, self.at(layer, sites.RESID_PRE, position)
        )

    def mlp_norm(self, layer: int, position: int) -> FrozenNorm:
        source = self.rec.shape.layers[layer].mlp_source
        return freeze(self.binding, self.binding.parts.blocks[layer].mlp_norm, self.at(layer, source, position))

    def neuron_inputs(self, layer: int) -> Iterator[tuple[str, Tensor]]:
        gate, up = self.weight(layer, "W_gate"), self.weight(layer, "W_in")
        named = (("input", up),) if gate is None else (("gate", gate), ("up", up))
        return ((via, weight) for via, weight in named if weight is not None)

    def head_inputs(self, layer: int) -> Iterator[tuple[str, Tensor]]:
        """Each [head, d_model, d_head], with grouped K and V repeated for the heads that they serve."""
        n_heads = self.rec.shape.layers[layer].n_heads
        for via in "QKV":
            if (weight := self.weight(layer, f"W_{via}")) is not None:
                yield via, weight if len(weight) == n_heads else weight.repeat_interleave(n_heads // len(weight), 0)

    def downstream(self, unit: Unit, written: Tensor, position: int) -> list[LinkGroup]:
        neurons, heads = [], []
        feeds_own_mlp = unit.kind in ("head", "edge") and self.has(unit.layer, sites.RESID_MID)
        for layer in range(unit.layer, self.rec.shape.n_layers):
            if layer > unit.layer or feeds_own_mlp:
                seen = self.mlp_norm(layer, position)(written)
                for via, weight in self.neuron_inputs(layer):
                    neurons += _strongest("neuron", layer, position, via, seen @ weight)
            if layer > unit.layer:
                seen = self.attn_norm(layer, position)(written)
                for via, weight in self.head_inputs(layer):
                    heads += _strongest("head", layer, position, via, (seen @ weight).norm(dim=-1))
        return [
            _group("Later neurons", "added to the neuron's input", neurons),
            _group("Later heads", "length added to the head's Q, K or V", heads),
        ]

    def upstream(self, unit: Unit, position: int) -> list[LinkGroup]:
        if unit.kind == "layer":
            return self._parts_of(unit.layer, position)
        neurons, heads = [], []
        for via, at, reads in self._reads(unit, position):
            for layer in range(unit.layer + 1):
                own_heads = unit.kind == "neuron" and self.has(layer, sites.RESID_MID)
                if (layer < unit.layer or own_heads) and self.has(layer, sites.Z):
                    found = self.head_writes(layer, self.at(layer, sites.Z, at), at) @ reads
                    heads += _strongest("head", layer, at, via, _size(found))
                if layer < unit.layer and self.has(layer, sites.MLP_POST):
                    through = self.after(layer, sites.MLP_POST, at).pull_back(reads.T).T
                    found = self.at(layer, sites.MLP_POST, at)[:, None] * (self.neuron_directions(layer) @ through)
                    neurons += _strongest("neuron", layer, at, via, _size(found))
        meaning = "added to this neuron's input" if unit.kind == "neuron" else "length added to this head's Q, K or V"
        heads, neurons = (
            [link for link in links if not is_overridden(link.unit, self.overridden)] for links in (heads, neurons)
        )
        return [_group("Earlier heads", meaning, heads), _group("Earlier neurons", meaning, neurons)]

    def _reads(self, unit: Unit, position: int) -> Iterator[tuple[str, int, Tensor]]:
        """Each input of a unit: its name, the position that it reads, and its directions in the stream [d_model, n].

        A head's K and V are read at the source that contributes most.
        """
        if unit.kind == "neuron":
            for via, weight in self.neuron_inputs(unit.layer):
                yield via, position, self.mlp_norm(unit.layer, position).pull_back(weight[:, unit.index])[:, None]
            return
        source = (
            unit.key
            if unit.kind == "edge"
            else int(quantities.sources(self.rec, unit.layer, unit.index, position)[1].argmax())
        )
        for via, weight in self.head_inputs(unit.layer):
            at = position if via == "Q" else source
            yield via, at, self.attn_norm(unit.layer, at).pull_back(weight[unit.index].T).T

    def _parts_of(self, layer: int, position: int) -> list[LinkGroup]:
        groups, meaning = [], "length of its output"
        if self.has(layer, sites.Z):
            groups.append(
                _group(
                    "Its heads", meaning, _strongest("head", layer, position, "", self.rec.head_norms(layer)[position])
                )
            )
        if self.has(layer, sites.ROUTER):
            routed = _strongest("expert", layer, position, "", self.at(layer, sites.ROUTER, position))
            groups.append(_group("Its experts", "routing weight", routed))
        if self.has(layer, sites.MLP_POST):
            lengths = quantities.neurons(self.rec, layer, position)[2]
            groups.append(_group("Its neurons", meaning, _strongest("neuron", layer, position, "", lengths)))
        return groups


def _size(found: Tensor) -> Tensor:
    """[unit, n] -> [unit]: signed along a single direction, a length for several."""
    return found[:, 0] if found.shape[1] == 1 else found.norm(dim=1)


def _strongest(kind: str, layer: int, position: int, via: str, values: Tensor) -> list[Link]:
    top = values.abs().topk(min(_SHOWN, len(values))).indices.tolist()
    units = (Unit.model_validate({"kind": kind, "layer": layer, "index": index}) for index in top)
    return [Link(unit=unit, position=position, via=via, value=float(values[unit.index])) for unit in units]


def _group(title: str, meaning: str, links: list[Link]) -> LinkGroup:
    ranked = sorted((link for link in links if link.value), key=lambda link: -abs(link.value))
    return LinkGroup(title=title, meaning=meaning, links=ranked[:_SHOWN])
