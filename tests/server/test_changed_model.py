"""A notebook goes on changing the model that it serves."""

import pytest
from support import tiny
from support.serving import serving, socket_to

import rikugan as rk


def damage(http):
    with socket_to(http) as client:
        corpus = {"source": "file:book.txt", "window": 16, "windows": 2}
        update = client.perform(type="prune", task="damage", corpus=corpus)
    return update["result"]["scores"]["score"]


def test_nothing_measured_before_a_change_is_served_after_it(http, llama, tmp_path):
    (tmp_path / "book.txt").write_text("a bad cab dabbed a babe and a bee bade a dab " * 12)
    before = damage(http)
    tiny.randomized(llama.model, 1)
    expected = llama.prune.damage(rk.Corpus(tmp_path / "book.txt", 16, 2))["score"].tolist()
    assert damage(http) == pytest.approx(expected, rel=1e-4)
    assert before != pytest.approx(expected, rel=1e-2)


def test_an_exported_script_doesnt_run_on_the_checkpoint_in_place_of_a_changed_model(tmp_path):
    p = rk.load(folder := tiny.save(tmp_path))
    p.model.lm_head.weight.detach().neg_()
    step = {
        "model": str(folder),
        "revision": None,
        "dtype": "float32",
        "job": {"type": "run", "id": "a", "prompt": "a"},
    }
    with serving(p) as http:
        script = http.post("/export/python", json={"steps": [step]}).text
    with pytest.raises(AssertionError, match="differs from this one"):
        exec(script, {})
