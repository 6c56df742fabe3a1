import json
import re
import threading

import pytest
import torch
from support import tiny
from support.serving import serving, socket_to, wait_for

import rikugan as rk
from rikugan.core.files import data_folder
from rikugan.methods.lenses.words import WordReader

HELLO = [{"role": "user", "content": "a b"}]


def hear(client):
    """Every answer up to the final one, or to an error."""
    heard = []
    while not heard or (heard[-1]["type"] == "words" and not heard[-1]["final"]):
        if (message := client.receive())["type"] != "status":
            heard.append(message)
    return heard


def speak(client, **message):
    client.send(**message)
    return hear(client)


def columns(heard, lens="logit"):
    return [column for message in heard if message["lens"]["id"] == lens for column in message["columns"]]


def test_a_turn_is_read_then_written_and_is_a_recording(llama, http):
    with socket_to(http) as client:
        heard = speak(client, type="chat", id="one", messages=HELLO, max_tokens=12, request=4)
        again = speak(client, type="words", recording="one")
        header, heat = client.ask(type="view", view="heat", recording="one")
        assert (header["info"]["lean"], heat.shape[0]) == (False, 3)
    rec, found = llama.chat(HELLO, 12), columns(heard)
    assert columns(again) == found
    assert "".join(c["token"] for c in found if not c["template"] and c["phase"] == "reading") == "a b"
    assert [c["said"] for c in found if c["phase"] == "generating"] == rec.tokens[rec.prompt_length :]
    assert (heard[-1]["reply"], heard[-1]["stop_reason"]) == ("".join(c["text"] for c in found), "max_tokens")
    probs = llama.lens.logit().logits(rec, [c["position"] for c in found]).softmax(-1)
    for index, column in enumerate(found):
        for layer, cell in enumerate(column["words"]):
            expected = probs[layer, index, [w["id"] for w in cell]].tolist()
            assert [w["prob"] for w in cell] == pytest.approx(expected, rel=1e-3)
    trace = http.get("/chat/trace", params={"recording": "one", "word": "b"}).json()
    tiny.close(torch.tensor(trace["prob"]), probs[..., trace["id"]])


def test_words_come_before_the_end_and_a_cancelled_reply_is_kept(http, request):
    with socket_to(http) as client:
        speak(client, type="chat", messages=HELLO, max_tokens=1)
        gate = request.getfixturevalue("gate")
        client.send(type="chat", id="slow", messages=HELLO, max_tokens=30)
        gate.release()
        early = client.receive()
        assert (early["columns"] != [], early["final"], early["stop_reason"]) == (True, False, None)
        http.post("/inference/cancel")
        gate.release(100)
        assert hear(client)[-1]["stop_reason"] == "cancelled"


def test_stopping_halts_the_reading_of_a_long_message(http, monkeypatch):
    read, begun, stopped, sizes = WordReader.read, threading.Event(), threading.Event(), []

    def held(self, rec, positions):
        sizes.append(len(positions))
        begun.set()
        stopped.wait(60)
        return read(self, rec, positions)

    def stored():
        """What is left to show without the model."""
        return [json.loads(file.read_text()) for file in data_folder("cache").rglob("*-long-*-logit.json")]

    monkeypatch.setattr(WordReader, "read", held)
    with socket_to(http) as client:
        client.send(type="chat", id="long", messages=[{"role": "user", "content": "c" * 30}], max_tokens=9)
        begun.wait(60)
        http.post("/inference/cancel")
        stopped.set()
        heard = hear(client)
        assert (sizes, heard[-1]["stop_reason"]) == ([16], "cancelled")
        assert columns(stored()) == columns(heard)
        again = speak(client, type="words", recording="long")
        assert columns(stored()) == columns(again)
    some, every = columns(heard), columns(again)
    assert some[:16] == every[:16]
    assert some[16:] == [column | {"words": [[], [], []]} for column in every[16:]]
    assert all(cell for column in every for cell in column["words"])
    assert (f"had read {len(every) - 16} of" in heard[-1]["notice"], again[-1]["notice"]) == (True, None)


