import csv
import io
import re
import runpy
from xml.etree import ElementTree

import pytest
from PIL import Image
from support.serving import serving, signed

import rikugan as rk
from browser.test_main_job import cells_under

IOI = "When Mary and John went to the store, John gave a drink to"


def reading(tab, name="value"):
    return float(tab.page.locator(f"[data-reading={name}]").inner_text())


def chart(tab, name, folder):
    text = tab.download(f"export chart {name} csv", folder).read_text("utf-8-sig")
    return list(csv.reader(io.StringIO(text)))


@pytest.mark.slow
def test_the_wheel_reaches_each_level_and_comes_back(tab):
    tab.page.emulate_media(reduced_motion="no-preference")
    tab.do(f'run "{IOI}"')
    layer = next(int(lines[0].split(".")[1]) for y in range(300, 330, 3) if (lines := tab.hover(400, y)))
    levels = [1]
    for direction, goal in ((-1, 3), (1, 1)):
        for _ in range(30):
            tab.page.mouse.wheel(0, 100 * direction)
            tab.page.wait_for_timeout(60)
            if (level := tab.state("s.view.level")) != levels[-1]:
                levels.append(level)
                assert tab.state("s.view.layer") == layer
            if level == goal:
                break
    assert levels == [1, 2, 3, 2, 1]


@pytest.mark.slow
def test_commands_keys_and_the_minimap_reach_each_level(tab):
    tab.do(f'run "{IOI}"', "goto layer 7 attn")
    assert {"7.0", "7.11", "·Mary"} <= set(tab.stats()["labels"])
    tab.do("goto layer 7 mlp")
    assert ("MLP" in tab.stats()["labels"], "7.0" in tab.stats()["labels"]) == (True, False)
    tab.do("zoom micro")
    assert sum(label.startswith("#") for label in tab.stats()["labels"]) == 12
    tab.do("cut coronal 3")
    assert "dim 0" in tab.stats()["labels"]
    for key, condition in (
        ("2", "s.view.level === 2"),
        ("ArrowUp", "s.view.layer === 4"),
        ("3", "s.view.level === 3"),
        ("1", "s.view.level === 1"),
    ):
        tab.page.keyboard.press(key)
        tab.until(condition)
    minimap = tab.page.locator(".minimap")
    minimap.click(position={"x": 40, "y": 2})
    tab.until("s.view.level === 2 && s.view.layer === 11")
    assert tab.page.locator(".minimap-view").bounding_box()["height"] == pytest.approx(
        minimap.bounding_box()["height"] / 12, abs=1
    )


def test_head_4_11_visibly_attends_to_the_previous_token(tab, gpt2):
    pattern = gpt2.run(IOI)["blocks.4.attn.hook_pattern"]
    tab.do(f'run "{IOI}"', "goto layer 4 attn")
    image = tab.pixels()
    yellow = [
        (x, y)
        for x in range(60, 880, 2)
        for y in range(90, 530, 2)
        if image.getpixel((x, y))[0] > 245 and image.getpixel((x, y))[2] < 60
    ]
    seen = {"arcs": set(), "matrix": set()}
    for x, y in [point for point in yellow if point[1] < 240][::4]:
        lines = tab.hover(x, y)
        if lines[:1] == ["head 4.11"] and "→" in lines[1] and lines[2].startswith("weight"):
            query, key = map(int, re.findall(r"(?:^|→\s+)(\d+)", lines[1]))
            assert float(lines[2].split()[1]) == pytest.approx(float(pattern[11, query, key]), rel=1e-3, abs=1e-6)
            if query - key == 1:
                seen["arcs" if x < 595 else "matrix"].add(query)
    assert len(seen["arcs"]) >= 10
    assert len(seen["matrix"]) >= 3


def test_a_neurons_pixel_equals_its_legend_colour_and_a_click_inspects_it(tab, gpt2):
    active = gpt2.run(IOI)["blocks.5.mlp.hook_post"]
    scores = (active - active.mean()) / active.std(correction=0)
    tab.do(f'run "{IOI}"', "zoom micro 5")
    legend = tab.page.evaluate(
        "() => [...document.querySelector('.colour-bar canvas').getContext('2d').getImageData(0, 0, 256, 1).data]"
    )
    cells = cells_under(tab, [(x, y) for x in range(200, 500) for y in range(420, 428)][::3], most=12)
    assert len(cells) >= 5
    for (title, *_), pixel in cells:
        place = round(min(1, max(0, (float(scores[-1, int(title.split()[2])]) + 16) / 32)) * 255)
        assert pixel == pytest.approx(legend[4 * place : 4 * place + 3], abs=4)
    neuron = int(tab.hover(400, 470)[0].split()[2])
    tab.page.mouse.click(400, 470)
    assert reading(tab) == pytest.approx(float(active[-1, neuron]), rel=1e-3, abs=1e-5)
    assert reading(tab, "z") == pytest.approx(float(scores[-1, neuron]), rel=1e-2, abs=1e-3)


