import os

import pytest
from support import tiny
from support.browsing import FINDER, Tab, chromium
from support.serving import server_process, signed

import rikugan as rk


@pytest.fixture(scope="package")
def browser(unavailable):
    path = FINDER["installed"]() or unavailable("There is no Chromium. Run `make browser`.")
    with chromium(path) as launched:
        yield launched


@pytest.fixture(scope="session")
def server_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("served")


@pytest.fixture(scope="session")
def gpt2_url(gpt2, server_folder, tmp_path_factory):
    own_home = os.environ | {"RIKUGAN_HOME": str(tmp_path_factory.mktemp("home"))}
    with server_process("serve", "--device", "cpu", cwd=server_folder, env=own_home) as url:
        yield url


@pytest.fixture(scope="session")
def slim(gpt2, tmp_path_factory):
    """A random model with GPT-2's layers, heads and tokens, for tests that need nothing that GPT-2 has learnt."""
    folder, tokenizer = tmp_path_factory.mktemp("models") / "slim", gpt2.processor
    sizes = {"n_layer": 12, "n_head": 12, "n_embd": 24, "n_positions": 1024, "vocab_size": len(tokenizer)}
    for part in (tiny.gpt2(bos_token_id=tokenizer.bos_token_id, **sizes), tokenizer):
        part.save_pretrained(folder)
    return rk.load(folder, device="cpu")


@pytest.fixture(scope="session")
def slim_url(slim, server_folder, tmp_path_factory):
    own_home = os.environ | {"RIKUGAN_HOME": str(tmp_path_factory.mktemp("home"))}
    with server_process("serve", slim.shape.name, "--device", "cpu", cwd=server_folder, env=own_home) as url:
        yield url


@pytest.fixture
def gpt2_default_url(gpt2, tmp_path):
    """A new server just as a user gets it, which opens on a why."""
    own_home = os.environ | {"RIKUGAN_HOME": str(tmp_path / "home")}
    with server_process("serve", "--device", "cpu", why=True, cwd=tmp_path, env=own_home) as url:
        yield url


@pytest.fixture
def open_tab(browser):
    """Opens tabs as the server's owner, and afterwards holds each to no console error and no outside request.

    In software, antialiasing is half the cost of a frame, so a test asks for it only if it reads the scene's pixels.
    """
    tabs = []

    def opened(url, *, refusals=False, antialias=False, **options):
        tabs.append((Tab(browser, signed(url), antialias=antialias, **options), refusals))
        return tabs[-1][0]

    yield opened
    for tab, _ in tabs:
        tab.context.close()
    for tab, refusals in tabs:
        # The browser itself logs a request that is refused or can't connect, which some tests provoke.
        logged_by_browser = (
            ("Failed to load resource", "WebSocket connection to", "Access to fetch") if refusals else ()
        )
        # A test's own server stops before its tabs close.
        errors = [error for error in tab.errors if not error.endswith("net::ERR_CONNECTION_REFUSED")]
        assert [error for error in errors if not error.startswith(logged_by_browser)] == []
        assert tab.outside_requests() == []


@pytest.fixture
def tab(open_tab, gpt2_url):
    opened = open_tab(gpt2_url, antialias=True)
    opened.do("tour off")
    return opened
