"""A why in the scene: its circuit stands where its report says, and every level can be coloured by its scores."""

import re

import pytest
from support import tiny
from support.serving import serving

import rikugan as rk

pytestmark = pytest.mark.filterwarnings("ignore::rikugan.RikuganWarning")

PROMPT = "a cat sat"
ANSWER = "Object.values(s.whyAnswers)[0]"


@pytest.mark.slow
def test_nodes_stand_where_the_report_says_and_levels_show_its_scores(open_tab):
    p = rk.Prober(tiny.llama(), tiny.tokenizer())
    why = p.why(PROMPT, prove=False)
    with serving(p) as http:
        tab = open_tab(str(http.base_url))
        tab.do("tour off", f'run "{PROMPT}"', "why")
        tab.until(f"{ANSWER}?.state === 'complete'")
        tab.do("focus")
        nodes = [node for node in tab.state(f"{ANSWER}.report.diagram.nodes") if node["part"]["layer"] is not None]
        places, scene = tab.stats()["places"], tab.page.locator(".scene").bounding_box()

        def on_screen(name):
            return scene["x"] + places[name][0], scene["y"] + places[name][1]

        assert len({node["part"]["layer"] for node in nodes}) > 1 < len({node["part"]["position"] for node in nodes})
        for a, b in ((a, b) for a in nodes for b in nodes):
            (ax, ay), (bx, by) = places[a["id"]], places[b["id"]]
            assert ay > by or a["part"]["layer"] >= b["part"]["layer"]
            assert ax < bx or a["part"]["position"] + 1 >= b["part"]["position"]

        neuron = max((node for node in nodes if node["part"]["kind"] == "neuron"), key=lambda node: abs(node["score"]))
        layer, position, index = (neuron["part"][key] for key in ("layer", "position", "index"))
        score = float(why["neuron"][layer, position, index])
        title, token, contribution, *_ = tab.hover(*on_screen(neuron["id"]))
        assert (title, token.split()[1]) == (f"neuron {layer}.{index}", str(position))
        assert float(contribution.split()[1]) == pytest.approx(score, rel=1e-2)
        tab.page.mouse.click(*on_screen(neuron["id"]))
        tab.until(f"s.why.node === '{neuron['id']}'")

        tab.page.mouse.click(*on_screen("token@3"))
        offer = tab.page.get_by_role("group", name="Ask about this token")
        assert offer.get_by_role("button").first.get_attribute("title") == "why 3"

        tab.do(f"token {position}", f"zoom micro {layer}")
        ranked = [int(label[1:]) for label in tab.stats()["labels"] if re.fullmatch(r"#\d+", label)]
        assert set(why["neuron"][layer, position].abs().topk(12).indices.tolist()) <= set(ranked)
        assert "log-odds" in tab.page.locator(".legend").inner_text()
        tab.do("colour size")
        assert "z-score" in tab.page.locator(".legend").inner_text()

        tab.do("colour contribution", "zoom macro")
        assert tab.stats()["places"] == {}
        tab.do("why off")
        assert "L2 norm" in tab.page.locator(".legend").inner_text()
        assert "no why is on show" in tab.attempt("colour circuit")["text"]
