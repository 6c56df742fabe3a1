"""`make gpu-report`: the tests and benchmarks that need a GPU, within a time limit, written to one file.

This module imports only the standard library. Packages that the machine lacks come from `.wheels`, which
`make gpu-wheels` fills on a machine with a network, and are installed in a temporary folder.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
_MACHINE = """
import os, platform, sys, torch, transformers, rikugan
device = torch.zeros(1, device=sys.argv[1]).device
cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
print(device, *(f"{card.name}, {card.total_memory / 1e9:.0f} GB;" for card in cards), os.cpu_count(), "cores")
print("python", platform.python_version(), *(f"{m.__name__} {m.__version__}" for m in (torch, transformers, rikugan)))
"""


class Stage(NamedTuple):
    title: str
    arguments: list[str]
    """Of Python."""
    share: float
    """Of the time. What a stage doesn't use goes to those after it."""
    writes_markdown: bool = False


def stages(device: str, *, tiny: bool) -> list[Stage]:
    pytest = ["-m", "pytest", "-q", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider"]
    pytest += [] if tiny else ["--numprocesses", str(min(8, os.cpu_count() or 1))]
    conformance = ["tests/library/test_conformance.py", *(["-k", "gpt2"] if tiny else [])]
    methods = ["tests/devices/test_every_method.py", "-k", "one and patch"] if tiny else ["tests/devices"]
    speed = ["-m", "benchmarks.sizes.speed", *(["--tiny"] if tiny else [])]
    return [
        Stage("Machine", ["-c", _MACHINE, device], 1),
        Stage("Conformance of every family", pytest + conformance, 2),
        Stage("Every method", pytest + methods, 2),
        *(Stage(f"Random {shape}", [*speed, shape, device], 2, True) for shape in ("Llama-3.1-8B", "Qwen3.5-4B")),
    ]


def install(site: Path) -> None:
    """The wheels, and Rikugan with a blank page: building the real one needs a network, and no stage opens it."""
    if wheels := sorted(ROOT.glob(".wheels/*.whl")):
        options = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--target", str(site)]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, *map(str, wheels)], check=True)
    shutil.copytree(ROOT / "src" / "rikugan", site / "rikugan", ignore=shutil.ignore_patterns("static"))
    (site / "rikugan" / "static" / "assets").mkdir(parents=True)
    (site / "rikugan" / "static" / "index.html").touch()


def run(stage: Stage, seconds: float, environment: dict[str, str]) -> tuple[bool, str]:
    """Whether it passed, and its section of the report. A stage that is stopped keeps what it had printed."""
    start = time.monotonic()
    with (
        tempfile.TemporaryFile("w+", errors="replace") as output,
        tempfile.TemporaryFile("w+", errors="replace") as log,
    ):
        command = [sys.executable, "-u", *stage.arguments]
        try:
            done = subprocess.run(command, cwd=ROOT, env=environment, stdout=output, stderr=log, timeout=seconds)
            verdict = "FAILED" if done.returncode else "passed"
        except subprocess.TimeoutExpired:
            verdict = "OUT OF TIME"
        for file in (output, log):
            file.seek(0)
        body = output.read() if stage.writes_markdown else f"```\n{output.read()}```\n"
        if verdict != "passed":
            body += f"\n```\n{log.read()[-4000:]}```\n"
    return verdict == "passed", f"## {stage.title}: {verdict}, {time.monotonic() - start:.0f} s\n\n{body}\n"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="make gpu-report", description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true", help="Tiny models and a few tests, to try the report itself.")
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"))
    given = parser.parse_args(arguments)
    deadline, left = time.monotonic() + 60 * given.minutes, stages(given.device, tiny=given.tiny)
    with tempfile.TemporaryDirectory(prefix="rikugan-") as site, given.out.open("w", encoding="utf-8") as report:
        install(Path(site))
        environment = os.environ | {"PYTHONPATH": site, "RIKUGAN_TEST_DEVICE": given.device, "HF_HUB_OFFLINE": "1"}
        print("# GPU report\n", file=report)
        all_passed = True
        for index, stage in enumerate(left):
            share = stage.share / sum(later.share for later in left[index:])
            passed, section = run(stage, (deadline - time.monotonic()) * share, environment)
            for file in (report, sys.stdout):
                print(section, end="", file=file, flush=True)
            all_passed &= passed
            if not (passed or index):  # without the device or a package, the rest would only fail alike
                break
    print(f"Wrote {given.out}.")
    return int(not all_passed)


if __name__ == "__main__":
    sys.exit(main())
