"""Top-N lists from a classifier or a regressor, without scoring the cross join row by row.

A row of the model has a query's columns and a candidate's. Its score is the sum of

- the terms within the query, and those within the candidate;
- the factor interactions between the two, which are the dot product of a query vector and a
  candidate vector;
- the weights of the pairs and crosses that have features in both, which are a sparse product;
- the trees that read both, which are another dot product: see `trees.py`.

So each table is encoded once, and the recommender's top-N kernel does the rest.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from scipy import sparse
from scipy.special import log_softmax

from fieldwise.encoding.tables import as_contiguous, format_names
from fieldwise.files.tables import load_table
from fieldwise.kernels.compiling import kernel
from fieldwise.kernels.key_index import KeyIndex
from fieldwise.kernels.memory import require_memory
from fieldwise.kernels.rows import Rows, unsigned
from fieldwise.kernels.threads import limit_blas_threads
from fieldwise.model.crosses import Crosses
from fieldwise.model.model import Model
from fieldwise.model.terms.poly2 import split_keys
from fieldwise.recommend.indexing import (
    as_named_table,
    build_matrix,
    check_count,
    factorize_ids,
    filter_entries,
    look_up_ids,
    read_ids,
    require_columns,
)
from fieldwise.recommend.top_n import Candidates, Queries, TopLists, find_top_n_in_batches
from fieldwise.recommend.trees import SharedTrees, select_bias_trees

_MAX_COORDINATE = 1e15
"""Below this, dot products stay finite in float32."""


def rank_by_prediction(
    model: Model,
    classes: np.ndarray | None,
    users: Any,
    candidates: Any,
    n: int,
    exclude: Any,
    context: Any,
    label: Any,
    n_threads: int,
) -> dict[str, Any]:
    """Return the columns of the result of a classifier's or a regressor's `recommend`."""
    n, objective = check_count(n, "n"), _select_objective(label, classes)
    context = as_named_table([context], "context") if context else pa.table({})
    if (names := model.encoder.input_columns) is None:
        raise ValueError("recommend needs a model that was fitted on a table, and not on a matrix")

    def read_table(data: Any, subject: str) -> pa.Table:
        table = load_table(data, column_encoders=model.encoder.inputs.column_encoders)
        return as_named_table(table, subject)

    users, candidates = read_table(users, "users"), read_table(candidates, "candidates")
    _check_columns(names, users, candidates, context)
    queries = users
    for name in context.column_names:
        queries = queries.append_column(name, pa.repeat(context[name][0], users.num_rows))
    query_rows = _PartialRows.encode(model, queries, n_threads)
    candidate_rows = _PartialRows.encode(model, candidates, n_threads)
    excluded = None
    if exclude is not None:
        excluded = _build_exclusions(read_table(exclude, "exclude"), users, candidates)
    with limit_blas_threads():
        top = _find_best(query_rows, candidate_rows, n, excluded, objective, n_threads)
    rows, indices, scores = top.flatten()
    if model.link.n_outputs > 1:
        predictions = np.exp(scores, dtype=np.float64)
    else:
        predictions = model.link.predictions(scores[:, None])
    columns = {name: users[name].take(rows) for name in users.column_names}
    columns |= {name: candidates[name].take(indices) for name in candidates.column_names}
    return columns | {"score": predictions if predictions.ndim == 1 else predictions[:, 1]}


class _Objective(NamedTuple):
    """What to rank by: one of the model's outputs."""

    output: int = 0
    is_negated: bool = False
    """For the negative class of two, whose logit is minus the model's score."""


def _select_objective(label: Any, classes: np.ndarray | None) -> _Objective:
    labels = [] if classes is None else classes.tolist()
    if label is None and len(labels) <= 2:
        return _Objective()
    if classes is None:
        raise ValueError("label is for classifiers: a regressor ranks by its prediction")
    if label not in labels:
        raise ValueError(
            f"label must be the class to rank by, one of {format_names(labels)}, not {label!r}"
        )
    position = labels.index(label)
    return _Objective(is_negated=position == 0) if len(labels) == 2 else _Objective(position)


