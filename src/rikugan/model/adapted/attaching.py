"""Putting a saved PEFT adapter on its base model, unmerged, with whatever else was trained and saved beside it."""

from __future__ import annotations

import math
import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import nn

from rikugan.core.errors import Advice, ModelLoadError, did_you_mean
from rikugan.core.limits import parse_json
from rikugan.model.adapted.effective import innermost
from rikugan.model.adapted.wrappers import require_in_layers
from rikugan.model.loading.processors import IMAGE_FILES, VOCABULARIES, load_processor
from rikugan.model.loading.snapshot import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG
from rikugan.model.placement import execution_device
from rikugan.model.specs.tasks import TASKS, Task

Shapes = Mapping[str, tuple[int, ...]]
_TASKS = {"SEQ_CLS": "classify-text", "TOKEN_CLS": "classify-tokens", "FEATURE_EXTRACTION": "embed"}
_IN_A_CACHE = re.compile(r"models--([\w.-]+?)--([\w.-]+)[/\\]snapshots[/\\]([0-9a-f]{40})[/\\]?$")
_CLASSES = re.compile(r"\.(classifier|classifier\.out_proj|score)\.weight$")
_SAVED_TWICE = re.compile(r"\.(modules_to_save|token_adapter)\.")
"""PEFT writes resized embeddings under a second name too, which it doesn't read."""
NAME_THE_BASE = Advice(
    "Name its base model with base= (--base): a hub id or a folder.",
    page="Name its base model in the model menu, or with: load ADAPTER --base MODEL.",
)


def settings_in(name: str, folder: Path) -> dict[str, Any]:
    """The adapter's config, if it is of a kind that can be run."""
    file = folder / ADAPTER_CONFIG
    try:
        settings = parse_json(file.read_bytes())
    except (OSError, ValueError) as error:
        cause = f"is not valid JSON ({error})" if isinstance(error, ValueError) else f"can't be read: {error.strerror}"
        raise ModelLoadError(f"{file} {cause}. Give a folder written by PEFT's `save_pretrained`.") from error
    if not isinstance(settings, dict) or "peft_type" not in settings:
        raise ModelLoadError(f"{file} names no peft_type. Give a folder written by PEFT's `save_pretrained`.")
    require_in_layers(name, settings)
    return _well_typed(file, settings)


