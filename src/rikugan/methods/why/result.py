"""`Why`: the result of `p.why`, from which its proof and its graph are made."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from torch import Tensor

from rikugan.core.edit import Edit
from rikugan.core.errors import Advice, DetachedError, SiteError, at_least
from rikugan.core.files import PathLike
from rikugan.core.progress import Reporting
from rikugan.core.results.result import ProbeResult
from rikugan.engine.runs import Cancel
from rikugan.methods.why import parts
from rikugan.methods.why.asked_part import asked_part
from rikugan.methods.why.features.coders import scaling
from rikugan.methods.why.features.removing import feature_activation, feature_units
from rikugan.methods.why.features.scoring import feature_notices, feature_score, scored_features, with_features
from rikugan.methods.why.graph.building import build_graph, node_kinds
from rikugan.methods.why.graph.result import WhyGraph
from rikugan.methods.why.graph.tables import graph_fields
from rikugan.methods.why.naming.reading import readings_of
from rikugan.methods.why.printing import as_text
from rikugan.methods.why.proof import experts
from rikugan.methods.why.proof.proving import proof_metadata, proof_of
from rikugan.methods.why.proof.units import PartChoice, own_units
from rikugan.methods.why.scores import Scores, scores_of
from rikugan.methods.why.sentences import sentences
from rikugan.methods.why.subject import Subject
from rikugan.methods.why.tables import result_fields
from rikugan.views.contributions import STRONGEST
from rikugan.views.why_schema import PartReading, ScoredPart, WhyDiagram, WhyPart, WhyProof, WhyQuestion, WhyReport

_LISTED = 12


@dataclass(frozen=True, eq=False, repr=False)
class Why(ProbeResult):
    """Made by `p.why`. It is a `ProbeResult` that prints as a few sentences."""

    _subject: Subject | None = field(default=None, kw_only=True)

    def __getitem__(self, name: str) -> Tensor:
        if name == "neuron" and STRONGEST[0] in self.tensors:
            raise SiteError(
                f"This input is too long to keep every neuron's score at every token. Each layer's strongest are in "
                f"{', '.join(map(repr, STRONGEST))} [layer, rank], and the sums of all in 'neuron_total' [layer, pos]."
            )
        return super().__getitem__(name)

    @property
    def question(self) -> WhyQuestion:
        """What was asked: the `target`, its `prob`, and the `position` at which it is predicted."""
        return WhyQuestion.model_validate(self.metadata["question"])

    @property
    def proof(self) -> WhyProof | None:
        """What the real model did without the culprits, and the controls. None with `prove=False`."""
        return WhyProof.model_validate(self.metadata["proof"]) if "proof" in self.metadata else None

    @property
    def culprits(self) -> list[WhyPart]:
        """The fewest parts found that make the target ten times less likely. Empty if no small set does."""
        return [] if (proof := self.proof) is None else proof.culprits

    @property
    def edits(self) -> list[Edit]:
        """Edits that remove the culprits. For features they need the dictionaries, which a why's file doesn't hold."""
        if any(part.kind == "feature" for part in self.culprits):
            return scaling(self._live("an edit of its features").coders, dict.fromkeys(self.culprits, 0.0))
        return parts.removal(self.culprits)

    def prove(
        self,
        parts: PartChoice | Literal["features", "expert neurons"] | None = None,
        *,
        progress: Reporting = True,
        cancel: Cancel = None,
    ) -> Why:
        """Search for the fewest parts whose removal makes the target ten times less likely, by running the model.

        Args:
            parts: What may be blamed: "neurons", with experts in the layers that have none, "heads" or "features". By
                default features if the why has dictionaries, and else neurons, or heads in a model that has none.
                "expert neurons" are those that `expert_neurons` scores, with those of the layers that have no experts.
            progress: False hides the progress bar. A function gets each report instead.
            cancel: A `threading.Event` that stops the work once it is set.

        Returns:
            A `Why` with the same scores, and with `proof`, `culprits` and `edits`. This one is left as it is.

        Raises:
            DetachedError: This why was read from a file.

        Example:
            >>> heads = p.why("The Eiffel Tower is in", prove=False).prove(parts="heads").culprits
        """
        subject = self._live("its proof")
        usual: Any = "features" if subject.coders else "neurons" if own_units(subject.binding, "neurons") else "heads"
        choice = usual if parts is None else parts
        if choice == "expert neurons":
            units = experts.with_dense(subject, experts.opened_sites(subject.binding.shape, self.tensors))
        else:
            units = feature_units(subject) if choice == "features" else own_units(subject.binding, choice)
        scores, activation = self.tensors if choice in ("neurons", "heads") else None, feature_activation(subject)
        proof = proof_of(subject, units, scores, activation=activation, progress=progress, cancel=cancel)
        call = self.call and self.call.then("prove", parts=None if choice == usual else choice)
        return replace(self, metadata=self.metadata | proof_metadata(proof), call=call)

    def expert_neurons(self, count: int = 20, *, cancel: Cancel = None) -> list[ScoredPart]:
        """Score the neurons inside the 32 experts with the largest scores, and inside every shared expert.

        Args:
            count: How many to give.
            cancel: A `threading.Event` that stops the work once it is set.

        Returns:
            The strongest, for or against, each with its `part` and its `score`. A part's `site` names its expert.

        Raises:
            DetachedError: This why was read from a file.
            UnsupportedModelError: The model has no experts, or their neurons can't be read.

        Example:
            >>> why = p.why("The Eiffel Tower is in", prove=False)
            >>> strongest = why.expert_neurons(5) if "expert" in why.tensors else []
        """
        subject = self._live("the neurons inside its experts")
        opened = experts.opened_sites(subject.binding.shape, self.tensors)
        return experts.strongest_inside(subject, opened, at_least(count, 1, "count"), cancel)

    def graph(
        self, nodes: int = 30, *, heads: bool = True, progress: Reporting = True, cancel: Cancel = None
    ) -> WhyGraph:
        """Join the input tokens to the answer through a few parts, by what each adds to each directly.

        Args:
            nodes: How many parts of the model it has, besides the tokens and the answer. About a third are heads and
                parts that speak against. If the culprits don't fit in the rest, the graph grows to hold them all.
            heads: False leaves heads out, so that edges run through all attention, as circuit-tracer's do.
            progress: False hides the progress bar. A function gets each report instead.
            cancel: A `threading.Event` that stops the work once it is set.

        Returns:
            A `WhyGraph`, with its `nodes`, its `edges` and the share that it leaves `unexplained`.

        Raises:
            DetachedError: This why was read from a file.

        Example:
            >>> graph = p.why("The Eiffel Tower is in", prove=False).graph(nodes=10)
            >>> graph.plot().savefig("why.png")
        """
        subject = self._live("its graph")
        experts.require_none_inside(self.culprits, "a graph")
        kinds = node_kinds(subject, heads=heads)
        built = build_graph(subject, self.culprits, nodes, kinds, progress=progress, cancel=cancel)
        about = (built.diagram, self.question, self.labels["pos"], built.accounts)
        fields = graph_fields(*about, self.metadata, [*self.description.notices, *built.notices])
        return WhyGraph(
            **fields,
            call=self.call and self.call.then("graph", nodes=int(nodes), heads=None if heads else False),
            _subject=self._subject,
        )

    def of(self, part: WhyPart | str, prove: bool = True, *, progress: Reporting = True, cancel: Cancel = None) -> Why:
        """Ask why one part was active, on the same input and under the same edits.

        Args:
            part: A head, neuron, expert or feature at one position, or its name. What is explained is the size of an
                activation or of a head's output, or the log of an expert's routing weight.
            prove: False gives the scores alone.
            progress: False hides the progress bar. A function gets each report instead.
            cancel: A `threading.Event` that stops the work once it is set.

        Returns:
            A `Why` whose scores are in that part's units. Without its culprits, at most a tenth of the part is left.

        Raises:
            DetachedError: This why was read from a file.

        Example:
            >>> inner = p.why("The Eiffel Tower is in", prove=False).of("head 9.9@2", prove=False)
        """
        subject = self._live("the why of a part")
        asked = asked_part(subject, part)
        scores = scores_of(replace(subject, part=asked), cancel)
        call = self.call and self.call.then("of", asked.name, prove=False)
        why = replace(why_of(scores, cancel), call=call)
        return why.prove(progress=progress, cancel=cancel) if prove else why

    def readings(
        self,
        parts: Iterable[WhyPart] | None = None,
        corpus: Any = None,
        *,
        examples: bool = True,
        folders: Iterable[PathLike] = (),
        progress: Reporting = True,
        cancel: Cancel = None,
    ) -> dict[WhyPart, PartReading]:
        """Read what some parts seem to mean: the words that they write, and the text that they are active on.

        Args:
            parts: Heads, neurons, experts or features at tokens of this input. By default the culprits, or if there
                are none, the strongest neurons.
            corpus: Text to scan for their examples: a `Corpus`, or anything that makes one. By default an index of the
                part's site gives them, or else a short text that comes with Rikugan.
            examples: False reads only the words that they write, which is quicker.
            folders: Where to look for indexes, besides the data folder.
            progress: False hides the progress bar. A function gets each report instead.
            cancel: A `threading.Event` that stops the work once it is set.

        Returns:
            For each part its `caption`, its `words` unless they are `noise`, and its `examples`.

        Raises:
            DetachedError: This why was read from a file.

        Example:
            >>> readings = p.why("The Eiffel Tower is in", prove=False).readings(examples=False)
            >>> {part.name: reading.caption for part, reading in readings.items()}
        """
        if parts is None:
            parts = self.culprits or [each.part for each in self.report().neurons]
        experts.require_none_inside((parts := list(parts)), "a reading")
        return readings_of(
            self._live("a reading"), parts, corpus, examples=examples, folders=folders, progress=progress, cancel=cancel
        )

    def report(self, diagram: WhyDiagram | None = None) -> WhyReport:
        """Sum it up as plain data, which is what the page draws.

        Args:
            diagram: That of its graph.

        Returns:
            A pydantic model with the tokens' shares, the strongest parts, the proof and the sentences.

        Example:
            >>> p.why("The Eiffel Tower is in", prove=False).report().token_shares
        """
        scores, proof = self["token"], self.proof
        named = diagram is not None and any(node.reading for node in diagram.nodes)
        report = WhyReport(
            stage="names" if named else "graph" if diagram else "proof" if proof else "scores",
            question=self.question,
            tokens=self.labels["pos"],
            token_scores=scores.tolist(),
            token_shares=(scores / scores.abs().sum()).nan_to_num(0).tolist(),
            heads=parts.strongest(self.tensors, ["head"], _LISTED),
            neurons=scored_features(self.tensors, self.labels["dictionary"], slice(_LISTED))
            if "feature" in self.tensors
            else parts.strongest(self.tensors, ["neuron", "expert"], _LISTED),
            proof=proof,
            diagram=diagram,
            sentences=[],
            notices=self.description.notices,
        )
        image = self.description.coordinates["pos"].entries.image
        return report.model_copy(update={"sentences": sentences(report, image.positions if image else ())})

    def score_of(self, part: WhyPart) -> float:
        """Look up one part's score.

        Args:
            part: A token, head, neuron, expert, feature or error at one position.

        Returns:
            Its score. Positive speaks for the target. Where only the strongest neurons were kept, another's is 0.

        Example:
            >>> why = p.why("The Eiffel Tower is in", prove=False)
            >>> why.score_of(rk.WhyPart(kind="head", layer=9, index=9, position=2))
        """
        if part.kind in ("feature", "error"):
            return feature_score(self, part)
        if experts.is_inside(part):
            subject = self._live("the score of a neuron inside an expert")
            site = subject.binding.shape.site(parts.site_of(part).name)
            return float(scores_of(subject, wanted=[site]).parts[site][part.position, part.index])
        if part.kind == "neuron" and STRONGEST[0] in self.tensors:
            scores, positions, neurons = (self[name][part.layer] for name in STRONGEST)
            return float(scores[(positions == part.position) & (neurons == part.index)].sum())
        cell = (part.position,) if part.kind == "token" else (part.layer, part.position, part.index)
        return float(self[part.kind][cell])

    def _live(self, needed_for: str) -> Subject:
        if self._subject is None:
            raise DetachedError(
                f"This why was read from a file, and {needed_for} needs its model." + Advice(" Call p.why again.")
            )
        return self._subject

    def __str__(self) -> str:
        culprits = [ScoredPart(part=part, score=self.score_of(part)) for part in self.culprits]
        return as_text(self.report(), culprits, layer_names=self.metadata.get("layer_names", ()))


def why_of(scores: Scores, cancel: Cancel) -> Why:
    subject = scores.subject
    subject = replace(subject, notices=tuple(dict.fromkeys([*subject.notices, *feature_notices(subject)])))
    return Why(**with_features(result_fields(replace(scores, subject=subject)), subject, cancel), _subject=subject)
