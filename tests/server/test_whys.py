"""A why as a job: its stages, the store, its views, its edits and its downloads."""

import json
import threading

import numpy as np
import pytest
from support import tiny
from support.serving import client_for, complaint, serving, socket_to, wait_for

import rikugan as rk

IDS = [5, 17, 40, 3, 88, 21, 9]
ZEROED = {"site": "blocks.0.attn.hook_z", "op": "zero", "heads": [1]}


def run(http, key="r", **body):
    assert http.post("/inference/run", json={"prompt": IDS, "id": key, "wait": True, **body}).status_code == 200


def ask(http, **body):
    with socket_to(http) as client:
        return client.perform(**{"type": "why", "recording": "r", "until": "graph", **body})


def test_views_give_the_librarys_scores_under_the_runs_edits(http, llama):
    run(http, edits=[ZEROED])
    told = ask(http, position=4, target=[30], against=[31], until="scores")
    expected = llama.why(IDS[:5], [30], [31], prove=False, edits=rk.Edit.zero(ZEROED["site"], heads=[1]))
    assert told["result"]["token_scores"] == pytest.approx(expected["token"].tolist(), abs=1e-5)
    with socket_to(http) as client:

        def view(name, **more):
            header, scores = client.ask(type="view", recording="r", view=name, why=told["id"], **more)
            assert (header["why"], header["units"], header["normalization"]) == (told["id"], "logit difference", "none")
            assert scores.shape == client.ask(type="view", recording="r", view=name, **more)[1].shape
            return scores

        heat, heads, mlp = view("heat"), view("heads", layer=1), view("mlp", layer=1, start=2, stop=6)
        neurons, sources = view("neurons", layer=0, position=3), view("sources", layer=1, head=0, position=4)
        for wrong in ({"view": "attention"}, {"against": "r"}, {"normalization": "zscore_intra_layer"}, {"why": "r"}):
            asked = {"type": "view", "recording": "r", "view": "mlp", "layer": 0, "why": told["id"]}
            assert client.ask(**asked | wrong)["code"] in ("ArgumentError", "NotFoundError")
        run(http, "other", prompt=IDS[::-1])
        assert "another input" in complaint(client.ask(type="view", recording="other", view="heat", why=told["id"]))
    for found, name in ((heat[:, 1, 1:5], "attention"), (heat[:, 2, 1:5], "mlp")):
        np.testing.assert_allclose(found, expected[name][:, 1:], atol=1e-5)
    np.testing.assert_allclose(heat[:, 0, 1:5], heat[:, 1:3, 1:5].sum(1), atol=1e-6)
    np.testing.assert_allclose(heads[1:5], expected["head"][1, 1:], atol=1e-5)
    np.testing.assert_allclose(mlp[:3], expected["neuron"][1, 2:], atol=1e-5)
    np.testing.assert_allclose(neurons[2], expected["neuron"][0, 3], atol=1e-5)
    assert heads[1:5].min() < 0 < heads[1:5].max()
    for blank in (heat[..., [0, 5, 6]], heads[[0, 5, 6]], mlp[3], sources[1]):
        assert np.isneginf(blank).all()


def passes(prober):
    """A list that grows by one with each pass through the first block."""
    seen = []
    prober.model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: seen.append(1) and None)
    return seen


@pytest.mark.slow
def test_stages_come_in_turn_and_are_worked_out_once(http, llama):
    seen = passes(llama)
    run(http, max_tokens=3, temperature=2.0, seed=3)
    with socket_to(http) as client:
        client.start(type="why", recording="r", nodes=6)
        told = [client.receive()]
        while told[-1]["state"] in ("queued", "running"):
            told.append(client.receive())
    stages = [each["result"]["stage"] for each in told if each["result"]]
    assert (stages[0], stages[-1], told[-1]["lane"]) == ("scores", "names", "why")
    assert stages == sorted(stages, key=["scores", "proof", "graph", "names"].index)
    report = told[-1]["result"]
    said = llama.generate(IDS, 3, temperature=2.0, seed=3).token_ids
    assert (report["question"]["position"], report["question"]["target_ids"]) == (8, said[9:])
    before = len(seen)
    assert ask(http, nodes=6, position=8, until="names")["result"] == report
    assert len(seen) == before
    larger = ask(http, nodes=100)["result"]
    assert larger["proof"] == report["proof"]
    assert len(larger["diagram"]["nodes"]) > len(report["diagram"]["nodes"])
    reused, before = len(seen) - before, len(seen)
    assert ask(http, nodes=100, again=True)["result"]["proof"] == report["proof"]
    assert reused < len(seen) - before


