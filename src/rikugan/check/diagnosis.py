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
from rikugan.model.specs.tasks import LOADERS

_IDS = [3, 4, 5, 6, 7]


class Obstacle(NamedTuple):
    reason: str
    only_cached: bool = False
    """Whether whole passes are still right."""
    sees_later: bool = False


class BlockCall(NamedTuple):
    layer: int
    given: dict[str, Tensor]
    """Its tensors, by the names of their parameters. The first is the stream."""
    returned: list[torch.Size]
    """The shape of the stream that it gives, once it has."""

    @property
    def shape(self) -> torch.Size:
        return next((x.shape for x in self.given.values()), torch.Size())


ListCalls = dict[nn.Module, list[BlockCall]]
"""The calls of each list's members, for the lists that run. The first list is the heaviest, and holds the blocks."""


def obstacle(model: Any) -> Obstacle | None:
    """Of a model that writes text. None if it does nothing that a spec couldn't describe."""
    with _evaluating(model):
        return _obstacle(model)


def encoder_obstacle(model: Any) -> str | None:
    """The same of a model that reads a text or an image whole."""
    sees = model.main_input_name == "pixel_values"
    if sees and "spatial_shapes" in inspect.signature(model.forward).parameters:
        return "It takes an image as padded patches with their grid, and Rikugan gives an image encoder a picture."
    if not sees and type(model).__name__.endswith(LOADERS["classify"].ending):
        return "It classifies an image together with a text, and Rikugan's classifiers read the one or the other."
    try:
        streams = _of_the_blocks(list_calls(model))
    except Exception as error:  # someone else's forward
        raise_if_out_of_memory(error)
        return f"It doesn't run on {'an image' if sees else 'token ids'} alone, even without Rikugan: {error!r:.200}."
    shapes = list(dict.fromkeys(shape for call in streams for shape in (call.shape, *call.returned)))
    if len(shapes) > 1:
        return f"Its stream changes shape between blocks, from {list(shapes[0])} to {list(shapes[1])}."
    if shapes and len(shapes[0]) != 3:
        return f"Its blocks are given a stream of shape {list(shapes[0])}, not [batch, token, width]."
    return _of_calls(streams) or (None if sees else _of_blocks(streams))


def hindrance(model: Any) -> str | None:
    """What a model does between its blocks. Some that do it are accepted, so ask only once every spec has failed."""
    calls, paths = list_calls(model), {module: path for path, module in model.named_modules()}
    blocks, streams = next(iter(calls)), _of_the_blocks(calls)
    outermost = [each for each in calls if not any(paths[each].startswith(f"{paths[other]}.") for other in calls)]
    if len(outermost) > 1 and sum(map(_weight, outermost)) > 1.1 * _weight(blocks):
        named = ", ".join(paths[each] for each in paths if each in outermost)
        return (
            f"Its layers, or their parts, lie in several lists ({named}), and Rikugan reads one list of whole blocks."
        )
    first, last = streams[0], streams[-1]
    for name, x in list(last.given.items())[1:]:
        like_a_stream = x.ndim > 2 and (*x.shape[:2], x.shape[-1]) == tuple(last.shape)
        if like_a_stream and not torch.equal(x.cpu(), first.given.get(name, x).cpu()):
            return (
                f"Beside the stream, its blocks hand on `{name}` and read it, so the stream between two blocks isn't "
                "all that passes between them."
            )
    return None


def plain_pass(model: Any) -> Any:
    """On a few token ids, or on one image."""
    if model.main_input_name == "pixel_values":
        given = {"pixel_values": _image_for(model.config).to(model.device, model.dtype)}
    else:
        given = {"input_ids": torch.tensor([_IDS], device=model.device)}
    with _evaluating(model):
        return model(**given)


def list_calls(model: Any) -> ListCalls:
    return _watched(model, lambda: plain_pass(model))[1]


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
    if isinstance(tables := _embeddings(model), nn.ModuleList):
        return Obstacle(f"It reads {len(tables)} tokens at each position, one from each of its codebooks, and not one.")
    try:
        logits, calls = _watched(model, lambda: _logits(model, _IDS, use_cache=False))
        other = _logits(model, [*_IDS[:-1], 8], use_cache=False)
    except Exception as error:  # someone else's forward
        raise_if_out_of_memory(error)
        return Obstacle(f"It doesn't run on token ids alone, even without Rikugan: {error!r:.200}.")
    if found := _of_logits(model, logits, other):
        return found
    if reason := _of_calls(streams := _of_the_blocks(calls)) or _of_blocks(streams):
        return Obstacle(reason)
    return Obstacle(reason, only_cached=True) if (reason := _of_cache(model, logits)) else None


