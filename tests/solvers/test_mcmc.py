"""The default fit on the faults of real logs."""

import tracemalloc
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit
from sklearn.metrics import log_loss, root_mean_squared_error

from fieldwise import FMClassifier, FMRegressor
from fieldwise.solvers.gibbs import chain

QUICK = {"random_state": 0, "max_iter": 80}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def make_log(n_rows=2000, seed=0, n_users=300):
    """A table, real targets and labels. All seeds have the same effects."""
    effects, rng = np.random.default_rng(99).normal(0, 0.7, (2, 1000)), np.random.default_rng(seed)
    user, item, site = rng.integers([[n_users], [100], [20]], size=(3, n_rows))
    table = pd.DataFrame({"user": user, "item": item, "site": site}).astype(str)
    table["x"] = x = rng.normal(size=n_rows).round(1)
    scores = effects[0, user] + effects[1, item] + (x > 0) * (site % 2) - 1
    return table, scores + rng.normal(0, 0.5, n_rows), rng.random(n_rows) < expit(scores)


TABLE, Y, LABELS = make_log()
NEW_TABLE, NEW_Y, NEW_LABELS = make_log(4000, seed=1)


def measure_error(model, table=NEW_TABLE, y=NEW_Y):
    return root_mean_squared_error(y, model.predict(table))


def measure_log_loss(model, table=NEW_TABLE, labels=NEW_LABELS):
    return log_loss(labels, model.predict_proba(table))


@pytest.fixture(scope="module")
def regressor():
    return FMRegressor(**QUICK).fit(TABLE, Y)


@pytest.fixture(scope="module")
def classifier():
    return FMClassifier(**QUICK).fit(TABLE, LABELS)


# Copies and entities


@pytest.mark.parametrize("solver", ["mcmc", "adagrad"])
@pytest.mark.parametrize("is_repeated", [LABELS, np.ones(len(LABELS), bool)], ids=["rare", "all"])
def test_repeated_rows_are_not_learned_by_heart(solver, is_repeated):
    rows = np.repeat(np.arange(len(TABLE)), 1 + 2 * is_repeated)
    plain = FMClassifier(solver=solver, **QUICK).fit(TABLE, LABELS, 1 + 2.0 * is_repeated)
    model = FMClassifier(solver=solver, **QUICK).fit(TABLE.iloc[rows], LABELS[rows])
    assert measure_log_loss(model) < 1.05 * measure_log_loss(plain)


def test_near_copies_spoil_neither_the_fit_nor_its_validation_loss(rng, classifier):
    rows = np.repeat(np.arange(len(TABLE)), rng.integers(1, 6, len(TABLE)))
    table = TABLE.iloc[rows].assign(slot=rng.integers(4, size=len(rows)))
    model = FMClassifier(**QUICK).fit(table, LABELS[rows])
    loss = measure_log_loss(model, NEW_TABLE.assign(slot=1))
    assert loss < 1.04 * measure_log_loss(classifier)
    assert model.history_[-1]["validation_loss"] == pytest.approx(loss, rel=0.1)


@pytest.mark.parametrize("is_told", [False, True])
def test_one_label_for_each_entity_counts_once(rng, is_told):
    traits, entity = rng.normal(size=(1600, 3)), np.repeat(np.arange(1600), 5)
    chances = expit(traits @ [1, -0.6, 0.3])[entity]
    labels, is_old = rng.random(1600)[entity] < chances, entity < 600
    table = pd.DataFrame(traits[entity], columns=["a", "b", "c"])
    table["amount"] = rng.normal(size=len(table))
    groups = entity[is_old] if is_told else None
    model = FMClassifier(**QUICK).fit(table[is_old], labels[is_old], groups=groups)
    best = log_loss(labels[~is_old], chances[~is_old])
    assert measure_log_loss(model, table[~is_old], labels[~is_old]) < 1.06 * best


@pytest.mark.parametrize("solver", ["mcmc", "als"])
def test_a_known_entity_keeps_the_label_that_its_id_decides(rng, solver):
    by_user = rng.integers(2, size=300)
    labels, new_labels = (by_user[table.user.astype(int)] for table in (TABLE, NEW_TABLE))
    model = FMClassifier(solver=solver, n_factors=3, **QUICK).fit(TABLE, labels)
    assert measure_log_loss(model, NEW_TABLE, new_labels) < 0.05
    assert model.predict_proba(NEW_TABLE.assign(user="new")).max() < 0.9


