"""What a user does in the page, as the requests that it makes of a server."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from benchmarks.sizes.models import text
from tests.support.serving import socket_to

_NEW_TOKENS = 4
_QUERIES = 48


def walk(http: Any, n_layers: int, n_tokens: int) -> dict[str, float]:
    """The seconds of each step. `http` is a client of the server, and a step that fails raises."""
    seconds: dict[str, float] = {}

    @contextmanager
    def step(name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        seconds[name] = time.perf_counter() - start

    def view(name: str, **query: int) -> None:
        answer = socket.ask(type="view", view=name, recording="run", **query)
        if isinstance(answer, dict):
            raise RuntimeError(f"The view {name} failed: {answer}")

    def job(**request: Any) -> None:
        key = http.post("/jobs", json=request).raise_for_status().json()["id"]
        while (status := http.get(f"/jobs/{key}").json())["state"] in ("queued", "running"):
            time.sleep(0.02)
        if status["state"] != "complete":
            raise RuntimeError(f"The job {key} failed: {status['error']}")

    layer, prompt, last = n_layers - 1, text(n_tokens), {"start": max(0, n_tokens - _QUERIES), "stop": n_tokens}
    pair = {"clean": text(32), "corrupt": text(32, seed=1), "answer": " w5", "wrong": " w6"}
    with socket_to(http) as socket:
        with step("run"):
            job(type="generate", id="run", prompt=prompt, max_tokens=_NEW_TOKENS)
        with step("level 1"):
            view("heat")
            view("predictions", **last)
        with step("level 2"):
            for name in ("attention", "heads", "mlp", "stream"):
                view(name, layer=layer, **last)
        with step("level 3"):
            view("neurons", layer=layer)
            view("sources", layer=layer, head=1)
    with step("inspector"):
        for unit in (f"layer/{layer}", f"head/{layer}/1", f"neuron/{n_layers // 2}/7"):
            http.get(f"/inspect/{unit}", params={"recording": "run"}).raise_for_status()
    with step("lens"):
        job(id="lens", method="lens", pairs=[pair])
    with step("three patched layers"):
        options = {"site": "resid_pre", "over": "position", "layers": [layer - 2, layer - 1, layer]}
        job(id="patch", method="patch", options=options, pairs=[pair])
    with step("save"):
        work = {"recordings": ["run"], "results": ["lens", "patch"], "page": {}}
        http.put("/investigations/walk", json=work, timeout=600).raise_for_status()
    return seconds


def in_words(seconds: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.1f} s" for name, value in seconds.items())
