"""What the lenses read, and what reading live costs. The figures that need `../shared` are left out without it."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import count

from websockets.sync.client import connect

import rikugan as rk
from benchmarks.measure import SHARED, Figure, Work, ratio
from rikugan.methods.lenses.base import Lens
from rikugan.server.background import Server
from rikugan.server.settings import Settings
from tests.support.serving import COMMAND, server_process

CHAT = [{"role": "user", "content": "Tell me a long story about a fox."}]
TOKENS = 64
_PAIRS = 10


def pass_at_ten(lens: Lens, name: str) -> float:
    """The mean share of an item's hidden words that are in the top ten at any layer, at the prompt's last token."""
    items, shares = json.loads((SHARED / "lens-evals" / f"lens-eval-{name}.json").read_text())["items"], []
    for item in items:
        found = lens.run(item["prompt"].rstrip(), bos=False)
        names = found.metadata["vocabulary"]
        read = {names[str(token)].strip().lower() for token in found["top_ids"].flatten().tolist()}
        shares.append(sum(word.strip().lower() in read for word in item["intermediates"]) / len(item["intermediates"]))
    return sum(shares) / len(shares)


def figures() -> Iterator[Figure]:
    p = rk.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    yield from _speed(p)
    if not SHARED.is_dir():
        return
    shipped = p.lens.jacobian(tokens="last", top_k=10).load()
    for name, least in (("typo", 0.25), ("multihop", 0.30)):
        plain = pass_at_ten(p.lens.logit(shipped.layers, "last", 10), name)
        yield Figure(f"pass@10, {name}", pass_at_ten(shipped, name), at_least=least, note=f"logit lens {plain:.2f}")
    tuned = rk.load("gpt2").lens.tuned().fit(rk.Corpus(SHARED / "corpus" / "pride-and-prejudice.txt", 128, 32))
    found = tuned.evaluate(rk.Corpus(SHARED / "corpus" / "the-time-machine.txt", 128, 8))
    note = "; ".join(f"{name} {' '.join(f'{kl:.2f}' for kl in found[name].tolist())}" for name in found.tensors)
    worst = float((found["kl"] / found["logit_kl"])[:-1].max())
    yield Figure("Tuned lens's held-out KL over the logit lens's, worst layer", worst, "×", at_most=1, note=note)


def _speed(p: rk.Prober) -> Iterator[Figure]:
    lens = p.lens.jacobian().load()
    inputs = p.processor.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt").to(p.model.device)

    def plain() -> object:
        written = p.model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)
        assert written.shape[1] == inputs["input_ids"].shape[1] + TOKENS
        return written.cpu()

    name = "Tokens a second with nine live depths, over model.generate's"
    yield ratio(f"{name}: library", plain, lambda: list(lens.stream(CHAT, TOKENS)), _PAIRS, at_least=0.88)
    with server_process("serve", p.shape.name, command=COMMAND) as url:
        yield _served(f"{name}: `rikugan serve`, to the socket", url, plain)
    with Server(p, None, Settings(port=0, ring_bytes=1)) as server:
        yield _served(f"{name}: `p.serve`, to the socket", server.url, plain)


def _served(name: str, url: str, plain: Work) -> Figure:
    keys, address = count(), url.replace("http", "ws", 1).replace("/?", "/ws?")
    with connect(address, max_size=None, proxy=None) as socket:

        def served() -> None:
            socket.send(json.dumps({"type": "chat", "id": f"t{next(keys)}", "messages": CHAT, "max_tokens": TOKENS}))
            while not (answer := json.loads(socket.recv()))["final"]:
                pass
            assert answer["stop_reason"] == "max_tokens"

        return ratio(name, plain, served, _PAIRS, at_least=0.88, quiet=True)
