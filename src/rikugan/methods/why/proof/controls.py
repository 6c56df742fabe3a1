"""What a removal is compared with: as many random parts of like size, and the same units off in unrelated text."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rikugan.core.edit import Edit
from rikugan.core.memory import rows_at_once
from rikugan.data import neutral
from rikugan.data.corpus import Corpus
from rikugan.engine import planning
from rikugan.engine.capture import after_bos, capture
from rikugan.engine.forward import FINAL
from rikugan.engine.passes.copying import to_host
from rikugan.engine.scoring import answer_rows
from rikugan.engine.sweep.baseline import may_share_passes
from rikugan.engine.sweep.kernels import fast_kernels
from rikugan.methods.why.proof.trials import RemovalTrials
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.framing import closed
from rikugan.model.inputs.prompts import Encoded, encode
from rikugan.views.why_schema import WhyPart

_DRAWS, _FEWEST_DRAWS, _DRAWS_COST = 5, 3, 3
"""There are fewer where they would cost more than so many forwards."""
_NEAREST = 8
"""A stand-in is one of so many cells that are nearest in size."""
_NEARBY_LAYERS = 2
_UNRELATED_TOKENS, _UNRELATED_IMAGES = 32, 2


class RandomSets(NamedTuple):
    draws: list[list[WhyPart]]
    size: float | None
    """Their summed sizes over the parts' own, as a mean of the draws."""


def random_sets(trials: RemovalTrials, parts: Sequence[WhyPart]) -> RandomSets:
    """For each part, an active one of like size at the same token, within two layers. No draws if there are too few."""
    pool, removed = trials.pool, {*parts, trials.subject.part}
    positions = sorted({part.position for part in parts})
    near = {part: _nearby(trials, part) for part in parts}
    numbers = sorted({number for own in near.values() for number in own})
    values = {site: trials.base.read(site)[positions] for n in numbers for site in pool.layers[n].sites}
    sizes = dict(zip(numbers, to_host([pool.layers[n].sizes(values) for n in numbers]), strict=True))
    own, alike = list[float](), list[list[tuple[WhyPart, float]]]()
    for part in parts:
        row = positions.index(part.position)
        own.append(float(sizes[pool.number_of(part)][row, part.index or 0]))
        rivals = sum(other.position == part.position for other in parts)
        nearest = _nearest({n: sizes[n][row] for n in near[part]}, own[-1], _NEAREST + 2 * rivals)
        alike.append([(pool.layers[n].part(part.position, index), size) for n, index, size in nearest])
    draws = list[dict[WhyPart, float]]()
    costly = trials.cost([options[0][0] for options in alike if options]) * _DRAWS > _DRAWS_COST
    for seed in range(_FEWEST_DRAWS if costly else _DRAWS):
        chooser, drawn = random.Random(seed), dict[WhyPart, float]()
        for options in alike:
            if free := [each for each in options if each[0] not in removed and each[0] not in drawn][:_NEAREST]:
                drawn.update([chooser.choice(free)])
        draws += [drawn] if len(drawn) == len(parts) else []
    if not draws or not sum(own):
        return RandomSets([], None)
    return RandomSets([list(x) for x in draws], sum(sum(x.values()) for x in draws) / len(draws) / sum(own))


def _nearby(trials: RemovalTrials, part: WhyPart) -> list[int]:
    """Layers after the part that is asked about can't reach it, and would be no control."""
    asked, layers = trials.subject.part, [units.part(0, 0).layer or 0 for units in trials.pool.layers]
    last = math.inf if asked is None else max(part.layer or 0, (asked.layer or 0) - 1)
    return [n for n, layer in enumerate(layers) if abs(layer - (part.layer or 0)) <= _NEARBY_LAYERS and layer <= last]


def _nearest(sizes: dict[int, Tensor], size: float, count: int) -> list[tuple[int, int, float]]:
    """(layer's number, unit, size) of the active units whose sizes are nearest in ratio."""
    joined, lengths = torch.cat(list(sizes.values())), torch.tensor([len(x) for x in sizes.values()])
    gaps = (joined / max(size, torch.finfo(torch.float32).tiny)).log().abs()
    places = gaps.topk(min(count, len(gaps)), largest=False).indices
    places = places[joined[places] > 0]
    owners = torch.bucketize(places, lengths.cumsum(0), right=True)
    units = places - (lengths.cumsum(0) - lengths)[owners]
    return list(zip(torch.tensor(list(sizes))[owners].tolist(), units.tolist(), joined[places].tolist(), strict=True))


def unrelated_inputs(binding: Binding) -> list[Encoded]:
    if binding.traits.output == "embedding" or binding.shape.separate_outputs:
        return []  # they give no distribution to take a KL of
    if not binding.traits.reads_text:
        return [encode(binding, image) for image in neutral.images(_UNRELATED_IMAGES)]
    if (tokenizer := binding.vocabulary.tokenizer) is None:
        return []
    if binding.stacks is not None:
        size = min(_UNRELATED_TOKENS, binding.shape.context_length or _UNRELATED_TOKENS)
        return [encode(binding, ids) for ids in Corpus([" ".join(neutral.SENTENCES[::2])], size, 1).windows(binding)]
    opening = after_bos(binding, "a")
    ids = [*opening.ids[: opening.bos], *tokenizer.encode(" ".join(neutral.SENTENCES[::2]), add_special_tokens=False)]
    ids = list(closed(binding, ids, min(_UNRELATED_TOKENS + 1, binding.shape.context_length or len(ids))))
    return [encode(binding, ids)] if len(ids) > 1 and max(ids) < binding.shape.n_tokens else []


def unrelated_kl(trials: RemovalTrials, parts: Sequence[WhyPart], drawn: RandomSets) -> list[float]:
    """The mean KL from the unedited model, with the parts' units off at every token but a sink at position 0.

    For text the same follows for the first random set. For images that would cost too much.
    """
    binding, first = trials.subject.binding, trials.subject.first_blamed
    if not (inputs := unrelated_inputs(binding)):
        return []
    trials.spend(3, "unrelated input")
    sets = [parts, *drawn.draws[:1]] if binding.traits.reads_text else [parts]
    variants = [[], *(trials.pool.removal(parts, slice(first, None)) for parts in sets)]

    def work(runs: Sequence[tuple[Encoded, list[Edit]]]) -> Tensor:
        prompts, edits = zip(*runs, strict=True)
        rows = [
            answer_rows(binding, x)
            if binding.traits.pooled
            else range(binding.shape.source_length(x.ids) or 1, len(x.ids))
            for x in prompts
        ]
        with binding.using(), fast_kernels(binding):
            found = capture(binding, prompts, [FINAL], positions=rows, edits=edits, cancel=trials.cancel).values[FINAL]
            return torch.cat([binding.pool(own[None])[0] for own in found.split([*map(len, rows)])])

    groups = may_share_passes(
        binding, [(prompt, edits) for edits in variants for prompt in inputs], lambda x: len(x[0].ids)
    )
    finals = torch.cat([x for runs in groups for x in planning.in_batches(binding, runs, lambda run: run[0], work)])
    finals, divergences = finals.unflatten(0, (len(variants), -1)), list[Tensor]()
    with binding.using():
        for some in finals.split(rows_at_once(len(variants) * binding.shape.vocab_size, finals.device), 1):
            log_probs = binding.head(some.flatten(0, 1)).log_softmax(-1).unflatten(0, some.shape[:2])
            divergences.append((log_probs[0].exp() * (log_probs[0] - log_probs[1:])).nansum(-1))
    found: list[float] = torch.cat(divergences, 1).mean(1).clamp(min=0).tolist()
    return found
