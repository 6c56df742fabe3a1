"""How the graph lies in the real model: what each head adds to the stream, and which columns each input feeds.

A head adds z W_O, times any multiplier. Under a post-norm it adds its share of the norm's output, which is linear in z
once z is multiplied by the norm's scale in that run. Biases cancel, since only differences between runs are used.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rikugan.core.errors import UnsupportedModelError
from rikugan.methods.circuits.graph import Graph
from rikugan.model import sites
from rikugan.model.adapted import effective
from rikugan.model.attention import widened
from rikugan.model.binding.binding import Binding
from rikugan.model.norms import FrozenNorm, freeze
from rikugan.model.shape import LayerShape
from rikugan.model.specs.parts import Block, Part
from rikugan.model.weights import is_projection, stored


def refusal(binding: Binding) -> str | None:
    """Why this model has no circuits, or None. No forward pass."""
    if binding.stacks is not None:
        return "its edges are of one stream, and an encoder-decoder's cross-attention reads another. Use path or why."
    for index, (block, layer) in enumerate(zip(binding.parts.blocks, binding.shape.layers, strict=True)):
        if reason := _layer_refusal(binding, block, layer):
            return f"layer {index} {reason}"
    return None


def _only_scales(binding: Binding, part: Part) -> bool:
    """Whether it multiplies by a gain, as DINOv2's LayerScale does, where a norm would also divide by a length."""
    one, two = binding.call(
        part, torch.linspace(-1, 1, binding.shape.d_model).outer(torch.tensor([1, 2.0])).T.to(binding.dtype)
    )
    return torch.allclose(2 * one, two) and bool(one.any())


def _layer_refusal(binding: Binding, block: Block, layer: LayerShape) -> str | None:
    if not layer.additive:
        return (
            "scales, normalises or mixes the stream, and an edge needs a part's output to reach later ones unchanged."
        )
    if layer.kv_from is not None or block.v_norm:
        return "borrows its K and V or normalises V, so its heads' inputs aren't projections of the stream."
    if lacking := next((kind for kind in (sites.V, sites.Z) if kind not in layer.paths), None):
        return f"has no {lacking if sites.Z in layer.paths else 'head sites'}. {layer.missing.get(lacking, '')}".strip()
    if sites.MLP_IN not in layer.paths:
        return "has no one module that receives its MLP's input."
    if block.attn_gate and sites.GATE in layer.paths:
        return f"gates its heads by {block.attn_gate.path}, which is an input that no edge stands for."
    projections = _projections(block)
    if not projections or block.o_proj is None:
        return "doesn't make Q, K and V by projections of a known layout."
    if odd := next((part for part in (*projections, block.o_proj) if not is_projection(part)), None):
        return f"has a {type(odd.module).__name__} at {odd.path}, which is not one projection."
    widths = [layer.n_heads * layer.d_head, layer.n_kv_heads * layer.d_head, layer.n_kv_heads * layer.d_value]
    widths[0] *= 1 + (sites.GATE in layer.paths)
    if [(effective.widths(part.module) or (0, 0))[1] for part in projections] not in (
        widths,
        [sum(widths)],
    ):
        return "has Q, K or V projections whose columns are not its heads."
    if (
        block.attn_post
        and getattr(block.o_proj.module, "bias", None) is not None
        and not _only_scales(binding, block.attn_post)
    ):
        return "norms its attention's output together with a bias, so its heads' shares don't sum to it."
    return None


def _projections(block: Block) -> list[Part]:
    if block.q_proj and block.k_proj and block.v_proj:
        return [block.q_proj, block.k_proj, block.v_proj]
    return [block.qkv_proj] if block.qkv_proj else []


@dataclass(frozen=True)
class ResidualReader:
    """Inputs of one kind in one layer, which share a norm and a projection. MLPs and the logits have no projection."""

    inputs: range
    n_sources: int
    norm: Part | None
    projection: Part | None = None
    columns: slice | None = None
    """Of the projection's output, or with `interleaved`, of each head's part of it."""
    interleaved: bool = False

    def heads(self, projected: Tensor) -> Tensor:
        """A view [..., input, width] of its columns."""
        if self.interleaved:
            return projected.unflatten(-1, (len(self.inputs), -1))[..., self.columns]
        return projected[..., self.columns].unflatten(-1, (len(self.inputs), -1))

    def weight(self) -> Tensor:
        """[input, d_model, width]"""
        assert self.projection is not None
        return self.heads(stored(self.projection)[0]).transpose(0, 1)

    def normed(self, stream: Tensor) -> Tensor:
        """[..., row, pos, d_model] through the model's own norm."""
        return stream if self.norm is None else self.norm.module(stream.flatten(0, -3)).view(stream.shape)

    def project(self, streams: Tensor, chosen: Tensor) -> Tensor:
        """[chosen input, row, pos, d_model], each through its own columns -> [row, pos, chosen input, width]."""
        assert self.projection is not None
        normed, (whole, bias) = self.normed(streams), stored(self.projection)
        weight = self.heads(whole).transpose(0, 1)
        weight = (weight if len(chosen) == len(weight) else weight[chosen]).to(normed)
        found = (normed.flatten(1, 2) @ weight).unflatten(1, streams.shape[1:3]).permute(1, 2, 0, 3)
        return found if bias is None else found + self.heads(bias)[chosen].to(found)

    def pull_back(self, gradient: Tensor, stream: Tensor) -> Tensor:
        """The gradient at the projection's output, or at the norm's, as one [row, pos, d_model] for each input."""
        if self.projection is None:
            each = gradient.view(1, *stream.shape).to(stream.device)
        else:
            per_head = self.heads(gradient).flatten(0, 1).transpose(0, 1)
            each = (per_head @ self.weight().to(per_head).transpose(1, 2)).view(-1, *stream.shape).to(stream.device)
        if self.norm is None:
            return each
        with torch.enable_grad():
            copies = stream.expand_as(each).clone().requires_grad_()
            normed = self.normed(copies)
            return torch.autograd.grad(normed, copies, each.to(normed))[0]


