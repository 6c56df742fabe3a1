"""Edits of attention, and reading it, cost the heads and rows that they touch. Plain transformers is the reference."""

from dataclasses import replace

import pytest
import torch
from support import families, tiny
from support.tiny import close
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import rikugan as rk

SCORES, PATTERN, Z = (f"blocks.1.attn.hook_{kind}" for kind in ("attn_scores", "pattern", "z"))
IDS = [3 + n * n % 97 for n in range(23)]


class AtSoftmax(TorchFunctionMode):
    """Edits the whole scores and pattern of one layer, in a model with eager attention."""

    def __init__(self, layer, scores=None, pattern=None):
        self.layer, self.changes, self.calls = layer, (scores, pattern), -1

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls += func is torch.nn.functional.softmax
        if func is not torch.nn.functional.softmax or self.calls != self.layer:
            return func(*args, **kwargs or {})
        hidden = args[0] < -1e30

        def edited(x, change, masked):
            x = x.masked_fill(hidden, masked)
            if change is not None:
                change(x[0])
            return x.masked_fill(hidden, masked)

        self.scores = edited(args[0], self.changes[0], -torch.inf)
        self.pattern = edited(self.scores.softmax(-1), self.changes[1], 0)
        return self.pattern


class Largest(TorchDispatchMode):
    """The cells of the largest tensor that any operation made."""

    cells = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.cells = max([self.cells, *(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))])
        return result


@pytest.fixture
def in_pieces(monkeypatch):
    monkeypatch.setattr("rikugan.core.memory.CELLS_ON_A_CPU", 300)


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2"])
def test_overlapping_edits_in_pieces_equal_edits_of_the_whole(name, in_pieces, tmp_path):
    model, shapes = families.build(name, "eager")[0], []
    p, value = rk.Prober(model), torch.rand(2, 3, 1, generator=torch.Generator().manual_seed(0))

    def running_sum(x):
        shapes.append(tuple(x.shape))
        return x.cumsum(1)

    edits = [
        rk.Edit.add(PATTERN, value, [20, 2, 11], heads=[3, 0]),
        rk.Edit.set(SCORES, -torch.inf, slice(6, None), keys=[5, 3], heads=[1, 2]),
        rk.Edit.scale(SCORES, 0.5, slice(15, None)),
        rk.Edit.fn(PATTERN, running_sum, [12, 11, 9, 21], heads=[3, 1], keys=slice(8, None)),
        rk.Edit.scale(PATTERN, 2, [9], heads=[1]),
    ]

    def on_scores(x):
        x[1:3, 6:, [3, 5]] = -torch.inf
        x[:, 15:] *= 0.5

    def on_pattern(x):
        seen = x > 0
        x[torch.tensor([[3], [0]]), [20, 2, 11]] += value
        x *= seen | (x > 0) & seen.any(0)
        at = torch.tensor([[3], [1]]), [12, 11, 9, 21], slice(8, None)
        x[at] = x[at].cumsum(1)
        x[1, 9] *= 2

    with AtSoftmax(1, on_scores, on_pattern) as plain:
        logits = model(torch.tensor([IDS])).logits[0]
    rec, base = p.run(IDS, edits), p.run(IDS)
    assert shapes == [(2, 4, 15)]
    close(rec.logits(), logits.detach())
    for head, rows in ((0, [0, 1, *range(3, 11), 12, 13, 14]), (2, range(6))):
        assert torch.equal(rec[Z][rows, head], base[Z][rows, head])
    assert rec.nbytes - base.nbytes < 600

    rec.save(tmp_path / "a.rikugan")
    for each in (rec, rk.Recording.load(tmp_path / "a.rikugan"), p.run(IDS, edits, lean=True)):
        close(each[SCORES], plain.scores[0].detach())
        close(each[PATTERN], plain.pattern[0].detach())
        close(each.read(PATTERN, [21, 2, 9], heads=[3, 1]), plain.pattern[0, [3, 1]][:, [21, 2, 9]].detach())
    close(rec.frame(0).read(PATTERN, slice(9, 13)), p.run(IDS, edits, sites="hook_resid_post")[PATTERN][:, 9:13])

    slopes = p.grad(IDS, rk.Logit(3), [SCORES, PATTERN, "blocks.0.hook_resid_pre"], edits=edits)
    at_scores, at_pattern = torch.autograd.grad(logits[-1, 3], [plain.scores, plain.pattern])
    close(slopes[SCORES], at_scores[0])
    close(slopes[PATTERN], at_pattern[0])


