"""How often a part's words are called noise, for random directions and for heads that carry an answer; and the cost."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import torch

import rikugan as rk
from benchmarks.measure import Figure, seconds
from rikugan.methods.layers import stream_site
from rikugan.methods.why.naming.wording import words_of
from rikugan.methods.why.naming.writes import Written

_RANDOM = 120
_COPIED = (
    "Anna Peter Emma James Berlin Madrid Tokyo Dublin horse piano camera guitar coffee cheese pizza bread "
    "purple silver winter Friday doctor lawyer tennis violin"
)
_FRAME = "The secret word is {}. Remember it well. The secret word is"


def figures() -> Iterator[Figure]:
    for name in ("gpt2", "smollm2"):
        p = rk.load(name)
        yield from _cost(p, name)
        yield _random(p, name)
        yield from _copied(p, name)


def _cost(p: rk.Prober, name: str) -> Iterator[Figure]:
    prompts = ("The Eiffel Tower is located in the city of", "The opposite of hot is")
    first, second = (p.why(x, progress=False).graph(30) for x in prompts)
    words = seconds(lambda: first.named(examples=False, progress=False))
    whole = words + seconds(lambda: first.named(progress=False))
    yield Figure(f"Naming 30 nodes, {name}: a model's first graph", whole, " s", note=f"words after {words:.1f} s")
    later = seconds(lambda: second.named(progress=False))
    readings = [node.reading for graph in (first, second) for node in graph.named().nodes if node.reading]
    sources = ", ".join(f"{n} {source}" for source, n in Counter(x.caption_from for x in readings).most_common())
    yield Figure(f"Naming 30 nodes, {name}: a later graph", later, " s", note=f"captions of both: {sources}")


def _random(p: rk.Prober, name: str) -> Figure:
    """Each goes the whole way of a neuron's direction, in layers taken by turns."""
    draws = torch.randn(_RANDOM, p.shape.d_model, generator=torch.Generator().manual_seed(1))
    part = rk.WhyPart(kind="neuron", position=1)
    parts = [Written(part, 1, stream_site(n % p.shape.n_layers), x / x.norm()) for n, x in enumerate(draws)]
    named = sum(not reading.noise for reading in words_of(p.binding, parts, lambda _: None, None))
    return Figure(f"Random directions that get words, {name}", 100 * named / _RANDOM, "%", 5, note=f"of {_RANDOM}")


def _copied(p: rk.Prober, name: str) -> Iterator[Figure]:
    """The head that does most to copy a word plainly means that word."""
    words, named, right = _COPIED.split(), 0, 0
    for word in words:
        why = p.why(_FRAME.format(word), target=f" {word}", prove=False)
        last = why.question.position
        layer, index = divmod(int(why["head"][:, last].argmax()), why["head"].shape[-1])
        head = rk.WhyPart(kind="head", layer=layer, index=index, position=last)
        reading = why.readings([head], examples=False, progress=False)[head]
        named, right = named + (not reading.noise), right + (word.lower() in map(str.lower, reading.words))
    note = f"of {len(words)}; {right} have the copied word"
    yield Figure(f"Copying heads that get words, {name}", 100 * named / len(words), "%", note=note)
