"""The boosting kernels against slow reference implementations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax

from fieldwise.model.losses import LOGISTIC, SOFTMAX, SQUARED
from fieldwise.model.trees import DEPTH, N_LEAVES
from fieldwise.solvers.trees.inputs import assign_codes
from fieldwise.solvers.trees.kernels import (
    N_BINS,
    Ensemble,
    SplitScratch,
    add_tree,
    build_split_kernel,
    compute_derivatives,
)

N_TRAIN, N_ROWS, L2 = 300, 350, 4.0
BINS_BY_INPUT = np.array([2, 7, N_BINS, 5, 20])


def make_ensemble(n_outputs, seed=0):
    """Its last rows are only scored."""
    rng = np.random.default_rng(seed)
    codes = rng.integers(BINS_BY_INPUT, size=(N_ROWS, len(BINS_BY_INPUT))).astype(np.uint8)
    return Ensemble(
        codes=codes,
        codes_by_input=np.ascontiguousarray(codes.T),
        n_bins=BINS_BY_INPUT,
        targets=rng.integers(max(2, n_outputs), size=N_TRAIN).astype(np.float32),
        sample_weight=rng.uniform(0.5, 2, N_TRAIN).astype(np.float32),
        scores=rng.normal(size=(n_outputs, N_ROWS)).astype(np.float32),
        gradients=rng.normal(size=(n_outputs, N_TRAIN)).astype(np.float32),
        hessians=rng.uniform(0.1, 1, (n_outputs, N_TRAIN)).astype(np.float32),
        row_leaves=np.zeros(N_ROWS, np.uint8),
    )


def find_leaves(codes, splits):
    return sum((codes[:, input_] > bin_) << level for level, (input_, bin_) in enumerate(splits))


def compute_gain(ensemble, splits):
    leaves = find_leaves(ensemble.codes[:N_TRAIN], splits)
    hessians = np.bincount(leaves, ensemble.hessians.mean(axis=0))
    gradients = np.array([np.bincount(leaves, by_row) for by_row in ensemble.gradients])
    return np.sum(gradients**2 / (hessians + L2))


@pytest.mark.parametrize(("loss", "n_outputs"), [(SQUARED, 1), (LOGISTIC, 1), (SOFTMAX, 3)])
def test_derivatives_follow_their_formulas(loss, n_outputs):
    ensemble = make_ensemble(n_outputs)
    scores, targets = ensemble.scores[:, :N_TRAIN], ensemble.targets
    means, curvatures = scores, np.ones_like(scores)
    if loss != SQUARED:
        means = expit(scores) if loss == LOGISTIC else softmax(scores, axis=0)
        curvatures = means * (1 - means)
    if loss == SOFTMAX:
        targets = targets == np.arange(n_outputs)[:, None]
    compute_derivatives(ensemble, loss)
    assert_allclose(ensemble.gradients, ensemble.sample_weight * (targets - means), atol=1e-4)
    assert_allclose(ensemble.hessians, ensemble.sample_weight * curvatures, atol=1e-4)


@pytest.mark.parametrize("n_outputs", [1, 3])
def test_each_split_has_the_best_gain_among_the_sampled_inputs(n_outputs):
    inputs = np.array([0, 2, 3, 4])
    candidates = [(input_, bin_) for input_ in inputs for bin_ in range(BINS_BY_INPUT[input_] - 1)]
    scratch = SplitScratch.create(N_TRAIN, len(inputs), n_outputs)  # reused, as in a fit
    find_splits = build_split_kernel(scratch.vectors.shape[1])
    for seed in range(5):
        ensemble, splits = make_ensemble(n_outputs, seed), np.zeros((DEPTH, 2), np.int64)
        find_splits(ensemble, inputs, L2, scratch, splits)
        for level in range(DEPTH):
            best = max(compute_gain(ensemble, [*splits[:level], split]) for split in candidates)
            assert tuple(splits[level]) in candidates
            assert compute_gain(ensemble, splits[: level + 1]) == pytest.approx(best, rel=1e-4)


@pytest.mark.parametrize("n_outputs", [1, 3])
def test_a_tree_adds_the_newton_step_of_its_training_rows_to_all_rows(n_outputs):
    ensemble, splits = make_ensemble(n_outputs), np.array([[2, 60], [0, 0], [2, 90]])
    row_leaves, before = find_leaves(ensemble.codes, splits), ensemble.scores.copy()
    is_inside = np.eye(N_LEAVES)[row_leaves[:N_TRAIN]]
    steps = 0.25 * (ensemble.gradients @ is_inside) / (ensemble.hessians @ is_inside + L2)
    leaves = np.zeros((N_LEAVES, n_outputs), np.float32)
    add_tree(ensemble, splits, 0.25, L2, leaves)
    assert_allclose(leaves, steps.T, atol=1e-5)
    assert_allclose(ensemble.scores, before + steps[:, row_leaves], atol=1e-5)


def test_a_value_on_a_threshold_is_not_above_it():
    thresholds = np.array([-1, 0.1, 3], np.float32)
    values = np.concatenate([thresholds, np.nextafter(thresholds, np.float32(9)), [-5]])
    assert_array_equal(assign_codes(thresholds, values), [0, 1, 2, 1, 2, 3, 0])
