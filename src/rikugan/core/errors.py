"""Every error that a user can cause. Each message says what was found and what to do."""

from __future__ import annotations

import difflib
import math
import operator
import reprlib
from collections.abc import Iterable
from numbers import Real
from typing import Any, Literal, NamedTuple

LARGEST = 10**12
"""Of a count or a setting that has no limit of its own."""
_MOST_BITS = 128  # NumPy's own seeds have so many


RemedyAction = Literal["rebuild_index", "fit_lens", "load_model", "new_chat"]


class Remedy(NamedTuple):
    """Something that mends the cause, as data, so that the page can offer it on a button."""

    action: RemedyAction
    subject: str = ""
    """The kind of lens, or the model's name."""


class Advice(str):
    """Text for Python and the command line, which carries the wording for someone who has only the page.

    Join it to its cause with `+`, which keeps both wordings. An f-string keeps only the first.

    Example:
        >>> message = "The mean needs text." + Advice(" Pass reference=.", page=" Ablate to zero instead.")
        >>> for_page(message)
        'The mean needs text. Ablate to zero instead.'
    """

    page: str
    remedy: Remedy | None

    def __new__(cls, text: str, page: str = "", remedy: Remedy | None = None) -> Advice:
        made = super().__new__(cls, text)
        made.page, made.remedy = page, remedy
        return made

    def __add__(self, other: str) -> Advice:
        return Advice(str.__add__(self, other), self.page + for_page(other), self.remedy or remedy_of(other))

    def __radd__(self, other: str) -> Advice:
        return Advice(str.__add__(other, self), for_page(other) + self.page, remedy_of(other) or self.remedy)


def text_of(error: BaseException) -> str:
    """As `str(error)`, but it keeps any `Advice`. Use it to put an error's message inside another's."""
    return error.args[0] if len(error.args) == 1 and isinstance(error.args[0], Advice) else str(error)


def for_page(message: str | BaseException) -> str:
    """The wording of a message or an error for the page."""
    text = message if isinstance(message, str) else text_of(message)
    return text.page if isinstance(text, Advice) else text


def remedy_of(message: str | BaseException) -> Remedy | None:
    text = message if isinstance(message, str) else text_of(message)
    return text.remedy if isinstance(text, Advice) else None


def option_name(name: str) -> Advice:
    """An option in a message: `top_k=` in Python, and “top k” in the page, whose forms label it so."""
    return Advice(f"{name}=", page=f"“{name.replace('_', ' ')}”")


class RikuganError(Exception):
    """The base of all errors that Rikugan raises on purpose."""


class ModelLoadError(RikuganError):
    """The checkpoint could not be found, fetched or read."""


class UnsupportedModelError(RikuganError):
    """The model loads, but its sites can't be proved to mean what their names say."""


class PromptError(RikuganError, ValueError):
    """The input can't be turned into tokens that the model accepts."""

    def __init__(self, message: str, *, too_long: bool = False) -> None:
        """`too_long` adds the advice to shorten it. `cause` is the message without that."""
        super().__init__(message + " Shorten it." if too_long else message)
        self.too_long, self.cause = too_long, message


class ArgumentError(RikuganError, ValueError):
    """An index or a setting is out of range, or of the wrong kind."""


class AlignmentError(ArgumentError):
    """Two prompts' positions can't be matched."""


class OtherModelError(ArgumentError):
    """Something that one model made was given to another, or to the same one after it has changed."""


class SiteError(RikuganError, LookupError):
    """The model has no such site, or the recording doesn't hold it."""


class EditError(RikuganError, ValueError):
    """An edit doesn't fit its site, or never fired.

    When a generation ended before the edit was reached, `recording` holds what it produced.
    """

    recording: Any = None


class DetachedError(RikuganError):
    """The request needs weights, and the recording has no model."""


class FileError(RikuganError):
    """A file is missing, damaged, too new, or can't be written."""


class ColumnError(FileError):
    """A file can be read, but not what its columns mean. `cause` is the message without the advice on arguments."""

    def __init__(self, cause: str, advice: str = "") -> None:
        super().__init__(cause + " " + advice if advice else cause)
        self.cause = cause


class MemoryBudgetError(RikuganError):
    """The work was sized before it started and would not fit, or ran out of memory even with a batch of one."""


class NumericalError(RikuganError):
    """The model produced NaN or infinity, so no token can be chosen."""


class CancelledError(RikuganError):
    """The work was cancelled before it had anything to keep."""


class ServerError(RikuganError):
    """The server can't start."""


class ClusterError(RikuganError):
    """A cluster can't be reached or was lost, or the job can't be sent to one."""


class RikuganWarning(UserWarning):
    """The result is right, but not all that was asked for."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence naming the nearest known word, with a leading space; empty when none is near."""
    near = difflib.get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f" Did you mean {near[0]!r}?" if near else ""


def whole_number(value: Any, what: str, error: type[RikuganError] = ArgumentError) -> int:
    """`value` as an int. Floats and booleans are refused rather than rounded."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise error(f"{what} must be a whole number, but it is {reprlib.repr(value)}.")
    if number.bit_length() > _MOST_BITS:
        raise error(f"{what} is too large: the limit of any whole number is 2^{_MOST_BITS}.")
    return number


def require_known(options: Iterable[str], known: Iterable[str], advice: str = "") -> None:
    """For `**options`, where Python itself would let any name through."""
    known = sorted(known)
    for name in (name for name in options if name not in known):
        raise ArgumentError(f"There is no option {name}= here.{did_you_mean(name, known)} There are {known}.{advice}")


def at_least(value: Any, least: int, what: str, most: int = LARGEST) -> int:
    if (number := whole_number(value, what)) < least:
        raise ArgumentError(f"{what} is {number}, but it must be at least {least}.")
    if number > most:
        raise ArgumentError(f"{what} is {number:,}, but the limit is {most:,}.")
    return number


def _is_finite(value: Any) -> bool:
    return isinstance(value, int) or math.isfinite(value)  # an int may be too large to become a float


def finite_number(value: Any, what: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not _is_finite(value):
        raise ArgumentError(f"{what} must be a finite number, but it is {reprlib.repr(value)}.")
    if abs(value if isinstance(value, int) else float(value)) > LARGEST:
        raise ArgumentError(f"{what} is too large: the limit is {LARGEST:,}, either side of zero.")
    return float(value)


def index_in(value: Any, size: int, what: str, *, negative: bool = False) -> int:
    """`value` as an index into `size` things. With `negative`, −1 is the last."""
    index = whole_number(value, f"The {what}")
    if not (-size if negative else 0) <= index < size:
        raise ArgumentError(f"There is no {what} {index}. Choose one from 0 to {size - 1}.")
    return index % size
