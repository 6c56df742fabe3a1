"""Sums over a corpus, and the record of what was read: no score exists without one."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rikugan.core.errors import ArgumentError, NumericalError, RikuganWarning
from rikugan.core.progress import Progress, Report
from rikugan.core.results.result import ProbeResult
from rikugan.data.corpus import as_corpus, text_by_text
from rikugan.data.overlap import WindowEndings
from rikugan.data.sampled import SampledCorpus
from rikugan.engine.provenance import provenance
from rikugan.jobs.checkpoints import CorpusCursor
from rikugan.jobs.executor import Executor, Shard, TaskContext
from rikugan.methods.descriptions.pruning import described_pruning

WINDOW = 256
SAMPLED_WINDOWS = 4
Sums = dict[str, Tensor]
Work = Callable[[TaskContext, Sequence[int]], Sums]
"""Of one window."""
_EVIDENCE = ("model", "corpus", "corpus_digest", "n_tokens", "caveat")


@dataclass(frozen=True, eq=False, repr=False)
class Measured(ProbeResult):
    def __post_init__(self) -> None:
        if lacking := [name for name in _EVIDENCE if not self.metadata.get(name)]:
            raise ArgumentError(f"A pruning score needs the measurement behind it, and this has no {lacking[0]}.")
        super().__post_init__()


class CorpusPasses:
    """A corpus, read as often as a method needs."""

    def __init__(self, executor: Executor, corpus: Any, report: Report) -> None:
        self.binding, self.cancel, self._executor, self._report = executor.binding, executor.cancel, executor, report
        self._sampled = corpus is None or isinstance(corpus, SampledCorpus)
        if corpus is None:
            corpus = SampledCorpus(SAMPLED_WINDOWS, cancel=self.cancel)
            warnings.warn(f"No corpus was given, so this uses {corpus.description}.", RikuganWarning, stacklevel=4)
        self.corpus = as_corpus(corpus) if self.binding.traits.gives_words else text_by_text(as_corpus(corpus))
        self.facts: dict[str, Any] = {"corpus": self.corpus.description, "self_sampled": self._sampled}
        self._windows, self._endings = set[str](), WindowEndings(self.binding)
        self._count = self.corpus.count(self.binding, WINDOW, least=2)

    def total(
        self, work: Work, step: int = 0, steps: int = 1, detail: str = "", terms: Callable[[Sums], Sums] = dict
    ) -> Sums:
        """The sum over windows, as the `step`-th of `steps` passes. A window of one token predicts nothing.

        `terms` makes what is added from what `work` gave. It runs in this process, so its tensors may be on a device.
        """

        def added(ours: Sums, theirs: Sums) -> Sums:
            for name, value in terms(theirs).items():
                ours[name] = ours[name].add_(value) if name in ours else value.double()
            return ours

        self._endings = WindowEndings(self.binding)
        usable = (self._noted(window) for window in self.corpus.windows(self.binding, WINDOW) if len(window) > 1)
        sums, cursor = Sums(), CorpusCursor()
        for sums, cursor in self._executor.map_reduce(usable, partial(_counted, work), added, Sums(), CorpusCursor()):  # noqa: B007
            count = self._count or 0
            self._report(Progress(step * count + cursor.shards, steps * count or None, detail))
        if not sums:
            raise ArgumentError("Every text of this corpus is a single token, so there is nothing to predict.")
        if any(value.isnan().any() for value in sums.values()):
            raise NumericalError(
                f"The model gives NaN on this corpus in {self.binding.shape.dtype}. Load it in float32."
            )
        self.facts |= {"corpus_digest": cursor.digest, "n_windows": cursor.shards, "n_tokens": int(sums["tokens"])}
        if not self.binding.traits.gives_words:
            self.facts["n_texts"] = cursor.shards
        return sums

    def _noted(self, window: Sequence[int]) -> Sequence[int]:
        self._windows.add(window_digest(window))
        self._endings.add(window)
        return window

    @property
    def digests(self) -> list[str]:
        """Of the windows read so far, in an order that has nothing to do with the text's."""
        return sorted(self._windows)

    def step(self, name: str) -> dict[str, Any]:
        """For a plan's history, from which an evaluation tells whether its text is held out."""
        return {"step": name, **self.facts, "windows": self.digests, "endings": self._endings.digests}

    def result(self, method: str, caveat: str, tensors: Sums, layers: Sequence[str] = (), **more: Any) -> Measured:
        """Tensors are by layer, or single numbers."""
        easier = " The text is the model's own, which it finds easier than real text." * self._sampled
        if self.binding.stacks is not None:
            easier = " Where a document gives no output, the model's own stands in, so go by the KL."
        metadata = provenance(self.binding, f"prune.{method}", []) | self.facts | {"caveat": caveat + easier} | more
        result = Measured(
            {name: tensor.float() for name, tensor in tensors.items()},
            {name: ("layer",) * tensor.ndim for name, tensor in tensors.items()},
            {"layer": list(layers)} if layers else {},
            metadata,
        )
        return described_pruning(result)


def window_digest(ids: Sequence[int]) -> str:
    return CorpusCursor().with_window(ids).digest


def _counted(work: Work, worker: TaskContext, shard: Shard) -> Sums:
    (ids,) = shard.windows
    found = {name: value.cpu() for name, value in work(worker, ids).items()}
    return found | {"tokens": torch.tensor(len(ids)), "windows": torch.tensor(1)}
