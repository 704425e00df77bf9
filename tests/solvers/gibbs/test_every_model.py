"""One suite for every model that MCMC and ALS fit."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.preprocessing import OneHotEncoder
from support import samples, textbook
from support.quality import constant_loss, loss_of

from fieldwise import load

LOSSES = ["logistic", "softmax", "squared"]
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(
    params=itertools.product(["auto", "linear", "poly2", "fm"], ["mcmc", "als"]), ids="-".join
)
def settings(request):
    return dict(zip(["model", "solver"], request.param, strict=True), max_iter=60)


@pytest.mark.parametrize("loss", LOSSES)
def test_ids_lists_and_a_raw_price_are_learned_as_the_public_weights_say(settings, loss):
    make_estimator, make_data = samples.TASKS[loss]
    table, y = make_data(1500)
    estimator = make_estimator(**settings).fit(samples.with_tags(table), y)
    table, y = make_data(1000, seed=1)
    table = samples.with_tags(table)
    max_share = 0.85 if settings["model"] == "linear" else 0.8
    assert loss_of(estimator, table, y) < max_share * constant_loss(loss, y)
    rows = table[:4].assign(user=["u1", "u2", "new", None], price=[1, np.nan, 1e9, 300])
    expected = textbook.public_scores(estimator, rows)
    assert_allclose(estimator.raw_score(rows), expected, rtol=1e-4, atol=1e-4)


def test_an_unscaled_matrix_is_learned(settings):
    unit = np.random.default_rng(0).normal(size=(1000, 4))
    matrix, y = unit * [1e-6, 1, 5e4, 1e3] + [0, 0, 1e5, 1.7e9], unit.sum(axis=1) * 1e6
    assert samples.regressor(**settings).fit(matrix, y).score(matrix, y) > 0.99


@pytest.mark.parametrize("with_values", [False, True])
def test_a_sparse_matrix_is_learned(settings, with_values):
    table, y = samples.ratings(3000)
    matrix = OneHotEncoder().fit_transform(table.assign(price=table["price"] > 200))
    if with_values:
        matrix = sparse.hstack(
            [matrix * 3, sparse.random(3000, 20, 0.05, random_state=np.random.default_rng(0))],
            format="csr",
        )
    estimator = samples.regressor(**settings).fit(matrix[:2000], y[:2000])
    min_r2 = 0.45 if settings["model"] == "linear" else 0.93
    assert estimator.score(matrix[2000:], y[2000:]) > min_r2
    expected = textbook.public_scores(estimator, matrix[:3])
    assert_allclose(estimator.predict(matrix[:3]), expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("loss", ["logistic", "squared"])
def test_a_seed_gives_one_model_on_any_number_of_threads(settings, loss, monkeypatch):
    monkeypatch.setattr("fieldwise.solvers.gibbs.factors._CHUNK_WORK", 5000)
    make_estimator, make_data = samples.TASKS[loss]
    table, y = make_data()
    first, again, other = (
        make_estimator(**settings | {"max_iter": 24}, n_jobs=n_jobs, random_state=seed)
        .fit(table, y)
        .raw_score(table)
        for seed, n_jobs in [(0, 1), (0, 3), (1, 1)]
    )
    assert_array_equal(first, again)
    assert settings["solver"] == "als" or (first != other).any()


@pytest.mark.parametrize("loss", LOSSES)
def test_saved_and_pickled_models_predict_and_warm_start_alike(settings, loss, tmp_path):
    make_estimator, make_data = samples.TASKS[loss]
    table, y = make_data()
    estimator = make_estimator(**settings | {"max_iter": 36}).fit(table, y)
    estimator.save(tmp_path / "model.fm")
    copies = [load(tmp_path / "model.fm"), pickle.loads(pickle.dumps(estimator))]
    before, later = estimator.predict_interval(table), table.replace({"u1": "u100"})
    after = estimator.partial_fit(later, y).raw_score(later)
    assert "user=u100" in estimator.encoded_names_
    for copy in copies:
        assert_array_equal(copy.predict_interval(table), before)
        assert_array_equal(copy.partial_fit(later, y).raw_score(later), after)


def test_weights_count_as_repeated_rows_do(settings):
    table = pd.DataFrame({"same": ["x"] * 800})
    y = np.arange(800) % 2
    weighted = samples.classifier(**settings).fit(table, y, sample_weight=1 + 2 * y)
    assert weighted.predict_proba(table[:1])[0, 1] == pytest.approx(0.75, abs=0.03)
    weighted = samples.regressor(**settings).fit(table, y, sample_weight=1 + 2 * y)
    assert weighted.predict(table[:1]) == pytest.approx(0.75, abs=0.01)


def test_without_linear_weights_there_are_none(settings):
    table, y = samples.ratings()
    estimator = samples.regressor(**settings, fit_linear=False).fit(table, y)
    assert not estimator.linear_weights_.any()
    assert settings["model"] == "linear" or estimator.score(table, y) > 0.8


@pytest.mark.parametrize("n_rows", [2, 3, 60])
@pytest.mark.parametrize("max_iter", [1, 20])
def test_few_rows_few_sweeps_and_a_constant_target_give_finite_models(settings, n_rows, max_iter):
    table, settings = samples.signal(n_rows)[0], settings | {"max_iter": max_iter}
    classifier = samples.classifier(**settings).fit(table, np.arange(n_rows) == 0)
    assert np.isfinite(classifier.predict_interval(table)).all()
    regressor = samples.regressor(**settings).fit(table, np.full(n_rows, 7.0))
    assert_allclose(regressor.predict(table), 7)


def test_a_target_without_noise_is_fitted_exactly(settings):
    table = {"user": ["ann", "ann", "bob", "bob"] * 20, "film": ["up", "it"] * 40}
    estimator = samples.regressor(**settings | {"max_iter": None}).fit(table, [5, 1, 2, 4] * 20)
    expected = [3.5, 2.5, 3.5, 2.5] if settings["model"] == "linear" else [5, 1, 2, 4]
    assert_allclose(estimator.predict(table)[:4], expected, atol=0.2)
