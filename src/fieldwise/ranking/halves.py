"""Score every query with every candidate under a classifier's or a regressor's model, unjoined.

A row of the model is a query's columns and a candidate's. Its score is what each half scores alone,
plus a dot product of their factors, plus the weights of the pairs and triples that span them. The
last are sparse: a *term* is the one or two features that such a combination has in a half, and

    weights of the combinations = query's terms · (terms, terms) matrix · candidate's terms
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse
from scipy.special import log_softmax

from fieldwise.encoding.joined_encoder import JoinedEncoder
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.kernels.compiling import kernel
from fieldwise.kernels.key_index import KeyIndex
from fieldwise.kernels.memory import require_memory
from fieldwise.kernels.rows import Rows, unsigned
from fieldwise.model.crosses import Crosses
from fieldwise.model.model import Model
from fieldwise.model.terms.poly2 import split_keys
from fieldwise.model.weights import Weights
from fieldwise.ranking.pairs import entries_where
from fieldwise.ranking.top import Candidates, Queries, Top, top_n


@dataclass(frozen=True, eq=False)
class Half:
    """Queries or candidates, encoded."""

    model: Model
    encoder: TableEncoder
    is_own: np.ndarray
    """Whether each of the model's fields belongs to this half."""
    matrix: sparse.csr_array

    @classmethod
    def of(cls, model: Model, table: pa.Table, n_threads: int) -> "Half":
        """`table` has some of the model's columns, and no others."""
        encoder = model.encoder
        assert isinstance(encoder, TableEncoder)
        sides = encoder.sides if isinstance(encoder, JoinedEncoder) else []
        keys = {name: side.key for side in sides for name in side.encoder.field_names}
        is_own = np.isin([keys.get(name, name) for name in encoder.field_names], table.column_names)
        blanks = dict.fromkeys(encoder.inputs.field_names, pa.nulls(table.num_rows, pa.int64()))
        whole = pa.table(blanks | {name: table[name] for name in table.column_names})
        matrix = encoder.encode(whole, False, n_threads).to_matrix(encoder.n_features)
        return cls(
            model, encoder, is_own, entries_where(matrix, is_own[encoder.fields][matrix.indices])
        )

    @cached_property
    def fields(self) -> np.ndarray:
        """Of each of the model's features."""
        return self.encoder.fields

    def alone(self) -> np.ndarray:
        """(rows, outputs): the intercept, and all terms that lie within this half."""
        matrix = self.matrix
        features = matrix.indices.astype(np.int32)
        rows = Rows(matrix.indptr.astype(np.int64), features, matrix.data, self.fields[features])
        crosses = self.model.crosses
        if crosses:  # those with a part in the other half would find no feature for it
            has_part = np.append(self.is_own[self.encoder.part_fields], True)
            parts = crosses.parts[has_part[crosses.parts].all(axis=1)]
            kept = np.append(self.is_own[self.fields], True)[crosses.members].all(axis=1)
            crosses = (
                Crosses(parts, crosses.members[kept], crosses.weights[kept]) if kept.any() else None
            )
        return replace(self.model, crosses=crosses).score_rows(rows)

    def summed(self, span: slice, vectors: np.ndarray, field: Any = None) -> np.ndarray:
        """Σ xᵢ vectors[i] over some rows' features, in one field or in all."""
        rows = self.matrix[span]
        if field is not None:
            rows = entries_where(rows, self.fields[rows.indices] == field)
        # Only the vectors in use are copied: those of an output are not contiguous.
        used, places = np.unique(rows.indices, return_inverse=True)
        rows = sparse.csr_array((rows.data, places, rows.indptr), (rows.shape[0], len(used)))
        gathered = vectors[used]
        return (rows @ gathered.reshape(len(used), vectors[0].size)).reshape(-1, *vectors.shape[1:])

    def terms(self, members: np.ndarray) -> tuple[np.ndarray, sparse.csr_array]:
        """The term that each combination has in this half, and the (rows, terms) matrix."""
        is_own = (members >= 0) & self.is_own[self.fields[members]]
        own = np.sort(np.where(is_own, members, -1), axis=1)[:, -2:].astype(np.int64)
        is_pair, index = own[:, 0] >= 0, KeyIndex()
        terms, n_features = own[:, 1].copy(), self.encoder.n_features
        terms[is_pair] = n_features + index.insert(own[is_pair, 0] << 32 | own[is_pair, 1])
        parts = np.searchsorted(self.encoder.offsets, own[is_pair], side="right") - 1
        pairs = sparse.csr_array((self.matrix.shape[0], index.n_keys), dtype=np.float32)
        for first, second in zip(
            *split_keys(np.unique(parts[:, 0] << 32 | parts[:, 1])), strict=True
        ):
            found = index.find(self._feature_in(first) << 32 | self._feature_in(second))
            rows = np.flatnonzero(found >= 0)
            pairs += sparse.csr_array((np.ones(len(rows), "f4"), (rows, found[rows])), pairs.shape)
        return terms, sparse.hstack([self.matrix, pairs], format="csr")

    def _feature_in(self, part: int) -> np.ndarray:
        """Of each row, in a part that is one-hot."""
        features, offsets = self.matrix.indices, self.encoder.offsets
        return features[(features >= offsets[part]) & (features < offsets[part + 1])].astype("i8")


