"""One small trainer: Adam on some tensors, keeping the best that they have been on held-out data.

The rate is a function of the step, and so must the caller's losses be. Then the tensors, Adam's moments and the curve
are all that a training needs to go on, and a resumed one equals an unbroken one.
"""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from rikugan.core import tensorfile
from rikugan.core.errors import ArgumentError, NumericalError
from rikugan.core.files import PathLike
from rikugan.core.progress import Progress, Report, stop_if_cancelled
from rikugan.core.results.description import Coordinate, Entries, FigureSpec, Quantity, ResultDescription
from rikugan.core.results.result import ProbeResult
from rikugan.engine.runs import Cancel
from rikugan.jobs.checkpoints import checkpointing
from rikugan.jobs.resuming import job_stamp, require_same_outputs
from rikugan.model.binding.binding import Binding
from rikugan.model.stamp import ModelStamp

SAVE_SECONDS = 120.0
_KIND, _FORMAT_VERSION = "training", 1
_LONGEST_GRADIENT = 1.0
_MOST_SKIPPED = 4
"""Steps in a row whose gradient may overflow, as it can in float16. Such a step changes nothing."""
_ADVICE = "Make the same call on the same model, or choose another file to save to."


class TrainingFile(NamedTuple):
    """Where a training is saved, and all that it depends on. It goes on only if that is still the same."""

    path: PathLike
    models: Sequence[Binding]
    given: Mapping[str, Any]
    """Plain JSON, by the name that a refusal uses: {"corpus": digest_of(windows), "rank": 4}."""


def digest_of(data: Any) -> str:
    """Of plain JSON, such as lists of token ids."""
    return hashlib.sha256(json.dumps(data).encode()).hexdigest()[:24]


@dataclass(frozen=True)
class TrainingCurve:
    looks: dict[int, dict[str, float]] = field(default_factory=dict)
    """What was measured on held-out data, by the number of steps taken. The first of each is the loss."""
    best: int = 0
    """The step whose values the parameters are left with."""
    unit: tuple[str, float] = ("steps", 1)

    @property
    def curve(self) -> dict[int, float]:
        """The held-out loss, by step."""
        return {step: next(iter(found.values())) for step, found in self.looks.items()}

    def result(self) -> ProbeResult:
        """Each measure along the axis "step", whose numbers are in `unit`."""
        names, (title, size) = list(self.looks[0]), self.unit
        numbers = [step * size for step in self.looks]
        description = ResultDescription(
            title="Training, on held-out data",
            quantities=[Quantity(name=name, title=name.replace("_", " "), scale="spread") for name in names],
            coordinates={"step": Coordinate(kind="number", title=title, entries=Entries(numbers=numbers))},
            figures=[FigureSpec(name=name, quantities=[name], form="curves") for name in names],
        )
        return ProbeResult(
            {name: torch.tensor([found[name] for found in self.looks.values()]) for name in names},
            dict.fromkeys(names, ("step",)),
            {"step": [f"{number:.0f}" for number in numbers]},
            {"best": self.best * size, "unit": title},
            description,
        )


