"""Text files and tables as people really save them, read in a stream. A bad row is named by its line."""

from __future__ import annotations

import codecs
import csv
import gzip
import io
import math
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import charset_normalizer

from rikugan.core.errors import Advice, ArgumentError, ColumnError, FileError

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_MOST_CHAOS = 0.5
"""Almost any bytes are valid cp1252. Past this score they are another script, or no text at all."""
_INSIDE_A_CHARACTER = re.compile(rb"[\x80-\xbf\xdc-\xdf]|.[\xdc-\xdf]", re.DOTALL)
"""How the rest of a character starts in UTF-8, and the second half of a pair in UTF-16."""
_NOT_TEXT = (".xlsx", ".xls", ".ods", ".docx", ".doc", ".pdf", ".zip", ".arrow")
_SEPARATORS = ",;\t|"
_STAND_IN, _GAP = "\x1f", "\x1e"
_LINES_ABOVE_HEADER = 20
FENCE = re.compile(r"\s*(?:`{3,}|~{3,}) *(\w*)\s*")
"""A line that opens or closes a Markdown code block, and its language."""
MOST_LINE_CHARACTERS = 20_000_000
_PIECE = 65_536
NAME_THE_ENCODING = Advice(", or name its encoding, such as cp1251")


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


def pieces(path: Path, encoding: str | None = None) -> Iterator[str]:
    """A text file's text, in pieces of bounded size. Every kind of line end reads as a newline."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        for piece in _decoded(_blocks(path), encoding):
            if "\0" in piece:
                raise FileError(f"{path} holds zero bytes, so it is binary, or UTF-16 with no mark. Save it as UTF-8.")
            yield newlines.decode(piece)
        yield newlines.decode("", final=True)
    except UnicodeError as error:
        raise FileError(
            f"{path} is not {encoding or 'UTF-8, UTF-16, UTF-32 or Windows-1252'} text from start to end. "
            "Save it as UTF-8" + NAME_THE_ENCODING + "."
        ) from error
    except (OSError, EOFError, zlib.error) as error:
        raise FileError(f"Can't read {path}: {getattr(error, 'strerror', None) or error}.") from error


def _blocks(path: Path) -> Iterator[bytes]:
    """Each ends with a whole character, so that it can be judged alone."""
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as raw:
        block = raw.read(_PIECE)
        while block:
            following = raw.read(_PIECE)
            cuts = (*range(0, 256, 4), 2, 1, 3)  # a multiple of four suits UTF-32 too
            cut = next((cut for cut in cuts if not _INSIDE_A_CHARACTER.match(following, cut)), 0)
            yield block + following[:cut]
            block = following[cut:] or raw.read(_PIECE)


def _decoded(blocks: Iterator[bytes], encoding: str | None) -> Iterator[str]:
    """ASCII reads the same in every candidate, so the first block that holds more is the one that decides."""
    for block in blocks:
        if encoding is None and block.isascii():
            yield block.decode()
        else:
            rest = codecs.iterdecode(chain([block], blocks), _encoding_of(block, encoding))
            yield next(rest, "").removeprefix("\ufeff")
            yield from rest


def _encoding_of(block: bytes, named: str | None) -> str:
    """The library's own ranking takes some short UTF-8 texts for cp1252, so valid Unicode goes first."""
    found = charset_normalizer.from_bytes(
        block, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    match = min(found, key=lambda match: match.encoding == "cp1252", default=None)
    if named is not None and not (match and match.bom):
        return require_encoding(named)
    if match is None or (match.encoding == "cp1252" and match.chaos > _MOST_CHAOS):
        raise UnicodeError
    return match.encoding


def require_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError as error:
        raise ArgumentError(f"No encoding is called {name!r}. Try utf-8, cp1252 or latin-1.") from error
    return name


def lines(source: Iterable[str], name: str) -> Iterator[str]:
    """Pieces of a text, cut anew at its line ends."""
    held, number = "", 1
    for piece in source:
        *whole, rest = piece.split("\n")
        for line in whole:
            yield f"{held}{line}\n"
            held, number = "", number + 1
        held += rest
        if len(held) > MOST_LINE_CHARACTERS:
            raise FileError(f"{name}, line {number} is longer than {MOST_LINE_CHARACTERS:,} characters. Split it.")
    if held:
        yield held


def table_rows(
    source: Iterable[str], name: str, wanted: Sequence[str], *, any_header: bool = False, answers: Collection[str] = ()
) -> Iterator[Record]:
    """The rows under the first line that names one of the `wanted` columns. That line also tells the separator.

    With `any_header`, a table that names none is read too. Under a header typed as "a, b", one space after a separator
    is no part of the cell; but the columns of `answers` keep theirs in a row where only they have one. A Markdown fence
    around the table is no part of it.
    """
    source = iter(source)
    top = list(islice(source, _LINES_ABOVE_HEADER))
    above, separator, header = _find_header(top, name, wanted, any_header=any_header)
    spaced = f"{separator} " in top[above].strip()
    csv.field_size_limit(max(csv.field_size_limit(), MOST_LINE_CHARACTERS))
    reader, start = _reader(chain(top[above + 1 :], source), separator, spaced=spaced, strict=True), above + 2
    try:
        for read in _inside_fence(reader, name) if any(map(FENCE.fullmatch, top[:above])) else reader:
            place, start = f"{name}, line {start}", above + 2 + reader.line_num
            cells, gaps = _cells(read, separator)
            if not "".join(cells).replace(separator, "").strip() or list(map(normal_name, cells)) == header:
                continue
            if "".join(cells[len(header) :]).strip():
                raise FileError(
                    f"{place} has {len(cells)} cells, and the header has {len(header)}. "
                    f"Separate cells by {separator!r} as the header does, and put text that holds it in double quotes."
                )
            gaps = [at for at in gaps if at < len(header)]
            if all(header[at] in answers and not cells[at].startswith(" ") for at in gaps):
                cells = [f" {cell}" if at in gaps and cell else cell for at, cell in enumerate(cells)]
            cells += [""] * (len(header) - len(cells))
            yield Record(place, dict(zip(header, cells, strict=False)))
    except csv.Error as error:
        raise FileError(f"{name}, line {start} has a stray or unclosed double quote ({error}).") from error


def _inside_fence(rows: Iterator[list[str]], name: str) -> Iterator[list[str]]:
    yield from takewhile(lambda row: not (len(row) == 1 and FENCE.fullmatch(row[0])), rows)
    if any("".join(row).strip() for row in rows):
        raise FileError(f"{name} goes on after its Markdown fence closes. Remove the fence, and all that is no row.")


def _reader(source: Iterable[str], separator: str, *, spaced: bool, strict: bool = False) -> Any:
    """With `spaced`, the first space after a separator becomes a cell of its own, so that a quote may follow it.

    The csv module would skip every space there, and a second one starts a token.
    """
    gap = f"{_STAND_IN}{_GAP}{_STAND_IN}" if spaced else f"{_STAND_IN} "
    marked = (line.replace(f"{separator} ", gap).replace(separator, _STAND_IN) for line in source)
    return csv.reader(marked, delimiter=_STAND_IN, strict=strict)


def _cells(read: list[str], separator: str) -> tuple[list[str], list[int]]:
    """A row's cells, and the indices of those that a dropped space came before."""
    cells, gaps = list[str](), list[int]()
    for cell in read:
        if cell == _GAP:
            gaps.append(len(cells))
        else:
            cells.append(cell.replace(f"{_GAP}{_STAND_IN}", " ").replace(_STAND_IN, separator))
    return cells, gaps


def _find_header(top: list[str], name: str, wanted: Sequence[str], *, any_header: bool) -> tuple[int, str, list[str]]:
    def split(line: str, separator: str) -> list[str]:
        read: list[str] = next(_reader([line[:10_000]], separator, spaced=separator != _STAND_IN), [])
        return [normal_name(cell) for cell in _cells(read, separator)[0]]

    tried = [(index, mark, split(line, mark)) for index, line in enumerate(top) for mark in (_STAND_IN, *_SEPARATORS)]
    found = next((each for each in tried if set(each[2]) & set(wanted)), None)
    if found is None and any_header:
        # Names are short, and the header is the first of the widest such lines.
        named = [each for each in tried if all(len(column) < 40 for column in each[2]) and sum(map(bool, each[2])) > 1]
        found = max(named, key=lambda each: sum(map(bool, each[2])), default=None)
    if found is None:
        first = next((line.strip() for line in top if line.strip()), None)
        if first is None:
            raise FileError(f"{name} is empty.")
        raise ColumnError(f"{name} has no header with a column called {wanted[0]}: it starts with {first!r:.200}.")
    named_twice = [column for column in found[2] if column and found[2].count(column) > 1]
    if named_twice and (any_header or set(named_twice) & set(wanted)):
        raise FileError(f"{name}, line {found[0] + 1} names the column {named_twice[0]} twice. Rename one.")
    return found
