"""A fitted recommender: a two-tower model whose score is the dot product of two vectors.

A query vector is a user's factors and a candidate vector an item's, each with one more coordinate
for the popularity fallback. There an item has the fraction of users who interacted with it. A user
has 1 if nothing is known of them, so that a cold start gets the popular items. Any other user has
just enough to order the list if their factors have been shrunk to zero.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from scipy import sparse

from fieldwise.encoding.column_encoders import Vocabulary
from fieldwise.encoding.ids import to_keys
from fieldwise.encoding.side_tables import SideTable
from fieldwise.encoding.tables import is_text
from fieldwise.kernels.memory import aligned_zeros, as_readonly
from fieldwise.kernels.rows import Rows, count_features
from fieldwise.kernels.vectors import padded_width
from fieldwise.recommend.als import Hyperparameters, compute_typical_degree
from fieldwise.recommend.contexts import ContextModel
from fieldwise.recommend.indexing import (
    build_matrix,
    locate_ids,
    look_up_ids,
    take_rows,
    to_row_indices,
)
from fieldwise.recommend.interactions import Interactions, Weighting
from fieldwise.recommend.kernel import LeastSquares, as_frozen_rows, solve_least_squares
from fieldwise.recommend.top_n import Candidates, SparsityPattern, TopLists, find_top_n

TYPES_STORED_AS_TEXT = ("uint64", "float", "double")
"""Arrow's names for the numeric types whose ids a vocabulary may have to store as text."""
_FOLD_IN_CG_STEPS = 64
_TIE_BREAK = np.float32(1e-5)


class Entities(NamedTuple):
    """The users, or the items, of a request."""

    ids: pa.Array
    """Null for an entity that is known by its features alone."""
    features: sparse.csr_array | None = None
    """A row for each entity, which is empty unless the request brought its features."""

    @classmethod
    def from_side_table(cls, ids: pa.Array, side_table: SideTable | None) -> Self:
        """The ids, with the features of those that a request's side table lists."""
        if side_table is None:
            return cls(ids)
        side_rows = side_table.find_rows(ids)
        is_listed = side_rows > 0
        features = take_features(side_table, side_rows[is_listed])
        return cls(ids, take_rows(features, np.where(is_listed, np.cumsum(is_listed) - 1, -1)))

    @property
    def has_features(self) -> np.ndarray:
        if self.features is None:
            return np.zeros(len(self.ids), bool)
        return np.diff(self.features.indptr) > 0

    def take(self, rows: np.ndarray) -> Entities:
        return Entities(self.ids.take(rows), None if self.features is None else self.features[rows])


class NewInteractions(NamedTuple):
    """Interactions that a request brings, to fold in without a refit."""

    interactions: Interactions
    items: Entities
    """Their distinct items, with the request's features."""


class QueryBatch(NamedTuple):
    """The users of a request, with their contexts and new interactions."""

    users: Entities
    contexts: pa.Table | None
    """A row for each user."""
    new: NewInteractions | None


class Embeddings(NamedTuple):
    """The result of looking entities up in a tower."""

    indices: np.ndarray
    """Among the ids that were trained on, or -1."""
    factors: np.ndarray
    is_unknown: np.ndarray
    """Whether there are neither interactions nor features; the factors are then zero."""


