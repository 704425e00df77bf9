"""Top-N from classifiers and regressors equals predicting the cross join and sorting it."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd
import polars as pl
import pytest
from support.samples import TASKS, classifier, clicks, grades, ratings, regressor, with_tags
from support.zoo import with_trees

from fieldwise import FMRegressor
from fieldwise.model.crosses import Crosses
from fieldwise.model.terms import TERMS

USERS = pd.DataFrame({"user": ["u3", "u0", "new", None, "u3"], "city": ["x", "z", "y", "x", "y"]})
ITEMS = pd.DataFrame({"item": [*range(10), 77], "price": [*np.geomspace(1, 4e4, 10), np.nan]})


def assert_ranks_as_it_predicts(estimator, users=USERS, items=ITEMS, column=-1, **arguments):
    def predict(rows):
        if hasattr(estimator, "classes_"):
            return estimator.predict_proba(rows)[:, column]
        return estimator.predict(rows)

    scores = predict(users.merge(items, how="cross"))
    best = -np.sort(-scores.reshape(len(users), len(items)))[:, :4]
    top = estimator.recommend(users, 4, items, **arguments)
    assert list(top.columns) == [*users.columns, *items.columns, "score"]
    np.testing.assert_allclose(top["score"], best.ravel(), rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(top["score"], predict(top), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("model", TERMS)
def test_every_model(model):
    table, y = clicks()
    fitted = classifier(model=model, max_iter=5, early_stopping=False, continuous="price")
    fitted.fit(with_tags(table), y)
    assert_ranks_as_it_predicts(fitted, USERS, with_tags(ITEMS))
    assert_ranks_as_it_predicts(fitted, with_tags(USERS), ITEMS, column=0, label=0)


@pytest.mark.parametrize("loss", ["squared", "poisson"])
def test_regressors(loss):
    make, data = TASKS[loss]
    assert_ranks_as_it_predicts(make(max_iter=3).fit(*data()))


@pytest.mark.parametrize("model", ["fm", "poly2"])
def test_many_classes_rank_by_the_probability_of_one(model):
    fitted = classifier(model=model, max_iter=3).fit(*grades())
    assert_ranks_as_it_predicts(fitted, column=2, label="mid")
    with pytest.raises(ValueError, match="label must be the class to rank by, one of 'high'"):
        fitted.recommend(USERS, 3, ITEMS)


def test_the_default_solvers_model_with_side_tables():
    table, y = ratings()
    sides = {"item": {"item": [*range(10), 77], "kind": list("aabbccddeea")}}
    fitted = FMRegressor(n_factors=3, max_iter=20, random_state=0).fit(table, y, side_tables=sides)
    assert fitted.solver_ == "mcmc"
    assert_ranks_as_it_predicts(fitted)


@pytest.mark.parametrize("n_trees", [1, 2, 60])
@pytest.mark.parametrize(
    ("loss", "arguments"),
    [
        ("squared", {}),
        ("logistic", {"column": 0, "label": 0}),
        ("softmax", {"column": 2, "label": "mid"}),
    ],
)
def test_trees(loss, arguments, n_trees):
    make, data = TASKS[loss]
    table, y = data()
    sides = {"item": {"item": [*range(10), 77], "kind": list("aabbccddeea")}}
    fitted = make(model="poly2", max_iter=3).fit(with_tags(table), y, side_tables=sides)
    with_trees(fitted, with_tags(table), n_trees)
    items = table[["item", "price"]]  # more than one block of rows
    assert_ranks_as_it_predicts(fitted, with_tags(USERS), items, **arguments)


def test_a_users_history_goes_with_the_user():
    assert_ranks_as_it_predicts(
        regressor(max_iter=3, user_history=("user", "item")).fit(*ratings())
    )


def test_crosses_within_and_between_users_and_candidates():
    table, y = ratings()
    prices = np.resize(ITEMS["price"], len(y))  # as ids, since only one-hot columns are crossed
    fitted = regressor(max_iter=1, categorical="price").fit(table.assign(price=prices), y)
    model, rng = fitted._fit.model, np.random.default_rng(0)
    offsets, parts, members = model.encoder.offsets, [], []
    for cross in [*combinations(range(4), 2), *combinations(range(4), 3)]:
        padding = [-1] * (3 - len(cross))
        grid = np.meshgrid(*(np.arange(offsets[part], offsets[part + 1]) for part in cross))
        every = np.column_stack([axis.ravel() for axis in grid]).tolist()
        parts.append([*cross, *padding])
        members += [[*features, *padding] for features in every if rng.random() < 0.7]
    weights = rng.normal(size=(len(members), 1)).astype("f4")
    crosses = Crosses(np.array(parts, "i4"), np.array(members, "i4"), weights)
    fitted._fit = replace(fitted._fit, model=replace(model, crosses=crosses))
    assert_ranks_as_it_predicts(fitted)
    assert_ranks_as_it_predicts(fitted, ITEMS, USERS)
    assert_ranks_as_it_predicts(fitted, USERS[["user"]], ITEMS.assign(city="x"))


@pytest.fixture(scope="module")
def fitted():
    return regressor(max_iter=3).fit(*ratings())


def test_excluded_pairs_a_shared_context_and_copied_columns(fitted):
    users, items = pl.DataFrame({"user": ["u1", "u2", "u1"]}), ITEMS.assign(title="t")
    seen = {"user": ["u1"] * 10 + ["u9"], "item": [str(n) for n in range(11)]}
    top = fitted.recommend(users, 3, items, exclude=seen, context={"city": "z"})
    assert top.columns == ["user", "item", "price", "title", "score"]
    assert top["user"].to_list() == ["u1", "u2", "u2", "u2", "u1"]
    assert top["item"][0] == top["item"][4] == 77
    np.testing.assert_allclose(
        top["score"], fitted.predict(top.with_columns(city=pl.lit("z"))), 1e-5
    )


def test_empty_tables_give_no_rows(fitted):
    assert (
        len(fitted.recommend(USERS[:0], 3, ITEMS))
        == len(fitted.recommend(USERS, 3, ITEMS[:0]))
        == 0
    )


@pytest.mark.parametrize(
    ("users", "items", "arguments", "message"),
    [
        (USERS[["user"]], ITEMS, {}, "needs 'city' in users, candidates or context"),
        (USERS, ITEMS.assign(city="x"), {}, "'city' is in more than one"),
        (USERS, None, {}, "candidates must be a table"),
        (["u1"], ITEMS, {}, "users must be a table"),
        (USERS, ITEMS, {"label": 1}, "label is for classifiers"),
        (USERS[:2], ITEMS, {"exclude": {"user": ["u1"]}}, "exclude has no column 'item'"),
    ],
)
def test_bad_input_names_its_cause(fitted, users, items, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fitted.recommend(users, 3, items, **arguments)
