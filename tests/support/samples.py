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


def crossed(n_rows, seed=0):
    """Ids, and a score with a weight of its own for each pair of `a`, `b` and triple of all."""
    truth, rng = np.random.default_rng(98), np.random.default_rng(seed)
    a, b, c, idle = (rng.integers(n_ids, size=n_rows) for n_ids in (12, 12, 3, 5))
    scores = 1.5 * truth.normal(size=(12, 12))[a, b] + truth.normal(size=(12, 12, 3))[a, b, c]
    return pd.DataFrame({"a": a, "b": b, "c": c, "idle": idle}), scores


def films(n_rows, seed=0, n_users=150, n_films=120):
    """Ratings with long-tailed ids, then the side tables that explain much of them."""
    truth, rng = np.random.default_rng(97), np.random.default_rng(seed)
    age, genre = truth.integers(3, size=n_users), truth.integers(4, size=n_films)
    of_users = truth.normal(size=(3, 3))[age] + truth.normal(0, 0.4, (n_users, 3))
    of_films = truth.normal(size=(4, 3))[genre] + truth.normal(0, 0.4, (n_films, 3))
    user, film = (
        ((n + 1) ** rng.random(n_rows) ** 0.6).astype(int) - 1 for n in (n_users, n_films)
    )
    scores = 0.4 * (of_users[user] * of_films[film]).sum(axis=1) + 0.5 * genre[film]
    scores += truth.normal(0, 0.4, n_users)[user] + truth.normal(0, 0.4, n_films)[film]
    sides = {
        "user": pd.DataFrame({"user": np.arange(n_users), "age": np.array(list("ymo"))[age]}),
        "film": pd.DataFrame({"film": np.arange(n_films), "genre": np.array(list("wxyz"))[genre]}),
    }
    return pd.DataFrame({"user": user, "film": film}), scores + rng.normal(0, 0.5, n_rows), sides


def numbers(n_rows=1500):
    """Rows with Unix times, a target that follows `size` as a quantity and as an id, and sides."""
    rng = np.random.default_rng(0)
    size, shop = rng.integers(40, size=n_rows), rng.integers(200, size=n_rows)
    table = {"size": size, "shop": shop, "price": rng.lognormal(size=n_rows)}
    table["at"] = rng.integers(1.6e12, 1.7e12, n_rows)
    shops = pd.DataFrame({"shop": np.arange(200), "area": rng.lognormal(size=200)})
    y = size / 4 + rng.normal(0, 0.5, 40)[size] + rng.normal(0, 0.3, n_rows)
    return pd.DataFrame(table), y, {"shop": shops}


def with_tags(table, seed=0):
    """The table with a list column, some of whose cells are empty."""
    rng = np.random.default_rng(seed)
    tags = [rng.choice(list("abcde"), rng.integers(4), replace=False) for _ in range(len(table))]
    return table.assign(tags=[cell.tolist() for cell in tags])


def feature_names(estimator, data):
    """The names of the features of each row."""
    return [estimator.encoded_names_[row != 0].tolist() for row in estimator.encode(data).toarray()]
