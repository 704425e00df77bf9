"""Write small models in the current file format, with rows and their scores.

Run this once, when a format is released. Its folder then stays as it is.
"""

import json
from pathlib import Path

import numpy as np

from fieldwise import FMClassifier, FMRecommender, FMRegressor
from fieldwise.archive import FORMAT_VERSION
from fieldwise.nn import DeepFMRegressor, FNNClassifier

N_ROWS = 60
rng = np.random.default_rng(0)
TABLE = {
    "user": rng.choice(["u1", "üser two", "007", "12"], N_ROWS).tolist(),
    "item": rng.choice([5, -900, 10**12], N_ROWS).tolist(),
    "member": (rng.random(N_ROWS) < 0.5).tolist(),
    "price": rng.lognormal(3, 1, N_ROWS).round(2).tolist(),
    "weight": rng.normal(70, 10, N_ROWS).round(1).tolist(),
    "tags": [rng.choice(list("abc"), rng.integers(3)).tolist() for _ in range(N_ROWS)],
}
DAYS = (np.datetime64("2020-01-01") + rng.integers(900, size=N_ROWS)).tolist()
NEW_ROWS = {name: [*cells[:5], None] for name, cells in TABLE.items()}
NEW_ROWS |= {"user": ["u1", "üser two", "007", 12, "unseen", None]}
NEW_ROWS |= {"day": [*map(str, DAYS[:5]), None]}
MATRIX = rng.normal([0, 50, 0], [1, 5, 1000], (N_ROWS, 3)).round(2)
COUNTS = rng.integers(3, size=N_ROWS)

SMALL = {"solver": "adagrad", "n_factors": 3, "max_iter": 5, "l2": 0.1, "random_state": 0}
CASES = {
    "ffm": (FMClassifier("ffm", continuous="weight", **SMALL), TABLE, COUNTS > 0),
    "fm": (FMRegressor("fm", hash_size=8, **SMALL), TABLE | {"day": DAYS}, 10 + 5 * COUNTS),
    "fwfm": (FMClassifier("fwfm", **SMALL), MATRIX, np.array(["a", "b", "c"])[COUNTS]),
    "poly2": (FMRegressor("poly2", loss="poisson", **SMALL | {"solver": "ftrl"}), MATRIX, COUNTS),
}

# Enough rows for a stack. Each pair of user and item has a weight, for crosses to find,
# and the trees get a step in price and day together.
MANY = {name: rng.choice(TABLE[name], 3000).tolist() for name in ("user", "item", "price")}
MANY |= {"day": rng.choice(DAYS, 3000).tolist()}
PAIRS = np.unique([*map(str, zip(MANY["user"], MANY["item"], strict=True))], return_inverse=True)[1]
SCORES = rng.normal(0, 2, 12)[PAIRS] + rng.logistic(size=3000)
IS_DEAR, IS_LATE = (np.array(MANY[name]) > sorted(MANY[name])[1500] for name in ("price", "day"))
SCORES += np.where(IS_DEAR == IS_LATE, 0.7, -0.7)
SIDES = {"item": {"item": [5, -900, 77], "genre": [["a", "b"], ["a"], []], "year": [1.5, 2.5, 9]}}
BLOCKWISE = {"n_factors": 3, "max_iter": 100, "random_state": 0}
NETWORK = {"n_factors": 3, "hidden_layers": (4,), "max_iter": 2, "random_state": 0}
CASES |= {
    "mcmc": (FMClassifier(**BLOCKWISE), MANY, SCORES > 0),
    "mcmc_history": (FMRegressor(user_history=("user", "item", "day"), **BLOCKWISE), MANY, SCORES),
    "als": (FMClassifier("poly2", solver="als", **BLOCKWISE), MATRIX, COUNTS),
    "fnn": (FNNClassifier(**NETWORK), TABLE, COUNTS),
    "deepfm": (DeepFMRegressor(**NETWORK), TABLE, 10 + 5 * COUNTS),
}

# Forbidden pairs, each enough by itself, which target encoding finds best.
USERS, ITEMS = rng.integers(25, size=(2, 2000))
DENIALS = {"user": [f"u{user}" for user in USERS], "item": ITEMS.tolist()}
IS_DENIED = (rng.random((25, 25)) < 0.25)[USERS, ITEMS] | (rng.random(2000) < 0.05)
CASES["mcmc_encoding"] = (FMClassifier(**BLOCKWISE), DENIALS, IS_DENIED)


def write(name, estimator, expected):
    folder = Path(__file__).parent / f"format_{FORMAT_VERSION}"
    folder.mkdir(exist_ok=True)
    estimator.save(folder / f"{name}.fm")
    (folder / f"{name}.json").write_text(json.dumps(expected) + "\n")


def fit(name):
    estimator, data, y = CASES[name]
    return estimator.fit(data, y, side_tables=SIDES if data is MANY else None)


def fit_recommender():
    items = [5, -900, *range(10, 30)]
    interactions = {"user": rng.integers(30, size=200), "item": rng.choice(items, 200)}
    recommender = FMRecommender(user="user", item="item", n_factors=3, random_state=0)
    return recommender.fit(interactions, side_tables=SIDES)


if __name__ == "__main__":
    for name, (_, data, y) in CASES.items():
        estimator = fit(name)
        rows = NEW_ROWS if isinstance(data, dict) else data[:6].tolist()
        expected = {"rows": rows, "targets": y[:6].tolist()}
        expected["raw_scores"] = estimator.raw_score(rows).tolist()
        if hasattr(estimator, "explain") and np.ndim(expected["raw_scores"]) == 1:
            expected["explained"] = np.asarray(estimator.explain(rows)).tolist()
        if name.startswith(("mcmc", "als")):
            expected["interval"] = np.asarray(estimator.predict_interval(rows)).tolist()
        write(name, estimator, expected)

    recommender = fit_recommender()
    lists = recommender.recommend([0, 1, 999], n=3)
    write("recommender", recommender, {"users": [0, 1, 999], "lists": lists.to_dict("list")})
