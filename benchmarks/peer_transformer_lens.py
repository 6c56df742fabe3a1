"""TransformerLens's own patching functions, in its own environment: one line of JSON asks, and one answers."""

from __future__ import annotations

import json
import sys
from importlib import import_module
from typing import Any

import torch


def main() -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    patching = import_module("transformer_lens.patching")
    model = import_module("transformer_lens.model_bridge").TransformerBridge.boot_transformers("gpt2", device="cpu")
    sweeps = {"head": patching.get_act_patch_attn_head_out_all_pos, "position": patching.get_act_patch_resid_pre}
    torch.set_grad_enabled(False)

    def sweep(asked: dict[str, Any]) -> list[list[float]]:
        """The prompts go in one batch. It gives each pair's scores, [pair, cell]."""
        pairs, scores = torch.arange(len(asked["clean"])), []

        def metric(logits: Any) -> Any:
            scores.append(logits[pairs, -1, asked["answer"]] - logits[pairs, -1, asked["wrong"]])
            return scores[-1].mean()

        _, cache = model.run_with_cache(torch.tensor(asked["clean"]))
        if asked["over"] is None:  # only a warm-up
            return []
        sweeps[asked["over"]](model, torch.tensor(asked["corrupt"]), cache, metric)
        return torch.stack(scores, 1).tolist()

    for line in sys.stdin:
        print(json.dumps(sweep(json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    main()
