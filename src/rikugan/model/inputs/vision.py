"""Prompts with images: through the model's own processor, with the layout of the tokens that come out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from PIL.Image import Image
from torch import Tensor

from rikugan.core.errors import Advice, PromptError, UnsupportedModelError, text_of
from rikugan.model.inputs import geometry
from rikugan.model.inputs.images import read_image
from rikugan.model.inputs.media import Media, TokenLayout
from rikugan.model.specs import families
from rikugan.model.towers.patches import PatchGrid

if TYPE_CHECKING:
    from rikugan.model.binding.binding import Binding

MOST_IMAGES = 64
_MOST_ACROSS = 16
"""The patches along a side of a trial image, where the model leaves the choice."""
_RAW = {"do_rescale": False, "do_normalize": False}


def placeholder(binding: Binding) -> str:
    """What stands for the image in text."""
    return str(_processor(binding).image_token)


def with_images(binding: Binding, text: str, sources: Sequence[Any], tiles: bool | None) -> tuple[list[int], Media]:
    """`text` holds the placeholder once for each image."""
    processor, tiling, place = _processor(binding), binding.spec.tiling, placeholder(binding)
    options = {} if tiles is None or tiling is None else {tiling: tiles}
    if tiles and tiling is None:
        raise PromptError(f"{binding.shape.name} doesn't cut images into tiles. Leave tiles out.")
    if len(sources) > MOST_IMAGES:
        raise PromptError(f"The prompt has {len(sources):,} images, and the limit is {MOST_IMAGES}.")
    if text.count(place) != len(sources):
        times = "exactly once" if len(sources) == 1 else f"once for each of its {len(sources)} images"
        raise PromptError(f"The prompt must hold the image's place, {place}, {times}.")
    bos = getattr(processor.tokenizer, "bos_token", None)
    options["add_special_tokens"] = not (bos and text.startswith(bos))

    def process(pictures: list[Image], **more: Any) -> Any:
        own = text if len(pictures) == len(sources) else place
        try:
            return processor(images=pictures, text=[own], return_tensors="pt", **options, **more)
        except (ValueError, ZeroDivisionError) as error:
            sizes = " and ".join(f"{picture.width}×{picture.height}" for picture in pictures)
            what = f"this {sizes} image" if len(pictures) == 1 else f"these images of {sizes}"
            raise PromptError(f"The processor refused {what}: {error}") from error

    return _laid_out(binding, _read_all(sources), process)


def _read_all(sources: Sequence[Any]) -> list[Image]:
    images: list[Image] = []
    for source in sources:
        try:
            images.append(read_image(source))
        except PromptError as error:
            if len(sources) == 1:
                raise
            raise PromptError(f"Image {len(images)}: " + text_of(error)) from None
    return images


def to_classify(binding: Binding, source: Any) -> tuple[list[int], Media]:
    if isinstance(source, list | tuple):
        if len(source) != 1:
            raise PromptError(f"{binding.shape.name} reads one image at a time. Give a list of inputs, one for each.")
        source = source[0]
    if isinstance(source, Tensor) and source.is_floating_point():
        return from_processed(binding, {"pixel_values": source if source.ndim == 4 else source[None]})

    def process(pictures: list[Image], **options: Any) -> Any:
        return _processor(binding)(images=pictures, return_tensors="pt", **options)

    return _laid_out(binding, [read_image(source)], process)


def _laid_out(binding: Binding, images: list[Image], process: Callable[..., Any]) -> tuple[list[int], Media]:
    ids, media = from_processed(binding, process(images))
    left, layouts = media.layout.visual, list[TokenLayout]()
    for number, image in enumerate(images):
        count, crops = _measured(binding, media, image, number, process)
        own, left = (left[:count], left[count:]) if len(images) > 1 else (left, ())
        if len(images) > 1 and (len(own) < count or (left and number == len(images) - 1)):
            raise UnsupportedModelError(
                f"{binding.shape.name} gives images other numbers of tokens together than alone, so it isn't known "
                "which tokens are whose. Give images of one size."
            )
        first_tile = layouts[-1].tiles[-1] + 1 if layouts else 0
        layouts.append(geometry.lay_out(image, own, crops, number if len(images) > 1 else None, first_tile))
    return ids, replace(media, layout=TokenLayout.joined(layouts))


def _measured(
    binding: Binding, media: Media, image: Image, number: int, process: Callable[..., Any]
) -> tuple[int, list[geometry.Crop]]:
    """How many of a prompt's tokens are this image's, and its crops."""
    if binding.spec.image_tokens == "merged":
        patches = media.inputs["image_grid_thw"].prod(1).tolist()
        return len(media.layout.visual) * patches[number] // sum(patches), geometry.merged_crops(media.inputs, number)
    if binding.spec.image_tokens == "positioned":
        places = media.inputs["image_position_ids"]
        patches = (places[..., 0] >= 0).sum(1).tolist()
        return len(media.layout.visual) * patches[number] // sum(patches), geometry.positioned_crops(places[number])
    alone: dict[str, Any] = {}

    def pixels(ruler: Image) -> Any:
        alone.update(process([ruler], **_RAW))
        return alone["pixel_values"]

    crops = geometry.measured_crops(image.size, pixels)
    token = getattr(binding.model.config, "image_token_id", None)
    return int((alone["input_ids"] == token).sum()) if "input_ids" in alone else len(media.layout.visual), crops


def from_processed(binding: Binding, processed: Mapping[str, Any]) -> tuple[list[int], Media]:
    """A processor's own output. The image's positions are known, but not its pixels."""
    inputs = {name: value.detach().cpu().clone() for name, value in processed.items() if isinstance(value, Tensor)}
    if "pixel_values" not in inputs:
        raise PromptError("The processor's output holds no tensors. Call it with return_tensors='pt'.")
    if not binding.traits.reads_text:
        ids, visual = _patch_positions(binding, list(inputs["pixel_values"].shape))
        inputs = {"pixel_values": inputs["pixel_values"]}
    else:
        ids = unpadded_ids(inputs)
        visual = tuple(position for position, token in enumerate(ids) if token == binding.model.config.image_token_id)
    if not visual:
        raise PromptError("There are pixel values, but no image token among the ids to receive them.")
    kept = {name: value for name, value in inputs.items() if name not in ("input_ids", "attention_mask")}
    return ids, Media(kept, TokenLayout(visual, tuple(f"▦{index}" for index in range(len(visual)))))


def _patch_positions(binding: Binding, given: list[int]) -> tuple[list[int], tuple[int, ...]]:
    """An image encoder's stand-in ids for pixel values of this shape, and which of them are patches."""
    expected, patching = _pixel_shape(binding.config), binding.shape.patching
    length, leading = binding.shape.context_length or 0, patching.leading if patching else 1
    if binding.spec.any_size and patching and len(given) == 4:
        sides = (patching.height, patching.width)
        expected[2:] = (max(side, n // side * side) for n, side in zip(given[2:], sides, strict=True))
        length = leading + (expected[2] // patching.height) * (expected[3] // patching.width)
    if given != expected:
        raise PromptError(f"The pixel values have shape {given}, not {expected}.")
    return [0] * length, tuple(range(leading, length))


def patching_of(config: Any, length: int) -> PatchGrid | None:
    """Of an image encoder that has `length` positions for a `blank_image`. What is no patch comes first."""
    size = getattr(getattr(config, "vision_config", config), "patch_size", None)
    if size is None:
        return None
    (height, width), (*_, rows, columns) = (size, size) if isinstance(size, int) else size, _pixel_shape(config)
    leading = length - (rows // height) * (columns // width)
    return PatchGrid("crops", height, width, leading) if 0 <= leading < length else None


def unpadded_ids(processed: Mapping[str, Any]) -> list[int]:
    ids = torch.as_tensor(processed.get("input_ids", []))
    if ids.numel() != ids.shape[-1] or not torch.as_tensor(processed.get("attention_mask", 1)).all():
        raise PromptError("A processor's output must be one unpadded sequence. Pass a list of them for several.")
    return ids.flatten().tolist()


def blank_image(config: Any) -> Tensor:
    """Pixel values of the size that a classifier takes, with some structure in them."""
    return torch.randn(_pixel_shape(config), generator=torch.Generator().manual_seed(0))


def _pixel_shape(config: Any) -> list[int]:
    own, row = getattr(config, "vision_config", config), families.listed(config.model_type)
    sides = (own.image_size,) * 2 if isinstance(own.image_size, int) else own.image_size
    if row is not None and row.any_size and isinstance(own.patch_size, int):
        sides = (min(side // own.patch_size, _MOST_ACROSS) * own.patch_size for side in sides)
    return [1, own.num_channels, *sides]


def _processor(binding: Binding) -> Any:
    wanted = "image_processor" if binding.spec.task == "vision-language" else "preprocess"
    own = (
        binding.processor
        if binding.traits.reads_text
        else getattr(binding.processor, "image_processor", binding.processor)
    )
    if not hasattr(own, wanted):
        raise PromptError(
            Advice(
                "This Prober has no image processor. Use rk.Prober(model, processor), or pass its output.",
                page="This model came without an image processor, so it can't read an image. Load another.",
            )
        )
    return own
