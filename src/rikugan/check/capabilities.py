"""What works on a model and why the rest doesn't, read from its shape with no forward pass."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from rikugan.methods.pruning.distilling.training import why_not_distillable
from rikugan.methods.registry.catalog import all_methods
from rikugan.methods.registry.library import library_calls
from rikugan.methods.repair.facade import why_not_repairable
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.surgery import why_not_prunable


class Description(Mapping[str, Any]):
    """Facts by name; `["capabilities"]` maps each one to {"available": bool, "reason": str or None}.

    `["methods"]` names those that `rikugan probe` and the page can run on this model.
    """

    def __init__(self, facts: dict[str, Any]) -> None:
        self._facts = facts

    def __getitem__(self, name: str) -> Any:
        return self._facts[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._facts)

    def __len__(self) -> int:
        return len(self._facts)

    def __repr__(self) -> str:
        lines = [f"{name}: {value}" for name, value in self.items() if name != "capabilities"]
        for name, state in self["capabilities"].items():
            reason = f": {state['reason']}" if state["reason"] else ""
            lines.append(f"  {'yes' if state['available'] else 'no ':<3}  {name}{reason}")
        return "\n".join(lines)


def describe(binding: Binding) -> Description:
    shape, tokenizer = binding.shape, binding.vocabulary.tokenizer

    def lacking(kind: str) -> tuple[bool, str | None]:
        without = [index for index, layer in enumerate(shape.layers) if kind not in layer.paths]
        if not without:
            return True, None
        why = shape.layers[without[0]].missing.get(kind, "")
        everywhere = len(without) == shape.n_layers
        return not everywhere, why if everywhere else f"not in layers {', '.join(map(str, without))}. {why}"

    def only_if(condition: Any, reason: str) -> tuple[bool, str | None]:
        return (True, None) if condition else (False, reason)

    def unless(reason: str | None) -> tuple[bool, str | None]:
        return reason is None, reason

    capabilities = {
        **dict.fromkeys(("run", "edits", "collect", "grad", "weights", "check"), (True, None)),
        **dict.fromkeys(
            ("generate", "branch"),
            unless(binding.cache_fault if shape.traits.generates else f"{shape.traits.noun} writes no tokens"),
        ),
        "images": only_if(shape.traits.reads_images, "this model reads text only"),
        **({"vision tower": unless(shape.no_vision)} if shape.vision or shape.no_vision else {}),
        "expert routing": only_if(any(layer.n_experts for layer in shape.layers), "no layer is a mixture of experts"),
        "text": only_if(
            tokenizer is not None,
            f"{shape.traits.noun} reads only images"
            if not shape.traits.reads_text
            else "there is no tokenizer, so inputs must be token ids",
        ),
        "chat": only_if(binding.chat_template_owner is not None, "there is no chat template"),
        "attention patterns": lacking(sites.PATTERN),
        "heads": lacking(sites.Z),
        "neurons": lacking(sites.MLP_POST),
        "neurons in experts": only_if(
            any(layer.d_expert for layer in shape.layers),
            max(shape.layers, key=lambda layer: layer.n_experts).why_no(sites.expert_kind(0)),
        ),
        **{path: unless(options.unavailable(binding)) for path, options in library_calls().items()},
        "sweep": (True, None),
        "sae": (True, None),
        "sae.transcoder": lacking(sites.MLP_IN),
        "prune": unless(unprunable := why_not_prunable(binding)),
        "prune.distill": unless(unprunable or why_not_distillable(binding)),
        "diff": only_if(shape.traits.causal, f"{shape.traits.noun} continues no text"),
        "repair": unless(why_not_repairable(binding)),
    }
    return Description(
        {
            "model": shape.name,
            "revision": shape.revision,
            "family": shape.family,
            "dtype": shape.dtype,
            "device": str(binding.device),
            "n_parameters": shape.n_parameters,
            "n_layers": shape.n_layers,
            "d_model": shape.d_model,
            **{
                size: max(getattr(layer, size) for layer in shape.layers)
                for size in ("n_heads", "n_kv_heads", "d_head", "d_mlp")
            },
            "vocab_size": shape.vocab_size,
            "context_length": shape.context_length,
            "methods": [method.name for method in all_methods() if method.refusal(binding) is None],
            "capabilities": {name: {"available": works, "reason": why} for name, (works, why) in capabilities.items()},
        }
    )
