"""Seeded data sets, and estimators that are quick to compile."""

import numpy as np
import pandas as pd
from scipy.special import expit

from fieldwise import FMClassifier, FMRegressor

# Each model, vector width and solver compiles kernels of its own, so tests stay with one width.
QUICK = {"model": "fm", "solver": "adagrad", "n_factors": 3, "random_state": 0}


def classifier(**settings):
    return FMClassifier(**QUICK | settings)


def regressor(**settings):
    return FMRegressor(**QUICK | settings)


def signal(n_rows, seed=0):
    """A table of ids and a raw price, and a score with linear effects and an interaction."""
    truth, rng = np.random.default_rng(99), np.random.default_rng(seed)
    user, item, city = (rng.integers(n_ids, size=n_rows) for n_ids in (12, 10, 3))
    price = np.exp(rng.uniform(0, np.log(50_000), n_rows))
    tastes = truth.normal(size=(12, 2)) @ truth.normal(size=(2, 10))
    scores = tastes[user, item] + 1.5 * (city - 1) + np.where(price > 200, -1, 1)
    table = {
        "user": [f"u{number}" for number in user],
        "item": item,
        "city": np.array(["x", "y", "z"])[city],
        "price": price,
    }
    return pd.DataFrame(table), scores


def clicks(n_rows=600, seed=0):
    table, scores = signal(n_rows, seed)
    return table, (np.random.default_rng([seed, 1]).random(n_rows) < expit(scores)).astype(int)


def ratings(n_rows=600, seed=0):
    table, scores = signal(n_rows, seed)
    return table, 30 + 10 * scores + np.random.default_rng([seed, 1]).normal(0, 3, n_rows)


def counts(n_rows=600, seed=0):
    table, scores = signal(n_rows, seed)
    return table, np.random.default_rng([seed, 1]).poisson(4 * np.exp(0.4 * scores))


def grades(n_rows=600, seed=0):
    table, scores = signal(n_rows, seed)
    noisy = scores + np.random.default_rng([seed, 1]).normal(0, 0.5, n_rows)
    return table, np.array(["low", "mid", "high"])[np.digitize(noisy, [-1, 1])]


def poisson_regressor(**settings):
    return regressor(loss="poisson", **settings)


TASKS = {
    "logistic": (classifier, clicks),
    "softmax": (classifier, grades),
    "squared": (regressor, ratings),
    "poisson": (poisson_regressor, counts),
}
"""For each loss, a maker of estimators and a maker of data."""


def with_tags(table, seed=0):
    """The table with a list column, some of whose cells are empty."""
    rng = np.random.default_rng(seed)
    tags = [rng.choice(list("abcde"), rng.integers(4), replace=False) for _ in range(len(table))]
    return table.assign(tags=[cell.tolist() for cell in tags])


def feature_names(estimator, data):
    """The names of the features of each row."""
    return [estimator.encoded_names_[row != 0].tolist() for row in estimator.encode(data).toarray()]