def _well_typed(file: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """PEFT takes values as they come, so that the text "false" would turn a setting on."""
    from peft import PEFT_TYPE_TO_CONFIG_MAPPING

    kinds, named = {kind.value: own for kind, own in PEFT_TYPE_TO_CONFIG_MAPPING.items()}, str(settings["peft_type"])
    if named not in kinds:
        hint = did_you_mean(named.upper(), kinds) or " A newer release of peft may."
        raise ModelLoadError(f"{file} has the peft_type {named!r:.40}, which PEFT doesn't know.{hint}")
    found = dict(settings)
    for field in (field for field in fields(kinds[named]) if field.name in settings):
        value, wanted = settings[field.name], getattr(field.type, "__name__", field.type)
        if wanted == "bool" and value not in (True, False, None):
            raise ModelLoadError(f"In {file}, {field.name} is {value!r:.40}. Write true or false, without quotes.")
        if wanted in ("int", "float") and value is not None:
            if not isinstance(value, int | float) or not math.isfinite(value):
                raise ModelLoadError(f"In {file}, {field.name} is {value!r:.40}. Write a number, without quotes.")
            found[field.name] = int(value) if wanted == "int" and value == int(value) else value
    return found


def base_of(name: str, settings: Mapping[str, Any]) -> tuple[str, str | None]:
    """The model that the adapter was trained on, and its revision. A path in another machine's cache tells both."""
    named, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    if not named or not isinstance(named, str):
        raise ModelLoadError(f"{name} is an adapter that doesn't say which model it is for. " + NAME_THE_BASE)
    if cached := _IN_A_CACHE.search(named):
        return f"{cached[1]}/{cached[2]}", cached[3]
    return named, revision if isinstance(revision, str) and not os.path.isdir(named) else None  # noqa: PTH112


def task_of(settings: Mapping[str, Any]) -> str | None:
    return _TASKS.get(str(settings.get("task_type")))


def shapes_in(name: str, folder: Path) -> Shapes:
    file = next((folder / each for each in ADAPTER_WEIGHTS if (folder / each).is_file()), None)
    if file is None:
        raise ModelLoadError(f"{name} has an adapter's config, but no {ADAPTER_WEIGHTS[0]}. Is the copy incomplete?")
    if file.suffix == ".bin":
        return {key: tuple(x.shape) for key, x in torch.load(file, "meta", weights_only=True).items()}
    with safe_open(file, "pt") as opened:
        return {key: tuple(opened.get_slice(key).get_shape()) for key in opened.keys()}  # noqa: SIM118 (no dict)


def head_options(folder: Path, shapes: Shapes) -> dict[str, Any]:
    """For loading the base of an adapter that brings its own classes. Only a config saved beside it names them."""
    count = next((shape[0] for key, shape in shapes.items() if _CLASSES.search(key)), None)
    if count is None:
        return {}
    try:
        names = parse_json((folder / CONFIG).read_bytes()).get("id2label") if (folder / CONFIG).is_file() else None
    except ValueError as error:
        raise ModelLoadError(f"{folder / CONFIG}, which names the classes, is not valid JSON ({error}).") from error
    labels = {n: names[str(n)] if names and len(names) == count else f"LABEL_{n}" for n in range(count)}
    return {"id2label": labels, "label2id": {x: n for n, x in labels.items()}, "ignore_mismatched_sizes": True}


@torch.no_grad()
def still_missing(model: Any, report: Mapping[str, Any], shapes: Shapes) -> dict[str, Any]:
    """`report` less the weights that the adapter brings. Those become zero, so that every load gives one model."""
    lacking = {*report["missing_keys"], *(key for key, *_ in report.get("mismatched_keys", ()))}
    brought = {key for key in lacking if any(saved.endswith(f".{key}") for saved in shapes)}
    for key in brought:
        model.get_parameter(key).zero_()
    return {**report, "missing_keys": lacking - brought}


def attach(model: Any, name: str, folder: Path, shapes: Shapes) -> Any:
    """The PEFT model."""
    from peft import PeftConfig

    config, base = PeftConfig.from_peft_type(**settings_in(name, folder)), model.config.name_or_path
    _require_in_memory(model, name, config, shapes)
    added = _resize(model, shapes, getattr(config, "trainable_token_indices", None))
    try:
        adapted = _wrapped(model, folder, config)
    except (RuntimeError, ValueError, KeyError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        said = " ".join(str(error).split())
        raise ModelLoadError(f"The adapter {name} doesn't fit {base}: {said:.300} " + NAME_THE_BASE) from error
    if added:
        _require_saved(model, name, added)
    if (folder / "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    model.config.name_or_path = name
    return adapted


def _wrapped(model: Any, folder: Path, config: Any) -> Any:
    """The base stays as it was placed. PEFT would spread it anew, and lose the adapters of offloaded layers."""
    from peft import PeftModel

    places, own = vars(model).pop("hf_device_map", None), set(model.modules())
    options: dict[str, Any] = {"torch_device": "cpu", "strict_adapter_check": "ignore"}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*to a meta parameter")
        adapted = PeftModel.from_pretrained(model, str(folder), config=config, **options)
    for layer in [x for x in model.modules() if innermost(x) is not x and _is_offloaded(x)]:
        for table in (child for child in layer.children() if child not in own):
            table.to_empty(device=execution_device(innermost(layer)))
    report = adapted.load_adapter(str(folder), "default", **options)  # only this call tells what didn't fit
    if report.missing_keys:
        raise ValueError(f"it has no {report.missing_keys[0]}.")
    if unused := [key for key in report.unexpected_keys if not _SAVED_TWICE.search(key)]:
        raise ValueError(f"the model has no place for {unused[0]}.")
    if places is not None:
        model.hf_device_map = places
    return adapted


def _is_offloaded(module: nn.Module) -> bool:
    return any(weight.is_meta for weight in innermost(module).parameters())


def _require_in_memory(model: Any, name: str, config: Any, shapes: Shapes) -> None:
    """A plain LoRA only calls the layer under it. Other kinds read its weights, or replace them."""
    offloaded = {path.rpartition(".")[0] for path, weight in model.named_parameters() if weight.is_meta}
    is_plain = config.peft_type == "LORA" and not (config.use_dora or getattr(config, "target_parameters", None))
    others = [key for key in shapes if not (is_plain and ".lora_" in key)]
    if path := next((path for path in sorted(offloaded) for key in others if f".{path}." in key), None):
        raise ModelLoadError(
            f"{name} needs the weights of {path}, which are offloaded. Only a plain LoRA can adapt such a layer. "
            "Keep that layer on a device, or merge the adapter and load the merged model."
        )


def _ends(model: Any) -> list[nn.Module]:
    return [end for end in (model.get_input_embeddings(), model.get_output_embeddings()) if end is not None]


@torch.no_grad()
def _resize(model: Any, shapes: Shapes, trained: Any) -> range:
    """To the vocabulary that the adapter was saved with. The added tokens' rows are NaN until it has filled them."""
    if not isinstance(table := model.get_input_embeddings(), nn.Embedding):
        return range(0)
    ends = "|".join(re.escape(path.rpartition(".")[2]) for path, x in model.named_modules() if x in _ends(model))
    whole = re.compile(rf"\.({ends})(\.token_adapter|\.base_layer|\.original_module)*\.weight$")
    lists = trained.values() if isinstance(trained, Mapping) else [trained or ()]
    n_rows, n_trained = table.num_embeddings, max((token + 1 for tokens in lists for token in tokens), default=0)
    size = next((shape[0] for key, shape in shapes.items() if whole.search(key)), max(n_rows, n_trained))
    if size != n_rows:
        model.resize_token_embeddings(size, mean_resizing=False)
        for weight in (weight for end in _ends(model) for weight in end.parameters()):
            weight[n_rows:] = torch.nan
    return range(n_rows, size)


@torch.no_grad()
def _require_saved(model: Any, name: str, added: range) -> None:
    table, *heads = _ends(model)
    rows = table(torch.tensor([list(added)], device=execution_device(table)))
    if any(x.isnan().any() for x in (rows, *(head(rows.to(execution_device(head))) for head in heads))):
        raise ModelLoadError(
            f"{name} was trained with {len(added)} more tokens than its base has, but their rows of the embedding or "
            "the head weren't saved, so they would be random. Save it again with save_embedding_layers=True."
        )
    for weight in (weight for end in _ends(model) for weight in end.parameters()):
        weight.nan_to_num_(0.0)  # in the originals, which are used while the adapter is off


def own_processor(folder: Path, task: Task, model: Any, of_base: Any, trust_remote_code: bool) -> Any:
    """The base's processor, with whichever parts of it were saved with the adapter."""
    options = {"local_files_only": True, "trust_remote_code": trust_remote_code}
    traits, processor = TASKS[task], of_base
    has_words = any((folder / file).is_file() for file in VOCABULARIES)
    has_images = traits.reads_images and any((folder / file).is_file() for file in IMAGE_FILES[:2])
    if has_images and (has_words or not traits.reads_text):
        return load_processor(str(folder), folder, task, model.config, options)
    template = folder / "chat_template.jinja"
    if has_words and traits.reads_text:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, config=model.config, **options)
        if not hasattr(of_base, "tokenizer"):
            return tokenizer
        processor.tokenizer = tokenizer
    if template.is_file() and processor is not None:
        processor.chat_template = template.read_text("utf-8")
    return processor
