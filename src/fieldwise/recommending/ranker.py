"""A fitted recommender: the score of a user and an item is the dot product of their vectors.

The vectors have one coordinate after the factors. An item's is the share of users who took it. A
user's is 1 if nothing is known of them, so that strangers get the popular items. Otherwise it is
just large enough to order the list of a user whose factors have all been shrunk away.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse

from fieldwise.kernels.memory import aligned_zeros, as_readonly
from fieldwise.kernels.rows import count_features
from fieldwise.kernels.vectors import padded_width
from fieldwise.ranking.columns import places_in, positions_among
from fieldwise.ranking.pairs import owners, pair_matrix, rows_at
from fieldwise.ranking.top import Candidates, Excluded, Queries, Top, top_n
from fieldwise.recommending.context import Context
from fieldwise.recommending.interactions import Interactions, Weighting
from fieldwise.recommending.tower import Asked, Found, Tower
from fieldwise.solvers.implicit.kernel import Entries, System, solve
from fieldwise.solvers.implicit.problem import Settings, typical_count

_FOLD_IN_STEPS = 64
_TIE_BREAK = np.float32(1e-5)


class Audience(NamedTuple):
    """The users of a call, and what it says of them."""

    asked: Asked
    contexts: pa.Table | None = None
    """A row for each."""
    fresh: Interactions | None = None
    fresh_items: Asked | None = None
    """The distinct items of `fresh`."""


@dataclass(frozen=True, eq=False)
class Ranker:
    users: Tower
    items: Tower
    taken: sparse.csr_array
    """float32 (users, items): the summed weight of each pair, over the weighting's unit."""
    weighting: Weighting
    settings: Settings
    context: Context | None = None

    @property
    def n_factors(self) -> int:
        return self.items.vectors.shape[1]

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds what a model file does, and passes the same checks."""
        from fieldwise.persistence import recommender  # it imports this module

        return recommender.ranker_from, (recommender.ranker_content(self),)

    @cached_property
    def _popularity(self) -> np.ndarray:
        """With a 0 at the end, for place -1."""
        n_users, n_items = self.taken.shape
        counts = np.zeros(n_items + 1, np.int64)
        count_features(as_readonly(self.taken.indices), counts)
        return (counts / n_users).astype("f4")

    @cached_property
    def _catalogue(self) -> Candidates:
        return Candidates.of(self.item_vectors(Asked(self.items.all_ids)))

    @cached_property
    def _directions(self) -> Candidates:
        return Candidates.of(_unit_length(self.items.found(Asked(self.items.all_ids)).vectors))

    @cached_property
    def _spectrum(self) -> np.ndarray:
        return _padded(np.square(self.items.vectors).sum(axis=0, dtype=np.float64)[None])[0]

    @cached_property
    def _typical_user(self) -> float:
        return typical_count(np.diff(self.taken.indptr))

    def item_vectors(self, asked: Asked) -> np.ndarray:
        found = self.items.found(asked)
        return np.column_stack([found.vectors, self._popularity[found.places]])

    def user_vectors(self, audience: Audience, n_threads: int) -> np.ndarray:
        found = self.users.found(audience.asked)
        if audience.fresh is not None:
            self._fold_in(audience, found, n_threads)
        if self.context and audience.contexts is not None:
            found.vectors[:] += self.context.shifts(found.places, audience.contexts)
        return np.column_stack([found.vectors, np.maximum(found.is_unknown, _TIE_BREAK)])

    def _fresh_pairs(self, audience: Audience, columns: np.ndarray, n_columns: int) -> Any:
        """The fresh interactions of each user asked for, with each of their items at `columns`."""
        fresh = audience.fresh
        assert fresh is not None
        shape, counts = (len(fresh.users.ids), n_columns), fresh.counts(self.weighting.unit)
        pairs = pair_matrix(fresh.user_places, columns[fresh.item_places], shape, counts)
        return rows_at(pairs, places_in(fresh.users, audience.asked.ids))

    def _fold_in(self, audience: Audience, found: Found, n_threads: int) -> None:
        """Solve for the users with fresh interactions, on those and their earlier ones."""
        assert audience.fresh_items is not None
        items, n_items = self.items.found(audience.fresh_items), self.taken.shape[1]
        n_columns = n_items + len(items.places)
        columns = np.where(items.places >= 0, items.places, np.arange(n_items, n_columns))
        pairs = self._fresh_pairs(audience, np.where(items.is_unknown, -1, columns), n_columns)
        if not (chosen := np.flatnonzero(np.diff(pairs.indptr))).size:
            return
        earlier = rows_at(self.taken, found.places[chosen])
        earlier.resize(len(chosen), n_columns)
        pairs = self.weighting.strengths(pairs[chosen] + earlier)
        used, places = np.unique(pairs.indices, return_inverse=True)
        others = self.items.vectors[np.minimum(used, n_items - 1)]
        others[used >= n_items] = items.vectors[used[used >= n_items] - n_items]
        ridges = self.settings.ridges(np.diff(pairs.indptr), self._typical_user)
        means = self.settings.feature_trust * self.users.expected(audience.asked, chosen)
        alpha, pulls = np.float32(self.settings.confidence), _padded(ridges[:, None] * means)
        system = System(_padded(others), self._spectrum, alpha, ridges, pulls.ravel())
        entries = Entries.of(sparse.csr_array((pairs.data, places, pairs.indptr)))
        solved = aligned_zeros(pulls.shape)
        solve(entries, system, solved, _FOLD_IN_STEPS, n_threads)
        found.vectors[chosen], found.is_unknown[chosen] = solved[:, : self.n_factors], False

    def seen(self, audience: Audience, offered: Asked | None) -> sparse.csr_array:
        """(users asked for, items on offer): who has taken which. None offers all items."""
        seen = rows_at(self.taken, places_in(self.users.ids, audience.asked.ids))
        ids = self.items.all_ids if offered is None else offered.ids
        if offered is None:
            seen.resize(seen.shape[0], len(ids))
        else:
            columns = self._positions(offered)[seen.indices]
            seen = pair_matrix(owners(seen), columns, (seen.shape[0], len(ids)))
        if audience.fresh is None:
            return seen
        columns = positions_among(ids, audience.fresh.items.ids)
        return seen + self._fresh_pairs(audience, columns, len(ids))

    def _positions(self, offered: Asked) -> np.ndarray:
        """Where each item that was trained on is among those on offer, or -1."""
        positions = np.full(self.taken.shape[1] + 1, -1, np.int32)
        positions[places_in(self.items.ids, offered.ids)] = np.arange(len(offered.ids))
        return positions[:-1]

    def top(
        self, audience: Audience, offered: Asked | None, n: int, exclude_seen: bool, n_threads: int
    ) -> Top:
        vectors = self.user_vectors(audience, n_threads)
        candidates = (
            self._catalogue if offered is None else Candidates.of(self.item_vectors(offered))
        )
        seen = self.seen(audience, offered) if exclude_seen else None
        return top_n(
            lambda span: Queries(vectors[span]), len(vectors), candidates, n, seen, n_threads
        )

    def top_of_trained(self, place: int, n: int, exclude_seen: bool) -> Top:
        """As `top` for one user of whom the call says nothing, with less work around the kernel."""
        query = Queries(np.append(self.users.vectors[place], _TIE_BREAK)[None])
        seen = Excluded(self.taken.indptr[place : place + 2], self.taken.indices)
        return top_n(lambda span: query, 1, self._catalogue, n, seen if exclude_seen else None, 1)

    def similar(self, asked: Asked, offered: Asked | None, n: int, n_threads: int) -> Top:
        """By the cosine of the factors; no item is listed for itself."""
        found = self.items.found(asked)
        for unknown in np.flatnonzero(found.is_unknown)[:1].tolist():
            raise ValueError(
                f"the {self.items.column} {asked.ids[unknown].as_py()!r} has no interactions and "
                "no row in a side table, so nothing is similar to it"
            )
        ids, candidates = self.items.all_ids, None
        if offered is not None:
            ids = offered.ids
            candidates = Candidates.of(_unit_length(self.items.found(offered).vectors))
        vectors, rows = _unit_length(found.vectors), np.arange(len(asked.ids))
        itself = pair_matrix(rows, positions_among(ids, asked.ids), (len(rows), len(ids)))
        candidates = candidates or self._directions
        return top_n(
            lambda span: Queries(vectors[span]), len(rows), candidates, n, itself, n_threads
        )


def _padded(vectors: np.ndarray) -> np.ndarray:
    padded = aligned_zeros((len(vectors), padded_width(vectors.shape[1])))
    padded[:, : vectors.shape[1]] = vectors
    return padded


def _unit_length(vectors: np.ndarray) -> np.ndarray:
    lengths = np.sqrt(np.square(vectors, dtype=np.float64).sum(axis=1, keepdims=True))
    return (vectors / np.where(lengths > 0, lengths, 1)).astype(np.float32)
