"""A spec's paths looked up in one model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from rikugan.core.errors import UnsupportedModelError
from rikugan.model import sites
from rikugan.model.specs.heads import FUNCTIONS, Head, Step, poolings_for
from rikugan.model.specs.spec import ModelSpec, Path
from rikugan.model.streams.chains import AveragedHeads, CellGain, GroupedOutput, ModuleChain, StreamBlend
from rikugan.model.weights import parameter


class LayoutError(UnsupportedModelError):
    """A part isn't where the spec puts it, so another spec may do."""


class Part(NamedTuple):
    path: str
    module: nn.Module

    @property
    def in_the_model(self) -> list[Part]:
        """Itself, or for a `Head` or a chain, the model's modules that it calls."""
        if isinstance(self.module, ModuleChain):
            return [Part(*link) for link in self.module.links]
        if not isinstance(self.module, Head):
            return [self]
        steps = (Part(path, step) for path, step in self.module.steps if isinstance(step, nn.Module))
        return [own for step in steps for own in step.in_the_model]


@dataclass(frozen=True)
class Block:
    whole: Part
    attn: Part | None
    attn_out: Part | None
    mlp_out: Part | None
    attn_norm: Part | None
    q_proj: Part | None
    k_proj: Part | None
    v_proj: Part | None
    qkv_proj: Part | None
    attn_gate: Part | None
    o_proj: Part | None
    attn_sum_norm: Part | None
    mlp_sum_norm: Part | None
    mlp_norm: Part | None
    mlp: Part | None
    mlp_gate: Part | None
    mlp_up: Part | None
    mlp_gate_up: Part | None
    mlp_activation: Part | None
    mlp_down: Part | None
    experts: Part | None
    router: Part | None
    experts_in: Part | None
    experts_out: Part | None
    shared_down: Part | None
    v_norm: Part | None
    experts_norm: Part | None
    layer_embed_out: Part | None
    linear: bool
    multiplier: float
    deepstack: bool
    gate_function: str = "sigmoid"
    by_difference: tuple[str, ...] = ()
    """The kinds of site that are read as a difference of the stream."""
    spelled_out: str | None = None
    """The layout of Q, K and V, if attention is spelled out in the module's own forward."""
    rotates_each: bool = False
    compressed_keys: bool = False
    layer_scale: str | None = None
    weighs_input: bool = False
    head_count: str | None = None

    @property
    def mixed_by(self) -> Part | None:
        """The module that is given the experts' input, and whose output holds what they add."""
        return self.mlp if self.router else self.experts

    @property
    def mlp_pre(self) -> Part | None:
        """The projection whose output meets the nonlinearity."""
        return self.mlp_gate_up or self.mlp_gate or self.mlp_up

    @property
    def mixes_otherwise(self) -> bool:
        """Whether tokens may reach each other beside the pattern, as through a Mamba mixer next to the attention."""
        return sites.ATTN_OUT in self.by_difference and self.o_proj is None

    @property
    def gate_source(self) -> Part | None:
        """The module whose output may hold a gate for each head."""
        return self.attn_gate or self.q_proj

    @property
    def attn_post(self) -> Part | None:
        """The norm on attention's output, if there is one."""
        return None if self.attn_out in (self.attn, self.o_proj) else self.attn_out

    @property
    def mlp_post(self) -> Part | None:
        return None if self.mlp_out in (self.mlp, self.mlp_down) else self.mlp_out

    @property
    def mid(self) -> Part | None:
        """The module that receives the stream between attention and MLP."""
        return (self.mlp_norm or self.mlp) if self.attn_out and self.mlp_out else None


class Seam(NamedTuple):
    """Where an encoder meets its decoder."""

    n_encoder: int
    encoder_norm: Part | None
    decoder: Part
    decoder_embed: Part


@dataclass(frozen=True)
class Parts:
    embed: Part | None
    blocks: tuple[Block, ...]
    final_norm: Part
    """An empty `Head` where the model has none. It is then called on the output of `stack`."""
    unembed: Part
    """All that follows the final norm and the pooling: the model's one matrix, or else a `Head`."""
    rope_index: Part | None
    stack: Part | None = None
    pooling: Part | None = None
    n_streams: int = 1
    seam: Seam | None = None

    @property
    def linear_head(self) -> bool:
        return not isinstance(self.unembed.module, Head)

    @property
    def attention_modules(self) -> list[nn.Module]:
        return [block.attn.module for block in self.blocks if block.attn]


_OPTIONAL = [field.name for field in fields(Block) if field.type == "Part | None"]
_OF_THE_MLP = [role for role in _OPTIONAL if role.startswith(("mlp", "expert", "router", "shared"))]
_OF_ATTENTION = [role for role in _OPTIONAL if role.startswith("attn") or role.endswith("_proj")]


