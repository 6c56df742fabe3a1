"""Writes tests/data/circuit-tracer with the real circuit-tracer: tiny models, transcoders, and the graph of each.

Run it in an environment of its own, since circuit-tracer 0.5 needs transformers 4.
With `--verify FILE…` it instead checks exported graphs against that package's own models.
"""

from __future__ import annotations

import json
import shutil
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

FOLDER = Path(__file__).resolve().parents[1] / "tests" / "data" / "circuit-tracer"
LAYERS, WIDTH, HEADS, HEAD_SIZE, NEURONS, VOCAB, FEATURES, K = 3, 16, 4, 4, 24, 40, 10, 6
IDS, LOGITS = [1, 17, 3, 22, 8], [5, 9]
tracer: Any = import_module("circuit_tracer")
lens: Any = import_module("transformer_lens")
transformers: Any = import_module("transformers")
yaml: Any = import_module("yaml")
single: Any = import_module("circuit_tracer.transcoder.single_layer_transcoder")
cross: Any = import_module("circuit_tracer.transcoder.cross_layer_transcoder")
activations: Any = import_module("circuit_tracer.transcoder.activation_functions")
CPU: dict[str, Any] = {"device": torch.device("cpu"), "dtype": torch.float32}


def randomized(module: Any) -> Any:
    """No gain is 1 and no bias is 0, so that each shows."""
    for name, weight in module.named_parameters():
        noise = torch.randn_like(weight)
        is_gain = weight.ndim == 1 and name.endswith("weight")
        weight.data = 0.5 * torch.rand_like(weight) if "threshold" in name else 0.3 * noise + is_gain
    return module


def real_model(family: str) -> Any:
    shared = {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 2}
    if family == "gpt2":
        config = transformers.GPT2Config(n_layer=LAYERS, n_head=HEADS, n_embd=WIDTH, n_inner=NEURONS, **shared)
        config.n_positions = 64
    else:
        shared |= {"num_hidden_layers": LAYERS, "hidden_size": WIDTH, "intermediate_size": NEURONS}
        shared |= {"num_attention_heads": HEADS, "num_key_value_heads": 2, "head_dim": HEAD_SIZE}
        shared |= {"max_position_embeddings": 64}
        uncapped = {"final_logit_softcapping": None, "query_pre_attn_scalar": HEAD_SIZE, "attn_logit_softcapping": 2.0}
        config = (
            transformers.LlamaConfig(**shared) if family == "llama" else transformers.Gemma2Config(**shared | uncapped)
        )
    return randomized(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")).eval()


def replacement(family: str, real: Any, transcoders: Any) -> Any:
    """As `from_pretrained` makes it, with nothing folded or centred. That call knows only models on the hub."""
    rotary = {"positional_embedding_type": "rotary", "rotary_dim": HEAD_SIZE, "n_key_value_heads": 2, "eps": 1e-6}
    rotary |= {"normalization_type": "RMS", "final_rms": True, "gated_mlp": True}
    post_norms = {"use_normalization_before_and_after": True, "attn_scores_soft_cap": 2.0}
    own: Any = {
        "gpt2": {"act_fn": "gelu_new", "normalization_type": "LN"},
        "llama": rotary | {"act_fn": "silu"},
        "gemma2": rotary | post_norms | {"act_fn": "gelu_pytorch_tanh"},
    }[family]
    sizes = {"n_layers": LAYERS, "d_model": WIDTH, "n_heads": HEADS, "d_head": HEAD_SIZE, "d_mlp": NEURONS}
    names = dict.fromkeys(("model_name", "original_architecture"), type(real).__name__)
    config = lens.HookedTransformerConfig(**sizes, **own, **names, d_vocab=VOCAB, n_ctx=64, device="cpu")
    convert = getattr(
        import_module("transformer_lens.pretrained.weight_conversions"),
        f"convert_{family.replace('gemma2', 'gemma')}_weights",
    )
    model = import_module("circuit_tracer.replacement_model.replacement_model_transformerlens")
    hooked = model.TransformerLensReplacementModel(config)
    hooked.load_and_process_state_dict(
        convert(real, config), fold_ln=False, center_writing_weights=False, center_unembed=False
    )
    words = import_module("tokenizers").models.WordLevel({f"t{n}": n for n in range(VOCAB)}, "t0")
    backend = import_module("tokenizers").Tokenizer(words)
    hooked.tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="t1", pad_token="t0")
    hooked.cfg.tokenizer_name = "tiny"
    hooked._configure_replacement_model(transcoders)
    torch.testing.assert_close(hooked(torch.tensor([IDS])), real(torch.tensor([IDS])).logits, atol=1e-4, rtol=1e-4)
    return hooked


def per_layer(folder: Path, hooks: dict[str, str], kind: str, *, skip: bool) -> tuple[Any, dict[str, Any]]:
    def one(layer: int) -> Any:
        rule = {
            "relu": torch.relu,
            "jumprelu": activations.JumpReLU(torch.zeros(FEATURES)),
            "topk": activations.TopK(K),
        }
        return randomized(single.SingleLayerTranscoder(WIDTH, FEATURES, rule[kind], layer, skip, **CPU))

    made = single.TranscoderSet({layer: one(layer) for layer in range(LAYERS)}, **hooks, scan="tiny")
    made.to_safetensors(str(folder))
    if kind == "topk":  # 0.5.0 computes with a TopK, but only later versions read one from config.yaml
        return made, {"model_kind": "transcoder_set", "activation": "topk", "k": K}
    paths = {layer: str(folder / f"layer_{layer}.safetensors") for layer in range(LAYERS)}
    return single.load_transcoder_set(paths, "tiny", **hooks, **CPU), {"model_kind": "transcoder_set"}


