"""What the page has on show of a result, as a figure, as a table and as Python."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from rikugan.core.results.result import ProbeResult
from rikugan.server.calls import arguments
from rikugan.server.messages import ResultView

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PRINTED = 5


def figure(result: ProbeResult, view: ResultView) -> Figure:
    return result.plot(view.figure, **_plot_options(view))


def write_table(result: ProbeResult, view: ResultView, path: Path) -> None:
    result.to_csv(path, view.tensor, example=view.example, count=view.edges)


def python(number: int, view: ResultView | None) -> list[str]:
    """Lines that print and draw it, given the result in the variable `result<number>`."""
    result, view = f"result{number}", view or ResultView()
    if view.edges is None:
        top = arguments(_PRINTED, name=view.tensor, example=view.example)
        lines = [f"print({result}, *{result}.top({top}), sep='\\n  ')"]
    else:
        circuit = f"circuit{number}"
        lines = [
            f"{circuit} = p.causal.circuit({result}, count={view.edges})",
            f"print({circuit}, *{circuit}.edges, sep='\\n  ')",
        ]
    if view.figure is not None:
        lines.append(f"figure{number} = {result}.plot({arguments(view.figure, **_plot_options(view))})")
    return lines


def _plot_options(view: ResultView) -> dict[str, Any]:
    """A figure shows the mean unless it is given an example."""
    example = None if view.example == "mean" else view.example
    options = {"quantity": view.quantity, "example": example, "count": view.edges}
    return {name: value for name, value in options.items() if value is not None}
