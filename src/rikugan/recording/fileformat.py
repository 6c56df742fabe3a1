"""The `.rikugan` file, described in docs/formats.md."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rikugan.core import tensorfile
from rikugan.core.files import PathLike
from rikugan.core.memory import fitting
from rikugan.core.tensorfile import MappedFile
from rikugan.model import sites
from rikugan.model.shape import ModelShape
from rikugan.model.sites import Site
from rikugan.model.squares import Rewrite
from rikugan.recording.lean.completing import Completion
from rikugan.recording.recipe import Recipe
from rikugan.recording.segment import LeanPasses, Segment
from rikugan.recording.summary import Prediction, Summary

FORMAT_VERSION = 2
_LARGEST_HELD = 1_000_000_000


def write(
    path: PathLike,
    shape: ModelShape,
    recipe: Recipe,
    segments: Sequence[Segment],
    known: Summary,
    n_positions: int,
    completion: Completion | None = None,
) -> None:
    """With `completion`, lean segments are written whole, each layer as it is computed."""
    described, tensors = recipe.pack()
    rewrites = _pack_rewrites(segments, tensors)
    listed: list[dict[str, Any]] = [
        _pack_segment(number, segment, tensors, whole=completion is not None)
        | {"rewrites": [rewrites[each][0] for each in segment.rewrites]}
        for number, segment in enumerate(segments)
    ]

    predicted = [position for position in range(n_positions) if position in known.predictions]
    rows = [known.predictions[position] for position in predicted]
    tensors["top/positions"] = torch.tensor(predicted, dtype=torch.long)
    tensors["top/ids"] = torch.tensor([[p.id for p in row] for row in rows])
    tensors["top/probs"] = torch.tensor([[p.prob for p in row] for row in rows])
    tensors["top/logits"] = torch.tensor([[p.logit for p in row] for row in rows])
    tensors |= {} if known.embedding is None else {"embedding": known.embedding}
    neuron_norms, head_norms = known.neuron_norms.copy(), known.head_norms.copy()  # a view may add to them meanwhile
    tensors.update({f"neuron_norms/{layer}": norms for layer, norms in neuron_norms.items()})
    tensors.update({f"head_norms/{site.name}": norms for site, norms in head_norms.items()})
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
    if completion is None:
        return tensorfile.write(path, "recording", FORMAT_VERSION, document, tensors)
    names = [_column_name(number, site) for number, site in completion.lacking]
    for (number, site), name in zip(completion.lacking, names, strict=True):
        listed[number]["columns"][site.name] = name
    for number, site, twin in completion.twins:
        listed[number]["columns"][site.name] = listed[number]["columns"][twin.name]
    return tensorfile.write_in_turn(path, "recording", FORMAT_VERSION, document, tensors, names, completion.columns())


def _column_name(number: int, site: Site) -> str:
    return f"segment/{number}/{site.name}"


def _pack_segment(number: int, segment: Segment, tensors: dict[str, Tensor], *, whole: bool) -> dict[str, Any]:
    """Its JSON. Its columns are added to `tensors`: a lean one's uncut, since its passes are repeated whole."""
    passes, names = None if whole else segment.lean, dict[int, str]()
    columns = dict(segment.columns if passes is None else passes.columns)
    for site, column in columns.items():
        tensors[names.setdefault(id(column), _column_name(number, site))] = column
    described: dict[str, Any] = {"start": segment.start, "stop": segment.stop}
    described["columns"] = {site.name: names[id(column)] for site, column in columns.items()}
    if passes is not None:
        described["lean"] = {"ends": passes.ends, "token_ids": passes.token_ids, "exact": passes.exact}
    return described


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


def read(path: PathLike, *, mapped: bool = False) -> tuple[ModelShape, Recipe, list[Segment], Summary]:
    """The columns of a large file stay on disk. With `mapped`, those of any."""
    file, source = Path(path).expanduser().absolute(), None
    with suppress(OSError):  # reading says what is wrong
        if (found := file.stat()).st_size > min(_LARGEST_HELD, fitting(2)) or mapped:
            source = MappedFile(file, found)
    with tensorfile.reading(path, "recording", FORMAT_VERSION, mapped=source is not None) as (document, tensors):
        if source is not None:
            tensors |= {name: value.clone() for name, value in tensors.items() if not name.startswith("segment/")}
        described = document.get("rewrites", [])  # version 1 has columns of edited scores and patterns instead
        rewrites = [Rewrite.from_dict(each, each["value"] and tensors[each["value"]]) for each in described]
        segments = [_segment(part, tensors, rewrites, source) for part in document["segments"]]
        shape, recipe = ModelShape.from_dict(document["model"]), Recipe.unpack(document["recipe"], tensors)
        if any(segment.lean for segment in segments):
            recipe = replace(recipe, lean=True)
        return shape, recipe, segments, _summary(document, tensors)


def _segment(
    part: Mapping[str, Any], tensors: Mapping[str, Tensor], rewrites: Sequence[Rewrite], file: MappedFile | None
) -> Segment:
    columns = {sites.split(site): tensors[key] for site, key in part["columns"].items()}
    own = tuple(rewrites[number] for number in part.get("rewrites", []))
    if (lean := part.get("lean")) is None:
        return Segment(part["start"], part["stop"], columns, own, file=file)
    passes = LeanPasses(part["start"], tuple(lean["ends"]), tuple(lean["token_ids"]), lean["exact"], columns)
    return Segment(passes.start, passes.stop, columns, own, lean=passes, file=file).until(part["stop"])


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
    tokens, text, continuation = (document[name] for name in ("tokens", "text", "continuation"))
    neuron_norms = {int(layer): norms for layer, norms in group("neuron_norms/").items()}
    head_norms = {sites.split(name): norms for name, norms in group("head_norms/").items()}
    return Summary(predictions, neuron_norms, head_norms, tokens, text, continuation, tensors.get("embedding"))
