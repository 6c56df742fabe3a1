import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name != "README.md"))
        for page in PAGES
        if "```python" in page.read_text()
    ],
)
def test_the_snippets_run(page, gpt2, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for snippet in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(snippet, names)
    assert names["p"].shape.n_layers > 0


def test_the_tutorial_is_the_example_and_finds_the_circuit(gpt2, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = ROOT / "examples" / "ioi_circuit.py"
    blocks = re.findall(r"```py\n(.*?)```", (ROOT / "docs" / "tutorial.md").read_text(), re.DOTALL)
    assert "".join(blocks).split() == example.read_text().split('"""', 2)[2].split()
    found = runpy.run_path(str(example))
    assert {"9.9", "9.6"} <= set(found["movers"])
    assert found["opposed"][0] == "10.7"
    assert {"8.6", "8.10", "7.9"} <= set(found["inhibitors"])
    assert {"5.5", "3.0"} <= set(found["detectors"])
    assert found["shifters"][0] == "4.11"
    assert found["test"]["effect_high"][0] < 0


def test_every_link_leads_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []
