"""Measure the default fit, with no argument and no column roles, on a folder of raw tables.

    python -m benchmarks.defaults --data FOLDER
    python -m benchmarks.defaults --data FOLDER --parts peers --peers CatBoost --tables amazon

peers   Test loss and fit time beside the peers, each on all cores. Ours is the mean over --seeds.
trust   Calibration error; or the share of targets inside the 90% interval, by how often the row's
        rarest id occurs in training.
stages  The change in test loss, in percent, when one stage of the fit is switched off.

`benchmarks.data.raw_tables` has the folder's layout, and `benchmarks.data.r_tables` writes more.
"""

import argparse
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pkgutil import resolve_name
from unittest.mock import patch

import numpy as np

from benchmarks.data.raw_tables import RawTable, find_tables
from benchmarks.measure import timed
from benchmarks.options import add_data, new_parser
from benchmarks.peers.tabular import PEERS
from fieldwise import FMClassifier, FMRegressor
from fieldwise.solvers.gibbs import covariates


def _return(result):
    return lambda *_, **__: result


STAGES = {
    "trees": ("mcmc.can_boost", _return(False)),
    "crosses": ("gibbs.chain.select_crosses", _return(None)),
    "factors": ("gibbs.chain.has_pairs", _return(False)),
    "encoding": ("mcmc.can_encode_targets", _return(False)),
    "weak crosses": ("gibbs.chain.select_weak_crosses", _return([])),
    "refit": ("learners.fit_correction", _return(None)),
    "restack": ("mcmc._Plan._restack", lambda plan, twins, best, stack, model: stack),
    "trend": ("mcmc.TimeAxis.find", _return(None)),
    "sides": ("gibbs.design._find_dependencies", _return({})),
    "SVD": ("gibbs.design._add_cooccurrence_svd", _return(None)),
    "values": ("gibbs.covariates._find_key_values", _return(None)),
    "counts": ("gibbs.covariates._build_count_trend", lambda keys, _: _build_no_covariates(keys)),
}
"""For each stage, a function of `fieldwise.solvers`, and a stand-in that switches it off."""


def _build_no_covariates(keys):
    return covariates._build_dense(np.zeros((keys.n_keys, 0)), variance=1)


def fit_default(table: RawTable, seed: int = 0):
    return (FMRegressor if table.is_regression else FMClassifier)(random_state=seed).fit(
        *table.train
    )


def compute_test_loss(table: RawTable, estimator) -> float:
    return table.compute_loss(table.predict(estimator, table.test[0]))


def warm_up(table: RawTable) -> None:
    """Load or compile the kernels, so that no timed fit does."""
    rows, y = table.train
    kind = FMRegressor if table.is_regression else FMClassifier
    kind(max_iter=40, random_state=0).fit(rows[:8000], y[:8000])


def peers(tables: list[RawTable], options: argparse.Namespace) -> Iterator[list[str]]:
    by_peer = [label for name in options.peers for label in (name, "s")]
    yield ["", "ours", "s", *by_peer, "against the best"]
    ratios = []
    for table in tables:
        warm_up(table)
        fits = (timed(partial(fit_default, table, seed)) for seed in options.seeds)
        seconds, loss = np.mean([(s, compute_test_loss(table, fit)) for s, fit in fits], axis=0)
        row, peer_losses = [table.name, f"{loss:.5g}", f"{seconds:.1f}"], []
        for name in options.peers:
            seconds, predictions = timed(partial(PEERS[name], table))
            peer_losses.append(table.compute_loss(predictions))
            row += [f"{peer_losses[-1]:.5g}", f"{seconds:.1f}"]
        ratios += [loss / min(peer_losses)] if peer_losses else []
        yield [*row, f"{ratios[-1] - 1:+.1%}" if peer_losses else ""]
    if ratios:
        mean_ratio = np.exp(np.log(ratios).mean())
        yield ["geometric mean", *[""] * (2 + len(by_peer)), f"{mean_ratio - 1:+.1%}"]


