import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from fieldwise.recommend.indexing import build_matrix, take_rows
from fieldwise.recommend.top_n import Candidates, Queries, find_top_n, find_top_n_in_batches


def rank(queries, candidates, n, n_threads=1):
    return find_top_n(queries, Candidates.from_vectors(candidates), n, None, n_threads)


@given(
    n_queries=st.integers(0, 20),
    n_candidates=st.sampled_from([0, 1, 31, 32, 33, 512, 513, 1100]),
    n_dims=st.integers(0, 5),
    n=st.sampled_from([1, 2, 7, 40, 2000]),
    density=st.sampled_from([0, 0.3, 0.99, 1]),
    seed=st.integers(0, 99),
)
def test_lists_are_those_of_a_stable_sort(n_queries, n_candidates, n_dims, n, density, seed):
    rng, shape = np.random.default_rng(seed), (n_queries, n_candidates)
    # Small whole numbers give exact sums, and many ties.
    queries, candidates = (rng.integers(-3, 4, (size, n_dims)).astype("f4") for size in shape)
    offsets, excluded = rng.integers(-2, 3, shape).astype("f4"), rng.random(shape) < density
    top = find_top_n_in_batches(
        lambda batch: Queries(queries[batch], offsets[batch]),
        n_queries,
        Candidates.from_vectors(candidates),
        n,
        sparse.csr_array(excluded),
        n_threads=2,
        n_dense=1,
    )
    expected = [
        (query, index, scores[index])
        for query, scores in enumerate(queries @ candidates.T + offsets)
        for index in [i for i in np.argsort(-scores, kind="stable") if not excluded[query, i]][:n]
    ]
    assert list(zip(*top.flatten(), strict=True)) == expected


def test_a_list_does_not_depend_on_the_other_queries():
    rng = np.random.default_rng(0)
    queries, candidates = (rng.normal(size=(size, 33)).astype("f4") for size in (2500, 700))
    together = rank(queries, candidates, 20, n_threads=2)
    for query in (0, 7, 1029, 2499):
        alone = rank(queries[[query]], candidates, 20)
        assert (alone.indices == together.indices[query]).all()
        assert (alone.scores == together.scores[query]).all()


def test_lists_that_cannot_fit_in_memory_are_refused():
    with pytest.raises(MemoryError, match="Lower n"):
        rank(np.zeros((10**9, 0)), np.zeros((10**5, 0)), 10**5)


@given(st.lists(st.tuples(st.integers(-1, 3), st.integers(-1, 4), st.integers(1, 9))))
def test_repeated_pairs_are_summed(triples):
    users, items, weights = np.array(triples, np.int32).reshape(-1, 3).T
    expected = np.zeros((5, 6))
    np.add.at(expected, (users, items), weights)
    expected[-1] = 0
    pairs = build_matrix(users, items, (4, 5), weights.astype("f4"))
    assert pairs.has_canonical_format
    rows = np.array([3, -1, 0, 1, 2, 3])
    assert (take_rows(pairs, rows).toarray() == expected[rows, :5]).all()
