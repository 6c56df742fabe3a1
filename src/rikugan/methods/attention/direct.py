"""Direct logit attribution: what each part adds to a logit by writing to the stream, with no later layer in between.

With the final norm frozen at its observed scale, the logit is a bias plus d · stream, and the stream is a sum of parts.
A post-norm is frozen likewise, so a head gives (z W_O) · d′ and a neuron a (W_out d′). One batched forward pass.

A part can move every logit alike, which changes no probability. So by default d is a token's direction less the mean of
all tokens'.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rikugan.core.errors import Advice, ArgumentError, NumericalError, UnsupportedModelError
from rikugan.core.intervals import ratio_of_means, significant
from rikugan.core.metrics import Logit, Term
from rikugan.core.progress import Progress, Reporting, reporting
from rikugan.core.results.notices import CodedText
from rikugan.core.results.result import ProbeResult
from rikugan.engine.capture import collect
from rikugan.engine.runner import Runner
from rikugan.engine.runs import Cancel
from rikugan.methods.attention.base import (
    Finding,
    Named,
    Question,
    ScoredReading,
    lacking,
    metric_facts,
    padded_stack,
    settled,
)
from rikugan.methods.registry.catalog import register_method
from rikugan.methods.registry.options import MethodOptions
from rikugan.model import sites, weights
from rikugan.model.binding.binding import Binding
from rikugan.model.norms import freeze
from rikugan.model.sites import Site
from rikugan.model.specs.parts import Part

_EXAMPLES_AT_ONCE = 64
_ROWS_AT_ONCE = 4096
_ROUNDINGS = 16
_SLACK = 1e-4
"""Of the parts' total size; in half precision, a few roundings."""


class _Sublayer(NamedTuple):
    name: str
    unit: str
    output: str
    units: str


_ATTENTION = _Sublayer("attention", "head", sites.ATTN_OUT, sites.Z)
_MLP = _Sublayer("mlp", "neuron", sites.MLP_OUT, sites.MLP_POST)


