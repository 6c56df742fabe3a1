"""Chosen sites at chosen positions of a batch of inputs. They stay on their layers' devices, and nothing else is kept.

A pass ends where its last site is reached, unless it has edits to carry out or patterns to rebuild.
`planning.in_batches` cuts inputs into batches that one capture can take.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from rikugan.core import positions as selection
from rikugan.core.edit import Edit
from rikugan.core.errors import ArgumentError, SiteError, UnsupportedModelError
from rikugan.core.memory import require_memory
from rikugan.core.positions import PositionsLike
from rikugan.core.progress import stop_if_cancelled
from rikugan.core.results.result import ProbeResult
from rikugan.engine import planning, sinks, storage
from rikugan.engine.edits.applying import appliers, require_fired
from rikugan.engine.edits.placing import as_patches, place_all
from rikugan.engine.forward import Pass, Row
from rikugan.engine.passes.copying import to_host
from rikugan.engine.provenance import provenance
from rikugan.engine.runs import Cancel, Edits
from rikugan.engine.tower import reading as tower
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.chat import is_chat
from rikugan.model.inputs.media import Media
from rikugan.model.inputs.prompts import Encoded, Prompt, encode, opening_id
from rikugan.model.shape import ModelShape
from rikugan.model.sites import Site
from rikugan.recording.reader import Reader
from rikugan.recording.segment import join

Chosen = Sequence[Sequence[int]]
"""Some positions of each input."""
_SPECIAL: WeakKeyDictionary[Binding, set[int]] = WeakKeyDictionary()


class _Reached(BaseException):
    """Ends the pass. No `except Exception` in a model's code can swallow it."""


class _Capturing(Pass):
    def __init__(
        self,
        binding: Binding,
        rows: Sequence[Row],
        wanted: Collection[Site],
        chosen: Chosen,
        watched: Collection[Site],
        differentiate: Collection[Site],
        cancel: Cancel,
    ) -> None:
        squares = {site for site in wanted if site.kind in sites.SQUARE}
        self._vectors, self._watched, self._sources = {*wanted} - squares, watched, storage.columns_for(squares)
        self._waiting = {*self._vectors, *watched}
        kept = self._waiting | self._sources
        super().__init__(
            binding, rows, kept, differentiate=differentiate, cancel=cancel, keep_edited=bool(squares), on_device=True
        )
        self._ends_early = not squares and not any(row.appliers for row in rows)
        longest = max(len(row.ids) for row in rows)
        self._tokens = [row * longest + position for row, own in enumerate(chosen) for position in own]
        self._takes_all = self._tokens == list(range(len(rows) * longest))
        self._indices: dict[torch.device, Tensor] = {}
        self.values: dict[Site, Tensor] = {}
        self.lengths: list[Tensor] = []
        """[row, pos] for each watched stream."""

    def _store(self, site: Site, value: Tensor) -> None:
        self._waiting.discard(site)
        if site in self._watched:
            self.lengths.append(sinks.lengths_of(value.detach()))
        if site in self._vectors:
            self.values[site] = self._chosen(value.flatten(0, 1))
        if site in self._sources:
            super()._store(site, value)
        if self._ends_early and not self._waiting:
            raise _Reached

    def _chosen(self, tokens: Tensor) -> Tensor:
        if self._takes_all:
            return tokens.clone() if self._binding.overwrites else tokens
        if tokens.device not in self._indices:
            self._indices[tokens.device] = torch.tensor(self._tokens, dtype=torch.long, device=tokens.device)
        return tokens.index_select(0, self._indices[tokens.device])


@dataclass(frozen=True)
class Captured:
    prompts: Sequence[Encoded]
    values: dict[Site, Tensor]
    """All the inputs' chosen tokens along one axis: [token, ...]. A pattern is [head, token, key], on the host."""
    lengths: list[Tensor]
    """[row, pos] for each watched stream."""
    probes: dict[Site, Tensor]
    """[row, ...] for each differentiated site: a zero that was added there, whose gradient is the site's."""
    live: dict[Site, Tensor]
    """[row, ...]: the values of the differentiated sites."""

    def sinks(self) -> Tensor:
        """[row, pos], on the CPU: the attention sinks. With an image, whose tokens may be long, only the first."""
        lengths = to_host(self.lengths)
        found = torch.zeros(len(self.prompts), max(len(prompt.ids) for prompt in self.prompts), dtype=torch.bool)
        for row, length in enumerate(len(prompt.ids) for prompt in self.prompts):
            found[row, :length] = sinks.find_sinks(length, (each[row, :length] for each in lengths))
        return found


