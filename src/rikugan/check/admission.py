"""Which spec a model gets. A listed family is trusted; any other spec has to pass the self-check first."""

from __future__ import annotations

from typing import Any

from rikugan.check.suite import first_failure
from rikugan.core.errors import ArgumentError, UnsupportedModelError
from rikugan.model import families
from rikugan.model.binding import Binding
from rikugan.model.layouts import LAYOUTS
from rikugan.model.parts import find_parts
from rikugan.model.spec import ModelSpec

_HOW = (
    "To describe its layout, pass rk.Prober(model, processor, spec=rk.ModelSpec(...)), "
    "or call rk.register_spec before rk.load: see docs/models.md."
)


def bind(model: Any, processor: Any, spec: ModelSpec | None, revision: str | None) -> Binding:
    model_type = getattr(model.config, "model_type", "")
    if getattr(model, "base_model", None) is model and families.listed(model_type):
        raise UnsupportedModelError(
            f"{type(model).__name__} has no output head. Pass the whole model, as rk.load gives it."
        )
    given = spec or getattr(model, "rikugan_spec", None) or families.registered(model_type)
    if given is not None and not isinstance(given, ModelSpec):
        raise ArgumentError(f"A spec must be an rk.ModelSpec, not {type(given).__name__}.")
    row = None if given else families.listed(model_type)
    if row is not None and row.task == "vision-language":
        inner = families.listed(model.config.get_text_config().model_type)
        if inner is None:
            return _proved(model, processor, [families.with_blocks_of(row, layout) for layout in LAYOUTS], revision)
        row = families.with_blocks_of(row, inner)
    if row is not None:
        return Binding(model, processor, row, revision)
    return _proved(model, processor, [given] if given else list(LAYOUTS), revision)


def _proved(model: Any, processor: Any, candidates: list[ModelSpec], revision: str | None) -> Binding:
    """The first candidate that passes. The refusal names the one that came furthest."""
    failures: list[tuple[int, str]] = []
    for spec in candidates:
        stage = 0
        try:
            find_parts(model, spec)
            stage = 1
            binding = Binding(model, processor, spec, revision)
        except Exception as error:  # a wrong guess can break anywhere in someone else's forward
            reason = str(error) if isinstance(error, UnsupportedModelError) else f"A trial run failed: {error!r:.200}."
            failures.append((stage, reason))
            continue
        if (failed := first_failure(binding)) is None:
            return binding
        passed, row = failed
        measured = "" if row.error is None else f"error {row.error:.1e}, limit {row.tolerance:.0e}; "
        failures.append((2 + passed, f"It fails the test “{row.name}” ({measured}{row.detail[:200]})."))
    reason = max(failures, key=lambda failure: failure[0])[1]
    raise UnsupportedModelError(f"{type(model).__name__} is refused. {reason}\n{_HOW}")
