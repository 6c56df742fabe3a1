"""What the page's views, the inspector and the lenses bring off the device, and that they give the CPU's numbers."""

import pytest
import torch
from support import tiny
from support.tiny import IDS, close
from torch.utils._python_dispatch import TorchDispatchMode

import rikugan as rk
from rikugan.views.batches import render
from rikugan.views.inspector import inspect
from rikugan.views.schema import Unit, ViewQuery

UNITS = [
    Unit(kind="head", layer=1, index=3),
    Unit(kind="neuron", layer=1, index=7),
    Unit(kind="edge", layer=1, index=2, key=4),
    Unit(kind="layer", layer=1),
]
VIEWS = [
    ViewQuery(view="heat"),
    ViewQuery(view="predictions", stop=len(IDS)),
    ViewQuery(view="attention", layer=1, keys="window"),
    ViewQuery(view="mlp", layer=1),
    ViewQuery(view="neurons", layer=1),
    ViewQuery(view="sources", layer=1, head=1),
]
WIDE = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 768, "vocab_size": 4000}


class LargestFloat32(TorchDispatchMode):
    cells = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        made = func(*args, **kwargs or {})
        if isinstance(made, torch.Tensor) and made.dtype == torch.float32 and not func.is_view:
            self.cells = max(self.cells, made.numel())
        return made


def links(found):
    groups = (*found.connections.upstream, *found.connections.downstream)
    return {(group.title, str(link.unit), link.via): link.value for group in groups for link in group.links}


def test_the_inspector_and_views_give_the_cpus_numbers_wherever_the_weights_are(place, monkeypatch):
    expected = rk.Prober(tiny.llama().cpu()).run(IDS)
    inspected, drawn = [inspect(expected, unit) for unit in UNITS], [render("", expected, view) for view in VIEWS]
    monkeypatch.setattr("rikugan.core.memory.CELLS_ON_AN_ACCELERATOR", 3000)
    rec = rk.Prober(place(tiny.llama())).run(IDS)
    for theirs in inspected:
        ours = inspect(rec, theirs.unit)
        assert links(ours) == pytest.approx(links(theirs), rel=1e-3)
        assert [each.token for each in ours.connections.promoted] == [x.token for x in theirs.connections.promoted]
    for view, theirs in zip(VIEWS, drawn, strict=True):
        close(render("", rec, view).data, theirs.data, 1e-3)


@pytest.mark.parametrize("lean", [False, True])
def test_a_click_or_a_first_view_copies_under_a_hundredth_of_the_weights(device, counting, lean):
    model = tiny.llama(**WIDE).bfloat16().to(device)
    p, budget = rk.Prober(model), sum(weight.nbytes for weight in model.parameters()) / 100
    activations = p.run(IDS, lean=False).nbytes  # a lean recording brings back those that it computes again
    for asked in (*UNITS, *VIEWS):
        rec = p.run(IDS, lean=lean)
        with counting(cpu=True) as n:
            if isinstance(asked, Unit):
                assert inspect(rec, asked).connections.promoted
            else:
                render("", rec, asked)
        assert n.d2h_bytes < budget + lean * activations, (asked, n.where["d2h_bytes"])
        assert n.cpu_flops < budget, asked


@pytest.mark.parametrize("kind", ["logit", "embed"])
def test_a_lens_brings_back_only_its_top_words(device, counting, kind):
    p = rk.Prober(tiny.llama(**WIDE).to(device))
    rec, lens = p.run(IDS), getattr(p.lens, kind)()
    rec.predictions(0)
    with counting(cpu=True) as n:
        lens.run(rec, track=[5])
    assert n.d2h_bytes < 4 * WIDE["vocab_size"]
    assert n.cpu_flops == 0


def test_no_whole_matrix_is_widened_on_a_cpu_either(monkeypatch):
    monkeypatch.setattr("rikugan.core.memory.CELLS_ON_A_CPU", 2**15)
    p = rk.Prober(tiny.llama(**WIDE | {"head_dim": 16, "num_attention_heads": 16}).cpu().bfloat16())
    rec = p.run(IDS)
    with LargestFloat32() as largest:
        for unit in UNITS:
            inspect(rec, unit)
        for view in VIEWS:
            render("", rec, view)
        for lens in (p.lens.logit(), p.lens.embed()):
            lens.run(rec)
        p.lens.logit().direction(5, 1)
    assert 0 < largest.cells < 256 * 256
