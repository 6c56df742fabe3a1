"""Fitting, resuming, merging, and every lens file."""

import json
import subprocess
import threading
from pathlib import Path

import pytest
import torch
from support import forked, tiny
from support.hub import running, unplug
from support.serving import forked_command, wait_for
from support.tiny import IDS, close

import rikugan as rk
from rikugan.methods.lenses import locations
from rikugan.methods.lenses.files import published

ROOT = Path(__file__).parents[2]
TEXTS = [f"{word} is a word that we say, and again {word}" for word in ("cat", "zebra", "oak", "quiz", "hymn", "bob")]


def same(found, expected, tolerance=0):
    assert (found.layers, found.n_prompts) == (expected.layers, expected.n_prompts)
    for layer, matrix in expected.matrices.items():
        close(found.matrices[layer], matrix, tolerance)


@pytest.mark.parametrize("kind", ["jacobian", "tuned"])
def test_a_cancelled_fit_is_usable_and_resumes_to_the_same_lens(llama, kind, tmp_path):
    make, file, cancel = getattr(llama.lens, kind), tmp_path / "a.lens", threading.Event()
    with pytest.raises(rk.CancelledError):
        make().fit(TEXTS, checkpoint=file, cancel=cancel, progress=lambda state: state.done >= 2 and cancel.set())
    same(make().load(file), make().fit(TEXTS[:2]))
    seen = []
    same(make().fit(TEXTS, checkpoint=file, progress=seen.append), make().fit(TEXTS))
    assert (seen[0].done >= 2, seen[0].total) == (True, 6)
    before = file.read_bytes()
    with pytest.raises(rk.ArgumentError, match="doesn't start with"):
        make().fit(TEXTS[::-1], checkpoint=file)
    with pytest.raises(rk.FileError, match="has layers"):
        make(layers=[0]).fit(TEXTS, checkpoint=file)
    assert file.read_bytes() == before


@pytest.mark.slow
def test_a_killed_fit_resumes_to_the_same_lens(tmp_path, rikugan):
    folder, file = tiny.save(tmp_path / "model"), tmp_path / "a.lens"
    (corpus := tmp_path / "book.txt").write_text("".join(TEXTS * 25))
    arguments = ["lens", "fit", folder, corpus, "--window", "40"]
    line = [*forked_command(), *map(str, arguments), "--out", file]
    with subprocess.Popen(line, stdout=subprocess.DEVNULL) as process:
        wait_for(file.exists)
        forked.kill(process)
    p = rk.load(folder)
    stopped_at = p.lens.jacobian().load(file).n_prompts
    code, out, err = rikugan(*arguments, "--out", file)
    assert (code, "Resuming" in err, out.startswith(f"Prompt {stopped_at + 1} ")) == (0, True, True)
    assert "standard error" in out
    same(p.lens.jacobian().load(file), p.lens.jacobian().fit(rk.Corpus(corpus, 40)), 1e-6)


@pytest.mark.slow
def test_with_no_corpus_the_model_samples_a_seeded_one_and_says_so(tmp_path, rikugan):
    p = rk.load(folder := tiny.save(tmp_path, tiny.llama(num_hidden_layers=2)))
    with pytest.warns(rk.RikuganWarning, match="sampled from the model itself"):
        lens = p.lens.jacobian().fit()
    code, _, err = rikugan("lens", "fit", folder)
    assert (code, "sampled from the model itself" in err) == (0, True)
    same(p.lens.jacobian().load(), lens)
    own, merged = locations.own_file("jacobian", p.shape), tmp_path / "merged.pt"
    assert [rikugan("lens", "merge", folder, own, "--out", merged)[0] for _ in range(2)] == [0, 1]
    same(p.lens.jacobian().load(merged), lens, 1e-2)
    assert "sampled from the model itself" in lens.run(IDS).metadata["origin"]


def test_merging_equals_one_fit_with_its_standard_error(llama):
    def fit(texts):
        return llama.lens.jacobian().fit(texts)

    merged, whole = fit(TEXTS[:1]).merge(fit(TEXTS[1:4]), fit(TEXTS[4:])), fit(TEXTS)
    same(merged, whole, 1e-5)
    each = torch.stack([fit([text]).matrices[0] for text in TEXTS])
    expected = float((each.var(0).sum() / 6).sqrt() / each.mean(0).norm())
    assert [merged.standard_errors[0], whole.standard_errors[0]] == pytest.approx([expected] * 2, rel=1e-4)
    with pytest.raises(rk.ArgumentError, match="count twice"):
        whole.merge(fit(TEXTS))


def test_short_prompts_are_left_out_aloud(llama):
    with pytest.warns(rk.RikuganWarning, match="1 of 2 prompts were too short"):
        assert llama.lens.jacobian().fit(["hi", TEXTS[0]]).n_prompts == 1


