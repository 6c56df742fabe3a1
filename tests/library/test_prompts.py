import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import tiny

import rikugan as rk
from rikugan.model.inputs.labels import Vocabulary

CHAT = [{"role": "user", "content": "a b"}]


@pytest.mark.parametrize("x", ["a b", "<s>a b", CHAT])
@pytest.mark.parametrize(("bos", "count"), [(None, 1), (True, 1), (False, 0)])
def test_there_is_one_bos_or_none(llama, x, bos, count):
    assert llama.run(x, bos=bos).token_ids.count(1) == count


def test_a_chats_ids_are_the_templates_own(llama):
    assert (
        llama.run(CHAT).token_ids == llama.processor.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    )


def test_gpt2_adds_bos_only_when_asked(gpt2):
    assert (gpt2.run("Hi").token_ids, gpt2.run("Hi", bos=True).token_ids) == ([17250], [50256, 17250])
    with pytest.raises(rk.PromptError, match="no chat template"):
        gpt2.run(CHAT)


def test_ids_are_taken_as_they_are(llama):
    for x in ([4, 5], (4, 5), torch.tensor([4, 5]), torch.tensor([[4, 5]]), torch.tensor([4, 5]).numpy()):
        assert llama.run(x).token_ids == [4, 5]


def test_byte_fallback_labels_are_readable(llama):
    rec = llama.run("a bé")
    assert rec.tokens == ["<s>", " a", " b", "é(1/2)", "é(2/2)"]
    assert llama.run([*rec.token_ids[:4], 299]).tokens[-2:] == ["<0xC3>", "#299"]


VOCABULARY = Vocabulary(tiny.tokenizer())


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, tiny.VOCAB - 1), min_size=1, max_size=12))
def test_any_tokens_get_a_printable_label_each(ids):
    labels = VOCABULARY.labels(ids)
    assert len(labels) == len(ids)
    assert all(label.encode() and "\ufffd" not in label for label in labels)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ([], "empty"),
        (None, "NoneType"),
        ([1, 300], "id 300.*0 to 299"),
        ([1, 2.0], "whole number"),
        ("a\ud800", "not valid Unicode"),
        ("a" * 5_000_000, "far past the 64 tokens"),
        ([{"role": "user"}], "message 0"),
        (["a", ""], "Input 1: The prompt is empty"),
        (rk.Prompt("a a", spans={"x": "a"}), "occurs 2 times"),
        (rk.Prompt("a a", spans={"x": 1}), r"or \(start, stop\)"),
        (rk.Prompt("a", image="cat.png"), "text only"),
    ],
    ids=range(11),
)
def test_a_bad_prompt_is_explained(llama, x, message):
    with pytest.raises(rk.PromptError, match=message):
        llama.run(x)


def test_work_that_wont_fit_is_refused_before_it_starts(llama, monkeypatch):
    rec = llama.run(list(range(60)))
    monkeypatch.setenv("RIKUGAN_MEMORY_MB", "0.1")
    with pytest.raises(rk.MemoryBudgetError, match="sites="):
        llama.run(list(range(60)), lean=False)
    assert llama.run(list(range(60))).lean
    with pytest.raises(rk.MemoryBudgetError, match="heads="):
        rec["blocks.0.attn.hook_pattern"]
    assert rec.read("blocks.0.attn.hook_pattern", heads=[1]).shape == (1, 60, 60)
