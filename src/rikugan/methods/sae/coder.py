"""What a dictionary and one layer of a transcoder set have in common: features that read one site and write to some."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rikugan.core.memory import halving, rows_at_once, slices
from rikugan.methods.sae import codes

Features = Sequence[int] | Tensor


class Coder(Protocol):
    """Its tensors are float32. Large ones may be on disk, so ask only for the features that are needed."""

    @property
    def kind(self) -> str: ...
    @property
    def k(self) -> int | None: ...
    @property
    def normalize(self) -> str: ...
    @property
    def n_features(self) -> int: ...
    @property
    def d_in(self) -> int: ...
    @property
    def d_out(self) -> int: ...
    @property
    def digest(self) -> str: ...

    @property
    def site(self) -> str:
        """What it reads."""

    @property
    def writes(self) -> tuple[str, ...]:
        """The site that it reconstructs, and for a cross-layer transcoder the same site of every later layer."""

    def encoder(self, device: torch.device, features: Features | None = None) -> Mapping[str, Tensor]:
        """What `codes.encoded` needs, for all features or for some."""

    def decoder(self, features: Features) -> Tensor:
        """[feature, write, width] on the CPU: what one unit of each adds at each of `writes`."""

    def offsets(self, device: torch.device) -> Mapping[str, Tensor]:
        """`b_dec`, and `W_skip` if it has one. Both add to the first of `writes`."""


class SparseCodes(NamedTuple):
    """The codes that aren't zero, [cell] each, by row and then by feature."""

    rows: Tensor
    features: Tensor
    values: Tensor


def sparse_codes(coder: Coder, x: Tensor) -> SparseCodes:
    """Of activations [row, width], on their device."""
    if not len(x):
        return SparseCodes(x.new_zeros(0, dtype=torch.long), x.new_zeros(0, dtype=torch.long), x.new_zeros(0).float())
    given = codes.normalized(x.float(), coder.normalize).values
    encoder = coder.encoder(x.device)

    def of_rows(rows: range) -> tuple[Tensor, Tensor, Tensor]:
        z = codes.encoded(given[rows.start : rows.stop], coder.kind, coder.k, encoder)
        at, features = z.nonzero(as_tuple=True)
        return at + rows.start, features, z[at, features]

    pieces = halving(of_rows, slices(range(len(x)), rows_at_once(coder.n_features, x.device)))
    return SparseCodes(*map(torch.cat, zip(*pieces, strict=True)))


def feature_codes(coder: Coder, x: Tensor, features: Sequence[int]) -> Tensor:
    """[row, feature] for just these. The others are computed only if they compete with them."""
    given = codes.normalized(x.float(), coder.normalize).values
    if coder.kind not in codes.COMPETING:
        return codes.encoded(given, coder.kind, None, coder.encoder(x.device, features))
    encoder, size = coder.encoder(x.device), rows_at_once(coder.n_features, x.device)
    return torch.cat([codes.encoded(rows, coder.kind, coder.k, encoder)[:, features] for rows in given.split(size)])


def decoder_pieces(coder: Coder, found: SparseCodes) -> list[range]:
    """Runs of cells whose decoder rows fit in memory together."""
    size = rows_at_once(len(coder.writes) * coder.d_out, found.values.device)
    return list(slices(range(len(found.values)), size))


def written(coder: Coder, found: SparseCodes, n_rows: int) -> Tensor:
    """[row, write, width]: the sum of code × decoder row, before any rescaling."""
    total = found.values.new_zeros(n_rows, len(coder.writes), coder.d_out)
    for piece in decoder_pieces(coder, found):
        rows, features, values = (each[piece.start : piece.stop] for each in found)
        total.index_add_(0, rows, coder.decoder(features).to(total.device) * values[:, None, None])
    return total


def offset(coder: Coder, x: Tensor) -> Tensor:
    """[row, width]: the reconstruction of activations [row, width] if no feature were active."""
    own, given = coder.offsets(x.device), codes.normalized(x.float(), coder.normalize)
    y = own["b_dec"] + given.values @ own["W_skip"] if "W_skip" in own else own["b_dec"].expand(len(x), -1)
    return y * given.scale + given.shift


def errors(coders: Sequence[Coder], values: Mapping[str, Tensor], found: Sequence[SparseCodes]) -> list[Tensor]:
    """For each, [row, width]: the first site that it writes to, less all that they reconstruct there."""
    left = {}
    for coder in coders:
        y = values[coder.writes[0]].float()
        left[coder.writes[0]] = y - offset(coder, values[coder.site]).to(y.device)
    for coder, own in zip(coders, found, strict=True):
        x = values[coder.site].float()
        scale = codes.normalized(x, coder.normalize).scale
        for site, y in zip(coder.writes, written(coder, own, len(x)).unbind(1), strict=True):
            left[site] -= (y * scale).to(left[site].device)
    return list(left.values())
