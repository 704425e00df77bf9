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


def cache_only_in(folder):
    return {
        "NUMBA_CACHE_DIR": str(folder),
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
    }


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="names an x86 CPU")
def test_an_older_cpu_with_no_compiler_or_linker_fits_the_same_model(tmp_path, monkeypatch):
    script = FIT + "    print(*fit())"
    monkeypatch.delenv("NUMBA_CPU_NAME", raising=False)
    here = run_python(script)
    older = run_python(script, **cache_only_in(tmp_path), NUMBA_CPU_NAME="generic", PATH="")
    assert list(tmp_path.rglob("*.nbc"))
    assert_allclose(*(np.array(run.stdout.split(), float) for run in (here, older)), atol=1e-3)
    assert here.stderr == older.stderr == ""


def test_fits_finish_in_a_thread_that_outlives_the_main_thread(tmp_path):
    table, y = samples.clicks(3000)
    table.assign(click=y).to_csv(tmp_path / "clicks.csv", index=False)
    script = """
        import atexit, threading, fieldwise

        def fit_all():
            threading.main_thread().join()  # so every lazy import comes after it too
            make = fieldwise.FMClassifier
            import pyarrow.csv
            table = pyarrow.csv.read_csv("clicks.csv")
            sgd = dict(model="fm", solver="adagrad", n_factors=3)
            for data, settings in [(table, {}), (table, sgd), ("clicks.csv", sgd)]:
                model = make(n_jobs=2, max_iter=24, **settings).fit(data, "click")
                print(len(model.predict(table)))
            log = {"user": [1, 1, 2, 2, 3, 3] * 5, "item": [1, 2, 2, 3, 3, 4] * 5}
            print(len(fieldwise.FMRecommender(n_factors=8, n_jobs=2).fit(log).recommend([1], 1)))
            atexit.register(lambda: print(len(make(**sgd).fit(table, "click").predict(table))))

        threading.Thread(target=fit_all).start()
    """
    process = run_python(script, folder=tmp_path)
    assert (process.stderr, process.stdout.split()) == ("", ["3000", "3000", "3000", "1", "3000"])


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
    run_python("from fieldwise import *", **cache_only_in(tmp_path))
    assert not list(tmp_path.rglob("*.nbc"))


def test_a_seed_repeats_a_fit_whatever_the_cores(monkeypatch):
    monkeypatch.setattr("fieldwise.solvers.sgd.epochs._MIN_HOGWILD_COST", 0)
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
        sys._clear_internal_caches()  # they hold thousands of the names that Numba looks up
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
