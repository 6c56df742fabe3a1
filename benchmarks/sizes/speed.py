"""`python -m benchmarks.sizes.speed SHAPE DEVICE [--tiny]`: one model against plain transformers, a row at a time.

A measure that fails is printed as such and the rest go on, since time on a GPU is scarce.
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import rikugan as rk
from benchmarks.measure import HEADER, Figure, ratio, seconds
from benchmarks.sizes import models
from benchmarks.sizes.walk import in_words, walk
from tests.support.serving import serving

_PAIRS = 3
_METRIC = rk.LogitDiff(5, 6)


class Measures:
    def __init__(self, p: rk.Prober, *, tiny: bool) -> None:
        self.p, self.device = p, p.model.device
        self.short, self.long, self.new_tokens = (8, 64, 4) if tiny else (32, 4000, 32)
        self.prompts = [p.processor.encode(models.text(self.short, seed)) for seed in range(32)]
        self.layer = p.shape.n_layers - 1

    def self_check(self) -> Iterator[Figure]:
        report = self.p.check()
        yield Figure(
            "The self-check passes", report.ok, at_least=1, note="" if report.ok else " ".join(str(report).split())
        )
        gap = (self._recorded(self.prompts[0]) - self._forward(self.prompts[:1])[0]).abs().max()
        yield Figure("Largest difference of a recorded logit from the plain one", float(gap), at_most=0)

    def forwards(self) -> Iterator[Figure]:
        for ids in (self.p.processor.encode(models.text(length)) for length in (self.long // 8, self.long)):
            name = f"Recorded forward of {len(ids):,} tokens"
            yield ratio(name, partial(self._recorded, ids), partial(self._forward, [ids]), _PAIRS)

    def generation(self) -> Iterator[Figure]:
        p, one, many, n = self.p, self.prompts[0], self.prompts[:8], self.new_tokens
        yield ratio(
            f"Recorded generation of {n} tokens", lambda: p.generate(one, n), lambda: self._generate([one]), _PAIRS
        )
        yield ratio("The same for 8 prompts at once", lambda: p.generate(many, n), lambda: self._generate(many), _PAIRS)
        lens = p.lens.logit(torch.linspace(0, self.layer, 9).long().unique().tolist())
        yield ratio(
            "The same with a live lens", lambda: list(lens.stream(one, n)), lambda: self._generate([one]), _PAIRS
        )

    def sweeps(self) -> Iterator[Figure]:
        p, edit = self.p, rk.Edit.zero("blocks.0.hook_mlp_out")
        yield ratio(
            "32 prompts with one edit and eight runs to measure rounding, over two batched passes",
            lambda: p.sweep(self.prompts, [edit], _METRIC, progress=False),
            lambda: (self._forward(self.prompts), self._forward(self.prompts)),
            _PAIRS,
        )
        pairs = [rk.Pair(self.prompts[at], self.prompts[at + 1], 5, 6) for at in range(0, 8, 2)]
        sweep, heads = p.causal.patch("z", "head"), sum(layer.n_heads for layer in p.shape.layers)
        one_pass = statistics.median(seconds(lambda: self._forward(self.prompts[:4])) for _ in range(5))
        swept = seconds(lambda: sweep.run(pairs, progress=False))
        note = f"{heads:,} heads in {swept:.1f} s; a pass takes {one_pass * 1000:.0f} ms"
        yield Figure(
            "Head sweep over 4 pairs, over a batched pass for each head", swept / heads / one_pass, "×", note=note
        )

    def gradient(self) -> Iterator[Figure]:
        def plain() -> object:
            embedded = self.p.model.get_input_embeddings()(torch.tensor(self.prompts[:8], device=self.device))
            logits = self.p.model(inputs_embeds=embedded, logits_to_keep=1, use_cache=False).logits[:, -1]
            return torch.autograd.grad((logits[:, 5] - logits[:, 6]).sum(), embedded)[0].cpu()

        yield ratio(
            "Gradients of 8 prompts", lambda: self.p.grad(self.prompts[:8], _METRIC, "hook_resid_pre"), plain, _PAIRS
        )

    def page(self) -> Iterator[Figure]:
        with tempfile.TemporaryDirectory(prefix="rikugan-") as folder, serving(self.p, folders=(Path(folder),)) as http:
            steps = walk(http, self.p.shape.n_layers, self.long // 2)
        name = f"The page's steps at {self.long // 2:,} tokens"
        yield Figure(name, sum(steps.values()), " s", note=in_words(steps))

    def memory(self) -> Iterator[Figure]:
        if self.device.type == "cuda":
            peak = torch.cuda.max_memory_allocated(self.device) / models.weight_bytes(self.p.model)
            yield Figure("Peak memory of the device in all of these, over the weights", peak, "×")

    def _recorded(self, ids: list[int]) -> Any:
        return self.p.run(ids).logits(-1)

    @torch.no_grad()
    def _forward(self, prompts: list[list[int]]) -> Any:
        batch = torch.tensor(prompts, device=self.device)
        return self.p.model(batch, logits_to_keep=1, use_cache=False).logits[:, -1].cpu()

    def _generate(self, prompts: list[list[int]]) -> Any:
        batch = torch.tensor(prompts, device=self.device)
        options = {"max_new_tokens": self.new_tokens, "do_sample": False, "pad_token_id": 0}
        return self.p.model.generate(batch, attention_mask=torch.ones_like(batch), **options).cpu()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=models.SHAPES)
    parser.add_argument("device")
    parser.add_argument("--tiny", action="store_true")
    given = parser.parse_args()
    model, tokenizer = models.build(given.shape, given.device, tiny=given.tiny)
    start = time.perf_counter()
    of = Measures(rk.Prober(model, tokenizer), tiny=given.tiny)
    print(HEADER)
    note = f"{models.weight_bytes(model) / 1e9:.1f} GB of weights"
    print(Figure("Binding the model", time.perf_counter() - start, " s", note=note).row())
    problems, missed = [], False
    for measure in (of.self_check, of.forwards, of.generation, of.page, of.gradient, of.sweeps, of.memory):
        try:
            for figure in measure():
                print(figure.row())
                missed |= not figure.met
        except Exception:
            print(f"| {measure.__name__} | FAILED | | See below |")
            problems.append(traceback.format_exc())
    for problem in problems:
        print(f"\n```\n{problem}```")
    return int(missed or bool(problems))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="rikugan-") as home:
        os.environ["RIKUGAN_HOME"] = home
        sys.exit(main())
