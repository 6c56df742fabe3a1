"""`rikugan check`"""

from __future__ import annotations

import json

import typer

from rikugan.cli.options.common import USUAL, AsJson, Model, load, loads_a_model, show
from rikugan.model.loading.options import LoadOptions


@loads_a_model
def check(
    model: Model,
    as_json: AsJson = False,
    loading: LoadOptions = USUAL,
) -> None:
    """Prove that every site of a model means what its name says. Exits with 1 if a test fails."""
    report = load(model, loading).check()
    show(json.dumps(report.to_dict(), indent=1) if as_json else repr(report))
    if not report.ok:
        raise typer.Exit(1)
