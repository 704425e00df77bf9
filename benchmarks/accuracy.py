"""Measure the Gibbs sampler's speed, and the default fit in special cases.

    python -m benchmarks.accuracy --data FOLDER
    python -m benchmarks.accuracy --data FOLDER --parts halves --datasets amazon

sweep      A Gibbs sweep on ml1m at k=32 beside myFM's, which has one thread.
history    RMSE and fit time with and without `user_history`.
halves     One half of the rows, then `partial_fit` on the other, beside one fit on both.
linear     Generated tables that a linear model fits best, beside one tuned by cross-validation.
scaling    Time and peak memory from 1 to 10 million generated ratings.
"""

import argparse
from functools import partial

import numpy as np
import pandas as pd
from sklearn.base import clone

from benchmarks.data import generated
from benchmarks.data.tables import PUBLIC_TARGETS
from benchmarks.measure import PeakMemory, in_fresh_process, log_loss, timed
from benchmarks.options import add_data, new_parser
from benchmarks.report import print_table
from fieldwise import FMClassifier, FMRegressor


def split(options: argparse.Namespace, name: str, part: str) -> tuple[pd.DataFrame, np.ndarray]:
    table = pd.read_parquet(options.data / name / f"{part}.parquet")
    return table, table.pop(PUBLIC_TARGETS[name]).to_numpy()


def default_estimator(is_regression: bool, seed: int = 0):
    return (FMRegressor if is_regression else FMClassifier)(random_state=seed)


def loss_of(estimator, table: pd.DataFrame, y: np.ndarray, y_train: np.ndarray) -> float:
    """Log loss, or the RMSE of predictions clipped to the training range."""
    if hasattr(estimator, "predict_proba"):
        return log_loss(y, estimator.predict_proba(table)[:, 1])
    predicted = np.clip(estimator.predict(table), y_train.min(), y_train.max())
    return float(np.sqrt(np.mean((predicted - y) ** 2)))


def sweep(options: argparse.Namespace) -> list[list[str]]:
    """Each figure is the slope between whole fits of two lengths."""
    from myfm import MyFMRegressor
    from sklearn.preprocessing import OneHotEncoder

    table, y = split(options, "ml1m", "train")
    matrix = (encoder := OneHotEncoder()).fit_transform(table)
    shapes = [len(ids) for ids in encoder.categories_]

    def slope(fit, short: int, long: int) -> float:
        return (timed(lambda: fit(long))[0] - timed(lambda: fit(short))[0]) / (long - short)

    theirs = slope(lambda n: MyFMRegressor(32).fit(matrix, y, n_iter=n, group_shapes=shapes), 2, 12)
    rows = [["", "s a sweep", "ratio"], ["myFM", f"{theirs:.3f}", ""]]
    for threads in (1, 2):
        estimator = FMRegressor("fm", solver="mcmc", n_factors=32, n_jobs=threads, max_iter=12)
        estimator.fit(table, y)
        ours = slope(lambda n, own=estimator: own.set_params(max_iter=n).fit(table, y), 20, 100)
        rows.append([f"fieldwise, {threads} thread(s)", f"{ours:.4f}", f"{theirs / ours:.1f}x"])
    return rows


def history(options: argparse.Namespace) -> list[list[str]]:
    rows = [["", "RMSE without", "with", "gain", "time with / without"]]
    for name, columns in [("ml100k", ["user", "movie", "time"]), ("ml1m", ["user", "movie"])]:
        if name not in options.datasets:
            continue
        (train, y), test = (split(options, name, part) for part in ("train", "test"))
        for model in ("fm", "auto"):
            losses, seconds = [], []
            for option in (None, columns):
                estimator = FMRegressor(model, user_history=option, random_state=0)
                clone(estimator).set_params(max_iter=12).fit(train[:20_000], y[:20_000])
                seconds.append(timed(partial(estimator.fit, train, y))[0])
                losses.append(loss_of(estimator, *test, y))
            changes = [f"{1 - losses[1] / losses[0]:.2%}", f"{seconds[1] / seconds[0]:.1f}x"]
            rows.append([f"{name}, {model}", *(f"{loss:.4f}" for loss in losses), *changes])
    return rows


