"""Sweeps on GPT-2: over many prompts, with a function as the metric, and beside TransformerLens.

The peer must give the same scores. It is given a batch of pairs at once, as people run it, and is timed only once.
On some processors part of a gain comes from multiplying through oneDNN, so each row also says what is left without.
"""

from __future__ import annotations

import json
import math
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch
from torch.overrides import TorchFunctionMode

import rikugan as rk
from benchmarks.measure import Figure, Work, ratio
from examples.ioi_pairs import pairs

CLEAN = "When Mary and John went to the store, John gave a drink to"
CORRUPT = {
    "three names changed": "When Alice and Peter went to the store, Frank gave a drink to",
    "one name changed": "When Mary and John went to the store, Mary gave a drink to",
}
SWEEPS = {"head": ("z", "12 × 12 head sweep"), "position": ("resid_pre", "Layer × position sweep")}
PEER = [str(Path(sys.prefix) / "peers" / "bin" / "python"), str(Path(__file__).with_name("peer_transformer_lens.py"))]


def figures() -> Iterator[Figure]:
    p = rk.load("openai-community/gpt2", device="cpu")
    yield from _many_prompts(p)
    yield _function_metric(p)
    with _peer() as peer:
        for corruption, corrupt in CORRUPT.items():
            for over in SWEEPS:
                yield _one_pair(p, peer, rk.Pair(CLEAN, corrupt, " Mary", " John"), over, corruption)
    yield from _scaling(p)


def batch(n: int = 16) -> Iterator[Figure]:
    p, some = rk.load("openai-community/gpt2", device="cpu"), _alike(n)
    theirs, expected = _timed_peer(p, some)
    sweep = partial(p.causal.patch("z", "head").run, progress=False)
    sweep(some[:1])
    ours, found = _timed(partial(sweep, some))
    torch.testing.assert_close(found["score"].flatten(1), expected, atol=1e-3, rtol=0)
    with _without_onednn():
        plain, _ = _timed(partial(sweep, some))
        with _ProductCounter() as counter:
            sweep(some[:1])
    name = f"Head sweep over {n} pairs, three names changed: TransformerLens's time for one batch over ours"
    note = f"{theirs:.0f} s over {ours:.1f} s; {theirs / plain:.2g}× without oneDNN"
    yield Figure(name, theirs / ours, "×", at_least=4, note=note)
    rates, done = _rates_of_products(), n * counter.operations
    note = (
        f"{done / ours / 1e9:.0f} of {max(rates) / 1e9:.0f} GFLOP/s; "
        f"without oneDNN, {done / plain / 1e9:.0f} of {rates[0] / 1e9:.0f}"
    )
    yield Figure("That sweep, of the machine's rate of matrix products", done / ours / max(rates), note=note)


def with_tolerance(n: int = 64, tolerance: float = 0.01) -> Iterator[Figure]:
    """The exact means are the peer's."""
    p, some = rk.load("openai-community/gpt2", device="cpu"), _alike(n)
    theirs, scores = _timed_peer(p, some)
    sweep = partial(p.causal.patch("z", "head").run, progress=False)
    ends = p.causal.patch("z", "layer", [-1]).run(some, progress=False)
    exact = (scores.mean(0) - ends["baseline"].mean()) / (ends["source_score"] - ends["baseline"]).mean()
    ours, found = _timed(partial(sweep, some, tolerance=tolerance))
    with _without_onednn():
        plain, _ = _timed(partial(sweep, some, tolerance=tolerance))
    name = f"Head sweep over {n} pairs with tolerance={tolerance}: TransformerLens's time for one batch over ours"
    counts, means = found["count"].flatten(), found["normalized"].flatten()
    note = f"{theirs:.0f} s over {ours:.1f} s; {theirs / plain:.2g}× without oneDNN"
    yield Figure(name, theirs / ours, "×", at_least=12, note=note)
    note = f"cells took {int(counts.min())} to {int(counts.max())} pairs, {counts.float().mean():.1f} on average"
    yield Figure(
        "Its largest error in a normalized mean", float((means - exact).abs().max()), at_most=tolerance, note=note
    )
    best, expected = (set(x.abs().topk(10).indices.tolist()) for x in (means, exact))
    yield Figure("Its top ten heads that are the exact sweep's", len(best & expected), at_least=10)


def _alike(n: int) -> list[rk.Pair]:
    """Of one template, since the peer's batch needs one length."""
    return [pair for pair in pairs(6 * n + 12) if str(pair.clean).startswith("When")][:n]


