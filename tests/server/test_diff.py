import base64
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from support import adapters, planted, tiny
from support.serving import complaint, serving, socket_to

import rikugan as rk

pytestmark = pytest.mark.filterwarnings("ignore::rikugan.RikuganWarning")

BOOK = {"source": "file:book.txt", "window": 32, "windows": 12}
CUED = [planted.text(6, seed) + "q" for seed in range(8)]
KEEP = {"corpus": {"source": "built-in", "window": 32, "windows": 12}, "keep": ["cab j", "dog j"]}


@contextmanager
def both(folder):
    """A server that holds "base" and "tuned"."""
    with serving(rk.load(folder / "base"), folders=(folder,)) as http:
        http.post("/models/tuned/load?keep=true").raise_for_status()
        with socket_to(http) as client:

            def ask(task, **more):
                return client.perform(**{"type": "diff", "task": task, "model": "tuned", "base": "base"} | more)

            yield SimpleNamespace(http=http, client=client, ask=ask)


@pytest.fixture
def served(tmp_path):
    planted.save(tmp_path)
    with both(tmp_path) as found:
        yield found


def log_probs(folder, ids):
    """By transformers alone."""
    with torch.no_grad():
        return transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([ids])).logits[0].log_softmax(-1)


def held(http):
    return {entry["model"]["id"].rpartition("/")[2]: entry for entry in http.get("/status").json()["held"]}


def script_of(http, folder, monkeypatch, **body):
    monkeypatch.chdir(folder)
    answer = http.post("/export/python", json={"steps": [], **body})
    assert answer.headers["Rikugan-Notes"] == "[]"
    exec(answer.text, names := {})
    return names


def test_a_scan_and_a_prompt_have_the_plain_models_numbers_and_are_read_without_them(served, tmp_path, monkeypatch):
    http, ask = served.http, served.ask
    found = ask("scan", id="s", corpus=BOOK)["result"]
    assert [found[side]["handle"] for side in ("base", "tuned")] == [x["handle"] for x in held(http).values()]
    first, second = found["scan"]["triggers"][:2]
    assert {first["token"], second["token"]} == set(planted.HABITS)
    contexts = http.get("/diff/s/contexts", params={"token": first["id"]}).json()
    assert len(contexts) == 16
    assert [x["kl"] for x in contexts] == sorted((x["kl"] for x in contexts), reverse=True)
    ids = contexts[0]["ids"]
    compared = ask("at", id="a", prompts=[ids])["result"]["compared"]
    reply = ask("reply", id="r", prompts=[ids], max_tokens=3)["result"]["reply"]
    assert reply["tokens"][0] == reply["chances"][0]["token"] == planted.HABITS[first["token"]]
    for task in ("weights", "activations"):
        assert ask(task, id=task, corpus=BOOK)["result"]["data"]["description"]["quantities"]

    for name in ("base", "tuned"):
        http.post(f"/models/{name}/unload").raise_for_status()
    window = http.get("/diff/s/windows").json()[contexts[0]["window"]]
    base, tuned = (log_probs(tmp_path / name, window["ids"]) for name in ("base", "tuned"))
    expected = (tuned.exp() * (tuned - base)).sum(-1)
    tiny.close(torch.tensor(window["kl"]), expected)
    tiny.close(torch.tensor(np.frombuffer(base64.b64decode(compared["kl"]["data"]), "<f4")), expected[: len(ids)])
    assert [x["id"] for x in window["base"]] == base.argmax(-1).tolist()
    assert compared["tuned"][0]["prob"] == pytest.approx(float(tuned[len(ids) - 1].max().exp()), rel=1e-4)
    assert "no page 1" in http.get("/diff/s/windows?page=1").json()["detail"]
    assert "no scan" in http.get("/diff/a/windows").json()["detail"]

    names = script_of(http, tmp_path, monkeypatch, diffs=["s", "a", "r", "weights", "activations"])
    tiny.close(names["scan1"]["kl"][contexts[0]["window"], : len(expected)], expected)
    assert names["reply1"].continuation == reply["text"]


