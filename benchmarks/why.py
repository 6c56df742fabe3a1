"""What a why costs, in plain forwards of the same model in the same process."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

import rikugan as rk
from benchmarks.measure import Figure, ratio

MODELS = {"GPT-2": "openai-community/gpt2", "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
PROMPT = "When Mary and John went to the store, John gave a drink to"
LONG = list(range(1000, 1128))


def figures() -> Iterator[Figure]:
    for name, repository in MODELS.items():
        yield from score_costs(name, rk.load(repository))


@torch.no_grad()
def plain_forward(p: rk.Prober, ids: list[int]) -> object:
    return p.model(torch.tensor([ids], device=p.model.device), logits_to_keep=1, use_cache=False).logits.cpu()


def score_costs(name: str, p: rk.Prober) -> Iterator[Figure]:
    for ids, pairs in ((p.run(PROMPT).token_ids, 30), (LONG, 10)):
        scores, plain = partial(p.why, ids, prove=False), partial(plain_forward, p, ids)
        yield ratio(f"Scores of {len(ids)} tokens on {name}, over a plain forward", scores, plain, pairs, 3)
