"""An image's layout as JSON, so that a figure or the page can paint on it without the model."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from rikugan.model.inputs.media import Media


def image_facts(media: Media | None, sinks: Iterable[int] = ()) -> dict[str, Any] | None:
    """For `metadata["image"]`. None without an image, or if only a processor's output was seen, and not its pixels.

    Several images lie side by side as one, each in one of the `frames`.
    """
    if media is None or not media.layout.boxes:
        return None
    layout = media.layout.sheet
    return {
        "positions": list(layout.visual),
        "boxes": [list(box) for box in layout.boxes],
        "tiles": list(layout.tiles),
        "size": list(layout.image_size or ()),
        "preview": layout.preview,
        "sinks": sorted(set(sinks) & set(layout.visual)),
    } | ({"frames": [list(frame) for frame in media.layout.frames]} if media.layout.several else {})