def test_a_cancelled_why_keeps_its_scores_and_is_finished_by_asking_again(http, llama, monkeypatch):
    run(http)
    prove, entered = rk.Why.prove, threading.Event()

    def held_up(self, parts="neurons", *, progress=True, cancel=None):
        if not entered.is_set():
            entered.set()
            cancel.wait(60)
        return prove(self, parts, progress=progress, cancel=cancel)

    monkeypatch.setattr(rk.Why, "prove", held_up)
    body = {"type": "why", "recording": "r", "until": "proof"}
    key = http.post("/jobs", json=body).json()["id"]
    assert entered.wait(60)
    assert http.post("/jobs", json=body).json()["id"] == key
    run(http, "meanwhile")
    assert http.get(f"/whys/{key}/table").text.count("\n") > len(IDS)
    http.delete(f"/jobs/{key}")
    with socket_to(http) as client:
        stopped = client.follow(key)
    assert (stopped["state"], stopped["result"]["stage"]) == ("cancelled", "scores")
    again = ask(http, until="proof")
    assert (again["id"], again["state"], again["result"]["stage"]) == (key, "complete", "proof")


def test_a_later_stage_that_fails_leaves_the_scores_and_is_tried_again(http, monkeypatch):
    def exhausted(*_, **__):
        raise rk.MemoryBudgetError("It doesn't fit.")

    run(http)
    with monkeypatch.context() as patched:
        patched.setattr(rk.Why, "prove", exhausted)
        told = ask(http, until="proof")
    assert (told["state"], told["result"]["stage"]) == ("complete", "scores")
    assert told["result"]["notices"][-1]["text"] == "This why stops before its proof. It doesn't fit."
    assert ask(http, until="proof")["result"]["stage"] == "proof"


def test_bad_requests_name_their_cause(http):
    run(http)
    cases = {
        "no recording": {"recording": "gone"},
        "position": {"position": 99},
        "100000": {"target": [100_000]},
        "never differ": {"target": [4], "against": [4]},
        "nodes": {"nodes": 0},
        "no dictionary": {"dictionaries": ["none.sae"]},
    }
    for cause, body in cases.items():
        assert cause in complaint(ask(http, **body)).replace(",", ""), body
    assert http.get("/whys/r/file").status_code == http.get("/whys/none/circuit").status_code == 404


def test_a_why_belongs_to_its_model(http, llama, tmp_path):
    run(http)
    first = ask(http, until="scores")
    tiny.save(tmp_path / "other", tiny.gpt2())
    assert http.post("/models/other/load?keep=true").is_success
    run(http, "theirs")
    ours, theirs = ask(http, position=3, until="scores"), ask(http, recording="theirs", position=3, until="scores")
    assert (ours["model"], theirs["model"]) == tuple(held["handle"] for held in http.get("/status").json()["held"])
    assert ours["result"]["token_scores"] == pytest.approx(llama.why(IDS[:4], prove=False)["token"].tolist(), abs=1e-5)
    with socket_to(http) as client:
        assert "another model" in complaint(client.ask(type="view", recording="theirs", view="heat", why=ours["id"]))
    assert ask(http, model="other", position=2)["code"] == "OtherModelError"
    tiny.randomized(llama.model, 1)
    assert "changed" in complaint(ask(http, position=2))
    assert ask(http, until="scores")["result"] == first["result"]


@pytest.mark.slow
def test_whys_outlive_their_server_and_go_whole_into_an_investigation(llama, tmp_path, monkeypatch):
    with serving(llama, folders=(tmp_path,)) as http:
        run(http)
        told = ask(http, nodes=5)
        key, heads = told["id"], {"type": "view", "recording": "r", "view": "heads", "layer": 1, "why": told["id"]}
        with socket_to(http) as client:
            scores = client.ask(**heads)[1]
        work = {"recordings": ["r"], "results": [key], "page": {}}
        assert http.put("/investigations/a", json=work).json()["missing"] == []
    assert rk.Investigation.load(tmp_path / "a.investigation").whys[key].model_dump(mode="json") == told["result"]
    for elsewhere in (False, True):
        if elsewhere:
            monkeypatch.setenv("RIKUGAN_HOME", str(tmp_path / "home"))
        with serving(rk.Prober(tiny.gpt2(), tiny.tokenizer()), folders=(tmp_path,)) as http, socket_to(http) as client:
            assert not elsewhere or http.post("/investigations/a/open").is_success
            assert client.follow(key)["result"] == ask(http, nodes=5)["result"] == told["result"]
            assert np.array_equal(client.ask(**heads)[1], scores)
            assert ask(http, position=2)["code"] in ("NoModelError", "OtherModelError")
            assert http.get(f"/whys/{key}/figure").content.startswith(b"\x89PNG")
            (file := tmp_path / "result.safetensors").write_bytes(http.get(f"/whys/{key}/file").content)
            assert rk.Why.load(file).report().token_scores == told["result"]["token_scores"]


