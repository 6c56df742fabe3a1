"""The documents of a source: a text file is one, and so is each row of a table, a dataset or a list."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from rikugan.core.errors import Advice, ColumnError, FileError
from rikugan.data import conversations, records, streaming
from rikugan.data.conversations import CHAT_COLUMNS, EXCHANGE_COLUMNS
from rikugan.data.json_rows import json_rows, list_in
from rikugan.model.inputs.chat import is_chat

DATASET_PREFIX = "hf:"
SUFFIXES = (".txt", ".md", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_ID_COLUMNS = ("input_ids", "token_ids", "tokens", "ids")
_COLUMNS = ("text", *CHAT_COLUMNS, "content", "prompt", *_ID_COLUMNS)
_NAME_THE_COLUMN = Advice(
    "Name the one that holds the text with column= or --column.", page="Call the one with the text `text`."
)


class Document(NamedTuple):
    place: str
    content: Iterable[str] | list[dict[str, Any]] | list[int]
    """Pieces of one text, chat messages, or token ids."""
    tools: list[Any] | None = None
    """What a chat's row offers the model to call."""


@dataclass(frozen=True)
class ReadOptions:
    column: str | None = None
    encoding: str | None = None
    split: str = "train"
    by_line: bool = False
    """Whether each line of a text file is a document."""

    @property
    def columns(self) -> tuple[str, ...]:
        return _COLUMNS if self.column is None else (records.normal_name(self.column),)

    @property
    def _telling(self) -> tuple[str, ...]:
        """The fields by which a header or a row is known."""
        return self.columns if self.column else (*_COLUMNS, "instruction", "question", "input", "role")

    def of_path(self, path: Path) -> Iterator[Document]:
        try:
            for file in files_in(path):
                yield from self._of_file(file)
        except ColumnError as error:
            raise ColumnError(error.cause, _NAME_THE_COLUMN) from None

    def of_dataset(self, name: str) -> Iterator[Document]:
        """`name` is owner/dataset, or owner/dataset:subset."""
        return self.of_items(streaming.rows(_optional("datasets", "Hugging Face datasets"), name, self.split), name)

    def of_items(self, items: Iterable[Any], name: str) -> Iterator[Document]:
        return self._of_rows((f"{name}, item {number}", item) for number, item in enumerate(items))

    def _of_file(self, path: Path) -> Iterator[Document]:
        suffix, name, text = records.suffix_of(path), str(path), records.pieces(path, self.encoding)
        if suffix in (".csv", ".tsv"):
            return self._of_rows(self._with_lists(records.table_rows(records.lines(text, name), name, self._telling)))
        if suffix in (".jsonl", ".ndjson", ".json"):
            return self._of_rows(json_rows(text, name, self._telling))
        if suffix == ".parquet":
            beside = () if self.column else (*EXCHANGE_COLUMNS, "tools", "conversation_id", "chat_id", "thread_id")
            return self.of_items(_parquet_rows(path, (*self._telling, *beside, "attention_mask")), name)
        if self.by_line:
            numbered = enumerate(records.lines(text, name), 1)
            return (Document(f"{name}, line {n}", iter([line.strip()])) for n, line in numbered if line.strip())
        return iter([Document(name, _trimmed(text))])

    def _with_lists(self, table: Iterable[records.Record]) -> Iterator[records.Record]:
        """A table's cells are all text. A column holds lists if its name says so, or if its first cell is one."""
        holds_lists = dict.fromkeys((*CHAT_COLUMNS, "input_ids", "token_ids", "attention_mask"), True)
        read = {*self.columns, *(() if self.column else EXCHANGE_COLUMNS), "attention_mask"}
        for place, fields in table:
            for column in (column for column in fields if column in read and fields[column].strip()):
                if column not in holds_lists:
                    holds_lists[column] = _is_list(column, fields[column])
                if not holds_lists[column]:
                    continue
                if (found := list_in(fields[column])) is None:
                    raise FileError(
                        f"{place}: its {column} is {fields[column]!r:.80}, but that column holds lists. "
                        "Write token ids as [464, 3290], and messages as JSON."
                    )
                fields[column] = found
            yield records.Record(place, fields)

    def _of_rows(self, rows: Iterable[tuple[str, Any]]) -> Iterator[Document]:
        for place, row in rows if self.column else conversations.joined_turns(rows):
            content = _plain(self._field(place, row) if isinstance(row, Mapping) else row)
            if content is None or (isinstance(content, str) and not content.strip()):
                continue
            if isinstance(content, str):
                yield Document(place, iter([content]))
            elif is_chat(content):
                yield Document(place, conversations.messages_of(place, content), _tools_in(row))
            elif isinstance(content, list | tuple) and all(type(x) is int for x in content):
                yield Document(place, list(content))
            else:
                raise FileError(f"{place} is {content!r:.80}, but it must be text, chat messages or token ids.")

    def _field(self, place: str, row: Mapping[Any, Any]) -> Any:
        fields = {records.normal_name(name): value for name, value in row.items()}
        given = [name for name in self.columns if _plain(fields.get(name)) not in (None, "")]
        whole = self.column is not None or {"text", *CHAT_COLUMNS} & set(given)
        if not whole and (exchange := conversations.exchange_in(place, fields)) is not None:
            return exchange
        if not given:
            if any(name in fields for name in self.columns):
                return None
            cause = f"{place} has no field called {self.columns[0]}: it has {list(row)!r:.200}."
            raise ColumnError(cause, _NAME_THE_COLUMN)
        content, mask = _plain(fields[given[0]]), _plain(fields.get("attention_mask"))
        if is_chat(content):
            return conversations.messages_of(place, content, fields.get("system"))
        if isinstance(content, list) and isinstance(mask, list) and len(mask) == len(content):
            return [token for token, attended in zip(content, mask, strict=True) if attended]
        return content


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


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _tools_in(row: Any) -> list[Any] | None:
    tools = _plain(row.get("tools")) if isinstance(row, Mapping) else None
    return (list_in(tools) if isinstance(tools, str) else tools) or None


def _is_list(column: str, cell: str) -> bool:
    """Text such as "[1]" or "1, 2" stays text."""
    found = list_in(cell) if column in _ID_COLUMNS or cell.lstrip().startswith("[") else None
    if not found:
        return False
    ids = all(type(item) is int for item in found) and (len(found) > 1 or column in _ID_COLUMNS)
    return ids or conversations.is_message(found[0])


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
        raise FileError(
            f"{what} need "
            + Advice(
                "the `data` extra: pip install 'rikugan-workbench[data]'.",
                page="a package that this server lacks. Save the data as text, CSV or JSON Lines.",
            )
        ) from error
