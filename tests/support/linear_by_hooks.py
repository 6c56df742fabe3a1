"""The linearised gradient written out with plain hooks, module by module. It shares no code with the engine."""

from unittest.mock import patch

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from transformers.models.qwen3_5 import modeling_qwen3_5


def _with_gain_held(x, y):
    return x * (y / x).detach()


def _delta_rule(query, key, value, g, beta, **_):
    """Token by token, with everything but the values held."""
    groups = value.shape[2] // key.shape[2]
    query, key = (x.detach() / (x.detach().square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (query, key))
    query, key = (x[0].repeat_interleave(groups, 1) for x in (query * query.shape[-1] ** -0.5, key))
    state, outputs = torch.zeros(value.shape[2], key.shape[-1], value.shape[-1]), []
    for q, k, v, decay, rate in zip(query, key, value[0], g[0].detach().exp(), beta[0].detach(), strict=True):
        state = state * decay[:, None, None]
        state = state + k[..., None] * (rate[:, None] * (v - torch.einsum("hk,hkv->hv", k, state)))[:, None]
        outputs.append(torch.einsum("hk,hkv->hv", q, state))
    return torch.stack(outputs)[None], None


def scores_by_hooks(model, ids, target, rival, n_heads):
    """`token` [pos], and by layer `head`, `neuron` and `expert` [pos, unit], for logit[target] − logit[rival]."""
    paths = {module: path for path, module in model.named_modules()}
    seen, routing = {}, {}

    def before(module, args):
        path = paths.get(module, "")
        if path.endswith(("o_proj", "attn.c_proj", "down_proj", "mlp.c_proj")):
            seen["neuron" if ".mlp." in path else "head", int(path.split(".")[2])] = args[0]
        if path.endswith(".mlp") and not hasattr(module, "c_fc"):  # with no biases, as good as halving each factor
            return (args[0] / 2 + args[0].detach() / 2,)
        if path.endswith(".experts"):
            layer = int(path.split(".")[2])
            seen["expert", layer], routing[layer] = args[2].detach().requires_grad_(), (args[1], module.num_experts)
            return (*args[:2], seen["expert", layer])
        return None

    def after(module, args, y):
        path, kind = paths.get(module, ""), type(module).__name__
        if module is model.get_input_embeddings():
            seen["token", None] = y
        elif path.endswith(("q_proj", "k_proj")):
            return y.detach()
        elif path.endswith("c_attn"):
            query, key, value = y.chunk(3, -1)
            return torch.cat([query.detach(), key.detach(), value], -1)
        elif kind == "LayerNorm":
            centred = args[0] - args[0].mean(-1, keepdim=True)
            scale = (centred.square().mean(-1, keepdim=True) + module.eps).rsqrt().detach()
            return centred * scale * module.weight + module.bias
        elif kind.endswith("RMSNormGated"):
            return (_with_gain_held(args[0], y) + _with_gain_held(args[1], y)) / 2
        elif kind.endswith(("RMSNorm", "Activation", "GELUTanh", "SiLU")):
            return _with_gain_held(args[0], y)
        return None

    with (
        register_module_forward_pre_hook(before),
        register_module_forward_hook(after),
        patch.object(modeling_qwen3_5, "torch_chunk_gated_delta_rule", _delta_rule),
    ):
        logits = model(torch.tensor([ids]), use_cache=False).logits[0, -1]
    gradients = torch.autograd.grad(logits[target] - logits[rival], list(seen.values()))
    found = {}
    for ((kind, layer), value), gradient in zip(seen.items(), gradients, strict=True):
        scores = (value * gradient).detach().reshape(len(ids), -1)
        if kind == "expert":
            scores = torch.zeros(len(ids), routing[layer][1]).scatter(1, routing[layer][0], scores)
        elif kind != "neuron":
            scores = scores.sum(1) if kind == "token" else scores.unflatten(1, (n_heads, -1)).sum(2)
        found[kind, layer] = scores
    return found
