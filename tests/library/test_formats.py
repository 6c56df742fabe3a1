"""Files of format version 2, as they were first written. Those of version 1 are opened beside their subjects."""

from pathlib import Path

import pytest

import rikugan as rk
from rikugan.methods.lenses.files.lensfile import LensData
from rikugan.methods.sae.dictionary import Dictionary

DATA = Path(__file__).parents[1] / "data"


def test_a_recording_of_version_2_opens():
    rec = rk.Recording.load(DATA / "format-2.rikugan")
    assert (rec.tokens[:3], rec.n_frames) == (["<s>", " a", " b"], 2)
    assert rec["blocks.1.hook_resid_post"].shape == (4, 8)
    assert rec.predictions()[0].id == rec.token_ids[-1]
    assert rec.shape.identity.fingerprint == rec.shape.fingerprint


@pytest.mark.parametrize(
    ("read", "holds"),
    [
        (lambda: LensData.read(DATA / "format-2-jacobian.lens"), lambda lens: lens.matrices[0].shape == (8, 8)),
        (lambda: rk.PrunePlan.load(DATA / "format-2.plan"), lambda plan: plan.corrections[0].shape == (8, 8)),
        (lambda: Dictionary.read(DATA / "sae" / "format-2.sae"), lambda found: (found.n_features, found.k) == (8, 2)),
        (lambda: rk.Index(DATA / "format-2-index").info, lambda info: (info.n_units, info.complete) == (8, True)),
    ],
)
def test_what_is_tied_to_a_model_opens_and_names_the_recordings_model(read, holds, llama):
    made = read()
    assert holds(made)
    assert made.model.matches(rk.Recording.load(DATA / "format-2.rikugan").shape)
    assert not made.model.matches(llama.shape)
