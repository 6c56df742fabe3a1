"""Files of format version 2, as they were first written. Those of version 1 are opened beside their subjects."""

from pathlib import Path

import pytest
import torch
from support import tiny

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


def test_stored_edits_of_attention_are_applied_as_they_were_in_the_pass():
    """They add to two keys' scores in layer 0. In layer 1 they zero a key of head 0, and halve a row of head 1."""
    rec = rk.Recording.load(DATA / "format-2-rewrites.rikugan")
    assert [each.op for each in rec.segments[0].rewrites] == ["add", "zero", "set"]
    for layer in range(2):
        pattern, v, z = (rec[f"blocks.{layer}.attn.hook_{name}"] for name in ("pattern", "v", "z"))
        tiny.close(pattern @ v[:, 0], z.transpose(0, 1))
    assert not pattern[0, :, 1].any()
    tiny.close(pattern[1].sum(1), torch.tensor([1, 1, 0.5, 1, 1]))


def test_a_lean_recording_opens_with_its_stream_and_its_passes():
    """It is the same branch as the one above, which keeps four of its parent's five tokens."""
    lean, whole = (rk.Recording.load(DATA / f"format-2-{name}.rikugan") for name in ("lean", "rewrites"))
    assert (lean.lean, whole.lean, lean.tokens, lean.predictions()) == (True, False, whole.tokens, whole.predictions())
    assert [(each.stop, each.lean.ends, len(each.lean.token_ids)) for each in lean.segments] == [
        (4, (5,), 5),
        (5, (5,), 1),
    ]
    assert {"blocks.1.hook_resid_post", "blocks.1.attn.hook_z"} <= set(lean.sites)
    for site in lean.sites:
        assert torch.equal(lean[site], whole[site])
    tiny.close(lean.reader.heat(1, 0, 5), whole.reader.heat(1, 0, 5))
    with pytest.raises(rk.DetachedError, match="lean recording"):
        lean["blocks.1.mlp.hook_post"]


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
