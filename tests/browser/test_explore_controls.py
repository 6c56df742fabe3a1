"""Moving about in Explore, editing and sharing, on random models: none of it depends on what a model has learnt."""

import re
from xml.etree import ElementTree

import pytest
from support.serving import serving, signed

from .test_explore import IOI, chart, reading


@pytest.fixture
def tab(open_tab, slim_url):
    opened = open_tab(slim_url)
    opened.do("tour off")
    return opened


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


@pytest.mark.slow
def test_compare_subtracts_and_marks_unmatched_tokens(tab, slim):
    a, b = "The capital of France is", "The very old capital of Italy is"
    assert "2 tokens without a match" in tab.do(f'compare "{a}" "{b}"')
    assert tab.page.locator(".token.unmatched").all_inner_texts() == ["·very", "·old"]
    lines = next(lines for y in range(200, 260, 3) if "hook_mlp_out" in "".join(lines := tab.hover(600, y)))
    assert lines[1].split()[1] == "6"
    expected = slim.run(b)[lines[0]][-1].norm() - slim.run(a)[lines[0]][-1].norm()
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


@pytest.mark.slow
def test_controls_and_keys_do_it_all_and_echo_their_commands(tab):
    page = tab.page
    page.get_by_label("Prompt").fill('She said "hi" and')
    page.get_by_label("Tokens to generate").fill("5")
    page.get_by_role("button", name="Generate").click()
    tab.terminal_shows('generate "She said \\"hi\\" and" --max_tokens 5')
    tab.until("!s.busy && s.loaded.info.n_frames === 5")
    for key, frame in (("Home", 0), ("ArrowRight", 1), ("End", 4), ("ArrowLeft", 3), ("Space", 4)):
        page.keyboard.press(key)
        page.get_by_text(f"frame {frame}/4").wait_for()
    page.locator(".token").nth(1).click()
    page.get_by_text("Next token after ·said").wait_for()
    page.get_by_label("palette").select_option("magma")
    page.get_by_label("contrast").fill("2")
    page.get_by_label("contrast").press("Enter")
    tab.until("s.display.contrast === 2 && s.display.palette === 'magma'")
    assert set(tab.state("s.log.map(entry => entry.actor)")) == {"click"}
    page.keyboard.press("Escape")
    page.keyboard.press("?")
    assert "ablate head" in page.get_by_role("dialog").inner_text()


@pytest.mark.slow
def test_nothing_is_drawn_while_idle(tab):
    for line in ("zoom macro", "goto layer 3", "zoom micro"):
        tab.do(line)
        tab.page.wait_for_timeout(300)
        before = tab.stats()
        tab.page.wait_for_timeout(700)
        assert tab.stats()["frames"] == before["frames"]
        assert 0 < before["drawCalls"] <= 60
