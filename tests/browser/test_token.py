"""The token asks nothing of the server's owner."""

import webbrowser
from urllib.parse import urlsplit

import pytest
from support.serving import wait_for

OPEN = "() => window.rikugan && rikugan.debug.state().connection === 'open' && rikugan.debug.state().loaded"


@pytest.mark.slow
def test_the_owner_never_types_the_token(open_tab, llama, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(webbrowser, "open", (opened := []).append)
    with llama.serve(port=0, block=False) as server:
        tab = open_tab(wait_for(lambda: opened)[0], refusals=True)
        tab.page.wait_for_function(OPEN)
        tab.do("generate a --max_tokens 3")
        assert server.token not in tab.page.url
        tab.page.reload()
        assert "3 frames" in tab.do("info")

        second = tab.context.new_page()
        second.goto(f"{server.url}wrong")
        second.get_by_text("token is missing or wrong").first.wait_for()
        second.close()
        second = tab.context.new_page()
        second.goto(tab.page.url)
        second.wait_for_function(OPEN)
        with llama.serve(port=0, open_browser=False, block=False) as other:
            second.goto(other.url)
            second.wait_for_function(OPEN)
            second.goto("about:blank")
        tab.page.reload()
        assert "3 frames" in tab.do("info")

    port = urlsplit(server.url).port
    tab.until("s.connection === 'lost'")
    with llama.serve(port=port, open_browser=False, block=False):
        tab.page.wait_for_function(OPEN)
    with llama.serve(port=port, token="another", open_browser=False, block=False) as changed:
        tab.until("s.connection === 'refused'")
        second.goto(changed.url)
        tab.page.wait_for_function(OPEN)
        assert "3 frames" in tab.do("info")
        tab.context.close()
