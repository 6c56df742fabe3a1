"""A spec's paths looked up in one model."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from torch import nn

from rikugan.core.errors import UnsupportedModelError
from rikugan.model.specs.heads import FUNCTIONS, POOLINGS, Head, Step
from rikugan.model.specs.spec import ModelSpec, Path


class Part(NamedTuple):
    path: str
    module: nn.Module

    @property
    def in_the_model(self) -> list[Part]:
        """Itself, or for a `Head`, the model's modules that it calls."""
        if not isinstance(self.module, Head):
            return [self]
        return [Part(path, step) for path, step in self.module.steps if isinstance(step, nn.Module)]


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
    o_proj: Part | None
    attn_sum_norm: Part | None
    mlp_sum_norm: Part | None
    mlp_norm: Part | None
    mlp: Part | None
    mlp_gate: Part | None
    mlp_up: Part | None
    mlp_gate_up: Part | None
    mlp_down: Part | None
    experts: Part | None
    linear: bool
    multiplier: float
    deepstack: bool

    @property
    def mlp_pre(self) -> Part | None:
        """The projection whose output meets the nonlinearity."""
        return self.mlp_gate_up or self.mlp_gate or self.mlp_up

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

    @property
    def linear_head(self) -> bool:
        return not isinstance(self.unembed.module, Head)

    @property
    def attention_modules(self) -> list[nn.Module]:
        return [block.attn.module for block in self.blocks if block.attn]


_OPTIONAL = [field.name for field in fields(Block) if field.type == "Part | None"]
_OF_THE_MLP = [role for role in _OPTIONAL if role.startswith(("mlp", "expert"))]
_OF_ATTENTION = [role for role in _OPTIONAL if role.startswith("attn") or role.endswith("_proj")]


def find_parts(model: Any, spec: ModelSpec) -> Parts:
    root = Part("", model)

    def require(parent: Part, role: str) -> Part:
        path = getattr(spec, role)
        part = _find(parent, path)
        if part is None:
            children = ", ".join(
                name for name, _ in parent.module.named_modules() if name and name.count(".") <= (parent is root)
            )
            raise UnsupportedModelError(
                f"Its `{role}` was not found{f' at {path}' if isinstance(path, str) else ''}: "
                f"{parent.path or type(model).__name__} has {children or 'no parts'}."
            )
        return part

    multiplier = getattr(model.config.get_text_config(), spec.multiplier or "", None) or 1.0
    additions = len(getattr(getattr(model.config, "vision_config", None), spec.deepstack or "", ()))

    def block(layer: int, whole: Part) -> Block:
        found: dict[str, Any] = {role: _find(whole, getattr(spec, role)) for role in _OPTIONAL}
        linear = None if _find(whole, spec.attn) else _find(whole, spec.linear_attn)
        found |= {
            "attn": linear or require(whole, "attn"),
            "attn_out": require(whole, "attn_out"),
            "mlp_out": None if spec.mlp_out is None else require(whole, "mlp_out"),
        }
        is_mlp = spec.one_sublayer and not found["o_proj"] and (found["mlp_down"] or found["experts"])
        if is_mlp:
            found |= dict.fromkeys(_OF_ATTENTION)
        elif spec.one_sublayer or spec.mlp_out is None:
            found |= dict.fromkeys(_OF_THE_MLP)
        if spec.one_sublayer and not (is_mlp or found["o_proj"]):
            linear = found["attn"]
        return Block(whole, **found, linear=bool(linear), multiplier=multiplier, deepstack=layer < additions)

    stack = require(root, "blocks")
    named = (Part(f"{stack.path}.{name}", module) for name, module in stack.module.named_children())
    blocks = tuple(block(layer, whole) for layer, whole in enumerate(named))
    if not blocks:
        raise UnsupportedModelError(f"{stack.path} holds no blocks.")
    embed = None if spec.embed is None else require(root, "embed")
    last, owner = blocks[-1].whole, stack.path.rpartition(".")[0]
    holder = None if spec.final_norm else Part(owner, model.get_submodule(owner))
    final_norm = Part(last.path, Head((), last.module)) if holder else require(root, "final_norm")
    unembed = None if spec.unembed is None else require(root, "unembed")
    if spec.head or unembed is None:
        steps = [*(_step(root, name, FUNCTIONS) for name in spec.head), *([unembed] if unembed else [])]
        unembed = Part((unembed or final_norm).path, Head(steps, last.module))
    pooling = Part(spec.pooling, Head([_step(root, spec.pooling, POOLINGS)], last.module)) if spec.pooling else None
    return Parts(embed, blocks, final_norm, unembed, _find(root, spec.rope_index), holder, pooling)


def _step(root: Part, name: str, known: dict[str, Step]) -> tuple[str, Step]:
    if name in known:
        return name, known[name]
    if (part := _find(root, name)) is None:
        raise UnsupportedModelError(f"Its head needs {name}, which is none of its modules, nor {' or '.join(known)}.")
    return part


def _find(parent: Part, path: Path) -> Part | None:
    for candidate in (path,) if isinstance(path, str) else path or ():
        try:
            return Part(f"{parent.path}.{candidate}".lstrip("."), parent.module.get_submodule(candidate))
        except AttributeError:
            continue
    return None
