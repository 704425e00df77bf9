import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import samples

from fieldwise import FMClassifier, FMRecommender, FMRegressor
from fieldwise.nn.estimators import NETWORKS

ONLY_ON_AVERAGE = {
    f"check_sample_weight_equivalence_on_{form}_data": "test_learning.py checks it statistically"
    for form in ("dense", "sparse")
}


@parametrize_with_checks(
    [FMClassifier(), FMRegressor(), samples.classifier(), samples.poisson_regressor()],
    expected_failed_checks=lambda _: ONLY_ON_AVERAGE,
)
def test_estimator_checks(estimator, check):
    check(estimator)


def test_a_pipeline_feeds_its_sparse_matrix_to_the_model():
    table, y = samples.ratings(2000)
    pipeline = make_pipeline(OneHotEncoder(), samples.regressor())
    assert pipeline.fit(table.drop(columns="price"), y).score(table.drop(columns="price"), y) > 0.6


@pytest.mark.parametrize("solver", ["adagrad", "mcmc"])
def test_a_search_in_two_processes_equals_the_serial_one(solver):
    grid = {"n_factors": np.arange(2, 4), "max_iter": np.array([2, 100], np.int8)}
    serial, parallel = (
        GridSearchCV(
            samples.classifier(solver=solver),
            grid,
            scoring="neg_log_loss",
            n_jobs=n_jobs,
            error_score="raise",
        ).fit(*samples.clicks())
        for n_jobs in (1, 2)
    )
    scores = parallel.cv_results_["mean_test_score"]
    assert_array_equal(scores, serial.cv_results_["mean_test_score"])
    assert len(set(scores)) == 4


def test_numpy_integers_serve_as_settings():
    """In a width of its own, since the compiled kernels of an equal `int` would be reused."""
    estimator = samples.classifier(n_factors=np.int64(12)).fit(*samples.clicks())
    assert estimator.factors_.shape[1] == 12


@pytest.mark.parametrize("kind", [FMClassifier, FMRegressor, FMRecommender, *NETWORKS.values()])
def test_an_estimator_is_at_most_three_classes_of_ours(kind):
    assert sum(base.__module__.startswith("fieldwise") for base in kind.__mro__) <= 3


def test_a_regressor_has_nothing_about_classes():
    regressor = samples.regressor().fit(*samples.ratings())
    names = ["classes_", "predict_proba", "predict_proba_one", "decision_function"]
    assert [name for name in names if hasattr(regressor, name)] == []
