"""From a name or a folder to a model in memory, in two steps so that a bad name costs nothing already loaded."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import logging

from rikugan.core.errors import (
    ArgumentError,
    MemoryBudgetError,
    ModelLoadError,
    RikuganError,
    UnsupportedModelError,
    text_of,
)
from rikugan.core.files import PathLike
from rikugan.core.limits import parse_json
from rikugan.core.memory import free_memory, raise_if_out_of_memory, release_memory
from rikugan.core.text import first_line
from rikugan.model.adapted import attaching, quantising
from rikugan.model.loading import heads, hub, origin, refusals, sentences, snapshot
from rikugan.model.loading.catalog import full_id, split_revision
from rikugan.model.loading.leftovers import require_whole
from rikugan.model.loading.processors import load_processor
from rikugan.model.loading.sizing import Estimate, count_weights, weights_estimate
from rikugan.model.specs.tasks import LOADERS, TASKS, Task

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16, "float64": torch.float64}
_DTYPE_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_SHARE_FOR_WEIGHTS = 0.6
"""Of an accelerator's free memory. The rest is for activations and gradients."""
_OVER_ALL_DEVICES = ("auto", "balanced", "balanced_low_0", "sequential")


@dataclass(frozen=True)
class ModelCheckpoint:
    """Where a checkpoint is."""

    name: str
    folder: Path
    revision: str | None
    trust_remote_code: bool
    online: bool
    """False for a folder, and for a copy in the cache when the hub doesn't answer."""
    task: Task
    base: ModelCheckpoint | None = None
    """Given for an adapter."""

    @property
    def address(self) -> str:
        """Its name, as it would be understood in any working folder."""
        return str(self.folder.resolve()) if is_folder_name(self.name) else self.name

    @property
    def commit(self) -> str | None:
        """The hub's cache keeps each commit in a folder of that name."""
        return self.folder.name if self.folder.parent.name == "snapshots" and hub.is_commit(self.folder.name) else None

    def options(self, *, may_fetch: bool = False) -> dict[str, Any]:
        """For transformers. It goes to the hub only for what `download` can't know of, such as a model's own code."""
        local = not (self.online and (may_fetch or self.trust_remote_code))
        return {"revision": self.commit, "trust_remote_code": self.trust_remote_code, "local_files_only": local}


def is_folder_name(name: str) -> bool:
    return name.startswith((".", "/", "~")) or "\\" in name or os.path.isdir(name)  # noqa: PTH112 (never raises)


def locate(
    name: PathLike,
    *,
    revision: str | None = None,
    trust_remote_code: bool = False,
    task: str | None = None,
    base: PathLike | None = None,
    reach: Callable[[str], str] = str,
) -> ModelCheckpoint:
    """Find the config, and see that it is a model that can be bound. No weights are downloaded.

    `reach` is given the name of an adapter's base, and may refuse it or say where it is.
    """
    source, folder, revision, online = _find(name, revision)
    if not snapshot.is_adapter(folder):
        whole = _whole_model(source, folder, revision, online, trust_remote_code, task)
        if base is not None:
            raise ArgumentError(f"{source} is a whole model and no adapter, so it has no base. Leave the base out.")
        return whole
    settings = attaching.settings_in(source, folder)
    named, at = attaching.base_of(source, settings) if base is None else (os.fspath(base), None)
    try:
        found = _find(reach(named), at)
        if not found[1].is_dir():
            raise ModelLoadError("That folder is not on this machine.")
        if snapshot.is_adapter(found[1]):
            raise ModelLoadError("That is an adapter itself. Merge it into its own base, and save that.")
        under = _whole_model(*found, trust_remote_code, task or attaching.task_of(settings))
    except RikuganError as error:
        if isinstance(error, ArgumentError | UnsupportedModelError):
            raise
        said = f"{source} is an adapter for {named:.300}, which can't be loaded. " + text_of(error)
        raise ModelLoadError(said + " " + attaching.NAME_THE_BASE) from error
    return ModelCheckpoint(source, folder, revision, trust_remote_code, online, under.task, under)


