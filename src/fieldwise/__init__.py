"""Factorization machines for tables of ids: fast, accurate and with no tuning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fieldwise.estimators.classifier import FMClassifier
    from fieldwise.estimators.regressor import FMRegressor
    from fieldwise.estimators.saving import load
    from fieldwise.model.archive import ModelFileError

__all__ = ["FMClassifier", "FMRegressor", "ModelFileError", "load"]

_MODULES = {
    "FMClassifier": "estimators.classifier",
    "FMRegressor": "estimators.regressor",
    "ModelFileError": "model.archive",
    "load": "estimators.saving",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `fieldwise --help` does not wait for scikit-learn."""
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name not in _MODULES:
        raise AttributeError(f"module 'fieldwise' has no attribute {name!r}")
    return getattr(import_module(f"fieldwise.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
