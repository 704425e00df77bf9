"""The disk cache, on a copy of the package whose sources and folders the tests may change."""

import os
import platform
import shutil
import tempfile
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
# Permissions do not bind root. Python and its packages may be private, so they are imported first.
DROP_PRIVILEGES = """
    import concurrent.futures.thread, os, numba, fieldwise.kernels.compiling
    numba.njit(lambda: 1)()
    if os.getuid() == 0:
        os.setgid(65534)
        os.setuid(65534)
    assert not os.access("fieldwise", os.W_OK)
"""


@pytest.fixture
def package():
    with tempfile.TemporaryDirectory() as folder:  # other users cannot reach `tmp_path`
        copy, source = Path(folder, "fieldwise"), Path(fieldwise.__file__).parent
        shutil.copytree(source, copy, ignore=shutil.ignore_patterns("__pycache__"))
        (copy / "probe_piece.py").write_text(PIECE.format(1))
        (copy / "probe_kernel.py").write_text(KERNEL)
        yield copy


def home_at(folder):
    return dict.fromkeys(["HOME", "XDG_CACHE_HOME", "LOCALAPPDATA"], str(folder))


def run(package, script=SCRIPT, **environment):
    environment = {"NUMBA_CACHE_DIR": "", "PYTHONDONTWRITEBYTECODE": "1"} | environment
    process = run_python(script, folder=package.parent, **environment)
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
    assert run(package, **home_at(blocker)) == "1 10 compiled"
    assert not list(package.parent.rglob("*.nbc"))


def test_processes_that_start_together_share_one_cold_cache(package):
    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(run, [package] * 3))
    assert all(output.startswith("1 10 ") for output in outputs)
    assert len(list((package / "__pycache__").iterdir())) == 2
    assert run(package) == "1 10 loaded"


def test_a_read_only_install_keeps_its_kernels_in_the_users_cache(package, tmp_path):
    (package / "__pycache__").touch()
    homes = home_at(tmp_path / "home")
    assert [run(package, **homes) for _ in range(2)] == ["1 10 compiled", "1 10 loaded"]
    assert not list(package.rglob("*.nbc"))


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX users and permissions")
@pytest.mark.parametrize(
    ("build_cache", "run_cache"), [("", ""), ("kernels", "kernels"), ("", "elsewhere")]
)
def test_a_read_only_image_uses_the_kernels_compiled_into_it(package, build_cache, run_cache):
    image = package.parent
    assert run(package, NUMBA_CACHE_DIR=build_cache) == "1 10 compiled"
    for path in [image, *image.rglob("*")]:
        os.utime(path, (0, 0))  # as reproducible builds do
        path.chmod(0o555 if path.is_dir() else path.stat().st_mode & 0o444)
    environment = home_at(image / "nobody") | {"NUMBA_CACHE_DIR": run_cache}
    assert run(package, DROP_PRIVILEGES + SCRIPT, **environment) == "1 10 loaded"


def test_new_kernels_go_to_the_first_writable_folder_only(package, tmp_path):
    assert run(package, NUMBA_CACHE_DIR=str(tmp_path)) == "1 10 compiled"
    assert (len(list(tmp_path.rglob("*.nbc"))), list(package.rglob("*.nbc"))) == (2, [])


def test_a_zipped_package_caches_its_kernels_until_it_changes(package, tmp_path):
    outputs = []
    for answer in (1, 1, 2):
        (package / "probe_piece.py").write_text(PIECE.format(answer))
        archive = shutil.make_archive(tmp_path / "package", "zip", package.parent)
        outputs.append(run(tmp_path / "none", PYTHONPATH=archive, **home_at(tmp_path)))
    assert outputs == ["1 10 compiled", "1 10 loaded", "2 20 compiled"]


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="names an x86 CPU")
def test_different_cpus_share_a_cache_folder(package, monkeypatch):
    monkeypatch.delenv("NUMBA_CPU_NAME", raising=False)
    outputs = [run(package), run(package, NUMBA_CPU_NAME="generic"), run(package)]
    assert outputs == ["1 10 compiled", "1 10 compiled", "1 10 loaded"]
    assert len(list(package.rglob("*.nbc"))) == 4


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
