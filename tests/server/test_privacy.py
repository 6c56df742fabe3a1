"""What another user of the machine can reach: nothing."""

import mimetypes
import re
import socket
import stat
import webbrowser
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import httpx
import pytest
from support.serving import serving, socket_to, wait_for
from websockets.exceptions import InvalidStatus

from rikugan.core.files import data_folder
from rikugan.server.settings import Settings
from rikugan.server.transport.address import claim

TEXT = "a b c d e f g\n" * 20


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def token_on(port, **settings):
    listener, claimed = claim(Settings(port=port, **settings))
    listener.close()
    return claimed.port, claimed.token


def test_a_default_server_gives_nothing_to_a_request_without_the_token(http):
    paths = http.get("/openapi.json").json()["paths"]
    routes = [(method, re.sub(r"{.*?}", "0", path)) for path, methods in paths.items() for method in methods]
    with httpx.Client(base_url=http.base_url, trust_env=False) as stranger:
        answered = [route for route in routes if stranger.request(*route).status_code != 401]
        assert (len(routes) > 40, answered) == (True, [("get", "/health")])
        assert stranger.get("/openapi.json").status_code == 401
        assert stranger.get("/assets/%2e%2e/%2e%2e/__init__.py").status_code == 404
        with pytest.raises(InvalidStatus, match="401"), socket_to(stranger):
            pass


def test_the_token_outlasts_a_restart_and_opens_no_other_port_or_users_server(monkeypatch, tmp_path):
    port, token = token_on(0)
    with socket.create_server(("127.0.0.1", port)):
        assert token_on(0)[1] != token
    assert token_on(port) == (port, token)
    monkeypatch.setenv("RIKUGAN_HOME", str(tmp_path))
    assert token_on(port)[1] != token
    monkeypatch.setenv("RIKUGAN_TOKEN", "chosen")
    assert token_on(port)[1] == "chosen"


def test_a_secret_that_others_can_read_or_that_cant_be_kept_is_not_used(monkeypatch, tmp_path):
    port, token = token_on(0)
    secret = data_folder("access") / "secret"
    assert mode(secret) == 0o600
    secret.chmod(0o644)
    (tmp_path / "file").touch()
    others = [token_on(port)[1], token_on(port)[1]]
    monkeypatch.setenv("RIKUGAN_HOME", str(tmp_path / "file"))
    assert len({token, *others, token_on(port)[1]} - {None}) == 4


def test_the_browsers_command_line_has_no_token(llama, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(webbrowser, "open", (opened := []).append)
    with llama.serve(port=0, token="secret", block=False) as server:
        (address,) = wait_for(lambda: opened)
        assert "secret" not in address
        file = Path(url2pathname(urlsplit(address).path))
        assert (mode(file), server.url in file.read_text()) == (0o600, True)
    assert list(tmp_path.iterdir()) == []


def test_hidden_files_are_never_served(llama, tmp_path):
    served = tmp_path / ".served"  # its own name is the owner's choice
    (served / ".private").mkdir(parents=True)
    for name in ("open.txt", ".secret.txt", ".private/notes.txt"):
        (served / name).write_text(TEXT)
    (served / "link.txt").symlink_to(served / ".secret.txt")
    (served / "link.investigation").symlink_to(served / ".secret.txt")
    with serving(llama, folders=(served,)) as http, socket_to(http) as client:

        def indexed(name):
            corpus = {"source": f"file:{name}", "window": 8, "windows": 2}
            answer = client.perform(type="index", site="blocks.0.mlp.hook_post", corpus=corpus, rebuild=True)
            return answer.get("code") or answer["error_code"] or "done"

        assert [entry["name"] for entry in http.get("/corpora").json() if entry["kind"] == "file"] == ["open.txt"]
        assert {indexed(name) for name in (".secret.txt", ".private/notes.txt", "link.txt")} == {"NotFoundError"}
        assert indexed("open.txt") == "done"
        assert http.post("/models/.private/load").status_code == 403
        assert http.post("/investigations/link/open").status_code == 403


@pytest.mark.parametrize("variable", ["RIKUGAN_HOME", "XDG_DATA_HOME"])
def test_uploads_are_closed_to_other_users(http, monkeypatch, tmp_path, variable):
    monkeypatch.delenv("RIKUGAN_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(variable, str(tmp_path / "data"))
    data_folder("corpora").parent.mkdir(parents=True)
    if variable == "XDG_DATA_HOME":
        data_folder("corpora").mkdir(0o755)
    assert http.put("/corpora?name=diary.txt", content=TEXT).status_code == 200
    (file,) = tmp_path.rglob("diary.txt")
    assert 0o700 in {mode(folder) for folder in file.parents if tmp_path in folder.parents}


def test_a_private_file_stays_private_when_it_is_saved_again(llama, tmp_path):
    (recording := llama.run("a")).save(file := tmp_path / "a.rikugan")
    file.chmod(0o600)
    recording.save(file)
    assert mode(file) == 0o600


def test_media_types_dont_depend_on_the_system(http, monkeypatch):
    mimetypes.init()
    for suffix in (".js", ".css", ".html", ".wasm"):
        monkeypatch.setitem(mimetypes.types_map, suffix, "text/plain")
    page = http.get("/")
    script, style = (re.search(rf"assets/[^\"]+\.{suffix}", page.text)[0] for suffix in ("js", "css"))
    paths = ["/", script, style, "assets/hands/hands_solution_simd_wasm_bin.wasm", "/export/recording?format=html"]
    types = [http.get(path).headers["Content-Type"].partition(";")[0] for path in paths]
    assert types == ["text/html", "text/javascript", "text/css", "application/wasm", "text/html"]
