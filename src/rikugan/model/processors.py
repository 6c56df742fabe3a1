"""Loading what turns a user's input into a model's: a tokenizer, an image processor, or both."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

from rikugan.core.errors import ModelLoadError
from rikugan.model.spec import Task

_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "preprocessor_config.json")


def load_processor(name: str, task: Task, config: Any, options: dict[str, Any]) -> Any:
    """None for a folder that holds only a model."""
    folder = Path(name)
    if folder.is_dir() and not any((folder / file).exists() for file in _FILES):
        return None
    if task == "text":
        return transformers.AutoTokenizer.from_pretrained(name, **options)
    if task == "classify":
        return transformers.AutoImageProcessor.from_pretrained(name, **options)
    if folder.is_dir() and not any(folder.glob("*processor_config.json")):
        return transformers.AutoTokenizer.from_pretrained(name, **options)
    try:
        try:
            return transformers.AutoProcessor.from_pretrained(name, **options)
        except (ImportError, OSError, ValueError):
            return without_video(PROCESSOR_MAPPING[type(config)]).from_pretrained(name, **options)
    except ImportError as error:
        raise ModelLoadError(
            f"The processor of {name} needs torchvision or num2words. Install Rikugan's `vision` extra: "
            "pip install '.[vision]' in its folder."
        ) from error


def without_video(processor_class: Any) -> Any:
    """Video processors need torchvision, and images don't need them."""
    attributes = classmethod(lambda cls: ["image_processor", "tokenizer"])
    return type(processor_class.__name__, (processor_class,), {"get_attributes": attributes})
