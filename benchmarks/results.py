"""What a large result costs to show and to rank. The circuit is a real one, of a random model with small widths."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import transformers

import rikugan as rk
from benchmarks.measure import Figure, ratio, seconds
from rikugan.server.probe.outline import result_data
from rikugan.server.probe.page_messages import PageRequest
from rikugan.server.probe.pages import page_of

_PAIRS = 5


def figures() -> Iterator[Figure]:
    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 2}
    config = transformers.LlamaConfig(hidden_size=32, intermediate_size=32, vocab_size=100, **sizes)
    p = rk.Prober(transformers.AutoModelForCausalLM.from_config(config).eval())
    circuit = p.causal.eap().run([5, 17, 3, 42], [5, 23, 3, 42], rk.LogitDiff(7, 9))
    edges = f"{len(circuit['score']):,} edges"
    yield Figure("Sent to the page to show a circuit of 32 layers × 32 heads", _sent(circuit), " MB", 0.2, note=edges)
    yield Figure("Its `top(5)`", 1000 * seconds(lambda: circuit.top(5)), " ms", note=edges)

    effect = torch.randn(80, 16, 28_672)
    neurons = rk.ProbeResult({"effect": effect}, {"effect": ("layer", "pos", "neuron")})
    cells = f"{effect.numel():,} cells"
    yield Figure("Sent to show 80 layers × 16 tokens × 28,672 neurons", _sent(neurons), " MB", 0.5, note=cells)
    plain = effect.flatten()
    yield ratio("Its `top(5)`, over `abs().topk(5)`", lambda: neurons.top(5), lambda: plain.abs().topk(5), _PAIRS, 1.5)


def _sent(result: rk.ProbeResult) -> float:
    """Megabytes: the job's status, and the first picture."""
    return sum(len(part.model_dump_json()) for part in (result_data(result), page_of(result, PageRequest()))) / 1e6
