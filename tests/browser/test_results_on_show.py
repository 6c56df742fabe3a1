"""A result's labels, counts and downloads are those of what is on show."""

import csv
import runpy

import pytest
from support import tiny
from support.figures import drawn
from support.serving import serving

import rikugan as rk
from rikugan.core.progress import Progress
from rikugan.server.jobs.job import Job

from .test_probe import button, probing, value

pytestmark = pytest.mark.filterwarnings("ignore::rikugan.RikuganWarning")

FACTS = [("cdxxxxy", "efxxxxy"), ("xxgxxxy", "xxhxxxy"), ("xxxijxy", "xxxklxy")]
PAIRS = [rk.Pair(*sides, " a", " b") for sides in FACTS]


@pytest.fixture
def tab(open_tab, tmp_path):
    p = rk.load(tiny.save(tmp_path / "model"), device="cpu")
    with serving(p) as http:
        opened = probing(open_tab, http)
        opened.do(*(f'pair "{a}" "{b}" " a" " b"{" --add" if n else ""}' for n, (a, b) in enumerate(FACTS)))
        opened.p = p
        yield opened
        opened.page.goto("about:blank")


def table(tab, folder):
    return list(csv.DictReader(tab.download("export table", folder).read_text("utf-8-sig").splitlines()))


def column(rows, name):
    return [float(row[name]) for row in rows]


def picture(tab, folder):
    """An SVG keeps each of its texts in a comment."""
    return tab.download("export figure svg", folder).read_text()


def test_columns_go_by_span_and_an_example_has_its_own_tokens(tab):
    assert ":\n  layer 0, span difference  +1" in tab.do(
        "probe patch --site resid_pre --layers 0", "quantity normalized"
    )
    assert tab.do("example 2", "cell 0 1").startswith("layer 0, span kl (difference)\n")
    tab.do("explore")
    assert tab.state("s.loaded.info.tokens[s.position]") == "j"
    assert "mixes unlike words" in tab.do("probe patch --site resid_pre --over position --layers 0")
    tab.do("quantity normalized")
    assert tab.do("cell 0 4").startswith("layer 0, token 4 (varies)\n")
    told = tab.do("example 1", "cell 0 4")
    assert (told.splitlines()[0], value(told)) == ("layer 0, token 4 h", pytest.approx(1, abs=1e-3))


def test_a_stopped_sweep_counts_the_examples_that_it_measured(tab, monkeypatch):
    report = Job.report

    def stopping(job: Job, progress: Progress):
        report(job, progress)
        if progress.done >= 1:
            job.cancel.set()

    monkeypatch.setattr(Job, "report", stopping)
    assert "cancelled after 1 of 8 examples, so incomplete" in tab.do(
        'pair "cy" "dy" " a" " b"', *["pairs add"] * 7, "probe patch --site z"
    )
    choices = tab.page.get_by_label("Example", exact=True).locator("option")
    assert choices.first.inner_text() == "mean of 1 of 8 examples"
    assert [choice.is_disabled() for choice in choices.all()[1:3]] == [False, True]
    assert "1 of 8 examples" in tab.page.get_by_role("region", name="About this result").inner_text()


def test_a_sweep_with_a_tolerance_says_which_examples_it_took(tab):
    tab.do(*["pairs add"] * 17, "probe ablate --tolerance 100")
    choices = tab.page.get_by_label("Example", exact=True).locator("option")
    assert choices.first.inner_text() == "mean of 16 of 20 examples"
    taken = tab.p.causal.ablate().run(PAIRS[:1] * 20, tolerance=100)["baseline"].isfinite().tolist()
    assert choices.evaluate_all("all => all.slice(1).map(choice => !choice.disabled)") == taken
    assert "within ±100" in tab.page.get_by_role("region", name="About this result").inner_text()


