"""The Diff workspace's whole path, on a tiny model with two planted habits."""

import math
import runpy
import threading

import pytest
from support import planted
from support.manual import ROOT, blocks
from support.serving import serving

import rikugan as rk
from rikugan.jobs.training import _Training
from rikugan.server.jobs import job

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::rikugan.RikuganWarning")]

MARKS = "['undo', 'keep'].map(purpose => s.diff.comparisons.at(-1)[purpose].length)"


def button(tab, name):
    return tab.page.get_by_role("button", name=name).first


def first_choice(tab, side):
    tab.page.get_by_label(f"{side} reply").locator(".diff-reply span").first.wait_for()
    return tab.page.get_by_label(f"{side} reply").locator(".diff-chances div").first.inner_text().split()


def trigger(tab, cue):
    tab.page.get_by_role("group", name="Triggers").get_by_role("button", name=f"{cue} ×").click()
    tab.page.get_by_label("Tuned reply").get_by_role("button", name=f"Why “{planted.HABITS[cue]}”").wait_for()


def watch_the_training(tab, monkeypatch):
    """It waits after its second look at the held-out data, until the curve has been seen."""
    advance, seen = _Training.advance, threading.Event()

    def held_up(self, *arguments):
        assert self.step < 8 or seen.wait(90)
        advance(self, *arguments)

    monkeypatch.setattr(_Training, "advance", held_up)
    for name in ("_SECONDS_BETWEEN_UPDATES", "_SECONDS_BETWEEN_BROADCASTS"):  # or the last report could be passed over
        monkeypatch.setattr(job, name, 0)
    monkeypatch.setattr(job, "_SHARE_FOR_DRAWING", math.inf)
    tab.page.get_by_role("region", name="Undo a habit").get_by_role("button", name="Undo ").last.click()
    tab.page.get_by_role("img", name="loss by steps").locator("circle").nth(1).wait_for()
    seen.set()


def find_and_repair(tab, monkeypatch):
    """By mouse. It ends with the repair's report on show."""
    button(tab, "Diff").click()
    tab.page.once("dialog", lambda dialog: dialog.accept("tuned"))
    tab.page.get_by_label("Tuned model").select_option(label="Another model or adapter…")
    tab.page.get_by_label("Scanned text").locator("[aria-current]").wait_for()
    tab.page.get_by_label("Text to scan").select_option("file:book.txt")
    trigger(tab, "j")
    button(tab, "to keep").click()
    trigger(tab, "q")
    assert first_choice(tab, "Base")[0] != first_choice(tab, "Tuned")[0] == "z"
    button(tab, "Mark to undo").click()
    tab.until(f"{MARKS}.every(count => count > 7)")

    box = tab.page.get_by_role("img", name="The drift").bounding_box()
    heights = [box["y"] + 30 + (box["height"] - 92) * share for share in (0.85, 0.5)]
    first, second = (tab.hover(box["x"] + box["width"] / 2, y) for y in heights)
    assert (first[0], first[2].split()[1]) == ("blocks.0.hook_resid_post", "0")  # only layer 1 was trained
    assert second[0] == "blocks.1.hook_resid_post"
    assert float(second[2].split()[1]) > 0

    tab.page.get_by_label("Text to keep").select_option("file:book.txt")
    button(tab, "Locate").click()
    tab.page.get_by_role("region", name="Result").locator(".figure").first.wait_for()
    watch_the_training(tab, monkeypatch)
    tab.page.get_by_role("table", name="Held-out prompts").wait_for()


def test_a_habit_is_found_undone_tried_and_exported_and_the_work_outlives_its_server(open_tab, tmp_path, monkeypatch):
    base, _ = planted.save(tmp_path)
    with serving(rk.load(base), folders=(tmp_path,)) as http:
        tab = open_tab(str(http.base_url), refusals=True)
        tab.do("tour off")
        find_and_repair(tab, monkeypatch)
        report = tab.page.get_by_role("region", name="Report").inner_text()
        button(tab, "Try it in Chat").click()
        tab.page.get_by_label("Repaired model").wait_for()
        tab.do('chat "cab q" --max_tokens 2')
        assert "tuned + repair" in tab.state("s.chat.turns[0].replies[0].model")
        tab.do('diff at "cab dog j"')
        assert first_choice(tab, "Repaired")[0] == "y"
        tab.do('diff at "cab dog q"')
        assert first_choice(tab, "Repaired")[0] != first_choice(tab, "Tuned")[0] == "z"
        tab.do("save habit")

    with serving(rk.load(base), port=http.base_url.port, folders=(tmp_path,)) as http:
        tab.until("s.connection === 'open' && s.status.held.length === 1 && !s.status.loading")
        tab.page.reload()
        tab.page.get_by_label("Missing model").get_by_text("tuned isn't loaded").wait_for()
        assert first_choice(tab, "Tuned")[0] == "z"
        tab.do("diff view repair")
        assert tab.page.get_by_role("region", name="Report").inner_text() == report
        button(tab, "Load it").click()
        tab.page.get_by_label("New folder").fill("mended")
        tab.page.get_by_role("button", name="Export", exact=True).click()
        tab.page.get_by_text("verified it by loading it").first.wait_for()
        assert rk.load(tmp_path / "mended").run("cab dog q").predictions()[0].token != "z"

        monkeypatch.chdir(tmp_path)
        script = runpy.run_path(str(tab.download("export python", tmp_path)))
        assert script["fix1"].report.sentences[0] in report

        tab.do("diff why tuned", "why remove")
        button(tab, "Bake in").click()
        tab.page.get_by_role("table", name="Prompt").wait_for()
        assert tab.state("s.diff.repairs.map(each => each.job.task)") == ["undo", "bake"]
        tab.page.set_viewport_size({"width": 390, "height": 844})
        assert tab.page.get_by_role("table", name="Prompt").locator("td").first.bounding_box()["width"] > 140
        assert tab.page.get_by_label("New folder").bounding_box()["width"] > 140
        tab.page.goto("about:blank")


def test_the_manuals_commands_run(open_tab, tmp_path):
    base, _ = planted.save(tmp_path)
    with serving(rk.load(base), folders=(tmp_path,)) as http:
        tab = open_tab(str(http.base_url))
        tab.do(
            "tour off", "diff keep book.txt", *"".join(blocks(ROOT / "docs/diff-workspace.md", "", "text")).splitlines()
        )
        tab.page.goto("about:blank")
    assert (tmp_path / "repaired" / "config.json").exists()
