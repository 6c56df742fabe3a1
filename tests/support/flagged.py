"""The Prune workspace in a Chromium of its own, for features that need a command-line flag."""

from contextlib import contextmanager

from support.browsing import FINDER, Tab
from support.serving import signed

BENCH = "Object.values(s.prune.benches)[0]"


@contextmanager
def prune_tab(browser, url, *flags, **options):
    """Afterwards it is held to no console error and no outside request."""
    arguments = [*FINDER["QUIET_FLAGS"], *flags]
    own = browser.browser_type.launch(executable_path=FINDER["installed"](), args=arguments) if flags else None
    tab = Tab(own or browser, signed(str(url)), antialias=False, **options)
    try:
        tab.do("tour off", "workspace prune")
        tab.until(BENCH)
        yield tab
    finally:
        (own or tab.context).close()
    assert tab.errors == []
    assert tab.outside_requests() == []
