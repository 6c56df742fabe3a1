"""The server's one model: loading it, unloading it, and telling every client."""

from __future__ import annotations

import ctypes
import gc
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import replace
from typing import TypeVar

import torch

from rikugan.api import Prober
from rikugan.check import CheckReport, check
from rikugan.core.errors import CancelledError, PromptError, RikuganError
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
from rikugan.server.jobs.sidejobs import SideJobs
from rikugan.server.jobs.worker import Task, Worker
from rikugan.server.messages import Loading
from rikugan.server.prune.service import Pruner
from rikugan.server.settings import OPENING_PROMPT, Settings

T = TypeVar("T")
_SECONDS_BETWEEN_REPORTS = 0.2


class ModelHost:
    def __init__(self, settings: Settings, worker: Worker, ring: Ring, on_change: Callable[[], None]) -> None:
        self.prober: Prober | None = None
        self.lenses: LensService | None = None
        self.pruner: Pruner | None = None
        self.side = SideJobs(settings.folders)
        self.indexes = Indexes(settings.folders)
        self.check: CheckReport | None = None
        self.loading: Loading | None = None
        self.load_error: str | None = None
        self.opening: str | None = None
        """The id of the example run made when the model arrived, so that the page never opens empty."""
        self.altered: dict[tuple[str, str | None, str], str] = {}
        """By name, revision and precision, the fingerprint of a served model that `rk.load` may not give again."""
        self._settings = settings
        self._worker = worker
        self._ring = ring
        self._on_change = on_change
        self._reported = 0.0
        self._served = ""
        """The fingerprint of the model that `lenses`, `pruner` and `check` are for."""

    def require(self) -> Prober:
        prober = self.prober
        if prober is not None:
            self._follow(prober)
            return prober
        if self.loading is not None:
            raise NoModelError(f"{self.loading.name} is still loading. Try again when it is ready.")
        raise NoModelError("No model is loaded. Load one first, for example with `load gpt2`.")

    def _follow(self, prober: Prober) -> None:
        """A model that a notebook shares with the page can change, and nothing measured before then is of it."""
        fingerprint = prober.shape.fingerprint
        if fingerprint != self._served:
            self._served, stale = fingerprint, self.lenses
            self._note_if_altered(prober.shape)
            self.check, self.lenses, self.pruner = None, LensService(prober, self._on_change), Pruner(prober, self.side)
            if stale is not None:
                stale.stop_fit()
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

    def load(self, name: str) -> Task:
        settings = self._settings
        if self.loading is not None:
            raise BusyError(f"{self.loading.name} is loading. Wait for it, or cancel it.")
        trusted = settings.model is not None and full_id(name) == full_id(settings.model)
        source = name if trusted else model_source(name, settings.folders)
        options = settings.options if trusted else replace(settings.options, revision=None, trust_remote_code=False)
        task = Task(secrets.token_hex(6))

        def report(stage: str, done: int, total: int) -> None:
            if task.cancel.is_set():
                raise CancelledError(f"Loading {name} was cancelled.")
            self.loading = Loading(name=name, stage=f"Downloading {stage}", done_bytes=done, total_bytes=total)
            if time.monotonic() - self._reported > _SECONDS_BETWEEN_REPORTS:
                self._reported = time.monotonic()
                self._on_change()

        def stage(text: str) -> None:
            self.loading = Loading(name=name, stage=text)
            self._on_change()

        def work() -> None:
            try:
                found = loader.locate(source, revision=options.revision, trust_remote_code=options.trust_remote_code)
                loader.require_room(
                    found,
                    options.device,
                    options.dtype,
                    options.device_map,
                    dequantize=options.dequantize,
                    to_be_freed=self.held_bytes,
                )
                loader.download(found, report)
                self._release()  # only now, so that a misspelt name costs nothing and two models never share the memory
                stage("Reading the weights")
                prober = Prober(*loader.read(found, **options.placement), revision=found.commit)
                prober.binding.watch.private = True
                stage("Checking every site")
                self.check = check(prober.binding, images=False)
                self._install(prober)
            except RikuganError as error:
                self.load_error = str(error)
                raise

        return self._change(task, Loading(name=name, stage="Finding the model"), work)

    def adopt(self, prober: Prober, opening: Recording | None) -> Task:
        """Serve a model that is already in memory."""
        state = Loading(name=prober.shape.name, stage="Running the first prompt")
        return self._change(Task(secrets.token_hex(6)), state, lambda: self._install(prober, opening))

    def present(self, recording: Recording) -> None:
        """Make a recording the one that a page opens on."""
        key = secrets.token_hex(6)
        self._ring.put(key, recording)
        self.opening = key

    def run_check(self) -> Task:
        """The whole self-check, with an image where the model takes one."""
        self.require()

        def work() -> None:
            self.check = self.require().check()
            self._on_change()

        return self._worker.submit(Task(secrets.token_hex(6)), work)

    @property
    def held_bytes(self) -> int:
        return 0 if self.prober is None else self.prober.shape.n_parameters * self.prober.binding.dtype.itemsize

    def unload(self) -> Task:
        self._worker.cancel()

        def work() -> None:
            self._release()
            self._on_change()

        return self._worker.submit(Task(secrets.token_hex(6)), work)

    def _change(self, task: Task, state: Loading, work: Callable[[], None]) -> Task:
        def settle() -> None:
            self.loading = None
            self._on_change()

        self.loading, self.load_error = state, None
        try:
            self._worker.submit(task, work, settle)
        except BusyError:
            self.loading = None
            raise
        self._on_change()
        return task

    def _install(self, prober: Prober, opening: Recording | None = None) -> None:
        for entry in self._ring.entries().values():
            if entry.recording is not None and not entry.recording.attached:
                with suppress(RikuganError):  # another model's
                    prober.attach(entry.recording)
        self.present(_opening_run(prober) if opening is None else copy(opening))
        self.lenses = LensService(prober, self._on_change)
        self.pruner = Pruner(prober, self.side)
        self._note_if_altered(prober.shape)
        self.prober, self._served = prober, prober.shape.fingerprint

    def close(self) -> None:
        """Returns once the jobs with threads of their own have let go of the model."""
        lenses, self.prober, self.check, self.lenses, self.pruner = self.lenses, None, None, None, None
        self.side.stop()
        self.indexes.close()
        if lenses is not None:
            lenses.stop_fit()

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
