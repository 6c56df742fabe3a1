"""An image classifier, whose output is read at its first token."""

import pytest
from support import families
from support.serving import serving

import rikugan as rk
from rikugan.model.inputs.images import sample_image
from rikugan.views.export import replay

from .test_replays import drop


@pytest.mark.slow
def test_its_parts_are_set_to_their_mean_or_resampled_and_a_small_replay_holds_the_class_token(open_tab):
    p = rk.Prober(*families.build("vit"))
    rec = p.run(sample_image())
    built = replay.build(rec, 10**6)
    while built.arrays["mlp/1"].header.shape[0] == rec.n_positions:
        built = replay.build(rec, len(built.model_dump_json().encode()) - 1)
    with serving(p) as http:
        tab = open_tab(str(http.base_url), reduced_motion="reduce")
        held = []
        tab.page.route("**/probe/ablation", lambda route: held.append(route))
        tab.do("inspect head 1.0")
        tab.page.get_by_role("button", name="To its mean").click()
        tab.page.get_by_role("button", name="Averaging… Stop").click()
        tab.page.get_by_role("alert").get_by_text("The run has no new edit").wait_for()
        tab.page.unroute("**/probe/ablation")
        for mode, says in (("mean", "over built-in neutral images"), ("resample", "from a neutral image")):
            assert says in tab.do(f"ablate head 1.0 --with {mode}")
            edits = p.causal.ablate("blocks.1.attn.hook_z", "layer", mode=mode, heads=[0]).edits(sample_image())
            expected = p.run(sample_image(), edits).predictions()[0].logit
            assert tab.state("Object.values(s.loaded.predictions)[0][0].logit") == pytest.approx(expected, rel=1e-4)
            tab.do("undo")

        drop(tab, "vit.json", built.model_dump_json())
        tab.until("s.connection === 'replay' && s.loaded")
        tab.do("goto head 1.0")
        shown = tab.state("[...s.details.sources.data]")[: rec.n_positions]
        assert shown == pytest.approx(rec["blocks.1.attn.hook_pattern"][0, 0].tolist(), abs=1e-3)
        tab.do(f"token {rec.n_positions - 1}")
        assert "doesn't hold that detail" in tab.state("s.detailProblems.sources")
