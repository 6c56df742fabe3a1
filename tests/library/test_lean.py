"""A lean recording gives what a full one stores, and never a wrong number."""

import threading
from dataclasses import replace

import pytest
import torch
from PIL import Image
from support import encoders, families, tiny
from support.tiny import IDS

import rikugan as rk
from rikugan.recording.source import Source
from rikugan.views.inspector import inspect
from rikugan.views.schema import Unit

PICTURE = Image.effect_mandelbrot((24, 16), (-2, -1, 1, 1), 20).convert("RGB")
KINDS = ["qwen3_5_text", "gpt_oss", "qwen3_vl", "vit"]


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
    first = p.generate(prompt, 3, edits=edits_for(p), lean=lean)
    late = rk.Edit.zero("blocks.1.hook_mlp_out", positions=[-1])
    return [p.branch(first, first.prompt_length + 2, late, 2), p.branch(first, first.prompt_length - 1, [], 1)]


@pytest.mark.parametrize("name", [*families.ALL, "nemotron_h"])
def test_every_site_is_as_in_a_full_recording(name):
    """In bfloat16 every bit is, which shows that the passes are the same ones."""
    model, processor = families.build(name)
    p = rk.Prober(model.to(torch.bfloat16), processor)
    p.binding.watch.private = True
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
        assert lean.lean
        tiny.same_everywhere(lean, full)
        alone = replace(lean.reader, alone=True)
        for site in (site for site in p.shape.sites if site.kind == "hook_mlp_out"):
            tiny.close(alone.read(site, 2, 3), full.read(site.name, [2]))


@pytest.fixture(scope="module")
def p():
    return rk.Prober(tiny.llama(max_position_embeddings=1024), tiny.tokenizer())


def blocks_run(p, monkeypatch):
    """How many tokens each call of an MLP gets, from now on. A hook would not be called."""
    seen, kind = [], type(p.model.model.layers[0].mlp)
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, x: seen.append(x.shape[1]) or forward(self, x))
    return seen


def test_what_wont_fit_in_full_is_lean_and_as_plain_hooks_see_it(p, monkeypatch):
    ids = [3 + 7 * n % 290 for n in range(600)]
    full, lean = (p.estimate(600, lean=lean).n_bytes for lean in (False, True))
    assert not p.run(ids).lean
    monkeypatch.setenv("RIKUGAN_MEMORY_MB", str(0.9 * full / 1e6))
    rec = p.run(ids)
    assert (rec.lean, rec.nbytes) == (True, pytest.approx(lean, rel=0.1))
    with pytest.raises(rk.MemoryBudgetError, match="made lean"):
        p.run(ids, lean=False)
    monkeypatch.setenv("RIKUGAN_MEMORY_MB", str(0.9 * lean / 1e6))
    with pytest.raises(rk.MemoryBudgetError, match="even lean"):
        p.run(ids)
    monkeypatch.delenv("RIKUGAN_MEMORY_MB")

    plain, site = [], "blocks.1.mlp.hook_post"
    with p.model.model.layers[1].mlp.down_proj.register_forward_pre_hook(lambda _, given: plain.append(given[0][0])):
        p.model(torch.tensor([ids], device=p.model.device))
        ran = blocks_run(p, monkeypatch)
        tiny.close(rec.read(site, [599, 1]), plain[0][[599, 1]].detach())
        rec.read("blocks.1.attn.hook_z", [598])
        rec.reader.heat(2, 0, 600)
        assert [n for n in ran if n > 1] == [256, 88]
        tiny.close(rec[site], plain[0].detach())
        assert len(plain) == 1, "the user's hook saw the block being run again"
        assert not p.run(IDS, lean=True).lean


def test_each_row_of_a_lean_batch_is_as_in_a_full_one(p):
    prompts = [IDS, IDS[:4]]
    for lean, full in zip(p.generate(prompts, 3, lean=True), p.generate(prompts, 3), strict=True):
        assert lean.lean
        tiny.same_everywhere(lean, full)


def test_the_cache_is_bounded_and_changes_no_number(p, monkeypatch):
    rec, site = p.generate(IDS, 40, lean=True), "blocks.2.hook_mlp_out"
    first = rec[site]
    monkeypatch.setattr("rikugan.recording.lean.cache.MOST_BYTES", 10_000)
    for name in rec.sites:
        rec.read(name, [20])
    assert 0 < sum(x.nbytes for segment in rec.segments for x in segment.lean.cached.values()) <= 10_000
    assert torch.equal(rec[site], first)


