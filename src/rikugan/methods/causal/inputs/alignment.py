"""Which of a source prompt's positions stand for each position of the prompt that is run.

Prompts of one length match position by position. Named spans cut both prompts into corresponding parts, and the text
between spans must have the same length in both. Spans of different lengths follow a rule: "end" pairs their tokens from
the last backwards and leaves the longer one's first tokens out, and "mean" gives every token the source span's mean.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from rikugan.core.errors import Advice, AlignmentError, ArgumentError
from rikugan.core.positions import DECODER, ENCODER, has_decoder
from rikugan.core.text import visible
from rikugan.model.attention import widened
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import MESSAGE, TURN, Encoded

Align = Literal["auto", "end"]
Uneven = Literal["end", "mean", "refuse"]
_AUTOMATIC = (MESSAGE, TURN, "visual")
_MOST_SHOWN = 60


class PromptPart(NamedTuple):
    name: str | None
    """None for the text between spans."""
    positions: range


@dataclass(frozen=True)
class Alignment:
    sources: tuple[tuple[int, ...], ...]
    """For each position: the source positions whose mean stands for it. With none, it is never patched."""
    source_length: int

    def extended(self, n: int) -> Alignment:
        """For both prompts with the same n tokens after them."""
        added = tuple((self.source_length + step,) for step in range(n))
        return Alignment(self.sources + added, self.source_length + n)

    @property
    def matched(self) -> list[int]:
        return [position for position, found in enumerate(self.sources) if found]

    @property
    def one_to_one(self) -> bool:
        return self.sources == tuple((position,) for position in range(self.source_length))

    def carry(self, source: Tensor) -> Tensor:
        """The source's values [source pos, ...] at this prompt's positions, with zeros where there is no match."""
        if self.one_to_one:
            return source
        pieces, places = [], enumerate(self.sources)
        for (several, _), run in groupby(places, lambda x: (None, x[1][0] - x[0]) if len(x[1]) == 1 else (x[1], 0)):
            own = [at for _, at in run]
            if several is None:
                pieces.append(source.narrow(0, own[0][0], len(own)))
                continue
            mean = widened(source[list(several)]).mean(0).to(source.dtype) if several else torch.zeros_like(source[0])
            pieces.append(mean.expand(len(own), *mean.shape))
        return torch.cat(pieces)


def parts_of(prompt: Encoded) -> list[PromptPart]:
    """The user's spans in order, with the stretches before, between and after them, which may be empty."""
    sides = (ENCODER, DECODER) if has_decoder(prompt.spans) else ()
    automatic = {*sides, *_AUTOMATIC, *(prompt.media.layout.spans if prompt.media else ())}
    spans = sorted((at, name) for name, at in prompt.spans.items() if name not in automatic)
    for (first, name), (second, other) in pairwise(spans):
        if first[-1] >= second[0]:
            raise AlignmentError(f"The spans {name!r} and {other!r} share a token, so they can't align prompts.")
    parts, start = [], 0
    for at, name in spans:
        parts += [PromptPart(None, range(start, at[0])), PromptPart(name, range(at[0], at[-1] + 1))]
        start = at[-1] + 1
    return [*parts, PromptPart(None, range(start, len(prompt.ids)))]


def require_rule(align: str, uneven: str) -> None:
    for name, value, known in (("align", align, get_args(Align)), ("uneven", uneven, get_args(Uneven))):
        if value not in known:
            raise ArgumentError(f"{name} is {value!r}, but it must be one of {', '.join(known)}.")


def aligned(
    binding: Binding, base: Encoded, source: Encoded, align: Align = "auto", uneven: Uneven = "end"
) -> Alignment:
    found = _aligned(binding, base, source, align, uneven)
    ours, theirs = (binding.shape.source_length(prompt.ids) for prompt in (base, source))
    if any((at < ours) != (other < theirs) for at, own in enumerate(found.sources) for other in own):
        raise AlignmentError(
            f"The sources have {ours} and {theirs} tokens, and the decoders {len(base.ids) - ours} and "
            f"{len(source.ids) - theirs}, so one's source would stand for the other's decoder. Give both decoders as "
            "many tokens."
        )
    return found


def _aligned(binding: Binding, base: Encoded, source: Encoded, align: Align, uneven: Uneven) -> Alignment:
    require_rule(align, uneven)
    lengths = len(base.ids), len(source.ids)

    def refusal(cause: str, advice: str) -> AlignmentError:
        shown = ([visible(label) for label in binding.labels(x.ids, x.media)] for x in (base, source))
        return AlignmentError("\n".join([f"{cause}:", *(f"  {_abridged(labels)}" for labels in shown), ""]) + advice)

    if align == "end":
        return Alignment(_from_the_end(range(lengths[0]), range(lengths[1])), lengths[1])
    ours, theirs = parts_of(base), parts_of(source)
    if min(len(ours), len(theirs)) == 1:  # spans in one prompt alone only name its positions
        if lengths[0] != lengths[1]:
            raise refusal(
                f"The prompts have {lengths[0]} and {lengths[1]} tokens, so positions don't line up",
                "Mark the parts that correspond in both as [[name:text]]"
                + Advice(" (in Python, through rk.Prompt.marked)")
                + ", or align them from the end.",
            )
        return Alignment(tuple((position,) for position in range(lengths[0])), lengths[1])
    names = [[part.name for part in parts if part.name] for parts in (ours, theirs)]
    if names[0] != names[1]:
        raise refusal(f"One prompt has the spans {names[0]}, and the other {names[1]}", "Mark the same, in one order.")
    sources: list[tuple[int, ...]] = []
    for index, ((name, own), (_, other)) in enumerate(zip(ours, theirs, strict=True)):
        if len(own) != len(other) and (name is None or uneven == "refuse"):
            near = f"before {ours[index + 1].name!r}" if index + 1 < len(ours) else "after the last span"
            what = f"The text {near}" if name is None else f"The span {name!r}"
            advice = "Mark it as a span too." if name is None else "Choose the rule 'end' or 'mean' for uneven spans."
            raise refusal(f"{what} has {len(own)} tokens in one prompt and {len(other)} in the other", advice)
        averaged = len(own) != len(other) and uneven == "mean"
        sources += _averaged(own, other) if averaged else _from_the_end(own, other)
    return Alignment(tuple(sources), lengths[1])


def _averaged(own: range, other: range) -> tuple[tuple[int, ...], ...]:
    """Position 0 is the attention sink, so it stands only for position 0, and is no part of a mean."""
    later = tuple(position for position in other if position)
    return tuple((0,) if position == 0 and 0 in other else later for position in own)


def _from_the_end(own: range, other: range) -> tuple[tuple[int, ...], ...]:
    shift = other.stop - own.stop
    return tuple((position + shift,) if position + shift in other else () for position in own)


def _abridged(labels: Sequence[str]) -> str:
    half = _MOST_SHOWN // 2
    return "|".join(labels if len(labels) <= _MOST_SHOWN else [*labels[:half], "…", *labels[-half:]])
