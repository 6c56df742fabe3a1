"""Real servers on loopback, and a client that speaks the binary protocol independently of the product's code."""

import json
import ssl
import struct
import subprocess
import sys
import time
from contextlib import contextmanager
from urllib.parse import urlencode, urlsplit

import httpx
import numpy as np
from websockets.sync.client import connect

from rikugan.server.background import Server
from rikugan.server.settings import Settings

from . import forked  # the benchmarks know this package as tests.support

COMMAND = [sys.executable, "-m", "rikugan"]
"""In a new interpreter, for tests of how it starts. `forked_command()` is much quicker."""
TOKENS = {}
"""Of the servers that `serving` and `server_process` started, by port."""
_NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # the servers speak HTTP, and loading them takes 50 ms


def forked_command():
    return [forked.python(), *COMMAND[1:]]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return found


def complaint(answer):
    """Why a job was refused, or failed."""
    return answer["detail"] if answer["type"] == "error" else answer["error"]


def signed(url):
    """`url` with the token of its server, if that is one of these and it names none."""
    parts = urlsplit(url)
    if parts.port not in TOKENS or parts.query:
        return url
    return parts._replace(query=urlencode({"token": TOKENS[parts.port]})).geturl()


@contextmanager
def client_for(url):
    """An HTTP client that sends the token in `url`."""
    url = httpx.URL(url)
    TOKENS[url.port] = token = url.params.get("token", "")
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    plain = {"trust_env": False, "verify": _NO_CERTIFICATES}
    try:
        with httpx.Client(base_url=url.copy_with(query=None), headers=headers, timeout=120, **plain) as http:
            yield http
    finally:
        TOKENS.pop(url.port, None)


@contextmanager
def serving(prober, **settings):
    """An HTTP client for a server in this process."""
    with Server(prober, None, Settings(**{"port": 0, "opening_why": False, **settings})) as server:
        del prober
        with client_for(server.url) as http:
            yield http


@contextmanager
def server_process(*arguments, command=None, ready=True, why=False, **options):
    """The address of `rikugan ARGUMENTS`, run as a user would. Only with `why` does it open on a why."""
    port = [] if "--port" in arguments else ["--port", "0"]
    plain = ["--no-why"] if "serve" in arguments and not why else []
    line = [*(command or forked_command()), *map(str, arguments), *port, *plain, "--no-browser"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            url = process.stdout.readline().split()[-1]
            with client_for(url) as http:
                wait_for(lambda: http.get("health").json()["ready"] or not ready)
                yield url
        finally:
            process.terminate()


class Client:
    def __init__(self, socket):
        self.socket = socket
        self.chunks = []

    def send(self, **message):
        self.socket.send(json.dumps(message))

    def receive(self, acknowledge=True):
        """A JSON message, or a batch as (header, array)."""
        whole = b""
        while True:
            message = self.socket.recv(timeout=120)
            if isinstance(message, str):
                return json.loads(message)
            batch, index, total, offset = struct.unpack("<4I", message[:16])
            assert offset == len(whole)
            assert len(message) <= 16 + 512 * 1024
            self.chunks.append((batch, index, total))
            whole += message[16:]
            if acknowledge:
                self.socket.send(message[:4])
            if index == total - 1:
                (length,) = struct.unpack("<I", whole[:4])
                assert (4 + length) % 8 == 0
                header = json.loads(whole[4 : 4 + length])
                return header, np.frombuffer(whole[4 + length :], "<f4").reshape(header["shape"]).copy()

    def ask(self, **message):
        self.send(**message)
        return self.receive()

    def start(self, **job):
        self.send(type="start", job=job)

    def ending(self):
        """The last status of the job that was started or followed, or the error that refused it."""
        while (told := self.receive())["type"] == "status" or told.get("state") in ("queued", "running"):
            pass
        return told

    def perform(self, **job):
        self.start(**job)
        return self.ending()

    def follow(self, key):
        self.send(type="follow_job", id=key)
        return self.ending()

    def finish(self):
        """Every batch up to the final one."""
        batches = [self.receive()]
        while not batches[-1][0]["final"]:
            batches.append(self.receive())
        return batches


@contextmanager
def socket_to(http, query="", **options):
    address = f"{str(http.base_url).replace('http', 'ws', 1)}ws{query}"
    headers = {name: value for name, value in http.headers.items() if name == "authorization"}
    with connect(address, additional_headers=headers, max_size=None, proxy=None, **options) as socket:
        yield Client(socket)
