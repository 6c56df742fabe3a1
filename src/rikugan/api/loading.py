"""Loading a model by name, and estimating the memory that it would take."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rikugan.api.facade import Prober
from rikugan.core.errors import ArgumentError
from rikugan.core.files import PathLike
from rikugan.model.loading import loader
from rikugan.model.loading.sizing import Estimate
from rikugan.model.specs.tasks import TASKS
from rikugan.model.zero_shot import checked_labels, loaded_classifier


def load(
    name: PathLike,
    *,
    device: Any = None,
    dtype: Any = None,
    device_map: Any = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    dequantize: bool = False,
    max_memory: Mapping[int | str, int | str] | None = None,
    offload_folder: PathLike | None = None,
    task: str | None = None,
    base: PathLike | None = None,
    quantization_config: Any = None,
    zero_shot: Sequence[str] | None = None,
) -> Prober:
    """Load a model: on the best device, and in float32 if that fits with room to work.

    Args:
        name: A Hugging Face id, a short name such as "gpt2", or a folder: of a model, or of a PEFT adapter.
            An id may end in its revision, as in "pythia-70m@step1000".
        device: Such as "cpu" or "cuda:1". By default the best that there is.
        dtype: Such as "bfloat16". By default float32, or on a crowded accelerator the checkpoint's own.
        device_map: How to spread a large model over devices and the disk, as in transformers, such as "auto".
        revision: A branch, tag or commit on the hub.
        trust_remote_code: Whether to run the repository's own Python.
        dequantize: Unpack MXFP4 or FP8 weights, whose kernels pass no gradients.
        max_memory: With `device_map`, the most to put on each device, as in `{0: "20GiB", "cpu": "60GiB"}`.
        offload_folder: With `device_map`, where to keep what fits on no device.
        task: For an encoder, which head: "fill-mask", "classify-text", "classify-tokens" or "embed". By default the
            checkpoint's own.
        base: An adapter's base model, in place of the one that it names.
        quantization_config: To quantise it while it loads: "nf4", "fp4" or "int8", or a config of transformers.
        zero_shot: For CLIP or SigLIP, labels that make it a classifier, as `p.zero_shot` does.

    Returns:
        The model with its tokenizer or processor, as a `Prober`.

    Raises:
        ModelLoadError: It can't be found, downloaded or read.
        MemoryBudgetError: It wouldn't fit. That is said before it is downloaded.
        UnsupportedModelError: It is of no listed family, and fails the self-check.

    Example:
        >>> p = rk.load("gpt2", device="cpu")
    """
    loader.choose_device(device)  # a mistake in these should show before the network is asked
    loader.parse_dtype(dtype or "auto")
    checkpoint = loader.locate(name, revision=revision, trust_remote_code=trust_remote_code, task=task, base=base)
    require_text_tower(checkpoint, zero_shot)
    loader.require_room(
        checkpoint, device, dtype, device_map, dequantize=dequantize, quantization_config=quantization_config
    )
    loader.download(checkpoint)
    loaded = loader.read(
        checkpoint,
        device=device,
        dtype=dtype,
        device_map=device_map,
        dequantize=dequantize,
        quantization_config=quantization_config,
        max_memory=max_memory,
        offload_folder=offload_folder,
    )
    return prober_of(checkpoint, loaded, zero_shot)


def require_text_tower(checkpoint: loader.ModelCheckpoint, labels: Sequence[str] | None) -> None:
    """So that a mistake in the labels costs no download, and no model that is held."""
    if labels is not None and checked_labels(labels) and checkpoint.task != "embed-image":
        raise ArgumentError(
            f"Zero-shot labels are for CLIP and SigLIP, and {checkpoint.name} is {TASKS[checkpoint.task].noun}."
        )


def prober_of(checkpoint: loader.ModelCheckpoint, loaded: tuple[Any, Any], labels: Sequence[str] | None) -> Prober:
    """`loaded` is what `loader.read` gave."""
    whole = Prober(*loaded, revision=checkpoint.commit)
    if labels is None:
        return whole
    classifier, spec = loaded_classifier(whole.binding, labels)
    return Prober(classifier, whole.processor, spec=spec, revision=checkpoint.commit)


def estimate(name: PathLike, *, device: Any = None, dtype: Any = None, revision: str | None = None) -> Estimate:
    """Work out the memory that loading a model would take. Only its config is downloaded.

    Args:
        name: A Hugging Face id, a short name such as "gpt2", or a folder.
        device: Such as "cpu" or "cuda:1". By default the best that there is.
        dtype: Such as "bfloat16". By default float32, or on a crowded accelerator the checkpoint's own.
        revision: A branch, tag or commit on the hub.

    Returns:
        An `Estimate`, with `n_bytes`, `free_bytes` and `fits`.

    Raises:
        ArgumentError: The model is quantised, so its config doesn't tell its size.

    Example:
        >>> rk.estimate("gpt2", dtype="bfloat16").fits
    """
    found = loader.estimate(loader.locate(name, revision=revision), device, dtype)
    if found is None:
        raise ArgumentError(f"{name} is quantised, so its config doesn't tell its size. Go by the size of its files.")
    return found
