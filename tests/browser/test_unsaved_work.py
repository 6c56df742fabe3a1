"""Work that nobody saved, through a restart, a closed browser, a second tab and commands that replace it."""

import base64
import io
import json
import shutil

import pytest
from support import families
from support.serving import serving, signed, wait_for

import rikugan as rk
from rikugan.model.inputs.images import sample_image
from rikugan.store.artifacts import RECIPES, RECORDINGS, Store

WORK = "[s.runs, s.compare, s.attached, s.chat.turns, s.probe.entries, s.probe.pairs]"
COLUMNS = "Object.values(s.heard[s.chat.shown])[0].columns.map(column => column.text)"


@pytest.fixture
def p(tmp_path):
    for part in families.build("idefics3"):
        part.save_pretrained(tmp_path / "seeing")
    return rk.load(tmp_path / "seeing")


def button(tab, name):
    return tab.page.get_by_role("button", name=name)


def kept(http):
    return [http.get(f"/tabs/{entry['id']}").json()["page"] for entry in http.get("/tabs").json()]


def back(tab):
    tab.until("s.connection === 'open' && s.status.model && !s.status.loading")
    tab.do("info")


@pytest.mark.slow
def test_unsaved_work_survives_a_restart_and_a_closed_browser_and_is_saved_whole(open_tab, p, tmp_path):
    sample_image().save(image := io.BytesIO(), "PNG")
    with serving(p, folders=(tmp_path,)) as http:
        tab = open_tab(str(http.base_url), refusals=True, reduced_motion="reduce")
        tab.do("tour off", "sampling --max_tokens 3", "chat a", "steer #7 1")
        words = tab.state(COLUMNS)
        tab.do(f"attach data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}", 'pair "a"', "probe lens")
        result = tab.download("export result", tmp_path).read_bytes()
        tab.do('run "a"', "ablate head 0.1", "compare unedited")
        before, port = tab.state(WORK), http.base_url.port
    tab.until("s.connection === 'lost'")
    tab.page.get_by_label("Prompt", exact=True).press("Enter")
    tab.until("s.notice")
    shutil.rmtree(Store().folder(RECORDINGS))  # as if the budget had no room for them

    with serving(p, folders=(tmp_path,), port=port) as http:
        back(tab)
        assert (tab.state(WORK), tab.page.get_by_role("alert").count()) == (before, 0)
        assert tab.state("s.details.difference.data.some(value => value)")
        tab.do('run "b"')  # with the image
        before = tab.state(WORK)
        wait_for(lambda: [len(work["runs"]) for work in kept(http)] == [3])
        tab.page.close()

    with serving(p, folders=(tmp_path,)) as http:
        tab = open_tab(str(http.base_url), refusals=True, reduced_motion="reduce")
        tab.do("tour off")
        button(tab, "File ▾").click()
        button(tab, "3 runs, 1 chat, and 1 result").click()
        tab.until("s.runs.length === 3 && s.loaded")
        assert tab.state(WORK) == before
        tab.do("workspace chat")
        assert tab.state(COLUMNS) == words
        assert tab.download("export result", tmp_path).read_bytes() == result
        assert "without" not in tab.do("save whole")
        port = http.base_url.port

    saved = rk.Investigation.load(tmp_path / "whole.investigation")
    assert (list(saved.image_files.values()), len(saved.results)) == ([image.getvalue()], 1)
    assert [edit.heads for edit in saved.recordings[saved.runs[1].shown].edits] == [(1,)]
    assert all(saved.recordings[reply.recording].continuation == reply.text for reply in saved.chats[0][0].replies)

    tab.page.goto("about:blank")
    for kind in (RECORDINGS, RECIPES):
        shutil.rmtree(Store().folder(kind))
    with serving(p, folders=(tmp_path,), port=port) as http:
        tab.page.goto(signed(str(http.base_url)))
        tab.do("workspace chat")
        tab.page.get_by_text("no longer has the recording behind that reply").first.wait_for()
        assert tab.state("s.chat.turns") == before[3]
        assert "Saved without the data of 3 items" in tab.do("save rest")


@pytest.mark.slow
def test_nothing_that_replaces_work_loses_it(open_tab, llama, tmp_path):
    with serving(llama, folders=(tmp_path,)) as http:
        tab = open_tab(str(http.base_url), refusals=True, reduced_motion="reduce")
        tab.do("tour off", 'run "a"', "save first", 'run "b"', 'pair "c d" "e d"', 'pair "d c" "d e" --add')
        before = tab.state(WORK)
        for example in ("eight", "names"):
            tab.do(f"pairs example {example}")
        button(tab, "Bring back my 2 pairs").click()
        tab.until("s.probe.pairs.text.length === 2")
        assert tab.state(WORK) == before

        button(tab, "File ▾").click()
        button(tab, "Open first").click()
        tab.until("s.runs.length === 2 && s.loaded")
        button(tab, "Go back to it").click()
        tab.until("s.runs.length === 3 && s.loaded")
        assert tab.state(WORK) == before

        tab.do("workspace explore")
        tab.page.get_by_label("Prompt", exact=True).fill("not run yet")
        button(tab, "A fact").click()  # with nobody to answer, the question is declined
        assert (tab.page.get_by_label("Prompt", exact=True).input_value(), tab.state("s.busy")) == ("not run yet", None)

        # A duplicated tab starts with a copy of the storage. This one's had no room for the work itself.
        tab.do('run "c"')
        wait_for(lambda: 4 in [len(work["runs"]) for work in kept(http)])
        storage = {
            key: value for key, value in tab.page.evaluate("({...sessionStorage})").items() if ".work " not in key
        }
        script = f"sessionStorage.length || Object.assign(sessionStorage, {json.dumps(storage)})"
        twin = open_tab(str(http.base_url), refusals=True, before_load=lambda page: page.add_init_script(script))
        twin.do('run "d"')
        tab.do('run "e"')
        assert twin.state("s.runs.length") == 5
        wait_for(lambda: {"d", "e"} <= {work["runs"][-1]["tokens"][-1].strip() for work in kept(http)})

        answers = iter(["first", None, "first", ""])
        twin.page.on("dialog", lambda box: box.dismiss() if (said := next(answers)) is None else box.accept(said))
        for runs in (2, 5):
            logged = twin.state("s.log.length")
            button(twin, "File ▾").click()
            button(twin, "Save…").click()
            twin.until(f"s.log.length > {logged}")
            assert len(rk.Investigation.load(tmp_path / "first.investigation").runs) == runs
