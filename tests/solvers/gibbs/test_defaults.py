"""What the estimators do with no argument."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.linear_model import RidgeCV
from support import samples, textbook
from support.quality import constant_loss, loss_of

from fieldwise import FMClassifier, FMRegressor, load


def draw_labels(scores, seed):
    return np.random.default_rng([seed, 2]).random(len(scores)) < expit(scores)


def crossed_clicks(n_rows, seed=0):
    table, scores = samples.crossed(n_rows, seed)
    return table, draw_labels(scores, seed)


def test_pairs_and_triples_are_found_and_are_public_weights(tmp_path):
    table, scores = samples.crossed(6000)
    y = scores + np.random.default_rng(0).normal(0, 0.5, len(table))
    estimator = FMRegressor(random_state=0).fit(table, y)
    assert (estimator.solver_, estimator.model_.partition("+")[2]) == ("mcmc", "crosses")
    assert "mcmc" in estimator.summary()
    assert "crosses" in estimator.summary()
    table, scores = samples.crossed(1000, seed=1)
    assert loss_of(estimator, table, scores) < 0.04
    rows = table[:4].assign(a=[0, 1, 99, None])
    assert_allclose(estimator.predict(rows), textbook.public_scores(estimator, rows), atol=1e-4)
    estimator.save(tmp_path / "model.fm")
    assert loss_of(load(tmp_path / "model.fm"), table, scores) < 0.04


def test_probabilities_are_calibrated():
    estimator = FMClassifier(random_state=0).fit(*crossed_clicks(5000))
    table, scores = samples.crossed(20_000, seed=1)
    predicted = estimator.predict_proba(table)[:, 1]
    tenths = np.array_split(np.argsort(predicted), 10)
    assert np.mean([abs((predicted - expit(scores))[rows].mean()) for rows in tenths]) < 0.025


def test_count_encoding_is_leave_one_out():
    """The target is whether an id recurs, which a count of the row itself would shift by one."""
    rng = np.random.default_rng(0)
    recurring, once = np.repeat(np.arange(1500), 2), 10_000 + np.arange(3000)
    ids = rng.permutation(np.concatenate([recurring, once]))
    y = (ids < 10_000) + rng.normal(0, 1, 6000)
    estimator = FMRegressor(random_state=0).fit({"id": np.char.mod("u%d", ids)}, y)
    unseen, seen_once = (
        estimator.predict({"id": np.char.mod("u%d", cells)}).mean() for cells in ([-1], once)
    )
    assert (unseen, seen_once) == pytest.approx((0, 1), abs=0.15)


@pytest.mark.parametrize("n_rows", [200, 3000])
def test_noise_is_not_learned(n_rows):
    rng = np.random.default_rng(n_rows)
    table = pd.DataFrame({f"id{n}": rng.integers(n, size=n_rows + 5000) for n in (3, 20, 150)})
    table["number"] = rng.normal(size=len(table))
    for loss, estimator, y in [
        ("squared", FMRegressor(random_state=0), rng.normal(size=len(table))),
        ("logistic", FMClassifier(random_state=0), rng.random(len(table)) < 0.3),
    ]:
        estimator.fit(table[:n_rows], y[:n_rows])
        floor = constant_loss(loss, y[n_rows:])
        assert loss_of(estimator, table[n_rows:], y[n_rows:]) < floor * (1.005 + 4 / n_rows)


def test_a_linear_truth_in_a_table_of_numbers_is_fitted_as_well_as_by_ridge():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(7000, 6))).add_prefix("x")
    y = table.to_numpy() @ rng.normal(size=6) + rng.normal(0, 0.3, 7000)
    ours, ridge = (
        np.mean((model.fit(table[:2000], y[:2000]).predict(table[2000:]) - y[2000:]) ** 2) ** 0.5
        for model in (FMRegressor(random_state=0), RidgeCV())
    )
    assert ours < 1.005 * ridge


@pytest.mark.parametrize("solver", ["mcmc", "als"])
def test_partial_fit_on_two_halves_matches_one_fit(solver):
    table, y, _ = samples.films(16_000)
    test = samples.films(8000, seed=1)[:2]
    estimator = FMRegressor(solver=solver, n_factors=4, random_state=0)
    both = loss_of(estimator.fit(table, y), *test) ** 0.5
    half = loss_of(estimator.fit(table[:8000], y[:8000]), *test) ** 0.5
    in_turn = loss_of(estimator.partial_fit(table[8000:], y[8000:]), *test) ** 0.5
    assert in_turn < 1.01 * both < half


def test_a_classifier_trains_incrementally_without_forgetting():
    (table, y), test = crossed_clicks(8000), crossed_clicks(10_000, seed=1)
    estimator = FMClassifier(random_state=0)
    both = loss_of(estimator.fit(table, y), *test)
    estimator.fit(table[:4000], y[:4000]).partial_fit(table[4000:], y[4000:])
    assert loss_of(estimator, *test) < 1.01 * both
    assert loss_of(estimator.partial_fit(table[:3], y[:3]), *test) < 1.012 * both


@pytest.mark.parametrize(
    ("settings", "solver"),
    [
        ({}, "mcmc"),
        ({"model": "ffm"}, "adagrad"),
        ({"loss": "poisson"}, "adagrad"),
        ({"learning_rate": 0.1}, "adagrad"),
        ({"early_stopping": False}, "mcmc"),
        ({"l1": 1}, "ftrl"),
    ],
)
def test_the_solver_suits_the_other_settings(settings, solver):
    estimator = FMRegressor(n_factors=3, max_iter=5, **settings).fit(*samples.counts())
    assert estimator.solver_ == solver


def test_large_tables_and_streams_get_a_gradient_solver(monkeypatch):
    assert FMRegressor(n_factors=3).partial_fit(*samples.ratings(100)).solver_ == "adagrad"
    monkeypatch.setattr("fieldwise.training.solver_choice._MAX_GIBBS_ENTRIES", 1000)
    assert FMRegressor(n_factors=3).fit(*samples.ratings()).solver_ == "adagrad"


@pytest.mark.parametrize("solver", ["mcmc", "als"])
@pytest.mark.parametrize(
    "settings", [{"model": "ffm"}, {"loss": "poisson"}, {"l1": 1}, {"learning_rate": 0.1}]
)
def test_a_bad_pairing_names_a_solver_that_can(solver, settings):
    with pytest.raises(ValueError, match=r"solver='(adagrad|ftrl)'"):
        FMRegressor(solver=solver, **settings).fit(*samples.counts(50))


def test_factors_are_found_where_a_cross_could_hold_the_same_signal():
    rng = np.random.default_rng(0)
    user, item = (rng.integers(n_ids, size=8000) for n_ids in (40, 30))
    y = (rng.normal(size=(40, 2)) @ rng.normal(size=(2, 30)))[user, item] + rng.normal(size=8000)
    table = pd.DataFrame({"user_id": user, "item_id": item, "price": rng.random(8000)})
    auto, fm = (
        loss_of(
            FMRegressor(model, random_state=0).fit(table[:2500], y[:2500]), table[2500:], y[2500:]
        )
        for model in ("auto", "fm")
    )
    assert auto < 1.03 * fm


def visits():
    table, y, _ = samples.films(6000)
    return table.assign(visit=np.char.mod("v%d", np.arange(6000))), y


def test_ids_that_never_recur_are_pooled():
    table, y = visits()
    estimator = FMRegressor(n_factors=3, max_iter=30, random_state=0)
    estimator.fit(table[:3000], y[:3000]).partial_fit(table[3000:], y[3000:])
    assert estimator.embeddings("visit").index.tolist() == ["(missing)", "(rare)"]


def test_declared_ids_that_never_recur_get_no_factors():
    table, y = visits()
    estimator = FMRegressor(n_factors=3, max_iter=30, categorical="visit", random_state=0)
    estimator.fit(table[:3000], y[:3000]).partial_fit(table[3000:], y[3000:])
    vectors = estimator.embeddings("visit").loc[table["visit"], ["v0", "v1", "v2"]]
    assert not vectors.any(axis=None)
    assert estimator.factors_.any()


@pytest.mark.parametrize("categorical", [None, "visit"])
def test_ids_that_never_recur_are_no_reason_for_factors(categorical):
    table, y = visits()
    estimator = FMRegressor(max_iter=12, categorical=categorical, random_state=0)
    assert estimator.fit(table[["visit", "user"]], y).model_.partition("+")[0] == "linear"