@dataclass(frozen=True)
class LayerWiring:
    block: Block
    attention: Sequence[ResidualReader]
    mlp: ResidualReader
    heads: range
    """Their nodes. The MLP's is the next."""
    parallel: bool
    post_norm: FrozenNorm | None
    post_bias: Tensor | None

    def rescaled(self, z: Tensor, projected: Tensor, added: Tensor) -> Tensor:
        """z [row, pos, head × d] times the factor by which the post-norm took W_O's output to what was added."""
        if self.post_norm is None or self.post_bias is None:
            return widened(z)
        normed = widened(added) / self.block.multiplier - self.post_bias.to(added.device)
        unscaled = self._gained(widened(projected)).norm(dim=-1, keepdim=True).clamp(min=1e-30)
        return widened(z) * (normed.norm(dim=-1, keepdim=True) / unscaled)

    def written(self, change: Tensor, chosen: Tensor | None = None) -> Tensor:
        """A change of the rescaled z -> the change [head or chosen head, row, pos, d_model] of what each adds."""
        part = self.block.o_proj
        assert part is not None
        weight = stored(part)[0].unflatten(0, (len(self.heads), -1))
        per_head = change.flatten(0, 1).unflatten(1, (len(self.heads), -1)).transpose(0, 1)
        if chosen is not None and len(chosen) < len(weight):
            weight, per_head = weight[chosen], per_head[chosen]
        found = self._gained((per_head * self.block.multiplier) @ weight.to(per_head))
        return found.unflatten(1, change.shape[:2])

    def _gained(self, x: Tensor) -> Tensor:
        return x if self.post_norm is None else FrozenNorm(self.post_norm.gain.to(x), self.post_norm.centres)(x)


class Wiring:
    @torch.inference_mode(False)
    def __init__(self, binding: Binding) -> None:
        if reason := refusal(binding):
            raise UnsupportedModelError(f"Circuits can't be found in {binding.shape.name}: {reason}")
        self.binding = binding
        self.graph = Graph.of(binding.shape)
        self._inputs: dict[tuple[int | None, str], list[int]] = {}
        for index, each in enumerate(self.graph.inputs):
            self._inputs.setdefault((each.layer, each.kind), []).append(index)
        self.layers = [self._layer(index) for index in range(binding.shape.n_layers)]
        self.logits = ResidualReader(*self._span(None, "logits"), None)

    def latest(self) -> Wiring:
        binding = self.binding.latest()
        return self if binding is self.binding else Wiring(binding)

    def _span(self, layer: int | None, kind: str) -> tuple[range, int]:
        found = self._inputs[layer, kind]
        return range(found[0], found[-1] + 1), self.graph.inputs[found[0]].n_sources

    def _layer(self, index: int) -> LayerWiring:
        binding = self.binding
        block, shape = binding.parts.blocks[index], binding.shape.layers[index]
        parts, columns = _projections(block), [slice(None)] * 3
        interleaved = len(parts) == 1 and binding.spec.qkv_layout == "per_head"
        if len(parts) == 1:
            query = shape.d_head * (1 if interleaved else shape.n_heads)
            key = query + shape.d_head * (1 if interleaved else shape.n_kv_heads)
            parts, columns = parts * 3, [slice(query), slice(query, key), slice(key, None)]
        attention = [
            ResidualReader(*self._span(index, kind), block.attn_norm, part, own, interleaved)
            for kind, part, own in zip("qkv", parts, columns, strict=True)
        ]
        norm = bias = None
        if block.attn_post:
            width = binding.shape.d_model
            norm = freeze(binding, block.attn_post, torch.linspace(-1, 1, width))
            bias = binding.call(block.attn_post, torch.zeros(1, width, dtype=binding.dtype))[0].float()
        heads = range(attention[0].n_sources, attention[0].n_sources + shape.n_heads)
        mlp = ResidualReader(*self._span(index, "mlp"), block.mlp_norm)
        return LayerWiring(block, attention, mlp, heads, shape.mlp_source == sites.RESID_PRE, norm, bias)
