"""Bad input gets an error that names the cause, and costs no fitted model."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.exceptions import NotFittedError
from support import samples

from fieldwise.progress import Progress

TABLE, Y = samples.clicks(200)
ONES = np.ones(200)


def spoilt(values, cell):
    return [*values[:6].tolist(), cell, *values[7:].tolist()]


BAD_CALLS = [
    ({"y": spoilt(Y, np.nan)}, "y holds a missing value .* in row 7"),
    ({"y": spoilt(Y, None)}, "y holds a missing value .* in row 7"),
    ({"y": pd.Series(spoilt(Y, None), dtype="Int64")}, "y holds a missing value .* in row 7"),
    ({"y": pl.Series(spoilt(Y, None))}, "y holds a missing value .* in row 7"),
    ({"y": spoilt(Y, np.inf)}, "y holds inf in row 7"),
    ({"y": Y[1:]}, "X has 200 rows, but y has 199"),
    ({"y": None}, "y is None"),
    ({"y": "click"}, "no target column 'click'; the columns are 'user'"),
    ({"X": TABLE[:0], "y": []}, "the table is empty"),
    ({"sample_weight": ONES[1:]}, "X has 200 rows, but sample_weight has 199"),
    ({"sample_weight": spoilt(ONES, -1)}, "sample_weight holds -1.0 in row 7"),
    ({"sample_weight": spoilt(ONES, np.nan)}, "sample_weight holds a missing value"),
    ({"sample_weight": 0 * ONES}, "every sample_weight is zero"),
    ({"eval_set": TABLE}, r"eval_set must be \(X, y\)"),
    ({"eval_set": (TABLE[["user"]], Y)}, "eval_set: the table lacks the columns 'item'"),
    ({"eval_set": (TABLE, Y[1:])}, "eval_set: X has 200 rows, but y has 199"),
    ({"eval_set": (TABLE.assign(price="free"), Y)}, "eval_set: column 'price', row 1"),
]


def check_refusal(estimator, method, error, message, **arguments):
    before, names = estimator.raw_score(TABLE), estimator.encoded_names_.tolist()
    with pytest.raises(error, match=message):
        getattr(estimator, method)(**{"X": TABLE.replace({"u1": "new"}), "y": Y} | arguments)
    assert_array_equal(estimator.raw_score(TABLE), before)
    assert estimator.encoded_names_.tolist() == names


@pytest.mark.parametrize("make_estimator", [samples.classifier, samples.regressor])
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize(("arguments", "message"), BAD_CALLS)
def test_bad_data_is_named(make_estimator, method, arguments, message):
    check_refusal(make_estimator().fit(TABLE, Y), method, ValueError, message, **arguments)


@pytest.mark.parametrize(
    ("make_estimator", "y", "message"),
    [
        (samples.classifier, ONES, "only one class"),
        (samples.classifier, np.arange(200) / 7, "y is continuous"),
        (samples.classifier, pd.Series(spoilt(Y, "a")), "y mixes int and str"),
        (samples.classifier, spoilt(Y.astype(str), np.nan), "a missing value .* in row 7"),
        (samples.regressor, spoilt(Y, "a"), "y must hold numbers"),
        (samples.poisson_regressor, spoilt(Y, -1), "y holds -1 in row 7"),
        (samples.poisson_regressor, 0 * ONES, "needs a count above zero"),
    ],
)
def test_targets_that_do_not_suit_the_task_are_named(make_estimator, y, message):
    check_refusal(make_estimator().fit(TABLE, Y), "fit", ValueError, message, y=y)


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "deep"},
        {"solver": "adam"},
        {"n_factors": 0},
        {"n_factors": 2.5},
        {"max_iter": -1},
        {"learning_rate": np.nan},
        {"l1": 1},
        {"l2": -1},
        {"fit_linear": "no"},
        {"validation_fraction": 1},
        {"validation_fraction": 1e-9},
        {"eval_metric": "f1"},
        {"class_weight": {"yes": 2}},
        {"class_weight": {1: -2}},
        {"class_weight": {0: 0, 1: 0}},
        {"class_weight": np.ones(2)},
        {"categorical": 2.5},
        {"hash_size": 2**31},
        {"n_jobs": 0},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        samples.classifier(**settings).fit(TABLE, Y)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "ffm"}, "cannot turn model='fm' into 'ffm'"),
        ({"n_factors": 4}, "cannot change n_factors from 3"),
        ({"loss": "poisson"}, "cannot change loss from 'squared'"),
        ({"learning_rate": 1e9}, r"diverged .* learning_rate=1e\+09 is too large"),
    ],
)
def test_partial_fit_refuses_settings_that_it_cannot_go_on_with(settings, message):
    estimator = samples.regressor().fit(TABLE, Y).set_params(**settings)
    check_refusal(estimator, "partial_fit", ValueError, message)


def test_partial_fit_refuses_a_new_class_and_a_missing_column():
    estimator = samples.classifier().fit(TABLE, Y)
    check_refusal(estimator, "partial_fit", ValueError, "row 7 .* are 0, 1", y=spoilt(Y, 2))
    check_refusal(estimator, "partial_fit", ValueError, "classes must stay", classes=[0, 1, 2])
    check_refusal(estimator, "partial_fit", ValueError, "'user'", X=TABLE.drop(columns="user"))


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_an_interrupt_leaves_the_model_and_its_training_state(method, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    estimator, twin = (samples.classifier().fit(TABLE, Y) for _ in range(2))
    with monkeypatch.context() as patch:
        patch.setattr(Progress, "advance", interrupt)
        check_refusal(estimator, method, KeyboardInterrupt, None)
    after, expected = (one.partial_fit(TABLE, Y).raw_score(TABLE) for one in (estimator, twin))
    assert_array_equal(after, expected)


def test_predicting_needs_a_fit_and_the_trained_columns():
    with pytest.raises(NotFittedError, match="call fit first"):
        samples.classifier().predict(TABLE)
    with pytest.raises(ValueError, match=r"lacks the column 'city' .* it has 'user', 'item'"):
        samples.classifier().fit(TABLE, Y).predict(TABLE.drop(columns="city"))


def test_a_table_without_columns_is_refused():
    with pytest.raises(ValueError, match=r"no rows|0 columns"):
        samples.classifier().fit(TABLE[[]], Y)


def test_a_model_too_large_for_memory_states_its_bytes_before_allocating(monkeypatch):
    monkeypatch.setattr("fieldwise.kernels.memory.read_memory_limit", lambda: 8 * 2**30)
    matrix = sparse.eye_array(200, 600_000, format="csr")
    estimator = samples.classifier(model="ffm", n_factors=64, fields=np.arange(600_000) % 90)
    sizes = "600,000 features, 90 fields and 64 factors"
    with pytest.raises(MemoryError, match=rf"{sizes} needs 13,8\d\d,\d\d\d,\d\d\d bytes"):
        estimator.fit(matrix, Y)
