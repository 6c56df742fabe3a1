"""A model of 80 layers and 64 heads stays legible on a small screen, and its results come a page at a time."""

import pytest
from support import tiny
from support.large_results import large_results
from support.serving import serving

import rikugan as rk

from .test_probe import button, value

MOST_LABELS = 40
OVERLAPS = """selector => {
    const boxes = [...document.querySelectorAll(selector)].filter(each => each.textContent).map(each => {
        const text = document.createRange();
        text.selectNodeContents(each);
        return text.getBoundingClientRect();
    });
    const meet = (a, b) => a.left < b.right && b.left < a.right && a.top + 2 < b.bottom && b.top + 2 < a.bottom;
    return [boxes.length, boxes.filter((a, i) => boxes.slice(0, i).some(b => meet(a, b))).length];
}"""
OVERFLOWING = """() => [...document.querySelectorAll('html, main, .toolbar, .panel, .legend, .result > header')]
    .filter(each => each.scrollWidth > each.clientWidth + 1).map(each => each.className || each.tagName)"""
LAID_OUT = """async () => {  // a picture is measured in one frame, and drawn to that size in a later one
    for (let frame = 0; frame < 4; frame++) await new Promise(done => requestAnimationFrame(() => setTimeout(done)));
}"""
FETCHED = """() => performance.getEntriesByType('resource').filter(each => /probe.*(page|cell)$/.test(each.name))
    .map(each => each.decodedBodySize)"""


@pytest.fixture(scope="module")
def site():
    sizes = {"num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 2}
    p = rk.Prober(tiny.llama(hidden_size=64, intermediate_size=8, **sizes), tiny.tokenizer())
    with large_results() as results, serving(p) as http:
        yield http, results


@pytest.mark.slow
def test_layers_and_heads_can_be_found_and_large_results_are_paged(open_tab, site):
    http, results = site
    tab = open_tab(str(http.base_url), refusals=True)
    page = tab.page

    def labels(*lines):
        tab.do(*lines)
        assert page.evaluate(OVERFLOWING) == []
        found = tab.stats()["labels"]
        assert len(found) <= MOST_LABELS
        return set(found)

    def apart(selector):
        page.evaluate(LAID_OUT)
        count, overlapping = page.evaluate(OVERLAPS, selector)
        assert (overlapping, page.evaluate(OVERFLOWING)) == (0, [])
        return count

    assert labels("tour off", 'run "a bad cab"', "inspect layer 33") >= {"0", "10", "33", "70", "79", "<s>"}
    lanes = {f"41.{head}" for head in range(32, 40)}
    assert labels("goto layer 41", "inspect head 41.37") >= {*lanes, "0–7", "56–63", "37"}
    toolbar = page.locator(".toolbar").bounding_box()
    assert toolbar["height"] < 50
    assert labels("goto head 41.37") >= {"<s>"}

    tab.do("workspace probe", 'pair "a"', "probe large --kind circuit", "circuit 500")
    assert apart(".node text") > 500

    word = f"·w{int(results['words']['ids'][20, 1500, 0])} "
    assert tab.do("probe large --kind words", "cell 20 1500").splitlines()[-1].startswith(word)
    page.evaluate(LAID_OUT)
    plot, foot = (page.locator(part).bounding_box() for part in (".plot", ".heatmap .foot"))
    assert foot["y"] + foot["height"] <= plot["y"] + plot["height"] + 1

    effect = results["neurons"]["effect"]
    layer, neuron = divmod(int(effect.mean(0).abs().argmax()), effect.shape[2])
    assert f"effect:\n  neuron {layer} {neuron} " in tab.do("probe large --kind neurons")
    assert value(tab.do("example 1", "cell 40 9000")) == pytest.approx(float(effect[1, 40, 9000]), rel=1e-3)
    assert 0 < max(page.evaluate(FETCHED)) < 400_000
    page.reload()
    button(tab, "Deselect").wait_for()
    assert float(page.locator(".figure .colour-bar").get_attribute("data-high")) == float(effect[1].abs().max())
    assert value(tab.do("cell")) == pytest.approx(float(effect[1, 40, 9000]), rel=1e-3)

    tab.do("workspace prune", "prune select 61")
    page.locator("#layer-61").wait_for()
    assert 10 < apart(".layer-row b") <= 20
    page.goto("about:blank")
