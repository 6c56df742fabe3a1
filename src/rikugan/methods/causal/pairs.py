"""A clean prompt, a corrupt one and their answers; and files of them."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from rikugan.core.errors import FileError, PromptError, RikuganWarning
from rikugan.core.files import PathLike
from rikugan.core.metrics import Answer, LogitDiff, LogProb, Metric
from rikugan.jobs import records
from rikugan.model.prompts import Input, Prompt

MOST_PAIRS = 100_000
_COLUMNS = {
    "clean": ("clean", "clean_prompt"),
    "corrupt": ("corrupt", "corrupted", "corrupt_prompt", "corrupted_prompt"),
    "answer": ("answer", "correct", "correct_answer", "clean_answer"),
    "wrong": ("wrong", "incorrect", "wrong_answer", "incorrect_answer", "corrupt_answer"),
}
_ADVICE = "The columns are clean, corrupt, answer and wrong."


@dataclass(frozen=True)
class Pair:
    """`answer` is what should follow `clean`, and `wrong` what it is set against, after either prompt."""

    clean: Input
    corrupt: Input
    answer: Answer | None = None
    wrong: Answer | None = None
    place: str | None = field(default=None, compare=False, repr=False)
    """Where it was read, for messages."""

    @property
    def metric(self) -> Metric | None:
        if self.answer is None:
            return None
        return LogProb(self.answer) if self.wrong is None else LogitDiff(self.answer, self.wrong)


def read_pairs(path: PathLike, *, encoding: str | None = None) -> list[Pair]:
    """From CSV or JSON Lines with the fields clean, corrupt, answer and wrong. Spans are marked as [[name:text]]."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise FileError(f"There is no file {file}. Check the path.")
    records.require_text_file(file)
    return parse_pairs(records.lines(file, encoding), str(file))


def parse_pairs(lines: Iterable[str], name: str) -> list[Pair]:
    """The format is told by the contents, since files are often misnamed."""
    pairs: list[Pair] = []
    seen: set[str] = set()
    for place, row in _rows(iter(lines), name):
        if len(pairs) == MOST_PAIRS:
            raise FileError(f"{name} has more than {MOST_PAIRS:,} pairs. Split it.")
        pairs.append(_pair(place, row))
        seen |= set(map(records.normal_name, row))
    if not pairs:
        raise FileError(f"{name} holds no pairs. {_ADVICE}")
    unknown = sorted(seen - {"", "id", *chain(*_COLUMNS.values())})
    if unknown and not seen & set(_COLUMNS["wrong"]):
        message = f"{name} has no wrong answers, and its columns {unknown} are ignored. {_ADVICE}"
        warnings.warn(message, RikuganWarning, stacklevel=3)
    return pairs


def _rows(lines: Iterator[str], name: str) -> Iterable[tuple[str, Any]]:
    top = []
    for line in lines:
        top.append(line)
        if line.strip():
            break
    opening, whole = "".join(top).lstrip()[:1], chain(top, lines)
    if opening == "[":
        return (
            (f"{name}, item {number}", row) for number, row in enumerate(records.json_list("".join(whole), name), 1)
        )
    if opening == "{":
        return records.json_rows(whole, name)
    return records.table_rows(whole, name, _COLUMNS["clean"], _ADVICE)


def _pair(place: str, row: Any) -> Pair:
    if not isinstance(row, Mapping):
        raise FileError(f"{place} is {row!r:.80}, but it must be an object. {_ADVICE}")
    fields, found = {records.normal_name(name): value for name, value in row.items()}, dict[str, Any]()
    for role, names in _COLUMNS.items():
        given = [fields[name] for name in names if fields.get(name) not in (None, "")]
        if len(given) > 1:
            raise FileError(f"{place} gives its {role} twice, under two of the names {', '.join(names)}. Keep one.")
        if not given and role in ("clean", "corrupt"):
            raise FileError(f"{place} has no {role} prompt. {_ADVICE}")
        if given and not isinstance(given[0], str | list if role in ("clean", "corrupt") else str):
            raise FileError(f"{place}: its {role} is {given[0]!r:.80}, but it must be text. Put it in quotes.")
        found[role] = next(iter(given), None)
    if found["answer"] is None and found["wrong"] is not None:
        raise FileError(f"{place} has a wrong answer, but no right one. {_ADVICE}")
    try:
        clean, corrupt = (Prompt.marked(x) if isinstance(x, str) else x for x in (found["clean"], found["corrupt"]))
    except PromptError as error:
        raise FileError(f"{place}: {error}") from None
    return Pair(clean, corrupt, found["answer"], found["wrong"], place)
