"""Text encoders: every row against transformers' own outputs, the heads that checkpoints load with, real weights."""

import json

import pytest
import torch
import transformers as hf
from safetensors.torch import save_file
from support import encoders
from support.tiny import close, same_everywhere
from typer.testing import CliRunner

import rikugan as rk
from rikugan.cli import app
from rikugan.model.specs.encoders import ENCODERS

TEXT = "the [MASK] sat on the big red mat."
QUICK = {("bert", "fill-mask"), ("modernbert", "classify-text")}
EVERY_HEAD = ("bert", "distilbert", "modernbert")
ROWS = [
    pytest.param(*row, marks=() if row in QUICK else pytest.mark.slow)
    for row in ((spec.model_types[0], spec.task) for spec in ENCODERS)
]


@pytest.mark.parametrize(("model_type", "task"), ROWS)
def test_a_row_gives_the_eager_models_own_outputs(model_type, task):
    p = rk.Prober(*encoders.build(model_type, task))
    rec, eager = p.run(TEXT), encoders.build(model_type, task, "eager")[0]
    close(rec.logits(), encoders.plain(eager, rec.token_ids), 3e-4)
    if task != "fill-mask" and model_type not in EVERY_HEAD:  # the blocks are the same under each head
        return
    with torch.no_grad():
        ids = torch.tensor([rec.token_ids], device=eager.device)
        theirs = eager(ids, output_attentions=True, output_hidden_states=True)
    for layer in range(3):
        close(rec[f"blocks.{layer}.hook_resid_pre"], theirs.hidden_states[layer][0], 3e-4)
        if (pattern := f"blocks.{layer}.attn.hook_pattern") in rec:
            close(rec[pattern], theirs.attentions[layer][0])
    close(rec["ln_final.hook_normalized"], theirs.hidden_states[-1][0], 3e-4)
    assert (report := p.check()).ok, report


@pytest.fixture(scope="module")
def bert():
    return rk.Prober(*encoders.build())


def test_a_rerun_takes_nothing_from_before_an_edit_and_a_lean_recording_has_every_site(bert, tmp_path):
    rec, edit = bert.run(TEXT), rk.Edit.zero("blocks.0.hook_mlp_out", [7])
    again = bert.rerun(rec, edit)
    same_everywhere(again, bert.run(TEXT, edit))
    assert not torch.allclose(again.logits(2), rec.logits(2), atol=1e-3)
    lean = bert.run(TEXT, edit, lean=True)
    assert lean.lean
    same_everywhere(lean, again)
    rec.save(tmp_path / "a.rec")
    opened = rk.Recording.load(tmp_path / "a.rec")
    assert opened.predictions() == rec.predictions(2)
    close(opened["blocks.1.hook_resid_mid"], rec["blocks.1.hook_resid_mid"])


@pytest.mark.parametrize("model_type", ["roberta", "modernbert"])
def test_padding_is_masked_in_streams_and_patterns(model_type):
    p = rk.Prober(*encoders.build(model_type, "embed"))
    texts, stream, pattern = [TEXT, "a cat", "a big dog ran"], "blocks.2.hook_resid_post", "blocks.1.attn.hook_pattern"
    edit = rk.Edit.scale("blocks.0.attn.hook_attn_scores", 0.5)
    together, alone = p.collect(texts, [stream, pattern], edits=edit), p.run(texts, edit)
    close(together[stream], torch.cat([rec[stream] for rec in alone]), 3e-4)
    close(together[pattern][:, 11:15, :4], alone[1][pattern])


