"""What a model computes with: its weights in order, the settings of its modules, and its config.

Weights are told apart by their order and not by their names, which an adapter's wrapper changes. An adapter that is
off or merged is passed over, so the model is then the one underneath.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedModel

from rikugan.model.identity.digests import digests_of

_NO_EFFECT = re.compile(
    r"^_|^training$|cache|checkpointing|drop(out)?$|dropout|^padding_idx$|^(bos|eos|pad|sep|decoder_start)_token_id$"
    r"|^output_(attentions|hidden_states|router_logits)$|^return_dict$|dtype$|^transformers_version$|^architectures$"
    r"|^auto_map$|^initializer_range$|^id2label$|^label2id$|^problem_type$|^task_specific_params$|^tie_word_embeddings$"
)
"""Names of attributes and config fields that a pass in evaluation mode doesn't depend on, or that it updates itself."""


class Place(NamedTuple):
    """Where a parameter or a saved buffer is."""

    path: str
    module: nn.Module
    name: str


@dataclass
class Inventory:
    weights: list[Place] = field(default_factory=list)
    settings: list[tuple[str, str]] = field(default_factory=list)
    """Each module's path, and its class and plain attributes as text."""


def inventory(module: nn.Module, path: str = "") -> Inventory:
    found = Inventory()
    _add(module, path, found)
    return found


def _add(module: nn.Module, path: str, found: Inventory) -> None:
    if isinstance(module, nn.Dropout):
        return
    if "token_adapter" in module._modules and hasattr(module, "disable_adapters"):
        _add(module.token_adapter, f"{path}.token_adapter", found)  # type: ignore[arg-type]
        return
    if "modules_to_save" in module._modules and hasattr(module, "disable_adapters"):
        _add(copy_in_use(module), path, found)
        return
    wrapped = next((name for name in ("base_layer", "original_module") if name in module._modules), None)
    if wrapped is not None and hasattr(module, "disable_adapters"):
        _add(getattr(module, wrapped), f"{path}.{wrapped}", found)
        _add_adapters(module, path, found)
        return
    if not isinstance(module, PreTrainedModel):  # its attributes say how it was loaded
        found.settings.append((path, _settings_of(module) + _scales_of(module)))
    saved = [name for name in module._buffers if name not in module._non_persistent_buffers_set]
    for name in (*module._parameters, *saved):
        if getattr(module, name) is not None:
            found.weights.append(Place(path, module, name))
    for name, child in module._modules.items():
        if child is not None:
            _add(child, f"{path}.{name}".lstrip("."), found)


def copy_in_use(wrapper: Any) -> nn.Module:
    """Of a module that adapters train whole: the active one's copy, or else the original."""
    copies, active = wrapper.modules_to_save, [] if wrapper.disable_adapters else wrapper.active_adapters
    found: nn.Module = copies[active[0]] if active and all(x in copies for x in active) else wrapper.original_module
    return found


def _add_adapters(layer: Any, path: str, found: Inventory) -> None:
    """A PEFT layer keeps each kind of weight and setting in a table by the adapter's name."""
    if layer.disable_adapters or getattr(layer, "merged", False):
        return
    for adapter in layer.active_adapters:
        for kind, table in (*layer._modules.items(), *vars(layer).items()):
            if not hasattr(table, "keys") or kind.startswith("_") or adapter not in table:
                continue
            entry = table[adapter]
            if isinstance(entry, nn.Module):
                _add(entry, f"{path}.{kind}", found)
            elif isinstance(entry, Tensor) and isinstance(table, nn.Module):
                found.weights.append(Place(f"{path}.{kind}", table, adapter))
            elif isinstance(entry, int | float | str | list):
                found.settings.append((path, f"{kind}={entry!r}"))


def _settings_of(module: nn.Module) -> str:
    plain = [(name, value) for name, value in vars(module).items() if isinstance(value, int | float | str)]
    return f"{type(module).__name__}{sorted(pair for pair in plain if has_effect(pair[0]))}{own_forward(module) or ''}"


def _scales_of(module: nn.Module) -> str:
    """Digests of those that bitsandbytes keeps beside its codes. A first pass moves int8's to the layer's state."""
    weight: Any = module._parameters.get("weight")
    blocks = getattr(weight, "quant_state", None)
    rows = [getattr(owner, "SCB", None) for owner in (weight, vars(module).get("state"))]
    held = [x for x in rows if x is not None][:1]
    if blocks is not None:
        held += [blocks.absmax, *((blocks.state2.absmax, blocks.offset) if blocks.nested else ())]
    return "".join(digests_of(scales.reshape(-1)).exact.hex() for scales in held)


def own_forward(module: nn.Module) -> str | None:
    """The name of a function that was put in place of this module's `forward`, other than accelerate's."""
    forward = vars(module).get("_old_forward", vars(module).get("forward"))
    if forward is None or getattr(forward, "__func__", None) is type(module).forward:
        return None
    return str(getattr(forward, "__qualname__", type(forward).__name__))


@cache
def has_effect(name: str) -> bool:
    return _NO_EFFECT.search(name) is None


def config_fields(config: Any) -> dict[str, str]:
    """The fields that can change what the model computes, by dotted name, each as JSON."""
    return dict(_flattened(config.to_dict(), ""))


def _flattened(fields: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for name, value in fields.items():
        if not has_effect(str(name)) or value is None:
            continue
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            number = int(value) if isinstance(value, float) and value.is_integer() else value
            yield f"{prefix}{name}", json.dumps(number, default=str)
