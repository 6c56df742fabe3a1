import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from support import tiny
from support.indexing import SITE, SPECIAL, STREAM, dictionary, documents, same

import rikugan as rk
from rikugan.methods.index import bins, building, tally

FIXTURE = Path(__file__).parents[1] / "data" / "format-1-index"


def brute_force(p, units, docs):
    """For each window [pos, unit], with NaN where a token is left out."""
    site, found = getattr(units, "site", units), []
    for ids in docs:
        values = p.run(ids, sites=site)[site].flatten(1).float()
        values = values.clone() if isinstance(units, str) else units.encode(values)
        values[[n for n, token in enumerate(ids) if n == 0 or token in SPECIAL]] = torch.nan
        found.append(values)
    return found


def everything(index):
    return [asdict(index.unit(n)) for n in range(len(index))]


@pytest.fixture(scope="module")
def model():
    return rk.Prober(tiny.llama(), tiny.tokenizer())


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(building, "_shard_size", lambda *_: 100)


@pytest.mark.parametrize(
    "units",
    [SITE, "blocks.0.attn.hook_z", dictionary(), dictionary("abstopk")],
    ids=["neurons", "heads", "topk", "abstopk"],
)
def test_it_equals_a_brute_force_search(model, units, small_shards):
    docs = documents()
    index, truth = model.index(units, docs, top=5, samples=12, before=3, after=2), brute_force(model, units, docs)
    assert index.info.n_tokens == sum(int((~window[:, 0].isnan()).sum()) for window in truth)
    for number in range(len(index)):
        unit, columns = index.unit(number), [window[:, number] for window in truth]
        for sign, examples in ((1, unit.top), (-1, unit.bottom)):
            peaks = [(*(sign * x).nan_to_num(0).max(0), n) for n, x in enumerate(columns)]
            best = sorted(((-float(value), n, int(at)) for value, at, n in peaks if value > 0))[:5]
            assert [(x.window, x.position) for x in examples] == [(n, at) for _, n, at in best]
        for x in [*unit.top, *unit.bottom, *(x for part in unit.quantiles for x in part.examples)]:
            around = slice(max(0, x.position - 3), x.position + 3)
            assert (x.token_ids, x.token_ids[x.peak]) == (docs[x.window][around], docs[x.window][x.position])
            assert x.tokens == model.binding.vocabulary.labels(x.token_ids)
            shown = torch.tensor([torch.nan if value is None else value for value in x.activations])
            assert shown.allclose(columns[x.window][around], atol=2e-4, rtol=1e-4, equal_nan=True)
            assert x.activation == x.activations[x.peak]
        values = torch.cat(columns)
        values = values[~values.isnan()]
        assert unit.density == pytest.approx(float((values > 0).float().mean()))
        assert unit.negative_density == pytest.approx(float((values < 0).float().mean()))
        assert sum(len(part.examples) for part in unit.quantiles) == min(12, int((values > 0).sum()))
        chart = unit.histogram
        assert sum(chart.counts) + chart.below + chart.above == int(values.count_nonzero())
        if chart.counts:
            expected = torch.histogram(values[values != 0], torch.tensor(chart.edges)).hist
            assert (torch.tensor(chart.counts) - expected).abs().sum() <= 2
    tiny.close(index.density, torch.tensor([index.unit(n).density for n in range(len(index))]))


def test_samples_are_uniform_and_seeded_and_lie_in_their_quantiles(model, tmp_path):
    docs = documents(150)
    index, truth = model.index(SITE, docs), torch.cat(brute_force(model, SITE, docs))
    ranks = []
    for number in range(len(index)):
        positive = truth[:, number][truth[:, number] > 0]
        for part in index.unit(number).quantiles:
            assert part.share == pytest.approx(0.25, abs=0.03)
            inside = (positive >= part.low) & (positive <= part.high + 1e-4)
            assert part.share == pytest.approx(float(inside.float().mean()), abs=0.005)
            assert part.examples
            assert all(part.low <= x.activation <= part.high for x in part.examples)
            ranks += [(float((positive < x.activation).float().mean()), x.window / 150) for x in part.examples]
    for column in torch.tensor(ranks).T:
        assert (column.histc(5, 0, 1) / len(column) - 0.2).abs().max() < 0.06
    other = model.index(SITE, docs, tmp_path, seed=1).unit(0)
    assert other.top == index.unit(0).top
    assert other.quantiles != index.unit(0).quantiles


def test_ties_go_to_the_earliest_window_and_position(model, small_shards):
    index = model.index("hook_embed", [[1, 270, 271, 270, 271]] * 90, top=3)
    for unit in map(index.unit, range(len(index))):
        for examples in filter(None, (unit.top, unit.bottom)):
            assert [x.window for x in examples] == [0, 1, 2]
            assert {x.position for x in examples} in ({1}, {2})