def _find(name: PathLike, revision: str | None) -> tuple[str, Path, str | None, bool]:
    """Its full name, its folder, its revision, and whether the hub answers."""
    if not isinstance(name, str | os.PathLike):
        raise ArgumentError(
            f"rk.load takes a name or a folder, not {type(name).__name__}. For a model in memory, use rk.Prober."
        )
    if not isinstance(name, str) or is_folder_name(name):
        folder = Path(os.path.expanduser(name))  # noqa: PTH111 (never raises)
        if revision not in (None, folder.name):
            raise ArgumentError(f"{folder} is a folder, so it has no revision {revision!r}. Leave the revision out.")
        return str(folder), folder, revision, False
    model, own = split_revision(name)
    if own is not None and revision not in (None, own):
        raise ArgumentError(f"{name} names a revision, and {revision!r} is another. Give one of them.")
    if is_folder_name(model):
        return _find(model, own)
    folder, online = snapshot.find(full_id(model), own or revision)
    return full_id(model), folder, own or revision, online


def _whole_model(
    source: str, folder: Path, revision: str | None, online: bool, trust_remote_code: bool, task: str | None
) -> ModelCheckpoint:
    config = _config_in(folder)
    if online and "embed" in heads.tasks_of(str(config.get("model_type"))):
        snapshot.fetch_beside(source, revision, folder, [sentences.MODULES])
    chosen = _task_of(source, config, folder, trust_remote_code, task)
    return ModelCheckpoint(source, folder, revision, trust_remote_code, online, chosen)


def _config_in(folder: Path) -> dict[str, Any]:
    file = folder / snapshot.CONFIG
    try:
        config = parse_json(file.read_bytes())
    except PermissionError as error:
        raise ModelLoadError(f"Can't read {file}: {error.strerror}. Check its permissions.") from error
    except (OSError, ValueError) as error:
        cause = "is not valid JSON" if isinstance(error, ValueError) else "is missing"
        raise ModelLoadError(f"{file} {cause}. Give a folder written by `save_pretrained`.") from error
    return config if isinstance(config, dict) else {}


def _task_of(name: str, config: dict[str, Any], folder: Path, trust_remote_code: bool, asked: str | None) -> Task:
    model_type = str(config.get("model_type"))
    if heads.tasks_of(model_type):
        return heads.chosen_task(name, config, folder, asked)
    if "auto_map" in config and model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not trust_remote_code:
        raise ModelLoadError(f"{name} brings its own Python code. If you trust it, load it with trust_remote_code.")
    if config.get("is_encoder_decoder") or not (
        model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or "auto_map" in config
    ):
        raise UnsupportedModelError(
            f"{name} is of type {model_type!r}. Rikugan runs decoder-only language models, and the other "
            "families in docs/models.md."
        )
    heads.require_task(name, asked, ["text"])
    return "text"


def estimate(
    checkpoint: ModelCheckpoint, device: Any = None, dtype: Any = None, *, dequantize: bool = False
) -> Estimate | None:
    """None for a checkpoint that stays quantised, whose size its config doesn't tell."""
    place, (count, stored) = choose_device(device), _size_of(checkpoint, dequantize)
    if count is None:
        return None
    precision = _precision(dtype, place, count, free_memory(place))
    return weights_estimate(checkpoint.name, count, precision if isinstance(precision, torch.dtype) else stored, place)


def _size_of(checkpoint: ModelCheckpoint, dequantize: bool) -> tuple[int | None, torch.dtype]:
    """How many weights it has, and in what precision they are stored. An adapter's own are too few to count."""
    checkpoint = checkpoint.base or checkpoint
    with _reading(checkpoint):
        config = transformers.AutoConfig.from_pretrained(checkpoint.name, **checkpoint.options())
        stored = config.dtype or torch.float32
        if getattr(config, "quantization_config", None) and not dequantize:
            return None, stored
        auto_class = getattr(transformers, LOADERS[checkpoint.task].name)
        return count_weights(auto_class, config, trust_remote_code=checkpoint.trust_remote_code), stored


