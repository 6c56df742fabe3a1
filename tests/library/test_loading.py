"""Loading, and its failures against a stand-in for the hub on loopback."""

import hashlib
import json
import os
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from support import tiny
from support.serving import COMMAND

import rikugan as rk
from rikugan.model import loading


@pytest.fixture
def hub(tmp_path, monkeypatch):
    folder, requests = tiny.save(tmp_path / "served"), []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.headers["User-Agent"])
            repo, _, name = self.path.strip("/").partition("/resolve/main/")
            file = folder / name
            status, code = {"lab/gated": (401, "GatedRepo")}.get(repo, (401, "RepoNotFound"))
            if repo == "lab/tiny":
                status, code = (200, "") if file.is_file() else (404, "EntryNotFound")
            body = file.read_bytes() if status == 200 else b""
            self.send_response(status)
            for header in {
                "X-Error-Code": code,
                "X-Repo-Commit": "c" * 40,
                "ETag": hashlib.sha256(body).hexdigest(),
                "Content-Length": len(body),
            }.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        point_at(monkeypatch, server.server_port, tmp_path / "cache")
        yield requests
        server.shutdown()


def point_at(monkeypatch, port, cache):
    endpoint = f"http://127.0.0.1:{port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))


def closed_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def test_a_download_reports_progress_and_sends_no_usage_data(hub):
    reports = []
    loading.download(checkpoint := loading.locate("lab/tiny"), lambda *report: reports.append(report))
    size = (checkpoint.folder / "model.safetensors").stat().st_size
    assert (reports[-1], checkpoint.commit) == (("weights", size, size), "c" * 40)
    assert not any("torch" in agent or "agent/" in agent for agent in hub)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("openai-community/gtp2", "not found.*Did you mean 'openai-community/gpt2'"),
        ("lab/gated", "gated.*hf auth login"),
        ("two words", "neither a folder nor a hub id"),
    ],
)
def test_a_misspelt_or_gated_model_is_explained(hub, name, message):
    with pytest.raises(rk.ModelLoadError, match=message):
        rk.load(name)


def test_with_no_network_the_command_prints_one_message(tmp_path):
    environment = {**os.environ, "HF_ENDPOINT": f"http://127.0.0.1:{closed_port()}", "HF_HOME": str(tmp_path)}
    environment.pop("HF_HUB_CACHE", None)
    done = subprocess.run([*COMMAND, "run", "gpt2", "Hi"], env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert len(done.stderr.splitlines()) == 1, done.stderr
    assert "hub can't be reached" in done.stderr


def test_with_no_network_a_downloaded_model_still_loads(gpt2, monkeypatch):
    point_at(monkeypatch, closed_port(), constants.HF_HUB_CACHE)
    assert rk.load("gpt2", device="cpu").run("Hello").token_ids == [15496]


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
    (folder / "config.json").write_text(json.dumps({"model_type": "t5"}))
    with pytest.raises(rk.UnsupportedModelError, match="'t5'"):
        rk.load(folder)
    with pytest.raises(rk.ModelLoadError, match=r"config\.json is missing"):
        rk.load(tmp_path / "nowhere")


@pytest.mark.parametrize("options", [{"device": "cuda:99"}, {"device": "abacus"}, {"dtype": "int3"}])
def test_a_wrong_device_or_precision_is_refused_before_any_download(options):
    with pytest.raises(rk.ArgumentError):
        rk.load("lab/never-asked-for", **options)
