"""Absurd numbers and nesting get a refusal that names the limit, in the library, the commands, REST and the socket."""

import itertools
import json
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch
from support import tiny
from support.serving import complaint, serving, socket_to

import rikugan as rk

Z, PATTERN, STREAM = "blocks.1.attn.hook_z", "blocks.1.attn.hook_pattern", "blocks.1.hook_resid_post"
TEXTS = ["a bad cab dabbed a babe and a bee bade a dab"]
METRIC = rk.LogitDiff("a", "b")
VAST = range(10**10)


@pytest.fixture(autouse=True)
def capped_memory():
    """If a limit goes missing, the test fails rather than the machine."""
    if sys.platform != "linux":
        yield
        return
    process = psutil.Process()
    usual = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 2_000_000_000, usual[1]))
    yield
    process.rlimit(psutil.RLIMIT_AS, usual)


def nested(depth):
    value = 1
    for _ in range(depth):
        value = [value]
    return value


@pytest.fixture(scope="module")
def made():
    p = rk.Prober(tiny.llama(), tiny.tokenizer())
    return SimpleNamespace(p=p, rec=p.run("a b"), vector=torch.ones(p.shape.d_model))


CALLS = {
    "attribution steps": (lambda m: m.p.attention.attribution(steps=10**10), "1,000"),
    "circuit steps": (lambda m: m.p.causal.eap_ig(steps=10**10), "1,000"),
    "strengths": (lambda m: m.p.causal.steer(m.vector, [0], VAST), "1,000"),
    "a strength": (lambda m: m.p.causal.steer(m.vector, [0], [10**400]), "1,000,000,000,000"),
    "a range of positions": (lambda m: rk.Edit.zero(Z, VAST), "1,048,576"),
    "a slice of keys": (lambda m: rk.Edit.zero(PATTERN, keys=slice(0, 10**10)), "1,048,576"),
    "endless heads": (lambda m: rk.Edit.zero(Z, heads=itertools.count()), "1,048,576"),
    "positions to read": (lambda m: m.rec.read(Z, VAST), "1,048,576"),
    "layers": (lambda m: m.p.lens.logit(VAST), "1,048,576"),
    "layers to drop": (lambda m: rk.PrunePlan(VAST), "1,048,576"),
    "token ids": (lambda m: m.p.run(VAST), "1,048,576"),
    "sampled windows": (lambda m: rk.SampledCorpus(10**10), "1,048,576"),
    "max_windows": (lambda m: rk.Corpus(TEXTS, max_windows=10**30), "1,000,000,000,000"),
    "skip": (lambda m: rk.Corpus(TEXTS, skip=10**30), "1,000,000,000,000"),
    "temperature": (lambda m: m.p.generate("a", 2, 10**400), "1,000,000,000,000"),
    "a number too long to print": (lambda m: m.rec.logits(10**5000), r"2\^128"),
    "max_mb": (lambda m: m.rec.to_html("a.html", max_mb=1e308), "500"),
    "params": (lambda m: rk.Edit(Z, "zero", params={"a": nested(900)}), "64 levels"),
    "a value": (lambda m: rk.Edit.add(Z, nested(90)), "64 levels"),
    "a chat": (lambda m: m.p.chat([{"role": "user", "content": "a", "tool_calls": nested(900)}]), "64 levels"),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_library_names_the_limit(made, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    call, limit = CALLS[name]
    with pytest.raises(rk.RikuganError, match=limit):
        call(made)


@pytest.mark.parametrize("depth", [900, 100_000])
def test_a_deeply_nested_file_is_refused(made, depth, tmp_path):
    deep = "[" * depth + "]" * depth
    (tmp_path / "a.jsonl").write_text(f'{{"text": "a"}}\n{{"text": {deep}}}\n')
    (tmp_path / "pairs.json").write_text(f'[{{"clean": {deep}, "corrupt": "a"}}]')
    (tmp_path / "config.json").write_text(f'{{"a": {deep}}}')
    with pytest.raises(rk.FileError, match="64 levels"):
        made.p.prune.block_influence(rk.Corpus(tmp_path / "a.jsonl"))
    with pytest.raises(rk.FileError, match="64 levels"):
        rk.read_pairs(tmp_path / "pairs.json")
    with pytest.raises(rk.ModelLoadError, match="not valid JSON"):
        rk.load(tmp_path)


@pytest.mark.parametrize(
    ("line", "limit"),
    [
        ("serve --ring-mb 1e308", "1,000,000,000,000"),
        ("serve --ack-timeout inf", "finite"),
        ("serve --port 99999999999", "65535"),
        (f"index MODEL --corpus book.txt --site {STREAM} --windows {10**30}", "1,000,000,000,000"),
        (f"lens fit MODEL --prompts {10**10}", "1,048,576"),
        (f"prune MODEL --windows {10**10}", "1,048,576"),
        ("site folder --max-mb 1e308", "500"),
    ],
)
def test_a_command_names_the_limit(rikugan, line, limit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (tmp_path / "book.txt").write_text(TEXTS[0])
    code, _, said = rikugan(*line.split())
    assert (code in (1, 2), limit in said) == (True, True), said


def test_rest_and_the_socket_name_the_limit(made, tmp_path):
    def edit(**fields):
        return {"prompt": "a b", "edits": [{"site": Z, "op": "zero", **fields}]}

    pair = {"clean": "a b", "corrupt": "b b", "answer": "a", "wrong": "b"}
    with serving(made.p, folders=(tmp_path,)) as http, socket_to(http) as client:
        for body, limit in (
            (edit(positions={"stop": 10**10}), "1,048,576"),
            (edit(params={"a": nested(100)}), "64 levels"),
            (edit(op="add", tensors={"value": nested(900)}), "64 levels"),
        ):
            answer = http.post("/inference/run", json=body)
            assert (answer.status_code < 500, limit in answer.text) == (True, True), answer.text
            assert limit in client.ask(type="run", **body)["detail"]
        answer = client.perform(method="circuit", options={"steps": 10**10}, pairs=[pair])
        assert "1,000" in complaint(answer) or "1000" in complaint(answer)
        assert "500" in http.get("/export/recording?format=html&max_mb=1e308").json()["detail"]
        for depth in (900, 100_000):
            body = f'{{"recordings": [], "page": {{"a": {"[" * depth}{"]" * depth}}}}}'
            answer = http.put("/investigations/a", content=body, headers={"Content-Type": "application/json"})
            assert (answer.status_code, "64 levels" in answer.text) == (422, True)

        page = {"text": '\\"' + "[" * 200 + "\\", "more": "{" * 200, "deepest": nested(62)}
        assert http.put("/investigations/a", json={"recordings": [], "page": page}).status_code == 200
        assert json.dumps(http.post("/investigations/a/open").json()["page"]) == json.dumps(page)
