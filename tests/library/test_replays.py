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
from rikugan.model.inputs.images import sample_image
from rikugan.views import html, replay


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
