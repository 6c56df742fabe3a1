"""What every lens shares: which layers and tokens it reads, and the one shape of its result."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rikugan.core import positions as selection
from rikugan.core.errors import ArgumentError, UnsupportedModelError, at_least
from rikugan.core.memory import halving, require_memory, rows_at_once, slices
from rikugan.core.metrics import Answer
from rikugan.core.positions import PositionsLike
from rikugan.core.progress import Progress, Reporting, reporting, stop_if_cancelled
from rikugan.core.results.result import ProbeResult
from rikugan.engine.passes.copying import to_host
from rikugan.engine.provenance import provenance
from rikugan.engine.runner import Runner
from rikugan.engine.runs import Cancel, Edits
from rikugan.methods.descriptions.lenses import described_readout
from rikugan.methods.layers import Layers, chosen_layers, stream_site
from rikugan.methods.registry.recording import records_call
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.labels import Vocabulary
from rikugan.model.inputs.prompts import Encoded, is_many
from rikugan.recording.recording import Recording

Tracked = Answer | Iterable[Answer] | None
DEPTHS = (0.16, 0.26, 0.36, 0.46, 0.56, 0.66, 0.76, 0.86, 0.93)
_BLOCK = 128


def depth_of(layer: int, n_layers: int) -> float:
    """The share of the blocks that the stream has passed."""
    return (layer + 1) / n_layers


def at_depths(available: Iterable[int], n_layers: int) -> tuple[int, ...]:
    """For each of the nine depths, the nearest layer that is still free."""
    free, chosen = sorted(available), []
    for depth in DEPTHS[: len(free)]:
        chosen.append(min(free, key=lambda layer: abs(depth_of(layer, n_layers) - depth)))
        free.remove(chosen[-1])
    return tuple(sorted(chosen))


def streams(rec: Recording, layers: Sequence[int], positions: Sequence[int]) -> Tensor:
    """[layer, pos, d_model]"""
    return torch.stack([rec.read(stream_site(layer).name, positions) for layer in layers])


class Lens(ABC):
    kind: str
    quantity = "probs"
    """What `scores` gives, as it is named in results."""
    predicts = True
    """Whether it reads a stream as the next token, which an encoder-decoder's encoder never stands for."""

    def __init__(self, prober: Runner, layers: Layers = None, tokens: PositionsLike = "all", top_k: int = 5) -> None:
        if reason := self.unavailable(prober.binding):
            raise UnsupportedModelError(f"The {self.kind} lens can't read {prober.shape.name}: {reason}.")
        self.prober = prober
        self.tokens = selection.selector(tokens, "tokens")
        self.top_k = min(at_least(top_k, 1, "top_k"), self._words[1])
        self._fingerprint = prober.shape.fingerprint
        self._from_weights: dict[int | None, Tensor] | None = None
        self._asked = None if layers is None else chosen_layers(layers, prober.shape.n_layers)
        if self._asked and min(self._asked) < self._first_layer:
            raise ArgumentError(
                f"Layer {min(self._asked)} is the encoder's, whose stream is never unembedded. Choose the decoder's, "
                f"from {self._first_layer} on, or use the embedding lens."
            )

    @classmethod
    def unavailable(cls, binding: Binding) -> str | None:
        embeds = binding.traits.output == "embedding"
        return f"{binding.traits.noun} has no tokens or classes to read a stream as" if embeds else None

    @property
    def _words(self) -> tuple[Vocabulary, int]:
        """What it reads a stream as, and how many of those there are."""
        return self.prober.binding.vocabulary, self.prober.shape.vocab_size

    @property
    def layers(self) -> tuple[int, ...]:
        """The layers that it reads."""
        return self._asked or tuple(range(self._first_layer, self.prober.shape.n_layers))

    @property
    def _first_layer(self) -> int:
        stacks = self.prober.shape.stacks
        return stacks.n_encoder if stacks and self.predicts else 0

    def _positions_in(self, rec: Recording, positions: PositionsLike) -> list[int]:
        return rec.predicting(positions) if self.predicts else rec.positions(positions)

    def require_current(self) -> None:
        """Read the model's weights, and forget what was worked out from any earlier ones."""
        fingerprint = self.prober.binding.latest(read=True).shape.fingerprint
        if fingerprint != self._fingerprint:
            self._fingerprint, self._from_weights = fingerprint, None

    @abstractmethod
    def scores(self, stream: Tensor, layers: Sequence[int]) -> Tensor:
        """The stream [layer, pos, d_model] -> a score for every token [layer, pos, vocab]."""

    def facts(self) -> dict[str, Any]:
        """What a result says about the lens that made it."""
        return {"lens": self.kind}

    @records_call
    def run(
        self,
        x: Any,
        edits: Edits = None,
        *,
        track: Tracked = None,
        bos: bool | None = None,
        progress: Reporting = True,
        cancel: Cancel = None,
    ) -> ProbeResult:
        """Read the stream at each chosen layer and token.

        Args:
            x: A prompt or a recording; or a list of either, which adds an `example` axis.
            edits: An `Edit` or a list of them, for a prompt's run.
            track: Tokens whose ranks and scores to follow. By default the model's own choice at the last position.
            bos: True makes sure that each input starts with BOS, and False removes it. By default the tokenizer
                decides.
            progress: False hides the progress bar. A function gets each report instead.
            cancel: A `threading.Event` that stops the work once it is set.

        Returns:
            `top_ids` and their scores [layer, pos, k], and the tracked tokens' `rank` (from 1) and score [layer, pos,
            token].

        Example:
            >>> p.lens.logit().run("The Eiffel Tower is in", track=" Paris")["rank"]
        """
        self.require_current()
        x = list(x) if isinstance(x, Iterator) else x
        many = is_many(x) or (isinstance(x, list | tuple) and bool(x) and isinstance(x[0], Recording))
        edits = list(edits) if isinstance(edits, Iterator) else edits
        track = list(track) if isinstance(track, Iterator) else track
        kept = [stream_site(layer).name for layer in self.layers]

        def recorded(one: Any) -> Recording:
            if not isinstance(one, Recording):
                return self.prober.run(one, edits, bos=bos, sites=kept, cancel=cancel)
            if edits is not None or bos is not None:
                raise ArgumentError("A recording is read as it is. For other edits, read p.rerun(rec, edits).")
            return self.prober.attach(one)

        inputs, results = x if many else [x], list[ProbeResult]()
        with reporting(progress, "Reading") as report:

            def reached(share: float) -> None:
                report(Progress(len(results) + share, len(inputs)))

            for one in inputs:
                stop_if_cancelled(cancel)
                results.append(self._read(recorded(one), track, reached, cancel))
        return described_readout(_stacked(results) if many else results[0])

    def score_pieces(
        self, rec: Recording, layers: Sequence[int], positions: Sequence[int], cancel: Cancel = None
    ) -> Iterator[Tensor]:
        """`scores` of a recording on the model's device, as many positions at a time as fit there."""
        device = self.prober.binding.layer_device(rec.shape.n_layers - 1)
        step = rows_at_once(len(layers) * self._words[1], device)
        return halving(partial(self._scores_at, rec, layers, cancel), slices(positions, step))

    def _scores_at(self, rec: Recording, layers: Sequence[int], cancel: Cancel, positions: Sequence[int]) -> Tensor:
        stop_if_cancelled(cancel)
        return self.scores(streams(rec, layers, positions), layers)

    def _read(self, rec: Recording, track: Tracked, reached: Callable[[float], None], cancel: Cancel) -> ProbeResult:
        binding, layers, recipe = self.prober.binding, self.layers, rec.recipe
        positions, tracked = self._positions_in(rec, self.tokens), self._tracked(rec, track)
        require_memory(24 * len(layers) * len(positions) * self.top_k, "This readout", "Lower top_k, or read less.")
        found, done = [], 0
        for scores in self.score_pieces(rec, layers, positions, cancel):
            found.append(summarize(scores, self.top_k, tracked))
            reached((done := done + scores.shape[1]) / len(positions))
        top_ids, top_scores, rank, score = (torch.cat(parts, 1) for parts in zip(*found, strict=True))
        grid, label = ("layer", "pos"), self._words[0].label
        named = {
            "top_ids": (top_ids, (*grid, "k")),
            f"top_{self.quantity}": (top_scores, (*grid, "k")),
            "rank": (rank, (*grid, "token")),
            self.quantity: (score, (*grid, "token")),
            "layer": (torch.tensor(layers), ("layer",)),
            "position": (torch.tensor(positions), ("pos",)),
            "token_id": (torch.tensor(tracked), ("token",)),
        }
        tokens, prompt = rec.tokens, Encoded(recipe.token_ids[: rec.n_positions], bos=recipe.bos)
        names = {str(token): label(token) for token in {*top_ids.unique().tolist(), *tracked} if token >= 0}
        return ProbeResult(
            {name: tensor for name, (tensor, _) in named.items()},
            {name: axes for name, (_, axes) in named.items()},
            {"layer": list(map(str, layers)), "pos": [tokens[p] for p in positions], "token": [*map(label, tracked)]},
            provenance(binding, f"lens.{self.kind}", [prompt], recipe.edits)
            | self.facts()
            | {"layers": list(layers), "quantity": self.quantity, "vocabulary": names},
        )

    def _tracked(self, rec: Recording, track: Tracked) -> list[int]:
        if track is None:
            at, own = rec.answer_position, self._words[0] is self.prober.binding.vocabulary
            return [int(rec.logits(at).argmax()) if own else rec.token_ids[at]]
        track = track.tolist() if hasattr(track, "tolist") else track
        listed = list(track) if isinstance(track, Iterable) and not isinstance(track, str) else [track]
        if not listed:
            raise ArgumentError("track= is empty. Name at least one token, or leave it out.")
        vocabulary, size = self._words
        return [vocabulary.token_id(token, size) for token in listed]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.prober.shape.name}: layers {list(self.layers)}>"


