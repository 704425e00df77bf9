import copy
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import samples
from support.fitted import CASES, case

from fieldwise import import_model, load


def slow_embeddings(model, X):
    """(rows, fields, outputs, 1 + factors), from the public attributes."""
    x, linear = model.encode(X).toarray(), np.atleast_2d(model.linear_weights_)
    factors = model.factors_ if np.ndim(model.intercept_) else model.factors_[None]
    sums = np.zeros((len(x), len(model.field_names_), len(linear), 1 + factors[0, 0].size))
    for row, feature in zip(*x.nonzero(), strict=True):
        for output in range(len(linear)):
            vector = np.append(linear[output, feature], factors[output, feature])
            sums[row, model.encoded_fields_[feature], output] += vector * x[row, feature]
    return sums


@pytest.mark.parametrize("name", CASES)
def test_each_field_is_the_sum_of_its_features(name):
    model, X, _ = case(name)
    expected, embedded = slow_embeddings(model, X[:40]), model.transform(X[:40])
    # A column far from zero is centred, so its small sums are differences of large float32s.
    tolerance = max(1e-5, 2e-7 * np.abs(expected).max())
    assert_allclose(embedded, expected.reshape(40, -1), rtol=1e-5, atol=tolerance)
    assert embedded.dtype == np.float32
    assert len(set(model.get_feature_names_out())) == embedded.shape[1]
    without = copy.copy(model).set_params(embed_linear=False)
    if model.factors_.size:
        assert_allclose(without.transform(X[:40]), expected[..., 1:].reshape(40, -1), 1e-5, 1e-5)
    else:
        with pytest.raises(ValueError, match="has no factors"):
            without.transform(X)


def test_the_cases_cover_what_the_default_solver_gives():
    assert [case(name)[0].model_ for name in ("crosses", "fwfm side table")] == [
        "fm+crosses+trees",
        "fwfm",
    ]


def test_the_embeddings_of_ids_give_back_the_score():
    X, y = samples.clicks(300)
    X = X.drop(columns="price")  # whose two knots would also pair with each other
    model = samples.classifier(max_iter=5).fit(X, y)
    sums = model.transform(X).reshape(len(X), 3, 4)
    w, v = sums[..., 0], sums[..., 1:]
    pairs = ((v.sum(1) ** 2).sum(1) - (v**2).sum((1, 2))) / 2
    assert_allclose(model.intercept_ + w.sum(1) + pairs, model.raw_score(X), atol=1e-5)


def test_columns_are_named():
    names = {name: case(name)[0].get_feature_names_out().tolist() for name in CASES}
    assert names["fm"][:5] == ["user__w", "user__v0", "user__v1", "user__v2", "item__w"]
    assert names["ffm"][3:5] == ["user__user__v2", "user__item__v0"]
    assert names["fm classes"][3:5] == ["user__high__v2", "user__low__w"]
    assert "user.age__w" in names["fwfm side table"]


@pytest.mark.parametrize(("library", "kind"), [("pandas", pd.DataFrame), ("polars", pl.DataFrame)])
def test_set_output(library, kind):
    table, y = samples.clicks(100)
    table.index += 1000
    model = samples.classifier().set_output(transform=library)
    frame = model.fit_transform(table.assign(click=y), "click")
    assert isinstance(frame, kind)
    assert list(frame.columns) == model.get_feature_names_out().tolist()
    assert library != "pandas" or frame.index.equals(table.index)


def test_it_is_a_step_of_a_pipeline():
    pipeline = make_pipeline(samples.classifier(), StandardScaler(), LogisticRegression())
    assert pipeline.fit(*samples.clicks(1000)).score(*samples.clicks(500, seed=1)) > 0.7
    assert pipeline[:2].get_feature_names_out()[0] == "user__w"


def test_a_matrix_takes_the_names_that_earlier_steps_give_its_columns():
    _, X, y = case("fm dense")
    model = samples.regressor().fit(X, y)
    assert model.get_feature_names_out(list("abcde"))[4] == "b__w"
    with pytest.raises(ValueError, match="length"):
        model.get_feature_names_out(["a"])


def test_a_fields_vectors_come_by_id():
    model, X, _ = case("fm")
    items, rows = model.embeddings("item"), model.transform(X)
    assert list(items.columns) == ["w", "v0", "v1", "v2"]
    assert_array_equal(items.loc[X["item"]], rows[:, 4:8])
    assert_array_equal(items.loc["(rare)"], model.transform(X[:1].assign(item=999))[0, 4:8])
    first_knot = model.embeddings("price").index[1]
    assert float(first_knot.removeprefix("price~")) == pytest.approx(X["price"].min())
    with pytest.raises(ValueError, match="no field 'town'; its fields are 'user', "):
        model.embeddings("town")


@pytest.mark.parametrize("name", CASES)
def test_the_fields_tables_hold_all_weights(name):
    model = case(name)[0]
    tables = pd.concat(map(model.embeddings, model.field_names_))
    by_field = np.argsort(model.encoded_fields_, kind="stable")
    expected = np.atleast_2d(model.linear_weights_)[0, by_field]
    assert_allclose(tables.iloc[:, 0], expected, rtol=1e-6)


def test_side_tables_can_be_replaced():
    model, X, _ = case("fwfm side table")
    users = pd.DataFrame({"user": X["user"].unique(), "age": "b"})
    ages = model.transform(X, side_tables={"user": users})[:, -4:]
    assert_array_equal(ages, np.tile(model.embeddings("user.age").loc["b"], (len(X), 1)))


def test_files_and_loaded_models_and_threads_give_the_same(tmp_path):
    model = copy.copy(case("fm")[0]).set_params(embed_linear=False, n_jobs=1)
    table = samples.clicks(5000)[0]
    table.to_csv(tmp_path / "rows.csv", index=False)
    model.save(tmp_path / "m.fm")
    loaded = load(tmp_path / "m.fm").set_params(n_jobs=2)
    assert_array_equal(loaded.transform(tmp_path / "rows.csv"), model.transform(table))
    assert loaded.transform(table[:0]).shape == (0, 12)


def test_an_imported_ffm_takes_each_entrys_field_from_the_file():
    folder = Path(__file__).parents[1] / "persistence" / "other_tools"
    model = import_model(folder / "libffm-nonorm.model", tool="libffm")
    n_fields, rows = len(model.field_names_), folder / "test.binary.ffm"
    sums = model.transform(rows).reshape(20, n_fields, -1)[0, :, 1:]
    expected = np.zeros_like(sums)
    for entry in rows.read_text().splitlines()[0].split()[1:]:
        field, index, value = entry.split(":")
        if int(index) < len(model.factors_):
            expected[min(int(field), n_fields - 1)] += model.factors_[int(index)].ravel() * float(
                value
            )
    assert np.count_nonzero(expected.any(axis=1)) > 1
    assert_allclose(sums, expected, atol=1e-6)


def test_bad_input_is_refused():
    with pytest.raises(NotFittedError):
        samples.classifier().transform([[1.0]])
    model, X, _ = case("fm dense")
    with pytest.raises(ValueError, match=r"row 2 .* far larger"):
        model.transform(X[:2] * [[1], [1e300]])
    with pytest.raises(ValueError, match="lacks the column 'city'"):
        case("fm")[0].transform(case("fm")[1].drop(columns="city"))
