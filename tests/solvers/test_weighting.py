"""Tempered sample weights."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fieldwise import FMRegressor
from fieldwise.progress import Progress
from fieldwise.solvers.weighting import choose_weight_power, temper_weights
from fieldwise.training.build import build_job
from fieldwise.training.inputs import FitArguments
from fieldwise.training.settings import Settings

N_ROWS = 3000


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def make_job(ids, y, weights, is_incremental=False, **settings):
    settings = Settings(**{"loss": "squared", "random_state": 0} | settings)
    arguments = FitArguments({"id": ids.astype(str)}, y, weights)
    return build_job(arguments, settings, Progress(), is_incremental=is_incremental)


def test_tempering_keeps_the_total_weight_of_each_class(rng):
    labels = rng.integers(3, size=N_ROWS)
    job = make_job(labels, labels, rng.uniform(1, 2, N_ROWS) * (1 + labels), loss=None)
    weights, tempered = job.train.sample_weight, temper_weights(job, 0.5).sample_weight
    assert_allclose(np.bincount(labels, tempered), np.bincount(labels, weights))
    ratios = (tempered / np.sqrt(weights))[labels == 1]
    assert_allclose(ratios, ratios[0])


def test_weights_that_correct_a_bias_are_kept(rng):
    ids, is_heavy = rng.integers(10, size=N_ROWS), rng.random(N_ROWS) < 0.2
    y = np.where(is_heavy, 1, -1) * ids + rng.normal(size=N_ROWS)
    assert choose_weight_power(make_job(ids, y, np.where(is_heavy, 20, 1))) == 1


def test_skewed_weights_that_say_nothing_do_not_spoil_a_fit(rng):
    ids, effects = rng.integers(200, size=N_ROWS), rng.normal(size=200)
    y, weights = effects[ids] + rng.normal(size=N_ROWS), rng.lognormal(0, 2, N_ROWS)
    assert choose_weight_power(make_job(ids, y, weights)) < 1
    assert choose_weight_power(make_job(ids, y, weights, l2=1.0)) == 1
    assert choose_weight_power(make_job(ids, y, weights, is_incremental=True)) == 1

    def compute_error(weights):
        model = FMRegressor(random_state=0, max_iter=50).fit({"id": ids.astype(str)}, y, weights)
        return np.std(model.predict({"id": np.arange(200).astype(str)}) - effects)

    assert compute_error(weights) < 1.3 * compute_error(None)
