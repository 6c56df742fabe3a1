"""Real servers on loopback, and a client that speaks the binary protocol independently of the product's code."""

import json
import struct
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx
import numpy as np
from websockets.sync.client import connect

from rikugan.server.background import Server
from rikugan.server.settings import Settings

COMMAND = [sys.executable, "-m", "rikugan"]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return found


@contextmanager
def serving(prober, **settings):
    """An HTTP client for a server in this process."""
    with Server(prober, None, Settings(port=0, **settings)) as server:
        del prober
        with httpx.Client(base_url=server.url.partition("?")[0], timeout=120, trust_env=False) as http:
            yield http


@contextmanager
def server_process(*arguments, command=COMMAND, ready=True, **options):
    """The address of `rikugan ARGUMENTS`, run as a user would."""
    port = [] if "--port" in arguments else ["--port", "0"]
    line = [*command, *map(str, arguments), *port, "--no-browser"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            url = process.stdout.readline().split()[-1]
            health = url.partition("?")[0] + "health"
            wait_for(lambda: httpx.get(health, trust_env=False).json()["ready"] or not ready)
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

    def finish(self):
        """Every batch up to the final one."""
        batches = [self.receive()]
        while not batches[-1][0]["final"]:
            batches.append(self.receive())
        return batches


@contextmanager
def socket_to(http, query="", **options):
    with connect(
        f"{str(http.base_url).replace('http', 'ws', 1)}ws{query}", max_size=None, proxy=None, **options
    ) as socket:
        yield Client(socket)
