"""Loading what turns a user's input into a model's: a tokenizer, an image processor, or both."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

from rikugan.core.errors import Advice, ModelLoadError
from rikugan.model.specs.tasks import TASKS, Task

_UNUSED = ("feature_extractor", "video_processor")
VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "vocab.json",
    "vocab.txt",
    "sentencepiece.bpe.model",
)
TOKENIZER_FILES = (
    *VOCABULARIES,
    *("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
)
IMAGE_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)


def has_processor(folder: Path) -> bool:
    return any((folder / file).exists() for file in (*VOCABULARIES, "tokenizer_config.json", *IMAGE_FILES[:2]))


def load_processor(name: str, folder: Path, task: Task, config: Any, options: dict[str, Any]) -> Any:
    """None for a checkpoint that is only a model, for which transformers would make up an empty tokenizer."""
    if not has_processor(folder):
        return None
    if not TASKS[task].reads_images:
        return transformers.AutoTokenizer.from_pretrained(name, **options)
    if not TASKS[task].reads_text:
        if hasattr(config, "text_config"):
            with suppress(ImportError, OSError, ValueError):  # without it, images can still be read
                if any((folder / file).exists() for file in VOCABULARIES):
                    return transformers.AutoProcessor.from_pretrained(name, **options)
        return transformers.AutoImageProcessor.from_pretrained(name, **options)
    if not any(folder.glob("*processor_config.json")):
        return transformers.AutoTokenizer.from_pretrained(name, **options)
    try:
        try:
            return transformers.AutoProcessor.from_pretrained(name, **options)
        except (ImportError, OSError, ValueError):
            return without_video(PROCESSOR_MAPPING[type(config)]).from_pretrained(name, **options)
    except ImportError as error:
        raise ModelLoadError(
            f"The processor of {name} needs "
            + Advice(
                "the `vision` extra: pip install 'rikugan-workbench[vision]'.",
                page="the “vision” extra, which this server lacks. Choose a model that reads only text.",
            )
        ) from error


def without_video(processor_class: Any) -> Any:
    """Video processors need torchvision, and images don't need them."""
    attributes = classmethod(lambda cls: ["image_processor", "tokenizer"])
    return type(processor_class.__name__, (processor_class, _ImagesOnly), {"get_attributes": attributes})


class _ImagesOnly(transformers.ProcessorMixin):  # type: ignore[misc]
    """For a processor that requires parts for sound and video, and hands them on by name."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{name: value for name, value in kwargs.items() if name not in _UNUSED})

    @classmethod
    def from_dict(cls, processor_dict: dict[str, Any], **kwargs: Any) -> Any:
        required = cls.__init__.__code__.co_varnames
        return super().from_dict(processor_dict | {name: None for name in _UNUSED if name in required}, **kwargs)
