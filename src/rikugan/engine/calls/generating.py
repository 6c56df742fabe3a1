"""Continuing a prompt, or a list of them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, overload

from rikugan.core.metrics import Answer
from rikugan.engine import runs
from rikugan.engine.calls.arguments import Layers, Many, RunnerBase, Sites
from rikugan.engine.passes import lists
from rikugan.engine.runs import Cancel, Edits
from rikugan.model.inputs.chat import TemplateOptions
from rikugan.model.inputs.prompts import Input, is_many
from rikugan.recording.recipe import Sampling
from rikugan.recording.recording import Recording


class GenerationCalls(RunnerBase):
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