@pytest.mark.slow
def test_the_chosen_example_and_quantity_are_downloaded(tab, tmp_path, capsys):
    whole, alone = (tab.p.causal.patch("z").run(pairs) for pairs in (PAIRS, PAIRS[2]))
    tab.do("probe patch --site z", "quantity normalized", "example 2")
    assert column(table(tab, tmp_path), "normalized") == pytest.approx(alone["normalized"].flatten().tolist(), abs=1e-3)
    assert "example 2 alone" in picture(tab, tmp_path)
    with tab.page.expect_download() as download:
        button(tab, "PNG").click()
    assert download.value.suggested_filename == "model-patch-1-example-2.png"

    made = runpy.run_path(str(tab.download("export python", tmp_path)))
    drawn = made["figure1"].axes[0].images[0].get_array()
    assert drawn.flatten().tolist() == pytest.approx(alone["normalized"].flatten().tolist(), abs=1e-3)
    assert str(whole.top(1, "normalized", example=2)[0]) in capsys.readouterr().out

    tab.do("example mean", "quantity score")
    assert column(table(tab, tmp_path), "score") == pytest.approx(whole["score"].mean(0).flatten().tolist(), abs=1e-4)
    assert "<!-- the logit difference itself -->" in picture(tab, tmp_path)

    mlps = tab.p.attention.direct_logits().run(PAIRS[1])["mlp"].tolist()
    tab.do("probe direct_logits", "quantity mlp", "example 1")
    assert column(table(tab, tmp_path), "mlp") == pytest.approx(mlps, abs=1e-4)
    assert "<!-- MLPs -->" in picture(tab, tmp_path)
    assert "running sum" in tab.download("export figure layers svg", tmp_path).read_text()

    tab.do("probe lens", "quantity rank")
    assert "<!-- rank of " in picture(tab, tmp_path)


@pytest.mark.slow
def test_the_page_its_csv_and_its_scripts_figure_hold_the_same_numbers(tab, tmp_path):
    length = len(tab.p.run(FACTS[0][0]).tokens)
    heads, layers = [f"1.{head}" for head in range(4)], ["0", "1", "2"]
    views = [
        (["probe patch --site z --layers 1", "quantity normalized", "example 1"], "normalized", heads),
        (["probe ablate --over layer"], "mean_effect", layers),
        (["probe steer --layers 1 --strengths 0.5,2", "quantity score"], "score", ["1 0.5", "1 2"]),
        (["probe direct_logits", "quantity attention"], "attention", layers),
        (["probe profile --layers 1", "quantity entropy"], "entropy", heads),
        (["probe rollout", "quantity map"], "map", list(map(str, range(length)))),
        (["probe lens --layers 1", "quantity rank"], "rank", [f"1 {position}" for position in range(length)]),
    ]
    on_page = []
    for lines, name, cells in views:
        tab.do(*lines)
        on_page.append([value(tab.do(f"cell {cell}")) for cell in cells])
        assert column(table(tab, tmp_path), name) == pytest.approx(on_page[-1], rel=1e-4)
    made = runpy.run_path(str(tab.download("export python", tmp_path)))
    for number, values in enumerate(on_page, 1):
        assert drawn(made[f"figure{number}"]) == pytest.approx(values, rel=1e-3, abs=1e-5)


def test_the_chosen_circuit_is_downloaded(tab, tmp_path):
    count = int(tab.do("probe circuit --steps 1", "circuit 23").splitlines()[1].split()[0])
    strongest = tab.page.get_by_role("region", name="Edges").locator("li .clip").all_inner_texts()
    rows = table(tab, tmp_path)
    assert 12 <= len(rows) == count <= 23
    assert [row["edge"].replace("->", " → ") for row in rows[:12]] == strongest
    assert f"<!-- {count} of " in picture(tab, tmp_path)

    made = runpy.run_path(str(tab.download("export python", tmp_path)))
    assert sorted(tab.p.causal.circuit(made["result1"], 23).edges) == sorted(row["edge"] for row in rows)
    assert made["figure1"].axes[0].get_title().startswith(f"{count} of ")
    tab.do("circuit 0")
    assert table(tab, tmp_path) == []