def test_a_noise_free_table_of_recurring_cells_is_learned(rng):
    first, second = rng.integers(20, size=(2, 2000))
    table, y = pd.DataFrame({"a": first, "b": second}).astype(str), rng.normal(size=(20, 20))
    model = FMRegressor(**QUICK).fit(table, y[first, second])
    assert measure_error(model, table, y[first, second]) < 0.2


def test_a_noise_free_effect_of_one_hot_ids_is_learned(rng):
    ids, effects = rng.integers(200, size=2000), rng.normal(size=200)
    matrix = sparse.csr_array(np.eye(200)[ids])
    model = FMRegressor(**QUICK).fit(matrix, effects[ids])
    assert measure_error(model, matrix, effects[ids]) < 0.2


# Single faulty cells and columns


def test_a_row_number_changes_little(rng, regressor):
    numbers = rng.permutation(len(TABLE) + len(NEW_TABLE))
    model = FMRegressor(**QUICK).fit(TABLE.assign(row=numbers[: len(TABLE)]), Y)
    error = measure_error(model, NEW_TABLE.assign(row=numbers[len(TABLE) :]))
    assert error < 1.02 * measure_error(regressor)


def test_one_heavy_weight_changes_little(regressor):
    model = FMRegressor(**QUICK).fit(TABLE, Y, np.r_[1e5, np.ones(len(Y) - 1)])
    assert measure_error(model) < 1.03 * measure_error(regressor)


def test_one_mistyped_target_changes_little(regressor):
    model = FMRegressor(**QUICK).fit(TABLE, np.r_[999, Y[1:]])
    assert measure_error(model) < 1.03 * measure_error(regressor)


@pytest.mark.parametrize("change", [{"site": "new"}, {"site": None}, {"x": np.nan}])
def test_an_unseen_id_or_a_first_null_moves_nothing_on_average(regressor, classifier, change):
    for predict in regressor.predict, classifier.predict_proba:
        changed = predict(TABLE.assign(**change))
        assert_allclose(changed.mean(axis=0), predict(TABLE).mean(axis=0), atol=0.005)


@pytest.mark.parametrize("solver", ["mcmc", "als", "adagrad"])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_a_change_in_a_constant_column_of_a_matrix_moves_nothing(rng, solver, form):
    matrix = np.column_stack([rng.normal(size=(1000, 2)), np.tile([7.1, 1, 0], (1000, 1))])
    model = FMRegressor("fm", solver=solver, n_factors=3, **QUICK)
    model.fit(form(matrix), 5 + matrix[:, 0] + rng.normal(size=1000))
    changed = matrix + np.array([0, 0, -5, -1, 3])
    assert_allclose(model.predict(form(changed)), model.predict(form(matrix)), atol=1e-4)


@pytest.mark.parametrize("solver", ["mcmc", "als", "adagrad"])
def test_a_matrix_of_constants_gives_the_mean(solver):
    matrix, model = (
        np.full((len(Y), 2), 3.0),
        FMRegressor("fm", solver=solver, n_factors=3, **QUICK),
    )
    assert_allclose(model.fit(matrix, Y).predict(matrix + 1), Y.mean(), atol=0.1)
    assert np.isfinite(model.partial_fit(matrix * 2, Y).predict(matrix)).all()


# Time


def test_a_later_year_holds_the_latest_level(rng):
    years = rng.integers(2010, 2025, 2000)
    model = FMRegressor(**QUICK).fit({"year": years}, 3 * (years > 2017) + rng.normal(size=2000))
    assert_allclose(model.predict({"year": [2025, 2030]}), 3, atol=0.3)


@pytest.mark.parametrize(("last_rise", "expected"), [(1000, 12), (600, 6)])
def test_a_trend_is_followed_only_if_it_lasts_through_the_latest_rows(rng, last_rise, expected):
    days, start = np.sort(rng.integers(1000, size=2000)), np.datetime64("2020-01-01")
    y = np.minimum(days, last_rise) / 100 + rng.normal(0, 0.5, 2000)
    model = FMRegressor(**QUICK).fit({"date": start + days}, y)
    later = model.predict({"date": start + np.arange(1190, 1210)})
    assert later.mean() == pytest.approx(expected, abs=0.6)


