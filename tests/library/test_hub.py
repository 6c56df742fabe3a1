"""Every kind of download against a stand-in for the hub, and every way in which that can fail."""

import json
import shutil
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import datasets
import pytest
import torch
from huggingface_hub import constants
from support import tiny
from support.hub import TOKEN, running, unplug
from support.serving import forked_command, wait_for

import rikugan as rk
from rikugan.methods.lenses import locations
from rikugan.methods.lenses.files import published
from rikugan.model.loading import loader

pytestmark = pytest.mark.filterwarnings("ignore::rikugan.RikuganWarning")
SAES = Path(__file__).parents[1] / "data" / "sae"
LENS = published.published_for("gpt2")
SAMPLE = rk.Corpus([tiny.IDS])
TEXTS = ["a b", "c d"]
OWN_CODE = """from transformers import LlamaConfig, LlamaForCausalLM
class Config(LlamaConfig): model_type = "own"
class Model(LlamaForCausalLM): config_class = Config
"""


@pytest.fixture(scope="module")
def model():
    return rk.Prober(tiny.llama(), tiny.tokenizer())


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    (root / "lens" / LENS.file).parent.mkdir(parents=True)
    torch.save({"J": {1: torch.eye(32)}, "n_prompts": 1000}, root / "lens" / LENS.file)
    (root / "text").mkdir()
    (root / "text" / "train.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    (root / "text" / "README.md").write_text("Text.")
    folders = {"lab/tiny": tiny.save(root / "tiny"), "lab/saes": SAES, "datasets/lab/text": root / "text"}
    return folders | {published.REPOSITORY: root / "lens"}


@pytest.fixture
def hub(served, tmp_path, monkeypatch):
    """The libraries' pauses are noted in `hub.slept`, and nothing may look up another host."""
    with running(monkeypatch, tmp_path / "hf") as hub:
        hub.folders, hub.commit, hub.slept = dict(served), LENS.revision, []
        clock = SimpleNamespace(**{**vars(time), "sleep": hub.slept.append})
        for module in ("huggingface_hub.utils._http", "huggingface_hub.file_download", "datasets.utils.file_utils"):
            monkeypatch.setattr(f"{module}.time", clock)
        look_up, others = socket.getaddrinfo, []

        def loopback_only(host, *rest, **options):
            if host != "127.0.0.1":
                others.append(host)
                raise socket.gaierror
            return look_up(host, *rest, **options)

        monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
        yield hub
        assert others == []


USES = {
    "model": lambda p: rk.load("lab/tiny").run("a b").token_ids == p.run("a b").token_ids,
    "lens": lambda p: p.lens.jacobian().fetch("gpt2").n_prompts == 1000,
    "dictionary": lambda p: p.sae.load("lab/saes/sparsify-topk/layers.1", corpus=SAMPLE).kind == "topk",
    "dataset": lambda p: list(rk.Corpus("hf:lab/text").windows(p)) == list(rk.Corpus(TEXTS).windows(p)),
}
LARGE_FILE = r"GET .*resolve.*\.(safetensors|pt|jsonl)"
EVERY = [pytest.param(kind, marks=[pytest.mark.slow] * (kind != "model")) for kind in USES]
KEPT = [kind for kind in USES if kind != "dataset"]


def refusal(use, *arguments, **options):
    with pytest.raises((rk.ModelLoadError, rk.FileError)) as raised:
        use(*arguments, **options)
    assert "\n" not in str(raised.value)
    return str(raised.value)


def go_offline(hub, patch):
    patch.setattr(constants, "HF_HUB_OFFLINE", True)
    patch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


def go_silent(hub, patch):
    patch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
    hub.fail("", "stalled")


TROUBLES = {
    "offline": (go_offline, ["HF_HUB_OFFLINE is set", "Unset it"]),
    "unplugged": (lambda hub, patch: unplug(patch), ["can't be reached at http://127.0.0.1", "Check the network"]),
    "silent": (go_silent, ["can't be reached", "timed out"]),
    "portal": (lambda hub, patch: hub.fail("", 200), ["is not a hub", "HF_ENDPOINT"]),
    "gone": (lambda hub, patch: hub.folders.clear(), ["was not found", "Check the spelling"]),
    "private": (lambda hub, patch: hub.private.update(hub.folders), ["if it is private, sign in"]),
    "gated": (lambda hub, patch: hub.gated.update(hub.folders), ["is gated. Accept its terms", "hf auth login"]),
    "bad token": (lambda hub, patch: patch.setenv("HF_TOKEN", "hf_old"), ["rejects your token", "new one in HF_TOKEN"]),
    "pasted token": (lambda hub, patch: patch.setenv("HF_TOKEN", "“hf_x”"), ["has a character", "HF_TOKEN"]),
    "limited": (lambda hub, patch: hub.fail("", 429, Retry_After=240), ["too many requests", "again in 240 s"]),
    "down": (lambda hub, patch: hub.fail("", 503), ["hub failed", "503", "Try again later"]),
}


@pytest.mark.parametrize("kind", EVERY)
@pytest.mark.parametrize("trouble", TROUBLES)
def test_a_trouble_is_one_message_with_its_cause_and_fix(hub, model, monkeypatch, kind, trouble):
    cause, words = TROUBLES[trouble]
    cause(hub, monkeypatch)
    message = refusal(USES[kind], model)
    assert [word for word in words if word not in message] == [], message
    assert "hf_old" not in message
    assert hub.slept == ([1, 2, 4, 8, 8] if trouble == "down" else [])  # one round of the library's retries, or none


@pytest.mark.parametrize("kind", KEPT)
def test_what_was_downloaded_works_through_any_trouble_without_a_wait(hub, model, served, monkeypatch, kind):
    assert USES[kind](model)
    for cause, _ in TROUBLES.values():
        with monkeypatch.context() as patch:
            hub.folders, hub.gated, hub.private, hub.faults, hub.requests = dict(served), set(), set(), [], []
            cause(hub, patch)
            assert USES[kind](model)
            assert len(hub.requests) <= (kind == "model")
    assert hub.slept == []


@pytest.mark.parametrize("kind", USES)
def test_a_token_opens_what_is_private_and_passing_faults_are_retried(hub, model, monkeypatch, kind):
    hub.private.update(hub.folders)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.fail("HEAD", 502, times=2)
    hub.fail(LARGE_FILE, 429, times=1, Retry_After=7)
    hub.fail(LARGE_FILE, "cut", times=1)
    assert USES[kind](model)
    assert (hub.count(LARGE_FILE) >= 3, 8 in hub.slept) == (True, True)


@pytest.mark.parametrize("kind", USES)
@pytest.mark.parametrize(("how", "words"), [("cut", "Check the network"), (503, "503"), (403, "403")])
def test_a_download_that_breaks_off_leaves_nothing_half_done(hub, model, tmp_path, kind, how, words):
    hub.fail(LARGE_FILE, how)
    assert words in refusal(USES[kind], model)
    assert (hub.count(LARGE_FILE) <= 12, list(tmp_path.rglob("*.incomplete"))) == (True, [])
    hub.faults.clear()
    assert USES[kind](model)


def test_a_download_reports_progress_and_sends_no_usage_data(hub):
    reports = []
    loader.download(checkpoint := loader.locate("lab/tiny"), lambda *report: reports.append(report))
    size = (checkpoint.folder / "model.safetensors").stat().st_size
    assert (("weights", size, size) in reports, checkpoint.commit) == (True, hub.commit)
    hub.requests.clear()
    shape = rk.load("lab/tiny").shape
    assert (shape.name, shape.revision, hub.requests) == (
        "lab/tiny",
        hub.commit,
        ["HEAD /lab/tiny/resolve/main/config.json"],
    )
    assert not any("torch" in agent or "agent/" in agent for agent in hub.agents)


@pytest.mark.parametrize("file", ["tokenizer_config.json", "chat_template.jinja", "generation_config.json"])
def test_an_optional_file_that_failed_to_come_is_not_taken_to_be_absent(hub, monkeypatch, file):
    hub.fail(file, 503)
    assert "503" in refusal(rk.load, "lab/tiny")
    unplug(monkeypatch)
    assert "not all on this machine" in refusal(rk.load, "lab/tiny")


def test_a_dictionary_is_not_read_without_a_config_that_failed_to_come(hub, model, monkeypatch):
    hub.fail("cfg.json", 503)
    assert "503" in refusal(USES["dictionary"], model)
    unplug(monkeypatch)
    assert "not all on this machine" in refusal(USES["dictionary"], model)


def test_an_update_that_breaks_off_leaves_the_older_copy_usable(hub, tmp_path, monkeypatch):
    older = rk.load("lab/tiny").shape
    hub.commit, hub.folders["lab/tiny"] = "d" * 40, tiny.save(tmp_path / "newer", tiny.llama(seed=1))
    hub.fail(LARGE_FILE, "cut")
    refusal(rk.load, "lab/tiny")
    with monkeypatch.context() as patch:
        unplug(patch)
        assert rk.load("lab/tiny").shape == older
    hub.faults.clear()
    newer = rk.load("lab/tiny").shape
    unplug(monkeypatch)
    assert (rk.load("lab/tiny").shape, rk.load("lab/tiny", revision=older.revision).shape) == (newer, older)
    assert (newer.revision, newer.fingerprint != older.fingerprint) == ("d" * 40, True)


@pytest.mark.parametrize("form", ["parts", "pickled", "mirrored", "no tokenizer"])
def test_other_checkpoints_load_and_then_load_offline(hub, model, served, tmp_path, monkeypatch, form):
    hub.folders["lab/tiny"] = folder = shutil.copytree(served["lab/tiny"], tmp_path / "other")
    if form in ("parts", "pickled"):
        (folder / "model.safetensors").unlink()
    if form == "parts":
        model.model.save_pretrained(folder, max_shard_size="80KB")
    elif form == "pickled":
        torch.save(model.model.state_dict(), folder / "pytorch_model.bin")
        monkeypatch.setattr("transformers.modeling_utils.Thread", lambda **_: pytest.fail("It asks for a conversion"))
    elif form == "mirrored":
        hub.fail(r"vocab\.json|/api/", 403)
        hub.fail(r"merges\.txt", 404)
    else:
        for file in folder.glob("tokenizer*"):
            file.unlink()
    found = [rk.load("lab/tiny")]
    go_offline(hub, monkeypatch)
    for p in (*found, rk.load("lab/tiny")):
        assert (p.shape.fingerprint, p.processor is None) == (model.shape.fingerprint, form == "no tokenizer")


def test_what_is_not_there_is_named(hub, model, served, tmp_path, monkeypatch):
    hub.folders["lab/gguf"] = shutil.copytree(
        served["lab/tiny"], tmp_path / "gguf", ignore=lambda *_: ["model.safetensors"]
    )
    load_sae = model.sae.load
    assert "Did you mean 'openai-community/gpt2'" in refusal(rk.load, "openai-community/gtp2")
    assert "neither a folder nor a hub id" in refusal(rk.load, "two words")
    assert "lab/tiny has no revision 'v9'" in refusal(rk.load, "lab/tiny", revision="v9")
    assert "lab/saes has no revision 'v9'" in refusal(load_sae, "lab/saes/saelens-topk", revision="v9")
    assert "has no config.json" in refusal(rk.load, "lab/saes")
    assert "has no weights" in refusal(rk.load, "lab/gguf")
    assert "one dictionary's folder" in refusal(load_sae, "lab/saes")
    assert "has no none.sae in lab/saes" in refusal(load_sae, "lab/saes/none.sae")
    assert "The hub has no" in refusal(locations.download, "google/gemma-2-2b")
    assert "['train']" in refusal(rk.Corpus("hf:lab/text", split="test").windows, model)
    assert "['default']" in refusal(rk.Corpus("hf:lab/text:other").windows, model)
    hub.gated.add("lab/tiny")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert "with the account that your token belongs to" in refusal(rk.load, "lab/tiny")


def test_a_models_own_code_is_fetched_only_if_trusted(hub, model, served, tmp_path, monkeypatch):
    hub.folders["lab/tiny"] = folder = shutil.copytree(served["lab/tiny"], tmp_path / "own")
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text(OWN_CODE)
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    assert ("brings its own Python code" in refusal(rk.load, "lab/tiny"), hub.count("own.py")) == (True, 0)
    assert rk.load("lab/tiny", trust_remote_code=True).shape.identity.weights == model.shape.identity.weights
    unplug(monkeypatch)
    assert type(rk.load("lab/tiny", trust_remote_code=True).model).__name__ == "Model"


def test_a_cache_that_cant_be_written_is_named(hub, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "file"))
    assert "set HF_HUB_CACHE to another folder" in refusal(rk.load, "lab/tiny")


