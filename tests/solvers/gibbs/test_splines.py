"""The random walks of a spline's weights and vectors, against dense Gaussian posteriors."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, stats

from fieldwise.kernels.compiling import kernel
from fieldwise.kernels.memory import aligned_zeros
from fieldwise.kernels.vectors import padded_width
from fieldwise.solvers.gibbs.factor_kernels import (
    KNOT_RIDGE,
    Entities,
    FactorState,
    build_vector_kernel,
    create_scratch,
)
from fieldwise.solvers.gibbs.likelihoods import WorkingResponse
from fieldwise.solvers.gibbs.splines import (
    _LEVEL_VARIANCE,
    SplineBasis,
    SplineWeights,
    _factorize,
    _sum_rows,
)

N_ROWS = 60
KNOTS = np.array([0, 0.5, 2, 3, 4, 9])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def matrix(rng):
    """Hat functions. The last knot has no rows, and the first rows have no value."""
    x = rng.uniform(0, 4, N_ROWS)
    hats = np.column_stack([np.interp(x, KNOTS, unit) for unit in np.eye(len(KNOTS))])
    hats[:5] = 0
    return hats


def make_spline(matrix):
    return SplineWeights(SplineBasis.from_matrix(sparse.csc_array(matrix), KNOTS))


def make_response(rng, signal):
    targets, precisions = signal + rng.normal(size=N_ROWS), rng.uniform(0.5, 2, N_ROWS)
    return WorkingResponse(*np.array([targets, targets, precisions], np.float32))


def compute_prior_covariance(step_variances):
    walked = np.append(0, np.cumsum(step_variances))
    return _LEVEL_VARIANCE + np.minimum.outer(walked, walked)


@kernel
def compute_log_likelihood(basis, residuals, precisions, variances, scale, scratch):
    _sum_rows(basis, residuals, precisions, scratch[:3])
    return _factorize(scratch[:3], variances, scale, scratch[3:])


def test_the_marginal_likelihood_of_a_scale_is_the_dense_one(rng, matrix):
    basis, response = make_spline(matrix).basis, make_response(rng, matrix @ KNOTS)
    differences = []
    for scale in 0.01, 0.3, 5.0:
        covariance = matrix @ compute_prior_covariance(scale**2 * basis.steps) @ matrix.T
        dense = stats.multivariate_normal(cov=covariance + np.diag(1 / response.precisions))
        scratch = np.zeros((6, len(KNOTS) + 2))
        found = compute_log_likelihood(
            basis, response.residuals, response.precisions, basis.steps, scale, scratch
        )
        differences.append(found - dense.logpdf(response.residuals))
    assert np.ptp(differences) < 1e-3


@pytest.mark.parametrize("has_previous_rows", [False, True])
def test_each_draw_has_the_dense_posterior_given_its_scales(rng, matrix, has_previous_rows):
    spline, response = make_spline(matrix), make_response(rng, matrix @ np.sin(KNOTS))
    spline.previous_evidence[:] = has_previous_rows * rng.uniform(1, 9, (len(KNOTS), 2))
    weighted, previous = matrix.T * response.precisions, spline.previous_evidence
    gram = weighted @ matrix + np.diag(previous[:, 0])
    information = weighted @ response.targets + previous[:, 1]
    means, whitened = [], []
    for _ in range(2000):
        variances = spline.basis.steps * spline.local_variances
        spline.draw(response, rng, keep=True, inclusion_probability=0.5)
        prior = compute_prior_covariance(spline.scale**2 * variances)
        precision = gram + np.linalg.inv(prior)
        means.append(np.linalg.solve(precision, information))
        whitened.append((spline.values - means[-1]) @ np.linalg.cholesky(precision))
    assert_allclose(spline.compute_means(2000), np.mean(means, axis=0), atol=1e-3)
    assert_allclose(np.mean(whitened, axis=0), 0, atol=0.1)
    assert_allclose(np.cov(np.transpose(whitened)), np.eye(len(KNOTS)), atol=0.12)
    assert_allclose(response.scores, matrix @ spline.values, atol=1e-3)


def test_without_rows_a_spline_is_included_as_often_as_its_prior_says(rng, matrix):
    spline, response = make_spline(matrix), make_response(rng, 0)
    response.precisions[:] = 0
    n_included = 0
    for _ in range(2000):
        spline.draw(response, rng, keep=False, inclusion_probability=0.2)
        n_included += spline.is_included
    assert n_included / 2000 == pytest.approx(0.2, abs=0.03)


def test_each_knots_vector_is_solved_in_turn_under_the_random_walk(rng, matrix):
    n_knots, n_factors, width = len(KNOTS), 3, padded_width(3)
    vectors, others = rng.normal(size=(n_knots, n_factors)), rng.normal(size=(N_ROWS, n_factors))
    response, columns = make_response(rng, 0), sparse.csc_array(matrix.astype(np.float32))

    def compute_residuals():
        pairs = (others + matrix @ vectors) ** 2 - others**2 - matrix**2 @ vectors**2
        return response.targets - pairs.sum(axis=1) / 2

    # The first and last vectors are other blocks', and no neighbours of the knots.
    padded, row_sums = aligned_zeros((n_knots + 2, width)), aligned_zeros((N_ROWS, width))
    padded[:, :n_factors] = np.pad(vectors, ((1, 1), (0, 0)), constant_values=9)
    row_sums[:, :n_factors] = others + matrix @ vectors
    records = np.column_stack([compute_residuals(), response.precisions]).astype(np.float32)
    state = FactorState(
        vectors=padded,
        prior_means=np.zeros_like(padded),
        previous_posteriors=np.zeros((0, 2, width), np.float32),
        data_precisions=np.zeros_like(padded),
        records=records,
        entities=records.view(np.int32),
        row_sums=row_sums,
    )
    knots = Entities(columns.indptr.astype(np.int64), columns.indices, columns.data, 1, 1, True)
    draw_vectors, precisions = build_vector_kernel(width, True, True), np.full(width, 1.5, "f4")
    draw_vectors(knots, 0, n_knots, state, precisions, n_factors, False, 0, create_scratch(width))

    differences = np.diff(np.eye(n_knots), axis=0)
    prior = 1.5 * (differences.T @ differences + KNOT_RIDGE * np.eye(n_knots))
    for knot, values in enumerate(matrix.T):
        vectors[knot] = 0
        gradients = values[:, None] * (others + matrix @ vectors)
        weighted = gradients.T * response.precisions
        precision = weighted @ gradients + prior[knot, knot] * np.eye(n_factors)
        information = weighted @ compute_residuals() - prior[knot] @ vectors
        vectors[knot] = np.linalg.solve(precision, information)
    assert_allclose(padded[1:-1, :n_factors], vectors, atol=3e-3)
    assert_allclose(records[:, 0], compute_residuals(), atol=3e-3)
