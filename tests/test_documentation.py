"""The examples in the README, the manual and docstrings run as written."""

import doctest
import importlib
import inspect
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support.pages import blocks_of, run_blocks
from support.processes import run_python

import fieldwise

ROOT, PACKAGE = Path(__file__).parents[1], Path(fieldwise.__file__).parent
MODULES_WITH_EXAMPLES = sorted(
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
    for path in PACKAGE.rglob("*.py")
    if ">>> " in path.read_text("utf-8")
)
PAGES_WITH_EXAMPLES = [
    page
    for page in sorted(ROOT.glob("docs/*.md"))
    if blocks_of(page.read_text("utf-8")) and page.name != "spark.md"  # the Spark tests run that
]


@pytest.mark.parametrize("name", MODULES_WITH_EXAMPLES)
def test_docstring_examples(name):
    outcome = doctest.testmod(importlib.import_module(name))
    assert outcome.failed == 0 < outcome.attempted


def test_the_readmes_python_example(tmp_path):
    """`.ci/run` runs its shell commands, which install the package."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    text = (ROOT / "README.md").read_text("utf-8")
    [example] = [code for language, code in blocks_of(text) if language == "python"]
    shown = run_python(example, folder=tmp_path).stdout
    assert re.search(r"item_id +30 ids", shown)
    assert float(re.search(r"'auc': ([\d.]+)", shown)[1]) > 0.75


@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    code = f"""
    import pathlib, sys
    sys.path.append({str(ROOT / "tests")!r})
    from support.pages import run_blocks
    run_blocks(pathlib.Path(sys.argv[1]).read_text("utf-8"))
    """
    run_python(code, page, folder=tmp_path, MPLBACKEND="agg", KERAS_BACKEND="torch", PYTHONUTF8="1")


@pytest.mark.parametrize(
    "block", ["python\nassert 0", "pycon\n>>> 1\n2", "sh\nfieldwise inspect no.fm", "sh\nexit 1"]
)
def test_a_broken_example_is_noticed(block):
    with pytest.raises((AssertionError, subprocess.CalledProcessError)):
        run_blocks(f"```{block}\n```")


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_the_seven_ratings_hold_on_other_seeds(seed):
    text = (ROOT / "docs/seven-ratings.md").read_text("utf-8")
    text, n_seeds = re.subn("random_state=0", f"random_state={seed}", text)
    assert n_seeds == 1
    run_blocks(text)


def test_the_picture_shows_the_current_figures():
    figures = runpy.run_path(str(ROOT / "benchmarks/picture.py"))["figures"]()
    drawn = ElementTree.parse(ROOT / "docs/benchmarks.svg").findtext(".//{*}description")
    assert drawn == str(figures), "run `python -m benchmarks.picture`"


@pytest.mark.parametrize("module", ["fieldwise", "fieldwise.nn"])
def test_every_public_name_is_documented(module):
    reference, missing = (ROOT / "docs/api.md").read_text("utf-8"), []
    for name in importlib.import_module(module).__all__:
        assert f":: {module}.{name}\n" in reference
        public = getattr(sys.modules[module], name)
        for own, member in [(name, public), *inspect.getmembers_static(public)]:
            home = getattr(getattr(member, "fget", member), "__module__", None) or ""
            if home.startswith("fieldwise") and not own.startswith("_") and not member.__doc__:
                missing.append(f"{name}.{own}")
    assert missing == []


@pytest.mark.parametrize("page", sorted(ROOT.glob("*.md")), ids=lambda page: page.name)
def test_links_lead_to_files(page):
    """Building the site checks those of the manual."""
    links = re.findall(r"\]\(([\w./-]+)[#)]", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_architecture_page_names_files_and_functions_that_exist():
    text, source = (ROOT / "docs/architecture.md").read_text("utf-8"), ROOT / "src/fieldwise"
    paths = re.findall(r"`([\w/]+\.py)`", text)
    assert [
        path for path in paths if not ((source / path).exists() or (ROOT / path).exists())
    ] == []
    steps = re.findall(r"^\| [^|]+ \| `([\w/]+\.py)` \| ([^|]+) \|$", text, re.MULTILINE)
    assert len(steps) > 30
    for path, names in steps:
        defined = re.findall(r"(?:def|class) (\w+)", (source / path).read_text("utf-8"))
        assert set(re.findall(r"\w+", names)) <= set(defined), path
