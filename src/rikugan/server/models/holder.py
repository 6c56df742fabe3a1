"""The models that the server holds: finding one, loading one, and freeing one."""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from rikugan.api import Prober
from rikugan.api.loading import prober_of, require_text_tower
from rikugan.check import CheckReport, check
from rikugan.core.errors import (
    Advice,
    CancelledError,
    FileError,
    MemoryBudgetError,
    OtherModelError,
    Remedy,
    RikuganError,
)
from rikugan.core.files import size_text
from rikugan.core.memory import release_memory
from rikugan.core.progress import Progress
from rikugan.model.loading import hub, loader
from rikugan.model.loading.catalog import full_id
from rikugan.model.loading.options import LoadOptions
from rikugan.model.shape import ModelShape
from rikugan.recording import saving
from rikugan.recording.recording import Recording
from rikugan.recording.ring import Ring
from rikugan.server.diff.messages import Derivation
from rikugan.server.errors import BusyError, NoModelError, log
from rikugan.server.folders import model_source
from rikugan.server.jobs.job import Job
from rikugan.server.jobs.queue import JobQueue
from rikugan.server.messages import LoadModel
from rikugan.server.models.held import HeldModel
from rikugan.server.models.history import LoadHistory, PastLoad
from rikugan.server.models.opening import OpeningExample, opening_example
from rikugan.server.settings import Settings
from rikugan.server.why.messages import AskWhy
from rikugan.store.artifacts import Store

T = TypeVar("T")
_SECONDS_TO_COMPLETE = 30


