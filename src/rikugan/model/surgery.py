"""A new model without some of the blocks, which shares its other weights with the old one.

Slicing the list of blocks reloads without error and is wrong, so the model is built anew from a config that describes
just the kept layers. Each rebuilt block must then have the settings of the block whose weights it gets.
An adapted or quantised layer becomes a plain one, with new weights that compute the same.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from rikugan.core.errors import UnsupportedModelError
from rikugan.core.memory import require_memory
from rikugan.model.adapted import merging
from rikugan.model.adapted.effective import innermost
from rikugan.model.binding.binding import Binding
from rikugan.model.binding.whole import why_no_loss
from rikugan.model.identity.inventory import has_effect
from rikugan.model.loading import sentences
from rikugan.model.placement import execution_device, place_like, replace_weights
from rikugan.model.seq2seq.stacks import Role, Stacks
from rikugan.model.specs.parts import Block, Part, find_parts
from rikugan.model.weights import parameter

_DEPTHS: dict[Role, tuple[str, ...]] = {
    "encoder": ("encoder_layers", "num_layers"),
    "decoder": ("decoder_layers", "num_decoder_layers"),
}
_BY_INDEX = "scale_attn_by_inverse_layer_idx"
_MAY_CHANGE = ("layer_idx", "store_full_length_kv")
"""The second offers a layer's K and V to later ones, and a model in which any takes them isn't pruned."""


def why_not_prunable(binding: Binding) -> str | None:
    if reason := why_no_loss(binding):
        return reason
    for path, module in binding.model.named_modules():
        if merging.needs_merging(module) and not merging.can_merge(module):
            return f"its weights are quantised or adapted in {path}, which is not one matrix that can be read"
    if binding.spec.skipped:
        return "blocks that only an image would run lie between its layers, and go by their numbers"
    if binding.shape.lenders:
        return "its last layers attend with earlier ones' K and V, and which ones goes by their numbers"
    if any(layer.d_layer_embed for layer in binding.shape.layers):
        return "one table holds the embeddings of all its layers, and is read by a layer's number"
    return None


def without_layers(binding: Binding, kept: Sequence[int], corrections: Mapping[int, Tensor]) -> Any:
    """`corrections` has, by old layer, a matrix D: that MLP's output y becomes y + y D."""
    source, blocks = binding.model, binding.parts.blocks
    if any(block.deepstack and layer not in kept for layer, block in enumerate(blocks)):
        raise UnsupportedModelError("Image features are added after the first blocks by number, so those must stay.")
    config = deepcopy(source.config)
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
    if binding.stacks is None:
        _keep_settings(config.get_text_config(), binding, kept)
    else:
        _keep_depths(config, binding.stacks, kept)
    try:
        with torch.device("meta"):
            model = type(source)(config)
    except Exception as error:  # each family checks its config in its own way
        raise UnsupportedModelError(f"{binding.shape.name} can't be built with only those layers: {error}") from error
    if binding.traits.output == "embedding":
        sentences.attach_like(model, source)
    rebuilt = find_parts(model, replace(binding.spec, logit_bias=None)).blocks  # that has no values yet
    if len(rebuilt) != len(kept):
        raise UnsupportedModelError(f"{binding.shape.name} doesn't take its depth from num_hidden_layers.")
    rescaled = bool(getattr(binding.config, _BY_INDEX, False))
    of_the_stack = _of_the_stack(binding, rebuilt, kept)
    for block, layer in zip(rebuilt, kept, strict=True):
        if any(path.startswith(f"{block.whole.path}.") for path in of_the_stack):
            continue
        _require_alike(blocks[layer].whole, block.whole.module, (*_MAY_CHANGE, "scaling") if rescaled else _MAY_CHANGE)
    old_blocks = of_the_stack | {new.whole.path: blocks[old].whole.path for new, old in zip(rebuilt, kept, strict=True)}
    _share_weights(source, model, old_blocks, binding.dtype)
    for index, (block, layer) in enumerate(zip(rebuilt, kept, strict=True)):
        if rescaled and block.qkv_proj is not None and index != layer:
            factors = torch.ones(3, binding.shape.d_model).index_fill(0, torch.tensor(0), (index + 1) / (layer + 1))
            _rewrite(block.qkv_proj, partial(_scaled, factors.flatten()))
        if layer in corrections and block.mlp_down is not None:
            _rewrite(block.mlp_down, partial(_corrected, corrections[layer]))
    if binding.traits.generates:
        model.generation_config = deepcopy(source.generation_config)
    return model.eval()


def _keep_depths(config: Any, stacks: Stacks, kept: Sequence[int]) -> None:
    roles = Counter(map(stacks.role, kept))
    for role, names in _DEPTHS.items():
        setattr(config, next(name for name in names if name in vars(config)), roles[role])


def _of_the_stack(binding: Binding, rebuilt: Sequence[Block], kept: Sequence[int]) -> dict[str, str]:
    """Modules that stay in the first block of a stack though that block goes, each by its own path.

    T5's first block holds the position bias that all of them use.
    """
    found: dict[str, str] = {}
    for block, layer in zip(rebuilt, kept, strict=True) if binding.stacks else ():
        old = binding.parts.blocks[layer].whole
        inside = {name for name, _ in old.module.named_modules()}
        added = (f"{block.whole.path}.{name}" for name, _ in block.whole.module.named_modules() if name not in inside)
        found |= {path: path for path in added}
    return found