@dataclass(frozen=True, eq=False)
class Tower:
    """The user side or the item side of the model: factors by id, and by features."""

    vocabulary: Vocabulary
    """The ids that were trained on, the most frequent first."""
    factors: np.ndarray
    """float32 (ids, k), including the part that their features predict."""
    side_table: SideTable | None = None
    feature_factors: np.ndarray | None = None
    """float32 (the side table's features and the intercept, k)"""
    id_type: str | None = None
    """One of `TYPES_STORED_AS_TEXT`, if the ids came in that type."""

    @property
    def column(self) -> str:
        return self.vocabulary.column

    @cached_property
    def all_ids(self) -> pa.Array:
        """The ids that were trained on, then those that only the side table has."""
        return append_side_ids(self.vocabulary.ids, self.side_table)

    @cached_property
    def output_ids(self) -> pa.Array:
        """`all_ids`, as results show them."""
        return self.restore_type(self.all_ids)

    def restore_type(self, ids: pa.Array) -> pa.Array:
        """Cast stored ids to their type in training, unless a side table added ids of another."""
        if self.id_type and is_text(ids.type):
            with suppress(pa.ArrowInvalid):
                return ids.cast(self.id_type)
        return ids

    def embed(self, entities: Entities) -> Embeddings:
        """Look the entities' factors up. Those of a new id are what its features predict."""
        indices = look_up_ids(self.vocabulary, entities.ids)
        factors, is_new = self.factors[indices], indices < 0
        factors[is_new] = 0
        if self.side_table is None:
            return Embeddings(indices, factors, is_new)
        side_rows, has_features = self.side_table.find_rows(entities.ids), entities.has_features
        # Add the stored features' part to a new id, and subtract it where the request replaces it.
        is_added, is_replaced = is_new & ~has_features & (side_rows > 0), ~is_new & has_features
        signs = is_added.astype(np.float32) - is_replaced
        if (changed := np.flatnonzero(signs)).size:
            stored_part = take_features(self.side_table, side_rows[changed]) @ self.feature_factors
            factors[changed] += signs[changed, None] * stored_part
        if entities.features is not None:
            factors += entities.features @ self.feature_factors
        return Embeddings(indices, factors, is_new & ~has_features & (side_rows == 0))

    def predict_factors(self, entities: Entities) -> np.ndarray:
        """Predict factors from features alone: the request's, or else the side table's."""
        if self.side_table is None:
            return np.zeros((len(entities.ids), self.factors.shape[1]), np.float32)
        side_rows = self.side_table.find_rows(entities.ids)
        factors = take_features(self.side_table, side_rows) @ self.feature_factors
        if entities.features is not None:
            has_features = entities.has_features
            factors[has_features] = (entities.features @ self.feature_factors)[has_features]
        return factors


def to_feature_matrix(rows: Rows, n_features: int) -> sparse.csr_array:
    """Encoded rows of a side table, with the intercept's constant as the last feature."""
    ones = np.ones((rows.n_rows, 1), np.float32)
    return sparse.hstack([rows.to_matrix(n_features), sparse.csr_array(ones)], format="csr")


def take_features(side_table: SideTable, side_rows: np.ndarray) -> sparse.csr_array:
    return to_feature_matrix(side_table.rows.take(side_rows), side_table.encoder.n_features)


def append_side_ids(ids: pa.Array, side_table: SideTable | None) -> pa.Array:
    """Append the side table's other ids. The result is text unless all are whole numbers."""
    if side_table is None:
        return ids
    is_extra = np.ones(len(side_table.ids.ids) + 1, bool)  # row 0 stands for unlisted ids
    is_extra[side_table.find_rows(ids)] = False
    extra_ids = side_table.ids.ids.filter(is_extra[1:])
    if extra_ids.type != ids.type == pa.int64():
        integers = pa.array(to_keys(extra_ids)[0])
        if integers.cast(extra_ids.type).equals(extra_ids):
            extra_ids = integers
    kind = ids.type if extra_ids.type == ids.type else pa.large_string()
    return pa.concat_arrays([ids.cast(kind), extra_ids.cast(kind)])


