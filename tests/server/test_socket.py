import threading

import numpy as np
import pytest
import torch
from support import tiny
from support.serving import serving, socket_to
from support.tiny import close
from websockets.exceptions import ConnectionClosed

import rikugan as rk
from rikugan.views import quantities


@pytest.fixture(scope="module")
def wide():
    """One layer's MLP view is 20 chunks, more than the window."""
    return rk.Prober(tiny.llama(num_hidden_layers=1, intermediate_size=40_000), tiny.tokenizer())


def test_run_needs_no_handshake_and_is_answered_by_level_1(http, llama):
    with socket_to(http) as client:
        header, heat = client.ask(type="run", prompt="a b")
    assert (header["zoom_level"], header["dtype"], header["axes"], header["final"]) == (
        1,
        "float32",
        ["layer", "part", "pos"],
        True,
    )
    assert {"model", "hook", "hook_hf", "timestep", "seq_position", "normalization"} <= header.keys()
    close(torch.tensor(heat), quantities.heat(llama.run("a b"), range(3)))


def test_a_generation_streams_and_views_answer_meanwhile(http, gate):
    with socket_to(http) as client:
        client.send(type="generate", prompt="a b", max_tokens=4, request=7)
        gate.release()
        first = client.receive()
        assert (first[0]["request"], first[0]["final"], first[0]["info"]["n_frames"]) == (7, False, 1)
        assert client.ask(type="view", view="attention", layer=0, head=1)[0]["shape"] == [1, 3, 3]
        gate.release(3)
        streamed = np.zeros((3, 4, 6), "float32")
        for header, heat in [first, *client.finish()]:
            streamed[..., header["start"] : header["start"] + heat.shape[2]] = heat
        assert header["info"]["stop_reason"] == "max_tokens"
        assert np.array_equal(streamed, client.ask(type="view", view="heat")[1])


def test_a_slow_view_holds_up_no_other_client(http, monkeypatch):
    begun, ended, moments = threading.Event(), threading.Event(), quantities.moments
    monkeypatch.setattr(quantities, "moments", lambda *given: (begun.set(), ended.wait(), moments(*given))[-1])
    with socket_to(http) as slow, socket_to(http) as other:
        try:
            slow.send(type="view", view="mlp", layer=0)
            assert begun.wait(60)
            assert other.ask(type="view", view="stream", layer=0)[0]["view"] == "stream"
        finally:
            ended.set()
        assert slow.receive()[0]["view"] == "mlp"


def test_a_client_that_comes_back_finds_its_generation(http, gate):
    with socket_to(http) as client:
        gate.release()
        key = client.ask(type="generate", prompt="a b", max_tokens=9)[0]["recording"]
    with socket_to(http) as client:
        assert client.ask(type="follow", recording=key)[0]["start"] == 0
        gate.release(8)
        assert client.finish()[-1][0]["info"]["n_frames"] == 9


def test_rerun_and_branch_carry_their_edits(http, llama):
    edit = rk.Edit.scale("blocks.0.attn.hook_z", -4, slice(3, None), heads=[1])
    parent = llama.generate("a b", 6)
    with socket_to(http) as client:
        client.send(type="generate", prompt="a b", max_tokens=6, id="parent")
        client.finish()
        heat = client.ask(type="rerun", edits=[edit.to_dict()])[1]
        close(torch.tensor(heat), quantities.heat(llama.rerun(parent, [edit]), range(8)))
        client.send(type="branch", recording="parent", at=4, edits=[edit.to_dict()])
        assert client.finish()[-1][0]["info"]["token_ids"] == llama.branch(parent, 4, [edit]).token_ids
        assert "already" in client.ask(type="run", prompt="c", id="parent")["detail"]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("{", "Invalid JSON"),
        ("[" * 100_000, "the limit is 64 levels"),
        ("[1]", "object"),
        ('{"type": "dance", "request": 3}', "dance"),
        ('{"type": "run"}', "prompt"),
        ('{"type": "run", "prompt": "a", "trust_remote_code": true}', "trust_remote_code"),
        ('{"type": "view", "view": "attention"}', "Give layer"),
        ('{"type": "view", "view": "attention", "layer": 0, "head": 4}', "from 0 to 3"),
        ('{"type": "view", "view": "mlp", "layer": 0, "start": 999}', "not a range"),
        (b"\x00\x01", "4-byte"),
    ],
    ids=range(10),
)
def test_a_malformed_message_gets_an_error_and_the_connection_lives(http, message, cause):
    with socket_to(http) as client:
        key = client.ask(type="run", prompt="a")[0]["recording"]
        client.socket.send(message)
        answer = client.receive()
        assert (answer["type"], answer["request"]) == ("error", 3 if cause == "dance" else None)
        assert cause in answer["detail"]
        client.socket.send(b"\xff\xff\xff\xff")  # an acknowledgement of nothing is ignored
        assert client.ask(type="follow")[0]["recording"] == key


def test_a_client_that_never_acknowledges_gets_one_window_and_slows_no_other(wide):
    with serving(wide, ack_timeout=3) as http, socket_to(http, max_queue=None) as stalled, socket_to(http) as other:
        key = other.ask(type="run", prompt=list(range(64)))[0]["recording"]
        stalled.send(type="view", view="mlp", layer=0, normalization="none")
        header, found = other.ask(type="view", view="mlp", layer=0, normalization="none")
        assert other.chunks[-1][1:] == (19, 20)
        assert np.array_equal(found, wide.run(list(range(64)))[header["hook"]].numpy())
        answer = stalled.receive(acknowledge=False)
        assert (len(stalled.chunks), answer["code"]) == (16, "AckTimeout")
        with pytest.raises(ConnectionClosed):
            stalled.receive()
        assert other.ask(type="follow", recording=key)[0]["final"]


def test_a_newer_view_replaces_one_that_is_still_waiting(wide):
    with serving(wide) as http, socket_to(http, max_queue=None) as client:
        client.ask(type="run", prompt=list(range(64)))
        client.send(type="view", view="mlp", layer=0)
        held = [client.socket.recv() for _ in range(16)]
        for position in range(5):
            client.send(type="view", view="sources", layer=0, head=0, position=position, request=position)
        assert client.ask(type="status")["type"] == "status"
        for chunk in held:
            client.socket.send(chunk[:4])
        for _ in range(4):
            client.socket.recv()
        assert [client.receive() for _ in range(4)] == [{"type": "superseded", "request": n} for n in range(4)]
        assert client.receive()[0]["seq_position"] == 4
