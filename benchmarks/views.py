"""What the page's first look at a long prompt costs, against the run that recorded it.

The model is small beside its 32 heads, with random weights, so the run is cheap and the ratio is at its worst. A view
is rendered and encoded as the socket does it, on a recording that nothing has read yet, so its z-scores are included.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
import transformers

import rikugan as rk
from benchmarks.measure import Figure, ratio
from rikugan.views import wire
from rikugan.views.batches import render
from rikugan.views.schema import ViewQuery

_LENGTH, _QUERIES, _PAIRS = 3000, 48, 7


def figures() -> Iterator[Figure]:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        num_hidden_layers=2,
        num_attention_heads=32,
        num_key_value_heads=8,
        hidden_size=512,
        intermediate_size=1024,
        vocab_size=1000,
        max_position_embeddings=_LENGTH,
    )
    p = rk.Prober(transformers.AutoModelForCausalLM.from_config(config).eval())
    p.binding.watch.private = True  # as when the server has loaded it
    ids = torch.randint(config.vocab_size, (_LENGTH,)).tolist()
    last = ViewQuery(view="attention", layer=1, start=_LENGTH - _QUERIES, stop=_LENGTH)
    for name, keys, lean in (
        (f"First view of {_QUERIES} queries at {_LENGTH:,} tokens and 32 heads, over the run itself", "window", False),
        ("The same with a column for every key, which the page doesn't ask for", "all", False),
        ("The same as the page asks for it, on a lean recording", "window", True),
    ):
        run = partial(p.run, ids, lean=lean)
        unread = [p.run(ids, lean=lean) for _ in range(_PAIRS + 1)]
        yield ratio(name, partial(_view, unread, last.model_copy(update={"keys": keys})), run, _PAIRS, at_most=1)


def _view(unread: list[rk.Recording], query: ViewQuery) -> bytes:
    return wire.payload(render("id", unread.pop(), query))
