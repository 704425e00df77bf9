"""A table is read alike whichever library and types hold it."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from support import samples

TEXT = ["b", "a", None, "b"]
WHOLE = [7, None, 2**53 + 1, 2**53]
HUGE = [2**63 + 1, 2**63 + 2, None, 1]
REAL = [0.5, None, 2.25, -1.0]
FLAGS = [True, None, False, True]
MIXED = [1, "a", None, 2.5]
LISTS = [["a", "b", "a"], [], None, [None, "b"]]
DECIMALS = [number and Decimal(str(number)) for number in REAL]
TIMES = [dt.datetime(2020 + n, 3 * n + 1, 5, 7 * n, tzinfo=dt.UTC) for n in range(3)] + [None]


def sliced(cells, kind=None):
    return pa.array([cells[-1], *cells, cells[0]], kind)[1:-1]


def chunked(cells, kind):
    return pa.chunked_array([sliced(cells[:1], kind), pa.array([], kind), sliced(cells[1:], kind)])


def categories(cells, values):
    return chunked(cells, pa.dictionary(pa.int8(), values))


FORMS = {
    "text": [
        TEXT,
        ["b", "a", "", "b"],
        pd.Series(["b", "a", np.nan, "b"], dtype=object),
        pd.Series(TEXT, dtype="string", index=[3, 1, 2, 0]),
        pd.Series(pd.Categorical(TEXT, ["z", "b", "a"])),
        pl.Series(TEXT),
        pl.Series(TEXT, dtype=pl.Categorical),
        pl.Series(TEXT, dtype=pl.Enum(["a", "z", "b"])),
        chunked(TEXT, pa.string_view()),
        sliced(TEXT, pa.large_string()),
        categories(TEXT, pa.string()),
    ],
    "whole numbers": [
        WHOLE,
        [number and str(number) for number in WHOLE],
        pd.Series(WHOLE, dtype="Int64"),
        pd.Series(WHOLE, dtype=object),
        pl.Series(WHOLE, dtype=pl.UInt64),
        pl.Series(WHOLE, dtype=pl.Int128),
        sliced(WHOLE),
        categories(WHOLE, pa.int64()),
        chunked(WHOLE, pa.decimal128(20, 2)),
    ],
    "past int64": [
        HUGE,
        pd.Series(HUGE, dtype="UInt64"),
        pl.Series(HUGE, dtype=pl.UInt64),
        chunked(HUGE, pa.uint64()),
    ],
    "real numbers": [
        REAL,
        pd.Series(REAL, dtype=np.float32),
        pd.Series(REAL, dtype="Float64"),
        pd.Series(DECIMALS),
        pl.Series(REAL).fill_null(np.nan),
        pl.Series(DECIMALS),
        chunked(REAL, pa.float64()),
    ],
    "booleans": [FLAGS, pd.Series(FLAGS, dtype="boolean"), [1, None, 0, 1], sliced(FLAGS)],
    "mixed": [MIXED, ["1", "a", "", "2.5"], pd.Series(MIXED), pl.Series(MIXED, dtype=pl.Object)],
    "dates": [
        TIMES,
        pd.Series(TIMES).dt.tz_convert("Asia/Tokyo"),
        pd.Series(TIMES).dt.tz_localize(None).dt.as_unit("ns"),
        pl.Series(TIMES).dt.convert_time_zone("America/Lima"),
        chunked(TIMES, pa.timestamp("s", "UTC")),
    ],
    "lists": [
        LISTS,
        [("a", "b"), set(), np.nan, "b"],
        pd.Series(LISTS),
        pl.Series(LISTS),
        pl.Series(LISTS, dtype=pl.List(pl.Categorical)),
        chunked(LISTS, pa.list_(pa.string_view())),
        sliced(LISTS, pa.list_view(pa.string())),
        sliced([["a", "b"], [None, None], None, ["b", "b"]], pa.list_(pa.string(), 2)),
    ],
    "nulls": [
        [None] * 4,
        pd.Series([np.nan] * 4),
        pd.Series([None] * 4, dtype="category"),
        pl.Series([None] * 4),
        pl.Series([None] * 4, dtype=pl.String),
        pa.nulls(4, pa.int64()),
    ],
}


def as_table(column):
    makers = {pd.Series: pd.DataFrame, pl.Series: pl.DataFrame, list: dict}
    return makers.get(type(column), pa.table)({"column": column})


def fit_linear(table):
    return samples.classifier(model="linear").fit(table, [0, 1, 1, 0])


@pytest.mark.parametrize(
    ("kind", "form"), [(kind, form) for kind in FORMS for form in range(1, len(FORMS[kind]))]
)
def test_every_form_of_a_column_trains_and_predicts_alike(kind, form):
    plain, other = as_table(FORMS[kind][0]), as_table(FORMS[kind][form])
    expected = fit_linear(plain).raw_score(plain)
    for trained_on, predicted in [(plain, other), (other, plain), (other, other)]:
        assert_array_equal(fit_linear(trained_on).raw_score(predicted), expected)


@pytest.mark.parametrize(
    "convert",
    [
        pl.from_pandas,
        pa.Table.from_pandas,
        pa.RecordBatch.from_pandas,
        lambda table: table.to_dict("list"),
        lambda table: table.to_dict("records"),
        lambda table: table.to_records(index=False),
        lambda table: table.to_numpy(),
    ],
)
def test_every_kind_of_table_gives_the_same_model(convert):
    table, y = samples.clicks()
    table = samples.with_tags(table).mask(np.random.default_rng(0).random((len(y), 5)) < 0.1)
    expected = samples.classifier().fit(table, y).predict_proba(table)
    actual = samples.classifier().fit(convert(table), y).predict_proba(convert(table))
    assert np.isfinite(expected).all()
    assert_array_equal(actual, expected)


def test_columns_are_matched_by_name_and_others_are_ignored():
    table, y = samples.clicks()
    model = samples.classifier().fit(table, y)
    shuffled = table[table.columns[::-1]].assign(extra=[{"not": "readable"}] * len(y))
    assert_array_equal(model.raw_score(shuffled), model.raw_score(table))


@pytest.mark.parametrize(
    ("table", "error", "message"),
    [
        ({"a": [1, 2], "b": [1]}, ValueError, "differ in length: {'a': 2, 'b': 1}"),
        ({"a": "xy"}, ValueError, "column 'a' is one value"),
        ({"a": {0: "x", 1: "y"}}, TypeError, "column 'a' is a dict"),
        ({"a": [{"b": 1}] * 2}, TypeError, "column 'a' has the type struct"),
        ({"a": [[[1]]] * 2}, TypeError, "column 'a' has the type list"),
        ({"a": [1j, 2j]}, TypeError, "column 'a' holds 1j"),
        (pd.DataFrame([[1, 2]] * 2, columns=["a", "a"]), ValueError, "more than one column named"),
        (pl.LazyFrame({"a": [1, 2]}), TypeError, "collect it first"),
    ],
)
def test_an_unreadable_table_is_refused(table, error, message):
    with pytest.raises(error, match=message):
        samples.classifier().fit(table, [0, 1])
