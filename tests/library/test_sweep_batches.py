"""Many prompts in one sweep, against plain transformers with plain hooks; and what a function metric pays."""

import numpy as np
import pytest
import torch
from support import families, tiny
from support.tiny import close

import rikugan as rk
from rikugan.engine.sweep import sweeping
from rikugan.model.binding.binding import Binding

PROMPTS = [[45, 117, 63, 42, 88, 123, 211, 60], [9, 31, 77], [45, 7, 99, 42, 88, 140], [200, 3, 3, 150, 61, 62, 63]]
METRICS = [rk.LogitDiff(2, 4), rk.LogProb((7, 9)), rk.LogitDiff([3, 5], 8), rk.KL()]
pytestmark = pytest.mark.filterwarnings("ignore::rikugan.RikuganWarning")


def without_head(model, projection, ids, head):
    """Logits [pos, vocab], by a plain hook."""

    def zeroed(module, args):
        return args[0].unflatten(-1, (4, -1)).index_fill(-2, torch.tensor([head]), 0).flatten(-2)

    with torch.no_grad(), projection.register_forward_pre_hook(zeroed):
        return model(torch.tensor([ids])).logits[0]


def projection_of(model, layer):
    if hasattr(model, "transformer"):
        return model.transformer.h[layer].attn.c_proj
    return model.model.layers[layer].self_attn.o_proj


def calls_of(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(args) or real(*args, **kwargs))
    return calls


def test_prompts_of_any_lengths_share_one_baseline_and_one_pack(p, monkeypatch):
    passes, packs = calls_of(monkeypatch, Binding, "plain_forward"), calls_of(monkeypatch, sweeping.Pack, "run")
    found = p.causal.ablate("z").run(PROMPTS, rk.LogitDiff(2, 4))
    assert (len(passes), len(packs), found.metadata["engine"]) == (1, 1, "packed")
    for number, ids in enumerate(PROMPTS):
        for layer in range(3):
            logits = without_head(p.model, projection_of(p.model, layer), ids, 1)[-1]
            close(found["score"][number, layer, 1], logits[2] - logits[4])


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss", "qwen3_5_text"])
def test_a_batch_gives_what_each_prompt_gets_alone(name):
    p, mixing = rk.Prober(*families.build(name)), lambda x: x.mean(-1, keepdim=True).expand_as(x)
    variants = [
        rk.Edit.skip(1, [-1]),
        rk.Edit.fn("blocks.3.attn.hook_pattern", mixing, [-1]),
        rk.Edit.scale("blocks.0.hook_mlp_out", 2.0, [1]),
    ]
    standing = rk.Edit.scale("blocks.3.attn.hook_v", 0.5, [0])
    together = p.sweep(PROMPTS, variants, METRICS, edits=standing)
    alone = [p.sweep(ids, variants, metric, edits=standing) for ids, metric in zip(PROMPTS, METRICS, strict=True)]
    close(together["score"], torch.cat([each["score"] for each in alone]))


def test_pairs_and_references_are_batched_too(llama):
    pairs = [rk.Pair(ids, [*ids[:1], *ids[:0:-1]], (7, 9) if len(ids) == 3 else 7, 11) for ids in PROMPTS]
    for run in (
        llama.causal.patch("pattern").run,
        llama.causal.path("2.1.k").sweep,
        lambda x: llama.causal.path().sweep(x, metric=rk.KL()),
        lambda x: llama.causal.ablate(mode="mean").run(x, reference=PROMPTS),
    ):
        close(run(pairs)["score"], torch.cat([run(pair)["score"] for pair in pairs]))


def test_a_hook_of_the_users_never_sees_padding(llama):
    block = llama.model.model.layers[1]
    with block.register_forward_hook(lambda _, __, y: torch.cat([y[:, :-1], 2 * y[:, -1:]], 1)):
        found = llama.causal.ablate("z", layers=[0]).run(PROMPTS, rk.Logit(2))
        expected = [without_head(llama.model, projection_of(llama.model, 0), ids, 1)[-1, 2] for ids in PROMPTS]
    close(found["score"][:, 0, 1], torch.stack(expected))


