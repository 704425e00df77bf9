"""Implicit ALS against its loss, written out over all pairs."""

import numpy as np
import pytest
from scipy import sparse

from fieldwise.recommend.als import ITEMS, USERS, FeatureRegression, Hyperparameters, Problem, State
from fieldwise.recommend.contexts import ContextProblem, QueryTable
from fieldwise.recommend.indexing import build_matrix
from fieldwise.recommend.kernel import (
    LeastSquares,
    as_frozen_rows,
    score_pairs,
    solve_least_squares,
)

HYPERPARAMETERS = Hyperparameters(confidence=3.0, l2=1.5, context_l2=0.3)


def draw_strengths(shape, rng):
    return (rng.uniform(0.2, 2, shape) * (rng.random(shape) < 0.3)).astype("f4")


def compute_gradients(scores, strengths, weights=1):
    """Half the derivative of the loss by each score."""
    alpha = HYPERPARAMETERS.confidence
    return weights * scores + strengths * (alpha * scores - 1 - alpha)


def penalties_of(problem, side):
    return problem.compute_penalties(HYPERPARAMETERS, side)[:, None]


def initialize_state(problem):
    state = State.random(problem.strengths.shape, n_factors=6, seed=0, n_threads=1)
    problem.update_side(HYPERPARAMETERS, state, USERS)
    return state


@pytest.mark.parametrize("seed", range(3))
def test_the_kernel_solves_the_normal_equations(seed):
    rng = np.random.default_rng(seed)
    strengths, fixed = draw_strengths((9, 30), rng), rng.normal(size=(30, 8)).astype("f4")
    strengths[4] = 0
    gramian, penalties, weights = (rng.uniform(0.5, 3, size).astype("f4") for size in (8, 9, 9))
    terms, offsets = (rng.normal(size=shape).astype("f4") for shape in [(9, 8), (9, 30)])
    system = LeastSquares(
        fixed, gramian, np.float32(3), penalties, terms.ravel(), weights, offsets[strengths > 0]
    )
    rows, factors = (
        as_frozen_rows(sparse.csr_array(strengths)),
        rng.normal(size=(9, 8)).astype("f4"),
    )
    solve_least_squares(rows, system, factors, 30, n_threads=1)
    for row, vector in enumerate(factors):
        matrix = np.diag(weights[row] * gramian + penalties[row])
        matrix += 3 * (fixed.T * strengths[row]) @ fixed
        target = terms[row] + (strengths[row] * (4 - 3 * offsets[row])) @ fixed
        np.testing.assert_allclose(vector, np.linalg.solve(matrix, target), atol=1e-4)
    scores = score_pairs(rows, factors, fixed, n_threads=1)
    np.testing.assert_allclose(scores, (factors @ fixed.T)[strengths > 0], atol=1e-5)


def test_sweeps_converge_to_a_stationary_point():
    strengths = draw_strengths((25, 18), np.random.default_rng(0))
    problem = Problem(sparse.csr_array(strengths))
    state = initialize_state(problem)
    for _ in range(300):
        problem.sweep(HYPERPARAMETERS, state)
    users, items = state.factors
    gradients = compute_gradients(users @ items.T, strengths)
    assert np.abs(gradients @ items + penalties_of(problem, USERS) * users).max() < 0.01
    assert np.abs(gradients.T @ users + penalties_of(problem, ITEMS) * items).max() < 0.01
    assert np.abs(users[:, :6]).max(axis=0).min() > 0.05 and not users[:, 6:].any()


def test_sweeps_with_contexts_converge_to_a_stationary_point():
    rng = np.random.default_rng(1)
    codes = [np.arange(60) % 15, rng.integers(3, size=60), rng.integers(2, size=60)]
    strengths = draw_strengths((60, 12), rng)
    rows, columns = np.nonzero(strengths)
    problem = Problem(build_matrix(codes[0][rows], columns, (15, 12), strengths[rows, columns]))
    shares = sparse.csr_array(strengths / np.maximum(problem.strengths.toarray()[codes[0]], 1e-9))
    context_problem = ContextProblem(problem, QueryTable(codes, [15, 3, 2], shares))
    state = context_problem.add_context_factors(initialize_state(problem), seed=0)
    for _ in range(400):
        context_problem.sweep(HYPERPARAMETERS, state)
    users, items = state.factors
    blocks = list(zip([users, *state.context_factors], codes, strict=True))
    queries = sum(factors[values] for factors, values in blocks)
    weights = strengths.sum(axis=1) / problem.strengths.sum(axis=1)[codes[0]]
    gradients = compute_gradients(queries @ items.T, strengths, weights[:, None])
    assert np.abs(gradients.T @ queries + penalties_of(problem, ITEMS) * items).max() < 0.03
    for factors, values in blocks:
        equivalent_users = 1 + np.bincount(values[rows]) / problem.typical_degrees[USERS]
        penalties = 0.3 * HYPERPARAMETERS.l2 * equivalent_users[:, None]
        penalties = penalties_of(problem, USERS) if factors is users else penalties
        by_value = np.eye(len(factors))[values].T @ gradients @ items
        assert np.abs(by_value + penalties * factors).max() < 0.03 < np.abs(factors).max()
    np.testing.assert_allclose(context_problem.compute_user_frequencies().sum(axis=1), 2, rtol=1e-5)


@pytest.mark.parametrize("density", [0.05, 0.9])
def test_feature_factors_solve_the_ridge_regression(density):
    rng = np.random.default_rng(0)
    features = (rng.random((300, 50)) < density).astype("f4")
    factors = rng.normal(size=(300, 4)).astype("f4")
    factors[:, 3] = 0
    regression = FeatureRegression.from_features(sparse.csr_array(features), np.zeros(49, int))
    matrix = features.T @ features + np.diag(regression.penalties)
    expected = np.linalg.solve(matrix, features.T @ factors)
    np.testing.assert_allclose(regression.solve(factors, None, 40), expected, atol=1e-3)


def test_a_column_of_noise_gets_a_higher_penalty():
    rng = np.random.default_rng(0)
    signal, noise = (np.eye(20, dtype="f4")[rng.integers(20, size=600)] for _ in range(2))
    factors = (signal @ rng.normal(size=(20, 8)) + rng.normal(size=(600, 8))).astype("f4")
    features = sparse.csr_array(np.column_stack([signal, noise, np.ones(600, "f4")]))
    regression = FeatureRegression.from_features(features, np.arange(40) // 20)
    penalties = regression.tune_penalties(factors).penalties
    assert penalties[0] < 2 and penalties[20] > 40
