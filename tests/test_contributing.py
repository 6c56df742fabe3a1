"""The contributing guide names real things, and its family is added as it says."""

import re

from support import families
from support.manual import ROOT

import rikugan as rk
from rikugan.model.specs import families as table

GUIDE = (ROOT / "CONTRIBUTING.md").read_text("utf-8")


def test_the_guide_names_real_files_and_targets():
    files = re.findall(r"(?:`|pytest )((?:src|tests|docs|examples)/[\w/.]+)|\]\(([^)#:]+)[)#]", GUIDE)
    assert files
    assert [file for file in map("".join, files) if not (ROOT / file).exists()] == []
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"`make ([a-z][\w-]*)", GUIDE)) <= set(targets)


def test_the_family_is_added_as_the_guide_says(monkeypatch):
    section, names = GUIDE.split("## Adding a family")[1].split("\n## ")[0], {}
    for block in re.findall(r"^```python\n(.*?)^```", section, re.DOTALL | re.MULTILINE):
        exec(block, names)
    assert "Starcoder2" in names["refusal"]
    assert table.listed("starcoder2") is None, "It is listed now, so the guide needs another example."

    monkeypatch.setattr(table, "FAMILIES", [*table.FAMILIES, names["spec"]])
    monkeypatch.setattr(families, "LANGUAGE", families.LANGUAGE | names["tiny"])
    p = rk.Prober(*families.build("starcoder2"))
    assert (p.shape.family, p.check().ok) == ("StarCoder2", True)
    assert (p.run(list(range(3, 15)))["blocks.0.attn.hook_pattern"][:, -1] > 0).sum(-1).tolist() == [4] * 4