def halves(options: argparse.Namespace) -> list[list[str]]:
    rows = [["", "one half", "in turn", "both at once", "excess"]]
    for name in options.datasets:
        (train, y), test = (split(options, name, part) for part in ("train", "test"))
        first, second = np.array_split(np.random.default_rng(0).permutation(len(y)), 2)
        estimator = default_estimator(PUBLIC_TARGETS[name] == "rating")
        steps = [(estimator.fit, first), (estimator.partial_fit, second)]
        steps.append((estimator.fit, np.arange(len(y))))
        losses = [loss_of(step(train.iloc[part], y[part]), *test, y) for step, part in steps]
        rows.append(
            [name, *(f"{loss:.4f}" for loss in losses), f"{losses[1] / losses[2] - 1:+.1%}"]
        )
    return rows


def _tuned_linear(table: pd.DataFrame, is_regression: bool):
    from sklearn.compose import make_column_transformer
    from sklearn.linear_model import LogisticRegressionCV, RidgeCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    ids = (OneHotEncoder(handle_unknown="ignore"), list(table.select_dtypes(exclude="number")))
    grid = np.logspace(-4, 4, 17)
    logistic = LogisticRegressionCV(
        Cs=grid, l1_ratios=[0], scoring="neg_log_loss", use_legacy_attributes=False
    )
    encoder = make_column_transformer(ids, remainder=StandardScaler())
    return make_pipeline(encoder, RidgeCV(grid) if is_regression else logistic)


def linear(options: argparse.Namespace) -> list[list[str]]:
    rows = [["", "our loss over linear's", "by table"]]
    for name, (make, n_rows) in generated.LINEAR_TABLES.items():
        excesses = []
        for seed in range(5):
            table, y = make(n_rows + max(20_000, 4 * n_rows), np.random.default_rng(seed))
            is_regression = y.dtype.kind == "f"
            ours, theirs = (
                loss_of(model.fit(table[:n_rows], y[:n_rows]), table[n_rows:], y[n_rows:], y)
                for model in (default_estimator(is_regression), _tuned_linear(table, is_regression))
            )
            excesses.append(ours / theirs - 1)
        by_table = " ".join(f"{excess:+.1%}" for excess in excesses)
        rows.append([name, f"{np.mean(excesses):+.2%}", by_table])
    return rows


def _large_fit(n_rows: int) -> list[str]:
    table, y = generated.ratings(n_rows + 100_000, np.random.default_rng(0))
    default_estimator(True).fit(table[:20_000], y[:20_000])
    estimator, memory = default_estimator(True), PeakMemory()
    seconds, _ = timed(lambda: estimator.fit(table[:n_rows], y[:n_rows]))
    figures = [f"{seconds:.0f}", f"{estimator.n_iter_}", f"{memory.megabytes():.0f}"]
    return [f"{n_rows:,}", *figures, f"{loss_of(estimator, table[n_rows:], y[n_rows:], y):.4f}"]


def scaling(options: argparse.Namespace) -> list[list[str]]:
    fits = [in_fresh_process(_large_fit, n_rows, threads=2) for n_rows in (10**6, 10**7)]
    return [["rows", "s", "sweeps", "peak MB", "RMSE"], *fits]


PARTS = {part.__name__: part for part in (sweep, history, halves, linear, scaling)}

if __name__ == "__main__":
    parser = new_parser(PARTS)
    add_data(parser)
    parser.add_argument(
        "--datasets", nargs="+", choices=PUBLIC_TARGETS, default=list(PUBLIC_TARGETS)
    )
    chosen = parser.parse_args()
    for part in chosen.parts:
        print(f"\n{part}")
        print_table(PARTS[part](chosen))
