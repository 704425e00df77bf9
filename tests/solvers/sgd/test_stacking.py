"""Stacking a gradient solver's FM with target-encoded crosses."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from support import samples, textbook
from support.quality import loss_of

from fieldwise import Files, FMClassifier, FMRegressor, load
from fieldwise.solvers.sgd.stacking import StreamingTargetStatistics

AUTO = samples.QUICK | {"model": "auto"}


def regression_rows(n_rows, seed=0):
    table, scores = samples.crossed(n_rows, seed)
    return table, scores + np.random.default_rng([seed, 1]).normal(0, 0.5, n_rows)


@pytest.mark.parametrize("capacity", [10**6, 50])
def test_target_statistics_sum_the_rows_of_each_combination(capacity):
    rng = np.random.default_rng(0)
    features = np.vstack([rng.integers(99, size=(2, 20_000)), np.full(20_000, -1)]).astype("i4")
    rows = rng.random((20_000, 4))
    statistics = StreamingTargetStatistics(np.array([0, 1, -1]), capacity)
    for half in (slice(10_000), slice(10_000, None)):
        statistics.add(features[:, half], rows[half])
    sums = pd.DataFrame(rows).groupby(list(features[:2])).sum()
    assert_allclose(statistics.sums, sums.loc[list(map(tuple, statistics.members[:, :2]))])
    assert (len(statistics.sums) == len(sums)) == (capacity > 50)


def test_crosses_are_found_and_are_public_weights(tmp_path):
    estimator = FMRegressor(**AUTO).fit(*regression_rows(25_000))
    table, y = regression_rows(3000, seed=1)
    assert estimator.model_ == "fm+crosses"
    assert loss_of(estimator, table, y) < 1.15 * 0.5**2
    rows = table[:4].assign(a=[0, 1, 99, None])
    assert_allclose(estimator.predict(rows), textbook.public_scores(estimator, rows), atol=1e-4)
    assert_allclose(estimator.explain(rows).sum(axis=1), estimator.predict(rows), atol=1e-3)

    estimator.save(tmp_path / "model.fm")
    estimator, (later, y_later) = load(tmp_path / "model.fm"), regression_rows(6000, seed=2)
    moved = {"a": lambda table: table["a"] + 100}
    estimator.partial_fit(later.assign(**moved), y_later)
    assert loss_of(estimator, table, y) < 1.3 * 0.5**2
    assert loss_of(estimator, table.assign(**moved), y) < 0.25 * y.var()


def test_an_out_of_core_classifier_comes_near_the_true_models_loss(tmp_path):
    (table, scores), path = samples.crossed(45_000), tmp_path / "rows.parquet"
    y = np.random.default_rng(0).random(45_000) < expit(scores)
    table.assign(y=y)[:40_000].to_parquet(path)
    streamed = FMClassifier(n_factors=3, random_state=0).fit(Files(path, memory="1MB"), "y")
    assert (streamed.solver_, streamed.model_) == ("adagrad", "fm+crosses")
    best = np.mean(np.logaddexp(0, scores) - y * scores, where=np.arange(45_000) >= 40_000)
    assert loss_of(streamed, table[40_000:], y[40_000:]) < 1.03 * best


def test_rows_that_need_no_cross_give_the_plain_fm():
    table = samples.crossed(25_000)[0]
    y = table["a"] % 3 + np.random.default_rng(0).normal(size=25_000)
    auto, plain = FMRegressor(**AUTO).fit(table, y), samples.regressor().fit(table, y)
    assert auto.model_ == "fm"
    assert_allclose(auto.predict(table), plain.predict(table))


@pytest.mark.parametrize("has_crosses", [True, False])
def test_the_validation_loss_is_that_of_the_kept_model(has_crosses):
    table, y = regression_rows(24_000)
    y = y if has_crosses else table["a"] % 3 + np.random.default_rng(0).normal(size=24_000)
    eval_set = table[22_000:].assign(b=lambda rows: rows["b"] + 1), y[22_000:]
    estimator = FMRegressor(**AUTO)
    for step, rows in [
        (estimator.fit, slice(21_000)),
        (estimator.partial_fit, slice(21_000, 22_000)),
    ]:
        step(table[rows], y[rows], eval_set=eval_set)
        assert ("crosses" in estimator.model_) == has_crosses
        reported = estimator.history_[estimator.best_iteration_ - 1]["validation_loss"]
        assert reported == pytest.approx(loss_of(estimator, *eval_set), rel=1e-6)


def test_a_side_tables_columns_are_crossed_too():
    (table, y), (new, y_new) = regression_rows(25_000), regression_rows(3000, seed=1)
    users = {"user": pd.DataFrame({"user": np.arange(2400), "a": np.arange(2400) % 12})}

    def by_user(rows):
        return rows.drop(columns="a").assign(user=rows["a"] + 12 * (np.arange(len(rows)) % 200))

    estimator = FMRegressor(**AUTO, categorical=["user"]).fit(by_user(table), y, side_tables=users)
    assert loss_of(estimator, by_user(new), y_new) < 1.5 * 0.5**2