@pytest.mark.parametrize("units", [SITE, dictionary()], ids=["neurons", "features"])
def test_sharding_stopping_and_extending_change_nothing(model, units, tmp_path, monkeypatch):
    docs, cancel = documents(), threading.Event()
    whole = model.index(units, docs)
    monkeypatch.setattr(building, "_shard_size", lambda *_: 70)
    with pytest.raises(rk.CancelledError):
        model.index(units, docs, tmp_path, cancel=cancel, progress=lambda now: now.done > 10 and cancel.set())
    stopped = rk.Index(tmp_path)
    assert (10 < (reached := stopped.info.n_windows) < 30, stopped.info.complete) == (True, False)
    stopped.unit(1)
    seen = []
    model.index(units, docs[:41], tmp_path, progress=seen.append)
    assert seen[0].done > reached
    model.index(units, docs, tmp_path)
    same(stopped, whole)
    assert stopped.unit(1).density == whole.unit(1).density


def test_half_a_merge_is_never_saved(model, tmp_path, small_shards, monkeypatch):
    docs, admit, calls = documents(), tally._admit, iter(range(99))

    def interrupted(*given):
        if next(calls) == 7:
            raise KeyboardInterrupt
        admit(*given)

    with monkeypatch.context() as patch:
        patch.setattr(tally, "_admit", interrupted)
        model.index(SITE, docs[:3], tmp_path)
        with pytest.raises(KeyboardInterrupt):
            model.index(SITE, docs, tmp_path)
    assert rk.Index(tmp_path).info.n_windows == 3
    same(model.index(SITE, docs, tmp_path), model.index(SITE, docs))


def test_special_tokens_stay_out_and_one_huge_activation_leaves_colours_readable():
    weights, docs = tiny.llama(), [*documents(), [1, 260, 100, 261]]
    with torch.no_grad():
        weights.model.embed_tokens.weight[[1, 2, 100], 0] = torch.tensor([1e7, 1e7, 1e6])
    unit = rk.Prober(weights, tiny.tokenizer()).index("blocks.0.hook_resid_pre", docs).unit(0)
    examples = [*unit.top, *unit.bottom, *(x for part in unit.quantiles for x in part.examples)]
    assert all(x.position > 0 and x.token_ids[x.peak] not in SPECIAL for x in examples)
    assert any("<s>" in x.tokens[1:] for x in examples)
    assert (unit.maximum, unit.top[0].token_ids[unit.top[0].peak]) == (pytest.approx(1e6, rel=1e-3), 100)
    assert unit.robust_maximum == unit.top[1].activation < 100
    assert (unit.histogram.above, unit.histogram.edges[-1] < 100) == (1, True)
    assert max(unit.histogram.counts) < 0.2 * sum(unit.histogram.counts)


@pytest.mark.parametrize("scale", [1e-7, 1e-3, 1, 3e4, 1e9])
def test_histograms_are_exact_at_any_scale(scale):
    values = torch.randn(5000, generator=torch.Generator().manual_seed(0)) * scale
    counts = bins.bins_of(values, signed=True).bincount(minlength=2 * bins.BINS)
    chart = bins.histogram(counts, -scale, 2 * scale)
    assert chart.counts == torch.histogram(values.double(), torch.tensor(chart.edges).double()).hist.tolist()
    assert (chart.below, chart.above) == ((values < chart.edges[0]).sum(), (values > chart.edges[-1]).sum())


def test_search_finds_units_by_token_and_by_label():
    weights = tiny.llama()
    q = tiny.tokenizer().convert_tokens_to_ids("q")
    with torch.no_grad():
        weights.model.embed_tokens.weight[q, [7, 9]] = torch.tensor([5.0, 9.0])
    index = rk.Prober(weights, tiny.tokenizer()).index("hook_embed", documents(), top=4)
    found = index.search(" Q")
    assert [(hit.unit, hit.share, hit.tokens) for hit in found[:2]] == [(9, 1, ["q"]), (7, 1, ["q"])]
    assert index.search("zebra") == []
    index.label(3, "Zebras and horses")
    assert [(hit.unit, hit.label) for hit in index.search("zebra")] == [(3, "Zebras and horses")]
    assert index.summaries([9])[0].maximum == 9


def test_a_character_of_several_tokens_reads_whole(model):
    index = model.index(SITE, ["a 鬱 b"], before=9)
    examples = [x for n in range(len(index)) for x in index.unit(n).top if x.token == " b"]
    assert {("".join(x.pieces), x.tokens[3]) for x in examples} == {("<s> a 鬱 b", "鬱(1/3)")}


