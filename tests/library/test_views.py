import threading
from collections import Counter
from itertools import pairwise

import pytest
import torch
from support import families, tiny
from support.tiny import IDS, close

import rikugan as rk
from rikugan.methods.sae import codes
from rikugan.methods.sae.dictionary import Dictionary
from rikugan.model.inputs.images import sample_image
from rikugan.recording.reader import Reader
from rikugan.views import connections, quantities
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


# Long prompts

LONG = torch.randint(3, tiny.VOCAB, (1500,), generator=torch.Generator().manual_seed(0)).tolist()


@pytest.fixture(scope="module")
def long():
    """A prober, and what transformers itself gives for layer 1 on the long prompt: its pattern and its neurons."""
    settings = {"max_position_embeddings": 2048, "num_hidden_layers": 2}
    eager, seen = tiny.llama(attention="eager", **settings), []
    eager.model.layers[1].mlp.down_proj.register_forward_pre_hook(lambda _, given: seen.append(given[0][0].cpu()))
    with torch.no_grad():
        pattern = eager(torch.tensor([LONG], device=tiny.DEVICE), output_attentions=True).attentions[1][0].cpu()
    return rk.Prober(tiny.llama(**settings), tiny.tokenizer()), pattern, seen[0]


@pytest.fixture
def positions_read(monkeypatch):
    """How many positions were asked of each site."""
    counts, read, rows = Counter(), Reader.read, Reader.rows

    def reading(self, site, start, stop, heads=None):
        counts[site.name] += stop - start
        return read(self, site, start, stop, heads)

    def rebuilding(self, site, queries, heads=None):
        counts[site.name] += len(queries)
        return rows(self, site, queries, heads)

    monkeypatch.setattr(Reader, "read", reading)
    monkeypatch.setattr(Reader, "rows", rebuilding)
    return counts


@pytest.mark.parametrize("lean", [False, True])
def test_a_long_prompts_views_read_their_window_and_a_sample_once(long, positions_read, lean):
    p, pattern, active = long
    rec = p.run(LONG, lean=lean)
    assert rec.lean == lean
    rec.settled_shape()
    positions_read.clear()
    weights = view(rec, "attention", layer=1, start=1200, stop=1248, keys="window")
    neurons = view(rec, "mlp", layer=1, start=1200, stop=1248, normalization="none")
    assert positions_read["blocks.1.attn.hook_pattern"] == positions_read["blocks.1.mlp.hook_post"] == 48 + 144
    assert not [name for name in positions_read if name.startswith("blocks.0.")]

    rows = pattern[:, 1200:1248]
    assert weights.header.key_edges == [0, 1, *range(1200, 1249)]
    expected = torch.cat([rows[..., :1], rows[..., 1:1200].sum(-1, keepdim=True), rows[..., 1200:1248]], -1)
    close(weights.data, expected.masked_fill(torch.ones(48, 50).triu(3) > 0, -torch.inf))
    close(neurons.data, active[1200:1248])
    visible = pattern[:, torch.ones(1500, 1500).tril() > 0]
    assert weights.header.mean == pytest.approx(float(visible.mean()), rel=1e-4)
    assert weights.header.std == pytest.approx(float(visible.std()), rel=0.1)
    assert neurons.header.std == pytest.approx(float(active.std()), rel=0.1)

    positions_read.clear()
    earlier = view(rec, "attention", layer=1, start=24, stop=72, keys="window").header
    assert (earlier.mean, earlier.std) == (weights.header.mean, weights.header.std)
    for position in (7, 1400):
        close(torch.tensor(inspect(rec, Unit(kind="neuron", layer=1, index=5), position).series), active[:, 5])
    assert positions_read["blocks.1.attn.hook_pattern"] == 48
    assert positions_read["blocks.1.mlp.hook_post"] < 1500 + 10  # the series once, and single positions


def test_a_huge_first_token_counts_once_in_a_sampled_spread(long):
    rec = long[0].run(LONG, [rk.Edit.set("blocks.1.mlp.hook_post", 5000, [0], neurons=[3])])
    spread = float(rec["blocks.1.mlp.hook_post"].std())
    assert quantities.moments(rec, 1, "mlp.hook_post").std == pytest.approx(spread, rel=0.01)