class ModelHolder:
    """Models come and go in the lane `load`, one at a time. Any thread may look one up."""

    def __init__(
        self, settings: Settings, jobs: JobQueue, ring: Ring, store: Store, on_change: Callable[[], None]
    ) -> None:
        self.last_load: Job[Any] | None = None
        self.presented: str | None = None
        """The recording that a page opens on while no model is current."""
        self.altered: dict[tuple[str, str | None, str], str] = {}
        """By name, revision and precision, the fingerprint of a served model that `rk.load` may not give again."""
        self.history = LoadHistory(store)
        self._of_the_command_line: PastLoad | None = None
        self._held: list[HeldModel] = []
        self._current: HeldModel | None = None
        self._settings, self._jobs, self._ring, self._store, self._on_change = settings, jobs, ring, store, on_change

    @property
    def held(self) -> list[HeldModel]:
        """In the order in which they were loaded."""
        return [each.up_to_date() for each in self._held]

    @property
    def current(self) -> HeldModel | None:
        """The one for requests that name none. While it is being replaced there is none, whatever else is held."""
        return None if (held := self._current) is None else held.up_to_date()

    @property
    def loading(self) -> Job[Any] | None:
        return None if self.last_load is None or self.last_load.finished else self.last_load

    def find(self, handle: str | None) -> HeldModel | None:
        """By default the current one. A name will do too: of several that have it, the current or the newest."""
        if handle is None:
            return self.current
        held = sorted(self.held, key=lambda each: each is self._current)
        found = [each for each in held if each.handle == handle] or [each for each in held if each.is_called(handle)]
        return found[-1] if found else None

    def get(self, handle: str | None = None) -> HeldModel:
        if (held := self.find(handle)) is not None:
            return held
        if handle is not None and self._held:
            raise NoModelError(self.why_not_held(handle))
        if self.loading is not None:
            raise NoModelError(f"{self.loading.subject} is still loading. Try again when it is ready.")
        said = "No model is loaded. Load one first."
        raise NoModelError(Advice(said, said, Remedy("load_model", "gpt2")))

    def why_not_held(self, handle: str) -> str:
        return f"{handle:.200} is not loaded; {_names(self._held)}. Load it first."

    def maker(self, shape: ModelShape) -> HeldModel:
        """The model that made a recording. Failing that its namesake, which says how it differs when it is used."""
        held = self.held
        if found := [x for x in held if x.is_same_as(shape)] or [x for x in held if x.shape.name == shape.name]:
            return found[-1]
        text = f"This was made by {shape.name}, which isn't loaded. Load that model first."
        raise NoModelError(Advice(text, text, Remedy("load_model", shape.name)))

    def attach(self, recording: Recording) -> Recording:
        """Give a recording its model, if that is held. Without it the recording stays viewable."""
        if not recording.attached:
            with suppress(RikuganError):
                self.maker(recording.shape).prober.attach(recording)
        return recording

    def opening_whys(self) -> list[AskWhy]:
        """Of the models that the server loaded itself."""
        return [x.opening_why for x in self._held if x.opening_why is not None and x.prober.binding.watch.private]

    def holds(self, held: HeldModel) -> bool:
        return held in self._held

    def use(self, held: HeldModel) -> None:
        """Make a held model the current one."""
        self._require_settled()
        self._current = held
        self._on_change()

    def load(
        self,
        name: str,
        *,
        keep: bool = False,
        key: str | None = None,
        base: str | None = None,
        like: str | None = None,
        zero_shot: list[str] | None = None,
    ) -> Job[None]:
        """The new model becomes the current one. Without `keep`, it replaces that one and any of its own name."""
        source, options, reach = self._how_to_load(name, base, like)
        labels = (options if zero_shot is None else replace(options, zero_shot=zero_shot)).labels
        asked = LoadModel.model_construct(
            type="load", id=key, name=name, keep=keep, base=base, like=like, zero_shot=zero_shot
        )
        job = Job[None]("load", "load", subject=name, request=asked, on_change=self._on_change)

        def report(stage: str, done: int = 0, total: int | None = None) -> None:
            if job.cancel.is_set():
                raise CancelledError(f"Loading {name} was cancelled.")
            job.report(Progress(done, total, stage))

        def work() -> None:
            report("Finding the model")
            found = loader.locate(source, **options.source, reach=reach)
            require_text_tower(found, labels)
            replaced = [x for x in self._held if not keep and (x is self._current or x.shape.name == found.name)]
            _require_room(found, options, replaced, [x for x in self._held if x not in replaced])
            loader.download(found, lambda file, done, total: report(f"Downloading {file}", done, total))
            report("Reading the weights")
            self._release(replaced)  # only now, so that a misspelt name costs nothing
            prober = prober_of(found, loader.read(found, **options.placement), labels)
            prober.binding.watch.private = True
            report("Checking every site")
            checked = check(prober.binding, images=False)
            report("Running the first prompt")
            self.history.note(prober, None if hub.is_commit(found.revision) else found.revision)
            if options is self._settings.options:
                self._of_the_command_line = self.history.of(prober.shape.fingerprint)
            self._install(prober, None, checked)

        return self.begin(job, work)

    def _how_to_load(
        self, name: str, base: str | None, like: str | None
    ) -> tuple[str, LoadOptions, Callable[[str], str]]:
        """Its source, its options, and what finds an adapter's base.

        Only the model of the command line, just as it was named there, may run code or lie outside the folders.
        """
        settings, reach = self._settings, partial(model_source, folders=self._settings.folders)
        named = settings.model is not None and full_id(name) == full_id(settings.model)
        source = name if named else reach(name)
        past = None if like is None else self.history.of(like) or next(iter(self.history.named(like)), None)
        if named and base is None and (past is None or past.is_of_same_files(self._of_the_command_line)):
            own = settings.options
            return source, own if past is None else replace(own, zero_shot=past.arguments.get("zero_shot")), str
        options = replace(
            settings.options, revision=None, trust_remote_code=False, task=None, base=base, zero_shot=None
        )
        if past is not None:
            given = past.arguments
            options = replace(
                options,
                revision=past.revision,
                dtype=past.dtype,
                task=given.get("task"),
                base=base or given.get("base"),
                quantize=given.get("quantization_config"),
                dequantize=given.get("dequantize", False),
                zero_shot=given.get("zero_shot"),
            )
        return source, options, reach

    def adopt(self, prober: Prober, opening: Recording | None, question: AskWhy | None = None) -> Job[None]:
        """Serve a model that is already in memory."""
        job = Job[None]("load", "load", subject=prober.shape.name, on_change=self._on_change)

        def work() -> None:
            job.report(Progress(0, None, "Running the first prompt"))
            self.history.note(prober, None)
            self._install(prober, opening, None, question)

        return self.begin(job, work)

    def derive(self, prober: Prober, parent: HeldModel, how: Derivation, *, switch: bool) -> HeldModel:
        """Hold a model that shares its parent's weights, unless that very model is held. For a job of `begin`.

        It gets a name of its own, by which the page tells its work from its parent's.
        """
        binding = prober.binding
        if (held := next((x for x in self.held if x.handle == binding.shape.fingerprint), None)) is None:
            binding.shape, prober.model.config.name_or_path = replace(binding.shape, name=how.name), how.name
            binding.watch.private = parent.prober.binding.watch.private
            self.history.note_derived(binding.shape, how)
            held = self._add(prober, opening_example(prober, explained=False).recording)
            held.parent, held.derived = parent, how
        self._current = held if switch else self._current
        self._changed()
        return held

    def present(self, recording: Recording) -> None:
        """Show a recording with no model."""
        self.presented = self._kept(recording)

    def _kept(self, recording: Recording) -> str:
        self._ring.put(key := secrets.token_hex(6), recording)
        return key

    def unload(self, handle: str | None = None) -> Job[None]:
        """Cancel a model's jobs and free it. By default that is the current one, and a load is cancelled too."""
        loading = self.loading if handle is None else None
        leaving = [self.get(handle)] if loading is None or self._current is not None else []
        if loading is not None:
            self._jobs.cancel(loading.id)
        job = Job[None]("unload", "load", on_change=self._on_change)
        return self._jobs.submit(job, lambda: self._release(leaving), self._fall_back)

    def close(self) -> None:
        """Returns once every job has let go of its model."""
        self._held, self._current = [], None
        self._jobs.stop()

    def _require_settled(self) -> None:
        if self.loading is not None:
            raise BusyError(f"{self.loading.subject} is loading. Wait for it, or cancel it.")

    def begin(self, job: Job[T], work: Callable[[], T]) -> Job[T]:
        """A job of the lane `load` that brings a model."""
        self._require_settled()
        self.last_load = self._jobs.submit(job, work, self._fall_back)
        return job

    def _fall_back(self) -> None:
        if self._current not in self._held:
            self._current = self._held[-1] if self._held else None

    def _install(
        self, prober: Prober, opening: Recording | None, report: CheckReport | None, question: AskWhy | None = None
    ) -> None:
        self._release([x for x in self._held if x.handle == prober.shape.fingerprint])
        explained = self._settings.opening_why
        example = opening_example(prober, explained=explained) if opening is None else OpeningExample(copy(opening))
        held = self._add(prober, example.recording)
        if question is not None:
            held.opening_why = question.model_copy(update={"recording": held.opening})
        elif example.until is not None:
            held.opening_why = AskWhy(recording=held.opening, target=example.target, until=example.until)
        held.check, self._current = report, held
        self._changed()

    def _add(self, prober: Prober, opening: Recording) -> HeldModel:
        held = HeldModel(prober, self._kept(opening), self._jobs, self._store, self._settings.folders, self._changed)
        self._held = [*self._held, held]
        for entry in self._ring.entries().values():
            if entry.recording is not None:
                self.attach(entry.recording)
        return held

    def _changed(self) -> None:
        for shape in (held.shape for held in self._held if held.derived is None):
            if shape.identity is not None and shape.identity.checkpoint is None:
                self.altered[shape.name, shape.revision, shape.dtype] = shape.fingerprint
        self._on_change()

    def _release(self, leaving: list[HeldModel]) -> None:
        """Their recordings stay viewable, and nothing keeps their weights alive. The list is emptied."""
        if not leaving:
            return
        while leaving:
            self._remove(leaving.pop())
        release_memory()

    def _remove(self, held: HeldModel) -> None:
        if not self.holds(held):
            return
        for child in [each for each in self._held if each.parent is held]:
            self._remove(child)
        self._held = [each for each in self._held if each is not held]
        if held is self._current:
            self.presented, self._current = held.latest, None
        for handle in held.handles:
            self._jobs.stop(handle)
        self._detach_from(held)

    def _detach_from(self, held: HeldModel) -> None:
        """Lean recordings are made whole while there is time and room: those on show first, and then the newest."""
        pinned, deadline = self._ring.pinned(), time.monotonic() + _SECONDS_TO_COMPLETE
        entries, room = self._ring.entries(), saving.MOST_WHOLE_BYTES
        newest_first = list(entries)[::-1]
        for key in sorted(newest_first, key=lambda key: key not in pinned):
            rec = entries[key].recording
            if rec is None or rec.source is None or rec.source.binding.watch is not held.prober.binding.watch:
                continue
            try:
                if rec.lean and (size := rec.save_plan(lean=True).whole_bytes) <= room:
                    with suppress(CancelledError, OtherModelError, FileError, MemoryBudgetError):  # it stays lean
                        rec.segments = saving.made_whole(rec, self._ring.largest_full, deadline)
                        room -= size
                        self._ring.update(key)
                rec.detach(lean=True)
            except RikuganError as error:
                log.warning("The recording %s still holds its model: %s", key, error)


def _names(held: Sequence[HeldModel]) -> str:
    return " and ".join(each.shape.name for each in held) + (" is" if len(held) == 1 else " are")


def _require_room(
    found: loader.ModelCheckpoint, options: LoadOptions, replaced: Sequence[HeldModel], kept: Sequence[HeldModel]
) -> None:
    freed = sum(each.n_bytes for each in replaced)
    try:
        loader.require_room(
            found,
            options.device,
            options.dtype,
            options.device_map,
            dequantize=options.dequantize,
            quantization_config=options.quantize,
            to_be_freed=freed,
        )
    except MemoryBudgetError:
        needed = loader.estimate(found, options.device, options.dtype, dequantize=options.dequantize)
        if needed is None or not kept:
            raise
        free, taken = size_text(needed.free_bytes + freed), size_text(sum(each.n_bytes for each in kept))
        raise MemoryBudgetError(
            f"{needed.what} would take about {size_text(needed.n_bytes)}, and {free} is free while {_names(kept)} "
            f"loaded, in {taken}. Unload a model first. To hold both, start the server with smaller weights: "
            "--dtype or --quantize."
        ) from None
