"""A sequence being fed to the model pass by pass, and recorded as it goes."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rikugan.core import positions as selection
from rikugan.core.edit import Edit
from rikugan.core.errors import Advice, RikuganWarning
from rikugan.engine import storage
from rikugan.engine.edits.applying import Applier, appliers, require_fired
from rikugan.engine.edits.placing import positions_of
from rikugan.engine.forward import Pass, Row
from rikugan.engine.passes.sharing import is_borrowed
from rikugan.engine.passes.tokens import TokenPacker, separated, unpacked
from rikugan.engine.tower.editing import watchers_for
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.media import same_images
from rikugan.model.precision import HALVES
from rikugan.model.sites import Site
from rikugan.recording.recipe import BatchRow, Recipe
from rikugan.recording.recording import Recording
from rikugan.recording.segment import Segment, merged, prefix
from rikugan.recording.summary import Summary

_MERGE_EVERY = 32


class Feeder:
    """`recipe.passes` is the plan for the tokens already known; `horizon` is the most positions that will be fed.

    The first `inherited` edits come from a parent, and needn't fire again.
    """

    def __init__(
        self,
        binding: Binding,
        recipe: Recipe,
        horizon: int,
        *,
        inherited: int = 0,
        cancel: threading.Event | None = None,
    ) -> None:
        self.binding = binding
        self.recipe = replace(recipe, reused=0, tower={})
        self._watchers = watchers_for(binding, recipe.sites, recipe.media)
        self.ids = list(recipe.token_ids)
        self.passes: list[int] = []
        self.cancel = cancel
        self._horizon = horizon
        self._n_inherited = inherited
        self._inherited = appliers(recipe.edits[:inherited], binding.shape)
        self._required = appliers(recipe.edits[inherited:], binding.shape)
        self._segments: list[Segment] = []
        self._unmerged: list[Segment] = []
        self._packer = TokenPacker(binding.shape.widths)
        self._cache: Any = None
        self._logits: Tensor | None = None
        self._known = Summary()
        self._keep, self._lean = storage.plan(binding, recipe, horizon, [applier.site for applier in self._appliers])
        self.recipe = replace(self.recipe, lean=self._lean or recipe.lean)
        if self._lean:  # what it holds is too little to show, later on, which weights made it
            self.binding = binding.latest(read=True)

    @property
    def _appliers(self) -> list[Applier]:
        return self._inherited + self._required

    def revise(self, edits: tuple[Edit, ...]) -> None:
        """Put placed edits in place of our own. They must do the same at every position fed so far."""
        self.recipe = replace(self.recipe, edits=self.recipe.edits[: self._n_inherited] + edits)
        self._required = appliers(edits, self.binding.shape)
        for applier in self._required:
            applier.fired = applier.reaches(0, self.n_fed)
        if self._lean:
            self._keep |= storage.outputs_of_edited_attention(self.binding.shape, [a.site for a in self._required])

    @property
    def n_fed(self) -> int:
        return self.passes[-1] if self.passes else 0

    @property
    def logits(self) -> Tensor:
        """[vocab], at the last position fed."""
        if self._logits is None:
            self._logits = self.snapshot().logits(-1)
        return self._logits

    def catch_up(self, parent: Recording | None = None, *, comparable: bool = True) -> None:
        """Feed the planned passes, taking from `parent` the positions that can't have changed.

        `comparable` keeps the plan's own cuts where they matter, so that the result can be set against the parent.
        """
        binding, plan = self.binding, list(self.recipe.passes)
        stable = binding.stable_length(plan[-1])
        sensitive = comparable and (binding.rounding in HALVES or self.recipe.media is not None)
        exact = sensitive and stable == binding.stable_length(plan[0])
        self.recipe = replace(self.recipe, hooked=binding.hooked, batch=self.recipe.batch if exact else None)
        shared = 0 if parent is None else self._shared_with(parent)
        if exact and shared < plan[-1]:
            # In half precision a pass cut differently rounds differently, and that would pass for the edit's effect.
            shared = max((end for end in plan if end <= shared), default=0)
        if self.recipe.media is not None and shared < self.recipe.media.end:
            shared = 0
        if shared <= binding.shape.source_length(self.ids):
            shared = 0
        ends = [end for end in (plan if exact else plan[-1:]) if end > shared]
        if shared or len(ends) > 1 or self._horizon > plan[-1]:
            self._cache = binding.new_cache()
        if parent is not None and shared:
            self._adopt(parent, shared)
            self.recipe = replace(self.recipe, reused=shared)
        for end in ends:
            self.feed(end)

    def repeat(self) -> int:
        """Feed the planned passes just as they are cut. Returns the first position computed."""
        plan = self.recipe.passes
        self._cache = self.binding.new_cache() if len(plan) > 1 else None
        for end in plan:
            self.feed(end)
        return 0

    def repeat_last(self, parent: Recording) -> int:
        """Feed only the last planned position, after the parent's cache; if that can't be used, only the first."""
        stop, media = self.recipe.n_positions, self.recipe.media
        first = stop if not self.binding.traits.generates else 1 if media is None else media.end
        if self.binding.stacks is not None:
            first = self.binding.shape.source_length(self.ids) + 1
        if stop <= first or self._shared_with(parent) < stop:
            self.feed(first if self.binding.stable_length(first) == self.binding.stable_length(stop) else stop)
            return 0
        self._cache = self.binding.new_cache()
        self._adopt(parent, stop - 1)
        self.feed(stop)
        return stop - 1

    def feed(self, stop: int, others: Sequence[Feeder] = ()) -> None:
        """One pass, up to `stop`. `others` are of the same batch, and are fed their newest tokens in it.

        Any remaining rows of the batch are idle, so that the pass has the shape that the batch always had.
        """
        if self._lean and self.binding.hooked:
            for feeder in (self, *others):
                feeder._go_on_in_full()
        batch = self.recipe.batch or BatchRow(0, (0,))
        width = batch.padding[batch.row] + stop
        start = width - (stop - self.n_fed) if self.n_fed else 0
        padding = [min(n, width - 1) for n in batch.padding]  # a branch may end before another row began
        feeders = {batch.row: self} | {other.recipe.batch.row: other for other in others if other.recipe.batch}
        rows = [
            feeders[row]._row(width - n) if row in feeders else Row(self.ids[:1] * (width - max(start, n)), idle=True)
            for row, n in enumerate(padding)
        ]
        keep = self._keep.union(*(other._keep for other in others)) if others else self._keep
        forward = Pass(
            self.binding,
            rows,
            keep,
            start=start,
            cache=self._cache,
            cancel=self.cancel,
            padding=self.recipe.batch and padding,
        )
        edited = any(row.appliers for row in rows)  # edits write to the cache
        logits = forward.record(self._packer, inference=width - start == 1 and self.binding.resumable and not edited)
        for row, feeder in feeders.items():
            segment = forward.segment(row)
            feeder._take(
                segment if len(rows) == 1 else replace(segment, columns=separated(segment.columns)), logits[row]
            )

    def _go_on_in_full(self) -> None:
        """The user has added a hook since this began, and what it does can't be computed again."""
        self.recipe, edited = replace(self.recipe, hooked=True), [applier.site for applier in self._appliers]
        self._keep, self._lean = storage.plan(self.binding, self.recipe, self._horizon - self.n_fed, edited)

    def _row(self, stop: int) -> Row:
        return Row(self.ids[self.n_fed : stop], [*self._appliers, *self._watchers], self.recipe.media)

    def _take(self, segment: Segment, logits: Tensor) -> None:
        self._logits, is_token = logits.clone(), segment.stop - segment.start == 1
        if not is_token or len(self._unmerged) >= _MERGE_EVERY:
            self._merge()
        (self._unmerged if is_token else self._segments).append(self._kept(segment))
        self.passes.append(segment.stop)
        if self._watchers and not segment.start:
            self.recipe, self._watchers = replace(self.recipe, tower=self._watchers[0].on_host()), []

    def snapshot(self, **changes: Any) -> Recording:
        recipe = replace(self.recipe, token_ids=tuple(self.ids), passes=tuple(self.passes), **changes)
        known = self._known.going_on()
        segments = [*self._segments, *self._unmerged]
        return Recording(self.binding.shape, recipe, segments, self.binding, known, self._logits)

    def finish(self, **changes: Any) -> Recording:
        self._merge()
        self._cache = None
        return self.snapshot(**changes)

    def require_edits_fired(self) -> None:
        require_fired(self._required, self.n_fed)

    def non_finite(self) -> str | None:
        """Where NaN or infinity first appears, if the logits hold any."""
        if self.logits.max().isfinite():
            return None
        recording = self.snapshot()
        asked = storage.stored_sites(recording.shape, self.recipe.sites)
        stored = (site for site in recording.shape.sites if site in asked)
        broken = (site.name for site in stored if not recording.reader.read(site, 0, self.n_fed).isfinite().all())
        advice = " float16 overflows easily" + Advice(": try dtype='bfloat16' or 'float32'") + "."
        cause = f"The logits are not finite. NaN or infinity first appears at {next(broken, 'the unembedding')}."
        return cause + advice if recording.shape.dtype == "float16" else cause

    def record(self, parent: Recording | None = None) -> Recording:
        """Feed the plan and finish: a run that samples nothing."""
        self.catch_up(parent)
        return self.conclude()

    def conclude(self) -> Recording:
        """Finish a run whose plan has been fed."""
        self.require_edits_fired()
        if problem := self.non_finite():
            warnings.warn(problem, RikuganWarning, stacklevel=5)
        return self.finish()

    def _kept(self, segment: Segment) -> Segment:
        """One pass's segment, as the recording holds it."""
        if not self._lean:
            return segment
        return storage.as_lean(self.binding, segment, self.ids[segment.start : segment.stop], self.recipe.media)

    def _merge(self) -> None:
        self._segments += merged(list(unpacked(self._unmerged)))
        self._unmerged = []

    def _shared_with(self, parent: Recording) -> int:
        """How many of the parent's first positions are ours too."""
        binding, length = self.binding, self.recipe.n_positions
        cached = (Site(layer, kind) for layer in binding.cached_layers for kind in (sites.ROT_K, sites.V))
        if not binding.resumable or not all(parent.reader.holds(site, with_weights=False) for site in cached):
            return 0
        if any(is_borrowed(binding.shape, applier.site) for applier in self._appliers):  # no cache holds such an edit
            return 0
        if binding.stable_length(parent.n_positions) != binding.stable_length(length):
            return 0
        if binding.rounding in HALVES and parent.recipe.batch != self.recipe.batch:  # our branches couldn't repeat it
            return 0
        if parent.lean and not self._lean:
            return 0
        if not same_images(parent.recipe.media, self.recipe.media) or parent.recipe.sites != self.recipe.sites:
            return 0
        pairs = enumerate(zip(parent.recipe.token_ids, self.ids, strict=False))
        length = min(length, next((position for position, (theirs, ours) in pairs if theirs != ours), length))
        changed = _differing(parent.recipe.edits, self.recipe.edits)
        return min(length, parent.n_positions, *(selection.first(positions_of(edit)) for edit in changed))

    def _adopt(self, parent: Recording, stop: int) -> None:
        """Share the parent's columns, and rebuild the cache from its K and V: `crop` can't rewind every cache."""
        self._segments, self.recipe = prefix(parent.segments, stop), replace(self.recipe, tower=parent.recipe.tower)
        self.passes = list(parent.recipe.passes_to(stop))
        for layer in sorted(self.binding.cached_layers):
            key, value = (
                parent.reader.read(Site(layer, kind), 0, stop)
                .transpose(0, 1)[None]
                .to(self.binding.layer_device(layer))
                for kind in (sites.ROT_K, sites.V)
            )
            key, value = self._as_in_batch(key), self._as_in_batch(value)
            if (stacks := self.binding.stacks) is None:
                self._cache.update(key, value, layer)
            else:
                self._cache.restore(stacks, self.ids, layer, key, value)
        for applier in self._required:
            applier.fired = applier.reaches(0, stop)

    def _as_in_batch(self, cached: Tensor) -> Tensor:
        """K or V [1, head, pos, d], padded and repeated to the shape that it had in its batch."""
        if (batch := self.recipe.batch) is None:
            return cached
        padded = torch.nn.functional.pad(cached, (0, 0, batch.padding[batch.row], 0))
        return padded.expand(len(batch.padding), -1, -1, -1)


def begin_together(feeders: Sequence[Feeder]) -> None:
    """Feed their prompts as one batch. From then on, those that go on must be fed together."""
    first, width = feeders[0], max(len(feeder.ids) for feeder in feeders)
    padding = tuple(width - len(feeder.ids) for feeder in feeders)
    goes_on = any(feeder._horizon > len(feeder.ids) for feeder in feeders)
    cache = first.binding.new_cache() if goes_on else None
    for row, feeder in enumerate(feeders):
        feeder.recipe, feeder._cache = replace(feeder.recipe, batch=BatchRow(row, padding)), cache
    first.feed(len(first.ids), feeders[1:])


def _differing(theirs: Sequence[Edit], ours: Sequence[Edit]) -> list[Edit]:
    """Every edit from the first point at which two lists part."""
    common = 0
    while common < min(len(theirs), len(ours)) and theirs[common] == ours[common]:
        common += 1
    return [*theirs[common:], *ours[common:]]
