"""Keeping a model's identity up to date while its owner trains it, edits it and switches its adapters."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from threading import get_ident
from typing import Any

from torch import nn

from rikugan.model.identity.digests import Digests, digests_of, still_has
from rikugan.model.identity.fingerprint import Identity, sampled_fingerprint
from rikugan.model.identity.inventory import Inventory, Place, config_fields, inventory
from rikugan.model.identity.lock import lock_of
from rikugan.model.identity.outline import Outline, mark_of
from rikugan.model.loading import origin
from rikugan.model.precision import HALVES
from rikugan.model.specs.parts import Part
from rikugan.model.weights import parameter

Slot = tuple[int, str]
"""A module's id, and the name of one of its weights."""


@dataclass(frozen=True, eq=False)
class ModelState:
    """A model as it was found at one time."""

    identity: Identity
    modules: tuple[int, ...]
    weights: list[tuple[str, Digests]]
    settings: list[tuple[str, str]]
    unseen_since: frozenset[str] = field(default_factory=frozenset)
    """The fingerprints from which only writes that no outline shows have led here, at a time that is unknown."""

    def equals(self, other: ModelState) -> bool:
        return self is other or (self.identity.fingerprint, self.modules) == (other.identity.fingerprint, other.modules)

    def still_describes(self, part: Part) -> bool:
        """Whether one part of the model is now as it was then. It reads that part's weights."""

        def inside(path: str) -> bool:
            return f"{path}.".startswith(f"{part.path}.")

        now, known = inventory(part.module, part.path), [digests for path, digests in self.weights if inside(path)]
        if [text for _, text in now.settings] != [text for path, text in self.settings if inside(path)]:
            return False
        return len(known) == len(now.weights) and all(
            still_has(parameter(place.module, place.name), digests)
            for place, digests in zip(now.weights, known, strict=True)
        )