def trust(tables: list[RawTable], options: argparse.Namespace) -> Iterator[list[str]]:
    yield ["", "calibration error", "unseen id", "id in under 10 rows", "the rest"]
    for table in tables:
        estimator = fit_default(table)
        if table.is_regression:
            yield [table.name, "", *measure_coverage(table, estimator)]
        else:
            yield [table.name, f"{measure_calibration_error(table, estimator):.4f}", "", "", ""]


def measure_calibration_error(table: RawTable, estimator) -> float:
    """Over ten bins of equal width: of the positive class, or of the most probable of several."""
    rows, y = table.test
    probabilities = estimator.predict_proba(rows)
    classes = probabilities.argmax(axis=1) if table.kind == "multiclass" else np.ones(len(y), int)
    predicted, observed = (
        probabilities[np.arange(len(y)), classes],
        estimator.classes_[classes] == y,
    )
    bins = np.minimum(9, 10 * predicted).astype(int)
    return float(np.abs(np.bincount(bins, predicted - observed)).sum() / len(y))


def measure_coverage(table: RawTable, estimator) -> list[str]:
    (train, _), (test, y) = table.train, table.test
    ids = [name for name in train if name not in table.numeric and train[name].dtype != object]
    recurring = [name for name in ids if train[name].nunique() < len(train) / 2]
    counts = [
        test[name].map(train[name].value_counts()).where(test[name].notna(), np.inf)
        for name in recurring
    ]
    groups = np.digitize(np.nan_to_num(np.array(counts, float), posinf=np.inf).min(axis=0), [1, 10])
    lower, upper = estimator.predict_interval(test)
    is_inside = (lower <= y) & (y <= upper)
    by_group = [is_inside[groups == group] for group in range(3)]
    return [f"{rows.mean():.1%} of {len(rows):,}" if len(rows) else "" for rows in by_group]


def stages(tables: list[RawTable], options: argparse.Namespace) -> Iterator[list[str]]:
    yield ["", *STAGES]
    all_ratios = []
    for table in tables:

        def compute_mean_loss(table: RawTable = table) -> float:
            fits = (fit_default(table, seed) for seed in options.seeds)
            return np.mean([compute_test_loss(table, estimator) for estimator in fits])

        with record_stages() as used:
            whole, ratios = compute_mean_loss(), np.ones(len(STAGES))
        for at, (stage, (function, stand_in)) in enumerate(STAGES.items()):
            if stage in used:
                with patch(f"fieldwise.solvers.{function}", stand_in):
                    ratios[at] = compute_mean_loss() / whole
        all_ratios.append(ratios)
        yield [table.name, *map(format_change, ratios)]
    yield ["geometric mean", *map(format_change, np.exp(np.log(all_ratios).mean(axis=0)))]


@contextmanager
def record_stages() -> Iterator[set[str]]:
    """Collect the stages that do something, since switching off any other changes nothing."""
    used = set()

    def watch(stage: str, function):
        def record(*arguments):
            result = function(*arguments)
            is_empty = result is None or (isinstance(result, bool | list | dict) and not result)
            if not is_empty or stage in ("crosses", "SVD"):  # which work in place
                used.add(stage)
            return result

        return record

    with ExitStack() as stack:
        for stage, (function, _) in STAGES.items():
            name = f"fieldwise.solvers.{function}"
            stack.enter_context(patch(name, watch(stage, resolve_name(name))))
        yield used


def format_change(ratio: float) -> str:
    return "" if ratio == 1 else f"{100 * (ratio - 1):+.2f}"


PARTS = {part.__name__: part for part in (peers, trust, stages)}

if __name__ == "__main__":
    parser = new_parser(PARTS)
    add_data(parser)
    parser.add_argument("--tables", nargs="+", help="default: all")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    chosen = parser.parse_args()
    found = find_tables(chosen.data)
    for part in chosen.parts:
        print(f"\n{part}")
        # The rows come minutes apart, so each is printed at once.
        for cells in PARTS[part]([found[name] for name in chosen.tables or found], chosen):
            print(f"| {' | '.join(cells)} |", flush=True)