@pytest.mark.parametrize("xet", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_stalled_download_can_be_cancelled_and_made_again(hub, monkeypatch, xet):
    hub.xet, stalled = xet, "GET /xet/block" if xet else LARGE_FILE
    hub.fail(stalled, "stalled", times=1)
    monkeypatch.setattr("rikugan.model.loading.hub._SECONDS_TO_TIDY_UP", 0.1)

    def cancel(*_):
        if hub.count(stalled):
            raise rk.CancelledError

    with pytest.raises(rk.CancelledError):
        loader.download(loader.locate("lab/tiny"), cancel)
    if not xet:  # plain HTTP notices only when something arrives, or at its timeout
        hub.released.set()
    wait_for(lambda: "rikugan-download" not in {thread.name for thread in threading.enumerate()}, 5)
    reports = []
    loader.download(found := loader.locate("lab/tiny"), lambda *report: reports.append(report))
    assert (found.folder / "model.safetensors").read_bytes() == (
        hub.folders["lab/tiny"] / "model.safetensors"
    ).read_bytes()
    assert (done := [done for label, done, _ in reports if label == "weights"]) == sorted(done)
    assert hub.count("POST") == 0


@pytest.mark.slow
@pytest.mark.parametrize("xet", [False, True])
def test_ctrl_c_ends_a_server_whose_download_has_stalled(hub, xet):
    hub.xet, stalled = xet, "GET /xet/block" if xet else LARGE_FILE
    hub.fail(stalled, "stalled")
    line = [*forked_command(), "serve", "lab/tiny", "--port", "0", "--no-browser"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            wait_for(lambda: hub.count(stalled))
            process.send_signal(signal.SIGINT)
            said = process.communicate(timeout=15)[0]
        finally:
            process.kill()
    assert (process.returncode, len(said.splitlines())) == (0, 3), said
    assert hub.count("POST") == 0
