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
    for line in sys.stdin:
        asked = json.loads(line)

        def metric(logits: Any, asked: Any = asked) -> Any:
            return logits[0, -1, asked["answer"]] - logits[0, -1, asked["wrong"]]

        _, cache = model.run_with_cache(torch.tensor([asked["clean"]]))
        scores = sweeps[asked["over"]](model, torch.tensor([asked["corrupt"]]), cache, metric)
        print(json.dumps(scores.tolist()), file=answers, flush=True)


if __name__ == "__main__":
    main()
