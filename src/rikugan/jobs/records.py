"""Text, tables and JSON Lines as people really save them, read in a stream. A bad row is named by its line."""

from __future__ import annotations

import codecs
import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from rikugan.core.errors import FileError

_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}
_NOT_TEXT = (".xlsx", ".xls", ".ods", ".docx", ".doc", ".pdf", ".zip", ".arrow")
_SEPARATORS = ",;\t|"
_STAND_IN = "\x1f"
_LINES_ABOVE_HEADER = 20
MOST_LINE_CHARACTERS = 20_000_000
_PIECE = 65_536


class Record(NamedTuple):
    place: str
    """For messages, as in "pairs.csv, line 7"."""
    fields: dict[str, Any]
    """By lower-case name."""


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def require_text_file(path: Path) -> None:
    if suffix_of(path) in _NOT_TEXT:
        raise FileError(f"{path} is not a text file. Save it as CSV, JSON Lines or plain text.")


def normal_name(name: Any) -> str:
    return "_".join(str(name).casefold().split())


@contextmanager
def opened(path: Path, encoding: str | None = None) -> Iterator[io.TextIOWrapper]:
    """As a byte-order mark says, or else `encoding`, or else UTF-8. Every kind of line end reads as a newline."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as raw:
            start = raw.peek(4)[:4]
            marked = next((name for name, marks in _MARKS.items() if start.startswith(marks)), None)
            yield io.TextIOWrapper(raw, marked or encoding or "utf-8")
    except UnicodeError as error:
        raise FileError(
            f"{path} is not {encoding or 'UTF-8'} text ({error}). "
            "Save it as UTF-8, or name its encoding, such as cp1252."
        ) from error
    except (OSError, EOFError, zlib.error) as error:
        raise FileError(f"Can't read {path}: {getattr(error, 'strerror', None) or error}.") from error


def pieces(path: Path, encoding: str | None = None) -> Iterator[str]:
    """A text file's text, in pieces of bounded size."""
    with opened(path, encoding) as file:
        while piece := file.read(_PIECE):
            yield _as_text(piece, path)


def lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    with opened(path, encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(MOST_LINE_CHARACTERS), ""), 1):
            if len(line) == MOST_LINE_CHARACTERS:
                raise FileError(f"{path}, line {number} is longer than {MOST_LINE_CHARACTERS:,} characters. Split it.")
            yield _as_text(line, path)


def _as_text(text: str, path: Path) -> str:
    if "\0" in text:
        raise FileError(f"{path} holds zero bytes, so it is binary, or UTF-16 with no mark. Save it as UTF-8 text.")
    return text


def json_rows(source: Iterable[str], name: str) -> Iterator[tuple[str, Any]]:
    """One JSON value a line, each with its place."""
    for number, line in enumerate(source, 1):
        if line.strip():
            try:
                yield f"{name}, line {number}", json.loads(line)
            except (ValueError, RecursionError) as error:
                cause = (
                    f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too deep"
                )
                raise FileError(
                    f"{name}, line {number} is not JSON ({cause}). JSON Lines has one whole value on each line."
                ) from error


def json_list(text: str, name: str) -> list[Any]:
    if len(text) > MOST_LINE_CHARACTERS:
        raise FileError(f"{name} is one JSON list, too long to read at once. Save it as JSON Lines.")
    try:
        return list(json.loads(text))
    except (ValueError, RecursionError) as error:
        raise FileError(f"{name} is not valid JSON: {error}.") from error


def table_rows(source: Iterable[str], name: str, wanted: Sequence[str], advice: str) -> Iterator[Record]:
    """The rows under the first line that names one of the `wanted` columns. That line also tells the separator."""
    source = iter(source)
    top = list(islice(source, _LINES_ABOVE_HEADER))
    above, separator, header = _find_header(top, name, wanted, advice)
    csv.field_size_limit(max(csv.field_size_limit(), MOST_LINE_CHARACTERS))
    reader, start = _reader(chain(top[above + 1 :], source), separator, strict=True), above + 2
    try:
        for read in reader:
            place, start = f"{name}, line {start}", above + 2 + reader.line_num
            cells = [cell.replace(_STAND_IN, separator) for cell in read]
            if not "".join(cells).replace(separator[0], "").strip() or list(map(normal_name, cells)) == header:
                continue
            if "".join(cells[len(header) :]).strip() or (len(separator) > 1 and len(cells) < len(header)):
                raise FileError(
                    f"{place} has {len(cells)} cells, and the header has {len(header)}. "
                    f"Separate cells by {separator!r} as the header does, and put text that holds it in double quotes."
                )
            yield Record(place, dict(zip(header, cells, strict=False)))
    except csv.Error as error:
        raise FileError(f"{name}, line {start} has a stray or unclosed double quote ({error}).") from error


def _reader(source: Iterable[str], separator: str, *, strict: bool = False) -> Any:
    """A separator may be two characters, as in "a, b". Only that one space goes: any other may start a token."""
    return csv.reader((line.replace(separator, _STAND_IN) for line in source), delimiter=_STAND_IN, strict=strict)


def _always_spaced(sample: list[str], mark: str) -> bool:
    unquoted = (re.sub(r'"[^"]*"', "x", line).rstrip().rstrip(mark) for line in sample)
    return all(line.count(f"{mark} ") == line.count(mark) for line in unquoted)


def _find_header(top: list[str], name: str, wanted: Sequence[str], advice: str) -> tuple[int, str, list[str]]:
    for index, line in enumerate(top):
        spaced = [f"{mark} " for mark in _SEPARATORS if mark in line and _always_spaced(top[index:], mark)]
        for separator in (_STAND_IN, *spaced, *_SEPARATORS):
            header = [normal_name(cell) for cell in next(_reader([line[:10_000]], separator), [])]
            if found := [column for column in header if column in wanted]:
                if len(set(found)) < len(found):
                    raise FileError(
                        f"{name}, line {index + 1} names a column twice: {line.strip()!r:.200}. Rename one."
                    )
                return index, separator, header
    first = next((line.strip() for line in top if line.strip()), None)
    found_instead = "it is empty" if first is None else f"it starts with {first!r:.200}"
    raise FileError(f"{name} has no header with a column called {' or '.join(wanted)}: {found_instead}. {advice}")
