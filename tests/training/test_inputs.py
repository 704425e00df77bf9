"""Every estimator takes labelled rows in the same forms, and names a bad cell's place."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.metrics import log_loss, r2_score, root_mean_squared_error
from support import samples

from fieldwise import FMRecommender, random_split
from fieldwise.nn import FNNClassifier


def network(**settings):
    return FNNClassifier(n_factors=3, max_iter=1, n_jobs=1, random_state=0, **settings)


@pytest.fixture
def rows():
    table, y = samples.clicks()
    return table.assign(click=y, weight=1 + np.arange(len(y)) % 3)


@pytest.mark.parametrize("new", [samples.classifier, network])
def test_names_of_columns_stand_for_their_cells(rows, new):
    X, y, weights = rows.iloc[:, :4], rows["click"], rows["weight"]
    by_name = new().fit(rows[:400], "click", "weight", eval_set=rows[400:])
    by_cells = new().fit(X[:400], y[:400], weights[:400], eval_set=(X[400:], y[400:]))
    assert by_name.field_names_ == list(X)
    assert_array_equal(by_name.raw_score(X), by_cells.raw_score(X))


def test_further_rows_need_not_name_the_target_again(rows):
    first, second = (samples.classifier().fit(rows, "click") for _ in range(2))
    first.partial_fit(rows), second.partial_fit(rows, "click")
    assert_array_equal(first.raw_score(rows), second.raw_score(rows))


@pytest.mark.parametrize("new", [samples.classifier, network])
def test_a_classifier_is_measured_alike_on_tables_and_files(rows, tmp_path, new):
    model, y, weights = new().fit(rows, "click", "weight"), rows["click"], rows["weight"]
    rows.to_parquet(path := tmp_path / "rows.parquet")
    figures = model.evaluate(rows, sample_weight="weight")
    loss = log_loss(y, model.predict_proba(rows), sample_weight=weights)
    assert figures["log_loss"] == pytest.approx(loss)
    assert model.evaluate(path, sample_weight="weight") == pytest.approx(figures)
    assert model.evaluate(path, "click", weights) == pytest.approx(figures)
    scores = [
        model.score(rows),
        model.score(rows, "click"),
        model.score(rows, y),
        model.score(path),
    ]
    assert scores == pytest.approx([np.mean(model.predict(rows) == y)] * 4)


def test_a_regressor_is_measured():
    table, y = samples.ratings()
    model = samples.regressor().fit(rated := table.assign(rating=y), "rating")
    predicted = model.predict(table)
    assert model.evaluate(rated)["rmse"] == pytest.approx(root_mean_squared_error(y, predicted))
    assert model.score(rated, "rating") == pytest.approx(r2_score(y, predicted))


@pytest.mark.parametrize("new", [samples.classifier, network])
@pytest.mark.parametrize("row", range(301, 321, 2))  # a network holds some of these out
def test_a_bad_cells_row_counts_the_rows_that_are_left_out(rows, new, row):
    rows = rows.astype({"price": str}).assign(weight=np.arange(len(rows)) % 2)
    rows.loc[row, "price"] = "lots"
    with pytest.raises(ValueError, match=f"^column 'price', row {row + 1} "):
        new(numeric="price").fit(rows, "click", "weight")


def test_so_does_a_recommenders():
    plays = {"user": list("aabb"), "item": list("xyxy"), "n": [0, 1, 1, 1], "hour": list("12?4")}
    with pytest.raises(ValueError, match="column 'hour', row 3 "):
        FMRecommender(weight="n", context="hour", numeric="hour").fit(plays)


def test_splits_take_files(rows, tmp_path):
    rows.to_csv(path := tmp_path / "rows.csv", index=False)
    from_file, from_frame = (random_split(one, user="user", random_state=0) for one in (path, rows))
    assert from_file[1]["item"].to_pylist() == from_frame[1]["item"].tolist()


def test_a_recommenders_summary_shows_in_a_notebook():
    model = FMRecommender().fit({"user": list("aabb"), "item": list("xyxz")})
    assert "<td" in model.summary()._repr_html_() == model._repr_html_()