def test_the_inspector_equals_the_library_and_its_connections_are_links(tab, gpt2):
    rec = gpt2.run(IOI)
    tab.do(f'run "{IOI}"')
    expected = {
        "layer 3": (rec["blocks.3.hook_resid_post"] - rec["blocks.3.hook_resid_pre"])[-1].norm(),
        "neuron 5 1405": rec["blocks.5.mlp.hook_post"][-1, 1405],
        "edge 9.9 1": rec["blocks.9.attn.hook_pattern"][9, -1, 1],
        "head 9.9": (rec["blocks.9.attn.hook_z"][-1, 9] @ gpt2.weights(9).W_O[9]).norm(),
    }
    for unit, value in expected.items():
        tab.do(f"inspect {unit}")
        assert reading(tab) == pytest.approx(float(value), rel=1e-4)
    assert tab.state("s.details.pattern.header.shape") == [1, 14, 14]
    assert "Mary" in tab.page.get_by_label("Direct effect on the logits").inner_text()
    link = tab.page.get_by_label("downstream").get_by_role("button").first
    name = link.locator("span").first.inner_text()
    link.click()
    tab.page.get_by_role("heading", name=name, exact=True).wait_for()


@pytest.mark.slow
def test_ablating_9_9_changes_the_prediction_as_the_library_says_and_the_script_repeats_it(tab, gpt2, tmp_path):
    ablation = rk.Edit.zero("blocks.9.attn.hook_z", heads=[9])
    base, ablated = gpt2.run(IOI), gpt2.run(IOI, [ablation])
    tab.do(f'run "{IOI}"', "inspect head 9.9")
    tab.page.get_by_role("button", name="Ablate to zero").click()
    tab.terminal_shows("head 9.9 set to zero")
    tab.do("edits")
    header, (token, before, after), *_ = chart(tab, "predictions", tmp_path)
    assert (header, token) == (["token", "unedited", "edited"], " Mary")
    assert [float(before), float(after)] == pytest.approx(
        [base.predictions()[0].prob, ablated.predictions()[0].prob], abs=1e-4
    )
    moved = [
        float((ablated[site] - base[site])[-1].norm()) for site in (f"blocks.{n}.hook_resid_post" for n in range(12))
    ]
    assert [float(row[2]) for row in chart(tab, "layers", tmp_path)[1:]] == pytest.approx(moved, rel=1e-3, abs=1e-3)

    tab.do("scale neuron 5 1405 3", "ablate layer 2", "undo", "branch 9 --max_tokens 6", "inspect neuron 10 7")
    late = [
        ablation.replace(positions=slice(8, None)),
        rk.Edit.scale("blocks.5.mlp.hook_post", 3, slice(8, None), neurons=[1405]),
    ]
    branch = gpt2.branch(base, 9, late, 6)
    assert tab.state("s.loaded.info.token_ids") == branch.token_ids
    assert tab.page.get_by_label("Branches").locator(".row").count() == 2

    made = runpy.run_path(str(tab.download("export python", tmp_path)))
    repeated = next(rec for rec in made.values() if isinstance(rec, rk.Recording) and rec.n_frames == 6 and rec.edits)
    assert repeated.token_ids == branch.token_ids
    assert float(repeated["blocks.10.mlp.hook_post"][-1, 7]) == pytest.approx(reading(tab), rel=1e-3)
    tab.page.get_by_label("Branches").get_by_role("button", name="Compare").click()
    tab.until("s.details.difference && s.details.difference.data[0] === 0")


