"""Several images in a prompt and in a chat, and edits of the vision tower."""

import runpy

import pytest
from PIL import Image
from support import families
from support.serving import serving

import rikugan as rk
from rikugan.model.inputs.images import sample_image

from .test_replays import drop

TOP_LOGIT = "s.loaded.predictions[s.loaded.info.n_positions - 1][0].logit"


def choose(tab, button, *files):
    count = tab.state("s.attached.length") + len(files)
    with tab.page.expect_file_chooser() as chooser:
        tab.page.get_by_role("button", name=button).click()
    chooser.value.set_files(files)
    tab.until(f"s.attached.length === {count}")


def paint(folder):
    sample_image().save(folder / "a.png")
    for name, colour in (("b.png", "red"), ("c.png", "blue")):
        Image.new("RGB", (40, 30), colour).save(folder / name)


def top_logit(rec):
    return pytest.approx(rec.predictions()[0].logit, abs=1e-4)


@pytest.mark.slow
def test_they_are_attached_removed_chatted_about_saved_and_repeated_by_the_script(open_tab, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for part in families.build("idefics3"):
        part.save_pretrained("model")
    paint(tmp_path)
    p = rk.load(tmp_path / "model")
    both = rk.Prompt("ab", ["a.png", "c.png"], tiles=False)
    with serving(p, folders=(tmp_path,)) as http:
        tab = open_tab(str(http.base_url), refusals=True)
        choose(tab, "Attach image", "a.png", "b.png")
        choose(tab, "Attach another image", "c.png")
        tab.page.get_by_role("button", name="b.png").click()
        tab.until("s.attached.length === 2")
        tab.do('run "ab" --tiles off')
        assert tab.state(TOP_LOGIT) == top_logit(p.run(both))

        assert "the vision tower's head 0.1" in tab.do("ablate head 0.1 --tower")
        edited = p.run(both, rk.Edit.zero("vision.blocks.0.attn.hook_z", heads=[1]))
        assert tab.state(TOP_LOGIT) == top_logit(edited) != p.run(both).predictions()[0].logit
        assert "read before the branch" in tab.attempt("branch")["text"]
        tab.do("undo", 'pair "ab"', "probe regions --by patches")

        tab.do("workspace chat", 'chat "ab" --max_tokens 2')
        choose(tab, "Attach image", "b.png")
        tab.do('chat "cd" --max_tokens 2', "save pictured", "chat new", "open pictured")
        shown = tab.page.locator(".user-images img").evaluate_all("all => all.map(x => x.alt)")
        assert (shown, tab.state("s.attached")) == (["a.png", "c.png", "b.png"], [])
        said = tab.state("s.chat.turns[1].replies[0].text")
        replay = tab.download("export chat", tmp_path)
        script = runpy.run_path(str(tab.download("export python", tmp_path)))
        drop(tab, replay.name, replay.read_text())
        tab.until("s.connection === 'replay' && s.loaded")
        assert tab.page.locator(".user-images img").evaluate_all("all => all.map(x => x.alt)") == shown
    last = script[max((name for name in script if name[3:].isdigit() and name[:3] == "rec"), key=lambda x: int(x[3:]))]
    assert (len(last.layout.images), last.continuation) == (3, said)
    assert len(rk.Investigation.load(tmp_path / "pictured.investigation").image_files) == 3


@pytest.mark.slow
def test_an_index_of_a_folder_shows_the_patches_that_a_towers_neuron_responds_to(open_tab, tmp_path):
    (photos := tmp_path / "served" / "photos").mkdir(parents=True)
    paint(photos)
    p, site = rk.Prober(*families.build("idefics3")), "vision.blocks.0.mlp.hook_post"
    peaks = {file.name: float(p.run(rk.Prompt("", file))[site][:, 0].max()) for file in photos.iterdir()}
    with serving(p, folders=(photos.parent,)) as http:
        tab = open_tab(str(http.base_url), refusals=True)
        assert "no folder" in tab.attempt(f'index build {site} --images "{tmp_path}" --wait')["text"]
        tab.do("features on")
        tab.page.get_by_label("What to index").select_option("vision.0")
        tab.page.get_by_label("Folder of images").fill("photos")
        tab.page.get_by_role("button", name="Index the images").click()
        tab.page.get_by_role("button", name="Open neuron 0").click()
        first = tab.page.get_by_role("group", name="Top examples").locator(".pictured").first
        name = first.get_by_role("img").get_attribute("aria-label")
        assert float(first.inner_text()) == pytest.approx(peaks[name], rel=0.01)
        assert peaks[name] == max(peaks.values())
