"""One tab's work on two models, and what is left of it after a restart that holds only one."""

import runpy
from types import SimpleNamespace

import pytest
from support import tiny
from support.serving import serving

import rikugan as rk

pytestmark = pytest.mark.filterwarnings("ignore::rikugan.RikuganWarning")

HELD = "s.status.held.map(each => each.model.id.split('/').at(-1))"
CURRENT = "s.status.model.id.split('/').at(-1)"
RUN = "[s.loaded.info.id, s.loaded.info.model.fingerprint, s.loaded.info.edits, [...s.loaded.heat]]"
WORDS = "Object.values(s.heard[s.chat.shown])[0].columns"
REPLIES = "s.chat.turns.map(turn => turn.replies.map(reply => [reply.model, reply.text]))"
ABLATION = [rk.Edit.zero("blocks.1.attn.hook_z", heads=[2])]


@pytest.fixture
def models(tmp_path):
    made = {name: tiny.llama(seed, max_position_embeddings=256) for seed, name in enumerate(("base", "tuned"))}
    return SimpleNamespace(**{name: rk.load(tiny.save(tmp_path / name, model)) for name, model in made.items()})


def button(tab, name):
    return tab.page.get_by_role("button", name=name, exact=True)


def pick(tab, group, label):
    picker = tab.page.get_by_label("Model", exact=True)
    picker.select_option(picker.locator(f"optgroup[label^='{group}'] option", has_text=label).get_attribute("value"))


def top_logit(tab):
    return tab.state("s.loaded.predictions[s.loaded.info.n_positions - 1][0].logit")


def work_on_both(tab, models):
    """It ends with "base" current, and with a run, a reply and a result of "tuned" on show."""
    tab.do(
        "tour off",
        'run "a b c"',
        'pair "x c d" "x e f" " a" " b"',
        "probe patch --site z",
        "sampling --max_tokens 4",
        "chat a",
    )
    tab.page.once("dialog", lambda dialog: dialog.accept("tuned"))
    pick(tab, "Load beside base", "Another model")
    tab.until(f"s.status.model && !s.status.loading && {CURRENT} === 'tuned'")
    assert tab.state(HELD) == ["base", "tuned"]
    tab.do('run "b a c"', "probe patch --site z", "chat b")
    run = tab.state("s.run")

    tab.do("runs remove 1")
    count = tab.state("s.runs.length")
    pick(tab, "Loaded", "Switch to base")
    tab.until(f"{CURRENT} === 'base' && s.loaded.info.model.id === s.status.model.id")
    assert tab.state("s.loaded.info.text") == "<s> a b c"
    assert tab.state("s.runs.length") == count
    tab.do(f"show {run}")
    button(tab, "Switch to tuned").wait_for()
    tab.do("ablate head 1.2")
    assert top_logit(tab) == pytest.approx(models.tuned.run("b a c", ABLATION).predictions()[0].logit, rel=1e-4)
    tab.do("steer #7 1")
    names = [[reply[0] for reply in turn] for turn in tab.state(REPLIES)]
    assert names == [[models.base.shape.name], [models.tuned.shape.name] * 3]
    tab.page.get_by_label("Reply 1.1").get_by_text("by base").wait_for(state="attached")
    cell = tab.do("cell 1.2")
    assert tab.page.get_by_role("region", name="Results").locator(".faint").all_inner_texts() == [
        f"{name} · --site z" for name in ("tuned", "base")
    ]
    tab.do("result 1", "result again 2")
    assert (tab.do("cell 1.2"), tab.state(CURRENT)) == (cell, "base")


def on_show(tab):
    tab.do("workspace explore", "inspect neuron 1 3")
    shown = {"run": tab.state(RUN), "neuron": tab.state("s.details.inspection.series")}
    tab.do("workspace chat")
    return shown | {"words": tab.state(WORDS), "replies": tab.state(REPLIES), "cell": tab.do("cell 1.2")}


@pytest.mark.slow
def test_work_on_two_models_survives_a_restart_and_downloads_saves_and_exports(open_tab, models, tmp_path):
    with serving(models.base, folders=(tmp_path,)) as http:
        tab = open_tab(str(http.base_url), refusals=True, reduced_motion="reduce")
        work_on_both(tab, models)
        before = on_show(tab)
        table = tab.download("export table", tmp_path).read_text()
    tab.page.get_by_text("Reconnecting").wait_for()

    with serving(models.base, port=http.base_url.port, folders=(tmp_path,)) as http:
        tab.until("s.connection === 'open' && s.status.held.length === 1 && !s.status.loading")
        assert on_show(tab) == before
        tab.page.reload()
        tab.page.wait_for_function("() => window.rikugan")
        assert on_show(tab) == before
        assert tab.page.get_by_role("alert").count() == 0

        assert tab.download("export table", tmp_path).read_text() == table
        assert tab.download("export figure", tmp_path).read_bytes().startswith(b"\x89PNG")
        kept = tab.download("export result", tmp_path).rename(tmp_path / "result.safetensors")
        result = rk.ProbeResult.load(kept.parent)
        assert result.metadata["fingerprint"] == models.tuned.shape.fingerprint
        recording = rk.Recording.load(tab.download("export recording", tmp_path))
        tiny.close(
            recording["blocks.2.hook_resid_post"], models.tuned.run("b a c", ABLATION)["blocks.2.hook_resid_post"]
        )
        replay = open_tab(tab.download("export chat", tmp_path).as_uri(), offline=True)
        replay.until("s.loaded && s.chat.shown")
        assert replay.state(REPLIES) == before["replies"]
        script = runpy.run_path(str(tab.download("export python", tmp_path)))
        tiny.close(script["result2"]["effect"], result["effect"])
        tab.do("save both")
        other = open_tab(str(http.base_url), refusals=True, reduced_motion="reduce")
        other.do("open both")
        assert on_show(other) == before

        assert "tuned, which isn't loaded" in tab.attempt("ablate head 0.1")["text"]
        tab.do("workspace explore")
        button(tab, "Load it beside base").click()
        tab.until(f"!s.status.loading && {HELD}.length === 2")
        tab.do("ablate head 0.1")
        edits = [*ABLATION, rk.Edit.zero("blocks.0.attn.hook_z", heads=[1])]
        assert top_logit(tab) == pytest.approx(models.tuned.run("b a c", edits).predictions()[0].logit, rel=1e-4)
        pick(tab, "Loaded", "Unload base")
        tab.until(f"{HELD}.join() === 'tuned'")
