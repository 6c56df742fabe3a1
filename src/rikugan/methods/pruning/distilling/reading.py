"""A budget of tokens, read from a corpus and dealt into a held-out part and the steps of one pass."""

from __future__ import annotations

import math
import random
import warnings
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any

from rikugan.core.errors import ArgumentError, RikuganWarning
from rikugan.core.progress import Progress, Report, stop_if_cancelled
from rikugan.data.corpus import Corpus
from rikugan.data.overlap import WindowEndings
from rikugan.data.sampled import SampledCorpus
from rikugan.engine.runs import Cancel
from rikugan.jobs.checkpoints import CorpusCursor
from rikugan.methods.pruning.measuring import WINDOW, window_digest
from rikugan.methods.pruning.plan import PrunePlan
from rikugan.model.binding.binding import Binding

TOKENS = 100_000
TOKENS_A_STEP = 256
"""With the usual budget. A larger one has both longer steps and more of them. A step is a window at least."""
_HELD_OUT_TOKENS = 1024
Windows = Sequence[Sequence[int]]


@dataclass(frozen=True)
class DealtText:
    steps: Sequence[Windows]
    held_out: Windows
    facts: dict[str, Any]
    """Of all that was read, as a plan's history has them."""
    notices: Sequence[str]

    def trained(self, n_steps: int) -> int:
        """The tokens of so many steps."""
        return sum(len(window) for step in self.steps[:n_steps] for window in step)


def deal(
    binding: Binding, plan: PrunePlan, corpus: Corpus, tokens: int, seed: int, report: Report, cancel: Cancel
) -> DealtText:
    """No window is trained on twice, and the held-out ones are, if possible, none that made the plan."""
    windows, cursor, notices = _read(binding, corpus, tokens, report, cancel)
    total, made_on = sum(map(len, windows.values())), plan.windows_read
    mixed = random.Random(seed).sample(list(windows), len(windows))
    wanted, held = min(total // 8, max(_HELD_OUT_TOKENS, total // 100)), dict[str, Sequence[int]]()
    for digest in sorted(mixed, key=made_on.__contains__)[:-1]:
        held[digest] = windows[digest]
        if (wanted := wanted - len(windows[digest])) <= 0:
            break
    trained = [windows[digest] for digest in mixed if digest not in held]
    size = max(round(TOKENS_A_STEP * math.sqrt(total / TOKENS)), *map(len, trained))
    placed = zip(accumulate(map(len, trained), initial=0), trained, strict=False)
    steps = [[window for _, window in step] for _, step in groupby(placed, lambda pair: pair[0] // size)]
    facts = {"corpus": corpus.description, "self_sampled": isinstance(corpus, SampledCorpus)}
    counts = {"corpus_digest": cursor.digest, "n_windows": len(windows), "n_tokens": total, "windows": sorted(windows)}
    endings = WindowEndings(binding)
    for window in windows.values():
        endings.add(window)
    return DealtText(steps, list(held.values()), facts | counts | {"endings": endings.digests}, notices)


def _read(
    binding: Binding, corpus: Corpus, tokens: int, report: Report, cancel: Cancel
) -> tuple[dict[str, Sequence[int]], CorpusCursor, list[str]]:
    """The different windows that fit in the budget, by digest."""
    windows, cursor, total, longest = dict[str, Sequence[int]](), CorpusCursor(), 0, 0
    for window in corpus.windows(binding, WINDOW):
        stop_if_cancelled(cancel)
        longest = max(longest, len(window))
        if total + len(window) > tokens:
            break
        if len(window) > 1 and (digest := window_digest(window)) not in windows:
            windows[digest], cursor, total = array("i", window), cursor.with_window(window), total + len(window)
            report(Progress(0, None, f"read {total:,} tokens"))
    if len(windows) < 2:
        raise ArgumentError(
            f"Distilling takes two different windows at least, since one is held out, and {tokens:,} tokens of "
            f"{corpus.description} give {len(windows)}. Give more tokens, more text or a shorter window."
        )
    if total + longest > tokens:
        return windows, cursor, []
    short = f"The budget is {tokens:,} tokens, but {corpus.description} gives only {total:,}. They are read once."
    warnings.warn(short, RikuganWarning, stacklevel=6)
    return windows, cursor, [short]
