"""The loaded model's lenses, the fit that may be improving one, and what has been read through them."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from rikugan.api import Prober
from rikugan.core.errors import ArgumentError, CancelledError, RikuganError
from rikugan.core.files import make_folder
from rikugan.core.progress import Progress
from rikugan.data.sampled import SampledCorpus
from rikugan.methods.lenses import locations
from rikugan.methods.lenses.base import at_depths
from rikugan.methods.lenses.files.lensfile import LensData
from rikugan.methods.lenses.fitted import FittedLens
from rikugan.methods.lenses.words import WordReader
from rikugan.server.chat.transcripts import Transcript, lens_info
from rikugan.server.errors import BusyError, NotFoundError, problem
from rikugan.server.kept import Kept
from rikugan.server.messages import FitRequest, FitState
from rikugan.views.chat_schema import LensInfo

_FITTED = ("jacobian", "tuned")
_MOST_TRANSCRIPTS = 64
_SECONDS_BETWEEN_REPORTS = 0.5


class LensService:
    """Of one model. A fit has a thread of its own and holds the model only for its forward passes, so Chat goes on."""

    def __init__(self, prober: Prober, on_change: Callable[[], None]) -> None:
        self.problem: str | None = None
        self.fit: FitState | None = None
        self.can_fetch = False
        self._prober = prober
        self._on_change = on_change
        self._readers: dict[str, WordReader] = {}
        self._transcripts = Kept[tuple[str, str], Transcript](_MOST_TRANSCRIPTS)
        self._cancel = threading.Event()
        self._fitter: threading.Thread | None = None
        binding = prober.binding
        if not binding.classifies and binding.vocabulary.tokenizer is not None:
            self._readers["logit"] = WordReader(prober.lens.logit())
            self.look_again()

    def look_again(self) -> None:
        self.problem, self.can_fetch = None, locations.can_fetch(self._prober.shape)
        for kind in _FITTED:
            try:
                if (found := locations.best(kind, self._prober.shape)) is not None:
                    self._offer(found)
            except RikuganError as error:
                self.problem = str(error)

    def _offer(self, data: LensData) -> None:
        """Only the nine layers are kept. A lens of fewer prompts never displaces a better one."""
        present = self._readers.get(data.kind)
        if present is not None and (lens_info(present).n_prompts or 0) >= (data.n_prompts or 0):
            return
        layers = at_depths(data.matrices, self._prober.shape.n_layers)
        kept = replace(data, matrices={layer: data.matrices[layer] for layer in layers}, carried={})
        self._readers[data.kind] = WordReader(getattr(self._prober.lens, data.kind)(layers).holding(kept))

    @property
    def infos(self) -> list[LensInfo]:
        return [lens_info(self._readers[kind]) for kind in (*_FITTED, "logit") if kind in self._readers]

    def reader(self, kind: str | None = None) -> WordReader:
        """By default the best."""
        known, name = [info.id for info in self.infos], self._prober.shape.name
        if not known:
            raise ArgumentError(f"{name} writes no text that can be read, so it can't chat. Load a language model.")
        if kind is not None and kind not in known:
            raise NotFoundError(f"{name} has no {kind} lens yet. Fit one, or choose from: {', '.join(known)}.")
        return self._readers[kind or known[0]]

    def readers(self, kinds: Sequence[str]) -> list[WordReader]:
        return [self.reader(kind) for kind in dict.fromkeys(kinds)] or [self.reader()]

    def transcripts(self, key: str, kinds: Sequence[str]) -> list[Transcript]:
        """Those that are kept, unless their lens has improved since."""

        def one(reader: WordReader) -> Transcript:
            kept = self._transcripts.get((key, reader.lens.kind))
            return kept if kept is not None and (kept.reader is reader or kept.driven) else Transcript(key, reader)

        return self.keep([one(reader) for reader in self.readers(kinds)])

    def keep(self, transcripts: list[Transcript]) -> list[Transcript]:
        return [self._transcripts.put((each.key, each.reader.lens.kind), each) for each in transcripts]

    def forget(self, key: str) -> None:
        self._transcripts.forget(lambda held: held[0] == key)

    def start_fit(self, request: FitRequest) -> None:
        self.reader()
        if self.fit is not None and self.fit.state == "running":
            raise BusyError("A lens is being fitted already. Wait for it, or cancel it.")
        self._cancel.clear()
        detail = "Sampling text from the model itself"
        self.fit = FitState(
            lens=request.lens, state="running", done=0, total=request.prompts, seconds_left=None, detail=detail
        )
        self._fitter = threading.Thread(target=self._run_fit, args=[request], name="rikugan-fit", daemon=True)
        self._fitter.start()
        self._on_change()

    def stop_fit(self) -> None:
        """Returns once the fit has let go of the model. Its finished prompts are on disk."""
        self._cancel.set()
        if self._fitter is not None:
            self._fitter.join()

    def _run_fit(self, request: FitRequest) -> None:
        shape, first, told = self._prober.shape, None, 0.0

        def update(**changes: object) -> None:
            self.fit = self.fit and self.fit.model_copy(update=changes)
            self._on_change()

        def report(progress: Progress) -> None:
            nonlocal first, told
            now = time.monotonic()
            first = first or (now, progress.done)
            if now - told > _SECONDS_BETWEEN_REPORTS:
                told, gained = now, progress.done - first[1]
                left = (now - first[0]) / gained * (request.prompts - progress.done) if gained > 0 else None
                update(done=progress.done, seconds_left=left, detail=_described(progress.detail))

        try:
            lens: FittedLens = getattr(self._prober.lens, request.lens)(FittedLens.nine_layers(shape))
            make_folder((file := locations.own_file(request.lens, shape)).parent)
            corpus = SampledCorpus(request.prompts, cancel=self._cancel)
            for _ in lens.fitting(corpus, checkpoint=file, progress=report, cancel=self._cancel):
                self._offer(lens.data)
                update(done=lens.n_prompts, detail=_described(lens.convergence))
            update(state="complete", done=request.prompts, seconds_left=None, detail=_described(lens.convergence))
        except CancelledError:
            update(state="cancelled", seconds_left=None, detail="Stopped. Fitting again goes on from here.")
        except Exception as error:
            update(state="failed", seconds_left=None, detail=problem(error).detail)


def _described(convergence: str) -> str:
    return "On text sampled from the model itself" + f"; {convergence}" * bool(convergence)
