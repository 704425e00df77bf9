"""ONNX Runtime predicts from an exported graph as the estimator does."""

import datetime as dt
import json
from decimal import Decimal
from functools import cache

import numpy as np
import onnx
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from onnxruntime import InferenceSession, SessionOptions
from support import samples, zoo

from fieldwise.exporting import graph


def open_session(estimator, **options):
    path, settings = zoo.folder() / "model.onnx", SessionOptions()
    estimator.to_onnx(path, **options)
    onnx.checker.check_model(path, full_check=True)
    assert {node.domain for node in onnx.load(path).graph.node} <= {"", "ai.onnx.ml"}
    settings.intra_op_num_threads = 1
    return InferenceSession(path, settings)


def raw_scores(session, inputs):
    return session.run(None, inputs)[-1]


@pytest.mark.parametrize(
    ("name", "sparse"),
    [(name, False) for name in zoo.EXPORTABLE] + [(name, True) for name in zoo.MATRICES],
)
def test_the_runtime_predicts_as_the_estimator_does(name, sparse):
    estimator, _, new = zoo.case(name)
    session, inputs = (
        open_session(estimator, sparse=sparse),
        estimator.onnx_inputs(new, sparse=sparse),
    )
    *labels, values, raw = session.run(None, inputs)
    close = {"rtol": 2e-6, "atol": 2e-6 * estimator._task.link.scale}
    assert_allclose(raw, estimator.raw_score(new), **close)
    assert_allclose(values, zoo.predictions(estimator, new), **close)
    if labels:
        assert_array_equal(labels[0], estimator.predict(new))
        classes = session.get_modelmeta().custom_metadata_map["classes"]
        assert json.loads(classes) == estimator.classes_.tolist()
    for n_rows in (0, 1):
        few = {name: array[:n_rows] for name, array in inputs.items()}
        assert_allclose(raw_scores(session, few), raw[:n_rows])


@pytest.mark.parametrize("task", ["squared", "softmax"])
def test_trees_take_the_same_side_of_each_threshold(task):
    rows, continuous = zoo.table(200, 1).drop(columns="day"), ["price", "item.weight"]
    estimator = zoo.fitted(task, rows, "fm", {"item": zoo.ITEMS}, continuous=continuous)
    zoo.with_trees(estimator, rows, n_trees=300)
    estimator._fit.model.trees.thresholds[:2, 0] = np.inf, -np.inf
    session, expected = open_session(estimator), estimator.raw_score(rows)
    for n_rows in (0, 1, 200):
        inputs = {name: array[:n_rows] for name, array in estimator.onnx_inputs(rows).items()}
        tolerance = 1e-5 * estimator._task.link.scale
        assert_allclose(raw_scores(session, inputs), expected[:n_rows], atol=tolerance)


def test_inputs_written_by_hand():
    estimator = zoo.case("ffm table").estimator
    rows = [
        {"user": "TRUE", "item": 77, "day": "1969-12-31 23:00", "price": 2, "tags": ["b", "a"]},
        dict.fromkeys(["user", "item", "day", "price", "tags"]),
    ]
    inputs = {
        "user": np.array(["1.00", ""]),
        "item": np.array(["77.0", ""]),
        "day": np.array(["1969-12-31T23", "NaT"], "datetime64[us]").view("i8"),
        "price": np.array([2, np.nan]),
        "tags": np.array([["a", "", "b", "a"], [""] * 4]),
    }
    session = open_session(estimator)
    assert_allclose(raw_scores(session, inputs), estimator.raw_score(rows), atol=1e-6)
    no_tags = raw_scores(session, inputs | {"tags": inputs["tags"][:, :0]})
    assert_allclose(no_tags[1], estimator.raw_score(rows)[1], atol=1e-6)


def test_an_index_twice_in_a_list_counts_as_their_sum():
    estimator = zoo.case("fwfm sparse").estimator
    inputs = {"indices": np.array([[3, 0, 3, 99, -1]]), "values": np.array([[1.0, 2, 3, 4, 5]])}
    actual = raw_scores(open_session(estimator, sparse=True), inputs)
    assert_allclose(actual, estimator.raw_score([[2, 0, 0, 4, 0]]), 1e-5)


