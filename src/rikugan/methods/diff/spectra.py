"""The leading singular directions of a matrix's change, and its effective rank, without a full decomposition.

The effective rank is (Σσ²)² / Σσ⁴, which is r for a change along r equal directions. Subspace iteration finds the 32
leading directions, and random probes estimate what the others add to Σσ⁴. That takes about 400 multiplications for each
weight, where a full decomposition takes several times the matrix's width. For factors, all is exact.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from rikugan.core.errors import NumericalError
from rikugan.core.memory import fitting, rows_at_once

MOST_DIRECTIONS = 16
_SUBSPACE, _PROBES, _ITERATIONS = 32, 32, 4
_FAINTEST = 1e-3
"""A direction that is smaller than this share of the largest is rounding."""


class Spectrum(NamedTuple):
    """On the host. The change is nearly Σ sizes[n] · reads[n] ⊗ writes[n]."""

    norm: float
    rank: float
    sizes: Tensor
    reads: Tensor
    """[direction, in]"""
    writes: Tensor
    """[direction, out]"""


def norm_of(weight: Tensor, device: torch.device, less: Tensor | None = None) -> float:
    """Of a weight of any shape, or of its difference from another."""
    flat = [torch.atleast_2d(x).flatten(0, -2) for x in (weight, less) if x is not None]
    found = float(torch.stack([piece.square().sum() for piece in _pieces(device, *flat)]).sum().sqrt())
    if not math.isfinite(found):
        raise NumericalError("One model has a weight that isn't finite, so its change can't be measured.")
    return found


def _pieces(device: torch.device, matrix: Tensor, less: Tensor | None = None) -> Iterator[Tensor]:
    size = rows_at_once(matrix.shape[1], device)
    for first in range(0, len(matrix), size):
        rows = matrix[first : first + size].to(device).float()
        yield rows if less is None else rows - less[first : first + size].to(rows)


def of_factors(down: Tensor, up: Tensor) -> Spectrum | None:
    """Of the change `down @ up`. None if that is zero."""
    (left, one), (right, other) = torch.linalg.qr(down), torch.linalg.qr(up.T)
    if not (norm := norm_of(core := one @ other.T, core.device)):
        return None
    inner, sizes, outer = torch.linalg.svd(core, full_matrices=False)
    return _leading(norm, float((sizes / norm).pow(4).sum()), sizes, (left @ inner).T, outer @ right.T)


def of_difference(before: Tensor, after: Tensor, device: torch.device) -> Spectrum | None:
    """Of `after − before`, both [in, out], which is read a few rows at a time. None if they are equal."""
    turned = len(after) < after.shape[1]
    before, after = (x.T if turned else x for x in (before, after))
    if not (norm := norm_of(after, device, before)):
        return None
    width, generator = after.shape[1], torch.Generator().manual_seed(0)
    kept = list(_pieces(device, after, before)) if fitting(4 * after.numel(), device) > 1 else None

    def times(columns: Tensor) -> tuple[Tensor, Tensor]:
        """D x and DᵀD x, for the change D at a norm of 1."""
        return _products(kept or _pieces(device, after, before), columns.to(device), norm)

    basis, probes = torch.eye(width), torch.zeros(width, 0)
    if width > _SUBSPACE + _PROBES:
        basis = torch.randn(width, _SUBSPACE, generator=generator)
        for _ in range(_ITERATIONS):
            basis = torch.linalg.qr(times(basis)[1].cpu())[0]
        probes = torch.randn(width, _PROBES, generator=generator).sign() / _PROBES**0.5
        probes -= basis @ (basis.T @ probes)
    once, twice = times(torch.cat([basis, probes], 1))
    long, sizes, short = torch.linalg.svd(once[:, : basis.shape[1]].cpu(), full_matrices=False)
    sides = (long.T, short @ basis.T)
    return _leading(norm, float(twice.square().sum()), sizes * norm, *(sides[::-1] if turned else sides))


def _products(pieces: Iterable[Tensor], columns: Tensor, norm: float) -> tuple[Tensor, Tensor]:
    once, twice = [], torch.zeros_like(columns)
    for piece in pieces:
        once.append(piece @ columns / norm)
        twice += piece.T @ once[-1] / norm
    return torch.cat(once), twice


def _leading(norm: float, fourth: float, sizes: Tensor, reads: Tensor, writes: Tensor) -> Spectrum:
    """`fourth` is Σσ⁴ at a norm of 1."""
    count = min(MOST_DIRECTIONS, int((sizes > _FAINTEST * sizes[0]).sum()))
    return Spectrum(norm, max(1.0, 1 / fourth), *(x[:count].clone() for x in (sizes, reads, writes)))
