"""Uneven weights, outliers, and batches that differ from the earlier ones."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from support import samples
from support.quality import constant_loss, loss_of

from fieldwise import FMClassifier, FMRegressor


def test_many_small_batches_do_not_shrink_the_factors():
    table, y = samples.ratings(6000)
    test, estimator = samples.ratings(3000, seed=1), samples.regressor(solver="mcmc", max_iter=60)
    before = loss_of(estimator.fit(table[:4000], y[:4000]), *test)
    for first in range(4000, 6000, 100):
        estimator.partial_fit(table[first : first + 100], y[first : first + 100])
    assert loss_of(estimator, *test) < 1.1 * before


@pytest.mark.parametrize("model", ["auto", "linear"])
def test_a_shifted_second_half_moves_predictions_part_of_the_way(model):
    table, scores = samples.crossed(4000)
    y = scores + np.random.default_rng(0).normal(size=4000)
    estimator = FMRegressor(model, random_state=0).fit(table[:2000], y[:2000])
    before = estimator.predict(table).mean()
    after = estimator.partial_fit(table[2000:], y[2000:] + 4).predict(table).mean()
    assert 1 < after - before < 2.2  # under half, since the shift also makes these rows look noisy


def test_new_ids_with_far_larger_targets_are_learned():
    table, y, _ = samples.films(6000)
    later = table[4000:] + 1000
    estimator = FMRegressor(n_factors=3, random_state=0).fit(table[:4000], y[:4000])
    estimator.partial_fit(later, y[4000:] + 1000)
    assert np.median(estimator.predict(later)) == pytest.approx(1000, abs=20)


def test_a_violated_functional_dependency_is_learned_from_the_rows():
    table, y, _ = samples.films(12_000)
    plan = np.where(np.arange(12_000) < 3000, table["user"], np.arange(12_000)) % 3
    table, y = table.assign(plan=plan), y + plan
    estimator, test = FMRegressor(n_factors=3, random_state=0), (table[9000:], y[9000:])
    at_once = loss_of(estimator.fit(table[:9000], y[:9000]), *test)
    estimator.fit(table[:3000], y[:3000])
    for batch in (slice(3000, 6000), slice(6000, 8997), slice(8997, 9000)):
        estimator.partial_fit(table[batch], y[batch])
    assert loss_of(estimator, *test) < 1.06 * at_once


@pytest.mark.parametrize("solver", ["mcmc", "als"])
def test_a_one_hot_field_may_be_empty_in_later_rows(solver):
    rng = np.random.default_rng(0)
    X = np.hstack([np.eye(n)[rng.integers(n, size=9000)] for n in (12, 10)])
    X[3000::4, 12:] = 0
    y = X @ rng.normal(size=22) + (X[:, :12] @ rng.normal(size=12)) * X[:, 12:17].sum(axis=1)
    y += rng.normal(0, 0.5, 9000)
    estimator = samples.regressor(solver=solver, fields=[0] * 12 + [1] * 10)
    X, test = sparse.csr_array(X), (sparse.csr_array(X[7000:]), y[7000:])
    estimator.fit(X[:3000], y[:3000])
    for batch in (slice(3000, 5000), slice(5000, 7000)):
        estimator.partial_fit(X[batch], y[batch])
    assert loss_of(estimator, *test) < 1.15 * 0.5**2


@pytest.mark.parametrize("solver", ["mcmc", "als"])
@pytest.mark.parametrize("weight", [0.2, 5])
def test_weights_mean_the_same_in_every_call(solver, weight):
    rng = np.random.default_rng(0)
    table, noise = pd.DataFrame({"id": rng.integers(5, size=2000)}), rng.normal(size=2000)
    estimator = FMRegressor("linear", solver=solver, random_state=0)
    estimator.fit(table, noise, np.full(2000, 10))
    estimator.partial_fit(table, noise + 0.3, np.full(2000, 10 * weight))
    shift = estimator.predict(table).mean() - noise.mean()
    assert shift == pytest.approx(0.3 * weight / (1 + weight), abs=0.02)


def test_one_huge_weight_is_one_row_of_evidence():
    (table, y), test = samples.ratings(3000), samples.ratings(2000, seed=1)
    weights = np.append(1000, np.ones(2999))
    lower, upper = FMRegressor(random_state=0).fit(table, y, weights).predict_interval(test[0])
    assert np.mean((lower < test[1]) & (test[1] < upper)) > 0.8


def test_balanced_class_weights_find_a_rare_class():
    table, scores = samples.signal(9000)
    y = np.random.default_rng(0).logistic(size=9000) + scores > 7
    estimator = FMClassifier(class_weight="balanced", random_state=0).fit(table[:3000], y[:3000])
    assert estimator.predict(table[3000:])[y[3000:]].mean() > 0.35


def test_one_outlying_target_is_not_taken_for_its_ids_weight():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"id": rng.integers(300, size=6000).astype(str)})
    y = np.append(1000, rng.normal(size=5999))
    estimator = FMRegressor(random_state=0).fit(table[:3000], y[:3000])
    assert loss_of(estimator, table[3000:], y[3000:]) < 2 * constant_loss("squared", y[3000:])


def test_an_unseen_item_of_a_list_widens_the_interval():
    rng = np.random.default_rng(0)
    tags = rng.integers(50, size=(3000, 1))
    y = rng.normal(size=50)[tags[:, 0]] + rng.normal(0, 0.3, 3000)
    estimator = FMRegressor(random_state=0).fit({"tags": tags.tolist()}, y)
    stds = estimator.predict({"tags": [[1], [99]]}, return_std=True)[1]
    assert stds == pytest.approx([0.3, 1], rel=0.25)