def capture(
    binding: Binding,
    prompts: Sequence[Encoded],
    wanted: Collection[Site],
    *,
    positions: Chosen | None = None,
    edits: Sequence[Sequence[Edit]] | None = None,
    watch: Collection[Site] = (),
    differentiate: Collection[Site] = (),
    cancel: Cancel = None,
) -> Captured:
    """One pass over a batch of `planning.in_batches`. Values are in the model's precision.

    Args:
        positions: Those to keep of each input. By default all.
        edits: Each input's own, placed.
        watch: The streams in which to look for attention sinks.
        differentiate: Sites to take gradients at. With any, the values are nodes of the graph.
    """
    if not prompts or not all(planning.share_a_pass(binding, prompts[0], other) for other in prompts[1:]):
        raise ArgumentError("These inputs can't share one pass. Cut them with `in_batches`.")
    media, chosen = joined_media(prompts), positions or [range(len(prompt.ids)) for prompt in prompts]
    own = [appliers(placed, binding.shape) for placed in edits or [()] * len(prompts)]
    rows = [Row(prompt.ids, used, media) for prompt, used in zip(prompts, own, strict=True)]
    forward = _Capturing(binding, rows, wanted, chosen, () if media else watch, differentiate, cancel)
    with suppress(_Reached):
        forward.run()
    for row in rows:
        require_fired(row.appliers, len(row.ids))
    values = forward.values | _squares(binding, forward, prompts, wanted, chosen)
    for site in (site for site in wanted if site not in values):
        raise UnsupportedModelError(f"{binding.shape.name} never computed {site.name} for this input.")
    return Captured(prompts, values, forward.lengths, forward.probes, forward.live)


def joined_media(prompts: Sequence[Encoded]) -> Media | None:
    if (media := prompts[0].media) is None or len(prompts) == 1:
        return media
    pixels = torch.cat([prompt.media.inputs["pixel_values"] for prompt in prompts if prompt.media])
    return Media({"pixel_values": pixels}, media.layout)


def _squares(
    binding: Binding, forward: Pass, prompts: Sequence[Encoded], wanted: Collection[Site], chosen: Chosen
) -> dict[Site, Tensor]:
    """Scores and patterns, rebuilt for the chosen queries alone."""
    pieces: dict[Site, list[Tensor]] = {site: [] for site in wanted if site.kind in sites.SQUARE}
    for row, prompt in enumerate(prompts if pieces else ()):
        reader = Reader(binding.shape, [forward.segment(row)], prompt.ids, lambda _: binding)
        for site, found in pieces.items():
            found.append(reader.rows(site, chosen[row]))
    return {site: join(site, found) for site, found in pieces.items()}


def capture_ordinary(
    binding: Binding,
    prompts: Sequence[Encoded],
    wanted: Collection[Site],
    cancel: Cancel = None,
    *,
    watch: Collection[Site] | None = None,
    first: bool = False,
    special: bool = False,
) -> tuple[dict[Site, Tensor], Tensor]:
    """Each site as [token, width] at the `ordinary` tokens, heads side by side; and which those are, [row, pos].

    By default sinks are looked for in the streams around the wanted sites.
    """
    for site in wanted:
        width_of(binding.shape, site)
    if in_tower := [site for site in wanted if isinstance(site, sites.TowerSite)]:
        stop_if_cancelled(cancel)
        usable = ordinary(binding, prompts, first=first, special=special, at=wanted)
        each = [
            tower.read(binding, prompt, in_tower, rows=row.nonzero()[:, 0].tolist())
            for prompt, row in zip(prompts, usable, strict=True)
        ]
        return {site: torch.cat([own[site].flatten(1) for own in each]) for site in in_tower}, usable
    found = capture(
        binding, prompts, wanted, watch=sinks.streams_around(wanted) if watch is None else watch, cancel=cancel
    )
    usable = ordinary(binding, prompts, found.sinks(), first=first, special=special, at=wanted)
    index = torch.cat([row[: len(prompt.ids)] for row, prompt in zip(usable, prompts, strict=True)]).nonzero()[:, 0]
    return {site: x.flatten(1).index_select(0, index.to(x.device)) for site, x in found.values.items()}, usable


