"""What a server keeps for the next one: recordings, images, results, investigations and the work of tabs."""

import io
import json
import zipfile
from pathlib import Path

import pytest
import torch
from PIL import Image
from support import tiny
from support.serving import serving, wait_for

import rikugan as rk
from rikugan.store.artifacts import RECIPES, RECORDINGS, RESULTS, TABS, Store
from rikugan.store.recordings import StoredRing

DATA = Path(__file__).parents[1] / "data"
EDIT = {"site": "blocks.1.hook_resid_post", "op": "scale", "tensors": {"value": 1 / 3}}
SAMPLED = {"prompt": "a b", "max_tokens": 5, "temperature": 1.5, "seed": 4, "edits": [EDIT], "wait": True}


def run(http, **body):
    return http.post("/inference/run", json=SAMPLED | body).json()["recording"]


def download(http, key, folder):
    answer = http.get("/export/recording", params={"recording": key})
    assert answer.is_success, answer.text
    (folder / "got").write_bytes(answer.content)
    return rk.Recording.load(folder / "got")


def probe(http):
    asked = {"method": "lens", "pairs": [{"clean": "a b"}]}
    key = http.post("/jobs", json=asked).json()["id"]
    wait_for(lambda: http.get(f"/jobs/{key}").json()["state"] == "complete")
    return key


def picture():
    Image.new("RGB", (9, 7), "teal").save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def keep(http, key, revision, over=(), **more):
    body = {"title": revision, "revision": revision, "over": list(over), "recordings": [], "page": {"is": revision}}
    return http.put(f"/tabs/{key}", json=body | more).json()["id"]


def test_a_recording_outlives_its_server_and_is_viewed_with_no_model(tmp_path):
    folder = tiny.save(tmp_path / "tiny")
    with serving(rk.Prober(tiny.gpt2(), tiny.tokenizer()), folders=(tmp_path,)) as http:
        wait_for(lambda: http.post("/models/tiny/load").is_success and http.get("/health").json()["ready"])
        key = run(http)
        assert Store().find(RECIPES, key)  # as soon as the run has answered
        wait_for(lambda: Store().find(RECORDINGS, key))  # with no shutdown
        seen = [http.get(f"/{path}?recording={key}").json() for path in ("inspect/head/1/2", "recording/frames")]
    with serving(rk.Prober(tiny.gpt2(), tiny.tokenizer())) as http:
        assert http.get("/recordings", params={"id": key}).json()[0]["model"] == rk.load(folder).shape.name
        assert http.get("/recordings", params={"id": "unknown"}).json() == []
        again = [http.get(f"/{path}?recording={key}").json() for path in ("inspect/head/1/2", "recording/frames")]
    assert again[0]["value"] == seen[0]["value"]
    assert [frame["generated_token"] for frame in again[1]] == [frame["generated_token"] for frame in seen[1]]


def test_past_the_budget_the_recipe_gives_the_same_tokens_and_numbers_and_a_save_never_fails(llama, tmp_path):
    with serving(llama, store_bytes=0, folders=(tmp_path,)) as http:
        keep(http, "tab", "one", recordings=["mine"])
        before = download(http, run(http, id="mine"), tmp_path)
        run(http, id="other")
        run(http, id="last")
    assert Store().paths(RECORDINGS) == []
    assert (bool(Store().find(RECIPES, "mine")), Store().find(RECIPES, "other")) == (True, None)
    with serving(rk.Prober(tiny.gpt2(), tiny.tokenizer()), folders=(tmp_path,)) as http:
        assert http.put("/investigations/work", json={"recordings": ["mine"], "page": {}}).is_success
    Store().remove(RECIPES, "mine")
    with serving(llama, folders=(tmp_path,)) as http:
        http.post("/investigations/work/open")
        after = download(http, "mine", tmp_path)
    assert (after.token_ids, after.edits) == (before.token_ids, before.edits)
    torch.testing.assert_close(after["blocks.2.hook_resid_post"], before["blocks.2.hook_resid_post"], atol=1e-3, rtol=0)


def test_an_id_that_is_used_again_never_gives_the_earlier_recording(llama):
    for prompt, budget in (("a", 10**9), ("b a", 0)):
        ring = StoredRing(10**9, Store(10**9), lambda: True)
        ring.put("same", recording := llama.run(prompt))
        if budget:
            ring.close()
    recalled = StoredRing(10**9, Store(), lambda: True).recall("same", llama.attach)
    assert (recalled.recording, recalled.recipe.token_ids) == (None, recording.recipe.token_ids)
    ring.close()


