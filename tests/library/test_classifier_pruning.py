"""Pruning models that predict no words, against plain transformers with the layers removed by hand."""

import copy
import json

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from support import encoders, image_encoders
from support.serving import serving, socket_to
from support.tiny import close
from typer.testing import CliRunner

import rikugan as rk
from rikugan.cli import app

pytestmark = pytest.mark.filterwarnings("ignore::rikugan.RikuganWarning")

TEXTS = ["the cat sat on the mat.", "a very bad dog", "the big red bird flew on", "good [SEP] a dog ran"]


def without(model, *layers):
    small = copy.deepcopy(model)
    blocks = small.base_model.encoder.layer
    small.base_model.encoder.layer = torch.nn.ModuleList(x for n, x in enumerate(blocks) if n not in layers)
    return small


@torch.no_grad()
def outputs(model, texts=TEXTS):
    """A row for each text, or for each token between [CLS] and [SEP]."""
    rows = []
    for text in texts:
        found = model(**encoders.tokenizer()(*text.split(" [SEP] "), return_tensors="pt").to(model.device))
        rows.append(found.logits if "logits" in found else found.last_hidden_state.mean(1))
    return torch.cat([row if row.ndim == 2 else row[0, 1:-1] for row in rows]).cpu().double()


def kl(before, after):
    return (before.softmax(-1) * (before.log_softmax(-1) - after.log_softmax(-1))).sum(-1).mean()


KINDS = [
    ("classify-text", {}, "kl", kl),
    ("classify-tokens", {}, "kl", kl),
    ("embed", {}, "cosine_distance", lambda a, b: 1 - torch.cosine_similarity(a, b).mean()),
    ("classify-text", {"id2label": {0: "score"}}, "logit_change", lambda a, b: (a - b).abs().mean()),
]


@pytest.mark.parametrize(("task", "changes", "name", "distance"), KINDS)
def test_damage_search_evaluation_and_export(task, changes, name, distance, tmp_path):
    model, tokenizer = encoders.build(task=task, **changes)
    whole, each = outputs(model), [outputs(without(model, layer)) for layer in range(3)]
    expected = [float(distance(whole, x)) for x in each]
    best = expected.index(min(expected))
    second = {n: float(distance(whole, outputs(without(model, best, n)))) for n in range(3) if n != best}
    p, lines = rk.Prober(model, tokenizer), tmp_path / "lines.txt"
    lines.write_text("\n\n".join(TEXTS))
    damage, found = p.prune.damage(lines), p.prune.evaluate([1], TEXTS)
    assert damage["score"].tolist() == pytest.approx(expected, rel=2e-3)
    assert (damage.metadata["measure"], damage.metadata["n_texts"]) == (name, 4)
    assert float(found[name]) == pytest.approx(expected[1], rel=2e-3)
    assert set(found.tensors) == ({"kl", "top1_agreement"} if name == "kl" else {name})
    if name == "kl":
        assert found["top1_agreement"] == pytest.approx(float((whole.argmax(1) == each[1].argmax(1)).double().mean()))
    rounds = p.prune.search(2, TEXTS).history[0]["rounds"]
    assert [x["layer"] for x in rounds] == [best, min(second, key=second.get)]
    assert rounds[1][name] == pytest.approx(min(second.values()), rel=2e-3)
    folder = p.prune.export([1], tmp_path / "small", evaluation=found)
    read = type(model).from_pretrained(folder)
    close(outputs(read), each[1], 1e-4)
    assert read.config.id2label == model.config.id2label
    said = [(folder / file).read_text() for file in ("README.md", "provenance.json")]
    said += [str(x.tensors) + str(x.metadata) for x in (damage, found)]
    assert "perplexity" not in "".join(said).lower()


def test_a_long_text_is_truncated():
    p = rk.Prober(*encoders.build(task="classify-text"))
    long, short = (p.prune.damage(rk.Corpus([text], window=5)) for text in (TEXTS[0], "the cat sat"))
    close(long["score"], short["score"])


