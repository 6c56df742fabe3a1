"""The tokens that an encoder has seen around every text, such as [CLS] and [SEP]. Without them it goes astray."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from rikugan.core.errors import PromptError
from rikugan.model.binding.whole import token_types
from rikugan.model.seq2seq.inputs import decoder_opening

if TYPE_CHECKING:
    from rikugan.model.binding.binding import Binding


def _own(binding: Binding, name: str) -> int | None:
    return None if binding.traits.generates else getattr(binding.vocabulary.tokenizer, f"{name}_token_id", None)


def class_id(binding: Binding) -> int | None:
    """It stands in for BOS."""
    return _own(binding, "cls")


def closing(binding: Binding) -> tuple[int, ...]:
    """The token that ends a text, or nothing."""
    return () if (token := _own(binding, "sep")) is None else (token,)


def closed(binding: Binding, ids: Sequence[int], most: int | None = None) -> tuple[int, ...]:
    """At most so many of the tokens, of which the last is the closing one, if the model has one.

    An encoder-decoder's source is never cut. With `most`, its decoder is left with what it always begins with.
    """
    if binding.stacks is not None and most is not None:
        return (*ids[: binding.stacks.source_length(ids)], *decoder_opening(binding, binding.stacks))
    end = closing(binding)
    body = ids[: len(ids) - len(end)] if tuple(ids[-1:]) == end else ids
    return (*body[: None if most is None else most - len(end)], *end)


def without_second_close(binding: Binding, ids: list[int], added: Sequence[int]) -> list[int]:
    """`added` marks what the tokenizer put in. Its closing token goes if the text brings one."""
    return ids[:-1] if closing(binding) and tuple(ids[-2:]) == closing(binding) * 2 and added[-1] else ids


def require_usual_types(binding: Binding, given: Mapping[str, Any], ids: Sequence[int]) -> None:
    """A recording keeps only ids, from which the types follow."""
    if binding.separator is None or given.get("token_type_ids") is None:
        return
    types = torch.as_tensor(given["token_type_ids"]).flatten().cpu()
    if given.get("attention_mask") is not None:
        types = types[torch.as_tensor(given["attention_mask"]).flatten().cpu().bool()]
    if types.tolist() != token_types(torch.tensor(ids), binding.separator).tolist():
        raise PromptError(
            "These token_type_ids aren't those of one text or of a pair. Rikugan gives type 0 up to the first "
            f"{binding.vocabulary.labels([binding.separator])[0]}, and 1 after it. Pass tokenizer(first, second)."
        )
