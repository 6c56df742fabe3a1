"""A lean recording gives what a full one stores, and never a wrong number."""

import pytest
import torch
from PIL import Image
from support import families, tiny
from support.tiny import IDS

import rikugan as rk

PICTURE = Image.effect_mandelbrot((24, 16), (-2, -1, 1, 1), 20).convert("RGB")
KINDS = ["gpt_neox", "mixtral", "qwen3_5_text", "gemma2", "phi3", "granite", "gpt_oss", "qwen3_vl", "gemma3", "vit"]


def edits_for(p):
    """One of each way in which an edit reaches a block, where the model has the site."""
    last = p.shape.n_layers - 1
    wanted = [
        rk.Edit.fn("blocks.0.hook_attn_out", lambda x: x + torch.randn_like(x).abs().gt(-1), [2]),
        rk.Edit.scale("blocks.1.hook_resid_mid", 1.5, positions=[1]),
        rk.Edit.scale("blocks.1.mlp.hook_pre", 2.0),
        rk.Edit.zero("blocks.2.mlp.hook_router", neurons=[1]),
        rk.Edit.scale("blocks.2.hook_resid_pre", 0.5, positions=[3]),
        rk.Edit.scale(f"blocks.{last}.attn.hook_k", 2.0, heads=[1]),
        rk.Edit.scale(f"blocks.{last}.attn.hook_v", -1.0, positions=[2]),
        rk.Edit.zero(f"blocks.{last}.attn.hook_pattern", heads=[0], keys=[1]),
    ]
    return [edit for edit in wanted if edit.site in p.sites()]


def recordings(p, lean):
    if p.shape.task == "classify":
        first = p.run(PICTURE, edits_for(p), lean=lean)
        return [first, p.rerun(first, [])]
    prompt = rk.Prompt("abc", image=PICTURE) if p.shape.task == "vision-language" else IDS
    first = p.generate(prompt, 4, edits=edits_for(p), lean=lean)
    late = rk.Edit.zero("blocks.1.hook_mlp_out", positions=[-1])
    return [first, p.branch(first, first.prompt_length + 2, late, 2), p.branch(first, first.prompt_length - 1, [], 2)]


@pytest.mark.parametrize("name", families.ALL)
def test_every_site_is_as_in_a_full_recording(name):
    """In bfloat16 every bit is, which shows that the passes are the same ones."""
    model, processor = families.build(name)
    p = rk.Prober(model.to(torch.bfloat16), processor)
    for lean, full in zip(recordings(p, True), recordings(p, False), strict=True):
        assert (lean.lean, full.lean, lean.token_ids) == (True, False, full.token_ids)
        assert lean.sites == full.sites
        for site in full.sites:  # patterns are rebuilt in float32 from both
            rebuilt = site.endswith(("pattern", "scores"))
            torch.testing.assert_close(lean[site], full[site], atol=1e-5 * rebuilt, rtol=0, msg=site)


@pytest.mark.parametrize("name", KINDS)
def test_float32_is_computed_in_fewer_passes(name):
    p = rk.Prober(*families.build(name))
    for lean, full in zip(recordings(p, True), recordings(p, False), strict=True):
        tiny.same_everywhere(lean, full)
