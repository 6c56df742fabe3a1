"""How few neuron cells cut an answer tenfold, on prompts that the search wasn't tuned on, beside simpler rankings.

Every removal here is made with plain hooks on the transformers model.
"""

from __future__ import annotations

import math
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

import rikugan as rk
from benchmarks.measure import Figure
from benchmarks.why_prompts import HELD_OUT

MODELS = {"smollm2": ("SmolLM2", 8), "gpt2": ("GPT-2", 32)}
PROMPTS = 42
"""The first so many whose likeliest token has p ≥ 0.2, taking one of each kind in turn."""
_SIZES = sorted({round(2 ** (step / 3)) for step in range(58)})
_OURS = "the proof"


def figures() -> Iterator[Figure]:
    for model in MODELS:
        yield from of_model(model)


def of_model(model: str) -> Iterator[Figure]:
    p, (name, most), found = rk.load(model, device="cpu"), MODELS[model], defaultdict[str, list[float]](list)
    for text in _likely(p):
        for measure, value in (measured := _of_prompt(p, text)).items():
            found[measure].append(value)
        print(repr(text), measured, file=sys.stderr, flush=True)
    yield Figure(f"{name}: held-out prompts with p ≥ 0.2", len(found[_OURS]), at_least=40)
    for ranking in (_OURS, "the plain gradient", "the linearised gradient", "activation size", "chance"):
        target = most if ranking == _OURS else None
        yield _median(f"{name}: median cells that cut the answer tenfold, by {ranking}", found[ranking], "", target)
    yield Figure(f"{name}: proofs that found no small set", found[_OURS].count(math.inf))
    yield Figure(f"{name}: largest relative error of `prob_without`", max(found["error"]), at_most=0.01)
    yield _median(f"{name}: share of the probability left without random parts", found["random"])
    yield _median(f"{name}: the random parts' size over the culprits'", found["random size"])
    yield _median(f"{name}: KL on unrelated text, without the culprits", found["kl"], " nats")
    yield _median(f"{name}: the same without random parts", found["random kl"], " nats")


def _likely(p: rk.Prober) -> Iterator[str]:
    count = PROMPTS
    for text in (text for each in zip(*HELD_OUT.values(), strict=True) for text in each):
        if count and _forward(p, text).softmax(-1).max() >= 0.2:
            count -= 1
            yield text


def _of_prompt(p: rk.Prober, text: str) -> dict[str, float]:
    why = p.why(text, progress=False)
    ids, target, proof = torch.tensor([p.processor.encode(text)]), why.metadata["target_id"], why.proof
    assert proof is not None
    prob, activations, gradients = _plain_gradient(p.model, ids, target)
    rankings = {
        "the plain gradient": activations * gradients,
        "the linearised gradient": why["neuron"].clone(),
        "activation size": activations.abs(),
        "chance": torch.rand(activations.shape, generator=torch.Generator().manual_seed(0)),
    }
    found = _fewest(p.model, ids, target, prob, rankings) | {_OURS: math.inf}
    if proof.found:
        kept = torch.ones_like(activations)
        for part in why.culprits:
            kept[part.layer, part.position, part.index] = 0
        without = float(_probs(p.model, ids, target, kept[None]))
        found[_OURS] = len(why.culprits) if without <= prob / 10 else math.inf
        found |= {"error": abs(proof.prob_without / without - 1), "kl": proof.unrelated_kl or 0}
    if proof.found and proof.random_size is not None and proof.random_unrelated_kl is not None:
        found |= {"random": statistics.mean(proof.random_probs) / prob, "random size": proof.random_size}
        found["random kl"] = proof.random_unrelated_kl
    return found


def _fewest(model: Any, ids: Tensor, target: int, prob: float, rankings: dict[str, Tensor]) -> dict[str, float]:
    """For each ranking, how many of its top cells suffice: by bisection over sizes that are 26% apart."""
    places = []
    for scores in rankings.values():
        scores[:, 0] = -math.inf
        order = scores.flatten().argsort(descending=True)
        places.append(torch.empty(len(order)).scatter_(0, order, torch.arange(len(order)).float()).view(scores.shape))
        places[-1][:, 0] = math.inf
    sizes, ranks = torch.tensor([*_SIZES, math.inf]), torch.stack(places)
    low, high = torch.zeros(len(ranks), dtype=torch.long), torch.full([len(ranks)], len(_SIZES))
    while (open_ := low < high).any():
        middle = (low + high)[open_] // 2
        enough = _probs(model, ids, target, ranks[open_] >= sizes[middle, None, None, None]) <= prob / 10
        low[open_], high[open_] = low[open_].where(enough, middle + 1), middle.where(enough, high[open_])
    return dict(zip(rankings, sizes[high].tolist(), strict=True))


@contextmanager
def _at_neurons(model: Any, change: Callable[[int, Tensor], Tensor]) -> Iterator[None]:
    outputs = [module for name, module in model.named_modules() if name.endswith(("mlp.c_proj", "mlp.down_proj"))]
    with ExitStack() as hooks:
        for layer, module in enumerate(outputs):
            hooks.enter_context(module.register_forward_pre_hook(lambda _, args, n=layer: (change(n, args[0]),)))
        yield


@torch.no_grad()
def _probs(model: Any, ids: Tensor, target: int, kept: Tensor) -> Tensor:
    """[run], for masks [run, layer, pos, neuron]."""
    with _at_neurons(model, lambda layer, x: x * kept[:, layer]):
        return model(ids.expand(len(kept), -1), logits_to_keep=1).logits[:, -1].softmax(-1)[:, target]


def _plain_gradient(model: Any, ids: Tensor, target: int) -> tuple[float, Tensor, Tensor]:
    """The probability; and the activations and the gradients of its log-odds, [layer, pos, neuron]."""
    seen = list[Tensor]()

    def note(layer: int, x: Tensor) -> Tensor:
        seen.append(x if x.requires_grad else x.requires_grad_())
        return x

    with _at_neurons(model, note):
        logits = model(ids, logits_to_keep=1).logits[0, -1]
    odds = logits[target] - logits[torch.arange(len(logits)) != target].logsumexp(0)
    return odds.sigmoid().item(), torch.cat(seen).detach(), torch.cat(torch.autograd.grad(odds, seen))


@torch.no_grad()
def _forward(p: rk.Prober, text: str) -> Tensor:
    return p.model(torch.tensor([p.processor.encode(text)])).logits[0, -1]


def _median(name: str, values: list[float], unit: str = "", at_most: float | None = None) -> Figure:
    ordered = sorted(values)
    low, high = ordered[len(ordered) // 4], ordered[3 * len(ordered) // 4]
    note = f"quartiles {low:,.6g} to {high:,.6g}; largest {ordered[-1]:,.6g}; {len(ordered)} prompts"
    return Figure(name, statistics.median(ordered), unit, at_most, note=note)
