"""Each site means what its name says, judged by the weights and by transformers' own eager outputs."""

import pytest
import torch
from support import tiny
from support.tiny import IDS, close

import rikugan as rk
from rikugan.model.binding.binding import Binding
from rikugan.model.specs.families import LLAMA


@pytest.mark.parametrize("family", [tiny.gpt2, tiny.llama])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_patterns_and_streams_equal_the_eager_models(family, attention):
    rec = rk.Prober(family(attention=attention)).run(IDS)
    with torch.no_grad():
        eager = family(attention="eager")(torch.tensor([IDS]), output_attentions=True, output_hidden_states=True)
    for layer in range(3):
        close(rec[f"blocks.{layer}.attn.hook_pattern"], eager.attentions[layer][0])
        close(rec[f"blocks.{layer}.hook_resid_pre"], eager.hidden_states[layer][0])
    close(rec["ln_final.hook_normalized"], eager.hidden_states[-1][0])
    close(rec.logits(), eager.logits[0])


def test_weights_reproduce_the_sites(p):
    rec, w, block = p.run(IDS), p.weights(1), p.binding.parts.blocks[1]

    def site(name):
        return rec[f"blocks.1.{name}"]

    normed = block.attn_norm.module(site("hook_resid_pre")).detach()
    for letter in "QKV":
        close(
            torch.einsum("pm,hmd->phd", normed, w[f"W_{letter}"]) + w[f"b_{letter}"],
            site(f"attn.hook_{letter.lower()}"),
        )
    close(torch.einsum("phd,hdm->pm", site("attn.hook_z"), w.W_O) + w.b_O, site("hook_attn_out"))
    pre = "in" if w.W_gate is None else "gate"
    close(site("mlp.hook_in") @ w[f"W_{pre}"] + w.get(f"b_{pre}", 0), site("mlp.hook_pre"))
    close(site("mlp.hook_post") @ w.W_out + w.get("b_out", 0), site("hook_mlp_out"))
    assert torch.equal(site("hook_resid_delta_mlp"), site("hook_mlp_out"))
    assert torch.equal(site("attn.hook_q"), site("attn.hook_rot_q")) == (p.shape.family == "GPT-2")


def test_what_is_returned_is_a_copy(p):
    rec = p.run(IDS)
    before = rec["blocks.0.hook_resid_post"].clone(), rec.logits(-1).clone()
    rec["blocks.0.hook_resid_post"].zero_(), rec.logits(-1).zero_(), p.weights(0).W_out.zero_()
    assert torch.equal(rec["blocks.0.hook_resid_post"], before[0])
    assert torch.equal(rec.logits(-1), before[1])
    assert torch.equal(p.run(IDS).logits(-1), before[1])


def test_part_of_a_site_equals_that_part_of_the_whole(p):
    rec = p.generate(IDS, max_tokens=5)
    close(
        rec.read("blocks.1.attn.hook_pattern", [11, 2], heads=[3]), rec["blocks.1.attn.hook_pattern"][[3]][:, [11, 2]]
    )
    close(rec.read("blocks.1.mlp.hook_pre", -1), rec["blocks.1.mlp.hook_pre"][-1:])
    close(rec.logits(3), rec.logits()[3])


def test_only_chosen_sites_are_recorded(p):
    rec = p.generate(IDS, max_tokens=4, sites=["blocks.*.hook_resid_post", "blocks.1.attn.hook_pattern"])
    full = p.generate(IDS, max_tokens=4)
    assert rec.nbytes < full.nbytes / 2
    assert torch.equal(rec["blocks.1.attn.hook_pattern"], full["blocks.1.attn.hook_pattern"])
    assert p.branch(rec, at=10).token_ids == full.token_ids
    with pytest.raises(rk.SiteError, match="was not recorded"):
        rec["blocks.0.attn.hook_z"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("blocks.0.attn.hook_patern", "Did you mean 'blocks.0.attn.hook_pattern'"),
        ("blocks.3.hook_resid_pre", "layers 0 to 2"),
    ],
)
def test_a_wrong_site_name_is_explained(llama, name, message):
    with pytest.raises(rk.SiteError, match=message):
        llama.run(IDS)[name]


def test_each_site_reports_its_module(p):
    assert all(p.model.get_submodule(path) for path in p.sites().values())
    assert p.run(IDS).hf_path("blocks.1.mlp.hook_post") in (
        "transformer.h.1.mlp.c_proj",
        "model.layers.1.mlp.down_proj",
    )


def test_describe_runs_nothing_and_says_why_not():
    p = rk.Prober(tiny.llama())
    calls = []
    p.model.register_forward_pre_hook(lambda *_: calls.append(1))
    described = p.describe()
    assert not calls
    assert (described["n_heads"], described["n_kv_heads"], described["d_head"]) == (4, 2, 12)
    assert described["capabilities"]["text"] == {
        "available": False,
        "reason": "there is no tokenizer, so inputs must be token ids",
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_the_self_check_passes_in_every_precision(p, dtype):
    report = rk.Prober(p.model.to(dtype)).check()
    assert report.ok, report
    assert all(row.error is not None for row in report)


@pytest.mark.parametrize(
    ("mistake", "failing"),
    [
        ({"mlp_out": "mlp.act_fn"}, "parts sum to the residual"),
        ({"o_proj": "self_attn.q_proj"}, "pattern × V gives the kernel's output"),
        ({"mlp_norm": "input_layernorm"}, "derived sites equal hooked ones"),
        ({"mlp_down": "mlp.up_proj"}, "neurons sum to the MLP output"),
    ],
)
def test_a_wrong_spec_fails_the_self_check(mistake, failing):
    from dataclasses import replace

    from rikugan.check import check

    report = check(Binding(tiny.llama(head_dim=8), None, replace(LLAMA, **mistake)))
    assert failing in [row.name for row in report.failed]


def test_attention_that_goes_round_the_tap_is_refused():
    with pytest.raises(rk.UnsupportedModelError, match="reorder_and_upcast_attn"):
        rk.Prober(tiny.gpt2(attention="eager", reorder_and_upcast_attn=True))


def test_a_compiled_model_is_observed_through_its_original():
    model = tiny.llama()
    assert rk.Prober(torch.compile(model, backend="eager")).model is model


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda p: p.run(IDS, sites=[3]), "named by text"),
        (lambda p: rk.Prober(p.model, "gpt2"), "loaded tokenizer"),
        (lambda p: rk.Prober(p.model.model), "no output head"),
    ],
)
def test_an_argument_of_the_wrong_kind_is_explained(llama, mistake, message):
    with pytest.raises(rk.RikuganError, match=message):
        mistake(llama)