@dataclass(frozen=True, eq=False)
class RecommenderModel:
    """The two towers, with what fold-in and contexts need.

    In its methods, `candidates` of None stand for the whole catalogue: `items.all_ids`.
    """

    users: Tower
    items: Tower
    user_items: sparse.csr_array
    """float32 (users, items): the counts of the training pairs, for fold-in and seen items."""
    weighting: Weighting
    hyperparameters: Hyperparameters
    context: ContextModel | None = None

    @property
    def n_factors(self) -> int:
        return self.items.factors.shape[1]

    @cached_property
    def _popularity(self) -> np.ndarray:
        """The fraction of users who interacted with each item, then a 0 for index -1."""
        n_users, n_items = self.user_items.shape
        degrees = np.zeros(n_items + 1, np.int64)
        count_features(as_readonly(self.user_items.indices), degrees)
        return (degrees / n_users).astype("f4")

    @cached_property
    def _catalogue(self) -> Candidates:
        return Candidates.from_vectors(self.embed_candidates(Entities(self.items.all_ids)))

    @cached_property
    def _normalized_catalogue(self) -> Candidates:
        return self._pack_normalized(Entities(self.items.all_ids))

    @cached_property
    def _item_gramian(self) -> np.ndarray:
        """The diagonal of the items' Gramian. Training leaves its other entries zero."""
        return _pad(np.square(self.items.factors).sum(axis=0, dtype=np.float64)[None])[0]

    @cached_property
    def _typical_user_degree(self) -> float:
        return compute_typical_degree(np.diff(self.user_items.indptr))

    def recommend(
        self,
        queries: QueryBatch,
        candidates: Entities | None,
        n: int,
        exclude_seen: bool,
        n_threads: int,
    ) -> TopLists:
        query_vectors = self.embed_queries(queries, n_threads)
        if candidates is None:
            packed = self._catalogue
        else:
            packed = Candidates.from_vectors(self.embed_candidates(candidates))
        seen = self.find_seen(queries, candidates) if exclude_seen else None
        return find_top_n(query_vectors, packed, n, seen, n_threads)

    def recommend_one(self, user_index: int, n: int, exclude_seen: bool) -> TopLists:
        """A fast path of `recommend`, for one trained user and the whole catalogue."""
        query_vectors = np.append(self.users.factors[user_index], _TIE_BREAK)[None]
        indptr = self.user_items.indptr[user_index : user_index + 2]
        seen = SparsityPattern(indptr, self.user_items.indices) if exclude_seen else None
        return find_top_n(query_vectors, self._catalogue, n, seen, n_threads=1)

    def find_similar(
        self, items: Entities, candidates: Entities | None, n: int, n_threads: int
    ) -> TopLists:
        """Find each item's nearest other items, by the cosine of their factors."""
        embeddings = self.items.embed(items)
        if embeddings.is_unknown.any():
            unknown_id = items.ids[int(np.argmax(embeddings.is_unknown))].as_py()
            raise ValueError(
                f"the {self.items.column} {unknown_id!r} has no interactions and no row in a "
                "side table, so nothing is similar to it"
            )
        if candidates is None:
            ids, packed = self.items.all_ids, self._normalized_catalogue
        else:
            ids, packed = candidates.ids, self._pack_normalized(candidates)
        rows = np.arange(len(items.ids))
        themselves = build_matrix(rows, locate_ids(ids, items.ids), (len(rows), len(ids)))
        return find_top_n(_normalize(embeddings.factors), packed, n, themselves, n_threads)

    def _pack_normalized(self, items: Entities) -> Candidates:
        return Candidates.from_vectors(_normalize(self.items.embed(items).factors))

    def embed_candidates(self, items: Entities) -> np.ndarray:
        """Return the candidate vectors, float32 (items, k + 1)."""
        embeddings = self.items.embed(items)
        return np.column_stack([embeddings.factors, self._popularity[embeddings.indices]])

    def embed_queries(self, queries: QueryBatch, n_threads: int) -> np.ndarray:
        """Return the query vectors, float32 (users, k + 1)."""
        users = self.users.embed(queries.users)
        if queries.new:
            self._fold_in(queries.new, queries.users, users, n_threads)
        if self.context and queries.contexts is not None:
            users.factors[:] += self.context.compute_shifts(users.indices, queries.contexts)
        return np.column_stack([users.factors, np.maximum(users.is_unknown, _TIE_BREAK)])

    def _fold_in(
        self, new: NewInteractions, entities: Entities, users: Embeddings, n_threads: int
    ) -> None:
        """Refit, in place, the `users` who have new interactions, on those and their old ones.

        The item factors stay fixed. An item that is known by its features alone gets a column
        after those of the trained items.
        """
        new_items, n_items = self.items.embed(new.items), self.user_items.shape[1]
        n_columns = n_items + len(new_items.indices)
        columns = np.where(new_items.indices >= 0, new_items.indices, np.arange(n_items, n_columns))
        columns[new_items.is_unknown] = -1
        new_counts = self._count_pairs(new.interactions, entities, columns, n_columns)
        if not (active := np.flatnonzero(np.diff(new_counts.indptr))).size:
            return
        old_counts = take_rows(self.user_items, users.indices[active])
        old_counts.resize(len(active), n_columns)
        strengths = self.weighting.to_strengths(new_counts[active] + old_counts)

        # The kernel gets the factors of only those items that occur.
        used, compact = np.unique(strengths.indices, return_inverse=True)
        rows = as_frozen_rows(sparse.csr_array((strengths.data, compact, strengths.indptr)))
        item_factors = self.items.factors[np.minimum(used, n_items - 1)]
        item_factors[used >= n_items] = new_items.factors[used[used >= n_items] - n_items]

        hyperparameters, degrees = self.hyperparameters, np.diff(strengths.indptr)
        penalties = hyperparameters.scale_penalty(degrees, self._typical_user_degree)
        predicted = self.users.predict_factors(entities.take(active))
        prior_terms = _pad(penalties[:, None] * (hyperparameters.feature_trust * predicted))
        alpha = np.float32(hyperparameters.confidence)
        system = LeastSquares(
            _pad(item_factors), self._item_gramian, alpha, penalties, prior_terms.ravel()
        )
        user_factors = aligned_zeros(prior_terms.shape)
        solve_least_squares(rows, system, user_factors, _FOLD_IN_CG_STEPS, n_threads)
        users.factors[active], users.is_unknown[active] = user_factors[:, : self.n_factors], False

    def find_seen(self, queries: QueryBatch, candidates: Entities | None) -> sparse.csr_array:
        """Return the (queries, candidates) matrix of interactions, from training and new ones."""
        seen = take_rows(self.user_items, look_up_ids(self.users.vocabulary, queries.users.ids))
        ids = self.items.all_ids if candidates is None else candidates.ids
        shape = (seen.shape[0], len(ids))
        if candidates is None:
            seen.resize(shape)
        else:
            # Each trained item's column, or -1. The last slot takes the untrained candidates.
            columns = np.full(self.user_items.shape[1] + 1, -1, np.int32)
            columns[look_up_ids(self.items.vocabulary, ids)] = np.arange(len(ids))
            seen = build_matrix(to_row_indices(seen), columns[seen.indices], shape)
        if not (new := queries.new):
            return seen
        columns = locate_ids(ids, new.items.ids)
        return seen + self._count_pairs(new.interactions, queries.users, columns, len(ids))

    def _count_pairs(
        self, new: Interactions, users: Entities, item_columns: np.ndarray, n_columns: int
    ) -> sparse.csr_array:
        """Return (users, `n_columns`) counts. `item_columns` places each item of `new`."""
        shape, counts = (len(new.users.ids), n_columns), new.to_counts(self.weighting.unit)
        by_user = build_matrix(new.user_indices, item_columns[new.item_indices], shape, counts)
        return take_rows(by_user, look_up_ids(new.users, users.ids))