class DirectLogits(ScoredReading):
    """Made by `p.attention.direct_logits`. `run` gives what each part adds to the logits directly."""

    kind, title, quantity = "direct_logits", "Direct logit attribution", "direct contribution, logits"

    def __init__(self, binding: Binding, neurons: bool = False) -> None:
        super().__init__(binding)
        self._split = (_ATTENTION, _MLP) if neurons else (_ATTENTION,)
        if neurons and (reason := unreadable([block.mlp_down for block in binding.parts.blocks])):
            raise UnsupportedModelError(f"The neurons of {binding.shape.name} can't be read. {reason}")

    @classmethod
    def obstacle(cls, binding: Binding, layers: Sequence[int]) -> str | None:
        headed = [layer for layer in layers if sites.Z in binding.shape.layers[layer].paths]
        return unreadable([binding.parts.unembed, *(binding.parts.blocks[layer].o_proj for layer in headed)])

    def settings(self) -> dict[str, Any]:
        shape = self.binding.shape
        found = {"missing": lacking(shape, self.layers, sites.Z), "soft_cap": self.binding.readout.cap}
        return found | ({"missing_neurons": lacking(shape, self.layers, sites.MLP_POST)} if _MLP in self._split else {})

    def admit(self, question: Question) -> None:
        if any(term.weights is None and term.centered is None for term in question.terms):
            raise ArgumentError(
                f"{self.title} reads single logits, so it takes "
                + Advice(
                    "rk.CenteredLogit, rk.Logit, rk.ClassScore, or rk.LogitDiff of two one-token answers, "
                    f"not {question.metric!r:.100}",
                    page="answers of one token, with the automatic metric or the logit difference",
                )
                + ". To score whole answers, use patching or ablation."
            )

    def read_all(self, asked: Sequence[Question], cancel: Cancel, progress: Reporting) -> list[Finding]:
        findings: list[Finding] = []
        with reporting(progress, self.title) as report:
            for first in range(0, len(asked), _EXAMPLES_AT_ONCE):
                findings += self._read(asked[first : first + _EXAMPLES_AT_ONCE], cancel)
                report(Progress(len(findings), len(asked)))
        return findings

    def _result(
        self, asked: Sequence[Question], findings: Sequence[Finding], many: bool, given: Sequence[str] = ()
    ) -> ProbeResult:
        result = super()._result(asked, findings, many, given)
        result.metadata["headline"] = "head_mean" if many else "head"
        result.metadata["sum_error"] = max(finding.facts["sum_error"] for finding in findings)
        for name in ("head", "mlp") if many else ():
            summed = (*ratio_of_means(result[name]), significant(result[name]))
            for end, tensor in zip(("mean", "low", "high", "significant"), summed, strict=True):
                result.tensors[f"{name}_{end}"], result.axes[f"{name}_{end}"] = tensor, result.axes[name][1:]
        return result

    def _read(self, asked: Sequence[Question], cancel: Cancel) -> list[Finding]:
        """Until the end, every tensor has an example axis."""
        binding, seen = self.binding, self._collect(asked, cancel)
        normalized, norm = seen[Site(None, sites.FINAL_NORM)], binding.parts.final_norm
        with binding.using():
            logits = binding.head(normalized.to(binding.dtype)).float().cpu()
        asked = [settled(binding, question, own) for question, own in zip(asked, logits, strict=True)]
        mix = torch.stack([_mix_of(question.terms[0], logits.shape[1]) for question in asked])
        outputs, constant = self._readout(mix)
        directions = self._pulled_back(norm, seen[Site(self.layers[-1], sites.RESID_POST)], outputs)
        score = (logits * mix).sum(1)
        named: Named = {
            "logit": (score if binding.readout.cap is None else (normalized * outputs).sum(1) + constant, ()),
            "score": (score, ()),
            "embedding": ((seen[Site(0, sites.RESID_PRE)] * directions).sum(1), ()),
            "bias": (outputs @ self._offset(norm) + constant, ()),
        }
        for name, kind in (("attention", sites.ATTN_OUT), ("mlp", sites.MLP_OUT), ("deepstack", sites.DEEPSTACK)):
            if any(site.kind == kind for site in seen):
                added = [(seen.get(Site(layer, kind), 0) * directions).sum(1) for layer in self.layers]
                named[name] = torch.stack(added, 1), ("layer",)
        for sublayer in self._split:
            units, biases = zip(*(self._units(n, sublayer, seen, directions) for n in self.layers), strict=True)
            named[sublayer.unit] = padded_stack(units).transpose(0, 1), ("layer", sublayer.unit)
            named[f"{sublayer.name}_bias"] = torch.stack(biases, 1), ("layer",)
        rounding = _ROUNDINGS * torch.finfo(logits.dtype).eps * (logits * mix).abs().sum(1)
        errors = self._check({name: tensor for name, (tensor, _) in named.items()}, seen, directions, rounding)
        return [
            Finding(
                {name: (tensor[index], axes) for name, (tensor, axes) in named.items()},
                metric_facts(binding, question) | {"sum_error": float(errors[index])},
                [*self._cap_notice(), *self._offset_notice(question)],
            )
            for index, question in enumerate(asked)
        ]

    def _collect(self, asked: Sequence[Question], cancel: Cancel) -> dict[Site, Tensor]:
        kinds = {sites.ATTN_OUT, sites.MLP_OUT, sites.DEEPSTACK, sites.FINAL_NORM, *(sub.units for sub in self._split)}
        wanted = [site for site in self.binding.shape.sites if site.kind in kinds]
        wanted += [Site(0, sites.RESID_PRE), Site(self.layers[-1], sites.RESID_POST)]
        prompts, position = [question.prompt for question in asked], 0 if self.binding.classifies else -1
        found = collect(self.binding, prompts, wanted, position, None, cancel)
        return {site: found[site.name].float() for site in wanted}

    def _readout(self, mix: Tensor) -> tuple[Tensor, Tensor]:
        """In float32: each example's direction in the final norm's output, and what the unembedding's bias adds."""
        binding, unembed = self.binding, self.binding.parts.unembed
        mixed = torch.zeros(len(mix), binding.shape.d_model)
        with binding.using():  # some of the used rows at a time: in float32, the whole matrix can take gigabytes
            matrix = weights.parameter(unembed.module, "weight")
            rows = matrix if isinstance(unembed.module, nn.Linear) else matrix.T
            for used in mix.any(0).nonzero().flatten().split(_ROWS_AT_ONCE):
                mixed += (mix[:, used].to(rows.device) @ rows[used].float()).cpu()
        own = binding.call(unembed, torch.zeros(1, binding.shape.d_model, dtype=binding.dtype))[0].float()
        return binding.readout.uncapped(mixed), binding.readout.uncapped(mix @ own)

    def _units(
        self, layer: int, sublayer: _Sublayer, seen: dict[Site, Tensor], directions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """[example, unit] and the bias [example]."""
        block, units = self.binding.parts.blocks[layer], seen.get(Site(layer, sublayer.units))
        part, norm = (block.o_proj, block.attn_post) if sublayer is _ATTENTION else (block.mlp_down, block.mlp_post)
        if units is None or part is None:
            return torch.full((len(directions), 1), torch.nan), torch.full((len(directions),), torch.nan)
        with self.binding.using():
            matrix, own = weights.linear(part)
            own = torch.zeros(matrix.shape[1]) if own is None else own
            outer = inner = directions * block.multiplier
            if norm is not None:
                inner = self._pulled_back(norm, units.flatten(1) @ matrix + own, outer)
            each = (units.flatten(1) * (inner @ matrix.T)).view(*units.shape[:2], -1).sum(-1)
            return each, inner @ own + (0 if norm is None else outer @ self._offset(norm))

    def _pulled_back(self, norm: Part, inputs: Tensor, directions: Tensor) -> Tensor:
        pairs = zip(inputs, directions, strict=True)
        return torch.stack([freeze(self.binding, norm, observed).pull_back(direction) for observed, direction in pairs])

    def _offset(self, norm: Part) -> Tensor:
        zeros = torch.zeros(1, self.binding.shape.d_model, dtype=self.binding.dtype)
        return self.binding.call(norm, zeros)[0].float()

    def _check(
        self, found: dict[str, Tensor], seen: dict[Site, Tensor], directions: Tensor, rounding: Tensor
    ) -> Tensor:
        """Each example's worst gap between a whole that the model computed and the sum of its parts.

        `rounding` is that of the logits themselves, which may be far larger than their difference.
        """
        names = [name for name in ("embedding", "bias", "attention", "mlp", "deepstack") if name in found]
        parts = torch.cat([found[name].view(len(directions), -1) for name in names], 1)
        gaps = [(parts.sum(1) - found["logit"])[:, None]]
        for sub in self._split:
            gap = found[sub.unit].nansum(2) + found[f"{sub.name}_bias"] - found[sub.name]
            gaps.append(gap[:, [Site(layer, sub.units) in seen for layer in self.layers]])
        errors = torch.cat(gaps, 1).abs().amax(1)
        size = parts.abs().sum(1) + (seen[Site(self.layers[-1], sites.RESID_POST)] * directions).norm(dim=1)
        if not (errors <= rounding + max(_SLACK, 4 * torch.finfo(self.binding.dtype).eps) * size).all():
            raise NumericalError(
                f"The parts miss the logit by {float(errors.max()):.3g}, which rounding doesn't explain, so they can't "
                "be trusted."
                + Advice(
                    " Run p.check(), and remove any hook of your own that changes the stream.",
                    page=" Use patching instead.",
                )
            )
        return errors

    def _cap_notice(self) -> list[str]:
        if (cap := self.binding.readout.cap) is None:
            return []
        text = (
            f"This model soft-caps its logits at {cap:g}. The parts sum to the logit before the cap ('logit'), "
            "not to the metric ('score')."
        )
        return [CodedText("soft_cap", text)]

    def _offset_notice(self, question: Question) -> list[str]:
        if self.binding.classifies or not isinstance(question.metric, Logit):
            return []
        text = (
            "rk.Logit also counts what a part adds to all logits alike, which changes no probability and can outweigh "
            "the rest. rk.CenteredLogit leaves that out."
        )
        return [CodedText("uncentred_logit", text)]


def _mix_of(term: Term, vocab_size: int) -> Tensor:
    """[vocab]: the weight of each logit in the score."""
    if term.centered is not None:
        mix = torch.full((vocab_size,), -1 / vocab_size)
        mix[term.centered] += 1
        return mix
    mix = torch.zeros(vocab_size)
    for token, weight in (term.weights or {}).items():
        mix[token] = weight
    return mix


def unreadable(parts: Sequence[Part | None]) -> str | None:
    """Why one of these matrices can't be read."""
    for part in parts:
        if part is not None and not weights.is_plain(part):
            return f"{part.path} is not a plain matrix. Load the model unquantised, with any adapters merged."
    return None


@register_method(
    "direct_logits",
    title="Direct logit attribution",
    question="What does each head and MLP write to the answer itself?",
    returns="`head` [layer, head], and `attention` and `mlp` [layer], in logits.",
    group="Attention",
    path="attention.direct_logits",
    reads="prompts",
    answer="optional",
    linear=True,
)
class DirectLogitsOptions(MethodOptions):
    """Find what each head and MLP adds to a logit directly.

    Example:
        >>> p.attention.direct_logits().run("The Eiffel Tower is in", rk.LogitDiff(" Paris", " London"))["head"]
    """

    neurons: bool = False
    """Each neuron too."""

    @classmethod
    def unavailable(cls, binding: Binding) -> str | None:
        return DirectLogits.obstacle_by_default(binding)

    def build(self, p: Runner) -> DirectLogits:
        return DirectLogits(p.binding, self.neurons)
