"""A recording: every position that a model was fed, stored once. Frame t is a view of a prefix."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from itertools import chain, pairwise

import torch
from torch import Tensor

from rikugan.core import positions as selection
from rikugan.core.edit import Edit, Indices
from rikugan.core.errors import (
    Advice,
    ArgumentError,
    DetachedError,
    OtherModelError,
    Remedy,
    RikuganError,
    SiteError,
    UnsupportedModelError,
    index_in,
    whole_number,
)
from rikugan.core.files import PathLike, size_text
from rikugan.core.memory import require_memory, rows_at_once, slices
from rikugan.core.positions import PositionsLike
from rikugan.model import sites
from rikugan.model.attention import widened
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.labels import Vocabulary
from rikugan.model.inputs.media import TokenLayout
from rikugan.model.shape import ModelShape
from rikugan.model.sites import Site
from rikugan.recording import fileformat, saving, summary
from rikugan.recording.lean.completing import Completion
from rikugan.recording.lean.listener import RECOMPUTED
from rikugan.recording.reader import Reader, maker_of
from rikugan.recording.recipe import Recipe, StopReason
from rikugan.recording.saving import SavePlan
from rikugan.recording.segment import Segment, prefix, storages
from rikugan.recording.source import Needs, Source
from rikugan.recording.summary import TOP, Prediction, Summary

_LONGEST_GAP = 32


class Recording:
    """Made by `run`, `generate`, `branch` and `Recording.load`. Tensors come out as float32 copies on the CPU."""

    def __init__(
        self,
        shape: ModelShape,
        recipe: Recipe,
        segments: Sequence[Segment],
        binding: Binding | None,
        known: Summary | None = None,
        last_logits: Tensor | None = None,
    ) -> None:
        self.shape = shape
        self.recipe = recipe
        self.segments = tuple(segments)
        self.source = None if binding is None else Source(binding, confirmed=binding.watch.private)
        self._summary = known or Summary()
        self._last_logits = last_logits

    # Tokens and frames

    @property
    def token_ids(self) -> list[int]:
        """Prompt and continuation. The last sampled token has no column, since it was never fed."""
        return list(self.recipe.token_ids)

    @property
    def tokens(self) -> list[str]:
        """A display label for each of `token_ids`."""
        if self._summary.tokens is None:
            self._summary.tokens = self._bound("labels").labels(self.recipe.token_ids, self.recipe.media)
        return list(self._summary.tokens)

    @property
    def text(self) -> str:
        """Prompt and continuation."""
        if self._summary.text is None:
            visual = set(self.layout.visual)  # a run of image tokens reads as one
            ids = [token for at, token in enumerate(self.recipe.token_ids) if not {at, at - 1} <= visual]
            self._summary.text = self.vocabulary.text(ids)
        return self._summary.text

    @property
    def continuation(self) -> str:
        """Only what the model added."""
        if self._summary.continuation is None:
            added = self.recipe.token_ids[self.prompt_length :]
            self._summary.continuation = self.vocabulary.text(added, continues=True)
        return self._summary.continuation

    @property
    def vocabulary(self) -> Vocabulary:
        return self._bound("text").vocabulary

    @property
    def layout(self) -> TokenLayout:
        """Which positions are an image's, and the pixels behind each."""
        return TokenLayout(()) if self.recipe.media is None else self.recipe.media.layout

    @property
    def prompt_length(self) -> int:
        """How many of the tokens were given. The model wrote the rest."""
        return self.recipe.prompt_length

    @property
    def n_positions(self) -> int:
        """How many positions were fed to the model."""
        return self.recipe.n_positions

    @property
    def n_frames(self) -> int:
        """One for the prompt, and one for each token that was fed after it."""
        return self.n_positions - self.prompt_length + 1

    @property
    def edits(self) -> list[Edit]:
        """Those in force, with absolute positions."""
        return list(self.recipe.edits)

    @property
    def repeatable(self) -> bool:
        """False if an edit was a Python function, which a saved recipe can't hold."""
        return all(edit.repeatable for edit in self.recipe.edits)

    @property
    def stop_reason(self) -> StopReason | None:
        """Why a generation ended. None for a run, and while it goes on."""
        return self.recipe.stop_reason

    def frame_position(self, frame: int) -> int:
        """Find the last position of a frame.

        Args:
            frame: 0 is the end of the prompt. Negative ones count from the last.

        Returns:
            The position.

        Example:
            >>> rec.predictions(rec.frame_position(0))
        """
        return self.prompt_length - 1 + index_in(frame, self.n_frames, "frame", negative=True)

    def frame(self, frame: int) -> Recording:
        """Go back to an earlier moment of a generation.

        Args:
            frame: 0 is the end of the prompt. Negative ones count from the last.

        Returns:
            The recording as it stood then, sharing memory with this one.

        Example:
            >>> p.generate("The Eiffel Tower is in", 5).frame(2).text
        """
        stop = self.frame_position(frame) + 1
        if stop == self.n_positions:
            return self
        recipe = replace(
            self.recipe,
            token_ids=self.recipe.token_ids[: stop + 1],
            passes=self.recipe.passes_to(stop),
            stop_reason=None,
        )
        whole = self._summary
        head_norms = {site: norms[:stop] for site, norms in whole.head_norms.copy().items()}
        known = Summary(dict(whole.predictions), whole.neuron_norms, head_norms)
        if self.source is None:
            known.tokens = self.tokens[: stop + 1]
            known.text, known.continuation = "".join(known.tokens), "".join(known.tokens[self.prompt_length :])
        earlier = Recording(self.shape, recipe, prefix(self.segments, stop), None, known)
        earlier.source = copy(self.source)
        return earlier

    # Sites

    def __getitem__(self, name: str) -> Tensor:
        """A site over every position fed to the model."""
        return self.read(name)

    def read(self, name: str, positions: PositionsLike = None, *, heads: Indices = None) -> Tensor:
        """Read part of a site. Only that part is computed; `rec[name]` reads all of it.

        Args:
            name: The site's full name.
            positions: An index, a list, a slice, a span's name, "text", "visual" or "last". None is all. Negative ones
                count from the last position fed. On a pattern they are the queries.
            heads: Which heads, at a site that has them. By default all.

        Returns:
            A float32 copy on the CPU, with all of the site's axes, such as [pos, d_model], [pos, head, d_head] or
            [head, query, key].

        Raises:
            SiteError: The model has no such site, or it wasn't recorded.

        Example:
            >>> rec.read("blocks.5.attn.hook_pattern", [-1], heads=[1])
        """
        site = self.shape.site(name)
        rows = self.positions(positions)
        chosen = None if heads is None else self._heads(site, heads)
        if site.kind in sites.SQUARE:
            return self.reader.rows(site, rows, chosen)
        reader, runs = self.reader, _runs(rows)
        pieces = [widened(reader.read(site, run.start, run.stop, chosen)) for run in runs]
        if len(runs) == 1 and rows == list(runs[0]):
            return pieces[0]
        places = {position: place for place, position in enumerate(chain.from_iterable(runs))}
        return torch.cat(pieces)[[places[position] for position in rows]]

    @property
    def sites(self) -> list[str]:
        """The names that can be read now, in forward order."""
        return [site.name for site in self.shape.sites if self.reader.holds(site, with_weights=self.attached)]

    def __contains__(self, name: object) -> bool:
        site = sites.split(name) if isinstance(name, str) else None
        return site is not None and site in self.shape.sites and self.reader.holds(site, with_weights=self.attached)

    def __iter__(self) -> Iterator[str]:
        return iter(self.sites)

    def hf_path(self, name: str) -> str:
        """Find the Hugging Face module at which a site is read.

        Args:
            name: The site's full name.

        Returns:
            The module's dotted path.

        Example:
            >>> rec.hf_path("blocks.5.attn.hook_z")
        """
        return self.shape.sites[self.shape.site(name)]

    @property
    def reader(self) -> Reader:
        def binding(site: Site) -> Binding:
            if site.kind in RECOMPUTED:
                return self._tie(f"{site.name}, which a lean recording computes again").block_for(self, site)
            return self.binding(site.name, lambda parts: [maker_of(site, parts)])

        for file in {segment.file for segment in self.segments if segment.file is not None}:
            file.require_unchanged()
        return Reader(self.shape, self.segments, self.recipe.token_ids, binding, self.recipe.media)

    @property
    def lean(self) -> bool:
        """Whether it holds only the stream and the cache, and computes the other sites again as they are read."""
        return any(segment.lean is not None for segment in self.segments)

    # What needs weights

    def logits(self, position: PositionsLike = None) -> Tensor:
        """Compute the model's logits over the whole vocabulary.

        A classifier has one row of class logits, read at its class token, whichever position is asked for.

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
        binding, rows = self._bound("logits"), self.positions(position)
        single = position is not None and hasattr(position, "__index__") and getattr(position, "ndim", 0) == 0
        if binding.classifies:
            classes = widened(self._unembedded(self.reader.read(Site(None, sites.FINAL_NORM), 0, 1)))
            return classes[0] if single or position is None else classes.repeat(len(rows), 1)
        if rows == [self.n_positions - 1] and self._last_logits is not None:
            found = self._last_logits[None].clone()
        else:
            require_memory(len(rows) * self.shape.vocab_size * 8, "These logits", "Ask for fewer positions at a time.")
            normalized = self.reader.read(Site(None, sites.FINAL_NORM), min(rows), max(rows) + 1)
            found = self._unembedded(normalized[torch.tensor(rows) - min(rows)])
        return widened(found[0] if single else found)

    def _unembedded(self, normalized: Tensor) -> Tensor:
        return self.binding("logits", lambda parts: [parts.unembed]).unembed(normalized)

    def known_logits(self, position: int) -> tuple[Tensor, Tensor] | None:
        """The ids and values of the logits at a position that are held, and so need no model."""
        if position == self.n_positions - 1 and self._last_logits is not None:
            return torch.arange(len(self._last_logits)), self._last_logits
        top = self._summary.predictions.get(position)
        return None if top is None else (torch.tensor([p.id for p in top]), torch.tensor([p.logit for p in top]))

    def predictions(self, position: int = -1, k: int = 5) -> list[Prediction]:
        """List the likeliest tokens to follow a position.

        Args:
            position: Negative ones count from the last that was fed.
            k: How many. Up to 20 need no model.

        Returns:
            Each one's `id`, `token`, `prob` and `logit`, the likeliest first.

        Example:
            >>> [(each.token, each.prob) for each in rec.predictions(k=3)]
        """
        position = index_in(position, self.n_positions, "position", negative=True)
        if whole_number(k, "k") < 1:
            raise ArgumentError(f"k is {k}, but it must be at least 1.")
        if k > TOP:
            return self._likeliest(self._bound(f"more than {TOP} predictions"), [position], k)[0]
        self.predict(range(position, position + 1))
        return self._summary.predictions[position][:k]

    def predict(self, positions: range) -> None:
        """Work out the predictions of many positions together, which is faster than one by one."""
        missing = [position for position in positions if position not in self._summary.predictions]
        if not missing:
            return
        binding = self._bound("predictions")
        step = 1 if len(missing) == 1 else rows_at_once(self.shape.vocab_size, binding.layer_device(-1))
        for rows in slices(missing, step):
            self._summary.predictions.update(zip(rows, self._likeliest(binding, rows, TOP), strict=True))

    def _likeliest(self, binding: Binding, rows: list[int], k: int) -> list[list[Prediction]]:
        """Logits that aren't at hand never leave the model's device."""
        if binding.classifies or (rows == [self.n_positions - 1] and self._last_logits is not None):
            return summary.top_predictions(binding, self.logits(rows), k)
        normalized = self.reader.read(Site(None, sites.FINAL_NORM), rows[0], rows[-1] + 1)
        chosen = normalized[torch.tensor(rows) - rows[0]].to(binding.layer_device(-1))
        return summary.top_predictions(binding, widened(self._unembedded(chosen)), k)

    def remembered(self, key: Hashable, positions: range, compute: Callable[[range], Tensor]) -> Tensor:
        """A view's values [pos, ...], kept for a while. As a generation grows, only new positions are computed."""
        return summary.extended(self._summary.recent, key, positions, compute)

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

    # The model, memory and files

    @property
    def attached(self) -> bool:
        return self.source is not None

    def binding(self, needed_for: str, needs: Needs | None = None) -> Binding:
        """The model, to compute with. It is refused if it has changed, or with `needs`, if those parts have."""
        return self._tie(needed_for).weights_for(self, needed_for, needs)

    def _bound(self, needed_for: str) -> Binding:
        """The model, for what doesn't depend on its weights."""
        return self._tie(needed_for).binding

    def _tie(self, needed_for: str) -> Source:
        if (source := self.source) is None:
            raise DetachedError(
                f"This recording has no model, and so can't give {needed_for}. "
                f"Load {self.shape.name}"
                + Advice(" and call p.attach(rec)", remedy=Remedy("load_model", self.shape.name))
                + "."
            )
        return source

    def settled_shape(self) -> ModelShape:
        """`shape`, once it is sure to name the model that made the recording."""
        if self.source is not None:
            self.source.settle(self)
        return self.shape

    def attach_to(self, binding: Binding) -> None:
        """The caller has made sure that this is its model."""
        if self.source is None or self.source.binding is not binding:
            self.shape, self.source = binding.shape, Source(binding, confirmed=False)

    def detach(self, *, lean: bool | None = None) -> Recording:
        """Let go of the model, first keeping what is needed to view the recording without it.

        Args:
            lean: Whether a lean recording stays so. By default its other sites are computed: into memory, or if they
                don't fit, into a temporary file of up to 4 GB. Beyond that it stays lean, with a warning.

        Returns:
            The same recording.

        Example:
            >>> kept = p.run("The Eiffel Tower is in").detach()
        """
        if self.lean and self.attached:
            self.segments = saving.for_detaching(self, lean)
        self._complete_summary(with_outputs=not self.lean)
        self.source = self._last_logits = None
        return self

    @property
    def nbytes(self) -> int:
        """The memory that its tensors keep alive, including any shared with a parent or a branch."""
        return sum(self.storages().values())

    def storages(self) -> dict[int, int]:
        known = self._summary
        extras = [*known.neuron_norms.values(), *known.head_norms.values()]
        extras += [] if self._last_logits is None else [self._last_logits]
        extras += [] if self.recipe.media is None else self.recipe.media.inputs.values()
        extras += [each.value for part in self.segments for each in part.rewrites if each.value is not None]
        held = (segment for segment in self.segments if segment.file is None)
        return storages([*extras, *(column for segment in held for column in segment.columns.values())])

    def save_plan(self, *, lean: bool | None = None) -> SavePlan:
        """Find out what `save` would write.

        Args:
            lean: As for `save`.

        Returns:
            A `SavePlan`, with `n_bytes`, `whole_bytes` and `opens_whole`. It prints as a sentence.

        Example:
            >>> rec.save_plan().opens_whole
        """
        return saving.plan([self], lean)

    def save(self, path: PathLike, *, lean: bool | None = None) -> SavePlan:
        """Write the recording to one file, which can be viewed without the model.

        Args:
            path: By custom, with the suffix .rikugan.
            lean: Whether a lean recording is written as it is, so that its attention and neurons need the model. By
                default it is written whole, up to 4 GB; beyond that it is written lean, after a warning.

        Returns:
            What the file holds.

        Raises:
            FileError: It can't be written, or another kind of file is there.

        Example:
            >>> rec.save("mine.rikugan")
        """
        plan = saving.announced(saving.plan([self], lean, path))
        self._complete_summary(with_outputs=plan.opens_whole)
        lean, reader = self.lean, self.reader  # once, since another thread may detach the recording
        completion = Completion(reader, self.recipe.edits) if lean and plan.opens_whole else None
        fileformat.write(path, self.shape, self.recipe, reader.segments, self._summary, self.n_positions, completion)
        return plan

    @classmethod
    def load(cls, path: PathLike) -> Recording:
        """Read a recording that `save` wrote.

        Args:
            path: The file.

        Returns:
            The recording, with no model. `p.attach(rec)` gives it one. A large file is read as it is used.

        Raises:
            FileError: The file is missing, damaged or of another kind.

        Example:
            >>> rk.Recording.load("a.rikugan").tokens
        """
        shape, recipe, segments, known = fileformat.read(path)
        return cls(shape, recipe, segments, None, known)

    def to_html(self, path: PathLike, *, max_mb: float = 15) -> list[str]:
        """Write a replay: one file that opens in a browser, with no server or network.

        Args:
            path: The file to write.
            max_mb: Its largest size. Detail is left out to stay within it.

        Returns:
            What was left out, in words.

        Example:
            >>> rec.to_html("replay.html")  # doctest: +SKIP
        """
        from rikugan.views.html import write_file

        return write_file(self, path, max_mb)

    def _repr_html_(self) -> str | None:
        """In a notebook, the replay itself. None leaves the plain description, where it would be too large."""
        from rikugan.views.html import notebook_frame

        try:
            return notebook_frame(self)
        except RikuganError:
            return None

    def __repr__(self) -> str:
        return (
            f"<Recording of {self.shape.name}: {len(self.recipe.token_ids)} tokens, {self.n_frames} frames, "
            f"{len(self.recipe.edits)} edits, {size_text(self.nbytes)}{', lean' if self.lean else ''}>"
        )

    def _complete_summary(self, *, with_outputs: bool) -> None:
        """`with_outputs` takes in what each head wrote, for which a lean recording runs every block again."""
        if self.source is None:
            return
        self.source.settle(self)
        _ = self.tokens, self.text, self.continuation
        for positions in (range(self.n_positions), range(self.n_positions)[-1:]):
            with suppress(OtherModelError):  # the rest is still worth keeping
                self.predict(positions)
        for layer in range(self.shape.n_layers):
            for keep in (self.neuron_norms, self.value_norms, *[self.head_norms] * with_outputs):
                with suppress(SiteError, UnsupportedModelError, OtherModelError):  # views say why it is missing
                    keep(layer)

    def positions(self, positions: PositionsLike) -> list[int]:
        """List the positions that a selection stands for.

        Args:
            positions: An index, a list, a slice, a span's name, "text", "visual" or "last". None is all. Negative ones
                count from the last position fed.

        Returns:
            The positions, counted from 0.

        Example:
            >>> rec.positions("last")
        """
        chosen = selection.selector(positions, "positions")
        return selection.within(selection.resolve(chosen, self.n_positions, self.recipe.spans), self.n_positions)

    def _heads(self, site: Site, heads: Indices) -> list[int]:
        if "head" not in site.axes:
            raise ArgumentError(f"{site.name} has no head axis: its axes are {', '.join(site.axes)}.")
        n_heads = self.shape.dims(site)[site.axes.index("head")] or 0
        return [index_in(head, n_heads, "head") for head in selection.indices(heads, "heads")]


def _runs(positions: Sequence[int]) -> list[range]:
    """Stretches that hold the positions, so that what lies far from all of them is neither copied nor computed."""
    ordered = sorted(positions)
    gaps = [(before + 1, after) for before, after in pairwise(ordered) if after - before > _LONGEST_GAP]
    edges = [ordered[0], *chain.from_iterable(gaps), ordered[-1] + 1]
    return list(map(range, edges[::2], edges[1::2]))
