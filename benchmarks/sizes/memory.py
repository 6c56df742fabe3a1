"""The peak memory of `rikugan serve` on the CPU, while a 3B model goes through a user's main steps. Linux only."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import psutil

import rikugan as rk
from benchmarks.measure import Figure
from benchmarks.sizes import models
from benchmarks.sizes.walk import in_words, walk
from tests.support.serving import COMMAND, client_for, server_process

SHAPE, TOKENS = "Llama-3.2-3B", 512


def figures() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory(prefix="rikugan-") as folder:
        weights, n_layers = _write(Path(folder) / "model")
        command = ("serve", Path(folder) / "model", "--device", "cpu", "--dtype", "bfloat16", "--dir", folder)
        with server_process(*command, command=COMMAND) as url, client_for(url) as http, ThreadPoolExecutor(1) as pool:
            server = next(child for child in psutil.Process().children() if "serve" in child.cmdline())
            walking, peak = pool.submit(walk, http, n_layers, TOKENS), 0
            while not wait([walking], 0.02).done:
                # The weights are mapped from their file. They count in full, also when the system drops their pages.
                peak = max(peak, _bytes(server, "VmHWM"), weights + _bytes(server, "RssAnon"))
            seconds = walking.result()
        saved = rk.Investigation.load(Path(folder) / "walk.investigation")
        assert (saved.recordings["run"].prompt_length, len(saved.results)) == (TOKENS, 2)
    note = f"{peak / 1e9:.2f} GB over {weights / 1e9:.2f} GB; {TOKENS} tokens; {in_words(seconds)}"
    yield Figure(f"Peak memory of the server over the weights, {SHAPE}", peak / weights, "×", at_most=1.4, note=note)


def _bytes(process: psutil.Process, field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0])


def _write(folder: Path) -> tuple[int, int]:
    """Save the checkpoint, and return the bytes of its weights and its number of layers."""
    model, tokenizer = models.build(SHAPE, "cpu")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return models.weight_bytes(model), model.config.num_hidden_layers
