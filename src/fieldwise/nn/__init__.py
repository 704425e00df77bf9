"""PyTorch modules for factorization machines, and neural networks on their embeddings."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fieldwise.nn.dependencies import require_torch

if TYPE_CHECKING:
    from fieldwise.nn.data import Batch, DeviceRows, encode
    from fieldwise.nn.estimators import (
        DeepFMClassifier,
        DeepFMRegressor,
        FNNClassifier,
        FNNRegressor,
    )
    from fieldwise.nn.fm_training import fit_on_device
    from fieldwise.nn.layers import (
        FFMInteraction,
        FieldEmbedding,
        FMInteraction,
        FwFMInteraction,
        sum_by_field,
    )
    from fieldwise.nn.modules import FactorizationMachine

__all__ = [
    "Batch",
    "DeepFMClassifier",
    "DeepFMRegressor",
    "DeviceRows",
    "FFMInteraction",
    "FMInteraction",
    "FNNClassifier",
    "FNNRegressor",
    "FactorizationMachine",
    "FieldEmbedding",
    "FwFMInteraction",
    "encode",
    "fit_on_device",
    "sum_by_field",
]

_MODULES = {
    "Batch": "data",
    "DeepFMClassifier": "estimators",
    "DeepFMRegressor": "estimators",
    "DeviceRows": "data",
    "FFMInteraction": "layers",
    "FMInteraction": "layers",
    "FNNClassifier": "estimators",
    "FNNRegressor": "estimators",
    "FactorizationMachine": "modules",
    "FieldEmbedding": "layers",
    "FwFMInteraction": "layers",
    "encode": "data",
    "fit_on_device": "fm_training",
    "sum_by_field": "layers",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `fieldwise.load` opens a network without PyTorch."""
    if name not in _MODULES:
        raise AttributeError(f"module 'fieldwise.nn' has no attribute {name!r}")
    from fieldwise.interrupts import import_executors

    import_executors()
    require_torch()
    return getattr(import_module(f"fieldwise.nn.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
