"""Edits of attention before the softmax, so that each row still sums to one.

Knockout sets chosen query-key scores to −∞. Reweighting adds log(factor) to them. Temperature divides whole rows.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY
from functools import partial
from itertools import product
from typing import Annotated, Any, Literal

from pydantic import Field

from rikugan.core import positions as selection
from rikugan.core.call import Call, call
from rikugan.core.edit import Edit, Indices
from rikugan.core.errors import Advice, ArgumentError, RikuganWarning, finite_number, option_name
from rikugan.core.metrics import Answer
from rikugan.core.positions import PositionsLike, Selector
from rikugan.core.progress import Reporting
from rikugan.core.results.notices import CodedText
from rikugan.core.results.result import ProbeResult
from rikugan.engine.edits.placing import without_idle
from rikugan.engine.runner import Runner, Sites
from rikugan.engine.runs import Cancel, Edits
from rikugan.jobs.choosing import Cluster
from rikugan.methods.causal.inputs.examples import Metrics, gather
from rikugan.methods.causal.sweep.axes import LayerAxis, TokenAxis, chosen_units
from rikugan.methods.causal.sweep.grid import SweepKeywords, run_grid
from rikugan.methods.causal.sweep.trials import Cell, Grid, Trial
from rikugan.methods.layers import Layers, chosen_positions
from rikugan.methods.registry.catalog import register_method
from rikugan.methods.registry.options import InJson, MethodOptions, Placeholder, in_library
from rikugan.methods.registry.recording import records_call
from rikugan.methods.registry.shared import ALL, HeadsOption, JointOption, LayersOption, TokensOption, ToleranceOption
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.chat import TemplateOptions
from rikugan.model.inputs.prompts import Encoded, Input, encode
from rikugan.model.sites import Site
from rikugan.recording.recording import Recording

_OVER = ("layer", "head", "key")


class AttentionEdit:
    """Made by `knockout`, `reweight` and `temperature`. `run` sweeps it, and `edits` and `generate` apply it."""

    def __init__(
        self,
        prober: Runner,
        method: str,
        amount: float,
        keys: PositionsLike,
        queries: PositionsLike = None,
        layers: Layers = None,
        *,
        heads: Indices = None,
        over: str = "layer",
        joint: bool = False,
    ) -> None:
        """`queries` are by default the other tokens after the first key; for a temperature or an encoder, all."""
        self.prober, self.method, self.over, self.joint = prober, method, over, joint
        self.amount = finite_number(amount, "The factor" if method != "temperature" else "The temperature")
        if self.amount < 0 or (method == "temperature" and not self.amount):
            raise ArgumentError(f"{amount} is too small: a factor is at least 0, and a temperature above 0.")
        if over not in _OVER or (over, method) == ("key", "temperature"):
            raise ArgumentError(f"over is {over!r}, but it must be layer, head or, where there are keys, key.")
        if keys is None and method != "temperature" and over != "key":
            raise ArgumentError(
                "Say which tokens' attention to change with "
                + option_name("keys")
                + Advice(", or sweep over='key'.", page=", or set “over” to key.")
            )
        self.keys, self.queries = selection.selector(keys, "keys"), selection.selector(queries, "queries")
        self._causal = prober.binding.traits.generates
        self._mixing = [str(index) for index, block in enumerate(prober.binding.parts.blocks) if block.mixes_otherwise]
        self.layers = LayerAxis.of(prober.shape, sites.SCORES, layers)
        self._heads = chosen_units(prober.shape, self.layers, heads) if heads is not None or over == "head" else None

    def __getstate__(self) -> dict[str, Any]:
        """A sweep goes to a cluster without the prober, since each worker has its own model."""
        return {name: value for name, value in vars(self).items() if name != "prober"}

    def edits(self, x: Input, *, bos: bool | None = None) -> list[Edit]:
        """Change attention at all the chosen layers and heads at once.

        Args:
            x: Text, token ids, chat messages, an image or a `Prompt`.
            bos: True makes sure that each input starts with BOS, and False removes it. By default the tokenizer
                decides.

        Returns:
            Edits for `run` or `generate` on this input.

        Example:
            >>> p.run("The Eiffel Tower is in", p.causal.knockout([1, 2]).edits("The Eiffel Tower is in")).predictions()
        """
        return self._edits_for(encode(self.prober.binding, x, bos))

    def _edits_for(self, prompt: Encoded) -> list[Edit]:
        heads = None if self._heads is None else list(self._heads)
        for notice in self._leaks():
            warnings.warn(notice, RikuganWarning, stacklevel=3)
        edits = self._edits(self.layers.present.values(), heads, prompt, self._keys_in(prompt))
        return without_idle(edits, self.prober.shape, prompt) or edits  # which then say why they never fire

    def generate(
        self,
        x: Input,
        max_tokens: int = 40,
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
        layers: Iterable[int] | None = None,
        template_options: TemplateOptions | None = None,
        after: Recording | None = None,
        cancel: Cancel = None,
    ) -> Recording:
        """Continue a prompt with attention changed at all the chosen layers and heads at once.

        Args:
            x: Text, token ids, chat messages, an image or a `Prompt`.
            max_tokens: How many tokens to add at most.
            temperature: 0 takes the likeliest token. Above that, tokens are sampled.
            seed: For sampling.
            stop_at_eos: Whether to stop at the end of the text, or in a chat, of the turn.
            edits: Further edits, applied after these.
            top_k: Sample from only so many of the likeliest tokens.
            top_p: Sample from only the likeliest tokens that hold this share of the probability.
            stop_tokens: More tokens to stop at, as text or ids.
            bos: True makes sure that each input starts with BOS, and False removes it. By default the tokenizer
                decides.
            sites: What to record. By default the usual set.
            layers: Record only these layers.
            template_options: Variables for the chat template.
            after: An earlier recording, whose cache is reused as far as the tokens agree.
            cancel: A `threading.Event` that stops the work once it is set.

        Returns:
            A recording. Its `continuation` is the new text.

        Example:
            >>> p.attention.temperature(2.0).generate("The Eiffel Tower is in", max_tokens=3).continuation
        """
        own = self._edits_for(encode(self.prober.binding, x, bos, template_options))
        return self.prober.generate(
            x,
            max_tokens,
            temperature,
            seed,
            stop_at_eos,
            [*own, *([edits] if isinstance(edits, Edit) else edits or ())],
            top_k=top_k,
            top_p=top_p,
            stop_tokens=stop_tokens,
            bos=bos,
            sites=sites,
            layers=layers,
            template_options=template_options,
            after=after,
            cancel=cancel,
        )

    @records_call
    def run(
        self,
        x: Any,
        metric: Metrics = None,
        *,
        bos: bool | None = None,
        edits: Edits = None,
        tolerance: float | None = None,
        progress: Reporting = True,
        cancel: Cancel = None,
        cluster: Cluster = None,
    ) -> ProbeResult:
        """Change attention at each layer in turn, or at all with `joint`, and score the run.

        Args:
            x: Text, token ids, chat messages or a `Prompt`; an `rk.Pair`, of which the clean prompt is run; or a list
                of these.
            metric: Such as `rk.LogitDiff`, or a list with one for each input. By default a pair's own answers are
                scored.
            bos: True makes sure that each input starts with BOS, and False removes it. By default the tokenizer
                decides.
            edits: In force in the baseline and in every experiment.
            tolerance: A cell stops taking examples once its interval is within ± this, in the metric's units.
                `count` says how many it took. By default every cell takes all.
            progress: False hides the progress bar. A function gets each report instead.
            cancel: A `threading.Event` that stops the work once it is set.
            cluster: A Dask scheduler's address, or a client, whose workers do the work.

        Returns:
            `score` and `effect` [example, layer], and `mean_effect` [layer] with its interval. `over` "head" or "key"
            adds that axis.

        Example:
            >>> p.causal.knockout([1, 2]).run("The Eiffel Tower is in", rk.LogProb(" Paris"))["effect"]
        """
        options = SweepKeywords(edits=edits, tolerance=tolerance, progress=progress, cancel=cancel, cluster=cluster)
        binding = self.prober.binding
        examples = gather(binding, x, None, metric, bos=bos, notices=self._leaks() if self.joint else ())
        labels = {} if self.joint else {"layer": self.layers.labels}
        tokens = TokenAxis.by_position(binding, examples, self.keys) if self.over == "key" else None
        if tokens is not None:
            labels["key"] = tokens.labels
        elif self.over == "head" and self._heads:
            labels["head"] = list(self._heads.values())
        facts = {"site": sites.SCORES, "amount": self.amount, "keys": repr(self.keys), "queries": repr(self.queries)}
        facts |= {"joint": self.joint, "missing": self.layers.missing, "layers": [s.layer for s in self.layers.sites]}
        facts |= {} if tokens is None else tokens.facts("key")
        grid = Grid(self.method, labels, facts | {"units": self._heads and list(self._heads)})
        return run_grid(binding, examples, grid, lambda trials: trials.each(partial(self._cells, tokens)), **options)

    def _cells(self, tokens: TokenAxis | None, trial: Trial) -> Iterator[tuple[Cell, list[Edit]]]:
        prompt, present, heads = trial.example.base, self.layers.present, self._heads and list(self._heads)
        rows = [((), list(present.values()))] if self.joint else [((row,), [site]) for row, site in present.items()]
        columns: list[tuple[Cell, Any, Sequence[int] | None]] = [((), heads, self._keys_in(prompt))]
        if tokens is not None:
            unseen = self.queries is None and self._causal  # no later token sees the last
            last = len(prompt.ids) - unseen
            columns = [((n,), heads, at) for n, at in enumerate(tokens.positions[trial.number]) if at and at[0] < last]
        elif self.over == "head":
            columns = [((n,), [head], columns[0][2]) for n, head in enumerate(heads or ())]
        for (row, chosen), (column, own, keys) in product(rows, columns):
            if edits := without_idle(self._edits(chosen, own, prompt, keys), trial.binding.shape, prompt):
                yield (*row, *column), edits

    def _leaks(self) -> list[str]:
        """For all layers at once, which reads as cutting the keys off."""
        if self.method == "knockout" and self._mixing:
            text = f"Layers {', '.join(self._mixing)} add more than their attention, so the keys may get through them."
            return [CodedText("keys_leak", text)]
        if self.method != "knockout" or not self.layers.missing:
            return []
        text = f"Layers {', '.join(self.layers.missing)} have no scores to edit, so the keys get through them."
        return [CodedText("keys_leak", text)]

    def _keys_in(self, prompt: Encoded) -> list[int] | None:
        return None if self.keys is None else chosen_positions(self.keys, prompt)

    def _queries_in(self, prompt: Encoded, keys: Sequence[int] | None) -> list[Selector]:
        """Tokens between the keys count, such as those between an image's tiles, or they would pass the keys on."""
        if self.queries is not None or keys is None or not self._causal:
            return [self.queries]
        if selection.has_decoder(prompt.spans) and min(keys) < len(prompt.spans[selection.ENCODER]):
            return [None]  # the source is seen from both sides
        if max(keys) == len(prompt.ids) - 1:
            raise ArgumentError(
                "No token comes after the last key. Say whose attention to change with " + option_name("queries") + "."
            )
        between, later = tuple(sorted(set(range(min(keys), max(keys))) - set(keys))), slice(max(keys) + 1, None)
        return [between, later] if between else [later]

    def _edits(
        self, chosen: Iterable[Site], heads: Sequence[int] | None, prompt: Encoded, keys: Sequence[int] | None
    ) -> list[Edit]:
        def edit(site: Site, queries: Selector) -> Edit:
            if self.method == "temperature":
                return Edit.scale(site.name, 1 / self.amount, queries, heads=heads)
            if not self.amount:
                return Edit.set(site.name, -math.inf, queries, heads=heads, keys=keys)
            return Edit.add(site.name, math.log(self.amount), queries, heads=heads, keys=keys)

        return [edit(site, queries) for site, queries in product(chosen, self._queries_in(prompt, keys))]


