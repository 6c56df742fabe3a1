"""A sweep's finished examples, kept in the store so that the same call goes on from them after a stop or a kill."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from itertools import count
from typing import Any

import torch
import xxhash
from torch import Tensor

from rikugan.core import tensorfile
from rikugan.core.errors import FileError, OtherModelError
from rikugan.core.files import Reserved, make_folder
from rikugan.core.version import __version__
from rikugan.jobs.checkpoints import Checkpoint, checkpointing
from rikugan.jobs.resuming import job_stamp, require_same_outputs
from rikugan.methods.causal.sweep import rounding, stopping
from rikugan.methods.causal.sweep.trials import Scored
from rikugan.model.binding.binding import Binding
from rikugan.store.artifacts import SWEEPS, Store

SAVE_SECONDS = 30.0
_KIND, _VERSION = "sweep checkpoint", 1
_SCOPE: ContextVar[tuple[Store, str, Iterator[int]] | None] = ContextVar("sweeps", default=None)


@contextmanager
def sweeps_checkpointed(store: Store, request: str) -> Iterator[None]:
    """Give the sweeps that run in this block a checkpoint. `request` must say everything that decides their numbers."""
    token = _SCOPE.set((store, request, count()))
    try:
        yield
    finally:
        _SCOPE.reset(token)


class SweepState:
    """The first `n_finished` examples of `order` are complete. Later ones hold what there is to show of them so far."""

    def __init__(self, shape: tuple[int, ...], order: list[int], facts: dict[str, Any]) -> None:
        self.order, self.facts, self.n_finished = order, facts, 0
        self._places = {number: place for place, number in enumerate(order)}
        self.score = torch.full((len(order), *shape), torch.nan)
        self.ends = torch.full((2, len(order)), torch.nan)
        """Each example's unedited score, and its source's."""
        self.controls: dict[str, Tensor] = {}
        """Each example's limit of rounding, and its reach."""
        self.offered = torch.zeros(shape, dtype=torch.long)
        """How many examples each cell has asked for."""

    def effect(self) -> Tensor:
        return self.score - self.ends[0].reshape(-1, *[1] * (self.score.ndim - 1))

    def gap(self) -> Tensor | None:
        """Clean − corrupt, for pairs."""
        direction, (baseline, source) = self.facts["direction"], self.ends
        return None if direction is None else source - baseline if direction == "denoise" else baseline - source

    def settled(self, n: int, tolerance: float) -> Tensor:
        """The cells for which the first `n` examples are enough."""
        taken, gap = self.order[:n], self.gap()
        return stopping.settled(self.effect()[taken], None if gap is None else gap[taken], tolerance, len(self.order))

    def show(self, number: int, share: float, found: Scored | None) -> float:
        """Put in what is known of an example, and give the sweep's progress."""
        if found is not None:
            self.score[number], self.ends[:, number] = found.score, found.ends
            self.facts["edits"] = self.facts["edits"] or found.edits
        self.facts["n_finished"] = self._places[number] + int(share >= 1)
        return self._places[number] + share

    def finish(self, numbers: Sequence[int], each: Sequence[Scored]) -> None:
        """The next examples in the order."""
        for number, found in zip(numbers, each, strict=True):
            self.show(number, 1, found)
            self.facts["engine"] = self.facts["engine"] if found.packed else "whole"
            for name, scores in found.controls.items():
                effects = scores - found.ends[0]
                kept = rounding.limit_of(effects) if name == "null" else effects
                if name not in self.controls:
                    self.controls[name] = torch.full((len(self.order), *kept.shape), torch.nan)
                self.controls[name][number] = kept
        self.n_finished += len(numbers)

    def restore(self, checkpoint: Checkpoint, binding: Binding) -> None:
        """A file that is damaged, or was saved under other hooks, is passed over."""
        if checkpoint.earlier is None:
            return
        with suppress(FileError, OtherModelError):
            saved, tensors = tensorfile.read(checkpoint.earlier, _KIND, _VERSION)
            now = job_stamp(binding)
            require_same_outputs(replace(now, outputs=saved["outputs"]), now, binding, "")
            self.n_finished = saved["n_finished"]
            taken = self.order[: self.n_finished]
            self.score[taken], self.ends[:, taken] = tensors.pop("score"), tensors.pop("ends")
            self.controls.update(tensors)
            self.facts.update(edits=saved["edits"], engine=saved["engine"], n_finished=self.n_finished)

    def write(self, binding: Binding, file: Reserved) -> None:
        taken, facts = self.order[: self.n_finished], {name: self.facts[name] for name in ("edits", "engine")}
        tensors = {"score": self.score[taken], "ends": self.ends[:, taken], **self.controls}
        facts |= {"n_finished": self.n_finished, "outputs": job_stamp(binding).outputs}
        with suppress(FileError):  # a full disk costs the checkpoint, and not the sweep
            tensorfile.write(file, _KIND, _VERSION, facts, tensors)


@contextmanager
def checkpoint_of(binding: Binding) -> Iterator[Checkpoint]:
    """Each sweep of a request has its own, which is deleted once that sweep is complete."""
    with ExitStack() as stack:
        checkpoint = Checkpoint(None, SAVE_SECONDS)
        if (scope := _SCOPE.get()) is not None:
            store, request, numbers = scope
            key = xxhash.xxh3_128_hexdigest(ascii((__version__, request, next(numbers))).encode())
            with suppress(FileError):  # no room, or another server is running the very same sweep
                make_folder(store.folder(SWEEPS))
                path = store.path(SWEEPS, key, binding.shape.fingerprint)
                checkpoint = stack.enter_context(checkpointing(path, None, SAVE_SECONDS))
        yield checkpoint
        checkpoint.discard()
