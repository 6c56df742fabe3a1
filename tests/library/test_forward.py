"""`p.forward`: its numbers and gradients against plain hooks, and that it leaves the model as it was."""

import copy
import pickle

import pytest
import torch
from support import encoders, families, image_encoders, seq2seq, tiny
from support.tiny import close

import rikugan as rk
from rikugan.model.inputs.images import sample_image
from rikugan.model.inputs.prompts import encode
from rikugan.model.low_rank import LowRank
from rikugan.model.specs.encoders import ENCODERS

INPUTS = [[45, 117, 63, 42, 88, 123, 211], [60, 31, 99], [140, 77, 45, 63, 42]]
STREAM = "blocks.1.hook_resid_pre"
IMAGE_ENCODERS = {name.partition(",")[0]: name for name in reversed(image_encoders.MODELS)}.values()
QUICK = ("gpt2", "llama", "mixtral", "llava", "vit")
EVERY = (*families.ALL, *families.MIXED, *families.BLOCKS)


def seeded(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(len(shape))).to(tiny.DEVICE)


def by_hooks(p, given, push, change):
    """One input's logits from transformers (with no head, its last stream), with `push` added before block 1."""

    def pushed(module, args, kwargs):
        stream = args[0] if args else kwargs["hidden_states"]
        stream = stream + push.view(stream.shape[2:])
        return ((stream, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": stream})

    hooks = [p.binding.parts.blocks[1].whole.module.register_forward_pre_hook(pushed, with_kwargs=True)]
    for path, (down, up) in change.factors.items():
        hooks.append(p.model.get_submodule(path).register_forward_hook(lambda _, x, y, w=down @ up: y + x[0] @ w))
    last, run = [], getattr(p.model, "get_image_features", p.model) if not p.shape.traits.reads_text else p.model
    hooks.append(p.binding.parts.blocks[-1].whole.module.register_forward_hook(lambda _, x, y: last.append(y)))
    found = run(**{name: x.to(tiny.DEVICE) for name, x in given.items()})
    for hook in hooks:
        hook.remove()
    stream = last[0][0] if isinstance(last[0], tuple) else last[0]
    return stream[0] if p.shape.traits.output == "embedding" else found.logits[0]


def assert_same_gradients(p, inputs, plain_inputs, row=-1):
    push, change = torch.nn.Parameter(0.1 * seeded(p.shape.d_stream)), p.low_rank(2)
    for _, up in change.factors.values():
        up.data = 0.05 * seeded(*up.shape)
    trained = [push, *change.parameters()]
    last = f"blocks.{p.shape.n_layers - 1}.hook_resid_post"
    out = p.forward(inputs, rk.Edit.add(STREAM, push), last, weights=change)
    found = out[last][:, row] if p.shape.traits.output == "embedding" else out.logits
    found.log_softmax(-1)[:, 1].sum().backward()
    assert all(weight.grad is None for weight in p.model.parameters())
    expected = torch.stack([torch.atleast_2d(by_hooks(p, given, push, change))[row] for given in plain_inputs])
    close(found, expected, 5e-4)
    slopes = torch.autograd.grad(expected.log_softmax(-1)[:, 1].sum(), trained)
    for parameter, slope in zip(trained, slopes, strict=True):
        assert torch.dist(parameter.grad, slope) <= 2e-3 * slope.norm() + 1e-7
    assert slopes[0].any()


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.slow] * (x not in QUICK)) for x in EVERY])
def test_logits_and_gradients_equal_plain_hooks_on_every_family(name):
    p = rk.Prober(*families.build(name))
    inputs, plain = list(INPUTS), [{"input_ids": torch.tensor([ids])} for ids in INPUTS]
    if name == "vit":
        inputs = [rk.Prompt("", sample_image().rotate(angle)) for angle in (0, 90)]
        plain = [p.run(x).recipe.media.inputs for x in inputs]
    elif name in families.VISION:
        rec = p.run(prompt := rk.Prompt("what?", sample_image()))
        inputs, plain = [prompt], [{"input_ids": torch.tensor([rec.token_ids]), **rec.recipe.media.inputs}]
    if name == "deepseek_v4" or not any(block.o_proj or block.mlp_down for block in p.binding.parts.blocks):
        with pytest.raises(rk.ArgumentError, match="no projection"):
            p.low_rank(2)
        p.low_rank = lambda rank: LowRank({}, p.shape.fingerprint)
    assert_same_gradients(p, inputs, plain)


def each(names, quick):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name != quick)) for name in names]


@pytest.mark.parametrize("name", each([x.model_types[0] for x in ENCODERS if x.task == "fill-mask"], "bert"))
def test_an_encoder_is_read_at_its_mask(name):
    model, tokenizer = encoders.build(name, "fill-mask")
    texts = ["the [MASK] sat on the mat", "a [MASK] flew"]
    plain = [{"input_ids": torch.tensor([tokenizer.encode(text)])} for text in texts]
    assert_same_gradients(rk.Prober(model, tokenizer), texts, plain, 2)


