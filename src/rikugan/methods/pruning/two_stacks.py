"""Prune's scores for an encoder-decoder, whose layers can't be called one by one.

A decoder's block is two layers, which go together and so share a score. Each variant runs the whole model under edits.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from rikugan.core.edit import Edit
from rikugan.core.metrics import divergence
from rikugan.engine.capture import capture
from rikugan.jobs.executor import TaskContext
from rikugan.methods.pruning.measuring import Sums
from rikugan.methods.pruning.predictions import WindowPredictions
from rikugan.methods.pruning.quiz import quiz_of
from rikugan.model import sites
from rikugan.model.inputs.prompts import Encoded
from rikugan.model.seq2seq.stacks import Stacks
from rikugan.model.sites import Site


def block_cosines(stacks: Stacks, worker: TaskContext, window: Sequence[int]) -> list[Tensor]:
    """For each layer, [pos]: the cosine of its block's input and output, at its own stack's tokens."""
    binding, ids = worker.binding, quiz_of(worker.binding, window, worker.cancel).ids
    blocks = map(stacks.layers_of_block, range(binding.shape.n_layers))
    ends = [(Site(block[0], sites.RESID_PRE), Site(block[-1], sites.RESID_POST)) for block in blocks]
    values = capture(binding, [Encoded(ids)], {site for pair in ends for site in pair}, cancel=worker.cancel).values
    found = []
    for first, last in ends:
        own, before, after = binding.shape.working(last, ids), values[first].float(), values[last].float()
        found.append(torch.cosine_similarity(before.to(after.device), after, -1)[own.start : own.stop].cpu().double())
    return found


def block_removals(
    stacks: Stacks, kept: Sequence[int], candidates: Sequence[int], worker: TaskContext, window: Sequence[int]
) -> Sums:
    """As `scores.removals`. A block that is the last of its stack has an infinite loss."""
    binding, quiz = worker.binding, quiz_of(worker.binding, window, worker.cancel)
    gone = [layer for layer in range(binding.shape.n_layers) if layer not in kept]
    whole = WindowPredictions.of(binding, quiz.ids, worker.cancel)

    def losses(dropped: Sequence[int]) -> Tensor:
        if stacks.why_not_without(dropped, binding.shape.n_layers):
            return torch.full((2,), torch.inf)
        side = WindowPredictions.of(binding, quiz.ids, worker.cancel, [*map(Edit.skip, dropped)]) if dropped else whole

        def measure(positions: range) -> Tensor:
            before, after, first = whole.log_probs(positions), side.log_probs(positions), quiz.positions.start
            answers = torch.tensor(quiz.answers[positions.start - first : positions.stop - first], device=after.device)
            return torch.stack([-after.gather(1, answers[:, None]).sum(), divergence(before, after).sum()])

        return whole.summed(measure, quiz.positions).cpu()

    by_block = {block: losses([*gone, *block]) for block in dict.fromkeys(map(stacks.layers_of_block, candidates))}
    loss, kl = torch.stack([by_block[stacks.layers_of_block(layer)] for layer in candidates], 1)
    return {"loss": loss, "kl": kl, "present_loss": losses(gone)[0], "answers": torch.tensor(len(quiz.answers))}
