"""How an encoder and a decoder make one sequence and one stack, as plain data.

Positions are the source's tokens and then the decoder's, which begin with its start token. Layers are the encoder's
blocks, and then two for each of the decoder's: its self-attention, and its cross-attention with its MLP. A layer works
on its own positions. At the others it is *idle*: the stream passes unchanged, and every other site is zero.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from rikugan.core.errors import PromptError
from rikugan.model import sites
from rikugan.model.indexing import EVERY
from rikugan.model.sites import Site

Role = Literal["encoder", "decoder", "cross"]
STREAMS = (sites.RESID_PRE, sites.RESID_MID, sites.RESID_POST)
_READ_FROM_THE_SOURCE = (sites.K, sites.ROT_K, sites.V)
_AFTER_SELF_ATTENTION = {sites.RESID_POST: sites.RESID_MID}
_AROUND_CROSS_ATTENTION = {
    sites.RESID_PRE: "hook_resid_pre_cross",
    sites.ATTN_OUT: "hook_cross_attn_out",
    sites.RESID_MID: "hook_resid_mid_cross",
}


@dataclass(frozen=True)
class Stacks:
    """`p.shape.stacks`, of an encoder-decoder."""

    n_encoder: int
    """How many of the layers are the encoder's."""
    start_id: int
    """The decoder's first token."""
    doubled: bool = False
    """Whether that token also closes the source, so that the decoder begins at the second of two."""
    embeds_apart: bool = False
    """Whether each stack has a table of embeddings of its own."""

    def find_start(self, ids: Sequence[int]) -> int | None:
        """The decoder's first position, if `ids` reach it."""
        starts = (at for at in range(1, len(ids)) if ids[at] == self.start_id)
        return next((at for at in starts if not self.doubled or ids[at - 1] == self.start_id), None)

    def source_length(self, ids: Sequence[int]) -> int:
        if (start := self.find_start(ids)) is None:
            raise PromptError(
                "An encoder-decoder reads its source whole, and then its decoder's start token. These tokens end "
                "before that token."
            )
        return start

    def role(self, layer: int) -> Role:
        return "encoder" if layer < self.n_encoder else "cross" if (layer - self.n_encoder) % 2 else "decoder"

    def block(self, layer: int) -> int:
        """The number that a layer's block has in its own stack."""
        return layer if layer < self.n_encoder else (layer - self.n_encoder) // 2

    def layers_of_block(self, layer: int) -> tuple[int, ...]:
        """Those that are one block with it: itself, and in the decoder the other half."""
        first = layer - (self.role(layer) == "cross")
        return (layer,) if layer < self.n_encoder else (first, first + 1)

    def why_not_without(self, dropped: Collection[int], n_layers: int) -> str | None:
        """Why no checkpoint can lack just these layers."""
        for layer in dropped:
            if others := [other for other in self.layers_of_block(layer) if other not in dropped]:
                return (
                    f"Layers {layer} and {others[0]} are the halves of the decoder's block {self.block(layer)}, and a "
                    "checkpoint has whole blocks. Drop both, or neither."
                )
        for name, layers in (("encoder", range(self.n_encoder)), ("decoder", range(self.n_encoder, n_layers))):
            if all(layer in dropped for layer in layers):
                return f"This would drop all of the {name}. Keep at least one of its blocks."
        return None

    def of_source(self, site: Site) -> bool:
        """Whether a site is computed at the source's positions. Scores and patterns go by their queries."""
        role = None if site.layer is None else self.role(site.layer)
        return role == "encoder" or (role == "cross" and site.kind in _READ_FROM_THE_SOURCE)

    def positions(self, site: Site, n_source: int) -> range:
        """Those at which a site isn't idle, future ones too."""
        if site.kind == sites.EMBED:
            return EVERY
        return range(n_source) if self.of_source(site) else range(n_source, EVERY.stop)

    def layer_name(self, layer: int) -> str:
        """Such as "enc 3", "dec 0 self" and "dec 0 cross"."""
        form = {"encoder": "enc {}", "decoder": "dec {} self", "cross": "dec {} cross"}[self.role(layer)]
        return form.format(self.block(layer))

    def site_name(self, site: Site) -> str:
        """By the model's own stacks and blocks, such as "decoder.blocks.3.cross_attn.hook_pattern"."""
        layer, kind = site
        if layer is None:
            return kind if kind == sites.EMBED else f"decoder.{kind}"
        role = self.role(layer)
        if role == "decoder":
            kind = _AFTER_SELF_ATTENTION.get(kind, kind)
        elif role == "cross":
            kind = f"cross_{kind}" if kind.startswith("attn.") else _AROUND_CROSS_ATTENTION.get(kind, kind)
        return f"{'encoder' if role == 'encoder' else 'decoder'}.blocks.{self.block(layer)}.{kind}"