_KeysOption = Annotated[
    TokensOption, Placeholder("each"), Field(description="The tokens attended to: positions, a span, or visual.")
]
_QueriesOption = Annotated[
    TokensOption, Placeholder("later"), Field(description="The tokens that attend. By default the later ones.")
]
_OverOption = Annotated[
    str,
    InJson(Literal["layer", "head", "key"]),
    Field(description="What each column is. A form or a command that names no keys takes each key in turn."),
]
_RETURNS = "`mean_effect` by layer, and perhaps by head or key, with its interval, and each example's `effect`."


class _EditOptions(MethodOptions):
    @classmethod
    def unavailable(cls, binding: Binding) -> str | None:
        layers = binding.shape.layers
        patterned = any(sites.PATTERN in layer.paths for layer in layers)
        return None if patterned else layers[0].missing.get(sites.PATTERN, "no layer has an attention pattern")

    def _configuring(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name, field in type(self).model_fields.items() if in_library(field)}

    def configuring_call(self, path: str) -> Call:
        options = dict(vars(self))
        each_key = "keys" in options and options["keys"] is None and options["over"] == "layer"
        return call(f"p.{path}", **self._given() | ({"over": "key"} if each_key else {}))


@register_method(
    "knockout",
    title="Attention knockout",
    question="Where does the model need to look at these tokens?",
    returns=_RETURNS,
    group="Causal",
    path="causal.knockout",
)
class KnockoutOptions(_EditOptions):
    """Stop some tokens from attending to others.

    Example:
        >>> p.causal.knockout(keys=[1, 2]).run("The Eiffel Tower is in", rk.LogProb(" Paris"))["effect"]
    """

    keys: _KeysOption = None
    queries: _QueriesOption = None
    layers: LayersOption = None
    _: KW_ONLY
    over: _OverOption = "layer"
    heads: HeadsOption = None
    joint: JointOption = False
    tolerance: ToleranceOption = None

    def build(self, p: Runner) -> AttentionEdit:
        return AttentionEdit(p, "knockout", 0.0, **self._configuring())


