"""Figures of circuits."""

from __future__ import annotations

from collections.abc import Callable

from matplotlib.figure import Figure

FIGURES: dict[str, dict[str, Callable[..., Figure]]] = {}