Facing = Callable[[Half, slice, Weights, int, bool], list[np.ndarray]]
"""(half, rows, weights, output, whether it is the queries) -> blocks of the rows' vectors."""


def _no_factors(half: Half, span: slice, weights: Weights, output: int, _: bool) -> list[Any]:
    return []


def _fm(half: Half, span: slice, weights: Weights, output: int, _: bool) -> list[Any]:
    return [half.summed(span, weights.factors[:, output])]


def _fwfm(half: Half, span: slice, weights: Weights, output: int, is_query: bool) -> list[Any]:
    """A candidate has a vector for each of its fields, and a query one to face each of those."""
    own = np.flatnonzero(half.is_own)
    sums = [half.summed(span, weights.factors[:, output], field) for field in own]
    if not is_query:
        return sums
    strengths: Any = weights.term.field_weights_in(weights.shared[output])
    return [sum(map(np.multiply, row[own], sums)) for row in strengths[~half.is_own]]


def _ffm(half: Half, span: slice, weights: Weights, output: int, is_query: bool) -> list[Any]:
    """A vector for each of the queries' fields with each of the candidates'."""
    own, others = np.flatnonzero(half.is_own), np.flatnonzero(~half.is_own)
    sums = [half.summed(span, weights.factors[:, output], field) for field in own]
    if is_query:
        return [one[:, other] for one in sums for other in others]
    return [one[:, other] for other in others for one in sums]


FACINGS: dict[str, Facing] = {
    "linear": _no_factors,
    "poly2": _no_factors,
    "fm": _fm,
    "fwfm": _fwfm,
    "ffm": _ffm,
}


class _Spanning:
    """The weights of the combinations that have features in both halves."""

    def __init__(self, queries: Half, candidates: Half) -> None:
        model = queries.model
        first, second = split_keys(model.weights.pairs.keys())
        members = np.column_stack([first, second, np.full(len(first), -1)])
        weights = model.weights.pair_weights
        if model.crosses:
            members = np.vstack([members, model.crosses.members])
            weights = np.vstack([weights, model.crosses.weights])
        in_queries = queries.is_own[queries.fields[members]]
        spans = (in_queries & (members >= 0)).any(axis=1) & (~in_queries & (members >= 0)).any(
            axis=1
        )
        self.is_empty = not spans.any()
        if self.is_empty:
            return
        rows, self._queries = queries.terms(members[spans])
        columns, theirs = candidates.terms(members[spans])
        self._holders, shape = theirs.T.tocsr(), (self._queries.shape[1], theirs.shape[1])
        self._weights = [
            sparse.csr_array((own, (rows, columns)), shape) for own in weights[spans].T
        ]

    def scores(self, span: slice, output: int) -> np.ndarray:
        """(some queries, candidates)"""
        left, right = self._queries[span] @ self._weights[output], self._holders
        scores = np.zeros((left.shape[0], right.shape[1]), np.float32)
        _add_product(*((one.indptr, one.indices, one.data) for one in (left, right)), scores)
        return scores


