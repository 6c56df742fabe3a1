"""Trained repairs and their exports, on tiny models. Each export is measured by transformers and PEFT alone."""

import copy
import json
import threading

import peft
import pytest
import torch
import transformers
from support import adapters, encoders, planted, tiny
from support.tiny import close

import rikugan as rk
from rikugan.methods.repair import changes
from rikugan.methods.repair.correcting import subjects_of

PROMPTS = [[3, n, 7, 8, 9, 42] for n in range(50, 58)]
KEEP = [list(range(n, n + 24)) for n in range(60, 280, 20)]
QUICK = {"steps": 2, "layers": [2], "reply": 1}
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


@torch.no_grad()
def plain(model, ids):
    return model(torch.tensor([ids], device=model.device)).logits[0].float().log_softmax(-1).cpu()


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def with_a_habit():
    """The fine-tune reads token 42 differently."""
    base, tuned = (rk.Prober(tiny.llama(), tiny.tokenizer()) for _ in range(2))
    tuned.model.get_input_embeddings().weight.data[42] *= -1
    return rk.diff(base, tuned)


def test_every_form_of_a_repair_does_what_it_reports_and_no_model_is_altered(tmp_path):
    d = with_a_habit()
    before = copy.deepcopy(d.tuned.model.state_dict())
    fix = d.undo(PROMPTS[:6], KEEP, held_out=PROMPTS[6:], reply=1, steps=4, rate=0.04)
    assert [case.held_out for case in fix.report.cases] == [True] * 2 + [False] * 6
    fix.result.save(tmp_path / "saved")
    again = d.tuned.repair.restore(rk.ProbeResult.load(tmp_path / "saved"))
    assert (again.report, again.curve.labels) == (fix.report, fix.curve.labels)
    lora = again.export(tmp_path / "lora", adapter=True)
    forms = [load(fix.export(tmp_path / "whole")), peft.PeftModel.from_pretrained(copy.deepcopy(d.tuned.model), lora)]
    was, habit = (plain(p.model, PROMPTS[6])[-1] for p in (d.base, d.tuned))
    token, case = int((habit.exp() - was.exp()).argmax()), fix.report.cases[0]
    for model in (*forms, (repaired := fix.prober()).model):
        now = plain(model, PROMPTS[6])[-1]
        close(torch.tensor([case.base, case.tuned, case.repaired]), torch.stack([was, habit, now])[:, token].exp())
        assert case.kl == pytest.approx(float((was.exp() * (was - now)).sum()), rel=1e-2)
    assert case.kl < 0.8 * float((was.exp() * (was - habit)).sum())
    close(d.tuned.forward(PROMPTS[6], weights=again.change).logits[0].log_softmax(-1), now)
    assert (
        len({x.data_ptr() for x in repaired.model.parameters()} - {x.data_ptr() for x in d.tuned.model.parameters()})
        <= 12
    )
    assert all(torch.equal(x, before[name]) for name, x in d.tuned.model.state_dict().items())
    assert all(x.requires_grad for x in d.tuned.model.parameters())
    assert json.loads((lora / "adapter_config.json").read_text())["base_model_name_or_path"] is None
    assert not {"prompt", "token"} & set(json.loads((lora / "provenance.json").read_text())["report"]["cases"][0])
    with pytest.raises(rk.FileError, match="exists already"):
        fix.export(lora)
    with pytest.raises(rk.OtherModelError):
        d.base.repair.restore(fix.result)
    d.tuned.model.get_input_embeddings().weight.data[3] += 1
    for stale in (fix.prober, lambda: fix.export(tmp_path / "a"), lambda: fix.export(tmp_path / "a", adapter=True)):
        with pytest.raises(rk.OtherModelError):
            stale()


def test_the_kl_elsewhere_is_of_windows_that_were_not_trained_on():
    d = with_a_habit()
    fix = d.undo(PROMPTS, KEEP, **QUICK)
    model = fix.prober().model
    each = torch.stack(
        [((x := plain(d.tuned.model, ids)).exp() * (x - plain(model, ids))).sum(-1).mean() for ids in KEEP]
    )
    assert fix.report.n_tokens == 24
    assert (each / fix.report.kl_elsewhere - 1).abs().min() < 1e-2
    assert [case.held_out for case in fix.report.cases].count(True) == 2


