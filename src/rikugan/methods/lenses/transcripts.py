"""One recording through one lens, as the columns that Chat draws. They are worked out once, and grow with it.

Whole ones are stored, so that a reply can be shown and exported without its model.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import torch
import xxhash
from pydantic import ValidationError

from rikugan.core.errors import FileError, NumericalError
from rikugan.core.metrics import Answer
from rikugan.engine.edits.placing import targets
from rikugan.engine.runs import stop_notice
from rikugan.methods.lenses import live
from rikugan.methods.lenses.base import depth_of, summarize
from rikugan.methods.lenses.fitted import FittedLens
from rikugan.methods.lenses.words import Shown, WordReader
from rikugan.model.inputs.prompts import MESSAGE
from rikugan.recording.recording import Recording
from rikugan.store.artifacts import ArtifactKind, Store
from rikugan.views.chat_schema import Column, LensInfo, Section, Trace, Word, Words

_TITLES = {"jacobian": "Jacobian lens", "tuned": "Tuned lens", "logit": "Logit lens"}
_UNFITTED = "The model's own unembedding, with nothing fitted. It reads little before the last layers."
_COLUMNS_OF_A_READ = 16
"""The page is told after each read, and a generation can be stopped."""
_STOPPED_EARLY = "Stopped before the lens had read {:,} of the tokens. To read them, reload while the model is loaded."
_WORDS = ArtifactKind("words", ".json", evictable=True)


def lens_info(reader: WordReader) -> LensInfo:
    lens, n_layers = reader.lens, reader.lens.prober.shape.n_layers
    return LensInfo.model_validate(
        {
            "id": lens.kind,
            "title": _TITLES[lens.kind],
            "n_prompts": lens.n_prompts if isinstance(lens, FittedLens) else None,
            "origin": _origin_of(lens) if isinstance(lens, FittedLens) else _UNFITTED,
            "layers": reader.layers,
            "depths": [depth_of(layer, n_layers) for layer in reader.layers],
        }
    )


def _origin_of(lens: FittedLens) -> str:
    return " ".join(filter(None, (lens.data.origin, lens.data.model.doubt(lens.prober.shape, "lens"))))


class Transcript:
    def __init__(self, key: str, reader: WordReader, store: Store, *, driven: bool = False) -> None:
        self.key = key
        self.reader = reader
        self.columns: list[Column] = []
        self.driven = driven
        """Whether the model's own thread keeps it up to date, which is faster than two threads sharing the cores."""
        self._store, self._stored = store, False
        self._lock = threading.Lock()
        self._read_at = 0.0
        self._n_unread = 0

    def missing(self, rec: Recording) -> range:
        return range(live.turn_of(rec).start + len(self.columns), live.settled(rec))

    def is_due(self, rec: Recording) -> bool:
        waiting = len(self.missing(rec))
        return waiting > 0 and live.is_due(rec, waiting, self._read_at)

    def read_some(self, rec: Recording) -> None:
        with self._lock:
            if positions := self.missing(rec)[:_COLUMNS_OF_A_READ]:
                self.columns = [*self.columns, *self._columns(rec, positions, self.reader.read(rec, positions))]
                self._read_at = time.monotonic()

    def given_up(self, rec: Recording) -> Transcript:
        """For a client that has pressed Stop: if more than one read is left, a copy with no words in those columns."""
        with self._lock:
            columns, positions = self.columns, self.missing(rec)
        if len(positions) <= _COLUMNS_OF_A_READ:
            return self
        copy = Transcript(self.key, self.reader, self._store)
        nothing: list[list[Shown]] = [[] for _ in self.reader.layers]
        copy.columns = [*columns, *self._columns(rec, positions, [nothing] * len(positions))]
        copy._n_unread = len(positions)
        return copy

    def store(self, rec: Recording) -> None:
        """Once, when every column of a recording that has ended is read."""
        if not self._stored and not self.missing(rec) and (rec.stop_reason or rec.recipe.sampling is None):
            with suppress(FileError):  # they can be read again for as long as the model is held
                name, words = _stored_as(self.key, rec, self.reader.lens.kind), self.message(rec)
                self._store.put_bytes(_WORDS, name, words.model_dump_json().encode(), rec.shape.fingerprint)
            self._stored = True

    def whole(self, rec: Recording) -> Words:
        while self.missing(rec):
            self.read_some(rec)
        self.store(rec)
        return self.message(rec).model_copy(update={"final": True})

    def message(self, rec: Recording, start: int = 0, stop: int | None = None) -> Words:
        """Columns `start` to `stop`. The reply is only what they and earlier ones have said."""
        columns = self.columns[:stop]
        whole = live.turn_of(rec).start + len(columns) == rec.n_positions
        reply = "".join(column.text for column in columns)
        sections = [Section(kind=part.kind, text=part.text) for part in live.reply_parts(rec, reply)]
        notice = _STOPPED_EARLY.format(self._n_unread) if self._n_unread else stop_notice(rec.shape, rec.recipe)
        return Words(
            recording=self.key,
            lens=lens_info(self.reader),
            columns=columns[start:],
            reply=reply,
            sections=sections if any(section.kind != "content" for section in sections) else [],
            edited_layers=_edited_layers(rec),
            reused=rec.recipe.reused,
            stop_reason=rec.stop_reason if whole else None,
            notice=notice if whole else None,
            final=False,
        )

    def _columns(self, rec: Recording, positions: range, words: Iterable[list[list[Shown]]]) -> Iterator[Column]:
        tokens, turn = rec.tokens, live.turn_of(rec)
        message = rec.recipe.spans.get(MESSAGE) or turn
        additions = live.reply_pieces(rec)
        for position, cells in zip(positions, words, strict=True):
            phase, index = live.phase_at(rec, position), position + 1 - turn.stop
            says = phase == "generating" and position + 1 < len(tokens)
            yield Column(
                position=position,
                token=tokens[position],
                phase=phase,
                template=message[-1] < position < turn.stop,
                said=tokens[position + 1] if says else None,
                text=additions[index] if says and index < len(additions) else "",
                words=[[_rounded(word) for word in cell] for cell in cells],
            )


