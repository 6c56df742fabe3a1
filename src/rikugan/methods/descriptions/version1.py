"""A result of format version 1 has no description. It is given the one that its method gives today.

Version 1 knew a result only by its method's name, its metric's `repr` and its notices' wording, so those are read here.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from rikugan.core.results.notices import CodedText
from rikugan.core.results.result import ProbeResult
from rikugan.methods.descriptions.attention import described_reading
from rikugan.methods.descriptions.circuits import described_circuit
from rikugan.methods.descriptions.common import METRIC_NAMES, metric_name
from rikugan.methods.descriptions.dictionaries import described_features
from rikugan.methods.descriptions.lenses import described_divergence, described_readout
from rikugan.methods.descriptions.pruning import described_pruning
from rikugan.methods.descriptions.sweeps import described_answers, described_sweep

_SWEEPS = "sweep patch attribution_patch ablate path steer visual_steering knockout reweight temperature regions"
_DESCRIBED: dict[str, Callable[[ProbeResult], ProbeResult]] = {
    **dict.fromkeys(_SWEEPS.split(), described_sweep),
    "answers": described_answers,
    "attention": described_reading,
    "circuit": described_circuit,
    "lens": described_readout,
    "lens_kl": described_divergence,
    "prune": described_pruning,
    "sae": described_features,
}
"""By the method's name up to its first dot."""
_NO_CONTRAST = "The clean and corrupt prompts' scores don't clearly differ"


def migrated(result: ProbeResult) -> ProbeResult:
    """A result that no method of ours made as it stands keeps the description that follows from its axes."""
    facts = dict(result.metadata)
    if (describe := _DESCRIBED.get(str(facts.get("method", "")).partition(".")[0])) is None:
        return result
    try:
        if metric := facts.get("metric"):
            kinds = {kind.__name__: kind for kind in METRIC_NAMES}
            spelled = [metric] if isinstance(metric, str) else metric
            facts["metric_name"] = metric_name(kinds.get(each.partition("(")[0]) for each in spelled)
        if notices := facts.get("notices"):
            facts["notices"] = [CodedText("no_contrast", x) if x.startswith(_NO_CONTRAST) else x for x in notices]
        return describe(replace(result, metadata=facts))
    except (LookupError, ValueError):  # a user's own, which borrowed a method's metadata
        return result