@register_method(
    "reweight",
    title="Reweight attention",
    question="What if these tokens got more attention, or less?",
    returns=_RETURNS,
    group="Attention",
    path="attention.reweight",
)
class ReweightOptions(_EditOptions):
    """Multiply the weight of some keys, and renormalise.

    Example:
        >>> p.attention.reweight(4, keys=[1, 2]).run("The Eiffel Tower is in", rk.LogProb(" Paris"))["effect"]
    """

    factor: float = Field(examples=[4.0])
    """On their weight."""
    keys: _KeysOption = None
    queries: _QueriesOption = None
    layers: LayersOption = None
    _: KW_ONLY
    over: _OverOption = "layer"
    heads: HeadsOption = None
    joint: JointOption = False
    tolerance: ToleranceOption = None

    def build(self, p: Runner) -> AttentionEdit:
        options = self._configuring()
        return AttentionEdit(p, "reweight", options.pop("factor"), **options)


@register_method(
    "temperature",
    title="Attention temperature",
    question="What if attention were flatter, or sharper?",
    returns="`mean_effect` by layer, and perhaps by head, with its interval, and each example's `effect`.",
    group="Attention",
    path="attention.temperature",
)
class TemperatureOptions(_EditOptions):
    """Divide attention scores by a temperature.

    Example:
        >>> p.attention.temperature(2.0).run("The Eiffel Tower is in", rk.LogProb(" Paris"))["effect"]
    """

    temperature: float = Field(examples=[2.0])
    """Above 1 flattens attention, and below 1 sharpens it."""
    queries: Annotated[TokensOption, ALL] = None
    """The tokens that attend. By default all."""
    layers: LayersOption = None
    _: KW_ONLY
    over: Annotated[str, InJson(Literal["layer", "head"])] = "layer"
    """What each column is."""
    heads: HeadsOption = None
    joint: JointOption = False
    tolerance: ToleranceOption = None

    def build(self, p: Runner) -> AttentionEdit:
        options = self._configuring()
        return AttentionEdit(p, "temperature", options.pop("temperature"), None, **options)
