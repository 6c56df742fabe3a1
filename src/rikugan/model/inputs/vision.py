"""Prompts with an image: through the model's own processor, with the layout of the tokens that come out."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from PIL.Image import Image
from torch import Tensor

from rikugan.core.errors import Advice, PromptError
from rikugan.model.inputs import geometry
from rikugan.model.inputs.images import read_image
from rikugan.model.inputs.media import Media, TokenLayout

if TYPE_CHECKING:
    from rikugan.model.binding.binding import Binding

_RAW = {"do_rescale": False, "do_normalize": False}


def placeholder(binding: Binding) -> str:
    """What stands for the image in text."""
    return str(_processor(binding).image_token)


def with_image(binding: Binding, text: str, source: Any, tiles: bool | None) -> tuple[list[int], Media]:
    """`text` holds the placeholder once."""
    processor, image, tiling = _processor(binding), read_image(source), binding.spec.tiling
    options = {} if tiles is None or tiling is None else {tiling: tiles}
    if tiles and tiling is None:
        raise PromptError(f"{binding.shape.name} doesn't cut images into tiles. Leave tiles out.")
    if text.count(placeholder(binding)) != 1:
        raise PromptError(f"The prompt must hold the image's place, {placeholder(binding)}, exactly once.")
    bos = getattr(processor.tokenizer, "bos_token", None)
    options["add_special_tokens"] = not (bos and text.startswith(bos))

    def process(picture: Image, **more: Any) -> Any:
        try:
            return processor(images=[picture], text=[text], return_tensors="pt", **options, **more)
        except (ValueError, ZeroDivisionError) as error:
            raise PromptError(f"The processor refused this {image.width}×{image.height} image: {error}") from error

    return _laid_out(binding, image, process)


def to_classify(binding: Binding, source: Any) -> tuple[list[int], Media]:
    if isinstance(source, Tensor) and source.is_floating_point():
        return from_processed(binding, {"pixel_values": source if source.ndim == 4 else source[None]})

    def process(picture: Image, **options: Any) -> Any:
        return _processor(binding)(images=[picture], return_tensors="pt", **options)

    return _laid_out(binding, read_image(source), process)


def _laid_out(binding: Binding, image: Image, process: Callable[..., Any]) -> tuple[list[int], Media]:
    ids, media = from_processed(binding, process(image))
    if binding.spec.image_tokens == "merged":
        crops = geometry.merged_crops(media.inputs)
    else:
        crops = geometry.measured_crops(image.size, lambda ruler: process(ruler, **_RAW)["pixel_values"])
    return ids, replace(media, layout=geometry.lay_out(image, media.layout.visual, crops))


def from_processed(binding: Binding, processed: Mapping[str, Any]) -> tuple[list[int], Media]:
    """A processor's own output. The image's positions are known, but not its pixels."""
    inputs = {name: value.detach().cpu().clone() for name, value in processed.items() if isinstance(value, Tensor)}
    if "pixel_values" not in inputs:
        raise PromptError("The processor's output holds no tensors. Call it with return_tensors='pt'.")
    if binding.classifies:
        expected = _pixel_shape(binding.config)
        if list(inputs["pixel_values"].shape) != expected:
            raise PromptError(f"The pixel values have shape {list(inputs['pixel_values'].shape)}, not {expected}.")
        ids, visual = [0] * (binding.shape.context_length or 0), tuple(range(1, binding.shape.context_length or 0))
    else:
        ids = unpadded_ids(inputs)
        visual = tuple(position for position, token in enumerate(ids) if token == binding.model.config.image_token_id)
    if not visual:
        raise PromptError("There are pixel values, but no image token among the ids to receive them.")
    kept = {name: value for name, value in inputs.items() if name not in ("input_ids", "attention_mask")}
    return ids, Media(kept, TokenLayout(visual, tuple(f"▦{index}" for index in range(len(visual)))))


def unpadded_ids(processed: Mapping[str, Any]) -> list[int]:
    ids = torch.as_tensor(processed.get("input_ids", []))
    if ids.numel() != ids.shape[-1] or not torch.as_tensor(processed.get("attention_mask", 1)).all():
        raise PromptError("A processor's output must be one unpadded sequence. Pass a list of them for several.")
    return ids.flatten().tolist()


def blank_image(config: Any) -> Tensor:
    """Pixel values of the size that a classifier takes, with some structure in them."""
    return torch.randn(_pixel_shape(config), generator=torch.Generator().manual_seed(0))


def _pixel_shape(config: Any) -> list[int]:
    size = config.image_size
    return [1, config.num_channels, *((size, size) if isinstance(size, int) else size)]


def _processor(binding: Binding) -> Any:
    wanted = "image_processor" if binding.spec.task == "vision-language" else "preprocess"
    if not hasattr(binding.processor, wanted):
        raise PromptError(
            Advice(
                "This Prober has no image processor. Use rk.Prober(model, processor), or pass its output.",
                page="This model came without an image processor, so it can't read an image. Load another.",
            )
        )
    return binding.processor