def test_a_forecast_does_not_read_the_time_from_how_often_an_id_occurs(rng):
    """Sessions grow longer as the level rises, and each future session is unseen."""
    lengths = np.repeat(np.arange(1, 13), 40)
    session = np.repeat(np.arange(len(lengths)), lengths)
    y = 3 * (lengths[session] > 4) + rng.normal(0, 0.5, len(session))
    table = pd.DataFrame({"session": session.astype(str), "day": session // 4})
    model = FMRegressor(time="day", **QUICK).fit(table, y)
    assert model.predict({"session": ["new"], "day": [120]}) == pytest.approx([3], abs=0.3)


def test_a_time_may_be_text(rng):
    dates = np.datetime64("2020-01-01") + np.sort(rng.integers(1000, size=600))
    y = np.linspace(0, 5, 600) + rng.normal(size=600)
    from_dates, from_text = (
        FMRegressor(time="when", **QUICK).fit({"when": cells}, y).predict({"when": cells})
        for cells in (dates, dates.astype(str))
    )
    assert_allclose(from_text, from_dates, atol=0.01)


# Crosses and chains


def test_the_keys_of_the_crosses_stay_within_their_bound(rng, monkeypatch):
    ids = rng.integers(40, size=(5, 4000))
    y = sum(rng.normal(size=(40, 40))[pair] for pair in combinations(ids, 2))
    table = pd.DataFrame(ids.T.astype(str)).add_prefix("id")
    assert FMRegressor(**QUICK).fit(table, y)._fit.model.n_combinations > 2 * len(y)
    monkeypatch.setattr(chain, "_MAX_CROSS_KEYS", 0)
    assert len(y) < FMRegressor(**QUICK).fit(table, y)._fit.model.n_combinations <= 2 * len(y)


def test_twin_chains_give_one_model_on_any_threads_and_it_is_as_good(regressor, monkeypatch):
    monkeypatch.setattr(chain, "_MIN_SCORES_FOR_TWINS", 0)
    first, second = (FMRegressor(n_jobs=n_jobs, **QUICK).fit(TABLE, Y) for n_jobs in (1, 3))
    assert_array_equal(first.predict(NEW_TABLE), second.predict(NEW_TABLE))
    assert first.n_iter_ == QUICK["max_iter"]
    assert measure_error(first) == pytest.approx(measure_error(regressor), rel=0.01)


# Settings and validation


@pytest.mark.parametrize(
    "settings",
    [
        {"eval_metric": "auc"},
        {"early_stopping": True},
        {"early_stopping": False},
        {"validation_fraction": 0.3},
    ],
)
def test_a_setting_does_not_swap_the_model(classifier, settings):
    model = FMClassifier(**QUICK, **settings).fit(TABLE, LABELS)
    assert "mcmc" in model.summary()
    assert measure_log_loss(model) == pytest.approx(measure_log_loss(classifier), rel=0.02)


def test_a_tiny_eval_set_is_measured_but_does_not_steer(regressor):
    table, y = NEW_TABLE[:3], NEW_Y[:3]
    model = FMRegressor(**QUICK).fit(TABLE, Y, eval_set=(table, y))
    assert_array_equal(model.predict(NEW_TABLE), regressor.predict(NEW_TABLE))
    expected = measure_error(model, table, y) ** 2
    assert model.history_[-1]["validation_loss"] == pytest.approx(expected, rel=1e-3)


def test_the_validation_loss_is_that_of_new_rows():
    table, y, _ = make_log(3000, n_users=1000)  # whose training loss is far lower
    model = FMRegressor(**QUICK).fit(table, y)
    loss = measure_error(model, *make_log(3000, seed=1, n_users=1000)[:2]) ** 2
    assert 0.95 * loss < model.history_[-1]["validation_loss"] < 1.25 * loss


def test_memory_follows_the_number_of_columns(rng):
    def measure_peak(n_columns):
        table = pd.DataFrame(rng.normal(size=(1000, n_columns))).add_prefix("x")
        tracemalloc.start()
        try:
            FMRegressor(random_state=0, max_iter=40, n_jobs=1).fit(table, rng.normal(size=1000))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    measure_peak(20)  # loads the kernels
    assert measure_peak(240) < 5 * measure_peak(60)
