"""Translating with T5, and seeing its cross-attention."""

import pytest
from support.serving import serving

SOURCE = "translate English to German: The house is wonderful."


@pytest.mark.slow
def test_t5_translates_and_shows_what_each_written_word_attends_to(real, open_tab):
    p = real("google-t5/t5-small")
    rec = p.generate(SOURCE, 20)
    n, pattern = rec.source_length, rec["decoder.blocks.4.cross_attn.hook_pattern"]
    writes, reads = rec.tokens.index(" Haus") - 1, rec.tokens.index(" house")
    head = int(pattern[:, writes, reads].argmax())
    with serving(p) as http:
        tab = open_tab(str(http.base_url))
        tab.until("s.loaded && !s.busy")
        tab.page.get_by_label("Prompt").fill(SOURCE)
        tab.page.get_by_role("button", name="Generate").click()
        tab.until("s.loaded.info.stop_reason && !s.busy")
        assert tab.state("s.loaded.info.continuation") == "Das Haus ist wunderbar.</s>"
        tab.page.get_by_label("Layer", exact=True).select_option(label="Layer 15 · dec 4 cross")
        tab.do(f"inspect head 15.{head}")
        tab.page.get_by_text(f"Cross-attention of head 15.{head}").first.wait_for()
        tab.do(f"token {writes}", f"goto head 15.{head}")
        tab.until("s.details.sources")
        shown = tab.state("[...s.details.sources.data]")[:n]
        assert shown == pytest.approx(pattern[head, writes, :n].tolist(), abs=1e-4)
        assert max(shown) == shown[reads] > 0.3
        assert "Now:" in tab.do(f"ablate head 15.{head}")
        tab.do("undo", "token 2", "zoom macro", "inspect layer 15")
        tab.page.get_by_text("This layer works only at the decoder's tokens").wait_for()
