"""A method of your own, in one file: the length of the residual stream at each layer and token."""

from typing import Literal

import torch

import rikugan as rk


@rk.register_method(
    "stream_norms",
    title="Stream norms",
    question="How long is the residual stream at each layer and token?",
    returns="`norm` [layer, pos].",
    reads="prompt",
    answer="unused",
)
class StreamNorms(rk.MethodOptions):
    order: float = 2.0
    """Of the norm: 1 adds up magnitudes, and 2 is the usual length."""
    site: Literal["resid_post", "resid_pre"] = "resid_post"
    """After each block, or before it."""

    @classmethod
    def unavailable(cls, binding):
        return None if binding.traits.reads_text else "it reads no tokens"

    def run(self, p, x, metric, progress, cancel):
        rec = p.run(x, sites=f"hook_{self.site}", cancel=cancel)
        streams = torch.stack([rec[f"blocks.{layer}.hook_{self.site}"] for layer in range(p.shape.n_layers)])
        return rk.ProbeResult(
            tensors={"norm": streams.float().norm(self.order, dim=-1)},
            axes={"norm": ("layer", "pos")},
            labels={"pos": rec.tokens},
            description=rk.ResultDescription(quantities=[rk.Quantity(name="norm", title="stream norm")]),
        )
