import threading
from collections import Counter

import numpy as np
import pytest
import torch
from support import tiny
from support.tiny import IDS, close, same_everywhere

import rikugan as rk
from rikugan.engine.sampling import choose
from rikugan.recording.recipe import Sampling


def test_frames_are_prefixes(p):
    rec = p.generate(IDS, max_tokens=40)
    assert (rec.n_frames, rec.n_positions, len(rec.token_ids), p.run(IDS).n_frames) == (40, 48, 49, 1)
    same_everywhere(rec, p.run(rec.token_ids[:-1]))
    for t in (0, 7, 38):
        assert rec.frame(t).token_ids == rec.token_ids[: 10 + t]
        same_everywhere(rec.frame(t), p.generate(IDS, max_tokens=t + 1), 1e-6)


def test_sampling_depends_only_on_the_seed_and_the_position(p):
    state = torch.get_rng_state()
    first = p.generate(IDS, 12, temperature=1.0, seed=4)
    assert torch.equal(torch.get_rng_state(), state)
    assert p.generate(first.token_ids[:14], 7, temperature=1.0, seed=4).token_ids == first.token_ids
    assert p.generate(IDS, 12, temperature=1.0, seed=5).token_ids != first.token_ids


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 1}, [0.5, 0.3, 0.2]),
        ({"temperature": 0.5}, [25 / 38, 9 / 38, 4 / 38]),
        ({"temperature": 1, "top_k": 2}, [0.625, 0.375, 0]),
        ({"temperature": 1, "top_p": 0.7}, [0.625, 0.375, 0]),
    ],
)
def test_sampling_follows_the_softmax(options, expected):
    logits = torch.tensor([0.5, 0.3, 0.2]).log()
    counts = Counter(choose(logits, Sampling(1, **options), position) for position in range(4000))
    assert [counts[token] / 4000 for token in range(3)] == pytest.approx(expected, abs=0.025)


def test_generation_ends_on_the_checkpoints_stop_token_unless_told_not_to(p):
    free = p.generate(IDS, max_tokens=6)
    p.model.generation_config.eos_token_id = [free.token_ids[9]]
    stopped = p.generate(IDS, max_tokens=6)
    assert (stopped.token_ids, stopped.stop_reason) == (free.token_ids[:10], "stop_token")
    assert p.generate(IDS, max_tokens=6, stop_at_eos=False).token_ids == free.token_ids


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("at", [9, 10, 14, 20])
def test_a_branch_with_no_edit_repeats_its_parent_exactly(p, dtype, at):
    p = rk.Prober(p.model.to(dtype))
    parent = p.generate(IDS, 12, temperature=1.0, seed=2, edits=[rk.Edit.scale("blocks.0.attn.hook_v", 2, [-1])])
    branch = p.branch(parent, at=at)
    assert (branch.token_ids, branch.n_frames) == (parent.token_ids, 21 - at)
    for site in ("blocks.2.hook_resid_post", "blocks.2.attn.hook_v"):
        assert torch.equal(branch[site], parent[site])


@pytest.mark.parametrize(("at", "position", "fed"), [(14, 11, 3), (14, 4, 10), (14, 15, 0), (5, 4, 1), (21, 20, 1)])
def test_a_branch_equals_generate_and_computes_from_the_first_edited_position(p, at, position, fed):
    old, new = rk.Edit.scale("blocks.0.hook_mlp_out", 0.5), rk.Edit.add("blocks.1.attn.hook_k", 1.0, [position])
    parent = p.generate(IDS, 12, temperature=0.8, seed=1, edits=[old])
    before = parent["blocks.2.hook_resid_post"]
    expected = p.generate(parent.token_ids[:at], 5, temperature=0.8, seed=1, edits=[old, new])
    lengths = []
    p.binding.parts.blocks[0].whole.module.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    branch = p.branch(parent, at=at, edits=[new], max_tokens=5)
    assert (lengths[0], sum(lengths[1:])) == (1, fed + 4)  # the first proves that the parent is this model's
    assert branch.token_ids == expected.token_ids
    same_everywhere(branch, expected)
    assert torch.equal(parent["blocks.2.hook_resid_post"], before)


def test_rerun_keeps_the_tokens_and_replaces_the_edits(p):
    edit = rk.Edit.zero("blocks.1.attn.hook_z", slice(11, None), heads=[0])
    parent = p.generate(IDS, 6, edits=[rk.Edit.skip(0)])
    for edits in ([], [edit], [*parent.edits, edit]):
        again = p.rerun(parent, edits)
        assert (again.token_ids, again.n_frames) == (parent.token_ids, 6)
        same_everywhere(again, p.run(parent.token_ids[:-1], edits))


def test_generation_stops_where_longrope_would_change_earlier_positions():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 12, "factor": 4.0}
    p = rk.Prober(tiny.llama(rope_parameters=rope | {"short_factor": [1.0] * 6, "long_factor": [5.0] * 6}))
    with pytest.warns(rk.RikuganWarning, match="Branch at 13"):
        rec = p.generate(IDS, max_tokens=10)
    same_everywhere(rec, p.run(rec.token_ids[:-1]))
    onward = p.branch(rec, at=13, max_tokens=3)
    same_everywhere(onward, p.run(onward.token_ids[:-1]))
    found = p.collect([IDS, onward.token_ids], "blocks.2.hook_resid_post")
    close(found["blocks.2.hook_resid_post"][:9], p.run(IDS)["blocks.2.hook_resid_post"])


def test_cancel_stops_within_a_token_and_keeps_what_there_is(p):
    cancel, states = threading.Event(), []
    for state in p.stream(IDS, max_tokens=30, cancel=cancel):
        states.append(state)
        if state.n_frames == 4:
            cancel.set()
    assert (states[-1].n_frames, states[-1].stop_reason) == (4, "cancelled")
    same_everywhere(states[-1], p.generate(IDS, max_tokens=4), 0)


def test_a_nan_names_its_first_site(p):
    edit = rk.Edit.fn("blocks.1.hook_mlp_out", lambda x: x * torch.nan)
    with pytest.warns(rk.RikuganWarning, match=r"first appears at blocks\.1\.hook_mlp_out"):
        p.run(IDS, [edit])
    with pytest.raises(rk.NumericalError, match=r"blocks\.1\.hook_mlp_out"):
        p.generate(IDS, edits=[edit])


@pytest.mark.parametrize(
    "options",
    [{"max_tokens": 0}, {"max_tokens": 2.5}, {"temperature": -1}, {"temperature": float("nan")}, {"top_p": 0}],
)
def test_bad_sampling_settings_are_refused(llama, options):
    with pytest.raises(rk.ArgumentError, match=next(iter(options))):
        llama.generate(IDS, **options)


def test_a_branch_is_refused_outside_the_recording_or_on_another_model(llama):
    rec = llama.run(IDS)
    with pytest.raises(rk.ArgumentError, match="from 1 to 9"):
        llama.branch(rec, at=10)
    with pytest.raises(rk.ArgumentError, match="other weights"):
        rk.Prober(tiny.llama(seed=1)).branch(rec, at=5)


def test_numpy_numbers_work_as_numbers(llama, tmp_path):
    rec = llama.generate(IDS, np.int64(5), temperature=np.float32(0.5), seed=np.int64(2))
    rec.save(tmp_path / "a.rikugan")
    assert llama.branch(rec, np.int64(10)).token_ids == rec.token_ids == llama.generate(IDS, 5, 0.5, 2).token_ids