class Watch:
    """One for a model and all its successive bindings, which also share its lock."""

    def __init__(self, model: Any, sharing: Watch | None = None) -> None:
        """`sharing` watches a model with which this one shares weights. Those are only checked, where they are."""
        self.private = False
        """Set when nobody else holds the model, so that nothing can change it."""
        self._model = model
        self.lock = lock_of(model)
        self._depth = 0
        self._deferring: list[int] = []
        self._digests: dict[Slot, Digests] = {} if sharing is None else sharing._digests_for(model)
        self._marks: dict[Slot, Any] = {}
        self._outline = Outline(model)
        self._config = config_fields(model.config)
        found = inventory(model)
        self._read(found)
        self._first: Identity | None = None
        self._first_weights = origin.first_weights(model, (each.exact for each in self._digests.values()))
        self.state = self._state_of(found)

    def has_first_weights(self, modules: Iterable[nn.Module]) -> bool:
        """Whether, at the last look, these held only weights that the model had when it was first bound."""
        owners = set(map(id, modules))
        return all(x.exact in self._first_weights for (owner, _), x in self._digests.items() if owner in owners)

    def _digests_for(self, other: nn.Module) -> dict[Slot, Digests]:
        known = {_address(place): self._digests.get(_slot(place)) for place in inventory(self._model).weights}
        shared = ((place, _address(place)) for place in inventory(other).weights)
        return {_slot(place): digests for place, address in shared if address and (digests := known.get(address))}

    @contextmanager
    def holding(self) -> Iterator[None]:
        with self.lock:
            self._depth += 1
            try:
                yield
            finally:
                self._depth -= 1

    @contextmanager
    def alone(self) -> Iterator[None]:
        """For work that makes recordings and reads them at once, with no code of the user's in between."""
        with self.lock:
            private, self.private = self.private, True
            try:
                yield
            finally:
                self.private = private

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """This thread doesn't look at the outline meanwhile. It must look afterwards, before it shows what it made."""
        self._deferring.append(get_ident())
        try:
            yield
        finally:
            self._deferring.remove(get_ident())

    def look(self, *, read: bool = False) -> ModelState:
        """The present state, going by the outline; with `read`, by every weight's values too.

        During a pass, which looked as it began, there is nothing new to see.
        """
        if not self.private and (read or get_ident() not in self._deferring) and self.lock.acquire(blocking=read):
            try:
                if not self._depth:
                    self._update(read)
            finally:
                self.lock.release()
        return self.state

    def _update(self, read: bool) -> None:
        touched = not self._outline.holds()
        if not (touched or read):
            return
        found, before = inventory(self._model), self.state
        seen = touched and self._shows_change(found)
        if touched:
            self._outline = Outline(self._model)
        # Merging an adapter writes through `.data`, so after any change every weight is read.
        if (seen or read) and (self._read(found) or seen):
            unseen = frozenset() if seen else before.unseen_since | {before.identity.fingerprint}
            self.state = replace(self._state_of(found), unseen_since=unseen)

    def _shows_change(self, found: Inventory) -> bool:
        """False for what a pass itself touches: training flags, cached rotations, offloaded weights."""
        config, self._config = self._config, config_fields(self._model.config)
        return (
            config != self._config
            or found.settings != self.state.settings
            or tuple(map(id, self._model.modules())) != self.state.modules
            or {_slot(place): _mark(place) for place in found.weights} != self._marks
        )

    def _read(self, found: Inventory) -> bool:
        """Bring every weight's digests up to date, and say whether any has changed."""
        known, by_tensor = self._digests, dict[Any, Digests]()
        self._marks = {_slot(place): _mark(place) for place in found.weights}
        current = {}
        for place in found.weights:
            slot = _slot(place)
            tensor = self._marks[slot] or slot  # tied weights are read once
            if tensor not in by_tensor:
                weight = parameter(place.module, place.name)
                same = slot in known and weight.is_cpu == (known[slot].sums is None) and still_has(weight, known[slot])
                by_tensor[tensor] = known[slot] if same else digests_of(weight)
            current[slot] = by_tensor[tensor]
        self._digests = current
        return current != known

    def _state_of(self, found: Inventory) -> ModelState:
        weights = [(place.path, self._digests[_slot(place)]) for place in found.weights]
        texts = [text for _, text in found.settings]
        identity = Identity.of([digests for _, digests in weights], self._sampled(), self._config, texts)
        first = self._first = self._first or origin.first_identity(self._model, identity)
        if first.fingerprint == identity.fingerprint:
            identity = first
        elif first.sampled == identity.sampled and not _is_cast_of(identity, first):
            identity = replace(identity, sampled=None)
        return ModelState(identity, tuple(map(id, self._model.modules())), weights, found.settings)

    def _sampled(self) -> str:
        """Format version 1 sampled every parameter, those of idle adapters too, and no buffer."""

        def sample(module: nn.Module, name: str) -> bytes:
            return (self._digests.get((id(module), name)) or digests_of(parameter(module, name))).sample

        modules = self._model.modules()
        return sampled_fingerprint([sample(m, name) for m in modules for name, _ in m.named_parameters(recurse=False)])


def _is_cast_of(identity: Identity, first: Identity) -> bool:
    rounded = (identity.weights["exact"] == first.weights[half] for half in HALVES)
    return any(rounded) and (identity.config, identity.modules) == (first.config, first.modules)


def _slot(place: Place) -> Slot:
    return id(place.module), place.name


def _address(place: Place) -> Any:
    """None for an offloaded weight."""
    tensor = getattr(place.module, place.name)
    return None if tensor.is_meta else (tensor.device, tensor.data_ptr(), tensor.shape, tensor.dtype)


def _mark(place: Place) -> Any:
    """None for an offloaded weight, which accelerate replaces at every pass."""
    tensor = getattr(place.module, place.name)
    return None if tensor.is_meta else (id(tensor), *mark_of(tensor))
