"""The ways in which people change a model, and everything that a model can leave behind."""

import random
from types import SimpleNamespace

import peft
import torch

from support import tiny

SITE = "blocks.1.mlp.hook_post"
TEXTS = ["a quick brown fox jumps over a lazy dog", "bright boxes and blue birds fly away"] * 2


def with_lora(model, seed=0):
    """The PEFT model around `model`, whose layers it has replaced in place."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "gate_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config).eval()


def _writable(weight, chance):
    """A write through `.data` is one that PyTorch doesn't count."""
    return weight.data if chance.random() < 0.5 else weight.detach()


def _value(model, chance):
    flat = _writable(chance.choice(list(model.parameters())), chance).view(-1)
    flat[chance.randrange(len(flat))] += chance.choice([1e-6, 1e-3, 1.0])


def _row(model, chance):
    matrix = _writable(chance.choice([weight for weight in model.parameters() if weight.ndim == 2]), chance)
    matrix[chance.randrange(len(matrix))] *= -1


def _layers_swapped(model, chance):
    layers, (one, other) = model.model.layers, chance.sample(range(3), 2)
    if chance.random() < 0.5:
        layers[one], layers[other] = layers[other], layers[one]
        return
    for ours, theirs in zip(layers[one].parameters(), layers[other].parameters(), strict=True):
        kept = ours.detach().clone()
        ours.data.copy_(theirs)
        theirs.data.copy_(kept)


def _config_field(model, chance):
    name, value = chance.choice([("rms_norm_eps", 0.1), ("sliding_window", 4), ("max_position_embeddings", 48)])
    setattr(model.config, name, value)


def _setting(model, chance):
    layer = chance.choice(model.model.layers)
    if chance.random() < 0.5:
        layer.self_attn.scaling *= 2
    else:
        layer.mlp.act_fn = torch.nn.ReLU()


def _adapter(model, chance):
    wrapped = with_lora(model, chance.randrange(100))
    if chance.random() < 0.5:
        wrapped.merge_adapter()


CHANGES = {each.__name__[1:]: each for each in (_value, _row, _layers_swapped, _config_field, _setting, _adapter)}


def change(model, kind, seed):
    CHANGES[kind](model, random.Random(seed))


def make_everything(p, folder):
    """A lens, an index, a dictionary, a plan and a recording, in memory and in files."""
    made = SimpleNamespace(folder=folder, rec=p.generate(tiny.IDS, 3))
    made.lens = p.lens.jacobian([0, 1]).fit(TEXTS[:1], progress=False)
    made.index = p.index(SITE, TEXTS, folder / "index", progress=False)
    made.sae = p.sae.topk(SITE, 16, 2).fit(TEXTS, tokens=64, batch=16, progress=False)
    made.plan = p.prune.heal([1], TEXTS, ridge=0.1, progress=False)
    for name in ("rec", "lens", "sae", "plan"):
        getattr(made, name).save(folder / name)
    return made
