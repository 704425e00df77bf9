"""The sampler's kernels against slow twins."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from scipy.special import expit

from fieldwise.kernels.compiling import kernel
from fieldwise.kernels.rows import NO_FIELDS, Rows
from fieldwise.model.crosses import Crosses
from fieldwise.solvers.bayes.design import Design, one_hot_parts
from fieldwise.solvers.bayes.factors import Factors
from fieldwise.solvers.bayes.keyed import KeyedWeights, Prior
from fieldwise.solvers.bayes.likelihoods import Logistic, Working
from fieldwise.solvers.bayes.loose import SparseWeights
from fieldwise.solvers.bayes.noise import gamma, gamma_3, normal, uniform
from fieldwise.solvers.bayes.parents import Parents, constant
from fieldwise.solvers.bayes.sketch import Sketch
from fieldwise.solvers.crosses import screening
from fieldwise.solvers.crosses.keys import Keys

N_ROWS = 400


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def random_working(rng):
    residuals, precisions = rng.normal(size=N_ROWS), rng.uniform(0, 2, N_ROWS)
    return Working(*np.array([residuals, residuals, precisions], np.float32))


def random_keys(rng, n_keys):
    return Keys.from_features([rng.integers(n_keys, size=N_ROWS, dtype=np.int32)])


def random_design(rng, n_columns, n_loose):
    """One-hot columns of five features, then sparse real features."""
    blocks = [np.eye(5)[rng.integers(5, size=N_ROWS)] for _ in range(n_columns)]
    loose = rng.normal(size=(N_ROWS, n_loose)) * (rng.random((N_ROWS, n_loose)) < 0.4)
    matrix = sparse.csr_array(np.hstack([*blocks, loose]).astype(np.float32))
    rows = Rows(matrix.indptr.astype(np.int64), matrix.indices, matrix.data, NO_FIELDS)
    part_of = np.minimum(np.arange(matrix.shape[1], dtype=np.int32) // 5, n_columns)
    is_one_hot = one_hot_parts(rows, part_of)
    assert_array_equal(is_one_hot, np.arange(len(is_one_hot)) < n_columns)
    design = Design.of(rows, part_of, [], is_one_hot, {})
    design.keep_loose(np.flatnonzero(part_of == n_columns), np.zeros(0, np.int64))
    return design


@kernel
def fill_with_noise(drawn):
    for at in range(drawn.shape[1]):
        drawn[0, at], drawn[1, at] = uniform(7, at), normal(7, at)
        drawn[2, at], drawn[3, at] = gamma_3(8, at), gamma(5.0, 9, at)


def test_random_numbers_follow_their_laws():
    drawn = np.zeros((4, 50_000))
    fill_with_noise(drawn)
    laws = [stats.uniform(), stats.norm(), stats.gamma(3), stats.gamma(5)]
    for numbers, law in zip(drawn, laws, strict=True):
        assert stats.kstest(numbers, law.cdf).statistic < 0.01
    assert np.abs(np.corrcoef(drawn) - np.eye(4)).max() < 0.02


@pytest.mark.parametrize("margin", [0, 0.4, -2, 9])
@pytest.mark.parametrize("weight", [0.5, 3])
def test_polya_gamma_draws_have_the_moments_of_the_series(rng, margin, weight):
    working = Working.blank(200_000)
    working.targets[:] = margin
    weights = np.full(200_000, weight, np.float32)
    loss = Logistic(np.ones(200_000), 1).refresh(0, [working], weights, rng)
    terms = 1 / (2 * np.pi**2 * (np.arange(100_000) + 0.5) ** 2 + margin**2 / 2)
    assert working.precisions.mean() == pytest.approx(weight * terms.sum(), rel=0.01)
    assert working.precisions.var() == pytest.approx(weight * terms @ terms, rel=0.05)
    assert loss == pytest.approx(-200_000 * weight * np.log(expit(margin)), rel=0.01)
    assert_allclose(working.scores, margin, atol=1e-3)


def test_keyed_draws_have_the_exact_posterior(rng):
    keys, working = random_keys(rng, 30), random_working(rng)
    effect = KeyedWeights(keys, Parents([constant(keys, 1.0)]), Prior(l2=4))
    matrix = np.eye(keys.n_keys)[keys.codes]
    prior = np.linalg.inv(np.eye(keys.n_keys) / 4 + 1)
    covariance = np.linalg.inv(prior + matrix.T * working.precisions @ matrix)
    mean = covariance @ (matrix.T * working.precisions @ working.residuals)
    draws = []
    for seed in rng.integers(2**62, size=20_000).tolist():
        effect.draw(working, seed, False, 0.5)
        draws.append(effect.arrays.totals[:-1].copy())
    assert_allclose(np.mean(draws, axis=0), mean, atol=0.01)
    assert_allclose(np.cov(np.transpose(draws)), covariance, atol=0.01)
    assert_allclose(working.scores, matrix @ draws[-1], atol=1e-3)


def test_sparse_draws_have_the_exact_posterior(rng):
    matrix, working = (
        sparse.random_array((N_ROWS, 4), density=0.2, random_state=rng),
        random_working(rng),
    )
    effect, dense = SparseWeights(matrix.tocsc(), np.array([4]), Prior(l2=2)), matrix.toarray()
    covariance = np.linalg.inv(2 * np.eye(4) + dense.T * working.precisions @ dense)
    mean, draws = covariance @ (dense.T * working.precisions @ working.residuals), []
    for seed in rng.integers(2**62, size=10_000).tolist():
        effect.draw(working, seed, False)
        draws.append(effect.coefficients.values.copy())
    assert_allclose(np.mean(draws, axis=0), mean, atol=0.01)
    assert_allclose(np.cov(np.transpose(draws)), covariance, atol=0.003)


@pytest.mark.parametrize(
    ("n_columns", "n_loose", "n_factors"), [(2, 0, 3), (4, 0, 3), (2, 3, 3), (2, 0, 20)]
)
def test_a_sweep_of_factors_solves_each_vector_in_turn(rng, n_columns, n_loose, n_factors):
    design, working = random_design(rng, n_columns, n_loose), random_working(rng)
    parents = [design.parents(column, with_trends=False) for column in design.columns]
    factors = Factors(design, parents, n_factors, Prior(l2=1.5), n_threads=2)
    factors.draw(working, rng, is_noisy=True)
    blocks = [np.eye(column.keys.n_keys + 1)[column.keys.codes] for column in design.columns]
    matrix = np.hstack([*blocks, design.loose.toarray()])
    vectors = factors.state.vectors[:, :n_factors].astype(np.float64)
    prior_means = factors.state.prior_means[:, :n_factors].copy()

    def pair_scores():
        return ((matrix @ vectors) ** 2 - matrix**2 @ vectors**2).sum(axis=1) / 2

    for entity, values in enumerate(matrix.T):
        vectors[entity] = 0
        slopes = values[:, None] * (matrix @ vectors)
        weighted = slopes.T * working.precisions
        pull = weighted @ (working.targets - pair_scores()) + 1.5 * prior_means[entity]
        vectors[entity] = np.linalg.solve(weighted @ slopes + 1.5 * np.eye(n_factors), pull)
    factors.draw(working, rng, is_noisy=False)
    assert_allclose(factors.state.vectors[:, :n_factors], vectors, atol=3e-3)
    assert_allclose(working.scores, pair_scores(), atol=3e-3)


def test_a_sketch_is_the_mean_of_its_draws(rng):
    common, sketch = rng.normal(size=(50, 6)), Sketch(rng.integers(9, size=50), 4, 6, 2)
    draws = [common @ rng.normal(size=(6, 4)) for _ in range(30)]
    for draw in draws:
        sketch.add(draw)
    mean = sketch.mean()
    assert_allclose(mean @ mean.T, np.mean([draw @ draw.T for draw in draws], axis=0), atol=1e-3)


def test_a_crosses_promise_is_its_two_score_tests(rng):
    first, second = random_keys(rng, 12), random_keys(rng, 9)
    cells = np.unique(first.codes * 9 + second.codes, return_inverse=True)[1]
    counts = np.bincount(cells)
    slopes = rng.normal(size=N_ROWS) + rng.normal(size=len(counts))[cells] + (counts > 3)[cells]
    rows = np.column_stack([slopes, slopes**2, rng.uniform(0.5, 1, N_ROWS), np.ones(N_ROWS)])
    sums, squares, curvatures, _ = (np.bincount(cells, column) for column in rows.T)
    weights = 1 / (1 + 0.1 * curvatures) ** 2
    variance = (weights * curvatures) ** 2 @ (2 - 2 / counts)
    expected = (weights @ (sums**2 - squares)) ** 2 / (variance + 1) / 2
    levels = np.log2(counts).astype(int)
    by_level = np.bincount(levels, sums) ** 2 / (np.bincount(levels, curvatures) + 5)
    expected += np.maximum(0, by_level - 2).sum() / 2
    assert screening._measure_gains(first, [second], rows.astype("f4")) == pytest.approx(
        [expected], 1e-3
    )


def test_crosses_add_the_weights_of_a_rows_combinations(rng):
    offsets = np.array([0, 4, 8, 12])
    features = (rng.integers(4, size=(N_ROWS, 3)) + offsets[:3]).astype(np.int32)
    members = np.unique(
        [*features[:20], *(np.append(row[::2], -1) for row in features[:9])], axis=0
    )
    weights = rng.normal(size=(len(members), 2)).astype(np.float32)
    crosses = Crosses(np.int32([[0, 1, 2], [0, 2, -1]]), members.astype(np.int32), weights)
    sums, starts = np.zeros((N_ROWS, 2), np.float32), 3 * np.arange(N_ROWS + 1)
    crosses.add_to(sums, Rows(starts, features.ravel(), None, NO_FIELDS), offsets, weights)
    holds = [[set(member) <= {*row, -1} for member in members] for row in features]
    assert_allclose(sums, holds @ weights, atol=1e-6)
