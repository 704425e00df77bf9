"""Scoring one row equals scoring a batch, from any thread, with no file and few imports."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from support import samples, zoo
from support.processes import run_python

from fieldwise import FMClassifier, load, load_scorer

ROW = {"user": "u1", "item": 3, "day": "2020-02-29", "price": 2.5, "tags": ["a"]}


@pytest.mark.parametrize("name", zoo.ALL)
def test_one_row_equals_the_batch(name, tmp_path):
    estimator, _, new = zoo.case(name)
    estimator.save(tmp_path / "model.fm", training_state=False)
    close = {"rtol": 2e-6, "atol": 2e-6 * estimator._task.link.scale}
    for scorer in (estimator, load_scorer(tmp_path / "model.fm", memory_map=True)):
        rows = zoo.as_dicts(new)
        assert_allclose(list(map(scorer.raw_score_one, rows)), estimator.raw_score(new), **close)
        actual = list(map(scorer.predict_one, rows))
        if hasattr(estimator, "classes_"):
            assert_array_equal(actual, estimator.predict(new))
            actual = list(map(scorer.predict_proba_one, rows))
        assert_allclose(actual, zoo.predictions(estimator, new), **close)


def test_the_forms_of_a_row():
    estimator, _, new = zoo.case("fm dense")
    named = {f"x{index}": value for index, value in enumerate(new[0]) if value}
    matrix = sparse.csr_array(new)
    for row in (new[0], list(new[0]), matrix[[0]], named, named | {"x99": 1.0}):
        assert_allclose(estimator.raw_score_one(row), estimator.raw_score(new[:1])[0], atol=1e-6)
    estimator = zoo.case("ffm libffm").estimator
    assert estimator.raw_score_one({(0, 7): 2}) == estimator.raw_score_one({"0:7": 2})
    assert estimator.raw_score_one({(0, 7): 2}) != estimator.raw_score_one({(3, 7): 2})
    estimator = zoo.case("fm table").estimator
    assert estimator.predict_one(pd.Series(ROW | {"other": 1})) == estimator.predict_one(ROW)


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("fm table", {"user": "u1"}, "lacks the columns 'item', 'day'"),
        ("fm table", [ROW], "a row is a dict .* not a list"),
        ("fm table", ROW | {"price": "cheap"}, "'price'.*'cheap' is not a number"),
        ("fm table", ROW | {"day": "2020-13-01"}, "'day'.*is not a date"),
        ("fm table", ROW | {"user": ["u1"]}, "'user' holds lists"),
        ("fm table", ROW | {"user": ("u1",)}, "'user' holds lists"),
        ("fm table", ROW | {"item": {"id": 3}}, "'item' has the type struct"),
        ("fm dense", [1, 2], "or 5 numbers"),
        ("fm dense", {"price": 1}, "'price' names no feature"),
        ("fm dense", {-1: 1}, "-1 names no feature"),
        ("fm dense", {0: np.nan}, "finite number"),
        ("fm dense", {0: 1e300, 1: 1e300}, "no finite score"),
        ("ffm libffm", {(0, 1): 1, 7: 1}, "every entry of a row has a field, or none"),
        ("libffm", {1: 1, 2: 1}, "needs each entry's field"),
    ],
)
def test_a_bad_row_is_refused_by_its_cause(name, row, message):
    with pytest.raises((TypeError, ValueError), match=message):
        zoo.case(name).estimator.predict_one(row)


@pytest.mark.parametrize("name", ["ffm table", "default", "libffm"])
def test_threads_share_a_model_from_its_first_row_on(name):
    estimator, _, new = zoo.case(name)
    rows = zoo.as_dicts(new)
    expected = list(map(estimator.raw_score_one, rows))
    fresh, interval = pickle.loads(pickle.dumps(estimator)), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            runs = list(pool.map(lambda _: list(map(fresh.raw_score_one, rows * 10)), range(16)))
    finally:
        sys.setswitchinterval(interval)
    assert_array_equal(runs, [expected * 10] * 16)


def test_the_rows_of_a_frame_of_unusual_types():
    hours = np.arange(40)
    table = pd.DataFrame(
        {
            1: ["x", None] * 20,
            "nothing": None,
            "wait": pd.to_timedelta(hours, "h"),
            "zoned": pd.date_range("2020", periods=40, freq="17h", tz="Asia/Tokyo"),
            "band": pd.cut(hours, 3),
            "counted": pd.array([*hours[1:], None], "Int64"),
            "status": [HTTPStatus.OK, HTTPStatus.GONE] * 20,
        }
    )
    for columns, roles in [(table.columns, {"numeric": ["status"]}), (table.columns[1:], {})]:
        estimator = zoo.fitted("squared", table[columns], "fm", **roles)
        rows = [row | {"status": HTTPStatus(row["status"])} for row in table.to_dict("records")]
        assert_allclose(list(map(estimator.predict_one, rows)), estimator.predict(table), 1e-5)


def test_one_row_follows_incremental_training():
    (table, y), row = samples.ratings(200), {"user": "new", "item": 1, "city": "x", "price": 3.0}
    estimator = samples.regressor().fit(table, y)
    before = estimator.predict_one(row)
    estimator.partial_fit([row] * 20, [100] * 20)
    assert before + 1 < estimator.predict_one(row) == pytest.approx(estimator.predict([row])[0])


def test_unseen_ids_take_no_memory():
    estimator = zoo.case("fm ids").estimator
    users = estimator._get_scorer()._encode.__self__._lookups[0]
    n_known = len(users)
    scores = {estimator.raw_score_one(ROW | {"user": f"new {number}"}) for number in range(100)}
    assert (len(scores), len(users)) == (1, n_known)


@pytest.mark.parametrize(
    ("opener", "name", "row"),
    [
        ("load", "fm table", ROW),
        ("load_scorer", "default", ROW | {"city": "new"}),
        ("load_scorer", "libffm", {"0:1": 1, "1:2": 2}),
    ],
)
def test_scoring_after_a_load_opens_no_file(opener, name, row, tmp_path):
    zoo.case(name).estimator.save(tmp_path / "model.fm")
    script = f"""
        import os, sys, fieldwise
        model, opened = fieldwise.{opener}("model.fm"), []
        os.remove("model.fm")
        sys.addaudithook(lambda event, what: event == "open" and opened.append(what[0]))
        [score] = {{model.raw_score_one({row}) for _ in range(1000)}}
        print(score, opened, "sklearn" in sys.modules)
    """
    score, opened, has_sklearn = run_python(script, folder=tmp_path).stdout.split(" ", 2)
    assert float(score) == zoo.case(name).estimator.raw_score_one(row)
    assert (opened, has_sklearn.strip()) == ("[]", str(opener == "load"))


def test_a_model_without_its_training_state(tmp_path):
    estimator, train, new = zoo.case("default")
    estimator.save(tmp_path / "whole.fm")
    estimator.save(tmp_path / "small.fm", training_state=False)
    assert (tmp_path / "small.fm").stat().st_size < 0.9 * (tmp_path / "whole.fm").stat().st_size
    small = load(tmp_path / "small.fm")
    assert_array_equal(small.predict_interval(new), estimator.predict_interval(new))
    assert_array_equal(small.explain(new), estimator.explain(new))
    with pytest.raises(ValueError, match="saved without its training state"):
        small.partial_fit(train, train["user"] > 3)


def test_a_scorer_starts_without_the_slowest_imports(tmp_path):
    table = {"shop_id": np.arange(60) % 5, "city": ["a", "b", "c"] * 20, "price": np.arange(60) / 7}
    FMClassifier("fm", solver="adagrad").fit(table, np.arange(60) % 2).save(path := tmp_path / "m")
    load_scorer(path)  # compiling would import more
    script = """
        import sys, fieldwise
        fieldwise.load_scorer(sys.argv[1]).predict_proba_one(dict(shop_id=1, city="z", price=2.5))
        print(*{"pandas", "scipy.special", "sklearn"} & set(sys.modules))
    """
    assert run_python(script, path).stdout.split() == []
