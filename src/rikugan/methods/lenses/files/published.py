"""The Jacobian lenses that Neuronpedia publishes on the Hugging Face hub, by the model that each was fitted on."""

from __future__ import annotations

from typing import NamedTuple

from rikugan.model.loading.catalog import full_id

REPOSITORY = "neuronpedia/jacobian-lens"
_COMMIT = "a4114d7752d11eb546e6cf372213d7e75526d3a1"

_NAMED_ALIKE = [
    *(f"google/gemma-2-{size}{tuned}" for size in ("2b", "9b") for tuned in ("", "-it")),
    *(f"google/gemma-3-{size}-it" for size in ("270m", "1b", "4b", "12b", "27b")),
    *(f"google/gemma-4-{size}" for size in ("31B", "E2B", "E4B")),
    *(f"Qwen/Qwen3-{size}" for size in ("1.7B", "4B", "8B", "14B", "32B")),
    *(f"Qwen/Qwen3.5-{size}" for size in ("0.8B", "27B")),
    *("google/gemma-2-27b", "google/gemma-3-270m", "openai/gpt-oss-20b", "EleutherAI/pythia-70m-deduped"),
]
WITHDRAWN = dict.fromkeys(
    ("allenai/olmo-3-1025-7b", "allenai/olmo-3-1125-32b"),
    "The published lens of this model was fitted under a transformers that applied YaRN to the wrong layers.",
)
"""By model, why its lens is not offered. See https://github.com/hijohnnylin/neuronpedia/issues/235."""
_FOLDERS = {
    **{model: model.split("/")[1].lower() for model in _NAMED_ALIKE},
    **{f"google/gemma-3-{size}-pt": f"gemma-3-{size}" for size in ("1b", "4b", "12b", "27b")},
    "openai-community/gpt2": "gpt2-small",
    "meta-llama/Llama-3.1-8B": "llama3.1-8b",
    "meta-llama/Llama-3.1-8B-Instruct": "llama3.1-8b-it",
    "meta-llama/Llama-3.3-70B-Instruct": "llama3.3-70b-it",
    "Qwen/Qwen2.5-7B-Instruct": "qwen2.5-7b-it",
    "Qwen/Qwen3.5-2B-Base": "qwen3.5-2b-pt",
    "Qwen/Qwen3.5-9B-Base": "qwen3.5-9b-pt",
}


class Published(NamedTuple):
    file: str
    revision: str


def _path(folder: str, model: str, ending: str = "") -> str:
    return f"{folder}/jlens/Salesforce-wikitext/{model.split('/')[1]}_jacobian_lens{ending}.pt"


PUBLISHED = {model.lower(): Published(_path(folder, model), _COMMIT) for model, folder in _FOLDERS.items()} | {
    "qwen/qwen3.5-4b": Published(_path("qwen3.5-4b", "Qwen/Qwen3.5-4B", "_n1000"), "qwen-n1000")
}


def published_for(model: str) -> Published | None:
    return PUBLISHED.get(full_id(model).lower())
