"""One model's lenses, the fit that may be improving one, and what has been read through them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from cachetools import LRUCache

from rikugan.api import Prober
from rikugan.api.evaluation import evaluate
from rikugan.api.streaming import stream
from rikugan.core.call import Call, Reference, call
from rikugan.core.errors import Advice, ArgumentError, FileError, Remedy, RikuganError, for_page
from rikugan.core.files import make_folder
from rikugan.core.progress import Progress
from rikugan.methods.lenses import locations
from rikugan.methods.lenses.base import at_depths
from rikugan.methods.lenses.files.lensfile import LensData
from rikugan.methods.lenses.transcripts import Transcript, lens_info
from rikugan.methods.lenses.words import WordReader
from rikugan.model.shape import ModelShape
from rikugan.server.errors import BusyError, NotFoundError
from rikugan.server.jobs.job import Job
from rikugan.server.jobs.messages import JobStatus
from rikugan.server.jobs.queue import JobQueue
from rikugan.server.messages import FitRequest
from rikugan.store.artifacts import FITS, Store
from rikugan.views.chat_schema import LensInfo

_FITTED = ("jacobian", "tuned")
_MOST_TRANSCRIPTS = 64


class LensService:
    """Of one model. A fit has a lane of its own and holds the model only for its forward passes, so Chat goes on."""

    def __init__(self, prober: Prober, jobs: JobQueue, store: Store, on_change: Callable[[], None]) -> None:
        self.problem: str | None = None
        self.fit: Job[None] | None = None
        """The latest."""
        self.can_fetch = False
        self._earlier_fit = _unfinished_fit(prober.shape, jobs, store)
        self._prober, self._jobs, self._store = prober, jobs, store
        self._on_change = on_change
        self._readers: dict[str, WordReader] = {}
        self._transcripts = LRUCache[tuple[str, str], Transcript](_MOST_TRANSCRIPTS)
        self._lock = threading.Lock()
        binding = prober.binding
        if binding.traits.generates and binding.vocabulary.tokenizer is not None:
            self._readers["logit"] = WordReader(prober.lens.logit())
            self.look_again()

    def look_again(self) -> None:
        self.problem, self.can_fetch = None, locations.can_fetch(self._prober.shape)
        for kind in _FITTED:
            try:
                if (found := locations.best(kind, self._prober.shape)) is not None:
                    self._offer(found)
            except RikuganError as error:
                self.problem = for_page(error)

    def _offer(self, data: LensData) -> None:
        """Only the nine layers are kept. A lens of fewer prompts never displaces a better one."""
        present = self._readers.get(data.kind)
        if present is not None and (lens_info(present).n_prompts or 0) >= (data.n_prompts or 0):
            return
        layers = at_depths(data.matrices, self._prober.shape.n_layers)
        kept = replace(data, matrices={layer: data.matrices[layer] for layer in layers}, carried={})
        self._readers[data.kind] = WordReader(getattr(self._prober.lens, data.kind)(layers).with_data(kept))

    @property
    def fit_status(self) -> JobStatus | None:
        """Of the latest fit, which may be one that stopped short before this model was loaded."""
        return self._earlier_fit if self.fit is None else self.fit.status()

    @property
    def infos(self) -> list[LensInfo]:
        return [lens_info(self._readers[kind]) for kind in (*_FITTED, "logit") if kind in self._readers]

    def reader(self, kind: str | None = None) -> WordReader:
        """By default the best."""
        known, name = [info.id for info in self.infos], self._prober.shape.name
        if not known:
            traits = self._prober.shape.traits
            because = "has no tokenizer" if traits.generates else f"is {traits.noun}, which writes no text"
            raise ArgumentError(f"{name} {because}, so it can't chat. Load a language model.")
        if kind is not None and kind not in known:
            said = f"{name} has no {kind} lens yet. Fit one, or choose from: {', '.join(known)}."
            raise NotFoundError(Advice(said, said, Remedy("fit_lens", kind)))
        return self._readers[kind or known[0]]

    def readers(self, kinds: Sequence[str]) -> list[WordReader]:
        return [self.reader(kind) for kind in dict.fromkeys(kinds)] or [self.reader()]

    def transcripts(self, key: str, kinds: Sequence[str]) -> list[Transcript]:
        """Those that are kept, unless their lens has improved since."""

        def one(reader: WordReader) -> Transcript:
            with self._lock:
                kept = self._transcripts.get((key, reader.lens.kind))
            if kept is not None and (kept.reader is reader or kept.driven):
                return kept
            return Transcript(key, reader, self._store)

        return self.keep([one(reader) for reader in self.readers(kinds)])

    def keep(self, transcripts: list[Transcript]) -> list[Transcript]:
        with self._lock:
            self._transcripts.update({(each.key, each.reader.lens.kind): each for each in transcripts})
        return transcripts

    def forget(self, key: str) -> None:
        with self._lock:
            for kind in (*_FITTED, "logit"):
                self._transcripts.pop((key, kind), None)

    def start_fit(self, asked: FitRequest) -> Job[None]:
        """Start a fit, or go on from its checkpoint. Each prompt improves the lens that Chat reads with."""
        self.reader()
        if self.fit is not None and not self.fit.finished:
            raise BusyError("A lens is being fitted already. Wait for it, or cancel it.")
        shape = self._prober.shape
        job = Job[None](
            "fit", "fit", model=shape.fingerprint, subject=asked.lens, request=asked, on_change=self._on_change
        )
        job.progress = job.progress._replace(total=asked.prompts)

        def report(progress: Progress) -> None:
            job.report(Progress(progress.done, asked.prompts, _described(progress.detail)))

        def supply(corpus: Reference) -> Any:
            return corpus.made_by and evaluate(corpus.made_by, self._prober, cancel=job.cancel)

        def work() -> None:
            job.report(Progress(0, asked.prompts, "Sampling text from the model itself"))
            with suppress(FileError):
                self._store.put_json(FITS, shape.fingerprint, job.id)
            make_folder((file := locations.own_file(asked.lens, shape)).parent)
            more: dict[str, Any] = {"checkpoint": file, "progress": report, "cancel": job.cancel}
            for lens in stream(call_of(asked), self._prober, supply, writes=True, **more):
                self._offer(lens.data)
                report(Progress(lens.n_prompts or 0, None, lens.convergence))
                job.announce()
            report(Progress(asked.prompts, None, lens.convergence))

        self.fit = self._jobs.submit(job, work)
        return job


def _unfinished_fit(shape: ModelShape, jobs: JobQueue, store: Store) -> JobStatus | None:
    """The model's last fit, as far as its checkpoint has come, if it stopped short."""
    with suppress(NotFoundError, FileError):
        status = jobs.records.get(str(store.get_json(FITS, shape.fingerprint))).status
        if status.kind == "fit" and status.model == shape.fingerprint and status.resumable:
            file = locations.own_file(status.subject, shape)
            done = (LensData.read(file).n_prompts or 0) if file.exists() else 0
            if done < (status.total or 0):
                return status.model_copy(update={"done": done})
    return None


def call_of(asked: FitRequest) -> Call:
    """Only the layers that Chat reads are fitted."""
    layers = call(f"p.lens.{asked.lens}").then("nine_layers", Call("p.shape", None))
    corpus = Reference("corpus", str(asked.prompts), "corpus", call("rk.SampledCorpus", asked.prompts))
    return call(f"p.lens.{asked.lens}", layers).then("fit", corpus)


def _described(convergence: str) -> str:
    return "; ".join(filter(None, ("On text sampled from the model itself", convergence)))
