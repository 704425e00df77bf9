"""Generated logs, for the holdouts and outlier guards of streams and Spark. The target is "y"."""

import numpy as np
import pandas as pd


def _draw_ids(rng, n_rows, **sizes):
    ids = {name: rng.integers(size, size=n_rows) for name, size in sizes.items()}
    return "v" + pd.DataFrame(ids).astype(str)


def make_log(n_rows):
    """Independent rows, whose noise has a variance of 0.25."""
    rng = np.random.default_rng(0)
    table = _draw_ids(rng, n_rows, user=100, item=50)
    effects = sum(rng.normal(size=100)[pd.factorize(table[name])[0]] for name in table)
    return table.assign(y=effects + rng.normal(0, 0.5, n_rows))


def repeat_rows(kind, n_rows):
    """Three rows for each of `n_rows` coin flips, shuffled."""
    rng = np.random.default_rng(0)
    sizes = {"user": n_rows // 2, "item": n_rows // 4, "site": 40, "slot": 30}
    if kind == "coarse copies":
        sizes = dict.fromkeys("abcde", 60)
    source = rng.permutation(np.repeat(np.arange(n_rows), 3))
    table = _draw_ids(rng, n_rows, **sizes).iloc[source]
    if kind == "near copies":
        table = table.assign(position=rng.integers(9, size=len(source)), row=range(len(source)))
    elif kind == "entity":
        table = _draw_ids(rng, len(source), **sizes).assign(customer=[f"c{at}" for at in source])
    return table.assign(y=rng.integers(2, size=n_rows)[source])


def validation_loss_of(estimator):
    return estimator.history_[estimator.best_iteration_ - 1]["validation_loss"]
