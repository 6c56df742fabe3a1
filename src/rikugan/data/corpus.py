"""A corpus: documents cut into consecutive windows of tokens, streamed, so that its size never matters."""

from __future__ import annotations

import codecs
import os
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from rikugan.core.errors import ArgumentError, FileError, PromptError, RikuganWarning, at_least, text_of
from rikugan.data import records
from rikugan.data.documents import DATASET_PREFIX, SUFFIXES, Document, ReadOptions, files_in
from rikugan.engine.capture import special_ids
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs import chat, framing
from rikugan.model.inputs.chat import TemplateOptions
from rikugan.model.inputs.prompts import NO_TOKENIZER, bos_id_of, conversation, encode, opening_id
from rikugan.model.seq2seq.inputs import windows_of

Window = tuple[int, ...]
_MOST_COUNTED = 300_000
_FEWEST_TO_CHECK = 64
_CONTEXT = 2048
"""Characters on each side of a cut between pieces, so that tokens come out as if the text were read whole."""


class Corpus:
    """Documents cut into consecutive windows of tokens. It is streamed, so its size doesn't matter.

    A window never spans two documents, so the last of each may be shorter. Every window of a text or a chat starts with
    BOS, since a word at position 0 would become the attention sink. Token ids get one only if their document starts
    with one.

    Args:
        source: A file, a folder, "hf:owner/dataset[:subset]", a dataset, or a list of files, texts, chats or token ids.
        window: Tokens in a window. By default what the job that reads the corpus prefers.
        max_windows: How many windows to read at most.
        skip: How many windows to leave out at the start.
        column: The field of each row that holds the text, if its name isn't a usual one.
        encoding: For files that are neither Unicode nor Windows-1252.
        split: Which split of a dataset.
        bos: True starts every window with BOS, and False none.
        template_options: Variables for the chat template, for the documents that are chats.

    Raises:
        FileError: A file or folder is missing.

    Example:
        >>> p.prune.block_influence(rk.Corpus("book.txt", window=32, max_windows=2))
    """

    def __init__(
        self,
        source: Any,
        window: int | None = None,
        max_windows: int | None = None,
        *,
        skip: int = 0,
        column: str | None = None,
        encoding: str | None = None,
        split: str = "train",
        bos: bool | None = None,
        template_options: TemplateOptions | None = None,
    ) -> None:
        self.window = None if window is None else at_least(window, 2, "window")
        self.max_windows = None if max_windows is None else at_least(max_windows, 1, "max_windows")
        self.skip, self.bos = at_least(skip, 0, "skip"), bos
        self.template_options = template_options
        try:
            self._reading = ReadOptions(column, encoding and codecs.lookup(encoding).name, split)
        except LookupError as error:
            raise ArgumentError(f"No encoding is called {encoding!r}. Try utf-8, cp1252 or latin-1.") from error
        if isinstance(source, Mapping):  # a dataset's splits
            if split not in source:
                raise ArgumentError(f"This dataset has no split {split!r}. Choose one of {list(source)} with split=.")
            source = source[split]
        if not isinstance(source, str | os.PathLike | Iterable):
            raise ArgumentError(f"A corpus is a file, a folder, a dataset or a list of texts, not {source!r:.80}.")
        one_chat = isinstance(source, list) and chat.is_chat(source) and "role" in source[0]
        self._items: Any = [source] if one_chat else source
        self._named = _named_sources(source)
        for named in self._named:
            if isinstance(named, Path):
                files_in(named)

    @property
    def description(self) -> str:
        """Names only, never a whole path: this goes into files that people share."""
        if self._named:
            return ", ".join(named.resolve().name if isinstance(named, Path) else named for named in self._named)
        return f"a list of {len(self._items)} texts" if isinstance(self._items, list | tuple) else "a dataset"

    @property
    def repeatable(self) -> bool:
        """False for a generator, which can be read only once."""
        return not isinstance(self._items, Iterator)

    def documents(self) -> Iterator[Document]:
        """Read the documents one by one, before any tokenizer.

        Returns:
            An iterator of each one's `place`, for messages, and its `content`: pieces of text, a chat or token ids.

        Example:
            >>> [document.place for document in rk.Corpus("book.txt").documents()]
        """
        if not self._named:
            yield from self._reading.of_items(self._items, "The corpus")
        for named in self._named:
            if isinstance(named, Path):
                yield from self._reading.of_path(named)
            else:
                yield from self._reading.of_dataset(named.removeprefix(DATASET_PREFIX))

    def windows(self, model: Any, window: int = 256) -> Iterator[Window]:
        """Cut the documents into windows of one model's tokens.

        Args:
            model: A `Prober`.
            window: The size to use if the corpus names none, up to what the model reads.

        Returns:
            An iterator of each window's token ids.

        Raises:
            FileError: The corpus holds no text.

        Example:
            >>> first = next(rk.Corpus("book.txt").windows(p, 32))
        """
        binding: Binding = getattr(model, "binding", model)
        if not binding.traits.reads_text:
            raise ArgumentError(f"{binding.shape.name} is {binding.traits.noun}, so it can't read a corpus of text.")
        limit = binding.shape.context_length
        size = self.window or min(window, limit or window)
        if size < 2 + len(framing.closing(binding)):
            raise ArgumentError(f"A window of {size} has no room for a word between its opening and closing tokens.")
        if limit is not None and size > limit:
            raise ArgumentError(
                f"The window is {size} tokens, but {binding.shape.name} reads at most {limit} tokens. Lower it."
            )
        found = islice(islice(self._windows(binding, size), self.skip, None), self.max_windows)
        if (first := next(found, None)) is None:
            used = " A generator can be read only once: pass a list." * (not self.repeatable)
            past = f" past its first {self.skip} windows of {size} tokens" * bool(self.skip)
            remedy = " Use a longer text, or fewer or shorter windows." if self.skip else ""
            raise FileError(f"The corpus ({self.description}) holds no text{past}.{used or remedy}")
        return chain([first], found)

    def count(self, binding: Binding, window: int, *, least: int = 1) -> int | None:
        """Count the windows, if that is quick. A bad row in a small corpus is so met before the work starts.

        Args:
            binding: A `Prober`, or its binding.
            window: The size to use if the corpus names none.
            least: Count only windows with at least so many tokens.

        Returns:
            The count; or where it would take long to tell, `max_windows`, which may be None.

        Example:
            >>> rk.Corpus("book.txt").count(p, 32)
        """
        if not (self._named or isinstance(self._items, list | tuple)):
            return self.max_windows
        if any(isinstance(named, str) for named in self._named):
            return self.max_windows
        found = tokens = 0
        for ids in self.windows(binding, window):
            found, tokens = found + (len(ids) >= least), tokens + len(ids)
            if tokens > _MOST_COUNTED:
                return self.max_windows
        return found

    def _windows(self, binding: Binding, size: int) -> Iterator[Window]:
        unchecked = bool(self._named)
        for document in self.documents():
            place, content, _ = document
            if (
                unchecked
                and isinstance(content, list)
                and len(content) >= _FEWEST_TO_CHECK
                and not chat.is_chat(content)
            ):
                unchecked = False
                _warn_of_foreign_ids(binding, place, content)
            try:
                cut = self._cut(binding, document, size - len(framing.closing(binding)))
                for window in islice(cut, 1) if self._reading.by_line else cut:
                    yield encode(binding, framing.closed(binding, window)).ids
            except PromptError as error:
                raise PromptError(f"{place}: " + text_of(error)) from None

    def _cut(self, binding: Binding, document: Document, size: int) -> Iterator[Window]:
        """One document's windows. The opening token is added only where the document doesn't have it itself."""
        content: Any = document.content
        if chat.is_chat(content) and binding.chat_template_owner is None:
            content = iter(["\n\n".join(str(conversation(binding, [message]).text) for message in content)])
        is_chat = chat.is_chat(content)
        is_ids = isinstance(content, list) and not is_chat
        options = {**({"tools": document.tools} if document.tools else {}), **(self.template_options or {})}
        pieces = [chat.render(binding, content, options, transcript=True)] if is_chat else content
        tokens = iter(content) if is_ids else _tokenized(binding.vocabulary.tokenizer, pieces)
        if binding.stacks is not None:
            yield from windows_of(binding, binding.stacks, tokens, size)
            return
        if (first := next(tokens, None)) is None:
            return
        has_bos = first == bos_id_of(binding)
        if self.bos is False or (self.bos is None and is_ids and not has_bos):
            opening = None
        else:
            opening = encode(binding, [0], bos=True).ids[0] if self.bos else opening_id(binding)
        if self.bos is None and (has_bos or (is_chat and first in special_ids(binding))):  # its own opening will do
            yield (first, *islice(tokens, size - 1))
        elif not (has_bos and self.bos is False):
            tokens = chain([first], tokens)
        for token in tokens:
            start = (token,) if opening in (None, token) else (opening, token)
            yield (*start, *islice(tokens, size - len(start)))

    def __repr__(self) -> str:
        return f"<Corpus of {self.description}, window={self.window}, max_windows={self.max_windows}>"


