"""Distillation and the cost on pairs, against transformers alone."""

import json
import threading
import warnings

import pytest
import torch
import transformers
from support import families, tiny

import rikugan as rk
from rikugan.methods.pruning.distilling import merging

TEXTS = torch.randint(30, 60, (48, 16), generator=torch.Generator().manual_seed(0)).tolist()
TAUGHT, UNSEEN, BUDGET = TEXTS[:40], torch.tensor(TEXTS[40:]), 384
PAIRS = [
    rk.Pair("a bad cab", "a dab", " a", " b"),
    rk.Pair("a", "b", " bad", " cab"),
    rk.Pair("b a", "a b", " c", " a"),
]


@torch.no_grad()
def kl(whole, other):
    wanted, found = (model(UNSEEN).logits[:, :-1].float().log_softmax(-1) for model in (whole, other))
    return float((wanted.exp() * (wanted - found)).sum(-1).mean())


@pytest.fixture(scope="module")
def taught():
    p = rk.Prober(tiny.llama(), tiny.tokenizer())
    before, plan = {name: x.clone() for name, x in p.model.state_dict().items()}, p.prune.heal([1], TAUGHT[:4], ridge=1)
    small = p.prune.distill(plan, TAUGHT, BUDGET + 15)
    assert all(torch.equal(x, before[name]) for name, x in p.model.state_dict().items())
    assert all(x.grad is None for x in p.model.parameters())
    return p, plan, small


def test_the_export_is_closer_to_the_whole_model_and_its_card_is_true(taught, tmp_path):
    p, plan, small = taught
    found = p.prune.evaluate(small, UNSEEN.tolist(), quick=True)
    folder = small.export(tmp_path / "small", evaluation=found)
    alone = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert found.metadata["kl"] == pytest.approx(kl(p.model, alone), rel=1e-3)
    assert kl(p.model, small.prober().model) == pytest.approx(kl(p.model, alone), rel=1e-3)
    assert kl(p.model, alone) < 0.9 * kl(p.model, p.prune.build(plan))
    assert (small.record["n_tokens"], small.curve.labels["step"][-1]) == (BUDGET, "336")
    card = (folder / "README.md").read_text()
    assert f"on {small.record['trained_tokens']} tokens of a list of 40 texts" in card
    assert "without the training" in card
    assert [step["step"] for step in rk.PrunePlan.load(folder / "rikugan.plan").history] == ["heal"]
    with pytest.raises(rk.ArgumentError, match="distilled differently"):
        p.prune.export(plan, tmp_path / "other", evaluation=found)
    with pytest.warns(rk.RikuganWarning, match="this very text"):
        p.prune.evaluate(small, TAUGHT[20:21], quick=True)
    small.curve.plot().draw_without_rendering()


def test_text_that_was_read_is_not_held_out_when_it_is_cut_into_other_windows(taught):
    p, book = taught[0], [token for text in TEXTS for token in text]

    def is_held_out(plan, tokens):
        with warnings.catch_warnings(action="ignore", category=rk.RikuganWarning):
            return p.prune.evaluate(plan, rk.Corpus([tokens], 25), quick=True).metadata["held_out"]

    for plan in (p.prune.distill([1], rk.Corpus([book], 12), 96), p.prune.search(1, rk.Corpus([book], 48, 2))):
        assert (is_held_out(plan, book[5:55]), is_held_out(plan, book[96:146])) == (False, True)


def test_a_cancelled_run_goes_on_to_the_same_weights(taught, tmp_path):
    (p, plan, small), stop, seen = taught, threading.Event(), []

    def report(progress):
        seen.extend([progress.done] if progress.partial else [])
        if progress.done == 192:
            assert progress.partial()["kl"].tolist() == small.curve["kl"][:4].tolist()
            stop.set()

    with pytest.raises(rk.CancelledError):
        p.prune.distill(plan, TAUGHT, BUDGET, checkpoint=tmp_path / "run", progress=report, cancel=stop)
    seen.clear()
    again = p.prune.distill(plan, TAUGHT, BUDGET, checkpoint=tmp_path / "run", progress=report)
    assert (seen[0], again._trained.digest()) == (192, small._trained.digest())
    with pytest.raises(rk.ArgumentError, match="differs in its plan"):
        p.prune.distill([1], TAUGHT, BUDGET, checkpoint=tmp_path / "run")


def test_it_is_evaluated_unmerged_where_its_matrices_dont_fit(taught, monkeypatch):
    p, _, small = taught

    def refuse(*_):
        raise rk.MemoryBudgetError("No room.")

    expected = kl(p.model, p.prune.build(small))
    monkeypatch.setattr(merging, "require_memory", refuse)
    assert p.prune.evaluate(small, UNSEEN.tolist(), quick=True).metadata["kl"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("name", "drop", "dtype"), [("gpt2", [0], torch.float32), ("llama", [3], torch.bfloat16)])
