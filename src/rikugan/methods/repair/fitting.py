"""Training a low-rank change of each attention's and each MLP's output matrix.

Each factor is measured in units of its matrix's own input and output, so one rate suits streams of any size.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rikugan.core.errors import ArgumentError, at_least, whole_number
from rikugan.core.files import PathLike
from rikugan.core.progress import Report
from rikugan.engine.capture import capture
from rikugan.engine.forward import FINAL
from rikugan.engine.runs import Cancel
from rikugan.jobs.training import TrainingCurve, TrainingFile, digest_of, train
from rikugan.methods.layers import Layers, chosen_layers
from rikugan.methods.repair.examples import Predictor, Teaching, losses
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import Encoded
from rikugan.model.low_rank import Factors, LowRank, low_rank

RATE = 0.01
_FEWEST_STEPS, _TURNS = 16, 8
"""By default there are enough steps for each prompt to be trained on so many times."""
_SAMPLED_TOKENS = 32
_READING = 64.0
"""How far one step at the rate 1 can move what a factor reads. Reading 1, it writes as much as `up` holds."""


class Lesson(NamedTuple):
    """Examples of one kind."""

    trained: list[Teaching]
    stopping: list[Teaching]
    weight: float
    size: int
    """How many go in a step."""

    def at(self, step: int) -> list[Teaching]:
        return [
            self.trained[(step * self.size + n) % len(self.trained)] for n in range(min(self.size, len(self.trained)))
        ]


@dataclass(frozen=True)
class FitSettings:
    rank: int
    layers: Layers
    steps: int | None
    rate: float
    seed: int
    checkpoint: PathLike | None
    report: Report
    cancel: Cancel

    def __post_init__(self) -> None:
        if not (isinstance(self.rate, int | float) and 0 < self.rate < 1):
            raise ArgumentError(f"The rate is {self.rate!r:.40}, but it must lie between 0 and 1.")
        at_least(self.rank, 1, "rank")
        at_least(1 if self.steps is None else self.steps, 1, "steps")
        whole_number(self.seed, "seed")


def fit(
    models: Sequence[Binding], lessons: Sequence[Lesson], settings: FitSettings, effort: int = 1
) -> tuple[LowRank, TrainingCurve]:
    """The first model is changed, and the others taught. The first lesson is the text to keep, the last the prompts.

    `effort` multiplies the default number of steps.
    """
    binding, lessons, cancel = models[0], [each for each in lessons if each.trained], settings.cancel
    n_layers = binding.shape.n_layers
    layers = range(n_layers) if settings.layers is None else chosen_layers(settings.layers, n_layers)
    raw = low_rank(binding, settings.rank, layers, ("O", "out"), settings.seed)
    units = _units(binding, raw, [each.prompt for each in lessons[0].trained], cancel)

    def change() -> LowRank:
        scaled = {path: map(torch.mul, own, units[path]) for path, own in raw.factors.items()}
        found = {path: Factors(*own) for path, own in scaled.items()}  # type: ignore[arg-type]
        return LowRank(found, binding.shape.fingerprint)

    def model() -> Predictor:
        return Predictor(binding, cancel, change())

    def terms(step: int) -> Iterator[Tensor]:
        return losses(binding, model, [(each.at(step), each.weight) for each in lessons])

    def held_out() -> float:
        return float(sum(losses(binding, model, [(each.stopping, each.weight) for each in lessons])))

    steps = settings.steps or effort * max(_FEWEST_STEPS, _TURNS * len(lessons[-1].trained) // lessons[-1].size)
    file = None
    if settings.checkpoint is not None:
        data = [[_digested(x.prompt) for x in (*each.trained, *each.stopping)] for each in lessons]
        wanted = [x.ids[range(len(x.ids)), x.probs.argmax(1)].tolist() for x in lessons[-1].trained]
        given = {"examples": digest_of([data, wanted]), "layers": list(layers), "seed": settings.seed}
        file = TrainingFile(settings.checkpoint, models, given)
    curve = train(raw.parameters(), terms, held_out, steps, settings.rate, settings.report, cancel, checkpoint=file)
    found = {path: Factors(*(nn.Parameter(x.detach()) for x in own)) for path, own in change().factors.items()}
    return LowRank(found, binding.shape.fingerprint), curve


def _digested(prompt: Encoded) -> Any:
    pixels = [float(x.double().sum()) for x in prompt.media.inputs.values()] if prompt.media else []
    return [prompt.ids, prompt.spans, pixels]


@torch.no_grad()
def _units(binding: Binding, raw: LowRank, prompts: Sequence[Encoded], cancel: Cancel) -> dict[str, tuple[float, ...]]:
    """Of each `down` and `up`. They go by medians, since an attention sink is far larger than other tokens."""
    seen = {path: list[Tensor]() for path in raw.factors}

    def note(path: str, module: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
        given = args[0] if args else next(iter(kwargs.values()))
        sizes = given.float().abs().sum(-1), output.float().square().mean(-1).sqrt()
        seen[path].append(torch.stack([size.flatten().cpu() for size in sizes], 1))

    totals = torch.tensor([len(x.ids) for x in prompts]).cumsum(0)
    with binding.using(), ExitStack() as hooks:
        for path in seen:
            module = binding.model.get_submodule(path)
            hooks.enter_context(module.register_forward_hook(partial(note, path), with_kwargs=True))
        for prompt in prompts[: int((totals < _SAMPLED_TOKENS).sum()) + 1]:
            capture(binding, [prompt], [FINAL], cancel=cancel)
    usual = {path: torch.cat(sizes).median(0).values.tolist() for path, sizes in seen.items()}
    return {path: (_READING / (given or 1), output or 1) for path, (given, output) in usual.items()}
