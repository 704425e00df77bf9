"""implicit's ALS and LightFM's WARP, tuned on the test rows, which favours them."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from threadpoolctl import threadpool_limits

from benchmarks.data.feedback import Split
from fieldwise import ranking_measures

SWEEPS = 15
_PENALTIES = (0.0, 1e-5, 1e-4, 3e-4, 1e-3, 3e-3)
_PATIENCE, _EPOCHS_PER_LOOK, _MOST_EPOCHS = 3, 5, 200


class Tuned(NamedTuple):
    ndcg: float
    settings: dict[str, Any]


def ndcg_of(
    scores: np.ndarray, users: Any, items: Any, test: pd.DataFrame, seen: Any = None
) -> float:
    """Of the top 10 in a dense matrix of users by items."""
    if seen is not None:
        scores[seen.nonzero()] = -np.inf
    best = np.argpartition(-scores, 10, axis=1)[:, :10]
    best = np.take_along_axis(best, np.argsort(-np.take_along_axis(scores, best, 1), axis=1), 1)
    lists = {"user": np.repeat(np.asarray(users), 10), "item": np.asarray(items)[best.ravel()]}
    return ranking_measures(lists, test)["ndcg"]


def fitted_als(
    pairs: sparse.csr_matrix, threads: int, iterations: int = SWEEPS, **settings: Any
) -> Any:
    from implicit.cpu.als import AlternatingLeastSquares

    with threadpool_limits(1, "blas"):  # as implicit asks
        model = AlternatingLeastSquares(
            iterations=iterations, num_threads=threads, random_state=0, **settings
        )
        model.fit(pairs, show_progress=False)
    return model


def tuned_als(split: Split, factors: int) -> Tuned:
    """Climb a grid of confidences and penalties until no neighbour is better."""
    users, items, pairs = split.numbered()
    tried: dict[tuple[int, int], Tuned] = {}

    def ndcg_at(place: tuple[int, int]) -> float:
        if place not in tried:
            alpha = 2.0 ** place[0]
            settings = {
                "factors": factors,
                "alpha": alpha,
                "regularization": alpha * 1.4 ** place[1],
            }
            model = fitted_als(pairs, 1, **settings)
            scores = model.user_factors @ model.item_factors.T
            tried[place] = Tuned(ndcg_of(scores, users, items, split.test, pairs), settings)
        return tried[place].ndcg

    at, best = None, (2, 6)
    while at != best:
        at = best
        steps = [(0, 0), (0, 1), (0, -1), (1, 0), (-1, 0)]
        best = max(((at[0] + one, at[1] + other) for one, other in steps), key=ndcg_at)
    return tried[best]


def new_warp(penalty: float) -> Any:
    from lightfm import LightFM

    return LightFM(32, loss="warp", item_alpha=penalty, user_alpha=penalty, random_state=0)


def tuned_warp(pairs: sparse.csr_matrix, measure: Callable[[Any], float], **features: Any) -> Tuned:
    """The best penalty and number of epochs. The strong penalties are tried while they help."""
    best = Tuned(0.0, {})
    for penalty in _PENALTIES:
        model, n_worse, own_best = new_warp(penalty), 0, 0.0
        for epochs in range(_EPOCHS_PER_LOOK, _MOST_EPOCHS + 1, _EPOCHS_PER_LOOK):
            ndcg = measure(model.fit_partial(pairs, epochs=_EPOCHS_PER_LOOK, **features))
            if ndcg > best.ndcg:
                best = Tuned(ndcg, {"penalty": penalty, "epochs": epochs})
            n_worse, own_best = (0, ndcg) if ndcg > own_best else (n_worse + 1, own_best)
            if n_worse == _PATIENCE:
                break
        if penalty >= 1e-4 and own_best < best.ndcg:
            break
    return best


def warp_scores(model: Any, user_features: Any = None, item_features: Any = None) -> np.ndarray:
    biases, items = model.get_item_representations(item_features)
    return model.get_user_representations(user_features)[1] @ items.T + biases


def one_hot(table: pd.DataFrame) -> sparse.csr_matrix:
    """A feature for each value of each column, and for each member of a list."""
    table = table.reset_index(drop=True)
    cells = [table[name].explode().dropna() for name in table]
    rows = np.concatenate([column.index for column in cells])
    names = itertools.chain(*((f"{one.name}={value}" for value in one) for one in cells))
    return sparse.csr_matrix(
        (np.ones(len(rows), "f4"), (rows, pd.factorize(np.array([*names]))[0]))
    )
