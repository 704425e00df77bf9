"""Ctrl-C does not wait for the work, which then stops by itself."""

import pickle
import signal
import threading
from concurrent.futures import CancelledError, Future

import numpy as np
import pytest
from support import interactions, samples

from fieldwise.interrupts import interruptible
from fieldwise.kernels import compiling
from fieldwise.kernels.threads import map_in_order, run_all
from fieldwise.progress import Progress
from fieldwise.solvers.dispatch import SOLVERS


class LongCall:
    """Stands for native code in the middle of which Ctrl-C is pressed."""

    def __init__(self):
        self.may_end, self.threads = threading.Event(), []

    def __call__(self):
        self.threads.append(threading.current_thread())
        assert self.threads[0] is not threading.main_thread()
        if len(self.threads) == 1:
            signal.raise_signal(signal.SIGINT)
        assert self.may_end.wait(600)

    def end(self):
        self.may_end.set()
        self.threads[0].join(600)


def test_results_errors_and_numpys_settings_pass_through():
    divide = interruptible(np.divide)
    assert divide(6, 3, dtype="f4") == 2
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        divide(1, 0)


@pytest.mark.parametrize("n_threads", [1, 2])
@pytest.mark.parametrize("parallel_map", [run_all, map_in_order])
def test_cancelled_work_starts_no_further_task(parallel_map, n_threads):
    call, ending, done = LongCall(), Future(), []

    @interruptible
    def work():
        call()
        try:
            ending.set_result(list(parallel_map(done.append, range(5), n_threads)))
        except CancelledError:
            ending.set_result("stopped")

    with pytest.raises(KeyboardInterrupt):
        work()
    call.end()
    assert (ending.result(), done) == ("stopped", [])
    assert len(interruptible(run_all)(done.append, range(5), n_threads)) == 5


def test_a_kernel_whose_compilation_was_interrupted_works(monkeypatch):
    call = LongCall()
    monkeypatch.setattr(compiling._DiskCache, "load", lambda *_: call())
    double = compiling.kernel(lambda number: 2 * number)
    with pytest.raises(KeyboardInterrupt):
        double(1)
    call.may_end.set()
    assert (double(2), len(call.threads)) == (4, 1)


def interrupt(fit):
    """Press Ctrl-C in the first step of progress, which must then be the last."""
    call, advance = LongCall(), Progress.advance
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Progress, "advance", lambda *step: (call(), advance(*step)))
        with pytest.raises(KeyboardInterrupt):
            fit()
        call.end()
    assert len(call.threads) <= 2  # one for each thread


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize(
    ("solver", "source"), [*((solver, "table") for solver in SOLVERS), ("adagrad", "file")]
)
def test_an_interrupted_fit_stops_and_leaves_the_model(solver, source, method, tmp_path):
    table, y = samples.clicks(300)
    later = table.replace({"u1": "u100"}).assign(click=y)
    if source == "file":
        later.to_csv(tmp_path / "later.csv", index=False)
        later = tmp_path / "later.csv"
    estimator = samples.classifier(solver=solver, max_iter=24).fit(table, y)
    before = pickle.dumps(estimator)
    interrupt(lambda: getattr(estimator, method)(later, "click"))
    assert pickle.dumps(estimator) == before
    assert "user=u100" in getattr(estimator, method)(later, "click").encoded_names_


def test_an_interrupted_recommender_stops_and_keeps_its_lists():
    estimator = interactions.recommender().fit(interactions.plays())
    before = estimator.recommend()
    interrupt(lambda: estimator.fit(interactions.plays(seed=1)))
    assert estimator.recommend().equals(before)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("make", [samples.classifier, samples.regressor])
def test_a_partial_fit_that_fails_at_its_very_end_changes_nothing(make, solver, monkeypatch):
    def fail(*_):
        raise MemoryError

    table, y, sides = samples.films(1500)
    estimator = make(model="auto", solver=solver, max_iter=24, user_history=("user", "film"))
    before = pickle.dumps(estimator.fit(table, y > 0.7, side_tables=sides))
    monkeypatch.setattr("fieldwise.training.background.merge_backgrounds", fail)
    with pytest.raises(MemoryError):
        estimator.partial_fit(table + 5, y > 0.7, side_tables={"film": sides["film"][:9]})
    assert pickle.dumps(estimator) == before
