"""What feeds a unit and what it feeds, along the direct path through the stream at one position.

A unit writes a vector to the stream. A later unit reads it through its norm, frozen at the observed scale, and its
input weights. These are linear effects with nothing recomputed in between: they only suggest what to ablate.
Where blocks scale, normalise or mix the stream, the vector goes through each of those junctions, frozen too.

It takes one pass over the weights, in float32 on their own devices. Only the strongest few links come to the host.
A lean recording runs the other layers' blocks on that one token, since repeating their whole passes would cost a run.
"""

from __future__ import annotations

import time
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from rikugan.core.errors import UnsupportedModelError
from rikugan.engine.linear.heads import before_the_matrix, is_one_matrix
from rikugan.model import sites, weights
from rikugan.model.norms import FrozenNorm, freeze
from rikugan.model.precision import float32_rows, linear_in_float32
from rikugan.model.sites import Site
from rikugan.model.streams.junctions import Junction, junction
from rikugan.recording.recording import Recording
from rikugan.views import quantities
from rikugan.views.overrides import overridden
from rikugan.views.schema import Connections, Link, LinkGroup, TokenEffect, Unit

_SHOWN = 8
_HEAD_INPUTS = {"Q": sites.Q, "K": sites.K, "V": sites.V}
_SECONDS_OF_A_TURN = 0.25


def connections(rec: Recording, unit: Unit, position: int) -> Connections:
    if unit.kind == "expert":
        raise UnsupportedModelError(
            "An expert's own output isn't recorded, so it has no connections. Ablate it to see its effect."
        )
    paths = _Paths(rec, unit.layer)
    binding = paths.binding
    with binding.using():
        written = paths.written_by(unit, position) * (not is_overridden(unit, paths.overridden))
        writes = bool(written.any())
        # Where the head reads the class token only, no other position has a direct path to the logits.
        unread = binding.traits.pooled and position and not rec.shape.pooling
        read = writes and not unread and binding.traits.output != "embedding"
        streams = paths.onward(unit, written, position) if writes else {}
        read = read and position >= rec.source_length  # nor has any of a source's positions
        effects = paths.logit_effects(streams[None], position) if read else torch.zeros(0)
    ranked = (effects.topk(min(_SHOWN, len(effects)), largest=largest) for largest in (True, False))
    promoted, suppressed = (
        [
            TokenEffect(token=binding.vocabulary.label(token), effect=effect)
            for effect, token in zip(top.values.tolist(), top.indices.tolist(), strict=True)
            if effect * sign >= 0  # with few classes, each is among both the highest and the lowest
        ]
        for sign, top in zip((1, -1), ranked, strict=True)
    )
    downstream = paths.downstream(unit, streams, position) if writes else []
    return Connections(
        upstream=[group for group in paths.upstream(unit, position) if group.links],
        downstream=[group for group in downstream if group.links],
        promoted=promoted,
        suppressed=suppressed,
    )


def is_overridden(unit: Unit, outputs: set[str]) -> bool:
    """Whether an edit changed the unit's output after the values that it is computed from."""
    attention = [f"{unit.layer}.attn"]
    later = {"neuron": [f"{unit.layer}.mlp"], "head": attention, "edge": [*attention, f"{unit.layer}.{unit.index}"]}
    return not outputs.isdisjoint(later.get(unit.kind, ()))


class _Links(NamedTuple):
    """One layer's links of one kind, with a value for each of its units."""

    kind: str
    layer: int
    position: int
    via: str
    values: Tensor


class _Input(NamedTuple):
    """One input of a unit: its name, the position that it reads, and its directions in the stream [n, d_model]."""

    via: str
    position: int
    directions: Tensor
    layer: int
    """The one that reads it. Borrowed K and V are read by the layer that lends them."""


