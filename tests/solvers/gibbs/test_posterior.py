"""The solvers against exact answers, and the intervals against held-out rows."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, logsumexp
from sklearn.linear_model import LogisticRegression, Ridge
from support import samples

from fieldwise import FMClassifier, FMRegressor
from fieldwise.solvers.gibbs.sampler import GibbsSampler


def standardise(array):
    return (array - array.mean(axis=0)) / array.std(axis=0)


def compute_weighted_moments(values, log_weights):
    weights = np.exp(log_weights - logsumexp(log_weights))
    mean = weights @ values
    return mean, np.sqrt(weights @ (values - mean) ** 2)


def test_als_finds_the_ridge_solution():
    table, y = samples.ratings(300)
    estimator = FMRegressor("linear", solver="als", l2=3, continuous="price", max_iter=300)
    matrix = estimator.fit(samples.with_tags(table), y).encode(samples.with_tags(table)).toarray()
    expected = Ridge(3).fit(matrix, y).predict(matrix)
    assert_allclose(estimator.predict(samples.with_tags(table)), expected, atol=0.01 * y.std())


def test_als_finds_the_logistic_solution():
    table, y = samples.clicks(300)
    estimator = FMClassifier("linear", solver="als", l2=2, max_iter=300).fit(table, y)
    matrix = estimator.encode(table).toarray()
    expected = LogisticRegression(C=1 / 2, tol=1e-8).fit(matrix, y).predict_proba(matrix)
    assert_allclose(estimator.predict_proba(table), expected, atol=0.01)


def test_a_logistic_sampler_agrees_with_a_posterior_on_a_grid():
    x = standardise(np.linspace(-1, 1, 30))
    y = np.random.default_rng(0).random(30) < expit(0.5 + 1.5 * x)
    intercepts, slopes = np.reshape(np.meshgrid(*[np.linspace(-6, 6, 241)] * 2), (2, -1, 1))
    scores = intercepts + slopes * x
    log_posterior = (y * scores - np.logaddexp(0, scores)).sum(axis=1) - slopes[:, 0] ** 2 / 2
    mean, _ = compute_weighted_moments(scores, log_posterior)
    estimator = FMClassifier("linear", solver="mcmc", l2=1, max_iter=3000, random_state=0)
    assert_allclose(estimator.fit(x[:, None], y).raw_score(x[:, None]), mean, atol=0.06)


def test_a_sampled_fm_agrees_with_importance_sampling_from_the_prior():
    """Two ids by two, with one factor. The noise's precision, Gamma(1, 0), is integrated out."""
    rng = np.random.default_rng(0)
    user, film = np.tile([0, 0, 1, 1], 3), np.tile([0, 1, 0, 1], 3)
    y = standardise(1.0 * (user == film) + 0.4 * user + rng.normal(0, 0.6, 12))
    weights, vectors = rng.normal(0, 0.5**0.5, (2, 1_000_000, 4))
    scores = weights[:, user] + weights[:, 2 + film] + vectors[:, user] * vectors[:, 2 + film]
    scores += (y - scores).mean(axis=1, keepdims=True)  # and so is the intercept
    log_posterior = -(1 + 11 / 2) * np.log(((y - scores) ** 2).sum(axis=1))
    mean, _ = compute_weighted_moments(scores[:, :4], log_posterior)

    draws = []
    with pytest.MonkeyPatch.context() as patch:
        sweep = GibbsSampler.sweep
        patch.setattr(
            GibbsSampler,
            "sweep",
            lambda sampler, keep=False: (
                sweep(sampler, keep) or draws.append(sampler.get_scores(np.arange(4)))
            ),
        )
        estimator = FMRegressor("fm", solver="mcmc", n_factors=1, l2=2, max_iter=5000)
        estimator.set_params(random_state=0).fit({"user": user, "film": film}, y)
    assert_allclose(np.mean(draws[100:], axis=0)[:, 0], mean, atol=0.04)


def test_the_model_is_as_good_as_the_mean_of_all_draws_not_the_last(monkeypatch):
    table, y, _ = samples.films(4000)
    draws, sweep = [], GibbsSampler.sweep

    def sweep_and_record(sampler, keep=False):
        sweep(sampler, keep)
        draws.append(sampler.job.link.predictions(sampler.get_scores(np.arange(4000))))

    monkeypatch.setattr(GibbsSampler, "sweep", sweep_and_record)
    predicted = FMRegressor("fm", n_factors=4, random_state=0).fit(table, y).predict(table)
    from_mean, from_last = (np.std(predicted - d) for d in (np.mean(draws[-100:], 0), draws[-1]))
    assert from_mean < 0.3 * from_last


@pytest.mark.parametrize("solver", ["mcmc", "als"])
def test_intervals_cover_unseen_rare_and_frequent_ids(solver):
    table, y, _ = samples.films(50_000, n_users=300, n_films=4000)
    train, test = table[:20_000], table[20_000:]
    covered = np.zeros(len(test))
    for seed in range(3):
        estimator = FMRegressor(solver=solver, n_factors=4, random_state=seed)
        lower, upper = estimator.fit(train, y[:20_000]).predict_interval(test)
        covered += ((lower <= y[20_000:]) & (y[20_000:] <= upper)) / 3
    std = estimator.predict(test, return_std=True)[1]
    counts = np.bincount(train["film"], minlength=4000)[test["film"]]
    groups = [counts == 0, (counts > 0) & (counts < 5), counts >= 30]
    assert np.all(np.diff([std[group].mean() for group in groups]) < 0)
    margin = 0.03 if solver == "mcmc" else 0.09
    assert_allclose([covered[group].mean() for group in groups], 0.9, atol=margin)


@pytest.mark.parametrize("make_data", [samples.clicks, samples.grades])
def test_a_classifiers_interval_bounds_the_probability(make_data):
    table, y = make_data()
    estimator = FMClassifier(n_factors=3, random_state=0).fit(table, y)
    rows = pd.concat([table[:50], table[:50].assign(user="new")])
    probabilities = estimator.predict_proba(rows)
    probabilities = probabilities[:, 1] if probabilities.shape[1] == 2 else probabilities
    (lower, upper), narrow = (estimator.predict_interval(rows, level) for level in (0.9, 0.5))
    assert (
        np.diff([0 * lower, lower, narrow[0], probabilities, narrow[1], upper], axis=0) > 0
    ).all()
    std = estimator.predict(rows, return_std=True)[1]
    assert std[50:].mean() > std[:50].mean()


def test_a_model_without_a_variance_and_a_bad_level_are_named():
    table, y = samples.ratings(100)
    with pytest.raises(ValueError, match="solver='mcmc'"):
        samples.regressor().fit(table, y).predict(table, return_std=True)
    with pytest.raises(ValueError, match="level"):
        samples.regressor(solver="als").fit(table, y).predict_interval(table, 90)
