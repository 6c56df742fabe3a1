"""A server that holds two models. Every number is compared with the library's on the model that was meant."""

import gc
import json
import re
import threading
import weakref

import numpy as np
import pytest
from support import tiny
from support.serving import serving, socket_to, wait_for

import rikugan as rk
from rikugan.views import quantities

SKIP = {"site": "blocks.1", "op": "skip"}
HELLO = [{"role": "user", "content": "a b"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tiny.save(folder / "one")
    tiny.save(folder / "two", tiny.llama(seed=1))
    tiny.save(folder / "three", tiny.gpt2())
    return folder


@pytest.fixture(scope="module")
def library(folder):
    return {name: rk.load(folder / name) for name in ("one", "two")}


@pytest.fixture
def both(folder):
    """It holds "one" and "two", and "two" is current."""
    with serving(rk.load(folder / "one"), folders=(folder,)) as http:
        http.post("/models/two/load?keep=true").raise_for_status()
        yield http


def names(http):
    """Of the held models, and of the current one."""
    status = http.get("/status").json()
    held = [entry["model"]["id"].rpartition("/")[2] for entry in status["held"]]
    return held, status["model"] and status["model"]["id"].rpartition("/")[2]


def answer(client, **request):
    """The last one, or the error."""
    client.send(request=1, **request)
    while True:
        told = client.receive()
        head = told if isinstance(told, dict) else told[0]
        if head["request"] == 1 and (head.get("final") or head.get("type") == "error"):
            return told


def expect(told, rec):
    np.testing.assert_allclose(told[1], quantities.heat(rec, range(rec.n_positions)), rtol=1e-4)


def test_a_request_goes_to_the_model_that_it_names_or_that_made_its_recording_or_else_the_current(both, library):
    one, two = library.values()
    assert [entry["handle"] for entry in both.get("/status").json()["held"]] == [
        p.shape.fingerprint for p in (one, two)
    ]
    with socket_to(both) as client:
        expect(answer(client, type="run", prompt="a b", id="second"), two.run("a b"))
        expect(answer(client, type="run", prompt="a b", id="first", model=one.shape.fingerprint), one.run("a b"))
        expect(answer(client, type="rerun", recording="first", edits=[SKIP]), one.run("a b", [rk.Edit.skip(1)]))
        expect(answer(client, type="follow"), two.run("a b"))
        expect(answer(client, type="follow", model="one"), one.run("a b", [rk.Edit.skip(1)]))
        assert answer(client, type="rerun", recording="first", model="two")["code"] == "OtherModelError"
        assert "three is not loaded" in answer(client, type="run", prompt="a", model="three")["detail"]

        assert answer(client, type="chat", messages=HELLO, max_tokens=4, id="said", model="one")["final"]
        change = {"lens": "logit", "position": 3, "action": "steer", "word": 7}
        assert answer(client, type="rethink", recording="said", id="changed", **change)["final"]
    made = {entry["id"]: entry["model"] for entry in both.get("/recordings").json()}
    assert (made["changed"], made["second"]) == (one.shape.name, two.shape.name)
    assert both.get("/inspect/head/0/0?recording=first").json()["connections"]
    assert both.get("/chat/trace?recording=said&token=7").is_success
    assert both.get("/recording/frame/0?model=two").json()["recording"] == "second"
    zero = {"site": "blocks.1.attn.hook_z", "op": "zero", "heads": [2]}
    means = both.post("/probe/ablation", json={"recording": "first", "edit": zero, "mode": "mean"}).json()
    expected = one.causal.ablate(zero["site"], "layer", mode="mean", heads=[2]).edits("a b")
    tiny.close(rk.Edit.from_dict(means[-1]).tensors["value"], expected[-1].tensors["value"])

    assert names(both) == (["one", "two"], "two")
    assert both.post(f"/models/{one.shape.fingerprint}/use").json()["latest"] == "changed"
    assert names(both) == (["one", "two"], "one")
    assert both.get("/models/two/info").json()["fingerprint"] == two.shape.fingerprint
    assert both.post("/models/three/use").status_code == 404


def test_a_plain_load_replaces_only_the_current_model_and_keeping_needs_room(both, library, monkeypatch):
    monkeypatch.setenv("RIKUGAN_MEMORY_MB", "0.15")
    refused = both.post("/models/three/load?keep=true")
    assert refused.status_code == 413
    assert re.search("three in float32 on cpu would take .* while .*one and .*two are loaded", refused.json()["detail"])
    assert names(both) == (["one", "two"], "two")
    monkeypatch.delenv("RIKUGAN_MEMORY_MB")
    both.post("/models/three/load").raise_for_status()
    assert names(both) == (["one", "three"], "three")
    both.post("/models/one/load?keep=true").raise_for_status()
    assert names(both) == (["three", "one"], "one")
    both.post("/models/unload").raise_for_status()
    assert names(both) == (["three"], "three")


def test_unloading_one_model_frees_it_and_leaves_the_others_jobs_running(folder):
    probers, permits = [rk.load(folder / "one")], threading.Semaphore(0)
    gated = probers[0].model
    with serving(probers.pop(), folders=(folder,)) as http:
        before = {id(found) for found in gc.get_objects() if type(found) is type(gated)}
        http.post("/models/two/load?keep=true").raise_for_status()
        (freed,) = (weakref.ref(x) for x in gc.get_objects() if type(x) is type(gated) and id(x) not in before)
        http.post("/inference/run", json={"prompt": "a", "id": "of-two"}).raise_for_status()
        gated.register_forward_pre_hook(lambda *_: permits.acquire(timeout=60) and None)
        http.post("/inference/run", json={"prompt": "a", "max_tokens": 5, "model": "one", "id": "of-one"})
        http.post("/models/two/unload").raise_for_status()
        assert (names(http), freed()) == ((["one"], "one"), None)
        permits.release(100)
        wait_for(lambda: http.get("/inference/state").json()["state"] == "complete")
        assert len(http.get("/recording/frames?recording=of-one").json()) == 5
        assert "weights" in http.get("/inspect/head/0/0?recording=of-two").json()["note"]
        with socket_to(http) as client:
            assert "two, which isn't loaded" in answer(client, type="rerun", recording="of-two")["detail"]


def test_a_chat_of_two_models_is_exported_and_read_whether_or_not_both_are_held(both):
    def exported():
        reply = {"kind": "original", "label": "", "parent": None, "position": None}
        turns = [{"user": "a b", "chosen": 0, "replies": [reply | {"recording": key}]} for key in ("one", "two")]
        page = both.post("/export/chat", json={"turns": turns, "lenses": ["jacobian", "logit"]}).raise_for_status().text
        chat = json.loads(re.search('id="rikugan-replay">(.*)</script>', page)[1])["chat"]
        assert [name.rpartition("/")[2] for name in chat["models"].values()] == ["one", "two"]
        return [(words["recording"], words["reply"], words["columns"]) for words in chat["words"]]

    with socket_to(both) as client:
        said = [
            answer(client, type="chat", messages=HELLO, max_tokens=4, id=x, model=x)["reply"] for x in ("one", "two")
        ]
        both.post("/models/one/unload").raise_for_status()
        without = exported()
        assert [reply for _, reply, _ in without] == said
        assert answer(client, type="words", recording="one")["columns"] == without[0][2]
    both.post("/models/one/load?keep=true").raise_for_status()
    held = exported()
    assert [each[:2] for each in held] == [each[:2] for each in without]
    words = [[[word["id"] for word in column["words"][-1]] for column in each[0][2]] for each in (held, without)]
    assert words[0] == words[1]
