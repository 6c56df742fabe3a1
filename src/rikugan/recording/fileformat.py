"""The `.rikugan` file, described in docs/formats.md."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rikugan.core import tensorfile
from rikugan.core.files import PathLike
from rikugan.model import sites
from rikugan.model.shape import ModelShape
from rikugan.model.squares import Rewrite
from rikugan.recording.recipe import Recipe
from rikugan.recording.segment import Segment
from rikugan.recording.summary import Prediction, Summary

FORMAT_VERSION = 2


def write(
    path: PathLike, shape: ModelShape, recipe: Recipe, segments: Sequence[Segment], known: Summary, n_positions: int
) -> None:
    described, tensors = recipe.pack()
    listed, rewrites = [], _pack_rewrites(segments, tensors)
    for number, segment in enumerate(segments):
        names: dict[int, str] = {}
        for site, column in segment.columns.items():
            tensors[names.setdefault(id(column), f"segment/{number}/{site.name}")] = column
        columns = {site.name: names[id(column)] for site, column in segment.columns.items()}
        own = [rewrites[each][0] for each in segment.rewrites]
        listed.append({"start": segment.start, "stop": segment.stop, "columns": columns, "rewrites": own})

    predicted = [position for position in range(n_positions) if position in known.predictions]
    rows = [known.predictions[position] for position in predicted]
    tensors["top/positions"] = torch.tensor(predicted, dtype=torch.long)
    tensors["top/ids"] = torch.tensor([[p.id for p in row] for row in rows])
    tensors["top/probs"] = torch.tensor([[p.prob for p in row] for row in rows])
    tensors["top/logits"] = torch.tensor([[p.logit for p in row] for row in rows])
    tensors.update({f"neuron_norms/{layer}": norms for layer, norms in known.neuron_norms.items()})
    tensors.update({f"head_norms/{site.name}": norms for site, norms in known.head_norms.items()})
    document = {
        "model": shape.to_dict(),
        "recipe": described,
        "segments": listed,
        "rewrites": [described for _, described in rewrites.values()],
        "tokens": known.tokens,
        "text": known.text,
        "continuation": known.continuation,
        "top_labels": {p.id: p.token for row in rows for p in row},
    }
    tensorfile.write(path, "recording", FORMAT_VERSION, document, tensors)


def _pack_rewrites(segments: Sequence[Segment], tensors: dict[str, Tensor]) -> dict[Rewrite, tuple[int, Any]]:
    """Each with its number and its JSON. A value that isn't among `tensors` yet is added to them."""
    names = {id(tensor): name for name, tensor in tensors.items()}
    packed: dict[Rewrite, tuple[int, Any]] = {}
    for number, rewrite in enumerate(dict.fromkeys(each for segment in segments for each in segment.rewrites)):
        name = None
        if rewrite.value is not None:
            tensors[name := names.get(id(rewrite.value), f"rewrite/{number}")] = rewrite.value
        packed[rewrite] = number, rewrite.to_dict() | {"value": name}
    return packed


def read(path: PathLike) -> tuple[ModelShape, Recipe, list[Segment], Summary]:
    with tensorfile.reading(path, "recording", FORMAT_VERSION) as (document, tensors):
        described = document.get("rewrites", [])  # version 1 has columns of edited scores and patterns instead
        rewrites = [Rewrite.from_dict(each, each["value"] and tensors[each["value"]]) for each in described]
        segments = [
            Segment(
                part["start"],
                part["stop"],
                {sites.split(site): tensors[key] for site, key in part["columns"].items()},
                tuple(rewrites[number] for number in part.get("rewrites", [])),
            )
            for part in document["segments"]
        ]
        shape, recipe = ModelShape.from_dict(document["model"]), Recipe.unpack(document["recipe"], tensors)
        return shape, recipe, segments, _summary(document, tensors)


def _summary(document: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Summary:
    def group(prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}

    labels = document["top_labels"]
    rows = zip(*(tensors[f"top/{name}"].tolist() for name in ("ids", "probs", "logits")), strict=True)
    predicted = tensors.get("top/positions", torch.arange(len(tensors["top/ids"])))  # version 1 has every position
    predictions = {
        position: [Prediction(token, labels[str(token)], prob, logit) for token, prob, logit in zip(*row, strict=True)]
        for position, row in zip(predicted.tolist(), rows, strict=True)
    }
    texts = (document[name] for name in ("tokens", "text", "continuation"))
    neuron_norms = {int(layer): norms for layer, norms in group("neuron_norms/").items()}
    head_norms = {sites.split(name): norms for name, norms in group("head_norms/").items()}
    return Summary(predictions, neuron_norms, head_norms, *texts)
