"""`Runner`: makes recordings from what a user types. Methods build on it, and `Prober` adds them to it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, overload

from rikugan.engine import runs
from rikugan.engine.calls.arguments import Layers, Many, Sites
from rikugan.engine.calls.branching import BranchCalls
from rikugan.engine.calls.chatting import ChatCalls
from rikugan.engine.passes import lists
from rikugan.engine.runs import Cancel, Edits
from rikugan.model.inputs.chat import TemplateOptions
from rikugan.model.inputs.prompts import Input, is_many
from rikugan.recording.recording import Recording

__all__ = ["Layers", "Many", "Runner", "Sites"]


class Runner(ChatCalls, BranchCalls):
    """A bound model, and the calls that make recordings: run, generate, chat, branch and rerun."""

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
