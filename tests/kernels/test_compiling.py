"""The disk cache, on a copy of the package whose sources and folders the tests may change."""

import shutil
from concurrent.futures import ThreadPoolExecutor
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
READS = """
from fieldwise.kernels.compiling import kernel
from fieldwise.kernels.rows import value_at
from fieldwise.kernels.vectors import load, load_tile, row_address, sum_lanes

@kernel
def read(eight, addresses, way):
    if way == 0:
        return eight[8]
    if way == 1:
        return value_at(eight, 8)
    if way == 2:
        return sum_lanes(load(eight, 5, 4))
    addresses[0] = row_address(eight, 0, 16)
    return sum_lanes(load_tile(addresses, 0, 0, 16))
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


def test_processes_that_start_together_share_one_cold_cache(package):
    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(run, [package] * 3))
    assert all(output.startswith("1 10 ") for output in outputs)
    assert len(list((package / "__pycache__").iterdir())) == 2
    assert run(package) == "1 10 loaded"


def test_a_read_only_install_keeps_its_kernels_in_the_users_cache(package, tmp_path):
    (package / "__pycache__").touch()
    homes = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "LOCALAPPDATA"], str(tmp_path / "home"))
    assert [run(package, **homes) for _ in range(2)] == ["1 10 compiled", "1 10 loaded"]
    assert not list(package.rglob("*.nbc"))


def test_bounds_checks_reach_cached_kernels_their_pieces_vectors_and_tiles(package):
    (package / "probe_reads.py").write_text(READS)
    script = """
        import numpy as np
        from fieldwise.probe_reads import read
        for way in range(4):
            try:
                print(read(np.zeros(32, "f4")[:8], np.zeros(1, "i8"), way), end=" ")
            except IndexError:
                print("refused", end=" ")
    """
    for flag, output in [("0", "0.0 "), ("1", "refused ")]:
        environment = {"NUMBA_CACHE_DIR": "", "NUMBA_BOUNDSCHECK": flag}
        assert run_python(script, folder=package.parent, **environment).stdout == 4 * output
