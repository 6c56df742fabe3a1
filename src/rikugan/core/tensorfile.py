"""One safetensors file with a JSON document and a checksum in its header: the container of our tensor formats."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from rikugan.core.errors import FileError, RikuganError
from rikugan.core.files import FileKind, PathLike, replacing, require_version, starting_with
from rikugan.core.limits import parse_json, require_shallow


def file_kind(kind: str) -> FileKind:
    """The document begins with its kind, and is quoted as a string near the start of the header."""
    quoted = json.dumps(json.dumps({"kind": kind}).removesuffix("}")).removesuffix('"')
    return starting_with(kind, f'"rikugan":{quoted}'.encode(), 65_536)


def write(path: PathLike, kind: str, version: int, document: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    require_shallow(dict(document), f"The {kind}'s description")  # or it couldn't be read again
    owned = dict(_apart(tensors))
    text = json.dumps({"kind": kind, "format_version": version, **document})
    with replacing(path, file_kind(kind)) as temporary:
        try:
            save_file(owned, temporary, metadata={"rikugan": text, "crc32": _checksum(text, owned)})
        except SafetensorError as error:
            raise OSError(str(error)) from error
        _order_header(temporary)


def _apart(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Contiguous and sharing no memory, as safetensors wants them. Only those that aren't are copied."""
    seen = set()
    for name, given in tensors.items():
        tensor = given.detach().cpu()
        address = tensor.untyped_storage().data_ptr()
        fit = tensor.is_contiguous() and tensor.numel() > 1 and address not in seen  # one value may have any stride
        yield name, tensor if fit else tensor.clone(memory_format=torch.contiguous_format)
        seen.add(address)


def _order_header(file: Path) -> None:
    """safetensors writes metadata in a random order, and the same contents should give the same bytes."""
    with file.open("rb+") as opened:
        length = int.from_bytes(opened.read(8), "little")
        ordered = json.dumps(json.loads(opened.read(length)), sort_keys=True, separators=(",", ":"), ensure_ascii=False)
        opened.seek(8)
        opened.write(ordered.encode().ljust(length))


def read(path: PathLike, kind: str, newest: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
    file = Path(path).expanduser()
    if not file.is_file():
        raise FileError(f"There is no file {file}. Check the path.")
    try:
        with safe_open(file, framework="pt") as opened:
            header = opened.metadata() or {}
            document = parse_json(header.get("rikugan", "{}"))
            if not isinstance(document, dict) or document.get("kind") != kind:
                raise FileError(f"{file} is a safetensors file, but not a Rikugan {kind}.")
            require_version(document.get("format_version"), newest, str(file))
            tensors = {name: opened.get_tensor(name).clone() for name in opened.keys()}  # noqa: SIM118
    except OSError as error:
        raise FileError(f"Can't read {file}: {error.strerror or error}.") from error
    except (SafetensorError, ValueError) as error:
        raise FileError(
            f"{file} is truncated, damaged, or not a Rikugan {kind} ({error}). Copy or save it again."
        ) from error
    if header.get("crc32") != _checksum(header["rikugan"], tensors):
        raise FileError(f"{file} is damaged: its contents don't match their checksum. Copy or save it again.")
    return document, tensors


@contextmanager
def reading(path: PathLike, kind: str, newest: int) -> Iterator[tuple[dict[str, Any], dict[str, Tensor]]]:
    """`read`, for a block that takes the contents apart. Whatever it finds missing or misshapen is the file's fault."""
    contents = read(path, kind, newest)
    try:
        yield contents
    except FileError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RikuganError) as error:
        raise FileError(f"{path} is damaged: its contents are incomplete ({error!r}). Save it again.") from error


def _checksum(text: str, tensors: Mapping[str, Tensor]) -> str:
    total = zlib.crc32(text.encode())
    for name in sorted(tensors):
        total = zlib.crc32(name.encode(), total)
        if tensors[name].numel():
            total = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, total)
    return f"{total:08x}"
