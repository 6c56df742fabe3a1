"""Files of pairs in Probe: naming their columns, and adding the spaces that their answers lack."""

import pytest
from support import tiny
from support.serving import serving

from .test_probe import OUTCOME, button, probing

pytestmark = pytest.mark.filterwarnings("ignore::rikugan.RikuganWarning")
A, B = tiny.tokenizer().convert_tokens_to_ids(["▁a", "▁b"])


def choose(tab, file):
    with tab.page.expect_file_chooser() as chooser:
        button(tab, "Load a file…").click()
    chooser.value.set_files(file)


@pytest.mark.slow
def test_a_files_columns_are_chosen_and_its_spaces_added_by_clicks(llama, open_tab, tmp_path):
    rows = [f"café {n % 9},café {n % 9 + 1},a,b,{A},{B}" for n in range(500)]
    (file := tmp_path / "mine.csv").write_bytes("\r\n".join(["one,corrupt,yes,no,a_idx,b_idx", *rows]).encode("cp1252"))
    with serving(llama) as http:
        tab = probing(open_tab, http)
        choose(tab, file)
        tab.page.get_by_role("alert").get_by_text("mine.csv has no column of clean prompts").wait_for()
        for label, column in (("Clean", "one"), ("Answer", "yes"), ("Wrong", "no")):
            tab.page.get_by_label(f"{label} column").select_option(column)
            tab.until(f"s.pairFile.roles.{label.lower()} === '{column}'")
        tab.page.locator(".pair-file").get_by_text("is read without a_idx, b_idx").wait_for()
        button(tab, "Add the missing spaces in 500 pairs").click()
        tab.until("s.probe.pairs.text.every((pair) => pair.answer === ' a' && pair.wrong === ' b')")
        spaced = tab.state("s.probe.pairs.text")
        assert (len(spaced), spaced[0]["clean"]) == (500, "café 0")

        tab.do("pairs columns --answer a_idx --wrong b_idx")
        assert tab.state("s.probe.pairs.text") == spaced
        tab.do("pairs example names")
        assert not tab.attempt("pairs columns")["ok"]


@pytest.mark.slow
def test_lists_of_answers_are_scored_and_outlast_a_reload(llama, open_tab, tmp_path):
    file = tmp_path / "task.json"
    file.write_text('{"prompts": [{"clean": "x", "corrupt": "y", "answers": [" a"], "wrong_answers": [" b", " "]}]}')
    with serving(llama) as http:
        tab = probing(open_tab, http)
        choose(tab, file)
        tab.until("s.pairFile")
        tab.do("probe patch --site z --layers 0")
        assert (
            tab.state(f"{OUTCOME}.result.description.facts[0].text") == "LogitDiff(correct=' a', incorrect=(' b', ' '))"
        )
        tab.page.reload()
        tab.do("workspace probe")
        assert tab.state("s.probe.pairs.text[0].wrong") == [" b", " "]
