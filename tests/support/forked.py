"""A Python that has imported torch, transformers and Rikugan already, which saves a test's subprocess seven seconds.

`python()` is a program that stands for `sys.executable`. It hands its arguments, folder, environment and streams to a
server, which forks to run them. It passes signals on, and ends as the fork ends.
"""

import atexit
import functools
import gc
import importlib
import json
import os
import runpy
import select
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

PRELOADED = [
    *("rikugan.cli", "rikugan.api", "rikugan.server.transport.running", "transformers.generation.utils"),
    *(f"transformers.models.auto.{kind}_auto" for kind in ("modeling", "tokenization", "processing")),
    *(f"transformers.models.{family}.modeling_{family}" for family in ("gpt2", "llama")),
]
_ENVIRONMENT = os.environ.copy()  # before any test changes it
_PASSED_ON = {signal.SIGINT: signal.SIGINT, signal.SIGTERM: signal.SIGTERM, signal.SIGUSR1: signal.SIGKILL}


@functools.cache
def python():
    """It takes `-c`, `-m` or a script. Only on Linux is it safe to fork with torch loaded."""
    if sys.platform != "linux":
        return sys.executable
    folder = Path(tempfile.mkdtemp(prefix="forked-"))
    atexit.register(shutil.rmtree, folder)
    line = [sys.executable, "-P", __file__]
    with socket.create_server(address := str(folder / "socket"), family=socket.AF_UNIX) as listener:
        fd = listener.fileno()
        server = subprocess.Popen([*line, "serve", str(fd)], stdin=subprocess.PIPE, pass_fds=[fd], env=_ENVIRONMENT)
    atexit.register(server.stdin.close)
    (program := folder / "python").write_text(f'#!/bin/sh\nexec {shlex.join([*line, "ask", address])} "$@"\n')
    program.chmod(0o755)
    return str(program)


def kill(process):
    """SIGKILL for the fork, which is gone when this returns. After `process.kill()` it lives a moment longer."""
    process.send_signal(signal.SIGUSR1 if sys.platform == "linux" else signal.SIGKILL)
    process.wait()


def _ask(address, *arguments):
    request = {"arguments": arguments, "folder": str(Path.cwd()), "environment": dict(os.environ), "path": sys.path}
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"."], [0, 1, 2])
        connection.sendall(json.dumps(request).encode() + b"\n")
        connection.recv(1)  # the fork is there

        def pass_on(number, _):
            with suppress(OSError):  # it has just ended
                connection.send(bytes([_PASSED_ON[number]]))

        for number in _PASSED_ON:
            signal.signal(number, pass_on)
        code = int(connection.recv(16))
    if code < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    os._exit(code)


def _serve(fd):
    """Returns only in a fork, with what it is to run. The server ends with the tests, when its input does."""
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=int(fd)) as listener:
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            with listener.accept()[0] as connection:
                if os.fork() == 0:
                    listener.close()
                    return _watch(connection)
    os._exit(0)


def _watch(connection):
    """Forks again, and stays to pass on signals and the exit status. If the caller is gone, it kills the fork."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    streams = socket.recv_fds(connection, 1, 3)[1]
    with connection.makefile() as lines:
        if not (request := lines.readline()):
            os._exit(0)
    if (child := os.fork()) == 0:
        return json.loads(request), streams
    try:
        ended = os.pidfd_open(child)
        connection.send(b".")
        while ended not in select.select([connection, ended], [], [])[0]:
            os.kill(child, ord(connection.recv(1) or bytes([signal.SIGKILL])))
        status, child = os.waitpid(child, 0)[1], None
        connection.send(str(os.waitstatus_to_exitcode(status)).encode())
    finally:
        if child:
            os.kill(child, signal.SIGKILL)
        os._exit(0)


def _become(request, streams):
    from huggingface_hub import constants, hf_api

    for number, fd in enumerate(streams):
        os.dup2(fd, number)
        os.close(fd)
    os.chdir(request["folder"])
    set_by_imports = dict(os.environ.items() - _ENVIRONMENT.items())
    os.environ.clear()
    os.environ.update(request["environment"] | set_by_imports)
    if os.environ.get("PYTHONPATH") != _ENVIRONMENT.get("PYTHONPATH"):  # it may lead to another copy of Rikugan
        for name in [name for name in sys.modules if name.partition(".")[0] == "rikugan"]:
            del sys.modules[name]
    hf_api.api.endpoint = importlib.reload(constants).ENDPOINT  # the hub's settings are read once, on import
    importlib.invalidate_caches()
    first, *rest = arguments = request["arguments"]
    if first == "-u":
        sys.stdout.reconfigure(write_through=True, line_buffering=True)
        first, *rest = arguments[1:]
    sys.path[:] = [request["folder"] if first in ("-c", "-m") else str(Path(first).resolve().parent), *request["path"]]
    sys.argv = [first, *rest[first in ("-c", "-m") :]]
    if first == "-c":
        exec(rest[0], {"__name__": "__main__"})
    elif first == "-m":
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] == "ask":
        _ask(*sys.argv[2:])
    else:
        _become(*_serve(sys.argv[2]))
