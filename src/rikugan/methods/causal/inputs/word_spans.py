"""Spans for a file's pairs. They were made for some tokenizer, and another may cut the changed word differently."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from typing import Any

from rikugan.core.errors import PromptError
from rikugan.core.results.notices import CodedText
from rikugan.methods.causal.inputs.pairs import Pair
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import Prompt, encode

_NAME = "difference"


def with_word_spans(binding: Binding, inputs: Sequence[Any], notices: list[str]) -> list[Any]:
    """If some unmarked pair of a file has prompts of two lengths, the words that differ become spans in all of them."""
    plain = [x for x in inputs if isinstance(x, Pair) and x.place and _is_plain(x.clean) and _is_plain(x.corrupt)]
    if len(plain) < len(inputs):
        return list(inputs)
    try:
        uneven = [len(encode(binding, x.clean).ids) != len(encode(binding, x.corrupt).ids) for x in plain]
    except PromptError:  # the caller reports it, with the pair's place
        return plain
    if not any(uneven):
        return plain
    marked = [_marked(pair) for pair in plain]
    if mended := sum(odd and new is not old for odd, new, old in zip(uneven, marked, plain, strict=True)):
        text = (
            f"In {mended:,} of {len(plain):,} pairs the prompts have different numbers of tokens, "
            "so the words that differ are matched as spans."
        )
        notices.append(CodedText("words_as_spans", text))
    return marked if mended else plain


def _is_plain(prompt: Any) -> bool:
    """A file gives a `Prompt`, which a call writes as its text."""
    return isinstance(prompt, str) or (isinstance(prompt, Prompt) and isinstance(prompt.text, str) and not prompt.spans)


def _marked(pair: Any) -> Pair:
    """The pair itself, unless each change replaces words by words: an insertion has nothing to be matched with."""
    texts: list[str] = [x if isinstance(x, str) else x.text for x in (pair.clean, pair.corrupt)]
    found = [list(re.finditer(r"\S+", text)) for text in texts]
    one, other = ([word[0] for word in words] for words in found)
    if len(one) == len(other):  # word for word, though the same name may stand in two places
        one, other = ([f"{at} {word}" for at, word in enumerate(words)] for words in (one, other))
    changes = [op for op in SequenceMatcher(None, one, other, autojunk=False).get_opcodes() if op[0] != "equal"]
    if not changes or any(op[0] != "replace" for op in changes):
        return pair
    names = [_NAME] if len(changes) == 1 else [f"{_NAME}{number}" for number in range(1, len(changes) + 1)]
    prompts = []
    for text, words, ends in zip(texts, found, ([op[1:3] for op in changes], [op[3:] for op in changes]), strict=True):
        starts = (words[first].start() for first, _ in ends)
        spans = {
            name: (start - text[:start].endswith(" "), words[stop - 1].end())
            for name, start, (_, stop) in zip(names, starts, ends, strict=True)
        }
        prompts.append(Prompt(text, spans=spans))
    if any(Prompt.marked(prompt.with_marks) != prompt for prompt in prompts):  # brackets that the page couldn't show
        return pair
    return replace(pair, clean=prompts[0], corrupt=prompts[1])
