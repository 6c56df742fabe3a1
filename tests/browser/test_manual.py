import pytest
from support.manual import BOOK, ROOT, TERMINAL_PAGES, blocks


@pytest.mark.slow
@pytest.mark.parametrize("page", TERMINAL_PAGES)
def test_the_manuals_terminal_commands_run(page, tab, server_folder):
    (server_folder / "book.txt").write_text(BOOK)
    if "prune" in page:
        tab.do("workspace prune", "prune corpus book.txt --window 32 --windows 1 --heal_windows 4")
    lines = "".join(blocks(ROOT / page, "", "text")).splitlines()
    assert len(lines) > 2
    tab.do(*lines)
