"""A result as a pandas table or an xarray dataset. Both packages come with the `tables` extra."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from rikugan.core.errors import RikuganError
from rikugan.core.results import tables

if TYPE_CHECKING:
    from rikugan.core.results.result import ProbeResult


def data_frame(result: ProbeResult, name: str) -> Any:
    header, *rows = tables.rows(result, name)
    return _imported("pandas").DataFrame(rows, columns=header)


def dataset(result: ProbeResult) -> Any:
    """An axis whose length differs between tensors is a dimension for each length, such as "head" and "head_2"."""
    description, sizes = result.description, dict[str, int]()
    coordinates, variables = dict[str, Any](), dict[str, Any]()
    for name, tensor in result.tensors.items():
        dimensions = []
        for axis, size in zip(result.axes[name], tensor.shape, strict=True):
            dimensions.append(dimension := axis if sizes.setdefault(axis, size) == size else f"{axis}_{size}")
            if dimension not in coordinates:
                kind = description.coordinates[axis].kind
                coordinates[dimension] = (dimension, tables.entries_along(result, axis, size), {"kind": kind})
        variables[name] = (dimensions, _array(tensor), _attributes(result, name))
    named = {f"{name}_value" if name in coordinates else name: variable for name, variable in variables.items()}
    about = {key: value for key, value in result.metadata.items() if type(value) in (str, int, float)}
    about |= {"notices": [notice.text for notice in description.notices]} if description.notices else {}
    about |= {} if result.call is None else {"call": repr(result.call)}
    return _imported("xarray").Dataset(named, coordinates, about)


def _attributes(result: ProbeResult, name: str) -> dict[str, str]:
    """Under the names that xarray's own plots read."""
    for each in result.description.quantities:
        if name == each.mean or (name == each.tensor and each.divisor is None):
            title = name if each.at else each.title
            return {"long_name": title, "units": each.units, "scale": each.scale, "role": each.role}
    return {}


def _array(tensor: Tensor) -> np.ndarray:
    """A copy, so that changing the dataset leaves the result as it is."""
    return tensor.detach().to("cpu", torch.float32 if tensor.dtype == torch.bfloat16 else None, copy=True).numpy()


def _imported(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise RikuganError(f"This needs {package}. Install it with: pip install 'rikugan-workbench[tables]'") from error
