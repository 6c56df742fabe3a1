import gc
import os
import sys

import pytest
from support import tiny

import rikugan as rk
from rikugan.cli import main

gc.set_threshold(100_000)

collect_ignore = ["devices"]  # run by name, in a process of its own
if tiny.DEVICE == "fake":
    import support.simulated  # noqa: F401


def pytest_collection_finish():
    """The modules stay for good, so no `gc.collect()` needs to walk through them."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def shared_home(tmp_path_factory):
    """The data folder of servers that several tests share, which start before any test has its own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RIKUGAN_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(autouse=True)
def own_home(tmp_path_factory, monkeypatch):
    """Lenses that a test fits never reach the developer's own, nor another test."""
    monkeypatch.setenv("RIKUGAN_HOME", str(tmp_path_factory.mktemp("home")))


@pytest.fixture(scope="session")
def unavailable():
    """Skip for want of a model or a browser; in CI, that is a failure."""
    return pytest.fail if os.environ.get("CI") else pytest.skip


@pytest.fixture(scope="session")
def real(unavailable):
    def load(name, **options):
        try:
            return rk.load(name, device="cpu", **options)
        except rk.ModelLoadError as error:
            unavailable(str(error))

    return load


@pytest.fixture(scope="session")
def gpt2(real):
    return real("openai-community/gpt2")


@pytest.fixture(scope="session")
def smollm2(real):
    return real("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(params=["gpt2", "llama"])
def p(request):
    return rk.Prober(getattr(tiny, request.param)(), tiny.tokenizer())


@pytest.fixture
def llama():
    return rk.Prober(tiny.llama(), tiny.tokenizer())


@pytest.fixture
def rikugan(monkeypatch, capsys):
    """The command line, in this process: (exit code, stdout, stderr)."""

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["rikugan", *map(str, arguments)])
        with pytest.raises(SystemExit) as raised:
            main()
        return raised.value.code or 0, *capsys.readouterr()

    return run
