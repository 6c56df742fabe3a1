"""Texts as an image model's own text tower embeds them, to be compared with an image's embedding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rikugan.core.errors import Advice, PromptError
from rikugan.model.inputs.images import SUFFIXES
from rikugan.model.inputs.prompts import Prompt
from rikugan.model.placement import execution_device

if TYPE_CHECKING:
    from rikugan.model.binding.binding import Binding


def caption_in(given: Any) -> str | None:
    """The text, unless `given` is an image or is named like an image's file. That of a `Prompt` is never a file."""
    if isinstance(given, Prompt):
        return given.text if isinstance(given.text, str) and not given.has_images else None
    return given if isinstance(given, str) and not given.lower().endswith(SUFFIXES) else None


def embedded(binding: Binding, texts: Sequence[str]) -> Tensor:
    """[text, width], in float32 on the host."""
    name, tokenizer = binding.shape.name, getattr(binding.processor, "tokenizer", None)
    if binding.spec.compares is None:
        raise PromptError(
            f"{name} has no text tower, so it can't compare an image with {texts[0]!r:.80}. "
            + Advice("Give another image: a Path, or a file's name with its suffix.")
        )
    if tokenizer is None:
        raise PromptError(
            f"{name} came without its tokenizer, so it can't read text."
            + Advice(" Give rk.Prober its whole processor. SigLIP's tokenizer needs the package sentencepiece.")
        )
    limit, model, found = binding.model.config.text_config.max_position_embeddings, binding.model, []
    padding = {"padding": "max_length", "max_length": limit} if binding.spec.compares == "padded" else {}
    for text in texts:
        if not isinstance(text, str) or not text.strip():
            raise PromptError(f"A text to compare an image with must be some words, not {text!r:.80}.")
        ids = tokenizer(text, verbose=False, **padding)["input_ids"]
        if len(ids) > limit:
            raise PromptError(f"The text has {len(ids)} tokens, but {name} reads at most {limit}.", too_long=True)
        with binding.using():
            given = torch.tensor([ids], device=execution_device(model.text_model))
            found.append(model.get_text_features(input_ids=given, return_dict=True).pooler_output[0].float().cpu())
    return torch.stack(found)
