"""From a model's name to a `Prober`, or to the memory that it would take."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rikugan.api.facade import Prober
from rikugan.core.errors import ArgumentError
from rikugan.core.files import PathLike
from rikugan.model.loading import loader
from rikugan.model.loading.sizing import Estimate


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
) -> Prober:
    """Load a hub id, a short alias or a folder: on the best device, in float32 if that fits with room to work.

    A model that won't fit is refused before it is downloaded, unless `device_map` says how to spread it.
    `dequantize` unpacks MXFP4 or FP8 weights, whose kernels pass no gradients.
    """
    loader.choose_device(device)  # a mistake in these should show before the network is asked
    loader.parse_dtype(dtype or "auto")
    checkpoint = loader.locate(name, revision=revision, trust_remote_code=trust_remote_code)
    loader.require_room(checkpoint, device, dtype, device_map, dequantize=dequantize)
    loader.download(checkpoint)
    loaded = loader.read(
        checkpoint,
        device=device,
        dtype=dtype,
        device_map=device_map,
        dequantize=dequantize,
        max_memory=max_memory,
        offload_folder=offload_folder,
    )
    return Prober(*loaded, revision=checkpoint.commit)


def estimate(name: PathLike, *, device: Any = None, dtype: Any = None, revision: str | None = None) -> Estimate:
    """The memory that loading a model would take. Only its config is downloaded."""
    found = loader.estimate(loader.locate(name, revision=revision), device, dtype)
    if found is None:
        raise ArgumentError(f"{name} is quantised, so its config doesn't tell its size. Go by the size of its files.")
    return found
