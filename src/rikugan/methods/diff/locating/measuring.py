"""A metric on some prompts, for the base, the tuned model and mixtures of them.

A mixture's pass starts at its first reverted block: the blocks before it give what they gave in the tuned model.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from rikugan.core.errors import NumericalError, RikuganError
from rikugan.core.memory import raise_if_out_of_memory
from rikugan.core.metrics import Term, divergence
from rikugan.core.progress import Progress, Report
from rikugan.engine import planning, scoring
from rikugan.engine.capture import capture
from rikugan.engine.forward import FINAL
from rikugan.engine.runs import Cancel
from rikugan.methods.diff.locating.mixture import DiffPart, WeightMixture
from rikugan.model.binding.alone import forward_replaced
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import Encoded

_STEPS = 4
"""Along the path of integrated gradients."""


def _from_the_base(logits: Tensor, base: Tensor | None) -> Tensor:
    assert base is not None
    return divergence(logits.log_softmax(-1), base.to(logits).log_softmax(-1)).sum(-1)


DISAGREEMENT = Term(_from_the_base, needs_reference=True)
"""KL(run ‖ base) of the next token, as in a scan."""


class ScoredPrompt(NamedTuple):
    prompt: Encoded
    terms: Sequence[Term]


class Reverted(NamedTuple):
    gap: Tensor
    """[prompt]: the tuned model's score less the base's."""
    removed: Tensor
    """[prompt, patch]: the tuned model's score less the mixture's."""

    @property
    def shares(self) -> Tensor:
        return (self.removed.sum(0) / self.gap.sum()).nan_to_num(0, 0, 0)


class _Row(NamedTuple):
    number: int
    fed: Encoded
    term: Term


class MixtureRuns:
    def __init__(self, mixture: WeightMixture, report: Report, cancel: Cancel) -> None:
        self._mixture, self._report, self._cancel = mixture, report, cancel
        self._binding, self._base = mixture.binding, mixture.pair.base
        self._resumes: bool | None = False if self._binding.shape.lenders else None

    def reverted(self, prompts: Sequence[ScoredPrompt], patches: Sequence[Sequence[DiffPart]], detail: str) -> Reverted:
        done, total = 0, sum(len(each.terms) for each in prompts)

        def work(rows: Sequence[_Row]) -> Tensor:
            with self._base.using():
                reference, outputs = self._logits(self._base, rows), dict[int, Any]()
                with self._noting(outputs):
                    tuned = self._logits(self._binding, rows)
                self._try_resuming(rows, outputs, tuned)
                found = [_scores(rows, logits, reference) for logits in (reference, tuned)]
            for n, patch in enumerate(patches):
                self._report(Progress(done + len(rows) * n / len(patches), total, detail))
                first = self._mixture.first_layer(patch) if self._resumes else 0
                with self._base.using(), self._mixture.reverting(patch), self._resuming(outputs, first):
                    found.append(_scores(rows, self._logits(self._binding, rows), reference) if patch else found[1])
            return torch.stack([each.to(found[1]) for each in found], 1).cpu()

        scores = torch.zeros(len(prompts), 2 + len(patches), dtype=torch.float64)
        for rows, found in self._in_batches(prompts, work, graph=False):
            scores.index_add_(0, torch.tensor([row.number for row in rows]), found.double())
            done += len(rows)
        if not scores.isfinite().all():
            raise NumericalError("The metric isn't finite on these prompts. Load both models in bfloat16 or float32.")
        return Reverted(scores[:, 1] - scores[:, 0], scores[:, 1:2] - scores[:, 2:])

    def attributed(self, prompts: Sequence[ScoredPrompt], directions: Sequence[DiffPart]) -> Tensor:
        """[direction]: each one's part in what reverting them all removes, by integrated gradients."""

        def work(rows: Sequence[_Row]) -> Tensor:
            with self._base.using():
                reference, total = self._logits(self._base, rows), torch.zeros(len(directions))
            for step in range(_STEPS):
                self._report(Progress(step, _STEPS, "ranking directions"))
                with self._binding.using(grad=True):
                    shares = torch.full((len(directions),), (step + 0.5) / _STEPS, requires_grad=True)
                    with self._mixture.reverting(directions, shares):
                        score = _scores(rows, self._logits(self._binding, rows, grad=True), reference).sum()
                    if score.requires_grad:
                        total -= torch.autograd.grad(score, shares, materialize_grads=True)[0] / _STEPS
            return total

        return torch.stack([found for _, found in self._in_batches(prompts, work, graph=True)]).sum(0)

    def _in_batches(
        self, prompts: Sequence[ScoredPrompt], work: Any, *, graph: bool
    ) -> Iterator[tuple[Sequence[_Row], Tensor]]:
        binding, shape = self._binding, self._binding.shape
        terms = ((n, each.prompt, term) for n, each in enumerate(prompts) for term in each.terms)
        rows = [_Row(n, scoring.extended(binding, prompt, term), term) for n, prompt, term in terms]
        rows.sort(key=lambda row: len(row.fed.ids))
        share = 2 * max(len(scoring.rows_of(binding, row.fed, row.term)) / len(row.fed.ids) for row in rows)
        extra = shape.n_layers * shape.d_stream * binding.dtype.itemsize
        return planning.in_batches(
            binding, rows, lambda row: row.fed, lambda x: (x, work(x)), graph=graph, logits=share, extra=extra
        )

    def _logits(self, binding: Binding, rows: Sequence[_Row], *, grad: bool = False) -> Sequence[Tensor]:
        read, fed = [scoring.rows_of(binding, row.fed, row.term) for row in rows], [row.fed for row in rows]
        with binding.using(grad=grad):
            found = capture(binding, fed, [FINAL], positions=read, differentiate=[FINAL] * grad, cancel=self._cancel)
            return binding.outputs_of_each(found.values[FINAL].split([*map(len, read)]))

    @contextmanager
    def _noting(self, outputs: dict[int, Any]) -> Iterator[None]:
        def note(layer: int, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
            outputs[layer] = _copied(found := forward(*args, **kwargs))
            return found

        with ExitStack() as stack:
            for layer, module in enumerate(block.whole.module for block in self._binding.parts.blocks):
                stack.enter_context(forward_replaced(module, partial(note, layer, module.forward)))
            yield

    @contextmanager
    def _resuming(self, outputs: dict[int, Any], first: int) -> Iterator[None]:
        with ExitStack() as stack:
            for layer, block in enumerate(self._binding.parts.blocks[:first]):
                stack.enter_context(
                    forward_replaced(block.whole.module, lambda *_, _n=layer, **__: _copied(outputs[_n]))
                )
            yield

    def _try_resuming(self, rows: Sequence[_Row], outputs: dict[int, Any], expected: Sequence[Tensor]) -> None:
        """Once. Where blocks hand each other more than their outputs, every pass is whole."""
        if self._resumes is not None:
            return
        last = self._binding.shape.n_layers - 1
        try:
            for first in {min(1, last), last // 2, last}:
                with self._resuming(outputs, first):
                    found = self._logits(self._binding, rows)
                if not all(torch.allclose(x, y, 1e-4, 1e-4) for x, y in zip(found, expected, strict=True)):
                    self._resumes = False
                    return
            self._resumes = True
        except RikuganError:
            raise
        except Exception as error:  # a block may miss in any way what a skipped one leaves behind
            raise_if_out_of_memory(error)
            self._resumes = False


def _copied(values: Any) -> Any:
    return tree_map_only(Tensor, Tensor.clone, values)


def _scores(rows: Sequence[_Row], logits: Sequence[Tensor], reference: Sequence[Tensor]) -> Tensor:
    each = zip(rows, logits, reference, strict=True)
    return torch.cat([row.term.score(own[None], base).to(own) for row, own, base in each])
