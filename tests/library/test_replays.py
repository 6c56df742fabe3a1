import base64
import json
import re
import zlib

import numpy as np
import pytest
import torch
from support import families, tiny
from support.tiny import IDS

import rikugan as rk
from rikugan.methods.why.presenting import reported
from rikugan.model.inputs.images import sample_image
from rikugan.views.export import html, replay
from rikugan.views.schema import Replay


def values(array):
    raw = zlib.decompress(base64.b64decode(array.data))
    return torch.tensor(np.frombuffer(raw, array.stored_as).astype("float32").reshape(array.header.shape))


def test_a_replay_gives_things_up_in_order_and_says_so():
    rec = rk.Prober(tiny.llama(intermediate_size=512, hidden_size=128)).generate(list(range(50)), 10)
    site, seen = "blocks.1.mlp.hook_post", []
    for budget in range(1_000_000, 50_000, -50_000):
        built = replay.build(rec, budget)
        assert len(built.model_dump_json().encode()) <= budget
        assert values(built.arrays["heat"]).shape == (3, 4, 59)
        notes = " ".join(built.omitted)
        if mlp := built.arrays.get("mlp/1"):
            half, start = mlp.stored_as == "float16", mlp.header.start
            assert torch.equal(values(mlp), (rec[site].half().float() if half else rec[site])[start:])
            state = (half, "stream/1" not in built.arrays, start > 0)
            assert state == ("float16" in notes, "cut coronal" in notes, f"tokens {start} to 58 only" in notes)
            seen.append(state)
    assert list(dict.fromkeys(seen)) == [
        (False, False, False),
        (True, False, False),
        (True, True, False),
        (True, True, True),
    ]
    with pytest.raises(rk.ArgumentError, match="Raise max_mb"):
        replay.build(rec, 1000)


@pytest.mark.parametrize(("length", "budget", "tokens"), [(20, 600_000, 8), (500, 400_000, 1)])
def test_a_large_models_replay_is_built_once_and_keeps_all_three_levels(monkeypatch, length, budget, tokens):
    sizes = {"num_hidden_layers": 24, "num_attention_heads": 16, "head_dim": 2, "intermediate_size": 1000}
    p = rk.Prober(tiny.llama(max_position_embeddings=512, **sizes))
    rec, packed, pack = p.run([at % 250 + 3 for at in range(length)], lean=length > 20), [], replay.pack
    monkeypatch.setattr(replay, "pack", lambda batch, half: packed.append(batch) or pack(batch, half=half))
    monkeypatch.setattr(replay, "_WEIGHTS_FOR_CONNECTIONS", p.shape.n_parameters)
    built = replay.build(rec, budget)
    assert 0.7 * budget < len(built.model_dump_json().encode()) <= budget
    assert len(packed) == len(built.arrays)

    layers = sorted(int(name[4:]) for name in built.arrays if name.startswith("mlp/"))
    notes, start = " ".join(built.omitted), built.arrays["mlp/23"].header.start
    assert 3 <= len(layers) < 24
    assert {0, 11, 23} <= set(layers)
    assert f"{len(layers)} of the 24 layers: layers {', '.join(map(str, layers))}." in notes
    assert length - start >= tokens
    assert f"tokens {start} to {length - 1} only" in notes
    assert "neuron of layer 23, at the last token" in notes
    for name in ("attention", "heads", "value_norms", "neuron_norms"):
        assert all(f"{name}/{layer}" in built.arrays for layer in layers)
    found = values(built.arrays["attention/11"]).nan_to_num(neginf=0)
    tiny.close(found, rec.read("blocks.11.attn.hook_pattern", range(start, length)), 1e-3)
    assert values(built.arrays["heat"]).shape == (24, 4, length)
    rounded = built.arrays["heat"].stored_as == "float16"
    assert rounded == ("level 1 is rounded" in notes) == (len(built.predictions) < length) == (length > 20)
    assert rounded == (f"Predictions are kept for tokens {min(built.predictions)} to {length - 1}" in notes)


def test_a_lean_recording_without_its_model_says_why_its_replay_has_no_detail(llama, tmp_path):
    llama.run(IDS, lean=True).save(tmp_path / "a.rikugan", lean=True)
    built = replay.build(rk.Recording.load(tmp_path / "a.rikugan"), 10**6)
    assert ("heat" in built.arrays, "mlp/1" in built.arrays) == (True, False)
    assert "needs its model" in " ".join(built.omitted)


