"""The server's one model: loading it, unloading it, and telling every client."""

from __future__ import annotations

import ctypes
import gc
import secrets
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import replace
from typing import TypeVar

import torch

from rikugan.api import Prober
from rikugan.check import CheckReport, check
from rikugan.core.errors import CancelledError, PromptError, RikuganError
from rikugan.core.progress import Progress
from rikugan.model.inputs.images import sample_image
from rikugan.model.inputs.vision import blank_image
from rikugan.model.loading import loader
from rikugan.model.loading.catalog import full_id
from rikugan.model.shape import ModelShape
from rikugan.recording.recording import Recording
from rikugan.recording.ring import Ring
from rikugan.server.chat.lenses import LensService
from rikugan.server.errors import BusyError, NoModelError, log
from rikugan.server.features.service import Indexes
from rikugan.server.folders import model_source
from rikugan.server.jobs.job import Job
from rikugan.server.jobs.queue import JobQueue
from rikugan.server.prune.service import Pruner
from rikugan.server.settings import OPENING_PROMPT, Settings

T = TypeVar("T")


class ModelHost:
    def __init__(self, settings: Settings, jobs: JobQueue, ring: Ring, on_change: Callable[[], None]) -> None:
        self.prober: Prober | None = None
        self.lenses: LensService | None = None
        self.pruner: Pruner | None = None
        self.indexes = Indexes(settings.folders)
        self.check: CheckReport | None = None
        self.last_load: Job[None] | None = None
        self.opening: str | None = None
        """The id of the example run made when the model arrived, so that the page never opens empty."""
        self.altered: dict[tuple[str, str | None, str], str] = {}
        """By name, revision and precision, the fingerprint of a served model that `rk.load` may not give again."""
        self._settings = settings
        self._jobs = jobs
        self._ring = ring
        self._on_change = on_change
        self._served = ""
        """The fingerprint of the model that `lenses`, `pruner` and `check` are for."""

    def require(self) -> Prober:
        prober = self.prober
        if prober is not None:
            self._follow(prober)
            return prober
        if self.loading is not None:
            raise NoModelError(f"{self.loading.subject} is still loading. Try again when it is ready.")
        raise NoModelError("No model is loaded. Load one first, for example with `load gpt2`.")

    def _follow(self, prober: Prober) -> None:
        """A model that a notebook shares with the page can change, and nothing measured before then is of it."""
        fingerprint = prober.shape.fingerprint
        if fingerprint != self._served:
            self._served, stale = fingerprint, self.lenses
            self._note_if_altered(prober.shape)
            self.check, self.lenses = None, LensService(prober, self._on_change)
            self.pruner = Pruner(prober, self._jobs, self._settings.folders)
            if stale is not None and stale.fit is not None:
                self._jobs.cancel(stale.fit.id)
            self._on_change()

    def _note_if_altered(self, shape: ModelShape) -> None:
        if shape.identity is not None and shape.identity.checkpoint is None:
            self.altered[shape.name, shape.revision, shape.dtype] = shape.fingerprint

    def require_lenses(self) -> LensService:
        self.require()
        return self._of_the_model(self.lenses)

    def require_pruner(self) -> Pruner:
        self.require()
        return self._of_the_model(self.pruner)

    def _of_the_model(self, companion: T | None) -> T:
        if companion is None:
            raise NoModelError("The model is being changed. Try again when it is ready.")
        return companion

    def load(self, name: str) -> Job[None]:
        """Finding and downloading wait for nothing. The present model's jobs are stopped when its turn has come."""
        settings = self._settings
        trusted = settings.model is not None and full_id(name) == full_id(settings.model)
        source = name if trusted else model_source(name, settings.folders)
        options = settings.options if trusted else replace(settings.options, revision=None, trust_remote_code=False)
        job = Job[None]("load", "load", subject=name, on_change=self._on_change)

        def report(stage: str, done: int = 0, total: int | None = None) -> None:
            if job.cancel.is_set():
                raise CancelledError(f"Loading {name} was cancelled.")
            job.report(Progress(done, total, stage))

        def work() -> None:
            report("Finding the model")
            found = loader.locate(source, revision=options.revision, trust_remote_code=options.trust_remote_code)
            loader.require_room(
                found,
                options.device,
                options.dtype,
                options.device_map,
                dequantize=options.dequantize,
                to_be_freed=self.held_bytes,
            )
            loader.download(found, lambda file, done, total: report(f"Downloading {file}", done, total))
            report("Reading the weights")
            self._release()  # only now, so that a misspelt name costs nothing and two models never share the memory
            prober = Prober(*loader.read(found, **options.placement), revision=found.commit)
            prober.binding.watch.private = True
            report("Checking every site")
            self.check = check(prober.binding, images=False)
            self._install(prober)

        return self._change(job, work)

    def adopt(self, prober: Prober, opening: Recording | None) -> Job[None]:
        """Serve a model that is already in memory."""
        job = Job[None]("load", "load", subject=prober.shape.name, on_change=self._on_change)

        def work() -> None:
            job.report(Progress(0, None, "Running the first prompt"))
            self._install(prober, opening)

        return self._change(job, work)

    def present(self, recording: Recording) -> None:
        """Make a recording the one that a page opens on."""
        key = secrets.token_hex(6)
        self._ring.put(key, recording)
        self.opening = key

    def run_check(self) -> Job[None]:
        """The whole self-check, with an image where the model takes one."""
        prober = self.require()

        def work() -> None:
            self.check = prober.check()

        return self._jobs.submit(Job("check", "model", model=self._served, on_change=self._on_change), work)

    @property
    def held_bytes(self) -> int:
        return 0 if self.prober is None else self.prober.shape.n_parameters * self.prober.binding.dtype.itemsize

    @property
    def loading(self) -> Job[None] | None:
        return None if self.last_load is None or self.last_load.finished else self.last_load

    def unload(self) -> Job[None]:
        self._jobs.cancel()
        return self._jobs.submit(Job("unload", "load", on_change=self._on_change), self._release)

    def _change(self, job: Job[None], work: Callable[[], None]) -> Job[None]:
        if self.loading is not None:
            raise BusyError(f"{self.loading.subject} is loading. Wait for it, or cancel it.")
        self.last_load = self._jobs.submit(job, work)
        return job

    def _install(self, prober: Prober, opening: Recording | None = None) -> None:
        for entry in self._ring.entries().values():
            if entry.recording is not None and not entry.recording.attached:
                with suppress(RikuganError):  # another model's
                    prober.attach(entry.recording)
        self.present(_opening_run(prober) if opening is None else copy(opening))
        self.lenses = LensService(prober, self._on_change)
        self.pruner = Pruner(prober, self._jobs, self._settings.folders)
        self._note_if_altered(prober.shape)
        self.prober, self._served = prober, prober.shape.fingerprint

    def close(self) -> None:
        """Returns once every job has let go of the model."""
        self.prober, self.lenses, self.pruner = None, None, None
        self._jobs.stop()
        self.check = None
        self.indexes.close()

    def _release(self) -> None:
        """Recordings stay viewable, and nothing keeps the weights alive."""
        if self.prober is None:
            return
        self.close()
        for key, entry in self._ring.entries().items():
            try:
                if entry.recording is not None:
                    entry.recording.detach()
            except RikuganError as error:
                log.warning("The recording %s still holds its model: %s", key, error)
        gc.collect()
        if torch.cuda.is_available():
            torch.cuda.empty_cache()
        with suppress(OSError, AttributeError):
            ctypes.CDLL("libc.so.6").malloc_trim(0)  # glibc keeps freed memory from the system until asked


def _opening_run(prober: Prober) -> Recording:
    classifies = prober.binding.classifies
    try:
        return prober.run(sample_image() if classifies else OPENING_PROMPT)
    except PromptError:  # no processor, or a tiny context
        return prober.run({"pixel_values": blank_image(prober.binding.config)} if classifies else [0, 1])
