"""One fitted model, shared by threads or by forked workers before its lazy tables are built."""

import multiprocessing
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from threading import Barrier

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from support import damage, zoo

MODELS = ["default", "ffm ids", "poly2 libsvm", "deepfm", "recommender with context"]


@cache
def pickled_with_calls(name):
    if name == "recommender with context":
        fresh = {"user": ["u1", "new"], "item": [5, 10]}
        return pickle.dumps(damage.MODELS[name]()[0]), [
            lambda model: model.recommend()["score"],
            lambda model: model.recommend(interactions=fresh, context={"daytime": "am"})["score"],
            lambda model: model.similar_items()["score"],
        ]
    estimator, rows = damage.MODELS[name]()[:2] if name == "deepfm" else zoo.case(name)[::2]
    calls = [lambda model: model.raw_score(rows), lambda model: model.transform(rows)]
    if name != "deepfm":
        calls += [lambda model: model.raw_score_one(zoo.as_dicts(rows)[0])]
        calls += [
            lambda model: model.explain(rows),
            lambda model: model.interaction_strengths(rows),
        ]
    if name == "default":
        many = pd.concat([rows] * 200)  # enough for several threads
        calls += [lambda model: model.predict_interval(many)]
    return pickle.dumps(estimator), calls


@pytest.mark.parametrize("name", MODELS)
def test_threads_make_their_first_calls_at_once(name):
    pickled, calls = pickled_with_calls(name)
    start, interval = Barrier(6), sys.getswitchinterval()

    def together(call, model):
        start.wait()
        return call(model)

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(6) as pool:
            for call in calls:
                expected, shared = call(pickle.loads(pickled)), pickle.loads(pickled)
                for result in pool.map(together, [call] * 6, [shared] * 6):
                    assert_array_equal(result, expected)
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_a_forked_worker_gives_its_parents_results(name, is_warm):
    pickled, calls = pickled_with_calls(name)
    shared = pickle.loads(pickled)
    expected = [np.asarray(call(shared if is_warm else pickle.loads(pickled))) for call in calls]

    def compare():
        for call, result in zip(calls, expected, strict=True):
            assert_array_equal(call(shared), result)

    worker = multiprocessing.get_context("fork").Process(target=compare, daemon=True)
    worker.start()
    worker.join(600)
    assert worker.exitcode == 0
