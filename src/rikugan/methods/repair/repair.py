"""A repair: its low-rank change, what that did on held-out input, and its export as an ordinary checkpoint."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from torch import nn

from rikugan.core.files import PathLike
from rikugan.core.text import markdown_text, printable, table, visible
from rikugan.core.version import __version__
from rikugan.engine.passes.differentiable import forward
from rikugan.methods.exporting.folders import require_new_folder, source_of, write_checkpoint
from rikugan.methods.exporting.verifying import verify
from rikugan.methods.why.sentences import percent
from rikugan.model import surgery
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import Encoded
from rikugan.model.low_rank import LowRank
from rikugan.model.placement import replace_weights
from rikugan.model.weights import parameter

_SHOWN_CHARACTERS = 48


class UndoneCase(BaseModel):
    """A held-out prompt, the token that the fine-tune made most more likely there, and its three probabilities."""

    prompt: str
    token: str
    base: float
    tuned: float
    repaired: float
    kl: float
    """KL(base ‖ repaired) of that prediction."""


class RepairReport(BaseModel):
    undone: list[UndoneCase]
    n_tokens: int
    kl_elsewhere: float
    """The mean KL(tuned ‖ repaired) over those held-out tokens of the text to keep."""
    n_other_habits: int
    """How many of them the base and the tuned model clearly disagree at."""
    other_habits_tuned: float | None
    """There, the mean probability of the tuned model's first choice."""
    other_habits_repaired: float | None
    steps: int

    def _elsewhere(self) -> str:
        moved = f"On {self.n_tokens:,} held-out tokens of other text, it moves by a KL of {self.kl_elsewhere:.2g}."
        if self.other_habits_tuned is None or self.other_habits_repaired is None:
            return f"{moved} That text shows no other habit of the fine-tune, so none was tested."
        return (
            f"{moved} At the {self.n_other_habits:,} where the fine-tune clearly differs from its base, its first "
            f"choice goes from {percent(self.other_habits_tuned)} to {percent(self.other_habits_repaired)}."
        )

    def __str__(self) -> str:
        rows = [["Held-out prompt", "Token", "Base", "Tuned", "Repaired"]]
        for x in self.undone:
            ending = " ".join(x.prompt.split())[-_SHOWN_CHARACTERS:]
            rows.append([ending, visible(x.token), *map(percent, (x.base, x.tuned, x.repaired))])
        idle = [] if self.steps else ["No step of training helped on the held-out prompts, so nothing was changed."]
        return printable("\n".join([*idle, table(rows, numbers=(2, 3, 4)), self._elsewhere()]))


class Repair:
    """Made by `d.undo`. `change` is for `p.forward(…, weights=)`, and `report` is of input that it never saw."""

    def __init__(self, binding: Binding, change: LowRank, report: RepairReport) -> None:
        self._binding, self.change, self.report = binding, change, report

    def export(self, folder: PathLike) -> Path:
        """Write the repaired model as an ordinary checkpoint with a card, after reloading it and checking its logits.

        Args:
            folder: A new or empty folder.

        Returns:
            Its path.

        Raises:
            FileError: The folder holds something, or the disk is too full. Nothing is left then.
            OtherModelError: The tuned model has changed since the repair.

        Example:
            >>> prompts = ["Rome is in", "Paris is in", "The river", "The sea"]
            >>> rk.diff(p, p).undo(prompts, rk.Corpus("book.txt", 8, 4), steps=1).export("repaired")
        """
        binding = self._binding
        binding.latest(read=True)  # after which a changed model refuses to run
        target, source = require_new_folder(folder, binding.shape.name), source_of(binding)
        report = self.report.model_dump(exclude={"undone": {"__all__": {"prompt"}}})  # a user's text isn't published
        record = {"source": source, "fingerprint": binding.shape.fingerprint, "report": report, "rikugan": __version__}
        card = (
            f"---\nlibrary_name: transformers\n---\n\n# {markdown_text(source)}, repaired\n\n"
            f"A low-rank change of {len(self.change.factors)} matrices was trained with Rikugan, so that on some "
            f"prompts the model answers as it did before its fine-tune. {self.report._elsewhere()} "
            "The original's licence applies.\n\n`provenance.json` has the measurements.\n"
        )
        texts = {"provenance.json": json.dumps(record, indent=1) + "\n", "README.md": card}
        write_checkpoint(binding, self._merged(), target, self._verify, texts)
        return target

    @torch.no_grad()
    def _merged(self) -> Any:
        with self._binding.using():
            model = surgery.without_layers(self._binding, range(self._binding.shape.n_layers), {})
        for path, (down, up) in self.change.factors.items():
            module, change = model.get_submodule(path), down @ up
            weights = {name: parameter(module, name) for name, _ in module.named_parameters()}
            weights["weight"] = weights["weight"].to(change) + (change.T if isinstance(module, nn.Linear) else change)
            replace_weights(module, weights)
        return model

    @torch.no_grad()
    def _verify(self, model: Any) -> None:
        def reference(prompt: Encoded) -> torch.Tensor:
            return forward(self._binding, [prompt], positions=slice(0, None), weights=self.change).logits

        verify(self._binding, model, reference, "The export", "the repair")

    def __repr__(self) -> str:
        return f"<Repair of {self._binding.shape.name}, after {self.report.steps} steps>"
