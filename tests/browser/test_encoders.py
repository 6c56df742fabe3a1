"""Encoders in the page: a masked word, a class, and an embedding's likeness to another."""

import runpy

import pytest
import torch
from support import encoders
from support.serving import serving

import rikugan as rk

from .test_replays import drop


def explained(tab):
    """The question of the why on show, once it has been worked out."""
    tab.until("s.whyAnswers[s.why.shown]?.state === 'complete'")
    return tab.state("s.whyAnswers[s.why.shown].report.question")


@pytest.mark.slow
def test_bert_fills_a_mask_and_says_why(open_tab, real):
    p = real("bert")
    ids = p.processor("The Eiffel Tower is located in the city of [MASK].", return_tensors="pt")
    with torch.no_grad():
        expected = p.model(**ids).logits[0, 12].softmax(-1).max(-1)
    with serving(p) as http:
        tab = open_tab(str(http.base_url))
        tab.until("s.loaded")
        assert tab.state("s.loaded.info.tokens[s.position]").strip() == "[MASK]"
        box = tab.page.get_by_label("Prompt")
        box.fill("The Eiffel Tower is located in the city of Rome.")
        box.evaluate("box => box.setSelectionRange(43, 47)")
        tab.page.get_by_role("button", name="Insert [MASK]").click()
        box.press("Enter")
        tab.terminal_shows("Word at token 12")
        tab.page.locator(".why-main", has_text="Why “paris”?").click()
        question = explained(tab)
        assert (question["position"], question["target_ids"]) == (12, [int(expected.indices)])
        assert question["prob"] == pytest.approx(float(expected.values), abs=1e-4)
        shares = tab.page.locator(".why-word").evaluate_all("all => all.map(x => [x.innerText, +x.dataset.share])")
        assert max(shares, key=lambda each: each[1])[0] in "eiffel"
        tab.do("why remove")
        tab.page.get_by_label("The answer now").get_by_text("Now it says").wait_for()
        tab.page.goto("about:blank")


@pytest.mark.slow
def test_a_masked_model_is_read_at_its_mask_in_explore_probe_and_a_replay(open_tab, tmp_path):
    model, tokenizer = encoders.build("bert", "fill-mask")
    text = "the cat [MASK] on the mat"
    expected = encoders.plain(model, tokenizer(text).input_ids).softmax(-1)
    with serving(rk.Prober(model, tokenizer)) as http:
        tab = open_tab(str(http.base_url), refusals=True)
        tab.do(f'run "{text}"')
        assert tab.state("s.position") == 3
        assert tab.page.get_by_role("button", name="Generate").count() == 0
        assert "attention weight" in tab.do("inspect edge 1.0 6")
        for line, position in (("why 5", 5), ("why --at 3", 3)):
            tab.do(line)
            assert explained(tab)["prob"] == pytest.approx(float(expected[position].max()), abs=1e-4)
        tab.do('pair "the [MASK] sat" "a [MASK] sat" " cat" " dog"', "probe patch")
        assert "masked language model" in tab.attempt('chat "a"')["text"]
        assert "can't run on" in tab.attempt("branch")["text"]
        replay = tab.download("export recording html", tmp_path)
        drop(tab, replay.name, replay.read_text())
        tab.until("s.connection === 'replay' && s.loaded")
        assert tab.state("s.position") == 3
        assert explained(tab)["output"] == "token"


@pytest.mark.slow
def test_an_embedding_is_compared_with_a_text_or_another_run_and_the_script_repeats_it(open_tab, tmp_path):
    model, tokenizer = encoders.build("bert", "embed")
    model.save_pretrained(tmp_path / "embedder")
    tokenizer.save_pretrained(tmp_path / "embedder")
    one, other = (encoders.plain(model, tokenizer(text).input_ids) for text in ("the cat sat", "a bird flew"))
    cosine = pytest.approx(float(torch.cosine_similarity(one, other, 0)), abs=1e-4)
    with serving(rk.load(tmp_path / "embedder", task="embed")) as http:
        tab = open_tab(str(http.base_url))
        assert "An embedding of 32 dimensions" in tab.do('run "a bird flew"', 'run "the cat sat"')
        tab.page.get_by_label("Text to compare with").fill("a bird flew")
        tab.page.get_by_label("Text to compare with").press("Enter")
        assert explained(tab)["value"] == cosine
        tab.do("why --like 2")
        assert (explained(tab)["target"], explained(tab)["value"]) == ("the other embedding", cosine)
        tab.do('pair "the cat sat" "the dog sat" "a bird flew"', "probe patch")
        script = runpy.run_path(str(tab.download("export python", tmp_path)))
    assert [script[name].question.value for name in ("why1", "why2")] == [cosine, cosine]
    assert "result1" in script
