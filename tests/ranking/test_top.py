import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from fieldwise.ranking.pairs import pair_matrix, rows_at
from fieldwise.ranking.top import Candidates, Queries, top_n


def top_of(queries, candidates, n, excluded=None, n_threads=1):
    packed = Candidates.of(candidates)
    return top_n(lambda span: Queries(queries[span]), len(queries), packed, n, excluded, n_threads)


@given(
    n_queries=st.integers(0, 20),
    n_candidates=st.sampled_from([0, 1, 31, 32, 33, 512, 513, 1100]),
    depth=st.integers(0, 5),
    n=st.sampled_from([1, 2, 7, 40, 2000]),
    share_excluded=st.sampled_from([0, 0.3, 0.99, 1]),
    seed=st.integers(0, 99),
)
def test_lists_are_those_of_a_stable_sort(n_queries, n_candidates, depth, n, share_excluded, seed):
    rng, shape = np.random.default_rng(seed), (n_queries, n_candidates)
    # Small whole numbers give exact sums, and many ties.
    queries, candidates = (rng.integers(-3, 4, (size, depth)).astype("f4") for size in shape)
    offsets, excluded = rng.integers(-2, 3, shape).astype("f4"), rng.random(shape) < share_excluded
    top = top_n(
        lambda span: Queries(queries[span], offsets[span]),
        n_queries,
        Candidates.of(candidates),
        n,
        sparse.csr_array(excluded),
        n_threads=2,
        n_dense=1,
    )
    expected = [
        (query, place, scores[place])
        for query, scores in enumerate(queries @ candidates.T + offsets)
        for place in [p for p in np.argsort(-scores, kind="stable") if not excluded[query, p]][:n]
    ]
    assert list(zip(*top.flattened(), strict=True)) == expected


def test_a_list_does_not_depend_on_the_other_queries():
    rng = np.random.default_rng(0)
    queries, candidates = (rng.normal(size=(size, 33)).astype("f4") for size in (2500, 700))
    together = top_of(queries, candidates, 20, n_threads=2)
    for query in (0, 7, 1029, 2499):
        alone = top_of(queries[[query]], candidates, 20)
        assert (alone.places == together.places[query]).all()
        assert (alone.scores == together.scores[query]).all()


def test_lists_that_cannot_fit_in_memory_are_refused():
    with pytest.raises(MemoryError, match="Lower n"):
        top_of(np.zeros((10**9, 0)), np.zeros((10**5, 0)), 10**5)


@given(st.lists(st.tuples(st.integers(-1, 3), st.integers(-1, 4), st.integers(1, 9))))
def test_pairs_add_up(triples):
    users, items, weights = np.array(triples, np.int32).reshape(-1, 3).T
    expected = np.zeros((5, 6))
    np.add.at(expected, (users, items), weights)
    expected[-1] = 0
    pairs = pair_matrix(users, items, (4, 5), weights.astype("f4"))
    assert pairs.has_canonical_format
    assert (
        rows_at(pairs, np.array([3, -1, 0, 1, 2, 3])).toarray() == expected[[3, -1, 0, 1, 2, 3], :5]
    ).all()
