"""Shuffled activations in bounded memory: the corpus fills one buffer at a time, which is dealt out in random order.

The order depends only on the seed, so a cursor is enough to go on from, and what it has passed is not run again.
A corpus that fits one buffer goes through the model once, however many passes are made over it.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rikugan.core.errors import ArgumentError, NumericalError
from rikugan.core.progress import stop_if_cancelled
from rikugan.engine import capture, planning
from rikugan.engine.runs import Cancel
from rikugan.methods.sae.inputs import Inputs
from rikugan.methods.sae.learners.descent import TrainingBatch
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import Encoded
from rikugan.model.sites import Site


@dataclass(frozen=True)
class Cursor:
    epoch: int = 0
    buffer: int = 0
    dealt: int = 0
    """Batches taken from that buffer. Checkpoints have it under this name."""
    digest: str = ""
    """Of the epoch's inputs up to the end of that buffer."""
    cut: int | None = None
    """How many inputs stand for the corpus, if there was no time to read more."""


@dataclass(frozen=True)
class ActivationBuffer:
    values: TrainingBatch
    digest: str
    whole: bool
    """Whether it holds the entire corpus."""
    cut: int | None = None


class Buffers(Protocol):
    def __call__(self, skipped: int) -> Iterator[ActivationBuffer]:
        """An epoch's buffers after the first few. Each is valid until the next is asked for."""

    def digest(self, number: int) -> str:
        """Of one buffer, without running the model."""


class ShuffledBatch(NamedTuple):
    values: TrainingBatch
    order: Tensor
    """The rows of `values` that are still to come, of which the batch is the first."""
    cursor: Cursor

    def take(self, size: int) -> TrainingBatch:
        return self.values.rows(self.order[:size])


