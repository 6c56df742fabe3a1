"""One safetensors file with a JSON document and a checksum in its header: the container of our tensor formats."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from rikugan.core.errors import FileError, RikuganError
from rikugan.core.files import FileKind, PathLike, replacing, require_version, starting_with
from rikugan.core.limits import parse_json, require_shallow

_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_ENTRY_BYTES = 160
"""More than a header says of a tensor, beside its name."""
_BLOCK_BYTES = 1 << 22


@dataclass(frozen=True)
class MappedFile:
    """A file whose tensors are read as they are used. It may be deleted or replaced meanwhile, but not written into."""

    path: Path
    found: os.stat_result

    def require_unchanged(self) -> None:
        try:
            now, then = self.path.stat(), self.found
        except OSError:
            return
        if os.path.samestat(now, then) and (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
            raise FileError(f"{self.path} was changed while it was open, and is too large to be held. Load it again.")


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


def write_in_turn(
    path: PathLike,
    kind: str,
    version: int,
    document: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    later_names: Sequence[str],
    later: Iterable[Tensor],
) -> None:
    """As `write`, with more tensors that are made one by one, so that they are never in memory together.

    safetensors needs every tensor at once. So room is left for the header, which is written last.
    """
    require_shallow(dict(document), f"The {kind}'s description")
    text = json.dumps({"kind": kind, "format_version": version, **document})
    room = len(json.dumps(text)) + sum(len(json.dumps(name)) + _ENTRY_BYTES for name in ("", *tensors, *later_names))
    room += -room % 8
    known = sorted(tensors.items(), key=lambda pair: -pair[1].itemsize)  # so that each begins at a multiple of its size
    wide, narrow = ([pair for pair in known if (pair[1].itemsize > 2) is first] for first in (True, False))
    entries: dict[str, Any] = {}
    with replacing(path, file_kind(kind)) as temporary, temporary.open("rb+") as file:
        start = file.seek(8 + room)
        for name, tensor in chain(wide, zip(later_names, later, strict=True), narrow):
            first = file.tell() - start
            if tensor.numel():
                file.write(tensor.detach().cpu().flatten().clone().view(torch.uint8).numpy().data)
            offsets = [first, file.tell() - start]
            entries[name] = {"dtype": _DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
        metadata = {"crc32": _checksum_on_disk(text, file, start, entries), "rikugan": text}
        header = json.dumps({"__metadata__": metadata, **entries}, separators=(",", ":")).encode()
        file.seek(0)
        file.write(room.to_bytes(8, "little") + header.ljust(room))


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


def read(path: PathLike, kind: str, newest: int, *, mapped: bool = False) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """With `mapped` the tensors stay on disk, and the system reads their pages as they are used."""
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
            tensors = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
        if mapped:
            with file.open("rb") as raw:
                entries = json.loads(raw.read(int.from_bytes(raw.read(8), "little")))
                found = _checksum_on_disk(header["rikugan"], raw, raw.tell(), {name: entries[name] for name in tensors})
        else:
            tensors = {name: tensor.clone() for name, tensor in tensors.items()}
            found = _checksum(header["rikugan"], tensors)
    except OSError as error:
        raise FileError(f"Can't read {file}: {error.strerror or error}.") from error
    except (SafetensorError, ValueError) as error:
        raise FileError(
            f"{file} is truncated, damaged, or not a Rikugan {kind} ({error}). Copy or save it again."
        ) from error
    if header.get("crc32") != found:
        raise FileError(f"{file} is damaged: its contents don't match their checksum. Copy or save it again.")
    return document, tensors


@contextmanager
def reading(
    path: PathLike, kind: str, newest: int, *, mapped: bool = False
) -> Iterator[tuple[dict[str, Any], dict[str, Tensor]]]:
    """`read`, for a block that takes the contents apart. Whatever it finds missing or misshapen is the file's fault."""
    contents = read(path, kind, newest, mapped=mapped)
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


def _checksum_on_disk(text: str, file: BinaryIO, start: int, entries: Mapping[str, Any]) -> str:
    """The same sum, a block at a time. `entries` are the header's, and `start` is where it ends."""
    total = zlib.crc32(text.encode())
    for name in sorted(entries):
        total = zlib.crc32(name.encode(), total)
        first, last = entries[name]["data_offsets"]
        file.seek(start + first)
        for at in range(first, last, _BLOCK_BYTES):
            total = zlib.crc32(file.read(min(_BLOCK_BYTES, last - at)), total)
    return f"{total:08x}"