def _many_prompts(p: rk.Prober) -> Iterator[Figure]:
    """The edit is in the first block, so that no layer is spared. The plain passes unembed one position, as we do."""
    some = pairs(32)
    ids = [p.processor.encode(pair.clean) for pair in some]
    padded = torch.tensor([own + own[-1:] * (max(map(len, ids)) - len(own)) for own in ids])

    def plain() -> None:
        with torch.no_grad():
            for _ in range(2):
                p.model(padded, use_cache=False, logits_to_keep=1)

    ours = partial(p.sweep, some, [rk.Edit.zero("blocks.0.attn.hook_z", heads=[1])], progress=False)
    name = "32 prompts with one edit, over two batched plain passes"
    yield ratio(name, ours, plain, 4, at_most=1.25)
    with _without_onednn():
        yield ratio(f"{name}, without oneDNN", ours, plain, 4, at_most=1.25)


def _function_metric(p: rk.Prober) -> Figure:
    right, wrong = p.processor.encode(" Mary John")
    sweep = partial(p.causal.patch("z", "head").run, CORRUPT["three names changed"], CLEAN, progress=False)
    own = partial(sweep, lambda logits: logits[-1, right] - logits[-1, wrong])
    name = "A head sweep with a function of the last position as its metric, over a built-in one"
    return ratio(name, own, partial(sweep, rk.LogitDiff(right, wrong)), 4, at_most=1.5)


class _ProductCounter(TorchFunctionMode):
    """Of GPT-2's layers. PyTorch's own counter hooks every module, which would make the sweep run whole."""

    operations = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.addmm:
            self.operations += 2 * len(args[1]) * args[2].numel()
        return func(*args, **kwargs or {})


def _rates_of_products() -> tuple[float, float]:
    """In operations a second, for a product of the size of GPT-2's MLP: by PyTorch's default, and through oneDNN."""
    x, weight = torch.randn(1024, 768), torch.randn(3072, 768)
    default, onednn = (
        min(_timed(partial(torch.nn.functional.linear, given, weight))[0] for _ in range(20))
        for given in (x, x.to_mkldnn() if torch.backends.mkldnn.is_available() else x)
    )
    return 2 * len(x) * weight.numel() / default, 2 * len(x) * weight.numel() / onednn


@contextmanager
def _without_onednn() -> Iterator[None]:
    with mock.patch("rikugan.engine.sweep.kernels.LEAST_WIDTH", math.inf):
        yield


def _timed(work: Work) -> tuple[float, Any]:
    start = time.perf_counter()
    found = work()
    return time.perf_counter() - start, found


def _peer() -> subprocess.Popen[str]:
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    return subprocess.Popen(PEER, **pipes, env=os.environ | {"PYTHONSAFEPATH": "1"})


def _ask(p: rk.Prober, peer: Any, some: list[rk.Pair], over: str | None) -> torch.Tensor:
    """[pair, cell]"""
    asked = {side: [p.processor.encode(getattr(x, side)) for x in some] for side in ("clean", "corrupt")}
    asked |= {side: [p.processor.encode(getattr(x, side))[0] for x in some] for side in ("answer", "wrong")}
    print(json.dumps({**asked, "over": over}), file=peer.stdin, flush=True)
    return torch.tensor(json.loads(peer.stdout.readline()))


def _timed_peer(p: rk.Prober, some: list[rk.Pair]) -> tuple[float, torch.Tensor]:
    with _peer() as peer:
        _ask(p, peer, some, None)
        return _timed(partial(_ask, p, peer, some, "head"))


def _one_pair(p: rk.Prober, peer: Any, pair: rk.Pair, over: str, corruption: str) -> Figure:
    site, title = SWEEPS[over]
    sweep = partial(p.causal.patch(site, over).run, pair, progress=False)
    _ask(p, peer, [pair], None), sweep()
    (theirs, expected), (ours, found) = _timed(partial(_ask, p, peer, [pair], over)), _timed(sweep)
    torch.testing.assert_close(found["score"].flatten(1), expected, atol=1e-3, rtol=0)
    with _without_onednn():
        note = f"{theirs:.1f} s over {ours:.2f} s; {theirs / _timed(sweep)[0]:.2g}× without oneDNN"
    name = f"{title} of one pair, {corruption}: TransformerLens's time over ours"
    return Figure(name, theirs / ours, "×", at_least=8, note=note)


def _scaling(p: rk.Prober) -> Iterator[Figure]:
    sweep, alike = p.causal.patch("z", "head"), _alike(10)
    few, many = (partial(sweep.run, alike[:n], progress=False) for n in (1, 10))
    few()
    yield Figure("Peak memory of 10 pairs over 1", _peak(many) / _peak(few), "×", at_most=1.1, note="whole process")


def _peak(work: Work) -> int:
    worker, process = threading.Thread(target=work), psutil.Process()
    worker.start()
    peak = process.memory_info().rss
    while worker.is_alive():
        worker.join(0.005)
        peak = max(peak, process.memory_info().rss)
    return int(peak)
