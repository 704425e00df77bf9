"""The tables that explanations come in, and what they say of planted effects."""

import copy
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import samples, zoo

from fieldwise.explaining import shapley


def test_a_table_comes_back_in_the_library_that_it_came_in():
    estimator, _, new = zoo.case("fm ids")
    expected = estimator.explain(new[5:])
    assert list(expected) == ["user", "item", "price", "(baseline)"]
    assert_array_equal(expected.index, new.index[5:])
    for rows, kind in [
        (pl.from_pandas(new[5:]), pl.DataFrame),
        (pa.table(new[5:]), pa.Table),
        (new[5:].to_dict("records"), pd.DataFrame),
    ]:
        actual = estimator.explain(rows)
        assert isinstance(actual, kind)
        assert_array_equal(actual["item"], expected["item"])
        for report in ("field_importances", "interaction_strengths", "strongest_pairs"):
            assert isinstance(getattr(estimator, report)(rows), kind)
    assert estimator.explain(new[:0]).shape == (0, 4)


def test_a_wide_matrix():
    cells = np.random.default_rng(0).normal(size=(40, 120))
    estimator = zoo.fitted("squared", cells, "fm")
    actual = estimator.explain(cells)
    assert list(actual)[-2:] == ["x119", "(baseline)"]
    assert_allclose(actual.sum(axis=1), estimator.raw_score(cells), atol=1e-2)
    assert estimator.interaction_strengths(cells).index.tolist() == list(actual)[:-1]


def test_chunks_and_threads_change_nothing(monkeypatch):
    estimator, _, new = zoo.case("linear crosses")
    estimator, rows = pickle.loads(pickle.dumps(estimator)), pd.concat([new] * 20)
    expected = np.tile(estimator.explain(new, label="low"), (20, 1))
    assert_allclose(estimator.explain(rows, label="low"), expected, atol=1e-12)
    monkeypatch.setattr(shapley, "_CHUNK_ROWS", 7)
    assert_allclose(estimator.set_params(n_jobs=2).explain(rows, label="low"), expected, atol=1e-12)


def test_label_selects_the_class_to_explain():
    estimator, _, new = zoo.case("ffm table")
    by_class = estimator.explain(new)
    assert list(by_class) == ["high", "low", "mid"]
    assert_array_equal(estimator.explain(new, label="low"), by_class["low"])
    likeliest = estimator.predict(new[:1])[0]
    assert estimator.explain_pairs(new[:1]).equals(
        estimator.explain_pairs(new[:1], label=likeliest)
    )
    estimator, _, new = zoo.case("fm ids")
    assert_array_equal(estimator.explain(new, label=0), -estimator.explain(new))


def test_side_columns_can_be_listed_apart_and_side_tables_replaced():
    estimator, _, new = zoo.case("fm table")
    apart, together = estimator.explain(new, by="field"), estimator.explain(new)
    assert_allclose(apart.filter(like="item").sum(axis=1), together["item"], atol=1e-5)
    assert apart["item.genres"].abs().max() > 0.01
    sides = {"item": zoo.ITEMS.assign(maker="o")}
    actual = estimator.explain(new, side_tables=sides).sum(axis=1)
    assert_allclose(actual, estimator.raw_score(new, side_tables=sides), atol=1e-5)


@pytest.mark.parametrize("name", ["fm crosses", "ffm table", "fm libsvm"])
def test_importances_are_mean_absolute_shapley_values(name):
    estimator, _, new = zoo.case(name)
    values = estimator.explain(new)
    values = pd.concat(values.values()) if isinstance(values, dict) else values
    expected = values.drop(columns="(baseline)").abs().mean().sort_values(ascending=False)
    actual = estimator.field_importances(new)
    assert actual["field"].tolist() == expected.index.tolist()
    assert_allclose(actual["importance"], expected)


@pytest.mark.parametrize("model", ["poly2", "fm", "ffm", "fwfm"])
def test_a_planted_pair_is_the_strongest(model):
    rng = np.random.default_rng(0)
    user, city = rng.integers(10, size=(2, 3000))
    genres = [list(rng.choice(["Drama", "War", "Noir", "Jazz"], 2, False)) for _ in user]
    y = 5.0 * (city > 4) + 4 * (user == 7) * np.array(["Drama" in tags for tags in genres])
    table = pd.DataFrame({"user": user, "city": city, "genre": genres})
    estimator = samples.regressor(model=model).fit(table, y + rng.normal(0, 0.1, len(y)))
    best = estimator.strongest_pairs(table, 3).iloc[0]
    assert (best["pair"], best["effect"] > 2) == ("user=7 × genre=Drama", True)
    assert best["rows"] == np.count_nonzero(y % 5)
    strengths = estimator.interaction_strengths(table)
    assert strengths.loc["user", "genre"] > 3 * strengths["city"].max()


