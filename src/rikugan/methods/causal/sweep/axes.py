"""The axes of a sweep: layers, heads or neurons, and positions or spans, with what each entry means in each example."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rikugan.core import positions as selection
from rikugan.core.edit import Indices
from rikugan.core.errors import Advice, AlignmentError, ArgumentError, SiteError, did_you_mean, index_in, option_name
from rikugan.core.positions import Selector
from rikugan.methods.causal.inputs.examples import Case, Example, Examples
from rikugan.methods.causal.sweep.columns import parted, shared_word, span_at
from rikugan.methods.layers import Layers, chosen_layers
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.shape import ModelShape
from rikugan.model.sites import Site

SHORT_NAMES = {kind.rpartition("hook_")[2]: kind for kind in sites.AXES if not kind.startswith("mlp.")} | {
    **{f"mlp_{kind.rpartition('hook_')[2]}": kind for kind in sites.AXES if kind.startswith("mlp.")},
    **{"resid": sites.RESID_PRE, "scores": sites.SCORES, "neurons": sites.MLP_POST, "router": sites.ROUTER},
}
_GROUPED = (sites.K, sites.ROT_K, sites.V)
_MOST_CHARACTERS = 60


@dataclass(frozen=True)
class LayerAxis:
    sites: tuple[Site, ...]
    missing: dict[str, str]
    """By layer, why it has no such site. Its row stays NaN."""

    @classmethod
    def of(cls, shape: ModelShape, name: str, layers: Layers = None) -> LayerAxis:
        """`name` is a short name such as "z", a kind such as "attn.hook_z", or one layer's site."""
        if not isinstance(name, str):
            raise SiteError(f"site= takes a name such as 'z' or 'resid_pre', not {name!r:.80}.")
        if shape.stacks is not None and name.startswith(("encoder.", "decoder.", "cross_attn.", "hook_cross_")):
            if layers is None:
                return cls(tuple(_of_one_kind(shape, name)), {})
            raise ArgumentError(f"{name} names its layers, so " + option_name("layers") + " can't. Leave it out.")
        if sites.in_tower(name):
            raise SiteError(
                f"{name} lies in the vision tower, and this runs over the language model's layers and tokens. "
                + Advice(
                    "Use p.causal.regions(by='patches'), or p.sweep with edits of it.", page="Use Regions, by patches."
                )
            )
        layer, kind = sites.split(SHORT_NAMES.get(name, sites.ALIASES.get(name, name)))
        if sites.listed_like(kind) not in sites.AXES:
            raise SiteError(
                f"There is no site {name!r}.{did_you_mean(name, SHORT_NAMES)} Use: {', '.join(SHORT_NAMES)}."
            )
        if layer is not None or kind in sites.OUTSIDE_BLOCKS:
            if layers is not None:
                raise ArgumentError(
                    f"{name} is one place, so " + option_name("layers") + " selects nothing. Leave it out."
                )
            return cls((shape.site(Site(layer, kind).name),), {})
        if layers is not None:
            return cls(tuple(shape.site(Site(n, kind).name) for n in chosen_layers(layers, shape.n_layers)), {})
        lacking = (n for n, found in enumerate(shape.layers) if not found.has(kind))
        missing = {str(n): shape.layers[n].why_no(kind) or "This layer has no such site." for n in lacking}
        if len(missing) == shape.n_layers:
            other = shape.layers[0].outputs[0].removeprefix("hook_")
            instead = "" if kind in sites.SQUARE else f" Choose another site, such as {other} or resid_pre."
            raise SiteError(f"No layer of {shape.name} has {kind}. {missing['0']}{instead}")
        return cls(tuple(Site(n, kind) for n in range(shape.n_layers)), missing)

    @property
    def present(self) -> dict[int, Site]:
        """By row."""
        return {row: site for row, site in enumerate(self.sites) if str(site.layer) not in self.missing}

    @property
    def labels(self) -> list[str]:
        return [site.kind if site.layer is None else str(site.layer) for site in self.sites]


def _of_one_kind(shape: ModelShape, name: str) -> list[Site]:
    found = shape.matching(name)
    if len({site.kind for site in found}) > 1:
        raise SiteError(f"{name} matches several kinds of site, and a sweep is of one.")
    return found


def unit_axis(site: Site) -> str | None:
    return next((axis for axis in ("head", "neuron", "expert") if axis in site.axes), None)


def unit_count(shape: ModelShape, site: Site) -> int:
    return shape.dims(site)[site.axes.index(unit_axis(site) or "")] or 0


def chosen_units(shape: ModelShape, layers: LayerAxis, units: Indices) -> dict[int, str]:
    """Each with its label. A shared K or V head names the query heads that it serves."""
    site = max(layers.present.values(), key=lambda site: unit_count(shape, site))
    size, what = unit_count(shape, site), unit_axis(site) or ""
    listed = range(size) if units is None else [index_in(n, size, what) for n in selection.indices(units, f"{what}s")]
    group = shape.layers[site.layer or 0].n_heads // size if site.kind in _GROUPED else 1
    return {
        n: str(n) if group == 1 else f"{n} (heads {', '.join(map(str, range(n * group, (n + 1) * group)))})"
        for n in listed
    }


