"""A refusal's advice can be followed where it is read: in the page, or in Python."""

import pickle
import re

import pytest
from support.serving import socket_to

import rikugan as rk
from rikugan.core.errors import Advice, Remedy, for_page, option_name, remedy_of, text_of

PYTHON_OR_FLAG = re.compile(r"\w=|--\w|\brk\.|\bp\.\w|\.\w+\(|`")
BOOK = {"source": "file:book.txt", "window": 8, "windows": 2}
PAIR = {"clean": "a cab", "corrupt": "a bad cab", "answer": " a", "wrong": " b"}


def test_both_wordings_survive_joining_wrapping_and_a_cluster():
    error = rk.ArgumentError("Raise " + option_name("top_k") + Advice(" or refit.", ".", Remedy("fit_lens", "tuned")))
    wrapped = pickle.loads(pickle.dumps(rk.PromptError("Input 2: " + text_of(error))))
    assert (str(wrapped), for_page(wrapped)) == ("Input 2: Raise top_k= or refit.", "Input 2: Raise “top k”.")
    assert remedy_of(wrapped) == ("fit_lens", "tuned")


def test_the_page_gets_no_advice_that_needs_python_and_a_remedy_as_data(http, llama, tmp_path):
    (tmp_path / "book.txt").write_text("a bad cab had a dab of jam. " * 9)
    index = {"type": "index", "site": "blocks.0.mlp.hook_post"}
    late = rk.Edit.zero("blocks.0.hook_mlp_out", [1], heads=[0]).to_dict()

    def probe(method, **options):
        return {"type": "probe", "method": method, "pairs": [PAIR], "options": options}

    with socket_to(http) as client:
        assert client.perform(**index, corpus=BOOK)["state"] == "complete"
        for job, said, remedy in (
            (index | {"corpus": BOOK | {"skip": 1}}, "built again", "rebuild_index"),
            (probe("lens", lens="tuned"), "no tuned lens", "fit_lens"),
            ({"type": "chat", "messages": [{"role": "user", "content": "a cab"}] * 30}, "outgrown", "new_chat"),
            ({"type": "run", "prompt": "a cab", "edits": [late]}, "“heads” selects nothing", None),
            (probe("patch"), "don't line up", None),
            (probe("knockout", over="layer", keys=[-1]), "“queries”", None),
            (probe("rollout", layers=[1]), "Give a prefix", None),
            (probe("patch", site="resid_pre", over="head", align="end"), "over head", None),
        ):
            told = client.perform(**job)
            text = told.get("error") or told["detail"]
            assert said in text
            assert not PYTHON_OR_FLAG.search(text), text
            assert (told["remedy"] or {}).get("action") == remedy
    with pytest.raises(rk.FileError, match=r"\.fit\(corpus\)"):
        llama.lens.tuned().load(download=False)
