import json
import weakref
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import tiny
from support.tiny import IDS, close, same_everywhere

import rikugan as rk
from rikugan.recording.ring import Ring

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture
def saved(llama, tmp_path):
    llama.generate(IDS, max_tokens=3).save(tmp_path / "a.rikugan")
    return tmp_path / "a.rikugan"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_saved_recording_is_whole_and_can_be_branched(p, dtype, tmp_path):
    p = rk.Prober(p.model.to(dtype), p.processor)
    edits = [
        rk.Edit.add("blocks.1.hook_resid_pre", torch.randn(32), slice(4, None)),
        rk.Edit.zero("blocks.0.attn.hook_pattern", [10], keys=[1]),
    ]
    rec = p.generate(IDS, 6, temperature=1.0, seed=7, edits=edits)
    rec.save(tmp_path / "a.rikugan")
    loaded = rk.Recording.load(tmp_path / "a.rikugan")
    assert (loaded.recipe, loaded.shape, loaded.tokens, loaded.text) == (rec.recipe, rec.shape, rec.tokens, rec.text)
    assert loaded.predictions(2, k=20) == rec.predictions(2, k=20)
    assert torch.equal(loaded["blocks.0.attn.hook_pattern"], rec["blocks.0.attn.hook_pattern"])
    assert torch.equal(loaded.neuron_norms(1), rec.neuron_norms(1))
    for needs_weights in (lambda: loaded.logits(-1), lambda: loaded["blocks.0.mlp.hook_in"]):
        with pytest.raises(rk.DetachedError, match=r"p\.attach"):
            needs_weights()
    loaded.save(tmp_path / "a.rikugan")
    assert p.branch(loaded, at=11).token_ids == rec.token_ids
    same_everywhere(p.attach(loaded), rec, 0)


def test_a_detached_recording_lets_its_model_go():
    p = rk.Prober(tiny.llama())
    rec, model = p.generate(IDS, 3), weakref.ref(p.model)
    top = rec.predictions(0)
    del p
    assert model() is not None
    rec.detach()
    assert model() is None
    assert rec.predictions(0) == top
    assert rec.frame(0).predictions() == rec.predictions(8)


def test_a_function_edit_is_viewable_but_not_repeatable_once_saved(llama, tmp_path):
    rec = llama.run(IDS, [rk.Edit.fn("blocks.0.hook_mlp_out", torch.tanh)])
    rec.save(tmp_path / "a.rikugan")
    loaded = rk.Recording.load(tmp_path / "a.rikugan")
    assert not loaded.repeatable
    with pytest.raises(rk.EditError, match="Python function"):
        llama.branch(loaded, at=5)


def test_another_models_recording_cant_be_attached(saved):
    with pytest.raises(rk.ArgumentError, match="other weights"):
        rk.Prober(tiny.llama(seed=1)).attach(rk.Recording.load(saved))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: b"<html>not found</html>", "not a Rikugan recording"),
        (lambda data: data[:-99] + bytes([data[-99] ^ 1]) + data[-98:], "checksum"),
        (lambda data: data.replace(b'prompt_length\\": 9', b'prompt_length\\": 8'), "checksum"),
    ],
)
def test_a_damaged_file_is_refused(saved, damage, message):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(rk.FileError, match=message):
        rk.Recording.load(saved)


def test_a_newer_or_foreign_file_is_refused(saved, tmp_path):
    with safe_open(saved, "pt") as file:
        document = json.loads(file.metadata()["rikugan"]) | {"format_version": 99}
    save_file(load_file(saved), tmp_path / "new", {"rikugan": json.dumps(document)})
    save_file({"w": torch.ones(1)}, tmp_path / "weights")
    for name, message in (("new", "version 99.*Upgrade"), ("weights", "not a Rikugan recording"), ("none", "no file")):
        with pytest.raises(rk.FileError, match=message):
            rk.Recording.load(tmp_path / name)


def test_a_failed_save_leaves_the_old_file_and_no_litter(llama, saved, monkeypatch):
    def full_disk(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr("rikugan.core.tensorfile.save_file", full_disk)
    with pytest.raises(rk.FileError, match="No space left"):
        llama.run(IDS).save(saved)
    assert (saved.read_bytes(), list(saved.parent.iterdir())) == (before, [saved])


def test_format_1_still_opens():
    rec = rk.Recording.load(DATA / "format-1.rikugan")
    assert (rec.n_frames, rec.tokens[:3], rec.edits[0].heads) == (3, ["<s>", " a", " b"], (1,))
    pattern, v = rec["blocks.0.attn.hook_pattern"], rec["blocks.0.attn.hook_v"]
    close(torch.einsum("qk,kd->qd", pattern[0], v[:, 0]), rec["blocks.0.attn.hook_z"][:, 0])
    assert not rec["blocks.0.attn.hook_z"][:, 1].any()
    assert rec.predictions()[0].id == rec.token_ids[-1]
    assert rk.ProbeResult.load(DATA / "format-1-result").axes["hook_embed"] == ("token", "d_model")


def test_the_ring_drops_the_oldest_keeps_its_recipe_and_counts_shared_memory_once(llama):
    first, second = llama.generate(IDS, 20), llama.generate(IDS[::-1], 20)
    ring = Ring(int(first.nbytes * 1.5))
    ring.put("first", first)
    ring.put("branch", llama.branch(first, at=27))
    assert ring.get("first").recording is first
    assert ring.nbytes < first.nbytes * 1.2
    ring.put("second", second)
    assert [entry.recording for entry in ring.entries().values()] == [None, None, second]
    assert ring.get("first").recipe == first.recipe
