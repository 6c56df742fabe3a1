"""Why a model is refused whatever its spec. It is run plainly on a small input, with none of our hooks."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from rikugan.core.memory import raise_if_out_of_memory
from rikugan.model.inputs.vision import blank_image
from rikugan.model.placement import execution_device

_IDS = [3, 4, 5, 6, 7]


class Obstacle(NamedTuple):
    reason: str
    only_cached: bool = False
    """Whether whole passes are still right."""


def obstacle(model: Any) -> Obstacle | None:
    """Of a model that writes text. None if it does nothing that a spec couldn't describe."""
    with _evaluating(model):
        return _obstacle(model)


def encoder_obstacle(model: Any) -> str | None:
    """The same of a model that reads a text or an image whole."""
    sees = model.main_input_name == "pixel_values"
    given = _image_for(model.config).to(model.dtype) if sees else torch.tensor([_IDS])
    try:
        with _evaluating(model):
            _, streams = _watched(model, lambda: model(**{model.main_input_name: given.to(model.device)}))
    except Exception as error:  # someone else's forward
        raise_if_out_of_memory(error)
        return f"It doesn't run on {'an image' if sees else 'token ids'} alone, even without Rikugan: {error!r:.200}."
    shapes = list(dict.fromkeys(shape for _, shape in streams))
    if len(shapes) > 1:
        return f"Its stream changes shape between blocks, from {list(shapes[0])} to {list(shapes[1])}."
    if shapes and len(shapes[0]) != 3:
        return f"Its blocks are given a stream of shape {list(shapes[0])}, not [batch, token, width]."
    return _of_calls(streams)


def _image_for(config: Any) -> Tensor:
    own = getattr(config, "vision_config", config)
    return (
        blank_image(config)
        if hasattr(own, "image_size") and hasattr(own, "num_channels")
        else torch.zeros(1, 3, 224, 224)
    )


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True


def _obstacle(model: Any) -> Obstacle | None:
    try:
        logits, streams = _watched(model, lambda: _logits(model, _IDS, use_cache=False))
        other = _logits(model, [*_IDS[:-1], 8], use_cache=False)
    except Exception as error:  # someone else's forward
        raise_if_out_of_memory(error)
        return Obstacle(f"It doesn't run on token ids alone, even without Rikugan: {error!r:.200}.")
    if reason := _of_logits(model, logits, other) or _of_calls(streams) or _of_blocks(streams):
        return Obstacle(reason)
    return Obstacle(reason, only_cached=True) if (reason := _of_cache(model, logits)) else None


def _of_logits(model: Any, logits: Tensor, other: Tensor) -> str | None:
    """`other` is for the same tokens but the last."""
    if logits.shape[:-1] != (1, len(_IDS)):
        return f"It gives logits of shape {list(logits.shape)} for {len(_IDS)} tokens, and not one row for each."
    if _differ(other[:, :-1], logits[:, :-1]):
        return "Its tokens see later tokens, but it is built as a model that writes the next one." + (
            " Load it with a head for masked words, or with is_decoder=True." if _may_decode(model) else ""
        )
    return None


def _may_decode(model: Any) -> bool:
    return getattr(model.config, "is_decoder", None) is False


def _device(model: Any) -> torch.device:
    return execution_device(model.get_input_embeddings())


def _logits(model: Any, ids: list[int], **options: Any) -> Tensor:
    return model(input_ids=torch.tensor([ids], device=_device(model)), return_dict=True, **options).logits


def _differ(found: Tensor, expected: Tensor) -> bool:
    limit = max(1e-3, 16 * torch.finfo(expected.dtype).eps)
    return not torch.dist(found.float(), expected.float()) <= limit * expected.float().norm()


def _watched(model: Any, run: Callable[[], Any]) -> tuple[Any, list[tuple[int, torch.Size]]]:
    """The result, and each block's calls with their streams' shapes. The blocks are the heaviest list that runs."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    calls: dict[nn.Module, list[tuple[int, torch.Size]]] = {}

    def note(blocks: nn.Module, layer: int, module: nn.Module, args: Any, kwargs: Any) -> None:
        given = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
        calls.setdefault(blocks, []).append((layer, torch.Size() if given is None else given.shape))

    with ExitStack() as hooks:
        for blocks in lists:
            for layer, block in enumerate(blocks.children()):
                hooks.enter_context(block.register_forward_pre_hook(partial(note, blocks, layer), with_kwargs=True))
        found = run()
    return found, calls[max(calls, key=lambda each: sum(map(Tensor.numel, each.parameters())))] if calls else []


def _of_calls(streams: list[tuple[int, torch.Size]]) -> str | None:
    if not streams:
        return "It calls no list of blocks, so it has no layers to give sites to."
    if (most := max(Counter(layer for layer, _ in streams).values())) > 1:
        return f"It runs the same block {most} times in one pass, so a layer's site would have several values."
    return None


def _of_blocks(streams: list[tuple[int, torch.Size]]) -> str | None:
    if odd := next((shape for _, shape in streams if shape[:2] != (1, len(_IDS))), None):
        return f"For {len(_IDS)} tokens its blocks are given a stream of shape {list(odd)}, not [batch, token, width]."
    return None


def _of_cache(model: Any, logits: Tensor) -> str | None:
    """Another sequence comes between the two passes, which shows any state that is kept in the model itself."""
    try:
        cache, other = (DynamicCache(config=model.config) for _ in range(2))
        _logits(model, _IDS[:-1], use_cache=True, cache=cache)
        _logits(model, _IDS[:0:-1], use_cache=True, cache=other)
        takes_positions = "position_ids" in inspect.signature(model.forward).parameters
        told = {"position_ids": torch.tensor([[len(_IDS) - 1]], device=_device(model))} if takes_positions else {}
        last = _logits(model, _IDS[-1:], use_cache=True, cache=cache, **told)
    except Exception as error:
        raise_if_out_of_memory(error)
        return f"It doesn't take transformers' usual cache: {error!r:.200}."
    if _differ(last[:, -1], logits[:, -1]):
        return "Going on from transformers' usual cache gives other logits than one whole pass, even without Rikugan."
    return None
