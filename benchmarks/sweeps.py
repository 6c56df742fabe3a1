"""Patching sweeps on GPT-2 beside TransformerLens, which must give the same scores; and how they scale with pairs."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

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
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(PEER, **pipes, env=os.environ | {"PYTHONSAFEPATH": "1"}) as peer:
        for corruption, corrupt in CORRUPT.items():
            for over in SWEEPS:
                yield _beside_peer(p, peer, rk.Pair(CLEAN, corrupt, " Mary", " John"), over, corruption)
    yield from _scaling(p)


def _scaling(p: rk.Prober) -> Iterator[Figure]:
    sweep, alike = p.causal.patch("z", "head"), [pair for pair in pairs(60) if str(pair.clean).startswith("When")]
    few, many = (partial(sweep.run, alike[:n], progress=False) for n in (1, 10))
    few()
    yield Figure("Peak memory of 10 pairs over 1", _peak(many) / _peak(few), "×", at_most=1.1, note="whole process")


def _beside_peer(p: rk.Prober, peer: Any, pair: rk.Pair, over: str, corruption: str) -> Figure:
    site, title = SWEEPS[over]
    asked = {side: p.processor.encode(getattr(pair, side)) for side in ("clean", "corrupt")} | {"over": over}
    asked |= {side: p.processor.encode(getattr(pair, side))[0] for side in ("answer", "wrong")}
    scores = {}

    def theirs() -> None:
        print(json.dumps(asked), file=peer.stdin, flush=True)
        scores["theirs"] = torch.tensor(json.loads(peer.stdout.readline()))

    def ours() -> None:
        scores["ours"] = p.causal.patch(site, over).run(pair, progress=False)["score"][0]

    figure = ratio(f"{title}, {corruption}: TransformerLens's time over ours", theirs, ours, 2, at_least=8)
    torch.testing.assert_close(scores["ours"], scores["theirs"], atol=1e-3, rtol=0)
    return figure


def _peak(work: Work) -> int:
    worker, process = threading.Thread(target=work), psutil.Process()
    worker.start()
    peak = process.memory_info().rss
    while worker.is_alive():
        worker.join(0.005)
        peak = max(peak, process.memory_info().rss)
    return int(peak)
