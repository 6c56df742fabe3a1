"""What `p.prune.distill` returns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rikugan.core.files import PathLike
from rikugan.core.results.result import ProbeResult
from rikugan.methods.exporting.folders import source_of
from rikugan.methods.pruning.building import build
from rikugan.methods.pruning.distilling.merging import TrainedChange
from rikugan.methods.pruning.export import export
from rikugan.methods.pruning.plan import PrunePlan
from rikugan.model.binding.binding import Binding
from rikugan.model.stamp import ModelStamp


@dataclass(frozen=True, eq=False, repr=False)
class Distilled:
    """Made by `p.prune.distill`. It holds only a low-rank change, until it is built or exported."""

    plan: PrunePlan
    """As it was given. Its `edits` preview the cuts, and not the training."""
    curve: ProbeResult
    """`kl`, `perplexity` and `original_perplexity` [step], on held-out windows, by the tokens trained on."""
    record: dict[str, Any]
    """What was read: "n_tokens" in all, of which "trained_tokens" had been trained on at the step that was kept."""
    _whole: Binding
    _trained: TrainedChange
    _make_prober: Callable[..., Any] = field(kw_only=True)

    def prober(self) -> Any:
        """Make the distilled model in memory, to chat with it or to probe it.

        Returns:
            A `Prober`. It shares the untrained weights with the whole model.

        Raises:
            OtherModelError: The model has changed since it was distilled.
            MemoryBudgetError: The trained matrices don't fit beside the whole model.

        Example:
            >>> small = p.prune.distill([3, 4], rk.Corpus("book.txt", window=8), tokens=16)
            >>> small.prober().generate("The river", 2).text
        """
        model = build(self._whole, self._with_history(), self._trained)
        model.config.name_or_path = f"{source_of(self._whole)}-distilled"
        return self._make_prober(model, self._whole.processor, spec=self._whole.spec)

    def export(self, folder: PathLike, *, evaluation: ProbeResult | None = None) -> Path:
        """Write the distilled model as a Hugging Face folder, and verify it by loading it.

        Args:
            folder: A new folder. Nothing is ever replaced.
            evaluation: What `p.prune.evaluate` gave for this very model. It goes on the model card.

        Returns:
            The folder.

        Raises:
            FileError: Something is there already.
            OtherModelError: The model has changed since it was distilled.

        Example:
            >>> p.prune.distill([3, 4], rk.Corpus("book.txt", window=8), tokens=16).export("distilled")
        """
        return export(self._whole, self._with_history(), folder, evaluation, self._trained)

    def _with_history(self) -> PrunePlan:
        """The plan with the training as its last step. It refuses a model whose weights have changed since."""
        plan, stamp = self.plan, ModelStamp.of(self._whole.shape)
        stamp.require_same(self._whole.latest(read=True).shape, "distillation")
        return PrunePlan(plan.drop, plan.corrections, stamp, [*plan.history, self.record])

    def __repr__(self) -> str:
        start, best = float(self.curve["kl"][0]), float(self.curve["kl"].min())
        return (
            f"<Distilled: drop {list(self.plan.drop)}, {self.record['trained_tokens']:,} tokens, "
            f"held-out KL {start:.3g} -> {best:.3g}>"
        )


def curve_points(curve: ProbeResult) -> list[dict[str, float]]:
    """As plain JSON: each look's "tokens" and measures."""
    measures = {name: curve[name].tolist() for name in curve.tensors}
    return [
        {"tokens": int(tokens)} | {name: values[look] for name, values in measures.items()}
        for look, tokens in enumerate(curve.labels["step"])
    ]