def test_longrope_is_rotated_as_the_whole_prompt_was():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    config = families.text_config("phi3", head_dim=8, original_max_position_embeddings=270, rope_parameters=rope)
    p, ids = rk.Prober(tiny.build(config)), [3 + n % 290 for n in range(280)]
    site = "blocks.1.attn.hook_rot_q"
    lean, full = p.generate(ids, 3, lean=True), p.generate(ids, 3)[site]
    for at in (200, 275):
        tiny.close(replace(lean.reader, alone=True).read(p.shape.site(site), at, at + 1)[0], full[at])
    tiny.close(lean[site], full)


@pytest.mark.parametrize("kind", ["head", "neuron"])
def test_a_click_in_the_inspector_runs_the_other_blocks_on_one_token(kind, monkeypatch):
    p = rk.Prober(tiny.llama(max_position_embeddings=128).to(torch.bfloat16), tiny.tokenizer())
    lean, full = (p.run(IDS * 11, lean=lean) for lean in (True, False))
    unit, ran = Unit(kind=kind, layer=1, index=2), blocks_run(p, monkeypatch)
    inspect(lean, unit, 96)
    ran.clear()
    inspect(lean, unit.model_copy(update={"index": 3}), 96)
    assert ran in ([], [1]), "only a head's source is new"
    ours, theirs = inspect(lean, unit, 40), inspect(full, unit, 40)
    assert 1 in ran
    assert ran.count(99) <= 1, "only its own block is repeated whole"
    assert (ours.series, ours.connections.promoted) == (theirs.series, theirs.connections.promoted)
    groups = ([*found.connections.upstream, *found.connections.downstream] for found in (ours, theirs))
    for group, expected in zip(*groups, strict=True):
        sizes = [abs(link.value) for link in expected.links]
        assert [abs(link.value) for link in group.links] == pytest.approx(sizes, abs=0.03 * sizes[0])
    assert torch.equal(lean["blocks.0.mlp.hook_post"], full["blocks.0.mlp.hook_post"])


def test_in_bfloat16_a_branch_differs_from_its_parent_only_where_it_was_edited(tmp_path):
    p = rk.Prober(tiny.llama(hidden_size=128, intermediate_size=512).to(torch.bfloat16), tiny.tokenizer())
    parent, site = p.generate(IDS * 4, 6, lean=True), "blocks.2.mlp.hook_post"
    p.branch(parent, 19, max_tokens=2).save(tmp_path / "cut", lean=True)
    assert torch.equal(p.attach(rk.Recording.load(tmp_path / "cut"))[site][:19], parent[site][:19])
    edited = p.rerun(parent, rk.Edit.zero("blocks.0.hook_mlp_out", positions=[38]))
    assert (edited[site] != parent[site]).any(1).tolist() == [False] * 38 + [True] * 3
    unchanged = p.rerun(parent, rk.Edit.set(site, parent[site]))
    assert torch.equal(unchanged.logits(), parent.logits())


def test_an_edit_may_read_a_lean_recording_in_the_middle_of_a_pass(p):
    other, site = p.run(IDS[::-1], lean=True), "blocks.1.hook_mlp_out"
    patched = p.run(IDS, rk.Edit.fn(site, lambda x: other[site].to(x)))
    tiny.same_everywhere(patched, p.run(IDS, rk.Edit.set(site, p.run(IDS[::-1])[site])))


def test_a_thread_that_holds_the_model_reads_while_another_waits_for_it(monkeypatch):
    """As the inspector and a view do."""
    p = rk.Prober(tiny.llama(), tiny.tokenizer())
    rec, waits, block_for = p.run(IDS, lean=True), threading.Event(), Source.block_for
    monkeypatch.setattr(Source, "block_for", lambda *given: waits.set() or block_for(*given))
    view = threading.Thread(target=rec.read, args=["blocks.0.hook_mlp_out"], daemon=True)

    def click():
        with p.binding.using():
            view.start()
            waits.wait(60)
            rec.read("blocks.1.hook_mlp_out")

    (inspector := threading.Thread(target=click, daemon=True)).start()
    for thread in (inspector, view):
        thread.join(60)
        assert not thread.is_alive()


