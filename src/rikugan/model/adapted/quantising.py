"""Quantising a model while it loads, by a short name or any config that transformers takes; and undoing that."""

from __future__ import annotations

import json
import warnings
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import torch
from transformers import BitsAndBytesConfig
from transformers.quantizers import AutoQuantizationConfig
from transformers.utils.quantization_config import QuantizationConfigMixin

from rikugan.core.errors import ArgumentError, ModelLoadError, RikuganWarning
from rikugan.core.text import first_line

_SHORT: dict[str, dict[str, Any]] = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "fp4": {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
    # With a threshold, one large value changes how every other token of the batch is rounded, earlier ones too.
    "int8": {"load_in_8bit": True, "llm_int8_threshold": 0.0},
}


def settings_of(asked: Any, dtype: torch.dtype = torch.float32) -> QuantizationConfigMixin:
    """`dtype` is the model's precision, in which a short name's layers compute too."""
    if isinstance(asked, QuantizationConfigMixin):
        return asked
    if isinstance(asked, Mapping):
        try:
            found: QuantizationConfigMixin = AutoQuantizationConfig.from_dict(dict(asked))
        except Exception as error:  # each quantiser checks its settings in its own way
            raise ArgumentError(f"That is no quantisation config: {first_line(error)}.") from error
        return found
    if not isinstance(asked, str) or asked not in _SHORT:
        raise ArgumentError(
            f"{asked!r:.80} is no quantisation. Use one of {', '.join(_SHORT)}, or in Python a config of transformers."
        )
    if find_spec("bitsandbytes") is None:
        raise ModelLoadError(f"Quantising to {asked} needs bitsandbytes: pip install 'rikugan-workbench[quantize]'.")
    return BitsAndBytesConfig(**_SHORT[asked], bnb_4bit_compute_dtype=dtype)


def applicable(name: str, stored: Any, asked: Any) -> Any:
    """A short name doesn't apply to a checkpoint that is stored quantised. A whole config may set how that one runs."""
    if isinstance(asked, str) and stored:
        text = f"{name} is stored quantised, so it is loaded as it is, and not as {asked}."
        warnings.warn(text, RikuganWarning, stacklevel=4)
        return None
    return asked


def undoing(name: str, stored: Any) -> dict[str, Any]:
    """The options with which transformers unpacks a checkpoint, whose own `quantization_config` is `stored`."""
    if not stored:
        return {}
    settings = AutoQuantizationConfig.from_dict(stored)
    if not hasattr(settings, "dequantize"):
        raise ModelLoadError(
            f"{name} is quantised by {stored.get('quant_method')}, which transformers can't undo while "
            "loading. Load it as it is, or load the checkpoint that it was made from."
        )
    settings.dequantize = True
    return {"quantization_config": settings}


def keep_as_loaded(model: torch.nn.Module) -> None:
    """On some CPUs bitsandbytes would repack its weights during the first pass, for a kernel with no gradient."""
    for module in model.modules():
        if "support_avx512bf16_for_cpu" in vars(module):
            vars(module)["support_avx512bf16_for_cpu"] = False


def as_text(asked: Any) -> str | None:
    """JSON of what `rk.load` can be given again."""
    if asked is None:
        return None
    return json.dumps(asked.to_dict() if isinstance(asked, QuantizationConfigMixin) else asked, default=str)
