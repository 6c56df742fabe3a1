import pytest
import torch
from support.tiny import IDS, close

import rikugan as rk
from rikugan.views import connections
from rikugan.views.alignment import align
from rikugan.views.batches import render
from rikugan.views.inspector import inspect
from rikugan.views.schema import Unit, ViewQuery


def view(rec, name, against=None, **query):
    return render("id", rec, ViewQuery(view=name, **query), against)


def test_levels_2_and_3_follow_their_definitions(p):
    rec, w = p.generate(IDS, 4), p.weights(1)
    active, pattern, v = (rec[f"blocks.1.{kind}"] for kind in ("mlp.hook_post", "attn.hook_pattern", "attn.hook_v"))
    scores = (active - active.mean()) / active.std(correction=0)
    close(view(rec, "mlp", layer=1, start=2, stop=5).data, scores[2:5])
    close(
        view(rec, "neurons", layer=1, position=6).data,
        torch.stack([active[6], scores[6], (active[6, :, None] * w.W_out).norm(dim=1)]),
    )
    close(
        view(rec, "heads", layer=1).data, torch.einsum("phd,hdm->phm", rec["blocks.1.attn.hook_z"], w.W_O).norm(dim=-1)
    )
    copied = (pattern[3, 6, :7, None] * v[:7, 3 * v.shape[1] // 4] @ w.W_O[3]).norm(dim=1)
    sources = view(rec, "sources", layer=1, head=3, position=6).data
    close(sources[:, :7], torch.stack([pattern[3, 6, :7], copied]))
    assert sources[:, 7:].isneginf().all()
    assert view(rec, "attention", layer=1, head=2).header.shape == [1, 12, 12]
    scored = view(rec, "attention", layer=1, normalization="zscore_intra_layer").data
    close(torch.stack(torch.std_mean(scored[scored.isfinite()], correction=0)), torch.tensor([1.0, 0.0]))


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ([1, 2, 3], [1, 9, 3], [0, 1, 2]),
        ([1, 7, 8, 3], [1, 9, 3], [0, None, None, 2]),
        ([5, 1, 2], [1, 2, 6], [None, 0, 1]),
        ([1, 2, 2, 2], [2, 2, 2, 2], [0, 1, 2, 3]),
        ([1, 2, 9, 1, 2, 3, 4], [1, 2, 3, 4], [0, 1, None, None, None, 2, 3]),
    ],
)
def test_tokens_are_aligned_by_a_diff(ours, theirs, expected):
    assert align(ours, theirs) == expected


def test_a_comparison_is_b_minus_a_at_matching_tokens(p):
    a, b = p.run([5, 6, 7, 8]), p.run([5, 20, 21, 7, 8])
    ours, theirs = [0, 3, 4], [0, 2, 3]
    heat = view(b, "heat", a).data
    close(heat[:, :4, ours], view(b, "heat").data[..., ours] - view(a, "heat").data[..., theirs])
    close(heat[2, 4, 4], (b["blocks.2.hook_resid_post"][4] - a["blocks.2.hook_resid_post"][3]).norm())
    assert heat[..., 1:3].isneginf().all()
    site, found = "blocks.1.attn.hook_pattern", view(b, "attention", a, layer=1, start=3).data
    close(found[:, 1, ours], b[site][:, 4, ours] - a[site][:, 3, theirs])
    assert found[:, :, 1:3].isneginf().all()
    close(view(b, "neurons", a, layer=1).data[0], b["blocks.1.mlp.hook_post"][4] - a["blocks.1.mlp.hook_post"][3])


def test_all_upstream_connections_sum_to_the_neurons_input(p, monkeypatch):
    monkeypatch.setattr(connections, "_SHOWN", 10_000)
    with torch.no_grad():  # leaves nothing in the stream at layer 2 but what heads and neurons wrote
        for name, weight in p.model.named_parameters():
            weight.mul_(not name.endswith("bias"))
    rec = p.run(IDS, [rk.Edit.add("blocks.0.hook_resid_mid", -p.run(IDS)["blocks.0.hook_resid_pre"])])
    groups = inspect(rec, Unit(kind="neuron", layer=2, index=7), 5).connections.upstream
    total = sum(link.value for group in groups for link in group.links if link.via != "up")
    assert total == pytest.approx(float(rec["blocks.2.mlp.hook_pre"][5, 7]), abs=1e-4)


@pytest.mark.parametrize("kind", ["neuron", "head"])
def test_a_connection_reads_the_same_from_both_ends(p, kind, monkeypatch):
    monkeypatch.setattr(connections, "_SHOWN", 10_000)
    rec, source = p.run(IDS), Unit(kind=kind, layer=0, index=3)
    for group in inspect(rec, source, 6).connections.downstream:
        link = next(link for link in group.links if link.via not in "KV")
        back = [found for g in inspect(rec, link.unit, 6).connections.upstream for found in g.links]
        assert [found.value for found in back if (found.unit, found.via) == (source, link.via)] == pytest.approx(
            [link.value], rel=1e-3
        )


def test_gpt2s_name_mover_promotes_the_name(gpt2):
    rec = gpt2.run("When Mary and John went to the store, John gave a drink to")
    for unit in (Unit(kind="head", layer=9, index=9), Unit(kind="edge", layer=9, index=9, key=1)):
        assert "Mary" in inspect(rec, unit).connections.promoted[0].token
    assert inspect(rec, Unit(kind="edge", layer=4, index=11, key=12)).value > 0.99


def test_without_a_model_the_inspector_keeps_its_numbers_and_says_what_is_missing(llama):
    rec, unit = llama.run(IDS), Unit(kind="head", layer=1, index=2)
    attached = inspect(rec, unit)
    detached = inspect(rec.detach(), unit)
    assert (detached.value, detached.z_score, detached.connections) == (attached.value, attached.z_score, None)
    assert "weights" in detached.note
    assert sum(detached.histogram.counts) == len(IDS)


def test_what_an_edit_silenced_has_no_effects_and_feeds_nothing(llama):
    rec = llama.run(IDS, [rk.Edit.zero("blocks.1.attn.hook_z", heads=[2]), rk.Edit.skip(0)])
    for unit in (
        Unit(kind="head", layer=1, index=2),
        Unit(kind="edge", layer=1, index=2),
        Unit(kind="neuron", layer=0),
    ):
        found = inspect(rec, unit)
        assert (found.connections.promoted, found.connections.downstream) == ([], [])
        assert (found.note is None) == (unit.kind == "head")
    upstream = inspect(rec, Unit(kind="neuron", layer=2)).connections.upstream
    assert {link.unit.layer for group in upstream for link in group.links} == {1, 2}
