"""Some sites of a batch of inputs, from a pass that ends where the last of them is reached. Nothing else is kept."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from rikugan.core.errors import ArgumentError, SiteError, UnsupportedModelError
from rikugan.engine import sinks
from rikugan.engine.forward import Pass, Row
from rikugan.engine.runs import Cancel
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.chat import is_chat
from rikugan.model.inputs.media import Media
from rikugan.model.inputs.prompts import Encoded, Prompt, encode, opening_id
from rikugan.model.shape import ModelShape
from rikugan.model.sites import Site

Window = Sequence[int] | Encoded
_TOKENS_AT_ONCE = {"cpu": 1024, "cuda": 16_384, "mps": 4096}
_SPECIAL: WeakKeyDictionary[Binding, set[int]] = WeakKeyDictionary()


class _Reached(BaseException):
    """Ends the pass. No `except Exception` in a model's code can swallow it."""


class _Harvest(Pass):
    def __init__(
        self, binding: Binding, rows: Sequence[Row], wanted: Collection[Site], watched: Collection[Site], cancel: Cancel
    ) -> None:
        super().__init__(binding, rows, {*wanted, *watched}, cancel=cancel)
        self._whole, self._watched, self._waiting = wanted, watched, {*wanted, *watched}
        self.found: dict[Site, Tensor] = {}
        self.lengths: list[Tensor] = []
        """[row, pos] for each watched stream."""

    def _store(self, site: Site, value: Tensor) -> None:
        self._waiting.discard(site)
        if site in self._watched:
            self.lengths.append(sinks.lengths_of(value))
        if site in self._whole:
            self.found[site] = (value.clone() if self._binding.overwrites and self._waiting else value).flatten(2)
        if not self._waiting:
            raise _Reached


class Captured(NamedTuple):
    values: dict[Site, Tensor]
    """Each site as [row, pos, width], heads side by side, in the model's precision and on its layer's device."""
    sinks: Tensor
    """[row, pos], on the CPU: the attention sinks. With an image, whose tokens may be long, only the first."""


def capture_sites(
    binding: Binding,
    batch: Sequence[Window],
    wanted: Collection[Site],
    cancel: Cancel = None,
    *,
    watch: Collection[Site] | None = None,
) -> Captured:
    """`batch` is one of `batches`. Shorter rows are padded on the right, and `ordinary` tells which cells to use.

    `watch` are the streams in which to look for sinks: by default those around the wanted sites.
    """
    for site in wanted:
        width_of(binding.shape, site)
    prompts = [_encoded(window) for window in batch]
    if not prompts or not all(_share_a_pass(binding, prompts[0], other) for other in prompts[1:]):
        raise ArgumentError("These inputs can't share one pass. Cut them with `batches`.")
    media = prompts[0].media
    if media is not None and len(prompts) > 1:
        pixels = torch.cat([prompt.media.inputs["pixel_values"] for prompt in prompts if prompt.media])
        media = Media({"pixel_values": pixels}, media.layout)
    watched = () if media is not None else sinks.streams_around(wanted) if watch is None else watch
    forward = _Harvest(binding, [Row(prompt.ids, (), media) for prompt in prompts], wanted, watched, cancel)
    with suppress(_Reached):
        forward.run()
    for site in (site for site in wanted if site not in forward.found):
        raise UnsupportedModelError(f"{binding.shape.name} never computed {site.name} for this input.")
    lengths = [each.cpu() for each in forward.lengths]
    found = torch.zeros(len(prompts), max(len(prompt.ids) for prompt in prompts), dtype=torch.bool)
    for row, length in enumerate(len(prompt.ids) for prompt in prompts):
        found[row, :length] = sinks.find_sinks(length, (each[row, :length] for each in lengths))
    return Captured(forward.found, found)


def batches(binding: Binding, windows: Iterable[Window], tokens: int | None = None) -> Iterator[list[Encoded]]:
    """Consecutive inputs that can share a pass of at most so many tokens, padding included."""
    most = tokens or _TOKENS_AT_ONCE.get(binding.device.type, 1024)
    batch: list[Encoded] = []
    longest = 0
    for prompt in map(_encoded, windows):
        longest = max(longest, len(prompt.ids))
        if batch and ((len(batch) + 1) * longest > most or not _share_a_pass(binding, batch[0], prompt)):
            yield batch
            batch, longest = [], len(prompt.ids)
        batch.append(prompt)
    if batch:
        yield batch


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
    batch: Sequence[Window],
    sinks: Tensor | None = None,
    *,
    first: bool = False,
    special: bool = False,
) -> Tensor:
    """[row, pos], on the CPU: False for padding, and unless asked for, attention sinks and special tokens.

    Before the model has run there are no `sinks`, and only position 0 is known to be one.
    An image's positions are ordinary, whatever token stands in for them.
    """
    prompts = [_encoded(window) for window in batch]
    left_out = set() if special else special_ids(binding)
    chosen = torch.zeros(len(prompts), max(len(prompt.ids) for prompt in prompts), dtype=torch.bool)
    for row, prompt in zip(chosen, prompts, strict=True):
        row[: len(prompt.ids)] = torch.tensor([token not in left_out for token in prompt.ids])
        if prompt.media is not None:
            row[list(prompt.media.layout.visual)] = True
    chosen[:, 0] &= first
    return chosen if first or sinks is None else chosen & ~sinks


def special_ids(binding: Binding) -> set[int]:
    """BOS, EOS, padding, and the markers of a chat."""
    if binding not in _SPECIAL:  # some tokenizers take milliseconds to list them
        _SPECIAL[binding] = _find_special(binding)
    return _SPECIAL[binding]


def _find_special(binding: Binding) -> set[int]:
    if binding.classifies:
        return set()
    if (tokenizer := binding.vocabulary.tokenizer) is None:
        return binding.stop_ids() | ({getattr(binding.config, "bos_token_id", -1)} - {-1, None})
    marked = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
    return marked | set(tokenizer.all_special_ids)


def width_of(shape: ModelShape, site: Site) -> int:
    if site.kind in sites.SQUARE:
        raise SiteError(f"{site.name} has a value for each pair of tokens. Choose a site with a vector for each token.")
    return math.prod(n or 1 for n in shape.dims(site))


def _encoded(window: Window) -> Encoded:
    return window if isinstance(window, Encoded) else Encoded(tuple(window))


def _share_a_pass(binding: Binding, one: Encoded, other: Encoded) -> bool:
    if one.media is None and other.media is None:
        return binding.stable_length(len(one.ids)) == binding.stable_length(len(other.ids))
    if not binding.classifies or one.media is None or other.media is None:
        return False
    ours, theirs = one.media.inputs, other.media.inputs
    return {*ours, *theirs} == {"pixel_values"} and ours["pixel_values"].shape == theirs["pixel_values"].shape
