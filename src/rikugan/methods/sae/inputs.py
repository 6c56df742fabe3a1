"""What a dictionary is trained or measured on: a corpus of text, or images and prompts. Each can be read again."""

from __future__ import annotations

import os
import random
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from rikugan.core.errors import ArgumentError, FileError, PromptError, RikuganWarning
from rikugan.core.progress import Progress, Report
from rikugan.data import records
from rikugan.data.corpus import Corpus
from rikugan.data.neutral import SENTENCES
from rikugan.data.sampled import SampledCorpus
from rikugan.engine.capture import after_bos
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.images import SUFFIXES, sample_image
from rikugan.model.inputs.prompts import Encoded, Prompt

WINDOW = 128
_SHUFFLED_TOKENS = 2**20
_SORTED_TOGETHER = 128
_RESERVED = range(31, 32 * 16, 32)
"""The inputs that a training keeps back to measure itself on."""


class Inputs(ABC):
    description: str
    images = False
    repeatable = True

    @abstractmethod
    def read(self) -> Iterator[Encoded]: ...

    @abstractmethod
    def shuffled(self, seed: int, *, reserving: bool) -> Iterator[Encoded]: ...

    @abstractmethod
    def reserved(self) -> list[Encoded]: ...

    @abstractmethod
    def count(self) -> int | None: ...

    def name(self, number: int) -> str:
        """An input's file, if it came from one."""
        return ""

    def reported(self, report: Report) -> Iterator[Encoded]:
        """`read`, telling how many have been taken."""
        total = self.count()
        for done, prompt in enumerate(self.read(), 1):
            yield prompt
            report(Progress(done, total))


