import io

import pytest
import torch
from support.tiny import IDS, close

import rikugan as rk

INPUTS = [IDS, IDS[:2], IDS[3:]]


def test_collect_equals_solo_runs_at_every_site_with_edits(p):
    edits = [
        rk.Edit.scale("blocks.1.attn.hook_pattern", 0.5, [-1], heads=[1]),
        rk.Edit.add("blocks.0.hook_resid_mid", 1.0, [-2]),
    ]
    found = p.collect(INPUTS, "*", [0, -1], edits=edits)
    assert found["position"].tolist() == [0, 8, 0, 1, 0, 5]
    for example, rec in enumerate(p.run(INPUTS, edits)):
        rows = found["example"] == example
        for site in p.sites():
            ours = found[site][:, rows, : rec.n_positions] if found.axes[site][-1] == "key" else found[site][rows]
            close(ours, rec.read(site, [0, -1]))


def test_collect_names_the_input_that_lacks_a_position(llama):
    with pytest.raises(rk.ArgumentError, match="Input 1: There is no position 4"):
        llama.collect(INPUTS, "hook_resid_post", [4])


def test_gradients_equal_finite_differences_at_every_site(p):
    p = rk.Prober(p.model.double().requires_grad_(False))
    metric = rk.LogitDiff(7, 9)
    names = [name for name in p.sites() if not name.startswith(("blocks.0", "blocks.2"))]
    found = p.grad(IDS, metric, names)
    generator = torch.Generator().manual_seed(0)
    for site in names:
        step = 1e-3 * torch.randn(found[site].shape, generator=generator, dtype=torch.float64)
        step = step.tril() if found.axes[site][-1] == "key" else step
        up, down = (p.run(IDS, [rk.Edit.add(site, sign * step)]).logits(-1) for sign in (1, -1))
        expected = ((up[7] - up[9]) - (down[7] - down[9])) / 2
        assert float((found[site] * step).sum()) == pytest.approx(float(expected), rel=0.01, abs=1e-6), site


def test_grad_takes_any_function_and_leaves_the_weights_alone(p):
    with torch.inference_mode():
        found = p.grad(IDS, lambda logits: logits[3].log_softmax(-1)[5], "blocks.0.hook_resid_pre")
    assert found["blocks.0.hook_resid_pre"][:4].norm(dim=1).min() > 0
    assert not found["blocks.0.hook_resid_pre"][4:].any()
    close(found["score"], p.run(IDS).logits(3).log_softmax(-1)[5])
    assert all(weight.grad is None and weight.requires_grad for weight in p.model.parameters())
    with pytest.raises(rk.ArgumentError, match=r"\.item\(\)"):
        p.grad(IDS, lambda logits: logits[0, 0].item(), "hook_embed")


def test_a_result_saves_loads_and_plots(llama, tmp_path):
    result = llama.grad("a $b_{ a", rk.LogProb(" a"), "blocks.0.hook_resid_pre")
    result.save(tmp_path / "new" / "folder")
    loaded = rk.ProbeResult.load(tmp_path / "new" / "folder")
    assert (loaded.axes, loaded.labels, loaded.metadata) == (result.axes, result.labels, result.metadata)
    assert torch.equal(loaded["blocks.0.hook_resid_pre"], result["blocks.0.hook_resid_pre"])
    figure = loaded.plot()
    figure.savefig(io.BytesIO())
    assert (figure.axes[0].images[0].get_array() == result["blocks.0.hook_resid_pre"].numpy()).all()