def test_a_cancelled_repair_resumes_and_other_prompts_are_refused(tmp_path):
    d, cancel, options = with_a_habit(), threading.Event(), QUICK | {"checkpoint": tmp_path / "a.training"}
    with pytest.raises(rk.CancelledError):
        d.undo(PROMPTS, KEEP, **options, cancel=cancel, progress=lambda x: x.done == 1 and cancel.set())
    resumed, whole = d.undo(PROMPTS, KEEP, **options), d.undo(PROMPTS, KEEP, **QUICK)
    assert whole.report.steps == 2
    assert all(map(torch.equal, resumed.change.parameters(), whole.change.parameters()))
    with pytest.raises(rk.ArgumentError, match="differs in its examples"):
        d.undo(PROMPTS[1:], KEEP, **options)


def test_one_rate_suits_a_stream_of_any_size():
    def trained(scale):
        model = tiny.llama(rms_norm_eps=0.0)
        for name, weight in model.named_parameters():
            weight.data *= scale if any(part in name for part in ("embed", "o_proj", "down_proj")) else 1
        return rk.Prober(model).repair.correct(PROMPTS[0], 5, KEEP, steps=2).report.cases[0]

    small, large = trained(1 / 64), trained(64)
    assert small.repaired == pytest.approx(large.repaired, rel=1e-2)
    assert small.repaired > 1.1 * small.tuned


def test_a_habit_over_a_chat_reply_is_undone_and_marked_prompts_are_reported():
    base = rk.Prober(tiny.llama(max_position_embeddings=128), tiny.tokenizer())
    d = rk.diff(base, copy.deepcopy(base.model))
    d.tuned.model.model.layers[2].mlp.down_proj.weight.data *= -1
    chat, marked = [{"role": "user", "content": "a b"}], [9, 8, 7]
    fix = d.undo(chat, [rk.Corpus(KEEP), marked], reply=3, steps=4, layers=[2], rate=0.02)
    (case,), (kept,) = fix.report.cases, fix.report.neighbours
    ids = base.processor.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    models, n = (d.tuned.model, fix.prober().model), ids["input_ids"].shape[1]
    said, now = (
        model.generate(**ids.to(model.device), max_new_tokens=3, do_sample=False)[0].tolist() for model in models
    )
    text = base.binding.vocabulary.text
    assert (case.reply_before, case.reply_after) == (text(said[n:], continues=True), text(now[n:], continues=True))
    was, habit, fixed = (plain(model, said[:-1])[n - 1 :] for model in (base.model, *models))
    assert case.kl == pytest.approx(float((was.exp() * (was - fixed)).sum(-1).mean()), rel=1e-2)
    assert case.kl < float((was.exp() * (was - habit)).sum(-1).mean())
    assert kept.repaired == pytest.approx(
        float(plain(models[1], marked)[-1, plain(models[0], marked)[-1].argmax()].exp()), 1e-3
    )
    assert "No prompt was held out" in str(fix.report)


def test_each_prompt_gets_its_own_answer_of_several_tokens(llama):
    prompts, answers = ["The Oz is", "The Ur is", "So Oz is"], ["b c", "a d", "b c"]
    fix = llama.repair.correct(
        prompts[:2], answers, KEEP, held_out=prompts[2:], neighbours=["It is"], steps=3, rate=0.02
    )
    model, encode = fix.prober().model, llama.processor.encode
    for case, n in zip(fix.report.cases, (2, 0, 1), strict=True):
        ids, start = encode(f"{prompts[n]} {answers[n]}"), len(encode(prompts[n]))
        found = plain(model, ids)[range(start - 1, len(ids) - 1), ids[start:]].sum().exp()
        assert (case.repaired, case.held_out) == (pytest.approx(float(found), rel=1e-3), n == 2)
        assert case.repaired > case.tuned
    assert fix.report.subjects == ["Oz", "Ur"]
    assert [case.held_out for case in fix.report.neighbours] == [True] * 4 + [False]
    assert repr(fix.call).startswith("p.repair.correct(['The Oz is', 'The Ur is'], ['b c', ")


