import pytest
import torch
from PIL import ImageDraw
from support import families
from support.tiny import close

import rikugan as rk
from rikugan.model.towers import hooks

WIDE, TALL = rk.sample_image(), rk.sample_image().rotate(90, expand=True).resize((60, 120))
OTHERS = [name for name in families.VISION if name not in ("idefics3", "gemma4_unified", "llava, padded", "smolvlm")]
EVERY = ["idefics3", *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]
X, MLP, METRIC = rk.Prompt("a", [WIDE, TALL]), "vision.blocks.0.hook_mlp_out", rk.Logit(40)


@pytest.fixture(scope="module")
def p():
    return rk.Prober(*families.build("idefics3"))


def plain_logits(p, rec, path, hook):
    with p.model.get_submodule(path).register_forward_hook(hook), torch.no_grad():
        return p.model(input_ids=torch.tensor([rec.token_ids]), **rec.recipe.media.inputs).logits[0, -1]


@pytest.mark.parametrize("name", EVERY)
def test_a_towers_sites_are_what_plain_hooks_see_and_change_and_its_boxes_hold_the_pixels(name):
    p = rk.Prober(*families.build(name))
    rec, seen = p.run(X), []
    site = "vision.blocks.0.mlp.hook_pre"
    plain_logits(p, rec, rec.hf_path(site), lambda module, args, output: seen.append(output.flatten(0, -2)))
    close(rec[site], seen[0])

    chosen = rec.patches.inside((0, 60, 60, 120), image=1)
    mask = torch.ones(len(seen[0]), 1).index_fill(0, torch.tensor(chosen), 0)
    expected = plain_logits(p, rec, rec.hf_path(MLP), lambda _, args, output: output * mask.view(*output.shape[:-1], 1))
    edited = p.run(X, rk.Edit.zero(MLP, chosen))
    close(edited.logits(-1), expected)
    assert (edited.logits(-1) - rec.logits(-1)).abs().max() > 1e-4
    close(edited[MLP], rec[MLP] * mask)

    marked, first = TALL.copy(), "vision.blocks.0.hook_resid_pre"
    ImageDraw.Draw(marked).rectangle((38, 81, 41, 84), fill="black")
    moved = (p.collect(rk.Prompt("a", [WIDE, marked]), first)[first] - rec[first]).norm(dim=1)
    assert int(moved.argmax()) in rec.patches.at(40, 83, image=1)

    rows = [row for row in p.check().rows if "tower" in row.name]
    assert len(rows) == 4
    assert [row for row in rows if not row.ok or row.error is None] == []


def test_a_towers_edits_are_part_of_the_recipe_in_branches_files_sweeps_and_whys(p, tmp_path):
    edit, kept = rk.Edit.scale(MLP, -3.0, "image1"), "vision.blocks.0.hook_resid_post"
    plain, edited = p.generate(X, 3), p.generate(X, 3, edits=edit, sites=["default", kept])
    at = plain.prompt_length
    assert not torch.allclose(edited.logits(at - 1), plain.logits(at - 1), atol=1e-3)
    close(p.branch(plain, at, edit, max_tokens=1).logits(at - 1), edited.logits(at - 1))
    close(p.rerun(edited, []).logits(at - 1), plain.logits(at - 1))
    close(p.rerun(edited, [])[kept], plain[kept])
    close(p.branch(edited, at + 1, max_tokens=1)[kept], edited[kept])
    lean = p.run(X, edit, lean=True)
    close(lean["blocks.1.mlp.hook_post"], edited.read("blocks.1.mlp.hook_post", range(at)))

    edited.save(tmp_path / "a.rikugan")
    loaded = rk.Recording.load(tmp_path / "a.rikugan")
    assert loaded.patches == edited.patches
    close(loaded[kept], lean[kept])
    assert MLP not in loaded
    close(p.attach(loaded).read(MLP, "image1"), -3 * plain.read(MLP, "image1"))

    other = rk.Edit.skip(2)
    both = p.run(X, [edit, other]).logits(-1)[40]
    close(
        p.sweep(X, [edit, [edit, other]], METRIC, progress=False)["score"][0], torch.stack([lean.logits(-1)[40], both])
    )
    close(p.sweep(X, [other], METRIC, edits=edit, progress=False)["score"][0, 0], both)
    why = p.why(lean, prove=False, progress=False)
    assert why.metadata["prob"] == pytest.approx(float(lean.logits(-1).softmax(0).max()), rel=1e-3)


