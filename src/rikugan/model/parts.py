"""A spec's paths looked up in one model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from rikugan.core.errors import UnsupportedModelError
from rikugan.model.spec import ModelSpec, Path


class Part(NamedTuple):
    path: str
    module: nn.Module


@dataclass(frozen=True)
class Block:
    whole: Part
    attn: Part
    attn_out: Part
    mlp_out: Part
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
    mlp_down: Part | None

    @property
    def mlp_pre(self) -> Part | None:
        """The projection whose output meets the nonlinearity."""
        return self.mlp_gate or self.mlp_up

    @property
    def mid(self) -> Part | None:
        """The module that receives the stream between attention and MLP."""
        return self.mlp_norm or self.mlp


@dataclass(frozen=True)
class Parts:
    embed: Part
    blocks: tuple[Block, ...]
    final_norm: Part
    unembed: Part


_REQUIRED = ("attn", "attn_out", "mlp_out")
_OPTIONAL = tuple(name for name in Block.__dataclass_fields__ if name not in (*_REQUIRED, "whole"))


def find_parts(model: nn.Module, spec: ModelSpec) -> Parts:
    root = Part("", model)

    def require(parent: Part, role: str) -> Part:
        path = getattr(spec, role)
        part = _find(parent, path)
        if part is None:
            children = ", ".join(name for name, _ in parent.module.named_children())
            raise UnsupportedModelError(
                f"The {spec.name} layout expects `{role}` at {path!r} in {parent.path or type(model).__name__}, "
                f"but there is no such module (it has: {children})."
            )
        return part

    def block(whole: Part) -> Block:
        found: dict[str, Any] = {role: _find(whole, getattr(spec, role)) for role in _OPTIONAL}
        return Block(whole, **found, **{role: require(whole, role) for role in _REQUIRED})

    stack = require(root, "blocks")
    blocks = tuple(block(Part(f"{stack.path}.{name}", module)) for name, module in stack.module.named_children())
    if not blocks:
        raise UnsupportedModelError(f"{stack.path} holds no blocks.")
    return Parts(require(root, "embed"), blocks, require(root, "final_norm"), require(root, "unembed"))


def _find(parent: Part, path: Path) -> Part | None:
    for candidate in (path,) if isinstance(path, str) else path or ():
        try:
            return Part(f"{parent.path}.{candidate}".lstrip("."), parent.module.get_submodule(candidate))
        except AttributeError:
            continue
    return None