def require_room(
    checkpoint: ModelCheckpoint,
    device: Any,
    dtype: Any,
    device_map: Any,
    *,
    dequantize: bool = False,
    quantization_config: Any = None,
    to_be_freed: int = 0,
) -> None:
    _require_one_place(device, device_map)
    if quantization_config is not None:
        quantising.settings_of(quantization_config)
        if dequantize:
            raise ArgumentError("A model can be quantised or dequantised, but not both at once. Leave one out.")
    if choose_device(device).type != "cpu":
        release_memory()  # a model that was dropped may still hold the device, until its cycles are collected
    sized = device_map is None and quantization_config is None
    needed = estimate(checkpoint, device, dtype, dequantize=dequantize) if sized else None
    if needed is not None and needed.n_bytes > needed.free_bytes / 4:
        release_memory()  # so may the revision before it, in a loop over many
        needed = estimate(checkpoint, device, dtype, dequantize=dequantize)
    if needed is not None and needed.n_bytes > needed.free_bytes + to_be_freed:
        raise MemoryBudgetError(needed.message)


def download(checkpoint: ModelCheckpoint, progress: hub.Progress | None = None) -> None:
    if checkpoint.base is not None:
        download(checkpoint.base, progress)
    if checkpoint.online:
        snapshot.complete(checkpoint.name, checkpoint.revision, checkpoint.folder, checkpoint.task, progress)


def _require_one_place(device: Any, device_map: Any) -> None:
    if device is not None and device_map is not None:
        raise ArgumentError("Give device= or device_map=, not both.")


def _precision(dtype: Any, place: torch.device, count: int | None, room: int) -> torch.dtype | str:
    """By default float32, since half precision rounds small effects away. On an accelerator that it would crowd, the
    checkpoint's own.
    """
    if dtype is not None:
        return parse_dtype(dtype)
    fits = count is not None and 4 * count <= _SHARE_FOR_WEIGHTS * room
    return torch.float32 if fits or place.type == "cpu" else "auto"


def _room_for(place: torch.device, device_map: Any, max_memory: Any) -> int:
    """The accelerators' free memory. Whoever rations it has a model that doesn't fit with ease."""
    if max_memory is not None:
        return 0
    if place.type != "cpu" and device_map in _OVER_ALL_DEVICES:
        return sum(free_memory(torch.device(place.type, index)) for index in range(torch.accelerator.device_count()))
    return free_memory(place)


def read(
    checkpoint: ModelCheckpoint,
    *,
    device: Any = None,
    dtype: Any = None,
    device_map: Any = None,
    dequantize: bool = False,
    quantization_config: Any = None,
    max_memory: Any = None,
    offload_folder: PathLike | None = None,
) -> tuple[Any, Any]:
    """The model and its processor. For an adapter, that is the PEFT model."""
    _require_one_place(device, device_map)
    place, whole = choose_device(device), checkpoint.base or checkpoint
    stored = _config_in(whole.folder).get("quantization_config")
    quantization = quantising.applicable(whole.name, stored, quantization_config)
    unsized = dtype is not None or place.type == "cpu" or quantization is not None
    count = None if unsized else _size_of(whole, dequantize)[0]
    precision = _precision(dtype, place, count, _room_for(place, device_map, max_memory))
    placement = {
        "device_map": device_map if device_map is not None or (place.type, quantization) == ("cpu", None) else place,
        "max_memory": max_memory,
        "offload_folder": offload_folder and str(offload_folder),
    }
    with _reading(checkpoint), torch.inference_mode(False):
        options = placement | {"dtype": precision} | (quantising.undoing(whole.name, stored) if dequantize else {})
        if quantization is not None:
            computing = precision if isinstance(precision, torch.dtype) else _size_of(whole, dequantize)[1]
            options["quantization_config"] = quantising.settings_of(quantization, computing)
        if checkpoint.base is None:
            model, processor = _read_whole(whole, options, {})
            given = model
        else:
            name, folder = checkpoint.name, checkpoint.folder
            shapes = attaching.shapes_in(name, folder)
            model, processor = _read_whole(whole, options | attaching.head_options(folder, shapes), shapes)
            given = attaching.attach(model, name, folder, shapes)
            processor = attaching.own_processor(folder, whole.task, model, processor, whole.trust_remote_code)
    source = origin.Origin(
        checkpoint.address,
        checkpoint.commit,
        str(model.dtype),
        checkpoint.trust_remote_code,
        spread=device_map is not None,
        dequantize=dequantize,
        task=checkpoint.task,
        base=None if checkpoint.base is None else _pinned(checkpoint.base),
        quantization=quantising.as_text(quantization),
    )
    origin.note(model, source, [each.commit or each.folder for each in (checkpoint, checkpoint.base) if each])
    return given, processor