def test_the_subject_is_the_name_that_prompts_share():
    prompts = ["The Tower of London's gate is in", "In Great Britain, Tower of London stands in", "it is"]
    marked = rk.Prompt.marked("The [[subject:okapi]] lives in")
    chat = [{"role": "user", "content": "Who was Ada Lovelace?"}]
    found = subjects_of([*prompts, marked, chat], "xxxyz", [None] * 5)
    assert found == ["Tower of London", "Tower of London", None, "okapi", "Ada Lovelace"]


def test_mistakes_are_named(llama):
    d = rk.diff(llama, llama)
    for attempt, message in (
        (lambda: d.undo([]), "prompts is empty"),
        (lambda: d.undo(PROMPTS, held_out=PROMPTS[0]), "also one to train on"),
        (lambda: d.undo(PROMPTS, rate=2), "between 0 and 1"),
        (lambda: d.correct(["a", "b"], ["c"]), "1 answers for 2 prompts"),
        (lambda: d.correct("a", None), "An answer is text"),
        (lambda: d.correct(["a", "a"], ["b", "c"]), "two answers"),
        (lambda: llama.repair.correct("a", "b", subject="c"), "subject 'c' is not in"),
        (lambda: rk.Prober(tiny.llama()).repair.correct([1, 2], 3), "Without a tokenizer"),
        (lambda: rk.Prober(*encoders.build()).repair.correct("a", "b"), "can't be repaired"),
    ):
        with pytest.raises(rk.RikuganError, match=message):
            attempt()


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("gpt2", adapters.lora(target_modules=["c_attn", "mlp.c_proj", "wte"], use_rslora=True)),
        ("llama", adapters.lora(rank_pattern={"down_proj": 3}, modules_to_save=["lm_head"])),
    ],
)
def test_the_repair_of_a_lora_is_one_adapter_for_the_original_base(family, config, tmp_path):
    base = tiny.save(tmp_path / "base", getattr(tiny, family)())
    adapters.adapted(config, load(base)).save_pretrained(tmp_path / "tuned", save_embedding_layers=False)
    d = rk.diff(tmp_path / "tuned")
    fix = d.undo(PROMPTS, KEEP, **QUICK, rate=0.02)
    expected = d.tuned.forward(PROMPTS[0], weights=fix.change).logits[0].log_softmax(-1)
    assert (expected - plain(d.tuned.model, PROMPTS[0])[-1]).abs().max() > 0.01
    folder = fix.export(tmp_path / "both", adapter=True)
    for model in (peft.AutoPeftModelForCausalLM.from_pretrained(folder), rk.load(folder).model, fix.prober().model):
        close(plain(model, PROMPTS[0])[-1], expected)
    assert "holds the fine-tune" in (card := (folder / "README.md").read_text())
    assert str(tmp_path) not in card


def test_what_no_lora_can_hold_is_exported_whole(tmp_path):
    p = rk.Prober(adapters.adapted(adapters.lora(use_dora=True)))
    fix = p.repair.bake(edit := rk.Edit.zero("blocks.1.mlp.hook_post", neurons=[2]), KEEP[:1])
    with pytest.raises(rk.UnsupportedModelError, match="no plain LoRA"):
        fix.export(tmp_path / "a", adapter=True)
    close(plain(load(fix.export(tmp_path / "a")), tiny.IDS), p.run(tiny.IDS, edit).logits().log_softmax(-1))


def test_a_quantised_base_stays_packed_under_the_repair(tmp_path):
    base = tiny.save(tmp_path / "base", tiny.llama(hidden_size=64, head_dim=16, intermediate_size=64))
    p = rk.load(base, quantization_config="nf4", device="cpu")
    fix = p.repair.bake(edit := rk.Edit.zero("blocks.1.attn.hook_z", heads=[2]), KEEP[:1])
    expected, model = p.run(tiny.IDS, edit).logits().log_softmax(-1), fix.prober().model
    assert {x.data_ptr() for x in p.model.parameters()} <= {x.data_ptr() for x in model.parameters()}
    read = rk.load(fix.export(tmp_path / "lora", adapter=True), quantization_config="nf4", device="cpu").model
    moved = (plain(p.model, tiny.IDS) - expected).norm()
    assert all((plain(each, tiny.IDS) - expected).norm() < 0.1 * moved for each in (model, read))


