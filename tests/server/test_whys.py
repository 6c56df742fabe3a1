"""A why as a job: its stages, the store, its views, its edits and its downloads."""

import numpy as np
import pytest
from support.serving import complaint, socket_to

import rikugan as rk

IDS = [5, 17, 40, 3, 88, 21, 9]
ZEROED = {"site": "blocks.0.attn.hook_z", "op": "zero", "heads": [1]}


def run(http, key="r", **body):
    assert http.post("/inference/run", json={"prompt": IDS, "id": key, "wait": True, **body}).status_code == 200


def ask(http, **body):
    with socket_to(http) as client:
        return client.perform(**{"type": "why", "recording": "r", **body})


def test_views_give_the_librarys_scores_under_the_runs_edits(http, llama):
    run(http, edits=[ZEROED])
    told = ask(http, position=4, target=[30], against=[31], until="scores")
    expected = llama.why(IDS[:5], [30], [31], prove=False, edits=rk.Edit.zero(ZEROED["site"], heads=[1]))
    assert told["result"]["token_scores"] == pytest.approx(expected["token"].tolist(), abs=1e-5)
    with socket_to(http) as client:

        def view(name, **more):
            header, scores = client.ask(type="view", recording="r", view=name, why=told["id"], **more)
            assert (header["why"], header["units"], header["normalization"]) == (told["id"], "logit difference", "none")
            assert scores.shape == client.ask(type="view", recording="r", view=name, **more)[1].shape
            return scores

        heat, heads, mlp = view("heat"), view("heads", layer=1), view("mlp", layer=1, start=2, stop=6)
        neurons, sources = view("neurons", layer=0, position=3), view("sources", layer=1, head=0, position=4)
        for wrong in ({"view": "attention"}, {"against": "r"}, {"normalization": "zscore_intra_layer"}, {"why": "r"}):
            asked = {"type": "view", "recording": "r", "view": "mlp", "layer": 0, "why": told["id"]}
            assert client.ask(**asked | wrong)["code"] in ("ArgumentError", "NotFoundError")
        run(http, "other", prompt=IDS[::-1])
        assert "other tokens" in complaint(client.ask(type="view", recording="other", view="heat", why=told["id"]))
    for found, name in ((heat[:, 1, 1:5], "attention"), (heat[:, 2, 1:5], "mlp")):
        np.testing.assert_allclose(found, expected[name][:, 1:], atol=1e-5)
    np.testing.assert_allclose(heat[:, 0, 1:5], heat[:, 1:3, 1:5].sum(1), atol=1e-6)
    np.testing.assert_allclose(heads[1:5], expected["head"][1, 1:], atol=1e-5)
    np.testing.assert_allclose(mlp[:3], expected["neuron"][1, 2:], atol=1e-5)
    np.testing.assert_allclose(neurons[2], expected["neuron"][0, 3], atol=1e-5)
    assert (heads[1:5] < 0).any() and (heads[1:5] > 0).any()
    for blank in (heat[..., [0, 5, 6]], heads[[0, 5, 6]], mlp[3], sources[1]):
        assert np.isneginf(blank).all()
