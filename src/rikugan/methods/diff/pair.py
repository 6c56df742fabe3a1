"""Two models that can be compared, and the passes that every comparison is made of.

Where the tuned model's vocabulary was resized to fit its tokenizer, the base is given the same size.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from rikugan.core.call import Reference, call
from rikugan.core.errors import ArgumentError
from rikugan.core.progress import Progress, Report
from rikugan.core.results.notices import CodedText
from rikugan.data.corpus import Corpus
from rikugan.engine import planning
from rikugan.engine.provenance import provenance
from rikugan.model.adapted import twins
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import Encoded
from rikugan.model.loading.origin import arguments_of

Found = TypeVar("Found")
WINDOW = 128
_RESIZED: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
"""What to say of each base whose vocabulary was resized."""
_MOVED: WeakKeyDictionary[Binding, WeakKeyDictionary[Binding, int | None]] = WeakKeyDictionary()


class ModelPair(NamedTuple):
    base: Binding
    tuned: Binding

    def metadata(self, method: str, prompts: Sequence[Encoded] = (), notices: Sequence[str] = ()) -> dict[str, Any]:
        own = provenance(self.base, method, [])
        base = {x: own[x] for x in ("model", "revision", "fingerprint")}
        return provenance(self.tuned, method, prompts) | {"base": base, "notices": [*notices, *self.notices()]}

    def names(self) -> str:
        """Two revisions of one model are told apart."""
        shapes = [binding.shape for binding in self]
        alike = shapes[0].name == shapes[1].name and shapes[0].revision != shapes[1].revision
        return " and ".join(f"{x.name}@{x.revision[:8]}" if alike and x.revision else x.name for x in shapes)

    def notices(self) -> list[str]:
        (ours, theirs), found = (binding.shape.dtype for binding in self), list[str]()
        if ours != theirs:
            text = f"The base is in {ours} and the tuned model in {theirs}, so small differences may be only rounding."
            found.append(CodedText("other_precision", text))
        if resized := _RESIZED.get(self.base.model):
            found.append(CodedText("resized_vocabulary", resized))
        return found

    def over_corpus(
        self,
        corpus: Corpus,
        work: Callable[[Sequence[Encoded]], Found],
        report: Report,
        extra: int = 0,
    ) -> Iterator[tuple[Sequence[Encoded], Found]]:
        """Batches of windows, as the tuned model's tokenizer cuts them, each with what `work` makes of it."""
        total, done = corpus.count(self.tuned, WINDOW), 0
        windows: Iterable[Encoded] = map(Encoded, corpus.windows(self.tuned, WINDOW))
        for batch, found in planning.prompts_in_batches(self.tuned, windows, lambda x: (x, work(x)), extra=extra):
            report(Progress(done := done + len(batch), total))
            yield batch, found


class StandIn(NamedTuple):
    """A base that is made from another model and shares its weights."""

    source: Binding
    vocab_size: int | None
    """That of the tuned model. None if the source is the tuned model, and its adapters come off."""

    def model(self) -> Any:
        if self.vocab_size is None:
            return twins.without_adapters(self.source)
        model, old = twins.with_vocabulary(self.source, self.vocab_size), self.source.shape.vocab_size
        added = f"The base is given the mean of its tokens' rows for each of the {self.vocab_size - old:,} new ones."
        cut = f"The base's last {old - self.vocab_size:,} rows, which are no tokens, are left out."
        _RESIZED[model] = f"The fine-tune resized the vocabulary. {added if self.vocab_size > old else cut}"
        return model


def fitted_size(base: Binding, tuned: Binding) -> int | None:
    """The size that the base's vocabulary must be given, if the tuned model's was only resized to fit its tokenizer."""
    ours, theirs, size = base.vocabulary.tokenizer, tuned.vocabulary.tokenizer, tuned.shape.vocab_size
    if size == base.shape.vocab_size or ours is None or theirs is None or _moved_token(base, tuned) is not None:
        return None
    if not (base.traits.causal and tuned.traits.causal and len(ours) <= len(theirs) <= size):
        return None
    extended = len(theirs) > min(len(ours), base.shape.vocab_size)
    return size if extended or size == len(theirs) else None


def model_reference(binding: Binding, variable: str) -> Reference:
    """Python knows it as the `rk.load` that gives it. If it was made or changed in memory, it is the variable."""
    shape = binding.shape
    made = call("rk.load", shape.name, revision=shape.revision, dtype=shape.dtype, **arguments_of(binding.model))
    loadable = binding.state.identity.checkpoint is not None and not binding.hooked
    return Reference("model", shape.fingerprint, variable, made if loadable else None)


def comparable(base: Binding, tuned: Binding) -> ModelPair:
    for binding in (base, tuned):
        if not binding.traits.causal:
            raise ArgumentError(
                f"A diff is of models that continue text, and {binding.shape.name} is {binding.traits.noun}."
            )
    if difference := _of_vocabularies(base, tuned) or _of_shapes(base, tuned):
        raise ArgumentError(
            f"{ModelPair(base, tuned).names()} can't be compared: {difference}. "
            "A diff is of one model before and after a change."
        )
    return ModelPair(base, tuned)


def _of_vocabularies(base: Binding, tuned: Binding) -> str | None:
    if base.shape.vocab_size != tuned.shape.vocab_size:
        return f"their vocabularies have {base.shape.vocab_size:,} and {tuned.shape.vocab_size:,} tokens"
    if (moved := _moved_token(base, tuned)) is None:
        return None
    return (
        f"token {moved} is {base.vocabulary.label(moved)!r} in one and {tuned.vocabulary.label(moved)!r} in the other"
    )


def _moved_token(base: Binding, tuned: Binding) -> int | None:
    """A fine-tune may rename a reserved token, and that is no other vocabulary."""
    ours, theirs = base.vocabulary.tokenizer, tuned.vocabulary.tokenizer
    if ours is None or theirs is None or ours is theirs:
        return None
    known = _MOVED.setdefault(base, WeakKeyDictionary())
    if tuned not in known:  # listing two vocabularies takes longer than a short pass
        added, places = {*ours.added_tokens_decoder, *theirs.added_tokens_decoder}, theirs.get_vocab()
        moved = (at for token, at in ours.get_vocab().items() if at not in added and places.get(token) != at)
        known[tuned] = min(moved, default=None)
    return known[tuned]


def _of_shapes(base: Binding, tuned: Binding) -> str | None:
    ours, theirs = base.shape, tuned.shape
    if ours.n_layers != theirs.n_layers:
        return f"they have {ours.n_layers} and {theirs.n_layers} layers"
    for site in (*ours.widths, *theirs.widths):
        if (sizes := (ours.widths.get(site), theirs.widths.get(site)))[0] != sizes[1]:
            return f"{site.name} is " + " and ".join("missing" if x is None else str(list(x)) for x in sizes)
    return None
