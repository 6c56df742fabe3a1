"""Scores, search and healing against their definitions; and exports against transformers alone."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import families, tiny
from support.tiny import IDS, close

import rikugan as rk
from benchmarks.measure import SHARED
from rikugan.methods.pruning.measuring import Measured

DATA = Path(__file__).parents[1] / "data"
TEXTS = torch.randint(30, 250, (6, 30), generator=torch.Generator().manual_seed(0)).tolist()
ALONE = """
import json, sys, torch, transformers
found = {}
for folder in sys.argv[2:]:
    model, ids = transformers.AutoModelForCausalLM.from_pretrained(folder), torch.tensor([json.loads(sys.argv[1])])
    transformers.AutoTokenizer.from_pretrained(folder)
    written = [model.generate(ids, max_new_tokens=6, do_sample=False, use_cache=c)[0].tolist() for c in (True, False)]
    found[folder] = [model(ids).logits[0].tolist(), *written]
assert "rikugan" not in sys.modules
print(json.dumps(found))
"""


def perplexity(p, edits, texts=TEXTS):
    losses = [
        torch.nn.functional.cross_entropy(p.run(ids, edits).logits()[:-1], torch.tensor(ids[1:])) for ids in texts
    ]
    return math.exp(sum(losses) / len(losses))


@pytest.mark.skipif(not SHARED.is_dir(), reason="the books are not part of this project")
@pytest.mark.slow
def test_block_influence_and_perplexities_agree_with_the_reference(smollm2):
    reference = json.loads((DATA / "smollm2_pruning.json").read_text())
    books = [
        rk.Corpus(SHARED / "corpus" / f"{name}.txt", 256, 4, bos=False)
        for name in ("pride-and-prejudice", "the-time-machine")
    ]
    scores = smollm2.prune.block_influence(books[0])["score"]
    assert scores.tolist() == pytest.approx(reference["block_influence"], rel=5e-4)
    found = smollm2.prune.evaluate(reference["drop"], books[1]).metadata
    assert [found["original_perplexity"], found["perplexity"]] == pytest.approx(reference["perplexities"], rel=5e-4)
    assert found["original_n_parameters"] - found["n_parameters"] == 6 * 3_540_096
    induction = found["mechanisms"][0]
    assert (induction["best_before"] > 0.8, len(found["samples"])) == (True, 3)
    assert all(int(head.split(".")[0]) in reference["drop"] for kind in found["mechanisms"] for head in kind["removed"])


def test_scores_are_their_definitions(p):
    recs = p.run(TEXTS)
    before, after = (
        torch.stack([rec[f"blocks.{site}"] for rec in recs]) for site in ("1.hook_resid_pre", "2.hook_resid_post")
    )
    angles = torch.cosine_similarity(before[:, -1], after[:, -1], -1).arccos() / math.pi
    close(p.prune.angular_distance(TEXTS, n=2)["score"][1], angles.mean())
    damage = p.prune.damage(TEXTS)
    assert damage["perplexity"].tolist() == pytest.approx([perplexity(p, rk.Edit.skip(n)) for n in range(3)], rel=1e-4)
    found = p.prune.evaluate([1], TEXTS)
    close(torch.stack([found["kl"], found["perplexity"]]), torch.stack([damage["score"][1], damage["perplexity"][1]]))
    assert damage.metadata["corpus_digest"] != p.prune.block_influence(TEXTS[1:]).metadata["corpus_digest"]
    for result in (damage, found):
        result.plot().draw_without_rendering()
    with pytest.raises(rk.ArgumentError, match="measurement behind it"):
        Measured(damage.tensors, damage.axes, damage.labels, damage.metadata | {"n_tokens": 0})


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_5_text"])
def test_the_search_is_greedy(name):
    p, dropped = rk.Prober(*families.build(name)), []
    for _ in range(2):
        losses = {n: perplexity(p, rk.PrunePlan([*dropped, n]).edits, TEXTS[:2]) for n in range(4) if n not in dropped}
        dropped.append(min(losses, key=losses.get))
    rounds = p.prune.search(2, TEXTS[:2]).history[0]["rounds"]
    assert [found["layer"] for found in rounds] == dropped
    assert rounds[1]["perplexity"] == pytest.approx(losses[dropped[1]], rel=1e-4)


def test_healing_is_ridge_regression_on_the_model_as_pruned_so_far():
    p = rk.Prober(*families.build("granite"))
    plan = p.prune.heal([1, 3], TEXTS, ridge=0.1)
    whole, so_far = p.run(TEXTS), p.run(TEXTS, rk.PrunePlan([1, 3], {0: plan.corrections[0]}).edits)
    written = torch.cat([rec["blocks.2.hook_mlp_out"][1:] for rec in so_far]).double()
    error = torch.cat(
        [
            (a["blocks.3.hook_resid_post"] - b["blocks.3.hook_resid_post"])[1:]
            for a, b in zip(whole, so_far, strict=True)
        ]
    )
    first = torch.stack([rec["blocks.2.hook_mlp_out"][0] for rec in so_far]).double()
    gram = written.T @ written
    held = first.T @ first + 0.1 * gram.diag().median() * torch.eye(32)
    expected = torch.linalg.solve(gram + held, written.T @ error.double())
    close(plan.corrections[2], expected.float())
    with pytest.warns(rk.RikuganWarning, match="this very text"):
        assert p.prune.evaluate(plan, TEXTS)["kl"] < p.prune.evaluate([1, 3], TEXTS)["kl"]


def test_healing_keeps_the_attention_sink_that_the_mlp_before_the_cut_writes(gpt2):
    text = "The rain had stopped by noon, and the market was full again before the bell rang."
    with pytest.warns(rk.RikuganWarning, match="too little text.*about 7,680 tokens, and this text has 19"):
        plan = gpt2.prune.heal([3], [text], ridge=0.1)
    cut, healed = (gpt2.run("Once upon", edits)["blocks.2.hook_mlp_out"] for edits in ([], plan.edits))
    assert cut[0].norm() > 20 * cut[1].norm()
    assert (healed[0] - cut[0]).norm() < 0.01 * cut[0].norm()


@pytest.mark.filterwarnings("ignore:The cut of layers")
def test_healing_on_a_short_text_does_no_harm_on_other_text(llama):
    def kl(plan):
        return llama.prune.evaluate(plan, TEXTS[2:], quick=True)["kl"]

    assert kl(llama.prune.heal([1], TEXTS[:2])) <= kl([1]) < kl(llama.prune.heal([1], TEXTS[:2], ridge=0.1))


@pytest.mark.slow
def test_healing_tries_its_ridges_on_the_same_windows_in_any_order(llama):
    texts = torch.randint(30, 250, (60, 30), generator=torch.Generator().manual_seed(1)).tolist()
    plans = [llama.prune.heal([1], texts[start:] + texts[:start]) for start in range(4)]
    assert len({str(plan.history[-1]["ridges"]) for plan in plans}) == 1


@pytest.mark.parametrize(
    ("name", "drop", "reason"),
    [("gemma2", 1, "a norm follows"), ("llama", 0, "no MLP comes before"), ("mixtral", 1, "no single")],
)
def test_a_cut_that_cant_be_healed_says_so(name, drop, reason):
    with pytest.warns(rk.RikuganWarning, match=reason):
        assert not rk.Prober(*families.build(name)).prune.heal([drop], TEXTS).corrections


@pytest.mark.filterwarnings("ignore:The cut of layers")
@pytest.mark.slow
def test_every_familys_export_loads_in_transformers_alone_and_equals_the_preview(tmp_path):
    previews = {}
    for name in families.LANGUAGE:
        p = rk.Prober(*families.build(name))
        before, plan = p.run(IDS).logits(), p.prune.heal([0, 2], TEXTS[:2], ridge=0.1)
        previews[str(p.prune.export(plan, tmp_path / name))] = p.generate(IDS, 6, edits=plan.edits)
        assert torch.equal(p.run(IDS).logits(), before)
    command = [sys.executable, "-c", ALONE, json.dumps(IDS), *previews]
    for folder, (logits, cached, uncached) in json.loads(subprocess.check_output(command)).items():
        close(torch.tensor(logits), previews[folder].logits(range(len(IDS))), 1e-3)
        assert cached == uncached == previews[folder].token_ids, folder


def test_a_model_that_sets_a_layer_up_by_its_number_is_refused(llama, monkeypatch, tmp_path):
    kind = type(llama.model.model.layers[0])
    build = kind.__init__

    def numbered(self, config, layer_idx):
        build(self, config, layer_idx)
        self.self_attn.reach = 4096 << layer_idx

    monkeypatch.setattr(kind, "__init__", numbered)
    with pytest.raises(rk.UnsupportedModelError, match="reach from 16384 to 8192"):
        rk.Prober(tiny.llama()).prune.export([1], tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_an_export_is_the_same_each_time_and_never_overwrites_or_leaves_half(tmp_path, monkeypatch):
    p = rk.load(source := tiny.save(tmp_path / "source"))
    plan = p.prune.heal([1], TEXTS, ridge=0.1)
    first, second = ({f.name: f.read_bytes() for f in p.prune.export(plan, tmp_path / name).iterdir()} for name in "ab")
    assert first == second
    assert len({file.stat().st_mode for file in (tmp_path / "a").iterdir()}) == 1
    assert str(tmp_path).encode() not in first["README.md"] + first["provenance.json"]
    assert rk.PrunePlan.load(tmp_path / "a" / "rikugan.plan").edits == plan.edits
    for target, message in (
        (source, "own folder"),
        (source / "inside", "own folder"),
        (tmp_path / "a", "exists already"),
    ):
        with pytest.raises(rk.FileError, match=message):
            p.prune.export(plan, target)

    def full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_text", full)
    with pytest.raises(rk.FileError, match="No space left"):
        p.prune.export(plan, tmp_path / "c")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a", "b", "source"]


def test_an_evaluation_knows_shared_text_and_serves_only_its_own_plan(llama, tmp_path):
    healed = llama.prune.heal([1], TEXTS[1:4], ridge=0.1)
    for texts in (TEXTS[1:2], TEXTS[3:], TEXTS):
        with pytest.warns(rk.RikuganWarning, match="made on this very text"):
            assert not llama.prune.evaluate(healed, texts, quick=True).metadata["held_out"]
    found = llama.prune.evaluate(healed, TEXTS[4:], quick=True)
    assert found.metadata["held_out"]
    for p, plan in ((llama, [1]), (llama, llama.prune.heal([1], TEXTS[:1])), (rk.Prober(tiny.llama(seed=1)), [1])):
        with pytest.raises(rk.ArgumentError, match="the model card would be wrong"):
            p.prune.export(plan, tmp_path / "out", evaluation=found)


def test_format_1_opens_and_refuses_another_model(llama):
    plan = rk.PrunePlan.load(DATA / "format-1.plan")
    close(plan.corrections[0][0, :3], torch.tensor([-0.1755, -0.3485, -0.3264]))
    close(llama.prune.build(plan)(torch.tensor([tiny.IDS])).logits[0], llama.run(tiny.IDS, plan.edits).logits())
    with pytest.raises(rk.ArgumentError, match="This plan was fitted on"):
        rk.Prober(tiny.llama(seed=1)).prune.build(plan)


@pytest.mark.parametrize(
    ("drop", "message"), [([0, 1, 2], "Keep at least one"), ([3], "no layer 3"), ([1, 1], "twice")]
)
def test_a_bad_plan_is_named(llama, drop, message):
    with pytest.raises(rk.ArgumentError, match=message):
        llama.prune.evaluate(drop, TEXTS)


def test_the_command_scores_prunes_and_exports(rikugan, tmp_path):
    folder, book = tiny.save(tmp_path / "model"), tmp_path / "book.txt"
    book.write_text("the quick brown fox jumps over a lazy dog " * 20)
    scores = json.loads(rikugan("prune", folder, "--corpus", book, "--json")[1])
    code, out, _ = rikugan("prune", folder, "--corpus", book, "--remove", 1, "--out", tmp_path / "out")
    best = scores["perplexity"].index(min(scores["perplexity"]))
    assert (code, out.startswith(f"Without layers [{best}]"), "sampled from the model itself" in out) == (0, True, True)
    assert rk.load(tmp_path / "out").shape.n_layers == 2
    assert "perplexity is" in (tmp_path / "out" / "README.md").read_text()
