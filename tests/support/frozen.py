"""The local linear model of a tiny GPT-2, Llama or Qwen3, made with plain hooks and run forwards.

Norms' scales, queries, keys and neurons are put back to their recorded values, and so are the heads that are named.
"""

from contextlib import ExitStack
from functools import partial

import torch
from torch import nn

_GPT2 = {"down": "mlp.c_proj", "out": "attn.c_proj", "qkv": "attn.c_attn", "gate": "mlp.c_fc"}
_LLAMA = {"down": "mlp.down_proj", "out": "self_attn.o_proj", "gate": "mlp.gate_proj", "up": "mlp.up_proj"}
_LLAMA |= {"q": "self_attn.q_proj", "k": "self_attn.k_proj"}


class Frozen:
    def __init__(self, model, ids):
        self.model, self.ids, self.n_heads = model, torch.tensor([ids]), model.config.num_attention_heads
        fused = hasattr(model, "transformer")
        blocks = model.transformer.h if fused else model.model.layers
        paths = _GPT2 if fused else _LLAMA
        self.modules = {
            (n, name): block.get_submodule(path) for n, block in enumerate(blocks) for name, path in paths.items()
        }
        self.modules |= {
            (name, "norm"): module for name, module in model.named_modules() if "Norm" in type(module).__name__
        }
        self.modules[None, "embed"] = model.get_input_embeddings()
        self.recorded = None
        self.recorded = self.run()

    def run(self, heads=(), source=None, factor=0.0, free=None, nudge=None):
        """What each module was given and gave, with `source` scaled. `free` is a (layer, "q" or "k") left to move.

        With `nudge`, a layer and what to add to its heads, the neurons are not put back but follow their inputs.
        """
        seen = {}

        def before(key, module, args):
            x, (layer, name) = args[0].clone(), key
            seen[key, "in"] = args[0][0].clone()
            if self.recorded is None or name not in ("down", "out"):
                return None
            if nudge and name == "down":
                return (self._neurons(seen, layer)[None],)
            if nudge:
                return (x + nudge[1] * (layer == nudge[0]),)
            by_unit = x[0] if name == "down" else x[0].unflatten(-1, (self.n_heads, -1))
            was = self.recorded[key, "in"].view_as(by_unit)
            if name == "down" or heads == "all":
                by_unit[:] = was
            for head in (head for head in heads if name == "out" and heads != "all" and head.layer == layer):
                by_unit[head.position, head.index] = was[head.position, head.index]
            if source and (source.kind, source.layer) == ("neuron" if name == "down" else "head", layer):
                by_unit[source.position, source.index] *= factor
            return (x,)

        def after(key, module, args, y):
            if self.recorded is not None:
                y = self._held(key, module, args[0], y.clone(), free)
                if key[1] == "embed" and source and source.kind == "token":
                    y[0, source.position] *= factor
            seen[key, "out"] = y[0].clone()
            return y

        with ExitStack() as stack, torch.set_grad_enabled(bool(nudge)):
            for key, module in self.modules.items():
                stack.enter_context(module.register_forward_pre_hook(partial(before, key)))
                stack.enter_context(module.register_forward_hook(partial(after, key)))
            output = self.model(self.ids, output_attentions=True)
        return seen | {"logits": output.logits[0], "patterns": [pattern[0] for pattern in output.attentions]}

    def _held(self, key, module, x, y, free):
        was = self.recorded[key, "in"]
        if isinstance(module, nn.LayerNorm):
            scale = (was.var(-1, correction=0, keepdim=True) + module.eps).rsqrt()
            return (x - x.mean(-1, keepdim=True)) * scale * module.weight + module.bias
        if key[1] == "norm":
            return x * (was.square().mean(-1, keepdim=True) + module.variance_epsilon).rsqrt() * module.weight
        if key[1] == "qkv":
            thirds = zip("qkv", y[0].chunk(3, -1), self.recorded[key, "out"].chunk(3, -1), strict=True)
            return torch.cat([now if x == "v" or (key[0], x) == free else then for x, now, then in thirds], -1)[None]
        return self.recorded[key, "out"][None] if key[1] in ("q", "k") and key != free else y

    def _neurons(self, seen, layer):
        """At their recorded gains. Each factor of a gated one counts for half."""
        factors = [((layer, name), "out") for name in ("gate", "up") if (layer, name) in self.modules]
        return self.recorded[(layer, "down"), "in"] * sum(seen[x] / self.recorded[x] for x in factors) / len(factors)

    def neuron(self, seen, part):
        return self._neurons(seen, part.layer)[part.position, part.index]

    def head(self, seen, part):
        return seen[(part.layer, "out"), "in"][part.position].view(self.n_heads, -1)[part.index]

    def direction(self, head, target, rival):
        """The unit vector of the head's output that raises target − rival most, with the neurons following."""
        nudge = torch.zeros_like(self.recorded[(head.layer, "out"), "in"], requires_grad=True)
        logits = self.run(nudge=(head.layer, nudge))["logits"][-1]
        gradient = torch.autograd.grad(logits[target] - logits[rival], nudge)[0]
        return nn.functional.normalize(gradient[head.position].view(self.n_heads, -1)[head.index], dim=0)
