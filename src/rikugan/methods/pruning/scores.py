"""Three scores for each layer, from the cheapest guess to the measurement.

Block Influence = 1 − mean over tokens of cos(block input, block output). Angular distance = arccos/π of the same cosine
across n blocks, at each window's last token. Both take one pass a window. Damage runs the model without each layer.

A cosine has no scale, so an attention sink can't outweigh the other tokens: Block Influence counts all but the BOS.
Angular distance rests on one token, and so takes the last that is no sink.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from rikugan.core.errors import ArgumentError, at_least
from rikugan.engine.sinks import find_sinks, lengths_of
from rikugan.jobs.executor import TaskContext
from rikugan.methods.pruning import two_stacks
from rikugan.methods.pruning.measuring import CorpusPasses, Measured, Sums
from rikugan.methods.pruning.plan import PrunePlan
from rikugan.methods.pruning.predictions import damage_of, measure_of, outputs_from
from rikugan.methods.pruning.quiz import quiz_of
from rikugan.methods.pruning.stack import Stack
from rikugan.model.inputs.prompts import opening_id

_DIRECTION_ONLY = (
    "It sees direction only, so a low score suggests a layer to test; it doesn't show that the layer can go."
)
_ONE_AT_A_TIME = "Each layer was removed alone, on this corpus. Damages don't add up: evaluate a plan as a whole."


def _cosines(worker: TaskContext, ids: Sequence[int]) -> Sums:
    if (stacks := worker.binding.stacks) is not None:
        own = two_stacks.block_cosines(stacks, worker, ids)
        return {"cosine": torch.stack([each.sum() for each in own]), "counted": torch.tensor([*map(len, own)])}
    first = int(ids[0] == opening_id(worker.binding))
    streams = (x[first:].float() for x in Stack(worker.binding, ids, worker.cancel).streams)
    by_layer = [torch.cosine_similarity(before.to(after.device), after, -1) for before, after in pairwise(streams)]
    cosines = torch.stack([each.to(by_layer[0].device) for each in by_layer]).cpu().double()
    return {"cosine": cosines.sum(1), "counted": torch.tensor(cosines.shape[1])}


def _angles(n: int, worker: TaskContext, ids: Sequence[int]) -> Sums:
    if (stacks := worker.binding.stacks) is not None:
        ends = torch.stack([each[-1] for each in two_stacks.block_cosines(stacks, worker, ids)])
        return {"angle": ends.clamp(-1, 1).arccos() / math.pi}
    streams = Stack(worker.binding, ids, worker.cancel).streams
    words = (~find_sinks(len(ids), map(lengths_of, streams[1:]))).nonzero()[:, 0].tolist()
    last = torch.stack([stream[max(words, default=-1)].cpu() for stream in streams]).double()
    return {"angle": torch.cosine_similarity(last[:-n], last[n:], -1).clamp(-1, 1).arccos() / math.pi}


def block_influence(reading: CorpusPasses) -> Measured:
    sums = reading.total(_cosines)
    score = 1 - sums["cosine"] / sums["counted"]
    return reading.result("block_influence", _DIRECTION_ONLY, {"score": score}, list(map(str, range(len(score)))))


def angular_distance(reading: CorpusPasses, n: int) -> Measured:
    if at_least(n, 1, "n") >= (n_layers := reading.binding.shape.n_layers):
        raise ArgumentError(f"n is {n}, but a run of blocks to drop must be shorter than all {n_layers}.")
    if n > 1 and reading.binding.stacks is not None:
        raise ArgumentError("An encoder-decoder's blocks are scored one at a time, since it has two streams. Use n=1.")
    sums = reading.total(partial(_angles, n))
    labels = [str(first) if n == 1 else f"{first}–{first + n - 1}" for first in range(n_layers - n + 1)]
    return reading.result("angular_distance", _DIRECTION_ONLY, {"score": sums["angle"] / sums["windows"]}, labels, n=n)


def removals(
    kept: Sequence[int], candidates: Sequence[int], worker: TaskContext, ids: Sequence[int], *, with_kl: bool = False
) -> Sums:
    """The loss of the `kept` layers, and without each candidate too. Each starts from the stream before its cut.

    For a model that predicts no words, both the "loss" and the "kl" are its damage.
    """
    if (stacks := worker.binding.stacks) is not None:
        return two_stacks.block_removals(stacks, kept, candidates, worker, ids)
    binding = worker.binding
    quiz = quiz_of(binding, ids) if binding.traits.gives_words else None
    stack = Stack(binding, ids if quiz is None else quiz.ids, worker.cancel)
    if quiz is None:
        whole = outputs_from(binding, ids, stack.streams[-1])
    original = stack.log_probs(stack.streams[-1], quiz) if quiz is not None and with_kl else None

    def losses(last: Tensor, original: Tensor | None = None) -> Tensor:
        if quiz is None:
            return damage_of(binding.shape, whole, outputs_from(binding, ids, last)).repeat(2)
        return stack.losses(last, quiz, original)

    stream, found = stack.streams[0], {}
    for index, layer in enumerate(kept):
        if layer in candidates:
            found[layer] = losses(stack.through(stream, kept[index + 1 :]), original)
        stream = stack.streams[layer + 1] if index == layer else stack.through(stream, [layer])
    loss, kl = torch.stack([found[layer] for layer in candidates], 1)
    return {
        "loss": loss,
        "kl": kl,
        "present_loss": losses(stream)[0],
        "answers": torch.tensor(len(whole if quiz is None else quiz.answers)),
    }


def damage(reading: CorpusPasses, without: PrunePlan) -> Measured:
    shape = reading.binding.shape
    layers = without.kept(shape)
    sums = reading.total(partial(removals, layers, layers, with_kl=True))
    n = sums["answers"]
    found, facts = {"score": sums["kl"] / n}, dict[str, Any]()
    if shape.traits.gives_words:
        found["perplexity"] = (sums["loss"] / n).exp()
        facts["plan_perplexity" if without.drop else "original_perplexity"] = float((sums["present_loss"] / n).exp())
    else:
        facts["measure"] = measure_of(shape)
    blank = torch.full((shape.n_layers,), math.nan, dtype=torch.float64)
    tensors = {name: blank.index_copy(0, torch.tensor(layers), values) for name, values in found.items()}
    caveat = _ONE_AT_A_TIME + f" Layers {list(without.drop)} were gone already, and not healed." * bool(without.drop)
    labels = list(map(str, range(shape.n_layers)))
    return reading.result("damage", caveat, tensors, labels, **facts, without=list(without.drop))
