"""The guides run as written."""

import doctest
import re
from pathlib import Path

import pytest
from support.interactions import plays, side_tables, with_daytimes

from fieldwise.cli import main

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


def test_the_examples_of_recommending(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with_daytimes(plays()).rename(columns={"item": "song"}).assign(plays=2).to_csv(
        "plays.csv", index=False
    )
    side_tables()["item"].rename(columns={"item": "song"}).to_csv("songs.csv", index=False)
    text, names = (DOCS / "recommending.md").read_text("utf-8"), {}
    exec(re.search(r"```python\n(.*?)```", text, re.S)[1], names)
    assert list(names["top"].columns) == ["user", "song", "score"]
    results = [eval(call, names) for call in re.findall(r"\| `(model\..*)` \|", text)]
    assert len(results) > 10 and all(map(len, results))
    commands = re.findall(r"^fieldwise (.*)", text, re.M)
    assert {main(command.split()) for command in commands} == {0}