class _Training:
    def __init__(self, parameters: Sequence[Tensor], unit: tuple[str, float], optimizer: Optimizer | None) -> None:
        self.parameters, self.step, self.finished = list(parameters), 0, False
        fused = all(x.is_cpu or x.is_cuda for x in self.parameters)
        self.optimizer = optimizer or torch.optim.Adam(self.parameters, fused=fused)
        self.found, self.kept = TrainingCurve(unit=unit), list[Tensor]()
        self._skipped = 0
        self._whole = True
        """False while an interruption would leave part of a step done."""

    def look(self, measured: float | Mapping[str, float]) -> None:
        named = {k: float(x) for k, x in (measured if isinstance(measured, Mapping) else {"loss": measured}).items()}
        if not math.isfinite(loss := next(iter(named.values()))):
            raise NumericalError(
                f"The loss isn't finite after {self.step} steps. Lower the rate, or use more precision."
            )
        best, self._whole = self.found.best, False
        if not self.found.looks or loss <= self.found.curve[best]:
            self.kept = []  # or a whole model would be held twice
            best, self.kept = self.step, [each.detach().to("cpu", copy=True) for each in self.parameters]
        self.found, self._whole = TrainingCurve(self.found.looks | {self.step: named}, best, self.found.unit), True

    def advance(self, losses: Callable[[int], Iterable[Tensor]], rate: float) -> None:
        self.optimizer.zero_grad()
        with torch.enable_grad():
            for loss in losses(self.step):
                loss.backward()
        finite = bool(torch.nn.utils.clip_grad_norm_(self.parameters, _LONGEST_GRADIENT).isfinite())
        self._skipped = 0 if finite else self._skipped + 1
        if self._skipped > _MOST_SKIPPED:
            raise NumericalError(
                f"The gradient wasn't finite in {self._skipped} steps in a row. Lower the rate, or use more precision."
            )
        self.optimizer.param_groups[0]["lr"], self._whole = rate, False
        if finite:
            self.optimizer.step()
        self.step, self._whole = self.step + 1, True

    def write(self, facts: Mapping[str, Any], path: PathLike) -> None:
        if not self._whole:
            return
        tensors = {f"best/{n}": value for n, value in enumerate(self.kept)}
        for n, parameter in enumerate(() if self.finished else self.parameters):
            tensors[f"value/{n}"] = parameter
            tensors |= {f"adam/{n}/{name}": x for name, x in self.optimizer.state.get(parameter, {}).items()}
        looks = list(self.found.looks.items())
        state = {"step": self.step, "finished": self.finished, "best": self.found.best, "looks": looks}
        tensorfile.write(path, _KIND, _FORMAT_VERSION, {**facts, **state}, tensors)

    def resume(self, path: Path, facts: Mapping[str, Any], models: Sequence[Binding]) -> None:
        with tensorfile.reading(path, _KIND, _FORMAT_VERSION) as (document, tensors):
            stamps, given = [ModelStamp(**each) for each in document["models"]], dict(document["given"])
        for saved, now, binding in zip(stamps, facts["models"], models, strict=False):
            saved.require_same(binding.shape, "training", _ADVICE)
            require_same_outputs(saved, ModelStamp(**now), binding, _ADVICE)
        if other := [name for name in given | facts["given"] if given.get(name) != facts["given"].get(name)]:
            raise ArgumentError(f"{path} holds a training that differs in its {', '.join(other)}. {_ADVICE}")
        self.step, self.finished = document["step"], document["finished"]
        self.found = TrainingCurve(dict(document["looks"]), document["best"], self.found.unit)
        self.kept = [tensors[f"best/{n}"] for n in range(len(self.parameters))]
        moments: dict[int, dict[str, Tensor]] = {}
        for name, value in tensors.items():
            match name.split("/"):
                case "value", n:
                    self.parameters[int(n)].data.copy_(value)
                case "adam", n, moment:
                    moments.setdefault(int(n), {})[moment] = value
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})


def train(
    parameters: Sequence[Tensor],
    losses: Callable[[int], Iterable[Tensor]],
    held_out: Callable[[], float | Mapping[str, float]],
    steps: int,
    rate: float,
    report: Report,
    cancel: Cancel,
    *,
    checkpoint: TrainingFile | None = None,
    warm_up: int = 0,
    check_every: int = 8,
    patience: int | None = 3,
    unit: tuple[str, float] = ("steps", 1),
    optimizer: Optimizer | None = None,
) -> TrainingCurve:
    """Leave the parameters as they were at the best look. Each report's `partial` gives the curve so far.

    Args:
        parameters: The tensors to train.
        losses: Gives a step's terms one at a time, so that only one graph is held.
        held_out: Gives the loss; or several measures by name, of which the first is the loss.
        steps: The most that are taken.
        rate: It rises to this over `warm_up` steps, and then falls to zero.
        report: Is told of every step.
        cancel: Stops it within a step.
        checkpoint: Written every two minutes, on any interruption, and at the end.
        warm_up: See `rate`.
        check_every: Steps between looks at the held-out data.
        patience: How many looks in a row may bring no gain. None takes every step.
        unit: What progress and the curve count, and how many of it a step has.
        optimizer: In place of Adam: one over these parameters, in one group, whose state is all tensors.
    """
    training, facts = _Training(parameters, unit, optimizer), dict[str, Any]()
    with checkpointing(checkpoint and checkpoint.path, tensorfile.file_kind(_KIND), SAVE_SECONDS) as saving:
        if checkpoint is not None:
            schedule = {"steps": steps, "rate": rate, "schedule": [warm_up, check_every, patience]}
            given = {**checkpoint.given, **schedule, "trained weights": digest_of([x.shape for x in parameters])}
            stamps = [asdict(job_stamp(binding)) for binding in checkpoint.models]
            facts = json.loads(json.dumps({"models": stamps, "given": given}))
            if saving.earlier:
                training.resume(saving.earlier, facts, checkpoint.models)
        while not training.finished:
            stop_if_cancelled(cancel)
            if ((step := training.step) % check_every == 0 or step == steps) and step not in training.found.looks:
                with torch.no_grad():
                    training.look(held_out())
            found = training.found
            training.finished = step == steps or (patience is not None and step - found.best >= check_every * patience)
            saving.reached(partial(training.write, facts))
            name, loss = next(iter(found.looks[found.best].items()))
            report(Progress(step * unit[1], round(steps * unit[1]), f"held-out {name} {loss:.3g}", found.result))
            if not training.finished:
                training.advance(
                    losses, rate * min((step + 1) / (warm_up + 1), (steps - step) / max(1, steps - warm_up))
                )
    training.optimizer.zero_grad()
    for parameter, value in zip(parameters, training.kept, strict=True):
        parameter.data.copy_(value)
    return training.found
