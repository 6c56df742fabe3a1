"""An index's folder and its file, described in docs/formats.md. One unit is read without the others."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from rikugan.core import tensorfile
from rikugan.core.errors import Advice, FileError
from rikugan.core.files import Reserved, require_version
from rikugan.core.limits import parse_json
from rikugan.jobs.checkpoints import CorpusCursor
from rikugan.methods.index import pictures
from rikugan.methods.index.bins import BINS
from rikugan.methods.index.tally import TOP, IndexSettings, Tally
from rikugan.model.inputs.labels import Vocabulary
from rikugan.model.stamp import ModelStamp

FORMAT_VERSION = 2
INDEX, LABELS, DICTIONARY = "index.safetensors", "labels.json", "dictionary.sae"
_PER_UNIT = "unit/"


@dataclass(frozen=True)
class IndexInfo:
    model: ModelStamp
    site: str
    dictionary: str | None
    """Its digest. None for the site's own neurons."""
    units: str
    """The dictionary's kind, or "neurons"."""
    n_units: int
    signed: bool
    settings: IndexSettings
    corpus: str = ""
    n_tokens: int = 0
    """Without attention sinks and special tokens."""
    ledger: CorpusCursor = CorpusCursor()  # noqa: RUF009 (frozen)
    """How far the corpus has been read. Files have it under this name."""
    complete: bool = False
    """False if the run that wrote it had not reached the end of its corpus."""
    format_version: int = FORMAT_VERSION
    image_id: int | None = None
    """In an index of images, the id that stands for a patch."""

    @property
    def images(self) -> bool:
        return self.image_id is not None

    @property
    def warning(self) -> str | None:
        """Version 1 put no BOS before a window, and knew of no attention sink but position 0."""
        if self.format_version > 1:
            return None
        return (
            "An earlier Rikugan made this index. It may lack the first word of each text and count attention sinks "
            "as words, so build it again."
        )

    @property
    def n_windows(self) -> int:
        return self.ledger.shards

    @property
    def subject(self) -> str:
        what = "neurons" if self.dictionary is None else f"features of the {self.units} dictionary {self.dictionary}"
        return f"the {what} at {self.site} of {self.model.name}"

    @classmethod
    def from_document(cls, document: Mapping[str, Any]) -> IndexInfo:
        document = {"image_id": None, **document}
        given = {name: document[name] for name in cls.__dataclass_fields__}
        nested = {"model": ModelStamp, "settings": IndexSettings, "ledger": CorpusCursor}
        return cls(**given | {name: kind(**given[name]) for name, kind in nested.items()})


class Spellings(Vocabulary):
    """The tokens that an index holds, in place of a tokenizer."""

    def __init__(self, ids: Tensor, ends: Tensor, text: Tensor) -> None:
        super().__init__(None)
        self.ids, self._ends, self._text = ids, ends, text.numpy().tobytes()

    def _spell(self, token: int) -> bytes:
        at = int(torch.searchsorted(self.ids, token))
        return self._text[int(self._ends[at - 1]) if at else 0 : int(self._ends[at])]


def write(file: Reserved, info: IndexInfo, tally: Tally, vocabulary: Vocabulary) -> None:
    tally.sort()
    units = {f"{name}/{column}": x for name, table in tally.lists.items() for column, x in table.items()}
    units["counts"] = tally.counts.int() if tally.n_tokens < 2**31 else tally.counts
    used = torch.cat([(table["ids"].flatten() + 1).bincount().nonzero()[:, 0] - 1 for table in tally.lists.values()])
    ids = used[used >= 0].unique()
    spelt = [pictures.MARK.encode() if token == info.image_id else vocabulary.bytes_of(token) for token in ids.tolist()]
    rows = [x.numpy() for _, x in sorted(units.items())]
    top = tally.lists[TOP]
    shared = {
        "tokens/ids": ids,
        "tokens/ends": torch.tensor([len(piece) for piece in spelt], dtype=torch.long).cumsum(0),
        "tokens/bytes": torch.tensor(list(b"".join(spelt)), dtype=torch.uint8),
        "peaks/ids": top["ids"][..., info.settings.before],
        "peaks/values": top["values"][..., info.settings.before],
        "positive": tally.counts[:, :BINS].sum(1),
        "checksums": torch.tensor([_checksum(x[unit] for x in rows) for unit in range(info.n_units)]),
    }
    tally.drop_unused_pictures()
    shared |= pictures.to_tensors(tally.pictures) if info.images else {}
    thumbnails = {pictures.BYTES: shared.pop(pictures.BYTES)} if info.images else {}
    document = asdict(info) | {"shared_crc32": _checksum(x.numpy() for _, x in sorted(shared.items()))}
    tensors = {f"{_PER_UNIT}{name}": x for name, x in units.items()} | shared | thumbnails
    tensorfile.write(file, "index", FORMAT_VERSION, document, tensors)


