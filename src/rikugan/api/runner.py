"""The half of `Prober` that makes recordings: run, generate, chat, branch and rerun."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, overload

from rikugan.core.errors import ArgumentError, PromptError, whole_number
from rikugan.core.limits import bounded
from rikugan.core.metrics import Answer
from rikugan.core.positions import indices
from rikugan.engine import replaying, runs, storage
from rikugan.engine.runs import Cancel, Edits
from rikugan.methods.lenses.live import reply_parts
from rikugan.model.binding.binding import Binding
from rikugan.model.binding.following import Following
from rikugan.model.inputs.chat import TemplateOptions, is_chat, turn_end_ids
from rikugan.model.inputs.messages import Messages
from rikugan.model.inputs.prompts import TURN, Encoded, Input, Prompt, conversation, encode, is_many
from rikugan.model.inputs.replies import message_of
from rikugan.model.shape import ModelShape
from rikugan.recording.recipe import Sampling
from rikugan.recording.recording import Recording

Sites = str | Iterable[str]
Layers = Iterable[int] | None
Many = Sequence[Prompt] | Sequence[Sequence[int]] | list[str]
_BRANCH_TOKENS = 20


class Runner:
    binding = Following[Binding]()
    """Of the model as it is now. After its owner has changed it, it is bound again."""

    @property
    def shape(self) -> ModelShape:
        return self.binding.shape

    @overload
    def run(
        self,
        x: Many,
        edits: Edits = ...,
        *,
        bos: bool | None = ...,
        sites: Sites | None = ...,
        layers: Layers = ...,
        template_options: TemplateOptions | None = ...,
        cancel: Cancel = ...,
    ) -> list[Recording]: ...
    @overload
    def run(
        self,
        x: Input,
        edits: Edits = ...,
        *,
        bos: bool | None = ...,
        sites: Sites | None = ...,
        layers: Layers = ...,
        template_options: TemplateOptions | None = ...,
        cancel: Cancel = ...,
    ) -> Recording: ...
    def run(
        self,
        x: Any,
        edits: Edits = None,
        *,
        bos: bool | None = None,
        sites: Sites | None = None,
        layers: Layers = None,
        template_options: TemplateOptions | None = None,
        cancel: Cancel = None,
    ) -> Recording | list[Recording]:
        """Record one forward pass; for a list of inputs, one each. `sites` and `layers` choose what to keep."""
        names, edits = self._names(sites, layers), list(edits) if isinstance(edits, Iterator) else edits
        prompts = self._encode_all(x, bos, template_options)
        recordings = [runs.run(self.binding, prompt, edits, names, cancel) for prompt in prompts]
        return recordings if is_many(x) else recordings[0]

    def generate(
        self,
        x: Input,
        max_tokens: int = 200,
        temperature: float = 0.0,
        seed: int = 0,
        stop_at_eos: bool = True,
        edits: Edits = None,
        *,
        template_options: TemplateOptions | None = None,
        **options: Any,
    ) -> Recording:
        """Continue a prompt with the KV cache, recording every position. `options` are those of `stream`."""
        options["template_options"] = template_options
        return runs.last(self.stream(x, max_tokens, temperature, seed, stop_at_eos, edits, **options))

    def stream(
        self,
        x: Input,
        max_tokens: int = 200,
        temperature: float = 0.0,
        seed: int = 0,
        stop_at_eos: bool = True,
        edits: Edits = None,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        stop_tokens: Iterable[Answer] = (),
        bos: bool | None = None,
        sites: Sites | None = None,
        layers: Layers = None,
        template_options: TemplateOptions | None = None,
        after: Recording | None = None,
        cancel: Cancel = None,
    ) -> Iterator[Recording]:
        """Yield the recording after each new token. Setting the event `cancel` ends it within a token.

        `after` is an earlier recording, such as a chat's last turn, whose cache serves as far as the tokens agree.
        """
        if after is not None:
            self._require_own(after)
        chats = is_chat(x) or (isinstance(x, Prompt) and (is_chat(x.text) or x.image is not None))
        stops = self._end_ids(chat=chats) if stop_at_eos else set()
        listed = [stop_tokens] if isinstance(stop_tokens, str | int) else stop_tokens
        stops |= {self.binding.vocabulary.token_id(token, self.shape.vocab_size) for token in listed}
        sampling = Sampling(max_tokens, temperature, seed, top_k, top_p, tuple(sorted(stops)))
        prompt, names = self._encode(x, bos, template_options), self._names(sites, layers)
        return runs.generate(self.binding, prompt, sampling, edits, names, cancel, after)

    def chat(
        self,
        messages: Messages,
        max_tokens: int = 200,
        *,
        template_options: TemplateOptions | None = None,
        **options: Any,
    ) -> Recording:
        """The next reply. With no chat template, the model continues the joined messages.

        `template_options` go to the chat template, as in `{"enable_thinking": False}` or `{"tools": […]}`.
        `options` are `stream`'s. To go on with the chat, append `p.reply(rec)` to the messages.
        """
        return runs.last(self.stream_chat(messages, max_tokens, template_options=template_options, **options))

    def stream_chat(
        self,
        messages: Messages,
        max_tokens: int = 200,
        *,
        template_options: TemplateOptions | None = None,
        **options: Any,
    ) -> Iterator[Recording]:
        if template_options and self.binding.chat_template_owner is None:
            raise PromptError(f"{self.shape.name} has no chat template, so it takes no template options.")
        try:
            prompt = conversation(self.binding, messages)
            return self.stream(prompt, max_tokens, template_options=template_options, **options)
        except PromptError as error:
            if error.too_long and len(messages) > 1:
                cause = str(error).removesuffix("Shorten it.")
                raise PromptError(
                    f"This chat has outgrown the context. {cause}Nothing was dropped: start a new chat to go on.",
                    too_long=True,
                ) from None
            raise

    def reply(self, rec: Recording) -> dict[str, Any]:
        """What the model wrote in `rec`, as the assistant's message to append to the chat.

        `content` is the answer, without the stop token. A model that reasons first has that in `reasoning_content`,
        and a tool call that is made on a channel of its own (gpt-oss) is in `tool_calls`.
        """
        return message_of(reply_parts(rec if rec.attached else self.attach(rec)))

    def branch(
        self, rec: Recording, at: int | None = None, edits: Edits = None, max_tokens: int | None = None, **options: Any
    ) -> Recording:
        """Keep the first `at` tokens and run on, with the parent's edits and these. `options` are `stream_branch`'s."""
        return runs.last(self.stream_branch(rec, at, edits, max_tokens, **options))

    def stream_branch(
        self,
        rec: Recording,
        at: int | None = None,
        edits: Edits | runs.Growing = None,
        max_tokens: int | None = None,
        *,
        temperature: float | None = None,
        seed: int | None = None,
        stop_at_eos: bool | None = None,
        cancel: Cancel = None,
    ) -> Iterator[Recording]:
        """`branch`, token by token. What isn't given is the parent's: its prompt, its length and its sampling."""
        self._require_own(rec)
        at = rec.prompt_length if at is None else whole_number(at, "at")
        eos = self._end_ids(chat=TURN in rec.recipe.spans or rec.recipe.media is not None)
        inherited = rec.recipe.sampling or Sampling(_BRANCH_TOKENS, stop_ids=tuple(sorted(eos)))
        if max_tokens is None and rec.recipe.sampling:
            remaining = rec.prompt_length + inherited.max_tokens - at
            max_tokens = remaining if remaining > 0 else _BRANCH_TOKENS
        stops = set(inherited.stop_ids)
        stops = stops if stop_at_eos is None else stops | eos if stop_at_eos else stops - eos
        given: dict[str, Any] = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
        changes = {name: value for name, value in given.items() if value is not None}
        sampling = replace(inherited, stop_ids=tuple(sorted(stops)), **changes)
        return runs.branch(self.binding, rec, at, sampling, edits, cancel)

    def rerun(self, rec: Recording, edits: Edits = None, *, cancel: Cancel = None) -> Recording:
        """The same tokens and frames with `edits` in place of the recording's own, so every position compares."""
        self._require_own(rec)
        return runs.rerun(self.binding, rec.recipe, edits, rec, cancel)

    def attach(self, rec: Recording) -> Recording:
        """Give a loaded or detached recording its model back. Another model's recording is refused."""
        rec.attach_to(self._require_own(rec, reuse=False))
        return rec

    def _require_own(self, rec: Recording, *, reuse: bool = True) -> Binding:
        if not isinstance(rec, Recording):
            raise ArgumentError(
                f"This needs a Recording, from run, generate or Recording.load, not {type(rec).__name__}."
            )
        return replaying.own_binding(self.binding, rec, reuse=reuse)

    def _end_ids(self, *, chat: bool) -> set[int]:
        return self.binding.stop_ids() | (turn_end_ids(self.binding) if chat else set())

    def _encode(self, x: Input, bos: bool | None, template_options: TemplateOptions | None = None) -> Encoded:
        if is_many(x):
            raise PromptError("This method takes one input, but got a list of them. Call it once for each.")
        return encode(self.binding, x, bos, template_options)

    def _encode_all(
        self, inputs: Any, bos: bool | None, template_options: TemplateOptions | None = None
    ) -> list[Encoded]:
        if not is_many(inputs):
            return [encode(self.binding, inputs, bos, template_options)]
        encoded = []
        for number, x in enumerate(inputs):
            try:
                encoded.append(encode(self.binding, x, bos, template_options))
            except PromptError as error:
                raise PromptError(f"Input {number}: {error}") from None
        return encoded

    def _names(self, sites: Sites | None, layers: Layers) -> tuple[str, ...] | None:
        names = None if sites is None else (sites,) if isinstance(sites, str) else tuple(bounded(sites, "sites"))
        return names if layers is None else storage.in_layers(self.shape, names, indices(layers, "layers"))