def largest(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`topk` along the last axis. A CPU finds each block's maximum ten times as fast, so only k blocks are searched."""
    n_blocks = scores.shape[-1] // _BLOCK
    if n_blocks < 4 * k:
        return scores.topk(k)
    maxima = scores[..., : n_blocks * _BLOCK].unflatten(-1, (n_blocks, _BLOCK)).amax(-1)
    inside = maxima.topk(k).indices[..., None] * _BLOCK + torch.arange(_BLOCK, device=scores.device)
    rest = torch.arange(n_blocks * _BLOCK, scores.shape[-1], device=scores.device)
    candidates = torch.cat([inside.flatten(-2), rest.expand(*scores.shape[:-1], -1)], -1)
    top = scores.gather(-1, candidates).topk(k)
    return top.values, candidates.gather(-1, top.indices)


def summarize(scores: Tensor, top_k: int, tracked: Sequence[int]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The top ids and scores, and the tracked tokens' ranks and scores. Where scores are NaN, ids and ranks are −1."""
    (top, ids), own = largest(scores, top_k), scores[..., list(tracked)] if tracked else scores[..., :0]
    ranks = [(scores > own[..., [index]]).sum(-1) + 1 for index in range(len(tracked))]
    rank = torch.stack(ranks, -1) if ranks else own.long()
    ids, rank = ids.masked_fill(top.isnan(), -1), rank.masked_fill(own.isnan(), -1)
    ids, top, rank, own = to_host([ids, top, rank, own.clone()])  # a view would keep all the scores alive
    return ids, top, rank, own


def _stacked(results: Sequence[ProbeResult]) -> ProbeResult:
    """With an example axis. Past a shorter example's end, `position`, ids and ranks are −1, and scores are NaN."""
    first, longest = results[0], max(len(result["position"]) for result in results)

    def padded(result: ProbeResult, name: str) -> Tensor:
        tensor = result[name]
        if "pos" not in first.axes[name]:
            return tensor
        after = tensor.ndim - 1 - first.axes[name].index("pos")
        widths = (0, 0) * after + (0, longest - len(result["position"]))
        return torch.nn.functional.pad(tensor, widths, value=torch.nan if tensor.is_floating_point() else -1)

    each = [name for name in first.tensors if name != "layer"]
    metadata = first.metadata | {
        **{name: [result.metadata[name][0] for result in results] for name in ("token_ids", "bos")},
        "tokens": [result.labels["pos"] for result in results],
        "vocabulary": {key: name for result in results for key, name in result.metadata["vocabulary"].items()},
    }
    shared = {axis: names for axis, names in first.labels.items() if all(r.labels[axis] == names for r in results)}
    return ProbeResult(
        first.tensors | {name: torch.stack([padded(result, name) for result in results]) for name in each},
        first.axes | {name: ("example", *first.axes[name]) for name in each},
        shared | {"example": ["".join(result.labels["pos"]) for result in results]},
        metadata,
    )