class TokenTable:
    """Sites at chosen tokens of many inputs, gathered on the host in the inputs' order and in float32."""

    def __init__(
        self, binding: Binding, prompts: Sequence[Encoded], wanted: Sequence[Site], chosen: Chosen, *, gradients: bool
    ) -> None:
        self._binding, self._prompts, self._chosen = binding, prompts, chosen
        self._starts = list(accumulate(map(len, chosen), initial=0))
        longest, dtype = max(len(x.ids) for x in prompts), torch.promote_types(binding.dtype, torch.float32)
        size = self._starts[-1] * dtype.itemsize * cells_per_token(binding.shape, wanted, longest)
        require_memory(
            size, "These gradients" if gradients else "These activations", "Ask for fewer inputs or sites at a time."
        )
        self._tensors: dict[Site, Tensor] = {}
        for site in wanted:
            dims = [n or longest for n in binding.shape.dims(site)]
            dims[site.position_axis] = self._starts[-1]
            past_the_end = -torch.inf if site.kind == sites.SCORES and not gradients else 0.0
            self._tensors[site] = torch.full(dims, past_the_end, dtype=dtype)

    def put(self, site: Site, numbers: Sequence[int], values: Tensor) -> None:
        """The chosen tokens of those inputs, end to end. Putting them again does no harm."""
        index = torch.cat([torch.arange(self._starts[number], self._starts[number + 1]) for number in numbers])
        columns = self._tensors[site][..., : values.shape[-1]]
        columns.index_copy_(site.position_axis, index, values.cpu().to(columns.dtype))

    def result(self, metadata: dict[str, Any]) -> ProbeResult:
        name = self._binding.shape.name_of
        tensors = {name(site): tensor for site, tensor in self._tensors.items()}
        axes = {name(x): tuple("token" if axis in ("pos", "query") else axis for axis in x.axes) for x in self._tensors}
        tensors["example"] = torch.tensor([number for number, own in enumerate(self._chosen) for _ in own])
        tensors["position"] = torch.tensor([position for own in self._chosen for position in own])
        labelled = zip((self._binding.labels(x.ids, x.media) for x in self._prompts), self._chosen, strict=True)
        labels = {"token": [labels[position] for labels, own in labelled for position in own]}
        return ProbeResult(tensors, axes | {"example": ("token",), "position": ("token",)}, labels, metadata)


def collect(
    binding: Binding,
    prompts: Sequence[Encoded],
    wanted: Sequence[Site],
    positions: PositionsLike,
    edits: Edits,
    cancel: Cancel,
) -> ProbeResult:
    selector, shape = selection.selector(positions, "positions"), binding.shape
    chosen = [_positions(number, prompt, selector) for number, prompt in enumerate(prompts)]
    table = TokenTable(binding, prompts, wanted, chosen, gradients=False)
    edits = list(edits) if isinstance(edits, Iterator) else edits
    placed = [place_all(edits, shape, prompt, len(prompt.ids)) for prompt in prompts]

    def work(numbers: Sequence[int]) -> None:
        batch, own, edited = [prompts[n] for n in numbers], [chosen[n] for n in numbers], [placed[n] for n in numbers]
        for site, values in capture(binding, batch, wanted, positions=own, edits=edited, cancel=cancel).values.items():
            table.put(site, numbers, values)

    share = max(len(own) / len(prompt.ids) for own, prompt in zip(chosen, prompts, strict=True))
    extra = int(share * kept_bytes(binding, wanted, max(len(prompt.ids) for prompt in prompts)))
    by_length = sorted(range(len(prompts)), key=lambda number: len(prompts[number].ids))
    for _ in planning.in_batches(binding, by_length, prompts.__getitem__, work, extra=extra):
        pass
    return table.result(provenance(binding, "collect", prompts, placed[0]))


def _positions(number: int, prompt: Encoded, chosen: selection.Selector) -> list[int]:
    try:
        return selection.within(selection.resolve(chosen, len(prompt.ids), prompt.spans), len(prompt.ids))
    except ArgumentError as error:
        raise ArgumentError(f"Input {number}: {error}") from None


def cells_per_token(shape: ModelShape, wanted: Collection[Site], n_keys: int = 1) -> int:
    return sum(math.prod(n or 1 for n in shape.dims(x)) * (n_keys if x.kind in sites.SQUARE else 1) for x in wanted)


def kept_bytes(binding: Binding, wanted: Collection[Site], n_keys: int = 1) -> int:
    """For each token that a capture keeps: its values, and a copy in float32 to work on."""
    return (binding.dtype.itemsize + 4) * cells_per_token(binding.shape, wanted, n_keys)


