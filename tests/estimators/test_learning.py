"""What training finds: planted weights, sample weights, zeros and the best epoch."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import log_loss, roc_auc_score
from support import samples, textbook
from support.internals import parameters_of, random_weights

from fieldwise.model.terms import TERMS
from fieldwise.solvers.sgd.kernel import RULES


@pytest.mark.parametrize("model", TERMS)
@pytest.mark.parametrize("solver", RULES)
def test_planted_weights_are_recovered(model, solver):
    rng, fields = np.random.default_rng(0), np.array([0, 0, 1, 1, 2, 2])
    [planted] = parameters_of(random_weights(model, 2, fields, 1, rng))

    def strengths(parameters):  # factors are not unique, but their products are
        pairs = zip(*np.triu_indices(len(fields), 1), strict=True)
        return np.array([textbook.STRENGTHS[model](parameters, *pair, fields) for pair in pairs])

    matrix = rng.normal(size=(4000, len(fields)))
    products = np.multiply(*(matrix[:, side] for side in np.triu_indices(len(fields), 1)))
    y = planted["w0"] + matrix @ planted["w"] + products @ strengths(planted)
    estimator = samples.regressor(model=model, solver=solver, n_factors=4, fields=fields, l2=0)
    estimator.set_params(early_stopping=False, max_iter=100)
    estimator.set_params(learning_rate=0.01 if solver == "sgd" else 0.3)
    [found] = textbook.public_parameters(estimator.fit(matrix, y + rng.normal(0, 0.05, len(y))))
    assert_allclose(found["w0"], planted["w0"], atol=0.02)
    assert_allclose(found["w"], planted["w"], atol=0.02)
    assert_allclose(strengths(found), strengths(planted), atol=0.03)


@pytest.mark.parametrize("model", [model for model in TERMS if model != "linear"])
def test_interactions_of_ids_beat_the_linear_model(model):
    train, test = samples.ratings(3000), samples.ratings(1000, seed=1)
    linear, paired = (samples.regressor(model=name).fit(*train) for name in ("linear", model))
    assert 1 - paired.score(*test) < 0.5 * (1 - linear.score(*test))


@pytest.mark.parametrize("solver", RULES)
@pytest.mark.parametrize(
    ("class_weight", "sample_weight"), [({1: 3}, None), (None, np.tile([1, 3], 1000))]
)
def test_positives_weighted_three_to_one_give_three_quarters(solver, class_weight, sample_weight):
    table, y = {"constant": ["a"] * 2000}, np.tile([0, 1], 1000)
    estimator = samples.classifier(model="linear", solver=solver, class_weight=class_weight)
    estimator.fit(table, y, sample_weight=sample_weight)
    assert estimator.predict_proba(table)[0, 1] == pytest.approx(0.75, abs=0.02)


def test_balanced_classes_count_alike():
    table, y = {"constant": ["a"] * 2000}, np.arange(2000) % 10 == 0
    estimator = samples.classifier(model="linear", class_weight="balanced").fit(table, y)
    assert estimator.predict_proba(table)[0, 1] == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("solver", RULES)
@pytest.mark.parametrize("loss", samples.TASKS)
def test_whole_weights_act_as_repeated_rows_on_average(solver, loss):
    """In place of scikit-learn's exact check: steps on shuffled copies are not one long step."""
    make_estimator, make_data = samples.TASKS[loss]
    table, y = make_data(3000)
    table, weights = table[["item", "city"]], np.where(y <= np.sort(y)[1000], 4, 1)
    copies = np.repeat(np.arange(len(y)), weights)

    def mean_scores(*arguments):
        estimator = make_estimator(model="linear", solver=solver, early_stopping=False, l2=0)
        fits = (estimator.set_params(random_state=seed).fit(*arguments) for seed in range(3))
        return np.mean([fit.raw_score(table) for fit in fits], axis=0)

    repeated = mean_scores(table.iloc[copies], y[copies])
    weighted_gap = np.abs(mean_scores(table, y, weights) - repeated).mean()
    assert weighted_gap < 0.2 * np.abs(mean_scores(table, y) - repeated).mean()


def test_rows_of_weight_zero_count_for_nothing():
    table, y = samples.clicks()
    kept = np.arange(len(y)) % 3 > 0
    weighted = samples.classifier().fit(table, y, sample_weight=kept * 1e300)
    without = samples.classifier().fit(table[kept], y[kept])
    assert_array_equal(weighted.raw_score(table), without.raw_score(table))