def test_a_lens_refuses_another_model_but_not_another_precision(llama, tmp_path):
    lens = llama.lens.jacobian().fit(TEXTS[:1])
    lens.save(tmp_path / "ours.pt")
    same(llama.lens.jacobian().load(tmp_path / "ours.pt"), lens)
    lens.save(tmp_path / "a.lens")
    lens.export(tmp_path / "a.pt")
    for name in ("a.lens", "a.pt"):
        with pytest.raises(rk.ArgumentError, match="was fitted on"):
            rk.Prober(tiny.llama(seed=1)).lens.jacobian().load(tmp_path / name)
    half = rk.Prober(tiny.llama().bfloat16()).lens.jacobian().load(tmp_path / "a.lens")
    assert half.run(IDS)["top_probs"].dtype == torch.float32
    with pytest.raises(rk.FileError, match="a jacobian lens, not a tuned one"):
        llama.lens.tuned().load(tmp_path / "a.lens")


@pytest.mark.parametrize("kind", ["jacobian", "tuned"])
def test_format_1_opens(llama, kind):
    lens = getattr(llama.lens, kind)().load(ROOT / "tests" / "data" / f"format-1-{kind}.lens")
    same(lens, getattr(llama.lens, kind)().fit(TEXTS[:2]), 1e-3)


def test_the_reference_format_goes_both_ways(llama, tmp_path):
    matrix, file = torch.randn(32, 32).half(), tmp_path / "theirs.pt"
    torch.save({"J": {1: matrix}, "n_prompts": 7, "source_layers": [1], "d_model": 32}, file)
    lens, rec = llama.lens.jacobian().load(file), llama.run(IDS)
    expected = llama.model.lm_head(llama.model.model.norm(rec["blocks.1.hook_resid_post"] @ matrix.float().T))
    close(lens.logits(rec)[0], expected.detach())
    lens.export(file)
    written = torch.load(file, weights_only=True)
    assert torch.equal(written["J"][1], matrix)
    assert [written[name] for name in ("n_prompts", "source_layers", "d_model")] == [7, [1], 32]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"J": {1: torch.eye(16)}}, "another model's lens"),
        ({"J": {5: torch.eye(32)}}, "has a layer 5"),
        ({"J": {1: torch.full((32, 32), 1e6).half()}}, "infinity"),
        ({"weights": 1}, "not a jacobian-lens file"),
        ({"J": Path("code")}, "holds code"),
    ],
)
def test_a_wrong_file_is_refused_by_name(llama, tmp_path, content, message):
    torch.save(content, tmp_path / "a.pt")
    with pytest.raises(rk.FileError, match=message):
        llama.lens.jacobian().load(tmp_path / "a.pt")


def test_a_published_lens_is_fetched_by_the_models_name(llama, tmp_path, monkeypatch):
    file = tmp_path / "qwen3.5-4b/jlens/Salesforce-wikitext/Qwen3.5-4B_jacobian_lens_n1000.pt"
    file.parent.mkdir(parents=True)
    torch.save({"J": {1: torch.eye(32)}, "n_prompts": 1000}, file)
    with running(monkeypatch, tmp_path) as hub:
        hub.folders, hub.branches = {"neuronpedia/jacobian-lens": tmp_path}, {"qwen-n1000"}
        with pytest.warns(rk.RikuganWarning, match="can't tell whether these weights are"):
            assert llama.lens.jacobian().fetch("Qwen/Qwen3.5-4B").n_prompts == 1000
    assert published.published_for("gpt2").file == "gpt2-small/jlens/Salesforce-wikitext/gpt2_jacobian_lens.pt"
    unplug(monkeypatch)
    with pytest.raises(rk.FileError, match="can't be reached"):
        locations.download("google/gemma-2-2b")


def test_a_tuned_lens_folder_reads_each_blocks_input(tmp_path):
    p = rk.load(tiny.save(tmp_path / "model"))
    config = {"base_model_name_or_path": "someone/model", "d_model": 32, "num_hidden_layers": 3, "bias": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    translators = torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range(3))
    torch.save(translators.state_dict(), tmp_path / "params.pt")
    rec = p.run(IDS)
    found = p.lens.tuned().load(tmp_path).logits(rec)
    for block in (1, 2):
        stream = rec[f"blocks.{block}.hook_resid_pre"]
        close(found[block - 1], p.model.lm_head(p.model.model.norm(stream + translators[block](stream))).detach())
    close(found[2], rec.logits())


@pytest.mark.slow
def test_a_tuned_lens_beats_the_logit_lens_on_unseen_text_at_every_layer_but_the_last(gpt2):
    rows = [json.loads(line) for line in (ROOT / "scripts" / "lens-prompts.jsonl").read_text().splitlines()]
    texts = [" ".join(row["text"].split()[:24]) for row in rows if "text" in row]
    found = gpt2.lens.tuned().fit(texts[:6]).evaluate(texts[-2:])
    assert (found["kl"][:-1] < found["logit_kl"][:-1]).all()
    assert [found["kl"][-1], found["logit_kl"][-1]] == pytest.approx([0, 0], abs=1e-5)
    assert all(weight.grad is None for weight in gpt2.model.parameters())
    assert len(found.plot().axes[0].lines) == 2
