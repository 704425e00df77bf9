"""The public weights reproduce the raw score by the textbook formula, whatever the scaling."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from support import samples, textbook, zoo
from support.internals import FACTOR_MODELS, FIELDS, ODD_FACTORS, ragged_matrix

from fieldwise.model.terms import TERMS


def check_formula(estimator, data):
    raw = estimator.raw_score(data)
    assert_allclose(raw, textbook.public_scores(estimator, data), atol=2e-5 * np.abs(raw).max())


def unscaled_matrix():
    """Columns of unlike sizes; two of them are full, and far from zero."""
    rng = np.random.default_rng(0)
    matrix = ragged_matrix(300, FIELDS, rng)
    scores = matrix[:, 0] * matrix[:, 5] + matrix[:, 2] * matrix[:, 3] + matrix[:, 6]
    matrix[:, [2, 6]] += [5, -3]
    return matrix * np.logspace(-3, 4, len(FIELDS)), scores


@pytest.mark.parametrize("model", TERMS)
@pytest.mark.parametrize("loss", samples.TASKS)
def test_a_table(model, loss):
    make_estimator, make_data = samples.TASKS[loss]
    table, y = make_data(200)
    table = samples.with_tags(table)
    estimator = make_estimator(model=model, continuous="price", early_stopping=False, max_iter=5)
    estimator.fit(table, y)
    odd = table[:3].assign(user=[None, "new", "u1"], price=[1.0, np.nan, 1e9])
    check_formula(estimator, table[:20])
    check_formula(estimator, odd)


@pytest.mark.parametrize("model", TERMS)
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("n_classes", [0, 3])
def test_a_matrix_with_centres_and_scales(model, form, n_classes):
    matrix, scores = unscaled_matrix()
    make_estimator = samples.classifier if n_classes else samples.regressor
    y = np.digitize(scores, [0, 1]) if n_classes else 100 + 20 * scores
    estimator = make_estimator(model=model, fields=FIELDS, early_stopping=False, max_iter=5)
    estimator.fit(form(matrix), y)
    check_formula(estimator, form(np.vstack([matrix[:20], np.zeros(len(FIELDS))])))


@pytest.mark.parametrize("model", FACTOR_MODELS)
@pytest.mark.parametrize("n_factors", ODD_FACTORS)
def test_any_number_of_factors(model, n_factors):
    matrix, scores = unscaled_matrix()
    estimator = samples.regressor(model=model, solver="sgd", n_factors=n_factors, fields=FIELDS)
    estimator.set_params(early_stopping=False, max_iter=5).fit(matrix, scores)
    per_field = (FIELDS.max() + 1,) if model == "ffm" else ()
    assert estimator.factors_.shape == (len(FIELDS), *per_field, n_factors)
    check_formula(estimator, matrix[:20])


@pytest.mark.parametrize("name", ["fm trees", "linear trees", "hashed trees"])
def test_trees(name):
    estimator, _, new = zoo.case(name)
    assert estimator.model_.endswith("+trees") and "120 trees" in estimator.summary()
    check_formula(estimator, new)


def test_only_the_inputs_that_trees_read_are_public():
    table, y = samples.ratings()
    estimator = samples.regressor(max_iter=1).fit(table, y)
    assert estimator.tree_inputs_.shape == (len(estimator.encoded_names_), 0)
    assert estimator.tree_splits_.shape == estimator.tree_thresholds_.shape == (0, 3)
    assert estimator.tree_leaves_.shape == (0, 8)
    zoo.with_trees(estimator, table, n_trees=1)
    assert estimator.tree_inputs_.shape[1] == len(np.unique(estimator.tree_splits_))
    check_formula(estimator, table[:20])


def test_without_linear_terms_the_public_ones_are_zero():
    matrix, scores = unscaled_matrix()
    estimator = samples.regressor(fit_linear=False).fit(matrix, scores)
    assert not estimator.linear_weights_.any()
    check_formula(estimator, matrix[:20])


def test_weights_are_read_only():
    estimator = samples.classifier().fit(*samples.clicks())
    for weights in (estimator.linear_weights_, estimator.factors_):
        with pytest.raises(ValueError, match="read-only"):
            weights[0] = 1
