"""What a repair is trained on: inputs, and at some of their positions the distribution that is wanted.

A teacher is run once. Of each distribution, the likeliest tokens are kept and the rest count as one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rikugan.core.errors import NumericalError, PromptError
from rikugan.engine import planning
from rikugan.engine.passes.differentiable import forward
from rikugan.engine.runs import Cancel, Edits
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.chat import is_chat
from rikugan.model.inputs.prompts import Encoded, Prompt, encode
from rikugan.model.low_rank import LowRank

ROWS = "repaired_rows"
"""The span of an input's positions whose predictions count."""
_LIKELIEST, _LEAST_REST = 256, 1e-6
_ENOUGH = 6
_OPENINGS = ("Yes. ", "One more thing: ", "It was late. ", "Chapter 2\n\n", "I wonder. ")
_UNSEEN_OPENINGS = ("Well, now. ", "Notes:\n")


def reading(prompt: Encoded, rows: Iterable[int]) -> Encoded:
    return replace(prompt, spans={ROWS: tuple(rows)})


def with_reply(prompt: Encoded, reply: Sequence[int]) -> Encoded:
    """The prompt and all but the end of a reply, read where each token of that is predicted. With none, at its end."""
    ids = prompt.ids + tuple(reply[:-1])
    return reading(replace(prompt, ids=ids), range(len(prompt.ids) - 1, len(ids)))


@dataclass(frozen=True)
class Predictor:
    """A model, as it is or under a change."""

    binding: Binding
    cancel: Cancel
    weights: LowRank | None = None
    edits: Edits = None

    def logits(self, inputs: Sequence[Encoded]) -> Tensor:
        """[row, vocab], of all the inputs end to end."""
        return forward(self.binding, inputs, self.edits, (), ROWS, self.weights, self.cancel).logits.float()

    def rows(self, inputs: Sequence[Encoded]) -> Tensor:
        """The same as log-probabilities."""
        return self.logits(inputs).log_softmax(-1)


def batches(binding: Binding, inputs: Sequence[Encoded], *, graph: bool = False) -> Iterator[list[int]]:
    """The inputs' numbers, in groups of like length that fit in a pass."""
    longest, batch = max((len(x.ids) for x in inputs), default=1), list[int]()
    most = planning.tokens_per_pass(binding, longest, graph=graph, logits=3) // (1 if graph else 4)
    for number in sorted(range(len(inputs)), key=lambda n: len(inputs[n].ids)):
        length = len(inputs[number].ids)
        if batch and ((len(batch) + 1) * length > most or length > 1.25 * len(inputs[batch[0]].ids) + 8):
            yield batch
            batch = []
        batch.append(number)
    if batch:
        yield batch


def kl(log_probs: Tensor, others: Tensor) -> Tensor:
    """KL(first ‖ second) along the last axis, in nats. A token that both rule out adds nothing."""
    terms = log_probs.exp() * (log_probs - others.to(log_probs.device))
    return terms.where(~log_probs.isneginf(), 0).sum(-1)


def compared(models: Sequence[Predictor], inputs: Sequence[Encoded], reduce: Callable[..., Any]) -> list[Any]:
    """For each input, `reduce` of its number and each model's log-probabilities [row, vocab]."""
    found = dict[int, Any]()
    with torch.no_grad():
        for numbers in batches(models[0].binding, inputs):
            some = [inputs[n] for n in numbers]
            first, *others = (model.rows(some) for model in models)
            if any(x.isnan().any() for x in (first, *others)):
                raise NumericalError("The predictions aren't finite on this text. Use bfloat16 or float32.")
            each = (x.to(first.device).split([len(y.spans[ROWS]) for y in some]) for x in (first, *others))
            found |= {number: reduce(number, *own) for number, *own in zip(numbers, *each, strict=True)}
    return [found[number] for number in range(len(inputs))]


