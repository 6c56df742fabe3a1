"""A reply made again under a change to the stream, beside the original and a control.

The control moves each edited site exactly as far as the change did, at every token, in a random direction.
If it alters the reply as much, the change's direction is not what mattered.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rikugan.core.edit import Edit, register_operation
from rikugan.core.errors import ArgumentError, at_least, index_in, whole_number
from rikugan.core.metrics import Answer
from rikugan.core.positions import first
from rikugan.engine import runs
from rikugan.engine.edits.placing import positions_of
from rikugan.engine.runner import Runner
from rikugan.engine.runs import Cancel, Edits, Growing
from rikugan.methods.lenses.live import reply_pieces, turn_of
from rikugan.model import sites
from rikugan.model.inputs.chat import TemplateOptions
from rikugan.model.inputs.prompts import Input
from rikugan.model.shape import ModelShape
from rikugan.recording.recording import Recording

_TOKENS = 48

register_operation("push", lambda x, params, tensors: x + tensors["value"] * tensors["direction"])


class Plan(NamedTuple):
    position: int
    """The first one that is edited."""
    edits: Edits | Growing


def first_edited(rec: Recording, position: int | None) -> int:
    """By default where the turn starts, but never position 0, whose huge stream the whole model leans on."""
    if position is None:
        return min(max(1, turn_of(rec).start), rec.n_positions - 1)
    position = whole_number(position, "position")
    return index_in(position + rec.prompt_length if position < 0 else position, rec.n_positions, "position")


def stream_changed(
    prober: Runner, rec: Recording, plan: Plan, max_tokens: int | None = None, cancel: Cancel = None
) -> Iterator[Recording]:
    """The whole prompt is kept; of the reply, the tokens up to the first edited position."""
    at = max(plan.position + 1, turn_of(rec).stop)
    return prober.stream_branch(rec, at, plan.edits, _remaining(rec, at, max_tokens), cancel=cancel)


def _remaining(rec: Recording, at: int, max_tokens: int | None) -> int | None:
    """`max_tokens` counts the whole reply, with the tokens that a branch keeps."""
    kept = at - turn_of(rec).stop
    return None if max_tokens is None else at_least(max_tokens, kept + 1, "max_tokens") - kept


def stream_control(
    prober: Runner,
    original: Recording,
    changed: Recording,
    seed: int = 0,
    max_tokens: int | None = None,
    cancel: Cancel = None,
) -> Iterator[Recording]:
    """Past the end of the changed reply, the control goes on at that reply's mean distance."""
    inherited, at = len(original.edits), changed.prompt_length
    added = changed.edits[inherited:]
    if changed.edits[:inherited] != original.edits or changed.token_ids[:at] != original.token_ids[:at] or not added:
        raise ArgumentError("A control needs a recording, and a branch of it that has more edits.")
    start = min(first(positions_of(edit)) for edit in added)
    distances = _distances(prober, changed, inherited, start, cancel)
    directions = {site: _random_direction(prober.shape, site, seed) for site in distances}

    def edits(ids: Sequence[int]) -> list[Edit]:
        def push(site: str, moved: Tensor) -> Edit:
            own = prober.shape.working(prober.shape.site(site), ids)  # only these were measured
            at = range(max(start, own.start), own.stop)
            lengths = torch.cat([moved, moved.mean().expand(len(ids))])[: len(at)]
            tensors = {"value": lengths.view(-1, *[1] * directions[site].ndim), "direction": directions[site]}
            return Edit(site, "push", at, tensors=tensors)

        return [push(site, moved) for site, moved in distances.items()]

    sampling = changed.recipe.sampling
    length = _remaining(changed, at, max_tokens) or (sampling.max_tokens if sampling else None)
    yield from prober.stream_branch(original, at, edits, length, cancel=cancel)


def _random_direction(shape: ModelShape, site: str, seed: int) -> Tensor:
    dims = [size or 1 for size in shape.dims(shape.site(site))[1:]]
    noise = torch.from_numpy(np.random.default_rng(whole_number(seed, "seed") % 2**64).standard_normal(dims)).float()
    return noise / noise.norm()


def _distances(prober: Runner, changed: Recording, inherited: int, start: int, cancel: Cancel) -> dict[str, Tensor]:
    """By site, [pos]: how far the branch's own edits moved the stream, measured on both sides of them."""
    seen: dict[tuple[str, int], list[Tensor]] = {}

    def watch(site: str, side: int) -> Edit:
        def note(x: Tensor) -> Tensor:
            seen.setdefault((site, side), []).append(x.flatten(1).to("cpu", torch.float32))
            return x

        return Edit.fn(site, note, slice(start, None))

    old, added = changed.edits[:inherited], changed.edits[inherited:]
    edited = list(dict.fromkeys(edit.site for edit in added))
    vectors = {site.name for site in prober.shape.sites if site.kind not in (*sites.SQUARE, sites.ROUTER)}
    if other := [site for site in edited if site not in vectors]:
        raise ArgumentError(f"A random control is for edits of activations, and this branch edits {other[0]}.")
    before, after = ([watch(site, side) for site in edited] for side in (0, 1))
    prober.rerun(changed, [*old, *before, *added, *after], cancel=cancel)
    return {site: (torch.cat(seen[site, 1]) - torch.cat(seen[site, 0])).norm(dim=-1) for site in edited}


class GenerationOptions(NamedTuple):
    """How a prompt is continued before it is steered. The steered replies inherit that."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    stop_at_eos: bool = True
    stop_tokens: Iterable[Answer] = ()
    bos: bool | None = None
    template_options: TemplateOptions | None = None


@dataclass(frozen=True, repr=False)
class SteeringResult:
    """Three recordings of one reply: as it was, with the change, and with a random change of the same size."""

    original: Recording
    changed: Recording
    control: Recording | None

    @property
    def replies(self) -> dict[str, str]:
        """The text of each."""
        return {name: "".join(reply_pieces(rec)) for name, rec in vars(self).items() if rec is not None}

    def __repr__(self) -> str:
        return "\n".join(f"{name + ':':<9} {reply!r}" for name, reply in self.replies.items())


def steered(
    prober: Runner,
    x: Input | Recording,
    planner: Callable[[Recording], Plan],
    generation: GenerationOptions,
    max_tokens: int | None,
    control: bool,
    seed: int,
    cancel: Cancel,
) -> SteeringResult:
    """The reply to `x` again, under the edits that `planner` makes for it. `seed` also draws the control."""
    options = generation._asdict()
    if isinstance(x, Recording):
        for name in (name for name, default in GenerationOptions._field_defaults.items() if options[name] != default):
            raise ArgumentError(f"A recording keeps its own sampling, so {name}= is only for a prompt. Leave it out.")
        rec = prober.attach(x)
    else:
        rec = prober.generate(x, _TOKENS if max_tokens is None else max_tokens, seed=seed, cancel=cancel, **options)
    changed = runs.last(stream_changed(prober, rec, planner(rec), max_tokens, cancel))
    randomized = runs.last(stream_control(prober, rec, changed, seed, cancel=cancel)) if control else None
    return SteeringResult(rec, changed, randomized)
