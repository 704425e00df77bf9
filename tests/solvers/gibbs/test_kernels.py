"""The sampler's kernels against slow reference implementations."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from scipy.special import expit

from fieldwise.kernels.compiling import kernel
from fieldwise.kernels.rows import Rows
from fieldwise.solvers.crosses.keys import Keys
from fieldwise.solvers.gibbs.covariates import (
    PriorCovariates,
    _build_constant,
    build_column_covariates,
)
from fieldwise.solvers.gibbs.design import Design, find_one_hot_groups
from fieldwise.solvers.gibbs.factors import Factors, _PriorPrecisions
from fieldwise.solvers.gibbs.likelihoods import Logistic, WorkingResponse
from fieldwise.solvers.gibbs.posterior import FactorSketch
from fieldwise.solvers.gibbs.random_effects import RandomEffect
from fieldwise.solvers.gibbs.random_numbers import gamma, gamma_3, normal, uniform
from fieldwise.solvers.gibbs.regression import SparseWeights
from fieldwise.training.holdout import RowStructure
from fieldwise.training.settings import Settings

N_ROWS = 400


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def random_response(rng):
    residuals, precisions = rng.normal(size=N_ROWS), rng.uniform(0, 2, N_ROWS)
    return WorkingResponse(*np.array([residuals, residuals, precisions], np.float32))


def random_keys(rng, n_keys):
    return Keys.from_features([rng.integers(n_keys, size=N_ROWS, dtype=np.int32)])


def random_design(rng, n_columns, n_real):
    """One-hot columns of five features, then sparse real features."""
    blocks = [np.eye(5)[rng.integers(5, size=N_ROWS)] for _ in range(n_columns)]
    real = rng.normal(size=(N_ROWS, n_real)) * (rng.random((N_ROWS, n_real)) < 0.4)
    matrix = sparse.csr_array(np.hstack([*blocks, real]).astype(np.float32))
    rows = Rows.from_matrix(matrix)
    group_of = np.minimum(np.arange(matrix.shape[1], dtype=np.int32) // 5, n_columns)
    is_one_hot = find_one_hot_groups(rows, group_of)
    assert_array_equal(is_one_hot, np.arange(len(is_one_hot)) < n_columns)
    encoder = SimpleNamespace(column_encoders=[])
    job = SimpleNamespace(encoder=encoder, structure=RowStructure(), settings=Settings())
    design, no_features = Design.from_rows(rows, group_of, job, is_one_hot, {}), np.zeros(0, int)
    design.select_real_features(dense=no_features, previous=no_features, job=job)
    return design


@kernel
def fill_with_draws(draws):
    for at in range(draws.shape[1]):
        draws[0, at], draws[1, at] = uniform(7, at), normal(7, at)
        draws[2, at], draws[3, at] = gamma_3(8, at), gamma(5.0, 9, at)


def test_random_numbers_follow_their_distributions():
    draws = np.zeros((4, 50_000))
    fill_with_draws(draws)
    distributions = [stats.uniform(), stats.norm(), stats.gamma(3), stats.gamma(5)]
    for numbers, distribution in zip(draws, distributions, strict=True):
        assert stats.kstest(numbers, distribution.cdf).statistic < 0.01
    assert np.abs(np.corrcoef(draws) - np.eye(4)).max() < 0.02


@pytest.mark.parametrize("margin", [0, 0.4, -2, 9])
@pytest.mark.parametrize("weight", [0.5, 3])
def test_polya_gamma_draws_have_the_moments_of_the_series(rng, margin, weight):
    response = WorkingResponse.zeros(200_000)
    response.targets[:] = margin
    sample_weight = np.full(200_000, weight, np.float32)
    loss = Logistic(np.ones(200_000), 1).draw(0, [response], sample_weight, rng)
    terms = 1 / (2 * np.pi**2 * (np.arange(100_000) + 0.5) ** 2 + margin**2 / 2)
    assert response.precisions.mean() == pytest.approx(weight * terms.sum(), rel=0.01)
    assert response.precisions.var() == pytest.approx(weight * terms @ terms, rel=0.05)
    assert loss == pytest.approx(-200_000 * weight * np.log(expit(margin)), rel=0.01)
    assert_allclose(response.scores, margin, atol=1e-3)


def test_random_effect_draws_have_the_exact_posterior(rng):
    keys, response = random_keys(rng, 30), random_response(rng)
    effect = RandomEffect(keys, PriorCovariates([_build_constant(keys, 1.0)]), l2=4)
    matrix = np.eye(keys.n_keys)[keys.codes]
    prior = np.linalg.inv(np.eye(keys.n_keys) / 4 + 1)
    covariance = np.linalg.inv(prior + matrix.T * response.precisions @ matrix)
    mean = covariance @ (matrix.T * response.precisions @ response.residuals)
    draws = []
    for _ in range(20_000):
        effect.draw(response, rng, keep=False, inclusion_probability=0.5)
        draws.append(effect.arrays.weights[:-1].copy())
    assert_allclose(np.mean(draws, axis=0), mean, atol=0.01)
    assert_allclose(np.cov(np.transpose(draws)), covariance, atol=0.01)
    assert_allclose(response.scores, matrix @ draws[-1], atol=1e-3)


def test_sparse_draws_have_the_exact_posterior(rng):
    matrix, response = (
        sparse.random_array((N_ROWS, 4), density=0.2, random_state=rng),
        random_response(rng),
    )
    effect, dense = SparseWeights(matrix.tocsc(), np.array([4]), l2=2), matrix.toarray()
    covariance = np.linalg.inv(2 * np.eye(4) + dense.T * response.precisions @ dense)
    mean, draws = covariance @ (dense.T * response.precisions @ response.residuals), []
    for _ in range(10_000):
        effect.draw(response, rng, keep=False)
        draws.append(effect.coefficients.values.copy())
    assert_allclose(np.mean(draws, axis=0), mean, atol=0.01)
    assert_allclose(np.cov(np.transpose(draws)), covariance, atol=0.003)


@pytest.mark.parametrize(
    ("n_columns", "n_real", "n_factors"), [(2, 0, 3), (4, 0, 3), (2, 3, 3), (2, 0, 20)]
)
def test_a_sweep_of_factors_solves_each_vector_in_turn(rng, n_columns, n_real, n_factors):
    design, response = random_design(rng, n_columns, n_real), random_response(rng)
    covariates = [
        build_column_covariates(design, column, with_trends=False) for column in design.columns
    ]
    factors = Factors(design, covariates, n_factors, l2=1.5, n_threads=2)
    factors.draw(response, rng, is_sampling=True)
    blocks = [np.eye(column.keys.n_keys + 1)[column.keys.codes] for column in design.columns]
    matrix = np.hstack([*blocks, design.real_matrix.toarray()])
    vectors = factors.state.vectors[:, :n_factors].astype(np.float64)
    prior_means = factors.state.prior_means[:, :n_factors].copy()

    def pair_scores():
        return ((matrix @ vectors) ** 2 - matrix**2 @ vectors**2).sum(axis=1) / 2

    for entity, values in enumerate(matrix.T):
        vectors[entity] = 0
        gradients = values[:, None] * (matrix @ vectors)
        weighted = gradients.T * response.precisions
        information = weighted @ (response.targets - pair_scores()) + 1.5 * prior_means[entity]
        vectors[entity] = np.linalg.solve(
            weighted @ gradients + 1.5 * np.eye(n_factors), information
        )
    factors.draw(response, rng, is_sampling=False)
    assert_allclose(factors.state.vectors[:, :n_factors], vectors, atol=3e-3)
    assert_allclose(response.scores, pair_scores(), atol=3e-3)


def test_prior_precisions_have_the_moments_of_their_gamma_posterior(rng):
    n_groups, squares = 4000, np.array([0.5, 2, 8, 0])
    priors = _PriorPrecisions(n_groups, n_factors=3, variance=0.2)
    priors.draw(np.tile(squares, (n_groups, 1)), np.full(n_groups, 10), rng)
    precisions, rates = priors.values[:, :3], 3 * 0.2 + squares[:3] / 2
    assert_allclose(precisions.mean(axis=0), (3 + 10 / 2) / rates, rtol=0.03)
    assert_allclose(precisions.var(axis=0), (3 + 10 / 2) / rates**2, rtol=0.1)
    assert np.mean(priors.scales * (3 * precisions.sum(axis=1) + 2)) == pytest.approx(9.5, 0.03)


def test_a_sketch_is_the_mean_of_the_draws_of_both_chains(rng):
    common, counts = rng.normal(size=(50, 6)), rng.integers(9, size=50)
    sketch, twin = FactorSketch(counts, 4, 6, 2), FactorSketch(counts, 4, 6, 2)
    draws = [common @ rng.normal(size=(6, 4)) for _ in range(30)]
    for at, draw in enumerate(draws):
        (sketch if at < 19 else twin).add(draw)
    sketch.merge(twin)
    mean = sketch.compute_mean()
    assert_allclose(mean @ mean.T, np.mean([draw @ draw.T for draw in draws], axis=0), atol=1e-3)