def test_other_models_and_cuts_gain_too_and_a_changed_model_is_refused(name, drop, dtype, tmp_path):
    model, tokenizer = families.build(name)
    p = rk.Prober(model.to(dtype), tokenizer)
    with pytest.warns(rk.RikuganWarning, match="gives only"):
        small = p.prune.distill(drop, [ids[: 16 - n % 5] for n, ids in enumerate(TAUGHT[:16])])
    assert kl(model, small.prober().model) < kl(model, p.prune.build(drop))
    model.get_input_embeddings().weight.data[5] += 1
    for stale in (small.prober, lambda: small.export(tmp_path / "small"), lambda: p.prune.evaluate(small, TEXTS)):
        with pytest.raises(rk.OtherModelError):
            stale()


def test_mistakes_are_named(taught):
    p, plan, small = taught
    for arguments, said in (
        (([], TAUGHT), "removes no layer"),
        ((plan, TAUGHT, 20), "two different windows"),
        ((plan, TAUGHT[:1] * 9), "two different windows"),
        ((small, TAUGHT), "Give its `plan`"),
    ):
        with pytest.raises(rk.ArgumentError, match=said):
            p.prune.distill(*arguments)


@torch.no_grad()
def log_prob(p, model, prompt, answer):
    ids, more = list(p.run(prompt).recipe.token_ids), p.processor.encode(answer, add_special_tokens=False)
    rows = model(torch.tensor([ids + more])).logits[0, len(ids) - 1 : -1].log_softmax(-1)
    return float(rows[range(len(more)), more].sum())


def test_pairs_are_scored_on_both_models_with_a_paired_interval(taught):
    p, _, small = taught
    found = p.prune.evaluate_pairs(small, PAIRS)
    for name, model in (("original_score", p.model), ("score", p.prune.build(small))):
        expected = [log_prob(p, model, x.clean, x.answer) - log_prob(p, model, x.clean, x.wrong) for x in PAIRS]
        assert found[name].tolist() == pytest.approx(expected, abs=1e-3)
        assert found.metadata[name.replace("score", "n_right")] == sum(x > 0 for x in expected)
    change = found["score"] - found["original_score"]
    margins = [float(found["change_high"] - change.mean()), float(change.mean() - found["change_low"])]
    assert min(margins) == pytest.approx(4.303 * float(change.std()) / 3**0.5, rel=1e-3)
    diverged = p.prune.evaluate_pairs([1], PAIRS, rk.KL())
    assert diverged["original_score"].abs().max() < 1e-6 < diverged["score"].min()
    found.plot().draw_without_rendering()


def test_the_command_distils_scores_pairs_and_exports(rikugan, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "book.txt").write_text(" ".join(f"{n:b}".replace("0", "a").replace("1", "b") for n in range(99)))
    (tmp_path / "pairs.csv").write_text('clean,answer,wrong\na bad cab," a"," b"\nb a," c"," a"\n')
    command = ["prune", tiny.save(tmp_path / "tiny", tiny.llama()), "--drop", "1", "--no-heal", "--corpus", "book.txt"]
    command += ["--window", "16", "--skip", "1", "--distill", "96", "--checkpoint", "run", "--pairs", "pairs.csv"]
    code, out, err = rikugan(*command, "--json", "--out", "small")
    found, pairs = json.loads(out), rk.read_pairs("pairs.csv", paired=False)
    assert (code, found["held_out"], found["distilled"]["n_tokens"]) == (0, True, 96), err
    exported = rk.load("small", device="cpu").prune.evaluate_pairs([], pairs)
    assert found["pairs"]["pruned"]["mean"] == pytest.approx(float(exported["score_mean"]), abs=1e-3)
    assert f"{found['pairs']['change']['low']:.3f} to" in rikugan(*command)[1]


def test_no_file_of_an_export_has_the_path_of_a_folder_that_has_since_moved(tmp_path):
    p = rk.load(folder := tiny.save(tmp_path / "checkpoint-500"))
    folder.rename(tmp_path / "moved")
    for written in (
        p.prune.export(p.prune.search(1, TEXTS[:1]), tmp_path / "a"),
        p.repair.bake(rk.Edit.skip(1), TEXTS[:1]).export(tmp_path / "b"),
    ):
        assert "# checkpoint" in (written / "README.md").read_text()
        assert [file.name for file in written.iterdir() if str(tmp_path).encode() in file.read_bytes()] == []