IDS = ["a", "A", "é", "007", "7", "-7.0", "0", "-0", "1.5", "True", "falſe", "x.0", ".", " 7"]
IDS += [str(2**63 - 1), str(-(2**63)), f"{2**63}.0", "2020-01-02", "1e3", "a\0b", "nan", "None"]
id_cells = st.one_of(
    st.none(),
    st.sampled_from(IDS),
    st.builds(str.__add__, st.sampled_from(IDS), st.sampled_from([".0", ".000", ".", ".01", "0"])),
    st.sampled_from([7, -7.0, 0.0, -0.0, 1.5, True, False, np.nan, 2**63 - 1, 2**63, 1e3, 2.0**63]),
    st.sampled_from(["", "tRUE", "FALSE", str(2**63), np.int8(7), np.float32(1.5), np.True_]),
    st.sampled_from([Decimal("7.00"), dt.date(2020, 1, 2), dt.datetime(2020, 1, 2), b"a", pd.NA]),
    st.text(max_size=3),
)
text_ids = st.none() | st.sampled_from([*IDS, "", "7.0", "new"])
moments = st.datetimes(dt.datetime(1700, 1, 1), dt.datetime(2200, 1, 1))
moments |= st.datetimes(dt.datetime(1969, 1, 1), dt.datetime(1973, 1, 1))
zoned = moments.map(lambda moment: moment.replace(tzinfo=dt.timezone(dt.timedelta(hours=-5.5))))
date_cells = st.one_of(
    st.sampled_from([None, np.nan, pd.NaT, ""]),
    moments,
    zoned,
    moments.map(dt.datetime.date),
    moments.map(pd.Timestamp),
    moments.map(np.datetime64),
    st.one_of(moments, zoned, moments.map(dt.datetime.date)).map(str),
)
number_cells = st.one_of(
    st.sampled_from([None, "", " 2.5", "1e1", "-3", True, Decimal("2.5"), np.float32(0.1), 2**70]),
    st.floats(),
    st.integers(-3, 30),
    st.integers(0, 40).map(lambda number: number / 2),  # the edges themselves
)


@cache
def fit_every_encoder():
    rng, n_rows = np.random.default_rng(0), 200
    table = zoo.table(n_rows, 0).assign(
        user=rng.choice(np.array(IDS, object), n_rows),
        tags=[list(rng.choice(np.array(IDS, object), 2)) for _ in range(n_rows)],
        price=rng.integers(20, size=n_rows),
        size=rng.normal(size=n_rows),
    )
    settings = {"numeric": ["price"], "continuous": ["size"]}
    estimator = zoo.fitted("squared", table, "fm", {"item": zoo.ITEMS}, **settings)
    return estimator, open_session(estimator)


@given(
    st.lists(
        st.fixed_dictionaries(
            {
                "user": id_cells,
                "item": id_cells | st.sampled_from([3, "3.0", 77, 8]),
                "day": date_cells,
                "price": number_cells,
                "size": number_cells,
                "tags": st.lists(text_ids, max_size=4) | st.sampled_from([None, 7, "a|7, A", ""]),
            }
        ),
        min_size=5,
        max_size=5,
    )
)
def test_batch_one_row_and_onnx_read_every_cell_alike(rows):
    estimator, session = fit_every_encoder()
    for row in rows:
        expected = pytest.approx(estimator.raw_score([row])[0], abs=1e-4)
        assert estimator.raw_score_one(row) == expected
        assert raw_scores(session, estimator.onnx_inputs([row]))[0] == expected


def test_every_month_of_four_centuries():
    estimator, session = fit_every_encoder()
    firsts = pd.date_range("1800", "2201", freq="MS", unit="us")
    days = firsts.append(firsts - pd.Timedelta(1, "s"))
    rows = pd.DataFrame({"day": days}).assign(user="a", item=1, price=1, size=1, tags=None)
    expected = estimator.raw_score(rows)
    assert_allclose(raw_scores(session, estimator.onnx_inputs(rows)), expected, atol=1e-4)
    assert_allclose(list(map(estimator.raw_score_one, zoo.as_dicts(rows))), expected, atol=1e-4)


def test_columns_named_like_the_graphs_own_values():
    table, y = samples.clicks(100)
    table.columns = ["label", "", "constant_5", "$ 价格"]
    estimator = samples.classifier().fit(table, y.astype(bool))
    session = open_session(estimator)
    input_names = [value.name for value in session.get_inputs()]
    assert input_names == ["label", "unnamed", "constant_5", "$ 价格"]
    [labels] = session.run(["label_"], estimator.onnx_inputs(table))
    assert_array_equal(labels, estimator.predict(table), strict=True)


def test_keys_of_triples_that_would_overflow(monkeypatch):
    estimator, _, new = zoo.case("fm crosses")
    monkeypatch.setattr("fieldwise.exporting.export._KEY_END", 100_000)
    actual = raw_scores(open_session(estimator), estimator.onnx_inputs(new))
    assert_allclose(actual, estimator.raw_score(new), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "message"),
    [("hashed table", "hashes the ids of 'user', 'item', 'tags'"), ("hashed libsvm", "'indices'")],
)
def test_hashed_fields_are_refused_by_name(name, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        zoo.case(name).estimator.to_onnx(tmp_path / "model.onnx")
    assert list(tmp_path.iterdir()) == []


def test_a_graph_past_the_size_limit_is_refused_by_its_largest_column(tmp_path, monkeypatch):
    table = pd.DataFrame({"city": ["x", "y"] * 500, "session": [f"s{n // 2}" for n in range(1000)]})
    estimator, path = samples.regressor().fit(table, np.arange(1000.0)), tmp_path / "model.onnx"
    estimator.to_onnx(path)
    whole = path.read_bytes()
    monkeypatch.setattr(graph, "MAX_BYTES", len(whole) - 1)
    with pytest.raises(ValueError, match=r"ONNX's limit.*for the column 'session'"):
        estimator.to_onnx(path)
    assert path.read_bytes() == whole
