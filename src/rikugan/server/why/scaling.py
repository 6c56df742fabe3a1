"""Edits of a why's parts. Those of features travel by name, since one of a TopK holds the whole encoder."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence

from pydantic import Field, ValidationError

from rikugan.core.call import Call, Reference, call, item
from rikugan.core.edit import Edit
from rikugan.core.errors import EditError, index_in
from rikugan.methods.why.features.coders import number_of
from rikugan.methods.why.parts import removal
from rikugan.server.common_messages import EditSpec
from rikugan.server.why.messages import AskWhy, ScaleParts
from rikugan.views.contributions import ReportedWhy
from rikugan.views.why_schema import WhyPart

SCALED_FEATURES = "scaled_features"
"""The `op` of such an edit, and the kind of the reference to all that `rk.scale_features` gives for it."""


class _FeatureScaling(ScaleParts):
    dictionaries: list[str] = Field(min_length=1, max_length=256)
    digests: list[str]
    """Of the dictionary of each edit, as the why had it."""
    number: int
    """Which of the edits this is."""


def specs_of(why: ReportedWhy, asked: ScaleParts) -> list[EditSpec]:
    edits = removal(part for part in asked.parts if part.kind != "feature")
    if asked.factor:
        edits = [
            Edit.scale(e.site, asked.factor, positions=e.positions, heads=e.heads, neurons=e.neurons) for e in edits
        ]
    features = [part for part in asked.parts if part.kind == "feature"]
    return [*(EditSpec.model_validate(edit.to_dict()) for edit in edits), *_of_features(why, features, asked.factor)]


def _of_features(why: ReportedWhy, parts: Sequence[WhyPart], factor: float) -> list[EditSpec]:
    """In the order of `rk.scale_features`."""
    about, positions = why.result.metadata.get("dictionaries", []), dict[int, set[int]]()
    for part in parts:
        number = number_of([each["site"] for each in about], part)
        index_in(part.index, about[number]["features"], "feature")
        positions.setdefault(number, set()).add(part.position)
    places = [(site, sorted(at), about[n]["digest"]) for n, at in positions.items() for site in about[n]["writes"]]
    shared = {
        "dictionaries": AskWhy.model_validate(why.result.metadata["request"]).dictionaries,
        "parts": [part.model_dump(exclude_none=True) for part in parts],
        "factor": factor,
        "digests": [digest for *_, digest in places],
    }
    return [
        EditSpec(site=site, op=SCALED_FEATURES, positions=at, params=shared | {"number": number})
        for number, (site, at, _) in enumerate(places)
    ]


def dictionaries_of(names: Sequence[str]) -> list[Reference] | None:
    return [Reference("dictionary", x, x, call("p.sae.load", Reference("file", x, x))) for x in names] or None


def part_of(part: WhyPart) -> Call:
    return call("rk.WhyPart", **part.model_dump())


def scaled_edit(spec: EditSpec) -> Call:
    try:
        asked = _FeatureScaling.model_validate(spec.params)
    except ValidationError:
        raise EditError(f"A {SCALED_FEATURES!r} edit must be sent as POST /whys/{{id}}/edits gave it.") from None
    made = call("rk.scale_features", dictionaries_of(asked.dictionaries), [*map(part_of, asked.parts)], asked.factor)
    whole = Reference(SCALED_FEATURES, asked.model_dump_json(exclude={"number"}), "scaled", made)
    return item(whole, index_in(asked.number, len(asked.digests), "edit"))


def supplying_edits(evaluated: Callable[[Call], list[Edit]]) -> Callable[[Reference], list[Edit]]:
    """For one request. All of a scaling's edits are made once."""
    made: dict[str, list[Edit]] = {}

    def supply(named: Reference) -> list[Edit]:
        if named.id not in made and named.made_by is not None:
            made[named.id] = evaluated(named.made_by)
        if [edit.params["dictionary"] for edit in made[named.id]] != json.loads(named.id)["digests"]:
            raise EditError("A dictionary's files have changed since these features were chosen. Ask why again.")
        return made[named.id]

    return supply