def test_a_hook_that_changes_only_the_first_row_reaches_every_variant(llama):
    with llama.model.model.layers[1].register_forward_hook(lambda _, __, y: torch.cat([y[:1] + 1, y[1:]])):
        found = llama.causal.ablate("z", layers=[0]).run(PROMPTS[0], rk.Logit(2))
        expected = [without_head(llama.model, projection_of(llama.model, 0), PROMPTS[0], n)[-1, 2] for n in range(4)]
    close(found["score"][0, 0], torch.stack(expected))


def test_the_model_is_not_looked_over_for_each_cell(llama, monkeypatch):
    looks, counts = calls_of(monkeypatch, Binding, "latest"), []
    for neurons in ([0, 1], None):
        looks.clear()
        llama.causal.attribution_patch("mlp_post", neurons=neurons, confirm=2).run([5, 6, 7], [5, 8, 7], rk.Logit(2))
        counts.append(len(looks))
    assert counts[0] == counts[1]


def test_logits_that_a_function_keeps_are_of_the_model_as_it_was():
    p, kept = rk.Prober(tiny.llama()), []
    p.sweep(PROMPTS[0], [rk.Edit.skip(1)], lambda logits: kept.append(logits.detach().cpu()) or logits[-1, 3])
    expected = p.run(PROMPTS[0]).logits()
    tiny.randomized(p.model, seed=1)
    close(kept[0][:-1], expected[:-1])


def test_wide_models_multiply_as_plain_transformers_does():
    for model in (tiny.gpt2(n_embd=256, n_layer=2), tiny.llama(hidden_size=256, num_hidden_layers=2)):
        found = rk.Prober(model).causal.ablate("z", layers=[0]).run(PROMPTS[:2], rk.Logit(2))
        expected = [without_head(model, projection_of(model, 0), ids, 1)[-1, 2] for ids in PROMPTS[:2]]
        close(found["score"][:, 0, 1], torch.stack(expected), 1e-3)


def written_to(logits):
    row = logits[-1]
    row[3] = -9.0
    return logits[-1, 3] + logits.sum(0)[3] + logits[-1, 4]


def copied_and_then_written_to(logits):
    before, log_probs = logits.clone(), logits.log_softmax(-1)
    logits /= 2
    return before[-1, 5] - logits[-1, 5] + log_probs[-1, 3]


def written_to_under_a_view(logits):
    last = logits[-1]
    logits[:, 5] = 9.0
    return last.log_softmax(-1)[3]


def written_to_through_an_old_view(logits):
    last, first = logits[-1], logits[0]
    last -= first
    return logits[-1, 3]


LAST_ONLY = [
    lambda logits: logits[-1, 3] - logits[-1, 4],
    lambda logits: logits.log_softmax(-1)[-1, 3],
    lambda logits: torch.softmax(logits.float(), dim=1)[len(logits) - 1][[3, 4]].sum().item(),
    lambda logits: logits[..., -1, :].max() - logits[:, 3][-1],
]
OTHERS = [
    lambda logits: logits[2, 3],
    lambda logits: logits[-3:, 3].mean() + logits[[1, -1], [3, 4]].sum() + logits[::2][1, 0],
    lambda logits: torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(PROMPTS[0][1:], device=logits.device)),
    lambda logits: logits.softmax(0)[-1, 3] + torch.cat([logits, logits]).mean(),
    lambda logits: logits[int(logits[-1].argmax()) % 8, 3],
    lambda logits: float(np.asarray(logits.cpu())[4, 3]),
    written_to,
    copied_and_then_written_to,
    written_to_under_a_view,
    written_to_through_an_old_view,
]


@pytest.mark.parametrize("function", [*LAST_ONLY, *OTHERS])
def test_a_function_gets_what_a_plain_tensor_holds_and_pays_for_what_it_reads(llama, function, monkeypatch):
    unembedded = calls_of(monkeypatch, Binding, "head")
    found = llama.causal.ablate("z").run(PROMPTS[0], function)
    plain = (without_head(llama.model, projection_of(llama.model, n // 4), PROMPTS[0], n % 4) for n in range(12))
    close(found["score"].flatten(), torch.tensor([float(function(logits)) for logits in plain]))
    with torch.no_grad():
        unedited = llama.model(torch.tensor(PROMPTS[:1], device=tiny.DEVICE)).logits[0]
    close(found["baseline"], torch.tensor([float(function(unedited))]))
    if function in LAST_ONLY:
        assert [len(rows) for _, rows in unembedded] == [1, 12]
