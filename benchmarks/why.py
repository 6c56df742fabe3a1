"""What a why costs, in plain forwards of the same model in the same process. Times are CPU times on one thread."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle

import torch

import rikugan as rk
from benchmarks.measure import Figure, ratio
from benchmarks.why_prompts import HELD_OUT

MODELS = {"GPT-2": "openai-community/gpt2", "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
SHORT = [texts[0] for texts in HELD_OUT.values()]
LONG = ". ".join([*HELD_OUT["grammar"], *HELD_OUT["idioms"], "Anna is from Rome, the capital of"])
"""Only its end is used."""
_LONG_TOKENS = 128


def figures() -> Iterator[Figure]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        for name, repository in MODELS.items():
            p = rk.load(repository, device="cpu")
            yield from costs(f"short prompts on {name}", p, [p.processor.encode(x) for x in SHORT], len(SHORT))
            yield from costs(f"{_LONG_TOKENS} tokens on {name}", p, [p.processor.encode(LONG)[-_LONG_TOKENS:]], 3)
    finally:
        torch.set_num_threads(threads)


@torch.no_grad()
def plain_forward(p: rk.Prober, ids: list[int]) -> object:
    return p.model(torch.tensor([ids]), logits_to_keep=1, use_cache=False).logits


def costs(name: str, p: rk.Prober, prompts: Sequence[list[int]], pairs: int) -> Iterator[Figure]:
    """Each pair takes the next prompt. The proof starts from scores that are already made."""

    def over_a_forward(what: str, work: Callable[[int], object], pairs: int, at_most: float) -> Figure:
        ours, plain = cycle(range(len(prompts))), cycle(prompts)
        sides = lambda: work(next(ours)), lambda: plain_forward(p, next(plain))
        return ratio(f"{what} of {name}, over a plain forward", *sides, pairs, at_most, clock=time.process_time)

    scored = [p.why(ids, prove=False) for ids in prompts]
    yield over_a_forward("Scores", lambda n: p.why(prompts[n], prove=False), 2 * pairs, 3)
    yield over_a_forward(
        "The proof and a 30-node graph", lambda n: scored[n].prove(progress=False).graph(30, progress=False), pairs, 40
    )
