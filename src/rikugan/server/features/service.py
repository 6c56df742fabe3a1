"""One model's indexes, by id, and what the page shows of them."""

from __future__ import annotations

import hashlib
import math
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rikugan.api import Prober
from rikugan.api.evaluation import evaluate
from rikugan.core.call import Call, Reference, call
from rikugan.core.errors import ArgumentError, FileError, RikuganWarning
from rikugan.data.sampled import Written
from rikugan.methods.index import using
from rikugan.methods.index.reading import Index, find_indexes
from rikugan.methods.sae import promotion
from rikugan.model import sites
from rikugan.recording.recording import Recording
from rikugan.server import corpora
from rikugan.server.errors import NotFoundError
from rikugan.server.features import discovery
from rikugan.server.features.messages import ActiveUnit, ActiveUnits, BuildIndex, IndexEntry, UnitCard
from rikugan.server.jobs.job import Job
from rikugan.server.jobs.queue import JobQueue
from rikugan.store.artifacts import ArtifactKind, Store
from rikugan.views.schema import TokenEffect

_PLACES = ArtifactKind("index-places", ".json")
"""Each index's folder by its id, so that a script can name it without its model."""


class Indexes:
    def __init__(self, folders: Sequence[Path], store: Store) -> None:
        self._folders, self._store = folders, store
        self._open: dict[str, Index] = {}
        self._written = Written()

    def listed(self, prober: Prober) -> list[IndexEntry]:
        entries = []
        # Not `prober.indexes`, which waits for the model to read its weights. Using a unit on a recording does that.
        for index in find_indexes(prober.shape, discovery.index_folders(self._folders)):
            try:
                entries.append(self._entry(index, prober))
            except FileError as error:
                warnings.warn(f"An index was passed over. {error}", RikuganWarning, stacklevel=2)
        return entries

    def get(self, prober: Prober, key: str) -> Index:
        if key not in self._open:
            self.listed(prober)
        if (index := self._open.get(key)) is None or not index.info.model.matches(prober.shape):
            raise NotFoundError(f"{prober.shape.name} has no index {key:.40}. Choose another, or build it again.")
        return index

    def build(self, prober: Prober, jobs: JobQueue, asked: BuildIndex) -> Job[IndexEntry]:
        made = call_of(asked)
        subject = asked.site or asked.dictionary or ""
        job = Job[IndexEntry](
            "index", "index", asked.id, model=prober.shape.fingerprint, subject=subject, request=asked
        )
        corpus = corpora.corpus_of(corpora.reference_to(asked.corpus), prober, self._folders, job.cancel, self._written)
        file = None if asked.dictionary is None else discovery.dictionary_at(asked.dictionary, self._folders)

        def supply(named: Reference) -> Any:
            if named.kind == "dictionary" and named.made_by is not None:
                return evaluate(named.made_by, prober, lambda _: file, cancel=job.cancel)
            return corpus

        def work() -> IndexEntry:
            job.report(corpora.first_step(asked.corpus))
            built = evaluate(made, prober, supply, writes=True, progress=job.report, cancel=job.cancel)
            return self._entry(built, prober)

        return jobs.submit(job, work)

    def _entry(self, found: Index, prober: Prober) -> IndexEntry:
        info = found.info
        doubt = info.model.doubt(prober.shape, "index")
        key = hashlib.sha256(f"{found.folder.resolve()}{info.site}{info.dictionary}".encode()).hexdigest()[:12]
        if self._store.find(_PLACES, key) is None:
            with suppress(FileError):  # an index can be read where nothing can be written
                self._store.put_json(_PLACES, key, str(found.folder.resolve()))
        dictionary = self._open.setdefault(key, found).dictionary
        quality: Any = {} if dictionary is None else dictionary.card.get("quality", {})
        return IndexEntry(
            **{name: getattr(info, name) for name in IndexEntry.model_fields.keys() & vars(info).keys()},
            **{name: quality.get(name) for name in ("explained_variance", "l0")},
            warning=" ".join(filter(None, (info.warning, doubt, quality.get("warning")))) or None,
            id=key,
            output_site=info.site if dictionary is None else dictionary.output_site,
            layer=sites.split(info.site).layer,
        )


def call_of(asked: BuildIndex) -> Call:
    if (asked.site is None) == (asked.dictionary is None):
        raise ArgumentError("Give either a site, for its neurons, or a dictionary, for its features.")
    units: Any = asked.site
    if (name := asked.dictionary) is not None:
        units = Reference("dictionary", name, name, call("p.sae.load", Reference("file", name, name)))
    return call("p.index", units, corpora.reference_to(asked.corpus), rebuild=asked.rebuild or None)


def folder_of(store: Store, key: str) -> str:
    if not isinstance(folder := store.get_json(_PLACES, key), str):
        raise NotFoundError(f"This server doesn't know the index {key!r:.40}. Load its model and try again.")
    return folder


def card(prober: Prober, index: Index, unit: int, rec: Recording | None) -> UnitCard:
    found, dictionary, vocabulary = asdict(index.unit(unit)), index.dictionary, prober.binding.vocabulary
    if dictionary is not None and not promotion.why_no_promotion(prober.shape.site(dictionary.output_site)):
        effects = promotion.promoted(prober.binding, dictionary, [unit])
        for name, (ids, logits) in (("promoted", effects[:2]), ("suppressed", effects[2:])):
            pairs = zip(ids[0].tolist(), logits[0].tolist(), strict=True)
            found[name] = [TokenEffect(token=vocabulary.label(token), effect=effect) for token, effect in pairs]
    if rec is not None:
        found["series"] = [_finite(value) for value in using.series_of(index, rec, unit)]
    return UnitCard(**found)


def active(prober: Prober, index: Index, rec: Recording, position: int | None, most: int) -> ActiveUnits:
    (at,) = rec.positions(-1 if position is None else position)
    (values,), error = using.values_on(index, rec, [at])
    if not values.isfinite().all():
        raise ArgumentError(f"This recording holds NaN or infinity at position {at}, so no unit has a value there.")
    n_active = int(values.count_nonzero())
    units = values.abs().topk(min(most, n_active)).indices.tolist()
    return ActiveUnits(
        position=at,
        ordinary=using.is_ordinary(index, prober.binding, rec, at),
        n_active=n_active,
        error=None if error is None else _finite(float(error)),
        units=[ActiveUnit(**asdict(each), value=float(values[each.unit])) for each in index.summaries(units)],
    )


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
