"""The self-check's tests of a vision tower. Each yields (where, found, expected), as those of the suite do."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

import torch
from PIL import ImageDraw
from torch import Tensor

from rikugan.core.edit import Edit
from rikugan.engine import runs
from rikugan.engine.tower import reading
from rikugan.model import sites
from rikugan.model.attention import widened
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.images import sample_image
from rikugan.model.inputs.prompts import Encoded, Prompt, encode
from rikugan.model.sites import Site, TowerSite

_Comparisons = Iterator[tuple[str, Tensor, Tensor]]
_QUERIES = 16
_MARKS = ((44, 13), (73, 55))
"""Pixels of the sample image: inside any central crop, and on no line of symmetry."""


class TowerTests:
    """Of the first and the last block that the language model reads."""

    def __init__(self, binding: Binding, prompt: Encoded) -> None:
        self._binding, self._prompt, self._tower = binding, prompt, binding.shape.tower
        read = [layer for layer, shape in enumerate(self._tower.layers) if shape.paths]
        self._layers = sorted({*read[:1], *read[-1:]})
        self._sites = [TowerSite.of(site) for site in self._tower.sites if site.layer in self._layers]

    @cached_property
    def _seen(self) -> dict[Site, Tensor]:
        wanted = [site for site in self._sites if site.inner.kind not in sites.SQUARE]
        return {site.inner: widened(x).cpu() for site, x in reading.read(self._binding, self._prompt, wanted).items()}

    def parts_sum(self) -> _Comparisons:
        for layer in self._layers:
            pre, mid, post = (
                self._seen[Site(layer, kind)] for kind in (sites.RESID_PRE, sites.RESID_MID, sites.RESID_POST)
            )
            yield f"layer {layer}, after attention", pre + self._seen[Site(layer, sites.ATTN_OUT)], mid
            yield f"layer {layer}", mid + self._seen[Site(layer, sites.MLP_OUT)], post

    def pattern_times_v(self) -> _Comparisons:
        patches = self._binding.shape.patches(self._prompt.media).layout.visual
        rows = patches[:: max(1, len(patches) // _QUERIES)]
        wanted = [site for site in self._sites if site.inner.kind == sites.PATTERN]
        for site, pattern in reading.read(self._binding, self._prompt, wanted, rows=rows).items():
            values, z = (self._seen[site.inner.sibling(kind)].transpose(0, 1) for kind in (sites.V, sites.Z))
            found = pattern @ values.repeat_interleave(len(pattern) // len(values), 0)
            yield f"layer {site.inner.layer}", found.transpose(0, 1), z[:, list(rows)].transpose(0, 1)

    def edits_reach_the_text(self) -> _Comparisons:
        """Skipping a block is the same as handing its input on, and both change what the language model is given."""
        entering = Site(0, sites.RESID_PRE).name
        for layer in self._layers[-1:]:
            handed_on = Edit.set(
                TowerSite.of(Site(layer, sites.RESID_POST)).name, self._seen[Site(layer, sites.RESID_PRE)]
            )
            plain, skipped, passed = (
                runs.run(self._binding, self._prompt, edits, (entering,)).read(entering, "visual")
                for edits in ([], [Edit(f"{sites.TOWER}blocks.{layer}", "skip")], [handed_on])
            )
            yield f"layer {layer}", skipped, passed
            yield (
                f"skipping layer {layer} changed nothing",
                torch.ones(1, 1) * plain.equal(skipped) + 1,
                torch.ones(1, 1),
            )

    def boxes_hold_the_pixels(self) -> _Comparisons:
        """A dot moves no patch further than one that claims it."""
        for x, y in _MARKS if self._layers else ():
            first, image = TowerSite.of(Site(0, sites.RESID_PRE)), sample_image()
            ImageDraw.Draw(image).rectangle((x - 1, y - 1, x + 1, y + 1), fill="black")
            marked = encode(self._binding, Prompt("a", image, tiles=False))
            moved = widened(reading.read(self._binding, marked, [first])[first]).cpu() - self._seen[first.inner]
            box = self._binding.shape.patches(marked.media).layout.box(int(moved.norm(dim=1).argmax()))
            inside = box is not None and box[0] - 2 <= x <= box[2] + 2 and box[1] - 2 <= y <= box[3] + 2
            yield f"at {x}, {y}", torch.ones(1, 1) * inside, torch.ones(1, 1)
