"""With 32 heads and 5,000 tokens one pattern takes 3.2 GB. Editing one cell of it, or of the stream, fits in 600 MB."""

import pytest
import torch
import transformers
from support import tiny
from support.tiny import close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import rikugan as rk

LENGTH, CHANGED, HEAD = 5000, 4997, 21
STREAM, SCORES, PATTERN = "blocks.0.hook_resid_pre", "blocks.0.attn.hook_attn_scores", "blocks.0.attn.hook_pattern"
BASE = [3 + position**2 % 197 for position in range(LENGTH - 4)] + [250, 251, 252, 253]
SOURCE = [*BASE[:CHANGED], 260, 252, 261]
METRIC = rk.LogitDiff(7, 9)


class Largest(TorchDispatchMode):
    """The bytes of the largest tensor that any operation made."""

    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        made = (x.untyped_storage().nbytes() for x in tree_leaves(result) if isinstance(x, torch.Tensor))
        self.size = max([self.size, *made])
        return result


class Plain:
    """transformers alone: the last tokens after a cache, with eager attention, whose last row is changed by hand."""

    def __init__(self, model):
        self.model, self.cache = model, transformers.DynamicCache(config=model.config)
        model(torch.tensor([BASE[:CHANGED]]), cache=self.cache)

    def run(self, ids, row=None, mask=None):
        """The metric, and the last query's pattern. `row` takes the place of HEAD's."""
        attention = self.model.model.layers[0].self_attn

        def mix(_, args):
            z = args[0].clone().unflatten(-1, (32, -1))
            if row is not None:
                z[0, -1, HEAD] = row @ self.cache.layers[0].values[0, HEAD // 8]
            return z.flatten(2)

        self.model.set_attn_implementation("eager")
        with attention.o_proj.register_forward_pre_hook(mix):
            given = {"cache": self.cache, "attention_mask": mask, "output_attentions": True}
            output = self.model(torch.tensor([ids[CHANGED:]]), **given)
        self.model.set_attn_implementation("sdpa")
        self.cache.crop(CHANGED - LENGTH)
        return output.logits[0, -1, 7] - output.logits[0, -1, 9], output.attentions[0][0, HEAD, -1]


@pytest.mark.filterwarnings("ignore::rikugan.RikuganWarning")
@torch.no_grad()
@pytest.mark.slow
def test_one_cell_is_patched_and_one_edge_knocked_out_in_600_mb(monkeypatch):
    sizes = {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 8, "max_position_embeddings": LENGTH}
    model = tiny.llama(num_hidden_layers=1, **sizes).cpu()
    model.model.layers[0].self_attn.q_proj.weight *= 4  # so that one key of thousands can matter
    plain = Plain(model)
    (base, row), (_, source_row) = plain.run(BASE), plain.run(SOURCE)
    key = int(row.argmax())
    mask = torch.zeros(1, 32, 3, LENGTH).masked_fill(torch.ones(3, LENGTH).triu(CHANGED + 1) > 0, -torch.inf)
    mask[0, HEAD, -1, key] = -torch.inf
    knocked_out, by_row = plain.run(BASE, mask=mask)[0], plain.run(BASE, source_row)[0]
    by_cell = plain.run(BASE, row.index_fill(0, torch.tensor(key), 0.75))[0]
    by_stream = plain.run([*BASE[:-1], SOURCE[-1]])[0]  # before block 0, a position's stream is its token's
    assert min(abs(score - base) for score in (knocked_out, by_row, by_cell, by_stream)) > 2e-3

    monkeypatch.setenv("RIKUGAN_MEMORY_MB", "600")
    p = rk.Prober(model)
    with Largest() as largest:
        rec = p.run(BASE, rk.Edit.set(SCORES, -torch.inf, [-1], heads=[HEAD], keys=[key]))
        stream = rk.Edit.set(STREAM, model.model.embed_tokens.weight[SOURCE[-1]], [-1])
        cell = rk.Edit.set(PATTERN, 0.75, [-1], heads=[HEAD], keys=[key])
        runs = [rec, p.rerun(rec, [stream]), p.rerun(rec, [cell])]
        for expected, run in zip((knocked_out, by_stream, by_cell), runs, strict=True):
            close(run.logits(-1)[7] - run.logits(-1)[9], expected)
        assert [run.read(PATTERN, [-1], heads=[HEAD])[0, 0, key] for run in runs[::2]] == [0, 0.75]
        for expected, found in (
            (knocked_out, p.causal.knockout([key], [-1], heads=[HEAD]).run(BASE, METRIC)),
            (by_stream, p.causal.patch("resid_pre", positions=[-1]).run(BASE, SOURCE, METRIC)),
            (by_row, p.causal.patch("pattern", positions=[-1], heads=[HEAD]).run(BASE, SOURCE, METRIC)),
        ):
            close(found["score"].flatten(), expected[None])
    assert largest.size < LENGTH**2
    with pytest.raises(rk.MemoryBudgetError, match="heads="):
        rec[PATTERN]
