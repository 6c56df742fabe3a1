"""The documents of a source: a text file is one, and so is each row of a table, a dataset or a list."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from rikugan.core.errors import FileError
from rikugan.jobs import records, streaming
from rikugan.model.chat import is_chat

DATASET_PREFIX = "hf:"
SUFFIXES = (".txt", ".md", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_COLUMNS = ("text", "messages", "content", "prompt")
NAME_THE_COLUMN = "Name the one that holds the text with column= or --column."


class Document(NamedTuple):
    place: str
    content: Iterable[str] | list[dict[str, Any]] | list[int]
    """Pieces of one text, chat messages, or token ids."""


@dataclass(frozen=True)
class Reading:
    column: str | None = None
    encoding: str | None = None
    split: str = "train"

    @property
    def columns(self) -> tuple[str, ...]:
        return _COLUMNS if self.column is None else (records.normal_name(self.column),)

    def of_path(self, path: Path) -> Iterator[Document]:
        for file in files_in(path):
            yield from self._of_file(file)

    def of_dataset(self, name: str) -> Iterator[Document]:
        """`name` is owner/dataset, or owner/dataset:subset."""
        return self.of_items(streaming.rows(_optional("datasets", "Hugging Face datasets"), name, self.split), name)

    def of_items(self, items: Iterable[Any], name: str) -> Iterator[Document]:
        return self._of_rows((f"{name}, item {number}", item) for number, item in enumerate(items))

    def _of_file(self, path: Path) -> Iterator[Document]:
        suffix, name = records.suffix_of(path), str(path)
        if suffix in (".csv", ".tsv"):
            table = records.table_rows(records.lines(path, self.encoding), name, self.columns, NAME_THE_COLUMN)
            return self._of_rows((place, dict.fromkeys(self.columns) | row) for place, row in _filled(table))
        if suffix == ".json" and (listed := _json_list(path, self.encoding)) is not None:
            return self.of_items(listed, name)
        if suffix in (".jsonl", ".ndjson", ".json"):
            return self._of_rows(records.json_rows(records.lines(path, self.encoding), name))
        if suffix == ".parquet":
            return self.of_items(_parquet_rows(path, self.columns), name)
        return iter([Document(name, _trimmed(records.pieces(path, self.encoding)))])

    def _of_rows(self, rows: Iterable[tuple[str, Any]]) -> Iterator[Document]:
        for place, row in rows:
            content = self._field(place, row) if isinstance(row, Mapping) else row
            content = content.tolist() if hasattr(content, "tolist") else content
            if content is None or (isinstance(content, str) and not content.strip()):
                continue
            if isinstance(content, str):
                yield Document(place, iter([content]))
            elif is_chat(content) or (isinstance(content, list | tuple) and all(type(x) is int for x in content)):
                yield Document(place, list(content))
            else:
                raise FileError(f"{place} is {content!r:.80}, but it must be text, chat messages or token ids.")

    def _field(self, place: str, row: Mapping[Any, Any]) -> Any:
        fields = {records.normal_name(name): value for name, value in row.items()}
        present = [fields[column] for column in self.columns if column in fields]
        if not present:
            raise FileError(
                f"{place} has no field called {' or '.join(self.columns)}: it has {list(row)!r:.200}. {NAME_THE_COLUMN}"
            )
        return next((value for value in present if value is not None), None)


def files_in(path: Path) -> list[Path]:
    """The file itself, or a folder's corpus files at any depth, in order of name."""
    if path.is_dir():
        inside = (file for file in path.rglob("*") if file.is_file() and records.suffix_of(file) in SUFFIXES)
        found = sorted(file for file in inside if not any(p.startswith(".") for p in file.relative_to(path).parts))
        if not found:
            raise FileError(f"The folder {path} has no file that ends in {', '.join(SUFFIXES)}.")
        return found
    if not path.is_file():
        raise FileError(f"There is no file or folder {path}. To use this as text, put it in a list.")
    records.require_text_file(path)
    return [path]


def _filled(table: Iterable[records.Record]) -> Iterator[tuple[str, dict[str, Any]]]:
    """A table's cells are all text, so a chat is there as JSON."""
    for place, fields in table:
        if fields.get("messages", "").strip():
            fields["messages"] = next(records.json_rows([fields["messages"]], f"{place}, the cell of messages"))[1]
        yield place, {name: value for name, value in fields.items() if value != ""}


def _json_list(path: Path, encoding: str | None) -> list[Any] | None:
    """None if the file is JSON Lines under another name."""
    with records.opened(path, encoding) as file:
        text = file.read(records.MOST_LINE_CHARACTERS + 1)
    return records.json_list(text, str(path)) if text.lstrip().startswith("[") else None


def _parquet_rows(path: Path, columns: tuple[str, ...]) -> Iterator[dict[str, Any]]:
    parquet = _optional("pyarrow.parquet", "Parquet files")
    try:
        with parquet.ParquetFile(path) as file:
            wanted = [name for name in file.schema_arrow.names if records.normal_name(name) in columns]
            for batch in file.iter_batches(256, columns=wanted or None):
                yield from batch.to_pylist()
    except (OSError, ValueError) as error:
        raise FileError(f"{path} is damaged, or not a Parquet file: {error}") from error


def _trimmed(pieces: Iterable[str]) -> Iterator[str]:
    """Without the blank lines at either end, which editors add and drop at will."""
    held, started = "", False
    for piece in pieces:
        text = held + piece
        if not started and text.strip():
            text, started = text[text.rfind("\n", 0, len(text) - len(text.lstrip())) + 1 :], True
        body = text.rstrip()
        held = text[len(body) :]
        if body:
            yield body


def _optional(module: str, what: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise FileError(f"{what} need the `data` extra: pip install 'rikugan-workbench[data]'.") from error
