"""Models, recordings and results, described for the page."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real

from rikugan.core.edit import Edit
from rikugan.core.positions import Selector
from rikugan.engine.runs import stop_notice
from rikugan.model import sites
from rikugan.model.inputs.images import thumbnail
from rikugan.model.shape import LayerShape, ModelShape
from rikugan.recording.recording import Recording
from rikugan.views.overrides import overridden
from rikugan.views.schema import (
    Candidate,
    DescribedEdit,
    ImageInfo,
    LayerInfo,
    ModelInfo,
    RecordingInfo,
    TraitsInfo,
)

SHOWN_PREDICTIONS = 10
_MOST_NAMED = 6
_PLACES = {
    sites.EMBED: "the embeddings",
    sites.FINAL_NORM: "the final norm's output",
    sites.RESID_PRE: "the stream before layer {}",
    sites.RESID_MID: "the stream after layer {}'s attention",
    sites.RESID_POST: "the stream after layer {}",
    sites.DEEPSTACK: "the image features added after layer {}",
    sites.LAYER_EMBED: "layer {}'s own embeddings",
    sites.LAYER_EMBED_OUT: "what layer {} adds for its own embeddings",
    sites.ATTN_IN: "the input of layer {}'s attention",
    sites.ATTN_OUT: "layer {}'s attention",
    sites.MLP_IN: "the input of layer {}'s MLP",
    sites.MLP_OUT: "layer {}'s MLP",
}
_PARTS = {
    **dict.fromkeys((sites.Q, sites.ROT_Q), "the queries of "),
    **dict.fromkeys((sites.K, sites.ROT_K), "the keys of "),
    sites.V: "the values of ",
    sites.SCORES: "the attention scores of ",
    sites.PATTERN: "the attention pattern of ",
    sites.GATE: "the gate of ",
    sites.MLP_PRE: "the input of ",
    sites.SHARED_POST: "the shared expert's ",
}
_CHANGES = {
    "zero": "set to zero",
    "set": "set to given values",
    "add": "moved along a vector",
    "scale": "scaled by given values",
    "fn": "changed by a function of the user's",
    "mix": "corrected for a pruned layer",
    "clamp": "held at a value along a word's direction",
    "push": "pushed in a random direction, as a control",
    "add_keeping_norm": "turned towards the image",
}
_BY_NUMBER = {"set": "set to {:g}", "add": "raised by {:g}", "scale": "scaled by {:g}"}


def model_info(shape: ModelShape) -> ModelInfo:
    def absent(layer: LayerShape, kind: str) -> str | None:
        return None if kind in layer.paths else layer.missing.get(kind, "This layer has no such site.")

    return ModelInfo(
        id=shape.name,
        revision=shape.revision,
        family=shape.family,
        task=shape.task,
        traits=TraitsInfo.model_validate(shape.traits, from_attributes=True),
        dtype=shape.dtype,
        fingerprint=shape.fingerprint,
        sampled_fingerprint=shape.identity.sampled if shape.identity else None,
        n_parameters=shape.n_parameters,
        n_layers=shape.n_layers,
        n_heads=max(layer.n_heads for layer in shape.layers),
        d_model=shape.d_model,
        d_mlp=max(layer.d_mlp for layer in shape.layers),
        vocab_size=shape.vocab_size,
        context_length=shape.context_length,
        n_streams=shape.n_streams,
        tower=[] if shape.vision is None else model_info(shape.vision).layers,
        layers=[
            LayerInfo(
                name=shape.layer_name(index) if shape.stacks else None,
                role=layer.role,
                n_heads=layer.n_heads,
                n_kv_heads=layer.n_kv_heads,
                d_mlp=layer.d_mlp,
                n_experts=layer.n_experts,
                d_expert=layer.d_expert,
                rescaled=layer.rescaled,
                no_attention=absent(layer, sites.PATTERN),
                no_neurons=absent(layer, layer.mlp_units),
                lacks="attn" if not layer.has_attention else None if layer.has_mlp else "mlp",
                has_heads=sites.Z in layer.paths,
            )
            for index, layer in enumerate(shape.layers)
        ],
    )


def recording_info(key: str, rec: Recording, *, with_image: bool = True) -> RecordingInfo:
    layout, image = rec.layout.sheet, None
    if with_image and layout.preview and layout.image_size:
        width, height = layout.image_size
        boxes = [[round(edge, 2) for edge in box] for box in layout.boxes]
        image = ImageInfo(
            width=width,
            height=height,
            preview=layout.preview,
            thumbnail=thumbnail(layout.preview),
            positions=list(layout.visual),
            boxes=boxes,
            tiles=list(layout.tiles),
        )
    return RecordingInfo(
        id=key,
        model=model_info(rec.shape),
        tokens=rec.tokens,
        token_ids=rec.token_ids,
        text=rec.text,
        continuation=rec.continuation,
        prompt_length=rec.prompt_length,
        source_length=rec.source_length,
        n_positions=rec.n_positions,
        n_frames=rec.n_frames,
        answer_position=rec.answer_position,
        lean=rec.lean,
        edits=[repr(edit) for edit in rec.edits],
        described_edits=[DescribedEdit(op=edit.op, text=in_words(edit)) for edit in rec.edits],
        overridden=sorted(overridden(rec)),
        stop_reason=rec.stop_reason,
        notice=stop_notice(rec.shape, rec.recipe),
        image=image,
    )


def in_words(edit: Edit) -> str:
    """What an edit does, such as "head 9.9 set to zero at token 3"."""
    if sites.in_tower(edit.site):
        own = in_words(replace(edit, site=edit.site.removeprefix(sites.TOWER)))
        return f"in the vision tower, {re.sub(' (at|towards) token(s?) ', _of_patches, own)}"
    where = _tokens(edit.positions, "at") + _tokens(edit.keys, "towards")
    if edit.op == "skip":
        return f"layer {edit.site.removeprefix('blocks.')} skipped (it adds zero){where}"
    place, params, value = _place(edit), edit.params, edit.tensors.get("value")
    if edit.op == "unit":
        amount = params.get("clamp", params.get("steer"))
        change = (
            _BY_NUMBER["set" if "clamp" in params else "add"].format(amount) if isinstance(amount, Real) else "changed"
        )
        return f"unit {params.get('unit')} of {place} {change}{where}"
    if edit.op == "features":
        changed = (("held at a value", params.get("features")), ("steered", params.get("steered")))
        told = (f"{_named('feature', ids)} of {place} {how}" for how, ids in changed if ids and isinstance(ids, list))
        return " and ".join(told) + where
    if edit.op in _BY_NUMBER and value is not None and value.numel() == 1:
        return f"{place} {_BY_NUMBER[edit.op].format(value.item())}{where}"
    return f"{place} {_CHANGES.get(edit.op, f'changed by the operation “{edit.op}”')}{where}"


def _of_patches(found: re.Match[str]) -> str:
    return f" {found[1]} patch{'es' if found[2] else ''} "


def _place(edit: Edit) -> str:
    layer, kind = site = sites.split(edit.site)
    if kind in _PLACES or kind not in sites.AXES:
        return _PLACES[kind].format(layer) if kind in _PLACES else edit.site
    unit = next(axis for axis in ("head", "neuron", "expert") if axis in site.axes)
    if edit.heads:
        return _PARTS.get(kind, "") + _named(unit, [f"{layer}.{head}" for head in edit.heads])
    every = f"{unit}s" if kind == sites.SHARED_POST else f"the {unit}s"
    return f"{_PARTS.get(kind, '')}{_named(unit, edit.neurons) if edit.neurons else every} of layer {layer}"


def _named(noun: str, items: Sequence[object]) -> str:
    more = f" and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else ""
    return f"{noun}{'s' if len(items) > 1 else ''} {', '.join(map(str, items[:_MOST_NAMED]))}{more}"


def _tokens(chosen: Selector, preposition: str) -> str:
    """A recording's edits have absolute positions."""
    if isinstance(chosen, tuple):
        consecutive = len(chosen) > 2 and chosen == tuple(range(chosen[0], chosen[-1] + 1))
        return f" {preposition} {f'tokens {chosen[0]} to {chosen[-1]}' if consecutive else _named('token', chosen)}"
    if isinstance(chosen, slice) and chosen.start:
        return (
            f" from token {chosen.start} on" if preposition == "at" else f" {preposition} tokens from {chosen.start} on"
        )
    return ""


def candidates(rec: Recording, positions: range, k: int = SHOWN_PREDICTIONS) -> dict[int, list[Candidate]]:
    """A position whose logits are NaN has none: their order would mean nothing."""
    rec.predict(positions)
    in_source = {position: list[Candidate]() for position in positions if position < rec.source_length}
    return in_source | {
        position: [Candidate(**found._asdict()) for found in rec.predictions(position, k) if math.isfinite(found.prob)]
        for position in positions[len(in_source) :]
    }
