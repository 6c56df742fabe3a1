"""Images, experts, layers without a pattern, and the check badge."""

import base64
import runpy
from pathlib import Path

import pytest
from support import families, tiny
from support.serving import serving

import rikugan as rk
from rikugan.model.inputs.images import sample_image

CAT = Path(__file__).parents[3] / "shared" / "media" / "cat.png"


@pytest.fixture
def picture(tmp_path):
    if CAT.exists():
        return CAT
    sample_image().save(tmp_path / "ball.png")
    return tmp_path / "ball.png"


def attach(tab, file):
    with tab.page.expect_file_chooser() as chooser:
        tab.page.get_by_role("button", name="Attach image").click()
    chooser.value.set_files(file)


@pytest.mark.slow
def test_vit_shows_transformers_top_five_and_its_tokens_over_the_image(open_tab, real, picture):
    p = real("vit")
    rec = p.run(picture)
    with serving(p) as http:
        tab = open_tab(str(http.base_url), refusals=True)
        assert "Attach one" in tab.attempt(f'run "{picture}"')["text"]
        attach(tab, picture)
        tab.page.get_by_role("button", name="Run", exact=True).click()
        tab.terminal_shows("197 tokens. Class:")
        shown = tab.page.locator("[data-chart=predictions] svg text").all_text_contents()
        for found, name, share in zip(rec.predictions(), shown[::2], shown[1::2], strict=True):
            assert found.token.startswith(name.rstrip("…"))
            assert float(share.rstrip("%")) == pytest.approx(100 * found.prob, abs=0.06)
        cells = tab.page.locator(".image-grid g")
        assert cells.count() == 196
        tab.do("inspect head 11.2")
        weight = float(cells.last.locator("title").text_content().split()[-1])
        assert weight == pytest.approx(float(rec["blocks.11.attn.hook_pattern"][2, 0, 196]), rel=2e-3)
        cells.nth(15).click()
        tab.until("s.position === 16")
        assert "attention weight" in tab.do("inspect edge 11.2 100", "goto layer 11", "inspect edge 11.2 100")


@pytest.mark.slow
def test_smolvlm_answers_in_the_page(open_tab, real, picture):
    question, answer = (
        ("What animal is this? Answer in one word.", "Cat") if picture == CAT else ("What colour is the circle?", "red")
    )
    with serving(real("smolvlm")) as http:
        tab = open_tab(str(http.base_url), refusals=True)
        attach(tab, picture)
        tab.until("s.attached.length")
        tab.do(f'generate "{question}" --tiles off --max_tokens 10')
        assert answer.lower() in tab.state("s.loaded.info.continuation").lower()
        assert tab.page.locator(".image-grid g").count() == 64


@pytest.mark.slow
def test_a_tiled_image_exports_as_a_replay_and_a_script_and_a_damaged_one_is_refused(open_tab, tmp_path, monkeypatch):
    model, processor = families.build("idefics3")
    model.save_pretrained(tmp_path / "model"), processor.save_pretrained(tmp_path / "model")
    sample_image().save(tmp_path / "image.png")
    data = (tmp_path / "image.png").read_bytes()
    with serving(rk.load(tmp_path / "model")) as http:
        tab = open_tab(str(http.base_url), refusals=True)
        assert (
            "truncated" in tab.attempt(f"attach data:image/png;base64,{base64.b64encode(data[:200]).decode()}")["text"]
        )
        tab.do(
            f"attach data:image/png;base64,{base64.b64encode(data).decode()}",
            'generate "a" --max_tokens 3',
            "ablate head 1.1",
        )
        assert tab.page.locator(".image-grid g").count() == 36
        tab.page.get_by_role("button", name="Show whole").click()
        assert tab.page.locator(".image-grid g").count() == 4
        monkeypatch.chdir(tmp_path)
        made = runpy.run_path(str(tab.download("export python", tmp_path)))
        assert made["rec3"].predictions()[0].prob == pytest.approx(
            tab.state("s.loaded.predictions[s.position][0].prob"), abs=1e-5
        )
        replay = open_tab(tab.download("export recording html", tmp_path).as_uri())
        replay.do("inspect head 1.0")
        assert replay.page.locator(".image-grid circle").count() == 36


@pytest.mark.slow
def test_experts_linear_layers_and_the_badge(open_tab, tmp_path):
    p = rk.Prober(*families.build("qwen3_moe"))
    model, tokenizer = families.build("qwen3_5_text")
    model.save_pretrained(tmp_path / "hybrid"), tokenizer.save_pretrained(tmp_path / "hybrid")
    routing = p.run("abc")["blocks.2.mlp.hook_router"][-1]
    chosen = int(routing.argmax())
    with serving(p, folders=(tmp_path,)) as http:
        tab = open_tab(str(http.base_url), refusals=True)
        tab.page.get_by_role("button", name="check", exact=True).click()
        tab.page.get_by_role("button", name="✓ checked").wait_for()
        tab.do('run "abc"', "goto layer 2")
        assert "experts" in tab.stats()["labels"]
        assert "Expert routing" in tab.page.locator(".legend").inner_text()
        assert f"routing weight {float(routing[chosen]):.3f}"[:-1] in tab.do(
            f"goto expert 2 {chosen}", f"inspect expert 2 {chosen}"
        )
        assert "has experts, not neurons" in tab.attempt("ablate neuron 2 0")["text"]
        tab.do(f"ablate expert 2 {chosen}")
        assert tab.state("s.details.inspection.value") == 0

        tab.do("load hybrid", "goto layer 1")
        assert any("linear-attention" in label for label in tab.stats()["labels"])
        assert "linear-attention" in tab.attempt("inspect head 1.0")["text"]
        assert tab.page.get_by_role("button", name="✓ checked").is_visible()


@pytest.mark.filterwarnings("ignore::rikugan.RikuganWarning")
@pytest.mark.slow
def test_nan_is_shown_as_nan_at_every_level(open_tab, llama):
    llama.model.model.layers[1].mlp.up_proj.weight.data[3] = float("nan")
    with serving(llama) as http:
        tab = open_tab(str(http.base_url), refusals=True, antialias=True)
        tab.do('run "a b"')
        assert (255, 61, 242) in {colour for _, colour in tab.pixels().crop((100, 100, 600, 400)).getcolors(10**6)}
        assert "NaN" in tab.page.locator("[data-chart=predictions]").inner_text()
        for line in ("inspect neuron 1 3", "inspect head 2.0", "inspect layer 2"):
            assert "NaN" in tab.do("goto layer 2", "zoom micro", line)
        assert "blocks.1.mlp.hook_post" in tab.attempt('generate "a"')["text"]


@pytest.mark.slow
def test_runs_of_another_model_are_named(open_tab, tmp_path):
    with serving(rk.load(tiny.save(tmp_path / "first")), folders=(tmp_path,)) as http:
        tab = open_tab(str(http.base_url))
        assert "first" not in tab.do("tour off", 'run "a cab"', "runs")
        listed = tab.do(f"load {tiny.save(tmp_path / 'second')}", 'run "a bee"', "runs").splitlines()
        assert [line.rpartition("/")[2] for line in (listed[0], listed[-1])] == ["first)", "second)"]
        panel = tab.page.get_by_role("region", name="Runs").inner_text()
        assert "first" in panel
        assert "second" not in panel
        tab.page.goto("about:blank")
