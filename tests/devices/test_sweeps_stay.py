"""A sweep's baselines stay on the device, and what it waits for doesn't grow with its prompts or its cells."""

import pytest
import torch
from support import tiny
from support.tiny import close

import rikugan as rk

PAIRS = [rk.Pair([5, 10 + n, 3, 42, 8, 23][: 5 + n % 2], [5, 90 + n, 3, 7, 8, 23][: 5 + n % 2], 7, 9) for n in range(8)]
pytestmark = pytest.mark.filterwarnings("ignore::rikugan.RikuganWarning")


@pytest.mark.parametrize(
    "sweep",
    [
        lambda p, pairs: p.causal.patch("z", "head").run(pairs),
        lambda p, pairs: p.causal.path("2.1.q").sweep(pairs),
        lambda p, pairs: p.causal.ablate("mlp_post", "neuron", [1], neurons=range(8)).run(pairs),
        lambda p, pairs: p.causal.patch("z", "head").run(pairs, metric=lambda logits: logits[-1, 7]),
    ],
)
def test_only_scores_come_to_the_host(device, counting, sweep):
    p, counts = rk.Prober(tiny.llama().to(device), tiny.tokenizer()), []
    sweep(p, PAIRS[:1])
    for pairs in (PAIRS[:2], PAIRS):
        with counting() as n:
            found = sweep(p, pairs)
        counts.append(n)
    assert n.d2h_bytes <= found["score"].nbytes + 256
    assert counts[1].syncs == counts[0].syncs <= 30
    assert counts[1].h2d_copies == counts[0].h2d_copies


@pytest.mark.parametrize("hooked", [False, True])
def test_in_bfloat16_an_edit_that_changes_nothing_has_no_effect(device, rules, hooked):
    rules.rounding = True
    p = rk.Prober(tiny.llama(hidden_size=128).bfloat16().to(device), tiny.tokenizer())
    if hooked:
        p.model.model.layers[0].register_forward_hook(lambda *_: None)
    variants = [rk.Edit.scale(f"blocks.{layer}.attn.hook_z", factor) for layer in range(3) for factor in (1, 0)]
    found = p.sweep(PAIRS, variants, None)
    assert found.metadata["engine"] == ("whole" if hooked else "packed")
    assert found["effect"][:, ::2].abs().max() == 0
    assert found["effect"][:, 1::2].abs().min() > 0


def test_a_sweep_that_runs_out_of_memory_goes_on_in_halves(device, rules, monkeypatch):
    p = rk.Prober(tiny.llama().to(device), tiny.tokenizer())
    expected = p.causal.patch("z", "head").run(PAIRS)["score"]
    monkeypatch.setattr("rikugan.core.memory.free_memory", lambda device=None: 10**10)  # the estimate is wrong
    rules.memory = torch.accelerator.memory_allocated(0) + 90_000
    close(p.causal.patch("z", "head").run(PAIRS)["score"], expected)


def test_a_prompt_whose_baseline_would_crowd_the_device_is_kept_on_the_host(device, counting, monkeypatch):
    p = rk.Prober(tiny.llama().to(device), tiny.tokenizer())
    methods = (
        p.causal.patch("z", "head").run,
        p.causal.patch("pattern").run,
        p.causal.path("2.1.q").sweep,
        p.causal.ablate(mode="mean").run,
    )
    expected = [run(PAIRS[:2], metric=rk.KL())["score"] for run in methods]
    monkeypatch.setattr("rikugan.engine.sweep.baseline.fitting", lambda size, device: 1)
    for run, scores in zip(methods, expected, strict=True):
        with counting() as n:
            found = run(PAIRS[:2], metric=rk.KL())
        close(found["score"], scores)
        assert (found.metadata["engine"], n.d2h_bytes > 5000) == ("packed", True)
