import gc
import weakref

import pytest
from support import tiny
from support.serving import serving, socket_to, wait_for

import rikugan as rk


def test_it_opens_ready_with_a_prompt_already_run(http):
    assert http.get("/health").json() == {"ready": True}
    assert http.get("/inference/state").json()["state"] == "idle"
    assert len(http.get("/recording/frames").json()) == 1
    assert '<div id="root">' in http.get("/").text
    assert "/inference/run" in http.get("/openapi.json").json()["paths"]


def test_frames_and_inspections_equal_the_librarys(http, llama):
    assert http.post("/inference/run", json={"prompt": "a b", "max_tokens": 5}).json()["state"] == "running"
    wait_for(lambda: http.get("/inference/state").json()["state"] == "complete")
    rec, frames = llama.generate("a b", 5), http.get("/recording/frames").json()
    assert [frame["seq_position"] for frame in frames] == [2, 3, 4, 5, 6]
    assert frames[0]["timestamp"] < frames[-1]["timestamp"]
    frame = http.get("/recording/frame/2").json()
    assert frame["predictions"][0]["id"] == rec.token_ids[5]
    assert frame["block_heat"][1] == pytest.approx(
        float((rec["blocks.1.hook_resid_post"] - rec["blocks.1.hook_resid_pre"])[4].norm())
    )
    assert http.get("/inspect/neuron/1/7?position=3").json()["value"] == float(rec["blocks.1.mlp.hook_post"][3, 7])
    assert http.get("/inspect/head/2/3").json()["value"] == pytest.approx(float(rec.head_norms(2)[-1, 3]))


@pytest.mark.parametrize(
    ("path", "status", "message"),
    [
        ("/recording/frame/1", 404, "from 0 to 0"),
        ("/recording/frames?recording=nope", 404, "no recording nope"),
        ("/inspect/neuron/1/48", 400, "from 0 to 47"),
        ("/inspect/head/-1/0", 400, "from 0 to 2"),
        ("/inspect/head/x/0", 422, "layer"),
        ("/inspect/edge/0/0/5?position=2", 400, "mask"),
        ("/models/lab/other/info", 404, "not loaded"),
    ],
)
def test_what_is_out_of_range_is_named(http, path, status, message):
    answer = http.get(path)
    assert answer.status_code == status
    assert message in answer.json()["detail"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('{"prompt": ""}', "empty"),
        ('{"prompt": "%s"}' % ("a " * 70), "at most 64"),
        ('{"prompt": "a\\ud800"}', "nicode"),
        ('{"prompt": "a", "max_tokens": 0}', "max_tokens"),
        ('{"prompt": "a", "max_token": 3}', "max_token"),
        ('{"prompt": "a", "edits": [{"site": "blocks.9.hook_mlp_out", "op": "zero"}]}', "layers 0 to 2"),
        ('{"prompt": "a", "edits": [{"site": "hook_embed", "op": "fn"}]}', "Python function"),
        ("{", "JSON"),
    ],
    ids=range(8),
)
def test_a_bad_prompt_is_refused_at_once_even_while_the_model_is_busy(http, gate, body, message):
    http.post("/inference/run", json={"prompt": "a", "max_tokens": 20})
    answer = http.post("/inference/run", content=body, headers={"Content-Type": "application/json"})
    assert 400 <= answer.status_code < 500
    assert message in answer.json()["detail"]


def test_health_answers_during_a_generation_and_cancel_stops_it_within_a_token(http, gate):
    http.post("/inference/run", json={"prompt": "a b", "max_tokens": 50})
    gate.release(3)
    wait_for(lambda: http.get("/inference/state").json()["n_frames"] == 3)
    assert http.get("/health").json() == {"ready": True}
    assert http.post("/inference/cancel").json()["state"] == "running"
    gate.release(100)
    wait_for(lambda: http.get("/inference/state").json()["state"] == "cancelled")
    assert len(http.get("/recording/frames").json()) == 3


def test_unload_frees_the_model_and_keeps_its_recordings_for_the_next_load(tmp_path):
    folder = tiny.save(tmp_path / "lab" / "tiny")
    probers = [rk.load(folder)]
    model = weakref.ref(probers[0].model)
    with serving(probers.pop(), folders=(tmp_path,)) as http, socket_to(http) as watcher:
        key = http.post("/inference/run", json={"prompt": "a b", "max_tokens": 4, "wait": True}).json()["recording"]
        before = http.get("/recording/frame/3").json()
        assert http.post("/models/unload").json()["model"] is None
        assert model() is None
        while watcher.receive()["model"] is not None:  # it is told when the job is queued, too
            pass
        assert http.get("/health").json() == {"ready": False}
        assert http.get("/recording/frame/3").json() == before
        assert "weights" in http.get("/inspect/head/0/0").json()["note"]
        refused = http.post("/inference/run", json={"prompt": "a"})
        assert (refused.status_code, refused.json()["remedy"]) == (409, {"action": "load_model", "subject": "gpt2"})

        assert http.post("/models/lab/tiny/load").json()["n_layers"] == 3
        assert http.get(f"/inspect/head/0/0?recording={key}").json()["connections"]
        assert http.get("/models/lab/tiny/info").json()["d_model"] == 32
        sites = {site["hook"]: site for site in http.get("/models/lab/tiny/layers").json()[1]["sites"]}
        assert sites["blocks.1.attn.hook_k"]["shape"] == [None, 2, 12]
        assert [entry["id"] for entry in http.get("/models").json() if entry["loaded"]] == [str(folder)]


def test_loading_frees_the_old_model_and_a_failed_load_keeps_it(tmp_path):
    tiny.save(tmp_path / "other", tiny.gpt2())
    (tmp_path / "empty").mkdir()
    probers = [rk.Prober(tiny.llama(), tiny.tokenizer())]
    model = weakref.ref(probers[0].model)
    with serving(probers.pop(), folders=(tmp_path,)) as http:
        assert "config.json is missing" in http.post("/models/empty/load").json()["detail"]
        assert http.post("/inference/run", json={"prompt": "a"}).json()["state"] == "complete"
        assert http.post("/models/other/load").json()["family"] == "GPT-2"
        gc.collect()
        assert model() is None


def test_an_evicted_recording_is_run_again_from_its_recipe(llama):
    with serving(llama, ring_bytes=1) as http:
        edits = [{"site": "blocks.1", "op": "skip"}]
        body = {"prompt": "a b", "max_tokens": 6, "temperature": 1, "edits": edits, "wait": True}
        key = http.post("/inference/run", json=body).json()["recording"]
        before = http.get("/recording/frame/5").json()
        http.post("/inference/run", json={"prompt": "c"})
        assert {entry["id"]: entry["stored"] for entry in http.get("/recordings").json()}[key] is False
        after = http.get(f"/recording/frame/5?recording={key}").json()
        assert after["tokens"] == before["tokens"]
        assert after["block_heat"] == pytest.approx(before["block_heat"], rel=1e-4)
