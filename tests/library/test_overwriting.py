"""Nothing is overwritten by accident, and a file has one writer at a time."""

import subprocess
import sys
import threading

import pytest
import torch
from support import tiny

import rikugan as rk

TEXTS = ["a bad cab dabbed a babe and a bee bade a dab", "a bee bade a cab and a babe dabbed a bad dab"]
SITE = "blocks.1.hook_resid_post"
NOTES = "Nobody else has these notes.\n"


def dictionary(p, seed=0, **options):
    rows = torch.randn(64, p.shape.d_model, generator=torch.Generator().manual_seed(0))
    return p.sae.topk(SITE, 16, 2).fit(rows, tokens=320, batch=16, seed=seed, **options)


@pytest.fixture(scope="module")
def saves():
    p = rk.Prober(tiny.llama(), tiny.tokenizer())
    rec, lens = p.run("a b"), p.lens.jacobian([1]).fit(TEXTS[:1])
    return {
        "recording": rec.save,
        "replay": rec.to_html,
        "table": p.lens.logit().run("a b").to_csv,
        "lens": lens.save,
        "their lens": lens.export,
        "plan": rk.PrunePlan([1]).save,
        "dictionary": dictionary(p).save,
    }


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


pytestmark = pytest.mark.filterwarnings("ignore::rikugan.RikuganWarning")


@pytest.mark.slow
def test_a_save_replaces_only_a_file_of_its_own_kind(saves, tmp_path):
    for name, save in saves.items():
        (tmp_path / name).touch()  # as tempfile makes one
        save(tmp_path / name)
        save(tmp_path / name)
    (tmp_path / "notes").write_text(NOTES)
    (tmp_path / "page").write_text("<!doctype html><title>Mine</title>")
    (tmp_path / "pairs").write_text("clean,corrupt,answer\r\na,b,3\r\n", "utf-8-sig")
    (tmp_path / "glossary").write_text("token,meaning\r\na,an article\r\n", "utf-8-sig")
    torch.save({"weight": torch.ones(1)}, tmp_path / "weights")
    before = contents(tmp_path)
    assert len(before) == len(saves) + 5
    for name, save in saves.items():
        for file in (file for file in before if file.name != name):
            with pytest.raises(rk.FileError, match="is not a Rikugan"):
                save(file)
    assert contents(tmp_path) == before


def test_a_truncated_file_can_be_saved_again_and_so_can_another_methods_table(llama, saves, tmp_path):
    saves["recording"](file := tmp_path / "a")
    file.write_bytes(file.read_bytes()[:300])
    saves["recording"](file)
    assert rk.Recording.load(file).text.endswith("a b")
    saves["table"](table := tmp_path / "table")
    llama.collect(["a b"], [SITE]).to_csv(table)
    assert table.read_text("utf-8-sig").startswith("token,d_model")


def test_an_index_leaves_a_users_dictionary_of_its_name_alone(llama, tmp_path):
    dictionary(llama, seed=1).save(tmp_path / "dictionary.sae")
    before = (tmp_path / "dictionary.sae").read_bytes()
    with pytest.raises(rk.FileError, match="another dictionary"):
        llama.index(dictionary(llama), TEXTS, tmp_path)
    assert (tmp_path / "dictionary.sae").read_bytes() == before
    (tmp_path / "index.safetensors").write_text(NOTES)
    with pytest.raises(rk.FileError, match="not a Rikugan index"):
        llama.index(SITE, TEXTS, tmp_path, rebuild=True)


COMMANDS = {
    "run": ("run model a --out notes.txt", "notes.txt"),
    "patch": ("patch model pairs.csv --layers 0 --out out", "out/cells.csv"),
    "merge": ("lens merge model a.lens --out out.pt", "out.pt"),
    "profile": ("sae profile model a.sae book.txt --out out", "out/result.safetensors"),
    "convert": ("sae convert model a.sae --out out.sae", "out.sae"),
    "export": ("sae convert model a.sae --out out", "out/README.md"),
    "site": ("site out a.rikugan", "out/replays/a.json"),
}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_refuses_before_its_work_unless_told_to_replace(name, rikugan, saves, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for kind, file in (("lens", "a.lens"), ("dictionary", "a.sae"), ("recording", "a.rikugan")):
        saves[kind](file)
    (tmp_path / "pairs.csv").write_text("clean,corrupt,answer,wrong\na b,b b,a,b\n")
    (tmp_path / "book.txt").write_text(TEXTS[0])
    line, mine = COMMANDS[name][0].split(), tmp_path / COMMANDS[name][1]
    mine.parent.mkdir(parents=True, exist_ok=True)
    mine.write_text(NOTES)
    before = contents(tmp_path)
    code, _, said = rikugan(*line)  # there is no model yet, so the refusal can't have waited for one
    assert (code, "add --replace" in said, contents(tmp_path)) == (1, True, before)

    tiny.save(tmp_path / "model")
    code, _, said = rikugan(*line, "--replace")
    assert (code, mine.read_bytes() != NOTES.encode()) == (0, True), said
    assert list(tmp_path.rglob(".rikugan-*")) == []
    assert "add --replace" in rikugan(*line)[2]


@pytest.mark.parametrize("line", ["lens fit model", f"sae train model book.txt --site {SITE}"])
def test_a_job_takes_no_other_file_for_its_checkpoint(line, rikugan, tmp_path):
    (notes := tmp_path / "notes.txt").write_text(NOTES)
    code, _, said = rikugan(*line.split(), "--out", notes)
    assert (code, "is not a Rikugan" in said, notes.read_text()) == (1, True, NOTES)


def test_a_second_fit_of_one_checkpoint_is_refused_until_the_first_ends(llama, saves, tmp_path):
    file = tmp_path / "a.lens"
    first = llama.lens.jacobian([1]).fitting(TEXTS, checkpoint=file)
    next(first)
    for second in (lambda: llama.lens.jacobian([1]).fit(TEXTS, checkpoint=file), lambda: saves["lens"](file)):
        with pytest.raises(rk.FileError, match="Another job is writing"):
            second()
    (other := threading.Thread(target=list, args=[first])).start()
    other.join()
    assert llama.lens.jacobian([1]).fit(TEXTS, checkpoint=file).n_prompts == 2
    assert list(tmp_path.iterdir()) == [file]


def test_a_second_training_of_one_checkpoint_is_refused(llama, tmp_path):
    file, refusals = tmp_path / "a.sae", []

    def meanwhile(_):
        with pytest.raises(rk.FileError, match="Another job is writing") as raised:
            dictionary(llama, seed=1, checkpoint=file)
        refusals.append(raised)

    made = dictionary(llama, checkpoint=file, progress=meanwhile)
    assert (bool(refusals), llama.sae.load(file).digest) == (True, made.digest)


def test_another_process_is_refused_and_a_killed_one_holds_nothing(saves, tmp_path):
    holding = "import sys, rikugan.core.files as f\nwith f.reserved(sys.argv[1]): print(flush=True); input()"
    line = [sys.executable, "-c", holding, tmp_path / "a"]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(rk.FileError, match="Another job is writing"):
            saves["plan"](tmp_path / "a")
        holder.kill()
    saves["plan"](tmp_path / "a")
    assert list(tmp_path.iterdir()) == [tmp_path / "a"]
