"""Names and text from users, models and other people's files stay text in cards, figures and sites."""

import json
import re
from dataclasses import replace
from urllib.parse import unquote, urlsplit

import pytest
import torch
from markdown_it import MarkdownIt
from support import indexing, tiny

import rikugan as rk
from rikugan.methods.sae.formats.card import model_card
from rikugan.views.export.html import write_site

pytestmark = pytest.mark.filterwarnings("ignore::rikugan.RikuganWarning")

NAME = "<img src=x onerror=alert(1)> ![a](b) `c` *d* _e_ ~~f~~ &amp; | my_book.txt"
TEXT = "a bad cab dabbed a babe and a bee bade a dab of jam on the quiz " * 4


def shown_text(markdown):
    """All of a card's plain text, as a Markdown viewer shows it."""
    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown)
    inlines = [child for block in blocks for child in block.children or ()]
    assert not {token.type for token in blocks + inlines} & {"html_block", "html_inline", "image", "link_open"}
    return "".join(token.content for token in inlines if token.type == "text")


def test_a_corpus_name_is_text_in_both_model_cards(tmp_path):
    (corpus := tmp_path / NAME).write_text(TEXT)
    p = rk.load(tiny.save(tmp_path / "model"), device="cpu")
    sae = p.sae.topk(site=indexing.STREAM, features=8, k=2).fit(corpus, tokens=200, progress=False)
    assert f"on {NAME}." in shown_text(model_card(sae.dictionary))

    plan = rk.PrunePlan([1])
    folder = p.prune.export(plan, tmp_path / "pruned", evaluation=p.prune.evaluate(plan, corpus, quick=True))
    assert f"tokens of {NAME}" in shown_text((folder / "README.md").read_text())


@pytest.mark.parametrize(
    "origin", ["# One\n\n    two\n> three", "- item", "1. item", "---", "see https://a.b or www.a.b"]
)
def test_what_an_imported_dictionary_says_of_itself_is_one_paragraph(origin):
    card = model_card(replace(indexing.dictionary(), card={"origin": origin}))
    assert " ".join(origin.split()) in shown_text(card)
    assert not re.search(r"https:|www\.", card)  # some viewers make links of these


def test_dollar_signs_in_a_figure_are_not_mathematics(tmp_path):
    name = r"$\notacommand$"
    result = rk.ProbeResult({name: torch.ones(2, 2)}, {name: (name + "1", name + "2")}, {}, {})
    result.plot().savefig(tmp_path / "figure.svg")
    assert name in (tmp_path / "figure.svg").read_text()


def test_a_replay_is_found_whatever_its_name(llama, tmp_path):
    for name in ("50% #1", "why?"):
        write_site(tmp_path, {name: llama.run("a cab")})
    listed = json.loads(re.search('id="rikugan-site">(.*?)</script>', (tmp_path / "index.html").read_text())[1])
    assert [(tmp_path / unquote(urlsplit(entry["url"]).path)).is_file() for entry in listed] == [True, True]
