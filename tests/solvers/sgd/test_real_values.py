"""The default learning rates on real values: products, outliers and many columns."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.special import expit
from support import samples


def as_table(matrix):
    return pd.DataFrame(matrix).add_prefix("x")


def generate_products(seed, degrees_of_freedom=1000):
    """Columns that are half zeros, and a score that an FM of two factors can fit exactly."""
    rng = np.random.default_rng(seed)
    X = rng.standard_t(degrees_of_freedom, (3000, 11)) * (rng.random((3000, 11)) < 0.5)
    return X, X[:, 0] * X[:, 5] - X[:, 2] * X[:, 9] + X[:, 3]


def measure_error(estimator, form=np.asarray, **options):
    """The worst RMSE of a few fits, over that of a constant."""
    new, truth = generate_products(99, **options)
    errors = []
    for seed in range(3):
        X, y = generate_products(seed, **options)
        estimator.set_params(random_state=seed).fit(form(X), y)
        errors.append(np.sqrt(np.mean((estimator.predict(form(new)) - truth) ** 2)))
    return max(errors) / truth.std()


@pytest.mark.parametrize("solver", ["adagrad", "ftrl", "sgd"])
@pytest.mark.parametrize("model", ["fm", "fwfm", "ffm"])
def test_products_are_learned(model, solver):
    assert measure_error(samples.regressor(model=model, solver=solver)) < 0.03


@pytest.mark.parametrize("n_factors", [2, 4])
@pytest.mark.parametrize("form", [sparse.csr_array, as_table])
def test_products_are_learned_from_any_form_of_rows(form, n_factors):
    assert measure_error(samples.regressor(n_factors=n_factors), form) < 0.1


def test_rows_of_large_values_do_not_wreck_the_factors():
    assert measure_error(samples.regressor(), degrees_of_freedom=4) < 0.05


def test_a_classifier_learns_products_in_a_table():
    (X, scores), (new, truth) = generate_products(0), generate_products(1)
    y = np.random.default_rng(2).random(len(X)) < expit(3 * scores)
    probabilities = samples.classifier().fit(as_table(X), y).predict_proba(as_table(new))
    assert np.abs(probabilities[:, 1] - expit(3 * truth)).mean() < 0.09


def test_many_columns_fit_nearly_as_well_as_by_least_squares():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 300))
    y = X @ rng.normal(0, 0.13, 300) + rng.normal(size=3000)
    estimator = samples.regressor(model="auto", n_factors=None).fit(as_table(X[:2000]), y[:2000])
    least_squares = X[2000:] @ np.linalg.lstsq(X[:2000], y[:2000])[0]
    errors = estimator.predict(as_table(X[2000:])) - y[2000:]
    assert errors.std() < 1.05 * (least_squares - y[2000:]).std()


def test_many_columns_converge_in_few_epochs():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6000, 600))
    y = X @ rng.normal(0, 0.1, 600) + rng.normal(size=6000)
    estimator = samples.regressor(max_iter=4, early_stopping=False).fit(X[:5000], y[:5000])
    assert np.std(estimator.predict(X[5000:]) - y[5000:]) < 1.15
