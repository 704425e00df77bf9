"""Context-aware recommendation: finding the context columns, and fitting and applying them.

A *query* is a user with a value of each context column, and its vector is the sum of their factors.
In training, the distinct queries take the place of the users as the matrix's rows. Each is weighted
by its share of the user's interactions, so that context factors of zero give exactly the loss
without contexts: the hyperparameters carry over, and a strong penalty makes a useless context
harmless.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from scipy import sparse

from fieldwise.encoding.column_encoders import ColumnEncoder
from fieldwise.encoding.ids import as_ids, to_keys
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.encoding.tables import as_contiguous, is_text
from fieldwise.kernels.key_index import KeyIndex
from fieldwise.kernels.memory import aligned_zeros
from fieldwise.kernels.rows import Rows
from fieldwise.recommend.als import (
    CG_STEPS,
    ITEMS,
    USERS,
    Hyperparameters,
    Problem,
    State,
    fill_uniform,
)
from fieldwise.recommend.indexing import (
    build_matrix,
    factorize_rows,
    filter_entries,
    replace_values,
    take_rows,
    take_values,
    to_row_indices,
)
from fieldwise.recommend.interactions import Interactions
from fieldwise.recommend.kernel import (
    OMITTED,
    LeastSquares,
    as_frozen_rows,
    score_pairs,
    solve_least_squares,
)

_MAX_VALUES, _MIN_ROWS_PER_VALUE = 1_000, 10
_FEW_VALUES = 8
"""A column with no more values than this needs no minimum of rows for each."""
_CONTEXT_INIT_RANGE = 0.03


def infer_context_columns(interactions: Interactions, names: list[str]) -> list[str]:
    """Pick the categorical columns of low cardinality that neither user nor item determines.

    Numbers and dates are left out: they are more often a rating, a price or a timestamp than
    something that a request could state.
    """

    def is_context(name: str) -> bool:
        cells = interactions.table[name]
        kind = cells.type
        if not (is_text(kind) or pa.types.is_boolean(kind) or pa.types.is_dictionary(kind)):
            return False
        keys, is_present = to_keys(as_ids(as_contiguous(cells), name))
        codes = np.where(is_present, KeyIndex().insert(keys), -1)
        if codes.max() >= min(_MAX_VALUES, max(_FEW_VALUES, len(codes) / _MIN_ROWS_PER_VALUE)):
            return False
        sides = (interactions.user_indices, interactions.item_indices)
        return not any(_is_function_of(codes, indices) for indices in sides)

    return list(filter(is_context, names))


def _is_function_of(codes: np.ndarray, indices: np.ndarray) -> bool:
    """Whether rows with the same index always have the same code."""
    code_by_index = np.empty(indices.max() + 1, codes.dtype)
    code_by_index[indices] = codes
    return bool((code_by_index[indices] == codes).all())


def factorize_queries(
    interactions: Interactions, column_encoders: Sequence[ColumnEncoder]
) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """Group the interactions by user and context.

    Return each row's query, each query's first row, and the queries' `QueryTable.codes`.
    """
    codes = [interactions.user_indices]
    for encoder in column_encoders:
        codes.append(encoder.encode(as_contiguous(interactions.table[encoder.column])).codes)
    query_indices, first_rows = factorize_rows(codes)
    return query_indices, first_rows, [column[first_rows] for column in codes]


class QueryTable(NamedTuple):
    """The distinct queries of the training data. Its columns are the user, then each context."""

    codes: list[np.ndarray]
    """For each column, each query's value."""
    cardinalities: list[int]
    """For each column, its number of values."""
    shares: sparse.csr_array
    """(queries, items): the fraction of the user-item pair's count that belongs to the query."""

    @classmethod
    def from_interactions(
        cls,
        interactions: Interactions,
        encoder: TableEncoder,
        counts: sparse.csr_array,
        unit: float,
    ) -> Self:
        """`counts` is `interactions.to_matrix(unit)`."""
        query_indices, first_rows, codes = factorize_queries(interactions, encoder.column_encoders)
        n_users, n_items = counts.shape
        shape, row_counts = (len(first_rows), n_items), interactions.to_counts(unit)
        shares = build_matrix(query_indices, interactions.item_indices, shape, row_counts)
        shares.data /= take_values(counts, codes[0][to_row_indices(shares)], shares.indices)
        return cls(codes, [n_users, *np.diff(encoder.offsets).tolist()], shares)

    @property
    def users(self) -> np.ndarray:
        return self.codes[0]

    def embed(self, state: State, queries: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the vectors of some queries, or of all."""
        vectors = state.factors[USERS][self.users[queries]]
        for codes, factors in zip(self.codes[1:], state.context_factors, strict=True):
            vectors += factors[codes[queries]]
        return vectors

    def distribute(self, strengths: sparse.csr_array) -> sparse.csr_array:
        """Spread a (users, items) matrix over each user's queries, giving (queries, items)."""
        users = self.users[to_row_indices(self.shares)]
        values = self.shares.data * take_values(strengths, users, self.shares.indices)
        return filter_entries(replace_values(self.shares, values.astype("f4")), values > 0)


class _Block(NamedTuple):
    """The factors that are solved for together: the users', or one context column's."""

    rows: Rows
    """The observed pairs, grouped by the column's value."""
    order: np.ndarray
    """The position of each of those among the entries of the (queries, items) matrix."""
    query_weights: sparse.csr_array
    """(values, queries): each query's weight, in the row of its value."""


@dataclass(frozen=True, eq=False)
class ContextProblem:
    """A `Problem` with a row for each query, solved by block coordinate descent."""

    problem: Problem
    queries: QueryTable

    @cached_property
    def _strengths(self) -> sparse.csr_array:
        return self.queries.distribute(self.problem.strengths)

    @cached_property
    def _query_weights(self) -> np.ndarray:
        """Each query's share of its user's total strength."""
        users, strengths = self.queries.users, self._strengths.sum(axis=1)
        totals = np.bincount(users, strengths)[users]
        return (strengths / np.where(totals > 0, totals, 1)).astype(np.float32)

    @cached_property
    def _rows(self) -> list[Rows]:
        """By query, and by item."""
        return Problem(self._strengths).rows

    @cached_property
    def _blocks(self) -> list[_Block]:
        codes, cardinalities, _ = self.queries
        return list(map(self._build_block, codes, cardinalities, strict=True))

    def _build_block(self, codes: np.ndarray, n_values: int) -> _Block:
        strengths, n_queries = self._strengths, len(codes)
        entry_codes = codes[to_row_indices(strengths)]
        order = np.argsort(entry_codes, kind="stable")
        indptr = np.append(0, np.cumsum(np.bincount(entry_codes, minlength=n_values)))
        arrays = (strengths.data[order], strengths.indices[order], indptr)
        rows = as_frozen_rows(sparse.csr_array(arrays, (n_values, strengths.shape[1])))
        coordinates = (codes, np.arange(n_queries))
        weights = sparse.csr_array((self._query_weights, coordinates), (n_values, n_queries))
        return _Block(rows, order, weights)

    def compute_user_frequencies(self) -> sparse.csr_array:
        """Return `ContextModel.user_frequencies`."""
        user_block, *context_blocks = self._blocks
        user_queries = user_block.query_weights.sign()
        frequencies = [user_queries @ block.query_weights.T for block in context_blocks]
        return sparse.hstack(frequencies, format="csr").sorted_indices()

    def add_context_factors(self, state: State, seed: int) -> State:
        """Return a copy of `state` with context factors.

        They are random, to revive the axes that shrank to zero without contexts.
        """
        state, rng = state.copy(), np.random.default_rng(seed)
        width = state.factors[USERS].shape[1]
        state.context_factors = [aligned_zeros((n, width)) for n in self.queries.cardinalities[1:]]
        for factors in state.context_factors:
            fill_uniform(factors[:, : state.n_factors], _CONTEXT_INIT_RANGE, rng)
        return state

    def sweep(self, hyperparameters: Hyperparameters, state: State) -> None:
        """Update the item factors, then each context's, then the user factors."""
        query_vectors, weights = self.queries.embed(state), self._query_weights
        penalties = self.problem.compute_penalties(hyperparameters, ITEMS)
        state.solve(ITEMS, self._rows[ITEMS], query_vectors, penalties, hyperparameters, weights)

        user_factors, item_factors = state.factors
        gramian, query_vectors = state.diagonalize(item_factors), self.queries.embed(state)
        alpha, n_threads = np.float32(hyperparameters.confidence), state.n_threads
        scores = score_pairs(self._rows[USERS], query_vectors, item_factors, n_threads)

        def update(
            block: _Block, factors: np.ndarray, penalties: np.ndarray, prior_terms: np.ndarray
        ) -> np.ndarray:
            """Solve for the change in `factors`, apply it and return it."""
            weighted_sums = block.query_weights @ query_vectors
            terms = (-gramian * weighted_sums - penalties[:, None] * factors).ravel()
            terms += prior_terms if len(prior_terms) else 0
            weights, offsets = block.query_weights.sum(axis=1), scores[block.order]
            system = LeastSquares(item_factors, gramian, alpha, penalties, terms, weights, offsets)
            deltas = aligned_zeros(factors.shape)
            solve_least_squares(block.rows, system, deltas, CG_STEPS, n_threads)
            factors += deltas
            return deltas

        user_block, *context_blocks = self._blocks
        contexts = zip(context_blocks, state.context_factors, self.queries.codes[1:], strict=True)
        for block, factors, codes in contexts:
            # A value pools the pairs of many users, and their noise: penalise it as that many.
            equivalent_users = 1 + np.diff(block.rows.starts) / self.problem.typical_degrees[USERS]
            penalties = hyperparameters.context_l2 * hyperparameters.l2 * equivalent_users
            deltas = update(block, factors, penalties.astype(np.float32), OMITTED)
            query_vectors += deltas[codes]
            scores[block.order] += score_pairs(block.rows, deltas, item_factors, n_threads)
        penalties = self.problem.compute_penalties(hyperparameters, USERS)
        prior_terms = state.compute_prior_terms(USERS, penalties, hyperparameters.feature_trust)
        update(user_block, user_factors, penalties, prior_terms)


@dataclass(frozen=True, eq=False)
class ContextModel:
    """The fitted contexts. The stored user factors already include each user's mean context."""

    encoder: TableEncoder
    """Every column encoder is one-hot."""
    factors: np.ndarray
    """float32 (features, k)"""
    user_frequencies: sparse.csr_array
    """float32 (users, features): the fraction of each user's interactions that had the feature."""

    @cached_property
    def _mean_frequencies(self) -> np.ndarray:
        n_users = self.user_frequencies.shape[0]
        return (self.user_frequencies.sum(axis=0) / n_users).astype(np.float32)

    def compute_shifts(self, user_indices: np.ndarray, contexts: pa.Table) -> np.ndarray:
        """Return what to add to users' factors to replace their mean context with `contexts`.

        A column that is left out, or a value that training never saw, keeps the mean. An unknown
        user, at index -1, has the mean of all users.
        """
        shifts = np.zeros((len(user_indices), self.factors.shape[1]), np.float32)
        frequencies = take_rows(self.user_frequencies, user_indices)
        encoders, offsets = self.encoder.column_encoders, self.encoder.offsets
        for encoder, offset in zip(encoders, offsets[:-1], strict=True):
            if encoder.column not in contexts.column_names:
                continue
            block = slice(offset, offset + encoder.n_features)
            means = frequencies[:, block] @ self.factors[block]
            weighted_factors = self._mean_frequencies[block, None] * self.factors[block]
            means[user_indices < 0] = weighted_factors.sum(axis=0)
            features = offset + encoder.encode(as_contiguous(contexts[encoder.column])).codes
            is_seen = self._mean_frequencies[features, None] > 0
            shifts += (self.factors[features] - means) * is_seen
        return shifts