def test_a_branch_and_its_file_read_each_position_with_its_own_edits(llama, in_pieces, tmp_path):
    first = [rk.Edit.fn(PATTERN, torch.sqrt, heads=[2]), rk.Edit.set(SCORES, -torch.inf, slice(2, None), keys=[1])]
    later = rk.Edit.scale(PATTERN, 3, slice(12, None), keys=[0, 4])
    branch = llama.branch(llama.generate(IDS[:9], 6, edits=first), at=11, edits=[later], max_tokens=5)
    branch.save(tmp_path / "a.rikugan")
    expected = llama.run(branch.token_ids[:-1], [*first, later])[PATTERN]
    close(rk.Recording.load(tmp_path / "a.rikugan").read(PATTERN, [14, 0, 10, 12]), expected[:, [14, 0, 10, 12]])


@pytest.mark.parametrize("site", [SCORES, PATTERN])
def test_a_file_that_stores_an_edited_square_whole_still_opens(llama, site, tmp_path):
    rec = llama.run(IDS, [rk.Edit.scale(site, 0.5, [4, 7], heads=[1])])
    (segment,), expected = rec.segments, rec[PATTERN]
    rec.segments = (replace(segment, columns={**segment.columns, rec.shape.site(site): rec[site]}, rewrites=()),)
    rec.save(tmp_path / "a.rikugan")
    close(rk.Recording.load(tmp_path / "a.rikugan").read(PATTERN, [7, 2], heads=[1]), expected[1:2, [7, 2]])


def test_only_what_is_read_or_given_to_a_function_must_fit(monkeypatch):
    p = rk.Prober(tiny.llama(max_position_embeddings=512, num_hidden_layers=2))
    ids = (IDS * 23)[:512]
    monkeypatch.setenv("RIKUGAN_MEMORY_MB", "6")
    with Largest() as largest:
        rec = p.run(ids, [rk.Edit.set(SCORES, -torch.inf, slice(1, None), keys=[0])])
        assert not rec.read(PATTERN, [1, 511])[..., 0].any()
    assert largest.cells < 512 * 512
    with pytest.raises(rk.MemoryBudgetError, match="heads="):
        rec[PATTERN]
    with pytest.raises(rk.MemoryBudgetError, match="Select fewer heads"):
        p.run(ids, [rk.Edit.fn(PATTERN, torch.sqrt)])


@pytest.mark.filterwarnings("ignore::rikugan.RikuganWarning")
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_maps_in_pieces_equal_the_whole_and_need_no_square(name, monkeypatch):
    p, ids, metric = rk.Prober(*families.build(name)), (IDS * 3)[:60], rk.LogitDiff((5, 6, 7), (5, 8, 9))
    runs = {
        "rollout": lambda **options: p.attention.rollout(**options).run(ids),
        "relevance": lambda **options: p.attention.relevance(**options).run(ids, metric),
        "attribution": lambda **options: p.attention.attribution([2], 1, **options).run(ids, metric),
        "grad_cam": lambda: p.attention.grad_cam([1, 3]).run(ids, metric),
        "profile": lambda: p.attention.profile().run(ids),
        "head_scores": lambda: p.attention.head_scores().run(ids),
    }
    whole = {method: run().tensors for method, run in runs.items()}
    monkeypatch.setattr("rikugan.core.memory.CELLS_ON_A_CPU", 3000)
    monkeypatch.setattr("rikugan.methods.attention.chain.LONGEST_MATRIX", 59)
    for method, run in runs.items():
        if (matrix := whole[method].pop("matrix", None)) is not None:
            close(run(full=True)["matrix"], matrix)
        close(run().tensors, whole[method])
