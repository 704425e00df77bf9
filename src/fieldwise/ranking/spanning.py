"""The weights of the pairs and triples that have features in both halves of a row.

A *term* is the one or two features that such a combination has in a half, so their sum is

    the query's terms · a sparse (terms, terms) matrix · the candidate's terms
"""

from typing import Any

import numpy as np
from scipy import sparse

from fieldwise.kernels.compiling import kernel
from fieldwise.kernels.rows import unsigned
from fieldwise.model.terms.poly2 import split_keys
from fieldwise.ranking.halves import Half


class Spanning:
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
