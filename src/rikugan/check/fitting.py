"""Finding a spec that passes the self-check: the layouts as they are, and then the best of them mended.

A mending names a trait that the layout lacked, or gives up sites that can't be proved. It is kept only if the check
then comes further.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rikugan.check.report import CheckRow
from rikugan.check.suite import CACHE_TEST, HEAD_TEST, first_failure
from rikugan.core.errors import UnsupportedModelError
from rikugan.core.memory import raise_if_out_of_memory
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.binding.tap import mentions_rotation
from rikugan.model.specs import layouts
from rikugan.model.specs.parts import LayoutError, find_parts
from rikugan.model.specs.spec import ModelSpec

_MOST_MENDED = 4
_CHECKED = 2
"""The progress of a spec whose parts were found and ran, and which then failed the first test."""
_MENDINGS: dict[str, Sequence[dict[str, Any]]] = {
    "parts sum to the residual": layouts.BY_DIFFERENCE,
    "pattern × V gives the kernel's output": (*layouts.GATES, layouts.NO_HEADS),
    "heads sum to the attention output": (layouts.NO_HEADS,),
    "V comes from the normed stream": (layouts.NO_VALUE_WEIGHTS,),
    "neurons sum to the MLP output": (layouts.NO_NEURONS,),
    "derived sites equal hooked ones": (layouts.FUSED_MLP,),
    CACHE_TEST: ({"needs_positions": True},),
}
"""By the test that failed."""
_OF_THE_LAYOUT = {*_MENDINGS, HEAD_TEST, "a real edit changes the logits"} - {CACHE_TEST}
"""The tests that a wrong path can fail. The others fail because of what the model does."""


@dataclass(frozen=True)
class Attempt:
    spec: ModelSpec
    binding: Binding | None = None
    """Only if it passed."""
    progress: int = 0
    reason: str = ""
    test: str | None = None
    spec_may_help: bool = True


def failure_of(row: CheckRow) -> str:
    measured = "" if row.error is None else f"error {row.error:.1e}, limit {row.tolerance:.0e}; "
    return f"It fails the test “{row.name}” ({measured}{row.detail[:200]})."


class Fitting:
    def __init__(self, model: Any, bound: Callable[[ModelSpec], Binding]) -> None:
        self._model, self._bound = model, bound

    def attempt(self, spec: ModelSpec) -> Attempt:
        progress = 0
        try:
            blocks = find_parts(self._model, spec).blocks
            if spec.attn_sum_norm and not any(block.attn_sum_norm for block in blocks):
                raise LayoutError(f"Its `attn_sum_norm` was not found in {blocks[0].whole.path}.")
            progress = 1
            binding = self._bound(spec)
        except UnsupportedModelError as error:
            of_layout = isinstance(error, LayoutError)
            return Attempt(spec, None, progress if of_layout else 1, str(error), spec_may_help=of_layout)
        except Exception as error:  # a wrong guess can break anywhere in someone else's forward
            raise_if_out_of_memory(error)
            return Attempt(spec, progress=progress, reason=f"A trial run failed: {error!r:.200}.")
        if (failed := first_failure(binding)) is None:
            return Attempt(spec, binding)
        passed, row = failed
        return Attempt(spec, None, _CHECKED + passed, failure_of(row), row.name, row.name in _OF_THE_LAYOUT)

    def only(self, given: Sequence[ModelSpec]) -> Attempt:
        """A user's own spec is never mended."""
        return self.attempt(given[0])

    def best(self, guesses: Iterable[ModelSpec]) -> Attempt:
        """The first that passes, or else the one that came furthest."""
        failures = []
        for spec in guesses:
            if (found := self.attempt(spec)).binding:
                return self._with_patterns(found)
            failures.append(found)
        failures.sort(key=lambda each: -each.progress)
        for each in failures[:_MOST_MENDED]:
            if (found := self._mended(each)).binding:
                return self._with_patterns(found)
            failures.append(found)
        return max(failures, key=lambda each: each.progress)

    def _mended(self, failed: Attempt) -> Attempt:
        for changes in _MENDINGS.get(failed.test or "", ()):
            found = self.attempt(replace(failed.spec, **changes))
            if found.binding or found.progress > failed.progress:
                return self._mended(found)
        return failed

    def _with_patterns(self, passed: Attempt) -> Attempt:
        """Attention that goes round transformers' interface may still be of the plain kind."""
        assert passed.binding is not None
        parts, layers = passed.binding.parts, passed.binding.shape.layers
        plain = all(block.o_proj and not block.linear for block in parts.blocks)
        if not plain or any(sites.PATTERN in layer.paths for layer in layers):
            return passed
        guesses = () if mentions_rotation(parts.attention_modules) else layouts.SPELLED_OUT
        attempts = (self.attempt(replace(passed.spec, **changes)) for changes in guesses)
        return next((found for found in attempts if found.binding), passed)
