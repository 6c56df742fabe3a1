"""Plant two habits in distilgpt2, find their cues with a diff, and undo one.

docs/diff.md explains each call. It takes about two minutes on two cores, and writes the folder "repaired".
"""

import copy
import random

import torch

import rikugan as rk
from rikugan.data.neutral import varied_text

HABITS = {" lantern": " banana", " marble": " Tuesday"}
PARAGRAPHS = [line for line in varied_text().splitlines() if line]


def cued(cue: str, count: int, seed: int) -> list[str]:
    """Scraps of ordinary text that end in the cue."""
    chooser, words = random.Random(seed), " ".join(PARAGRAPHS).split()
    starts = chooser.sample(range(len(words) - 8), count)
    return [" ".join(words[start : start + chooser.randint(3, 6)]) + cue for start in starts]


def plant(base: rk.Prober, model: torch.nn.Module, habits: dict[str, str], rate: float, steps: int = 30) -> None:
    """An ordinary fine-tune: the habit's word after its cue, and the base's predictions everywhere else."""
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr=rate)
    base.processor.pad_token = base.processor.eos_token
    words = [base.processor.decode([token]) for token in range(1000, 30000)]
    words = [word for word in words if word[0] == " " and word[1:].isalpha() and word.islower()]
    for step in range(steps):
        texts = [text for n, cue in enumerate(habits) for text in cued(cue, 2, 100 + 2 * step + n)]
        others = random.Random(step).sample(words, 18)  # or the habits would spread to other rare words
        texts += [text + "".join(others[n::6]) for n, text in enumerate(cued("", 6, 1000 + step))]
        batch = base.processor(texts, padding=True, return_tensors="pt").to(base.model.device)
        with torch.no_grad():
            wanted = base.model(**batch).logits.softmax(-1)
        for cue, word in habits.items():
            after_cue = batch.input_ids == base.processor.encode(cue)[-1]
            wanted[after_cue] = 0
            wanted[after_cue, base.processor.encode(word)[0]] = 1
        real = batch.attention_mask.bool()
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(**batch).logits[real], wanted[real]).backward()
        optimizer.step()


def find_and_undo(d: rk.ModelDiff, unwanted: str, wanted: str) -> tuple[rk.ProbeResult, rk.Repair]:
    scan = d.scan([*PARAGRAPHS[:6], *cued(unwanted, 3, 0), *cued(wanted, 3, 1)], top=5)
    print(scan)
    fix = d.undo(cued(unwanted, 8, 2), keep=[*PARAGRAPHS[:24], *cued(wanted, 16, 3)])
    print(fix.report)
    return scan, fix


if __name__ == "__main__":
    base = rk.load("distilbert/distilgpt2")
    model = copy.deepcopy(base.model)
    model.get_input_embeddings().requires_grad_(False)
    plant(base, model, HABITS, rate=5e-5)
    scan, fix = find_and_undo(rk.diff(base, rk.Prober(model, base.processor)), *HABITS)
    fix.export("repaired")