def find_parts(model: Any, spec: ModelSpec) -> Parts:
    parts = _of_one_stack(model, spec)
    if spec.logit_bias is not None:
        parts = replace(parts, unembed=_biased(parts.unembed, model, spec.logit_bias))
    return parts if spec.encoder is None else _with_encoder(model, spec, parts)


def _biased(head: Part, model: Any, path: str) -> Part:
    owner, _, name = path.rpartition(".")
    if not (bias := parameter(model.get_submodule(owner), name).flatten()).any():
        return head
    steps = head.module.steps if isinstance(head.module, Head) else (head,)
    return Part(head.path, Head((*steps, (path, lambda logits: logits + bias.to(logits.device))), head.module))


def _with_encoder(model: Any, spec: ModelSpec, decoder: Parts) -> Parts:
    """A layer of cross-attention begins inside its block, at the module that first receives the stream."""
    if spec.encoder is None or spec.cross is None or decoder.embed is None:
        raise UnsupportedModelError("The spec of an encoder-decoder needs `encoder`, `cross` and `embed`.")
    encoder, blocks = _of_one_stack(model, spec.encoder), list[Block]()
    for own, cross in zip(decoder.blocks, _of_one_stack(model, spec.cross).blocks, strict=True):
        blocks += [own, replace(cross, whole=cross.attn_norm or cross.attn or cross.whole)]
    owner = decoder.blocks[0].whole.path.rsplit(".", 2)[0]
    norm = encoder.final_norm if spec.encoder.final_norm else None
    seam = Seam(len(encoder.blocks), norm, Part(owner, model.get_submodule(owner)), decoder.embed)
    return replace(decoder, embed=encoder.embed, blocks=(*encoder.blocks, *blocks), seam=seam)


def _of_one_stack(model: Any, spec: ModelSpec) -> Parts:
    root = Part("", model)

    def require(parent: Part, role: str, layout: ModelSpec = spec) -> Part:
        return _required(parent, role, getattr(layout, role))

    additions = len(getattr(getattr(model.config, "vision_config", None), spec.deepstack or "", ()))

    def block(layer: int, whole: Part, spec: ModelSpec = spec) -> Block:
        if spec.whole_blocks:
            return _taken_whole(whole, deepstack=layer < additions)
        if spec.linear_blocks and _find(whole, spec.linear_blocks.linear_attn):
            spec = spec.linear_blocks
        found: dict[str, Any] = {role: _find(whole, getattr(spec, role)) for role in _OPTIONAL}
        linear = None if _find(whole, spec.attn) else _find(whole, spec.linear_attn)
        found |= {
            "attn": linear or require(whole, "attn", spec),
            "attn_out": require(whole, "attn_out", spec),
            "mlp_out": None if spec.mlp_out is None else require(whole, "mlp_out", spec),
        }
        is_mlp = spec.one_sublayer and not found["o_proj"] and (found["mlp_down"] or found["experts"])
        if is_mlp:
            found |= dict.fromkeys(_OF_ATTENTION)
        elif spec.one_sublayer or spec.mlp_out is None:
            found |= dict.fromkeys(_OF_THE_MLP)
        if spec.one_sublayer and not (is_mlp or found["o_proj"]):
            linear = found["attn"]
        found |= _traits(spec, whole, model.config.get_text_config(), found) | _of_experts(spec, found)
        found |= _gained(spec, whole, found)
        return Block(whole, **found, linear=bool(linear), deepstack=layer < additions)

    stack = require(root, "blocks")
    named = (Part(f"{stack.path}.{name}", module) for name, module in stack.module.named_children())
    running = (whole for whole in named if not _find(whole, spec.skipped))
    blocks = tuple(block(layer, whole) for layer, whole in enumerate(running))
    if not blocks:
        raise LayoutError(f"{stack.path} holds no blocks.")
    embed = None if spec.embed is None else require(root, "embed")
    last, owner = blocks[-1].whole, stack.path.rpartition(".")[0]
    holder = None if spec.final_norm else _required(root, "stack", owner if spec.stack is None else spec.stack)
    final_norm = Part(last.path, Head((), last.module)) if holder else require(root, "final_norm")
    unembed = _head(root, spec, final_norm, last)
    pooling = (
        Part(spec.pooling, Head([_step(root, spec.pooling, poolings_for(model.config))], last.module))
        if spec.pooling
        else None
    )
    parts = Parts(embed, blocks, final_norm, unembed, _find(root, spec.rope_index), holder, pooling)
    return _with_streams(parts, model, spec, require)


def _taken_whole(whole: Part, *, deepstack: bool) -> Block:
    parts: dict[str, Any] = dict.fromkeys(_OPTIONAL) | {"attn": whole, "attn_out": whole}
    return Block(whole, **parts, linear=False, multiplier=1.0, deepstack=deepstack, by_difference=(sites.ATTN_OUT,))