def positions_in(case: Case, chosen: Selector) -> list[int]:
    """With no choice, or an open range, these run on through the answer."""
    found = selection.resolve(chosen, case.prompt_length, case.base.spans)
    selection.within(found, case.prompt_length)
    return selection.within(found, len(case.base.ids))


@dataclass(frozen=True)
class TokenAxis:
    labels: list[str]
    positions: list[list[Sequence[int]]]
    """By example and column. Empty where an example lacks the column."""
    own_labels: list[list[str]]
    """By example and column, with that example's tokens. `labels` name a token only if all the examples have it."""

    def facts(self, axis: str) -> dict[str, Any]:
        facts: dict[str, Any] = {"example_labels": {axis: self.own_labels}}
        if axis == "span":
            facts["span_ends"] = [[at[-1] if at else None for at in row] for row in self.positions]
        return facts

    @classmethod
    def by_position(cls, binding: Binding, examples: Examples, chosen: Selector = None) -> TokenAxis:
        """Where lengths differ, columns count from the end."""
        lengths = sorted({len(example.base.ids) for example in examples})
        if len(lengths) > 1 and examples.direction is not None and examples.align != "end":
            raise AlignmentError(
                f"The examples have from {lengths[0]} to {lengths[-1]} tokens, so a position means something else in "
                "each. Sweep over spans, or align from the end."
            )
        names = [binding.labels(example.base.ids, example.base.media) for example in examples]
        allowed = [set(positions_in(example.cases[0], chosen)) for example in examples]
        columns: dict[int, list[Sequence[int]]] = {}
        for back in range(-lengths[-1], 0):
            cells = [[len(x.base.ids) + back] for x in examples]
            columns[back] = [cell if cell[0] in own else [] for cell, own in zip(cells, allowed, strict=True)]
        kept = {back: column for back, column in columns.items() if any(column)}
        numbers = {back: back if len(lengths) > 1 else back + lengths[0] for back in kept}
        labels = []
        for back, column in kept.items():
            present = [(own, x.base, cell[0]) for own, x, cell in zip(names, examples, column, strict=True) if cell]
            words, spans = [own[at] for own, _, at in present], [span_at(prompt, at) for _, prompt, at in present]
            labels.append(f"{numbers[back]} {shared_word(words, spans)}")
        own_labels = [[f"{numbers[back]} {own[back] if -back <= len(own) else ''}" for back in kept] for own in names]
        return cls(labels, [list(row) for row in zip(*kept.values(), strict=True)], own_labels)

    @classmethod
    def by_span(cls, binding: Binding, examples: Examples) -> TokenAxis:
        """The spans, the text between them, and the last token by itself. A label says if less than that is patched."""
        cuts = parted(examples)
        names = [part.name for part in cuts[0] if part.name]
        labels = [f"before {names[0]}", *(x for name in names for x in (name, f"after {name}")), "last token"]
        rows = [
            [*(part.positions for part in parts[:-1]), parts[-1].positions[:-1], parts[-1].positions[-1:]]
            for parts in cuts
        ]
        kept = [index for index in range(len(labels)) if any(row[index] for row in rows)]
        tokens = [binding.labels(example.base.ids, example.base.media) for example in examples]
        own_labels: list[list[str]] = [[] for _ in rows]
        for index in kept:
            notes = [_unevenness(x, labels[index], row[index]) for x, row in zip(examples, rows, strict=True)]
            for own, words, row, note in zip(own_labels, tokens, rows, notes, strict=True):
                text = "".join(words[position] for position in row[index]).strip(" ")[-_MOST_CHARACTERS:]
                own.append(f"{text} ({', '.join(filter(None, [labels[index], note]))})".lstrip(" "))
            if len(set(notes)) > 1:
                labels[index] += f" (uneven in {sum(map(bool, notes))} of {len(notes)} pairs)"
            elif notes[0]:
                labels[index] += f" ({notes[0]})"
        return cls([labels[index] for index in kept], [[row[index] for index in kept] for row in rows], own_labels)


def _unevenness(example: Example, name: str, positions: Sequence[int]) -> str | None:
    """What a patch of these positions carries, where that isn't all of the source's span, token for token."""
    if example.alignment is None or example.source is None or not positions:
        return None
    matches = [found for position in positions if (found := example.alignment.sources[position])]
    if len(matches) < len(positions):
        return f"last {len(matches)} of {len(positions)} tokens"
    used, theirs = sorted({source for found in matches for source in found}), example.source.spans.get(name, ())
    if positions[0] == 0 == used[0] and matches[0] == (0,) and len(theirs) not in (0, len(positions)):
        return f"first of {len(theirs)} source tokens" + (", then the mean of the rest" if positions[1:] else "")
    if len(used) != len(positions):
        return f"mean of {len(used)} source tokens" if len(used) > 1 else f"1 source token in all {len(positions)}"
    if len(used) < len(theirs) and used[-1] == theirs[-1]:
        return f"from the last {len(used)} of {len(theirs)} tokens"
    return None
