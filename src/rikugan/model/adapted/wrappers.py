"""The transformers model inside a PEFT model. Adapters that live in its layers go with it; the others are refused."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from rikugan.core.errors import UnsupportedModelError

_VIRTUAL = "it adds virtual tokens, which are no positions of the prompt, so every position and pattern would be off"
_OUTSIDE_THE_LAYERS = {
    "PROMPT_TUNING": ("prompt tuning", _VIRTUAL),
    "MULTITASK_PROMPT_TUNING": ("multitask prompt tuning", _VIRTUAL),
    "PREFIX_TUNING": ("prefix tuning", _VIRTUAL),
    "P_TUNING": ("P-tuning", _VIRTUAL),
    "CPT": ("context-aware prompt tuning", _VIRTUAL),
    "CARTRIDGE": ("a cartridge", _VIRTUAL),
    "ADAPTION_PROMPT": ("an adaption prompt", "it adds a second attention, which no site would show"),
    "XLORA": ("X-LoRA", "it mixes its adapters by a first pass over the whole prompt"),
    "POLY": ("Polytropon", "it needs a task's id with every input"),
    "SHADOW": ("a shadow adapter", "it runs a second network beside the blocks, which no site would show"),
}


def require_in_layers(name: str, settings: Mapping[str, Any]) -> None:
    """`settings` are an adapter's config. Refuse one whose effect calling the model's own layers would miss."""
    kind = str(getattr(settings.get("peft_type"), "value", settings.get("peft_type")))
    found = _OUTSIDE_THE_LAYERS.get(kind)
    if settings.get("num_virtual_tokens"):
        found = found or (kind, _VIRTUAL)
    if settings.get("alora_invocation_tokens"):
        found = ("an activated LoRA", "it is switched on by tokens that only PEFT's own forward looks for")
    if found:
        raise UnsupportedModelError(
            f"{name} is adapted by {found[0]}, which Rikugan doesn't run: {found[1]}. "
            "Adapters inside the layers work, such as LoRA, DoRA and IA3. So does its base model alone."
        )


def require_supported(model: Any) -> None:
    """PEFT leaves its configs on the model that it adapts, so this holds with or without the wrapper."""
    for config in (getattr(model, "peft_config", None) or {}).values():
        require_in_layers(model.config.name_or_path or type(model).__name__, vars(config))


def is_peft_model(model: Any) -> bool:
    peft = sys.modules.get("peft")
    kinds = () if peft is None else (peft.PeftModel, peft.PeftMixedModel, peft.tuners.tuners_utils.BaseTuner)
    return isinstance(model, kinds)


def unwrapped(model: Any) -> Any:
    """The transformers model. PEFT has replaced its layers in place, so the wrapper still switches them."""
    model = getattr(model, "_orig_mod", model)  # torch.compile's graphs may not see hooks that come and go
    if not is_peft_model(model):
        return model
    require_supported(model)
    return unwrapped(model._modules.get("base_model") or model._modules["model"])
