import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from fieldwise.training.stacking import fit_correction, fit_logistic_ridge


def make_inputs(n_rows=4000, n_inputs=30):
    rng = np.random.default_rng(0)
    return np.column_stack([np.ones(n_rows), rng.normal(size=(n_rows, n_inputs))]).astype("f4"), rng


def test_the_logistic_ridge_matches_scikit_learn():
    inputs, rng = make_inputs()
    labels, sample_weight = rng.random(4000) < expit(inputs[:, 1] - 1), rng.uniform(0.5, 2, 4000)
    twin = LogisticRegression(C=1 / 20).fit(inputs[:, 1:], labels, sample_weight)
    coefficients = fit_logistic_ridge(inputs, labels * 1.0, sample_weight, 20)
    assert_allclose(coefficients, np.append(twin.intercept_, twin.coef_), atol=0.005)


@pytest.mark.parametrize("noise_variance", [None, 1.0])
def test_a_correction_is_made_only_where_the_scores_miss_something(noise_variance):
    inputs, rng = make_inputs()
    scores = rng.normal(size=4000)

    def correct(truth):
        targets = (
            truth + rng.normal(size=4000) if noise_variance else rng.random(4000) < expit(truth)
        )
        return fit_correction(inputs, scores, scores, targets * 1.0, np.ones(4000), noise_variance)

    assert correct(scores) is None
    coefficients, score_coefficient, degrees_of_freedom = correct(0.5 * scores + inputs[:, 1])
    assert 2 <= degrees_of_freedom <= inputs.shape[1]
    assert (coefficients[1], score_coefficient) == pytest.approx((1, -0.5), abs=0.15)
