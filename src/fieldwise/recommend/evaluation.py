"""Offline evaluation: train-test splits of interactions, and ranking measures of top-N lists."""

from numbers import Real
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pyarrow as pa
from scipy import sparse

from fieldwise.encoding.tables import CellError, as_contiguous, as_numbers, as_seconds, is_text
from fieldwise.recommend.indexing import (
    as_named_table,
    build_matrix,
    check_count,
    factorize_ids,
    look_up_ids,
    read_ids,
    require_columns,
    take_values,
)


def random_split(
    table: Any, test_fraction: float = 0.2, *, user: str | None = None, random_state: Any = None
) -> tuple[Any, Any]:
    """Split rows at random into (train, test), in the library and the order of `table`.

    Files give Arrow tables. Given the column `user`, the fraction is taken from each user's rows,
    and at least one stays in train.

    >>> train, test = random_split({"user": list("aabbb"), "item": list("xyxyz")}, 0.4, user="user")
    >>> len(train), len(test)
    (3, 2)
    """
    rows = _load_rows(table, user)
    order = np.random.default_rng(random_state).permutation(rows.num_rows)
    return _split_latest(table, rows, order, test_fraction, user)


def time_split(
    table: Any, time: str, test_fraction: float = 0.2, *, user: str | None = None
) -> tuple[Any, Any]:
    """Split rows into (train, test), where every row of test is later than all of train.

    `time` is a column of dates or numbers. Rows of one time stay together, so test may be smaller
    than asked. Given the column `user`, each user's rows have a cutoff of their own.
    """
    rows = _load_rows(table, user)
    require_columns(rows, [time], "the table")
    cells = as_contiguous(rows[time])
    if pa.types.is_integer(cells.type) and not cells.null_count:
        times = cells.to_numpy()  # exact past 2^53
    else:
        times = (as_seconds if is_text(cells.type) else as_numbers)(cells, time)
        if (is_missing := np.isnan(times)).any():
            raise CellError(time, int(np.argmax(is_missing)), "the time is missing")
    return _split_latest(table, rows, times, test_fraction, user)


def _load_rows(table: Any, user: str | None) -> pa.Table:
    from fieldwise.files.tables import load_table  # slow to import, and the measures do without it

    return as_named_table(load_table(table, [user] if user else []), "table")


def _split_latest(
    table: Any, rows: pa.Table, times: np.ndarray, fraction: float, user: str | None
) -> tuple[Any, Any]:
    """Put the rows with the latest `times` in test. `rows` is the caller's `table` in Arrow."""
    if not (isinstance(fraction, Real) and 0 < fraction < 1):
        raise ValueError(f"test_fraction must be between 0 and 1, not {fraction!r}")
    groups = np.zeros(rows.num_rows, np.int32)
    if user is not None:
        require_columns(rows, [user], "the table")
        groups = factorize_ids(read_ids(rows, user), user)[1]
    sizes = np.bincount(groups)
    n_train = np.maximum(sizes - np.floor(fraction * sizes + 0.5).astype(np.int64), 1)
    cutoffs = _select_ranks(times, groups, np.cumsum(sizes) - sizes + n_train - 1)
    is_test = times > cutoffs[groups]
    if not is_test.any():
        raise ValueError("no row is left to test on: there are too few, or they have one time")
    frame = nw.from_native(table, pass_through=True)
    frame = frame if isinstance(frame, nw.DataFrame) else nw.from_native(rows)
    return frame[np.flatnonzero(~is_test)].to_native(), frame[np.flatnonzero(is_test)].to_native()


def _select_ranks(times: np.ndarray, groups: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Return `times[np.lexsort((times, groups))[ranks]]`, far faster than that would."""
    if len(ranks) == 1:
        return np.partition(times, ranks)[ranks]
    by_time = np.argsort(times)
    keys = np.sort(groups[by_time].astype(np.int64) * len(times) + np.arange(len(times)))
    return times[by_time[keys[ranks] % len(times)]]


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
    k = check_count(k, "k")
    held_out = as_named_table(held_out, "held_out", [user, item])
    recommended = as_named_table(recommended, "recommended", [user, item])
    if held_out.num_rows == 0:
        raise ValueError("held_out has no rows")
    users, user_indices = factorize_ids(read_ids(held_out, user), user)
    items, item_indices = factorize_ids(read_ids(held_out, item), item)
    relevant = build_matrix(user_indices, item_indices, (len(users.ids), len(items.ids)))
    lists = _pivot_lists(
        look_up_ids(users, as_contiguous(recommended[user])),
        look_up_ids(items, as_contiguous(recommended[item])),
        len(users.ids),
        k,
    )
    return measure_lists(lists, relevant, k)


def _pivot_lists(users: np.ndarray, items: np.ndarray, n_users: int, k: int) -> np.ndarray:
    """Turn a row per entry into (users, at most k) lists, with -1 for each repeated item."""
    order = np.argsort(users, kind="stable")[np.count_nonzero(users < 0) :]
    users, items = users[order], items[order]
    ranks = np.arange(len(users)) - np.searchsorted(users, users)
    entries = np.unique(users.astype(np.int64) << 32 | (items + 1), return_index=True)[1]
    entries = entries[ranks[entries] < k]
    lists = np.full((n_users, ranks[entries].max(initial=0) + 1), -1)
    lists[users[entries], ranks[entries]] = items[entries]
    return lists


def measure_lists(lists: np.ndarray, relevant: sparse.csr_array, k: int) -> dict[str, float]:
    """Average each measure over the queries, which must all have a relevant item.

    `lists` is (queries, at most k) with -1 for no item, and `relevant` is (queries, items).
    """
    hits, n_relevant = find_hits(lists, relevant), np.diff(relevant.indptr)
    n_hits = hits.sum(axis=1)
    precisions = np.cumsum(hits, axis=1) / np.arange(1, hits.shape[1] + 1)
    by_query = {
        "precision": n_hits / k,
        "recall": n_hits / n_relevant,
        "ndcg": compute_ndcg(hits, n_relevant, k),
        "map": (precisions * hits).sum(axis=1) / np.minimum(n_relevant, k),
    }
    return {name: float(values.mean()) for name, values in by_query.items()}


def find_hits(lists: np.ndarray, relevant: sparse.csr_array) -> np.ndarray:
    """Return a mask of the entries of `lists` that are relevant."""
    hits, is_entry = np.zeros(lists.shape, bool), lists >= 0
    hits[is_entry] = take_values(relevant, np.nonzero(is_entry)[0], lists[is_entry]) > 0
    return hits


def compute_ndcg(hits: np.ndarray, n_relevant: np.ndarray, k: int) -> np.ndarray:
    """Return each query's NDCG at `k`, with binary relevance."""
    n_ideal = np.minimum(n_relevant, k)
    discounts = 1 / np.log2(np.arange(max(hits.shape[1], n_ideal.max())) + 2)
    return hits @ discounts[: hits.shape[1]] / np.cumsum(discounts)[n_ideal - 1]
