"""The blocks of docs/cluster.md, run as processes on loopback, with a small model from a stand-in for the hub."""

import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from support import forked, tiny
from support.hub import free_port, running
from support.manual import BOOK, ROOT, blocks, shell_lines
from support.serving import forked_command, wait_for

import rikugan as rk
from rikugan.jobs.executor import Executor
from rikugan.model.loading.catalog import full_id

pytestmark = pytest.mark.slow
PAGE = ROOT / "docs" / "cluster.md"
ONE_MACHINE, KEY, TWO_MACHINES = blocks(PAGE, "sh")
[TLS], [SLURM] = blocks(PAGE, "yaml"), blocks(PAGE, "py")
STAND_INS = {
    # The queue has room for one job. The others wait in it until they are cancelled.
    "sbatch": """cp "$1" "$JOBS/$$.job"
if mkdir "$JOBS/running" 2>/dev/null; then
  set -m
  bash "$JOBS/$$.job" >"$JOBS/running/log" 2>&1 </dev/null &
  echo $! >"$JOBS/$$.group"
fi
echo "Submitted batch job $$"
""",
    "scancel": 'touch "$JOBS/$1.cancelled"; [ ! -e "$JOBS/$1.group" ] || kill -- "-$(cat "$JOBS/$1.group")" || true',
}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """The working folder, which also holds Dask's settings and the programs on PATH."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]]))
    monkeypatch.setenv("DASK_CONFIG", str(tmp_path / "dask"))
    monkeypatch.setenv("RIKUGAN_CLUSTER_WAIT", "200")
    (tmp_path / "dask").mkdir()
    (tmp_path / "book.txt").write_text(BOOK[:1500])
    with running(monkeypatch, tmp_path / "hf") as hub:
        model = tiny.save(tmp_path / "models" / "mine", tiny.gpt2(n_layer=21, n_embd=8, n_positions=256))
        hub.folders = dict.fromkeys(map(full_id, ("gpt2", "smollm2")), model)
        yield tmp_path


def listening(processes):
    found = set()
    for process in (each for parent in processes for each in (parent, *parent.children(recursive=True))):
        with suppress(psutil.NoSuchProcess):
            found |= {line.laddr for line in process.net_connections() if line.status == psutil.CONN_LISTEN}
    return found


def run_block(block):
    """What its `rikugan` line prints. Every machine is this one, and the ports are free ones."""
    port, daemons = free_port(), []
    here = re.sub(r"10\.0\.0\.\d", "127.0.0.1", block).replace("8786", str(port)).replace("8787", str(free_port()))
    here = here.replace("dask scheduler --host 127.0.0.1", f"dask scheduler --host 127.0.0.1 --port {port}")
    *starting, job = (words for words in shell_lines(here) if words[0] != "pip")
    try:
        for words in starting:
            daemons.append(psutil.Popen([word for word in words if word != "&"]))
            wait_for(lambda: ("127.0.0.1", port) in listening(daemons))
        assert job[0] == "rikugan"
        done = subprocess.run([*forked_command(), *job[1:]], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert {address.ip for address in listening(daemons)} == {"127.0.0.1"}
        return done.stdout
    finally:
        everyone = [each for daemon in daemons for each in (daemon, *daemon.children(recursive=True))]
        for process in everyone:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(daemons)


def test_a_scheduler_and_two_workers_build_an_index(machine):
    assert "tokens of book.txt" in run_block(ONE_MACHINE)


def test_the_key_and_the_settings_give_a_cluster_with_tls(machine):
    subprocess.run(KEY, shell=True, check=True)
    (machine / "dask" / "tls.yaml").write_text(TLS.replace("/home/you", str(machine)))
    assert "Block Influence" in run_block(TWO_MACHINES)


def test_the_slurm_script_builds_the_same_index_as_this_process(machine, monkeypatch):
    for package in ("dask_jobqueue", "cryptography"):
        pytest.importorskip(package, reason=f"{package} is not installed. `make test-all` installs it.")
    for name, script in STAND_INS.items():
        (machine / name).write_text(f"#!/bin/bash\n{script}")
        (machine / name).chmod(0o755)
    for folder in ("jobs", "you/tmp", "you/text"):
        (machine / folder).mkdir(parents=True)
    (machine / "book.txt").rename(machine / "you/text/book.txt")
    monkeypatch.setenv("JOBS", str(jobs := machine / "jobs"))
    monkeypatch.setenv("DASK_JOBQUEUE__SLURM__INTERFACE", "lo" if sys.platform == "linux" else "lo0")
    try:
        subprocess.run([forked.python(), "-c", SLURM.replace("/shared", str(machine))], check=True, timeout=300)
    finally:
        left = [job.stem for job in jobs.glob("*.job") if not job.with_suffix(".cancelled").exists()]
        for job in left:
            subprocess.run(["scancel", job])
    scripts = [job.read_text() for job in jobs.glob("*.job")]
    assert (len(scripts), left) == (4, [])
    for words in ("#SBATCH --gres=gpu:1", "tls://127.0.0.1:", "--interface lo", "--dashboard-address 127.0.0.1:0"):
        assert all(words in script for script in scripts)
    p, site = rk.load(machine / "models/mine", dtype="bfloat16"), "blocks.20.mlp.hook_post"
    here = p.index(site, machine / "you/text", machine / "here")
    monkeypatch.setattr(Executor, "map", lambda _, work, shards, within: (pytest.fail("unfinished") for _ in shards))
    tiny.close(p.index(site, machine / "you/text").density, here.density, 0.01)
