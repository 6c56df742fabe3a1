"""Edits baked into weights, against plain hooks on the transformers model."""

import copy
from contextlib import ExitStack

import peft
import pytest
import torch
import transformers
from support import families, tiny
from support.tiny import IDS, close

import rikugan as rk
from rikugan.api.evaluation import evaluate

KEEP = [[9, 8, 7, 6, 5]]
V, W = (x / x.norm() for x in torch.randn(2, 32, generator=torch.Generator().manual_seed(0)))
PATHS = {
    "gpt2": ("transformer.h", "attn.c_proj", "mlp.c_proj", "transformer.drop"),
    "gpt_neox": ("gpt_neox.layers", "attention.dense", "mlp.dense_4h_to_h", "gpt_neox.embed_in"),
}
LLAMA = ("model.layers", "self_attn.o_proj", "mlp.down_proj", "model.embed_tokens")
pytestmark = pytest.mark.filterwarnings("ignore:.*(fan_in_fan_out|lora_bias|tie_word_embeddings)")


@torch.no_grad()
def hooked(model, before=(), after=(), ids=IDS):
    with ExitStack() as hooks:
        for path, change in before:
            hooks.enter_context(model.get_submodule(path).register_forward_pre_hook(lambda _, x, f=change: f(x[0])))
        for path, change in after:
            hooks.enter_context(model.get_submodule(path).register_forward_hook(lambda _, x, y, f=change: f(y)))
        return model(torch.tensor([ids], device=model.device)).logits[0]


def at(cells, change):
    def changed(x):
        x = x.clone()
        x[..., cells] = change(x[..., cells])
        return x

    return changed


def without_v(x):
    return x - (x @ V.to(x))[..., None] * V.to(x)


def in_every_form(fix, model, folder, *, whole=True, adapter=True):
    yield fix.prober().model
    if adapter:
        yield peft.PeftModel.from_pretrained(copy.deepcopy(model), fix.export(folder / "lora", adapter=True))
    if whole:
        yield transformers.AutoModelForCausalLM.from_pretrained(fix.export(folder / "whole"))


@pytest.mark.parametrize("family", ["gpt2", "granite", "phi3", "gemma2"])
def test_the_baked_model_is_the_hooked_one(family, tmp_path):
    model = families.build(family)[0]
    p, (blocks, o, down, _) = rk.Prober(model), PATHS.get(family, LLAMA)
    size, factor = p.shape.layers[1].d_value, getattr(model.config, "residual_multiplier", 1)
    edits = [
        rk.Edit.scale("blocks.0.mlp.hook_post", 3.0, neurons=[4, 7]),
        rk.Edit.zero("blocks.0.mlp.hook_post", neurons=[2, 4]),
        rk.Edit.scale("blocks.1.attn.hook_z", -0.5, heads=[2]),
    ]
    before = [(f"{blocks}.0.{down}", at([4, 7], lambda x: 3 * x)), (f"{blocks}.0.{down}", at([2, 4], torch.zeros_like))]
    before, after = [*before, (f"{blocks}.1.{o}", at(slice(2 * size, 3 * size), lambda x: -0.5 * x))], []
    if family != "gemma2":  # a norm follows its sublayers
        edits += [rk.Edit.add("blocks.2.hook_resid_post", V + W), *p.repair.projection(2 * V, "blocks.2.hook_mlp_out")]
        edits += [rk.Edit.set("blocks.2.mlp.hook_post", 2.0, neurons=[1]), rk.Edit.add("blocks.0.hook_attn_out", W)]
        before += [(f"{blocks}.2.{down}", at([1], lambda x: 0 * x + 2))]
        after += [(f"{blocks}.2.{down}", without_v), (f"{blocks}.2", lambda x: x + (V + W).to(x))]
        after += [(f"{blocks}.0.{o}", lambda x: x + W.to(x) / factor)]
    untouched, fix = hooked(model), p.repair.bake(edits, KEEP)
    for baked in in_every_form(fix, model, tmp_path, whole=family != "phi3"):
        close(hooked(baked), hooked(model, before, after))
    assert torch.equal(hooked(model), untouched)
    was, now = (hooked(model, *hooks, ids=KEEP[0]).log_softmax(-1) for hooks in ((), (before, after)))
    assert fix.report.kl_elsewhere == pytest.approx(float((was.exp() * (was - now)).sum(-1).mean()), rel=1e-2)
    if family == "phi3":
        with pytest.raises(rk.UnsupportedModelError, match="no setting of this family gives that a bias"):
            fix.export(tmp_path / "whole")


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama"])
def test_a_direction_is_taken_out_of_the_whole_stream_and_a_tied_head_stays(family, tmp_path):
    model = families.build(family)[0]
    p, (blocks, o, down, embed) = rk.Prober(model), PATHS.get(family, LLAMA)
    writers = [embed, *(f"{blocks}.{layer}.{name}" for layer in range(4) for name in (o, down))]
    expected, fix = hooked(model, after=[(x, without_v) for x in writers]), p.repair.bake(p.repair.projection(V), KEEP)
    for baked in in_every_form(fix, model, tmp_path, adapter=family == "llama"):
        close(hooked(baked), expected)
    if family != "llama":
        with pytest.raises(rk.UnsupportedModelError, match="changes an embedding and adds a bias"):
            fix.export(tmp_path / "lora", adapter=True)


