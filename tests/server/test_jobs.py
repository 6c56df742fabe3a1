"""One job for every kind of work: it is started, followed, cancelled and remembered in the same way."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count, product

import psutil
import pytest
import torch
from support import forked, tiny
from support.serving import client_for, server_process, serving, socket_to, wait_for

import rikugan as rk
from rikugan.methods.causal.sweep.trials import Trials
from rikugan.model.identity.lock import ModelLock
from rikugan.model.loading import loader
from rikugan.server.jobs.job import Job
from rikugan.server.settings import MOST_QUEUED_JOBS
from rikugan.store.artifacts import Store

PAIRS = [
    {"clean": "a b a b", "corrupt": "b a a b", "answer": " a", "wrong": " b"},
    {"clean": "b b a a", "corrupt": "a a a a", "answer": " b", "wrong": " a"},
]
CORPUS = {"window": 8, "windows": 2}
GENERATION = {"type": "generate", "prompt": "a b", "max_tokens": 5, "stop_at_eos": False}
REQUESTS = {
    "load": {"type": "load", "name": "other", "keep": True},
    "run": GENERATION,
    "chat": {"type": "chat", "messages": [{"role": "user", "content": "a"}], "max_tokens": 5},
    "probe": {"method": "patch", "options": {"site": "z"}, "pairs": PAIRS},
    "prune": {"type": "prune", "task": "damage", "corpus": CORPUS},
    "index": {"type": "index", "site": "blocks.0.mlp.hook_post", "corpus": CORPUS},
    "fit": {"type": "fit", "prompts": 2},
}


def start(http, request, **more):
    answer = http.post("/jobs", json=request | more)
    assert answer.status_code == 200, answer.text
    return answer.json()["id"]


def ended(http, key):
    def status():
        found = http.get(f"/jobs/{key}").json()
        return found["state"] not in ("queued", "running") and found

    return wait_for(status)


def downloaded(http, key, folder):
    (file := folder / "result.safetensors").write_bytes(http.get(f"/results/{key}/file").content)
    return rk.ProbeResult.load(file)


@pytest.mark.parametrize("kind", REQUESTS)
def test_a_new_client_follows_a_job_and_one_route_cancels_it(kind, http, gate, tmp_path, monkeypatch):
    if kind == "load":
        tiny.save(tmp_path / "other")
        monkeypatch.setattr(loader, "download", lambda *_: (gate.waiting.set(), gate.acquire(timeout=60)))
    key = start(http, REQUESTS[kind])
    assert gate.waiting.wait(60)
    assert [(job["id"], job["kind"], job["state"]) for job in http.get("/jobs").json()] == [(key, kind, "running")]
    with socket_to(http) as client:
        client.send(type="follow_job", id=key, request=7)
        while (told := client.receive())["type"] == "status":
            pass
        assert (told["type"], told["request"], told["state"]) == ("job", 7, "running")
        assert http.delete(f"/jobs/{key}").status_code == 200
        gate.release(10_000)
        last = client.ending()
    assert (last["state"], last["resumable"]) == ("cancelled", kind in ("index", "fit", "probe"))
    assert http.get(f"/jobs/{key}").json()["state"] == "cancelled"
    again = http.post(f"/jobs/{key}/resume")
    assert again.status_code == (200 if last["resumable"] else 400)
    assert ended(http, key)["state"] == ("complete" if last["resumable"] else "cancelled")


@pytest.mark.parametrize(
    ("method", "hooked", "stop_at", "run_again"),
    [("patch", False, 2, [2]), ("patch", True, 2, [0, 1, 2]), ("attribution_patch", False, 4, [0, 1, 2, 2])],
)
def test_a_stopped_sweep_goes_on_after_a_restart(method, hooked, stop_at, run_again, tmp_path, monkeypatch):
    p, ran, stopping = rk.Prober(tiny.llama().bfloat16(), tiny.tokenizer()), [], ["sweep"]
    request = REQUESTS["probe"] | {"method": method, "pairs": [*PAIRS, PAIRS[0] | {"clean": "a a a b"}]}
    begin, batches = Trials.__init__, count(1)

    def noted(trials, worker, job, tasks):
        ran.extend(task.number for task in tasks)
        if next(batches) == stop_at and stopping:
            http.delete(f"/jobs/{stopping.pop()}")
        begin(trials, worker, job, tasks)

    monkeypatch.setattr("rikugan.engine.planning.TOKENS_ON_A_CPU", 10)  # two prompts to a batch
    monkeypatch.setattr(Trials, "__init__", noted)
    with serving(p) as http:
        assert ended(http, start(http, request, id="sweep"))["state"] == "cancelled"
    if hooked:
        p.model.model.embed_tokens.register_forward_hook(lambda _, __, output: output.flip(-1))
    with serving(p) as http:
        ran.clear()
        assert http.post("/jobs/sweep/resume").status_code == 200
        assert ended(http, "sweep")["state"] == "complete"
        assert ran == run_again
        ran.clear()
        whole = downloaded(http, ended(http, start(http, request))["id"], tmp_path)
        assert ran[0] == 0
        resumed = downloaded(http, "sweep", tmp_path)
    torch.testing.assert_close(resumed.tensors, whole.tensors, rtol=0, atol=0, equal_nan=True)
    assert resumed.metadata == whole.metadata


def test_a_sweep_with_a_tolerance_is_resumed_in_its_own_order(tmp_path, monkeypatch):
    p, ran, begin = rk.Prober(tiny.llama(), tiny.tokenizer()), [], Trials.__init__
    pairs = [PAIRS[0] | {"clean": " ".join(words)} for words in product("ab", repeat=5)][:24]
    request = {"method": "ablate", "options": {"layers": [2], "tolerance": 0.1}, "pairs": pairs}

    def noted(trials, worker, job, tasks):
        ran.append(len(tasks))
        if len(ran) == 3:
            http.delete("/jobs/sweep")
        begin(trials, worker, job, tasks)

    monkeypatch.setattr(Trials, "__init__", noted)
    with serving(p) as http:
        assert ended(http, start(http, request, id="sweep"))["state"] == "cancelled"
        assert http.post("/jobs/sweep/resume").status_code == 200
        resumed = downloaded(http, ended(http, "sweep")["id"], tmp_path)
        assert ran == [16, 4, 4, 4]
        whole = downloaded(http, ended(http, start(http, request))["id"], tmp_path)
    assert resumed["count"].min() < 24 == resumed["count"].max()
    torch.testing.assert_close(resumed.tensors, whole.tensors, rtol=0, atol=0, equal_nan=True)
    assert resumed.metadata == whole.metadata


@pytest.mark.slow
def test_a_killed_server_loses_nothing_that_had_finished(tmp_path):
    folder = tiny.save(tmp_path / "other")
    with server_process("serve", folder, "--device", "cpu", cwd=tmp_path) as url, client_for(url) as http:
        before = {kind: ended(http, start(http, request)) for kind, request in REQUESTS.items()}
        assert {status["state"] for status in before.values()} == {"complete"}
        numbers = downloaded(http, before["probe"]["id"], tmp_path)
        frames = {
            kind: http.get(f"/recording/frame/0?recording={before[kind]['id']}").json() for kind in ("run", "chat")
        }
        fit = start(http, REQUESTS["fit"], prompts=10_000)
        wait_for(lambda: http.get("/status").json()["lenses"][0]["n_prompts"] > 2)
        search = start(http, REQUESTS["prune"], corpus={"window": 32, "windows": 4096})
        wait_for(lambda: http.get(f"/jobs/{search}").json()["state"] == "running")
        (server,) = (x for x in psutil.Process().children() if str(folder) in (x.as_dict(["cmdline"])["cmdline"] or ()))
        forked.kill(server)

    with serving(rk.load(folder, device="cpu"), folders=(tmp_path,)) as http, socket_to(http) as client:
        for status in before.values():
            assert http.get(f"/jobs/{status['id']}").json() == client.follow(status["id"]) == status
        assert torch.equal(downloaded(http, before["probe"]["id"], tmp_path)["score"], numbers["score"])
        for frame in frames.values():
            again = http.get(f"/recording/frame/0?recording={frame['recording']}").json()
            assert again["tokens"] == frame["tokens"]
        assert http.get("/indexes").json() == [before["index"]["result"]]
        stopped = {job["id"]: job for job in http.get("/jobs").json() if job["state"] != "complete"}
        assert {key: (job["state"], job["error_code"], job["resumable"]) for key, job in stopped.items()} == {
            fit: ("failed", "Interrupted", True),
            search: ("failed", "Interrupted", False),
        }
        kept = http.get("/status").json()["lenses"][0]["n_prompts"]
        assert kept > 2
        shown = http.get("/status").json()["fit"]
        assert (shown["id"], shown["error_code"], shown["done"], shown["total"]) == (fit, "Interrupted", kept, 10_000)
        assert http.post(f"/jobs/{fit}/resume").json()["id"] == fit
        assert wait_for(lambda: http.get(f"/jobs/{fit}").json()["done"]) >= kept


def test_a_job_that_the_servers_stop_cut_short_can_be_resumed_and_another_servers_is_not_called_ended(llama):
    with serving(llama) as http, serving(llama) as other:
        key = start(http, REQUESTS["fit"], prompts=10_000)
        wait_for(lambda: http.get(f"/jobs/{key}").json()["state"] == "running")
        assert "another server's" in other.get(f"/jobs/{key}").json()["detail"]
    with serving(llama) as http:
        status = http.get(f"/jobs/{key}").json()
    assert (status["state"], status["error_code"], status["resumable"]) == ("failed", "Interrupted", True)


def test_a_mistake_makes_no_job_and_a_failure_says_why(http, tmp_path):
    assert "Did you mean 'patch'" in http.post("/jobs", json={"method": "pattch", "pairs": PAIRS}).json()["detail"]
    assert http.post("/jobs", json={"type": "sweep"}).status_code == 422
    assert http.get("/jobs").json() == []
    assert [http.request(method, "/jobs/none").status_code for method in ("GET", "DELETE")] == [404, 404]
    key = start(http, REQUESTS["probe"], id="reused")
    assert ended(http, key)["result"] is not None
    status = ended(http, start(http, REQUESTS["index"], site="blocks.9.hook_mlp_out", id=key))
    assert (status["state"], status["result"], bool(status["error"])) == ("failed", None, True)
    assert http.get(f"/results/{key}/file").status_code == 404


def test_a_full_disk_costs_no_result(http, tmp_path, monkeypatch):
    def refuse(*_):
        raise rk.FileError("No space left on device")

    monkeypatch.setattr(Store, "writing", refuse)
    assert ended(http, key := start(http, REQUESTS["probe"]))["state"] == "complete"
    assert downloaded(http, key, tmp_path)["score"].isfinite().all()


@pytest.mark.parametrize("method", ["patch", "circuit"])
def test_chat_runs_and_views_answer_during_a_sweep_and_no_number_changes(method, http, tmp_path, monkeypatch):
    sweep = {"method": method, "pairs": PAIRS * 4}

    def meanwhile(client):
        client.send(**GENERATION)
        heat = [values for _, values in client.finish()][-1][..., -1]
        attention = client.ask(type="view", view="attention", layer=1)[1]
        client.send(**REQUESTS["chat"])
        heard = [client.receive()]
        while not heard[-1]["final"]:
            heard.append(client.receive())
        return heat.tobytes(), attention.tobytes(), heard[-1]["reply"]

    with socket_to(http) as client:
        alone = meanwhile(client)
        ended(http, key := start(http, sweep))
        expected, report = downloaded(http, key, tmp_path), Job.report
        begun, go_on = threading.Event(), threading.Event()

        def held_once_begun(job, progress):
            report(job, progress)
            if progress.done:
                begun.set()
                assert go_on.wait(60)

        monkeypatch.setattr(Job, "report", held_once_begun)
        key = start(http, sweep)
        assert begun.wait(60)
        assert meanwhile(client) == alone
        go_on.set()
        while http.get(f"/jobs/{key}").json()["state"] == "running":
            assert meanwhile(client) == alone
    found = downloaded(http, key, tmp_path)
    for name, values in expected.tensors.items():
        torch.testing.assert_close(found[name], values, rtol=0, atol=0, equal_nan=True)


def test_a_thread_that_waits_for_the_model_gets_it_before_the_one_that_had_it():
    lock, order = ModelLock(), []

    def take(name):
        with lock, lock:
            order.append(name)

    with ThreadPoolExecutor(1) as other:
        with lock:
            other.submit(take, "waiting")
            wait_for(lock._next.locked)
        take("again")
    assert order == ["waiting", "again"]


def test_cancelling_all_reaches_every_lane(http, gate):
    keys = [start(http, request) for kind, request in REQUESTS.items() if kind in ("probe", "prune", "index", "fit")]
    assert gate.waiting.wait(60)
    http.post("/inference/cancel")
    gate.release(10_000)
    assert [ended(http, key)["state"] for key in keys] == ["cancelled"] * 4


def test_a_load_doesnt_wait_for_a_generation_and_a_full_queue_doesnt_keep_the_model(http, gate, tmp_path):
    tiny.randomized(other_weights := tiny.llama(), 1)
    tiny.save(tmp_path / "other", other_weights)
    first = http.get("/status").json()["model"]["fingerprint"]
    keys = [start(http, GENERATION) for _ in range(MOST_QUEUED_JOBS)]
    assert gate.waiting.wait(60)
    assert http.post("/jobs", json=GENERATION).status_code == 429
    assert ended(http, start(http, REQUESTS["load"]))["state"] == "complete"
    assert http.get(f"/jobs/{keys[0]}").json()["state"] == "running"
    with ThreadPoolExecutor(1) as other:
        unloading = other.submit(http.post, "/models/unload", params={"model": first})
        assert ended(http, keys[-1])["state"] == "cancelled"
        gate.release(10_000)
        assert first not in [held["handle"] for held in unloading.result().json()["held"]]
