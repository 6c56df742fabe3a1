"""Which head a checkpoint is loaded with. It is one that the checkpoint has: a head is never made of random weights."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from rikugan.core.errors import Advice, ArgumentError, UnsupportedModelError, did_you_mean
from rikugan.model.loading import sentences
from rikugan.model.specs import families
from rikugan.model.specs.tasks import TASKS, Task


def tasks_of(model_type: str) -> list[Task]:
    own = families.registered(model_type)
    return [row.task for row in ([own] if own else families.rows_of(model_type))]


def require_task(name: str, asked: str | None, possible: list[Task]) -> None:
    if asked is not None and asked not in possible:
        hint = "" if asked in TASKS else did_you_mean(str(asked), possible)
        raise ArgumentError(f"{name} can't have the task {asked!r}.{hint} Its family has: {', '.join(possible)}.")


def chosen_task(name: str, config: dict[str, Any], folder: Path, asked: str | None) -> Task:
    """For a listed family: the task that was asked for, or else the one that the checkpoint was saved with."""
    model_type, saved = str(config.get("model_type")), [str(each) for each in config.get("architectures") or ()]
    possible = tasks_of(model_type)
    require_task(name, asked, possible)
    if possible == ["seq2seq"] and saved and saved[0].endswith("ForCausalLM"):  # a decoder that was saved alone
        return "text"
    if "fill-mask" in possible and asked is None and saved and saved[0] in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
        return "text"  # an encoder's blocks, trained to write
    if possible == ["seq2seq"] and saved and re.search("Classification|QuestionAnswering|EncoderModel", saved[0]):
        raise UnsupportedModelError(f"{name} is a {saved[0]}. Of its family, Rikugan reads models that write text.")
    own = families.row_of_class(model_type, saved)
    if asked is not None or len(possible) == 1:
        task = next(task for task in possible if asked in (None, task))
        if len(possible) > 1 and own and own.task != task and all("classify-" in each for each in (own.task, task)):
            # Both heads are called `classifier`, so transformers would take the one for the other.
            raise ArgumentError(f"{name} is {TASKS[own.task].noun}, and has no head for {task!r}.")
        return task
    if "embed" in possible and sentences.pools(folder):
        return "embed"
    if own is not None or not saved or saved[0].endswith("ForPreTraining"):
        return own.task if own else possible[0]
    raise UnsupportedModelError(
        f"{name} is a {saved[0]}, whose head Rikugan doesn't read."
        + Advice(f" To look inside it without the head, load it with task={possible[-1]!r} (--task).")
    )
