"""Measure a recommender's lists against held-out interactions."""

import numpy as np

from fieldwise.ranking.columns import (
    positions_among,
    positive_count,
    require_columns,
)
from fieldwise.ranking.measures import hits_in, mean_measures
from fieldwise.ranking.pairs import entries_where, owners, pair_matrix, rows_at, values_at
from fieldwise.recommending.requests import Request


def measured(
    request: Request,
    held_out: object,
    k: int,
    candidates: object,
    exclude_seen: bool,
    known_only: bool,
    by_context: bool,
) -> dict[str, float]:
    """The mean measures, and the number of `lists` that they are over."""
    k, data = positive_count(k, "k"), request.interactions(held_out, "the held-out table")
    ranker, (offered, _) = request.ranker, request.offered(candidates)
    ids = ranker.items.all_ids if offered is None else offered.ids
    if by_context and not request.context_columns:
        raise ValueError("by_context needs a model that was fitted with contexts")
    contexts = request.context_columns if by_context else []
    require_columns(data.table, contexts, "the held-out table")
    audience, queries = request.situations(data, contexts)
    # Items that are not on offer get columns of their own: they count as misses.
    columns, n_columns = positions_among(ids, data.items.ids), len(ids) + len(data.items.ids)
    spare = np.arange(len(ids), n_columns) if candidates is None else -1
    columns = np.where(columns >= 0, columns, spare)
    if known_only:
        columns[positions_among(ranker.items.ids.ids, data.items.ids) < 0] = -1
        is_known = positions_among(ranker.users.ids.ids, data.users.ids) >= 0
        queries = np.where(is_known[data.user_places], queries, -1)
    relevant = pair_matrix(queries, columns[data.item_places], (len(audience.asked.ids), n_columns))
    if exclude_seen:
        seen = ranker.seen(audience, offered)
        seen.resize(relevant.shape)
        relevant = entries_where(relevant, values_at(seen, owners(relevant), relevant.indices) == 0)
    if not (used := np.flatnonzero(np.diff(relevant.indptr))).size:
        raise ValueError(
            "no held-out pair is left to measure: each was trained on, is unknown, or is no "
            "candidate. To count pairs that were trained on, turn exclude_seen off"
        )
    places = ranker.top(audience, offered, k, exclude_seen, request.n_threads).places[used]
    relevant = rows_at(relevant, used)
    figures = mean_measures(hits_in(places, relevant), np.diff(relevant.indptr), k)
    return figures | {"lists": len(used)}
