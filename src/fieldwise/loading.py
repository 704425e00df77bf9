"""Make a fitted estimator of a model file, whether fieldwise or another tool wrote it."""

import os
from typing import Any

from sklearn.base import is_classifier

from fieldwise.estimators.fm import FMClassifier, FMRegressor
from fieldwise.estimators.recommender import FMRecommender
from fieldwise.model.network import Network
from fieldwise.nn.estimators import NETWORKS
from fieldwise.persistence.estimator import EstimatorRecord, restore_estimator
from fieldwise.persistence.importers import import_estimator
from fieldwise.persistence.inference import open_model_file
from fieldwise.persistence.model import require
from fieldwise.persistence.recommender import restore_recommender
from fieldwise.recommend.job import check_recommender_params

_ESTIMATORS: dict[str, Any] = {"FMClassifier": FMClassifier, "FMRegressor": FMRegressor, **NETWORKS}


def load(path: str | os.PathLike[str], *, memory_map: bool = False) -> Any:
    """Open a file that `save` wrote, as a fitted estimator.

    Nothing in the file is run as code. Raises `ModelFileError` if it is damaged.

    With `memory_map`, processes share one copy of the weights. The file must then be replaced only
    by renaming, as `save` and `mv` do: writing over it, as `cp` does, changes or kills them.
    """
    with open_model_file(path, memory_map) as content:
        if content["estimator"] == "FMRecommender":
            recommender = FMRecommender(**check_recommender_params(content["parameters"]))
            recommender._fit = restore_recommender(content)
            return recommender
        record = restore_estimator(content)
        estimator, is_network = _build_estimator(record), isinstance(record.fit.model, Network)
        require(is_classifier(estimator) == record.task.link.is_classifier, "the estimator")
        require((record.name in NETWORKS) == is_network, "the estimator")
        estimator._check_params()
        if not is_network:
            estimator._get_scorer()  # loads its kernel, so that scoring a row opens no file
    return estimator


def import_model(
    path: str | os.PathLike[str],
    tool: str,
    *,
    task: str | None = None,
    normalized: bool | None = None,
    method: str | None = None,
    target_range: tuple[float, float] | None = None,
) -> Any:
    """Open a model of "libfm", "libffm" or "xlearn" as an `FMClassifier` or `FMRegressor`.

    It predicts what that tool does for libsvm and libffm files, and can be saved and trained
    further. Give what the file does not record; an error says what that is.

    Parameters
    ----------
    task : "binary" or "regression"
        For libFM, and for xLearn's text models.
    normalized : bool
        For xLearn's FM and FFM: False if they were trained with `--no-norm`.
    method : "sgd", "sgda" or "als"
        For libFM's classifiers: "als" has a probit link, and the others a logistic one.
    target_range : (low, high)
        For libFM's regression, which clips predictions to the range of the training targets.
    """
    return _build_estimator(import_estimator(path, tool, task, normalized, method, target_range))


def _build_estimator(record: EstimatorRecord) -> Any:
    estimator = _ESTIMATORS[record.name](**record.parameters)
    estimator._fit, estimator._task = record.fit, record.task
    return estimator
