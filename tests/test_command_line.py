import json
import logging
import signal
import socket
import subprocess
import sys
import time

import httpx
import pytest
from support import tiny
from support.serving import COMMAND, client_for, forked_command, server_process, socket_to, wait_for

import rikugan as rk
from rikugan.core.text import table


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"))


def test_help_doesnt_import_torch():
    done = subprocess.run([sys.executable, "-X", "importtime", *COMMAND[1:], "--help"], capture_output=True, text=True)
    assert (done.returncode, "serve" in done.stdout) == (0, True)
    assert "typer" in done.stderr
    assert "torch" not in done.stderr


def test_a_table_aligns_wide_characters_and_keeps_markup_as_text():
    assert table([("1", "鬱", "[red]x"), ("100", "abc", "y" * 300)], numbers=[0]).splitlines() == [
        "  1  鬱   [red]x",
        f"100  abc  {'y' * 300}",
    ]


def test_run_prints_json_and_saves(rikugan, folder, tmp_path):
    code, out, _ = rikugan("run", folder, "a b", "--max-tokens", 4, "--json", "--out", tmp_path / "a.rikugan")
    expected = rk.load(folder).generate("a b", 4)
    assert (code, json.loads(out)["token_ids"]) == (0, expected.token_ids)
    assert rk.Recording.load(tmp_path / "a.rikugan").text == expected.text


@pytest.mark.parametrize("options", [[], ["--max-tokens", 1], ["--json"]])
def test_terminal_escapes_and_markup_stay_text(rikugan, folder, options):
    code, out, _ = rikugan("run", folder, "\x1b[2J[red]a\x9b\r", *options)
    assert code == 0
    assert not set(out) & set("\x1b\x9b\r")
    assert "[red]" in out.replace(" | ", "")


def test_check_exits_by_its_result(rikugan, folder, monkeypatch):
    code, out, _ = rikugan("check", folder, "--dtype", "bfloat16")
    assert (code, "bfloat16: passed" in out) == (0, True)
    monkeypatch.setattr("rikugan.model.attention.pattern", lambda scores, sinks: (2 * scores).softmax(-1))
    code, out, _ = rikugan("check", folder, "--json")
    assert (code, json.loads(out)["ok"]) == (1, False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "{model}", ""], "empty"),
        (["run", "{model}", "a", "--out", "{model}/no/a.rikugan"], "doesn't exist"),
        (["run", "{model}", "a", "--dtype", "int3"], "not a precision"),
        (["run", "{model}", "a", "--temperature", "1"], "Add --max-tokens"),
        (["run", "{model}", "a", "--no-tiles"], "Add --image"),
        (["prune", "{model}", "--drop", "all"], "numbers with commas"),
        (["prune", "{model}", "--corpus", "missing.txt", "--corpus", "{model}/config.json"], "folder missing.txt"),
        (["serve", "{model}/nowhere", "--port", "0"], "config.json is missing"),
        (["serve", "--allow-origin", "*"], "not an origin"),
        (["serve", "--dir", "{model}/nowhere"], "not a folder"),
        (["view", "{model}/config.json", "--port", "0"], "not a Rikugan recording"),
        (["site", "{model}/site", "{model}/none.rikugan"], "no file"),
    ],
)
def test_a_mistake_prints_one_message(rikugan, folder, arguments, message):
    code, _, err = rikugan(*(argument.format(model=folder) for argument in arguments))
    assert code == 1
    assert err.removeprefix("Starting…\n").count("\n") == 1
    assert message in err


def test_a_port_in_use_is_named(rikugan):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        code, _, err = rikugan("serve", "--port", holder.getsockname()[1])
        assert (code, f"Port {holder.getsockname()[1]} is already in use" in err) == (1, True)


def test_with_no_command_it_serves_with_the_environments_token(rikugan, monkeypatch):
    def claim(settings):
        raise rk.ServerError(f"{settings.model} {settings.token}")

    monkeypatch.setenv("RIKUGAN_TOKEN", "secret")
    monkeypatch.setattr(sys.modules["rikugan.cli.serve"], "claim", claim)
    assert rikugan() == (1, "", "Error: openai-community/gpt2 secret\n")


def test_serving_from_a_script_leaves_its_log_open_and_frees_the_port(llama, tmp_path):
    log = logging.Logger("a script's")
    log.addHandler(handler := logging.FileHandler(tmp_path / "log", "w"))
    with llama.serve(port=0, open_browser=False, block=False) as server:
        log.error("kept")
    handler.close()
    assert (tmp_path / "log").read_text() == "kept\n"
    socket.create_server(("127.0.0.1", httpx.URL(server.url).port)).close()


@pytest.mark.slow
@pytest.mark.parametrize("signals", [[signal.SIGINT], [signal.SIGINT] * 2, [signal.SIGTERM]], ids=["1", "2", "term"])
def test_a_signal_ends_a_busy_server_quietly(tmp_path, signals):
    line = [
        *forked_command(),
        "serve",
        tiny.save(tmp_path, tiny.llama(max_position_embeddings=9000)),
        "--port",
        "0",
        "--no-browser",
    ]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, cwd=tmp_path) as process:
        try:
            with client_for(process.stdout.readline().split()[-1]) as http:
                wait_for(lambda: http.get("health").json()["ready"])
                with socket_to(http) as client, socket.create_connection(("127.0.0.1", http.base_url.port)) as upload:
                    headers = f"Host: localhost\r\nAuthorization: {http.headers['Authorization']}\r\nContent-Length: 9"
                    upload.sendall(f"POST /inference/run HTTP/1.1\r\n{headers}\r\n\r\n{{".encode())
                    client.ask(type="generate", prompt="a", max_tokens=2000)
                    for each in signals:
                        process.send_signal(each)
                        time.sleep(0.3)
                    said = process.communicate(timeout=15)[1]
        finally:
            process.kill()
    assert process.returncode == (0 if signal.SIGINT in signals else -signal.SIGTERM)
    assert said.endswith("is ready.\n"), said


def test_view_serves_a_recording_with_no_model(folder, tmp_path):
    rk.load(folder).generate("a b", 4).save(tmp_path / "a.rikugan")
    with server_process("view", tmp_path / "a.rikugan", ready=False) as url, client_for(url) as http:
        assert len(http.get("recording/frames").json()) == 4
        assert http.get("recording/frames", headers={"Authorization": ""}).status_code == 401
