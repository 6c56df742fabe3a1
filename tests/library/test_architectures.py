"""What is particular to some families, unlisted ones, and big models."""

from dataclasses import replace

import pytest
import torch
import transformers as hf
from support import families, tiny
from support.tiny import close, same_everywhere

import rikugan as rk
from rikugan.model.specs import families as table

IDS = list(range(40, 52))


def prober(name):
    return rk.Prober(*families.build(name))


def test_k_and_v_keep_their_grouped_heads(llama):
    base, edited = (
        llama.run(IDS, edits)["blocks.1.attn.hook_z"]
        for edits in ([], [rk.Edit.zero("blocks.1.attn.hook_v", heads=[1])])
    )
    assert torch.equal(edited[:, :2], base[:, :2])
    assert not edited[:, 2:].any()


@pytest.mark.parametrize("name", ["gemma2", "gemma3_text", "qwen2", "gpt_oss"])
def test_only_local_layers_have_no_weight_outside_their_window(name):
    p = prober(name)
    edits = [rk.Edit.add("blocks.2.attn.hook_pattern", 0.01), rk.Edit.scale("blocks.0.attn.hook_v", 2, [1, 8])]
    rec = p.generate(IDS[:6], max_tokens=7, edits=edits)
    same_everywhere(rec, p.run(rec.token_ids[:-1], edits), 5e-4)
    for layer in range(4):
        assert bool(rec[f"blocks.{layer}.attn.hook_pattern"].tril(-4).any()) == bool(layer % 2)


def test_the_soft_cap_is_applied_and_sinks_take_their_share():
    logits = prober("gemma2").run(IDS).logits()
    assert 0.9 < logits.abs().max() <= 1
    assert prober("gpt_oss").run(IDS)["blocks.1.attn.hook_pattern"][:, 0].sum(-1).max() < 1


def test_a_parallel_block_has_no_middle():
    with pytest.raises(rk.SiteError, match="in parallel"):
        prober("gpt_neox").run(IDS)["blocks.0.hook_resid_mid"]


def test_scaling_the_last_stream_leaves_the_logits(llama):
    close(llama.run(IDS, [rk.Edit.scale("blocks.2.hook_resid_post", 100)]).logits(), llama.run(IDS).logits())


def test_linear_layers_keep_their_numbers_and_say_that_they_have_no_pattern():
    p = prober("qwen3_5_text")
    assert [site for site in p.sites() if "pattern" in site] == ["blocks.3.attn.hook_pattern"]
    assert "not in layers 0, 1, 2" in p.describe()["capabilities"]["attention patterns"]["reason"]
    with pytest.raises(rk.SiteError, match="linear-attention"):
        p.run(IDS, [rk.Edit.zero("blocks.1.attn.hook_z")])


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_routing_stands_in_for_neurons_and_can_be_edited(name):
    p, site = prober(name), "blocks.1.mlp.hook_router"
    rec = p.run(IDS)
    assert rec[site].count_nonzero(1).tolist() == [2] * 12
    with pytest.raises(rk.SiteError, match="mixture of experts"):
        rec["blocks.1.mlp.hook_post"]
    alone = [
        p.run(IDS, [rk.Edit.zero(site), rk.Edit.set(site, 1, experts=[n])])["blocks.1.hook_mlp_out"] for n in range(5)
    ]
    close(torch.einsum("pe,epm->pm", rec[site], torch.stack(alone)), rec["blocks.1.hook_mlp_out"])


def test_an_unlisted_architecture_is_accepted_once_proved():
    model = tiny.build(families.text_config("cohere", logit_scale=0.25))
    p = rk.Prober(model)
    assert p.shape.family.startswith("unlisted")
    close(p.run(IDS).logits(), model(torch.tensor([IDS])).logits[0].detach())


