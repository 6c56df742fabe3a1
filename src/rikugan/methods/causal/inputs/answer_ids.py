"""Answers that a file gives as token ids. A file never says whose ids they are, so the model is asked."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median
from typing import Any

from rikugan.core.errors import Advice, ColumnError, FileError, PromptError, text_of
from rikugan.engine import runs
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.labels import Vocabulary
from rikugan.model.inputs.prompts import encode
from rikugan.model.sites import Site

_MOST_TRIED = 12
_LIKELY_ONE_IN = 250
"""On published tasks, a model ranks its own ids within the first 70 of 50,000, and most others' past 500."""
_NAME_THE_TOKENIZER = Advice(
    "Name the model whose ids they are, with rk.read_pairs(path, tokenizer=NAME) or --tokenizer.",
    page="Load the file with the model that it was made for. Its answers then become text, for any model.",
)


def ids_in(answer: Any) -> list[int]:
    return [each for each in (answer if isinstance(answer, tuple) else [answer]) if isinstance(each, int)]


def require_own_ids(binding: Binding, pairs: Sequence[Any]) -> None:
    """Refuse a file's ids if the model has clear expectations after most clean prompts, and they are not among them.

    Another tokenizer's ids are random words to this model. Pairs that were made in code are taken as they are.
    """
    read = [pair for pair in pairs if getattr(pair, "place", None) and ids_in(pair.answer)]
    if not (read and binding.traits.gives_words):
        return
    shape, vocabulary = binding.shape, binding.vocabulary
    for pair in read:
        if (largest := max(ids_in(pair.answer) + ids_in(pair.wrong))) >= shape.vocab_size:
            cause = f"{pair.place} has the token id {largest}, but {shape.name} has only {shape.vocab_size} tokens."
            raise ColumnError(cause, _NAME_THE_TOKENIZER)
    tried, n_likely = read[:: -(-len(read) // _MOST_TRIED)], max(1, shape.vocab_size // _LIKELY_ONE_IN)
    kept, masses, missed = (Site(shape.n_layers - 1, sites.RESID_POST).name,), [], []
    for pair in tried:
        try:
            prompt = encode(binding, pair.clean)
        except PromptError as error:
            raise PromptError(f"{pair.place}: " + text_of(error)) from None
        rec = runs.run(binding, prompt, None, kept)
        likely = rec.logits(rec.answer_position).softmax(-1).topk(n_likely)
        masses.append(float(likely.values.sum()))
        if not set(ids_in(pair.answer)) & set(likely.indices.tolist()):
            missed.append(pair)
    if median(masses) > 0.5 and 2 * len(missed) >= len(tried):
        token = ids_in(missed[0].answer)[0]
        raise ColumnError(
            f"These token ids seem not to be those of {shape.name}. It reads {token} as {vocabulary.label(token)!r} "
            f"({missed[0].place}), and in {len(missed)} of {len(tried)} pairs tried, the answer is not among its "
            f"{n_likely} likeliest next tokens.",
            _NAME_THE_TOKENIZER,
        )


def as_text(vocabulary: Vocabulary, place: str | None, answer: Any) -> Any:
    """An answer with its ids spelled out, so that it means the same to every model."""
    if isinstance(answer, tuple):
        return tuple(as_text(vocabulary, place, each) for each in answer)
    if not isinstance(answer, int):
        return answer
    if vocabulary.tokenizer is None or answer >= len(vocabulary.tokenizer):
        raise FileError(f"{place} has the token id {answer}, which this tokenizer doesn't have.")
    text = vocabulary.bytes_of(answer).decode(errors="replace")
    if vocabulary.answer_ids(text, len(vocabulary.tokenizer)) != (answer,):
        raise FileError(f"{place}: no text is read as just the token {answer} ({text!r}). Write this answer as text.")
    return text
