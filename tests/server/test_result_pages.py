"""A large result reaches a client a page at a time, and what is said of it is true of all its cells."""

import base64
import json

import numpy as np
import pytest
import torch
from support import tiny
from support.large_results import LAYERS, NEURONS, TOKENS, large_results
from support.serving import serving, socket_to

import rikugan as rk
from rikugan.core.results import ranking, tables


@pytest.fixture(scope="module")
def served():
    p = rk.Prober(tiny.llama(), tiny.tokenizer())
    with large_results() as results, serving(p) as http, socket_to(http) as client:
        jobs = {kind: {"id": kind, "options": {"kind": kind}, "pairs": [{"clean": "a"}]} for kind in results}
        told = {kind: client.perform(method="large", **job) for kind, job in jobs.items()}
        yield http, results, told


def array(text, kind="<f4"):
    return np.frombuffer(base64.b64decode(text), kind)


def cells(known):
    return array(known["cells"], "<u4").astype(np.int64)


def test_a_status_and_a_page_are_small_whatever_the_result(served):
    http, results, told = served
    for kind, result in results.items():
        assert sum(tensor.nbytes for tensor in result.tensors.values()) > 8e6
        assert len(json.dumps(told[kind])) < 80_000
        assert len(http.post(f"/probe/{kind}/page", json={}).content) < 400_000
    assert len(http.post("/probe/circuit/page", json={"size": 10**6}).content) < 150_000


@pytest.mark.parametrize("example", [None, 1])
def test_each_box_the_ranking_and_the_range_are_of_all_cells(served, example):
    http, results, _ = served
    each = results["neurons"]["effect"].numpy()
    truth = each.mean(0) if example is None else each[example]
    page = http.post("/probe/neurons/page", json={"example": example}).json()["sheets"]["effect"]
    assert page["top"] == np.argsort(-np.abs(truth), axis=None)[:12].tolist()
    assert (page["least"], page["most"]) == pytest.approx((truth.min(), truth.max()))
    assert array(page["known"]["values"]) == pytest.approx(truth.ravel()[cells(page["known"])])
    boxes = np.maximum.reduceat(np.abs(truth), range(0, NEURONS, page["column_group"]), axis=1)
    assert page["row_group"] == 1
    assert np.abs(array(page["known"]["values"])[:-12]) == pytest.approx(boxes.ravel())
    asked = {"example": example, "cell": {"layer": 79, "neuron": 14_000}}
    found = http.post("/probe/neurons/cell", json=asked).json()["effect"]
    assert array(found["values"]) == pytest.approx([truth[79, 14_000]])


def test_a_grid_of_words_comes_in_pages_of_tokens(served):
    http, results, _ = served
    page = http.post("/probe/words/page", json={"page": 2}).json()["sheets"]["top"]
    assert (page["first"], page["stop"]) == (TOKENS - 144, TOKENS - 96)
    ids = array(page["known"]["words"]["ids"]["data"]).reshape(-1, 5)[:-12].reshape(LAYERS, 48, 5)
    assert ids.tolist() == results["words"]["ids"][:, TOKENS - 144 : TOKENS - 96].tolist()
    assert set(page["known"]["words"]["vocabulary"]) >= {str(int(token)) for token in ids.ravel()}
    assert http.post("/probe/words/page", json={"page": 9999}).json()["sheets"]["top"]["first"] == 0


def test_a_circuit_comes_as_its_strongest_edges(served):
    http, results, _ = served
    result, page = results["circuit"], http.post("/probe/circuit/page", json={"size": 900}).json()["graph"]
    best = np.argsort(-np.abs(result["flow"].numpy()))[:500]
    assert (page["count"], page["total"]) == (900, len(result["flow"]))
    assert array(page["tensors"]["flow"]["data"]).tolist() == result["flow"][best].tolist()
    for end, listed in (("source", "nodes"), ("target", "inputs")):
        names = [page["graph"][listed][int(at)]["name"] for at in array(page["tensors"][end]["data"])]
        assert names == [result.description.graph.nodes[at].name for at in result[end][best]]


def test_a_page_of_nothing_is_refused(served):
    http = served[0]
    assert http.post("/probe/absent/page", json={}).status_code == 404
    assert "this result has effect" in http.post("/probe/neurons/page", json={"quantity": "x"}).json()["detail"]


def test_top_builds_only_its_own_rows(served, monkeypatch):
    result, built, entries_along = served[1]["neurons"], [], tables.entries_along
    monkeypatch.setattr(tables, "entries_along", lambda *given: built.append(own := entries_along(*given)) or own)
    best = np.unravel_index(np.argsort(-np.abs(result["effect"].numpy()), axis=None)[:3], result["effect"].shape)
    assert [(row["example"], row["layer"], row["neuron"]) for row in result.top(3)] == list(zip(*best, strict=True))
    assert max(map(len, built)) == 3


@pytest.mark.parametrize("count", [1, 5, 40, 500])
def test_the_largest_are_found_across_pieces_with_ties_in_order(count, monkeypatch):
    monkeypatch.setattr(ranking, "_PIECE", 16)
    values = torch.randint(-9, 9, (200,), generator=torch.Generator().manual_seed(0)).float()
    values[::7], values[150] = torch.nan, -torch.inf
    expected = sorted((at for at in range(200) if not values[at].isnan()), key=lambda at: -abs(values[at]))
    assert ranking.largest(values, count).tolist() == expected[:count]


def test_a_figure_keeps_the_largest_of_more_cells_than_it_has_pixels(served):
    result = served[1]["neurons"]
    plot = result.plot(example=0).axes[0]
    drawn = np.abs(plot.images[0].get_array())
    assert drawn.shape[1] <= 400
    assert drawn.max(1).tolist() == result["effect"][0].abs().amax(1).tolist()
    assert plot.get_xlim() == (-0.5, NEURONS - 0.5)
