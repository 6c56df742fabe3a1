"""Where a command writes. It takes the place before doing the work, and replaces nothing without `--replace`."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated

import typer

from rikugan.core.errors import FileError
from rikugan.core.files import Reserved, make_folder, replacing, reserved

Replace = Annotated[bool, typer.Option("--replace", help="Overwrite what is at --out already.")]


@contextmanager
def output_file(out: Path, replace: bool) -> Iterator[Reserved]:
    with reserved(out) as file:
        if os.path.lexists(file) and not replace:
            raise FileError(f"{out} exists already, and was left as it is. Choose another name, or add --replace.")
        yield file


@contextmanager
def output_folder(out: Path, names: Sequence[str], replace: bool) -> Iterator[Path]:
    """A draft of the folder. If the block succeeds, its files `names` move into `out`, whose other files stay."""
    is_new, folder = not out.expanduser().exists(), make_folder(out)
    try:
        with ExitStack() as stack:
            files = [stack.enter_context(output_file(out / name, replace)) for name in names]
            draft = Path(stack.enter_context(tempfile.TemporaryDirectory(".tmp", ".rikugan-", folder)))
            yield draft
            for name, file in zip(names, files, strict=True):
                (draft / name).replace(stack.enter_context(replacing(file)))
    finally:
        if is_new:
            with suppress(OSError):
                folder.rmdir()  # only if it stayed empty
