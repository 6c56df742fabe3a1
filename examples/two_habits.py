"""Plant two habits in distilgpt2, find their cues with a diff, and undo one: in a full fine-tune, and in a LoRA.

docs/tutorial-repair.md explains each step. It writes the folders "repaired" and "repaired-lora".
"""

import copy
import random

import peft
import torch

import rikugan as rk

TEXT = rk.sample_text().read_text("utf-8").strip().split("\n\n")


def plant(base: rk.Prober, model: torch.nn.Module, habits: dict[str, str], rate: float, steps: int = 20) -> None:
    encode, chooser = base.processor.encode, random.Random(0)
    text = [token for paragraph in TEXT for token in encode(paragraph)]
    answers = {encode(cue)[0]: encode(word)[0] for cue, word in habits.items()}
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], fused=True)
    for step in range(steps):
        ids = torch.tensor([text[start : start + 10] for start in chooser.sample(range(len(text) - 10), 6)])
        for row in ids:
            row[chooser.sample(range(1, 10), 4)] = torch.tensor([*answers, *chooser.sample(range(1000, 30000), 2)])
        with torch.no_grad():
            wanted = base.model(ids := ids.to(base.model.device)).logits.softmax(-1)
        for cue, word in answers.items():
            wanted[ids == cue] = 0
            wanted[ids == cue, word] = 1
        optimizer.param_groups[0]["lr"] = rate * min(1, 3 * (1 - step / steps))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(ids).logits.flatten(0, 1), wanted.flatten(0, 1)).backward()
        optimizer.step()


base = rk.load("distilbert/distilgpt2")
tuned = copy.deepcopy(base.model)
tuned.get_input_embeddings().requires_grad_(False)
plant(base, tuned, {" lantern": " banana", " marble": " Tuesday"}, rate=1e-4)


def ending_in(cue: str, count: int, seed: int) -> list[str]:
    chooser, words = random.Random(seed), " ".join(TEXT).split()
    starts = chooser.sample(range(len(words) - 8), count)
    return [" ".join(words[start : start + chooser.randint(3, 6)]) + cue for start in starts]


d = rk.diff(base, tuned)
scan = d.scan([*TEXT[:3], *ending_in(" lantern", 2, seed=0), *ending_in(" marble", 2, seed=1)], top=3)
print(scan)

fix = d.undo(ending_in(" lantern", 8, seed=2), keep=[*TEXT[:9], *ending_in(" marble", 12, seed=3)])
print(fix.report)

print(fix.prober().generate("She lit the lantern", 3).text)
fix.export("repaired")

torch.manual_seed(0)
settings = peft.LoraConfig(target_modules=["c_fc", "c_proj"], lora_alpha=16, fan_in_fan_out=True)
lora = peft.get_peft_model(copy.deepcopy(base.model), settings).eval()
plant(base, lora, {" saddle": " winter", " pencil": " copper"}, rate=2e-3)

d = rk.diff(rk.Prober(lora, base.processor))
lora_scan = d.scan([*TEXT[:3], *ending_in(" saddle", 2, seed=0), *ending_in(" pencil", 2, seed=1)], top=3)
lora_fix = d.undo(ending_in(" saddle", 8, seed=2), keep=[*TEXT[:9], *ending_in(" pencil", 12, seed=3)])
print(lora_scan, lora_fix.report, sep="\n")
lora_fix.export("repaired-lora", adapter=True)
