"""A view of a result as a figure, as a table and as Python. All three pass the library the same arguments."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from rikugan.core.call import Call, Reference
from rikugan.core.results.result import ProbeResult
from rikugan.core.results.view import ResultView

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PRINTED = 5
_OF_FIGURES = ("layer", "position")
"""A table has every layer and position."""


def figure(result: ProbeResult, view: ResultView) -> Figure:
    return result.plot(**_arguments(view))


def write_table(result: ProbeResult, view: ResultView, path: Path) -> None:
    result.to_csv(path, **_arguments(view, _OF_FIGURES))


def python(number: int, view: ResultView | None) -> list[str]:
    """Lines that print and draw it, given the result in the variable `result<number>`."""
    result, chosen = Reference("value", "", f"result{number}"), _arguments(view or ResultView(), _OF_FIGURES)
    top = Call("top", (chosen.get("count") or _PRINTED,), chosen, result)
    printed = f"print({result!r}, *{top!r}, sep='\\n  ')"
    return [printed] if view is None else [printed, f"figure{number} = {Call('plot', (), _arguments(view), result)!r}"]


def _arguments(view: ResultView, without: tuple[str, ...] = ()) -> dict[str, Any]:
    given = view.model_dump(exclude=set(without), exclude_none=True)
    return {"count" if name == "size" else name: value for name, value in given.items()}
