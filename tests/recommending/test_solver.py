"""The solver against the loss written out over all pairs."""

import numpy as np
import pytest
from scipy import sparse

from fieldwise.ranking.pairs import pair_matrix
from fieldwise.solvers.implicit.als import USERS, Factors, half_sweep, sweep
from fieldwise.solvers.implicit.contexts import ContextProblem, Situations
from fieldwise.solvers.implicit.features import Regression
from fieldwise.solvers.implicit.kernel import Entries, System, entry_scores, solve
from fieldwise.solvers.implicit.problem import Problem, Settings

SETTINGS = Settings(confidence=3.0, l2=1.5, context_l2=0.3)


def strengths(n_rows, n_items, rng):
    return (rng.uniform(0.2, 2, (n_rows, n_items)) * (rng.random((n_rows, n_items)) < 0.3)).astype(
        "f4"
    )


def slopes(scores, taken, masses=1):
    """Half the derivative of the loss by each score."""
    return masses * scores + taken * (SETTINGS.confidence * scores - 1 - SETTINGS.confidence)


@pytest.mark.parametrize("seed", range(3))
def test_the_kernel_solves_the_normal_equations(seed):
    rng = np.random.default_rng(seed)
    taken, others = strengths(9, 30, rng), rng.normal(size=(30, 8)).astype("f4")
    taken[4] = 0
    spectrum, ridges, masses = (rng.uniform(0.5, 3, size).astype("f4") for size in (8, 9, 9))
    pulls, offsets = rng.normal(size=(9, 8)).astype("f4"), rng.normal(size=taken.shape).astype("f4")
    system = System(
        others, spectrum, np.float32(3), ridges, pulls.ravel(), masses, offsets[taken > 0]
    )
    entries, vectors = Entries.of(sparse.csr_array(taken)), rng.normal(size=(9, 8)).astype("f4")
    solve(entries, system, vectors, 30, n_threads=1)
    for row, vector in enumerate(vectors):
        matrix = (
            np.diag(masses[row] * spectrum + ridges[row]) + 3 * (others.T * taken[row]) @ others
        )
        target = pulls[row] + (taken[row] * (4 - 3 * offsets[row])) @ others
        np.testing.assert_allclose(vector, np.linalg.solve(matrix, target), atol=1e-4)
    scores = entry_scores(entries, vectors, others, n_threads=1)
    np.testing.assert_allclose(scores, (vectors @ others.T)[taken > 0], atol=1e-5)


def started(problem, n_factors=6):
    factors = Factors.random(problem.pairs.shape, n_factors, seed=0, n_threads=1)
    half_sweep(problem, SETTINGS, factors, USERS)
    return factors


def test_sweeps_end_where_the_loss_is_flat():
    taken = strengths(25, 18, np.random.default_rng(0))
    problem = Problem(sparse.csr_array(taken))
    factors = started(problem)
    for _ in range(300):
        sweep(problem, SETTINGS, factors)
    users, items = factors.vectors
    by_score = slopes(users @ items.T, taken)
    assert np.abs(by_score @ items + problem.ridges(SETTINGS, 0)[:, None] * users).max() < 0.01
    assert np.abs(by_score.T @ users + problem.ridges(SETTINGS, 1)[:, None] * items).max() < 0.01
    assert np.abs(users[:, :6]).max(axis=0).min() > 0.05 and not users[:, 6:].any()


def test_sweeps_with_contexts_end_where_the_loss_is_flat():
    rng = np.random.default_rng(1)
    codes = [np.arange(60) % 15, rng.integers(3, size=60), rng.integers(2, size=60)]
    taken = strengths(60, 12, rng)
    rows, columns = np.nonzero(taken)
    problem = Problem(pair_matrix(codes[0][rows], columns, (15, 12), taken[rows, columns]))
    shares = sparse.csr_array(taken / np.maximum(problem.pairs.toarray()[codes[0]], 1e-9))
    in_context = ContextProblem(problem, Situations(codes, [15, 3, 2], shares))
    factors = in_context.started(started(problem), seed=0)
    for _ in range(400):
        in_context.sweep(SETTINGS, factors)
    items, tables = factors.vectors[1], [factors.vectors[0], *factors.contexts]
    summed = sum(table[own] for table, own in zip(tables, codes, strict=True))
    masses = taken.sum(axis=1) / problem.pairs.sum(axis=1)[codes[0]]
    by_score = slopes(summed @ items.T, taken, masses[:, None])
    assert np.abs(by_score.T @ summed + problem.ridges(SETTINGS, 1)[:, None] * items).max() < 0.03
    for number, (table, own) in enumerate(zip(tables, codes, strict=True)):
        ridges = 0.3 * SETTINGS.l2 * (1 + np.bincount(own[rows]) / problem.typical[0])
        ridges = ridges if number else problem.ridges(SETTINGS, 0)
        pulled = np.eye(len(table))[own].T @ by_score @ items
        assert np.abs(pulled + ridges[:, None] * table).max() < 0.03 < np.abs(table).max()
    np.testing.assert_allclose(in_context.habits().sum(axis=1), 2, rtol=1e-5)


@pytest.mark.parametrize("density", [0.05, 0.9])
def test_features_get_the_ridge_regression(density):
    rng = np.random.default_rng(0)
    rows = (rng.random((300, 50)) < density).astype("f4")
    vectors = rng.normal(size=(300, 4)).astype("f4")
    vectors[:, 3] = 0
    regression = Regression.on(sparse.csr_array(rows), np.zeros(49, int))
    expected = np.linalg.solve(rows.T @ rows + np.diag(regression.penalties), rows.T @ vectors)
    np.testing.assert_allclose(regression.solved(vectors, None, 40), expected, atol=1e-3)


def test_a_column_of_noise_gets_a_higher_penalty():
    rng = np.random.default_rng(0)
    telling, noise = (np.eye(20, dtype="f4")[rng.integers(20, size=600)] for _ in range(2))
    vectors = (telling @ rng.normal(size=(20, 8)) + rng.normal(size=(600, 8))).astype("f4")
    rows = sparse.csr_array(np.column_stack([telling, noise, np.ones(600, "f4")]))
    penalties = Regression.on(rows, np.arange(40) // 20).with_penalties_for(vectors).penalties
    assert penalties[0] < 2 and penalties[20] > 40
