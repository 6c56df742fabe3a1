"""Every registered method and every other kind of work, in each placement, gives what it gives on the CPU."""

from contextlib import nullcontext
from functools import cache

import pytest
from support import families, tiny
from support.methods import OF_IMAGES, OF_TEXT
from support.workloads import WORKLOADS, alike

import rikugan as rk
from rikugan.methods.registry.catalog import all_methods

pytestmark = pytest.mark.filterwarnings("ignore::rikugan.RikuganWarning")


def build(family):
    return (tiny.llama(), tiny.tokenizer()) if family == "llama" else families.build(family)


def probers(move):
    @cache
    def prober(family):
        model, processor = build(family)
        return rk.Prober(move(model), processor)

    return prober


def perform(name, prober, folder):
    if name in OF_IMAGES:
        family, _, work = OF_IMAGES[name]
        return work(prober(family), rk.Prompt("what?", rk.sample_image()))
    return OF_TEXT[name][1](prober("llama")) if name in OF_TEXT else WORKLOADS[name](prober("llama"), folder)


@pytest.fixture(scope="module")
def on_the_cpu(tmp_path_factory):
    prober = probers(lambda model: model.cpu())
    return cache(lambda name: perform(name, prober, tmp_path_factory.mktemp("cpu")))


@pytest.fixture(scope="module")
def placed(place):
    return probers(place)


def test_no_registered_method_is_left_out():
    assert {method.name for method in all_methods()} == {*OF_TEXT, *OF_IMAGES}
    assert not WORKLOADS.keys() & {*OF_TEXT, *OF_IMAGES}


@pytest.mark.parametrize("name", [*OF_TEXT, *OF_IMAGES, *(pytest.param(x, marks=pytest.mark.slow) for x in WORKLOADS)])
def test_it_gives_the_cpus_results(name, placed, placement, device, on_the_cpu, tmp_path, request):
    """On one simulated device, it must also leave under 1% of its products to the CPU. Two round as cuBLAS does."""
    if (placement, device.type) == ("split", "fake"):
        request.getfixturevalue("rules").rounding = True
    counted = (placement, device.type) == ("one", "fake")
    with request.getfixturevalue("counting")(cpu=True) if counted else nullcontext() as n:
        found = perform(name, placed, tmp_path)
    alike(found, on_the_cpu(name))
    share = 0.05 if name == "views" else 0.01  # a view rebuilds patterns from the recording, which is on the host
    assert not counted or n.cpu_flops < share * n.device_flops, n.where["cpu_flops"]
