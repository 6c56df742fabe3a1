"""An encoder-decoder's one sequence: the source, the decoder's start token, and what the decoder has written so far."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import TYPE_CHECKING

from rikugan.core.errors import Advice, PromptError
from rikugan.core.positions import DECODER, ENCODER
from rikugan.model.seq2seq.stacks import Stacks

if TYPE_CHECKING:
    from rikugan.model.binding.binding import Binding

Spans = dict[str, tuple[int, ...]]


def joined(
    binding: Binding,
    stacks: Stacks,
    ids: Sequence[int],
    spans: Mapping[str, tuple[int, ...]],
    decoder: str | Sequence[int] | None,
    *,
    tokenized: bool,
) -> tuple[list[int], Spans]:
    """`ids` are a source, or go on into the decoder. If they were `tokenized`, the tokenizer has closed them."""
    closing = _around(binding)[1] if tokenized else []
    body = list(ids[: len(ids) - len(closing)])
    start = stacks.find_start(body)
    if start is not None and decoder is not None:
        raise PromptError(
            f"The source holds {binding.vocabulary.label(stacks.start_id)} at token {start}, where the decoder would "
            "start. Take it out, or leave decoder= out."
        )
    source = _closed(binding, stacks, body[:start], closing)
    written = _written(binding, stacks, decoder) if start is None else body[start:]
    cut, added = len(body[:start]), len(source) - len(body[:start])
    if taken := {ENCODER, DECODER} & spans.keys():
        raise PromptError(f"A span can't be called {taken.pop()!r}, which already selects positions. Rename it.")
    moved = {name: tuple(at + added * (at >= cut) for at in own) for name, own in spans.items()}
    sides = {ENCODER: tuple(range(len(source))), DECODER: tuple(range(len(source), len(source) + len(written)))}
    return [*source, *written], moved | sides


def _around(binding: Binding) -> tuple[list[int], list[int]]:
    """The tokens that the tokenizer puts before a source, and after it."""
    if (tokenizer := binding.vocabulary.tokenizer) is None:
        return [], []
    whole, bare = (tokenizer.encode("a", add_special_tokens=special) for special in (True, False))
    first = next(at for at in range(len(whole) + 1) if whole[at : at + len(bare)] == bare)
    return whole[:first], whole[first + len(bare) :]


def _closed(binding: Binding, stacks: Stacks, source: list[int], closing: list[int]) -> list[int]:
    if stacks.doubled and closing and closing[-1] != stacks.start_id:
        raise PromptError(
            f"{binding.shape.name} starts its decoder with a language's token, and its config doesn't say which. "
            + Advice("Set model.generation_config.decoder_start_token_id, and then make the rk.Prober.")
        )
    closing = closing or [stacks.start_id] * stacks.doubled
    return source if source[len(source) - len(closing) :] == closing and source else source + closing


def _written(binding: Binding, stacks: Stacks, given: str | Sequence[int] | None) -> list[int]:
    """Text follows any token that the model is made to begin with, such as BART's <s> or a language's."""
    if given is not None and not isinstance(given, str):
        return list(given) if list(given[:1]) == [stacks.start_id] else [stacks.start_id, *given]
    if not given:
        return decoder_opening(binding, stacks)
    tokenizer = binding.vocabulary.tokenizer
    side = "text" if tokenizer.is_fast else "text_target"  # Marian's has a model for each language
    text = list(tokenizer(**{side: given}, add_special_tokens=False, verbose=False)["input_ids"])
    lead = _lead(binding)
    return [stacks.start_id, *([] if text[: len(lead)] == lead else lead), *text]


def decoder_opening(binding: Binding, stacks: Stacks) -> list[int]:
    return [stacks.start_id, *_forced(binding)]


def _forced(binding: Binding) -> list[int]:
    forced = getattr(getattr(binding.model, "generation_config", None), "forced_bos_token_id", None)
    return [] if forced is None else [forced]


def _lead(binding: Binding) -> list[int]:
    """What stands between the start token and the first word."""
    before = _around(binding)[0]
    return _forced(binding) or [token for token in before if token == binding.vocabulary.tokenizer.bos_token_id]


def windows_of(binding: Binding, stacks: Stacks, tokens: Iterator[int], size: int) -> Iterator[tuple[int, ...]]:
    """A document's windows of up to `size` tokens, in each of which the decoder reads the same text as the encoder.

    A document that goes on into the decoder is a source with its own output, and is one window.
    """
    (before, closing), head = _around(binding), list(islice(tokens, size))
    if (start := stacks.find_start(head)) is not None:
        opening = [] if head[: len(before)] == before else before
        yield (*_closed(binding, stacks, opening + head[:start], closing), *head[start:])
        return
    between = [*_closed(binding, stacks, [], closing), stacks.start_id, *_lead(binding)]
    words = (token for token in chain(head, tokens) if token != stacks.start_id)
    length = max(1, (size - len(before) - len(between)) // 2)
    while piece := list(islice(words, length)):
        yield (*before, *piece, *between, *piece)
