"""PyTorch modules for factorization machines, and neural networks on their embeddings."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"fieldwise.nn needs PyTorch ({error}): pip install 'fieldwise[torch]'", name=error.name
    ) from None

from fieldwise.estimators.networks import (
    DeepFMClassifier,
    DeepFMRegressor,
    FNNClassifier,
    FNNRegressor,
)
from fieldwise.nn.data import Batch, DeviceRows
from fieldwise.nn.layers import (
    FFMInteraction,
    FieldEmbedding,
    FMInteraction,
    FwFMInteraction,
    sum_by_field,
)
from fieldwise.nn.modules import FactorizationMachine
from fieldwise.nn.on_device import encode, fit_on_device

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
