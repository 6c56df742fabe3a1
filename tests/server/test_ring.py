"""What the server keeps in memory, and how much of each recording."""

import numpy as np
import pytest
from support import tiny
from support.serving import serving, socket_to, wait_for

import rikugan as rk

VIEWS = [
    {"view": "heat"},
    *({"view": view, "layer": 1} for view in ("attention", "heads", "mlp", "stream", "neurons")),
    {"view": "sources", "layer": 1, "head": 2},
]
EDIT = {"site": "blocks.0.attn.hook_z", "op": "zero", "heads": [1]}


def make(client, key, **request):
    client.send(**{"type": "run", "id": key, "prompt": tiny.IDS * 4, **request})
    client.finish()


def in_memory(http):
    return {entry["id"] for entry in http.get("recordings").json() if entry["stored"]}


def test_what_is_on_show_is_never_evicted_and_lean_views_are_the_same(llama):
    with serving(llama, ring_bytes=1, store_bytes=0) as http, socket_to(http) as client:
        for key, lean in (("", None), ("full-", False)):
            make(client, f"{key}a", lean=lean)
            make(client, f"{key}b", lean=lean, edits=[EDIT])
        shown = {}
        for key in ("full-", ""):
            shown[key] = [client.ask(type="view", recording=f"{key}b", against=f"{key}a", **view)[1] for view in VIEWS]
            client.ask(type="view", view="predictions", recording=f"{key}a")
            http.post("inference/run", json={"prompt": "another client's"}).raise_for_status()
            assert {f"{key}a", f"{key}b"} <= in_memory(http)
        assert "full-a" not in in_memory(http)
        for found, expected in zip(*shown.values(), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-4)
        sizes = {key: http.post("export/forecast", json={"recordings": [key]}).json() for key in ("a", "b")}
        assert all(size["opens_whole"] for size in sizes.values())
        assert all(0 < size["computed_bytes"] < size["size_bytes"] for size in sizes.values())
        notes = http.get("export/recording", params={"recording": "a", "lean": True}).headers["Rikugan-Notes"]
        assert "It is lean" in notes
        client.socket.close()
        wait_for(lambda: len(in_memory(http)) == 1)


def test_a_chat_is_lean_and_stays_viewable_when_its_model_is_unloaded(tmp_path, monkeypatch):
    p = rk.Prober(tiny.llama(), tiny.tokenizer())
    p.binding.watch.private = True
    messages = [{"role": "user", "content": "a b"}]
    full = p.chat(messages, 4)
    monkeypatch.setattr("rikugan.recording.saving.MOST_WHOLE_BYTES", full.save_plan().n_bytes * 1.5)
    with serving(p, folders=(tmp_path,)) as http, socket_to(http) as client:
        for key in ("old", "new"):
            client.send(type="chat", id=key, messages=messages, max_tokens=4)
            while not client.receive()["final"]:
                pass
        told = http.post("export/forecast", json={"recordings": ["old", "new"]}).json()
        assert (told["opens_whole"], told["can_be_whole"]) == (False, True)
        assert "1 of its 2 recordings are lean" in told["message"]
        http.post("models/unload").raise_for_status()

        def view(**asked):
            client.send(type="view", **asked)
            while isinstance(answer := client.receive(), dict) and answer["type"] == "status":
                pass
            return answer

        mlp = {"view": "mlp", "layer": 1, "normalization": "none"}
        assert view(recording="new", **mlp)[1] == pytest.approx(full["blocks.1.mlp.hook_post"].numpy(), abs=1e-4)
        assert view(recording="old", view="heat")[1] == pytest.approx(view(recording="new", view="heat")[1], abs=1e-4)
        assert view(recording="old", **mlp)["remedy"]["action"] == "load_model"
