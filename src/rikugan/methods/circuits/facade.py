"""The part of `p.causal` that finds circuits."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from rikugan.core.errors import ArgumentError
from rikugan.core.results.result import ProbeResult
from rikugan.methods.causal.inputs.alignment import Align, Uneven
from rikugan.methods.circuits.attribution import EdgeAttribution
from rikugan.methods.circuits.faithfulness import Faithfulness
from rikugan.methods.circuits.selection import Circuit, Selection, Sizes, select
from rikugan.methods.circuits.wiring import Wiring

if TYPE_CHECKING:
    from rikugan.api import Prober


class CircuitMethods:
    def __init__(self, prober: Prober) -> None:
        self._prober = prober

    def eap(self, steps: int = 1, *, align: Align = "auto", uneven: Uneven = "end") -> EdgeAttribution:
        """Every edge's effect, estimated from the clean run's gradient."""
        return EdgeAttribution(self._prober.binding, steps, align, uneven)

    def eap_ig(self, steps: int = 5, *, align: Align = "auto", uneven: Uneven = "end") -> EdgeAttribution:
        """The same from gradients along the way from corrupt to clean, which see edges that the clean run saturates."""
        return EdgeAttribution(self._prober.binding, steps, align, uneven)

    def circuit(
        self,
        of: ProbeResult | Iterable[str],
        count: int | None = None,
        *,
        fraction: float | None = None,
        selection: Selection | None = None,
    ) -> Circuit:
        """The best edges of a result, at most `count` or `fraction` of them; or the edges named."""
        if isinstance(of, ProbeResult):
            return select(of, count, fraction, selection)
        if isinstance(of, str) or not isinstance(of, Iterable) or (count, fraction, selection) != (None, None, None):
            raise ArgumentError("circuit takes edge scores with a size, or just a list of edges like 'embed->mlp0'.")
        graph = Wiring(self._prober.binding).graph
        return Circuit(graph, tuple(dict.fromkeys(graph.find(of))))

    def faithfulness(
        self,
        of: Circuit | ProbeResult,
        sizes: Sizes = None,
        *,
        selection: Selection | None = None,
        align: Align = "auto",
        uneven: Uneven = "end",
    ) -> Faithfulness:
        """How much of the clean run's lead a circuit keeps when run alone. For edge scores, a curve over `sizes`."""
        return Faithfulness(self._prober.binding, of, sizes, selection, align, uneven)
