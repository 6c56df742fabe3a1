"""The tuned model with some of its parts computed by the base's weights, on the stream as it then is.

Patching the base's activations would blame every part downstream of a change, whose output differs only because its
input does. Here a part whose weights are the same has no effect at all. The mixture is a twin of the tuned model, so
neither of the user's models is touched.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from rikugan.core.errors import ArgumentError
from rikugan.methods.diff.layers import LayerPair, is_changed, own_names, paired_layers, weighted_layers
from rikugan.methods.diff.pair import ModelPair
from rikugan.methods.diff.spectra import Spectrum
from rikugan.model import sites
from rikugan.model.adapted import merging
from rikugan.model.adapted.twins import twin_of
from rikugan.model.binding.alone import forward_replaced
from rikugan.model.binding.binding import Binding
from rikugan.model.identity.watch import Watch
from rikugan.model.placement import execution_device
from rikugan.model.specs.parts import Part
from rikugan.model.weights import is_projection, parameter


class DiffPart(BaseModel):
    """Some of a model's weights. "input" is all before the blocks, and "output" the final norm and the unembedding."""

    model_config = ConfigDict(frozen=True)

    kind: Literal["input", "attention", "MLP", "output", "head", "direction"]
    layer: int | None = None
    index: int | None = None
    """A head's number, or a direction's place among those of its matrix, the largest first."""
    path: str | None = None
    """Of a direction's matrix."""

    @property
    def name(self) -> str:
        if self.kind == "head":
            return f"head {self.layer}.{self.index}"
        if self.kind == "direction":
            return f"direction {self.index} of {self.path}"
        return f"the {self.kind}" if self.layer is None else f"{self.kind} {self.layer}"


def _inside(path: str, *parts: Part | None) -> bool:
    return any(f"{path}.".startswith(f"{x.path}.") for part in filter(None, parts) for x in part.in_the_model)