def test_labels_outlive_rebuilding_and_other_writers(model):
    index = model.index(SITE, documents(5))
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda n: rk.Index(index.folder).label(n, f"名前 {n}\ud800"), range(24)))
    index.label(5, "")
    expected = {n: f"名前 {n}\ud800" for n in range(24) if n != 5}
    assert model.index(SITE, documents(9)).labels == expected
    assert model.index(SITE, documents(9, seed=1), rebuild=True, top=2).unit(3).label == expected[3]
    assert len(index.unit(3).top) == 2
    (index.folder / "labels.json").write_text('{"labels": {"1": "half')
    with pytest.raises(rk.FileError, match="it has not been changed"):
        index.label(1, "new")


def test_an_index_is_found_by_its_model_and_holds_its_dictionary(model, tmp_path):
    features, docs = dictionary(), documents(5)
    shutil.move(model.index(features, docs).folder, tmp_path / "moved")
    model.index(SITE, docs)
    rk.Prober(tiny.llama(seed=1), tiny.tokenizer()).index(SITE, docs)
    assert [index.dictionary for index in model.indexes()] == [None]
    neurons, moved = model.indexes(tmp_path)
    assert (neurons.info.site, moved.dictionary.digest) == (SITE, features.digest)
    assert (moved.unit(0).top, moved.unit(0).density, moved.unit(0).histogram.counts) == ([], 0, [])


def test_mistakes_are_refused_and_change_nothing(model, tmp_path):
    docs = documents(8)
    before = everything(model.index(SITE, docs, tmp_path))
    other = rk.Prober(tiny.llama(seed=1), tiny.tokenizer())

    def meanwhile(_):
        model.index(SITE, docs)

    for message, call in {
        "doesn't start with them.*--rebuild": lambda: model.index(SITE, documents(9, seed=1), tmp_path),
        "has top 20, not 3": lambda: model.index(SITE, docs, tmp_path, top=3),
        "labels of the neurons at": lambda: model.index(STREAM, docs, tmp_path, rebuild=True),
        "whose weights are others": lambda: other.index(SITE, docs, tmp_path),
        "each pair of tokens": lambda: model.index("blocks.0.attn.hook_pattern", docs),
        "of a site, such as": lambda: model.index(3, docs),
        "top is 0": lambda: model.index(SITE, docs, top=0),
        "only attention sinks and special tokens": lambda: model.index(SITE, [[5], [7, 1]]),
        "Another job is writing": lambda: model.index(SITE, docs, progress=meanwhile),
        "no unit 48": lambda: rk.Index(tmp_path).unit(48),
        "at most 500": lambda: rk.Index(tmp_path).label(0, "x" * 501),
        "There is no index in": lambda: rk.Index(tmp_path / "absent"),
    }.items():
        with pytest.raises(rk.RikuganError, match=message):
            call()
    assert everything(rk.Index(tmp_path)) == before
    with torch.no_grad():
        other.model.model.embed_tokens.weight[docs[0][-1]] = torch.nan
    with pytest.raises(rk.NumericalError):
        other.index(SITE, docs)


def test_version_1_opens_and_damage_is_refused(tmp_path):
    index = rk.Index(shutil.copytree(FIXTURE, tmp_path / "index"))
    expected = json.loads((FIXTURE / "unit-1.json").read_text())
    for examples in (expected["top"], *(part["examples"] for part in expected["quantiles"])):
        examples[:] = [example | {"image": None} for example in examples]
    assert (asdict(index.unit(1)), index.dictionary.n_features) == (expected, len(index))
    file = index.folder / "index.safetensors"
    whole = file.read_bytes()
    value = torch.tensor(expected["quantiles"][-1]["examples"][0]["activation"]).numpy().tobytes()
    for message, damaged in {
        "match its checksum": whole.replace(value, bytes(4)),
        "truncated": whole[:-9],
        "format version 7": whole.replace(b'format_version\\": 1', b'format_version\\": 7'),
    }.items():
        file.write_bytes(damaged)
        with pytest.raises(rk.FileError, match=message):
            rk.Index(index.folder).unit(1)


def test_the_command_builds_searches_and_prints(rikugan, tmp_path):
    folder, text = tiny.save(tmp_path / "model"), tmp_path / "text.txt"
    text.write_text("the quick brown fox\x1b[2J jumps over a lazy dog " * 9)
    code, out, _ = rikugan("index", folder, "--corpus", text, "--site", SITE, "--search", "q", "--unit", 3)
    assert (code, "48 units over" in out, "Peaks on" in out, "«" in out, "\x1b" in out) == (0, True, True, True, False)
    assert [index.info.corpus for index in rk.load(folder).indexes()] == ["text.txt"]
    dictionary().write(tmp_path / "a.sae")
    code, out, _ = rikugan("index", folder, "--corpus", text, "--sae", tmp_path / "a.sae", "--out", tmp_path / "out")
    assert (code, rk.Index(tmp_path / "out").dictionary.digest) == (0, dictionary().digest)
    code, _, error = rikugan("index", folder, "--corpus", text)
    assert (code, "Say what to index" in error) == (1, True)
