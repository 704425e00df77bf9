"""Factorization machines for tables of ids: fast, accurate and with no tuning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fieldwise.archive import ModelFileError
    from fieldwise.estimators.fm import FMClassifier, FMRegressor
    from fieldwise.estimators.recommender import FMRecommender
    from fieldwise.files.source import DataFileError, Files
    from fieldwise.loading import import_model, load
    from fieldwise.persistence.inference import load_scorer
    from fieldwise.recommend.evaluation import random_split, ranking_measures, time_split

__all__ = [
    "DataFileError",
    "FMClassifier",
    "FMRecommender",
    "FMRegressor",
    "Files",
    "ModelFileError",
    "import_model",
    "load",
    "load_scorer",
    "random_split",
    "ranking_measures",
    "time_split",
]

_MODULES = {
    "DataFileError": "files.source",
    "FMClassifier": "estimators.fm",
    "FMRecommender": "estimators.recommender",
    "FMRegressor": "estimators.fm",
    "Files": "files.source",
    "ModelFileError": "archive",
    "import_model": "loading",
    "load": "loading",
    "load_scorer": "persistence.inference",
    "random_split": "recommend.evaluation",
    "ranking_measures": "recommend.evaluation",
    "time_split": "recommend.evaluation",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `fieldwise --help` does not wait for scikit-learn."""
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name not in _MODULES:
        raise AttributeError(f"module 'fieldwise' has no attribute {name!r}")
    from fieldwise.interrupts import import_executors

    import_executors()
    return getattr(import_module(f"fieldwise.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
