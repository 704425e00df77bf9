"""One suite for every model and gradient solver: a new table entry joins it by itself."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import samples
from support.quality import constant_loss, loss_of

from fieldwise import load
from fieldwise.model.terms import TERMS
from fieldwise.solvers.sgd.kernel import RULES


@pytest.fixture(params=itertools.product(TERMS, RULES), ids="-".join)
def settings(request):
    model, solver = request.param
    return {"model": model, "solver": solver, "n_jobs": 1}  # threads only wait on so few rows


@pytest.mark.parametrize("loss", samples.TASKS)
def test_defaults_beat_a_constant_on_ids_beside_a_raw_price(settings, loss):
    make_estimator, make_data = samples.TASKS[loss]
    estimator = make_estimator(**settings).fit(*make_data(1500))
    table, y = make_data(1000, seed=1)
    assert loss_of(estimator, table, y) < 0.85 * constant_loss(loss, y)


@pytest.mark.parametrize("loss", samples.TASKS)
def test_the_reported_validation_loss_is_that_of_the_kept_model(settings, loss):
    make_estimator, make_data = samples.TASKS[loss]
    validation = make_data(300, seed=1)
    estimator = make_estimator(**settings).fit(*make_data(), eval_set=validation)
    reported = [epoch["validation_loss"] for epoch in estimator.history_]
    assert reported[estimator.best_iteration_ - 1] == min(reported)
    assert loss_of(estimator, *validation) == pytest.approx(min(reported), abs=1e-6)


def test_an_unscaled_matrix_trains_stably(settings):
    rng = np.random.default_rng(0)
    unit = rng.normal(size=(1000, 4))
    matrix, y = unit * [1e-6, 1, 5e4, 1e3] + [0, 0, 1e5, 1.7e9], unit.sum(axis=1) * 1e6
    assert samples.regressor(**settings).fit(matrix, y).score(matrix, y) > 0.8


@pytest.mark.parametrize("loss", samples.TASKS)
@pytest.mark.parametrize("learning_rate", [30, 1e6, 1e300])
@pytest.mark.filterwarnings("error")
def test_a_far_too_large_step_gives_a_finite_model_or_is_named(settings, loss, learning_rate):
    make_estimator, make_data = samples.TASKS[loss]
    table, y = make_data()
    estimator = make_estimator(**settings, learning_rate=learning_rate)
    try:
        estimator.fit(table, y)
    except ValueError as error:
        assert "learning_rate" in str(error)
        assert not hasattr(estimator, "intercept_")
    else:
        assert np.isfinite(estimator.raw_score(table)).all()


def test_one_seed_gives_one_model(settings):
    table, y = samples.clicks()
    settings = settings | {"n_jobs": None}  # the search's trials run side by side
    first, again, other = (
        samples.classifier(**settings, random_state=seed).fit(table, y).raw_score(table)
        for seed in (0, 0, 1)
    )
    assert_array_equal(first, again)
    assert (first != other).any()


def test_a_row_scores_alike_alone_and_under_other_category_codes(settings):
    table, y = samples.clicks()
    table = samples.with_tags(table).astype({"city": "category"})
    estimator = samples.classifier(**settings).fit(table, y)
    in_z = (table["city"] == "z").to_numpy()
    only_z = table[in_z].assign(city=pd.Categorical(["z"] * in_z.sum()))
    assert_array_equal(estimator.raw_score(only_z), estimator.raw_score(table)[in_z])
    assert estimator.raw_score(table[5:6]) == estimator.raw_score(table)[5]
    assert estimator.predict_proba(table[:0]).shape == (0, 2)


def test_unseen_ids_and_missing_cells_score_finitely_and_alike(settings):
    table, y = samples.clicks()
    estimator = samples.classifier(**settings).fit(table, y)
    rows = table.iloc[[0] * 4].assign(user=["new", "newer", None, np.nan], price=np.nan)
    scores = estimator.raw_score(rows)
    assert np.isfinite(scores).all()
    assert_array_equal(scores, estimator.raw_score(rows)[[1, 0, 3, 2]])


@pytest.mark.parametrize("loss", ["softmax", "squared"])
def test_saved_and_pickled_models_predict_and_go_on_training_alike(settings, loss, tmp_path):
    make_estimator, make_data = samples.TASKS[loss]
    table, y = make_data()
    estimator = make_estimator(**settings).fit(table, y)
    estimator.save(tmp_path / "model.fm")
    copies = [load(tmp_path / "model.fm"), pickle.loads(pickle.dumps(estimator))]
    before, later = estimator.raw_score(table), table.replace({"u1": "u100"})
    after = estimator.partial_fit(later, y).raw_score(later)
    for copy in copies:
        assert copy.get_params() == estimator.get_params()
        assert_array_equal(copy.raw_score(table), before)
        assert_array_equal(copy.partial_fit(later, y).raw_score(later), after)


def test_partial_fit_learns_new_ids_and_keeps_the_rest(settings, tmp_path):
    table, y = samples.ratings()
    samples.regressor(**settings).fit(table, y).save(tmp_path / "model.fm")
    estimator = load(tmp_path / "model.fm")
    before = dict(zip(estimator.encoded_names_, estimator.linear_weights_, strict=True))
    day = table.assign(user=["fan", "critic"] * 300, item=[50, 50, 51] * 200)
    estimator.partial_fit(day, np.tile([60, 0], 300))
    after = dict(zip(estimator.encoded_names_, estimator.linear_weights_, strict=True))
    fan, critic = estimator.predict(day[:2].assign(city="x", price=1.0))
    assert fan > critic + 20
    assert {"user=fan", "item=51"} <= after.keys() - before.keys()
    old = [name for name in before if name.startswith(("user=u", "item=3"))]
    assert_array_equal([after[name] for name in old], [before[name] for name in old])


def test_a_vanishing_step_of_partial_fit_leaves_old_scores_in_place(settings):
    table, y = samples.grades()
    estimator = samples.classifier(**settings).fit(table, y)
    before = estimator.raw_score(table)
    estimator.set_params(learning_rate=1e-9).partial_fit(table.replace({"u1": "u100"}), y)
    assert_allclose(estimator.raw_score(table), before, atol=1e-4)


def test_a_stream_of_small_batches_is_learned(settings):
    estimator = samples.classifier(**settings)
    for day in range(20):
        estimator.partial_fit(*samples.clicks(200, seed=day), classes=[0, 1])
    table, y = samples.clicks(1000, seed=99)
    assert loss_of(estimator, table, y) < 0.85 * constant_loss("logistic", y)
    assert [epoch["epoch"] for epoch in estimator.history_] == list(range(1, 21))


@pytest.mark.parametrize("loss", samples.TASKS)
def test_racing_threads_learn_as_well_as_one(settings, loss, monkeypatch):
    monkeypatch.setattr("fieldwise.solvers.sgd.epochs._MIN_HOGWILD_COST", 0)
    make_estimator, make_data = samples.TASKS[loss]
    train, test = make_data(6000), make_data(1000, seed=1)
    estimator = make_estimator(**settings, early_stopping=False, max_iter=8)
    one, two = (loss_of(estimator.set_params(n_jobs=n).fit(*train), *test) for n in (1, 2))
    assert two < one + 0.15 * constant_loss(loss, test[1])
