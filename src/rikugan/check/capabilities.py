"""What works on a model and why the rest doesn't, read from its shape with no forward pass."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from rikugan.methods.attention.readings import obstacles
from rikugan.methods.causal.path import why_no_paths
from rikugan.methods.circuits import wiring
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.surgery import why_not_prunable


class Description(Mapping[str, Any]):
    """Facts by name; `["capabilities"]` maps each one to {"available": bool, "reason": str or None}."""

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
        **dict.fromkeys(("generate", "branch"), only_if(not binding.classifies, "a classifier writes no tokens")),
        "lens.logit": (True, None),
        **dict.fromkeys(
            ("lens.tuned", "lens.jacobian", "lens.embed", "lens.patchscope"),
            only_if(not binding.classifies, "a classifier has no words"),
        ),
        "images": only_if(shape.task != "text", "this model reads text only"),
        "expert routing": only_if(any(layer.n_experts for layer in shape.layers), "no layer is a mixture of experts"),
        "text": only_if(
            tokenizer is not None,
            "a classifier reads only images"
            if binding.classifies
            else "there is no tokenizer, so inputs must be token ids",
        ),
        "chat": only_if(binding.chat_template_owner is not None, "there is no chat template"),
        "attention patterns": lacking(sites.PATTERN),
        "heads": lacking(sites.Z),
        "neurons": lacking(sites.MLP_POST),
        **{f"attention.{name}": unless(reason) for name, reason in obstacles(binding).items()},
        **dict.fromkeys(("attention.reweight", "attention.temperature", "causal.knockout"), lacking(sites.PATTERN)),
        **dict.fromkeys(
            ("sweep", "causal.patch", "causal.attribution_patch", "causal.ablate", "causal.steer"), (True, None)
        ),
        "causal.path": unless(why_no_paths(shape)),
        **dict.fromkeys(("causal.eap", "causal.eap_ig"), unless(wiring.refusal(binding))),
        "sae": (True, None),
        "sae.transcoder": lacking(sites.MLP_IN),
        "prune": unless(why_not_prunable(binding)),
        "causal.regions": only_if(shape.task != "text", "this model reads text only"),
        "causal.visual_steering": only_if(shape.task == "vision-language", "it needs a model of both images and text"),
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
            "capabilities": {name: {"available": works, "reason": why} for name, (works, why) in capabilities.items()},
        }
    )