def test_a_head_with_no_pattern_is_the_one_that_its_values_feed():
    p = rk.Prober(*encoders.build("deberta-v2", "classify-text"))
    rec, values = p.run(TEXT), p.model.deberta.encoder.layer[1].attention.self.value_proj
    with values.register_forward_hook(lambda *call: call[2] * (torch.arange(32, device=call[2].device) // 8 != 2)):
        expected = encoders.plain(p.model, rec.token_ids)
    close(p.causal.ablate(layers=[1]).run(TEXT, rk.Logit(1))["score"][0, 0, 2], expected[1])
    with pytest.raises(rk.SiteError, match="no pattern can be proved"):
        rec["blocks.1.attn.hook_pattern"]


@pytest.mark.parametrize(
    ("model_type", "task", "setting"),
    [
        ("deberta-v2", "embed", {"conv_kernel_size": 3}),
        ("deberta-v2", "fill-mask", {"legacy": False}),
        ("deberta", "classify-text", {"pooler_hidden_act": "tanh"}),
        ("eurobert", "classify-text", {"classifier_pooling": "late"}),
    ],
)
def test_a_setting_that_the_row_doesnt_describe_is_refused_by_name(model_type, task, setting):
    with pytest.raises(rk.UnsupportedModelError, match=next(iter(setting))):
        rk.Prober(*encoders.build(model_type, task, **setting))


def test_an_encoders_blocks_that_were_trained_to_write_load_as_a_language_model(tmp_path):
    model, tokenizer = encoders.build(task="text", is_decoder=True)
    model.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    rec = rk.load(tmp_path).generate("the cat", 3)
    close(rec.logits(), encoders.plain(model, rec.token_ids[:-1]), 3e-4)


def test_the_second_text_of_a_pair_has_its_own_token_type():
    model, tokenizer = encoders.build(task="classify-text")
    p, pair = rk.Prober(model, tokenizer), tokenizer("a cat sat", "the dog ran")
    types = torch.tensor([pair["token_type_ids"]], device=model.device)
    for given in (pair, "a cat sat [SEP] the dog ran", "[CLS] a cat sat [SEP] the dog ran [SEP]"):
        close(p.run(given).logits(), encoders.plain(model, pair["input_ids"], token_type_ids=types))
    with pytest.raises(rk.PromptError, match="token_type_ids"):
        p.run({**pair, "token_type_ids": [1] * len(pair["input_ids"])})


def test_a_head_with_one_output_has_no_softmax():
    model, tokenizer = encoders.build(task="classify-text", id2label={0: "fits"})
    p = rk.Prober(model, tokenizer)
    logit = encoders.plain(model, tokenizer(TEXT)["input_ids"])[0]
    assert p.run(TEXT).predictions()[0].prob == pytest.approx(float(logit.sigmoid()), abs=1e-5)
    close(p.grad(TEXT, rk.LogProb("fits"), "hook_resid_post")["score"], logit.sigmoid().log())
    assert p.why(TEXT, prove=False).question.value == pytest.approx(float(logit), abs=1e-5)
    with pytest.raises(rk.ArgumentError, match="each of its outputs alone"):
        p.causal.ablate().run(TEXT, rk.KL())


def test_what_cant_be_scored_is_refused_with_its_cause(bert):
    with pytest.raises(rk.PromptError, match=r"Put \[MASK\] in it"):
        bert.why("the cat sat")
    with pytest.raises(rk.ArgumentError, match="A mask stands for one token"):
        bert.grad(TEXT, rk.LogProb("cats"), "hook_resid_post")
    with pytest.raises(rk.ArgumentError, match="is a masked language model"):
        bert.grad(TEXT, rk.Similarity("a"), "hook_resid_post")
    with pytest.raises(rk.UnsupportedModelError, match=r"model\.base_model"):
        rk.Prober(hf.BertForQuestionAnswering(bert.model.config))


def saved(folder, task):
    model, tokenizer = encoders.build(task=task)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer(TEXT)["input_ids"]


def test_a_checkpoint_loads_with_its_own_head_and_never_a_random_one(tmp_path):
    model, ids = saved(tmp_path, "classify-text")
    close(rk.load(tmp_path).run(TEXT).logits(), encoders.plain(model, ids))
    rk.load(tmp_path, task="embed").run(TEXT).save(tmp_path / "a.rikugan")
    close(rk.Recording.load(tmp_path / "a.rikugan").embedding, encoders.plain(model.bert, ids))
    with pytest.raises(rk.ModelLoadError, match="would be random"):
        rk.load(tmp_path, task="fill-mask")
    with pytest.raises(rk.ArgumentError, match="no head for 'classify-tokens'"):
        rk.load(tmp_path, task="classify-tokens")
    with pytest.raises(rk.ArgumentError, match="Did you mean 'embed'"):
        rk.load(tmp_path, task="embedd")


def test_a_sentence_transformers_folder_is_pooled_as_it_says(tmp_path):
    model, ids = saved(tmp_path, "fill-mask")
    weight, kinds = torch.randn(8, 32), {"": "Transformer", "1": "Pooling", "2": "Dense", "3": "Normalize"}
    listed = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    (tmp_path / "modules.json").write_text(json.dumps(listed))
    for path in "12":
        (tmp_path / path).mkdir()
    (tmp_path / "2/config.json").write_text('{"activation_function": "torch.nn.modules.activation.Tanh"}')
    save_file({"linear.weight": weight}, tmp_path / "2/model.safetensors")
    stream = model.bert(torch.tensor([ids], device=model.device))[0][0].detach().cpu()
    for mode, pooled in (("cls_token", stream[0]), ("max_tokens", stream.amax(0))):
        (tmp_path / "1/config.json").write_text(json.dumps({f"pooling_mode_{mode}": True}))
        expected = (weight @ pooled).tanh()
        close(rk.load(tmp_path).run(TEXT).embedding, expected / expected.norm())
    (tmp_path / "1/config.json").write_text('{"pooling_mode_weightedmean_tokens": true}')
    with pytest.raises(rk.UnsupportedModelError, match="weightedmean"):
        rk.load(tmp_path)


def test_the_command_line_fills_masks_and_embeds(tmp_path):
    model, ids = saved(tmp_path, "fill-mask")

    def command(*words):
        found = CliRunner().invoke(app, list(words))
        assert found.exit_code == 0, found.output
        return found.stdout

    best = encoders.plain(model, ids)[2].softmax(-1).max()
    assert f"Token 2:\n  {best:7.2%}" in command("run", str(tmp_path), TEXT)
    printed = json.loads(command("run", str(tmp_path), TEXT, "--task", "embed", "--json"))
    close(torch.tensor(printed["embedding"]), encoders.plain(model.bert, ids))
    said = command("why", str(tmp_path), TEXT, "--task", "embed", "--target", "a cat", "--no-prove", "--no-names")
    assert "has a cosine of" in said
    command("probe", "ablate", str(tmp_path), "--prompt", TEXT, "--answer", "a cat", "--task", "embed")


@pytest.mark.parametrize("model_type", ["bert", pytest.param("modernbert", marks=pytest.mark.slow)])
def test_a_masked_model_is_pruned_by_its_loss_at_masks(model_type, tmp_path):
    p, text = rk.Prober(*encoders.build(model_type)), "the cat sat on the big red mat and a bird flew"
    ids = p.run(text).token_ids
    masks = list(range(4, len(ids) - 1, 7))
    logits = encoders.plain(p.model, [4 if at in masks else token for at, token in enumerate(ids)])
    expected = torch.nn.functional.cross_entropy(logits[masks], torch.tensor(ids)[masks]).exp()
    damage, evaluation = p.prune.damage([text]), p.prune.evaluate([1], [text])
    assert damage.metadata["original_perplexity"] == pytest.approx(float(expected), rel=1e-4)
    close(evaluation["kl"], damage["score"][1], 1e-4)
    pruned = rk.load(p.prune.export([1], tmp_path / "pruned", evaluation=evaluation))
    close(pruned.run(TEXT).logits(), p.run(TEXT, rk.Edit.skip(1)).logits(), 3e-4)


def hooked(model, module, hook, inputs):
    with torch.no_grad(), module.register_forward_pre_hook(hook):
        return model(**inputs.to(model.device))[0][0].cpu()


def without_head(head, size):
    return lambda _, args: args[0].index_fill(
        -1, torch.arange(size * head, size * (head + 1), device=args[0].device), 0
    )


@pytest.mark.slow
def test_a_head_ablation_on_bert(real):
    p, text = real("google-bert/bert-base-uncased"), "The capital of France is [MASK]."
    tokenizer = p.binding.vocabulary.tokenizer
    assert p.run("A [MASK] flew.").logits(2).shape == (30522,)
    assert p.run(text).predictions()[0].token == " paris"
    found = p.causal.ablate(layers=[9], heads=[0, 6]).run(text, rk.LogitDiff("paris", "london"))["score"][0, 0]
    module, inputs = p.model.bert.encoder.layer[9].attention.output.dense, tokenizer(text, return_tensors="pt")
    logits = torch.stack([hooked(p.model, module, without_head(head, 64), inputs)[6] for head in (0, 6)])
    right, wrong = tokenizer.convert_tokens_to_ids(["paris", "london"])
    close(found, logits[:, right] - logits[:, wrong], 1e-3)
    why = p.why(text, against="london", prove=False)
    assert why.labels["pos"][int(why["token"].argmax())] == " france"


@pytest.mark.slow
def test_distilbert_blames_the_word_that_makes_a_review_bad(real):
    p, text = real("distilbert/distilbert-base-uncased-finetuned-sst-2-english"), "The film was dull."
    inputs = p.binding.vocabulary.tokenizer(text, return_tensors="pt")
    expected = hooked(p.model, p.model.distilbert.transformer.layer[3].attention.out_lin, without_head(2, 64), inputs)
    close(p.run(text, rk.Edit.zero("blocks.3.attn.hook_z", heads=[2])).logits(), expected, 1e-3)
    why = p.why(text, prove=False)
    assert (why.question.target, why.labels["pos"][int(why["token"].argmax())]) == ("NEGATIVE", " dull")


@pytest.mark.slow
def test_minilm_gives_its_published_embedding(real):
    p, text = real("sentence-transformers/all-MiniLM-L6-v2"), "A cat sat on the mat."
    inputs = p.binding.vocabulary.tokenizer(text, return_tensors="pt")
    mean = hooked(p.model, p.model.encoder.layer[0], lambda *_: None, inputs).mean(0)
    close(p.run(text).embedding, mean / mean.norm(), 1e-5)
    why = p.why(text, "kitten", prove=False)
    assert why.question.value == pytest.approx(float(p.run("kitten").embedding @ mean / mean.norm()), abs=1e-4)
    assert why.labels["pos"][int(why["token"].argmax())] == " cat"