def _of_logits(model: Any, logits: Tensor, other: Tensor) -> Obstacle | None:
    """`other` is for the same tokens but the last."""
    if logits.shape[:-1] != (1, len(_IDS)):
        shape = list(logits.shape)
        return Obstacle(f"It gives logits of shape {shape} for {len(_IDS)} tokens, and not one row for each.")
    if _differ(other[:, :-1], logits[:, :-1]):
        how = " Load it with a head for masked words, or with is_decoder=True." if _may_decode(model) else ""
        reason = f"Its tokens see later tokens, but it is built as a model that writes the next one.{how}"
        return Obstacle(reason, sees_later=True)
    return None


def _may_decode(model: Any) -> bool:
    return getattr(model.config, "is_decoder", None) is False


def _embeddings(model: Any) -> nn.Module:
    try:
        return model.get_input_embeddings() or model
    except NotImplementedError:
        return model


def _device(model: Any) -> torch.device:
    return execution_device(_embeddings(model))


def _logits(model: Any, ids: list[int], **options: Any) -> Tensor:
    return model(input_ids=torch.tensor([ids], device=_device(model)), return_dict=True, **options).logits


def _differ(found: Tensor, expected: Tensor) -> bool:
    limit = max(1e-3, 16 * torch.finfo(expected.dtype).eps)
    return not torch.dist(found.float(), expected.float()) <= limit * expected.float().norm()


def _watched(model: Any, run: Callable[[], Any]) -> tuple[Any, ListCalls]:
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    calls: ListCalls = {}

    def note(blocks: nn.Module, layer: int, module: nn.Module, args: Any, kwargs: Any) -> None:
        named = dict(zip(inspect.signature(module.forward).parameters, args, strict=False)) | kwargs
        given = {name: x for name, x in named.items() if isinstance(x, Tensor)}
        calls.setdefault(blocks, []).append(BlockCall(layer, given, []))

    def note_end(blocks: nn.Module, module: nn.Module, args: Any, output: Any) -> None:
        if isinstance(stream := output[0] if isinstance(output, tuple) else output, Tensor):
            calls[blocks][-1].returned.append(stream.shape)

    with ExitStack() as hooks:
        for blocks in lists:
            for layer, block in enumerate(blocks.children()):
                hooks.enter_context(block.register_forward_pre_hook(partial(note, blocks, layer), with_kwargs=True))
                hooks.enter_context(block.register_forward_hook(partial(note_end, blocks)))
        found = run()
    return found, {each: calls[each] for each in sorted(calls, key=_weight, reverse=True)}


def _weight(module: nn.Module) -> int:
    return sum(map(Tensor.numel, module.parameters()))


def _of_the_blocks(calls: ListCalls) -> list[BlockCall]:
    return next(iter(calls.values()), [])


def _of_calls(streams: list[BlockCall]) -> str | None:
    if not streams:
        return "It calls no list of blocks, so it has no layers to give sites to."
    if (most := max(Counter(call.layer for call in streams).values())) > 1:
        return f"It runs the same block {most} times in one pass, so a layer's site would have several values."
    return None


def _of_blocks(streams: list[BlockCall]) -> str | None:
    n = len(_IDS)
    if (odd := next((call.shape for call in streams if call.shape[:2] != (1, n)), None)) is None:
        return None
    if len(odd) == 4 and odd[1:3] == (1, n):
        return (
            f"It keeps {odd[0]} streams, stacked before the batch. Rikugan reads several streams only where each token "
            "has them side by side, and a hyper-connection blends them."
        )
    if len(odd) == 3 and odd[0] == 1 and n not in odd:
        return f"For {n} tokens its blocks work on {odd[1]} positions, so the rows of a site wouldn't be its tokens."
    return f"For {n} tokens its blocks are given a stream of shape {list(odd)}, not [batch, token, width]."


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
