"""Dropping an encoder-decoder's blocks, against plain hooks that pass the stream round them."""

from contextlib import ExitStack

import pytest
import torch
import transformers as hf
from support import seq2seq
from support.tiny import close

import rikugan as rk

OTHERS = [pytest.param(name, marks=pytest.mark.slow) for name in ("umt5", "marian", "mbart", "m2m_100")]


def without(model, rec, encoder=(), decoder=()):
    """The decoder's logits. A block that is left out still runs, so T5's first one gives its position bias."""

    def around(module, args, kwargs, output):
        stream = args[0] if args else kwargs["hidden_states"]
        return (stream, *output[1:]) if isinstance(output, tuple) else stream

    with ExitStack() as hooks, torch.no_grad():
        for stack, dropped in ((model.get_encoder(), encoder), (model.get_decoder(), decoder)):
            for number in dropped:
                block = (stack.block if hasattr(stack, "block") else stack.layers)[number]
                hooks.enter_context(block.register_forward_hook(around, with_kwargs=True))
        return model(**seq2seq.inputs_of(rec.token_ids, rec.source_length)).logits[0].cpu()


@pytest.fixture(scope="module")
def t5():
    return rk.Prober(*seq2seq.build("t5"))


@pytest.mark.parametrize("name", ["t5", "bart", *OTHERS])
def test_an_export_without_each_stacks_first_block_computes_what_skipping_them_does(name, tmp_path):
    model, tokenizer = seq2seq.build(name)
    if name == "marian":  # it never saves its sinusoidal positions, which are random here
        model.save_pretrained(tmp_path / "whole")
        model = type(model).from_pretrained(tmp_path / "whole").to(model.device)
    p = rk.Prober(model, tokenizer)
    rec = p.run(rk.Prompt("a bad cab dabbed", decoder="a bee"))
    small = hf.AutoModelForSeq2SeqLM.from_pretrained(p.prune.export([0, 3, 4], tmp_path / "small")).to(p.model.device)
    close(without(small, rec), without(p.model, rec, [0], [0]))
    assert small.num_parameters() < p.model.num_parameters()


@pytest.mark.parametrize("given", [True, False])
def test_damage_is_of_the_documents_output_or_else_of_the_models_own(t5, given):
    rec = t5.run(rk.Prompt("a bad cab dabbed", decoder="a bee")) if given else t5.generate("a bad cab dabbed", 32)
    corpus = [list(rec.token_ids)] if given else ["a bad cab dabbed"]
    whole = without(t5.model, rec)[:-1].log_softmax(-1)
    cuts = [([0], []), ([1], []), ([2], []), ([], [0]), ([], [0]), ([], [1]), ([], [1])]
    expected = [(whole.exp() * (whole - without(t5.model, rec, *x)[:-1].log_softmax(-1))).sum(-1).mean() for x in cuts]
    close(t5.prune.damage(corpus)["score"], torch.stack(expected))
    found = t5.prune.evaluate([5, 6], corpus, quick=not given).metadata
    assert found["kl"] == pytest.approx(float(expected[5]), rel=1e-3)


def test_block_influence_is_of_whole_blocks_at_their_own_tokens(t5):
    rec = t5.run(rk.Prompt("a bad cab dabbed", decoder="a bee"))
    with torch.no_grad():
        plain = t5.model(**seq2seq.inputs_of(rec.token_ids, rec.source_length), output_hidden_states=True)
    streams = (plain.encoder_hidden_states, plain.decoder_hidden_states, plain.decoder_hidden_states)
    expected = torch.stack([1 - torch.cosine_similarity(x[0], x[1], -1).mean() for x in streams]).cpu()
    close(t5.prune.block_influence([list(rec.token_ids)])["score"][[0, 3, 4]], expected)


def test_plans_hold_whole_blocks_and_leave_one_in_each_stack(t5):
    corpus = [list(t5.run(rk.Prompt("a bad cab dabbed", decoder="a bee")).token_ids)]
    drop = t5.prune.search(3, corpus).drop
    assert drop[1] < 3
    assert drop[2:] in ((3, 4), (5, 6))
    for plan, said in (([4], "Layers 4 and 3 are the halves"), ([3, 4, 5, 6], "all of the decoder")):
        with pytest.raises(rk.RikuganError, match=said):
            t5.prune.build(plan)
    with pytest.raises(rk.RikuganError, match="at most 3 blocks"):
        t5.prune.search(4, corpus)
