"""Mixed streams and shared K and V, on a model that is split over devices."""

import pytest
from support import families, tiny
from support.workloads import alike

import rikugan as rk
from rikugan.views.connections import connections
from rikugan.views.schema import Unit


def work(model, processor):
    p, metric = rk.Prober(model, processor), rk.LogitDiff(3, 4)
    edit = rk.Edit.scale(f"blocks.1.attn.hook_{'v' if p.shape.lenders else 'z'}", -1.0, [2])
    rec = p.generate(tiny.IDS, 2, edits=edit)
    assert connections(rec, Unit(kind="head", layer=1, index=0), 4).promoted
    swept = p.sweep(tiny.IDS, [edit, rk.Edit.skip(2)], metric)
    return rec, p.run(tiny.IDS, edit), swept, p.attention.direct_logits().run(tiny.IDS, metric), p.why(tiny.IDS, 3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This model soft-caps")
@pytest.mark.parametrize("placement", ["split"], indirect=True)
@pytest.mark.parametrize("family", ["gemma4_text", "deepseek_v4"])
def test_it_gives_the_cpus_results(family, place):
    (model, processor), (reference, _) = families.build(family), families.build(family)
    alike(work(place(model), processor), work(reference.cpu(), processor))
