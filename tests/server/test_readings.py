"""The words that the inspector shows for a unit, which are asked for apart from its other data."""

import pytest
from support.serving import wait_for

from rikugan.methods.why.naming.inspecting import unit_readings
from rikugan.views.schema import Unit


def test_a_units_reading_is_the_librarys(http, llama):
    http.post("/inference/run", json={"prompt": "a b c", "max_tokens": 1})
    wait_for(lambda: http.get("/inference/state").json()["state"] == "complete")
    (expected,) = unit_readings(llama.run("a b c"), [Unit(kind="head", layer=1, index=2)], 2)
    found = http.get("/reading/head/1/2?position=2").json()
    assert (found["source"], found["noise"]) == (expected.source, expected.noise)
    assert found["standout"] == pytest.approx(expected.standout, rel=1e-3)
    assert "from 0 to 47" in http.get("/reading/neuron/1/48").json()["detail"]
    assert http.get("/reading/expert/1/0").status_code == 400
