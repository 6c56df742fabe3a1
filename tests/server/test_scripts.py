"""For each action of the page, the exported script gives the server's numbers."""

import json

import pytest
import torch
from support import families, tiny
from support.serving import serving, socket_to

import rikugan as rk

pytestmark = pytest.mark.filterwarnings("ignore::rikugan.RikuganWarning")

TEXT = "a bad cab had a dab of jam, and a bee fed a cub. " * 12
BOOK = {"source": "file:book.txt", "window": 16, "windows": 4}
HELLO = [{"role": "user", "content": "a cab"}]
HEAD = rk.Edit.zero("blocks.1.attn.hook_z", heads=[1]).to_dict()
SKIP = rk.Edit.skip(1).to_dict()


class Tab:
    """Asks the server for things, and logs them as the page does."""

    def __init__(self, http, client, folder):
        self.http, self.client, self.folder = http, client, folder
        self.steps, self.tasks = [], []

    def do(self, log=None, **job):
        model = self.http.get("/status").json()["model"]
        told = self.client.perform(**job)
        assert told.get("state") == "complete", told
        (self.steps if log is None else log).append(
            {"model": model["id"], "revision": None, "dtype": model["dtype"], "job": job}
        )
        return told["result"]

    def ablated(self, recording, edit, mode):
        asked = {"recording": recording, "edit": edit, "mode": mode}
        return [spec | {"made_by": asked} for spec in self.http.post("/probe/ablation", json=asked).json()]

    def export(self, **more):
        response = self.http.post("/export/python", json={"steps": self.steps, "tasks": self.tasks, **more})
        assert response.is_success, response.text
        exec(response.text, made := {})
        return response, made

    def served(self, key):
        (file := self.folder / f"{key}.rikugan").write_bytes(
            self.http.get(f"/export/recording?recording={key}").content
        )
        return rk.Recording.load(file)

    def assert_repeats(self, made, first=1):
        for number, step in enumerate(self.steps, first):
            ours, theirs = made[f"rec{number}"], self.served(step["job"]["id"])
            assert (step["job"], ours.token_ids, len(ours.edits)) == (step["job"], theirs.token_ids, len(theirs.edits))
            tiny.same_everywhere(made["p"].attach(theirs), ours, 1e-5)


@pytest.fixture
def tab_on(tmp_path, monkeypatch, request):
    def opened(folder):
        monkeypatch.chdir(tmp_path)
        (tmp_path / "book.txt").write_text(TEXT)
        server = serving(rk.load(folder), folders=(tmp_path,))
        socket = socket_to(http := server.__enter__())
        request.addfinalizer(lambda: (socket.__exit__(None, None, None), server.__exit__(None, None, None)))
        return Tab(http, socket.__enter__(), tmp_path)

    return opened


@pytest.fixture
def tab(tab_on, tmp_path):
    return tab_on(tiny.save(tmp_path / "tiny", tiny.llama(num_hidden_layers=3)))


@pytest.mark.slow
def test_every_way_to_make_a_recording_repeats(tab):
    index = tab.do([], type="index", site="blocks.1.mlp.hook_post", corpus=BOOK)["id"]
    tab.do([], type="fit", prompts=1)
    moved = rk.Edit.add("blocks.0.hook_resid_post", torch.randn(3, tiny.llama().config.hidden_size), [1, 2, 3])
    unit = {"site": "", "op": "indexed", "positions": None, "params": {"index": index, "unit": 3, "clamp": 2.0}}
    tab.do(type="run", id="run", prompt="a bad cab", edits=[moved.to_dict(), HEAD])
    tab.do(type="generate", id="sampled", prompt="a", max_tokens=4, temperature=1.5, seed=3, edits=[unit])
    tab.do(type="run", id="healed", prompt="a cab", plan={"drop": [1], "heal": BOOK}, edits=[HEAD])
    tab.do(type="rerun", id="kept", recording="run", keep=1, edits=[SKIP])
    tab.do(type="rerun", id="bare", recording="run", keep=0)
    tab.do(type="branch", id="branch", recording="sampled", at=3, max_tokens=3, edits=[HEAD])
    means, samples = tab.ablated("bare", SKIP, "mean"), tab.ablated("bare", HEAD, "resample")
    tab.do(type="rerun", id="mean", recording="bare", edits=means)
    tab.do(type="run", id="carried", prompt="a bee fed", edits=means)
    tab.do(type="rerun", id="resample", recording="bare", edits=samples)
    tab.do(type="rerun", id="one", recording="bare", edits=tab.ablated("bare", HEAD | {"positions": [2]}, "resample"))
    cut = [x | {"positions": [2, 3], "tensors": {"value": x["tensors"]["value"][2:4]}} for x in samples]
    tab.do(type="branch", id="cut", recording="bare", at=3, max_tokens=2, edits=cut)
    tab.do(type="chat", id="chat", messages=HELLO, max_tokens=3, plan={"drop": [2]})
    tab.do(type="chat", id="turn", messages=HELLO, max_tokens=3, after="chat", temperature=1.0, seed=5)
    thought = {"type": "rethink", "recording": "turn", "position": 4, "word": "a"}
    tab.do(**thought, id="steer", lens="jacobian", action="steer", strength=2.0)
    tab.do(**thought, id="ablate", lens="logit", action="ablate", max_tokens=2)
    tab.do(**thought, id="swap", lens="logit", action="swap", to="b")
    tab.do(type="steer_unit", id="unit", recording="turn", index=index, unit=3, strength=5.0)
    tab.do(type="control", id="control", original="turn", recording="steer", seed=2)

    response, made = tab.export()
    tab.assert_repeats(made)
    assert response.text.count("torch.tensor(") == 1, "means and samples are made by calls, and not printed"
    assert response.text.count("p.prune.heal(") == 1


