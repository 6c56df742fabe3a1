"""From a request of Diff to the library call that it means. The server runs it, and the script prints it."""

from __future__ import annotations

from typing import Any

from rikugan.core.call import PROBER, Call, Reference, attribute, call
from rikugan.core.errors import ArgumentError
from rikugan.server import corpora
from rikugan.server.common_messages import ChatMessage
from rikugan.server.diff.messages import Diff, Example


def call_of(asked: Diff, base: Reference | None, repair: Reference | None) -> Call:
    """`p` is the tuned model. `base` names the other one, and `repair` what `asked.repair` made."""
    prompts, corpus = [*map(as_input, asked.prompts)], _corpus(asked)
    keep = [*map(as_input, asked.keep), corpus] if asked.keep else corpus
    match asked.task:
        case "reply":
            return call("p.generate", _only(prompts), max_tokens=asked.max_tokens)
        case "correct":
            return call("p.repair.correct", prompts, _needed(asked.answer, "an answer"), keep=keep)
        case "bake":
            edits = attribute(Reference("recording", _needed(asked.recording, "a recording"), "rec"), "edits")
            return call("p.repair.bake", edits, keep=keep, everywhere=True, prompts=prompts or None)
        case "hold":
            return derived(repair)
        case "export":
            folder = Reference("folder", asked.folder, asked.folder)
            return _needed(repair, "a repair").then("export", folder, adapter=asked.adapter or None)
    base = _needed(base, "a base model")
    pair = Reference("diff", base.id, "diff", call("rk.diff", base, PROBER))
    match asked.task:
        case "at":
            return pair.then("at", _only(prompts))
        case "weights":
            return pair.then("weights")
        case "locate":
            return pair.then("locate", prompts)
        case "undo":
            return pair.then("undo", prompts, keep=keep)
    return pair.then(asked.task, corpus)


def derived(repair: Reference | None) -> Call:
    """`p` with a repair, or else without its adapter."""
    return attribute(call("rk.diff", PROBER), "base") if repair is None else repair.then("prober")


def as_input(example: Example) -> Any:
    return example if isinstance(example, str) else [x.as_dict() if isinstance(x, ChatMessage) else x for x in example]


def _corpus(asked: Diff) -> Reference:
    """A text goes in as a row, since a bare one could be taken for a file's name."""
    choice = asked.corpus
    if asked.text is None:
        return corpora.reference_to(choice)
    made = call("rk.Corpus", [{"text": asked.text}], window=choice.window, max_windows=choice.windows)
    return Reference("text", repr(made), "text", made)


def _only(prompts: list[Any]) -> Any:
    if len(prompts) != 1:
        raise ArgumentError(f"This takes one prompt, and there are {len(prompts)}.")
    return prompts[0]


def _needed(value: Any, what: str) -> Any:
    if value is None:
        raise ArgumentError(f"This task needs {what}.")
    return value