def test_a_whys_edits_are_baked_only_once_it_is_said_that_they_act_everywhere(llama):
    edits = llama.why(IDS).edits
    with pytest.raises(rk.EditError, match=r"for some positions.*everywhere=True"):
        llama.repair.bake(edits)
    twice = [rk.Edit.scale("blocks.0.attn.hook_z", 0.5, [n], heads=[0]) for n in (2, 3)]
    fix = llama.repair.bake([*edits, *twice], everywhere=True, prompts=IDS)
    hooks = [
        (f"model.layers.{x.site.split('.')[1]}.mlp.down_proj", at(list(x.neurons), torch.zeros_like)) for x in edits
    ]
    expected = hooked(llama.model, [*hooks, ("model.layers.0.self_attn.o_proj", at(slice(12), lambda x: x / 2))])
    close(hooked(fix.prober().model), expected)
    chosen = hooked(llama.model)[-1].argmax()
    assert fix.report.cases[0].repaired == pytest.approx(float(expected[-1].softmax(0)[chosen]), rel=1e-3)
    assert (fix.report.n_tokens > 500, "now at all positions" in str(fix.report)) == (True, True)


def test_steering_from_a_chat_folds_and_ablating_or_swapping_says_why_not(llama):
    lens, rec = llama.lens.logit(), llama.generate(IDS, 2)
    edits = lens.steer(rec, 40, control=False).changed.edits
    pushes = [(f"model.layers.{x.site.split('.')[1]}", lambda y, x=x: y + x.tensors["value"].to(y)) for x in edits]
    close(hooked(llama.repair.bake(edits, KEEP, everywhere=True).prober().model), hooked(llama.model, after=pushes))
    for result, cause in ((lens.ablate(rec, 40), "earlier layers wrote"), (lens.swap(rec, 40, 41), "another run")):
        with pytest.raises(rk.EditError, match=cause):
            llama.repair.bake(result.changed.edits, KEEP, everywhere=True)


def test_a_steered_feature_folds_and_an_ablated_one_says_why_not(llama):
    data = torch.randn(64, 32, generator=torch.Generator().manual_seed(0))
    with pytest.warns(rk.RikuganWarning):
        sae = llama.sae.topk("blocks.1.hook_resid_post", 8, 2).fit(data, tokens=64, batch=64)
    steered = sae.edit(steer={3: 4.0}, positions=None)
    close(hooked(llama.repair.bake(steered, KEEP).prober().model), llama.run(IDS, steered).logits())
    with pytest.raises(rk.EditError, match="through a threshold"):
        llama.repair.bake(sae.edit(ablate=[3]), KEEP, everywhere=True)


def test_every_edit_that_does_not_fold_is_named_with_its_cause(llama, tmp_path):
    causes = {
        rk.Edit.zero("blocks.0.attn.hook_pattern", keys=[0]): "computed anew",
        rk.Edit.fn("blocks.0.hook_mlp_out", torch.relu): "a Python function",
        rk.Edit.add("blocks.1.hook_mlp_out", torch.ones(2, 32), [1, 2]): "from token to token",
        rk.Edit.scale("blocks.1.hook_resid_post", 2.0): "earlier layers wrote",
        rk.Edit.add("blocks.0.hook_resid_pre", V): "no bias before",
        rk.Edit.add("blocks.2.hook_mlp_out", V, [4]): "something else to the same values",
    }
    with pytest.raises(rk.EditError, match="6 of the 7 edits") as refused:
        llama.repair.bake([rk.Edit.add("blocks.2.hook_mlp_out", W, [3]), *causes], everywhere=True)
    for line, (edit, cause) in zip(str(refused.value).splitlines()[1:], causes.items(), strict=True):
        assert (repr(edit) in line, cause in line) == (True, True)
    for family, cause in (("gemma2", "a norm comes between"), ("mixtral", "not written by one matrix")):
        with pytest.raises(rk.EditError, match=cause):
            rk.Prober(families.build(family)[0]).repair.bake(rk.Edit.add("blocks.1.hook_resid_post", V), KEEP)
    skipped = llama.repair.bake(rk.Edit.skip(1), KEEP)
    assert evaluate(skipped.call, llama).report == skipped.report
    silent = [(f"model.layers.1.{name}", torch.zeros_like) for name in LLAMA[1:3]]
    close(hooked(skipped.prober().model), hooked(llama.model, after=silent))
    with pytest.raises(rk.UnsupportedModelError, match="not of low rank"):
        skipped.export(tmp_path / "a", adapter=True)


def test_a_wrong_fold_is_caught_by_running_it():
    model = tiny.llama()
    model.model.layers[1].mlp.register_forward_hook(lambda module, x, y: 2 * y)
    with pytest.raises(rk.EditError, match="don't fold into this family's weights"):
        rk.Prober(model).repair.bake(rk.Edit.add("blocks.1.hook_resid_post", V), KEEP)
