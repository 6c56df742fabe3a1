"""The user's names for units. They have a file of their own, which building an index never touches."""

from __future__ import annotations

import json
from pathlib import Path

from filelock import FileLock, Timeout

from rikugan.core.errors import ArgumentError, FileError
from rikugan.core.files import replacing, require_version
from rikugan.core.limits import parse_json
from rikugan.methods.index.indexfile import FORMAT_VERSION, LABELS

MOST_CHARACTERS = 500
_WAIT_SECONDS = 20


def read(folder: Path) -> dict[int, str]:
    file = folder / LABELS
    try:
        document = parse_json(file.read_bytes())
        require_version(document.get("format_version"), FORMAT_VERSION, str(file))
        return {int(unit): str(text) for unit, text in document["labels"].items() if text not in (None, "")}
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise FileError(f"Can't read {file}: {error.strerror}.") from error
    except (ValueError, KeyError, AttributeError) as error:
        raise FileError(f"{file} is damaged ({error}). Mend it or move it away; it has not been changed.") from error


def write(folder: Path, unit: int, text: str) -> None:
    """An empty text takes the label away. Writers take turns, so none undoes another's."""
    if not isinstance(text, str) or len(text := text.strip()) > MOST_CHARACTERS:
        raise ArgumentError(f"A label is text of at most {MOST_CHARACTERS} characters, not {text!r:.60}.")
    try:
        with FileLock(folder / ".labels.lock", timeout=_WAIT_SECONDS):
            labels = {str(n): said for n, said in sorted((read(folder) | {unit: text}).items()) if said}
            document = {"kind": "labels", "format_version": FORMAT_VERSION, "labels": labels}
            with replacing(folder / LABELS) as temporary:  # a lone surrogate becomes JSON's own escape
                temporary.write_text(json.dumps(document, indent=1, ensure_ascii=False), "utf-8", "backslashreplace")
    except Timeout as error:
        raise FileError(f"Another program has held the labels in {folder} for {_WAIT_SECONDS} s. Try again.") from error
    except OSError as error:
        raise FileError(f"Can't write a label in {folder}: {error.strerror}.") from error
