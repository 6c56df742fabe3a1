import io
import json

import numpy as np
import pytest
import torch
from safetensors import safe_open
from support import tiny
from support.serving import serving

import rikugan as rk

HOSTILE = 'a"""\'\n</b>\\\x1b[2J=1+1'


def test_activations_carry_both_names_and_come_out_as_float32(tmp_path):
    p = rk.Prober(tiny.llama().bfloat16(), tiny.tokenizer())
    edit = rk.Edit.set("blocks.1.mlp.hook_post", 100_000, [1], neurons=[0])
    rec = p.run("a b", [edit])
    with serving(p) as http:
        http.post("/inference/run", json={"prompt": "a b", "edits": [edit.to_dict()]})
        (tmp_path / "a").write_bytes(http.get("/export/activations?first=1&last=2").content)
        arrays = np.load(io.BytesIO(http.get("/export/activations?first=1&last=2&format=npz").content))
        assert "backwards" in http.get("/export/activations?first=2&last=1").text
    with safe_open(tmp_path / "a", "pt") as file:
        described = json.loads(file.metadata()["sites"])
        assert described == json.loads(str(arrays["metadata"]))["sites"]
        assert described["blocks.2.attn.hook_z"]["hook_hf"] == "model.layers.2.self_attn.o_proj"
        assert {name.split(".")[1] for name in described} == {"1", "2"}
        for name in described:
            assert torch.equal(file.get_tensor(name), rec[name])
            assert torch.equal(torch.tensor(arrays[name]), rec[name])
    assert arrays["blocks.1.mlp.hook_post"][1, 0] == pytest.approx(100_000, rel=0.01)


def test_an_exported_recording_loads(http, llama, tmp_path):
    http.post("/inference/run", json={"prompt": "a b"})
    (tmp_path / "a").write_bytes(http.get("/export/recording").content)
    tiny.same_everywhere(llama.attach(rk.Recording.load(tmp_path / "a")), llama.run("a b"), 0)


def test_hostile_text_stays_text_in_an_exported_script(tmp_path):
    folder = tiny.save(tmp_path / 'it\'s "here"')
    p = rk.load(folder)
    with serving(p) as http:
        foreign = http.post("/inference/run", json={"prompt": "b", "max_tokens": 3, "wait": True}).json()["recording"]
        knockout = rk.Edit.set("blocks.0.attn.hook_attn_scores", -torch.inf, slice(2, None), keys=[0])
        jobs = [
            {"type": "run", "id": "a", "prompt": HOSTILE, "edits": [rk.Edit.skip(1, [2]).to_dict()]},
            {"type": "branch", "id": "b", "recording": "a", "at": 5, "max_tokens": 2, "edits": [knockout.to_dict()]},
        ]
        steps = [{"model": str(folder), "revision": None, "dtype": "float32", "job": job} for job in jobs]
        body = json.dumps({"steps": steps, "recordings": [foreign]})
        script = http.post("/export/python", content=body, headers={"Content-Type": "application/json"}).text
    assert "\x1b" not in script
    made = {}
    exec(script, made)
    assert made["rec1"].token_ids == p.generate("b", 3).token_ids[:-1]
    expected = p.run(HOSTILE, [rk.Edit.skip(1, [2])])
    tiny.same_everywhere(made["rec2"], expected, 0)
    tiny.same_everywhere(made["rec3"], p.branch(expected, 5, [knockout], 2), 0)


def test_an_investigation_outlives_its_server_and_is_never_overwritten_unasked(llama, tmp_path):
    with serving(llama, folders=(tmp_path,)) as http:
        key = http.post("/inference/run", json={"prompt": "a b", "max_tokens": 3, "wait": True}).json()["recording"]
        saved, before = {"recordings": [key], "page": {"note": "é"}}, http.get("/inspect/neuron/1/2").json()
        assert http.put("/investigations/première idée", json=saved).status_code == 200
        assert "exists" in http.put("/investigations/première idée", json={"recordings": [], "page": {}}).text
    with serving(llama, folders=(tmp_path,)) as http:
        assert "Did you mean 'première idée'" in http.post("/investigations/premiere idée/open").json()["detail"]
        assert http.post("/investigations/première idée/open").json() == saved
        assert http.get(f"/inspect/neuron/1/2?recording={key}").json() == before
        file = tmp_path / "première idée.investigation"
        file.write_bytes(file.read_bytes()[:-200])
        assert "truncated or damaged" in http.post("/investigations/première idée/open").json()["detail"]
