"""A second model on the first one's weights: as it is, without its adapters, or with a resized vocabulary.

Only the tree of modules is copied, so a quantised or offloaded layer stays so and runs through the same kernel.
The user's hooks stay behind.
"""

from __future__ import annotations

from copy import deepcopy
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig

from rikugan.core.errors import ArgumentError, UnsupportedModelError
from rikugan.core.memory import require_memory
from rikugan.model.adapted.effective import innermost, is_packed
from rikugan.model.binding.binding import Binding
from rikugan.model.identity.inventory import own_forward
from rikugan.model.precision import float32_rows

_COPIED = (dict, set, list, nn.Module, MethodType, partial, PretrainedConfig)
_REWRITING_STARTS = ("pissa", "olora", "corda", "loftq", "lora_ga")
"""These take an adapter's first values out of the base's weights."""


def twin_of(binding: Binding, *, adapters: bool = True) -> Any:
    """In evaluation mode. No gradient is kept for its weights."""
    with binding.using():
        modules, memo = list(binding.model.named_modules()), dict[int, Any]()
        for path, module in modules:
            _require_movable(path, module)
            memo.update({key: value for key, value in _shared(module).items() if key not in memo})
        for _, module in () if adapters else reversed(modules):
            if (inner := innermost(module)) is not module:
                memo[id(module)] = deepcopy(inner, memo)
        model = deepcopy(binding.model, memo)
    for module in () if adapters else model.modules():
        for name in ("peft_config", "_hf_peft_config_loaded"):
            vars(module).pop(name, None)
    return model


def _require_movable(path: str, module: nn.Module) -> None:
    forward = vars(module).get("_old_forward", vars(module).get("forward"))
    if own_forward(module) and getattr(forward, "__self__", None) is not module:
        raise UnsupportedModelError(
            f"The forward of {path or 'the model'} was replaced by a function that can't be moved to a second model. "
            "Save the model, and load it afresh."
        )


def _shared(module: nn.Module) -> dict[int, Any]:
    """By id, what a copy of the module gets in place of copies of its own things."""
    own = (*vars(module).values(), *module._buffers.values())
    found = {id(value): value for value in own if not isinstance(value, _COPIED)}
    for weight in module.parameters(recurse=False):
        plain = type(weight) is nn.Parameter and not is_packed(weight)
        found[id(weight)] = nn.Parameter(weight.detach(), requires_grad=False) if plain else weight
    for table in (module._forward_hooks, module._forward_pre_hooks):
        homes = {key: str(getattr(hook, "__module__", "")) for key, hook in table.items()}
        found[id(table)] = type(table)({key: table[key] for key in table if homes[key].startswith("transformers.")})
    return found


def without_adapters(binding: Binding) -> Any:
    """Refused where taking the adapters off would not leave the model that they were trained on."""
    name, modules = binding.shape.name, list(binding.model.modules())
    if all(innermost(module) is module for module in modules):
        raise ArgumentError(f"{name} has no adapter. Name the model to compare it with.")
    if any(getattr(module, "merged", False) is True for module in modules):
        raise ArgumentError("The adapter is merged into its base's weights. Call unmerge_adapter() first.")
    for config in (getattr(binding.model, "peft_config", None) or {}).values():
        start = str(getattr(config, "init_lora_weights", "")).lower()
        bias = getattr(config, "bias", "none") not in ("none", None)
        if bias or start.startswith(_REWRITING_STARTS):
            cause = "trains its base's biases too" if bias else f"was begun by {start}, which rewrites its base"
            raise ArgumentError(
                f"The adapter of {name} {cause}, so switching it off doesn't give the base. "
                "Name the base as the first model."
            )
    return twin_of(binding, adapters=False)


def with_vocabulary(binding: Binding, size: int) -> Any:
    """Rows past `size` are dropped. Each new one is the mean of the old, which is where a fine-tune starts it."""
    model, old = twin_of(binding), binding.shape.vocab_size
    ends, made = (model.get_input_embeddings(), model.get_output_embeddings()), dict[int, nn.Parameter]()
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.shape[:1] != (old,) and module not in ends:
                continue
            if module not in ends or weight.is_meta or is_packed(weight) or innermost(module) is not module:
                raise UnsupportedModelError(
                    f"The vocabulary of {binding.shape.name} can't be resized from {old:,} to {size:,} tokens, since "
                    "its tables are offloaded, quantised, adapted or more than two. Call resize_token_embeddings first."
                )
            if id(weight) not in made:
                made[id(weight)] = nn.Parameter(_resized(weight, size), requires_grad=False)
            setattr(module, name, made[id(weight)])
    for owner in (*ends, model, model.config.get_text_config()):
        vars(owner).update({x: size for x in ("num_embeddings", "out_features", "vocab_size") if x in vars(owner)})
    return model


def _resized(table: Tensor, size: int) -> Tensor:
    if size <= len(table):
        return table.detach()[:size]
    require_memory(table.nbytes, "The base's resized embeddings", "Load it in a lower precision.", table.device)
    total = torch.stack([rows.sum(0) for _, rows in float32_rows(table, table.device)]).sum(0)
    return torch.cat([table, (total / len(table)).to(table).expand(size - len(table), *table.shape[1:])])
