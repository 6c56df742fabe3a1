"""How far rounding alone moves a score.

In half precision, two runs that differ anywhere are rounded differently from there on, and how much that moves the
metric depends on the model: it can't be read off the dtype. So it is measured. Each of a few null experiments nudges
the stream that enters the first block in its last bit, which changes nothing of meaning and has every later value
rounded afresh.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from rikugan.core.edit import Edit
from rikugan.core.intervals import cancels_out
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.sites import Site

_NULL_EXPERIMENTS = 8
_DEVIATIONS = 3
_LEAST_GAP = 1e-5


def is_coarse(binding: Binding) -> bool:
    """In float32, rounding lies orders of magnitude below any effect worth reading."""
    return binding.dtype.itemsize < 4 or binding.quantised_rounding is not None


def nudges(binding: Binding, length: int, count: int = _NULL_EXPERIMENTS) -> Iterator[Edit]:
    precision = getattr(torch, binding.quantised_rounding or "", binding.dtype)
    site, step = Site(0, sites.RESID_PRE).name, torch.finfo(precision).eps
    for seed in range(count):
        signs = torch.randint(-1, 2, (length, binding.shape.d_stream), generator=torch.Generator().manual_seed(seed))
        yield Edit.scale(site, 1 + step * signs, range(length))


def limit_of(null_effects: Tensor) -> Tensor:
    """[..., null experiment] -> the size up to which an effect may be nothing but rounding."""
    return _DEVIATIONS * null_effects.square().mean(-1).sqrt()


def within_rounding(effect: Tensor, limit: Tensor) -> Tensor:
    """Both are [example, ...]. The cells whose mean may be nothing but rounding, whose errors add in quadrature."""
    present = ~effect.isnan()
    summed = limit.square().where(present, 0).sum(0).sqrt()
    return present.any(0) & (effect.nansum(0).abs() <= summed)


def lacks_contrast(clean: Tensor, corrupt: Tensor, precision: str, limit: Tensor | None = None) -> bool:
    """Whether the mean gap of the scores [example] is lost in their spread, or in the model's rounding.

    Without a measured `limit`, rounding is taken as a few steps of the scores themselves.
    """
    gaps = (clean - corrupt)[:, None]
    if limit is None:
        step = torch.finfo(getattr(torch, precision)).eps * float(torch.cat([clean, corrupt]).abs().mean())
        rounded = abs(float(gaps.mean())) < 4 * step
    else:
        rounded = bool(within_rounding(gaps, limit[:, None]))
    return rounded or abs(float(gaps.mean())) < _LEAST_GAP or bool(cancels_out(gaps))
