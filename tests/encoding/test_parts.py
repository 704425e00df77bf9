"""The features that each kind of column gives."""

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


def fitted(cells, **settings):
    model = samples.regressor(model="linear", early_stopping=False, max_iter=1, **settings)
    return model.fit({"c": cells}, np.arange(len(cells)) % 3)


def read(model, cells):
    return samples.feature_names(model, {"c": cells})


def test_missing_cells_and_unseen_ids_have_features_of_their_own():
    names = read(fitted(["a", "b"]), ["b", "new", None, ""])
    assert names == [["c=b"], ["c=(rare)"], ["c=(missing)"], ["c=(missing)"]]


def test_far_apart_ids_take_one_feature_each_and_keep_their_names():
    names = fitted([5, 900, 10**12]).encoded_names_.tolist()
    assert names == ["c=(missing)", "c=(rare)", "c=5", "c=900", "c=1000000000000"]


def test_infrequent_ids_share_the_rare_feature():
    assert read(fitted(["a", "a", "b"], min_frequency=2), ["a", "b"]) == [["c=a"], ["c=(rare)"]]
    many_once = ["a", "a", *(f"once{number}" for number in range(101))]
    assert read(fitted(many_once), ["a", "once7"]) == [["c=a"], ["c=(rare)"]]
    assert read(fitted(many_once, min_frequency=1), ["once7"]) == [["c=once7"]]


def test_hashing_bounds_the_features_and_keeps_equal_ids_together():
    model = fitted([f"id{number}" for number in range(100)], hash_size=16)
    assert len(model.encoded_names_) == 17
    assert read(model, ["12", None]) == [*read(model, [12.0]), ["c=(missing)"]]


@given(st.lists(st.none() | st.lists(st.sampled_from(["a", "b", "new", "", None])), max_size=8))
def test_a_list_is_the_set_of_its_ids(cells):
    names = {"a": "c=a", "b": "c=b", "new": "c=(rare)"}
    expected = [{names[id_] for id_ in cell or [] if id_} or {"c=(missing)"} for cell in cells]
    model, column = fitted([["a"], ["a", "b"]]), pa.array(cells, pa.list_(pa.string()))
    assert list(map(set, read(model, column))) == expected
    assert model.encode({"c": column}).sum() == sum(map(len, expected))


def test_text_in_a_list_column_is_split():
    cells = ["a|b c", "b c, a", "a;b c", "['a', 'b c']", '["a","b c"]', "[]", "", None]
    expected = [["c=a", "c=b c"]] * 5 + [["c=(missing)"]] * 3
    assert read(fitted(cells, lists="c"), cells) == expected
    assert read(fitted([["a", "b c"]] * 2), cells) == expected


def test_lists_in_a_column_of_single_ids_are_refused():
    with pytest.raises(TypeError, match="column 'c' holds lists"):
        fitted(["a", "b"]).predict({"c": [["a"]]})


@given(st.lists(st.floats(allow_nan=False), unique=True), st.lists(st.floats(allow_nan=False)))
def test_binning_equals_a_sorted_search(edges, numbers):
    edges, numbers = np.sort(edges), np.array(numbers + edges)
    assert_array_equal(assign_bins(edges, numbers), np.searchsorted(edges, numbers, "right"))


def test_numbers_beyond_the_training_range_fall_in_the_outer_bins():
    names = read(fitted([0.5, 1.5]), [-np.inf, 1, 1e308, np.nan])
    assert names == [["c=[-inf, 1)"], ["c=[1, inf)"], ["c=[1, inf)"], ["c=(missing)"]]


def test_a_continuous_column_is_standardised_and_bounded():
    model = fitted([10.0, 30.0], continuous="c")
    encoded = model.encode({"c": [10, 25, np.inf, None]}).toarray()
    assert_allclose(encoded, [[0, -1], [0, 0.5], [0, 5], [1, 0]])


@given(st.datetimes(dt.datetime(1900, 1, 1), dt.datetime(2200, 1, 1)))
def test_calendar_parts_equal_the_standard_librarys(moment):
    moment = moment.replace(microsecond=0)
    model = fitted(pd.date_range("2020", periods=20, freq="1001h").to_series())
    expected = [f"c.month={moment.month}", f"c.weekday={moment.isoweekday()}"]
    for cell in (moment, moment.isoformat()):
        assert read(model, [cell])[0][1:] == [*expected, f"c.hour={moment.hour}"]


@pytest.mark.parametrize(
    ("trained_on", "good", "expected"),
    [([0.5, 1.5], " 2.5", "a number"), ([dt.date(2020, 1, 1)] * 2, "2021-02-03", "a date")],
)
def test_an_unreadable_cell_is_named_with_its_column_and_row(trained_on, good, expected):
    with pytest.raises(ValueError, match=f"column 'c', row 40,001 .*'oops' is not {expected}"):
        fitted(trained_on).predict({"c": [good] * 40_000 + ["oops", good]})


@pytest.mark.parametrize("model", ["fm", "ffm"])
def test_encoding_in_chunks_changes_nothing(model, monkeypatch):
    table, y = samples.clicks()
    table = samples.with_tags(table).assign(day=pd.date_range("2020", periods=len(y)))
    estimator = samples.classifier(model=model, continuous="price", max_iter=2)
    whole = estimator.fit(table, y).raw_score(table)
    monkeypatch.setattr(table_encoder, "_CHUNK_ROWS", 77)
    assert_array_equal(estimator.fit(table, y).raw_score(table), whole)