def test_a_towers_pattern_is_the_eager_kernels_and_its_gradients_are_autograds(monkeypatch):
    monkeypatch.setattr(hooks, "rows_at_once", lambda *_: 5)
    p = rk.Prober(*families.build("idefics3", "eager"))
    x, pattern = rk.Prompt("a", [WIDE, TALL], tiles=False), "vision.blocks.0.attn.hook_pattern"
    rec, seen = p.run(x), []
    plain_logits(p, rec, rec.hf_path(pattern), lambda module, args, output: seen.append(output[1]))
    close(rec[pattern][1], torch.block_diag(*seen[0][:, 1]))
    close(rec.read(pattern, [20, 3], heads=[1]), rec[pattern][[1]][:, [20, 3]])
    blind = p.run(x, rk.Edit.set("vision.blocks.0.attn.hook_attn_scores", -torch.inf, [20], keys=[17, 18]))
    row = rec[pattern][:, 20].index_fill(1, torch.tensor([17, 18]), 0)
    close(blind[pattern][:, 20], row / row.sum(1, keepdim=True))

    probe = torch.zeros(2, 16, 16, requires_grad=True)
    with p.model.get_submodule(rec.hf_path(MLP)).register_forward_hook(lambda module, args, output: output + probe):
        score = p.model(input_ids=torch.tensor([rec.token_ids]), **rec.recipe.media.inputs).logits[0, -1, 40]
    found = p.grad(x, METRIC, [MLP, pattern, "vision.blocks.0.attn.hook_z"])
    close(found[MLP], torch.autograd.grad(score, probe)[0].flatten(0, 1))
    by_z = (found["vision.blocks.0.attn.hook_z"] * rec["vision.blocks.0.attn.hook_z"]).sum(-1).T
    close((found[pattern] * rec[pattern]).sum(-1), by_z)


def test_what_a_tower_cant_do_is_refused_with_its_cause(p):
    across = rk.Edit.zero("vision.blocks.0.attn.hook_pattern", "image0", keys="image1")
    for mistake, message in (
        (lambda: p.run("a", rk.Edit.zero(MLP)), "only on an image"),
        (lambda: p.run(X, rk.Edit.zero(MLP, [10**4])), "In the vision tower"),
        (lambda: p.run(X, rk.Edit.zero("vision.blocks.3.hook_mlp_out")), "vision tower of .* has layers 0 to 0"),
        (lambda: p.run(X, across), "different crops"),
        (lambda: p.run(X, rk.Edit.fn(MLP, torch.sin))[MLP], "Record it with"),
        (lambda: p.collect(X, [MLP, "hook_resid_post"]), "separately"),
    ):
        with pytest.raises(rk.RikuganError, match=message):
            mistake()
    model, processor = families.build("llava")
    model.config.vision_feature_layer = -2
    with pytest.raises(rk.SiteError, match="earlier block"):
        rk.Prober(model, processor).run(X, rk.Edit.zero(MLP))


def test_regions_can_be_taken_away_before_the_tower_mixes_them(p):
    x, first = rk.Prompt("a", [WIDE, TALL], tiles=False), "vision.blocks.0.hook_resid_pre"
    found, rec = p.causal.regions(2, by="patches").run(x, METRIC, progress=False), p.run(x)
    corner = rec.patches.inside((30, 60, 60, 120), image=1)
    assert found.metadata["region_patches"][-1] == corner
    assert found.metadata["region_positions"][-1] == rec.layout.at(45, 90, image=1)
    close(found["score"][0, -1], p.run(x, rk.Edit.set(first, rec.read(first, "image1").mean(0), corner)).logits(-1)[40])


@pytest.mark.slow
def test_smolvlm_with_two_images_and_a_tower_edit_is_what_a_plain_hook_gives():
    p, site = rk.load("smolvlm", dtype="float32"), "vision.blocks.5.hook_mlp_out"
    rec = p.run(rk.Prompt("Compare them", [WIDE, TALL], tiles=False), rk.Edit.zero(site, "image1"))
    parts = [{"type": "image"}, {"type": "image"}, {"type": "text", "text": "Compare them"}]
    text = p.processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
    given = p.processor(text=text, images=[WIDE, TALL], do_image_splitting=False, return_tensors="pt")
    mlp = p.model.model.vision_model.encoder.layers[5].mlp
    with (
        mlp.register_forward_hook(lambda _, args, output: output * torch.tensor([1, 0])[:, None, None]),
        torch.no_grad(),
    ):
        expected = p.model(**given, logits_to_keep=1).logits[0, -1]
    torch.testing.assert_close(rec.logits(-1), expected, atol=2e-3, rtol=0)
    assert [(len(a.visual), len(b.visual)) for a, b in zip(rec.layout.images, rec.patches.images, strict=True)] == [
        (64, 1024)
    ] * 2
