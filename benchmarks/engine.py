"""What recording costs, against plain transformers on the same model in the same process."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

import rikugan as rk
from benchmarks.measure import Figure, ratio

IDS = list(range(1000, 1128))


def figures() -> Iterator[Figure]:
    p = rk.load("openai-community/gpt2")
    batch = torch.tensor([IDS], device=p.model.device)

    @torch.no_grad()
    def plain_forward() -> object:
        return p.model(batch, logits_to_keep=1, use_cache=False).logits.cpu()

    def recorded_forward() -> object:
        rec = p.run(IDS)
        return rec, rec.logits(-1)

    def plain_generation() -> object:
        return p.model.generate(
            batch[:, :16], max_new_tokens=32, do_sample=False, eos_token_id=None, pad_token_id=0
        ).cpu()

    yield ratio("Recorded 128-token forward", recorded_forward, plain_forward, 60, 1.10)
    yield ratio(
        "Recorded generation of 32 tokens",
        lambda: p.generate(IDS[:16], 32, stop_at_eos=False),
        plain_generation,
        30,
        1.10,
    )
    rec = p.generate(IDS, max_tokens=200, stop_at_eos=False)
    yield Figure("Recording of 128 + 200 tokens", rec.nbytes / 1e6, " MB", at_most=150)
    with tempfile.TemporaryDirectory() as folder:
        p.generate("The Eiffel Tower is in", max_tokens=40).to_html(file := Path(folder) / "replay.html")
        yield Figure("HTML replay of 40 tokens", file.stat().st_size / 1e6, " MB", at_most=15)
