"""What a why is about: the tokens that the model reads, the edits in force, the target and its rival."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rikugan.core.edit import Edit
from rikugan.core.errors import Advice, ArgumentError, PromptError, index_in
from rikugan.core.metrics import Answer, LogProb, Similarity
from rikugan.core.results.notices import CodedText
from rikugan.engine import replaying, scoring
from rikugan.engine.edits.applying import appliers
from rikugan.engine.edits.placing import place_all
from rikugan.engine.runs import Edits
from rikugan.methods.sae.coder import Coder
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import Encoded, encode, is_many
from rikugan.model.shape import ANSWER_SPAN
from rikugan.recording.recording import Recording
from rikugan.views.why_schema import OTHER_EMBEDDING, OWN_EMBEDDING, WhyPart

Spelled = Answer | Sequence[int]
"""Text, one token's id, or several ids. For a classifier, a class's name or number."""


class Compared(NamedTuple):
    name: str
    vector: Tensor | None
    """None until the first pass, if it is the input's own embedding."""


@dataclass(frozen=True)
class Subject:
    binding: Binding
    fed: Encoded
    """The prompt up to `position`, and all of the target but its last token. If an image comes later, on to its end."""
    position: int
    """Where the target's first token is predicted."""
    target: tuple[int, ...]
    """Empty until the first pass, if it is the model's own choice."""
    rival: int | None = None
    """In place of the target's last token."""
    edits: tuple[Edit, ...] = ()
    """Placed. Each reaches some of `fed`, and may name later positions too."""
    notices: tuple[str, ...] = ()
    part: WhyPart | None = None
    """Given if what is explained is this part's activation."""
    coders: tuple[Coder, ...] = ()
    """The dictionaries whose features stand in for neurons, in forward order."""
    compared: Compared | None = None
    """For an embedding model, in place of the target."""

    @property
    def rows(self) -> range:
        """The positions from which `binding.outputs` makes the predictions."""
        return range(len(self.fed.ids)) if self.binding.shape.pooling else self.answered_at

    @property
    def answered_at(self) -> range:
        return range(self.position, self.position + max(1, len(self.target)))

    @property
    def first_blamed(self) -> int:
        """Breaking the attention sink explains nothing. An encoder's first token holds what it has read of the rest."""
        return int(self.binding.traits.causal)

    @property
    def first_shown(self) -> int:
        """The first token that a graph may show as a cause. An image's class token is the same for every image."""
        if self.binding.traits.reads_text or self.fed.media is None:
            return self.first_blamed
        return int(0 not in self.fed.media.layout.visual)

    @property
    def units(self) -> str:
        if self.part is not None:
            return "router logits" if self.part.kind == "expert" else "activation"
        if self.compared is not None:
            return "cosine similarity"
        return "log-odds" if self.rival is None else "logit difference"

    def score(self, logits: Tensor) -> Tensor:
        """What is explained: logits [..., row, vocab] -> [...]."""
        if self.compared is not None and self.compared.vector is not None:
            # With its length held, as a norm's is. Otherwise the scores would sum to zero.
            own, other = logits[..., -1, :], self.compared.vector.to(logits)
            return own @ other / (own.detach().norm(dim=-1) * other.norm())
        if self.rival is not None:
            return logits[..., -1, self.target[-1]] - logits[..., -1, self.rival]
        if self.binding.shape.separate_outputs:
            return logits[..., -1, self.target[-1]]
        others = logits.scatter(-1, self._index(logits), -torch.inf).logsumexp(-1)
        return (logits.gather(-1, self._index(logits))[..., 0] - others).sum(-1)

    def log_prob(self, logits: Tensor) -> Tensor:
        """Of the whole target: logits [..., row, vocab] -> [...]. A similarity stands in for a probability."""
        if self.compared is not None:
            return self.score(logits).clamp(min=0).log()
        if self.binding.shape.separate_outputs:
            return torch.nn.functional.logsigmoid(logits[..., -1, self.target[-1]])
        return logits.log_softmax(-1).gather(-1, self._index(logits))[..., 0].sum(-1)

    def _index(self, logits: Tensor) -> Tensor:
        return torch.tensor(self.target, device=logits.device)[:, None].expand(*logits.shape[:-1], 1)


