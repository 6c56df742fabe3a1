"""Whether a text is one that was read before, also if it is now cut into other windows.

Of each window that is read, only a digest of its last words is kept. The later text is searched for those at every
token, and each that is found stands for a window. A phrase that many texts share so counts only once.
"""

from __future__ import annotations

from array import array
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import xxhash

from rikugan.engine.capture import special_ids
from rikugan.model.binding.binding import Binding

_PHRASE_TOKENS = 16
_LEAST_SHARE = 0.1


class _LastPhrase:
    """It runs on from one window into the next, and passes over the tokens that open and close them."""

    def __init__(self, binding: Binding) -> None:
        self._special, self._tokens = special_ids(binding), deque[int](maxlen=_PHRASE_TOKENS)

    def after(self, tokens: Iterable[int]) -> str | None:
        self._tokens.extend(token for token in tokens if token not in self._special)
        return xxhash.xxh3_64_hexdigest(array("q", self._tokens)) if len(self._tokens) == _PHRASE_TOKENS else None


class WindowEndings:
    """Give it the windows in their text's order."""

    def __init__(self, binding: Binding) -> None:
        self._phrase, self._found = _LastPhrase(binding), set[str]()

    def add(self, window: Sequence[int]) -> None:
        self._found.update(filter(None, [self._phrase.after(window)]))

    @property
    def digests(self) -> list[str]:
        return sorted(self._found)


class TextOverlap:
    """Each of the `readings` has "n_tokens", "n_windows" and their "endings". Without those it counts for nothing."""

    def __init__(self, binding: Binding, readings: Iterable[Mapping[str, Any]]) -> None:
        self._sizes = {x: each["n_tokens"] / each["n_windows"] for each in readings for x in each.get("endings", ())}
        self._phrase, self._shared, self._total = _LastPhrase(binding), 0.0, 0

    def add(self, window: Sequence[int]) -> None:
        self._total += len(window)
        self._shared += sum(self._sizes.pop(self._phrase.after([token]), 0) for token in window)

    @property
    def found(self) -> bool:
        """Whether about a tenth of the text so far, or more, was read before."""
        return self._shared > _LEAST_SHARE * self._total
