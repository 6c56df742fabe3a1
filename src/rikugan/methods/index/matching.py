"""Which top examples peak on a text: on the one token that is it, or on one of several that spell it there.

A token that only resembles the text never matches, and neither does a piece of it that stands in another word.
Case and the spaces around the text don't count.
"""

from __future__ import annotations

from collections.abc import Sequence

from rikugan.model.inputs.labels import Vocabulary


def plain(text: str) -> str:
    return text.strip().casefold() or text


def may_be_part(piece: bytes, word: str) -> bool:
    """Whether a token, or a run of them, could stand inside a `plain` word. Part of a character always could."""
    return piece.decode(errors="ignore").strip().casefold() in word


def run_spelling(word: str, pieces: Sequence[bytes | None], peak: int) -> slice | None:
    """The tokens of an example that spell a `plain` word, if the one at `peak` is among them.

    `pieces` are the tokens' bytes, and None for a token that can't be part of the word.
    """
    for start in range(peak, -1, -1):
        for stop in range(peak + 1, len(pieces) + 1):
            run = [piece for piece in pieces[start:stop] if piece is not None]
            if len(run) < stop - start or not may_be_part(b"".join(run), word):
                if stop == peak + 1:
                    return None
                break
            padded = len(run) > 1 and not (run[0].strip() and run[-1].strip())
            if not padded and plain(b"".join(run).decode(errors="replace")) == word:
                return slice(start, stop)
    return None


def tokens_of(vocabulary: Vocabulary, text: str) -> list[str]:
    """The labels of a text's tokens as it stands in running text, where a word follows a space."""
    if vocabulary.tokenizer is None or not text.strip():
        return []
    text = text.strip().encode(errors="replace").decode()
    spaced = text[0].lower() != text[0].upper()
    return vocabulary.labels(vocabulary.tokens.answer_ids(f" {text}" if spaced else text, len(vocabulary.tokenizer)))
