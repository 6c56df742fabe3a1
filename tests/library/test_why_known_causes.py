"""On real models, a why finds the causes that are known."""

from itertools import islice

import pytest

from benchmarks import known_causes as known
from benchmarks.measure import SHARED


def test_the_name_movers_speak_for_mary_and_the_negative_one_against(gpt2):
    ranks = known.head_ranks(gpt2)
    assert (set(ranks[:2]), ranks[-1]) == ({"9.9", "9.6"}, "10.7")


@pytest.mark.slow
def test_a_copied_word_ranks_first(gpt2):
    assert sum(known.ranks_first(gpt2, *case) for case in islice(known.copied(gpt2), 10)) >= 9


@pytest.mark.slow
@pytest.mark.skipif(not SHARED.is_dir(), reason="The photographs are no part of the project.")
def test_the_regions_follow_the_class(real):
    vit = real("google/vit-base-patch16-224")
    (cat, not_cat), (not_coffee, coffee) = known.halves(vit, known.CAT), known.halves(vit, known.ESPRESSO)
    assert cat > max(0, not_cat)
    assert coffee > max(0, not_coffee)
