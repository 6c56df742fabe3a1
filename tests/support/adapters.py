"""Tiny models with PEFT adapters whose every weight is random, and the same models merged by PEFT itself."""

from copy import deepcopy

import peft
import torch

from support import tiny

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
ENDS = ["embed_tokens", "lm_head"]


def lora(**changes):
    return peft.LoraConfig(**{"r": 2, "lora_alpha": 3, "target_modules": PROJECTIONS, "lora_dropout": 0.5} | changes)


def trained(model, seed=0):
    """As training would leave it: every weight that the adapters own has moved."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight.add_(0.15 * torch.randn(weight.shape, generator=generator).to(weight))
    return model.eval()


def adapted(config=None, model=None, seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return trained(peft.get_peft_model(model or tiny.llama(), config or lora()), seed)


def merged(model):
    copy = deepcopy(model)
    return copy.merge_and_unload(adapter_names=list(copy.base_model.active_adapters)).eval()
