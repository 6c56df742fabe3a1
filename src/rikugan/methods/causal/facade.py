"""`p.causal`"""

from __future__ import annotations

from collections.abc import Iterable

from rikugan.core.errors import ArgumentError
from rikugan.core.results.result import ProbeResult
from rikugan.methods.causal.ablation import AblateOptions
from rikugan.methods.causal.attribution import AttributionPatchOptions
from rikugan.methods.causal.images import RegionsOptions
from rikugan.methods.causal.knockout import KnockoutOptions
from rikugan.methods.causal.patching import PatchOptions
from rikugan.methods.causal.path import PathOptions
from rikugan.methods.causal.steering import SteerOptions
from rikugan.methods.causal.visual_steering import VisualSteeringOptions
from rikugan.methods.circuits.attribution import EapIgOptions, EapOptions
from rikugan.methods.circuits.faithfulness import FaithfulnessOptions
from rikugan.methods.circuits.selection import Circuit, Selection, select
from rikugan.methods.circuits.wiring import Wiring
from rikugan.methods.registry.library import Namespace, library_call
from rikugan.methods.registry.recording import records_call
from rikugan.methods.why.method import WhyOptions


class Causal(Namespace):
    """Methods that change a run and measure what follows: patching, ablation, steering, knockout and circuits."""

    _made_by = "p.causal"

    why = library_call("why", WhyOptions)
    patch = library_call("patch", PatchOptions)
    attribution_patch = library_call("attribution_patch", AttributionPatchOptions)
    ablate = library_call("ablate", AblateOptions)
    path = library_call("path", PathOptions)
    steer = library_call("steer", SteerOptions)
    knockout = library_call("knockout", KnockoutOptions)
    visual_steering = library_call("visual_steering", VisualSteeringOptions)
    regions = library_call("regions", RegionsOptions)
    eap = library_call("eap", EapOptions)
    eap_ig = library_call("eap_ig", EapIgOptions)
    faithfulness = library_call("faithfulness", FaithfulnessOptions)

    @records_call
    def circuit(
        self,
        of: ProbeResult | Iterable[str],
        count: int | None = None,
        *,
        fraction: float | None = None,
        selection: Selection | None = None,
    ) -> Circuit:
        """Choose the best edges of a result, or name some.

        Args:
            of: A result with edge scores, or a list of edges such as "embed->mlp0".
            count: For a result: the most edges to take.
            fraction: Or that as a share of all the edges.
            selection: For a result: "connected", "grown" or "magnitude". By default as the result chose them.

        Returns:
            The circuit, for `faithfulness`. Its `edges` are their names.

        Example:
            >>> pair = rk.Pair("The Eiffel Tower is in", "The Sears Tower is in", " Paris", " Chicago")
            >>> p.causal.circuit(p.causal.eap().run(pair), count=20).edges
        """
        if isinstance(of, ProbeResult):
            return select(of, count, fraction, selection)
        if isinstance(of, str) or not isinstance(of, Iterable) or (count, fraction, selection) != (None, None, None):
            raise ArgumentError("circuit takes edge scores with a size, or just a list of edges like 'embed->mlp0'.")
        graph = Wiring(self._prober.binding).graph
        return Circuit(graph, tuple(dict.fromkeys(graph.find(of))))
