"""Installed outside the checkout, the package serves a working page."""

import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
from support import tiny
from support.serving import server_process

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel_by_way_of_the_sdist(folder):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    wheel = next(folder.glob("*.whl"))
    shipped = {name.removeprefix("rikugan/static/") for name in zipfile.ZipFile(wheel).namelist()}
    assert {"index.html", "assets/hands/hand_landmark_lite.tflite", "assets/hands/LICENSE.mediapipe.txt"} <= shipped
    return wheel


def repository_url(folder):
    """The working tree as a repository of its own, which has no bundle: installing has to build one."""
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for arguments in (
        ["init", "-q"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-qm", "Test"],
    ):
        run("git", *arguments, cwd=folder)
    assert not (folder / "src" / "rikugan" / "static").exists()
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("source", [wheel_by_way_of_the_sdist, pytest.param(repository_url, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_the_installed_command_serves_the_page(source, open_tab, tmp_path):
    home = tmp_path / "venv"
    venv.create(home)
    python = home / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", source(tmp_path / "source"))
    # Torch and the rest are borrowed from this environment, which comes later on the path than the new one.
    packages = Path(run(python, "-c", "import site; print(site.getsitepackages()[0])").strip())
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    assert run(python, "-c", "import rikugan; print(rikugan.__file__)", cwd=tmp_path).startswith(str(packages))
    with server_process("serve", tiny.save(tmp_path / "tiny"), command=[home / "bin" / "rikugan"], cwd=tmp_path) as url:
        tab = open_tab(url)
        assert "3 tokens generated" in tab.do('generate "a b" --max_tokens 3')
        assert "·a" in tab.stats()["labels"]
        tab.page.goto("about:blank")  # or it would try to reconnect while the server stops
