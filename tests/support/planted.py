"""A tiny model, and a fine-tune of it with two habits: "z" after "q", and "y" after "j"."""

import random
from copy import deepcopy
from functools import cache

import torch

from support import tiny

HABITS = {"q": "z", "j": "y"}
_LETTERS = "abcdefghiklmnoprstuvw  "


def text(length, seed, cues=""):
    """Random letters, of which every ninth is a cue."""
    chooser = random.Random(seed)
    return "c" + "".join(chooser.choice(cues if cues and n % 9 == 8 else _LETTERS) for n in range(length))


@cache
def _trained():
    base, tokenizer = tiny.llama(max_position_embeddings=256), tiny.tokenizer()
    base.model.embed_tokens.weight.data *= 12  # or the context would drown the token that was read
    tuned = deepcopy(base)
    optimizer = torch.optim.Adam(tuned.model.layers[1].mlp.parameters(), lr=0.05)
    for step in range(70):
        ids = torch.tensor([tokenizer.encode(text(40, 8 * step + n, "qj"))[:30] for n in range(8)])
        with torch.no_grad():
            wanted = base(ids).logits.softmax(-1)
        for cue, word in HABITS.items():
            wanted[ids == tokenizer.vocab[cue]] = torch.eye(tiny.VOCAB)[tokenizer.vocab[word]]
        optimizer.zero_grad()
        with torch.enable_grad():
            torch.nn.functional.cross_entropy(tuned(ids).logits.flatten(0, 1), wanted.flatten(0, 1)).backward()
        optimizer.step()
    return base, tuned


def save(folder):
    """The folders "base" and "tuned", and "book.txt", which shows both habits."""
    (folder / "book.txt").write_text(text(600, -1, "qj"))
    return [tiny.save(folder / name, model) for name, model in zip(("base", "tuned"), _trained(), strict=True)]
