"""Work that the first release saved under a model's sampled fingerprint."""

import zipfile

from support import tiny
from support.serving import serving

import rikugan as rk


def test_a_saved_pruning_bench_is_found_again(open_tab, tmp_path):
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