def _pad(vectors: np.ndarray) -> np.ndarray:
    padded = aligned_zeros((len(vectors), padded_width(vectors.shape[1])))
    padded[:, : vectors.shape[1]] = vectors
    return padded


def _normalize(vectors: np.ndarray) -> np.ndarray:
    norms = np.sqrt(np.square(vectors, dtype=np.float64).sum(axis=1, keepdims=True))
    return (vectors / np.where(norms > 0, norms, 1)).astype(np.float32)


class RecommenderFit(NamedTuple):
    """A model with the record of its training, and what summaries show of both."""

    model: RecommenderModel
    weight_column: str | None
    unused_columns: list[str]
    n_sweeps: int
    history: list[dict[str, float]]
    """The trials of the hyperparameter search."""

    @property
    def settings(self) -> dict[str, float]:
        """The rank, and those hyperparameters that have an effect on this model."""
        model = self.model
        settings = {"n_factors": model.n_factors, **model.hyperparameters.to_dict()}
        if not (model.users.side_table or model.items.side_table):
            del settings["feature_trust"]
        if np.ptp(model.user_items.data) == 0:
            del settings["weight_power"]
        if not model.context:
            del settings["context_l2"]
        return settings

    @property
    def sizes(self) -> dict[str, int]:
        users, items, context = self.model.users, self.model.items, self.model.context
        arrays = [users.factors, users.feature_factors, items.factors, items.feature_factors]
        arrays += [context.factors] if context else []
        return {
            "n_users": len(users.factors),
            "n_items": len(items.factors),
            "n_pairs": self.model.user_items.nnz,
            "n_weights": sum(array.size for array in arrays if array is not None),
        }

    @property
    def overview(self) -> dict[str, str]:
        settings = self.settings
        n_factors = settings.pop("n_factors")
        values = [f"{name} {value:.3g}" for name, value in settings.items()]
        overview = {
            "model": f"{self.model.user_items.nnz:,} pairs, {n_factors} factors",
            "solver": ", ".join(["als", f"{self.n_sweeps} sweeps", *values]),
        }
        if self.history:
            overview["search"] = f"{len(self.history)} trials on held-out pairs"
        return overview

    @property
    def columns(self) -> dict[str, str]:
        """How each column was read."""
        columns, context = {}, self.model.context
        for tower in (self.model.users, self.model.items):
            columns[tower.column] = tower.vocabulary.describe()
            if tower.side_table:
                if n_extra := len(tower.all_ids) - len(tower.factors):
                    columns[tower.column] += f", and {n_extra:,} by features alone"
                columns |= tower.side_table.encoder.describe()
        if self.weight_column is not None:
            columns[self.weight_column] = "weights"
        if context:
            columns |= {name: f"context, {how}" for name, how in context.encoder.describe().items()}
        return columns | dict.fromkeys(self.unused_columns, "not used")
