"""One model's indexes, by id, and the job that builds one."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rikugan.api import Prober
from rikugan.api.evaluation import evaluate
from rikugan.core.call import Call, Reference, call
from rikugan.core.errors import ArgumentError, FileError, RikuganWarning
from rikugan.data.sampled import Written
from rikugan.methods.index.reading import Index, find_indexes
from rikugan.model import sites
from rikugan.server import corpora
from rikugan.server.errors import NotFoundError
from rikugan.server.features import discovery
from rikugan.server.features.messages import BuildIndex, IndexEntry
from rikugan.server.jobs.job import Job
from rikugan.server.jobs.queue import JobQueue
from rikugan.store.artifacts import ArtifactKind, Store

_PLACES = ArtifactKind("index-places", ".json")
"""Each index's folder by its id, so that a script can name it without its model."""


class Indexes:
    def __init__(self, prober: Prober, jobs: JobQueue, store: Store, folders: Sequence[Path]) -> None:
        self._prober, self._jobs, self._store, self._folders = prober, jobs, store, folders
        self._open: dict[str, Index] = {}
        self._written = Written()

    def listed(self) -> list[IndexEntry]:
        entries = []
        # Not `prober.indexes`, which waits for the model to read its weights. Using a unit on a recording does that.
        for index in find_indexes(self._prober.shape, discovery.index_folders(self._folders)):
            try:
                entries.append(self._entry(index))
            except FileError as error:
                warnings.warn(f"An index was passed over. {error}", RikuganWarning, stacklevel=2)
        return entries

    def get(self, key: str) -> Index:
        if key not in self._open:
            self.listed()
        if (index := self._open.get(key)) is None or not index.info.model.matches(self._prober.shape):
            raise NotFoundError(f"{self._prober.shape.name} has no index {key:.40}. Choose another, or build it again.")
        return index

    def build(self, asked: BuildIndex) -> Job[IndexEntry]:
        prober, made, subject = self._prober, call_of(asked), asked.site or asked.dictionary or ""
        job = Job[IndexEntry]("index", "index", model=prober.shape.fingerprint, subject=subject, request=asked)
        if (named := _corpus_of(asked)).kind == "corpus":
            corpus = corpora.corpus_of(named, prober, self._folders, job.cancel, self._written)
        else:
            corpus = corpora.folder_of_images(named.name, prober, self._folders)
        file = None if asked.dictionary is None else discovery.dictionary_at(asked.dictionary, self._folders)

        def supply(named: Reference) -> Any:
            if named.kind == "dictionary" and named.made_by is not None:
                return evaluate(named.made_by, prober, lambda _: file, cancel=job.cancel)
            return corpus

        def work() -> IndexEntry:
            job.report(corpora.first_step(asked.corpus))
            built = evaluate(made, prober, supply, writes=True, progress=job.report, cancel=job.cancel)
            return self._entry(built)

        return self._jobs.submit(job, work)

    def _entry(self, found: Index) -> IndexEntry:
        info = found.info
        doubt = info.model.doubt(self._prober.shape, "index")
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
            images=info.images,
            output_site=info.site if dictionary is None else dictionary.output_site,
            layer=sites.split(info.site).layer,
        )


def call_of(asked: BuildIndex) -> Call:
    if (asked.site is None) == (asked.dictionary is None):
        raise ArgumentError("Give either a site, for its neurons, or a dictionary, for its features.")
    units: Any = asked.site
    if (name := asked.dictionary) is not None:
        units = Reference("dictionary", name, name, call("p.sae.load", Reference("file", name, name)))
    return call("p.index", units, _corpus_of(asked), rebuild=asked.rebuild or None)


def _corpus_of(asked: BuildIndex) -> Reference:
    if (source := asked.corpus.source).startswith(corpora.IMAGES):
        return Reference("file", source, source.removeprefix(corpora.IMAGES))
    return corpora.reference_to(asked.corpus)


def folder_of(store: Store, key: str) -> str:
    if not isinstance(folder := store.get_json(_PLACES, key), str):
        raise NotFoundError(f"This server doesn't know the index {key!r:.40}. Load its model and try again.")
    return folder
