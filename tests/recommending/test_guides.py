"""The guides run as written."""

import doctest
import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


def assert_runs(text):
    guide = doctest.DocTestParser().get_doctest(text, {}, "guide", None, 0)
    outcome = doctest.DocTestRunner().run(guide)
    assert outcome.failed == 0 < outcome.attempted


@pytest.mark.parametrize("seed", range(4))
def test_the_seven_ratings_on_any_seed(seed):
    text = (DOCS / "seven-ratings.md").read_text("utf-8")
    text, n_seeds = re.subn("random_state=0", f"random_state={seed}", text)
    assert n_seeds == 1
    assert_runs(text)