def test_a_sentence_model_keeps_its_pooling_files(tmp_path):
    model, tokenizer = encoders.build(task="embed")
    source, weight = tmp_path / "source", torch.randn(8, 32) / 6
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense", "3_Normalize": "Normalize"}
    files = {
        "modules.json": [{"path": path, "type": f"sentence_transformers.models.{x}"} for path, x in kinds.items()],
        "1_Pooling/config.json": {"pooling_mode_cls_token": True},
        "2_Dense/config.json": {"activation_function": "torch.nn.modules.activation.Tanh"},
        "sentence_bert_config.json": {"max_seq_length": 48},
    }
    for file, content in files.items():
        (source / file).parent.mkdir(exist_ok=True)
        (source / file).write_text(json.dumps(content))
    save_file({"linear.weight": weight}, source / "2_Dense/model.safetensors")
    for part in (model, tokenizer):
        part.save_pretrained(source)

    def embedded(encoder):
        stream = encoder(**tokenizer(TEXTS[0], return_tensors="pt").to(encoder.device))[0].detach().cpu()
        return torch.nn.functional.normalize((weight @ stream[0, 0]).tanh(), dim=0)

    p, expected = rk.load(source), embedded(without(model, 0))
    close(p.prune.damage(TEXTS[:1])["score"][0], 1 - expected @ embedded(model), 1e-4)
    close(p.prune.evaluate([0], TEXTS[:1], quick=True)["cosine_distance"], 1 - expected @ embedded(model), 1e-4)
    folder = p.prune.export([0], tmp_path / "small")
    assert {file: json.loads((folder / file).read_text()) for file in files} == files
    assert torch.equal(load_file(folder / "2_Dense/model.safetensors")["linear.weight"], weight)
    close(embedded(hf.AutoModel.from_pretrained(folder)), expected, 1e-4)
    close(rk.load(folder).run(TEXTS[0]).embedding, expected, 1e-4)
    with pytest.raises(rk.UnsupportedModelError, match=r"modules\.json"):
        rk.Prober(copy.deepcopy(p.model), tokenizer).prune.export([0], tmp_path / "copied")
    assert not (tmp_path / "copied").exists()


def test_a_cut_is_healed_where_the_stream_is_a_sum(tmp_path):
    chosen = torch.randint(len(encoders.WORDS), (32, 24), generator=torch.Generator().manual_seed(0))
    texts = [" ".join(encoders.WORDS[n] for n in row) for row in chosen]
    model, tokenizer = encoders.build("roberta-prelayernorm", "classify-tokens")
    whole, cut = outputs(model, texts[24:]), outputs(without(model, 2), texts[24:])
    p = rk.Prober(model, tokenizer)
    folder = p.prune.export(p.prune.heal([2], texts[:24]), tmp_path / "small")
    assert kl(whole, outputs(type(model).from_pretrained(folder), texts[24:])) < 0.9 * kl(whole, cut)
    with pytest.warns(rk.RikuganWarning, match="normalises"):
        assert not rk.Prober(*encoders.build(task="embed")).prune.heal([2], texts).corrections


def test_the_server_and_the_command_line_give_the_same_figures(tmp_path):
    for part in encoders.build(task="embed"):
        part.save_pretrained(folder := tmp_path / "model")

    def command(*words):
        found = CliRunner().invoke(app, ["prune", str(folder), *words])
        assert found.exit_code == 0, found.output
        return found.stdout

    text = {"source": "built-in", "window": 32, "windows": 2}
    with serving(rk.load(folder), folders=(tmp_path,)) as http, socket_to(http) as client:
        found = client.perform(type="prune", task="measure", corpus=text, plan={"drop": [1]})["result"]["quality"]
        scores = client.perform(type="prune", task="damage", corpus=text)["result"]["scores"]
    assert (found["perplexity"], found["kl"], scores["measure"]) == (None, None, "cosine_distance")
    evaluated = command("--drop", "1", "--corpus", "built-in", "--window", "32", "--skip", "2", "--no-heal")
    assert f"embedding {found['cosine_distance']:.4f}" in evaluated
    table = command("--window", "32", "--windows", "2")
    assert f"{scores['score'][1]:.4f}" in table
    searched = command("--remove", "1", "--windows", "2")
    assert "on 2 texts" in searched
    assert not any(word in evaluated + table + searched for word in ("perplexity", "KL"))


def test_a_weight_that_reads_all_layers_is_refused_by_name(tmp_path):
    with pytest.raises(rk.UnsupportedModelError, match="contact_head"):
        rk.Prober(*encoders.build("esm", "embed")).prune.export([1], tmp_path / "small")
    assert not any(tmp_path.iterdir())


def test_an_image_model_is_refused():
    with pytest.raises(rk.UnsupportedModelError, match=r"corpus of text.*reads only images"):
        rk.Prober(*image_encoders.build("clip")).prune.build([1])
