"""Gradients of many prompts at once, against plain hooks on each prompt alone."""

import pytest
import torch
from support import tiny

import rikugan as rk
from rikugan.model.binding.binding import Binding

PROMPTS = [tiny.IDS, tiny.IDS[:4], tiny.IDS[::-1], tiny.IDS[2:8]]
ANSWERS = [(40,), (41, 7), (42,), (43, 8, 9)]
MLP, PATTERN = "blocks.1.hook_mlp_out", "blocks.1.attn.hook_pattern"


def by_hand(p, ids, answer):
    """log p(answer), and its gradient at layer 1's MLP, whose output at the prompt's last token is doubled."""
    seen = []

    def doubled(module, args, output):
        seen.append(output * (1 + (torch.arange(output.shape[1], device=output.device) == len(ids) - 1))[:, None])
        return seen[0]

    with p.binding.parts.blocks[1].mlp.module.register_forward_hook(doubled):
        logits = p.model(torch.tensor([[*ids, *answer[:-1]]], device=tiny.DEVICE)).logits[0, len(ids) - 1 :]
    score = logits.log_softmax(-1)[range(len(answer)), answer].sum()
    return score.detach(), torch.autograd.grad(score, seen)[0][0, : len(ids)]


def test_a_list_is_one_pass_and_each_input_gets_its_own_gradient(p, monkeypatch):
    real, fed = Binding.plain_forward, []
    monkeypatch.setattr(Binding, "plain_forward", lambda self, feed: fed.append(len(feed.ids)) or real(self, feed))
    metrics, edit = [*map(rk.LogProb, ANSWERS)], rk.Edit.scale(MLP, 2.0, -1)
    found = p.grad(PROMPTS, metrics, [MLP, PATTERN], edits=edit)
    assert fed == [4]
    collected = p.collect(PROMPTS, [MLP, PATTERN])
    assert all(found[name].shape == tensor.shape for name, tensor in collected.tensors.items())
    for number, (ids, answer) in enumerate(zip(PROMPTS, ANSWERS, strict=True)):
        own, alone = found["example"] == number, p.grad(ids, metrics[number], [MLP, PATTERN], edits=edit)
        tiny.close((found["score"][number], found[MLP][own]), by_hand(p, ids, answer))
        tiny.close((alone["score"], alone[MLP]), by_hand(p, ids, answer))
        tiny.close(found[PATTERN][:, own], torch.nn.functional.pad(alone[PATTERN], (0, len(tiny.IDS) - len(ids))))


def test_a_function_sees_no_padding_and_a_mistake_names_its_input(llama):
    found = llama.grad(PROMPTS, lambda logits: logits[:, 7].mean(), MLP)
    plain = [llama.model(torch.tensor([ids], device=tiny.DEVICE)).logits[0, :, 7].mean() for ids in PROMPTS]
    tiny.close(found["score"], torch.stack(plain).detach())
    with pytest.raises(rk.ArgumentError, match="4 inputs and 2 metrics"):
        llama.grad(PROMPTS, [rk.Logit(3), rk.Logit(4)], MLP)
    with pytest.raises(rk.RikuganError, match="Input 1: "):
        llama.grad(PROMPTS, rk.Logit(3), MLP, edits=rk.Edit.zero(MLP, 5))


def test_a_function_may_write_into_its_logits(llama):
    def without_five(logits):
        logits[:, 5] = -1e9
        return logits[-1].log_softmax(-1)[3]

    plain = [without_five(llama.model(torch.tensor([ids], device=tiny.DEVICE)).logits[0]) for ids in PROMPTS]
    tiny.close(llama.grad(PROMPTS, without_five, MLP)["score"], torch.stack(plain).detach())


def test_a_users_hook_sees_one_row_and_no_padding(llama):
    def at_the_end(module, args, output):
        output[0, -1] *= 3

    with llama.model.model.layers[0].mlp.register_forward_hook(at_the_end):
        plain = [llama.model(torch.tensor([ids], device=tiny.DEVICE)).logits[0, -1, 3] for ids in PROMPTS]
        tiny.close(llama.grad(PROMPTS, rk.Logit(3), MLP)["score"], torch.stack(plain).detach())


@pytest.mark.filterwarnings("ignore::rikugan.RikuganWarning")
def test_attribution_patching_takes_all_pairs_in_one_backward_pass(llama, monkeypatch):
    others = [[*ids[:2], 9, *ids[3:]] for ids in PROMPTS]
    real, passes = torch.autograd.grad, []
    monkeypatch.setattr(torch.autograd, "grad", lambda *given, **named: passes.append(1) or real(*given, **named))
    method = llama.causal.attribution_patch(
        "mlp_post", ["neuron", "position"], [1], neurons=[30, 2], align="end", confirm=0
    )
    found = method.run(PROMPTS, others, rk.Logit(3))["effect"][:, 0]
    assert len(passes) == 1
    for effect, ids, other in zip(found, PROMPTS, others, strict=True):
        seen = []
        with llama.model.model.layers[1].mlp.down_proj.register_forward_pre_hook(lambda _, x, s=seen: s.append(x[0])):
            scores = [llama.model(torch.tensor([x], device=tiny.DEVICE)).logits[0, -1, 3] for x in (ids, other)]
        expected = ((seen[1] - seen[0]) * real(scores[0], seen[0])[0])[0, :, [30, 2]].T.detach()
        tiny.close(effect[~effect.isnan()].reshape(2, -1), expected)
