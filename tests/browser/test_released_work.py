"""Work that the first release saved."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
from support import tiny
from support.serving import serving

import rikugan as rk

RELEASED = Path(__file__).parents[1] / "data" / "format-1.investigation"


def holds(found, saved):
    """Whether every saved value is there. Fields that came later may stand beside them."""
    if isinstance(saved, dict):
        return all(name in found and holds(found[name], value) for name, value in saved.items())
    if isinstance(saved, list):
        return len(found) == len(saved) and all(map(holds, found, saved))
    return found == saved


@pytest.mark.slow
def test_released_work_opens_whole_and_a_bench_under_a_sampled_fingerprint_is_found_again(open_tab, tmp_path):
    p = rk.load(tiny.save(tmp_path / "tiny"))
    with serving(p, folders=(tmp_path,)) as http:
        tab = open_tab(f"{http.base_url}#workspace=prune", refusals=True)
        tab.do("tour off", "prune hold 1", "prune drop", "save new")
        with zipfile.ZipFile(tmp_path / "new.investigation") as new:
            with zipfile.ZipFile(tmp_path / "old.investigation", "w") as old:
                for name in new.namelist():
                    data, names = new.read(name), (p.shape.fingerprint.encode(), p.shape.identity.sampled.encode())
                    old.writestr(name, data.replace(*names) if name.endswith(".json") else data)
            assert names[0] in new.read("investigation.json")
        tab.do("prune undo", "open old", "prune hold 0", "prune drop")
        assert tab.state("s.prune.benches[s.status.model.fingerprint].plan.drop") == [0, 1]

        shutil.copy(RELEASED, tmp_path)
        with zipfile.ZipFile(RELEASED) as released:
            saved = json.loads(released.read("investigation.json"))["page"]
        tab.do("open format-1")
        found = tab.state(f"Object.fromEntries({list(saved)}.map((name) => [name, s[name]]))")
        found["log"] = found["log"][: len(saved["log"])]
        assert [name for name in saved if not holds(found[name], saved[name])] == []
        assert tab.state("[s.loaded.info.id, s.workspace, s.chat.turns]") == [saved["runs"][2]["shown"], "explore", []]
