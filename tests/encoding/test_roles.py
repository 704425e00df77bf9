"""Guessing, and being told, how to read a column."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import samples

from fieldwise.encoding.column_encoders import N_BINS, find_quantile_edges

RNG = np.random.default_rng(0)
WHOLE = RNG.integers(100, size=5000)
BY_SIZE = WHOLE / 30 + RNG.normal(size=5000)
BY_IDENTITY = RNG.normal(size=100)[WHOLE] + RNG.normal(size=5000)


@pytest.mark.parametrize(
    ("name", "cells", "y", "settings", "reading"),
    [
        ("age", WHOLE, BY_SIZE, {}, "numbers in"),
        ("shop", WHOLE, BY_IDENTITY, {}, "100 ids"),
        ("shop", WHOLE * 1.0, BY_IDENTITY, {}, "100 ids"),
        ("shop_id", WHOLE, BY_SIZE, {}, "100 ids"),
        ("shop", pd.Categorical(WHOLE), BY_SIZE, {}, "100 ids"),
        ("stars", WHOLE % 5, BY_SIZE, {}, "5 ids"),
        ("price", WHOLE + 0.5, BY_IDENTITY, {}, "numbers in"),
        ("wait", pd.to_timedelta(WHOLE, "s"), BY_IDENTITY, {}, "numbers in"),
        ("day", pd.to_datetime(WHOLE, unit="D"), BY_SIZE, {}, "dates in 32 bins, weekday"),
        ("age", WHOLE, BY_SIZE, {"categorical": ["age"]}, "100 ids"),
        ("shop", WHOLE.astype(str), BY_IDENTITY, {"numeric": "shop"}, "numbers in"),
        ("shop", WHOLE, BY_IDENTITY, {"continuous": "shop"}, "a real value"),
    ],
)
def test_the_summary_shows_how_a_column_is_read(name, cells, y, settings, reading):
    model = samples.regressor(model="linear", max_iter=1, **settings)
    model.fit(pd.DataFrame({name: cells}), y)
    assert f"  {name}  {reading}" in model.summary()


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=200))
def test_edges_rise_and_leave_no_bin_empty(numbers):
    edges = find_quantile_edges(np.array(numbers), N_BINS)
    assert len(edges) < N_BINS
    assert (edges[1:] > edges[:-1]).all()
    assert set(np.searchsorted(edges, numbers, "right")) == set(range(len(edges) + 1))


def test_one_very_frequent_value_leaves_bins_for_the_rest():
    numbers = np.concatenate([np.zeros(9000), np.arange(1, 1001)])
    assert len(find_quantile_edges(numbers)) > 20


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"numeric": "cost"}, "numeric names 'cost'; the columns are 'user'"),
        ({"numeric": "item", "categorical": "item"}, "'item' is in both categorical and numeric"),
        ({"numeric": "city"}, "column 'city', row 1 .* is not a number"),
        ({"fields": [0, 0, 1, 1]}, "fields is for matrices"),
    ],
)
def test_impossible_roles_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        samples.classifier(**settings).fit(*samples.clicks())
