"""Chat messages as text, through the model's own template."""

from __future__ import annotations

import inspect
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from operator import eq
from typing import TYPE_CHECKING, Any

from rikugan.core.errors import PromptError, RikuganWarning, did_you_mean
from rikugan.core.limits import require_shallow
from rikugan.model.inputs import messages as layout
from rikugan.model.inputs import replies
from rikugan.model.inputs.messages import Message, Messages

if TYPE_CHECKING:
    from rikugan.model.binding.binding import Binding

TemplateOptions = Mapping[str, Any]
"""The template's own variables, such as `enable_thinking`, and `tools` and `documents`."""
_ENDINGS = ("add_generation_prompt", "continue_final_message")
_MARK = "\ue000"
_SWITCH = {"off": False, "on": True}
_THINKING_OPTIONS: dict[str, Mapping[str, bool | str]] = {
    "enable_thinking": _SWITCH,
    "thinking": _SWITCH,
    "reasoning_effort": {effort: effort for effort in ("low", "medium", "high")},
}


def is_chat(x: Any) -> bool:
    return isinstance(x, list | tuple) and bool(x) and isinstance(x[0], Mapping)


def render(
    binding: Binding,
    messages: Messages,
    options: TemplateOptions | None = None,
    *,
    image: bool = False,
    transcript: bool = False,
) -> str:
    """The text of a prompt: it ends where the assistant speaks next, which may be inside its own last message.

    A last message that calls a tool is finished, and so is the last message of a `transcript`.
    """
    owner, listed = _owner(binding), layout.checked(messages)
    source = _source(owner)
    answered = listed[-1]["role"] == "assistant"
    prefilled = answered and not transcript and "tool_calls" not in listed[-1]
    given = _read_options(binding, options)
    ending = {"add_generation_prompt": not answered, "continue_final_message": prefilled}
    if given.keys() & set(_ENDINGS):
        ending = {name: given.pop(name, False) for name in _ENDINGS}
    if replies.CHANNEL in source:
        finished = len(listed) - bool(ending["continue_final_message"])
        listed[:finished] = map(_without_channels, listed[:finished])
    if "tool_calls" not in source and any("tool_calls" in message for message in listed):
        _warn(f"The chat template of {binding.shape.name} has no place for tool calls, so it leaves them out.")
    if binding.spec.task != "vision-language":
        layout.require_text_only(listed, binding.shape.name)
    elif owner is binding.processor:
        listed = layout.in_parts(listed, image=image)
    # Some templates print arguments that come as JSON text. The others escape, drop or refuse them.
    if arguments := list(layout.json_arguments(listed)):
        with suppress(PromptError):
            text = _apply(binding, listed, given | ending)
            if all(each in text for each in arguments):
                return text
        listed = layout.with_parsed_arguments(listed)
    return _apply(binding, listed, given | ending)


def _apply(binding: Binding, messages: Sequence[Message], options: TemplateOptions) -> str:
    try:
        return str(_owner(binding).apply_chat_template(list(messages), tokenize=False, **options))
    except Exception as error:  # a template is a program, and can raise anything
        raise PromptError(f"The chat template of {binding.shape.name} refused these messages: {error}") from error


def _owner(binding: Binding) -> Any:
    if (owner := binding.chat_template_owner) is None:
        raise PromptError(f"{binding.shape.name} has no chat template. Give it plain text, or load an instruct model.")
    return owner


def _source(owner: Any) -> str:
    """The template's text. A tokenizer may have several, such as one for tools."""
    template = owner.chat_template
    return "\n".join(template.values()) if isinstance(template, Mapping) else str(template)


def _read_options(binding: Binding, options: TemplateOptions | None) -> dict[str, Any]:
    """The options that the template reads. transformers would pass over a misspelt one in silence."""
    if options is None:
        return {}
    require_shallow(options, "template_options", PromptError)
    if not isinstance(options, Mapping) or not all(isinstance(name, str) for name in options):
        raise PromptError(f"template_options is a dict such as {{'enable_thinking': False}}, not {options!r:.80}.")
    owner = _owner(binding)
    words = {*re.findall(r"\w+", _source(owner)), *_ENDINGS}
    reserved = {"self", "messages", *inspect.signature(owner.apply_chat_template).parameters}
    for name in options:
        if name in reserved - {"tools", "documents", *_ENDINGS}:
            raise PromptError(f"{name!r:.80} can't be a template option. Give the template's own variables, or tools.")
        if name not in words:
            hint = did_you_mean(name, sorted(words))
            _warn(f"The chat template of {binding.shape.name} doesn't read {name!r:.80}, so it has no effect.{hint}")
    return {name: value for name, value in options.items() if name in words}


def _warn(text: str) -> None:
    warnings.warn(text, RikuganWarning, stacklevel=2)


def _without_channels(message: Message) -> Message:
    """A reply that was sent back as the model wrote it, with each channel in the field that the template wants."""
    content = message["content"]
    if message["role"] != "assistant" or not isinstance(content, str) or replies.CHANNEL not in content:
        return message
    return layout.checked([message | replies.message_of(replies.split_reply(content))])[0]


def last_message_span(
    binding: Binding, messages: Messages, text: str, options: TemplateOptions | None = None, *, image: bool = False
) -> tuple[int, int]:
    """The characters of `text`, the rendered chat, that the last message's content put there."""
    other = render(binding, [*messages[:-1], {**messages[-1], "content": _MARK}], options, image=image)
    start = _shared_length(text, other)
    return start, len(text) - _shared_length(text[start:][::-1], other[start:][::-1])


def _shared_length(one: str, other: str) -> int:
    return sum(1 for _ in takewhile(bool, map(eq, one, other)))


def turn_end_ids(binding: Binding) -> set[int]:
    """The special token with which the template ends a reply, if any. Many checkpoints don't list it as an EOS."""
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _MARK}]
    try:
        after = render(binding, chat, transcript=True).partition(_MARK)[2].lstrip()
    except PromptError:  # no template, or one that refuses this chat
        return set()
    if after.startswith("<|end|>") and replies.CHANNEL in _source(_owner(binding)):
        return set()  # it ends each channel, so also the reasoning before the answer
    added = binding.vocabulary.tokenizer.added_tokens_decoder
    return {token for token, each in added.items() if each.special and after.startswith(each.content)}


def thinking_choices(binding: Binding) -> dict[str, dict[str, bool | str]]:
    """The template options for each amount of reasoning, least first: off and on, or three efforts.

    Empty if the template offers no choice.
    """
    if (owner := binding.chat_template_owner) is None:
        return {}
    for option, values in _THINKING_OPTIONS.items():
        if not re.search(rf"\b{option}\b", _source(owner)):
            continue
        names_by_prompt = {}
        for name, value in values.items():
            with suppress(PromptError):  # a value that this template refuses
                names_by_prompt[render(binding, [{"role": "user", "content": "a"}], {option: value})] = name
        if len(names_by_prompt) > 1:
            return {name: {option: values[name]} for name in names_by_prompt.values()}
    return {}
