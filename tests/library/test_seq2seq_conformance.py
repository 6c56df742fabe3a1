"""Every listed encoder-decoder, against transformers' own eager outputs and plain hooks."""

import pytest
import torch
from support import seq2seq
from support.seq2seq import inputs_of, with_hook
from support.tiny import close, same_everywhere

import rikugan as rk
from rikugan.model.specs.encoder_decoders import ENCODER_DECODERS

X = rk.Prompt("a source", decoder="its start")
QUICK = ("t5",)


@pytest.fixture(
    scope="module", params=[x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in seq2seq.SETTINGS]
)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def p(name):
    return rk.Prober(*seq2seq.build(name))


def test_every_row_is_tested():
    assert {kind for spec in ENCODER_DECODERS for kind in spec.model_types} == set(seq2seq.SETTINGS)


def test_the_self_check_passes(p):
    report = p.check()
    assert report.ok, report


def test_sites_equal_the_eager_models_own_outputs(name, p):
    rec = p.run(X)
    n = rec.source_length
    with torch.no_grad():
        model = seq2seq.build(name, "eager")[0]
        eager = model(**inputs_of(rec.token_ids, n), output_attentions=True, output_hidden_states=True)
        for half, stack in zip(inputs_of(rec.token_ids, n).values(), ("encoder", "decoder"), strict=True):
            close(rec.read("hook_embed", stack), getattr(model, f"get_{stack}")().embed_tokens(half)[0])
    close(rec.logits(), eager.logits[0], 3e-4)
    for block in range(3):
        close(
            rec.read(f"encoder.blocks.{block}.hook_resid_pre", "encoder"), eager.encoder_hidden_states[block][0], 3e-4
        )
        close(rec[f"encoder.blocks.{block}.attn.hook_pattern"][:, :n, :n], eager.encoder_attentions[block][0])
    for block in range(2):
        stream = rec[f"decoder.blocks.{block}.hook_resid_pre"]
        close(stream[n:], eager.decoder_hidden_states[block][0], 3e-4)
        close(stream[:n], eager.encoder_last_hidden_state[0], 3e-4)
        own, cross = (rec[f"decoder.blocks.{block}.{kind}.hook_pattern"] for kind in ("attn", "cross_attn"))
        close(own[:, n:, n:], eager.decoder_attentions[block][0])
        close(cross[:, n:, :n], eager.cross_attentions[block][0])
        assert not (own[:, :n].any())
        assert not (own[..., :n].any())
        assert not (cross[:, :n].any())
        assert not (cross[..., n:].any())


def test_generation_equals_transformers_and_one_uncached_run_and_branches_repeat_it(p):
    rec = p.generate("a source", 6, stop_at_eos=False)
    n = rec.source_length
    given = inputs_of(rec.token_ids, n)["input_ids"]
    theirs = p.model.generate(given, max_new_tokens=6, do_sample=False, num_beams=1, eos_token_id=None)
    assert rec.token_ids[n:] == theirs[0].tolist()
    same_everywhere(rec, p.run(rec.token_ids[:-1]), 5e-4)
    branch = p.branch(rec, n + 4, rk.Edit.scale("decoder.blocks.0.hook_mlp_out", 1.0, [n + 2]))
    assert (branch.token_ids, branch.recipe.reused) == (rec.token_ids, n + 2)
    same_everywhere(branch, rec, 5e-4)


def test_edits_equal_plain_hooks(p):
    base = p.run(X)
    for site, before in {
        "encoder.blocks.1.attn.hook_z": True,
        "encoder.blocks.2.hook_resid_post": False,
        "decoder.blocks.0.hook_resid_post": False,
        "decoder.blocks.1.hook_resid_pre": True,
        "decoder.blocks.0.cross_attn.hook_z": True,
        "decoder.blocks.1.hook_cross_attn_out": False,
        "decoder.blocks.1.mlp.hook_post": True,
    }.items():
        expected = with_hook(p.model, base, base.hf_path(site), lambda x: x + 0.5 * x.abs(), before=before)
        close(p.run(X, rk.Edit.fn(site, lambda x: x + 0.5 * x.abs())).logits(-1), expected, 3e-4)


def test_a_why_adds_up_and_its_culprits_do_what_it_says(p):
    why = p.why(X)
    assert float(why["token"].sum() + why["sink"] + why["bias"]) == pytest.approx(float(why["linear"]), abs=2e-3)
    assert not why.description.notices
    without = p.run(X, why.edits).logits(-1).softmax(-1)[why.metadata["target_id"]]
    assert not why.edits or float(without) == pytest.approx(why.metadata["prob_without"], rel=1e-2)
