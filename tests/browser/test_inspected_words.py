"""The inspector's words for a unit, which come after its other data."""

import pytest


@pytest.mark.slow
def test_the_inspector_shows_what_a_neuron_writes_or_that_it_is_noise(tab):
    tab.do('run "The Eiffel Tower is located in the city of"', "inspect neuron 8 1028")
    section = tab.page.locator("section[aria-label='Words it writes']")
    assert "towns" in section.locator("[data-reading=words]").inner_text(timeout=90_000)
    tab.do("inspect neuron 11 1113")
    section.get_by_text("Only noise").wait_for()
    assert section.locator("[data-reading=words]").count() == 0
