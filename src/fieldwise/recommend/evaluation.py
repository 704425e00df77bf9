"""How good top-N lists are, against the pairs that were held out.

Cut a table of interactions into rows to train on and rows to test on."""

from numbers import Real
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pyarrow as pa
from scipy import sparse

from fieldwise.encoding.tables import CellError, as_contiguous, as_numbers, as_seconds, is_text
from fieldwise.files.tables import load_table
from fieldwise.ranking.columns import (
    checked_ids,
    columns_of,
    numbered,
    places_in,
    positive_count,
    require_columns,
    table_of,
)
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
        places_in(users, as_contiguous(lists[user])),
        places_in(items, as_contiguous(lists[item])),
    )
    order = np.argsort(rows, kind="stable")[np.count_nonzero(rows < 0) :]
    rows, columns = rows[order], columns[order]
    ranks = np.arange(len(rows)) - np.searchsorted(rows, rows)
    firsts = np.unique(rows.astype(np.int64) << 32 | (columns + 1), return_index=True)[1]
    firsts = firsts[ranks[firsts] < k]
    places = np.full((relevant.shape[0], ranks[firsts].max(initial=0) + 1), -1)
    places[rows[firsts], ranks[firsts]] = columns[firsts]
    return mean_measures(hits_in(places, relevant), np.diff(relevant.indptr), k)


def random_split(
    table: Any, test_fraction: float = 0.2, *, user: str | None = None, random_state: Any = None
) -> tuple[Any, Any]:
    """(train, test), each in the library and the order of `table`. Files give Arrow tables.

    Given the column `user`, the share is taken from each user's rows, and one stays in train.

    >>> train, test = random_split({"user": list("aabbb"), "item": list("xyxyz")}, 0.4, user="user")
    >>> len(train), len(test)
    (3, 2)
    """
    rows = table_of(load_table(table, [user] if user else []), "table")
    order = np.random.default_rng(random_state).permutation(rows.num_rows)
    return _split(table, rows, order, test_fraction, user)


def time_split(
    table: Any, time: str, test_fraction: float = 0.2, *, user: str | None = None
) -> tuple[Any, Any]:
    """(train, test), where every row of test is later than all of train.

    `time` is a column of dates or numbers. Rows of one time stay together, so test may be smaller
    than asked. Given the column `user`, each user's rows are cut at a time of their own.
    """
    rows = table_of(load_table(table, [user] if user else []), "table")
    require_columns(rows, [time], "the table")
    cells = as_contiguous(rows[time])
    if pa.types.is_integer(cells.type) and not cells.null_count:
        return _split(table, rows, cells.to_numpy(), test_fraction, user)  # exact past 2^53
    times = (as_seconds if is_text(cells.type) else as_numbers)(cells, time)
    for row in np.flatnonzero(np.isnan(times))[:1].tolist():
        raise CellError(time, row, "the time is missing")
    return _split(table, rows, times, test_fraction, user)


def _split(
    table: Any, rows: pa.Table, times: np.ndarray, fraction: float, user: str | None
) -> tuple[Any, Any]:
    if not (isinstance(fraction, Real) and 0 < fraction < 1):
        raise ValueError(f"test_fraction must be between 0 and 1, not {fraction!r}")
    groups = np.zeros(rows.num_rows, np.int32)
    if user is not None:
        require_columns(rows, [user], "the table")
        groups = numbered(checked_ids(rows[user], user), user)[1]
    sizes = np.bincount(groups)
    n_train = np.maximum(sizes - np.floor(fraction * sizes + 0.5).astype(np.int64), 1)
    last_in_train = _ranked_times(times, groups, np.cumsum(sizes) - sizes + n_train - 1)
    is_test = times > last_in_train[groups]
    if not is_test.any():
        raise ValueError("no row is left to test on: there are too few, or they have one time")
    frame = nw.from_native(table, pass_through=True)
    frame = frame if isinstance(frame, nw.DataFrame) else nw.from_native(rows)
    return frame[np.flatnonzero(~is_test)].to_native(), frame[np.flatnonzero(is_test)].to_native()


def _ranked_times(times: np.ndarray, groups: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """The times at `ranks`, in order of group and then time. `np.lexsort` is far slower."""
    if len(ranks) == 1:
        return np.partition(times, ranks)[ranks]
    by_time = np.argsort(times)
    keys = np.sort(groups[by_time].astype(np.int64) * len(times) + np.arange(len(times)))
    return times[by_time[keys[ranks] % len(times)]]