def test_a_changed_block_is_refused_and_a_detached_recording_loses_nothing(tmp_path):
    p = rk.Prober(tiny.llama(), tiny.tokenizer())
    full, kept = p.generate(IDS, 3), p.generate(IDS, 3, lean=True).detach()
    rec = list(p.lens.logit().stream(IDS, 3))[-1].recording
    assert (full.lean, kept.lean, rec.lean) == (False, False, True)
    mlp = p.model.model.layers[1].mlp
    mlp.up_proj.weight.data[5] *= 2  # the block's output stays as it was, and PyTorch counts no write
    mlp.down_proj.weight.data[:, 5] /= 2
    for site in ("blocks.1.mlp.hook_post", "blocks.1.attn.hook_pattern"):
        with pytest.raises(rk.OtherModelError, match=r"lean recording.*lean=False"):
            rec[site]
    for site in ("blocks.2.mlp.hook_post", "blocks.1.hook_resid_post"):
        tiny.close(rec[site], full[site])
    tiny.close(kept["blocks.1.mlp.hook_post"], full["blocks.1.mlp.hook_post"])
    with pytest.warns(rk.RikuganWarning, match="is lean.*has changed"):
        assert not rec.save(tmp_path / "a").opens_whole
    mlp.up_proj.weight.data[5] /= 2
    mlp.down_proj.weight.data[:, 5] *= 2
    tiny.close(rec["blocks.1.mlp.hook_post"], full["blocks.1.mlp.hook_post"])
    p.model.model.rotary_emb.inv_freq *= 3  # no part of the model's identity
    with pytest.raises(rk.OtherModelError, match="no longer computes"):
        rec["blocks.0.attn.hook_z"]


@pytest.mark.parametrize("build", [tiny.gpt2, tiny.llama])
def test_a_saved_lean_recording_opens_whole_or_says_that_it_wont(build, tmp_path, monkeypatch):
    p = rk.Prober(build(), tiny.tokenizer())
    edits = [rk.Edit.scale("blocks.1.attn.hook_rot_k", 2.0), rk.Edit.zero("blocks.2.attn.hook_pattern", keys=[1])]
    rec, full = (p.branch(p.generate(IDS * 5, 4, edits=edits, lean=lean), 40, max_tokens=9) for lean in (True, False))
    full.save(tmp_path / "full")
    plan, expected = rec.save(tmp_path / "whole"), rk.Recording.load(tmp_path / "full")
    assert plan.opens_whole
    assert (tmp_path / "whole").stat().st_size == pytest.approx(plan.n_bytes, rel=0.15)
    tiny.same_everywhere(whole := rk.Recording.load(tmp_path / "whole"), expected)
    tiny.close(whole.head_norms(2), full.head_norms(2))

    monkeypatch.setattr("rikugan.recording.saving.MOST_WHOLE_BYTES", plan.whole_bytes * 1.5)
    with pytest.warns(rk.RikuganWarning, match="1 of its 2 recordings are lean.*Whole, it would take"):
        rk.Investigation({"old": rec, "new": rec}).save(tmp_path / "both")
    old, new = rk.Investigation.load(tmp_path / "both").recordings.values()
    assert (old.lean, new.lean, old.predictions()) == (True, False, rec.predictions())
    tiny.close(old.reader.heat(1, 0, 48), full.reader.heat(1, 0, 48))
    with pytest.raises(rk.DetachedError, match=r"lean recording.*p\.attach"):
        old["blocks.0.attn.hook_pattern"]
    tiny.same_everywhere(p.attach(old), full)


def test_what_is_too_large_for_memory_stays_on_disk(p, tmp_path, monkeypatch):
    ids = IDS * 30
    rec, other, full = p.run(ids, lean=True), p.run(ids, lean=True), p.run(ids)
    full.save(file := tmp_path / "a")
    with monkeypatch.context() as short:
        short.setattr("rikugan.recording.saving.fitting", lambda _: 1000)
        short.setattr("rikugan.recording.fileformat.fitting", lambda _: 1000)
        spilled, loaded = rec.detach(), rk.Recording.load(file)
        short.setattr("rikugan.recording.saving.MOST_WHOLE_BYTES", 1000)
        with pytest.warns(rk.RikuganWarning, match="stays lean"):
            assert other.detach().lean
        (tmp_path / "damaged").write_bytes(file.read_bytes()[:-9000] + bytes(9000))
        with pytest.raises(rk.FileError, match="checksum"):
            rk.Recording.load(tmp_path / "damaged")
    full.detach()
    for each in (spilled, loaded):
        assert each.nbytes < full.nbytes / 10
        tiny.same_everywhere(each, full)
    with file.open("ab") as opened:
        opened.write(b"more")
    with pytest.raises(rk.FileError, match="changed while it was open"):
        loaded["blocks.0.hook_resid_post"]


@pytest.mark.parametrize("length", [9, 300])
def test_an_encoder_is_repeated_whole_since_its_tokens_see_later_ones(length):
    p = rk.Prober(*encoders.build("bert", max_position_embeddings=300))
    lean, full = (p.run([5 + n % 40 for n in range(length)], lean=lean) for lean in (True, False))
    assert lean.lean
    found, expected = (inspect(rec, Unit(kind="head", layer=2, index=1), 4).connections for rec in (lean, full))
    for ours, theirs in zip(found.upstream, expected.upstream, strict=True):
        assert [x.value for x in ours.links] == pytest.approx([x.value for x in theirs.links], abs=1e-4)
    tiny.same_everywhere(lean, full)
