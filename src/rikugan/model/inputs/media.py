"""Images as the model receives them, and which pixels lie behind each of their tokens."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from rikugan.core.errors import index_in
from rikugan.model.inputs.images import side_by_side

Box = tuple[float, float, float, float]
PER_TOKEN = ("token_type_ids", "mm_token_type_ids")


@dataclass(frozen=True)
class TokenLayout:
    """`visual` lists the positions of every image; `labels`, `boxes` and `tiles` have an entry for each of them."""

    visual: tuple[int, ...]
    labels: tuple[str, ...] = ()
    boxes: tuple[Box, ...] = ()
    """Left, top, right, bottom, in pixels of its own upright image, with padding outside. Empty if none was seen."""
    tiles: tuple[int, ...] = ()
    """Which crop a token belongs to. Crops can overlap: tiled models add one of the whole image."""
    image_size: tuple[int, int] | None = None
    preview: str | None = None
    """A small JPEG, in base64."""
    several: tuple[TokenLayout, ...] = ()
    """Each image's own layout, if there is more than one. Then only those have a size and a preview."""

    @classmethod
    def joined(cls, images: Sequence[TokenLayout]) -> TokenLayout:
        """Of these images in one prompt."""
        if len(images) == 1:
            return images[0]
        fields = (
            sum((getattr(image, name) for image in images), ()) for name in ("visual", "labels", "boxes", "tiles")
        )
        return cls(next(fields), next(fields), next(fields), next(fields), several=tuple(images))

    @property
    def images(self) -> tuple[TokenLayout, ...]:
        """A layout for each image, in the prompt's order."""
        return self.several or ((self,) if self.visual else ())

    @property
    def spans(self) -> dict[str, tuple[int, ...]]:
        """The selectors of these positions: "visual", and among several images "image0", "image1" and so on."""
        return {"visual": self.visual} | {f"image{n}": image.visual for n, image in enumerate(self.several)}

    @cached_property
    def sheet(self) -> TokenLayout:
        """As one picture, for a figure: several images lie side by side on it, and each box is moved to its image."""
        if not self.several:
            return self
        size, picture = self._side_by_side[1:]
        boxes = tuple(box for n, image in enumerate(self.several) for box in self.on_sheet(image.boxes, n))
        return TokenLayout(self.visual, self.labels, boxes, self.tiles, size, picture)

    @property
    def frames(self) -> list[Box]:
        """Where each of several images lies on the `sheet`."""
        return self._side_by_side[0] if self.several else []

    @cached_property
    def _side_by_side(self) -> tuple[list[Box], tuple[int, int], str]:
        return side_by_side([(image.image_size or (1, 1), image.preview or "") for image in self.several])

    def on_sheet(self, boxes: Sequence[Box], image: int) -> list[Box]:
        """Move boxes from one image's pixels to the `sheet`.

        Args:
            boxes: Left, top, right and bottom of each.
            image: Which image they lie on, from 0.

        Returns:
            The boxes. Among several images they are cut to their own, so that padding covers no neighbour.

        Example:
            >>> rec.layout.on_sheet([(0, 0, 10, 10)], 0)
        """
        if not self.several:
            return list(boxes)
        (left, top, right, bottom), (width, height) = self.frames[image], self.several[image].image_size or (1, 1)

        def x(pixel: float) -> float:
            return left + (right - left) * min(max(pixel / width, 0), 1)

        def y(pixel: float) -> float:
            return top + (bottom - top) * min(max(pixel / height, 0), 1)

        return [(x(a), y(b), x(c), y(d)) for a, b, c, d in boxes]

    def image_of(self, position: int) -> int | None:
        """Find the image that a token belongs to.

        Args:
            position: The token's position in the prompt.

        Returns:
            The image's number, from 0. None if the token isn't an image's.

        Example:
            >>> rec.layout.image_of(0)
        """
        return next((n for n, image in enumerate(self.images) if position in image.visual), None)

    def box(self, position: int) -> Box | None:
        """Find the pixels behind a token.

        Args:
            position: The token's position in the prompt.

        Returns:
            Left, top, right and bottom, in pixels of its own upright image. None if the token isn't an image's.

        Example:
            >>> boxes = [rec.layout.box(position) for position in rec.layout.visual]
        """
        return self.boxes[self.visual.index(position)] if self.boxes and position in self.visual else None

    def at(self, x: float, y: float, image: int = 0) -> list[int]:
        """Find the tokens whose pixels include a point.

        Args:
            x: Pixels from the left of the upright image.
            y: Pixels from its top.
            image: Which of several images, from 0.

        Returns:
            Their positions. There can be several, since crops overlap.

        Example:
            >>> rec.layout.at(120, 80)
        """
        boxes = self._boxes_on(image)
        return [position for position, (left, top, right, bottom) in boxes if left <= x < right and top <= y < bottom]

    def inside(self, box: Sequence[float], image: int = 0) -> list[int]:
        """Find the tokens of a region.

        Args:
            box: Left, top, right and bottom, in pixels of the upright image.
            image: Which of several images, from 0.

        Returns:
            The positions of the tokens whose centres lie in it.

        Example:
            >>> rec.layout.inside((0, 0, 120, 80))
        """
        left, top, right, bottom = box
        centres = ((position, (a + c) / 2, (b + d) / 2) for position, (a, b, c, d) in self._boxes_on(image))
        return [position for position, x, y in centres if left <= x < right and top <= y < bottom]

    def _boxes_on(self, image: int) -> list[tuple[int, Box]]:
        images = self.several or (self,)
        own = images[index_in(image, len(images), "image")]
        return list(zip(own.visual, own.boxes, strict=False))


@dataclass(frozen=True, eq=False)
class Media:
    inputs: dict[str, Tensor]
    """What the processor gave besides the ids, with a batch axis of one."""
    layout: TokenLayout

    @property
    def end(self) -> int:
        """One past the last image position. Images are fed whole, so no pass can start before this but at 0."""
        return self.layout.visual[-1] + 1

    def same_image(self, other: Media) -> bool:
        """The same patches may be laid out in another grid, so everything that describes the image counts."""
        names = {*self.inputs, *other.inputs} - {*PER_TOKEN}
        return all(n in self.inputs and n in other.inputs and self.inputs[n].equal(other.inputs[n]) for n in names)

    def pack(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        own = [{n: value for n, value in asdict(image).items() if n != "several"} for image in self.layout.images]
        layout = own[0] if len(own) == 1 else {"several": own}
        return layout, {f"media/{name}": value for name, value in self.inputs.items()}

    @classmethod
    def unpack(cls, data: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Media:
        def frozen(value: Any) -> Any:
            return tuple(map(frozen, value)) if isinstance(value, list) else value

        inputs = {name.removeprefix("media/"): value for name, value in tensors.items() if name.startswith("media/")}
        own = [TokenLayout(**{n: frozen(value) for n, value in each.items()}) for each in data.get("several", [data])]
        return cls(inputs, TokenLayout.joined(own))


def same_images(one: Media | None, other: Media | None) -> bool:
    """Whether two prompts have the same images at the same positions, or neither has any."""
    if one is other or one is None or other is None:
        return one is other
    return one.layout.visual == other.layout.visual and one.same_image(other)
