"""The features that each kind of column gives, and how its encoders are chosen."""

import datetime as dt

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support import samples

from fieldwise.encoding import table_encoder
from fieldwise.encoding.column_encoders import assign_bins
from fieldwise.encoding.roles import N_BINS, find_quantile_edges

RNG = np.random.default_rng(0)
WHOLE = RNG.integers(100, size=5000)
BY_SIZE = WHOLE / 30 + RNG.normal(size=5000)
BY_IDENTITY = RNG.normal(size=100)[WHOLE] + RNG.normal(size=5000)
MANY = np.arange(5000) % 1000


def fit_on(cells, **settings):
    model = samples.regressor(model="linear", early_stopping=False, max_iter=1, **settings)
    return model.fit({"c": cells}, np.arange(len(cells)) % 3)


def encode_names(model, cells):
    return samples.feature_names(model, {"c": cells})


def test_missing_cells_and_unseen_ids_have_features_of_their_own():
    names = encode_names(fit_on(["a", "b"]), ["b", "new", None, ""])
    assert names == [["c=b"], ["c=(rare)"], ["c=(missing)"], ["c=(missing)"]]


def test_far_apart_ids_take_one_feature_each_and_keep_their_names():
    names = fit_on([5, 900, 10**12]).encoded_names_.tolist()
    assert names == ["c=(missing)", "c=(rare)", "c=5", "c=900", "c=1000000000000"]


def test_infrequent_ids_share_the_rare_feature():
    assert encode_names(fit_on(["a", "a", "b"], min_frequency=2), ["a", "b"]) == [
        ["c=a"],
        ["c=(rare)"],
    ]
    many_once = ["a", "a", *(f"once{number}" for number in range(101))]
    assert encode_names(fit_on(many_once), ["a", "once7"]) == [["c=a"], ["c=(rare)"]]
    assert encode_names(fit_on(many_once, min_frequency=1), ["once7"]) == [["c=once7"]]


def test_hashing_bounds_the_features_and_keeps_equal_ids_together():
    model = fit_on([f"id{number}" for number in range(100)], hash_size=16)
    assert len(model.encoded_names_) == 17
    assert encode_names(model, ["12", None]) == [*encode_names(model, [12.0]), ["c=(missing)"]]


@given(st.lists(st.none() | st.lists(st.sampled_from(["a", "b", "new", "", None])), max_size=8))
def test_a_list_is_the_set_of_its_ids(cells):
    names = {"a": "c=a", "b": "c=b", "new": "c=(rare)"}
    expected = [{names[id_] for id_ in cell or [] if id_} or {"c=(missing)"} for cell in cells]
    model, column = fit_on([["a"], ["a", "b"]]), pa.array(cells, pa.list_(pa.string()))
    assert list(map(set, encode_names(model, column))) == expected
    assert model.encode({"c": column}).sum() == sum(map(len, expected))


def test_text_in_a_list_column_is_split():
    cells = ["a|b c", "b c, a", "a;b c", "['a', 'b c']", '["a","b c"]', "[]", "", None]
    expected = [["c=a", "c=b c"]] * 5 + [["c=(missing)"]] * 3
    assert encode_names(fit_on(cells, lists="c"), cells) == expected
    assert encode_names(fit_on([["a", "b c"]] * 2), cells) == expected


def test_lists_in_a_column_of_single_ids_are_refused():
    with pytest.raises(TypeError, match="column 'c' holds lists"):
        fit_on(["a", "b"]).predict({"c": [["a"]]})


@given(st.lists(st.floats(allow_nan=False), unique=True), st.lists(st.floats(allow_nan=False)))
def test_binning_equals_a_sorted_search(edges, numbers):
    edges, numbers = np.sort(edges), np.array(numbers + edges)
    assert_array_equal(assign_bins(edges, numbers), np.searchsorted(edges, numbers, "right"))


def test_numbers_beyond_the_training_range_take_the_outer_knots():
    names = encode_names(fit_on([0, 2] * 40, numeric="c"), [-np.inf, 1, 1e308, np.nan])
    assert names == [["c~0"], ["c~0", "c~2"], ["c~2"], ["c~(missing)"]]