def cross_layer(folder: Path, hooks: dict[str, str]) -> tuple[Any, dict[str, Any]]:
    made = cross.CrossLayerTranscoder(LAYERS, FEATURES, WIDTH, "jump_relu", lazy_decoder=False, **hooks, **CPU)
    randomized(made).to_safetensors(str(folder))
    return cross.load_clt(str(folder), **hooks, scan="tiny", **CPU), {"model_kind": "cross_layer_transcoder"}


def listed(folder: Path, hooks: dict[str, str], *, second: bool) -> tuple[Any, dict[str, Any]]:
    """Gemma Scope's files, which circuit-tracer reads and doesn't write. The second release's are cross-layer here."""
    shapes = {"b_enc": [FEATURES], "b_dec": [WIDTH], "threshold": [FEATURES]}
    if second:
        shapes |= {
            "w_enc": [WIDTH, FEATURES],
            "w_dec": [FEATURES, LAYERS, WIDTH],
            "affine_skip_connection": [WIDTH] * 2,
        }
    else:
        shapes |= {"W_enc": [WIDTH, FEATURES], "W_dec": [FEATURES, WIDTH]}
    names = [f"params_{layer}.{'safetensors' if second else 'npz'}" for layer in range(LAYERS)]
    for name in names:
        tensors: dict[str, Any] = {key: 0.3 * torch.randn(shape) for key, shape in shapes.items()}
        tensors["threshold"].abs_()
        save_file(tensors, folder / name) if second else np.savez(folder / name, **tensors)
    paths = {layer: str(folder / name) for layer, name in enumerate(names)}
    if second:  # its loader leaves out the last path
        made = cross.load_gemma_scope_2_clt(paths | {LAYERS: ""}, **hooks, scan="tiny", **CPU)
    else:
        made = single.load_transcoder_set(paths, "tiny", **hooks, special_load_fn="gemma-scope", **CPU)
    return made, {"model_kind": "cross_layer_transcoder" if second else "transcoder_set", "transcoders": names}


def note(folder: Path, model: Any) -> None:
    graph = tracer.attribute(torch.tensor(IDS), model, attribution_targets=torch.tensor(LOGITS), batch_size=16)
    layer, position, feature = graph.active_features[0].tolist()
    without = model.feature_intervention(torch.tensor(IDS), [(layer, position, feature, 0.0)], freeze_attention=False)
    tensors = {
        "ids": graph.input_tokens,
        "logit_ids": torch.tensor(LOGITS),
        "features": graph.active_features,
        "activations": graph.activation_values,
        "adjacency": graph.adjacency_matrix,
        "logits_without_first": without[0][0],
    }
    save_file({name: x.detach().contiguous() for name, x in tensors.items()}, folder / "expected.safetensors")


def write() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    torch.manual_seed(0)
    models = {family: real_model(family) for family in ("llama", "gemma2", "gpt2")}
    for family, real in models.items():
        real.save_pretrained(FOLDER / family)
        (FOLDER / family / "generation_config.json").unlink()
    cases: dict[str, tuple[str, str, Any, dict[str, Any]]] = {
        "llama/relu": ("mlp.hook_in", "mlp.hook_out", per_layer, {"kind": "relu", "skip": False}),
        "llama/skip": ("hook_resid_mid", "hook_mlp_out", per_layer, {"kind": "relu", "skip": True}),
        "llama/cross-layer": ("hook_resid_mid", "hook_mlp_out", cross_layer, {}),
        "gpt2/topk": ("ln2.hook_normalized", "hook_mlp_out", per_layer, {"kind": "topk", "skip": False}),
        "gemma2/jumprelu": ("ln2.hook_normalized", "hook_mlp_out", per_layer, {"kind": "jumprelu", "skip": True}),
        "gemma2/scope": ("ln2.hook_normalized", "hook_mlp_out", listed, {"second": False}),
        "gemma2/scope-2-cross-layer": ("mlp.hook_in", "hook_mlp_out", listed, {"second": True}),
    }
    for name, (reads, writes, make, options) in cases.items():
        folder, hooks = FOLDER / name, {"feature_input_hook": reads, "feature_output_hook": writes}
        folder.mkdir()
        transcoders, config = make(folder, hooks, **options)
        (folder / "config.yaml").write_text(yaml.dump({"model_name": f"tiny-{folder.parent.name}"} | config | hooks))
        note(folder, replacement(folder.parent.name, models[folder.parent.name], transcoders))


def verify(files: list[str]) -> None:
    schema = import_module("circuit_tracer.frontend.graph_models")
    for file in files:
        graph = schema.Model.model_validate(json.loads(Path(file).read_text("utf-8")))
        ids = {node.node_id for node in graph.nodes}
        links = [schema.Link.model_validate(link) for link in graph.links]
        named = {*graph.qParams.pinnedIds, *(each for _, *members in graph.qParams.supernodes for each in members)}
        if len(ids) < len(graph.nodes) or not ids >= named | {
            end for link in links for end in (link.source, link.target)
        }:
            sys.exit(f"{file}: its nodes' ids repeat, or some that it names are missing.")
        print(f"{file}: {len(ids)} nodes and {len(links)} links")


if __name__ == "__main__":
    verify(sys.argv[2:]) if sys.argv[1:2] == ["--verify"] else write()
