"""Many clients, rude clients and long use. The server must go on answering, and rightly."""

import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from support import tiny
from support.serving import serving, socket_to, wait_for

import rikugan as rk
from rikugan.core.memory import release_memory
from rikugan.server.settings import MOST_QUEUED_JOBS
from rikugan.views import quantities

LARGE_VIEW = {"type": "view", "view": "mlp", "layer": 0, "recording": "long"}


@pytest.fixture(scope="module")
def wide():
    return rk.Prober(tiny.llama(num_hidden_layers=1, intermediate_size=40_000), tiny.tokenizer())


@pytest.fixture
def wide_http(wide):
    """The recording "long" has a view of more chunks than the window."""
    with serving(wide) as http:
        http.post("/inference/run", json={"id": "long", "prompt": list(range(64))}).raise_for_status()
        yield http


def test_twenty_clients_get_their_own_numbers_while_one_is_stalled(wide, wide_http):
    def work(number):
        with socket_to(wide_http) as client:
            return [client.ask(type="run", prompt=[number, turn, 7])[1] for turn in range(3)]

    with socket_to(wide_http) as stalled, ThreadPoolExecutor(19) as pool:
        stalled.send(**LARGE_VIEW)
        stalled.socket.recv(timeout=60)
        answers = list(pool.map(work, range(19)))
        assert wide_http.get("/health").json() == {"ready": True}
    for number, heats in enumerate(answers):
        for turn, heat in enumerate(heats):
            np.testing.assert_allclose(heat, quantities.heat(wide.run([number, turn, 7]), range(3)), rtol=1e-4)


def test_a_connection_cut_in_mid_batch_costs_nothing(wide_http, caplog):
    for _ in range(3):
        with socket_to(wide_http) as client:
            client.send(**LARGE_VIEW)
            client.socket.send(client.socket.recv(timeout=60)[:4])
            client.socket.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            client.socket.socket.shutdown(socket.SHUT_RDWR)
    with socket_to(wide_http) as client:
        assert client.ask(**LARGE_VIEW)[1].shape == (64, 40_000)
    assert [record for record in caplog.records if record.name.startswith(("rikugan", "uvicorn"))] == []


def test_unloading_during_a_run_ends_it_and_keeps_its_tokens(http, gate):
    with socket_to(http) as client, ThreadPoolExecutor(1) as pool:
        gate.release(2)
        client.send(type="generate", id="cut", prompt="a b", max_tokens=40)
        client.send(type="run", prompt="b a", request=2)
        wait_for(lambda: http.get("/recording/frame/1?recording=cut").is_success)
        unloading = pool.submit(http.post, "/models/unload")
        while not unloading.done():
            gate.release()
            assert http.get("/health").status_code == 200
        while not (isinstance(told := client.receive(), dict) and told.get("request") == 2):
            pass
    assert (told["code"], unloading.result().json()["model"]) == ("CancelledError", None)
    assert 2 <= len(http.get("/recording/frames?recording=cut").json()) < 40
    assert "No model is loaded" in http.post("/inference/run", json={"prompt": "a"}).json()["detail"]


def test_a_full_queue_refuses_at_once_and_then_recovers(http, gate):
    job = {"prompt": "a", "wait": False}
    codes = [http.post("/inference/run", json=job).status_code for _ in range(MOST_QUEUED_JOBS + 1)]
    assert codes == [200] * MOST_QUEUED_JOBS + [429]
    http.post("/inference/cancel")
    gate.release(10)
    wait_for(lambda: http.post("/inference/run", json={"prompt": "a"}).status_code == 200)


@pytest.mark.slow
def test_a_thousand_runs_take_flat_memory():
    p, process, sizes = rk.Prober(tiny.llama(intermediate_size=1000), tiny.tokenizer()), psutil.Process(), []
    with serving(p, ring_bytes=20_000_000) as http, socket_to(http) as client:
        for number in range(1000):
            assert client.ask(type="run", prompt=[number % 250, *range(60)])[0]["final"]
            if number in (199, 999):
                release_memory()  # or the allocator's free pages, left by earlier tests, would count
                sizes.append(process.memory_info().rss)
    kept_whole = 800 * p.run([0, *range(60)]).nbytes
    assert sizes[1] - sizes[0] < 0.03 * kept_whole
