"""Attention is edited and read on the model's device, and the host waits for it only a few times."""

import pytest
import torch
from support import families, tiny
from support.tiny import IDS, close

import rikugan as rk
from rikugan.model.inputs.images import sample_image

pytestmark = pytest.mark.filterwarnings("ignore::rikugan.RikuganWarning")
METHODS = ["profile", "head_scores", "rollout", "relevance", "grad_cam", "attribution", "direct_logits"]
LONG = [3 + n * n % 97 for n in range(48)]


def configured(p, method):
    return getattr(p.attention, method)(**{"attribution": {"steps": 2}}.get(method, {}))


def edits_of(layers):
    return [
        edit
        for n in layers
        for edit in (
            rk.Edit.set(f"blocks.{n}.attn.hook_attn_scores", -torch.inf, slice(4, None), heads=[0, 3], keys=[0, 2]),
            rk.Edit.scale(f"blocks.{n}.attn.hook_pattern", 0.5, heads=[1]),
            rk.Edit.add(f"blocks.{n}.mlp.hook_post", torch.ones(2), neurons=[7, 2]),
        )
    ]


def test_edits_and_their_gradients_are_the_same_in_every_placement(place):
    p, plain = rk.Prober(place(tiny.llama())), rk.Prober(tiny.llama().cpu())
    recorded, total, site = plain.run(IDS)["blocks.2.hook_resid_pre"][0], torch.zeros(()), "blocks.1.attn.hook_pattern"
    edits = [
        *edits_of(range(3)),
        rk.Edit.fn("blocks.2.hook_resid_pre", lambda x: x + recorded),
        rk.Edit.fn(site, lambda x: x * total.add_(x.detach().numel()).sign(), heads=[2]),
    ]
    found, expected = (each.generate(IDS, 3, edits=edits) for each in (p, plain))
    close(found[site], expected[site])
    close(found.logits(), expected.logits())
    close(*(each.grad(IDS, rk.Logit(3), site, edits=edits)[site] for each in (p, plain)))


def test_a_function_that_writes_to_a_tensor_on_the_host_writes_to_that_one(device):
    p, total = rk.Prober(tiny.llama().to(device)), torch.zeros(32)
    rec = p.run(IDS, [rk.Edit.fn("blocks.1.hook_resid_pre", lambda x: x + 0 * total.add_(x.sum(0)))])
    close(total, rec["blocks.1.hook_resid_pre"].sum(0))


def test_edits_add_no_sync_and_no_copy_to_a_generated_token(device, counting):
    p = rk.Prober(tiny.llama().to(device))

    def per_token(edits):
        counts = []
        for n_tokens in (2, 2, 5):  # the first leaves its index tensors on the device
            with counting() as n:
                p.generate(IDS, n_tokens, edits=edits)
            counts.append((n.syncs, n.h2d_copies, n.d2h_copies))
        return [more - fewer for fewer, more in zip(*counts[1:], strict=True)]

    assert per_token(edits_of(range(3))) == per_token([])


@pytest.mark.parametrize("method", METHODS)
def test_a_method_computes_on_the_device_and_copies_little_more_than_its_result(method, device, counting):
    syncs = []
    for n_layers in (2, 4):
        p = rk.Prober(tiny.llama(num_hidden_layers=n_layers).to(device))
        reading = configured(p, method)
        with counting(cpu=True) as n:
            found = reading.run(LONG, progress=False)
        syncs.append(n.syncs)
    assert n.cpu_flops < 0.001 * n.device_flops, n.where["cpu_flops"]
    assert n.d2h_bytes < sum(x.nbytes for x in found.tensors.values()) + 8000, n.where["d2h_bytes"]
    passes = 2 if method == "attribution" else 0  # it has a pass for each layer
    assert syncs[1] - syncs[0] <= 3 * passes, n.where["syncs"]


def test_dtd_computes_on_the_device(device, counting):
    model, processor = families.build("vit")
    expected = rk.Prober(model.cpu(), processor).attention.dtd().run(sample_image())
    reading = rk.Prober(model.to(device), processor).attention.dtd()
    with counting(cpu=True) as n:
        found = reading.run(sample_image())
    close(found.tensors, expected.tensors)
    assert n.cpu_flops < 0.001 * n.device_flops, n.where["cpu_flops"]


def test_pieces_are_halved_when_the_device_runs_out_of_memory(device, rules):
    ids, model = LONG * 4, tiny.llama(max_position_embeddings=256, num_hidden_layers=1)
    p, plenty, site = rk.Prober(model.to(device)), rules.memory, "blocks.0.attn.hook_attn_scores"
    edit = rk.Edit.scale(site, 0.5)
    expected = p.run(ids, edit).logits(-1), p.attention.profile().run(ids).tensors

    def crowd(x=None, *_):
        """Once the model's own kernel has run, less is left than one whole pattern takes."""
        rules.memory = torch.accelerator.memory_allocated(device) + 4 * 4 * len(ids) ** 2 - 1
        return x if isinstance(x, torch.Tensor) else None

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rikugan.model.squares.rows_at_once", lambda *_: len(ids))  # a plan that is too hopeful
        close(p.run(ids, [edit, rk.Edit.fn(site, crowd, [0])]).logits(-1), expected[0])
        rules.memory = plenty
        with model.lm_head.register_forward_hook(crowd):
            close(p.attention.profile().run(ids).tensors, expected[1])
