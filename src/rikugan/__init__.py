"""Rikugan: a debugger for transformers. Start with `rk.load("gpt2")`.

Names are imported on first use, so that `rikugan --help` doesn't wait for torch.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rikugan.core.errors import (
    AlignmentError,
    ArgumentError,
    CancelledError,
    ClusterError,
    DetachedError,
    EditError,
    FileError,
    MemoryBudgetError,
    ModelLoadError,
    NumericalError,
    OtherModelError,
    PromptError,
    RikuganError,
    RikuganWarning,
    ServerError,
    SiteError,
    UnsupportedModelError,
)
from rikugan.core.version import __version__

if TYPE_CHECKING:
    from rikugan.api import Prober, estimate, load
    from rikugan.check import CheckReport
    from rikugan.core.edit import Edit, register_operation
    from rikugan.core.metrics import KL, CenteredLogit, ClassScore, Logit, LogitDiff, LogOdds, LogProb
    from rikugan.core.results.description import (
        Coordinate,
        FigureSpec,
        GraphNode,
        Interval,
        Notice,
        Quantity,
        ResultDescription,
        SparseGraph,
    )
    from rikugan.core.results.result import ProbeResult
    from rikugan.data.corpus import Corpus
    from rikugan.data.sampled import SampledCorpus
    from rikugan.methods.causal.inputs.pairs import Pair, read_pairs
    from rikugan.methods.circuits.selection import Circuit
    from rikugan.methods.index.reading import Index
    from rikugan.methods.pruning.plan import PrunePlan
    from rikugan.methods.registry.catalog import load_plugin, register_method
    from rikugan.methods.registry.options import MethodOptions
    from rikugan.model.inputs.images import sample_image
    from rikugan.model.inputs.prompts import Prompt
    from rikugan.model.specs.families import register_spec
    from rikugan.model.specs.spec import ModelSpec
    from rikugan.recording.recording import Recording
    from rikugan.store.investigations import Investigation

_HOMES = {
    "CheckReport": "check",
    "Corpus": "data.corpus",
    "SampledCorpus": "data.sampled",
    "Edit": "core.edit",
    "CenteredLogit": "core.metrics",
    "ClassScore": "core.metrics",
    "Index": "methods.index.reading",
    "Investigation": "store.investigations",
    "KL": "core.metrics",
    "LogOdds": "core.metrics",
    "Logit": "core.metrics",
    "Circuit": "methods.circuits.selection",
    "PrunePlan": "methods.pruning.plan",
    "Pair": "methods.causal.inputs.pairs",
    "read_pairs": "methods.causal.inputs.pairs",
    "LogProb": "core.metrics",
    "LogitDiff": "core.metrics",
    "ModelSpec": "model.specs.spec",
    "Coordinate": "core.results.description",
    "FigureSpec": "core.results.description",
    "GraphNode": "core.results.description",
    "Interval": "core.results.description",
    "Notice": "core.results.description",
    "Quantity": "core.results.description",
    "ResultDescription": "core.results.description",
    "SparseGraph": "core.results.description",
    "ProbeResult": "core.results.result",
    "Prober": "api",
    "Prompt": "model.inputs.prompts",
    "Recording": "recording.recording",
    "estimate": "api",
    "load": "api",
    "MethodOptions": "methods.registry.options",
    "load_plugin": "methods.registry.catalog",
    "register_method": "methods.registry.catalog",
    "register_spec": "model.specs.families",
    "register_operation": "core.edit",
    "sample_image": "model.inputs.images",
}

__all__ = [
    "KL",
    "AlignmentError",
    "ArgumentError",
    "CancelledError",
    "CenteredLogit",
    "CheckReport",
    "Circuit",
    "ClassScore",
    "ClusterError",
    "Coordinate",
    "Corpus",
    "DetachedError",
    "Edit",
    "EditError",
    "FigureSpec",
    "FileError",
    "GraphNode",
    "Index",
    "Interval",
    "Investigation",
    "LogOdds",
    "LogProb",
    "Logit",
    "LogitDiff",
    "MemoryBudgetError",
    "MethodOptions",
    "ModelLoadError",
    "ModelSpec",
    "Notice",
    "NumericalError",
    "OtherModelError",
    "Pair",
    "ProbeResult",
    "Prober",
    "Prompt",
    "PromptError",
    "PrunePlan",
    "Quantity",
    "Recording",
    "ResultDescription",
    "RikuganError",
    "RikuganWarning",
    "SampledCorpus",
    "ServerError",
    "SiteError",
    "SparseGraph",
    "UnsupportedModelError",
    "__version__",
    "estimate",
    "load",
    "load_plugin",
    "read_pairs",
    "register_method",
    "register_operation",
    "register_spec",
    "sample_image",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rikugan' has no attribute {name!r}")
    return getattr(import_module(f"rikugan.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
