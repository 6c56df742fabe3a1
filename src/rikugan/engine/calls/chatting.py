"""Writing the next reply of a chat."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from rikugan.core.errors import Advice, PromptError, Remedy
from rikugan.core.metrics import Answer
from rikugan.engine import runs
from rikugan.engine.calls.arguments import Layers, Sites
from rikugan.engine.calls.generating import GenerationCalls
from rikugan.engine.runs import Cancel, Edits
from rikugan.model.inputs.chat import TemplateOptions
from rikugan.model.inputs.messages import Messages
from rikugan.model.inputs.prompts import conversation
from rikugan.recording.recording import Recording


class ChatCalls(GenerationCalls):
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
        tiles: bool | None = None,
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
            tiles: Whether to cut the messages' images into tiles. By default the processor decides.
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
            tiles=tiles,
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
        tiles: bool | None = None,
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
            tiles: Whether to cut the messages' images into tiles. By default the processor decides.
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
            prompt = replace(conversation(self.binding, messages), tiles=tiles)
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
