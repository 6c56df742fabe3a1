"""Steering vectors: the mean stream of some prompts minus that of others."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rikugan.core import positions as selection
from rikugan.core.edit import Edit
from rikugan.core.errors import Advice, ArgumentError, PromptError, finite_number, text_of
from rikugan.core.metrics import Answer
from rikugan.core.positions import PositionsLike
from rikugan.engine import capture, planning
from rikugan.engine.runner import Runner
from rikugan.engine.runs import Cancel
from rikugan.engine.sinks import find_sinks, lengths_of
from rikugan.methods.layers import Layers, chosen_layers, chosen_positions, stream_site
from rikugan.methods.steering import GenerationOptions, Plan, SteeringResult, first_edited, steered
from rikugan.model.attention import widened
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.chat import TemplateOptions
from rikugan.model.inputs.framing import closing
from rikugan.model.inputs.prompts import Encoded, Input, encode, is_many
from rikugan.model.sites import Site
from rikugan.recording.recording import Recording

_LAST = ((-1,), "last")
"""If the last token is a sink, as a full stop can be, the one before it stands in."""


@dataclass(frozen=True, eq=False, repr=False)
class SteeringVector:
    """Made by `p.steering_vector`: a direction in the residual stream of each of some layers."""

    prober: Runner
    vectors: dict[int, Tensor]
    """By layer, [d_model]."""

    @classmethod
    def from_contrast(
        cls,
        prober: Runner,
        positive: Any,
        negative: Any,
        layers: Layers = None,
        *,
        positions: PositionsLike = -1,
        bos: bool | None = None,
    ) -> SteeringVector:
        """By default at the middle layer, of the decoder if there are two stacks, from each prompt's last token.

        Attention sinks are left out, and text is read after BOS so that its first word isn't one. `positions` count
        the tokens that `run` would give it.
        """
        n_layers, stacks = prober.shape.n_layers, prober.shape.stacks
        middle = (n_layers + (stacks.n_encoder if stacks else 0)) // 2
        chosen = chosen_layers(middle if layers is None else layers, n_layers)
        picked = selection.selector(positions, "positions")
        towards, away = (_mean_streams(prober.binding, side, chosen, picked, bos) for side in (positive, negative))
        vectors = {layer: (towards[layer] - away[layer]).float() for layer in chosen}
        if not any(vector.any() for vector in vectors.values()):
            raise ArgumentError("The two sets of prompts give the same stream at those positions, so nothing differs.")
        return cls(prober, vectors)

    def edits(self, strength: float = 1.0, positions: PositionsLike = slice(1, None)) -> list[Edit]:
        """Make the edits that add the vector, for `run`, `generate` or `branch`.

        Args:
            strength: How many times to add it.
            positions: Where to add it. By default everywhere but at position 0.

        Returns:
            An edit for each layer.

        Example:
            >>> cheer = p.steering_vector(["I love it"], ["I hate it"])
            >>> p.generate("The film was", 4, edits=cheer.edits(2)).text
        """
        strength = finite_number(strength, "strength")
        return [Edit.add(stream_site(layer).name, strength * v, positions) for layer, v in self.vectors.items()]

    def steer(
        self,
        x: Input | Recording,
        strength: float = 1.0,
        *,
        position: int | None = None,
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
        """Write a reply again with the vector added, beside the original and a random control.

        Args:
            x: A generation; or a prompt, which is continued first. A generation keeps its own sampling.
            strength: How many times to add the vector.
            position: The first position that is changed. By default the start of the last message, and never 0;
                for a vector in an encoder-decoder's encoder, the source's first token.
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
            >>> cheer = p.steering_vector(["I love it"], ["I hate it"])
            >>> cheer.steer("The film was", strength=2, max_tokens=4).replies
        """

        def plan(rec: Recording) -> Plan:
            in_encoder = any(rec.shape.layers[layer].role == "encoder" for layer in self.vectors)
            start = first_edited(rec, 0 if in_encoder and position is None else position)
            return Plan(start, self.edits(strength, slice(start, None)))

        generation = GenerationOptions(temperature, top_k, top_p, stop_at_eos, stop_tokens, bos, template_options)
        return steered(self.prober, x, plan, generation, max_tokens, control, seed, cancel)

    def __repr__(self) -> str:
        norms = ", ".join(f"layer {layer}: norm {vector.norm():.3g}" for layer, vector in self.vectors.items())
        return f"<SteeringVector of {self.prober.shape.name}; {norms}>"


def _mean_streams(
    binding: Binding, inputs: Any, layers: Sequence[int], picked: selection.Selector, bos: bool | None
) -> dict[int, Tensor]:
    """By layer, [d_model]: the mean over the picked tokens of all the inputs."""
    inputs = list(inputs) if isinstance(inputs, Iterator) else inputs
    prompts, candidates = [], []
    for number, x in enumerate(inputs if is_many(inputs) else [inputs]):
        try:
            as_run, prompt = encode(binding, x, bos), capture.after_bos(binding, x, bos)
            added = len(prompt.ids) - len(as_run.ids)
            candidates.append([position + added for position in chosen_positions(picked, as_run)])
        except (ArgumentError, PromptError) as error:
            raise type(error)(f"Input {number}: " + text_of(error)) from None
        prompts.append(prompt)

    wanted = {layer: stream_site(layer) for layer in layers}

    def work(numbers: Sequence[int]) -> dict[int, tuple[Tensor, int]]:
        batch, own = [prompts[number] for number in numbers], None if picked in _LAST else candidates
        found, sums = capture.capture(binding, batch, wanted.values()).values, {}
        for layer, site in wanted.items():
            used = _used(binding, dict(zip(numbers, batch, strict=True)), lengths_of(found[site]).cpu(), own, site)
            sums[layer] = widened(found[site][used]).sum(0).cpu().double(), len(used)
        return sums

    extra = capture.kept_bytes(binding, wanted.values())
    totals, counts = dict.fromkeys(layers, torch.zeros((), dtype=torch.float64)), dict.fromkeys(layers, 0)
    for sums in planning.in_batches(binding, range(len(prompts)), prompts.__getitem__, work, extra=extra):
        for layer, (total, count) in sums.items():
            totals[layer], counts[layer] = totals[layer] + total, counts[layer] + count
    return {layer: totals[layer] / counts[layer] for layer in layers}


def _used(
    binding: Binding, batch: dict[int, Encoded], lengths: Tensor, candidates: Sequence[Sequence[int]] | None, site: Site
) -> list[int]:
    """Which of a batch's tokens count: of each input's candidates those that are no sink, or else its last such."""
    found, start = [], 0
    for number, prompt in batch.items():
        content = _content(binding, prompt, lengths[start : start + len(prompt.ids)])
        if binding.stacks is not None:
            content = list(binding.shape.working(site, prompt.ids))
            if candidates is not None and {*content}.isdisjoint(candidates[number]):
                raise ArgumentError(f"Input {number}: layer {site.layer} is idle at those positions.")
        if not (used := content[-1:] if candidates is None else sorted({*content} & {*candidates[number]})):
            raise ArgumentError(
                f"Input {number} has only an attention sink at those positions, which says nothing of its text. "
                + Advice(
                    "Choose other positions, or if its first token is a word, pass bos=True.",
                    page="Give a longer text.",
                )
            )
        found += [start + position for position in used]
        start += len(prompt.ids)
    return found


def _content(binding: Binding, prompt: Encoded, lengths: Tensor) -> list[int]:
    """The positions that are no sink, by a stream's lengths, and no separator. An image's first is its class token."""
    if not binding.traits.reads_text:
        return list(range(len(lengths)))
    found: list[int] = (~find_sinks(len(lengths), [] if prompt.media else [lengths])).nonzero()[:, 0].tolist()
    return [position for position in found if prompt.ids[position] not in closing(binding)]
