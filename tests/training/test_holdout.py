import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from fieldwise.encoding.roles import EncodingSettings
from fieldwise.training.groups import Groups
from fieldwise.training.holdout import RowStructure

N_ROWS = 2000
NO_STRATA = np.zeros(N_ROWS)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@given(st.integers(1, N_ROWS), st.floats(0.05, 0.5), st.booleans())
def test_no_group_lies_on_both_sides(n_groups, fraction, has_times):
    rng = np.random.default_rng(n_groups)
    codes = np.sort(rng.integers(n_groups, size=N_ROWS))
    times = np.arange(N_ROWS, dtype=float) if has_times else None
    structure = RowStructure(Groups(codes, "groups", None), times, "day", has_times)
    holdout = structure.split(rng.integers(2, size=N_ROWS), fraction, rng)
    assert_array_equal(np.sort(np.r_[holdout.train, holdout.rows]), np.arange(N_ROWS))
    assert not np.isin(codes[holdout.rows], codes[holdout.train]).any()
    folds = structure.assign_folds(N_ROWS, 5, rng)
    assert not np.diff(folds)[np.diff(codes) == 0].any()


def test_a_forecasts_folds_and_periods_are_spans_of_time(rng):
    times = rng.permutation(N_ROWS).astype(float)
    forecast = RowStructure(None, times, "day", is_forecast=True)
    assert_array_equal(forecast.assign_folds(N_ROWS, 5, rng), times // (N_ROWS / 5))
    assert_array_equal(forecast.periods, 1 + times // (N_ROWS / 10))
    assert RowStructure(None, times, "day").periods is None
    with_gaps = RowStructure(None, np.where(times < 9, np.nan, times), "day", is_forecast=True)
    assert_array_equal(with_gaps.periods == 0, times < 9)


def test_each_class_gives_its_share(rng):
    classes = rng.permutation(np.repeat([0, 1, 2], [1900, 90, 10]))
    holdout = RowStructure().split(classes, 0.2, rng)
    assert_array_equal(np.bincount(classes[holdout.rows]), [380, 18, 2])


@pytest.mark.parametrize(("is_forecast", "latest_weight"), [(True, 0.8), (False, 0.005)])
def test_the_latest_rows_count_most_in_a_forecast(rng, is_forecast, latest_weight):
    times = rng.permutation(N_ROWS).astype(float)
    holdout = RowStructure(None, times, "day", is_forecast).split(NO_STRATA, 0.2, rng)
    latest = holdout.rows[holdout.is_latest]
    assert times[latest].min() > times[holdout.train].max()
    assert holdout.weights.mean() == pytest.approx(1)
    assert np.average(holdout.is_latest, weights=holdout.weights) == pytest.approx(latest_weight)
    assert f"the latest {len(latest)} by 'day'" in holdout.description


@pytest.mark.parametrize("times", [[7], [np.nan], [2023, 2024]])
def test_a_time_with_too_few_values_leaves_a_random_holdout(rng, times):
    structure = RowStructure(None, np.resize(times, N_ROWS).astype(float), "year", True)
    assert structure.split(NO_STRATA, 0.2, rng).description == "400 random rows"


@pytest.mark.parametrize(
    ("is_sorted", "time", "expected"),
    [
        (True, None, ("date", True)),
        (False, None, ("date", False)),
        (False, "date", ("date", True)),
        (True, False, (None, False)),
    ],
)
def test_a_sorted_or_named_time_makes_a_forecast(rng, is_sorted, time, expected):
    dates = np.datetime64("2024-01-01") + rng.integers(300, size=N_ROWS)
    table = pa.table({"date": np.sort(dates) if is_sorted else dates})
    structure = RowStructure.find(table, rng.normal(size=N_ROWS), EncodingSettings(time=time), None)
    assert (structure.time_column, structure.is_forecast) == expected


def test_a_wrong_name_of_groups_is_refused():
    with pytest.raises(ValueError, match="groups names 'usr'; the columns are 'user'"):
        RowStructure.find(pa.table({"user": [1]}), np.zeros(1), EncodingSettings(), "usr")


@pytest.mark.parametrize("sizes", [[1200, 800], [700, 700, 600], [1700, 100, 100, 100]])
def test_a_few_groups_give_a_holdout_and_keep_most_rows_for_training(sizes):
    structure = RowStructure(Groups(np.repeat(np.arange(len(sizes)), sizes), "groups", None))
    for seed in range(20):
        holdout = structure.split(NO_STRATA, 0.2, np.random.default_rng(seed))
        assert 0 < len(holdout.rows) < N_ROWS / 2


def test_a_single_group_gives_no_holdout(rng):
    structure = RowStructure(Groups(np.zeros(N_ROWS, int), "groups", None))
    assert len(structure.split(NO_STRATA, 0.2, rng).rows) == 0


@pytest.mark.parametrize("missing", [np.nan, np.inf])
def test_a_few_rows_with_a_time_do_not_decide_the_holdout(rng, missing):
    times = np.r_[np.full(N_ROWS - 20, missing), np.arange(20)]
    holdout = RowStructure(None, times, "day", True).split(NO_STRATA, 0.2, rng)
    assert len(holdout.rows) == pytest.approx(400, abs=5)
    assert 0 < np.average(holdout.is_latest, weights=holdout.weights) < 0.02


def test_nulls_do_not_make_shuffled_times_look_sorted(rng):
    dates = np.datetime64("2024-01-01") + rng.integers(300, size=N_ROWS)
    table = pa.table({"date": pa.array(dates, mask=rng.random(N_ROWS) < 0.8)})
    structure = RowStructure.find(table, rng.normal(size=N_ROWS), EncodingSettings(), None)
    assert (structure.time_column, structure.is_forecast) == ("date", False)
