"""What the weights make of a recording: logits, predictions, and how much neurons and heads write to the stream."""

from __future__ import annotations

from abc import abstractmethod
from itertools import chain

import torch
from torch import Tensor

from rikugan.core.errors import (
    ArgumentError,
    index_in,
    whole_number,
)
from rikugan.core.memory import require_memory, rows_at_once, slices
from rikugan.core.positions import PositionsLike
from rikugan.model import sites
from rikugan.model.attention import widened
from rikugan.model.binding.binding import Binding
from rikugan.model.sites import Site
from rikugan.recording import summary
from rikugan.recording.contents.activations import RecordedActivations
from rikugan.recording.source import Needs
from rikugan.recording.summary import TOP, Prediction


class RecordedOutputs(RecordedActivations):
    _last_logits: Tensor | None

    @abstractmethod
    def binding(self, needed_for: str, needs: Needs | None = None) -> Binding: ...

    def logits(self, position: PositionsLike = None) -> Tensor:
        """Compute the model's logits over the whole vocabulary.

        A masked language model's are for the token at a position, and not the next. A classifier of whole inputs has
        one row of class logits, and an embedding model its embedding, whichever position is asked for.

        Args:
            position: An index, a list, a slice, a span's name, "text", "visual" or "last". None is all. Negative ones
                count from the last position fed.

        Returns:
            [vocab] for one index, and otherwise [pos, vocab].

        Raises:
            DetachedError: The recording has no model. Call `p.attach(rec)`.

        Example:
            >>> rec.logits(-1).softmax(-1)
        """
        binding, rows = self._bound("logits"), self.predicting(position)
        single = position is not None and hasattr(position, "__index__") and getattr(position, "ndim", 0) == 0
        if binding.traits.pooled:
            classes = widened(self._unembedded(self._pooled()))
            return classes[0] if single or position is None else classes.repeat(len(rows), 1)
        if rows == [self.n_positions - 1] and self._last_logits is not None:
            found = self._last_logits[None].clone()
        else:
            require_memory(len(rows) * self.shape.vocab_size * 8, "These logits", "Ask for fewer positions at a time.")
            normalized = self.reader.read(Site(None, sites.FINAL_NORM), min(rows), max(rows) + 1)
            found = self._unembedded(normalized[torch.tensor(rows) - min(rows)])
        return widened(found[0] if single else found)

    @property
    def embedding(self) -> Tensor:
        """[width]: what an embedding model makes of the whole input. It needs no model."""
        if self.shape.traits.output != "embedding":
            raise ArgumentError(f"{self.shape.name} is {self.shape.traits.noun}, so it gives no embedding.")
        if self._summary.embedding is None:
            self._summary.embedding = self.logits() if self._last_logits is None else widened(self._last_logits)
        return self._summary.embedding.clone()

    def _pooled(self) -> Tensor:
        binding = self.binding("logits", lambda parts: [parts.pooling])
        normalized = self.reader.read(Site(None, sites.FINAL_NORM), 0, self.n_positions if self.shape.pooling else 1)
        with binding.using():
            return binding.pool(normalized[None].to(binding.layer_device(-1)))[0].cpu()

    def predicting(self, positions: PositionsLike) -> list[int]:
        """List the positions that a selection stands for, of those at which the model predicts.

        Args:
            positions: As for `positions`. An encoder-decoder predicts nothing at its source, so None is its decoder's.

        Returns:
            The positions, which are the rows of `logits`.

        Example:
            >>> rec.predicting(None)
        """
        rows, first = self.positions(positions), self.source_length
        if positions is None or (isinstance(positions, str) and positions == "all"):
            return rows[first:]
        if min(rows) < first:
            raise ArgumentError(
                f"Position {min(rows)} is of the source, where {self.shape.name} predicts nothing. "
                f"Its decoder's positions begin at {first}."
            )
        return rows

    def _unembedded(self, normalized: Tensor) -> Tensor:
        return self.binding("logits", lambda parts: [parts.unembed]).unembed(normalized)

    def known_logits(self, position: int) -> tuple[Tensor, Tensor] | None:
        """The ids and values of the logits at a position that are held, and so need no model."""
        if position == self.n_positions - 1 and self._last_logits is not None:
            return torch.arange(len(self._last_logits)), self._last_logits
        top = self._summary.predictions.get(position)
        return None if top is None else (torch.tensor([p.id for p in top]), torch.tensor([p.logit for p in top]))

    def predictions(self, position: int | None = None, k: int = 5) -> list[Prediction]:
        """List the likeliest tokens to follow a position, or for a masked language model to stand at it; or classes.

        Args:
            position: Negative ones count from the last that was fed. By default that one, or the first mask.
            k: How many. Up to 20 need no model.

        Returns:
            Each one's `id`, `token`, `prob` and `logit`, the likeliest first. An embedding model has none.

        Example:
            >>> [(each.token, each.prob) for each in rec.predictions(k=3)]
        """
        if self.shape.traits.output == "embedding":
            return []
        position = self.answer_position if position is None else position
        (position,) = self.predicting(index_in(position, self.n_positions, "position", negative=True))
        if whole_number(k, "k") < 1:
            raise ArgumentError(f"k is {k}, but it must be at least 1.")
        if k > TOP:
            return self._likeliest(self._bound(f"more than {TOP} predictions"), [position], k)[0]
        self.predict(range(position, position + 1))
        return self._summary.predictions[position][:k]

    def predict(self, positions: range) -> None:
        """Work out the predictions of many positions together, which is faster than one by one."""
        first, known = self.source_length, self._summary.predictions
        missing = [position for position in positions if position >= first and position not in known]
        if self.shape.traits.output == "embedding":
            _ = self.embedding  # it is kept in their place
            return
        if not missing:
            return
        binding = self._bound("predictions")
        step = 1 if len(missing) == 1 else rows_at_once(self.shape.vocab_size, binding.layer_device(-1))
        for rows in slices(missing, step):
            self._summary.predictions.update(zip(rows, self._likeliest(binding, rows, TOP), strict=True))

    def _likeliest(self, binding: Binding, rows: list[int], k: int) -> list[list[Prediction]]:
        """Logits that aren't at hand never leave the model's device."""
        if binding.traits.pooled or (rows == [self.n_positions - 1] and self._last_logits is not None):
            return summary.top_predictions(binding, self.logits(rows), k)
        normalized = self.reader.read(Site(None, sites.FINAL_NORM), rows[0], rows[-1] + 1)
        chosen = normalized[torch.tensor(rows) - rows[0]].to(binding.layer_device(-1))
        return summary.top_predictions(binding, widened(self._unembedded(chosen)), k)

    def neuron_norms(self, layer: int) -> Tensor:
        """Measure what each neuron writes to the stream for one unit of activation: ‖W_out[neuron]‖.

        Args:
            layer: The block's number.

        Returns:
            [neuron]

        Example:
            >>> written = rec["blocks.5.mlp.hook_post"].abs() * rec.neuron_norms(5)
        """
        self.shape.site(f"blocks.{layer}.{sites.MLP_POST}")
        if layer not in self._summary.neuron_norms:
            binding = self.binding("neuron norms", lambda parts: [parts.blocks[layer].mlp_down])
            self._summary.neuron_norms[layer] = summary.neuron_norms(binding, layer)
        return self._summary.neuron_norms[layer].clone()

    def value_norms(self, layer: int) -> Tensor:
        """Measure what a head would write if it attended to one position alone: ‖v W_O‖.

        Args:
            layer: The block's number.

        Returns:
            [pos, head]

        Example:
            >>> rec.value_norms(5)[:, 1]
        """
        return self._through_output(layer, sites.V)

    def head_norms(self, layer: int) -> Tensor:
        """Measure what each head wrote to the stream: ‖z W_O‖.

        Args:
            layer: The block's number.

        Returns:
            [pos, head]

        Example:
            >>> strongest = rec.head_norms(5)[-1].argmax()
        """
        return self._through_output(layer, sites.Z)

    def _through_output(self, layer: int, kind: str) -> Tensor:
        site = self.shape.site(f"blocks.{layer}.{kind}")
        width = self.shape.layers[layer].n_heads * self.shape.layers[layer].d_value

        def lengths(positions: range) -> Tensor:
            pieces = (self.reader.read(site, some.start, some.stop) for some in slices(positions, rows_at_once(width)))
            first = next(pieces)  # that a site wasn't recorded is said before that there is no model
            binding = self.binding("head output norms", lambda parts: [parts.blocks[layer].o_proj])
            return summary.head_norms(binding, layer, chain([first], pieces))

        return summary.extended(self._summary.head_norms, site, range(self.n_positions), lengths).clone()