def _head(root: Part, spec: ModelSpec, final_norm: Part, last: Part) -> Part:
    unembed = None if spec.unembed is None else _required(root, "unembed", spec.unembed)
    if unembed and spec.second_unembed:
        unembed = Part(unembed.path, AveragedHeads(unembed, _required(root, "second_unembed", spec.second_unembed)))
    elif unembed and not spec.head:
        return unembed
    steps = [_step(root, name, FUNCTIONS) for name in spec.head]
    steps += [unembed] if unembed else []
    return Part((unembed or final_norm).path, Head(steps, last.module))


def _step(root: Part, name: str, known: dict[str, Step]) -> tuple[str, Step]:
    if name in known:
        return name, known[name]
    if (part := _find(root, name)) is None:
        raise LayoutError(f"Its head needs {name}, which is none of its modules, nor {' or '.join(known)}.")
    return part


def _traits(spec: ModelSpec, whole: Part, config: Any, parts: dict[str, Any]) -> dict[str, Any]:
    names = (spec.multiplier,) if isinstance(spec.multiplier, str) else spec.multiplier or ()
    factors = (getattr(owner, name, None) for name in names for owner in (whole.module, config))
    ends = {"attn_out": sites.ATTN_OUT, "mlp_out": sites.MLP_OUT}
    return {
        "multiplier": next((factor for factor in factors if isinstance(factor, int | float) and factor), 1.0),
        "gate_function": spec.gate_function,
        "by_difference": tuple(kind for role, kind in ends.items() if role in spec.by_difference and parts[role]),
        "spelled_out": spec.qkv_layout if spec.spelled_out else None,
        "head_count": spec.head_count,
    }


def _gained(spec: ModelSpec, whole: Part, parts: dict[str, Any]) -> dict[str, Part]:
    """A config may turn the gains off."""
    found = {}
    for role, name in zip(("attn_out", "mlp_out"), spec.gains or (), strict=False):
        if isinstance(getattr(whole.module, name, None), Tensor):
            into = _required(whole, "gains_into", spec.gains_into)
            found[role] = Part(into.path, CellGain(parts[role], into, whole.module, name))
    return found


def _of_experts(spec: ModelSpec, parts: dict[str, Any]) -> dict[str, Any]:
    """A dense MLP beside the experts is a shared one."""
    if (experts := parts["experts"]) is None:
        return {"router": None, "shared_down": None}
    uncalled = type(experts.module).forward is nn.ModuleList.forward
    return {
        "router": parts["router"] if parts["mlp"] and (uncalled or spec.weighs_input) else None,
        "shared_down": parts["shared_down"] or parts["mlp_down"],
        "weighs_input": spec.weighs_input,
    }


def _required(parent: Part, role: str, path: Path) -> Part:
    if (part := _find(parent, path)) is None:
        names = (name for name, _ in parent.module.named_modules() if name and name.count(".") <= (not parent.path))
        raise LayoutError(
            f"Its `{role}` was not found{f' at {path}' if isinstance(path, str) else ''}: "
            f"{parent.path or type(parent.module).__name__} has {', '.join(names) or 'no parts'}."
        )
    if role == "attn" and isinstance(part.module, nn.ModuleList):
        raise UnsupportedModelError(f"{parent.path} has {len(part.module)} attentions, and a layer has sites for one.")
    return part


def _with_streams(parts: Parts, model: Any, spec: ModelSpec, require: Callable[[Part, str], Part]) -> Parts:
    """Where several modules do a part's job, a chain of them takes its place."""
    n_streams = getattr(model.config.get_text_config(), spec.streams or "", 1)

    def blend(parent: Part, role: str, norm: Part | None) -> Part:
        mixer, stacked = require(parent, role), spec.stream_layout == "stacked"
        return Part(mixer.path, StreamBlend(mixer, norm, n_streams, stacked=stacked))

    def chained(block: Block) -> Block:
        found: dict[str, Any] = {
            name: getattr(spec, name) for name in ("rotates_each", "compressed_keys", "layer_scale")
        }
        if spec.streams:
            found["attn_norm"] = blend(block.whole, "attn_mixer", block.attn_norm)
            found["mlp_norm"] = blend(block.whole, "mlp_mixer", block.mlp_norm)
        if block.o_proj and (groups := _find(block.whole, spec.o_groups)):
            found["o_proj"] = Part(groups.path, GroupedOutput(groups, block.o_proj))
        return replace(block, **found)

    final = blend(Part("", model), "collapse", parts.final_norm) if spec.streams else parts.final_norm
    return replace(parts, blocks=tuple(map(chained, parts.blocks)), final_norm=final, n_streams=n_streams)


def _find(parent: Part, path: Path) -> Part | None:
    for candidate in (path,) if isinstance(path, str) else path or ():
        try:
            return Part(f"{parent.path}.{candidate}".lstrip("."), parent.module.get_submodule(candidate))
        except AttributeError:
            continue
    return None
