"""One short forward pass that measures each layer: which sites fire, their sizes, and the kernel's settings.

Sizes are measured rather than read from the config, whose field names and meanings differ by family.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from rikugan.core.errors import UnsupportedModelError
from rikugan.model import sites
from rikugan.model.parts import Block
from rikugan.model.shape import LayerShape
from rikugan.model.sites import Site
from rikugan.model.tap import AttentionCall

_FROM_THE_TAP = (sites.Q, sites.K, sites.V, sites.ROT_Q, sites.ROT_K, sites.SCORES, sites.PATTERN)


class Survey:
    """A listener that changes nothing, and wants every site."""

    def __init__(self) -> None:
        self.seen: dict[Site, Tensor] = {}
        self._versions: dict[Site, int] = {}
        self._attention: dict[int, dict[str, Any]] = {}
        self._rotated: set[int] = set()

    def __contains__(self, site: object) -> bool:
        return True

    def visit(self, site: Site, value: Tensor) -> Tensor:
        self.seen[site] = value
        self._versions[site] = value._version
        return value

    def attend(self, layer: int, call: AttentionCall) -> tuple[Tensor, Any]:
        call.key_range(call.query.shape[2])  # refuses a mask that can't be stored
        self._attention[layer] = {
            "n_heads": call.query.shape[1],
            "n_kv_heads": call.key.shape[1],
            "d_head": call.query.shape[3],
            "d_value": call.value.shape[3],
            "scale": call.scale,
            "softcap": call.softcap,
            "sinks": call.sinks,
        }
        return call.run()

    def rotate(self, layer: int, rotation: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._rotated.add(layer)
        return rotation(*args, **kwargs)

    @property
    def overwrites(self) -> bool:
        """Whether the model changed a tensor in place after a hook saw it, so that recording must copy."""
        return any(value._version != self._versions[site] for site, value in self.seen.items())

    def layer_shape(self, layer: int, block: Block) -> LayerShape:
        if layer not in self._attention:
            raise UnsupportedModelError(
                f"{block.attn.path} doesn't go through transformers' attention interface, so its pattern can't be "
                "proved. For GPT-2 with `reorder_and_upcast_attn`, load it with attn_implementation='sdpa'."
            )
        hooked = {
            sites.RESID_PRE: block.whole,
            sites.Z: block.o_proj,
            sites.ATTN_OUT: block.attn_out,
            sites.RESID_MID: block.mid,
            sites.MLP_IN: block.mlp,
            sites.MLP_PRE: block.mlp_pre,
            sites.MLP_POST: block.mlp_down,
            sites.MLP_OUT: block.mlp_out,
            sites.RESID_POST: block.whole,
        }
        paths = {kind: part.path for kind, part in hooked.items() if part and Site(layer, kind) in self.seen}
        paths.update(dict.fromkeys(_FROM_THE_TAP, block.attn.path))
        neurons = self.seen.get(Site(layer, sites.MLP_POST))
        d_mlp = 0 if neurons is None else neurons.shape[-1]
        return LayerShape(paths, d_mlp=d_mlp, rotary=layer in self._rotated, **self._attention[layer])
