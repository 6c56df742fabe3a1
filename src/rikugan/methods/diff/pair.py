"""Two models that can be compared, and the passes that every comparison is made of."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from rikugan.core.errors import ArgumentError
from rikugan.core.progress import Progress, Report
from rikugan.data.corpus import Corpus
from rikugan.engine import planning
from rikugan.engine.provenance import provenance
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import Encoded

Found = TypeVar("Found")
WINDOW = 128


class ModelPair(NamedTuple):
    base: Binding
    tuned: Binding

    def metadata(self, method: str) -> dict[str, Any]:
        own = provenance(self.base, method, [])
        return provenance(self.tuned, method, []) | {"base": {x: own[x] for x in ("model", "revision", "fingerprint")}}

    def notices(self) -> list[str]:
        ours, theirs = self.base.shape.dtype, self.tuned.shape.dtype
        text = f"The base is in {ours} and the tuned model in {theirs}, so small differences may be only rounding."
        return [] if ours == theirs else [text]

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


def comparable(base: Binding, tuned: Binding) -> ModelPair:
    for binding in (base, tuned):
        if not binding.traits.causal:
            raise ArgumentError(
                f"A diff is of models that continue text, and {binding.shape.name} is {binding.traits.noun}."
            )
    if difference := _of_vocabularies(base, tuned) or _of_shapes(base, tuned):
        raise ArgumentError(
            f"{base.shape.name} and {tuned.shape.name} can't be compared: {difference}. "
            "A diff is of one model before and after a change."
        )
    return ModelPair(base, tuned)


def _of_vocabularies(base: Binding, tuned: Binding) -> str | None:
    """A fine-tune may rename a reserved token, and that is no other vocabulary."""
    if base.shape.vocab_size != tuned.shape.vocab_size:
        return f"their vocabularies have {base.shape.vocab_size:,} and {tuned.shape.vocab_size:,} tokens"
    ours, theirs = base.vocabulary.tokenizer, tuned.vocabulary.tokenizer
    if ours is None or theirs is None or ours is theirs:
        return None
    added, known = {*ours.added_tokens_decoder, *theirs.added_tokens_decoder}, theirs.get_vocab()
    moved = min(
        (at for token, at in ours.get_vocab().items() if at not in added and known.get(token) != at), default=None
    )
    if moved is None:
        return None
    return (
        f"token {moved} is {base.vocabulary.label(moved)!r} in one and {tuned.vocabulary.label(moved)!r} in the other"
    )


def _of_shapes(base: Binding, tuned: Binding) -> str | None:
    ours, theirs = base.shape, tuned.shape
    if ours.n_layers != theirs.n_layers:
        return f"they have {ours.n_layers} and {theirs.n_layers} layers"
    for site in (*ours.widths, *theirs.widths):
        if (sizes := (ours.widths.get(site), theirs.widths.get(site)))[0] != sizes[1]:
            return f"{site.name} is " + " and ".join("missing" if x is None else str(list(x)) for x in sizes)
    return None


def kl(log_probs: Tensor, others: Tensor) -> Tensor:
    """KL(first ‖ second) along the last axis, in nats."""
    return (log_probs.exp() * (log_probs - others.to(log_probs.device))).nansum(-1)
