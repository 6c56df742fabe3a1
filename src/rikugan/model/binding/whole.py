"""Calling a model that reads its input whole and writes no tokens: an encoder, a classifier or an embedding model."""

from __future__ import annotations

import inspect
import threading
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from rikugan.model.inputs.labels import ClassNames, Vocabulary

if TYPE_CHECKING:
    from rikugan.model.binding.binding import Binding
    from rikugan.model.binding.feed import Feed

STREAM = "last_hidden_state"
"""As a spec's `output`: the model stops before the pooling and the head."""


def vocabulary_of(binding: Binding) -> Vocabulary:
    traits, processor = binding.traits, binding.processor
    tokenizer = getattr(processor, "tokenizer", processor) if traits.reads_text else None
    if traits.gives_words:
        return Vocabulary(tokenizer)
    return ClassNames({} if traits.output == "embedding" else binding.config.id2label, tokenizer)


def before_patches(leading: tuple[str, ...], length: int) -> list[str]:
    """Labels for an image encoder's positions, of which those of patches are then replaced."""
    return [*leading, *(f"[REG{number}]" for number in range(length))][:length]


def separator_of(binding: Binding) -> int | None:
    """The token after which the second text of a pair begins, if the model is told which text a token is of."""
    tokenizer = binding.vocabulary.tokenizer
    takes_types = "token_type_ids" in inspect.signature(type(binding.model).forward).parameters
    if binding.traits.causal or tokenizer is None or not takes_types:
        return None
    if getattr(binding.config, "type_vocab_size", 0) < 2 or not any(tokenizer("a", "b").get("token_type_ids", ())):
        return None
    return tokenizer.sep_token_id


def token_types(ids: Tensor, separator: int) -> Tensor:
    """[..., pos]: 0 up to and with the first separator, and 1 after it, as the tokenizer marks a pair."""
    is_separator = (ids == separator).long()
    return (is_separator.cumsum(-1) - is_separator).clamp(max=1)


def context_of(binding: Binding) -> int | None:
    """A table of positions that has a row for padding counts from the row after that one."""
    limit: int | None = getattr(binding.config, "max_position_embeddings", None)
    if binding.traits.causal or binding.parts.embed is None or limit is None:
        return limit
    owner = binding.model.get_submodule(binding.parts.embed.path.rpartition(".")[0])
    padding = getattr(getattr(owner, "position_embeddings", None), "padding_idx", None)
    return limit if padding is None else limit - int(padding) - 1


def scores_separately(binding: Binding, n_outputs: int) -> bool:
    kind = getattr(binding.config, "problem_type", None)
    alone = n_outputs == 1 or kind in ("regression", "multi_label_classification")
    return alone and binding.traits.output in ("class", "token_class")


def why_no_loss(binding: Binding) -> str | None:
    if not binding.traits.reads_text:
        return f"damage is measured on a corpus of text, and {binding.traits.noun} reads only images"
    if binding.traits.output == "token" and binding.shape.mask_id is None:
        return "damage is measured on masked words, and its tokenizer has no mask"
    return None


def _last_row_only(binding: Binding) -> AbstractContextManager[Any]:
    """These models have no `logits_to_keep`, and every position's logits would take more memory than all the rest."""
    thread = threading.get_ident()

    def narrow(module: nn.Module, args: tuple[Any, ...]) -> Any:
        return (args[0][:, -1:], *args[1:]) if threading.get_ident() == thread else None

    return binding.parts.unembed.in_the_model[0].module.register_forward_pre_hook(narrow)


def forward_whole(binding: Binding, feed: Feed, given: dict[str, Any]) -> Tensor:
    """[batch, 1, output]: the one row of a pooled head, or else the last position's."""
    if binding.traits.reads_text:
        given["input_ids"] = feed.ids.to(binding.device)
        if feed.mask is not None:
            given["attention_mask"] = feed.mask.to(binding.device, torch.long)
        if binding.separator is not None:
            given["token_type_ids"] = token_types(given["input_ids"], binding.separator)
    entry = binding.model.get_image_features if binding.spec.compares else binding.model
    with _last_row_only(binding) if binding.traits.gives_words else nullcontext():
        found: Tensor = entry(**given)[binding.spec.output]
    if binding.spec.output != STREAM:
        return found[:, None] if found.ndim == 2 else found[:, -1:]
    if feed.mask is None:
        pooled = binding.pool(found)
    else:
        pooled = torch.cat([binding.pool(row[None, :n]) for row, n in zip(found, feed.mask.sum(1), strict=True)])
    return binding.parts.unembed.module(pooled[:, :1])
