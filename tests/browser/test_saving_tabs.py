"""Two tabs on one investigation."""

import pytest
from support.serving import serving


@pytest.mark.slow
def test_a_tab_doesnt_save_over_what_another_has_saved_since(open_tab, llama, tmp_path):
    with serving(llama, folders=(tmp_path,)) as http:
        first, second = (open_tab(str(http.base_url), refusals=True) for _ in range(2))
        first.do("run a", "save work")
        second.do("open work", "run b", "save work")
        second.page.reload()
        second.do("save work")
        refused = first.attempt("save work")
        assert (refused["ok"], "saved from elsewhere" in refused["text"]) == (False, True)
        first.do("open work")
        assert first.state("s.loaded.info.text") == "<s> b"
        first.do("save work")
        second.do("save work --replace", "save work")