def test_the_exported_script_repeats_turns_thoughts_and_controls(tmp_path):
    p = rk.load(folder := tiny.save(tmp_path))
    history = [*HELLO, {"role": "assistant", "content": "x"}, {"role": "user", "content": "'\"\n"}]
    jobs = [
        {"type": "chat", "id": "a", "messages": HELLO, "max_tokens": 6, "temperature": 0.7},
        {"type": "rethink", "id": "b", "recording": "a", "lens": "logit", "position": 7, "action": "swap", "word": "a"},
        {"type": "control", "id": "c", "recording": "b", "original": "a"},
        {"type": "rethink", "id": "d", "recording": "b", "lens": "logit", "position": 21, "action": "steer", "word": 9},
        {"type": "chat", "id": "e", "messages": history, "after": "a", "max_tokens": 3},
    ]
    jobs[1]["to"] = "b"
    with serving(p) as http, socket_to(http) as client:
        last = [speak(client, **job)[-1] for job in jobs][-1]
        served = [http.get("/recording/frames", params={"recording": job["id"]}).json() for job in jobs]
        steps = [{"model": str(folder), "revision": None, "dtype": "float32", "job": job} for job in jobs]
        exec(http.post("/export/python", json={"steps": steps}).text, names := {})
    assert last["reused"] > 10
    for number, frames in enumerate(served, 1):
        rec = names[f"rec{number}"]
        assert [frame["generated_token"] for frame in frames] == rec.tokens[rec.prompt_length :]


def test_a_fit_gives_a_lens_that_the_next_server_finds(llama, http):
    assert [lens["id"] for lens in http.get("/status").json()["lenses"]] == ["logit"]
    assert http.post("/jobs", json={"type": "fit", "prompts": 3}).json()["total"] == 3
    wait_for(lambda: http.get("/status").json()["fit"]["state"] == "complete")
    with serving(llama) as other, socket_to(other) as client:
        heard = speak(client, type="chat", messages=HELLO, max_tokens=3, lenses=["jacobian", "logit"])
    lens = heard[0]["lens"]
    assert (lens["n_prompts"], "sampled from the model itself" in lens["origin"]) == (3, True)
    assert len(columns(heard, "jacobian")) == len(columns(heard)) > 3


def test_unloading_stops_a_fit(http):
    http.post("/jobs", json={"type": "fit", "prompts": 10_000})
    assert http.post("/jobs", json={"type": "fit"}).status_code == 429
    assert http.post("/models/unload").json()["fit"] is None


def test_a_chat_exports_with_its_words_as_text(http):
    reply = {"recording": "a", "kind": "original", "label": "", "parent": None, "position": None}
    with socket_to(http) as client:
        heard = speak(client, type="chat", id="a", messages=HELLO, max_tokens=4)
    page = http.post("/export/chat", json={"turns": [{"user": "</script>", "chosen": 0, "replies": [reply]}]}).text
    chat = json.loads(re.search('id="rikugan-replay">(.*?)</script>', page)[1])["chat"]
    assert (chat["turns"][0]["user"], columns(chat["words"])) == ("</script>", columns(heard))


@pytest.mark.parametrize(
    ("message", "detail"),
    [
        ({"type": "chat", "messages": [{"role": "user", "content": " "}]}, "message is empty"),
        ({"type": "chat", "messages": HELLO * 10}, "outgrown the context"),
        ({"type": "chat", "messages": HELLO, "lenses": ["tuned"]}, "no tuned lens"),
        ({"type": "words", "recording": "none"}, "no recording none"),
    ],
)
def test_mistakes_are_named(http, message, detail):
    with socket_to(http) as client:
        assert detail in speak(client, **message)[-1]["detail"]


def test_a_machine_without_a_gpu_is_offered_the_small_model(llama):
    from rikugan.model.loading.options import LoadOptions

    with serving(llama, options=LoadOptions(device="cpu")) as http:
        found = http.get("/chat/recommended").json()
    assert (found["id"], found["fetch_lens"]) == ("HuggingFaceTB/SmolLM2-135M-Instruct", False)