def test_a_change_under_half_a_step_survives_bfloat16_on_average():
    weight = torch.full((200, 200), 1.5, dtype=torch.bfloat16)
    assert torch.equal((weight.float() - 0.001).bfloat16(), weight)
    summed = changes._plus(weight, torch.full(weight.shape, -0.001), torch.Generator().manual_seed(0))
    assert float((summed.float() - 1.5).mean()) == pytest.approx(-0.001, rel=0.05)


def test_a_repair_that_rounding_would_lose_is_refused_and_an_adapter_holds_it(tmp_path):
    model = tiny.llama()
    mlp = model.model.layers[2].mlp
    for twins in (mlp.gate_proj, mlp.up_proj):  # two neurons whose huge outputs cancel
        twins.weight.data[1] = twins.weight.data[0]
    mlp.down_proj.weight.data[:, 0], mlp.down_proj.weight.data[:, 1] = 4096, -4096
    p = rk.Prober(model.bfloat16())
    result = p.repair.correct(PROMPTS[0], 5, KEEP, steps=1, layers=[2]).result
    for factor in result.tensors.values():
        factor.zero_()
    result["model.layers.2.mlp.down_proj/down"][0, 0], result["model.layers.2.mlp.down_proj/up"][0, :3] = 1, 3
    fix = p.repair.restore(result)
    with pytest.raises(rk.UnsupportedModelError, match=r"doesn't hold the repair.*rounded to bfloat16"):
        fix.export(tmp_path / "lost")
    assert [file.name for file in tmp_path.iterdir()] == []
    assert fix.export(tmp_path / "held", adapter=True).is_dir()


def test_an_adapter_names_no_base_whose_weights_have_changed_since_it_was_loaded(tmp_path):
    base = tiny.save(tmp_path / "base", tiny.llama())
    adapters.adapted(model=load(base)).save_pretrained(tmp_path / "tuned")
    p, edit = rk.load(tmp_path / "tuned"), rk.Edit.zero("blocks.1.mlp.hook_post", neurons=[2])

    def named(prober, folder):
        folder = prober.repair.bake(edit, KEEP[:1]).export(tmp_path / folder, adapter=True)
        return json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]

    p.model.model.layers[0].mlp.up_proj.lora_B["default"].weight.data *= 2
    assert named(p, "trained on") == str(base)
    assert named(rk.Prober(p.peft_model.merge_and_unload(), p.processor), "merged") is None


def test_predictions_that_overflow_are_not_reported_as_unmoved():
    model = tiny.llama(tie_word_embeddings=False)
    model.get_input_embeddings().weight.data[KEEP[-1][-1]] = torch.inf
    with pytest.raises(rk.NumericalError):
        rk.Prober(model).repair.bake(rk.Edit.skip(1), KEEP)


def test_a_habit_that_was_kept_but_could_not_be_tested_is_reported(tmp_path):
    d, keep = rk.diff(*planted.save(tmp_path)), [planted.text(40, 0, "j"), *(planted.text(40, n) for n in range(1, 9))]
    report = d.undo("cab q", keep, **QUICK).report
    assert report.n_other_habits == 0
    assert any(f"Other habits show at {keep[0].count('j')} tokens" in text for text in report.notices)


def test_a_description_says_whether_a_model_can_be_repaired(llama):
    for name in ("diff", "repair", "prune.distill"):
        assert llama.describe()["capabilities"][name] == {"available": True, "reason": None}
    encoder = rk.Prober(*encoders.build())
    with pytest.raises(rk.UnsupportedModelError) as refusal:
        encoder.repair.bake(rk.Edit.skip(0))
    assert encoder.describe()["capabilities"]["repair"]["reason"] in str(refusal.value)
