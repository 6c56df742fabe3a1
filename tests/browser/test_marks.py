"""What Probe says of a number besides its value: chance, rounding and reach; and what it measures by default."""

import pytest
import torch
from support import tiny
from support.serving import serving

import rikugan as rk

from .test_probe import OUTCOME, probing, value

pytestmark = pytest.mark.filterwarnings("ignore::rikugan.RikuganWarning")


def test_an_effect_within_rounding_is_marked_wherever_it_is_read(open_tab):
    model = tiny.llama()
    with torch.no_grad():
        model.model.layers[0].self_attn.o_proj.weight[:, 12:24] *= 2**-10
    with serving(rk.Prober(model.bfloat16(), tiny.tokenizer())) as http:
        tab = probing(open_tab, http)
        assert "within rounding" in tab.do('pair "a b c" "b a d" " a" " b"', "probe patch --site z --layers 0")
        assert "Within the model's rounding" in tab.do("cell 0.1")
        tab.page.get_by_role("region", name="Selected cell").get_by_text("Within the model's rounding").wait_for()
        tab.page.locator(".legend .mark.rounding").wait_for()
        assert "~" in tab.page.get_by_role("region", name="Top cells").inner_text()


@pytest.mark.slow
def test_dots_reach_and_defaults_are_the_librarys(open_tab):
    p = rk.Prober(tiny.llama(), tiny.tokenizer())
    with serving(p) as http:
        tab = probing(open_tab, http)
        tab.do('pair "x[[who:q]]y" "x[[who:klm]]y" " a" " b"')
        assert "who (last 1 of 3 tokens)" in tab.do("probe patch --site resid_pre --over span")
        assert "This layer's reach" in tab.do("cell 0 1")

        tab.do('pair "x y" "z y" " a"', "probe direct_logits")
        centered = p.attention.direct_logits().run("x y", rk.CenteredLogit(" a"))
        assert value(tab.do("cell 1.2")) == pytest.approx(float(centered["head"][1, 2]), rel=1e-3)

        tab.do(*(f'pair "x {word} y" "z {word} y" " a" " b"' + " --add" * (word != "c") for word in "cdefgh"))
        tab.do("probe patch --site z")
        dots = tab.state(f"[...{OUTCOME}.result.tensors.significant.data]")
        said = [tab.do(f"cell {cell // 4}.{cell % 4}") for cell in range(12)]
        assert ["Differs from zero, allowing for the number of cells" in text for text in said] == dots
        assert 0 < sum(dots) < 12

        tab.do("probe circuit --steps 1")
        tab.page.get_by_text("Chosen on 4 pairs, and tested on 2 others.").wait_for()