@pytest.mark.slow
def test_compare_subtracts_and_marks_unmatched_tokens(tab, gpt2):
    a, b = "The capital of France is", "The very old capital of Italy is"
    assert "2 tokens without a match" in tab.do(f'compare "{a}" "{b}"')
    assert tab.page.locator(".token.unmatched").all_inner_texts() == ["·very", "·old"]
    lines = next(lines for y in range(200, 260, 3) if "hook_mlp_out" in "".join(lines := tab.hover(600, y)))
    assert lines[1].split()[1] == "6"
    expected = gpt2.run(b)[lines[0]][-1].norm() - gpt2.run(a)[lines[0]][-1].norm()
    assert float(lines[2].split()[3]) == pytest.approx(float(expected), rel=2e-3, abs=1e-3)
    tab.page.get_by_text(f"A: run {tab.state('s.compare')}").wait_for()
    assert tab.do("rewind") == "Token 0 (The)"
    tab.do("zoom micro 9")
    assert tab.state("Math.max(...s.details.neurons.data.map(Math.abs))") < 1e-3  # the prompts still agree here
    tab.do("token 6")
    for line in ("goto layer 9", "goto head 9.8", "zoom micro 9", "cut coronal 9"):
        tab.do(line)
        assert tab.page.locator(".colour-bar").first.get_attribute("data-mapping") == "signed"
        assert not any(tab.state("Object.values(s.detailProblems)"))


@pytest.mark.slow
def test_the_address_carries_the_view_and_runs_nothing(tab, open_tab):
    tab.do(f'run "{IOI}"', "ablate head 9.9")
    tab.do("token 9", "goto head 9.6", "highlight head 4.11", "palette magma", "threshold 0.3")
    tab.page.wait_for_url(re.compile("threshold"))
    listing = signed(tab.page.url.partition("#")[0] + "recordings")
    recordings = tab.page.request.get(listing).json()
    other = open_tab(tab.page.url)
    other.do("info")
    view = "[s.loaded.info.id, s.position, s.view, s.selection, s.highlights, s.display]"
    assert other.state(view) == tab.state(view)
    assert tab.page.request.get(listing).json() == recordings
    assert "1 edit made elsewhere" in other.do('run "a"')


@pytest.mark.slow
def test_hostile_text_stays_text_everywhere(tab, open_tab, tmp_path):
    hostile = r"""\u001b[2J</script><img src=x onerror=window.pwned=1><!-- \"'=1+1"""
    tab.do("info", f'generate "{hostile}" --max_tokens 1', "inspect head 0.0")
    tab.terminal_shows(r"\x1b[2J</script><img")
    assert "<img" in "".join(tab.page.locator(".token").all_inner_texts())
    cells = [cell for row in chart(tab, "pattern", tmp_path) for cell in row]
    assert "'=" in cells
    assert not any(cell.startswith(("=", "+", "@")) for cell in cells)
    svg = ElementTree.parse(tab.download("export chart pattern svg", tmp_path))
    assert {element.tag.partition("}")[2] for element in svg.iter()} <= {"svg", "g", "rect", "text", "title"}
    replay = open_tab(tab.download("export recording html", tmp_path).as_uri())
    replay.do("inspect head 0.0")
    assert replay.state("s.loaded.info.text") == tab.state("s.loaded.info.text")
    for opened in (tab, replay):
        assert opened.page.evaluate("() => [window.pwned ?? null, document.images.length]") == [None, 0]


def test_a_screenshot_holds_the_scene_and_its_legend(tab, tmp_path):
    image = Image.open(tab.download("export screenshot", tmp_path)).convert("RGB")
    assert len(set(image.crop((100, 100, 600, 400)).get_flattened_data())) > 100
    assert image.getpixel((24, image.height - 48)) == (68, 1, 84)


@pytest.mark.slow
def test_the_tour_and_the_examples_are_real_commands(open_tab, gpt2_url):
    tab = open_tab(gpt2_url)
    tab.do('run "The Louvre is in central"')
    tab.page.get_by_role("button", name="Take the tour").click()
    tab.page.get_by_role("heading", name="Why “Paris”?").wait_for()
    tab.do("tour 5")
    assert tab.state("[s.loaded.info.n_frames, s.why.asked.length, s.notice]") == [12, 2, None]
    tab.page.get_by_role("button", name="Done").click()
    tab.page.get_by_role("button", name="A fact").click()
    tab.page.get_by_text("The model gives “Paris” a probability of 6.4%").first.wait_for()
    assert tab.page.get_by_label("Prompt").input_value() == "The Eiffel Tower is located in the city of"


def test_without_webgl_the_panels_work_and_the_page_says_why(open_tab, gpt2_url):
    script = """const real = HTMLCanvasElement.prototype.getContext;
    HTMLCanvasElement.prototype.getContext = function (kind, ...rest) {
        return kind === "2d" ? real.call(this, kind, ...rest) : null;
    };"""
    tab = open_tab(gpt2_url, before_load=lambda page: page.add_init_script(script))
    tab.do(f'run "{IOI}"', "goto layer 4", "inspect head 4.11")
    assert "WebGL" in tab.page.locator(".placeholder").inner_text()
    assert tab.page.locator("[data-chart=pattern] svg").is_visible()


