import pytest
import torch
from support import indexing
from support.serving import complaint, serving, socket_to
from support.tiny import close

import rikugan as rk
from rikugan.server.features import discovery

TEXT = "a bad cab dabbed a babe and a bee bade a dab of jam on the quiz " * 8
CORPUS = {"source": "file:book.txt", "window": 16, "windows": 20}
CHAT = [{"role": "user", "content": "a cab"}]


def answer(client, **message):
    client.send(**message)
    while True:
        told = client.receive()
        told = told if isinstance(told, dict) else told[0]
        if told.get("type") != "status" and told.get("final", True):
            return told


@pytest.fixture(params=["features", "neurons"])
def built(request, http, llama, tmp_path):
    """(its entry, the library's Index, a recording's values of every unit)"""
    (tmp_path / "book.txt").write_text(TEXT)
    site, sae = "blocks.1.attn.hook_z", None
    if request.param == "features":
        sae = llama.sae.topk(site="blocks.1.hook_resid_post", features=24, k=4).fit([TEXT], tokens=2000, progress=False)
        sae.save(tmp_path / "small.sae")
    with socket_to(http) as client:
        units = {"site": site} if sae is None else {"dictionary": "small.sae"}
        entry = client.perform(type="index", corpus=CORPUS, **units)["result"]
    assert http.get("/indexes").json() == [entry]
    return entry, llama.indexes()[0], lambda rec: rec[site].flatten(1) if sae is None else sae.encode(rec[sae.site])


def test_cards_active_units_searches_and_labels_are_the_librarys(http, llama, built):
    (entry, index, values_of), rec = built, llama.run("a bad cab")
    http.post("/inference/run", json={"id": "r", "prompt": "a bad cab"})
    at, values = f"/indexes/{entry['id']}", values_of(rec)
    active = http.get(f"{at}/active?position=3&most=3").json()
    assert [each["unit"] for each in active["units"]] == values[3].abs().topk(3).indices.tolist()
    assert (active["ordinary"], http.get(f"{at}/active?position=0").json()["ordinary"]) == (True, False)
    unit = active["units"][0]["unit"]
    card = http.get(f"{at}/units/{unit}?recording=r").json()
    close(torch.tensor(card["series"]), values[:, unit])
    assert [each["activation"] for each in card["top"]] == [each.activation for each in index.unit(unit).top]
    assert bool(card["promoted"]) == (entry["explained_variance"] is not None) == (index.dictionary is not None)
    assert [each["unit"] for each in http.get(f"{at}/search?q=b").json()] == [each.unit for each in index.search("b")]
    http.put(f"{at}/units/{unit}/label", json={"text": "<b>cabs</b>"}).raise_for_status()
    assert index.labels == {unit: "<b>cabs</b>"}
    assert [each["label"] for each in http.get(f"{at}/search").json()] == ["<b>cabs</b>"]
    assert "no unit 999" in http.get(f"{at}/units/999").json()["detail"]
    assert http.get("/indexes/other/search").status_code == 404


def test_an_ablation_a_steered_reply_and_its_control_repeat_in_a_script(http, llama, built, monkeypatch):
    (entry, index, values_of), plain = built, llama.run("a bad cab")
    unit, site = int(values_of(plain)[3].argmax()), entry["output_site"]
    edit = {"site": site, "op": "indexed", "positions": [3], "params": {"index": entry["id"], "unit": unit, "clamp": 0}}
    jobs = [
        {"type": "run", "id": "ablated", "prompt": "a bad cab", "edits": [edit]},
        {"type": "chat", "id": "turn", "messages": CHAT, "max_tokens": 5},
        {
            "type": "steer_unit",
            "id": "steered",
            "recording": "turn",
            "index": entry["id"],
            "unit": unit,
            "strength": 30,
            "position": 2,
        },
        {"type": "control", "id": "control", "recording": "steered", "original": "turn"},
    ]
    with socket_to(http) as client:
        told = [answer(client, **job) for job in jobs]
    monkeypatch.setattr(rk, "load", lambda *_, **__: llama, raising=False)
    steps = [{"model": "tiny", "revision": None, "dtype": "float32", "job": job} for job in jobs]
    exec(http.post("/export/python", json={"steps": steps}).text, names := {})
    ablated, turn, steered, control = (names[f"rec{n}"] for n in (1, 2, 3, 4))
    assert [each["reply"] for each in told[1:]] == [rec.continuation for rec in (turn, steered, control)]
    assert steered.continuation != turn.continuation
    direction = torch.eye(entry["n_units"])[unit] if index.dictionary is None else index.dictionary.direction(unit)
    close((plain[site] - ablated[site])[3].flatten(), values_of(plain)[3, unit] * direction)
    moved, pushed = ((rec[site][2] - turn[site][2]).flatten() for rec in (steered, control))
    close(moved, 30 * index.unit(unit).robust_maximum * direction, 1e-3)
    close(pushed.norm(), moved.norm(), 1e-3)
    assert abs(torch.cosine_similarity(pushed, moved, 0)) < 0.8


@pytest.mark.parametrize(
    ("units", "said"),
    [({}, "either a site"), ({"dictionary": "../a.sae"}, "no dictionary"), ({"site": "blocks.9.hook_mlp_out"}, "9")],
)
def test_a_mistaken_index_is_named(http, tmp_path, units, said):
    (tmp_path / "book.txt").write_text(TEXT)
    with socket_to(http) as client:
        told = client.perform(type="index", corpus=CORPUS, **units)
    assert "InternalError" not in told.values()
    assert said in complaint(told)


def test_dictionaries_and_indexes_are_found_inside_the_folders_and_nowhere_else(llama, tmp_path, monkeypatch):
    first, second, outside = (tmp_path / name for name in ("first", "second", "outside"))
    scope, own = "scope/layer_1/width_16k/l0_7", indexing.dictionary()
    for file in (f"{scope}/params.npz", "a.sae", "notes.txt", ".hidden/b.sae", "1/2/3/4/5/6/deep.sae"):
        (first / file).parent.mkdir(parents=True, exist_ok=True)
        (first / file).write_bytes(b"abc")
    for folder in (second, outside):
        folder.mkdir()
        own.write(folder / "a.sae")
    (first / "link").symlink_to(outside)
    (first / "link.sae").symlink_to(outside / "a.sae")
    for units, out in ((own, first / "runs" / "kept"), (own, first / "damaged"), (indexing.SITE, outside)):
        llama.index(units, indexing.documents(4), out, progress=False)
    (first / "damaged" / "dictionary.sae").write_bytes(b"")
    with serving(llama, folders=(first, second)) as http:
        assert {each["name"]: each["size_bytes"] for each in http.get("/dictionaries").json()} == {
            "a.sae": 3,
            scope: 3,
            str(second / "a.sae"): (second / "a.sae").stat().st_size,
        }
        with pytest.warns(rk.RikuganWarning, match="passed over"):
            assert [each["site"] for each in http.get("/indexes").json()] == [indexing.STREAM]
        monkeypatch.setattr(discovery, "MOST_LOOKED_AT", len(list(first.iterdir())))
        assert scope not in [each["name"] for each in http.get("/dictionaries").json()]