class _Text(Inputs):
    def __init__(self, binding: Binding, corpus: Corpus) -> None:
        self._binding, self._corpus, self.description = binding, corpus, corpus.description
        self.repeatable = corpus.repeatable

    def read(self) -> Iterator[Encoded]:
        return map(Encoded, self._corpus.windows(self._binding, WINDOW))

    def shuffled(self, seed: int, *, reserving: bool) -> Iterator[Encoded]:
        """Token ids take little room, so they are mixed over a longer stretch than activations can be."""
        kept = (window for number, window in enumerate(self.read()) if not (reserving and number in _RESERVED))
        dice = random.Random(seed)
        while stretch := list(islice(kept, max(1, _SHUFFLED_TOKENS // (self._corpus.window or WINDOW)))):
            dice.shuffle(stretch)
            for start in range(0, len(stretch), _SORTED_TOGETHER):  # by length, which spares padding
                yield from sorted(stretch[start : start + _SORTED_TOGETHER], key=lambda window: len(window.ids))

    def reserved(self) -> list[Encoded]:
        return list(islice(self.read(), _RESERVED.start, _RESERVED.stop, _RESERVED.step))

    def count(self) -> int | None:
        return self._corpus.count(self._binding, WINDOW)


class _Prompts(Inputs):
    images = True

    def __init__(self, binding: Binding, items: Sequence[Any], description: str) -> None:
        self._binding, self._items, self.description = binding, items, description

    def read(self) -> Iterator[Encoded]:
        return map(self._encoded, range(len(self._items)))

    def shuffled(self, seed: int, *, reserving: bool) -> Iterator[Encoded]:
        numbers = [number for number in range(len(self._items)) if not (reserving and number in _RESERVED)]
        random.Random(seed).shuffle(numbers)
        return map(self._encoded, numbers)

    def reserved(self) -> list[Encoded]:
        return [self._encoded(number) for number in _RESERVED if number < len(self._items)]

    def count(self) -> int | None:
        return len(self._items)

    def name(self, number: int) -> str:
        item = self._items[number] if isinstance(self._items, list) else None
        item = item.image if isinstance(item, Prompt) else item
        return Path(item).name if item is not None and _is_image_file(item) else ""

    def _encoded(self, number: int) -> Encoded:
        item = self._items[number]
        if isinstance(item, Mapping) and "image" in item:  # a dataset's row
            item = Prompt((self._binding.traits.reads_text and item.get("text")) or "", image=item["image"])
        try:
            return after_bos(self._binding, Path(item) if _is_image_file(item) else item)
        except PromptError as error:
            raise PromptError(f"Input {number}: {error}") from None


def inputs_of(binding: Binding, source: Any) -> Inputs:
    if isinstance(source, Inputs):
        return source
    if isinstance(source, Corpus):
        return _Text(binding, source)
    if source is None:
        raise ArgumentError("This needs a corpus: a file, a folder, a dataset, or a list of texts, prompts or images.")
    if binding.traits.reads_images and "image" in (getattr(source, "column_names", None) or ()):
        if not hasattr(source, "__len__"):
            raise ArgumentError("Images are read in a shuffled order. Load this dataset without streaming=True.")
        return _Prompts(binding, source, f"a dataset of {len(source):,} images")
    listed = [source] if isinstance(source, str | os.PathLike | Prompt | Image.Image) else source
    if not isinstance(listed, list | tuple) or not (
        holds_images(binding, listed) or any(isinstance(x, Prompt) for x in listed)
    ):
        return _Text(binding, Corpus(source))
    items = [found for item in listed for found in _images_in(binding, item) or [item]]
    for file in (Path(item).expanduser() for item in items if isinstance(item, os.PathLike) or _is_image_file(item)):
        if not (_is_image_file(file) and file.is_file()):
            raise FileError(f"{file} is no image file, nor a folder of them. Give texts beside images as rk.Prompt.")
    prompts = _Prompts(binding, items, f"{len(items):,} images or prompts")
    prompts.images = holds_images(binding, items)
    return prompts


def holds_images(binding: Binding, items: Sequence[Any]) -> bool:
    def is_image(item: Any) -> bool:
        pictured = isinstance(item, Image.Image) or (isinstance(item, Prompt) and item.has_images)
        return not binding.traits.reads_text or pictured or _is_image_file(item) or bool(_images_in(binding, item))

    return any(map(is_image, items))


def names_images(sources: Sequence[Any]) -> bool:
    """Whether any is an image's file, or a folder that holds one."""
    folders = (Path(source).expanduser() for source in sources)
    return any(
        _is_image_file(path) or (path.is_dir() and any(map(_is_image_file, path.rglob("*")))) for path in folders
    )


def usual_sample(binding: Binding, *, images: bool) -> Inputs:
    """Something to measure a dictionary on when no corpus is given."""
    if not binding.traits.reads_text or (images and binding.traits.reads_images):
        fractal = Image.effect_mandelbrot((224, 224), (-0.8, 0.05, -0.7, 0.15), 100)
        drawn = [sample_image(), ImageOps.colorize(ImageOps.equalize(fractal), "#203820", "#f0d8a0", "#a04828")]
        return _Prompts(binding, drawn, "two built-in drawings")
    if binding.vocabulary.tokenizer is None and not binding.traits.generates:
        raise ArgumentError(f"{binding.shape.name} has no tokenizer, and writes no text. Give a corpus of token ids.")
    if binding.vocabulary.tokenizer is None:
        return _Text(binding, SampledCorpus(4, min(32, binding.shape.context_length or 32)))
    text = _Text(binding, Corpus([" ".join(SENTENCES)]))
    text.description = "a built-in sample of English"
    return text


def _is_image_file(item: Any) -> bool:
    named = isinstance(item, os.PathLike) or (isinstance(item, str) and "\n" not in item and len(item) < 4096)
    if not named or Path(item).suffix.lower() not in SUFFIXES:
        return False
    return isinstance(item, os.PathLike) or " " not in item or os.path.exists(item)  # noqa: PTH110 (never raises)


def _images_in(binding: Binding, item: Any) -> list[Path]:
    """A folder's image files at any depth, in order of name, for a model that sees. Or those that a file lists."""
    if not binding.traits.reads_images or not isinstance(item, str | os.PathLike):
        return []
    if not binding.traits.reads_text and Path(item).suffix.lower() == ".txt":
        return _listed_in(Path(item).expanduser())
    if not os.path.isdir(folder := os.path.expanduser(item)):  # noqa: PTH111, PTH112 (neither raises)
        return []
    inside = (file for file in Path(folder).rglob("*") if _is_image_file(file) and file.is_file())
    found = sorted(file for file in inside if not any(part.startswith(".") for part in file.relative_to(folder).parts))
    if phones := [file for file in Path(folder).rglob("[!.]*") if file.suffix.lower() in (".heic", ".heif")]:
        said = f"{len(phones):,} HEIC images in {folder} are left out, such as {phones[0].name}. Save them as JPEG."
        warnings.warn(said, RikuganWarning, stacklevel=2)
    if not binding.traits.reads_text and not found:
        raise FileError(f"The folder {folder} has no file that ends in {', '.join(SUFFIXES)}.")
    return found


def _listed_in(listing: Path) -> list[Path]:
    """One on each line, from the listing's own folder. Windows copies a path with quotes around it."""
    names = (line.strip().strip('"') for line in "".join(records.pieces(listing)).splitlines())
    if not (found := [listing.parent / Path(name).expanduser() for name in names if name]):
        raise FileError(f"{listing} lists no image. Write one file's name on each line.")
    return found
