"""Loading from a folder or the cache. Downloads are in test_hub.py."""

import json
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import tiny
from support.hub import running, unplug
from support.serving import COMMAND

import rikugan as rk


@pytest.mark.slow
def test_with_no_network_the_command_prints_one_message(tmp_path, monkeypatch):
    with running(monkeypatch, tmp_path):
        unplug(monkeypatch)
        done = subprocess.run([*COMMAND, "run", "gpt2", "Hi"], capture_output=True, text=True)
    assert done.returncode == 1
    assert len(done.stderr.splitlines()) == 1, done.stderr
    assert "hub can't be reached" in done.stderr


def test_with_no_network_a_downloaded_model_still_loads(gpt2, monkeypatch):
    unplug(monkeypatch)
    assert rk.load("gpt2", device="cpu").run("Hello").token_ids == [15496]


def test_a_folder_has_no_revision(tmp_path):
    folder = tiny.save(tmp_path / "snapshots" / "final")
    assert rk.load(folder).shape.revision is None
    with pytest.raises(rk.ArgumentError, match="is a folder, so it has no revision 'step1000'"):
        rk.load(folder, revision="step1000")


def test_a_pickled_checkpoint_loads_beside_other_safetensors(tmp_path):
    tiny.save(tmp_path, model := tiny.llama())
    (tmp_path / "model.safetensors").rename(tmp_path / "result.safetensors")
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert rk.load(tmp_path).shape.fingerprint == rk.Prober(model).shape.fingerprint


def test_a_half_precision_checkpoint_loads_as_float32_on_a_cpu(tmp_path):
    folder = tiny.save(tmp_path, tiny.llama().bfloat16())
    assert rk.load(folder, device="cpu").model.dtype == torch.float32
    assert rk.load(str(folder), dtype="bf16").run("a b").shape.dtype == "bfloat16"


def test_broken_folders_are_refused(tmp_path):
    folder = tiny.save(tmp_path / "model")
    weights = folder / "model.safetensors"
    save_file({name: value for name, value in load_file(weights).items() if "lm_head" not in name}, tmp_path / "w")
    (tmp_path / "w").replace(weights)
    with pytest.raises(rk.ModelLoadError, match=r"lacks 1 .*lm_head.*random"):
        rk.load(folder)
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(rk.ModelLoadError, match="Can't load"):
        rk.load(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": "wav2vec2"}))
    with pytest.raises(rk.UnsupportedModelError, match="'wav2vec2'"):
        rk.load(folder)
    with pytest.raises(rk.ModelLoadError, match=r"config\.json is missing"):
        rk.load(tmp_path / "nowhere")


@pytest.mark.parametrize("options", [{"device": "cuda:99"}, {"device": "abacus"}, {"dtype": "int3"}])
def test_a_wrong_device_or_precision_is_refused_before_any_download(options):
    with pytest.raises(rk.ArgumentError):
        rk.load("lab/never-asked-for", **options)