def test_a_classifiers_replay_keeps_the_class_token_longest():
    rec = rk.Prober(*families.build("vit")).run(sample_image())
    built = replay.build(rec, 10**6)
    while built.arrays["mlp/1"].header.shape[0] == rec.n_positions:
        built = replay.build(rec, len(built.model_dump_json().encode()) - 1)
    kept = built.arrays["mlp/1"].header.shape[0]
    assert f"tokens 0 to {kept - 1} only" in " ".join(built.omitted)
    assert "at the class token" in " ".join(built.omitted)
    assert torch.equal(values(built.arrays["mlp/1"]), rec["blocks.1.mlp.hook_post"].half().float()[:kept])
    tiny.close(values(built.arrays["attention/1"]), rec["blocks.1.attn.hook_pattern"][:, :kept], 1e-3)


def test_a_value_past_float16_keeps_its_array_in_float32(llama):
    rec = llama.run(IDS, [rk.Edit.set("blocks.1.mlp.hook_post", 100_000, [3], neurons=[0])])
    plan = replay._Plan(half=True, streams=False, detailed=range(len(IDS)))
    arrays = dict(array for layer in (0, 1) for array in replay._details(rec, plan, layer))
    assert (arrays["mlp/0"].stored_as, arrays["mlp/1"].stored_as) == ("float16", "float32")
    assert values(arrays["mlp/1"])[3, 0] == 100_000


def test_a_site_adds_to_itself_and_never_overwrites_another(llama, tmp_path):
    html.write_site(tmp_path / "site", {"one": llama.run("</script> a")})
    html.write_site(tmp_path / "site", {"two": llama.run("b")})
    listed = re.search('id="rikugan-site">(.*?)</script>', (tmp_path / "site" / "index.html").read_text())[1]
    assert [entry["url"] for entry in json.loads(listed)] == ["replays/one.json", "replays/two.json"]
    (tmp_path / "index.html").write_text("mine")
    with pytest.raises(rk.FileError, match="left as it is"):
        html.write_site(tmp_path, {})
    assert (tmp_path / "index.html").read_text() == "mine"


def embedded(file):
    return Replay.model_validate_json(file.read_text().rpartition('id="rikugan-replay">')[2].partition("</script>")[0])


@pytest.mark.slow
def test_a_replay_holds_the_why_of_its_last_prediction_or_those_that_it_is_given(llama, tmp_path):
    rec, file = llama.generate(IDS[:6], 3), tmp_path / "a.html"
    rec.to_html(file)
    (held,) = embedded(file).whys
    assert (held.report.question.position, held.report.question.target_ids) == (7, rec.token_ids[8:])
    assert None not in (held.report.proof, held.report.diagram)
    why = llama.why(rec, position=4, prove=False)
    rec.to_html(file, why=why)
    built = embedded(file)
    assert [each.report for each in built.whys] == [why.report()]
    assert torch.equal(values(built.arrays["why/why-1/mlp/2"])[1:], why["neuron"][2, 1:])
    assert torch.equal(values(built.arrays["why/why-1/heat"])[:, 1, 1:5], why["attention"][:, 1:])
    rec.to_html(file, why=False)
    assert embedded(file).whys == []
    edited = llama.run(rec.token_ids, edits=rk.Edit.skip(1))
    for other, cause in ((llama.run(IDS[1:]), "another input"), (edited, "other edits")):
        with pytest.raises(rk.ArgumentError, match=cause):
            other.to_html(file, why=why)
    with pytest.raises(rk.ArgumentError, match="other edits"):
        rec.to_html(file, why=llama.why(edited, position=4, prove=False))


def test_a_whys_scores_give_way_to_the_budget_and_its_report_stays():
    p = rk.Prober(tiny.llama(intermediate_size=512))
    rec, seen = p.run(list(range(30))), []
    why = p.why(rec, prove=False)
    for budget in (1_000_000, 450_000, 150_000, 35_000):
        built = replay.build(rec, budget, whys=[reported("w", why, rec)])
        assert len(built.model_dump_json().encode()) <= budget
        assert built.whys[0].report == why.report()
        mlp, notes = built.arrays.get("why/w/mlp/1"), " ".join(note for note in built.omitted if "why" in note)
        seen.append(mlp and (mlp.stored_as, mlp.header.start > 0))
        assert (seen[-1] == ("float32", False)) == (not notes)
        if mlp and (start := mlp.header.start):
            assert torch.equal(values(mlp), why["neuron"][1, start:].half().float())
            assert f"tokens {start} to 29" in notes
    assert seen == [("float32", False), ("float16", False), ("float16", True), None]


def test_a_why_of_one_image_is_not_shown_on_another(tmp_path):
    p = rk.Prober(*families.build("vit"))
    why = p.why(sample_image(), prove=False)
    p.run(sample_image()).to_html(tmp_path / "a.html", why=why)
    assert values(embedded(tmp_path / "a.html").arrays["why/why-1/heat"])[:, :3].isfinite().all()
    with pytest.raises(rk.ArgumentError, match="another input"):
        p.run(sample_image().rotate(90)).to_html(tmp_path / "a.html", why=why)
