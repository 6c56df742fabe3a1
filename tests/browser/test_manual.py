import pytest
from support import tiny
from support.manual import BOOK, ROOT, TERMINAL_PAGES, blocks
from support.serving import server_process

PRUNE = "docs/prune-workspace.md"


def lines_of(page):
    lines = "".join(blocks(ROOT / page, "", "text")).splitlines()
    assert len(lines) > 2
    return lines


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in TERMINAL_PAGES if page != PRUNE])
def test_the_manuals_terminal_commands_run(page, tab, server_folder):
    (server_folder / "book.txt").write_text(BOOK)
    tab.do(*lines_of(page))


@pytest.mark.slow
def test_prunes_commands_run_on_any_model_of_enough_layers(open_tab, tmp_path):
    (tmp_path / "book.txt").write_text(BOOK)
    model = tiny.save(tmp_path / "model", tiny.llama(num_hidden_layers=8, max_position_embeddings=256))
    with server_process("serve", model, "--device", "cpu", cwd=tmp_path) as url:
        tab = open_tab(url)
        tab.do("tour off", *lines_of(PRUNE))
        tab.page.goto("about:blank")
    assert (tmp_path / "small" / "config.json").exists()