@kernel
def _add_product(left: Any, right: Any, sums: Any) -> None:
    """Of two CSR matrices, into a dense one."""
    (starts, terms, weights), (their_starts, holders, values) = left, right
    for row in range(len(sums)):
        for entry in range(starts[row], starts[row + 1]):
            term, weight = terms[entry], weights[entry]
            for held in range(their_starts[term], their_starts[term + 1]):
                sums[row, unsigned(holders[unsigned(held)])] += weight * values[unsigned(held)]


def best_candidates(
    queries: Half,
    candidates: Half,
    n: int,
    excluded: sparse.csr_array | None,
    output: int,
    n_threads: int,
) -> Top:
    """By the kernels' score, or under a softmax by the log probability of `output`.

    With one output, -1 asks for the lowest scores, and gives them negated.
    """
    weights, (n_queries, n_candidates) = (
        queries.model.weights,
        (one.matrix.shape[0] for one in (queries, candidates)),
    )
    facing, spanning = FACINGS[weights.kind], _Spanning(queries, candidates)
    depth = sum(block.shape[1] for block in facing(candidates, slice(0), weights, 0, False))
    purpose = f"Ranking {n_candidates:,} candidates by {depth:,} numbers each"
    require_memory(12 * weights.n_outputs * n_candidates * depth, purpose, "Pass fewer candidates.")
    # Each half's own score faces a 1 in the other's vector.
    own, theirs = queries.alone(), candidates.alone() - weights.intercept

    def query_vectors(span: slice, output: int) -> np.ndarray:
        blocks, alone = facing(queries, span, weights, output, True), own[span, output]
        return _checked(np.column_stack([*blocks, np.ones_like(alone), alone]))

    def candidate_vectors(output: int) -> np.ndarray:
        blocks, alone = facing(candidates, slice(None), weights, output, False), theirs[:, output]
        return _checked(np.column_stack([*blocks, alone, np.ones_like(alone)]))

    by_output = list(map(candidate_vectors, range(weights.n_outputs)))

    def by_score(span: slice) -> Queries:
        sign = np.float32(-1 if output < 0 else 1)
        vectors = sign * query_vectors(span, 0)
        return (
            Queries(vectors)
            if spanning.is_empty
            else Queries(vectors, sign * spanning.scores(span, 0))
        )

    def by_probability(span: slice) -> Queries:
        scores = np.stack(
            [query_vectors(span, one) @ vectors.T for one, vectors in enumerate(by_output)]
        )
        for one in range(0 if spanning.is_empty else len(scores)):
            scores[one] += spanning.scores(span, one)
        return Queries(np.zeros((scores.shape[1], 0)), log_softmax(scores, axis=0)[output])

    if weights.n_outputs == 1:
        packed, n_offsets = Candidates.of(by_output[0]), int(not spanning.is_empty)
        return top_n(by_score, n_queries, packed, n, excluded, n_threads, n_offsets)
    packed = Candidates.of(np.zeros((n_candidates, 0)))
    return top_n(by_probability, n_queries, packed, n, excluded, n_threads, weights.n_outputs)


def _checked(vectors: np.ndarray) -> np.ndarray:
    if not (np.abs(vectors) < 1e15).all():
        raise ValueError("a row's values are far larger than those that the model was trained on")
    return vectors
