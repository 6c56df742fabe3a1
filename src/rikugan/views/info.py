"""Models and recordings, described for the page."""

from __future__ import annotations

import math

from rikugan.engine.runs import stop_notice
from rikugan.model import sites
from rikugan.model.shape import LayerShape, ModelShape
from rikugan.recording.recording import Recording
from rikugan.views.overrides import overridden
from rikugan.views.schema import Candidate, ImageInfo, LayerInfo, ModelInfo, RecordingInfo

SHOWN_PREDICTIONS = 10


def model_info(shape: ModelShape) -> ModelInfo:
    def absent(layer: LayerShape, kind: str) -> str | None:
        return None if kind in layer.paths else layer.missing.get(kind, "This layer has no such site.")

    return ModelInfo(
        id=shape.name,
        revision=shape.revision,
        family=shape.family,
        task=shape.task,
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
        layers=[
            LayerInfo(
                n_heads=layer.n_heads,
                n_kv_heads=layer.n_kv_heads,
                d_mlp=layer.d_mlp,
                n_experts=layer.n_experts,
                rescaled=layer.rescaled,
                no_attention=absent(layer, sites.PATTERN),
                no_neurons=absent(layer, layer.mlp_units),
            )
            for layer in shape.layers
        ],
    )


def recording_info(key: str, rec: Recording, *, with_image: bool = True) -> RecordingInfo:
    layout, image = rec.layout, None
    if with_image and layout.preview and layout.image_size:
        width, height = layout.image_size
        boxes = [[round(edge, 2) for edge in box] for box in layout.boxes]
        image = ImageInfo(
            width=width,
            height=height,
            preview=layout.preview,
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
        n_positions=rec.n_positions,
        n_frames=rec.n_frames,
        edits=[repr(edit) for edit in rec.edits],
        overridden=sorted(overridden(rec)),
        stop_reason=rec.stop_reason,
        notice=stop_notice(rec.shape, rec.recipe),
        image=image,
    )


def candidates(rec: Recording, positions: range, k: int = SHOWN_PREDICTIONS) -> dict[int, list[Candidate]]:
    """A position whose logits are NaN has none: their order would mean nothing."""
    rec.predict(positions)
    return {
        position: [Candidate(**found._asdict()) for found in rec.predictions(position, k) if math.isfinite(found.prob)]
        for position in positions
    }