def test_l1_leaves_exact_zeros_for_useless_features():
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(2000, 20))
    y = matrix[:, 0] - matrix[:, 1] + matrix[:, 0] * matrix[:, 1] + rng.normal(0, 0.1, 2000)
    estimator = samples.regressor(model="poly2", solver="ftrl", l1=300, early_stopping=False)
    estimator.set_params(max_iter=3).fit(matrix, y)
    assert np.flatnonzero(estimator.linear_weights_).tolist() == [0, 1]
    assert np.argwhere(estimator.pair_weights_.toarray()).tolist() == [[0, 1]]


@pytest.mark.parametrize("solver", RULES)
def test_l2_shrinks_the_weights(solver):
    estimator = samples.regressor(solver=solver, early_stopping=False, max_iter=10)
    free, penalised = (
        np.linalg.norm(estimator.set_params(l2=l2).fit(*samples.ratings()).linear_weights_)
        for l2 in (0, 300)
    )
    assert penalised < 0.5 * free


def test_stopping_on_auc_keeps_the_best_auc_though_the_loss_is_best_elsewhere():
    table, y = samples.clicks(100, seed=1)
    disagreements = 0
    for seed in range(10):
        estimator = samples.classifier(eval_metric="auc", learning_rate=0.2, l2=0)
        estimator.set_params(random_state=seed).fit(*samples.clicks(), eval_set=(table, y))
        areas = [epoch["validation_auc"] for epoch in estimator.history_]
        losses = [epoch["validation_loss"] for epoch in estimator.history_]
        assert estimator.best_iteration_ == np.argmax(areas) + 1 < estimator.n_iter_
        assert roc_auc_score(y, estimator.raw_score(table)) == pytest.approx(max(areas))
        disagreements += np.argmax(areas) != np.argmin(losses)
    assert disagreements


def test_without_early_stopping_every_epoch_runs_and_the_last_is_kept():
    estimator = samples.classifier(early_stopping=False, max_iter=30)
    estimator.fit(*samples.clicks(), eval_set=samples.clicks(seed=1))
    assert estimator.best_iteration_ == estimator.n_iter_ == 30
    assert estimator.history_[-1]["train_loss"] < estimator.history_[0]["train_loss"]


@pytest.mark.parametrize("solver", RULES)
@pytest.mark.parametrize(("n_rows", "metric"), [(1000, "loss"), (1000, "auc"), (20_000, "auc")])
def test_one_positive_in_a_thousand_trains(solver, n_rows, metric):
    table, y = samples.signal(n_rows)[0], np.arange(n_rows) % 1000 == 0
    estimator = samples.classifier(solver=solver, eval_metric=metric).fit(table, y)
    assert np.isfinite([list(epoch.values()) for epoch in estimator.history_]).all()
    constant = log_loss(y, np.full(n_rows, 0.001))
    assert log_loss(y, estimator.predict_proba(table)) < 1.2 * constant


@pytest.mark.parametrize("value", [0, -7.5, 1e200])
def test_a_constant_target_is_predicted(value):
    table = samples.signal(200)[0]
    assert_allclose(samples.regressor().fit(table, np.full(200, value)).predict(table), value)


def test_a_stream_may_outgrow_the_spread_of_its_first_targets():
    table, y = samples.ratings(3000)
    estimator = samples.regressor().partial_fit(table[:200], np.zeros(200))
    for _ in range(5):
        estimator.partial_fit(table, y)
    assert estimator.score(table, y) > 0.5


@pytest.mark.parametrize("seed", range(8))
def test_a_default_step_that_overshoots_on_counts_is_lowered(seed):
    matrix = np.random.default_rng(seed).normal(size=(200, 10))
    y = 5 + matrix[:, 0] + np.random.default_rng([seed, 1]).uniform(-0.7, 0.7, 200)
    assert samples.poisson_regressor(random_state=seed).fit(matrix, y).score(matrix, y) > 0.5


def test_ffm_does_not_learn_noisy_rows_by_heart_in_a_fixed_number_of_epochs():
    rng = np.random.default_rng(0)
    table = {f"c{n}": (3000 ** rng.random(12_000)).astype(int).astype(str) for n in range(24)}
    table, y = pd.DataFrame(table), rng.random(12_000) < 0.3
    estimator = samples.classifier(model="ffm", early_stopping=False, max_iter=12)
    estimator.fit(table[:8000], y[:8000], eval_set=(table[8000:], y[8000:]))
    losses = [epoch["validation_loss"] for epoch in estimator.history_]
    assert losses[-1] < 1.03 * min(losses)
