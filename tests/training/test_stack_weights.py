"""`fit_stack`, which weighs learners by their scores for the validation rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import approx_fprime
from scipy.special import expit

from fieldwise.kernels.rows import Rows
from fieldwise.training.examples import Examples
from fieldwise.training.holdout import ValidationSet
from fieldwise.training.job import NO_ROWS
from fieldwise.training.stacking import _StackLoss, fit_stack
from fieldwise.training.task import Task

N_ROWS = 5000


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def make_link(n_classes):
    """That of a regression, if there are no classes."""
    y = np.arange(n_classes or 2)
    return Task.from_targets(None if n_classes else "squared", y, np.ones(len(y)), None).link


def make_validation(targets, weights=1.0, is_latest=False):
    examples = Examples(Rows.empty(), targets.astype(float), np.full(len(targets), weights))
    return ValidationSet(examples, NO_ROWS, np.full(len(targets), is_latest))


@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_the_gradient_matches_finite_differences(rng, n_classes):
    link, n_rows = make_link(n_classes), 50
    targets = rng.dirichlet(np.ones(n_classes), n_rows) if n_classes else rng.random((n_rows, 1))
    validation = make_validation(targets[:, 0], rng.random(n_rows), rng.random(n_rows) < 0.3)
    trend, *scores = rng.normal(size=(4, n_rows, link.n_outputs))
    evaluate = _StackLoss(np.array(scores), trend, targets, validation, link)._evaluate
    parameters = rng.normal(size=4 + 2 * link.n_outputs)
    expected = approx_fprime(parameters, lambda point: evaluate(point)[0], 1e-7)
    assert_allclose(evaluate(parameters)[1], expected, atol=1e-3)


def test_a_regression_weighs_learners_by_precision_and_drops_a_useless_one(rng):
    y = rng.normal(size=N_ROWS)
    scores = y + np.array([[1], [2**0.5], [10]]) * rng.normal(size=(3, N_ROWS))
    stack = fit_stack(scores[..., None], make_validation(y), make_link(0))
    assert_allclose(stack.weights, [2 / 3, 1 / 3, 0], atol=0.02)
    assert stack.weights[2] == 0
    assert_allclose(stack.scores[:, 0], stack.weights @ scores + stack.shift, atol=1e-6)


def test_the_first_learner_stays_however_bad(rng):
    y = rng.normal(size=N_ROWS)
    scores = np.array([-y, y + rng.normal(size=N_ROWS) / 10])
    assert fit_stack(scores[..., None], make_validation(y), make_link(0)).weights[0] > 0.04


def test_a_classifier_is_calibrated_but_not_to_the_drift_of_the_latest_rows(rng):
    logits, is_latest = rng.normal(size=N_ROWS), np.arange(N_ROWS) >= N_ROWS // 2
    labels = rng.random(N_ROWS) < expit(logits + is_latest)
    validation = make_validation(labels, is_latest=is_latest)
    stack = fit_stack(2 * logits[None, :, None] + 1, validation, make_link(2))
    assert stack.weights[0] == pytest.approx(0.5, abs=0.07)
    assert stack.shift[0] == pytest.approx(-0.5, abs=0.15)


@pytest.mark.parametrize(("slope", "share"), [(-1, 0), (0.5, 0.5), (3, 1)])
def test_a_trend_gets_the_share_that_the_rows_support(rng, slope, share):
    scores, trend, noise = rng.normal(size=(3, N_ROWS, 1))
    validation = make_validation((scores + slope * trend + noise)[:, 0])
    stack = fit_stack(scores[None], validation, make_link(0), trend)
    assert stack.trend_share == pytest.approx(share, abs=0.04)