def subject_of(
    binding: Binding,
    x: Any,
    target: Spelled | None,
    against: Spelled | None,
    position: int | None,
    edits: Edits = None,
    bos: bool | None = None,
) -> Subject:
    binding, whole, length, own = _read(binding, x, bos)
    at = _position(binding, whole, length, position)
    generates = binding.traits.generates
    prompt = _cut(whole, at + 1) if generates else replace(whole, spans=whole.spans | {ANSWER_SPAN: (at,)})
    notices: list[str] = []
    generated = isinstance(x, Recording) and x.prompt_length <= at + 1 < len(whole.ids) and generates
    said = whole.ids[at + 1 : at + 2] if generated else ()
    compared = _compared(binding, target, against) if binding.traits.output == "embedding" else None
    ids = said if target is None or compared else _ids(binding, target, prompt, notices)
    rival = None
    if against is not None:
        ids, rival = _parting(binding, ids, _ids(binding, against, prompt, notices), notices)
    fed = _with_all_images(whole, replace(prompt, ids=prompt.ids + ids[:-1]))
    if (limit := binding.shape.most_tokens(fed.ids)) is not None and len(fed.ids) > limit:
        raise PromptError(f"With its answer, the prompt has {len(fed.ids)} tokens; {binding.shape.name} reads {limit}.")
    _require_same_prediction(binding, x, fed, length, at)
    placed = (*own, *place_all(edits, binding.shape, prompt, len(fed.ids)))
    reaching = (e for e in placed if any(each.reaches(0, len(fed.ids)) for each in appliers([e], binding.shape)))
    return Subject(binding, fed, at, ids, rival, tuple(reaching), tuple(notices), compared=compared)


def _compared(binding: Binding, target: Any, against: Any) -> Compared:
    if against is not None:
        raise ArgumentError(
            "An embedding is compared with one other, so it has no rival." + Advice(" Leave against= out.")
        )
    other = target.other if isinstance(target, Similarity) else target
    if other is None:
        return Compared(OWN_EMBEDDING, None)
    return Compared(other if isinstance(other, str) else OTHER_EMBEDDING, scoring.embedding_of(binding, other))


def _require_same_prediction(binding: Binding, x: Any, fed: Encoded, length: int, at: int) -> None:
    """A why runs just `fed`, in one pass. That must predict what all `length` tokens did at `at`."""
    ours, theirs = binding.stable_length(len(fed.ids)), binding.stable_length(length)
    if ours != theirs:
        raise ArgumentError(
            f"Past {ours or theirs} tokens, {binding.shape.name} rotates every position differently. This input has "
            f"{length} tokens and its why would read {len(fed.ids)}, so it would explain another prediction. "
            + ("Run the text up to that token by itself, and ask why of that." if ours else "Name a shorter target.")
        )
    if isinstance(x, Recording) and not replaying.predicts_alike(binding, x, fed, at):
        raise ArgumentError(
            f"An edit of this recording calls a function, which gives something else when just these {len(fed.ids)} "
            "tokens are run in one pass. So a why would explain another prediction. Run the text up to that token by "
            "itself with the edit, and ask why of that."
        )


def _read(binding: Binding, x: Any, bos: bool | None) -> tuple[Binding, Encoded, int, tuple[Edit, ...]]:
    """The model, all the tokens, how many of them have a prediction, and the edits that came with them."""
    if isinstance(x, Recording):
        if bos is not None:
            raise ArgumentError("A recording's tokens are fixed, so bos= can't change them. Leave it out.")
        recipe = x.recipe
        whole = Encoded(recipe.token_ids, recipe.spans, recipe.bos, recipe.media)
        return replaying.own_binding(binding, x, reuse=True), whole, x.n_positions, recipe.edits
    if is_many(x):
        raise PromptError("A why is about one input, and this is a list of them. Ask once for each.")
    prompt = encode(binding, x, bos)
    return binding, prompt, len(prompt.ids), ()


