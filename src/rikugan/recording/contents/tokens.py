"""A recording's tokens and text, and how its positions and frames are counted."""

from __future__ import annotations

from abc import ABC, abstractmethod

from rikugan.core import positions as selection
from rikugan.core.edit import Edit
from rikugan.core.errors import (
    index_in,
)
from rikugan.core.positions import PositionsLike
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.labels import Vocabulary
from rikugan.model.inputs.media import TokenLayout
from rikugan.model.shape import ModelShape
from rikugan.recording.recipe import Recipe, StopReason
from rikugan.recording.summary import Summary


class RecordedTokens(ABC):
    shape: ModelShape
    recipe: Recipe
    _summary: Summary

    @abstractmethod
    def _bound(self, needed_for: str) -> Binding: ...

    @property
    def token_ids(self) -> list[int]:
        """Prompt and continuation. The last sampled token has no column, since it was never fed."""
        return list(self.recipe.token_ids)

    @property
    def tokens(self) -> list[str]:
        """A display label for each of `token_ids`."""
        if self._summary.tokens is None:
            self._summary.tokens = self._bound("labels").labels(self.recipe.token_ids, self.recipe.media)
        return list(self._summary.tokens)

    @property
    def text(self) -> str:
        """Prompt and continuation."""
        if self._summary.text is None:
            visual = set(self.layout.visual)  # a run of image tokens reads as one
            ids = [token for at, token in enumerate(self.recipe.token_ids) if not {at, at - 1} <= visual]
            self._summary.text = self.vocabulary.text(ids)
        return self._summary.text

    @property
    def continuation(self) -> str:
        """Only what the model added."""
        if self._summary.continuation is None:
            added = self.recipe.token_ids[self.prompt_length :]
            begins = self.prompt_length == self.source_length + 1 and self.shape.stacks is not None
            self._summary.continuation = self.vocabulary.text(added, continues=not begins)
        return self._summary.continuation

    @property
    def vocabulary(self) -> Vocabulary:
        return self._bound("text").vocabulary

    @property
    def layout(self) -> TokenLayout:
        """Which positions are an image's, and the pixels behind each."""
        return TokenLayout(()) if self.recipe.media is None else self.recipe.media.layout

    @property
    def patches(self) -> TokenLayout:
        """The same for the positions of the sites under "vision.", which are the tower's patches."""
        return self.shape.patches(self.recipe.media).layout

    @property
    def prompt_length(self) -> int:
        """How many of the tokens were given. The model wrote the rest."""
        return self.recipe.prompt_length

    @property
    def answer_position(self) -> int:
        """Where the output is read by default: the last position fed, the first mask, or 0 for a pooled head."""
        return self.shape.answer_position(self.recipe.token_ids[: self.n_positions], self.recipe.spans)

    @property
    def source_length(self) -> int:
        """How many of the tokens an encoder-decoder's encoder read. The rest are its decoder's. Otherwise 0."""
        return self.shape.source_length(self.recipe.token_ids)

    @property
    def n_positions(self) -> int:
        """How many positions were fed to the model."""
        return self.recipe.n_positions

    @property
    def n_frames(self) -> int:
        """One for the prompt, and one for each token that was fed after it."""
        return self.n_positions - self.prompt_length + 1

    @property
    def edits(self) -> list[Edit]:
        """Those in force, with absolute positions."""
        return list(self.recipe.edits)

    @property
    def repeatable(self) -> bool:
        """False if an edit was a Python function, which a saved recipe can't hold."""
        return all(edit.repeatable for edit in self.recipe.edits)

    @property
    def stop_reason(self) -> StopReason | None:
        """Why a generation ended. None for a run, and while it goes on."""
        return self.recipe.stop_reason

    def frame_position(self, frame: int) -> int:
        """Find the last position of a frame.

        Args:
            frame: 0 is the end of the prompt. Negative ones count from the last.

        Returns:
            The position.

        Example:
            >>> rec.predictions(rec.frame_position(0))
        """
        return self.prompt_length - 1 + index_in(frame, self.n_frames, "frame", negative=True)

    def positions(self, positions: PositionsLike) -> list[int]:
        """List the positions that a selection stands for.

        Args:
            positions: An index, a list, a slice, a span's name, "text", "visual" or "last". None is all. Negative ones
                count from the last position fed.

        Returns:
            The positions, counted from 0.

        Example:
            >>> rec.positions("last")
        """
        chosen = selection.selector(positions, "positions")
        return selection.within(selection.resolve(chosen, self.n_positions, self.recipe.spans), self.n_positions)