def shuffled_batches(buffers: Buffers, start: Cursor, batch: int, seed: int) -> Iterator[ShuffledBatch]:
    """Batch after batch, without end."""
    kept: ActivationBuffer | None = None
    for epoch in count(start.epoch):
        skipped, found = start.buffer * (epoch == start.epoch), False
        for number, filled in enumerate([kept] if kept else buffers(skipped), skipped):
            kept, found = filled if filled.whole else None, True
            here = Cursor(epoch, number, 0, filled.digest, filled.cut)
            resumed = (epoch, number) == (start.epoch, start.buffer) and start.dealt
            if resumed and replace(start, dealt=0) != here:
                raise _other_corpus()
            size = len(filled.values.x)
            dice = torch.Generator().manual_seed(_mixed(seed, epoch, number))
            order = torch.randperm(size, generator=dice).to(filled.values.x.device)
            for index in range(start.dealt if resumed else 0, max(1, size // batch)):
                yield ShuffledBatch(filled.values, order[index * batch :], replace(here, dealt=index + 1))
        if not found:
            nothing = "The corpus has no token to train on, once attention sinks and special tokens are left out."
            raise _other_corpus() if start.dealt else ArgumentError(nothing)


def require_same(buffers: Buffers, cursor: Cursor) -> None:
    """Refuse a corpus that is not the one which the cursor went through."""
    if buffers.digest(cursor.buffer) != cursor.digest:
        raise _other_corpus()


@dataclass(frozen=True)
class InMemory:
    """The `Buffers` of activations that the user brought."""

    values: TrainingBatch

    def __call__(self, skipped: int) -> Iterator[ActivationBuffer]:
        yield ActivationBuffer(self.values, self.digest(0), whole=True)

    def digest(self, number: int) -> str:
        x = self.values.x
        return hashlib.sha256(x[:: max(1, len(x) // 256)].float().cpu().numpy().tobytes()).hexdigest()[:24]


@dataclass(frozen=True)
class BufferFiller:
    """The `Buffers` of a corpus. They stay in the model's precision, on the device of the first site."""

    binding: Binding
    inputs: Inputs
    sites: Sequence[Site]
    capacity: int
    wanted: int
    """A buffer is full once it has so many tokens."""
    seed: int
    reserving: bool
    first: bool
    special: bool
    cancel: Cancel
    report: Callable[[int], bool]
    """Told how many tokens the buffer has. If it answers True, the corpus ends there."""
    cut: int | None

    def __call__(self, skipped: int) -> Iterator[ActivationBuffer]:
        feed, stores = _Feed(self, skipped), list[Tensor]()
        while not feed.ended:
            only = not (skipped or stores)
            size = self._fill(stores, feed)
            yield ActivationBuffer(
                TrainingBatch(*(store[:size] for store in stores)), feed.digest, only and feed.ended, feed.cut
            )

    def digest(self, number: int) -> str:
        return _Feed(self, number + 1).digest

    def _fill(self, stores: list[Tensor], feed: _Feed) -> int:
        binding, size = self.binding, 0

        def work(batch: Sequence[Encoded]) -> list[Tensor]:
            found, _ = capture.capture_ordinary(
                binding, batch, self.sites, self.cancel, first=self.first, special=self.special
            )
            return [require_finite(binding, site, found[site]) for site in self.sites]

        # The last input may overshoot what is wanted, by no more than its own length.
        room = min(self.capacity, self.wanted + max(binding.shape.context_length or 0, 2**17))
        for sides in planning.prompts_in_batches(
            binding, feed.take(), work, extra=capture.kept_bytes(binding, self.sites)
        ):
            stores[:] = stores or [sides[0].new_empty(room, rows.shape[1]) for rows in sides]
            for store, rows in zip(stores, sides, strict=True):
                store[size : size + len(rows)] = rows
            size += len(rows)
            if self.report(size):
                feed.end()
        return size


class _Feed:
    """An epoch's inputs, cut into buffers by their tokens alone."""

    def __init__(self, owner: BufferFiller, skipped: int) -> None:
        self._owner, self._hash = owner, hashlib.sha256()
        sized = (
            (prompt, self._size(prompt)) for prompt in owner.inputs.shuffled(owner.seed, reserving=owner.reserving)
        )
        self._rest = islice((pair for pair in sized if pair[1]), owner.cut)
        self._taken, self.cut = 0, owner.cut
        self._next = next(self._rest, None)
        for _ in range(skipped):
            for _ in self.take():
                stop_if_cancelled(owner.cancel)

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()[:24]

    @property
    def ended(self) -> bool:
        return self._next is None

    def end(self) -> None:
        if not self.ended:
            self._next, self.cut = None, self._taken

    def take(self) -> Iterator[Encoded]:
        owner, size = self._owner, 0
        while self._next is not None and size < owner.wanted:
            prompt, more = self._next
            if size + more > owner.capacity:
                if size:
                    return
                raise ArgumentError(f"buffer={owner.capacity} can't hold one input of {more} tokens. Raise it.")
            self._hash.update(str(prompt.ids).encode())
            for value in prompt.media.inputs.values() if prompt.media else ():
                self._hash.update(value.flatten()[::101].float().numpy().tobytes())
            size, self._taken, self._next = size + more, self._taken + 1, next(self._rest, None)
            yield prompt

    def _size(self, prompt: Encoded) -> int:
        owner = self._owner
        return int(
            capture.ordinary(owner.binding, [prompt], first=owner.first, special=owner.special, at=owner.sites).sum()
        )


def require_finite(binding: Binding, site: Site, rows: Tensor) -> Tensor:
    if not rows.isfinite().all():
        advice = " float16 overflows easily: try dtype='bfloat16' or 'float32'." * (binding.shape.dtype == "float16")
        raise NumericalError(f"{binding.shape.name} gives NaN or infinity at {site.name}.{advice}")
    return rows


def _mixed(seed: int, epoch: int, number: int) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed} {epoch} {number}".encode()).digest()[:7])


def _other_corpus() -> ArgumentError:
    return ArgumentError(
        "The checkpoint was trained on another corpus, so this one can't go on from it. "
        "Give the same corpus and window, or choose another file."
    )
