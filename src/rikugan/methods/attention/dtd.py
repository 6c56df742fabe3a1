"""Deep Taylor decomposition (Chefer, Gur and Wolf, CVPR 2021): relevance, with A replaced by its share of one class.

One unit of relevance goes back from the class. A linear layer shares it among its positive contributions; a product
gives half to each operand; a residual sum splits it in proportion, rescaled to keep the total; norms, softmax and the
MLP's nonlinearity pass it on. The rules run on recorded values, at the cost of about four forward passes on the CPU.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from rikugan.core.errors import Advice, ArgumentError
from rikugan.engine.runner import Runner
from rikugan.methods.attention.base import Finding, PrefixOption, Question, RunControl
from rikugan.methods.attention.direct import unreadable
from rikugan.methods.attention.graded import Graded
from rikugan.methods.attention.observed import Observed
from rikugan.methods.attention.relevance import Relevance
from rikugan.methods.registry.catalog import Starter, register_method
from rikugan.methods.registry.options import MethodOptions
from rikugan.model import sites, weights
from rikugan.model.binding.binding import Binding
from rikugan.model.sites import Site
from rikugan.model.specs.parts import Part

_NEEDED = (sites.V, sites.Z, sites.ATTN_OUT, sites.RESID_MID, sites.MLP_IN, sites.MLP_POST, sites.MLP_OUT)
_STABILISER = 1e-9


class DeepTaylor(Relevance):
    """Made by `p.attention.dtd`. `run` gives each input token's relevance."""

    kind, title, quantity = "dtd", "DTD", "relevance"

    @classmethod
    def obstacle(cls, binding: Binding, layers: Sequence[int]) -> str | None:
        if not binding.classifies:
            return "Its rules are defined for image classifiers built like ViT, and this is none. Use relevance."
        matrices: list[Part | None] = [binding.parts.unembed]
        for index, (block, layer) in enumerate(zip(binding.parts.blocks, binding.shape.layers, strict=True)):
            projections = [block.qkv_proj] if block.qkv_proj else [block.q_proj, block.k_proj, block.v_proj]
            matrices += [*projections, block.o_proj, block.mlp_up, block.mlp_down]
            unusual = block.mlp_gate or block.mlp_gate_up or layer.rescaled or layer.rotary or layer.sinks
            whole = all(matrices) and block.attn_norm and set(_NEEDED) <= layer.paths.keys()
            if unusual or not whole or layer.n_heads != layer.n_kv_heads:
                return (
                    f"Layer {index} is not built like ViT's, and there is no rule for gates, post-norms, rotation or "
                    "shared keys. Use relevance."
                )
        return unreadable(matrices) or super().obstacle(binding, layers)

    def admit(self, question: Question) -> None:
        if question.metric is not None and list((question.terms[0].weights or {}).values()) != [1]:
            raise ArgumentError(
                "DTD starts from one class's logit, so it takes "
                + Advice(
                    f"rk.ClassScore(label), not {question.metric!r:.100}", page="one class, with the automatic metric"
                )
                + ". For other metrics, use relevance."
            )

    def observed_sites(self) -> list[Site]:
        return [site for site in self.binding.shape.sites if site.kind in (*_NEEDED, sites.FINAL_NORM)]

    def explain(self, question: Question, seen: Observed, found: Graded, work: RunControl) -> Finding:
        binding, reached = self.binding, {}
        relevance = torch.zeros(seen.length, binding.shape.d_model)
        with binding.using():
            column = weights.linear(binding.parts.unembed)[0][:, list(question.terms[0].weights or ())]
            relevance[:1] = through_linear(torch.ones(1, 1), seen.read(None, sites.FINAL_NORM)[:1].float(), column)
            for layer in reversed(range(binding.shape.n_layers)):
                relevance = self._through_mlp(seen, layer, relevance)
                relevance, reached[layer] = self._through_attention(seen, layer, relevance)
                work.report(len(reached) / (binding.shape.n_layers + 1), f"layer {layer}")
        return Finding(self._propagated(found, reached), {"conserved": float(relevance.sum())})

    def _matrix(self, layer: int, name: str) -> Tensor:
        found = weights.named(self.binding, layer, name)
        assert found is not None
        return found[0].to("cpu", torch.float32)

    def _through_mlp(self, seen: Observed, layer: int, relevance: Tensor) -> Tensor:
        kinds = (sites.RESID_MID, sites.MLP_IN, sites.MLP_POST, sites.MLP_OUT)
        stream, normed, hidden, output = (seen.read(layer, kind).float() for kind in kinds)
        up, down = (self._matrix(layer, name) for name in ("in", "out"))
        skipped, branch = through_sum(relevance, stream, output)
        return skipped + through_linear(through_linear(branch, hidden, down), normed, up)

    def _through_attention(self, seen: Observed, layer: int, relevance: Tensor) -> tuple[Tensor, Tensor]:
        """What reaches the block's input, and its pattern."""
        binding, block = self.binding, self.binding.parts.blocks[layer]
        assert block.o_proj is not None
        assert block.attn_norm is not None
        stream, z, output = (seen.read(layer, kind).float() for kind in (sites.RESID_PRE, sites.Z, sites.ATTN_OUT))
        q, k, v = (seen.read(layer, kind).float().transpose(0, 1) for kind in (sites.ROT_Q, sites.ROT_K, sites.V))
        skipped, branch = through_sum(relevance, stream, output)
        at_z = through_linear(branch, z.flatten(1), weights.linear(block.o_proj)[0]).view_as(z).transpose(0, 1)
        at_pattern, at_v = through_product(at_z, seen.read(layer, sites.PATTERN).float(), v)
        at_q, at_k = through_product(at_pattern, q, k.mT)
        at_projections = torch.cat([part.transpose(0, 1).flatten(1) for part in (at_q, at_k.mT, at_v)], 1)
        matrix = torch.cat([self._matrix(layer, name).transpose(0, 1).flatten(1) for name in "QKV"], 1)
        normed = binding.call(block.attn_norm, stream.to(binding.dtype)).float()
        return skipped + through_linear(at_projections, normed, matrix), at_pattern


