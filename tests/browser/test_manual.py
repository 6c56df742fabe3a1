import pytest
from support import tiny
from support.manual import BOOK, ROOT, TERMINAL_PAGES, blocks
from support.serving import server_process

PRUNE, WHY = "docs/prune-workspace.md", "docs/why-in-the-page.md"


def lines_of(page):
    lines = "".join(blocks(ROOT / page, "", "text")).splitlines()
    assert len(lines) > 2
    return lines


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in TERMINAL_PAGES if page != PRUNE])
def test_the_manuals_terminal_commands_run(page, open_tab, server_folder, request):
    """A why needs a model that knows the answer. The other commands need only GPT-2's layers, heads and tokens."""
    (server_folder / "book.txt").write_text(BOOK)
    tab = open_tab(request.getfixturevalue("gpt2_url" if page == WHY else "slim_url"))
    tab.do("tour off", "sampling --max_tokens 8", "workspace explore", *lines_of(page))


@pytest.mark.slow
def test_prunes_commands_run_on_any_model_of_enough_layers(open_tab, tmp_path):
    (tmp_path / "book.txt").write_text(BOOK)
    model = tiny.save(tmp_path / "model", tiny.llama(num_hidden_layers=8, max_position_embeddings=256))
    with server_process("serve", model, "--device", "cpu", cwd=tmp_path) as url:
        tab = open_tab(url)
        tab.do("tour off", *lines_of(PRUNE))
        tab.page.goto("about:blank")
    assert (tmp_path / "small" / "config.json").exists()
