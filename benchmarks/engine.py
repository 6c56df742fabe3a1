"""What recording costs, against plain transformers on the same model in the same process."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

import rikugan as rk
from benchmarks.measure import Figure, ratio
from rikugan.model.identity.watch import Watch
from rikugan.model.loading import hub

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
    yield from _lists(p)
    yield from _identity(p)
    rec = p.generate(IDS, max_tokens=200, stop_at_eos=False)
    yield Figure("Recording of 128 + 200 tokens", rec.nbytes / 1e6, " MB", at_most=150)
    lean = p.generate(IDS, max_tokens=200, stop_at_eos=False, lean=True)
    yield Figure("Lean recording of 128 + 200 tokens", lean.nbytes / 1e6, " MB", at_most=40)
    assert torch.allclose(lean["blocks.5.mlp.hook_post"], rec["blocks.5.mlp.hook_post"], atol=1e-3)
    with tempfile.TemporaryDirectory() as folder:
        p.generate("The Eiffel Tower is in", max_tokens=40).to_html(file := Path(folder) / "replay.html")
        yield Figure("HTML replay of 40 tokens", file.stat().st_size / 1e6, " MB", at_most=15)


def _lists(p: rk.Prober) -> Iterator[Figure]:
    prompts = [IDS[first : first + length] for first, length in enumerate(range(9, 17))]
    ids = torch.tensor([[0] * (16 - len(prompt)) + prompt for prompt in prompts], device=p.model.device)

    def plain() -> object:
        options = {"max_new_tokens": 20, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        return p.model.generate(ids, attention_mask=ids > 0, **options)[:, 16:].tolist()

    def recorded() -> list[rk.Recording]:
        return p.generate(prompts, 20, stop_at_eos=False)

    assert [rec.token_ids[rec.prompt_length :] for rec in recorded()] == plain()
    yield ratio("Recorded generation of 20 tokens for 8 prompts, over a plain batch", recorded, plain, 10, 1.15)
    yield ratio(
        "A run of those 8 prompts, over one at a time",
        partial(p.run, prompts),
        lambda: [p.run(prompt) for prompt in prompts],
        10,
        1,
    )


def _identity(p: rk.Prober) -> Iterator[Figure]:
    file = hub.cached_file(p.shape.name, "model.safetensors", "main")
    assert file is not None
    yield ratio(
        "Taking the identity, over reading the checkpoint's file", lambda: Watch(p.model), file.read_bytes, 10, 1
    )
    yield ratio(
        "Reading every weight again, over a run of 8 tokens",
        partial(p.binding.latest, read=True),
        partial(p.run, IDS[:8]),
        20,
    )
    watch = p.binding.watch

    def unchecked() -> object:
        with watch.alone():
            return p.run(IDS[:8])

    yield ratio("A run of 8 tokens, over the same with no check", partial(p.run, IDS[:8]), unchecked, 300, 1.03)
