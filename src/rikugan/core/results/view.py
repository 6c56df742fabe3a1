"""The one choice of what to show of a result. The page, `plot`, the tables and the exported script all take it."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict


class ResultView(BaseModel):
    """What is left out has the result's own default."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str | None = None
    """A figure or a tensor."""
    quantity: str | None = None
    example: int | Literal["mean"] | None = None
    size: int | None = None
    """How many edges, cells or entries, where only the strongest are shown."""
    layer: int | None = None
    position: int | None = None


def plot_arguments(view: ResultView) -> dict[str, Any]:
    """The view as keyword arguments of `ProbeResult.plot`."""
    given = view.model_dump(exclude_none=True)
    return {"count" if name == "size" else name: value for name, value in given.items()}


def table_arguments(view: ResultView) -> dict[str, Any]:
    """The same for `to_csv` and `top`. A table has every layer and position."""
    return {name: value for name, value in plot_arguments(view).items() if name not in ("layer", "position")}
