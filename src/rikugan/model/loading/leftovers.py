"""Whether a checkpoint's weights and the model built from its config are all of each other."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from rikugan.core.errors import Advice, ModelLoadError
from rikugan.model.loading.heads import tasks_of


def require_whole(name: str, model: Any, report: Mapping[str, Iterable[str]]) -> None:
    """`report` is what `from_pretrained` says of the keys."""
    dropped = ("pooler.",) if getattr(model, "pooler", False) is None else ()
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(dropped)):
        tasks = tasks_of(model.config.model_type)
        others = f" Its family's tasks, for task= (--task), are: {', '.join(tasks)}." if len(tasks) > 1 else ""
        raise ModelLoadError(
            f"{name} lacks {len(missing)} of the model's weights (such as {missing[0]}), which would be "
            "random. Is it a checkpoint for another task, or an incomplete copy?" + Advice(others)
        )
    if unused := sorted(key for key in report["unexpected_keys"] if _belongs_inside(model, key)):
        raise ModelLoadError(
            f"{name} has {len(unused)} weights that its config has no place for (such as {unused[0]}), so the model "
            "would not be the one that was saved. Correct config.json: its number of layers, or its biases."
        )


def _belongs_inside(model: Any, key: str) -> bool:
    """False for a part beside the model, such as a pooler or another head, and for buffers such as masks."""
    *path, leaf = key.split(".")
    owner = model if path and path[0] in model._modules else model.base_model
    in_a_head = owner is model and model.base_model is not model and path[:1] != [model.base_model_prefix]
    while path and owner._modules.get(path[0]) is not None:
        owner = owner._modules[path.pop(0)]
    if isinstance(owner, PreTrainedModel) or (in_a_head and path and not isinstance(owner, nn.ModuleList)):
        return False
    if isinstance(owner, nn.ModuleList) and path and path[0].isdigit():
        drafts = getattr(model.config.get_text_config(), "num_nextn_predict_layers", None) or 0
        return int(path[0]) >= len(owner) + drafts or not drafts  # those that draft later tokens come after the last
    return leaf == "weight" or (leaf == "bias" and (bool(path) or hasattr(owner, "weight")))
