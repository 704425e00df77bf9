import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from fieldwise.training.stacking import correction, logistic_ridge


def inputs_and_rng(n_rows=4000, n_inputs=30):
    rng = np.random.default_rng(0)
    return np.column_stack([np.ones(n_rows), rng.normal(size=(n_rows, n_inputs))]).astype("f4"), rng


def test_the_logistic_ridge_is_scikit_learns():
    inputs, rng = inputs_and_rng()
    labels, weights = rng.random(4000) < expit(inputs[:, 1] - 1), rng.uniform(0.5, 2, 4000)
    twin = LogisticRegression(C=1 / 20).fit(inputs[:, 1:], labels, weights)
    found = logistic_ridge(inputs, labels * 1.0, weights, 20)
    assert_allclose(found, np.append(twin.intercept_, twin.coef_), atol=0.005)


@pytest.mark.parametrize("noise", [None, 1.0])
def test_a_correction_is_made_only_where_the_scores_miss_something(noise):
    inputs, rng = inputs_and_rng()
    scores = rng.normal(size=4000)

    def corrected(truth):
        targets = truth + rng.normal(size=4000) if noise else rng.random(4000) < expit(truth)
        return correction(inputs, scores, scores, targets * 1.0, np.ones(4000), noise)

    assert corrected(scores) is None
    coefficients, stretch = corrected(0.5 * scores + inputs[:, 1])
    assert (coefficients[1], stretch) == pytest.approx((1, -0.5), abs=0.15)