def _check_columns(
    required: list[str], users: pa.Table, candidates: pa.Table, context: pa.Table
) -> None:
    names = [*users.column_names, *candidates.column_names, *context.column_names]
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise ValueError(
            f"{format_names(repeated)} is in more than one of users, candidates and context"
        )
    if missing := [name for name in required if name not in names]:
        raise ValueError(f"the model needs {format_names(missing)} in users, candidates or context")
    if "score" in names:
        raise ValueError("a column is called 'score', as the result is: rename or drop it")
    for subject, table in (("users", users), ("candidates", candidates)):
        if set(table.column_names).isdisjoint(required):
            raise ValueError(f"{subject} has none of the model's columns, {format_names(required)}")


def _build_exclusions(pairs: pa.Table, users: pa.Table, candidates: pa.Table) -> sparse.csr_array:
    """Return a (users, candidates) matrix. An id may be in several rows of either table."""
    user, item = users.column_names[0], candidates.column_names[0]
    require_columns(pairs, [user, item], "exclude")
    user_ids, rows = factorize_ids(read_ids(users, user), user)
    item_ids, columns = factorize_ids(read_ids(candidates, item), item)
    by_id = build_matrix(
        look_up_ids(user_ids, as_contiguous(pairs[user])),
        look_up_ids(item_ids, as_contiguous(pairs[item])),
        (len(user_ids.ids), len(item_ids.ids)),
    )
    return by_id[rows][:, columns].sorted_indices()


def _find_best(
    queries: _PartialRows,
    candidates: _PartialRows,
    n: int,
    excluded: sparse.csr_array | None,
    objective: _Objective,
    n_threads: int,
) -> TopLists:
    """Rank by the raw score or, with several outputs, by a class's log probability."""
    weights = queries.model.weights
    n_outputs = weights.n_outputs
    n_queries, n_candidates = queries.matrix.shape[0], candidates.matrix.shape[0]
    shared_terms = _collect_shared_terms(queries, candidates)
    n_dims = sum(block.shape[1] for block in candidates.embed(slice(0), 0, is_query=False))
    purpose = f"Ranking {n_candidates:,} candidates by {n_dims:,} numbers each"
    require_memory(12 * n_outputs * n_candidates * n_dims, purpose, "Pass fewer candidates.")
    # Each side's bias joins the dot product as a coordinate that meets a 1 in the other's vector.
    query_biases, candidate_biases = queries.score(), candidates.score() - weights.intercept

    def embed_queries(batch: slice, output: int) -> np.ndarray:
        blocks, biases = queries.embed(batch, output, is_query=True), query_biases[batch, output]
        return _join_blocks([*blocks, np.ones_like(biases), biases])

    def embed_candidates(output: int) -> np.ndarray:
        blocks = candidates.embed(slice(None), output, is_query=False)
        biases = candidate_biases[:, output]
        return _join_blocks([*blocks, biases, np.ones_like(biases)])

    candidate_vectors = [embed_candidates(output) for output in range(n_outputs)]

    def build_score_queries(batch: slice) -> Queries:
        sign = np.float32(-1 if objective.is_negated else 1)
        vectors = sign * embed_queries(batch, 0)
        if not shared_terms:
            return Queries(vectors)
        offsets = np.zeros((len(vectors), n_candidates), np.float32)
        for terms in shared_terms:
            terms.add_to(offsets, batch, 0)
        return Queries(vectors, sign * offsets)

    def score_densely(batch: slice, output: int) -> np.ndarray:
        scores = embed_queries(batch, output) @ candidate_vectors[output].T
        for terms in shared_terms:
            terms.add_to(scores, batch, output)
        return scores

    def build_softmax_queries(batch: slice) -> Queries:
        """A softmax is no dot product, so the kernel gets empty vectors and ranks the offsets."""
        scores = np.stack([score_densely(batch, output) for output in range(n_outputs)])
        log_probabilities = log_softmax(scores, axis=0)[objective.output]
        return Queries(np.zeros((len(log_probabilities), 0)), log_probabilities)

    if n_outputs == 1:
        build_queries, n_dense = build_score_queries, int(bool(shared_terms))
        packed = Candidates.from_vectors(candidate_vectors[0])
    else:
        build_queries, n_dense = build_softmax_queries, n_outputs
        packed = Candidates.from_vectors(np.zeros((n_candidates, 0)))
    return find_top_n_in_batches(build_queries, n_queries, packed, n, excluded, n_threads, n_dense)


def _collect_shared_terms(
    queries: _PartialRows, candidates: _PartialRows
) -> list[_SharedTerms | SharedTrees]:
    """Return the terms between queries and candidates that their vectors leave out."""
    model, shared_trees = queries.model, None
    if model.trees:
        shared_trees = SharedTrees.build(
            model.trees, model.encoder.offsets, queries.has_column, queries.rows, candidates.rows
        )
    return [terms for terms in (_SharedTerms.build(queries, candidates), shared_trees) if terms]