class RenamedNorm(hf.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.config.model_type = "renamed"
        self.model.last_step = last_step = self.model.norm
        del self.model.norm
        object.__setattr__(self.model, "norm", lambda x: last_step(x))


def test_an_unknown_final_norm_is_refused_until_a_spec_names_it(monkeypatch):
    model = tiny.randomized(RenamedNorm(families.text_config("llama")))
    with pytest.raises(rk.UnsupportedModelError, match=r"final_norm.*last_step(.|\n)*ModelSpec"):
        rk.Prober(model)
    spec = rk.ModelSpec(name="Mine", model_types=("renamed",), final_norm="model.last_step")
    assert rk.Prober(model, spec=spec).shape.family == "Mine"
    monkeypatch.setattr(table, "_registered", [])
    rk.register_spec(replace(spec, name="Registered"))
    assert rk.Prober(model).shape.family == "Registered"
    model.rikugan_spec = replace(spec, name="Its own")
    assert rk.Prober(model).shape.family == "Its own"


@pytest.mark.parametrize("name", ["gemma2", "olmo2", "granite"])
def test_a_plausible_but_wrong_spec_is_refused_naming_the_test(name):
    with pytest.raises(rk.UnsupportedModelError, match="parts sum to the residual"):
        rk.Prober(families.build(name)[0], spec=table.LLAMA)


def test_offloading_to_disk_changes_no_number(tmp_path):
    folder = tiny.save(tmp_path / "model")
    placed = {"model.embed_tokens": "cpu", "model.rotary_emb": "cpu", "model.layers.0": "cpu"}
    placed |= dict.fromkeys(["model.layers.1", "model.layers.2", "model.norm", "lm_head"], "disk")
    whole, spread = rk.load(folder), rk.load(folder, device_map=placed, offload_folder=tmp_path / "offload")
    assert spread.model.lm_head.weight.is_meta
    assert spread.check().ok
    edits = [rk.Edit.add("blocks.2.hook_resid_mid", torch.ones(32), [3])]
    ours, theirs = (p.branch(p.generate(IDS, 5), 14, edits) for p in (spread, whole))
    same_everywhere(ours, theirs, 1e-6)
    close(ours.logits(), theirs.logits(), 1e-6)
    assert all(torch.equal(value, whole.weights(2)[key]) for key, value in spread.weights(2).items())
    close(*(p.grad(IDS, rk.LogProb(7), "blocks.0.hook_mlp_out")["blocks.0.hook_mlp_out"] for p in (spread, whole)))
    assert whole.attach(ours.detach()).attached


def test_quantised_weights_are_never_cast_and_are_read_as_what_they_stand_for():
    class Int8(torch.nn.Linear):
        def forward(self, x):
            return x @ self.weight.to(x.dtype).T / 100

    model = tiny.llama()
    down = model.model.layers[1].mlp.down_proj
    down.__class__, down.weight = Int8, torch.nn.Parameter((down.weight * 100).to(torch.int8), requires_grad=False)
    p = rk.Prober(model)
    assert p.check().ok
    assert p.run(IDS).detach().predictions()
    assert down.weight.dtype == torch.int8
    close(p.weights(1).W_out, down.weight.T / 100, 1e-6)


def test_nan_in_the_padding_token_never_reaches_a_batch(llama):
    llama.model.model.embed_tokens.weight.data[:3] = torch.nan
    assert llama.collect([IDS, IDS[:2]], "hook_resid_post")["blocks.2.hook_resid_post"].isfinite().all()


def test_memory_is_estimated_before_loading_and_before_running(tmp_path, monkeypatch):
    folder = tiny.save(tmp_path)
    p = rk.load(folder, device="cpu")
    assert rk.estimate(folder, device="cpu", dtype="bfloat16").n_bytes == 2 * p.shape.n_parameters
    for options in ({}, {"layers": [1]}, {"sites": "mlp.hook_post", "layers": [0, -1]}):
        rec = p.run(list(range(60)), **options)
        assert p.estimate(60, **options).n_bytes == pytest.approx(rec.nbytes, rel=0.05)
    assert [site for site in rec.sites if "mlp" in site] == ["blocks.0.mlp.hook_post", "blocks.2.mlp.hook_post"]
    monkeypatch.setenv("RIKUGAN_MEMORY_MB", "0.1")
    with pytest.raises(rk.MemoryBudgetError, match=r"bfloat16.*device_map"):
        rk.load(folder, device="cpu")


def test_one_head_of_4000_tokens_fits_where_all_are_refused(monkeypatch):
    rec = rk.Prober(tiny.llama(max_position_embeddings=4096)).run([7] * 4000)
    monkeypatch.setenv("RIKUGAN_MEMORY_MB", "250")
    with pytest.raises(rk.MemoryBudgetError):
        rec["blocks.0.attn.hook_pattern"]
    assert rec.read("blocks.0.attn.hook_pattern", heads=[2]).shape == (1, 4000, 4000)


@pytest.mark.slow
def test_pythia_with_real_weights(real):
    p = real("pythia-70m")
    assert p.check().ok
    rec = p.generate("The capital of France is", max_tokens=8)
    assert (
        rec.token_ids
        == p.model.generate(torch.tensor([rec.token_ids[:5]]), max_new_tokens=8, do_sample=False)[0].tolist()
    )


def test_a_listed_family_that_is_not_causal_is_refused():
    with pytest.raises(rk.UnsupportedModelError, match="later tokens"):
        rk.Prober(tiny.build(families.text_config("gemma3_text", use_bidirectional_attention=True)))
