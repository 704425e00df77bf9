"""The examples in the README and in docstrings run as written."""

import doctest
import importlib
import re
import shutil
from pathlib import Path

import pytest
from support.processes import run_python

import fieldwise

ROOT, PACKAGE = Path(__file__).parents[1], Path(fieldwise.__file__).parent
MODULES_WITH_EXAMPLES = sorted(
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
    for path in PACKAGE.rglob("*.py")
    if ">>> " in path.read_text("utf-8")
)


@pytest.mark.parametrize("name", MODULES_WITH_EXAMPLES)
def test_docstring_examples(name):
    outcome = doctest.testmod(importlib.import_module(name))
    assert outcome.failed == 0 < outcome.attempted


def test_the_readmes_python_example(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    summary, _, probabilities = run_python(example, folder=tmp_path).stdout.rpartition("[")
    assert re.search(r"item_id +30 ids", summary)
    assert [0 < float(text) < 1 for text in probabilities.strip("]\n").split()] == [True] * 20


def test_the_example_of_uncertainty():
    [example] = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/bayesian.md").read_text("utf-8"), re.S
    )
    exec(example, names := {})
    assert (names["lower"] < names["mean"]).all()


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))])
def test_links_lead_to_files(page):
    links = re.findall(r"\]\(([\w./-]+)[#)]", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
