"""Splines, ids that are quantities too, and Unix times: in a batch, one row, files and ONNX."""

import datetime as dt
from functools import cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from onnxruntime import InferenceSession
from support import samples, zoo

from fieldwise import Files, FMRegressor, load
from fieldwise.encoding.column_encoders import ID_READING, BinEncoder, SplineEncoder, Vocabulary
from fieldwise.encoding.roles import EncodingSettings, find_knots
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.encoding.tables import TICKS_PER_SECOND
from fieldwise.serving.table_rows import TableRowEncoder

finite = st.floats(allow_nan=False, allow_infinity=False)
any_knots = st.lists(finite, min_size=1, max_size=8, unique=True).map(np.sort)


def create_spline(knots):
    return TableEncoder([SplineEncoder("c", "number", np.array(knots, float))])


def as_column(numbers):
    return pa.table({"c": pa.array(numbers, pa.float64())})


# Splines


@given(st.sets(st.integers(-50, 50), min_size=1, max_size=8), st.lists(st.floats(-60, 60)))
def test_each_knots_feature_is_a_hat_function(knots, numbers):
    knots = sorted(knots)
    numbers = [*numbers, *knots, -np.inf, np.inf]
    hats = [np.interp(numbers, knots, heights) for heights in np.eye(len(knots))]
    encoded = create_spline(knots).to_matrix(as_column(numbers)).toarray()
    assert_allclose(encoded, np.transpose([np.zeros(len(numbers)), *hats]), atol=1e-7)


@given(any_knots, st.lists(st.floats()))
@example(np.array([0, 5e-324]), [0])
@example(np.array([-1.7e308, 1.7e308]), [1e308, np.nan])
@example(np.array([0.0, 1]), [1e-60, 1 - 1e-12])
def test_a_number_has_positive_values_that_sum_to_one_and_the_same_alone(knots, numbers):
    encoder, numbers = create_spline(knots), [*numbers, *knots.tolist()]
    rows, row_encoder = encoder.encode(as_column(numbers), False), TableRowEncoder(encoder, False)
    for at, number in enumerate(numbers):
        row, (features, values, _) = rows.slice(at, at + 1), row_encoder.encode({"c": number})
        assert (row.values > 0).all() and row.values.sum() == pytest.approx(1)
        assert_array_equal(features, row.features)
        assert_array_equal(values, row.values)


@given(st.lists(finite, min_size=1, max_size=200), st.integers(2, 16))
def test_knots_rise_and_are_numbers_of_the_column(numbers, n_knots):
    knots = find_knots(np.array(numbers), n_knots)
    assert len(knots) <= n_knots and (knots[1:] > knots[:-1]).all() and set(knots) <= set(numbers)


@pytest.mark.parametrize("reading", ["number", "time", ID_READING])
def test_the_features_of_a_column_have_different_names(reading):
    close = 1.7e9 + np.arange(4) / 1e4
    encoders = [BinEncoder("c", reading, close), SplineEncoder("c", reading, close)]
    if reading == ID_READING:
        encoders.insert(0, Vocabulary("c", False, pa.array([1_700_000_000])))
    names = TableEncoder(encoders).feature_names()
    assert len(set(names)) == len(names)


def test_the_knots_follow_all_rows_and_not_the_sample():
    sample, targets = as_column(np.arange(100) + 0.5), np.zeros(100)
    for n_rows, n_knots in (None, 5), (400, 10):
        encoder = TableEncoder.fit(sample, targets, EncodingSettings(n_rows=n_rows), 1)
        assert len(encoder.column_encoders[0].knots) == n_knots


def test_out_of_core_a_column_has_as_many_knots_as_in_memory(tmp_path):
    cells = np.random.default_rng(0).normal(size=(8000, 31)).round(3)
    pd.DataFrame(cells).add_prefix("c").to_csv(tmp_path / "rows.csv", index=False)
    estimator = samples.regressor(model="linear", max_iter=1)
    n_features = len(estimator.fit(tmp_path / "rows.csv", "c0").encoded_names_)
    estimator.fit(Files(tmp_path / "rows.csv", memory="1MB"), "c0")
    assert len(estimator.encoded_names_) == n_features


# Every path


@cache
def fit_numbers(model="fm"):
    estimator = zoo.case(f"{model} numbers").estimator
    assert {"size=7", "size~39", "at.hour=3", "shop.area~(missing)"} <= {*estimator.encoded_names_}
    estimator.to_onnx(zoo.folder() / "numbers.onnx")
    return estimator, InferenceSession(zoo.folder() / "numbers.onnx")