class WeightMixture:
    def __init__(self, pair: ModelPair) -> None:
        for binding in (each for each in pair if each.hooked):
            raise ArgumentError(f"{binding.shape.name} has hooks, which a mixture of weights wouldn't. Remove them.")
        self.pair, model = pair, twin_of(pair.tuned)
        watch = Watch(model, sharing=pair.tuned.watch)
        watch.private = True
        self.binding = Binding(model, pair.tuned.processor, pair.tuned.spec, watch=watch)
        self._own = dict(weighted_layers(model))
        self._layers = {layer.path: layer for layer in paired_layers(pair)}
        self.changed: dict[DiffPart, list[LayerPair]] = {}
        """The layers whose weights differ, by the part that they belong to."""
        for layer in filter(partial(is_changed, pair), self._layers.values()):
            self.changed.setdefault(self._part_of(layer.path), []).append(layer)
        self.spectra: dict[str, Spectrum] = {}
        """By path, of the matrices whose directions may be reverted."""

    def _part_of(self, path: str) -> DiffPart:
        parts = self.binding.parts
        for layer, block in enumerate(parts.blocks):
            if _inside(path, block.whole):
                own = (block.attn, block.attn_norm, block.attn_out, block.attn_sum_norm)
                attends = block.attn is not None and (block.mlp_out is None or _inside(path, *own))
                return DiffPart(kind="attention" if attends else "MLP", layer=layer)
        return DiffPart(kind="output" if _inside(path, parts.final_norm, parts.unembed) else "input")

    def heads_of(self, layer: int) -> list[DiffPart]:
        """None unless attention ends in one projection of its heads."""
        block, shape = self.binding.parts.blocks[layer], self.binding.shape.layers[layer]
        output = block.o_proj
        usable = output and sites.Z in shape.paths and output.path in self._own and _inside(output.path, block.attn)
        count = shape.n_heads if usable and output and is_projection(output) else 0
        return [DiffPart(kind="head", layer=layer, index=index) for index in range(count)]

    def first_layer(self, parts: Collection[DiffPart]) -> int:
        """The blocks before it run as in the tuned model."""
        last = self.binding.shape.n_layers
        return min((0 if x.kind == "input" else last if x.layer is None else x.layer for x in parts), default=0)

    @contextmanager
    def reverting(self, parts: Sequence[DiffPart], shares: Tensor | None = None) -> Iterator[None]:
        """`shares` [part] says how far each direction is reverted. Hold the base meanwhile."""
        heads, directions = dict[int, list[int]](), dict[str, dict[int, int]]()
        with ExitStack() as stack:
            for place, part in enumerate(parts):
                if part.kind == "head":
                    heads.setdefault(part.layer or 0, []).append(part.index or 0)
                elif part.kind == "direction":
                    directions.setdefault(part.path or "", {})[part.index or 0] = place
                else:
                    stack.enter_context(self._from_base(self.changed.get(part, ())))
            for layer, chosen in heads.items():
                stack.enter_context(self._with_heads(layer, chosen))
            for path, places in directions.items():
                stack.enter_context(
                    self._without(path, list(places), 1 if shares is None else shares[[*places.values()]])
                )
            yield

    @contextmanager
    def _from_base(self, layers: Sequence[LayerPair]) -> Iterator[None]:
        """A layer gets the base's tensors where it can use them as they are. Otherwise the base's layer is called."""
        with ExitStack() as stack:
            for layer in layers:
                own, theirs = self._own[layer.path], layer.base.module
                whole = any(map(merging.needs_merging, (own, theirs)))
                if whole or (not own._modules and not _stored_alike(own, theirs)):
                    stack.enter_context(forward_replaced(own, self._base_layer(layer.path)))
                    continue
                for name in own_names(own):
                    table: Any = own._parameters if name in own._parameters else own._buffers
                    stack.callback(table.__setitem__, name, table[name])
                    table[name] = nn.Parameter(parameter(theirs, name).to(table[name]), requires_grad=False)
            yield

    def _base_layer(self, path: str) -> Callable[..., Any]:
        """It may be on another device, or in another precision."""
        module, dtypes = self._layers[path].base.module, (self.binding.dtype, self.pair.base.dtype)
        here, there = execution_device(self._own[path]), execution_device(module)

        def forward(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = _moved((args, kwargs), there, dtypes)
            return _moved(module(*args, **kwargs), here, dtypes[::-1])

        return forward

    @contextmanager
    def _with_heads(self, layer: int, chosen: Sequence[int]) -> Iterator[None]:
        """Attention runs with each model's weights, so a shared K or V is reverted for the chosen heads alone."""
        block = self.binding.parts.blocks[layer]
        assert block.attn is not None
        assert block.o_proj is not None
        attn, output, path = block.attn.module, self._own[block.o_proj.path], block.o_proj.path
        changed = self.changed.get(DiffPart(kind="attention", layer=layer), ())
        before_output = [x for x in changed if x.path != path and _inside(x.path, block.attn)]
        theirs = self._base_layer(path)
        attend, project, seen = attn.forward, output.forward, list[Tensor]()

        def noted(z: Tensor) -> Any:
            seen.append(z)
            return project(z)

        def mixed(z: Tensor) -> Any:
            mask = torch.zeros(self.binding.shape.layers[layer].n_heads).index_fill_(0, torch.tensor(chosen), 1)
            mask = mask.repeat_interleave(z.shape[-1] // len(mask)).to(z)
            return project(z * (1 - mask)) + (theirs(seen.pop() * mask) - theirs(torch.zeros_like(z[:1])))

        def twice(*args: Any, **kwargs: Any) -> Any:
            with forward_replaced(attn, attend):
                with self._from_base(before_output), forward_replaced(output, noted):
                    attn(*args, **kwargs)
                with forward_replaced(output, mixed):
                    return attn(*args, **kwargs)

        with forward_replaced(attn, twice):
            yield

    def _without(self, path: str, chosen: list[int], shares: Tensor | int) -> Any:
        spectrum, module = self.spectra[path], self._own[path]
        device, project = execution_device(module), module.forward
        reads, writes = spectrum.reads[chosen].to(device), spectrum.writes[chosen].to(device)
        sizes = (spectrum.sizes[chosen] * shares).to(device)

        def forward(x: Tensor, *args: Any, **kwargs: Any) -> Any:
            found = project(x, *args, **kwargs)
            return found - ((x.to(reads) @ reads.T * sizes) @ writes).to(found).view_as(found)

        return forward_replaced(module, forward)


def _stored_alike(one: nn.Module, other: nn.Module) -> bool:
    pairs = ((getattr(one, name), getattr(other, name)) for name in own_names(one))
    return all(not x.is_meta and (x.device, x.dtype) == (y.device, y.dtype) for x, y in pairs)


def _moved(values: Any, device: torch.device, dtypes: tuple[torch.dtype, torch.dtype]) -> Any:
    """Tensors in the first precision go into the second."""
    return tree_map_only(Tensor, lambda x: x.to(device, dtypes[1] if x.dtype == dtypes[0] else x.dtype), values)
