"""A model's tower, looked up by its row. Sizes come from its config, since a trial pass would cost seconds.

Every pass checks them, and the number of positions, against what it meets.
"""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any

from rikugan.core.errors import UnsupportedModelError
from rikugan.model import sites
from rikugan.model.identity.inventory import own_forward
from rikugan.model.shape import LayerShape, ModelShape
from rikugan.model.specs.parts import Part
from rikugan.model.specs.spec import Path
from rikugan.model.towers import rows
from rikugan.model.towers.patches import PatchGrid

_ROLES = [field.name for field in fields(rows.TowerSpec) if field.type == "Path"]
_ROTATED = "In a tower, attn.hook_q and attn.hook_k come before any rotation, and the pattern after it."
_UNREAD = "The language model takes its features from an earlier block, so this one changes nothing."


@dataclass(frozen=True)
class TowerBlock:
    whole: Part
    parts: dict[str, Part]
    """By the fields of `TowerSpec`."""
    gains: dict[str, str]
    """By kind of site."""

    def behind(self, kind: str) -> Part:
        role = {sites.Q: "q", sites.K: "k", sites.V: "v"}.get(kind)
        if role is not None:
            return self.parts.get("qkv") or self.parts[role]
        return self.parts[ROLE_OF[kind]] if kind in ROLE_OF else self.whole


ROLE_OF = {
    sites.SCORES: "attn",
    sites.PATTERN: "attn",
    sites.Z: "o_proj",
    sites.ATTN_OUT: "attn_out",
    sites.RESID_MID: "mlp_norm",
    sites.MLP_IN: "mlp",
    sites.MLP_PRE: "mlp_pre",
    sites.MLP_POST: "mlp_down",
    sites.MLP_OUT: "mlp_out",
}
_KINDS = (sites.RESID_PRE, sites.Q, sites.K, sites.V, *ROLE_OF, sites.RESID_POST)


def with_tower(model: Any, shape: ModelShape) -> tuple[ModelShape, tuple[TowerBlock, ...]]:
    """The shape with its `vision`, or with the reason why it has none; and the tower's blocks."""
    if not (shape.traits.reads_images and shape.traits.reads_text):
        return shape, ()
    config: Any = getattr(model.config, "vision_config", None)
    try:
        spec, blocks = _found(model, config)
    except UnsupportedModelError as error:
        return replace(shape, no_vision=str(error)), ()
    n_read = _blocks_read(model.config, len(blocks))
    layers = [_layer(block, config) for block in blocks[:n_read]]
    unread = LayerShape({}, missing=dict.fromkeys(sites.AXES, _UNREAD))
    width = getattr(config, "embed_dim", None) or config.hidden_size
    own = (f"The vision tower of {shape.name}", shape.revision, type(config).model_type, shape.dtype, shape.fingerprint)
    tower = ModelShape(
        *own,
        n_parameters=sum(weight.numel() for block in blocks for weight in block.whole.module.parameters()),
        d_model=width,
        vocab_size=width,
        context_length=None,
        paths={},
        layers=(*layers, *[unread] * (len(blocks) - n_read)),
        task="embed-image",
        patching=_patching(spec, config),
    )
    return replace(shape, vision=tower), blocks


def _found(model: Any, config: Any) -> tuple[rows.TowerSpec, tuple[TowerBlock, ...]]:
    kind = getattr(type(config), "model_type", None)  # a saved config often has the whole model's in its place
    if kind in rows.WITHOUT_BLOCKS:
        raise UnsupportedModelError(
            "It has no tower: patches are embedded one by one, and enter at blocks.0.hook_resid_pre."
        )
    if (spec := rows.TOWERS.get(kind or "")) is None:
        raise UnsupportedModelError(f"The layout of its tower ({kind or 'of no known type'}) isn't listed.")
    stack = _require(_require(Part("", model), rows.HOMES), rows.BLOCKS)
    gains = dict(zip((sites.ATTN_OUT, sites.MLP_OUT), spec.gains or (), strict=False))
    blocks = []
    for name, module in stack.module.named_children():
        whole = Part(f"{stack.path}.{name}", module)
        parts = {role: _require(whole, path) for role in _ROLES if (path := getattr(spec, role))}
        for part in (whole, parts["attn"]):
            if own_forward(part.module) or not type(part.module).__module__.startswith("transformers."):
                raise UnsupportedModelError(
                    f"{part.path} is not as transformers built it, so its sites can't be proved."
                )
        blocks.append(TowerBlock(whole, parts, gains))
    return spec, tuple(blocks)


def _require(parent: Part, path: Path) -> Part:
    candidates = (path,) if isinstance(path, str) else path or ()
    for candidate in candidates:
        try:
            return Part(f"{parent.path}.{candidate}".lstrip("."), parent.module.get_submodule(candidate))
        except AttributeError:
            continue
    raise UnsupportedModelError(f"{parent.path or 'The model'} has no {' or '.join(candidates)}.")


def _blocks_read(config: Any, n_blocks: int) -> int:
    """LLaVA and its like name the hidden states that they take, of which 0 is the embeddings."""
    taken = getattr(config, "vision_feature_layer", None)
    listed = [taken] if isinstance(taken, int) else taken or [-1]
    return max(state % (n_blocks + 1) for state in listed)


def _layer(block: TowerBlock, config: Any) -> LayerShape:
    heads: int = getattr(config, "num_heads", None) or config.num_attention_heads
    d_head = _in_features(block.parts["o_proj"]) // heads
    return LayerShape(
        {kind: block.behind(kind).path for kind in _KINDS},
        n_heads=heads,
        n_kv_heads=getattr(config, "num_key_value_heads", None) or heads,
        d_head=d_head,
        d_value=d_head,
        d_mlp=_in_features(block.parts["mlp_down"]),
        rescaled=bool(block.gains) or block.parts["attn_out"] != block.parts["attn"],
        missing=dict.fromkeys((sites.ROT_Q, sites.ROT_K), _ROTATED),
    )


def _in_features(part: Part) -> int:
    """A projection may be wrapped."""
    return next(
        size for module in part.module.modules() if isinstance(size := getattr(module, "in_features", None), int)
    )


def _patching(spec: rows.TowerSpec, config: Any) -> PatchGrid:
    size = config.patch_size
    height, width = (size, size) if isinstance(size, int) else size
    merge = config.spatial_merge_size if spec.arrangement == "merged" else 1
    window = getattr(config, "window_size", 0) // merge // height if spec.arrangement == "merged" else 0
    return PatchGrid(spec.arrangement, height, width, spec.leading, spec.trailing, merge, window)