def through_linear(relevance: Tensor, x: Tensor, matrix: Tensor) -> Tensor:
    """For x @ matrix. A contribution is positive where input and weight have the same sign."""
    pairs = [(x.clamp(min=0), matrix.clamp(min=0)), (x.clamp(max=0), matrix.clamp(max=0))]
    share = _ratio(relevance, torch.add(*(inputs @ signed for inputs, signed in pairs)))
    return torch.add(*(inputs * (share @ signed.T) for inputs, signed in pairs))


def through_product(relevance: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    share = _ratio(relevance, left @ right) / 2
    return left * (share @ right.mT), right * (left.mT @ share)


def through_sum(relevance: Tensor, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    share = _ratio(relevance, first + second)
    first, second = first * share, second * share
    scale = _ratio(relevance.sum(), first.sum().abs() + second.sum().abs())
    return first * first.sum().sign() * scale, second * second.sum().sign() * scale


def _ratio(top: Tensor, bottom: Tensor) -> Tensor:
    return torch.where(bottom == 0, 0, top / (bottom + _STABILISER * bottom.sign()))


@register_method(
    "dtd",
    title="Deep Taylor relevance",
    question="Which patches matter for a class?",
    returns="`map` [key] and `by_layer` [layer, key].",
    group="Attention",
    path="attention.dtd",
    reads="prompt",
    answer="optional",
    linear=True,
    starters=[Starter(question="Which patches speak for the class?", rank=40, of="image")],
)
class DeepTaylorOptions(MethodOptions):
    """Find relevance by deep Taylor decomposition, for one class of a ViT.

    Example:
        >>> p.attention.dtd().run("cat.png", rk.ClassScore("tabby")).plot()  # doctest: +SKIP
    """

    layers: PrefixOption = None

    @classmethod
    def unavailable(cls, binding: Binding) -> str | None:
        return DeepTaylor.obstacle_by_default(binding)

    def build(self, p: Runner) -> DeepTaylor:
        return DeepTaylor(p.binding, self.layers)
