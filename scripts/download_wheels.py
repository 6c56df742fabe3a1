"""Fill `.wheels` with what `make gpu-report` needs on a Linux machine with no network: `[PYTHON_VERSION]`.

The versions are those installed here. That machine keeps its own PyTorch, NumPy, Matplotlib and Pillow.
"""

from __future__ import annotations

import shutil
import subprocess
import sys
from importlib.metadata import requires, version
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

FOLDER = Path(__file__).resolve().parent.parent / ".wheels"
_OWN = "rikugan-workbench"
_OF_THE_TESTS = ("httpx", "pytest-timeout", "pytest-xdist")
_ALREADY_THERE = {"torch", "numpy", "matplotlib", "pillow"}


def needed() -> set[str]:
    found: set[str] = set()
    waiting = [_OWN, *_OF_THE_TESTS]
    while waiting:
        if (name := canonicalize_name(waiting.pop())) not in found | _ALREADY_THERE:
            found.add(name)
            listed = map(Requirement, requires(name) or [])
            waiting += [each.name for each in listed if each.marker is None or each.marker.evaluate({"extra": ""})]
    return found - {_OWN}


def main(python: str = "3.12") -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    platforms = [f"--platform=manylinux_2_{glibc}_x86_64" for glibc in range(17, 36)]
    options = ["--quiet", "--no-deps", "--only-binary=:all:", f"--python-version={python}", f"--dest={FOLDER}"]
    pinned = [f"{name}=={version(name)}" for name in sorted(needed())]
    subprocess.run([sys.executable, "-m", "pip", "download", *options, *platforms, *pinned], check=True)
    size = sum(wheel.stat().st_size for wheel in FOLDER.iterdir())
    print(f"{FOLDER.name} holds {len(pinned)} wheels for Python {python}, {size / 1e6:.0f} MB in all.")


if __name__ == "__main__":
    main(*sys.argv[1:])
