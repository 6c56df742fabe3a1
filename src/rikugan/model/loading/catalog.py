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
SMALL_CHAT = Listed("smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct", 269, "A small chat model, with its lens built in")
LARGE_CHAT = Listed("qwen3.5-4b", "Qwen/Qwen3.5-4B", 9300, "A strong chat model with a published lens; needs a GPU")
LARGE_CHAT_LENS_MB = 410

CATALOG = (
    Listed("gpt2", DEFAULT_MODEL, 548, "The best-studied model: 12 layers"),
    Listed("distilgpt2", "distilbert/distilgpt2", 353, "Half of GPT-2: 6 layers"),
    SMALL_CHAT,
    Listed("pythia-70m", "EleutherAI/pythia-70m", 166, "Tiny, with checkpoints from all through training"),
    Listed("smolvlm", "HuggingFaceTB/SmolVLM-256M-Instruct", 513, "Reads images and text"),
    Listed("vit", "google/vit-base-patch16-224", 346, "Classifies images"),
    Listed("bert", "google-bert/bert-base-uncased", 440, "Fills in a masked word"),
    Listed("minilm", "sentence-transformers/all-MiniLM-L6-v2", 91, "Embeds sentences"),
    Listed("flan-t5", "google/flan-t5-small", 308, "An encoder-decoder: translates and answers"),
    Listed("dinov2", "facebook/dinov2-small", 88, "Embeds images"),
    Listed("qwen3-0.6b", "Qwen/Qwen3-0.6B", 1500, "A current chat model"),
    LARGE_CHAT,
    Listed("gemma-3-1b", "google/gemma-3-1b-it", 2000, "Gated: accept its terms on the hub first"),
)

ALIASES = {entry.alias: entry.id for entry in CATALOG} | {"gpt2-small": DEFAULT_MODEL}


def split_revision(name: str) -> tuple[str, str | None]:
    """A hub id or a short name may end in @ and a revision, as in pythia-70m@step1000."""
    model, _, revision = name.partition("@")
    return model, revision or None


def full_id(name: str) -> str:
    return ALIASES.get(name.lower(), name)
