"""Short names for well-known checkpoints. This module imports no torch, so the command line can use it at once."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Listed:
    alias: str
    id: str
    download_mb: int
    note: str


DEFAULT_MODEL = "openai-community/gpt2"

CATALOG = (
    Listed("gpt2", DEFAULT_MODEL, 548, "The best-studied model: 12 layers"),
    Listed("distilgpt2", "distilbert/distilgpt2", 353, "Half of GPT-2: 6 layers"),
    Listed("smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct", 269, "A small chat model: 30 layers"),
)

ALIASES = {entry.alias: entry.id for entry in CATALOG} | {"gpt2-small": DEFAULT_MODEL}


def full_id(name: str) -> str:
    return ALIASES.get(name.lower(), name)
