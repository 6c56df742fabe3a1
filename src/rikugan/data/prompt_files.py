"""A file of prompts: one to a line of text, or one to a row of a table."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from rikugan.core.errors import ColumnError, FileError
from rikugan.core.limits import bounded
from rikugan.data.documents import Document, ReadOptions
from rikugan.data.records import FENCE
from rikugan.model.inputs.chat import is_chat


def read_prompts(path: Path, encoding: str | None = None) -> list[Any]:
    """Texts, token ids and chats, each once. A chat ends where its last reply would begin."""
    try:  # where rows have a prompt, any reply beside it is left out
        documents = _documents(path, ReadOptions("prompt", encoding))
    except FileError:
        try:
            documents = _documents(path, ReadOptions(None, encoding))
        except ColumnError as error:
            raise FileError(f"{error.cause} Call the column of prompts `prompt` or `text`.") from None
    found: list[Any] = []
    for place, content, _ in documents:
        if not isinstance(content, list):
            text, is_whole_file = "".join(content), Path(place).is_file()
            found += _lines_of(text, place) if is_whole_file else [text]
        elif is_chat(content) and len(content) > 1 and content[-1].get("role") == "assistant":  # type: ignore[union-attr]
            found.append(content[:-1])
        else:
            found.append(content)
    if not found:
        raise FileError(f"{path} holds no prompts. Put one on each line.")
    return list({repr(prompt): prompt for prompt in found}.values())


def _lines_of(text: str, name: str) -> list[str]:
    """Without a Markdown fence around them. A line that only opens a code block is a prompt like any other."""
    lines = list(filter(None, map(str.strip, text.split("\n"))))
    languages = {n: found[1].lower() for n, line in enumerate(lines) if (found := FENCE.fullmatch(line))}
    if "" not in list(languages.values())[1:]:
        return lines
    if (language := next(iter(languages.values()))) in ("csv", "tsv", "json", "jsonl"):
        raise FileError(f"{name} holds {language.upper()} in a Markdown fence. Save what is inside as .{language}.")
    if list(languages) != [0, len(lines) - 1]:
        raise FileError(
            f"{name} has a Markdown fence among its lines, and each line is read as a prompt. Remove the fence and all "
            "that is no prompt. Prompts of several lines go in CSV or JSON Lines."
        )
    return lines[1:-1]


def _documents(path: Path, options: ReadOptions) -> list[Document]:
    return bounded(options.of_path(path), f"prompts in {path}")
