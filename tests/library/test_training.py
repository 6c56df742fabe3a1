"""The trainer, on a small regression."""

import threading

import pytest
import torch
from support import tiny

import rikugan as rk
from rikugan.jobs.training import TrainingFile, train

X, Y = torch.randn(2, 20, 8, 4, generator=torch.Generator().manual_seed(0))


def trained(checkpoint=None, stop_at=None, seen=None, overflowing=(), **options):
    weight, cancel = torch.zeros(4, 4, requires_grad=True), threading.Event()

    def losses(step):
        yield (X[step] @ weight - X[step] - 0.1 * Y[step]).square().mean() * (torch.inf if step in overflowing else 1)

    def report(progress):
        if seen is not None:
            seen.append(progress)
        if progress.done == stop_at:
            cancel.set()

    def held_out():
        return {"loss": float((weight - torch.eye(4)).square().mean()), "size": float(weight.norm())}

    options = {"warm_up": 3, "check_every": 4} | options
    return weight, train([weight], losses, held_out, 20, 0.1, report, cancel, checkpoint=checkpoint, **options)


def test_it_is_adam_with_a_warm_up_and_reports_its_curve_as_it_grows():
    weight, found = trained(seen=(seen := []), unit=("tokens", 8))
    plain = torch.zeros(4, 4, requires_grad=True)
    optimizer = torch.optim.Adam([plain])
    for step, share in enumerate([1 / 4, 2 / 4, 3 / 4, *(n / 17 for n in range(17, 0, -1))]):
        optimizer.param_groups[0]["lr"] = 0.1 * share
        optimizer.zero_grad()
        (X[step] @ plain - X[step] - 0.1 * Y[step]).square().mean().backward()
        torch.nn.utils.clip_grad_norm_([plain], 1)
        optimizer.step()
    assert found.best == 20
    torch.testing.assert_close(weight, plain)
    early, last = seen[9].partial(), seen[-1].partial()
    assert (seen[9].done, seen[9].total, early.labels["step"]) == (72, 160, ["0", "32", "64"])
    assert last["loss"].tolist() == pytest.approx(list(found.curve.values()))
    assert float(last["size"][-1]) == pytest.approx(float(plain.detach().norm()))


@pytest.mark.parametrize("stop_at", [0, 7, 8])
def test_a_resumed_training_equals_an_unbroken_one(llama, tmp_path, stop_at):
    file = TrainingFile(tmp_path / "a.training", [llama.binding], {"corpus": "one"})
    with pytest.raises(rk.CancelledError):
        trained(file, stop_at)
    whole, curve = trained()
    for first in (stop_at + 1, None):  # the second time it is finished already
        weight, found = trained(file, seen=(seen := []))
        assert (torch.equal(weight, whole), found, seen[0].done if seen else None) == (True, curve, first)


def test_other_data_another_schedule_or_another_model_is_refused(llama, tmp_path):
    trained(file := TrainingFile(tmp_path / "a.training", [llama.binding], {"corpus": "one"}))
    with pytest.raises(rk.ArgumentError, match="differs in its corpus"):
        trained(file._replace(given={"corpus": "two"}))
    with pytest.raises(rk.ArgumentError, match="differs in its schedule"):
        trained(file, warm_up=0)
    other = tiny.llama()
    other.model.norm.weight.data *= 2
    with pytest.raises(rk.OtherModelError):
        trained(file._replace(models=[rk.Prober(other).binding]))


def test_a_step_that_overflows_is_skipped_and_many_in_a_row_are_an_error():
    weight, found = trained(overflowing={2, 9, 10})
    assert weight.isfinite().all()
    assert found.curve[20] < found.curve[0] / 4
    with pytest.raises(rk.NumericalError, match="gradient wasn't finite in 5 steps"):
        trained(overflowing=range(3, 20))
