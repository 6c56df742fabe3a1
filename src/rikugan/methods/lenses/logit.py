"""The logit lens: softmax(head(final_norm(h))), each vector normed by its own statistics, with any scale or soft cap.

The tuned and Jacobian lenses are this lens after a linear map, so they share what follows from being linear: each word
has a direction in the stream, which can be pushed, removed or exchanged.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from rikugan.core.errors import ArgumentError, UnsupportedModelError, index_in
from rikugan.core.memory import require_memory
from rikugan.core.metrics import Answer
from rikugan.core.positions import PositionsLike
from rikugan.engine.linear.heads import is_one_matrix
from rikugan.engine.runner import Sites
from rikugan.engine.runs import Cancel, Edits
from rikugan.methods.layers import Layers
from rikugan.methods.lenses import live, thoughts
from rikugan.methods.lenses.base import Lens, at_depths, streams
from rikugan.methods.lenses.thoughts import Thought
from rikugan.methods.steering import GenerationOptions, Plan, SteeringResult, steered
from rikugan.model.inputs.chat import TemplateOptions
from rikugan.model.inputs.prompts import Input
from rikugan.model.precision import float32_rows
from rikugan.model.weights import stored
from rikugan.recording.recording import Recording


class LogitLens(Lens):
    """Made by `p.lens.logit`. It reads a stream through the model's final norm and unembedding."""

    kind = "logit"

    def transport(self, stream: Tensor, layer: int) -> Tensor:
        """The stream [..., d_model] of `layer`, as the last block's."""
        return stream

    def pull_back(self, direction: Tensor, layer: int) -> Tensor:
        """The transpose of `transport`'s linear part."""
        return direction

    def scores(self, stream: Tensor, layers: Sequence[int]) -> Tensor:
        logits = self._decode(stream, layers)
        return logits.sigmoid_() if self.prober.shape.separate_outputs else torch.softmax(logits, -1, out=logits)

    def logits(self, rec: Recording, positions: PositionsLike = None) -> Tensor:
        """Read a recording through the lens, over the whole vocabulary.

        Args:
            rec: A recording of this model.
            positions: Which to read. By default all.

        Returns:
            Logits [layer, pos, vocab], for the lens's `layers`.

        Example:
            >>> p.lens.logit().logits(rec, positions=[-1])
        """
        self.require_current()
        chosen = self.prober.attach(rec).predicting(positions)
        size = 8 * len(self.layers) * len(chosen) * rec.shape.vocab_size
        require_memory(size, "These logits", "Ask for fewer positions at a time.")
        return self._decode(streams(rec, self.layers, chosen), self.layers).cpu()

    def _decode(self, stream: Tensor, layers: Sequence[int]) -> Tensor:
        """One product for all layers and positions: the unembedding is bound by memory, not arithmetic."""
        binding = self.prober.binding
        stream = stream.to(binding.device)
        moved = torch.stack([self.transport(rows, layer) for rows, layer in zip(stream, layers, strict=True)])
        return binding.decode(moved.flatten(0, 1)).unflatten(0, moved.shape[:2])

    # Chat

    @property
    def live_layers(self) -> tuple[int, ...]:
        """The layers that were asked for, or else those nearest to the nine depths."""
        return self._asked or at_depths(self.layers, self.prober.shape.n_layers)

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
        layers: Iterable[int] | None = None,
        lean: bool | None = None,
        template_options: TemplateOptions | None = None,
        after: Recording | None = None,
        cancel: Cancel = None,
    ) -> Iterator[live.LensStep]:
        """Generate, and read each position through the lens as it comes.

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
            layers: Record only these layers. They must include those that the lens reads.
            lean: Whether to keep only the stream and the cache, and compute other sites again as they are read. That
                is faster, and the default unless `sites` or `layers` is given.
            template_options: Variables for the chat template, as in `{"enable_thinking": False}` or `{"tools": […]}`.
            after: An earlier recording, such as a chat's last turn, whose cache is reused as far as the tokens agree.
            cancel: A `threading.Event` that stops the work once it is set.

        Returns:
            An iterator of steps: one for each position of the prompt (of a chat, from its last message on), then one
            for each token written. Each has `top_ids`, `top_probs` and `top_tokens` [layer, k], and the `recording` so
            far.

        Example:
            >>> for step in p.lens.logit().stream("The Eiffel Tower is in", max_tokens=2):
            ...     print(step.token, step.top_tokens[-1])
        """
        self.require_current()
        with self.prober.binding.watch.alone() if after is None else nullcontext():  # the weights were just read
            recordings = self.prober.stream(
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
                lean=True if lean is None and sites is None and layers is None else lean,
                template_options=template_options,
                after=after,
                cancel=cancel,
            )
        return live.steps(self, recordings, cancel)

    # Changing a thought

    def direction(self, word: Answer, layer: int) -> Tensor:
        """Find the direction in a layer's stream that this lens reads as a word: Jᵀ(w − the vocabulary's mean w).

        Args:
            word: A word or a token's id. A bare word means its token with a leading space.
            layer: The block's number.

        Returns:
            A unit vector [d_model].

        Raises:
            UnsupportedModelError: The unembedding is not linear.

        Example:
            >>> p.lens.logit().direction("Paris", layer=6)
        """
        self.require_current()
        binding = self.prober.binding
        if not is_one_matrix(binding):
            raise UnsupportedModelError(
                f"The head of {binding.shape.name} is not linear, so no word has one direction."
            )
        token = binding.vocabulary.word_id(word, binding.shape.vocab_size)
        row, mean = self._row_and_mean(token)
        found = self.pull_back(row - mean, index_in(layer, binding.shape.n_layers, "layer", negative=True)).cpu()
        if not found.norm() > 0:
            raise ArgumentError(f"This lens gives {word!r} no direction at layer {layer}. Choose another word.")
        return found / found.norm()

    def _row_and_mean(self, token: int) -> tuple[Tensor, Tensor]:
        """Of the unembedding. They are kept, since an adapted one is measured anew whenever it is read."""
        binding = self.prober.binding
        known = self._from_weights = {} if self._from_weights is None else self._from_weights
        if token not in known:
            with binding.holding():
                weight = stored(binding.parts.unembed)[0].T
            if None not in known:
                sums = [rows.sum(0) for _, rows in float32_rows(weight, weight.device)]
                known[None] = torch.stack(sums).sum(0).cpu() / len(weight)
            known[token] = weight[token].to("cpu", torch.float32, copy=True)
        return known[token], known[None]

    def steer(
        self,
        x: Input | Recording,
        word: Answer,
        strength: float = thoughts.STRENGTH,
        *,
        position: int | None = None,
        layers: Layers = None,
        max_tokens: int | None = None,
        control: bool = True,
        seed: int = 0,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        stop_at_eos: bool = True,
        stop_tokens: Iterable[Answer] = (),
        bos: bool | None = None,
        template_options: TemplateOptions | None = None,
        cancel: Cancel = None,
    ) -> SteeringResult:
        """Write a reply again with a word's direction added to the stream, beside the original and a random control.

        Args:
            x: A generation; or a prompt, which is continued first. A generation keeps its own sampling.
            word: A word or a token's id. A bare word means its token with a leading space.
            strength: The length of what is added, as a share of the layer's median residual norm.
            position: The first position that is changed. By default the start of the last message, and never 0.
            layers: Where to change the stream. By default a band from 50% to 95% of the depth.
            max_tokens: The length of the whole reply. By default a generation's own, or 48.
            control: Whether to make the control too: the same size of change, in a random direction.
            seed: Draws the control's direction, and a prompt's samples.
            temperature: 0 takes the likeliest token. Above that, tokens are sampled.
            top_k: Sample from only so many of the likeliest tokens.
            top_p: Sample from only the likeliest tokens that hold this share of the probability.
            stop_at_eos: Whether to stop at the end of the text, or in a chat, of the turn.
            stop_tokens: More tokens to stop at, as text or ids.
            bos: True makes sure that the input starts with BOS, and False removes it. By default the tokenizer decides.
            template_options: Variables for the chat template, as in `{"enable_thinking": False}` or `{"tools": […]}`.
            cancel: A `threading.Event` that stops the work once it is set.

        Returns:
            The `original`, `changed` and `control` recordings, with their texts in `replies`.

        Example:
            >>> p.lens.logit().steer("The Eiffel Tower is in", "London", strength=0.1, max_tokens=4).replies
        """
        plan = self._planner(Thought("steer", word, strength=strength), position, layers)
        generation = GenerationOptions(temperature, top_k, top_p, stop_at_eos, stop_tokens, bos, template_options)
        return steered(self.prober, x, plan, generation, max_tokens, control, seed, cancel)

    def ablate(
        self,
        x: Input | Recording,
        word: Answer,
        *,
        position: int | None = None,
        layers: Layers = None,
        max_tokens: int | None = None,
        control: bool = True,
        seed: int = 0,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        stop_at_eos: bool = True,
        stop_tokens: Iterable[Answer] = (),
        bos: bool | None = None,
        template_options: TemplateOptions | None = None,
        cancel: Cancel = None,
    ) -> SteeringResult:
        """Write a reply again with a word's direction projected out, beside the original and a random control.

        Args:
            x: A generation; or a prompt, which is continued first. A generation keeps its own sampling.
            word: A word or a token's id. A bare word means its token with a leading space.
            position: The first position that is changed. By default the start of the last message, and never 0.
            layers: Where to change the stream. By default a band from 50% to 95% of the depth.
            max_tokens: The length of the whole reply. By default a generation's own, or 48.
            control: Whether to make the control too: the same size of change, in a random direction.
            seed: Draws the control's direction, and a prompt's samples.
            temperature: 0 takes the likeliest token. Above that, tokens are sampled.
            top_k: Sample from only so many of the likeliest tokens.
            top_p: Sample from only the likeliest tokens that hold this share of the probability.
            stop_at_eos: Whether to stop at the end of the text, or in a chat, of the turn.
            stop_tokens: More tokens to stop at, as text or ids.
            bos: True makes sure that the input starts with BOS, and False removes it. By default the tokenizer decides.
            template_options: Variables for the chat template, as in `{"enable_thinking": False}` or `{"tools": […]}`.
            cancel: A `threading.Event` that stops the work once it is set.

        Returns:
            The `original`, `changed` and `control` recordings, with their texts in `replies`.

        Example:
            >>> p.lens.logit().ablate("The Eiffel Tower is in", "Paris", max_tokens=4).replies
        """
        plan = self._planner(Thought("ablate", word), position, layers)
        generation = GenerationOptions(temperature, top_k, top_p, stop_at_eos, stop_tokens, bos, template_options)
        return steered(self.prober, x, plan, generation, max_tokens, control, seed, cancel)

    def swap(
        self,
        x: Input | Recording,
        word: Answer,
        to: Answer,
        *,
        position: int | None = None,
        layers: Layers = None,
        max_tokens: int | None = None,
        control: bool = True,
        seed: int = 0,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        stop_at_eos: bool = True,
        stop_tokens: Iterable[Answer] = (),
        bos: bool | None = None,
        template_options: TemplateOptions | None = None,
        cancel: Cancel = None,
    ) -> SteeringResult:
        """Write a reply again with two words exchanged in the stream, beside the original and a random control.

        Each word gets the other's coordinate, as an unedited run of the same tokens has it. That costs two passes a
        token.

        Args:
            x: A generation; or a prompt, which is continued first. A generation keeps its own sampling.
            word: A word or a token's id. A bare word means its token with a leading space.
            to: The other word.
            position: The first position that is changed. By default the start of the last message, and never 0.
            layers: Where to change the stream. By default a band from 50% to 95% of the depth.
            max_tokens: The length of the whole reply. By default a generation's own, or 48.
            control: Whether to make the control too: the same size of change, in a random direction.
            seed: Draws the control's direction, and a prompt's samples.
            temperature: 0 takes the likeliest token. Above that, tokens are sampled.
            top_k: Sample from only so many of the likeliest tokens.
            top_p: Sample from only the likeliest tokens that hold this share of the probability.
            stop_at_eos: Whether to stop at the end of the text, or in a chat, of the turn.
            stop_tokens: More tokens to stop at, as text or ids.
            bos: True makes sure that the input starts with BOS, and False removes it. By default the tokenizer decides.
            template_options: Variables for the chat template, as in `{"enable_thinking": False}` or `{"tools": […]}`.
            cancel: A `threading.Event` that stops the work once it is set.

        Returns:
            The `original`, `changed` and `control` recordings, with their texts in `replies`.

        Example:
            >>> p.lens.logit().swap("The Eiffel Tower is in", "Paris", "London", max_tokens=4).replies
        """
        plan = self._planner(Thought("swap", word, to), position, layers)
        generation = GenerationOptions(temperature, top_k, top_p, stop_at_eos, stop_tokens, bos, template_options)
        return steered(self.prober, x, plan, generation, max_tokens, control, seed, cancel)

    def _planner(self, thought: Thought, position: int | None, layers: Layers) -> Callable[[Recording], Plan]:
        self.require_current()

        def plan(rec: Recording) -> Plan:
            with self.prober.binding.watch.alone():  # the weights were just read, and needn't be for each layer
                return thought.plan(self, rec, position, layers)

        return plan