@pytest.mark.slow
def test_the_script_and_the_edits_give_the_whys_numbers(tmp_path):
    with serving(rk.load(tiny.save(tmp_path / "tiny")), folders=(tmp_path,)) as http:
        run(http, max_tokens=3, temperature=3.0, seed=1, edits=[ZEROED])
        told = ask(http, nodes=5)
        report, question = told["result"], told["result"]["question"]
        assert question["target_ids"] != [question["likeliest"][0]["id"]]
        exec(http.post("/export/python", json={"steps": [], "whys": [told["id"]]}).text, made := {})
        assert made["why1"].question.target_ids == question["target_ids"]
        assert made["why1"]["token"].tolist() == pytest.approx(report["token_scores"], abs=1e-4)
        assert made["why1"].proof.prob_without == pytest.approx(report["proof"]["prob_without"], rel=1e-3)
        served = [edge["effect"] for edge in report["diagram"]["edges"][:5]]
        assert [edge.effect for edge in made["graph1"].diagram.edges[:5]] == pytest.approx(served, abs=1e-4)
        part = report["neurons"][0]["part"]
        edits = http.post(f"/whys/{told['id']}/edits", json={"parts": [part], "factor": -2}).json()
        with socket_to(http) as client:
            assert client.perform(type="rerun", recording="r", id="scaled", edits=edits)["state"] == "complete"
        where = f"/inspect/neuron/{part['layer']}/{part['index']}"
        old, new = (np.array(http.get(where, params={"recording": key}).json()["series"]) for key in ("r", "scaled"))
        old[part["position"]] *= -2
        np.testing.assert_allclose(new, old, atol=1e-5)


def test_a_model_that_the_server_loads_opens_on_a_why_and_a_scripts_model_waits_to_be_asked(llama, tmp_path):
    tiny.save(tmp_path / "tiny")
    with serving(llama, folders=(tmp_path,), opening_why=True) as http:
        assert http.get("/status").json()["opening_why"]["until"] == "names"
        assert [job for job in http.get("/jobs").json() if job["kind"] == "why"] == []
        assert http.post("/models/tiny/load").is_success
        (started,) = wait_for(lambda: [job for job in http.get("/jobs").json() if job["kind"] == "why"])
        status = http.get("/status").json()
        assert status["opening_why"]["recording"] == status["opening"]
        assert http.post("/jobs", json=status["opening_why"]).json()["id"] == started["id"]


def test_serving_a_why_opens_on_its_question(llama):
    why = llama.why(IDS, [30, 7], [30, 9], position=4, prove=False, edits=rk.Edit.zero(ZEROED["site"], heads=[1]))
    with llama.serve(why, port=0, open_browser=False, block=False) as server, client_for(server.url) as http:
        report = ask(http, **http.get("/status").json()["opening_why"] | {"until": "scores"})["result"]
    assert report["token_scores"] == pytest.approx(why["token"].tolist(), abs=1e-5)


@pytest.mark.slow
def test_exported_replays_hold_the_whys_that_are_true_of_them(http):
    def held(answer):
        return json.loads(answer.text.rpartition('id="rikugan-replay">')[2].partition("</script>")[0])["whys"]

    run(http)
    run(http, "edited", edits=[ZEROED])
    ours, theirs = (ask(http, recording=key, until="scores") for key in ("r", "edited"))
    answer = http.get(
        "/export/recording", params={"recording": "r", "format": "html", "why": [ours["id"], theirs["id"]]}
    )
    assert held(answer) == [{"id": ours["id"], "recording": "replay", "drawn": True, "report": ours["result"]}]
    assert "other edits" in answer.headers["Rikugan-Notes"]
    turns, keys = [], []
    for key in ("a", "b"):
        with socket_to(http) as client:
            client.perform(type="chat", id=key, messages=[{"role": "user", "content": key}], max_tokens=2)
        keys.append(ask(http, recording=key, until="scores")["id"])
        reply = {"recording": key, "kind": "original", "label": "", "parent": None, "position": None}
        turns.append({"user": key, "chosen": 0, "replies": [reply]})
    answer = http.post("/export/chat", json={"turns": turns, "whys": [*keys, ours["id"]]})
    assert [(why["id"], why["recording"], why["drawn"]) for why in held(answer)] == [
        (keys[1], "b", True),
        (keys[0], "a", False),
    ]


def test_a_part_and_a_proof_by_heads_go_on_from_the_why(http, llama):
    run(http)
    told = ask(http, proof_by="head", nodes=8)
    why = llama.why(IDS, prove=False)
    assert told["result"]["proof"]["tried"] == why.prove(parts="heads").proof.tried
    node = next(node for node in told["result"]["diagram"]["nodes"] if node["story"] and node["part"]["layer"])
    part = rk.WhyPart(**node["part"])
    with socket_to(http) as client:
        where = {"layer": part.layer, "head": part.index, "position": part.position}
        by_key = client.ask(type="view", recording="r", view="sources", why=told["id"], **where)[1][1]
        client.start(type="why", recording="r", part=node["part"], until="scores")
        news = [client.receive()]
        while news[-1]["state"] in ("queued", "running"):
            news.append(client.receive())
    read = {each["position"]: each["score"] for each in node["story"]["read"] if each["position"]}
    assert {key: score for key, score in enumerate(by_key.tolist()) if score > -np.inf} == pytest.approx(read)
    reports = [each["result"] for each in news if each["result"]]
    assert {str(report["question"]["part"]) for report in reports} == {str(node["part"])}
    assert reports[-1]["token_scores"] == pytest.approx(why.of(part, prove=False)["token"].tolist(), abs=1e-5)
