"""Whether a why finds known causes: a copied word, the name movers of GPT-2, the half of an image with a class."""

from __future__ import annotations

import random
from collections.abc import Iterator
from typing import NamedTuple

import torch
from PIL import Image

import rikugan as rk
from benchmarks.measure import SHARED, Figure

_NAMES = "Anna Tom Mary John Lucy Peter Sarah David Emma James Laura Mark"
_FRAMES = {
    "lives in": "Paris Rome London Berlin Madrid Tokyo Boston Dublin Vienna Cairo",
    "has a": "dog cat horse bike boat piano camera guitar",
    "likes": "tea coffee cheese rice pizza milk bread soup",
}
_LISTS = 150
IOI = "When Mary and John went to the store, John gave a drink to"
CAT, ESPRESSO = 285, 967


class Copy(NamedTuple):
    copies: bool
    """Whether the word is the model's own first choice."""
    first: bool
    first_by_gradient: bool


def lists(count: int, seed: int = 1) -> Iterator[tuple[str, str]]:
    """Such as "Anna lives in Paris. Tom lives in Rome. Tom lives in", with its answer."""
    chance = random.Random(seed)
    for _ in range(count):
        frame, length = chance.choice([*_FRAMES]), chance.randint(2, 5)
        pairs = [
            *zip(chance.sample(_NAMES.split(), length), chance.sample(_FRAMES[frame].split(), length), strict=True)
        ]
        name, word = chance.choice(pairs)
        yield "".join(f"{who} {frame} {what}. " for who, what in pairs) + f"{name} {frame}", f" {word}"


def copy_of(p: rk.Prober, text: str, word: str) -> Copy:
    why = p.why(text, word, prove=False)
    tokens = why.labels["pos"]
    gradient = p.grad(text, rk.LogOdds(word), "hook_embed")["hook_embed"]
    plain = (gradient * p.collect(text, "hook_embed")["hook_embed"]).sum(-1)
    firsts = (tokens[1 + int(scores[1:].argmax())] == word for scores in (why["token"], plain))
    return Copy(why.question.likeliest[0].token == word, *firsts)


def head_ranks(gpt2: rk.Prober) -> list[str]:
    """For Mary against John: every head, from the one that speaks most for her to the one that speaks most against."""
    scores = gpt2.why(IOI, " Mary", " John", prove=False, bos=True)["head"].sum(1)
    return [f"{cell // 12}.{cell % 12}" for cell in scores.flatten().argsort(descending=True).tolist()]


def halves(vit: rk.Prober, label: int, *, mirrored: bool = False) -> list[float]:
    """The scores of the cat's half and of the coffee's."""
    picture = Image.new("RGB", (448, 224))
    for name, left in (("cat", 224 * mirrored), ("coffee", 224 * (not mirrored))):
        picture.paste(Image.open(SHARED / "media" / f"{name}.png").convert("RGB").resize((224, 224)), (left, 0))
    sides = vit.why(picture, label, prove=False)["token"][1:].view(14, 2, 7).sum((0, 2))
    return (sides.flip(0) if mirrored else sides).tolist()


def figures() -> Iterator[Figure]:
    for name in ("smollm2", "gpt2"):
        p = rk.load(name)
        found = torch.tensor([copy_of(p, text, word) for text, word in lists(_LISTS)]).float()
        copied = found[found[:, 0] == 1]
        note = f"of the {len(copied)} lists that it copies in; the plain gradient {copied[:, 2].mean():.2f}"
        yield Figure(f"The copied word ranks first: {name}", float(copied[:, 1].mean()), at_least=0.9, note=note)
        note = f"the plain gradient {found[:, 2].mean():.2f}"
        yield Figure(f"The same in all {_LISTS} lists, copied or not: {name}", float(found[:, 1].mean()), note=note)
    ranks = head_ranks(p)
    yield Figure(
        "Mary against John: the worse rank of 9.9 and 9.6", 1 + max(map(ranks.index, ("9.9", "9.6"))), at_most=3
    )
    yield Figure("The rank of 10.7 among the heads against", len(ranks) - ranks.index("10.7"), at_most=1)
    if SHARED.is_dir():
        vit = rk.load("vit")
        for side, (name, label) in enumerate({"cat": CAT, "coffee": ESPRESSO}.items()):
            both = [halves(vit, label, mirrored=mirrored) for mirrored in (False, True)]
            lead = min(scores[side] - scores[1 - side] for scores in both)
            yield Figure(f"ViT's {name}: its half's scores less the other's, in the worse order", lead, at_least=0)
