"""A spec's paths looked up in one model."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from torch import nn

from rikugan.core.errors import UnsupportedModelError
from rikugan.model.specs.spec import ModelSpec, Path


class Part(NamedTuple):
    path: str
    module: nn.Module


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
    unembed: Part
    rope_index: Part | None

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
    return Parts(embed, blocks, require(root, "final_norm"), require(root, "unembed"), _find(root, spec.rope_index))


def _find(parent: Part, path: Path) -> Part | None:
    for candidate in (path,) if isinstance(path, str) else path or ():
        try:
            return Part(f"{parent.path}.{candidate}".lstrip("."), parent.module.get_submodule(candidate))
        except AttributeError:
            continue
    return None
