"""The Python that tests fork behaves as a new one would."""

import os
import signal
import subprocess

from support import forked


def test_it_has_the_callers_arguments_folder_streams_and_hub_and_gives_its_exit_status(tmp_path):
    code = """
import os, sys, huggingface_hub as hub
print(sys.argv[1], os.getcwd(), input(), hub.is_offline_mode(), hub.hf_api.api.endpoint)
sys.exit("said")
"""
    elsewhere = os.environ | {"HF_HUB_OFFLINE": "1", "HF_ENDPOINT": "http://127.0.0.1:1"}
    line = [forked.python(), "-c", code, "a b"]
    done = subprocess.run(line, input="typed", capture_output=True, text=True, cwd=tmp_path, env=elsewhere)
    assert (done.returncode, done.stderr) == (1, "said\n")
    assert done.stdout == f"a b {tmp_path} typed True http://127.0.0.1:1\n"


def test_it_imports_the_rikugan_on_its_own_path(tmp_path):
    (tmp_path / "rikugan.py").write_text("print('the copy')")
    line, copied = [forked.python(), "-c", "import rikugan"], os.environ | {"PYTHONPATH": str(tmp_path)}
    assert subprocess.check_output(line, env=copied, text=True) == "the copy\n"


def test_it_ends_however_it_is_stopped():
    line = [forked.python(), "-u", "-c", "import time; print(); time.sleep(600)"]
    ways = {
        subprocess.Popen.terminate: signal.SIGTERM,
        subprocess.Popen.kill: signal.SIGKILL,
        forked.kill: signal.SIGKILL,
    }
    for stop, number in ways.items():
        with subprocess.Popen(line, stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            stop(process)
            assert (process.communicate(timeout=60)[0], process.returncode) == (b"", -number)