@pytest.mark.parametrize("model", ["poly2", "fm", "ffm", "fwfm"])
def test_the_effect_of_two_ids_is_their_interaction_effect(model):
    estimator, train, _ = zoo.ids_case(model, "squared")
    effects = estimator.strongest_pairs(train, 10**6).set_index("pair")["effect"]
    row = train[train["user"] == "u1"].iloc[0]
    parts = estimator.explain_pairs(row).set_index(["first", "second"])["value"]
    assert effects[f"user=u1 × item={row['item']}"] == pytest.approx(
        parts["user", "item"], abs=1e-4
    )


def test_the_default_models_pairs_count_its_crosses():
    shared, train, _ = zoo.case("default")
    without_trees = replace(shared._fit.model, trees=None)  # which `strongest_pairs` leaves out
    estimator = zoo.with_model(copy.copy(shared), without_trees, train)
    best = estimator.strongest_pairs(train, 1).iloc[0]
    cells = dict(name.split("=") for name in best["pair"].split(" × "))
    rows = train[(train[list(cells)].astype(str) == list(cells.values())).all(axis=1)]
    parts = [estimator.explain_pairs(rows[at : at + 1]) for at in range(len(rows))]
    mean = pd.concat(parts).groupby(["first", "second"])["value"].mean()[tuple(cells)]
    assert (best["rows"], best["effect"]) == (len(rows), pytest.approx(mean, rel=0.3))


@pytest.mark.parametrize("name", zoo.ALL)
def test_every_model_has_every_report(name):
    estimator, _, new = zoo.case(name)
    row = zoo.as_dicts(new)[1]
    total = estimator.explain_pairs(row)["value"].sum()
    assert total == pytest.approx(np.max(estimator.raw_score_one(row)), rel=1e-5, abs=1e-4)
    strengths = estimator.interaction_strengths(new).to_numpy()
    assert_allclose(strengths, strengths.T, atol=1e-4)
    pairs = estimator.strongest_pairs(new, 3, min_rows=2)
    assert len(pairs) == 3 * (estimator.model_.removesuffix("+trees") != "linear")
    assert pairs["effect"].abs().is_monotonic_decreasing and (pairs["rows"] >= 2).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, rows: model.explain(rows, label=7), "label must be one of 0, 1, not 7"),
        (lambda model, rows: model.explain(rows, by="row"), "by must be 'column' or 'field'"),
        (lambda model, rows: model.explain(rows, background=rows[:0]), "background has no rows"),
        (lambda model, rows: model.explain(rows, background=rows[["user"]]), "background: .*lacks"),
        (lambda model, rows: model.explain_pairs(rows), "one row, and got 30"),
        (lambda model, rows: model.field_importances(rows[:0]), "no rows"),
        (lambda model, rows: model.interaction_strengths(rows[:0]), "no rows"),
        (lambda model, rows: model.strongest_pairs(rows, 0), "n must be at least 1"),
        (lambda model, rows: type(model)().explain(rows), "not fitted"),
    ],
)
def test_bad_requests(call, message):
    estimator, _, new = zoo.case("fm ids")
    with pytest.raises(ValueError, match=message):
        call(estimator, new)


def test_a_row_without_a_finite_score_is_named():
    estimator, _, new = zoo.case("fm dense")
    with pytest.raises(ValueError, match=r"row 3 .* no finite score"):
        estimator.explain(new * np.where(np.arange(30) == 2, 1e200, 1)[:, None])


def test_a_notebook_shows_the_summary_with_users_text_escaped():
    table, y = samples.clicks(100)
    estimator = samples.classifier()
    assert "FMClassifier" in estimator._repr_mimebundle_()["text/html"]
    estimator.fit(table.rename(columns={"user": "<script>x</script>"}), np.array(["<b>", "&"])[y])
    html = estimator._repr_mimebundle_()["text/html"]
    assert html == estimator._repr_html_() == estimator.summary()._repr_html_()
    assert "&lt;script&gt;x" in html and "12 ids" in html and "&lt;b&gt;" in html
    assert "<script" not in html


def test_a_bad_cell_is_named_with_its_column_and_row():
    estimator, _, new = zoo.case("fm table")
    with pytest.raises(ValueError, match="'price', row 1 "):
        estimator.explain(new.assign(price="low"))
