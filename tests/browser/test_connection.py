"""Losing and finding the server, the model and the tab's work."""

import asyncio
import threading
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from support import tiny
from support.serving import server_process, serving

import rikugan as rk

WORK = "[s.loaded.info.id, s.loaded.info.token_ids, s.loaded.info.edits, s.position, s.view, s.selection, s.runs]"


@pytest.fixture
def folder(tmp_path):
    return tiny.save(tmp_path / "tiny")


@pytest.mark.slow
def test_a_dropped_socket_is_picked_up_in_mid_generation(open_tab, llama, monkeypatch):
    from rikugan.server.transport.socket import Connection

    connections, serve, permits = [], Connection.serve, threading.Semaphore(3)
    monkeypatch.setattr(
        Connection, "serve", lambda self: connections.append((self, asyncio.get_running_loop())) or serve(self)
    )
    expected = llama.generate("a b", 8).token_ids
    with serving(llama) as http:
        llama.model.register_forward_pre_hook(lambda *_: permits.acquire(timeout=60) and None)
        tab = open_tab(str(http.base_url), refusals=True)
        tab.page.evaluate("() => { window.result = rikugan.exec('generate \"a b\" --max_tokens 8') }")
        tab.until("s.loaded?.info.n_frames === 3")
        connection, loop = connections[0]
        asyncio.run_coroutine_threadsafe(connection._socket.close(1011), loop).result()
        tab.page.get_by_text("Reconnecting").wait_for(state="attached")
        permits.release(10)
        assert tab.page.evaluate("() => window.result")["ok"]
        assert (len(connections), tab.state("s.loaded.info.token_ids")) == (2, expected)


@pytest.mark.slow
def test_a_tabs_work_survives_a_reload_and_a_restart_and_can_be_saved(open_tab, folder, tmp_path):
    with server_process("serve", folder, cwd=tmp_path) as url:
        tab = open_tab(url, refusals=True)
        tab.do(
            'generate "a b" --max_tokens 6 --temperature 1',
            "ablate head 1.2",
            "branch 5",
            "scale neuron 0 3 9",
            "seek 2",
            "goto head 2.1",
        )
        before = tab.state(WORK)
        tab.page.reload()
        tab.do("info")
        assert tab.state(WORK) == before
        tab.do("save first try")
    tab.page.get_by_text("Reconnecting").wait_for()
    with server_process("serve", folder, "--port", urlsplit(url).port, cwd=tmp_path):
        tab.until("s.connection === 'open' && s.status.model && !s.status.loading")
        tab.do("inspect head 2.1", "undo", "scale neuron 0 3 9")
        assert tab.state(WORK)[1:6] == before[1:6]
        fresh = open_tab(url, refusals=True)
        assert "3 runs" in fresh.do("open first try")
        assert fresh.state(WORK) == before
        assert "Undone: neuron 0 3" in fresh.do("undo")


@pytest.mark.slow
def test_unload_and_load_reach_every_tab(open_tab, folder, tmp_path):
    tiny.save(tmp_path / "other", tiny.gpt2(n_layer=2))
    with serving(rk.load(folder), folders=(tmp_path,)) as http:
        tab, other = (open_tab(str(http.base_url), refusals=True) for _ in range(2))
        tab.do('generate "a" --max_tokens 3', "goto layer 2")
        tab.type("unload")
        other.page.get_by_text("No model is loaded").wait_for()
        for line in ('run "a"', "ablate head 0.0", "branch", "info", "unload"):
            result = tab.attempt(line)
            assert (result["ok"], "`load gpt2`" in result["text"]) == (False, True), line
        tab.do("seek 1", "inspect neuron 1 1")
        assert "not a folder" in tab.attempt("load /etc")["text"]
        tab.type("load other")
        for each in (tab, other):
            each.until("s.loaded.info.model.family === 'GPT-2' && s.view.layer === 0")
        tab.do("show 2")
        tab.page.get_by_text("This run was made by").wait_for()


@pytest.mark.slow
def test_a_page_without_its_token_says_so_and_the_token_leaves_the_address(open_tab, llama):
    with llama.serve(llama.generate("a", 4), port=0, token="secret", open_browser=False, block=False) as server:
        without = open_tab(server.url.partition("?")[0], refusals=True)
        assert "token is missing" in without.page.locator(".placeholder").filter(has_text="refused").inner_text()
        assert "token is missing" in without.attempt('run "a"')["text"]
        without.type(f"connect {server.url}")
        without.until("s.loaded")
        tab = open_tab(server.url, refusals=True)
        tab.page.reload()
        assert "4 frames" in tab.do("info")
        assert "secret" not in tab.page.url


@pytest.mark.slow
def test_a_format_1_investigation_still_opens(open_tab, llama):
    with serving(llama, folders=(Path(__file__).parents[1] / "data",)) as http:
        tab = open_tab(str(http.base_url), refusals=True)
        assert "3 runs" in tab.do("open format-1")
        assert tab.do("edits") == "1. head 0.1 set to zero from token 3 on"
        assert tab.state("[s.view.level, s.loaded.info.n_frames, s.runs[2].parent]") == [2, 2, 2]
        tab.do("show 2", "compare unedited", "inspect head 0.1")
        assert tab.state("s.details.inspection.value") == 0


@pytest.mark.slow
def test_a_reload_in_mid_generation_follows_it_and_one_straight_after_a_run_keeps_that_run(open_tab, llama):
    permits = threading.Semaphore(3)
    with serving(llama) as http:
        llama.model.register_forward_pre_hook(lambda *_: permits.acquire(timeout=60) and None)
        tab = open_tab(str(http.base_url), refusals=True)
        tab.page.evaluate("() => void rikugan.exec('generate a --max_tokens 8')")
        tab.until("s.loaded?.info.n_frames === 3")
        tab.page.reload()
        assert "3 frames" in tab.do("info")
        permits.release(20)
        tab.until("s.loaded.info.n_frames === 8")
        with tab.page.expect_event("load"):  # the page rewriting its own address would count as a navigation
            tab.page.evaluate("() => void rikugan.exec('run b').then(() => location.reload())")
        tab.page.wait_for_function("() => window.rikugan && rikugan.debug.state().loaded")
        assert tab.state("[s.loaded.info.text, s.runs.length]") == ["<s> b", 3]
