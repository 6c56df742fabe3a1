"""What one forward pass is given."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from rikugan.model.inputs.media import Media


@dataclass(frozen=True)
class Feed:
    """What one forward pass is given."""

    ids: Tensor
    """[batch, pos]"""
    start: int = 0
    media: Media | None = None
    cache: Any = None
    inference: bool = False
    """Run in inference mode, which makes every small operation cheaper. Nothing may later write to what it makes."""
    mask: Tensor | None = None
    """[batch, start + pos], false for the padding. That is on the left, unless the model reads its input whole."""
    positions: Tensor | None = None
    """[batch, pos], with `mask`."""
    n_source: int = 0
    """For an encoder-decoder, the length of every row's source. By default it is read from the first row."""
