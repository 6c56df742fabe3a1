"""`Runner`: makes recordings from what a user types. Methods build on it, and `Prober` adds them to it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, overload

from rikugan.core.errors import Advice, ArgumentError, PromptError, Remedy, text_of, whole_number
from rikugan.core.limits import bounded
from rikugan.core.metrics import Answer
from rikugan.core.positions import indices
from rikugan.engine import replaying, runs, storage
from rikugan.engine.passes import lists
from rikugan.engine.runs import Cancel, Edits
from rikugan.model.binding.binding import Binding
from rikugan.model.binding.up_to_date import UpToDate
from rikugan.model.inputs.chat import TemplateOptions, is_chat, turn_end_ids
from rikugan.model.inputs.messages import Messages
from rikugan.model.inputs.prompts import TURN, Encoded, Input, Prompt, conversation, encode, is_many
from rikugan.model.shape import ModelShape
from rikugan.recording.recipe import Sampling
from rikugan.recording.recording import Recording

Sites = str | Iterable[str]
Layers = Iterable[int] | None
Many = Sequence[Prompt] | Sequence[Sequence[int]] | list[str]
_BRANCH_TOKENS = 20


class Runner:
    """A bound model, and the calls that make recordings: run, generate, chat, branch and rerun."""

    binding = UpToDate[Binding]()
    """Of the model as it is now. After its owner has changed it, it is bound again."""

    def __init__(self, binding: Binding) -> None:
        self.binding = binding

    @property
    def shape(self) -> ModelShape:
        """The model's name and sizes, such as `n_layers`, `d_model` and `vocab_size`."""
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
        lean: bool | None = ...,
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
        lean: bool | None = ...,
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
        lean: bool | None = None,
        template_options: TemplateOptions | None = None,
        cancel: Cancel = None,
    ) -> Recording | list[Recording]:
        """Record one forward pass.

        Args:
            x: Text, token ids, chat messages, an image or a `Prompt`; or a list of inputs.
            edits: An `Edit` or a list of them, applied in order.
            bos: True makes sure that the input starts with BOS, and False removes it. By default the tokenizer decides.
            sites: What to record: full names, patterns with `*`, or kinds such as "hook_resid_post". By default the
                usual set.
            layers: Record only these layers.
            lean: Whether to keep only the stream and the cache, and compute other sites again as they are read. By
                default, if a full recording won't fit in memory.
            template_options: Variables for the chat template, as in `{"enable_thinking": False}` or `{"tools": […]}`.
            cancel: A `threading.Event`. Setting it ends the work within a token.

        Returns:
            A recording of one frame, in which `rec[site]` is a tensor with no batch axis, such as [pos, d_model]. For a
            list of inputs, a list of recordings.

        Raises:
            PromptError: The input is empty, or longer than the model's context.
            MemoryBudgetError: The recording wouldn't fit, even lean. Record less with `sites` or `layers`.

        Example:
            >>> rec = p.run("The Eiffel Tower is in", edits=rk.Edit.skip(3))
            >>> rec["blocks.5.hook_resid_post"], rec.predictions()
        """
        names, edits = self._names(sites, layers), list(edits) if isinstance(edits, Iterator) else edits
        prompts = self._encode_all(x, bos, template_options)
        if is_many(x):
            return lists.run(self.binding, prompts, edits, names, cancel, lean=lean)
        return runs.run(self.binding, prompts[0], edits, names, cancel, lean=lean)

    @overload
    def generate(
        self,
        x: Many,
        max_tokens: int = ...,
        temperature: float = ...,
        seed: int | Sequence[int] = ...,
        stop_at_eos: bool = ...,
        edits: Edits = ...,
        *,
        top_k: int | None = ...,
        top_p: float | None = ...,
        stop_tokens: Iterable[Answer] = ...,
        bos: bool | None = ...,
        sites: Sites | None = ...,
        layers: Layers = ...,
        lean: bool | None = ...,
        template_options: TemplateOptions | None = ...,
        after: Recording | None = ...,
        cancel: Cancel = ...,
    ) -> list[Recording]: ...
    @overload
    def generate(
        self,
        x: Input,
        max_tokens: int = ...,
        temperature: float = ...,
        seed: int = ...,
        stop_at_eos: bool = ...,
        edits: Edits = ...,
        *,
        top_k: int | None = ...,
        top_p: float | None = ...,
        stop_tokens: Iterable[Answer] = ...,
        bos: bool | None = ...,
        sites: Sites | None = ...,
        layers: Layers = ...,
        lean: bool | None = ...,
        template_options: TemplateOptions | None = ...,
        after: Recording | None = ...,
        cancel: Cancel = ...,
    ) -> Recording: ...
    def generate(
        self,
        x: Any,
        max_tokens: int = 200,
        temperature: float = 0.0,
        seed: Any = 0,
        stop_at_eos: bool = True,
        edits: Edits = None,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        stop_tokens: Iterable[Answer] = (),
        bos: bool | None = None,
        sites: Sites | None = None,
        layers: Layers = None,
        lean: bool | None = None,
        template_options: TemplateOptions | None = None,
        after: Recording | None = None,
        cancel: Cancel = None,
    ) -> Recording | list[Recording]:
        """Continue a prompt with the KV cache, and record every position. A list of prompts goes in one batch.

        The checkpoint's own sampling settings, such as a repetition penalty, are ignored.

        Args:
            x: Text, token ids, chat messages, an image or a `Prompt`; or a list of inputs.
            max_tokens: How many tokens to add at most.
            temperature: 0 takes the likeliest token. Above that, tokens are sampled.
            seed: For sampling, or a list with one for each input. The noise depends only on it and on the position.
            stop_at_eos: Whether to stop at the end of the text, or in a chat, of the turn.
            edits: An `Edit` or a list of them, applied in order.
            top_k: Sample from only so many of the likeliest tokens.
            top_p: Sample from only the likeliest tokens that hold this share of the probability.
            stop_tokens: More tokens to stop at, as text or ids.
            bos: True makes sure that the input starts with BOS, and False removes it. By default the tokenizer decides.
            sites: What to record: full names, patterns with `*`, or kinds such as "hook_resid_post". By default the
                usual set.
            layers: Record only these layers.
            lean: Whether to keep only the stream and the cache, and compute other sites again as they are read. By
                default, if a full recording won't fit in memory.
            template_options: Variables for the chat template, as in `{"enable_thinking": False}` or `{"tools": […]}`.
            after: An earlier recording, such as a chat's last turn, whose cache is reused as far as the tokens agree.
            cancel: A `threading.Event`. Setting it ends the work within a token.

        Returns:
            A recording with a frame for each new token. Its `continuation` is the new text. For a list of inputs, a
            list of recordings, each of which differs from the input's own generation only by rounding.

        Raises:
            PromptError: The input is empty, or longer than the model's context.

        Example:
            >>> p.generate("The Eiffel Tower is in", max_tokens=5, temperature=0.7, seed=1).continuation
            >>> [rec.continuation for rec in p.generate(["The Eiffel Tower is in", "Rome is in"], max_tokens=5)]
        """
        if is_many(x):
            if after is not None:
                self._require_own(after)
            samplings = self._samplings(
                x, seed, stop_at_eos, stop_tokens, Sampling(max_tokens, temperature, 0, top_k, top_p)
            )
            prompts, names = self._encode_all(x, bos, template_options), self._names(sites, layers)
            edits = list(edits) if isinstance(edits, Iterator) else edits
            return lists.generate(self.binding, prompts, samplings, edits, names, cancel, after, lean=lean)
        steps = self.stream(
            x,
            max_tokens,
            temperature,
            seed,
            stop_at_eos,
            edits,
            top_k=top_k,
            top_p=top_p,
            stop_tokens=stop_tokens,
            bos=bos,
            sites=sites,
            layers=layers,
            lean=lean,
            template_options=template_options,
            after=after,
            cancel=cancel,
        )
        return runs.last(steps)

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
        lean: bool | None = None,
        template_options: TemplateOptions | None = None,
        after: Recording | None = None,
        cancel: Cancel = None,
    ) -> Iterator[Recording]:
        """`generate`, token by token.

        Args:
            x: Text, token ids, chat messages, an image or a `Prompt`.
            max_tokens: How many tokens to add at most.
            temperature: 0 takes the likeliest token. Above that, tokens are sampled.
            seed: For sampling. The noise depends only on it and on the position.
            stop_at_eos: Whether to stop at the end of the text, or in a chat, of the turn.
            edits: An `Edit` or a list of them, applied in order.
            top_k: Sample from only so many of the likeliest tokens.
            top_p: Sample from only the likeliest tokens that hold this share of the probability.
            stop_tokens: More tokens to stop at, as text or ids.
            bos: True makes sure that the input starts with BOS, and False removes it. By default the tokenizer decides.
            sites: What to record: full names, patterns with `*`, or kinds such as "hook_resid_post". By default the
                usual set.
            layers: Record only these layers.
            lean: Whether to keep only the stream and the cache, and compute other sites again as they are read. By
                default, if a full recording won't fit in memory.
            template_options: Variables for the chat template, as in `{"enable_thinking": False}` or `{"tools": […]}`.
            after: An earlier recording, such as a chat's last turn, whose cache is reused as far as the tokens agree.
            cancel: A `threading.Event`. Setting it ends the work within a token.

        Returns:
            An iterator of the recording as it stands after each new token.

        Example:
            >>> for rec in p.stream("The Eiffel Tower is in", max_tokens=3):
            ...     print(rec.tokens[-1])
        """
        if after is not None:
            self._require_own(after)
        (sampling,) = self._samplings(
            [x], [seed], stop_at_eos, stop_tokens, Sampling(max_tokens, temperature, 0, top_k, top_p)
        )
        prompt, names = self._encode(x, bos, template_options), self._names(sites, layers)
        return runs.generate(self.binding, prompt, sampling, edits, names, cancel, after, lean=lean)

    def chat(
        self,
        messages: Messages,
        max_tokens: int = 200,
        *,
        temperature: float = 0.0,
        seed: int = 0,
        stop_at_eos: bool = True,
        edits: Edits = None,
        top_k: int | None = None,
        top_p: float | None = None,
        stop_tokens: Iterable[Answer] = (),
        bos: bool | None = None,
        sites: Sites | None = None,
        layers: Layers = None,
        lean: bool | None = None,
        template_options: TemplateOptions | None = None,
        after: Recording | None = None,
        cancel: Cancel = None,
    ) -> Recording:
        """Write the next reply of a chat. A model with no chat template continues the joined messages.

        Args:
            messages: Dicts with a "role" and a "content", oldest first.
            max_tokens: How many tokens to add at most.
            temperature: 0 takes the likeliest token. Above that, tokens are sampled.
            seed: For sampling. The noise depends only on it and on the position.
            stop_at_eos: Whether to stop at the end of the text, or in a chat, of the turn.
            edits: An `Edit` or a list of them, applied in order.
            top_k: Sample from only so many of the likeliest tokens.
            top_p: Sample from only the likeliest tokens that hold this share of the probability.
            stop_tokens: More tokens to stop at, as text or ids.
            bos: True makes sure that the input starts with BOS, and False removes it. By default the tokenizer decides.
            sites: What to record: full names, patterns with `*`, or kinds such as "hook_resid_post". By default the
                usual set.
            layers: Record only these layers.
            lean: Whether to keep only the stream and the cache, and compute other sites again as they are read. By
                default, if a full recording won't fit in memory.
            template_options: Variables for the chat template, as in `{"enable_thinking": False}` or `{"tools": […]}`.
            after: An earlier recording, such as a chat's last turn, whose cache is reused as far as the tokens agree.
            cancel: A `threading.Event`. Setting it ends the work within a token.

        Returns:
            The recording of the chat and its reply. To go on, append `p.reply(rec)` to the messages.

        Raises:
            PromptError: The chat has outgrown the model's context. No message is ever dropped.

        Example:
            >>> p.chat([{"role": "user", "content": "Where is the Eiffel Tower?"}], max_tokens=5).continuation
        """
        steps = self.stream_chat(
            messages,
            max_tokens,
            temperature=temperature,
            seed=seed,
            stop_at_eos=stop_at_eos,
            edits=edits,
            top_k=top_k,
            top_p=top_p,
            stop_tokens=stop_tokens,
            bos=bos,
            sites=sites,
            layers=layers,
            lean=lean,
            template_options=template_options,
            after=after,
            cancel=cancel,
        )
        return runs.last(steps)

    def stream_chat(
        self,
        messages: Messages,
        max_tokens: int = 200,
        *,
        temperature: float = 0.0,
        seed: int = 0,
        stop_at_eos: bool = True,
        edits: Edits = None,
        top_k: int | None = None,
        top_p: float | None = None,
        stop_tokens: Iterable[Answer] = (),
        bos: bool | None = None,
        sites: Sites | None = None,
        layers: Layers = None,
        lean: bool | None = None,
        template_options: TemplateOptions | None = None,
        after: Recording | None = None,
        cancel: Cancel = None,
    ) -> Iterator[Recording]:
        """`chat`, token by token.

        Args:
            messages: Dicts with a "role" and a "content", oldest first.
            max_tokens: How many tokens to add at most.
            temperature: 0 takes the likeliest token. Above that, tokens are sampled.
            seed: For sampling. The noise depends only on it and on the position.
            stop_at_eos: Whether to stop at the end of the text, or in a chat, of the turn.
            edits: An `Edit` or a list of them, applied in order.
            top_k: Sample from only so many of the likeliest tokens.
            top_p: Sample from only the likeliest tokens that hold this share of the probability.
            stop_tokens: More tokens to stop at, as text or ids.
            bos: True makes sure that the input starts with BOS, and False removes it. By default the tokenizer decides.
            sites: What to record: full names, patterns with `*`, or kinds such as "hook_resid_post". By default the
                usual set.
            layers: Record only these layers.
            lean: Whether to keep only the stream and the cache, and compute other sites again as they are read. By
                default, if a full recording won't fit in memory.
            template_options: Variables for the chat template, as in `{"enable_thinking": False}` or `{"tools": […]}`.
            after: An earlier recording, such as a chat's last turn, whose cache is reused as far as the tokens agree.
            cancel: A `threading.Event`. Setting it ends the work within a token.

        Returns:
            An iterator of the recording as it stands after each new token.

        Example:
            >>> for rec in p.stream_chat([{"role": "user", "content": "Hello"}], max_tokens=3):
            ...     print(rec.continuation)
        """
        if template_options and self.binding.chat_template_owner is None:
            raise PromptError(f"{self.shape.name} has no chat template, so it takes no template options.")
        try:
            prompt = conversation(self.binding, messages)
            return self.stream(
                prompt,
                max_tokens,
                temperature,
                seed,
                stop_at_eos,
                edits,
                top_k=top_k,
                top_p=top_p,
                stop_tokens=stop_tokens,
                bos=bos,
                sites=sites,
                layers=layers,
                lean=lean,
                template_options=template_options,
                after=after,
                cancel=cancel,
            )
        except PromptError as error:
            if error.too_long and len(messages) > 1:
                advice = "Nothing was dropped: start a new chat to go on."
                outgrown = PromptError(
                    f"This chat has outgrown the context. {error.cause} " + Advice(advice, advice, Remedy("new_chat"))
                )
                outgrown.too_long = True
                raise outgrown from None
            raise

    def branch(
        self,
        rec: Recording,
        at: int | None = None,
        edits: Edits = None,
        max_tokens: int | None = None,
        *,
        temperature: float | None = None,
        seed: int | None = None,
        stop_at_eos: bool | None = None,
        cancel: Cancel = None,
    ) -> Recording:
        """Keep the start of a recording and generate on from there, with more edits.

        It shares the parent's memory, and computes only from the first position that is newly edited.

        Args:
            rec: The parent: a recording of this model.
            at: How many tokens to keep. By default the prompt.
            edits: Applied after the parent's own. Negative positions count from `at`.
            max_tokens: How many tokens to add at most. By default, enough to reach the parent's limit.
            temperature: For sampling. By default the parent's.
            seed: For sampling. By default the parent's.
            stop_at_eos: Whether to stop at the end of the text or turn. By default as the parent did.
            cancel: A `threading.Event` that stops the work once it is set.

        Returns:
            A new recording. The parent is unchanged.

        Raises:
            OtherModelError: Another model made `rec`, or this one has changed since.

        Example:
            >>> rec = p.generate("The Eiffel Tower is in", max_tokens=5)
            >>> p.branch(rec, edits=rk.Edit.zero("blocks.9.attn.hook_z", heads=[9])).continuation
        """
        steps = self.stream_branch(
            rec, at, edits, max_tokens, temperature=temperature, seed=seed, stop_at_eos=stop_at_eos, cancel=cancel
        )
        return runs.last(steps)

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
        """`branch`, token by token.

        Args:
            rec: The parent: a recording of this model.
            at: How many tokens to keep. By default the prompt.
            edits: Applied after the parent's own. Negative positions count from `at`.
            max_tokens: How many tokens to add at most. By default, enough to reach the parent's limit.
            temperature: For sampling. By default the parent's.
            seed: For sampling. By default the parent's.
            stop_at_eos: Whether to stop at the end of the text or turn. By default as the parent did.
            cancel: A `threading.Event` that stops the work once it is set.

        Returns:
            An iterator of the branch as it stands after each new token.

        Example:
            >>> for branch in p.stream_branch(rec, edits=rk.Edit.skip(3), max_tokens=3):
            ...     print(branch.tokens[-1])
        """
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
        """Feed a recording's tokens again under other edits, so that the two compare at every position.

        Args:
            rec: A recording of this model.
            edits: They take the place of the recording's own.
            cancel: A `threading.Event` that stops the work once it is set.

        Returns:
            A recording with the same tokens and frames.

        Raises:
            OtherModelError: Another model made `rec`, or this one has changed since.

        Example:
            >>> change = p.rerun(rec, rk.Edit.skip(3)).logits(-1) - rec.logits(-1)
        """
        self._require_own(rec)
        return runs.rerun(self.binding, rec.recipe, edits, rec, cancel)

    def attach(self, rec: Recording) -> Recording:
        """Give a loaded or detached recording its model back, for logits and the sites that are derived from weights.

        Args:
            rec: A recording that this model made.

        Returns:
            The same recording.

        Raises:
            OtherModelError: Another model made it.

        Example:
            >>> p.attach(rk.Recording.load("a.rikugan")).logits(-1)
        """
        rec.attach_to(self._require_own(rec, reuse=False))
        return rec

    def _require_own(self, rec: Recording, *, reuse: bool = True) -> Binding:
        if not isinstance(rec, Recording):
            raise ArgumentError(
                f"This needs a Recording, from run, generate or Recording.load, not {type(rec).__name__}."
            )
        return replaying.own_binding(self.binding, rec, reuse=reuse)

    def _samplings(
        self, inputs: Sequence[Any], seed: Any, stop_at_eos: bool, stop_tokens: Iterable[Answer], shared: Sampling
    ) -> list[Sampling]:
        """`shared` with each input's seed, and the tokens that it stops at."""
        seeds = list(seed) if isinstance(seed, list | tuple | range) else [seed] * len(inputs)
        if len(seeds) != len(inputs):
            raise ArgumentError(f"There are {len(inputs)} inputs and {len(seeds)} seeds. Give one seed, or one each.")
        chats = [is_chat(x) or (isinstance(x, Prompt) and (is_chat(x.text) or x.image is not None)) for x in inputs]
        ends = {chat: self._end_ids(chat=chat) if stop_at_eos else set() for chat in set(chats)}
        listed = [stop_tokens] if isinstance(stop_tokens, str | int) else stop_tokens
        stops = {self.binding.vocabulary.token_id(token, self.shape.vocab_size) for token in listed}
        pairs = zip(seeds, chats, strict=True)
        return [replace(shared, seed=own, stop_ids=tuple(sorted(stops | ends[chat]))) for own, chat in pairs]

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
                raise PromptError(f"Input {number}: " + text_of(error)) from None
        return encoded

    def _names(self, sites: Sites | None, layers: Layers) -> tuple[str, ...] | None:
        names = None if sites is None else (sites,) if isinstance(sites, str) else tuple(bounded(sites, "sites"))
        return names if layers is None else storage.in_layers(self.shape, names, indices(layers, "layers"))
