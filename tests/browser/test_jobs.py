"""The page follows every kind of job through a reload, and stays usable beside it."""

import threading

import pytest
from support import tiny
from support.serving import serving, wait_for

import rikugan as rk
from rikugan.methods.index import building
from rikugan.server.jobs.job import Job


@pytest.fixture
def site(open_tab, tmp_path):
    p = rk.Prober(tiny.llama(max_position_embeddings=256), tiny.tokenizer())
    with serving(p, folders=(tmp_path,)) as http:
        tab = open_tab(f"{http.base_url}#workspace=chat", refusals=True, reduced_motion="reduce")
        tab.do("sampling --max_tokens 6")
        yield tab, http, p


def button(tab, name):
    return tab.page.get_by_role("button", name=name, exact=True)


@pytest.mark.slow
def test_a_reload_follows_each_job_and_chat_answers_during_a_sweep(site, tmp_path, monkeypatch):
    (tab, http, _), report = site, Job.report

    def held_until_cancelled(job, progress):
        report(job, progress)
        if job.kind == "load" or (progress.done and job.subject != "block_influence"):
            job.announce()
            job.cancel.wait(120)

    def stopped_after_a_reload(kind, shown, stop):
        """The job that was started is still the only one of its subject, and the page's button ends it."""
        (job,) = wait_for(
            lambda: [
                job
                for job in http.get("/jobs?ended=0").json()
                if job["kind"] == kind and job["subject"] != "block_influence" and (job["done"] or kind == "load")
            ]
        )
        tab.page.reload()
        tab.until(shown)
        assert [x["id"] for x in http.get("/jobs").json() if x["subject"] == job["subject"]] == [job["id"]]
        tab.page.locator(stop).first.click()
        wait_for(lambda: http.get(f"/jobs/{job['id']}").json()["state"] != "running")
        assert http.get(f"/jobs/{job['id']}").json()["state"] == "cancelled"

    monkeypatch.setattr(Job, "report", held_until_cancelled)
    monkeypatch.setattr(building, "_shard_size", lambda *_: 8)
    tab.do("workspace probe", 'pair "c y" "d y" " a" " b"', "pairs add")
    button(tab, "Run").click()
    tab.until("Object.values(s.outcomes)[0]?.done > 0")
    assert "still running" in tab.attempt("probe lens")["text"]
    tab.do("chat a", 'generate "a b" --max_tokens 3', "seek 0", "workspace probe")
    assert tab.state("[s.chat.turns[0].replies[0].ending !== null, s.probe.entries[0].ending]") == [True, None]
    stopped_after_a_reload("probe", "Object.values(s.outcomes)[0]?.done > 0", "button:text('Running… Stop')")

    tab.do("workspace chat", "lens fit --prompts 3")
    stopped_after_a_reload("fit", "s.status?.fit?.done > 0", ".fitting button:text('Stop')")
    tab.page.locator(".fitting").get_by_role("button", name="Resume").click()
    tab.until("s.status.fit.state === 'running'")
    tab.do("cancel all")
    tab.until("s.status.fit.state === 'cancelled'")

    tab.do("workspace explore", "features on", "index build layer 0 --corpus sampled --window 8 --windows 4")
    stopped_after_a_reload("index", "s.indexing?.done > 0", ".indexing button")

    tab.do("workspace prune")
    tab.page.evaluate("() => void rikugan.exec('prune score damage')")
    running = "Object.values(s.findings).some((finding) => finding.state === 'running' && finding.done > 0)"
    stopped_after_a_reload("prune", running, "button:text('Stop')")

    tab.do("workspace chat")
    tiny.save(tmp_path / "other")
    tab.page.evaluate("() => void rikugan.exec('load other')")
    stopped_after_a_reload("load", "s.status?.loading?.subject === 'other'", ".banner button:text('Cancel')")
    tab.until("!s.status.loading && s.status.model")


@pytest.mark.slow
def test_a_change_gets_its_control_though_the_page_was_reloaded_meanwhile(site):
    tab, _, p = site
    tab.do("sampling --max_tokens 60", "chat a", "seek 1")
    permits = threading.Semaphore(40)
    with p.model.register_forward_pre_hook(lambda *_: permits.acquire(timeout=60) and None):
        tab.page.evaluate("() => void rikugan.exec('steer b 8')")
        tab.until("s.chat.turns[0].replies.length === 2")
        assert tab.state("s.chat.turns[0].replies[1].ending") is None
        tab.page.reload()
        permits.release(10_000)
        tab.until("s.chat.turns[0]?.replies[2]?.ending && !s.chat.controlDue")
    assert tab.state("s.chat.turns[0].replies.map((reply) => reply.kind)") == ["original", "changed", "control"]


def test_an_interrupted_method_has_a_button_that_resumes_it_before_and_after_a_reload(site, monkeypatch):
    class Interrupted(rk.RikuganError):
        pass

    def interrupt(job, progress):
        raise Interrupted("The server stopped.")

    tab = site[0]
    tab.do("workspace probe", 'pair "c y" "d y" " a" " b"')
    with monkeypatch.context() as patch:
        patch.setattr(Job, "report", interrupt)
        button(tab, "Run").click()
        resume = tab.page.get_by_role("alert").get_by_role("button", name="Resume")
        resume.wait_for()
        first = tab.state("s.probe.entries[0].request.id")
        resume.click()
        tab.until(f"Object.keys(s.outcomeProblems).some((id) => id !== '{first}')")
        tab.page.reload()
        tab.page.get_by_role("region", name="Results").get_by_text("unfinished").wait_for()
    button(tab, "Resume").click()
    tab.until("s.probe.entries.length === 1 && s.probe.entries[0].ending === 'done'")
