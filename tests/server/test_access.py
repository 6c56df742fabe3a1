import pytest
from support import tiny
from support.serving import serving, socket_to
from websockets.exceptions import InvalidStatus

from rikugan.server.settings import Settings
from rikugan.server.transport.address import claim, url_of


def refusal_of_socket(http, **options):
    with pytest.raises(InvalidStatus) as raised, socket_to(http, **options):
        pass
    return raised.value.response.status_code


@pytest.mark.parametrize("origin", ["https://example.org", "http://127.0.0.1:1", "null"])
def test_a_foreign_origin_is_refused_on_rest_and_socket(http, origin):
    answer = http.post("/inference/run", json={"prompt": "a"}, headers={"Origin": origin})
    assert (answer.status_code, "--allow-origin" in answer.text) == (403, True)
    assert refusal_of_socket(http, origin=origin) == 403
    assert http.get("/inference/state").json()["state"] == "idle"


def test_a_foreign_host_or_a_cross_site_link_is_refused(http):
    rebound = {"Host": "example.org", "Origin": "http://example.org"}
    assert http.get("/models", headers=rebound).json()["code"] == "ForeignHost"
    assert http.get("/models", headers={"Host": "localhost.example.org"}).status_code == 403
    assert http.get("/export/recording", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403
    assert http.get("/", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 200
    assert http.get("/models", headers={"Host": "localhost:9", "Origin": "http://localhost:9"}).status_code == 200


def test_an_allowed_origin_gets_cors_headers(llama):
    with serving(llama, allowed_origins=("https://Example.org/",), token="t") as http:
        del http.headers["Authorization"]
        origin = {"Origin": "https://example.org"}
        assert http.options("/status", headers=origin | {"Access-Control-Request-Method": "GET"}).status_code == 200
        refused = http.get("/status", headers=origin)
        assert (refused.status_code, refused.headers["Access-Control-Allow-Origin"]) == (401, "https://example.org")
        with socket_to(http, "?token=t", origin="https://example.org") as client:
            assert client.ask(type="status")["model"]


def test_a_missing_or_wrong_token_is_refused(llama):
    with serving(llama, token="secret") as http:
        del http.headers["Authorization"]
        for answer in (http.get("/status"), http.get("/status?token=sécret"), http.post("/models/unload")):
            assert (answer.status_code, "token" in answer.json()["detail"]) == (401, True)
        assert refusal_of_socket(http) == refusal_of_socket(http, query="?token=x") == 401
        assert http.get("/status?token=secret").json()["model"]
        assert http.get("/status", headers={"Authorization": "Bearer secret", "Host": "gpu-box"}).status_code == 200
        assert http.get("/health").status_code == 200


def test_any_address_gets_a_token_in_its_url(monkeypatch):
    import socket

    create = socket.create_server
    monkeypatch.setattr(socket, "create_server", lambda address, **_: create(("127.0.0.1", 0)))
    for host in ("0.0.0.0", "gpu-box", "localhost"):
        listener, settings = claim(Settings(host=host))
        listener.close()
        assert (len(settings.token) >= 32, url_of(settings).endswith(f"?token={settings.token}")) == (True, True)


def test_a_client_cant_reach_outside_the_folders(llama, tmp_path, monkeypatch):
    outside, inside = tiny.save(tmp_path / "outside"), tmp_path / "inside"
    inside.mkdir()
    (inside / "link").symlink_to(outside)
    (inside / "linked.investigation").symlink_to(outside / "config.json")
    monkeypatch.chdir(tmp_path)
    with serving(llama, folders=(inside,)) as http:
        for name in (str(outside), "..%2Foutside", "outside", "link", "~"):
            assert http.post(f"/models/{name}/load").status_code == 403, name
        for name in ("..%2Fescape", ".hidden", "linked"):
            assert http.put(
                f"/investigations/{name}?replace=true", json={"recordings": [], "page": {}}
            ).status_code in (400, 403)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["inside", "outside"]


def test_an_oversized_body_is_refused(http):
    assert http.post("/inference/run", content=(b" " * 1_000_000 for _ in range(33))).status_code == 413
    assert http.get("/health").json()["ready"]