def _stored_as(key: str, rec: Recording, lens: str) -> str:
    """With a digest, since a client may give the same id to another recording."""
    made_of = (rec.token_ids, [(edit.site, edit.op, edit.positions) for edit in rec.edits])
    return f"{key}-{xxhash.xxh3_64_hexdigest(repr(made_of).encode())}-{lens}"


def stored_words(store: Store, key: str, rec: Recording, kinds: Sequence[str]) -> list[Words]:
    """What was read of a recording while its model was held: through those lenses, or else through any."""
    found = []
    for kind in _TITLES:
        with suppress(ValidationError):
            found.append(
                Words.model_validate(store.get_json(_WORDS, _stored_as(key, rec, kind), rec.shape.fingerprint))
            )
    return [words for words in found if words.lens.id in kinds] or found


def _rounded(word: Shown) -> Word:
    """float32 holds seven digits, and the rest would only lengthen replays."""
    return Word(
        id=word.id, text=word.text, prob=float(f"{word.prob:.7g}"), weight=round(word.weight, 4), echo=word.echo
    )


def trace(reader: WordReader, rec: Recording, word: Answer) -> Trace:
    vocabulary, start = reader.lens.prober.binding.vocabulary, live.turn_of(rec).start
    token = vocabulary.word_id(word, rec.shape.vocab_size)
    pieces = reader.lens.score_pieces(rec, reader.layers, range(start, rec.n_positions))
    found = [summarize(scores, 1, [token])[2:] for scores in pieces]
    rank, prob = (torch.cat(parts, 1)[..., 0] for parts in zip(*found, strict=True))
    if prob.isnan().any():
        raise NumericalError("This recording's stream holds NaN, so no word can be traced through it.")
    text = vocabulary.label(token).strip() or vocabulary.label(token)
    return Trace(id=token, text=text, lens=lens_info(reader), start=start, prob=prob.tolist(), rank=rank.tolist())


def _edited_layers(rec: Recording) -> list[int]:
    changes = (edit for edit in rec.edits if edit.positions not in (None, slice(0, None)))
    return sorted({site.layer for edit in changes for site in targets(edit, rec.shape) if site.layer is not None})