@pytest.mark.slow
def test_pruning_an_index_and_a_fit_repeat(tab, tmp_path):
    def prune(task, **more):
        return tab.do(tab.tasks, type="prune", task=task, corpus=BOOK | {"skip": 4}, **more)

    healed = {"drop": [1], "heal": {"source": "sampled", "window": 8, "windows": 2, "skip": 7}}
    scores = [prune("block_influence"), prune("angular_distance"), prune("damage", plan={"drop": [0]})]
    found, measured = prune("search", count=1)["found"], prune("measure", plan=healed)["quality"]
    prune("export", plan=healed, folder="small", acts=[{"actor": "a", "input": "b", "action": "c"}])
    (tmp_path / "small").rename(tmp_path / "served")
    built = tab.do(tab.tasks, type="index", id="i", site="blocks.0.mlp.hook_post", corpus=BOOK)
    tab.do(tab.tasks, type="fit", prompts=1)

    _, made = tab.export()
    for number, told in enumerate(scores, 1):
        expected = [float("nan") if score is None else score for score in told["scores"]["score"]]
        assert made[f"pruned{number}"]["score"].tolist() == pytest.approx(expected, abs=1e-6, nan_ok=True)
    assert list(made["pruned4"].drop) == [each["layer"] for each in found["rounds"]]
    assert made["pruned5"].metadata["kl"] == pytest.approx(measured["kl"], abs=1e-6)
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("small", "served")}) == 1
    card = tab.http.get(f"/indexes/{built['id']}/units/2").json()
    assert (made["built1"].folder.name, made["built1"].unit(2).maximum) == ("index-i", pytest.approx(card["maximum"]))
    torch.testing.assert_close(made["fitted1"].matrices, made["p"].lens.jacobian().load(download=False).matrices)


def test_an_edit_of_a_classifiers_opening_image_repeats(tab_on, tmp_path):
    for part in families.build("vit"):
        part.save_pretrained(tmp_path / "vit")
    tab = tab_on(tmp_path / "vit")
    opening = tab.http.get("/status").json()["opening"]
    tab.do(type="rerun", id="zero", recording=opening, edits=[HEAD])
    tab.do(type="rerun", id="mean", recording=opening, edits=tab.ablated(opening, HEAD, "mean"))
    tab.assert_repeats(tab.export()[1], first=2)


def test_what_the_log_cannot_explain_costs_no_other_step(tab, tmp_path):
    tab.do(type="run", id="first", prompt="a cab")
    tab.do(type="rerun", id="mean", recording="first", edits=tab.ablated("first", HEAD, "mean"))
    gone = {"recording": "lost", "edit": HEAD, "mode": "mean"}
    tab.steps[1]["job"]["edits"] = [spec | {"made_by": gone} for spec in tab.steps[1]["job"]["edits"]]
    orphan = tab.steps[0] | {"job": {"type": "branch", "id": "orphan", "recording": "lost", "at": 2}}
    unit = {"type": "steer_unit", "id": "unit", "recording": "first", "index": "forgotten", "unit": 0}
    response, made = tab.export(steps=[orphan, *tab.steps, orphan | {"job": unit}])
    tab.assert_repeats(made)
    notes = " ".join(json.loads(response.headers["Rikugan-Notes"]))
    assert ("orphan is left out" in notes, "doesn't know the index" in notes) == (True, True)


def test_each_of_two_models_is_loaded_once(tab, tmp_path):
    other = tiny.save(tmp_path / "other", tiny.llama(seed=1))
    tab.do(type="run", id="a", prompt="a cab")
    tab.do(type="rerun", id="b", recording="a", edits=[HEAD])
    tab.steps.insert(1, tab.steps[0] | {"model": str(other), "job": {"type": "run", "id": "c", "prompt": "a"}})
    response, made = tab.export()
    assert response.text.count("rk.load(") == 2
    tiny.same_everywhere(made["rec2"], rk.load(other).run("a"), 0)
    tiny.same_everywhere(made["rec3"], made["p"].attach(tab.served("b")), 1e-5)