def test_a_continuous_column_is_standardised_and_bounded():
    model = fit_on([10.0, 30.0], continuous="c")
    encoded = model.encode({"c": [10, 25, np.inf, None]}).toarray()
    assert_allclose(encoded, [[0, -1], [0, 0.5], [0, 5], [1, 0]])


@given(st.datetimes(dt.datetime(1900, 1, 1), dt.datetime(2200, 1, 1)))
def test_calendar_units_equal_the_standard_librarys(moment):
    moment = moment.replace(microsecond=0)
    model = fit_on(pd.date_range("2020", periods=20, freq="1001h").to_series())
    expected = [f"c.month={moment.month}", f"c.weekday={moment.isoweekday()}"]
    for cell in (moment, moment.isoformat()):
        assert encode_names(model, [cell])[0][-3:] == [*expected, f"c.hour={moment.hour}"]


@pytest.mark.parametrize(
    ("trained_on", "good", "expected"),
    [([0.5, 1.5], " 2.5", "a number"), ([dt.date(2020, 1, 1)] * 2, "2021-02-03", "a date")],
)
def test_an_unreadable_cell_is_named_with_its_column_and_row(trained_on, good, expected):
    with pytest.raises(ValueError, match=f"column 'c', row 40,001 .*'oops' is not {expected}"):
        fit_on(trained_on).predict({"c": [good] * 40_000 + ["oops", good]})


@pytest.mark.parametrize("model", ["fm", "ffm"])
def test_encoding_in_chunks_changes_nothing(model, monkeypatch):
    table, y = samples.clicks()
    table = samples.with_tags(table).assign(day=pd.date_range("2020", periods=len(y)))
    estimator = samples.classifier(model=model, continuous="price", max_iter=2)
    whole = estimator.fit(table, y).raw_score(table)
    monkeypatch.setattr(table_encoder, "_CHUNK_ROWS", 77)
    assert_array_equal(estimator.fit(table, y).raw_score(table), whole)


@pytest.mark.parametrize(
    ("name", "cells", "y", "settings", "reading"),
    [
        ("age", WHOLE, BY_SIZE, {}, "numbers on a spline"),
        ("shop", WHOLE, BY_IDENTITY, {}, "100 ids"),
        ("shop", WHOLE * 1.0, BY_IDENTITY, {}, "100 ids"),
        ("shop_id", WHOLE, BY_SIZE, {}, "100 ids"),
        ("shop", pd.Categorical(WHOLE), BY_SIZE, {}, "100 ids"),
        ("shop", MANY, MANY / 700 + RNG.normal(size=1000)[MANY], {}, "1,000 ids\n"),
        ("stars", WHOLE % 5, BY_SIZE, {}, "5 ids"),
        ("price", WHOLE + 0.5, BY_IDENTITY, {}, "numbers on a spline"),
        ("wait", pd.to_timedelta(WHOLE, "s"), BY_IDENTITY, {}, "numbers on a spline"),
        (
            "day",
            pd.to_datetime(WHOLE, unit="D"),
            BY_SIZE,
            {},
            "dates on a spline of 15 knots, weekday",
        ),
        ("time", 10**9 + 864 * WHOLE, BY_SIZE, {}, "Unix times (s) on a spline"),
        ("size", WHOLE, 3 * BY_SIZE + BY_IDENTITY, {}, "100 ids, numbers on a spline"),
        ("age", WHOLE, BY_SIZE, {"categorical": ["age"]}, "100 ids"),
        ("shop", WHOLE.astype(str), BY_IDENTITY, {"numeric": "shop"}, "numbers on a spline"),
        ("shop", WHOLE, BY_IDENTITY, {"continuous": "shop"}, "a real value"),
    ],
)
def test_the_summary_shows_how_a_column_is_read(name, cells, y, settings, reading):
    model = samples.regressor(model="linear", max_iter=1, **settings)
    model.fit(pd.DataFrame({name: cells}), y)
    assert f"  {name}  {reading}" in model.summary() + "\n"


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
