"""The library as a guest in its user's process."""

import gc
import platform
import sys
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import samples
from support.processes import run_python

FIT = """
    from fieldwise import FMClassifier
    table = {"user": ["a", "a", "b", "b"] * 10, "item": [1, 2] * 20}
    def fit(**settings):
        model = FMClassifier("ffm", solver="adagrad", n_factors=3, random_state=0, **settings)
        return model.fit(table, [0, 1, 1, 0] * 10).raw_score(table)[:4]
"""


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="names an x86 CPU")
def test_an_older_cpu_compiles_its_own_kernels_beside_cached_ones(tmp_path, monkeypatch):
    script, cache = FIT + "    print(*fit())", {"NUMBA_CACHE_DIR": str(tmp_path)}
    monkeypatch.delenv("NUMBA_CPU_NAME", raising=False)
    here = run_python(script, **cache, PATH="")  # so also without a compiler or a linker
    cached = {file: file.read_bytes() for file in tmp_path.rglob("*.nbc")}
    older = run_python(script, **cache, NUMBA_CPU_NAME="generic")
    assert len(list(tmp_path.rglob("*.nbc"))) == 2 * len(cached) > 0
    assert all(file.read_bytes() == content for file, content in cached.items())
    assert_allclose(*(np.array(run.stdout.split(), float) for run in (here, older)), atol=1e-3)
    assert here.stderr == older.stderr == ""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_child_trains_on_threads_after_its_parent_did():
    script = """
    import multiprocessing
    expected = fit(n_jobs=2)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        print((pool.apply_async(fit, kwds={"n_jobs": 2}).get(timeout=300) == expected).all())
    """
    assert run_python(FIT + script).stdout.strip() == "True"


def test_importing_compiles_nothing(tmp_path):
    run_python("from fieldwise import *", NUMBA_CACHE_DIR=str(tmp_path))
    assert not list(tmp_path.rglob("*.nbc"))


def test_a_seed_repeats_a_fit_whatever_the_cores(monkeypatch):
    monkeypatch.setattr("fieldwise.solvers.gradient.solver._THREAD_COST", 0)
    table, y = samples.clicks(3000)
    everywhere = samples.classifier().fit(table, y).raw_score(table)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert_array_equal(samples.classifier().fit(table, y).raw_score(table), everywhere)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("solver", ["adagrad", "mcmc"])
def test_fitting_and_dropping_models_is_silent_and_keeps_memory_flat(solver, capfd):
    table, y = samples.clicks(2000)
    settings = {"solver": solver, "early_stopping": False, "max_iter": 1}

    def memory_after(n_fits):
        for _ in range(n_fits):
            samples.classifier(**settings).fit(table, y).predict(table)
        gc.collect()
        sys._clear_type_cache()  # it holds some thousands of the names that Numba looks up
        return tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes()

    memory_after(1)
    tracemalloc.start()
    try:
        before = memory_after(10)
        # pandas drops dead references in bursts, so the figure swings by 150 kB.
        assert memory_after(200) - before < 400_000
    finally:
        tracemalloc.stop()
    assert capfd.readouterr() == ("", "")


def test_verbose_reports_each_epoch_on_standard_error(capsys):
    estimator = samples.classifier(verbose=True, early_stopping=False, max_iter=3)
    estimator.fit(*samples.clicks(), eval_set=samples.clicks(seed=1))
    out, err = capsys.readouterr()
    assert (out, err.count("validation loss")) == ("", 3)