@pytest.mark.parametrize("name", each(seq2seq.SETTINGS, "t5"))
def test_gradients_cross_from_the_decoder_into_the_encoder(name):
    p = rk.Prober(*seq2seq.build(name))
    ids = encode(p.binding, x := rk.Prompt("abc", decoder="de")).ids
    assert_same_gradients(p, [x], [seq2seq.inputs_of(ids, p.shape.source_length(ids))])


@pytest.mark.parametrize("name", each(IMAGE_ENCODERS, "clip"))
def test_gradients_pass_through_an_image_encoder(name):
    p = rk.Prober(*image_encoders.build(name))
    assert_same_gradients(p, [x := rk.Prompt("", sample_image())], [encode(p.binding, x).media.inputs])


def test_an_encoder_decoder_has_logits_only_at_the_decoders_tokens():
    p = rk.Prober(*seq2seq.build("t5"))
    rec = p.run(x := rk.Prompt("abc", decoder="de"))
    out = p.forward([x], positions=slice(None))
    assert out.position.tolist() == list(range(rec.source_length, rec.n_positions))
    close(out.logits, rec.logits("decoder"))


def test_sites_and_chosen_positions_are_those_of_solo_runs(p):
    edit, names = rk.Edit.scale("blocks.0.hook_mlp_out", 0.5, [-1]), [STREAM, "blocks.2.attn.hook_z"]
    with torch.no_grad():
        out = p.forward(INPUTS, edit, names, positions=slice(1, None))
    assert not out.logits.requires_grad
    for number, ids in enumerate(INPUTS):
        rec = p.run(ids, edit)
        close(out.logits[out.example == number], rec.logits()[1:])
        assert out.position[out.example == number].tolist() == list(range(1, len(ids)))
        for name in names:
            close(out[name][number][out.mask[number]], rec[name])
            assert not out[name][number, len(ids) :].any()


@pytest.mark.parametrize(
    ("site", "shape", "selection"),
    [
        ("blocks.1.attn.hook_z", (2, 1), {"heads": [0, 2]}),
        ("blocks.1.attn.hook_pattern", (), {"keys": [1]}),
        ("blocks.0.mlp.hook_post", (7, 48), {"positions": [2, 4], "neurons": [5, 6, 7]}),
    ],
)
def test_a_computed_value_has_the_slope_of_a_real_step(llama, site, shape, selection):
    raw, direction = torch.nn.Parameter(seeded(1).new_zeros(shape)), seeded(*shape, 1)[..., 0]

    def score(value):
        return llama.forward(INPUTS[0], rk.Edit.scale(site, 2 * value.sigmoid(), **selection)).logits[0, 3]

    score(raw).backward()
    with torch.no_grad():
        expected = float(score(0.01 * direction) - score(-0.01 * direction)) / 0.02
    assert abs(expected) > 1e-3
    assert float((raw.grad * direction).sum()) == pytest.approx(expected, rel=0.03, abs=2e-4)


def test_training_shows_in_the_edit_and_changes_no_recording_or_weight(llama):
    before, frozen = copy.deepcopy(llama.model.state_dict()), llama.model.lm_head.weight.requires_grad_(False)
    push, change = torch.nn.Parameter(torch.zeros(llama.shape.d_model)), llama.low_rank(1, [2])
    edit = rk.Edit.add(STREAM, push)
    first, fingerprint = llama.run(INPUTS[0], edit), llama.shape.fingerprint
    again = llama.rerun(first, [edit])
    optimizer = torch.optim.Adam([push, *change.parameters()], lr=0.1)
    for _ in range(25):
        optimizer.zero_grad()
        loss = -llama.forward(INPUTS, edit, weights=change).logits.log_softmax(-1)[:, 9].mean()
        loss.backward()
        optimizer.step()
    assert float(loss.detach()) < -float(first.logits(-1).log_softmax(-1)[9]) - 2
    close(llama.run(INPUTS[0], edit).logits(-1), llama.forward(INPUTS[0], edit).logits[0])
    assert pickle.loads(pickle.dumps(edit)) == rk.Edit.add(STREAM, push.detach())
    assert not any(rec.recipe.edits[0].tensors["value"].any() for rec in (first, again))
    assert all(torch.equal(x, before[name]) for name, x in llama.model.state_dict().items())
    assert [x is frozen for x in llama.model.parameters()] == [not x.requires_grad for x in llama.model.parameters()]
    assert (llama.shape.fingerprint, llama.binding.hooked) == (fingerprint, False)


def test_mistakes_are_named(llama):
    other = rk.Prober(tiny.llama(seed=1)).low_rank()
    for mistake, error, message in (
        (lambda: llama.forward(INPUTS, weights=other), rk.OtherModelError, "another model"),
        (lambda: llama.forward(INPUTS, sites="attn.hook_pattern"), rk.SiteError, "pair of tokens"),
        (lambda: llama.forward(INPUTS)[STREAM], rk.SiteError, "Name it in sites="),
        (lambda: llama.forward(INPUTS, rk.Edit.zero(STREAM, [4])), rk.EditError, "Input 1: .*never fire"),
        (lambda: llama.low_rank(matrices="Out"), rk.ArgumentError, "no matrix 'Out'"),
        (lambda: llama.low_rank(rank=500), rk.ArgumentError, "is only"),
    ):
        with pytest.raises(error, match=message):
            mistake()