def _join_blocks(blocks: list[np.ndarray]) -> np.ndarray:
    vectors = np.column_stack(blocks)
    if not (np.abs(vectors) < _MAX_COORDINATE).all():
        raise ValueError("a row's values are far larger than those that the model was trained on")
    return vectors


@dataclass(frozen=True, eq=False)
class _PartialRows:
    """The queries or the candidates: encoded rows that have only some of the model's fields."""

    model: Model
    has_field: np.ndarray
    """A mask over the model's fields."""
    matrix: sparse.csr_array
    """(rows, the model's features)"""

    @classmethod
    def encode(cls, model: Model, table: pa.Table, n_threads: int) -> Self:
        encoder, absent = model.encoder, pa.nulls(table.num_rows, pa.int64())
        names = encoder.inputs.field_names
        has_field = np.isin(names, table.column_names)[encoder.field_sources]
        columns = {name: table[name] if name in table.column_names else absent for name in names}
        matrix = encoder.encode(pa.table(columns), False, n_threads).to_matrix(encoder.n_features)
        is_kept = has_field[encoder.fields][matrix.indices]
        return cls(model, has_field, filter_entries(matrix, is_kept))

    @cached_property
    def _fields(self) -> np.ndarray:
        return self.model.encoder.fields

    @cached_property
    def rows(self) -> Rows:
        return Rows.from_matrix(self.matrix, self._fields)

    @property
    def has_column(self) -> np.ndarray:
        """A mask over the model's column encoders."""
        return self.has_field[self.model.encoder.column_encoder_fields]

    def has_features(self, members: np.ndarray) -> np.ndarray:
        """Whether each feature is in one of these fields. The padding, -1, is not."""
        return (members >= 0) & self.has_field[self._fields[members]]

    def score(self) -> np.ndarray:
        """Return (rows, outputs): the intercept plus all terms within these fields."""
        crosses, trees = self.model.crosses, self.model.trees
        if crosses:  # The kernel needs a feature in each column of a cross. Index -1 is padding.
            has_column = np.append(self.has_column, True)
            columns = crosses.columns[has_column[crosses.columns].all(axis=1)]
            is_within = np.append(self.has_field[self._fields], True)[crosses.members].all(axis=1)
            members, weights = crosses.members[is_within], crosses.weights[is_within]
            crosses = Crosses(columns, members, weights) if is_within.any() else None
        if trees:
            trees = select_bias_trees(trees, self.has_column)
        return replace(self.model, crosses=crosses, trees=trees).score_rows(self.rows)

    def embed(self, batch: slice, output: int, is_query: bool) -> list[Any]:
        """Return the blocks of some rows' query vectors, or of their candidate vectors."""
        weights = self.model.weights
        fields = np.flatnonzero(self.has_field).tolist()
        other_fields = np.flatnonzero(~self.has_field).tolist()
        match weights.kind:
            case "linear" | "poly2":
                return []
            case "fm":
                return [self._sum_factors(batch, output)]
            case "fwfm":  # a block for each field of the candidates
                sums = [self._sum_factors(batch, output, field) for field in fields]
                if not is_query:
                    return sums
                field_weights: Any = weights.term.field_weights_in(weights.shared[output])
                pair_weights = field_weights[other_fields][:, fields]
                return [sum(map(np.multiply, row, sums, strict=True)) for row in pair_weights]
            case "ffm":  # a block for each field of the queries with each of the candidates
                sums = [self._sum_factors(batch, output, field) for field in fields]
                if is_query:
                    return [by_field[:, other] for by_field in sums for other in other_fields]
                return [by_field[:, other] for other in other_fields for by_field in sums]
        raise NotImplementedError(f"the model {weights.kind!r} has no query and candidate vectors")

    def _sum_factors(self, batch: slice, output: int, field: int | None = None) -> np.ndarray:
        """Return Σ xᵢvᵢ over each row's features, in one field or in all."""
        rows, factors = self.matrix[batch], self.model.weights.factors[:, output]
        if field is not None:
            rows = filter_entries(rows, self._fields[rows.indices] == field)
        # One output's factors are not contiguous, so the product copies them: only those in use.
        used, compact = np.unique(rows.indices, return_inverse=True)
        rows = sparse.csr_array((rows.data, compact, rows.indptr), (rows.shape[0], len(used)))
        sums = rows @ factors[used].reshape(len(used), factors[0].size)
        return sums.reshape(-1, *factors.shape[1:])

    def index_monomials(self, members: np.ndarray) -> tuple[np.ndarray, sparse.csr_array]:
        """Return the monomial that each term has in these fields, and the (rows, monomials) matrix.

        `members` has each term's features. Monomials are the single features, then pairs.
        """
        encoder, pair_index = self.model.encoder, KeyIndex()
        features = np.where(self.has_features(members), members, -1)
        features = np.sort(features, axis=1)[:, -2:].astype(np.int64)
        monomials, is_pair = features[:, 1].copy(), features[:, 0] >= 0
        pairs = features[is_pair]
        monomials[is_pair] = encoder.n_features + pair_index.insert(pairs[:, 0] << 32 | pairs[:, 1])
        columns = np.searchsorted(encoder.offsets, pairs, side="right") - 1
        column_pairs = split_keys(np.unique(columns[:, 0] << 32 | columns[:, 1]))
        shape = (self.matrix.shape[0], pair_index.n_keys)
        has_pair = sparse.csr_array(shape, dtype=np.float32)
        for first, second in zip(*column_pairs, strict=True):
            indices = pair_index.find(self._take_one_hot(first) << 32 | self._take_one_hot(second))
            rows = np.flatnonzero(indices >= 0)
            has_pair += sparse.csr_array((np.ones(len(rows), "f4"), (rows, indices[rows])), shape)
        return monomials, sparse.hstack([self.matrix, has_pair], format="csr")

    def _take_one_hot(self, column: int) -> np.ndarray:
        """Return each row's feature from the one-hot column encoder at this position."""
        features, (start, stop) = self.matrix.indices, self.model.encoder.offsets[column:][:2]
        return features[(features >= start) & (features < stop)].astype(np.int64)


