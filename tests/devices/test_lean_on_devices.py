"""A lean recording's blocks are run again where they lie."""

import torch
from support import tiny
from support.tiny import IDS

import rikugan as rk

EDITS = [rk.Edit.scale("blocks.1.attn.hook_v", 2.0, positions=[2]), rk.Edit.zero("blocks.2.attn.hook_z", heads=[1])]


def test_every_site_is_as_on_the_cpu_and_can_be_saved(place, tmp_path):
    p, reference = (rk.Prober(model, tiny.tokenizer()) for model in (place(tiny.llama()), tiny.llama().cpu()))
    rec, full = p.generate(IDS, 3, edits=EDITS, lean=True), reference.generate(IDS, 3, edits=EDITS)
    assert rec.lean
    tiny.same_everywhere(rec, full)
    rec.save(tmp_path / "a")
    tiny.same_everywhere(rk.Recording.load(tmp_path / "a"), full.detach())


def test_one_position_of_a_long_pass_brings_back_little_and_has_the_same_bits(device, counting, rules):
    rules.rounding = True
    p = rk.Prober(tiny.llama(max_position_embeddings=512).to(device, torch.bfloat16), tiny.tokenizer())
    p.binding.watch.private = True
    rec, full = (p.generate(IDS * 40, 3, lean=lean) for lean in (True, False))
    with counting() as n:
        rec.read("blocks.1.mlp.hook_post", [100])
        rec.read("blocks.1.attn.hook_z", [101])
    assert n.d2h_bytes < full.nbytes / 20
    for site in ("blocks.1.mlp.hook_post", "blocks.2.attn.hook_z"):
        assert torch.equal(rec[site], full[site])
