"""A scan against the two models' plain forwards, its memory at ten times the corpus, and the cost of a spectrum."""

from __future__ import annotations

import copy
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch

import rikugan as rk
from benchmarks.measure import SHARED, Figure, peak_bytes, ratio, seconds
from rikugan.methods.diff import spectra

BOOK = SHARED / "corpus" / "pride-and-prejudice.txt"
WINDOW, WINDOWS, BATCH = 128, 16, 8


def figures() -> Iterator[Figure]:
    if BOOK.is_file():
        yield speed()
        yield memory()
    yield spectrum()


def speed() -> Figure:
    d, corpus = _diff("distilbert/distilgpt2"), rk.Corpus(BOOK, WINDOW, BATCH)
    ids = torch.tensor(list(corpus.windows(d.tuned)))

    @torch.inference_mode()
    def forwards() -> list[float]:
        models = (d.base.model, d.tuned.model)  # type: ignore[attr-defined]
        return [float(model(x, use_cache=False).logits[0, 0, 0]) for x in ids.split(BATCH) for model in models]

    title = f"A scan of {ids.numel():,} tokens, over both models' plain forwards"
    return ratio(title, lambda: d.scan(corpus, progress=False), forwards, 3, at_most=1.2, clock=time.process_time)


def memory() -> Figure:
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        small, large = fresh.submit(_peaks).result()
    note = f"{large / 1e6:.0f} MB for {10 * WINDOWS * WINDOW:,} tokens over {small / 1e6:.0f} MB"
    return Figure("Peak memory of a scan of ten times the corpus", large / small, "×", at_most=1.05, note=note)


def _peaks() -> list[int]:
    """Two layers of Pythia are enough: what could grow is kept after the passes, whatever their depth."""
    whole = rk.load("EleutherAI/pythia-70m", device="cpu")
    d, found = _diff(whole.prune.build([2, 3, 4, 5]), whole.processor), []
    for count in (WINDOWS, 10 * WINDOWS):
        d.scan(rk.Corpus(BOOK, WINDOW, count), progress=False)
        found.append(peak_bytes())
    return found


def spectrum() -> Figure:
    """Of one of a 7B model's 4,096-square matrices."""
    before, noise = torch.randn(2, 4096, 4096, generator=torch.Generator().manual_seed(0))
    after, device = before + 0.01 * noise, torch.device("cpu")
    ours = seconds(lambda: spectra.of_difference(before, after, device), time.process_time)
    full = seconds(lambda: torch.linalg.eigvalsh((after - before).T @ (after - before)), time.process_time)
    note = f"{ours:.2f} s over {full:.1f} s"
    return Figure("Rank and directions of a wide matrix's change, over its exact spectrum", ours / full, "×", note=note)


def _diff(given: object, processor: object = None) -> rk.ModelDiff:
    base = rk.load(given, device="cpu") if isinstance(given, str) else rk.Prober(given, processor)
    tuned = copy.deepcopy(base.model)
    tuned.get_submodule(base.binding.parts.blocks[1].mlp_down.path).weight.data *= 0.5  # type: ignore[union-attr]
    return rk.diff(base, tuned)