def test_an_investigation_holds_numbers_images_and_exact_edits_for_the_library_and_a_new_machine(
    llama, tmp_path, monkeypatch
):
    with serving(llama, folders=(tmp_path,)) as http:
        key, result, image = run(http), probe(http), http.put("/images", content=picture()).json()["id"]
        state = {"recordings": [key], "results": [result], "images": [image], "page": {"note": 1}}
        asked = state | {"results": [result, "gone"]}
        assert http.put("/investigations/work", json=asked).json()["missing"] == ["gone"]
        file, made = http.get(f"/results/{result}/file").content, download(http, key, tmp_path)

    saved = rk.Investigation.load(tmp_path / "work.investigation")
    assert saved.recordings[key].edits == made.edits
    assert saved.recordings[key].edits[0].tensors["value"] == torch.tensor(1 / 3)
    tiny.same_everywhere(llama.attach(saved.recordings[key]), llama.attach(made), 0)
    assert torch.equal(saved.results[result]["top_probs"], llama.lens.logit().run("a b")["top_probs"])
    assert (saved.image_files, saved.images[image].size) == ({image: picture()}, (9, 7))

    monkeypatch.setenv("RIKUGAN_HOME", str(tmp_path / "elsewhere"))
    with serving(llama, folders=(tmp_path,)) as http:
        assert http.post("/investigations/work/open").json() == state
        assert http.get(f"/jobs/{result}").json()["state"] == "complete"
        assert http.get(f"/results/{result}/file").content == file
    with serving(llama, folders=(tmp_path,)) as http:
        assert http.put("/investigations/again", json=state).json()["missing"] == []


def test_investigations_of_every_format_open_from_the_library(tmp_path):
    old = rk.Investigation.load(DATA / "format-1.investigation")
    assert [(each.number, each.parent) for each in old.runs] == [(1, None), (2, None), (3, 2)]
    assert [edit.op for edit in old.recordings[old.runs[1].shown].edits] == ["zero"]
    new = rk.Investigation.load(DATA / "format-2.investigation")
    assert [reply.kind for reply in new.chats[0][0].replies] == ["original", "changed", "control"]
    assert new.recordings[new.chats[0][0].replies[1].recording].edits
    assert (len(new.results), len(new.images)) == (1, 1)

    def with_manifest(**manifest):
        with zipfile.ZipFile(tmp_path / "made", "w") as archive:
            archive.writestr("investigation.json", json.dumps({"kind": "investigation", "recordings": []} | manifest))
        return rk.Investigation.load(tmp_path / "made")

    entries = [{"request": {"method": "patch", "options": {"over": "head"}}}]
    (entry,) = with_manifest(format_version=1, page={"probe": {"entries": entries}}).page["probe"]["entries"]
    assert entry["request"]["options"] == {"site": "z", "over": "head"}
    with pytest.raises(rk.FileError, match="Upgrade Rikugan"):
        with_manifest(format_version=3)
    with pytest.raises(rk.FileError, match="damaged"):
        with_manifest(format_version=1, page={}, recordings=["../outside"])
    (notes := tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(rk.FileError, match="not a Rikugan investigation"):
        old.save(notes)


def test_two_tabs_never_overwrite_each_other_and_what_they_refer_to_is_never_evicted(llama, tmp_path):
    with serving(llama, store_bytes=0, folders=(tmp_path,)) as http:
        result = probe(http)
        assert keep(http, "tab", "one") == keep(http, "tab", "two", ["one"], results=[result]) == "tab"
        copy = keep(http, "tab", "stale", ["one"])
        assert [http.get(f"/tabs/{key}").json()["page"]["is"] for key in ("tab", copy)] == ["two", "stale"]
        unwanted, _ = probe(http), probe(http)
        assert (bool(Store().find(RESULTS, result)), Store().find(RESULTS, unwanted)) == (True, None)
    with serving(llama, folders=(tmp_path,)) as http:
        assert {entry["title"] for entry in http.get("/tabs").json()} == {"two", "stale"}
        assert http.get(f"/results/{result}/file").is_success
        assert [entry["id"] for entry in http.delete("/tabs/tab").json()] == [copy]
        assert http.get("/tabs/tab").status_code == 404
    with serving(llama, folders=(DATA,)) as http:
        assert (http.get("/tabs").json(), len(Store().paths(TABS))) == ([], 1)


def test_a_data_folder_that_cant_be_written_costs_no_run(llama, tmp_path, monkeypatch):
    (file := tmp_path / "file").touch()
    monkeypatch.setenv("RIKUGAN_HOME", str(file))
    with serving(llama, folders=(tmp_path,)) as http:
        assert http.put("/investigations/work", json={"recordings": [run(http)], "page": {}}).is_success
        assert http.post("/investigations/work/open").is_success
