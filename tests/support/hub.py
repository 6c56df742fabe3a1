"""A stand-in for the Hugging Face hub on loopback, which serves folders as repositories and fails on request."""

import hashlib
import json
import os
import re
import socket
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

TOKEN = "hf_good"
_FILE = re.compile(r"/((?:datasets/)?[^/]+/[^/]+)/resolve/([^/]+)/(.+)")
_LISTING = re.compile(r"/api/(?:models/)?((?:datasets/)?[^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?")
_XET_CHUNK = 8192


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.folders, self.gated, self.private = {}, set(), set()
        """By repository. A dataset's name starts with datasets/."""
        self.commit, self.branches = "c" * 40, {"main"}
        self.xet = False
        """Whether weights come by Xet, as they do from the real hub, or by plain HTTP."""
        self.requests, self.agents, self.faults, self.blobs = [], set(), [], {}
        self.released = threading.Event()

    def fail(self, pattern, how, times=10**6, **headers):
        """Requests like "GET /a/b/resolve/main/c" that match get a status, or are "cut" or "stalled" half way."""
        self.faults.append([pattern, how, times, {name.replace("_", "-"): value for name, value in headers.items()}])

    def count(self, pattern):
        return sum(bool(re.search(pattern, request)) for request in self.requests)

    def handle_error(self, *_):
        """A client may hang up."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        self.posted = unquote(self.rfile.read(int(self.headers["Content-Length"] or 0)).decode(errors="replace"))
        hub.requests.append(request := f"{self.command} {path}")
        hub.agents.add(self.headers["User-Agent"])
        how, headers = None, {}
        if fault := next((x for x in hub.faults if x[2] and re.search(x[0], request)), None):
            how, headers, fault[2] = fault[1], fault[3], fault[2] - 1
        status, headers, body = (how, headers, b"") if isinstance(how, int) else self._answer(hub, path)
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        if how == "stalled" and self.command == "HEAD":
            hub.released.wait()
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if how else body)
        if how == "stalled":
            hub.released.wait()

    do_HEAD = do_POST = do_GET

    def _answer(self, hub, path):
        if path.startswith("/xet/"):
            return self._xet(hub, path)
        if found := _FILE.fullmatch(path):
            name, revision, file = found.groups()
            return self._refusal(hub, name, revision, file) or self._file(hub, hub.folders[name] / file)
        if found := _LISTING.fullmatch(path):
            name, asked, revision, inside = found.groups()
            return self._refusal(hub, name, revision or "main", None) or self._listing(hub, name, asked, inside)
        return 404, {}, b""

    def _refusal(self, hub, name, revision, file):
        token = self.headers["Authorization"]
        if token not in (None, f"Bearer {TOKEN}"):
            return 401, {"X-Error-Message": "Invalid credentials in Authorization header"}, b""
        if name not in hub.folders or (name in hub.private and not token):
            return 404 if token else 401, {"X-Error-Code": "RepoNotFound"}, b""
        if name in hub.gated and file not in (None, "README.md"):
            return 403 if token else 401, {"X-Error-Code": "GatedRepo"}, b""
        return None if revision in (*hub.branches, hub.commit) else (404, {"X-Error-Code": "RevisionNotFound"}, b"")

    def _file(self, hub, file):
        headers = {"X-Repo-Commit": hub.commit}
        if not file.is_file():
            return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
        body = file.read_bytes()
        headers["ETag"] = digest = hashlib.sha256(body).hexdigest()
        if hub.xet and file.suffix == ".safetensors":
            hub.blobs[digest] = body
            headers |= {"X-Xet-Hash": digest, "X-Xet-Refresh-Route": f"{hub.url}/xet/token"}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or ""):
            start, stop = int(wanted[1]), min(len(body), int(wanted[2] or len(body)) + 1)
            return 206, headers | {"Content-Range": f"bytes {start}-{stop - 1}/{len(body)}"}, body[start:stop]
        return 200, headers, body

    def _listing(self, hub, name, asked, inside):
        def entry(path):
            kind = "file" if path.is_file() else "directory"
            return {"type": kind, "path": path.relative_to(root).as_posix(), "size": path.stat().st_size, "oid": "0"}

        root = hub.folders[name]
        if asked == "paths-info":
            return 200, {}, [entry(root / x) for x in re.findall("paths=([^&]+)", self.posted) if (root / x).exists()]
        if asked != "tree":
            return 200, {}, {"id": name.removeprefix("datasets/"), "sha": hub.commit}
        if not (root / inside).is_dir():
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        return (
            200,
            {},
            list(map(entry, sorted((root / inside).glob("**/*" if "recursive=true" in self.path.lower() else "*")))),
        )

    def _xet(self, hub, path):
        """A file is one block of uncompressed chunks, each after its version, stored size, compression and size."""
        if path == "/xet/token":
            access = {"Cas-Url": f"{hub.url}/xet", "Access-Token": "t", "Token-Expiration": 2**32}
            return 200, {f"X-Xet-{name}": value for name, value in access.items()}, b""
        digest = path.rpartition("/")[2]
        if "/v2/" in path or digest not in hub.blobs:
            return 404, {}, b""
        blob = hub.blobs[digest]
        chunks = [blob[start : start + _XET_CHUNK] for start in range(0, len(blob), _XET_CHUNK)]
        block = b"".join((b"\0" + len(chunk).to_bytes(3, "little")) * 2 + chunk for chunk in chunks)
        if "/block/" in path:
            return 206, {}, block
        if not (self.headers["Range"] or "bytes=0-").startswith("bytes=0-"):
            return 416, {}, b""
        every = {"start": 0, "end": len(chunks)}
        place = {
            "range": every,
            "url": f"{hub.url}/xet/block/{digest}",
            "url_range": {"start": 0, "end": len(block) - 1},
        }
        terms = [{"hash": digest, "unpacked_length": len(blob), "range": every}]
        return 200, {}, {"offset_into_first_range": 0, "terms": terms, "fetch_info": {digest: [place]}}

    def log_message(self, *_):
        pass


@contextmanager
def running(monkeypatch, home):
    """A hub that this process and its children use, with an empty cache under `home` and no token."""
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
            if name != "HF_HUB_DISABLE_TELEMETRY":
                monkeypatch.delenv(name)
        monkeypatch.setenv("HF_HOME", str(home))
        settings = {"HF_HUB_CACHE": str(home / "hub"), "HF_TOKEN_PATH": str(home / "token"), "HF_HUB_OFFLINE": False}
        for name, value in (settings | {"HF_HUB_DISABLE_XET": False}).items():
            monkeypatch.setattr(constants, name, value)
        point_at(monkeypatch, hub.url)
        try:
            yield hub
        finally:
            hub.released.set()
            hub.shutdown()


def point_at(monkeypatch, url):
    monkeypatch.setenv("HF_ENDPOINT", url)
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # it remembers its endpoint
    with suppress(KeyError):
        config = sys.modules["datasets"].config
        monkeypatch.setattr(config, "HF_ENDPOINT", url)
        monkeypatch.setattr(config, "HUB_DATASETS_URL", url + "/datasets/{repo_id}/resolve/{revision}/{path}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def unplug(monkeypatch):
    point_at(monkeypatch, f"http://127.0.0.1:{free_port()}")
