"""Tiny models with transcoders that the real circuit-tracer wrote, and its graph of each."""

from functools import cache
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

import rikugan as rk
from support import tiny

DATA = Path(__file__).parents[1] / "data" / "circuit-tracer"
CASES = sorted(file.parent.relative_to(DATA).as_posix() for file in DATA.rglob("config.yaml"))
SAMPLE = rk.Corpus(torch.randint(3, 40, (2, 12), generator=torch.Generator().manual_seed(0)).tolist())


def model(family, **options):
    loaded = transformers.AutoModelForCausalLM.from_pretrained(DATA / family, attn_implementation="eager", **options)
    return loaded.to(tiny.DEVICE).eval()


@cache
def prober(family):
    return rk.Prober(model(family))


@cache
def case(name):
    """The model, its transcoders, and what circuit-tracer computed with them."""
    p = prober(name.partition("/")[0])
    return p, p.sae.load(DATA / name, corpus=SAMPLE), load_file(DATA / name / "expected.safetensors")
