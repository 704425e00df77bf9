"""Generated tables with their targets. Real targets are floats, and labels are booleans."""

from functools import partial

import numpy as np
import pandas as pd
from scipy.special import expit

Sample = tuple[pd.DataFrame, np.ndarray]


def _numbers(n_rows: int, rng: np.random.Generator) -> Sample:
    table = pd.DataFrame(rng.normal(size=(n_rows, 12))).add_prefix("x")
    return table, table.to_numpy() @ rng.normal(0, 0.5, 12)


def _ids(n_rows: int, rng: np.random.Generator) -> Sample:
    table, scores = pd.DataFrame({"x": rng.normal(size=n_rows)}), np.zeros(n_rows)
    for n_ids in (3, 10, 50, 300):
        ids = rng.integers(n_ids, size=n_rows)
        table[f"of {n_ids}"] = np.char.mod("id%d", ids)
        scores += rng.normal(0, 0.6, n_ids)[ids]
    return table, scores + 0.5 * table["x"].to_numpy()


def _noise(n_rows: int, rng: np.random.Generator) -> Sample:
    return _ids(n_rows, rng)[0], np.zeros(n_rows)


def _values(make, n_rows: int, rng: np.random.Generator) -> Sample:
    table, scores = make(n_rows, rng)
    return table, scores + rng.normal(0, 0.7, n_rows)


def _labels(make, intercept: float, n_rows: int, rng: np.random.Generator) -> Sample:
    table, scores = make(n_rows, rng)
    return table, rng.random(n_rows) < expit(scores - scores.mean() + intercept)


LINEAR_TABLES = {
    f"{make.__name__[1:]}, {n_rows:,} rows, {kind}": (maker, n_rows)
    for make in (_numbers, _ids, _noise)
    for n_rows in (200, 3000)
    for kind, maker in [("values", partial(_values, make)), ("labels", partial(_labels, make, -1))]
} | {"ids, 50,000 rows, 1 in 1,000": (partial(_labels, _ids, -7.6), 50_000)}
"""A maker, and the number of rows to train on."""


def ratings(n_rows: int, rng: np.random.Generator) -> Sample:
    """About 100 ratings for each user and 300 for each item, from factors of rank 8."""
    sizes = {"user": n_rows // 100, "item": n_rows // 300}
    table = pd.DataFrame({name: size * rng.random(n_rows) ** 2 for name, size in sizes.items()})
    table, scores = table.astype(int), rng.normal(3.5, 0.8, n_rows)
    for _ in range(8):
        users, items = (rng.normal(0.2, 0.4, size)[table[name]] for name, size in sizes.items())
        scores += users * items
    return table, scores