class Teaching(NamedTuple):
    prompt: Encoded
    ids: Tensor
    """[row, k]"""
    probs: Tensor
    """[row, k]"""

    @classmethod
    def of(cls, prompt: Encoded, wanted: Tensor, present: Tensor) -> Teaching:
        """From log-probabilities [row, vocab]. What the model says at present must not hide among the rest."""
        ids = torch.maximum(wanted, present).topk(min(_LIKELIEST, wanted.shape[1])).indices
        return cls(prompt, ids.cpu(), wanted.gather(1, ids).exp().cpu())

    def only(self, chosen: Tensor) -> Teaching:
        """The rows of a mask, and no more of the input than they need."""
        rows = torch.tensor(self.prompt.spans[ROWS])[chosen].tolist()
        prompt = replace(self.prompt, ids=self.prompt.ids[: rows[-1] + 1])
        return Teaching(reading(prompt, rows), self.ids[chosen], self.probs[chosen])


def as_they_are(model: Predictor, inputs: Sequence[Encoded]) -> list[Teaching]:
    return compared([model], inputs, lambda n, own: Teaching.of(inputs[n], own, own))


def losses(
    binding: Binding, model: Callable[[], Predictor], groups: Iterable[tuple[Sequence[Teaching], float]]
) -> Iterator[Tensor]:
    """Terms that add up to each group's weight times its mean KL(wanted ‖ model). Each has a graph of its own."""
    weighted = [(x, weight / sum(len(y.ids) for y in group)) for group, weight in groups for x in group]
    for numbers in batches(binding, [x.prompt for x, _ in weighted], graph=True):
        prompts, ids, probs = zip(*(weighted[n][0] for n in numbers), strict=True)
        shares = torch.tensor([weighted[n][1] for n in numbers for _ in weighted[n][0].ids])
        found = model().rows(prompts)
        wanted, found = torch.cat(probs).to(found.device), found.gather(1, torch.cat(ids).to(found.device))
        rest, left = ((1 - x.sum(1)).clamp(min=_LEAST_REST) for x in (wanted, found.exp()))
        listed = torch.xlogy(wanted, wanted) - wanted * found.clamp(min=-1e4)
        yield (listed.sum(1) + rest * (rest / left).log()) @ shares.to(found.device)


def text_of_input(x: Any) -> str | None:
    """An input's text, or a chat's last message. None for ids, and for a message in parts."""
    own: Any = x.text if isinstance(x, Prompt) else x
    text = own[-1].get("content") if is_chat(own) else own
    return text if isinstance(text, str) else None


def reworded(binding: Binding, x: Any, change: Callable[[str], str]) -> Encoded | None:
    """The input with that text changed. None if it has none, or no longer fits."""
    if (text := text_of_input(x)) is None:
        return None
    own: Any = x.text if isinstance(x, Prompt) else x
    new: Any = [*own[:-1], {**own[-1], "content": change(text)}] if is_chat(own) else change(text)
    with suppress(PromptError):
        return encode(binding, replace(x, text=new, spans=None) if isinstance(x, Prompt) else new)
    return None


class Varied(NamedTuple):
    """Prompts, each with the number of the input that it was made from."""

    trained: list[tuple[int, Encoded]]
    stopping: list[tuple[int, Encoded]]


def varied(binding: Binding, inputs: Sequence[Any], numbers: Sequence[int]) -> Varied:
    """A few prompts are also given after other words, or the change would go by their positions.

    Training stops by the loss after yet other words.
    """

    def after(openings: Sequence[str], count: int) -> list[tuple[int, Encoded]]:
        pairs = islice(zip(cycle(numbers), cycle(openings)), max(0, count))
        return [(n, x) for n, opening in pairs if (x := reworded(binding, inputs[n], opening.__add__))]

    own = [(n, encode(binding, inputs[n])) for n in numbers]
    stopping = after(_UNSEEN_OPENINGS, max(2, min(len(own), _ENOUGH // 2))) or own[:_ENOUGH]
    return Varied(own + after(_OPENINGS, _ENOUGH - len(own)), stopping)