def test_a_repair_outlives_its_server_and_its_trial_export_and_script_agree(tmp_path, monkeypatch):
    planted.save(tmp_path)
    with both(tmp_path) as first:
        report = first.ask("undo", id="fix", prompts=CUED, **KEEP)["result"]["report"]
    case = report["cases"][0]
    assert (case["held_out"], case["token"]) == (True, "z")
    assert case["repaired"] < case["tuned"] / 2

    with both(tmp_path) as again:
        http = again.http
        trial = again.ask("hold", repair="fix")["result"]["held"]
        entry = held(http)["tuned + repair fix"]
        assert (entry["handle"], entry["derived"]["repair"]) == (trial["handle"], "fix")
        assert 0 < entry["size_bytes"] < held(http)["tuned"]["size_bytes"] / 2
        run = {"type": "run", "id": "run", "prompt": case["prompt"].removeprefix("<s> ")}
        http.post("/inference/run", json=run).raise_for_status()
        (tmp_path / "run").write_bytes(http.get("/export/recording?recording=run").content)
        written = again.ask("export", repair="fix", folder="mended")["result"]["exported"]
        assert (
            "adapter_config.json"
            in again.ask("export", repair="fix", folder="lora", adapter=True)["result"]["exported"]["files"]
        )
        assert "nowhere else" in complaint(again.ask("export", repair="fix", folder="../outside"))
        assert "exists already" in complaint(again.ask("export", repair="fix", folder="mended"))
        step = {"model": trial["name"], "revision": None, "dtype": "float32", "job": run}
        names = script_of(http, tmp_path, monkeypatch, steps=[step], diffs=["fix"])

        http.post("/models/tuned/unload").raise_for_status()
        assert list(held(http)) == ["base"]
        assert "isn't loaded" in complaint(again.client.perform(type="load", name=trial["name"]))
        http.post("/models/tuned/load?keep=true").raise_for_status()
        assert again.client.perform(type="load", name=trial["name"])["result"]["held"] == trial

    ids = list(rk.Recording.load(tmp_path / "run").token_ids)
    expected = log_probs(written["folder"], ids)[-1]
    assert float(expected[tiny.tokenizer().vocab["z"]].exp()) == pytest.approx(case["repaired"], rel=1e-3)
    tiny.close(names["rec1"].logits()[-1].log_softmax(-1), expected)
    tiny.close(
        rk.load(tmp_path / "mended").attach(rk.Recording.load(tmp_path / "run")).logits(), names["rec1"].logits()
    )
    assert names["fix1"].report.model_dump() == report


def test_edits_at_one_token_are_baked_in_at_all_and_a_fact_is_corrected(served, tmp_path, monkeypatch):
    edit = {"site": "blocks.1.mlp.hook_post", "op": "zero", "neurons": [3, 5], "positions": [2]}
    served.http.post("/inference/run", json={"id": "run", "prompt": "cab q", "edits": [edit]}).raise_for_status()
    keep = [[{"role": "user", "content": "a b"}], str(tmp_path / "book.txt")]
    report = served.ask("bake", id="fix", recording="run", prompts=["cab q"], **KEEP | {"keep": keep})["result"][
        "report"
    ]
    corpus, wide = rk.Corpus(rk.sample_text(), 32, 1), rk.Edit.zero(edit["site"], neurons=edit["neurons"])
    (over_its_reply,) = rk.load(tmp_path / "tuned").repair.bake(wide, [corpus, keep[0]]).report.neighbours
    assert report["neighbours"][0]["kl"] == pytest.approx(over_its_reply.kl, rel=1e-3)
    assert report["neighbours"][1]["prompt"].endswith("book.txt")
    assert [x["widened"] for x in report["baked"]] == [True]
    folder = served.ask("export", repair="fix", folder="baked")["result"]["exported"]["folder"]
    matrix = transformers.AutoModelForCausalLM.from_pretrained(folder).model.layers[1].mlp.down_proj.weight
    assert (matrix.abs().amax(0) < 1e-6).nonzero()[:, 0].tolist() == [3, 5]
    assert script_of(served.http, tmp_path, monkeypatch, diffs=["fix"])["fix1"].report.model_dump() == report

    (case,) = served.ask("correct", prompts=["the cat s"], answer="k", **KEEP)["result"]["report"]["cases"]
    assert case["repaired"] > 5 * case["tuned"]


