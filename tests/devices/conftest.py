"""Tests on an accelerator: the simulated one, or a real one with RIKUGAN_TEST_DEVICE=cuda or mps.

The simulated device changes torch for the whole process, so this folder runs only by name: `pytest tests/devices`.
"""

import pytest
import torch
from support import placements, tiny

KIND = "fake" if tiny.DEVICE == "cpu" else torch.device(tiny.DEVICE).type
if KIND == "fake":
    from support import simulated
torch.backends.cudnn.allow_tf32 = False  # or on CUDA, a float32 convolution is further from the CPU's than we allow


@pytest.fixture(scope="session")
def device():
    return torch.device(KIND, 0)


@pytest.fixture(scope="session")
def simulation():
    """`support.simulated`. A test that needs it is skipped on a real device."""
    if KIND != "fake":
        pytest.skip("It needs the simulated device.")
    return simulated


@pytest.fixture(scope="session")
def counting(simulation):
    return simulation.counting


@pytest.fixture
def rules(simulation):
    """The simulated device's rules, to be changed for one test."""
    before = vars(simulation.rules).copy()
    yield simulation.rules
    vars(simulation.rules).update(before)


@pytest.fixture(
    scope="module", params=[pytest.param(x, marks=[pytest.mark.slow] * (x != "one")) for x in placements.PLACEMENTS]
)
def placement(request):
    if request.param == "split" and torch.get_device_module(KIND).device_count() < 2:
        pytest.skip("It needs two devices.")
    return request.param


@pytest.fixture(autouse=True)
def _rules_of_the_placement(request):
    if "placement" in request.fixturenames and request.getfixturevalue("placement") == "mps":
        request.getfixturevalue("rules").mps = True


@pytest.fixture(scope="module")
def place(placement, tmp_path_factory):
    """Moves a model. A test that uses this runs once in each placement."""
    return lambda model: placements.place(model, placement, KIND, tmp_path_factory.mktemp("offloaded"))
