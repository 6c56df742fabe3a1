"""What a distillation trained, and the plain model that has it merged into its weights."""

from __future__ import annotations

import hashlib
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rikugan.core.memory import require_memory
from rikugan.engine.passes.differentiable import forward
from rikugan.methods.exporting import verifying
from rikugan.model import surgery
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import Encoded
from rikugan.model.low_rank import LowRank
from rikugan.model.placement import replace_weights
from rikugan.model.weights import parameter

_HOST = torch.device("cpu")


@dataclass(frozen=True)
class TrainedChange:
    pruned: Binding
    change: LowRank

    def digest(self) -> str:
        total = hashlib.sha256(self.pruned.shape.fingerprint.encode())
        for factor in self.change.parameters():
            total.update(factor.detach().cpu().contiguous().numpy().data)
        return total.hexdigest()[:16]

    @torch.no_grad()
    def merged(self, *, to_save: bool = False) -> Any:
        """It shares all other weights. One that is only `to_save` has its new matrices on the host, and can't run."""
        with self.pruned.using():
            model = surgery.without_layers(self.pruned, range(self.pruned.shape.n_layers), {})
        modules, sizes = {path: model.get_submodule(path) for path in self.change.factors}, Counter[torch.device]()
        for module in modules.values():
            sizes[_HOST if to_save or module.weight.is_meta else module.weight.device] += module.weight.nbytes
        for device, size in sizes.items():
            advice = "Free some." if to_save else "Export the model, and load that in place of the whole one."
            require_memory(size, "The distilled matrices", advice, device)
        for path, (down, up) in self.change.factors.items():
            module, change = modules[path], down @ up
            weights = {name: parameter(module, name) for name, _ in module.named_parameters()}
            summed = weights["weight"].to(change.device) + (change.T if isinstance(module, nn.Linear) else change)
            if to_save and not module.weight.is_meta:
                module.weight = nn.Parameter(summed.to(module.weight.dtype).contiguous().cpu(), requires_grad=False)
            else:
                replace_weights(module, weights | {"weight": summed})
        if not to_save:
            self.verify(model)
        return model

    def verify(self, model: Any) -> None:
        def reference(prompt: Encoded) -> Tensor:
            return forward(self.pruned, [prompt], positions=slice(0, None), weights=self.change).logits

        verifying.verify(self.pruned, model, reference, "The distilled model", "the trained one", "used")