def _named_sources(source: Any) -> list[Path | str]:
    """Paths and dataset names. In a list, strings are texts unless every one of them reads as such a name."""

    def is_name(item: Any) -> bool:
        if not isinstance(item, str):
            return isinstance(item, os.PathLike)
        bare = len(item.split()) == 1 and (item.startswith(DATASET_PREFIX) or records.suffix_of(Path(item)) in SUFFIXES)
        return bare or (os.path.exists(item) and any(mark in item for mark in "./\\") and len(item) > 2)  # noqa: PTH110

    if isinstance(source, str) and ("\n" in source or len(source) > 255):
        raise FileError("A corpus given as one string is a file's name. To use this text itself, put it in a list.")
    single = isinstance(source, str | os.PathLike)
    if not single and not (isinstance(source, list | tuple) and all(map(is_name, source))):
        return []
    listed = [source] if single else source
    return [str(item) if str(item).startswith(DATASET_PREFIX) else Path(item).expanduser() for item in listed]


def _warn_of_foreign_ids(binding: Binding, place: str, ids: list[Any]) -> None:
    """A tokenizer's own ids come back from their text. Of another's, 5% to 20% don't. Random ids may be meant."""
    tokenizer, sample = binding.vocabulary.tokenizer, ids[:1024]
    if tokenizer is None or not all(0 <= token < len(tokenizer) for token in sample):
        return
    text = binding.vocabulary.text(sample)
    lost = Counter(sample) - Counter(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
    if lost.total() > 0.04 * len(sample):
        message = f"{place} seems to hold another tokenizer's ids: {binding.shape.name} reads them as {text[:60]!r}…"
        warnings.warn(f"{message} Give the text instead.", RikuganWarning, stacklevel=2)


def _tokenized(tokenizer: Any, pieces: Iterable[str]) -> Iterator[int]:
    if tokenizer is None:
        raise PromptError(NO_TOKENIZER)

    def between(text: str, start: int, stop: float) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise PromptError("The text is not valid Unicode. Was it read with the wrong encoding?") from error
        if (start, stop) == (0, len(text) + 1):
            return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
        found = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        placed = zip(found["input_ids"], found["offset_mapping"], strict=True)
        return [token for token, (left, _) in placed if start <= left < stop]

    text, start = "", 0
    for piece in pieces:
        if len(text) > 4 * _CONTEXT and tokenizer.is_fast:
            yield from between(text, start, len(text) - _CONTEXT)
            text, start = text[-2 * _CONTEXT :], _CONTEXT
        text += piece
    yield from between(text, start, len(text) + 1)


def text_by_text(corpus: Corpus) -> Corpus:
    """As a classifier is used: each row, and each line of a text file, is one window. A longer one is truncated."""
    own = copy(corpus)
    own._reading = replace(corpus._reading, by_line=True)
    return own


def as_corpus(source: Any) -> Corpus:
    return source if isinstance(source, Corpus) else Corpus(source)
