"""Rank candidates for queries under a classifier's or a regressor's model, without joining them.

A row of the model is a query's columns and a candidate's. Its score is what each half scores alone,
plus a dot product of their factors, plus the weights of the combinations that span them.
"""

import numpy as np
from scipy import sparse
from scipy.special import log_softmax

from fieldwise.kernels.memory import require_memory
from fieldwise.ranking.facings import FACINGS
from fieldwise.ranking.halves import Half
from fieldwise.ranking.spanning import Spanning
from fieldwise.ranking.top import Candidates, Queries, Top, top_n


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
    weights = queries.model.weights
    n_queries, n_candidates = queries.matrix.shape[0], candidates.matrix.shape[0]
    facing, spanning = FACINGS[weights.kind], Spanning(queries, candidates)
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
        if spanning.is_empty:
            return Queries(vectors)
        return Queries(vectors, sign * spanning.scores(span, 0))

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
