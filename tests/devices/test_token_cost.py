"""What a generated token costs on a device: waits and copies, whatever the number of layers."""

import pytest
import torch
from support import families, tiny
from support.tiny import IDS

import rikugan as rk
from rikugan.engine.passes import keeping
from rikugan.engine.passes.copying import to_host

LAYERS = 6


@pytest.fixture(scope="module")
def p(device):
    return rk.Prober(tiny.llama(num_hidden_layers=LAYERS).to(device), tiny.tokenizer())


def per_token(counting, generate, n_tokens=2):
    """Syncs and copies to the host: a longer generation's, less a shorter one's."""
    generate(2)
    with counting() as short:
        generate(2)
    with counting() as long:
        generate(2 + n_tokens)
    where = {name: long.where[name] - short.where[name] for name in ("syncs", "d2h_copies")}
    return (long.syncs - short.syncs) / n_tokens, (long.d2h_copies - short.d2h_copies) / n_tokens, where


def in_every_layer(edit, kind, *args, **options):
    return [edit(f"blocks.{layer}.{kind}", *args, **options) for layer in range(LAYERS)]


CASES = {
    "full": {"lean": False},
    "lean": {"lean": True},
    "sampled": {"temperature": 1.0, "top_k": 20, "top_p": 0.9},
    "steered": {"edits": in_every_layer(rk.Edit.add, "hook_resid_post", torch.linspace(0, 1, 32))},
    "heads": {"edits": in_every_layer(rk.Edit.scale, "attn.hook_z", 0.5, heads=[0, 1, 3])},
    "pattern": {"edits": in_every_layer(rk.Edit.zero, "attn.hook_pattern", heads=[0, 2], keys=[0, 1, 4])},
}


@pytest.mark.parametrize("mps", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_a_token_waits_once_for_one_copy(p, counting, rules, case, mps):
    rules.mps = mps
    syncs, copies, where = per_token(counting, lambda n: p.generate(IDS, n, stop_at_eos=False, **CASES[case]))
    assert (syncs, copies) == (1, 1), where


@pytest.mark.parametrize(("name", "expected"), [("gemma2", 1), ("gpt2", 3)])
def test_so_it_does_in_bfloat16_and_past_a_window(counting, device, name, expected):
    """GPT-2 itself waits twice, to look for its padding token."""
    p = rk.Prober(families.build(name)[0].bfloat16().to(device))
    syncs, copies, where = per_token(counting, lambda n: p.generate(IDS, n))
    assert (syncs, copies) == (expected, 1), where


def test_the_live_lens_adds_little(p, counting, monkeypatch):
    monkeypatch.setattr("rikugan.methods.lenses.live._LONGEST_WAIT", 1e6)
    lens = p.lens.logit()
    syncs, copies, where = per_token(counting, lambda n: list(lens.stream(IDS, n, stop_at_eos=False)), 12)
    assert syncs <= 1.5, where
    assert copies <= 1.5, where


def test_a_batch_makes_one_copy_for_all_its_rows(p, counting):
    syncs, copies, where = per_token(counting, lambda n: p.generate([IDS, IDS[:3], IDS[:5]], n, stop_at_eos=False))
    assert syncs <= 6, where
    assert copies == 1, where


def test_what_reaches_the_host_is_what_a_cpu_records(place):
    p, reference = rk.Prober(place(tiny.llama())), rk.Prober(tiny.llama().cpu())
    for row, x in zip(p.generate([IDS, IDS[:4]], 3), [IDS, IDS[:4]], strict=True):
        alone = reference.generate(x, 3)
        assert row.token_ids == alone.token_ids
        assert row.nbytes < 1.01 * alone.nbytes  # each device has a mask of its own
        assert not any(column.is_pinned() for segment in row.segments for column in segment.columns.values())
        tiny.same_everywhere(row, alone, 1e-3)


def test_a_long_prompt_is_copied_as_it_goes(p, simulation, device, monkeypatch):
    monkeypatch.setattr(keeping, "WAITING_BYTES", 20_000)

    def peak(**options):
        torch.accelerator.reset_peak_memory_stats(device.index)
        rec = p.run(IDS * 6, **options)
        return torch.accelerator.max_memory_allocated(device.index), rec

    (least, _), (most, rec) = peak(sites="blocks.0.hook_resid_pre"), peak()
    assert most - least < 4 * 20_000 < rec.nbytes / 5
    tiny.same_everywhere(rec, rk.Prober(tiny.llama(num_hidden_layers=LAYERS).cpu()).run(IDS * 6), 1e-3)


def test_tensors_of_any_kind_share_a_copy(device, counting):
    whole = torch.arange(24.0).view(4, 6)
    given = [whole.bfloat16()[:3, :1], whole.T, whole[1, 1], whole[:0], whole.long(), whole[:, 0] > 5]
    moved = [each.to(device) for each in given]
    with counting() as n:
        found = to_host([*moved, whole])
    assert (n.syncs, n.d2h_copies) == (1, 1)
    for copied, expected in zip(found, [*given, whole], strict=True):
        torch.testing.assert_close(copied, expected)


def test_a_row_and_its_rerun_agree_where_products_round_by_their_shape(device, rules):
    rules.rounding = True
    p = rk.Prober(tiny.llama(hidden_size=256, intermediate_size=256, num_hidden_layers=2).half().to(device))
    row = p.generate([IDS[:5], IDS, IDS[2:]], 4, sites="*")[0]
    assert not torch.equal(row["blocks.1.hook_resid_post"], p.generate(IDS[:5], 4)["blocks.1.hook_resid_post"])
    for position in (0, 6):
        tiny.same_everywhere(p.rerun(row, rk.Edit.scale("blocks.0.hook_resid_pre", 1.0, positions=[position])), row, 0)