def _read_whole(checkpoint: ModelCheckpoint, options: dict[str, Any], adapter: attaching.Shapes) -> tuple[Any, Any]:
    """`adapter` has the weights that will be put on it, which it may lack."""
    with _reading(checkpoint):
        model, report = _class_of(checkpoint).from_pretrained(
            checkpoint.name,
            output_loading_info=True,
            use_kernels=False,  # or on a GPU, layers are replaced by code from the hub, some of it without gradients
            adapter_kwargs={"local_files_only": True},  # or the hub is asked once more
            **options,
            **checkpoint.options(),
        )
        quantising.keep_as_loaded(model)
        folder, task = checkpoint.folder, checkpoint.task
        unusual = TASKS[task].reads_text and not (folder / "tokenizer.json").exists()
        processor = load_processor(checkpoint.name, folder, task, model.config, checkpoint.options(may_fetch=unusual))
        if task == "embed":
            sentences.attach(model, folder)
    require_whole(checkpoint.name, model, attaching.still_missing(model, report, adapter) if adapter else report)
    return model, processor


def _pinned(checkpoint: ModelCheckpoint) -> str:
    at_a_commit = checkpoint.commit and not is_folder_name(checkpoint.name)
    return f"{checkpoint.name}@{checkpoint.commit}" if at_a_commit else checkpoint.address


def choose_device(device: Any) -> torch.device:
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    kinds = ["cpu"] if accelerator is None else [accelerator.type, "cpu"]
    if device in (None, "auto"):
        return torch.device(kinds[0])
    try:
        place = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(f"{device!r} is not a device. Use cpu, cuda, cuda:N or mps.") from error
    if place.type not in kinds or (place.type != "cpu" and (place.index or 0) >= torch.accelerator.device_count()):
        raise ArgumentError(f"This machine has no {place} device that PyTorch can use. It has: {', '.join(kinds)}.")
    return place


def parse_dtype(dtype: Any) -> torch.dtype | str:
    name = str(dtype).removeprefix("torch.")
    name = _DTYPE_ALIASES.get(name, name)
    if name != "auto" and name not in _DTYPES:
        raise ArgumentError(f"{dtype!r} is not a precision. Use one of: {', '.join(_DTYPES)}, auto.")
    return _DTYPES.get(name, name)


@contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' notes and progress bars."""
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


@contextmanager
def _reading(checkpoint: ModelCheckpoint) -> Iterator[None]:
    """Turn transformers' many kinds of failure into one."""
    try:
        with quietly():
            yield
    except RikuganError:
        raise
    except Exception as error:
        raise_if_out_of_memory(error)
        if refusals.is_the_hubs(error):
            raise ModelLoadError(refusals.explain(error, checkpoint.name, checkpoint.revision)) from error
        raise ModelLoadError(f"Can't load {checkpoint.name}: {first_line(error)}.") from error


def _class_of(checkpoint: ModelCheckpoint) -> Any:
    """AutoModel would leave out the projection that a tower was saved with, and so give another embedding."""
    if checkpoint.task == "embed-image":
        saved = _config_in(checkpoint.folder).get("architectures") or [""]
        if str(saved[0]).endswith("WithProjection") and hasattr(transformers, saved[0]):
            return getattr(transformers, saved[0])
    return getattr(transformers, LOADERS[checkpoint.task].name)
