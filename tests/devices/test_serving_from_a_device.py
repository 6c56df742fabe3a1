"""The server's main job, from its own threads: run, look, ask a method, edit, chat and save."""

import pytest
from support import tiny
from support.serving import serving, socket_to
from support.workloads import HELLO, alike

import rikugan as rk

PAIR = {"clean": "a b a", "corrupt": "b b a", "answer": " a", "wrong": " b"}
VIEWS = [{"view": "heat"}, {"view": "attention", "layer": 2}, {"view": "sources", "layer": 1, "head": 1, "position": 2}]


def main_job(model, folder):
    with serving(rk.Prober(model, tiny.tokenizer()), folders=(folder,)) as http, socket_to(http) as client:

        def recorded(**message):
            client.send(**message)
            return client.finish()[-1][0]["recording"]

        keys = [recorded(type="generate", prompt="a b a", max_tokens=2)]
        keys.append(recorded(type="rerun", recording=keys[0], edits=[{"site": "blocks.1.hook_mlp_out", "op": "zero"}]))
        found = [client.ask(type="view", recording=key, **view)[1] for key in keys for view in VIEWS]
        found.append(http.get("/inspect/head/2/1").json()["value"])
        job = client.perform(type="probe", method="patch", pairs=[PAIR])
        assert job["state"] == "complete", job
        folder.joinpath("result").write_bytes(http.get(f"/results/{job['id']}/file").content)
        client.send(type="chat", messages=HELLO, max_tokens=2)
        while not (told := client.receive()).get("final"):
            assert told["type"] != "error", told
        assert http.put("/investigations/work", json={"recordings": keys, "page": {}}).status_code == 200
        return found, rk.ProbeResult.load(folder / "result"), told["reply"]


@pytest.fixture(scope="module")
def on_the_cpu(tmp_path_factory):
    return main_job(tiny.llama().cpu(), tmp_path_factory.mktemp("cpu"))


def test_the_page_gets_what_it_gets_from_the_cpu(place, on_the_cpu, tmp_path):
    alike(main_job(place(tiny.llama()), tmp_path), on_the_cpu)
