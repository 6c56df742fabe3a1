"""Blocks that aren't attention and an MLP around one stream."""

import pytest
from support import families
from support.serving import serving

import rikugan as rk


@pytest.mark.slow
def test_a_mixer_has_one_row_and_says_why_it_has_no_detail(open_tab):
    with serving(rk.Prober(*families.build("nemotron_h"))) as http:
        tab = open_tab(str(http.base_url), refusals=True)
        tab.do("tour off", 'run "abcd"')
        labels = tab.stats()["labels"]
        assert [labels.count(name) for name in ("mixer", "MLP", "attn")] == [1, 2, 1]
        assert "has no MLP" in tab.attempt("zoom micro 0")["text"]


@pytest.mark.slow
def test_several_streams_heads_without_a_pattern_and_the_neurons_of_an_expert(open_tab):
    p = rk.Prober(*families.build("deepseek_v4"))
    rec = p.run("abcd")
    expert = int(rec["blocks.1.mlp.hook_router"][-1].argmax())
    site = f"blocks.1.mlp.experts.{expert}.hook_post"
    neuron = int(rec[site][-1].abs().argmax())
    with serving(p) as http:
        tab = open_tab(str(http.base_url), refusals=True)
        tab.do("tour off", 'run "abcd"')
        assert f"{p.shape.n_streams} streams" in tab.stats()["labels"]
        tab.do("goto head 1.2")
        assert tab.state("[...s.details.headScores.data]") == pytest.approx(rec.head_norms(1).flatten().tolist())
        assert "no pattern" in tab.attempt("inspect edge 1.2 0")["text"]
        tab.do(f"goto expert 1 {expert}")
        assert tab.state("s.details.inspection.neurons") == pytest.approx(rec[site][-1].tolist(), abs=1e-5)
        tab.page.get_by_role("region", name="Its strongest neurons").get_by_role("button").first.click()
        tab.until("s.loaded.info.edits.length")
        edited = p.run("abcd", rk.Edit.zero(site, neurons=[neuron])).predictions()[0].logit
        assert tab.state("s.loaded.predictions[s.position][0].logit") == pytest.approx(edited, abs=1e-4)