def read_tally(folder: Path) -> Tally:
    """All of it, to go on from."""
    with tensorfile.reading(folder / INDEX, "index", FORMAT_VERSION) as (document, tensors):
        units = {name.removeprefix(_PER_UNIT): x for name, x in tensors.items() if name.startswith(_PER_UNIT)}
        return Tally(
            lists_in(units), units["counts"].long(), document["n_tokens"], pictures=pictures.from_tensors(tensors)
        )


def lists_in(units: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    lists: dict[str, dict[str, Tensor]] = {}
    for name, column in (name.split("/") for name in units if "/" in name):
        lists.setdefault(name, {})[column] = units[f"{name}/{column}"]
    return lists


class Opened:
    """One version of the file, even if a running job replaces it meanwhile."""

    def __init__(self, file: Path, handle: Any) -> None:
        self._file, self._handle = file, handle
        header = handle.metadata() or {}
        self._document = parse_json(header.get("rikugan", "{}"))
        if not isinstance(self._document, dict) or self._document.get("kind") != "index":
            raise FileError(f"{file} is a safetensors file, but not a Rikugan index.")
        require_version(self._document.get("format_version"), FORMAT_VERSION, str(file))
        self.info = IndexInfo.from_document(self._document)
        self.edition: str = header["crc32"]
        self._shared_crc32: int = self._document["shared_crc32"]

    def shared(self) -> dict[str, Tensor]:
        """What is small enough to hold: token spellings, and each unit's peaks."""
        names = sorted(name for name in self._handle.keys() if not name.startswith((_PER_UNIT, pictures.BYTES)))  # noqa: SIM118
        return self._checked({name: self._handle.get_tensor(name) for name in names}, self._shared_crc32)

    def unit(self, unit: int, checksum: int) -> dict[str, Tensor]:
        names = sorted(name for name in self._handle.keys() if name.startswith(_PER_UNIT))  # noqa: SIM118
        rows = {name.removeprefix(_PER_UNIT): self._handle.get_slice(name)[unit] for name in names}
        return self._checked(rows, checksum)

    def pictures(self, shared: Mapping[str, Tensor], rows: Mapping[str, Tensor]) -> dict[int, bytes]:
        """Those of one unit's examples."""
        used = [x for name, x in rows.items() if name.endswith("/picture")]
        if not used:
            return {}
        keys, ends, whole = shared[pictures.KEYS], shared[pictures.ENDS], self._handle.get_slice(pictures.BYTES)
        places = torch.isin(keys, torch.cat(used)).nonzero()[:, 0].tolist()
        return {int(keys[n]): whole[int(ends[n - 1]) if n else 0 : int(ends[n])].numpy().tobytes() for n in places}

    def top_tokens(self, places: Tensor) -> Tensor:
        """[place, context]: the token ids of top examples, each given by its unit and its rank there."""
        ids: Tensor = self._handle.get_tensor(f"{_PER_UNIT}{TOP}/ids")
        return ids[places[:, 0], places[:, 1]]

    def _checked(self, tensors: dict[str, Tensor], expected: int) -> dict[str, Tensor]:
        if _checksum(x.numpy() for x in tensors.values()) != expected:
            raise FileError(f"{self._file} is damaged: it doesn't match its checksum. Copy it again, or rebuild it.")
        return {name: x.clone() for name, x in tensors.items()}


@contextmanager
def opened(folder: Path) -> Iterator[Opened]:
    file = folder / INDEX
    if not file.is_file():
        raise FileError(
            f"There is no index in {folder}. Build one" + Advice(" with `rikugan index` or p.index(site, corpus)") + "."
        )
    try:
        with safe_open(file, framework="pt") as handle:
            try:
                found = Opened(file, handle)
            except (KeyError, TypeError, ValueError) as error:
                raise SafetensorError(f"its header can't be read: {error!r}") from error
            yield found
    except OSError as error:
        raise FileError(f"Can't read {file}: {error.strerror or error}.") from error
    except SafetensorError as error:
        raise FileError(f"{file} is truncated or damaged ({error}). Copy it again, or rebuild it.") from error


def _checksum(arrays: Any) -> int:
    total = 0
    for array in arrays:
        total = zlib.crc32(array.tobytes(), total)
    return total
