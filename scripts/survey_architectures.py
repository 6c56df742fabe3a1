"""Try every causal-LM class in the installed transformers as a tiny random model, and write docs/architectures.md.

With model types as arguments, it only prints their verdicts.
"""

from __future__ import annotations

import re
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import rikugan as rk

TARGET = Path(__file__).resolve().parent.parent / "docs" / "architectures.md"
_LAYERS = 4
_MOST_PARAMETERS = 20_000_000
_SIZES = {
    300: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size n_embd d_model embed_dim word_embed_proj_dim lru_width",
    48: "intermediate_size n_inner ffn_dim ffn_hidden_size decoder_ffn_dim dff intermediate_size_mlp",
    32: "moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size",
    16: "head_dim kv_lora_rank q_lora_rank v_head_dim linear_key_head_dim linear_value_head_dim mamba_d_head",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_d_state mamba_chunk_size",
    _LAYERS: "num_hidden_layers n_layer n_layers num_layers decoder_layers num_attention_heads n_head n_heads "
    "num_heads decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "linear_num_value_heads sliding_window",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk linear_num_key_heads",
    1: "n_group topk_group first_k_dense_replace",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}


def tiny_model(model_type: str) -> Any:
    """Raises if the class can't be built small, or doesn't run by itself."""
    default = transformers.AutoConfig.for_model(model_type)
    known = default.to_dict()
    settings: dict[str, Any] = {name: size for name, size in _SMALL.items() if isinstance(known.get(name), int)}
    if "kv_lora_rank" in settings:  # latent attention has a key for every head, and only part of it is rotated
        settings |= {"num_key_value_heads": _LAYERS, "head_dim": 8}
    depth = getattr(default, "num_hidden_layers", None)
    for name, value in known.items():
        if isinstance(value, list) and len(value) == depth:  # one entry per layer: keep every kind
            settings[name] = (list({repr(kind): kind for kind in value}.values()) * _LAYERS)[:_LAYERS]
        elif name.endswith("_token_id") and isinstance(value, int | list):
            settings[name] = 1
    config = transformers.AutoConfig.for_model(
        model_type, **settings, **{"is_decoder": True} if "is_decoder" in known else {}
    )
    with torch.device("meta"):
        if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > _MOST_PARAMETERS:
            raise MemoryError
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.normal_(*((1, 0.2) if weight.ndim == 1 and name.endswith("weight") else (0, 0.15)))
        if not model(input_ids=torch.tensor([[3, 4, 5]])).logits.isfinite().all():
            raise FloatingPointError
    return model


def verdict(model_type: str) -> tuple[str, str]:
    try:
        model = tiny_model(model_type)
    except Exception:
        return "not built", ""
    try:
        p = rk.Prober(model)
    except rk.UnsupportedModelError as error:
        return "refused", re.sub(r"^\w+ is refused\. |: [\w.]+ has .*", "", str(error).splitlines()[0])
    if failed := p.check().failed:
        return "refused", f"It fails the test “{failed[0].name}”."
    capabilities = p.describe()["capabilities"]
    lacking = [name for name in ("attention patterns", "neurons") if not capabilities[name]["available"]]
    return "accepted", p.shape.family + (f"; no {' or '.join(lacking)}" if lacking else "")


def table(verdicts: dict[str, tuple[str, str]]) -> str:
    def having(outcome: str) -> list[str]:
        return [name for name, (found, _) in verdicts.items() if found == outcome]

    def rows(outcome: str) -> str:
        return "\n".join(f"| `{name}` | {verdicts[name][1].replace('|', '/')} |" for name in having(outcome))

    counts = {outcome: len(having(outcome)) for outcome in ("accepted", "refused", "not built")}
    return f"""# Every causal language model

Written by `python scripts/survey_architectures.py` on transformers {transformers.__version__}.
It builds each class as a tiny random model and hands it to `rk.Prober`.
**{counts["accepted"]} are accepted** and pass `check()`, {counts["refused"]} are refused, and
{counts["not built"]} couldn't be built tiny. Your own checkpoint is checked again when it is loaded.

## Accepted

| Model type | Layout |
|---|---|
{rows("accepted")}

## Refused

| Model type | Why |
|---|---|
{rows("refused")}

## Not built

{", ".join(f"`{name}`" for name in having("not built"))}
"""


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    results = {}
    for each in sys.argv[1:] or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        results[each] = verdict(each)
        print(each, *results[each], flush=True)
    if not sys.argv[1:]:
        TARGET.write_text(table(results))
