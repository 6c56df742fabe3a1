"""`generate` and `run` of a list: one batch, of which each row is an ordinary recording."""

import threading
from contextlib import contextmanager

import pytest
import torch
from support import families, tiny
from support.tiny import IDS

import rikugan as rk
from rikugan.engine import replaying
from rikugan.engine.sampling import choose
from rikugan.model.binding.binding import Binding
from rikugan.recording.recipe import Sampling

PROMPTS = [IDS[2:6], IDS, IDS[:1], IDS[3:]]


@contextmanager
def passes(fail_above=None):
    """The rows of each pass. A hook would count as the user's."""
    seen, plain = [], Binding.plain_forward

    def counted(binding, feed):
        if fail_above and len(feed.ids) > fail_above and feed.start > len(IDS):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        seen.append(len(feed.ids))
        return plain(binding, feed)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Binding, "plain_forward", counted)
        yield seen


def same_as_alone(rows, alone):
    for row, solo in zip(rows, alone, strict=True):
        assert (row.token_ids, row.stop_reason, row.recipe) == (solo.token_ids, solo.stop_reason, solo.recipe)
        tiny.same_everywhere(row, solo, 5e-4)
        tiny.close(row.logits(-1), solo.logits(-1), 5e-4)


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "mistral", "qwen3_5_text", "mixtral", "qwen2_vl"])
def test_each_row_is_what_transformers_computes_for_it_alone(name):
    model, processor = families.build(name)
    p = rk.Prober(model, processor)
    prompts = [[token + 40 for token in ids] for ids in PROMPTS[:3]]
    rows = p.generate(prompts, 3, stop_at_eos=False)
    assert [row.recipe.batch.padding for row in rows] == [(0, 5, 8)] * 3
    model.set_attn_implementation("eager")
    for row in rows:
        with torch.no_grad():
            ids = torch.tensor([row.token_ids[:-1]], device=model.device)
            plain = model(ids, output_hidden_states=True, output_attentions=True)
        assert row.token_ids[row.prompt_length :] == plain.logits[0, row.prompt_length - 1 :].argmax(-1).tolist()
        tiny.close(row["blocks.3.hook_resid_pre"], plain.hidden_states[3][0], 1e-3)
        layers = [layer for layer in range(4) if f"blocks.{layer}.attn.hook_pattern" in row]
        for layer, pattern in zip(layers, [each for each in plain.attentions if each is not None], strict=True):
            tiny.close(row[f"blocks.{layer}.attn.hook_pattern"], pattern[0], 1e-3)


def test_rows_have_their_own_edits_seeds_and_stops():
    p = rk.Prober(tiny.gpt2())
    edits = [
        rk.Edit.add("blocks.0.hook_resid_mid", 0.5, positions=[-1]),
        rk.Edit.scale("blocks.1.attn.hook_k", 2.0, heads=[1]),
        rk.Edit.scale("blocks.1.attn.hook_pattern", 0.2, heads=[0], keys=[0]),
    ]
    stop = p.generate(PROMPTS[1], 2, 1.0, seed=1, edits=edits).token_ids[-1]
    options = {"edits": edits, "stop_tokens": [stop], "top_p": 0.9}
    alone = [p.generate(x, 6, 1.0, seed, **options) for seed, x in enumerate(PROMPTS)]
    assert {rec.stop_reason for rec in alone} == {"stop_token", "max_tokens"}
    p.generate(PROMPTS, 1)
    with passes() as seen:
        rows = p.generate(PROMPTS, 6, 1.0, range(4), **options | {"edits": iter(edits)})
    assert seen == [4] * 6
    same_as_alone(rows, alone)
    with passes() as seen:
        rows = p.run(PROMPTS, edits)
    assert seen == [4]
    same_as_alone(rows, [p.run(x, edits) for x in PROMPTS])


def test_a_row_is_an_ordinary_recording(llama, tmp_path):
    rows, alone = llama.generate(PROMPTS, 4), llama.generate(PROMPTS[0], 4)
    held = [address for row in rows for address in row.storages()]
    assert len(set(held)) == len(held)
    assert rows[0].nbytes == alone.nbytes
    assert replaying.made_just_so(llama.binding, rows[0])
    rows[0].save(tmp_path / "row.rikugan")
    loaded, edit = llama.attach(rk.Recording.load(tmp_path / "row.rikugan")), rk.Edit.skip(1, positions=[4])
    assert loaded.recipe.batch == rows[0].recipe.batch
    same_as_alone([llama.branch(loaded, 5, edit)], [llama.branch(alone, 5, edit)])
    same_as_alone([llama.rerun(rows[0], edit)], [llama.rerun(alone, edit)])
    lean = llama.generate(PROMPTS, 4, lean=True)[0]
    assert lean.lean
    assert lean.nbytes < alone.nbytes
    same_as_alone([lean], [alone])


