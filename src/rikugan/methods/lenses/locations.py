"""Where a model's lenses are found: in the package, in the store, and in the hub's cache."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rikugan.core.errors import Advice, FileError, Remedy, RikuganWarning
from rikugan.methods.lenses.files import foreign, published
from rikugan.methods.lenses.files.lensfile import LensData
from rikugan.methods.lenses.files.tuned_base import stands_for
from rikugan.model.binding.binding import Binding
from rikugan.model.loading import hub
from rikugan.model.loading.catalog import full_id
from rikugan.model.shape import ModelShape
from rikugan.store.artifacts import LENSES, Store

SHIPPED = Path(__file__).parent / "shipped"
_FIT_ONE = ("Fit one instead.", Remedy("fit_lens", "jacobian"))


def own_file(kind: str, shape: ModelShape) -> Path:
    """Where a fit goes by default, and where Chat looks."""
    return Store().path(LENSES, kind, shape.fingerprint)


def read(path: Path, binding: Binding) -> LensData:
    """A lens of any known format, told by its contents. A folder stands for the lens in it."""
    path = _lens_in(path) if path.is_dir() else path
    if path.name in ("params.pt", "config.json") and path.exists():
        return foreign.read_tuned(path.parent, binding)
    start = b""
    with suppress(OSError), path.open("rb") as file:  # our own reader says why a file can't be read
        start = file.read(9)
    pickled = start.startswith((b"PK", b"\x80")) and not start.endswith(b"{")
    return foreign.read_jacobian(path, binding.shape) if pickled else LensData.read(path)


def _lens_in(folder: Path) -> Path:
    usual = [file for name in ("params.pt", "lens.pt") if (file := folder / name).is_file()]
    found = usual or sorted(file for file in folder.glob("[!.]*") if file.suffix in (".pt", ".lens"))
    if len(found) != 1:
        held = f"holds {', '.join(file.name for file in found):.300}" if found else "holds no .lens or .pt file"
        raise FileError(f"{folder} {held}. Name the lens's own file.")
    return found[0]


def best(kind: str, shape: ModelShape) -> LensData | None:
    """Of those on this machine, the one fitted on the most prompts. Nothing is downloaded."""
    return max(_on_this_machine(kind, shape), key=lambda data: data.n_prompts or 0, default=None)


def _on_this_machine(kind: str, shape: ModelShape) -> Iterator[LensData]:
    for file in sorted(SHIPPED.glob(f"*-{kind}.lens")):
        if (data := LensData.read(file)).model.matches(shape):
            yield replace(data, origin="Shipped with Rikugan, and fitted on model-written passages and chats.")
    if kind == "jacobian" and (cached := _cached(shape)) is not None:
        yield _as_published(cached, shape.name, shape)
    own = own_file(kind, shape)
    for file in Store().paths(LENSES, kind):  # a fit in another precision has another name
        if file == own or ((stamp := LensData.stamp_in(file)) is not None and stamp.matches(shape)):
            yield LensData.read(file)


def can_fetch(shape: ModelShape) -> bool:
    return _entry_for(shape) is not None and _cached(shape) is None


def fetch(model: str | None, shape: ModelShape) -> LensData:
    """Naming the `model` vouches that these weights are its own."""
    if model is None and published.published_for(shape.name) is not None and _entry_for(shape) is None:
        raise FileError(
            f"The published lens is for the main revision of {shape.name}, and this is "
            f"{shape.revision or 'a model that was changed, or not loaded by its name'}. "
            + Advice(
                f"Fit one with .fit(corpus), or if the weights are the same, use .fetch({shape.name!r}).", *_FIT_ONE
            )
        )
    model = model or shape.name
    return _as_published(download(model), model, shape)


def download(model: str, progress: hub.Progress | None = None) -> Path:
    """The lens that is published under a model's name."""
    entry = published.published_for(model)
    if entry is None:
        why = published.WITHDRAWN.get(full_id(model).lower(), f"No Jacobian lens is published for {model}.")
        raise FileError(why + " " + Advice("Fit one with .fit(corpus) or `rikugan lens fit`.", *_FIT_ONE))
    return hub.fetch_file(published.REPOSITORY, *entry, progress)


def _entry_for(shape: ModelShape) -> published.Published | None:
    """A step of a model's training has its name, but not its lens. So has a model that was changed in memory."""
    is_other = shape.revision is None or not stands_for(shape.name, "main", shape.revision)
    return None if is_other else published.published_for(shape.name)


def _cached(shape: ModelShape) -> Path | None:
    entry = _entry_for(shape)
    return None if entry is None else hub.cached_file(published.REPOSITORY, *entry)


def _as_published(file: Path, model: str, shape: ModelShape) -> LensData:
    if shape.revision is None or not stands_for(model, "main", shape.revision):
        message = f"The published lens is for {model} as it is on the hub, and can't tell whether these weights are."
        warnings.warn(message, RikuganWarning, stacklevel=4)
    origin = f"Published in {published.REPOSITORY} under the name {model}, and fitted on WikiText."
    return replace(foreign.read_jacobian(file, shape), origin=origin)
