"""Indexing GPT-2 against plain forwards as far as the same layer, and its memory at ten times the corpus."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import torch

import rikugan as rk
from benchmarks.measure import SHARED, Figure, peak_bytes, ratio
from rikugan.methods.sae.dictionary import Dictionary

BOOK = SHARED / "corpus" / "pride-and-prejudice.txt"
LAYER, WINDOW, WINDOWS, BATCH = 6, 128, 64, 8


def figures() -> Iterator[Figure]:
    if not BOOK.is_file():
        return
    p, corpus = rk.load("gpt2"), rk.Corpus(BOOK, WINDOW, WINDOWS)
    ids = torch.tensor(list(corpus.windows(p)), device=p.binding.device)
    trunk = copy.deepcopy(p.model.transformer)
    del trunk.h[LAYER + 1 :]

    @torch.inference_mode()
    def forwards() -> list[float]:
        return [float(trunk(batch, use_cache=False).last_hidden_state[0, 0, 0]) for batch in ids.split(BATCH)]

    for name, units in (("3,072 neurons", f"blocks.{LAYER}.mlp.hook_post"), ("4,096 features", _dictionary())):
        title = f"Indexing {name} at layer {LAYER}, over plain forwards that far"
        yield ratio(title, partial(_index, p, units, corpus), forwards, 3, at_most=1.3)
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        small, large = fresh.map(_peak, (WINDOWS, 10 * WINDOWS))
    note = f"{large / 1e6:.0f} MB for {10 * WINDOWS * WINDOW:,} tokens over {small / 1e6:.0f} MB; layer 0's neurons"
    yield Figure("Peak memory of indexing ten times the corpus", large / small, "×", at_most=1.05, note=note)


def _peak(n_windows: int) -> int:
    _index(rk.load("gpt2", device="cpu"), "blocks.0.mlp.hook_post", rk.Corpus(BOOK, WINDOW, n_windows))
    return peak_bytes()


def _index(p: rk.Prober, units: Any, corpus: rk.Corpus) -> None:
    with tempfile.TemporaryDirectory() as folder:
        p.index(units, corpus, folder, progress=False)


def _dictionary() -> Dictionary:
    """Random directions cost what trained ones do."""
    directions = torch.randn(4096, 768, generator=torch.Generator().manual_seed(0)) / 768**0.5
    tensors = {"W_enc": directions.T.contiguous(), "W_dec": directions}
    tensors |= {"b_enc": torch.zeros(4096), "b_dec": torch.zeros(768)}
    return Dictionary("topk", f"blocks.{LAYER}.hook_resid_post", tensors, k=32)
