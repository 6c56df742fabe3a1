"""What a sweep's token columns stand for when its examples have different words, or have them in different places.

Spans say which tokens correspond from one example to the next. Where no prompt marks any, the tokens in which a pair's
two prompts differ serve as its spans.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

from rikugan.core.errors import Advice, AlignmentError
from rikugan.methods.causal.inputs.alignment import PromptPart, parts_of
from rikugan.methods.causal.inputs.examples import Example, Examples
from rikugan.model.inputs.prompts import Encoded

VARIES = "(varies)"
_DIFFERENCE = "difference"


def parted(examples: Examples) -> list[list[PromptPart]]:
    """Each example cut into the same named spans, with the stretches before, between and after them."""
    marked = [parts_of(example.base) for example in examples]
    names = [[part.name for part in parts if part.name] for parts in marked]
    if odd := [number for number, found in enumerate(names) if found != names[0]]:
        raise AlignmentError(
            f"Example {odd[0]} has the spans {names[odd[0]]}, and example 0 has {names[0]}. "
            "Mark the same, in one order."
        )
    if names[0]:
        return marked
    runs = [_differing(example) for example in examples]
    if not all(runs):
        raise AlignmentError(
            "To sweep over spans, mark them in the prompts, as [[name:text]]"
            + Advice(" (in Python, through rk.Prompt.marked)")
            + "."
        )
    if len(set(map(len, runs))) > 1:
        runs = [[range(own[0].start, own[-1].stop)] for own in runs]
    return [_around(own, len(example.base.ids)) for own, example in zip(runs, examples, strict=True)]


def spans_move(examples: Examples) -> bool:
    """Whether the examples have spans that don't end at the same columns, so that a position mixes unlike words."""
    try:
        cuts = parted(examples)
    except AlignmentError:
        return False
    marked = len(parts_of(examples.items[0].base)) > 1
    if not marked and not all(parts[-1].positions for parts in cuts):
        return False  # prompts that differ to their very end share no template to go by
    lengths = {len(example.base.ids) for example in examples}
    if len(lengths) > 1 and examples.direction is not None and examples.align != "end":
        return True
    ends = [[parts[-1].positions.stop - part.positions.stop for part in parts if part.name] for parts in cuts]
    return any(own != ends[0] for own in ends)


def span_at(prompt: Encoded, position: int) -> str | None:
    """The shortest span that holds a position."""
    holding = [name for name, positions in prompt.spans.items() if position in positions]
    return min(holding, key=lambda name: len(prompt.spans[name]), default=None)


def shared_word(words: Sequence[str], spans: Sequence[str | None]) -> str:
    """What to call a position's column, given the token and the marked span that each example has there."""
    if len(set(words)) == 1:
        return words[0]
    return f"({spans[0]})" if len(set(spans)) == 1 and spans[0] else VARIES


def _differing(example: Example) -> list[range]:
    """The runs of tokens that the source lacks, or has others for."""
    if example.source is None or example.alignment is None:
        return []
    ids, other = example.base.ids, example.source.ids
    same = [[other[at] for at in found] == [token] for token, found in zip(ids, example.alignment.sources, strict=True)]
    runs = (list(run) for alike, run in groupby(range(len(ids)), same.__getitem__) if not alike)
    return [range(run[0], run[-1] + 1) for run in runs]


def _around(runs: Sequence[range], length: int) -> list[PromptPart]:
    parts, start = [], 0
    for number, run in enumerate(runs, 1):
        name = _DIFFERENCE if len(runs) == 1 else f"{_DIFFERENCE} {number}"
        parts += [PromptPart(None, range(start, run.start)), PromptPart(name, run)]
        start = run.stop
    return [*parts, PromptPart(None, range(start, length))]