@pytest.mark.parametrize("name", ["gemma2", "qwen3_5_text"])
def test_in_bfloat16_a_branch_differs_from_its_row_only_where_it_is_edited(name, tmp_path):
    model, processor = families.build(name)
    p = rk.Prober(model.bfloat16(), processor)
    row = p.generate(PROMPTS, 4, stop_at_eos=False)[0]
    assert row.recipe.batch.padding[row.recipe.batch.row] == 5
    row.save(tmp_path / "row.rikugan")
    nothing = [rk.Edit.scale("blocks.0.hook_resid_pre", 1.0, positions=[at]) for at in (1, 5)]
    nothing.append(rk.Edit.scale("blocks.3.attn.hook_pattern", 1.0))
    with passes() as seen:
        again = [p.rerun(row, edit) for edit in nothing]
        again.append(p.branch(p.attach(rk.Recording.load(tmp_path / "row.rikugan")), 5))
    assert set(seen) == {4}, "this processor may round alike in any batch, and a GPU doesn't"
    for found in again:
        assert found.token_ids == row.token_ids
        tiny.same_everywhere(found, row, 0)
    assert p.branch(row, 1, max_tokens=2).n_positions == 2
    assert p.generate([*row.token_ids, 7], 1, after=row).recipe.reused == 0


def test_what_a_batch_would_get_wrong_goes_alone():
    def largest(p, method="generate", **options):
        with passes() as seen:
            getattr(p, method)(PROMPTS, **options | ({"max_tokens": 2} if method == "generate" else {}))
        return max(seen)

    p, half = rk.Prober(tiny.llama()), rk.Prober(tiny.llama().bfloat16())
    assert largest(p, edits=rk.Edit.fn("blocks.0.hook_resid_pre", lambda x: x)) == 1
    with p.model.model.norm.register_forward_hook(lambda *_: None):
        assert largest(p) == 1
    assert (largest(half, "run"), largest(half)) == (1, 4)
    assert largest(rk.Prober(families.build("mixtral")[0].bfloat16())) == 1


def test_a_model_that_ignores_positions_shares_a_batch_only_among_equal_lengths(monkeypatch):
    p = rk.Prober(tiny.gpt2())
    forward = type(p.model.transformer).forward
    monkeypatch.setattr(
        type(p.model.transformer), "forward", lambda *args, position_ids=None, **named: forward(*args, **named)
    )
    prompts = [IDS[:4], IDS, IDS[4:8]]
    rows = p.generate(prompts, 3)
    assert [row.recipe.batch for row in rows] == [(0, (0, 0)), None, (1, (0, 0))]
    same_as_alone(rows, [p.generate(x, 3) for x in prompts])


def test_an_image_goes_alone_beside_a_batch_of_texts():
    p = rk.Prober(*families.build("llava"))
    inputs = ["one", rk.Prompt("What?", rk.sample_image()), "three"]
    rows = p.generate(inputs, 2)
    assert [row.recipe.batch is None for row in rows] == [False, True, False]
    assert [row.token_ids for row in rows] == [p.generate(x, 2).token_ids for x in inputs]


def test_a_batch_that_runs_out_of_memory_part_way_is_halved(llama):
    whole = llama.generate(PROMPTS, 4, 1.0)
    with passes(fail_above=2) as seen:
        rows = llama.generate(PROMPTS, 4, 1.0)
    assert seen == [4, 4] + [2] * 8
    same_as_alone(rows, whole)


def test_a_row_stops_at_the_end_of_the_context():
    p = rk.Prober(tiny.gpt2())
    prompts = [(IDS * 7)[:61], (IDS * 7)[:58]]
    with pytest.warns(rk.RikuganWarning, match="Input 0: Generation stopped after 3 new tokens"):
        rows = p.generate(prompts, 4)
    assert [(len(row.token_ids), row.stop_reason) for row in rows] == [(64, "context"), (62, "max_tokens")]


def test_cancelling_keeps_what_every_row_has_written(llama, monkeypatch):
    cancel = threading.Event()

    def choosing(logits, sampling, position):
        if position == len(IDS) + 2:
            cancel.set()
        return choose(logits, sampling, position)

    monkeypatch.setattr("rikugan.engine.runs.choose", choosing)
    rows = llama.generate(PROMPTS, 9, cancel=cancel)
    assert {(len(row.token_ids) - row.prompt_length, row.stop_reason) for row in rows} == {(3, "cancelled")}


def test_errors_name_their_input(llama):
    with pytest.raises(rk.EditError, match=r"Input 2: .* would never fire at position 3"):
        llama.generate(PROMPTS, 2, edits=rk.Edit.skip(0, positions=[3]))
    with pytest.raises(rk.ArgumentError, match="4 inputs and 2 seeds"):
        llama.generate(PROMPTS, 2, seed=[1, 2])


def test_the_nucleus_is_that_of_a_sorted_vocabulary():
    logits = torch.randn(40, generator=torch.Generator().manual_seed(0)).round()  # with many ties
    probs, order = logits.double().softmax(-1).sort(descending=True, stable=True)
    for top_p in (0.01, 0.3, 0.7):
        inside = logits.index_fill(0, order[probs.cumsum(0) - probs >= top_p], -torch.inf)
        for position in range(50):
            expected = choose(inside, Sampling(1, 1.0), position)
            assert choose(logits, Sampling(1, 1.0, top_p=top_p), position) == expected