ROW = {"size": 7, "shop": 3, "price": 2.5, "at": 1_650_000_000_000}
SIZES = [None, "", "guest_7", "7", "7.0", "007", " 7", "7.5", "1e1", "1e999", "nan", "inf", "TRUE"]
SIZES += [False, np.float32(7.1), np.int8(7), 2**70, dt.date(2020, 1, 2), "٧", "7\n", "-"]
MOMENTS = [None, "1650000000000", dt.datetime(2022, 2, 28, 23, 59, 59), 1_651_363_200_000 - 1]
rows = st.fixed_dictionaries(
    {
        "size": st.sampled_from(SIZES) | st.integers(-5, 50) | st.floats() | st.text(max_size=3),
        "shop": st.integers(0, 220),
        "price": st.none() | st.floats() | st.floats(0, 5),
        "at": st.sampled_from(MOMENTS) | st.integers(-(10**12), 3 * 10**12) | st.floats(),
    }
)


def check_every_path(model, row):
    estimator, session = fit_numbers(model)
    [expected] = estimator.raw_score([row])
    [exported] = session.run(["raw_score"], estimator.onnx_inputs([row]))[0]
    assert_allclose([estimator.raw_score_one(row), exported], expected, atol=3e-5)


@pytest.mark.parametrize("model", ["fm", "ffm", "poly2"])
@given(rows)
def test_one_row_and_onnx_equal_the_batch(model, row):
    check_every_path(model, row)


def test_unusual_cells_score_alike_on_every_path():
    for column, cells in ("size", SIZES), ("at", MOMENTS):
        for cell in cells:
            check_every_path("fm", ROW | {column: cell})


def test_the_readings_survive_saving(tmp_path):
    estimator, _ = fit_numbers()
    estimator.save(tmp_path / "model.fm", training_state=False)
    row = ROW | {"size": "guest_7"}
    assert load(tmp_path / "model.fm").predict([row]) == estimator.predict([row])


def test_two_knots_of_one_column_are_no_interaction():
    estimator, _ = fit_numbers()
    pairs = estimator.strongest_pairs(samples.numbers()[0], 10**6)["pair"]
    assert {pair.count("price~") for pair in pairs} == {0, 1}


# Ids that are quantities too


def test_any_text_is_the_rare_id_and_a_missing_number(tmp_path):
    estimator, _ = fit_numbers()
    table = pd.DataFrame([ROW | {"size": size} for size in ("guest_7", "39", "41", None)])
    assert [names[:2] for names in samples.feature_names(estimator, table)] == [
        ["size=(rare)", "size~(missing)"],
        ["size=39", "size~39"],
        ["size=(rare)", "size~39"],
        ["size=(missing)", "size~(missing)"],
    ]
    table.to_csv(tmp_path / "new.csv", index=False)
    assert_array_equal(estimator.predict(tmp_path / "new.csv"), estimator.predict(table))


@pytest.mark.parametrize("solver", ["adagrad", "mcmc"])
def test_partial_fit_learns_an_id_that_is_no_number(solver):
    table, y, _ = samples.numbers()
    table = table[["size", "price"]]
    estimator = samples.regressor(solver=solver, max_iter=20).fit(table, y)
    guests = table[:300].assign(size=["guest_7", "guest_8"] * 150)
    estimator.partial_fit(guests, [9, 1] * 150)
    high, low = estimator.predict(guests[:2].assign(price=1.0))
    assert high > low + 2
    assert samples.feature_names(estimator, [ROW | {"size": 39}])[0][:2] == ["size=39", "size~39"]


def test_an_ids_embedding_is_all_that_its_field_adds():
    estimator, _ = fit_numbers()
    embeddings = estimator.embeddings("size")
    assert set(embeddings.index) == {"(missing)", "(rare)", *range(40)}
    table = [ROW | {"size": size} for size in (None, "guest_7", *embeddings.index[2:])]
    assert_allclose(embeddings, estimator.transform(table)[:, :4], atol=1e-5)


# Unix times


@pytest.mark.parametrize("settings", [{}, {"user_history": ("shop", "size", "at")}])
@pytest.mark.parametrize("unit", TICKS_PER_SECOND)
def test_unix_times_have_the_features_of_their_dates(unit, settings, tmp_path):
    table, y, _ = samples.numbers(300)
    dated = table.assign(at=pd.to_datetime(table["at"] // 1000, unit="s").dt.as_unit(unit))
    counted = dated.assign(at=dated["at"].astype("int64"))
    counted.to_csv(tmp_path / "rows.csv", index=False)
    expected = samples.regressor(max_iter=1, **settings).fit(dated, y)
    actual = samples.regressor(max_iter=1, **settings).fit(counted, y)
    assert_array_equal(actual.encoded_names_, expected.encoded_names_)
    for new in (counted, dated, tmp_path / "rows.csv"):
        assert_allclose(actual.predict(new), expected.predict(dated), 1e-5)


def test_the_default_fit_finds_the_hour_in_unix_times():
    rng = np.random.default_rng(0)
    seconds = rng.integers(1.6e9, 1.7e9, 1000)
    y = seconds // 3600 % 2
    estimator = FMRegressor(max_iter=30, random_state=0).fit({"at": seconds[:800]}, y[:800])
    assert np.std(estimator.predict({"at": seconds[800:]}) - y[800:]) < 0.1
