"""A search reads the tokens that were typed, and no others."""

import pytest
import torch
from support import tiny
from support.serving import serving

import rikugan as rk

TEXTS = ["so the quiz is here", "an aqua tint here", "see 鬱 here"]
ON_Q, ON_Z, ON_BYTE = 7, 9, 11


def peaking_model():
    """Three dimensions of the embedding each respond to one token."""
    model, ids = tiny.llama(), tiny.tokenizer().convert_tokens_to_ids(["q", "z", "<0xAC>"])
    with torch.no_grad():
        model.model.embed_tokens.weight[ids, [ON_Q, ON_Z, ON_BYTE]] = torch.tensor([5.0, 9.0, 7.0])
    return model


@pytest.fixture
def p():
    return rk.Prober(peaking_model(), tiny.tokenizer())


def test_a_word_of_several_tokens_is_found_where_it_stands_and_they_are_named(p):
    index = rk.Index(p.index("hook_embed", TEXTS, top=2).folder)
    found = {hit.unit: hit for hit in index.search("Quiz", 100)}
    assert (found[ON_Q].share, found[ON_Q].matched) == (0.5, [["q", "u", "i", "z"]])  # the q of aqua is another word's
    assert found[ON_Z].matched == [["q", "u", "i", "z"]]
    assert (index.search("q")[0].share, index.search("q")[0].matched) == (1, [["q"]])
    assert index.search("鬱")[0].matched == [["鬱(1/3)", "鬱(2/3)", "鬱(3/3)"]]
    assert index.search("quizzz") == index.search("zq") == []


def test_a_token_that_only_resembles_the_text_is_not_found(gpt2):
    texts = ["We travel in time, said the Traveller.", "The education of time and travel."]
    index = gpt2.index("blocks.0.mlp.hook_post", texts, top=1, samples=1)
    found = index.search("Traveller")
    assert {tuple(run) for hit in found for run in hit.matched} == {(" Trave", "ller")}
    assert {hit.tokens[0] for hit in found} == {" Trave", "ller"}
    assert index.search("time")
    assert index.search("Timezzz") == index.search("cat") == []


def test_the_command_and_the_server_name_the_tokens(p, rikugan, tmp_path):
    folder, text = tiny.save(tmp_path / "model", peaking_model()), tmp_path / "text.txt"
    text.write_text(TEXTS[0])
    command = ("index", folder, "--corpus", text, "--site", "hook_embed", "--search")
    assert "Found as: q|u|i|z" in rikugan(*command, "quiz")[1]
    assert "No unit's top examples peak on 'bzz', which the model reads as ␣b|z|z." in rikugan(*command, "bzz")[1]
    with serving(p) as http:
        assert http.get("/tokens", params={"text": "bzz"}).json() == [" b", "z", "z"]
