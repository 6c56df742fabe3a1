"""An image as the model receives it, and which pixels lie behind each of its tokens."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

Box = tuple[float, float, float, float]
PER_TOKEN = ("token_type_ids", "mm_token_type_ids")


@dataclass(frozen=True)
class TokenLayout:
    """`visual` lists the image's positions; every other field has an entry for each of them."""

    visual: tuple[int, ...]
    labels: tuple[str, ...] = ()
    boxes: tuple[Box, ...] = ()
    """Left, top, right, bottom, in pixels of the upright image. Padding lies outside it. Empty if no image was seen."""
    tiles: tuple[int, ...] = ()
    """Which crop a token belongs to. Crops can overlap: tiled models add one of the whole image."""
    image_size: tuple[int, int] | None = None
    preview: str | None = None
    """A small JPEG, in base64."""

    def box(self, position: int) -> Box | None:
        """Find the pixels behind a token.

        Args:
            position: The token's position in the prompt.

        Returns:
            Left, top, right and bottom, in pixels of the upright image. None if the token isn't an image's.

        Example:
            >>> boxes = [rec.layout.box(position) for position in rec.layout.visual]
        """
        return self.boxes[self.visual.index(position)] if self.boxes and position in self.visual else None

    def at(self, x: float, y: float) -> list[int]:
        """Find the tokens whose pixels include a point.

        Args:
            x: Pixels from the left of the upright image.
            y: Pixels from its top.

        Returns:
            Their positions. There can be several, since crops overlap.

        Example:
            >>> rec.layout.at(120, 80)
        """
        boxes = zip(self.visual, self.boxes, strict=False)
        return [position for position, (left, top, right, bottom) in boxes if left <= x < right and top <= y < bottom]


@dataclass(frozen=True, eq=False)
class Media:
    inputs: dict[str, Tensor]
    """What the processor gave besides the ids, with a batch axis of one."""
    layout: TokenLayout

    @property
    def end(self) -> int:
        """One past the last image position. An image is fed whole, so no pass can start before this but at 0."""
        return self.layout.visual[-1] + 1

    def same_image(self, other: Media) -> bool:
        """The same patches may be laid out in another grid, so everything that describes the image counts."""
        names = {*self.inputs, *other.inputs} - {*PER_TOKEN}
        return all(n in self.inputs and n in other.inputs and self.inputs[n].equal(other.inputs[n]) for n in names)

    def pack(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return asdict(self.layout), {f"media/{name}": value for name, value in self.inputs.items()}

    @classmethod
    def unpack(cls, data: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Media:
        def frozen(value: Any) -> Any:
            return tuple(map(frozen, value)) if isinstance(value, list) else value

        inputs = {name.removeprefix("media/"): value for name, value in tensors.items() if name.startswith("media/")}
        return cls(inputs, TokenLayout(**{name: frozen(value) for name, value in data.items()}))