def _position(binding: Binding, whole: Encoded, length: int, position: int | None) -> int:
    if binding.traits.pooled and position not in (None, 0):
        raise ArgumentError(
            f"{binding.shape.name} gives one answer for the whole input." + Advice(" Leave position= out.")
        )
    if position is None and not binding.traits.generates:
        return scoring.answer_position(binding, whole)
    at = length - 1 if position is None else index_in(position, length, "position", negative=True)
    if at < (n_source := binding.shape.source_length(whole.ids)):
        raise ArgumentError(
            f"Nothing is predicted at the source. Ask about one of the decoder's tokens, from {n_source} on."
        )
    for image in whole.media.layout.images if binding.traits.generates and whole.media is not None else ():
        if image.visual[0] <= at < image.visual[-1]:
            raise ArgumentError(
                f"An image is read whole, so nothing is predicted before its last token, {image.visual[-1]}. "
                "Ask about a token after it."
            )
    return at


def _with_all_images(whole: Encoded, fed: Encoded) -> Encoded:
    """A prompt's images are fed together. Those that come later change nothing before them, and so score zero."""
    if whole.media is None or ((end := whole.media.end) <= len(fed.ids) and fed.ids[:end] == whole.ids[:end]):
        return fed
    if fed.ids != whole.ids[: len(fed.ids)]:
        raise ArgumentError(
            "An image comes later, so a target of several tokens must be the prompt's own next ones. "
            "Name one token, or run the earlier part by itself and ask why of that."
        )
    return replace(fed, ids=whole.ids[:end], spans=_cut(whole, end).spans)


def _cut(prompt: Encoded, length: int) -> Encoded:
    spans = {name: tuple(at for at in own if at < length) for name, own in prompt.spans.items()}
    return replace(prompt, ids=prompt.ids[:length], spans=spans)


def _ids(binding: Binding, answer: Spelled, prompt: Encoded, notices: list[str]) -> tuple[int, ...]:
    vocabulary, size = binding.vocabulary, binding.shape.vocab_size
    if isinstance(answer, str):
        scoring.terms_of(binding, LogProb(answer), prompt, notices)
        return vocabulary.answer_ids(answer, size)
    ids = tuple(vocabulary.token_id(each, size) for each in (answer if isinstance(answer, list | tuple) else [answer]))  # type: ignore[arg-type]
    if not ids or (len(ids) > 1 and not binding.traits.generates):
        raise ArgumentError(f"{answer!r:.80} names {len(ids)} {'tokens' if binding.traits.gives_words else 'classes'}.")
    return ids


def _parting(
    binding: Binding, target: tuple[int, ...], rival: tuple[int, ...], notices: list[str]
) -> tuple[tuple[int, ...], int]:
    """The choice between two answers is made at the first token in which they differ."""

    def labels(ids: Sequence[int]) -> list[str]:
        return binding.vocabulary.labels(ids) if binding.traits.gives_words else [*map(binding.vocabulary.label, ids)]

    at = next((n for n, (a, b) in enumerate(zip(target, rival, strict=False)) if a != b), None) if target else 0
    if at is None:
        raise ArgumentError(
            f"The target {labels(target)} and its rival {labels(rival)} never differ in a token, so there is no choice "
            "between them to explain."
        )
    if max(len(target), len(rival)) > at + 1:
        text = f"The rival is {labels(rival)}. The two answers are compared at the first token in which they differ."
        notices.append(CodedText("first_difference", text))
    return target[: at + 1], rival[at]
