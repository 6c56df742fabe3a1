"""The two models' layers side by side, and how the weights of each differ. An adapted or quantised layer is one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rikugan.core.errors import ArgumentError, UnsupportedModelError
from rikugan.methods.diff.pair import ModelPair
from rikugan.model.adapted import merging
from rikugan.model.adapted.effective import innermost, is_quantised
from rikugan.model.binding.binding import Binding
from rikugan.model.specs.parts import Part
from rikugan.model.weights import is_projection, parameter, stored


class LayerPair(NamedTuple):
    base: Part
    tuned: Part

    @property
    def path(self) -> str:
        return self.tuned.path


def paired_layers(pair: ModelPair) -> list[LayerPair]:
    ours, theirs = (dict(weighted_layers(binding.model)) for binding in pair)
    if missing := sorted(ours.keys() ^ theirs.keys()):
        raise ArgumentError(f"Only one of the two models has {missing[0]}, so their weights can't be compared.")
    return [LayerPair(Part(path, ours[path]), Part(path, theirs[path])) for path in ours]


def weighted_layers(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each that has weights of its own. An adapted layer is under the path of the layer that it wraps."""
    module = merging.in_effect(module)
    whole = merging.needs_merging(module)
    if whole or own_names(module):
        yield path, module
    for name, child in () if whole else module.named_children():
        yield from weighted_layers(child, f"{path}.{name}".lstrip("."))


def own_names(module: nn.Module) -> list[str]:
    """Of its parameters, and of the saved buffers that hold numbers, such as a router's bias."""
    saved = {name: x for name, x in module._buffers.items() if name not in module._non_persistent_buffers_set}
    found = [name for name, x in module._parameters.items() if x is not None]
    return found + [name for name, x in saved.items() if x is not None and x.is_floating_point()]


def is_matrix(part: Part) -> bool:
    """Whether it multiplies by one matrix, and does no more. A grouped projection is several, and a router chooses."""
    inner = innermost(part.module)
    plain = isinstance(inner, Conv1D) or type(inner).forward is nn.Linear.forward
    return is_projection(part) and (plain or is_quantised(part.module))


def values_of(binding: Binding, part: Part) -> dict[str, Tensor]:
    """What it computes with, by name. A projection's weight is [in, out]."""
    with binding.using():
        if not merging.needs_merging(part.module):
            found = {name: parameter(part.module, name) for name in own_names(part.module)}
            return found | ({"weight": found["weight"].T} if isinstance(part.module, nn.Linear) else {})
        if not merging.can_merge(part.module):
            raise UnsupportedModelError(f"{part.path} is adapted or quantised, and is not one matrix that can be read.")
        if not is_projection(part):
            return merging.merged_weights(part, innermost(part.module), binding.dtype)
        weight, bias = stored(part)
        return {"weight": weight} | ({} if bias is None else {"bias": bias})


def both_values(pair: ModelPair, layer: LayerPair) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each weight's name, and its values in the base and in the tuned model."""
    before, after = values_of(pair.base, layer.base), values_of(pair.tuned, layer.tuned)
    for name in before | after:
        if name not in before or name not in after or before[name].shape != after[name].shape:
            raise ArgumentError(f"The two models' {layer.path}.{name} differ in shape, so they can't be compared.")
        yield name, before[name], after[name]


def is_changed(pair: ModelPair, layer: LayerPair) -> bool:
    """An adapted layer is taken to be, without reading it."""
    if any(innermost(part.module) is not part.module for part in layer):
        return True
    if any(merging.needs_merging(part.module) for part in layer):
        return not _same_weights(layer.base.module, layer.tuned.module)
    return not all(torch.equal(old.to(new), new) for _, old, new in both_values(pair, layer))


def _same_weights(one: nn.Module, other: nn.Module) -> bool:
    """Codes count only if they are the very same, since their scales are kept elsewhere."""
    ours, theirs = dict(one.named_parameters()), dict(other.named_parameters())
    if ours.keys() != theirs.keys() or type(one) is not type(other):
        return False
    if is_quantised(one):
        return all(x is theirs[name] or x.data_ptr() == theirs[name].data_ptr() != 0 for name, x in ours.items())
    pairs = ((parameter(one, name), parameter(other, name)) for name in ours)
    return all(old.dtype == new.dtype and torch.equal(old.to(new.device), new) for old, new in pairs)


def lora_factors(layer: LayerPair) -> tuple[Tensor, Tensor] | None:
    """[in, rank] and [rank, out], if the tuned layer is just the base's with plain LoRAs on it."""
    wrapper: Any = layer.tuned.module
    if not (hasattr(wrapper, "lora_variant") and is_matrix(layer.tuned)) or wrapper.merged:
        return None
    active = [name for name in wrapper.active_adapters if name in wrapper.lora_A]
    ends = [(wrapper.lora_A[name], wrapper.lora_B[name], wrapper.scaling[name]) for name in active]
    plain = all(type(down) is type(up) is nn.Linear and up.bias is None for down, up, _ in ends)
    if not (active and plain) or any(name in wrapper.lora_variant for name in active):
        return None
    if innermost(layer.base.module) is not layer.base.module:
        return None
    if not _same_weights(layer.base.module, wrapper.base_layer):
        return None
    downs = [parameter(down, "weight").cpu().float().T for down, _, _ in ends]
    return torch.cat(downs, 1), torch.cat([parameter(up, "weight").cpu().float().T * scale for _, up, scale in ends])