def test_an_adapter_is_set_against_a_base_that_shares_its_weights(tmp_path, monkeypatch):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.save(tmp_path / "base"))
    adapters.adapted(model=model).save_pretrained(tmp_path / "lora")
    with serving(rk.load(tmp_path / "lora"), folders=(tmp_path,)) as http, socket_to(http) as client:
        base = client.perform(type="diff", task="hold")["result"]["held"]
        entries = held(http)
        assert (entries["lora"]["adapter"], entries["lora without its adapter"]["size_bytes"]) == (True, 0)
        assert http.get("/status").json()["model"]["fingerprint"] == entries["lora"]["handle"]
        found = client.perform(type="diff", id="a", task="at", base=base["handle"], prompts=[tiny.IDS])["result"]
        names = script_of(http, tmp_path, monkeypatch, diffs=["a"])
    prob = float(log_probs(tmp_path / "base", tiny.IDS)[-1].max().exp())
    assert found["compared"]["base"][0]["prob"] == pytest.approx(prob, rel=1e-4)
    assert float(names["at1"]["kl"][-1]) == pytest.approx(found["compared"]["last_kl"], rel=1e-4)


def test_what_cannot_be_compared_is_refused_and_a_typed_text_is_never_a_file(served, tmp_path):
    tiny.save(tmp_path / "shallow", tiny.llama(num_hidden_layers=2))
    served.http.post("/models/shallow/load?keep=true").raise_for_status()
    for task, change, said in (
        ("scan", {"base": "shallow"}, "they have 2 and 3 layers"),
        ("scan", {"base": "0123456789abcdef"}, "is not loaded"),
        ("scan", {"base": None}, "needs a base model"),
        ("scan", {"corpus": {"source": "file:../book.txt"}}, "no text file"),
        ("at", {"prompts": [[5] * 300]}, "256"),
        ("at", {}, "takes one prompt"),
        ("hold", {}, "has no adapter"),
        ("export", {"repair": "nothing", "folder": "a"}, "knows of no job"),
    ):
        assert said in complaint(served.ask(task, **change))
    name = str(tmp_path / "book.txt")
    served.ask("scan", id="s", text=name, corpus={"window": 256})
    assert "".join(served.http.get("/diff/s/windows").json()[0]["tokens"]).endswith("book.txt")


def test_a_job_ends_with_either_model_and_a_changed_model_gives_no_result(llama, http, tmp_path):
    tiny.save(tmp_path / "other", tiny.llama(seed=1))
    own, other = llama.shape.fingerprint, http.post("/models/other/load?keep=true").json()["fingerprint"]
    running, go_on = threading.Event(), threading.Event()

    def hold(*_):
        running.set()
        go_on.wait(60)

    hook = llama.model.register_forward_pre_hook(hold)
    asked = {"type": "diff", "task": "scan", "model": own, "base": other}
    with socket_to(http) as client:
        client.start(**asked)
        assert running.wait(60)
        http.post("/jobs", json=asked | {"id": "waiting"}).raise_for_status()
        threading.Thread(target=http.post, args=["/models/other/unload"]).start()
        while http.get("/jobs/waiting").json()["state"] != "cancelled":
            pass
        go_on.set()
        assert client.ending()["state"] == "cancelled"

        hook.remove()
        with torch.no_grad():
            llama.model.model.norm.weight.mul_(2)
        assert "is not loaded" in complaint(client.perform(**asked | {"base": own}))
