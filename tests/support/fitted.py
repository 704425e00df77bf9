"""Fitted models of each kind, with rows of each form to try them on."""

from functools import cache

import numpy as np
import pandas as pd
from scipy import sparse

from fieldwise import FMClassifier
from support import samples


def products(loss, n_rows, seed):
    """Rows whose target follows the product of two ids' signs, of which no id alone tells."""
    rng = np.random.default_rng(seed)
    user, item = rng.integers(8, size=(2, n_rows))
    scores = np.where(user % 2 == item % 2, 1.0, -1.0) + rng.normal(0, 0.4, n_rows)
    y = {
        "logistic": scores > 0,
        "softmax": np.digitize(scores, [-1.3, 0]),
        "squared": 30 + 10 * scores,
        "poisson": rng.poisson(6 * np.exp(0.5 * scores)),
    }
    return samples.with_tags(pd.DataFrame({"user": user, "item": item}), seed), y[loss]


def _lists(kind, loss):
    make, rows = samples.TASKS[loss]
    table, y = rows(300)
    table = samples.with_tags(table)
    return make(model=kind, max_iter=5, continuous="price"), table, y, {}


def _dense(kind):
    """Columns far from zero, which the encoder centres, beside ones that are often zero."""
    rng = np.random.default_rng(0)
    units = rng.normal(size=(300, 5)) * (rng.random((300, 5)) < [1, 1, 1, 0.5, 0.5])
    X = (units * [8, 1, 100, 3, 1] + [2000, 2, 0, 0, 0]).astype(np.float32)
    X[5, 1] = 0
    y = 3 + units[:, 0] * units[:, 1] + units[:, 3]
    return samples.regressor(model=kind, max_iter=10, fields=[2, 0, 2, 1, 0]), X, y, {}


def _sparse():
    X = (
        sparse.random_array(
            (300, 30), density=0.1, format="csr", random_state=np.random.default_rng(0)
        )
        * 5
    )
    return samples.classifier(max_iter=5), X, X[:, :10].sum(axis=1) > 2, {}


def _side_table():
    table, y = samples.ratings(400)
    users = pd.DataFrame({"user": [f"u{n}" for n in range(12)], "age": list("abc") * 4})
    estimator = samples.regressor(solver="mcmc", max_iter=20)
    return estimator, table, y, {"side_tables": {"user": users}}


def _crosses():
    rng = np.random.default_rng(0)
    a, b = rng.integers(12, size=(2, 1500))
    x, z = rng.normal(size=(2, 1500))
    table = pd.DataFrame({"a": a.astype(str), "b": b.astype(str), "x": x, "z": z})
    scores = rng.choice([-2, 2], (12, 12))[a, b] + np.where((x > 0.3) & (z > -0.3), 3, -1)
    y = scores + rng.logistic(size=1500) > 0
    return FMClassifier(n_factors=3, max_iter=60, random_state=0), table, y, {}


_CASES = {
    "fm": lambda: (samples.classifier(max_iter=5), *samples.clicks(300), {}),
    "ffm": lambda: (samples.classifier(model="ffm", max_iter=5), *samples.clicks(300), {}),
    "linear": lambda: _lists("linear", "squared"),
    "fm lists": lambda: _lists("fm", "squared"),
    "fm classes": lambda: _lists("fm", "softmax"),
    "fm counts": lambda: _lists("fm", "poisson"),
    "ffm classes": lambda: _lists("ffm", "softmax"),
    "fwfm classes": lambda: _lists("fwfm", "softmax"),
    "fm dense": lambda: _dense("fm"),
    "ffm dense": lambda: _dense("ffm"),
    "fm sparse": _sparse,
    "fwfm side table": _side_table,
    "poly2": lambda: _lists("poly2", "logistic"),
    "crosses": _crosses,
}
CASES = list(_CASES)
FORMULAS = [name for name in CASES if name not in ("poly2", "crosses")]
"""The cases whose whole score is that of a linear model, FM, FFM or FwFM."""


@cache
def case(name):
    """(estimator, X, y). They are shared, so copy an estimator before changing it."""
    estimator, X, y, options = _CASES[name]()
    return estimator.fit(X, y, **options), X, y
