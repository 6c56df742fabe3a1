"""Going on from a recording, or feeding it again, under other edits."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rikugan.core.errors import whole_number
from rikugan.engine import runs
from rikugan.engine.calls.arguments import RunnerBase
from rikugan.engine.runs import Cancel, Edits
from rikugan.model.inputs.prompts import TURN
from rikugan.recording.recipe import Sampling
from rikugan.recording.recording import Recording

_BRANCH_TOKENS = 20


class BranchCalls(RunnerBase):
    def branch(
        self,
        rec: Recording,
        at: int | None = None,
        edits: Edits = None,
        max_tokens: int | None = None,
        *,
        temperature: float | None = None,
        seed: int | None = None,
        stop_at_eos: bool | None = None,
        cancel: Cancel = None,
    ) -> Recording:
        """Keep the start of a recording and generate on from there, with more edits.

        It shares the parent's memory, and computes only from the first position that is newly edited.

        Args:
            rec: The parent: a recording of this model.
            at: How many tokens to keep. By default the prompt.
            edits: Applied after the parent's own. Negative positions count from `at`.
            max_tokens: How many tokens to add at most. By default, enough to reach the parent's limit.
            temperature: For sampling. By default the parent's.
            seed: For sampling. By default the parent's.
            stop_at_eos: Whether to stop at the end of the text or turn. By default as the parent did.
            cancel: A `threading.Event` that stops the work once it is set.

        Returns:
            A new recording. The parent is unchanged.

        Raises:
            OtherModelError: Another model made `rec`, or this one has changed since.

        Example:
            >>> rec = p.generate("The Eiffel Tower is in", max_tokens=5)
            >>> p.branch(rec, edits=rk.Edit.zero("blocks.9.attn.hook_z", heads=[9])).continuation
        """
        steps = self.stream_branch(
            rec, at, edits, max_tokens, temperature=temperature, seed=seed, stop_at_eos=stop_at_eos, cancel=cancel
        )
        return runs.last(steps)

    def stream_branch(
        self,
        rec: Recording,
        at: int | None = None,
        edits: Edits | runs.Growing = None,
        max_tokens: int | None = None,
        *,
        temperature: float | None = None,
        seed: int | None = None,
        stop_at_eos: bool | None = None,
        cancel: Cancel = None,
    ) -> Iterator[Recording]:
        """`branch`, token by token.

        Args:
            rec: The parent: a recording of this model.
            at: How many tokens to keep. By default the prompt.
            edits: Applied after the parent's own. Negative positions count from `at`.
            max_tokens: How many tokens to add at most. By default, enough to reach the parent's limit.
            temperature: For sampling. By default the parent's.
            seed: For sampling. By default the parent's.
            stop_at_eos: Whether to stop at the end of the text or turn. By default as the parent did.
            cancel: A `threading.Event` that stops the work once it is set.

        Returns:
            An iterator of the branch as it stands after each new token.

        Example:
            >>> for branch in p.stream_branch(rec, edits=rk.Edit.skip(3), max_tokens=3):
            ...     print(branch.tokens[-1])
        """
        self._require_own(rec)
        at = rec.prompt_length if at is None else whole_number(at, "at")
        eos = self._end_ids(chat=TURN in rec.recipe.spans or rec.recipe.media is not None)
        inherited = rec.recipe.sampling or Sampling(_BRANCH_TOKENS, stop_ids=tuple(sorted(eos)))
        if max_tokens is None and rec.recipe.sampling:
            remaining = rec.prompt_length + inherited.max_tokens - at
            max_tokens = remaining if remaining > 0 else _BRANCH_TOKENS
        stops = set(inherited.stop_ids)
        stops = stops if stop_at_eos is None else stops | eos if stop_at_eos else stops - eos
        given: dict[str, Any] = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
        changes = {name: value for name, value in given.items() if value is not None}
        sampling = replace(inherited, stop_ids=tuple(sorted(stops)), **changes)
        return runs.branch(self.binding, rec, at, sampling, edits, cancel)

    def rerun(self, rec: Recording, edits: Edits = None, *, cancel: Cancel = None) -> Recording:
        """Feed a recording's tokens again under other edits, so that the two compare at every position.

        Args:
            rec: A recording of this model.
            edits: They take the place of the recording's own.
            cancel: A `threading.Event` that stops the work once it is set.

        Returns:
            A recording with the same tokens and frames.

        Raises:
            OtherModelError: Another model made `rec`, or this one has changed since.

        Example:
            >>> change = p.rerun(rec, rk.Edit.skip(3)).logits(-1) - rec.logits(-1)
        """
        self._require_own(rec)
        return runs.rerun(self.binding, rec.recipe, edits, rec, cancel)
