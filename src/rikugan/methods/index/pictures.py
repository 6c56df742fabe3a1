"""Images in an index: inputs that stand in for windows of text, and a thumbnail of each image that gave an example."""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rikugan.core.errors import PromptError, SiteError, text_of
from rikugan.core.limits import parse_json
from rikugan.engine.capture import seen_at
from rikugan.methods.sae.inputs import Inputs
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.images import preview, read_image
from rikugan.model.inputs.media import Box, TokenLayout
from rikugan.model.inputs.prompts import Encoded
from rikugan.model.inputs.vision import MOST_IMAGES
from rikugan.model.sites import Site

MARK = "▦"
KEYS, ENDS, BYTES = "pictures/keys", "pictures/ends", "pictures/bytes"
_SIDE = 160


@dataclass(frozen=True)
class ExampleImage:
    thumbnail: str
    """A small JPEG, in base64."""
    size: tuple[int, int]
    """Of the upright image itself."""
    box: Box
    """The patch or token, in that image's pixels."""
    name: str
    """Its file's, or empty."""
    image: int
    """Which of its prompt's images it is."""


class PictureWindow(tuple[int, ...]):
    """An input with images. Its items are its positions' ids and then a digest of its pixels, as a cursor needs."""

    prompt: Encoded
    layout: TokenLayout
    """Of the positions that the site has."""
    name: str

    def places(self, number: int) -> tuple[Tensor, Tensor]:
        """For each position, its image's key (−1 for none), and its box. `number` is the input's own."""
        keys, boxes = torch.full((len(self) - 1,), -1), torch.zeros(len(self) - 1, 4)
        for index, image in enumerate(self.layout.images):
            if image.boxes:
                keys[list(image.visual)], boxes[list(image.visual)] = (
                    number * MOST_IMAGES + index,
                    torch.tensor(image.boxes),
                )
        return keys, boxes

    def packed(self, key: int) -> bytes:
        """One of its images as the file keeps it: a line of JSON, and a JPEG."""
        image = self.layout.images[key % MOST_IMAGES]
        small = preview(read_image(base64.b64decode(image.preview or "")), _SIDE)
        return json.dumps([self.name, image.image_size]).encode() + b"\n" + base64.b64decode(small)


def windows_of(binding: Binding, inputs: Inputs, site: Site, image_id: int) -> Iterator[PictureWindow]:
    """`image_id` stands for every position that is no word."""
    for number, prompt in enumerate(inputs.read()):
        try:
            seen = seen_at(binding, prompt, [site])
        except SiteError as error:
            raise PromptError(f"Input {number}: " + text_of(error)) from None
        layout = seen.media.layout if seen.media else TokenLayout(())
        wordless = set(layout.visual if seen is prompt and binding.traits.reads_text else range(len(seen.ids)))
        pixels = prompt.media.inputs["pixel_values"].float().numpy().tobytes() if prompt.media else b""
        ids = (image_id if position in wordless else token for position, token in enumerate(seen.ids))
        window = PictureWindow((*ids, zlib.crc32(pixels)))
        window.prompt, window.layout, window.name = prompt, layout, inputs.name(number)
        yield window


def to_tensors(pictures: Mapping[int, bytes]) -> dict[str, Tensor]:
    keys = sorted(pictures)
    whole = bytearray(b"".join(pictures[key] for key in keys))
    return {
        KEYS: torch.tensor(keys, dtype=torch.long),
        ENDS: torch.tensor([len(pictures[key]) for key in keys], dtype=torch.long).cumsum(0),
        BYTES: torch.frombuffer(whole, dtype=torch.uint8) if whole else torch.zeros(0, dtype=torch.uint8),
    }


def from_tensors(tensors: Mapping[str, Tensor]) -> dict[int, bytes]:
    if KEYS not in tensors:
        return {}
    whole, ends = tensors[BYTES].numpy().tobytes(), tensors[ENDS].tolist()
    return {key: whole[start:end] for key, start, end in zip(tensors[KEYS].tolist(), [0, *ends], ends, strict=False)}


def example_image(packed: bytes, key: int, box: Sequence[float]) -> ExampleImage | None:
    """None if what the file holds is damaged."""
    facts, _, jpeg = packed.partition(b"\n")
    try:
        name, (width, height) = parse_json(facts)
        size = int(width), int(height)
    except (ValueError, TypeError):
        return None
    left, top, right, bottom = box
    return ExampleImage(base64.b64encode(jpeg).decode(), size, (left, top, right, bottom), str(name), key % MOST_IMAGES)
