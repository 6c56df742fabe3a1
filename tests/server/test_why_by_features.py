"""A why by features through the server: finding a set, its graph's export, and edits of its features."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file
from support.serving import serving, socket_to
from support.traced import DATA, case

import rikugan as rk

pytestmark = pytest.mark.filterwarnings("ignore:These transcoders fit poorly")
IDS = [1, 17, 3, 22, 8]


@pytest.fixture
def served(tmp_path):
    p, found, _ = case("llama/cross-layer")
    shutil.copytree(DATA / "llama/cross-layer", tmp_path / "clt")
    with serving(p, folders=(tmp_path,)) as http:
        assert http.post("/inference/run", json={"prompt": IDS, "id": "r", "wait": True}).status_code == 200
        with socket_to(http) as client:
            told = client.perform(type="why", recording="r", dictionaries=["clt"], nodes=8, until="graph")
            yield http, client, told, p, found


def test_a_set_is_listed_and_its_graph_is_the_librarys(served, tmp_path):
    http, _, told, p, found = served
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "config.yaml").write_text("learning_rate: 0.1")
    assert [(each["name"], each["is_set"]) for each in http.get("/dictionaries").json()] == [("clt", True)]
    expected = json.loads(p.why(IDS, dictionaries=found).graph(8).to_circuit_tracer(tmp_path / "a.json").read_text())
    given = http.get(f"/whys/{told['id']}/circuit").json()
    assert given["qParams"] == expected["qParams"]
    assert [node["node_id"] for node in given["nodes"]] == [node["node_id"] for node in expected["nodes"]]
    assert [x["weight"] for x in given["links"]] == pytest.approx([x["weight"] for x in expected["links"]], abs=1e-4)


@pytest.mark.slow
def test_features_are_removed_and_scaled_by_name_until_their_files_change(served, tmp_path):
    http, client, told, p, found = served
    proof, [target] = told["result"]["proof"], told["result"]["question"]["target_ids"]

    def edits_of(parts, factor):
        return http.post(f"/whys/{told['id']}/edits", json={"parts": parts, "factor": factor})

    def prob_under(edits, key):
        assert client.perform(type="rerun", recording="r", edits=edits, id=key)["state"] == "complete"
        again = client.perform(type="why", recording=key, target=[target], dictionaries=["clt"], until="scores")
        return again["result"]["question"]["prob"]

    removal = edits_of(proof["culprits"], 0).json()
    assert not any(edit["tensors"] for edit in removal)
    assert prob_under(removal, "without") == pytest.approx(proof["prob_without"], rel=1e-3)

    feature, head = rk.WhyPart(**proof["culprits"][0]), {"kind": "head", "layer": 0, "index": 1, "position": 4}
    own = [*rk.scale_features(found, [feature], 3), rk.Edit.scale("blocks.0.attn.hook_z", 3, positions=[4], heads=[1])]
    scaled = edits_of([proof["culprits"][0], head], 3).json()
    assert sorted(edit["site"] for edit in scaled) == sorted(edit.site for edit in own)
    expected = p.run(IDS, edits=own).logits(-1).softmax(-1)[target]
    assert prob_under(scaled, "tripled") == pytest.approx(float(expected), rel=1e-3)

    assert "feature" in edits_of([{**proof["culprits"][0], "index": 10}], 0).json()["detail"]
    broken = http.post("/inference/run", json={"prompt": IDS, "edits": [{**removal[0], "params": {}}]})
    assert "must be sent as" in broken.json()["detail"]
    for file in (tmp_path / "clt").glob("W_dec_*"):
        save_file({name: -x for name, x in load_file(file).items()}, file)
    assert "files have changed" in http.post("/inference/run", json={"prompt": IDS, "edits": removal}).json()["detail"]
