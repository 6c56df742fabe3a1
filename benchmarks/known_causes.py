"""Whether a why finds known causes: a copied word, the name movers of GPT-2, the half of an image with a class."""

from __future__ import annotations

import random
from collections.abc import Iterator
from itertools import islice
from statistics import mean

from PIL import Image

import rikugan as rk
from benchmarks.measure import SHARED, Figure

_NAMES = "Anna Tom Mary John Lucy Peter Sarah David Emma James Laura Mark"
_FRAMES = {
    "lives in": "Paris Rome London Berlin Madrid Tokyo Boston Dublin Vienna Cairo",
    "has a": "dog cat horse bike boat piano camera guitar",
    "likes": "tea coffee cheese rice pizza milk bread soup",
}
_LISTS = 50
_LEAST_PROB = 0.2
IOI = "When Mary and John went to the store, John gave a drink to"
CAT, ESPRESSO = 285, 967


def lists(seed: int = 1) -> Iterator[tuple[str, str]]:
    """Such as "Anna lives in Paris. Tom lives in Rome. Tom lives in", with its answer.

    Up to two other entries come a second time first. Without that, a small model nearly always expects a new word.
    """
    chance = random.Random(seed)
    while True:
        frame, length = chance.choice([*_FRAMES]), chance.randint(2, 5)
        names, words = chance.sample(_NAMES.split(), length), chance.sample(_FRAMES[frame].split(), length)
        entries = list(zip(names, words, strict=True))
        (name, word), *again = chance.sample(entries, min(length, chance.randint(1, 3)))
        yield "".join(f"{who} {frame} {what}. " for who, what in entries + again) + f"{name} {frame}", f" {word}"


def copied(p: rk.Prober) -> Iterator[tuple[str, str]]:
    """The lists in which the model does copy the word."""
    for text, word in lists():
        first = p.run(text, sites="ln_final.hook_normalized").predictions(k=1)[0]
        if first.token == word and first.prob >= _LEAST_PROB:
            yield text, word


def ranks_first(p: rk.Prober, text: str, word: str, *, plain: bool = False) -> bool:
    """By a why's scores, or by the plain gradient × embedding."""
    if not plain:
        why = p.why(text, word, prove=False)
        return why.labels["pos"][int(why["token"].argmax())] == word
    found = p.collect(text, "hook_embed")
    scores = (p.grad(text, rk.LogOdds(word), "hook_embed")["hook_embed"] * found["hook_embed"]).sum(-1)
    return found.labels["token"][1 + int(scores[1:].argmax())] == word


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
        for which, source, least in (("it copies", copied(p), 0.9), ("it may not copy", lists(), None)):
            cases = list(islice(source, _LISTS))
            ours, plain = (mean(ranks_first(p, *case, plain=plain) for case in cases) for plain in (False, True))
            title = f"The word ranks first, in {_LISTS} lists where {which}: {name}"
            yield Figure(title, ours, at_least=least, note=f"the plain gradient {plain:.2f}")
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