def _keep_settings(config: Any, binding: Binding, kept: Sequence[int]) -> None:
    n_layers, dense = binding.shape.n_layers, [not binding.shape.layers[layer].n_experts for layer in kept]
    for name, value in list(vars(config).items()):
        if isinstance(value, list | tuple) and len(value) == n_layers and "layer" in name:
            setattr(config, name, [value[layer] for layer in kept])
    config.num_hidden_layers = len(kept)
    if own := {int(layer): x for layer, x in (binding.config.to_dict().get("per_layer_config") or {}).items()}:
        config.per_layer_config = {new: own[old] for new, old in enumerate(kept) if old in own}
    if hasattr(config, "mlp_only_layers"):
        config.mlp_only_layers, config.decoder_sparse_step = [n for n, plain in enumerate(dense) if plain], 1
    if hasattr(config, "moe_layers"):
        config.moe_layers = [n for n, plain in enumerate(dense) if not plain]
    if hasattr(config, "first_k_dense_replace"):
        config.first_k_dense_replace = sum(layer < config.first_k_dense_replace for layer in kept)


def _require_alike(old: Part, new: nn.Module, ignored: Sequence[str]) -> None:
    replaced = tuple(f"{path}." for path, module in old.module.named_modules() if merging.is_replaced(module))

    def settings(block: nn.Module) -> dict[str, Any]:
        found: dict[str, Any] = {name: tuple(weight.shape) for name, weight in block.named_parameters()}
        for path, module in block.named_modules():
            plain = {k: v for k, v in vars(module).items() if isinstance(v, int | float | str | None)}
            found |= {f"{path}.{k}".lstrip("."): v for k, v in plain.items() if k not in ignored and has_effect(k)}
        return {name: value for name, value in found.items() if not name.startswith(replaced)}

    before, after = settings(old.module), settings(new)
    if differing := sorted(name for name in before.keys() | after.keys() if before.get(name) != after.get(name)):
        name = differing[0]
        raise UnsupportedModelError(
            f"{old.path} would change its {name} from {before.get(name)} to {after.get(name)} on moving up, since this "
            "model sets that by a layer's number. It can't be pruned safely."
        )


def _share_weights(source: nn.Module, model: Any, old_blocks: Mapping[str, str], dtype: torch.dtype) -> None:
    """Each stays where it is, on its device or offloaded, so that the two models run alike and nothing is copied."""
    old_paths, shared, to_merge = {}, dict[int, nn.Parameter](), list[tuple[Part, nn.Module]]()
    path_of = {module: path for path, module in source.named_modules()}
    for path, module in model.named_modules():
        block = next((new for new in old_blocks if f"{path}.".startswith(f"{new}.")), None)
        old_path = path if block is None else old_blocks[block] + path.removeprefix(block)
        old = merging.in_effect(source.get_submodule(old_path))
        old_paths[path] = path_of[innermost(old)]
        if merged := merging.needs_merging(old):
            to_merge.append((Part(old_path, old), module))
        for name, unset in list(module.named_parameters(recurse=False)):
            if merged:  # it only says where the weight will be
                device = next(chain(innermost(old).parameters(), innermost(old).buffers())).device
                weight = torch.empty(unset.shape if device.type == "meta" else (0,), dtype=dtype, device=device)
                setattr(module, name, nn.Parameter(weight, requires_grad=False))
                continue
            weight = getattr(old, name)  # tied weights stay one
            setattr(module, name, shared.setdefault(id(weight), nn.Parameter(weight.detach(), requires_grad=False)))
        for name, _ in list(module.named_buffers(recurse=False)):
            setattr(module, name, getattr(innermost(old), name).detach())
    place_like(model, source, old_paths)
    _merge(to_merge, dtype)
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    if ends[1] is not None and ends[0].weight is not ends[1].weight and any(map(merging.is_replaced, source.modules())):
        untie(model)


def _merge(layers: Sequence[tuple[Part, nn.Module]], dtype: torch.dtype) -> None:
    sizes = Counter[torch.device]()
    for old, new in layers:
        device = torch.device("cpu") if new.weight.is_meta else execution_device(old.module)
        sizes[device] += merging.n_weights(new) * dtype.itemsize
    for device, size in sizes.items():
        advice = "Previews and scores need none. To build or export the model, use a machine with more memory."
        require_memory(size, "Plain copies of the adapted or quantised layers", advice, device)
    for old, new in layers:
        replace_weights(new, merging.merged_weights(old, new, dtype))


def untie(model: Any) -> None:
    """Or saving would drop the head, where an adapter has made it differ from the embeddings."""
    for config in (model.config, model.config.get_text_config()):
        if getattr(config, "tie_word_embeddings", False):
            config.tie_word_embeddings = False
            for module in model.modules():
                getattr(module, "all_tied_weights_keys", {}).clear()


def _scaled(factors: Tensor, x: Tensor) -> Tensor:
    return x * factors.to(x)


def _corrected(matrix: Tensor, x: Tensor) -> Tensor:
    return x + x @ matrix.to(x)


def _rewrite(part: Part, change: Callable[[Tensor], Tensor]) -> None:
    """Apply a linear map to a projection's outputs. The weights are replaced, since the old model shares them."""
    module, device = part.module, execution_device(part.module)
    weights = {name: parameter(module, name).to(device).float() for name, _ in module.named_parameters()}
    transposed = isinstance(module, nn.Linear)
    replace_weights(module, {name: change(x.t()).t() if transposed else change(x) for name, x in weights.items()})