@pytest.mark.slow
def test_edits_say_where_they_apply_and_a_pasted_line_break_is_kept(tab):
    tab.do(f'run "{IOI}"', "goto head 9.9", "ablate head 9.9")
    assert any("before an edit" in label for label in tab.stats()["labels"])
    assert "Promotes" not in tab.do("inspect head 9.9")
    assert "from token 13 on" in tab.do("ablate neuron 0 0 --token 13", "branch --max_tokens 2")
    assert "With 1 edit still on" in (reply := tab.do('run "Hello there"'))
    assert "1 edit tied to a token" in reply
    assert tab.do('run "Hello" --no_edits', "edits") == "No edits."
    tab.page.get_by_label("Prompt").fill("a\nb")
    tab.page.get_by_label("Prompt").press("Enter")
    tab.until("s.loaded.info.text === 'a\\nb'")


@pytest.mark.slow
def test_an_edit_that_a_branch_never_reaches_is_marked(tab):
    tab.do(f'run "{IOI}"', "ablate head 9.9 --token 13", "ablate head 0.0")
    assert "no effect" not in tab.do("branch --max_tokens 2")
    mark = "from token 13 on (no effect: this run ends at token 12)"
    assert mark in tab.do("branch 12 --max_tokens 2")
    assert mark in tab.do("edits")
    assert mark in tab.page.get_by_role("region", name="Edits").inner_text()
    assert "no effect" not in tab.do("branch 12 --max_tokens 3")


@pytest.mark.slow
def test_escape_closes_an_open_menu_and_does_nothing_else(tab):
    tab.do(f'run "{IOI}"', "inspect head 9.9")
    tab.page.get_by_role("button", name="File").click()
    tab.page.keyboard.press("Escape")
    assert tab.page.locator("#menu").is_hidden()
    assert tab.state("s.selection") is not None
    tab.page.keyboard.press("Escape")
    tab.until("s.selection === null")


@pytest.mark.slow
def test_the_prompt_box_the_runs_and_a_pasted_link_follow_the_run_on_show(open_tab, llama):
    with serving(llama) as http:
        tab = open_tab(str(http.base_url))
        box, runs = tab.page.get_by_label("Prompt"), tab.page.get_by_role("region", name="Runs")
        tab.do("tour off", 'run "a cab"', 'run "a bee" --chat', "inspect head 1.0")
        assert (box.input_value(), tab.page.get_by_label("chat", exact=True).is_checked()) == ("a bee", True)
        runs.locator("summary").click()
        runs.get_by_role("button", name="a cab").click()
        tab.until("s.run === 2")
        tab.do("branch --max_tokens 2")
        assert (box.input_value(), tab.page.get_by_label("chat", exact=True).is_checked()) == ("a cab", False)
        box.fill("half typed")
        tab.do("show 3")
        assert box.input_value() == "half typed"
        assert "takes no value" in tab.attempt('run "a" --chat=off')["text"]

        http.post("/inference/run", json={"id": "theirs", "prompt": "a dab of jam"}).raise_for_status()
        tab.page.evaluate("location.hash = 'recording=theirs&token=2&level=2&layer=1'")
        tab.until("s.loaded.info.id === 'theirs' && s.position === 2 && s.view.layer === 1")
        tab.page.goto("about:blank")


@pytest.mark.slow
def test_no_number_of_another_run_shows_while_the_answer_is_on_its_way(open_tab, llama):
    with serving(llama) as http:
        tab, held = open_tab(str(http.base_url)), []
        tab.do("tour off", 'run "a cab"', "goto layer 1", "zoom macro", "inspect head 1.0")
        tab.page.route("**/inspect/**", lambda route: held.append(route))
        with tab.page.expect_request("**/inspect/**"):
            tab.page.evaluate("() => void rikugan.exec('run \"the quiz\"')")
        tab.page.get_by_role("region", name="Inspector").get_by_text("Reading…").wait_for()
        assert tab.page.locator("[data-reading], [data-chart=series]").count() == 0
        assert tab.state("s.details.attention ?? null") is None
        held[0].continue_()
        assert reading(tab) == pytest.approx(float(llama.run("the quiz").head_norms(1)[-1, 0]), rel=1e-4)
        tab.page.goto("about:blank")