def test_comparing_a_branch_with_its_parent_reads_neither_level_1_again_nor_what_they_share(long, positions_read):
    p, site = long[0], "blocks.1.hook_resid_post"
    parent = p.run(LONG[:200])
    child = p.rerun(parent, [rk.Edit.zero("blocks.0.hook_mlp_out", [190])])
    expected = (child[site] - parent[site]).norm(dim=-1)
    view(parent, "heat"), view(child, "heat")
    positions_read.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rikugan.core.memory.CELLS_ON_A_CPU", 20 * 16 * 32)
        close(view(child, "heat", parent).data[1, 4], expected)
    assert expected[190] > 0
    assert positions_read[site] == 2 * 20


def test_one_features_series_is_its_column_of_all_the_codes():
    shapes = {"W_enc": (6, 8), "b_enc": 8, "W_dec": (8, 6), "b_dec": 6, "b_in": 6}
    shapes |= dict.fromkeys(("threshold", "b_gate", "r_mag"), 8)
    generator = torch.Generator().manual_seed(0)
    tensors = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    x = torch.randn(30, 6, generator=generator)
    for kind in codes.KINDS:
        dictionary = Dictionary(kind, "blocks.0.hook_resid_post", tensors, k=2, normalize="layer_norm")
        close(dictionary.code_of(x, 5), dictionary.encode(x)[:, 5])


def test_following_a_generation_reads_only_its_new_positions(llama, positions_read):
    units = Unit(kind="head", layer=1, index=2), Unit(kind="neuron", layer=1, index=2)
    frames = []
    for rec in llama.stream(IDS, 5):
        positions_read.clear()
        frames.append(rec)
        found = [inspect(rec, unit) for unit in units]
    assert max(positions_read[f"blocks.1.{kind}"] for kind in ("attn.hook_z", "mlp.hook_post")) < len(IDS)
    for rec, seen in ((frames[-1], found), (frames[1], [inspect(frames[1], unit) for unit in units])):
        afresh = llama.run(rec.token_ids[: rec.n_positions])
        for ours, unit in zip(seen, units, strict=True):
            theirs = inspect(afresh, unit)
            assert [*ours.series, ours.z_score] == pytest.approx([*theirs.series, theirs.z_score], abs=1e-4)


def test_summed_keys_are_those_of_the_whole_view_in_a_comparison_and_where_attention_looks_ahead(llama, monkeypatch):
    monkeypatch.setattr("rikugan.core.memory.CELLS_ON_A_CPU", 50)
    ours, theirs = llama.run([5, 20, 21, *IDS]), llama.run([5, *IDS])
    image = rk.Prober(*families.build("vit")).run(sample_image())
    for rec, against, edges in ((ours, theirs, [0, 1, 5, 6, 7, 8]), (image, None, [0, 1, 5, 6, 7, 8, 17])):
        whole = view(rec, "attention", against, layer=1, start=5, stop=8).data.nan_to_num(neginf=0)
        summed = view(rec, "attention", against, layer=1, start=5, stop=8, keys="window")
        assert summed.header.key_edges == edges
        close(summed.data.nan_to_num(neginf=0), torch.stack([whole[..., a:b].sum(-1) for a, b in pairwise(edges)], -1))
    with pytest.raises(rk.ArgumentError, match="Only the view 'attention'"):
        view(ours, "mlp", layer=1, keys="window")


@pytest.mark.parametrize("kind", ["logit", "embed", "patchscope"])
def test_a_lens_stops_at_the_piece_after_it_is_cancelled(llama, monkeypatch, kind):
    rec, lens = llama.run(IDS), getattr(llama.lens, kind)(tokens="all")
    whole = lens.run(rec)
    monkeypatch.setattr("rikugan.core.memory.CELLS_ON_A_CPU", 3 * tiny.VOCAB)
    close(lens.run(rec)[f"top_{lens.quantity}"], whole[f"top_{lens.quantity}"])
    cancel, reports = threading.Event(), []
    with pytest.raises(rk.CancelledError):
        lens.run(rec, cancel=cancel, progress=lambda state: (reports.append(state.done), cancel.set()))
    assert reports == [1 / len(IDS)]


def test_a_cancelled_live_lens_reads_no_more_of_its_prompt(llama, monkeypatch):
    monkeypatch.setattr("rikugan.core.memory.CELLS_ON_A_CPU", 3 * tiny.VOCAB)
    cancel = threading.Event()
    assert len([cancel.set() for _ in llama.lens.logit().stream(IDS, 5, cancel=cancel)]) == 1
