"""The rows of a JSON file: its lines, the items of its list, or one object. Lines and long lists are streamed."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, count, islice
from typing import Any

from rikugan.core.errors import ArgumentError, FileError
from rikugan.core.limits import MOST_DEPTH, parse_json, require_shallow
from rikugan.data.records import FENCE, MOST_LINE_CHARACTERS, lines, normal_name

_OPENING = 1_000_000
"""The characters that tell the form of a file."""
_BLANK = re.compile(r"\s*")
_IDS = re.compile(r"\s*[\[(]?\s*[0-9]{1,9}(?:[\s,]+[0-9]{1,9})*[\s,]*[\])]?\s*")


def json_rows(source: Iterable[str], name: str, wanted: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Each row with its place. An object that has none of the `wanted` fields may hold the list of rows."""
    stream = _Stream(source, name)
    stream.read_to(_OPENING)
    first, _, rest = stream.text.lstrip().partition("\n")
    if FENCE.fullmatch(first):
        raise FileError(f"{name} starts with a Markdown fence, which is no JSON. Remove the fence.")
    if rest.strip() and _is_json(first):
        yield from _of_lines(lines(chain([stream.text], stream.source), name), name)
    elif first.startswith("[") and len(stream.text) >= _OPENING:
        yield from _numbered(stream.items(), name)
    else:
        values = stream.values()
        opening = list(islice(values, 2))
        if len(opening) != 1:
            yield from _numbered(chain(opening, values), name)
        elif (rows := _rows_in(opening[0], wanted)) is None:
            yield f"{name}, line 1", opening[0]
        else:
            yield from _numbered(rows, name)


def list_in(cell: str) -> list[Any] | None:
    """The token ids or the messages in a table's cell, as JSON, Python or NumPy prints them."""
    if _IDS.fullmatch(cell):
        return [int(number) for number in re.findall("[0-9]+", cell)]
    if cell.lstrip().startswith("["):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                if isinstance(found := parse(cell.strip()), list):
                    return found
    return None


def _numbered(rows: Iterable[Any], name: str) -> Iterator[tuple[str, Any]]:
    return ((f"{name}, item {number}", row) for number, row in enumerate(rows, 1))


def _rows_in(value: Any, wanted: Collection[str]) -> list[Any] | None:
    """None if the value is itself a row."""
    if isinstance(value, list):
        return None if value and all(type(item) is int for item in value) else value
    if isinstance(value, Mapping) and not any(normal_name(field) in wanted for field in value):
        held = [rows for rows in value.values() if isinstance(rows, list) and rows and isinstance(rows[0], Mapping)]
        if len(held) == 1:
            return held[0]
    return (_transposed(value) or None) if isinstance(value, Mapping) else None


def _transposed(table: Mapping[str, Any]) -> list[Any]:
    """The rows of an object of columns, as pandas and `datasets` write one. Empty if it is anything else."""
    columns = [list(cells.values()) if isinstance(cells, Mapping) else cells for cells in table.values()]
    if not all(isinstance(cells, list) for cells in columns) or len(set(map(len, columns))) != 1:
        return []
    if not any(all(isinstance(cell, str) for cell in cells) for cells in columns):
        return []
    return [dict(zip(table, row, strict=True)) for row in zip(*columns, strict=True)]


def _is_json(line: str) -> bool:
    with suppress(ValueError, RecursionError):
        json.loads(line)
        return True
    return False


def _of_lines(source: Iterable[str], name: str) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(source, 1):
        if line.strip():
            try:
                yield f"{name}, line {number}", parse_json(line)
            except ValueError as error:
                raise FileError(
                    f"{name}, line {number} is not JSON ({_cause(error)}). JSON Lines has one whole value on each line."
                ) from error


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg}: column {error.colno}"
    too_deep = isinstance(error, RecursionError | ArgumentError)
    return f"it is nested too deeply: the limit is {MOST_DEPTH} levels" if too_deep else "a number is too long"


class _Stream:
    """JSON values from pieces of text. Only the value in hand is in memory."""

    def __init__(self, source: Iterable[str], name: str) -> None:
        self.source, self.text = iter(source), ""
        self._name, self._at, self._lines_dropped = name, 0, 0

    def read_to(self, length: int) -> bool:
        """Drop what was parsed, and hold `length` characters. False if there was nothing more to read."""
        self._lines_dropped += self.text.count("\n", 0, self._at)
        self.text, self._at = self.text[self._at :], 0
        held = len(self.text)
        while len(self.text) < length and (piece := next(self.source, None)) is not None:
            self.text += piece
        return len(self.text) > held

    def values(self) -> Iterator[Any]:
        while self._peek():
            yield self._value()

    def items(self) -> Iterator[Any]:
        for number in count():
            mark = self._peek()
            self._at += 1
            if mark == "]" and not self._peek():
                return
            if mark != ("," if number else "["):
                raise self._fault(self._at, "the list is cut short, lacks a comma, or is followed by more")
            self._peek()
            yield self._value()

    def _peek(self) -> str:
        """The next character that is not blank, or none at the end."""
        while True:
            self._at += len(_BLANK.match(self.text, self._at)[0])  # type: ignore[index]
            if self._at < len(self.text) or not self.read_to(_OPENING):
                return self.text[self._at : self._at + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, self._at = json.JSONDecoder().raw_decode(self.text, self._at)
                require_shallow(value, "It")
                return value
            except json.JSONDecodeError as error:
                fault, held = self._fault(error.pos, _cause(error)), len(self.text) - self._at
                if held > MOST_LINE_CHARACTERS:
                    raise FileError(
                        f"{self._name} has a JSON value that is broken, or longer than {MOST_LINE_CHARACTERS:,} "
                        "characters. Save it as JSON Lines, with one row on each line."
                    ) from error
                if not self.read_to(min(2 * held + _OPENING, MOST_LINE_CHARACTERS + 1)):
                    raise fault from error
            except (ValueError, RecursionError) as error:
                raise self._fault(self._at, _cause(error)) from error

    def _fault(self, at: int, cause: str) -> FileError:
        line = self._lines_dropped + self.text.count("\n", 0, at) + 1
        return FileError(f"{self._name}, line {line} is not JSON ({cause}).")