class _Paths:
    """Whatever is of a layer lies on that layer's device."""

    def __init__(self, rec: Recording, own_layer: int) -> None:
        self.rec, self.own_layer = rec, own_layer
        self.binding = rec.binding("connections")
        self.overridden = overridden(rec)

    def each_layer(self, layers: Iterable[int], work: Callable[[int], None]) -> None:
        """Holding the model, but letting others have their turn now and then."""
        waiting = deque(layers)
        while waiting:
            with self.binding.using():
                until = time.monotonic() + _SECONDS_OF_A_TURN
                work(waiting.popleft())
                while waiting and time.monotonic() < until:
                    work(waiting.popleft())

    def at(self, layer: int, kind: str, position: int) -> Tensor:
        """In the unit's own layer, the very values that the rest of the inspector shows."""
        reader = replace(self.rec.reader, alone=layer != self.own_layer)
        site = self.rec.shape.site(Site(layer, kind).name)
        return reader.read(site, position, position + 1)[0].float().to(self.binding.layer_device(layer))

    def has(self, layer: int, kind: str) -> bool:
        return kind in self.rec.shape.layers[layer].paths

    def junction(self, layer: int, output: str, position: int) -> Junction:
        if not self.works(layer, output, position):
            return Junction()
        return junction(self.binding, layer, output, lambda kind: self.at(layer, kind, position))

    def onward(self, unit: Unit, written: Tensor, position: int) -> dict[Site | None, Tensor]:
        """What the unit wrote, as part of the stream that each later sublayer reads, by its output. None is the end."""
        layers = self.rec.shape.layers
        later = [Site(n, output) for n in range(unit.layer, len(layers)) for output in layers[n].outputs]
        own = Site(unit.layer, sites.ATTN_OUT if unit.kind in ("head", "edge") else layers[unit.layer].outputs[-1])
        stream = written if unit.kind == "layer" else self.junction(unit.layer, own.kind, position).written(written)
        found: dict[Site | None, Tensor] = {}
        for site in later[later.index(own) + 1 :]:
            found[site] = stream = stream.to(self.binding.layer_device(site.layer or 0))
            stream = self.junction(site.layer or 0, site.kind, position).carried(stream)
        return found | {None: stream}

    def weight(self, layer: int, name: str) -> Tensor:
        found = weights.named(self.binding, layer, name)
        assert found is not None
        return found[0]

    def inputs(self, layer: int, names: Iterable[str]) -> dict[str, Tensor]:
        """Those of the matrices that the layer has."""
        return {name: found[0] for name in names if (found := weights.named(self.binding, layer, name))}

    def neuron_inputs(self, layer: int) -> dict[str, Tensor]:
        found = self.inputs(layer, ("gate", "in"))
        names = {"gate": "gate", "in": "up" if "gate" in found else "input"}
        return {names[name]: weight for name, weight in found.items()}

    def through_output(self, layer: int, z: Tensor) -> Tensor:
        """z [head, d_head] -> [head, d_model], before `after`."""
        pieces = float32_rows(self.weight(layer, "O"), z.device)
        return torch.cat([(z[heads, None] @ w_o)[:, 0] for heads, w_o in pieces])

    def after(self, layer: int, kind: str, position: int) -> FrozenNorm:
        """What lies between the heads' or neurons' projection and the stream: any post-norm, and any multiplier."""
        block = self.binding.parts.blocks[layer]
        projection, norm = (block.o_proj, block.attn_post) if kind == sites.Z else (block.mlp_down, block.mlp_post)
        projected = torch.zeros(self.rec.shape.d_model, device=self.binding.layer_device(layer))
        if norm and projection:
            given = self.at(layer, kind, position).flatten()[None].to(self.binding.dtype)
            projected = self.binding.call(projection, given)[0].float()
        frozen = freeze(self.binding, norm, projected)
        return FrozenNorm(frozen.gain * block.multiplier, frozen.centres)

    def written_by(self, unit: Unit, position: int) -> Tensor:
        layer, index = unit.layer, unit.index
        if unit.kind == "layer":
            return self.at(layer, sites.RESID_POST, position) - self.at(layer, sites.RESID_PRE, position)
        if unit.kind == "neuron":
            active = self.at(layer, sites.MLP_POST, position)[index]
            return active * self.after(layer, sites.MLP_POST, position)(self.weight(layer, "out")[index].to(active))
        z = self.at(layer, sites.Z, position)
        if unit.kind == "edge":
            weight = float(quantities.pattern(self.rec, layer, [position], index)[0, 0, unit.key])
            values = self.at(layer, sites.V, unit.key)
            z = weight * values.repeat_interleave(len(z) // len(values), 0)
            z = z * self.at(layer, sites.GATE, position) if self.has(layer, sites.GATE) else z
        return self.after(layer, sites.Z, position)(z[index] @ self.weight(layer, "O")[index].to(z))

    def logit_effects(self, written: Tensor, position: int) -> Tensor:
        """Before any soft cap, and less the mean over the vocabulary, which the softmax ignores."""
        binding = self.binding
        stream = self.at(self.rec.shape.n_layers - 1, sites.RESID_POST, position)
        normed = freeze(binding, binding.parts.final_norm, stream)(written.to(stream))
        matrix = binding.parts.unembed
        if not is_one_matrix(binding):
            at, rows = (position, None) if binding.shape.pooling else (None, [position])
            matrix, (normed,) = before_the_matrix(
                binding, self.rec.read(sites.FINAL_NORM, rows)[None], normed[None], at
            )
        given = torch.stack([normed, normed * 0]).to(binding.dtype)
        with_it, without = binding.call(matrix, given).float()
        effects = binding.readout.uncapped(with_it - without)
        return effects if binding.shape.separate_outputs else effects - effects.mean()

    def attn_norm(self, layer: int, position: int) -> FrozenNorm:
        norm, seam = self.binding.parts.blocks[layer].attn_norm, self.binding.parts.seam
        if seam is not None and position < self.rec.source_length and layer >= seam.n_encoder:  # for cross-attention
            return freeze(self.binding, seam.encoder_norm, self.at(seam.n_encoder - 1, sites.RESID_POST, position))
        return freeze(self.binding, norm, self.at(layer, sites.RESID_PRE, position))

    def works(self, layer: int, kind: str, position: int) -> bool:
        return position in self.rec.shape.own_positions(Site(layer, kind), self.rec.source_length)

    def mlp_norm(self, layer: int, position: int) -> FrozenNorm:
        source = self.rec.shape.layers[layer].mlp_source
        return freeze(self.binding, self.binding.parts.blocks[layer].mlp_norm, self.at(layer, source, position))

    def downstream(self, unit: Unit, streams: dict[Site | None, Tensor], position: int) -> list[LinkGroup]:
        neurons, heads = list[_Links](), list[_Links]()
        feeds_own_mlp = unit.kind in ("head", "edge") and self.has(unit.layer, sites.RESID_MID)

        def read_by(layer: int) -> None:
            if (
                (layer > unit.layer or feeds_own_mlp)
                and self.has(layer, sites.MLP_POST)
                and self.works(layer, sites.MLP_POST, position)
            ):
                seen = self.mlp_norm(layer, position)(streams[Site(layer, sites.MLP_OUT)])
                for via, weight in self.neuron_inputs(layer).items():
                    neurons.append(_Links("neuron", layer, position, via, linear_in_float32(seen, weight.T)))
            if layer > unit.layer and self.has(layer, sites.V):
                seen = self.attn_norm(layer, position)(streams[Site(layer, sites.ATTN_OUT)])
                n_heads = self.rec.shape.layers[layer].n_heads
                reading = (via for via, kind in _HEAD_INPUTS.items() if self.works(layer, kind, position))
                for via, weight in self.inputs(layer, reading).items():
                    added = torch.cat([(piece.mT @ seen) for _, piece in float32_rows(weight, seen.device)])
                    served = added.norm(dim=-1).repeat_interleave(n_heads // len(weight))
                    heads.append(_Links("head", layer, position, via, served))

        self.each_layer(range(unit.layer, self.rec.shape.n_layers), read_by)
        return [
            _group("Later neurons", "added to the neuron's input", neurons),
            _group("Later heads", "length added to the head's Q, K or V", heads),
        ]

    def upstream(self, unit: Unit, position: int) -> list[LinkGroup]:
        with self.binding.using():
            if unit.kind == "layer":
                return self._parts_of(unit.layer, position)
            inputs = list(self._inputs_of(unit, position))
        neurons, heads = list[_Links](), list[_Links]()

        def written_in(layer: int) -> None:
            """From the last layer to the first, so that each input is taken back one junction at a time."""
            own_heads = unit.kind == "neuron" and self.has(layer, sites.RESID_MID)
            for output in reversed(self.rec.shape.layers[layer].outputs):
                attends = output == sites.ATTN_OUT
                fed = [n for n, each in enumerate(inputs) if layer < each.layer or (attends and own_heads)]
                joins = {at: self.junction(layer, output, at) for at in {inputs[n].position for n in fed}}
                pulled = []
                for n in fed:
                    joining, found = (
                        joins[inputs[n].position],
                        inputs[n].directions.to(self.binding.layer_device(layer)),
                    )
                    pulled.append(inputs[n]._replace(directions=joining.pull_written(found)))
                    inputs[n] = inputs[n]._replace(directions=joining.pull_carried(found))
                kept = not is_overridden(Unit(kind="neuron", layer=layer), self.overridden)
                if pulled and attends and self.has(layer, sites.Z):
                    heads.extend(self._heads_feeding(layer, pulled))
                elif pulled and not attends and self.has(layer, sites.MLP_POST) and kept:
                    neurons.extend(self._neurons_feeding(layer, pulled))

        self.each_layer(range(unit.layer, -1, -1) if inputs else (), written_in)
        meaning = "added to this neuron's input" if unit.kind == "neuron" else "length added to this head's Q, K or V"
        return [_group("Earlier heads", meaning, heads), _group("Earlier neurons", meaning, neurons)]

    def _heads_feeding(self, layer: int, inputs: list[_Input]) -> Iterator[_Links]:
        writes = {
            at: self.after(layer, sites.Z, at)(self.through_output(layer, self.at(layer, sites.Z, at)))
            for at in {each.position for each in inputs}
        }
        for via, at, directions, _ in inputs:
            sizes = _size(writes[at] @ directions.to(writes[at]).T)
            for head in range(len(sizes)) if self.overridden else ():
                if is_overridden(Unit(kind="head", layer=layer, index=head), self.overridden):
                    sizes[head] = 0
            yield _Links("head", layer, at, via, sizes)

    def _neurons_feeding(self, layer: int, inputs: list[_Input]) -> Iterator[_Links]:
        device = self.binding.layer_device(layer)
        pulled = [self.after(layer, sites.MLP_POST, at).pull_back(found.to(device)) for _, at, found, _ in inputs]
        per_unit = linear_in_float32(torch.cat(pulled), self.weight(layer, "out")).split([len(x) for x in pulled])
        for (via, at, *_), found in zip(inputs, per_unit, strict=True):
            yield _Links("neuron", layer, at, via, _size((found * self.at(layer, sites.MLP_POST, at)).T))

    def _inputs_of(self, unit: Unit, position: int) -> Iterator[_Input]:
        """A head's K and V are read at the source that contributes most."""
        layer, index = unit.layer, unit.index
        if unit.kind == "neuron":
            norm = self.mlp_norm(layer, position)
            for via, weight in self.neuron_inputs(layer).items():
                yield _Input(via, position, norm.pull_back(weight[:, index].to(norm.gain))[None], layer)
            return
        if not self.has(layer, sites.PATTERN):
            return
        edge, lender = unit.kind == "edge", self.rec.shape.layers[layer].kv_from
        source = unit.key if edge else int(quantities.sources(self.rec, layer, index, position)[1].argmax())
        for reader, names in ((layer, "Q"), (layer if lender is None else lender, "KV")):
            for via, weight in self.inputs(reader, names).items():
                at = position if via == "Q" else source
                own, norm = (
                    weight[index * len(weight) // self.rec.shape.layers[layer].n_heads],
                    self.attn_norm(reader, at),
                )
                yield _Input(via, at, norm.pull_back(own.T.to(norm.gain)), reader)

    def _parts_of(self, layer: int, position: int) -> list[LinkGroup]:
        found: list[tuple[str, str, Tensor]] = []
        if self.has(layer, sites.Z):
            lengths = self.through_output(layer, self.at(layer, sites.Z, position)).norm(dim=-1)
            found.append(("head", "length of its output", lengths))
        if self.has(layer, sites.ROUTER):
            found.append(("expert", "routing weight", self.at(layer, sites.ROUTER, position)))
        if self.has(layer, sites.MLP_POST):
            found.append(("neuron", "length of its output", quantities.contributions(self.rec, layer, position)))
        return [
            _group(f"Its {kind}s", meaning, [_Links(kind, layer, position, "", values)])
            for kind, meaning, values in found
        ]


def _size(found: Tensor) -> Tensor:
    """[unit, n] -> [unit]: signed along a single direction, a length for several."""
    return found[:, 0] if found.shape[1] == 1 else found.norm(dim=1)


def _group(title: str, meaning: str, found: list[_Links]) -> LinkGroup:
    """The strongest links of all, chosen on the device."""
    links = []
    if found:
        values = torch.cat([each.values.to(found[0].values.device) for each in found])
        starts = [0, *accumulate(len(each.values) for each in found)]
        top = values.abs().topk(min(_SHOWN, len(values))).indices
        ranked = sorted(zip(top.tolist(), values[top].tolist(), strict=True), key=lambda pair: (-abs(pair[1]), pair[0]))
        for place, value in ranked:
            kind, layer, position, via, _ = found[which := bisect_right(starts, place) - 1]
            unit = Unit.model_validate({"kind": kind, "layer": layer, "index": place - starts[which]})
            links += [Link(unit=unit, position=position, via=via, value=value)] if value else []
    return LinkGroup(title=title, meaning=meaning, links=links)
