"""The disk cache, on a copy of the package whose sources and folders the tests may change."""

import shutil
from pathlib import Path

import pytest
from support.processes import run_python

import fieldwise

PIECE = """
from fieldwise.kernels.compiling import piece

@piece
def answer():
    return {}
"""
KERNEL = """
from fieldwise.kernels.compiling import specialised
from fieldwise.probe_piece import answer

@specialised
def times(factor):
    return lambda: factor * answer()
"""
SCRIPT = """
    from fieldwise.probe_kernel import times
    print(times(1)(), times(10)(), "loaded" if times(10).stats.cache_hits else "compiled")
"""


@pytest.fixture
def package(tmp_path):
    copy, source = tmp_path / "fieldwise", Path(fieldwise.__file__).parent
    shutil.copytree(source, copy, ignore=shutil.ignore_patterns("__pycache__"))
    (copy / "probe_piece.py").write_text(PIECE.format(1))
    (copy / "probe_kernel.py").write_text(KERNEL)
    return copy


def run(package, **environment):
    environment = {"NUMBA_CACHE_DIR": "", "PYTHONDONTWRITEBYTECODE": "1"} | environment
    process = run_python(SCRIPT, folder=package.parent, **environment)
    assert process.stderr == ""
    return process.stdout.strip()


def test_kernels_load_from_disk_until_a_source_that_they_import_changes(package):
    assert run(package) == "1 10 compiled"
    assert run(package) == "1 10 loaded"
    (package / "probe_piece.py").write_text(PIECE.format(2))
    assert run(package) == "2 20 compiled"


def test_a_damaged_cache_file_is_compiled_again(package):
    run(package)
    for file in package.rglob("*.nbc"):
        file.write_bytes(file.read_bytes()[:-100])
    assert run(package) == "1 10 compiled"


def test_kernels_run_when_no_folder_can_be_written(package):
    # A file in each folder's place blocks every user, which permissions would not.
    blocker = package / "__pycache__"
    blocker.touch()
    homes = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "LOCALAPPDATA"], str(blocker))
    assert run(package, **homes) == "1 10 compiled"
    assert not list(package.parent.rglob("*.nbc"))
