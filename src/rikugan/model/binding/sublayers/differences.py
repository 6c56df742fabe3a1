"""What a sublayer adds, read as the stream after it less the stream before it.

It serves where no one module's output is what is added: two mixers side by side, a shared MLP beside the experts, or a
block that scales the stream as it adds. Such a site holds the whole change, so the stream stays a plain sum.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor


def changed(before: Tensor, after: Tensor, visit: Callable[[Tensor], Tensor]) -> Tensor:
    """The stream `after`, once `visit` has seen the difference and perhaps replaced it."""
    before = before.to(after.device)
    added = after - before
    edited = visit(added)
    return after if edited is added else where_changed(added, edited, after, before + edited)


def where_changed(before: Tensor, after: Tensor, original: Tensor, recomputed: Tensor) -> Tensor:
    """Working back from a site rounds, so cells that no edit changed keep the model's own bits."""
    with torch.no_grad():  # written in place, so that a gradient still goes through the site
        return recomputed.copy_(torch.where(after == before, original, recomputed))
