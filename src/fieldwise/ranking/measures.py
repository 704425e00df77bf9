"""How good top-N lists are, against the pairs that were held out."""

from typing import Any

import numpy as np
from scipy import sparse

from fieldwise.encoding.tables import contiguous
from fieldwise.ranking.columns import checked_ids, columns_of, numbered, places_in, positive_count
from fieldwise.ranking.pairs import pair_matrix, values_at


def hits_in(places: np.ndarray, relevant: sparse.csr_array) -> np.ndarray:
    """Which entries of the lists (queries, k) are relevant; -1 is no entry."""
    hits, found = np.zeros(places.shape, bool), places >= 0
    hits[found] = values_at(relevant, np.nonzero(found)[0], places[found]) > 0
    return hits


def ndcg(hits: np.ndarray, n_relevant: np.ndarray, k: int) -> np.ndarray:
    """Of each query."""
    n_best = np.minimum(n_relevant, k)
    gains = 1 / np.log2(np.arange(max(hits.shape[1], n_best.max())) + 2)
    return hits @ gains[: hits.shape[1]] / np.cumsum(gains)[n_best - 1]


def mean_measures(hits: np.ndarray, n_relevant: np.ndarray, k: int) -> dict[str, float]:
    """Every query has a relevant item. Lists may be shorter than `k`."""
    n_hits = hits.sum(axis=1)
    precisions = np.cumsum(hits, axis=1) / np.arange(1, hits.shape[1] + 1)
    by_query = {
        "precision": n_hits / k,
        "recall": n_hits / n_relevant,
        "ndcg": ndcg(hits, n_relevant, k),
        "map": (precisions * hits).sum(axis=1) / np.minimum(n_relevant, k),
    }
    return {name: float(values.mean()) for name, values in by_query.items()}


def ranking_measures(
    recommended: Any, held_out: Any, *, user: str = "user", item: str = "item", k: int = 10
) -> dict[str, float]:
    """Precision, recall, NDCG and MAP at `k`, each a mean over the users of `held_out`.

    `recommended` has a row for each entry of a list, with each user's best first, as `recommend`
    gives them. A user without a list scores 0, and an item that a list repeats counts once.

    >>> lists = {"user": ["ann", "ann"], "item": ["up", "it"]}
    >>> ranking_measures(lists, {"user": ["ann"], "item": ["up"]}, k=2)
    {'precision': 0.5, 'recall': 1.0, 'ndcg': 1.0, 'map': 1.0}
    """
    k, names = positive_count(k, "k"), [user, item]
    truth, lists = (
        columns_of(held_out, names, "held_out"),
        columns_of(recommended, names, "recommended"),
    )
    if truth.num_rows == 0:
        raise ValueError("held_out has no rows")
    (users, rows), (items, columns) = (
        numbered(checked_ids(truth[name], name), name) for name in names
    )
    relevant = pair_matrix(rows, columns, (len(users.ids), len(items.ids)))
    rows, columns = (
        places_in(users, contiguous(lists[user])),
        places_in(items, contiguous(lists[item])),
    )
    order = np.argsort(rows, kind="stable")[np.count_nonzero(rows < 0) :]
    rows, columns = rows[order], columns[order]
    ranks = np.arange(len(rows)) - np.searchsorted(rows, rows)
    firsts = np.unique(rows.astype(np.int64) << 32 | (columns + 1), return_index=True)[1]
    firsts = firsts[ranks[firsts] < k]
    places = np.full((relevant.shape[0], ranks[firsts].max(initial=0) + 1), -1)
    places[rows[firsts], ranks[firsts]] = columns[firsts]
    return mean_measures(hits_in(places, relevant), np.diff(relevant.indptr), k)