def after_bos(binding: Binding, x: Any, bos: bool | None = None) -> Encoded:
    """`x` encoded so that no word is the attention sink: if a text would start with one, BOS goes before it.

    Token ids and images are taken as they are, and so is any input for which `bos` is given.
    """
    prompt, opening = encode(binding, x, bos), opening_id(binding)
    is_text = (isinstance(x, str | Prompt) or is_chat(x)) and prompt.media is None
    full = len(prompt.ids) == binding.shape.context_length
    if bos is not None or opening is None or not is_text or full or prompt.ids[0] in special_ids(binding):
        return prompt
    spans = {name: tuple(position + 1 for position in positions) for name, positions in prompt.spans.items()}
    return replace(prompt, ids=(opening, *prompt.ids), spans=spans, bos=True)


def ordinary(
    binding: Binding,
    prompts: Sequence[Encoded],
    sinks: Tensor | None = None,
    *,
    first: bool = False,
    special: bool = False,
    at: Collection[Site] = (),
) -> Tensor:
    """[row, pos], on the CPU: False for padding, and unless asked for, attention sinks and special tokens.

    Before the model has run there are no `sinks`, and only position 0 is known to be one.
    An image's positions are ordinary, whatever token stands in for them. An encoder-decoder has no sinks but special
    tokens, and there the positions at which the sites `at` are idle are left out.
    """
    if not binding.traits.reads_text or any(isinstance(site, sites.TowerSite) for site in at):
        return _patches([seen_at(binding, prompt, at) for prompt in prompts], first=first, special=special)
    left_out = set() if special else special_ids(binding)
    chosen = torch.zeros(len(prompts), max(len(prompt.ids) for prompt in prompts), dtype=torch.bool)
    for row, prompt in zip(chosen, prompts, strict=True):
        row[: len(prompt.ids)] = torch.tensor([token not in left_out for token in prompt.ids])
        if prompt.media is not None:
            row[list(prompt.media.layout.visual)] = True
    if binding.stacks is not None:
        return chosen & _working(binding.shape, prompts, at)
    chosen[:, 0] &= first
    return chosen if first or sinks is None else chosen & ~sinks


def seen_at(binding: Binding, prompt: Encoded, at: Collection[Site]) -> Encoded:
    """The prompt, or for sites of a vision tower its patches."""
    return as_patches(binding.shape, prompt) if any(isinstance(site, sites.TowerSite) for site in at) else prompt


def _patches(prompts: Sequence[Encoded], *, first: bool, special: bool) -> Tensor:
    """[row, pos]. Class tokens and registers are the special ones."""
    chosen = torch.zeros(len(prompts), max(len(prompt.ids) for prompt in prompts), dtype=torch.bool)
    for row, prompt in zip(chosen, prompts, strict=True):
        row[: len(prompt.ids)], row[0] = special, first
        row[list(prompt.media.layout.visual) if prompt.media else []] = True
    return chosen


def _working(shape: ModelShape, prompts: Sequence[Encoded], wanted: Collection[Site]) -> Tensor:
    """[row, pos]: where none of the sites is idle."""
    found = torch.ones(len(prompts), max(len(prompt.ids) for prompt in prompts), dtype=torch.bool)
    for row, prompt in zip(found, prompts, strict=True):
        for own in {shape.working(site, prompt.ids) for site in wanted}:
            row[: own.start] = row[own.stop :] = False
    if not found.any():
        raise ArgumentError(
            "Some of these sites work at the source's tokens and others at the decoder's. Choose one side."
        )
    return found


def special_ids(binding: Binding) -> set[int]:
    """BOS, EOS, padding, and the markers of a chat."""
    if binding not in _SPECIAL:  # some tokenizers take milliseconds to list them
        _SPECIAL[binding] = _find_special(binding)
    return _SPECIAL[binding]


def _find_special(binding: Binding) -> set[int]:
    if not binding.traits.reads_text:
        return set()
    if (tokenizer := binding.vocabulary.tokenizer) is None:
        return binding.stop_ids() | ({getattr(binding.config, "bos_token_id", -1)} - {-1, None})
    marked = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
    return marked | set(tokenizer.all_special_ids)


def width_of(shape: ModelShape, site: Site) -> int:
    if "key" in site.axes:
        raise SiteError(f"{site.name} has a value for each pair of tokens. Choose a site with a vector for each token.")
    return math.prod(n or 1 for n in shape.dims(site))