class _SharedTerms(NamedTuple):
    """The weighted pairs and crosses that have features in both the query and the candidate.

    Such a term is its weight times a monomial of one or two features on either side, so their sum
    is the product of these three sparse matrices.
    """

    query_monomials: sparse.csr_array
    """(queries, their monomials)"""
    weights: list[sparse.csr_array]
    """For each output: (the queries' monomials, the candidates' monomials)."""
    candidate_monomials: sparse.csr_array
    """(the candidates' monomials, candidates)"""

    @classmethod
    def build(cls, queries: _PartialRows, candidates: _PartialRows) -> Self | None:
        """None if the model has no such term."""
        model = queries.model
        first, second = split_keys(model.weights.pairs.keys())
        members = np.column_stack([first, second, np.full(len(first), -1)])
        weights = model.weights.pair_weights
        if model.crosses:
            members = np.vstack([members, model.crosses.members])
            weights = np.vstack([weights, model.crosses.weights])
        is_shared = queries.has_features(members).any(axis=1)
        is_shared &= candidates.has_features(members).any(axis=1)
        if not is_shared.any():
            return None
        rows, by_query = queries.index_monomials(members[is_shared])
        columns, by_candidate = candidates.index_monomials(members[is_shared])
        shape = (by_query.shape[1], by_candidate.shape[1])
        matrices = [
            sparse.csr_array((values, (rows, columns)), shape) for values in weights[is_shared].T
        ]
        return cls(by_query, matrices, by_candidate.T.tocsr())

    def add_to(self, scores: np.ndarray, batch: slice, output: int) -> None:
        """Add to `scores`, which is (queries of the batch, candidates)."""
        left, right = self.query_monomials[batch] @ self.weights[output], self.candidate_monomials
        operands = [(matrix.indptr, matrix.indices, matrix.data) for matrix in (left, right)]
        _add_sparse_product(*operands, scores)


@kernel
def _add_sparse_product(left: Any, right: Any, out: Any) -> None:
    """Add the product of two CSR matrices, each (indptr, indices, data), to a dense one."""
    (left_indptr, left_indices, left_data), (indptr, indices, data) = left, right
    for row in range(len(out)):
        for left_entry in range(left_indptr[row], left_indptr[row + 1]):
            inner, weight = left_indices[left_entry], left_data[left_entry]
            for entry in range(indptr[inner], indptr[inner + 1]):
                out[row, unsigned(indices[unsigned(entry)])] += weight * data[unsigned(entry)]
