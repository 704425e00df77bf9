"""Whole models as PyTorch modules. Each takes `(ids, values, lengths)` and returns raw scores."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from fieldwise.estimators.exchange import estimator_with, factor_model, raw_weights
from fieldwise.model.weights import Weights
from fieldwise.nn.layers import (
    FFMInteraction,
    FieldEmbedding,
    FMInteraction,
    FwFMInteraction,
    sum_by_field,
)

KINDS = ("linear", "fm", "ffm", "fwfm")


def as_array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().float().numpy().copy()


def assign(parameter: Tensor, array: Any) -> None:
    with torch.no_grad():
        parameter.copy_(torch.tensor(array).reshape(parameter.shape))


class FactorizationMachine(nn.Module):
    """w0 + Σ wᵢxᵢ + the interaction of `model`: "linear", "fm", "ffm" or "fwfm".

    Scores are (rows,), or (rows, n_outputs) for several outputs.

    >>> module = FactorizationMachine(n_features=100, n_fields=3, n_factors=8)
    >>> module(torch.tensor([[4, 40, 99], [7, 31, 60]])).shape
    torch.Size([2])
    """

    def __init__(
        self,
        n_features: int,
        n_fields: int,
        n_factors: int = 16,
        model: str = "fm",
        n_outputs: int = 1,
        sparse: bool = False,
    ) -> None:
        super().__init__()
        if model not in KINDS:
            raise ValueError(f"model must be one of {KINDS}, not {model!r}")
        self.model, self.n_fields = model, n_fields
        self.n_factors = 0 if model == "linear" else n_factors
        self.intercept = nn.Parameter(torch.zeros(n_outputs))
        self.linear = FieldEmbedding(n_features, n_outputs, sparse)
        shape = (n_outputs, *[n_fields] * (model == "ffm"), self.n_factors)
        self.factors = FieldEmbedding(n_features, shape, sparse and self.n_factors > 0)
        self.interaction: nn.Module = FFMInteraction() if model == "ffm" else FMInteraction()
        if model == "fwfm":
            self.interaction = FwFMInteraction(n_fields, n_outputs)

    def forward(
        self, ids: Tensor, values: Tensor | None = None, lengths: Tensor | None = None
    ) -> Tensor:
        """The raw scores of a `Batch`."""
        return self.score_entries(*self.entries(ids, values), lengths).squeeze(-1)

    def entries(self, ids: Tensor, values: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each entry's wᵢxᵢ and vᵢxᵢ."""
        return self.linear.entries(ids, values), self.factors.entries(ids, values)

    def score_entries(self, linear: Tensor, factors: Tensor, lengths: Tensor | None) -> Tensor:
        """(rows, outputs), from what `entries` gives."""
        sums = sum_by_field(linear, lengths).sum(1)
        return self.intercept + sums + self.interaction(factors, lengths)

    @classmethod
    def from_model(cls, model: Any, sparse: bool = False) -> Self:
        """A copy of a fitted `FMClassifier` or `FMRegressor`.

        On the batches of `encode(model, X)`, it gives `model.raw_score(X)`.
        """
        return cls.from_weights(raw_weights(factor_model(model, KINDS)), sparse)

    def to_model(self, like: Any) -> Any:
        """An ordinary fitted estimator with these weights.

        It takes its columns, classes and loss from the fitted model `like`, which must be the one
        that encoded the module's rows.
        """
        return estimator_with(self.to_weights(), like)

    @classmethod
    def from_weights(cls, weights: Weights, sparse: bool = False) -> Self:
        """A module with a copy of the kernels' weights."""
        sizes = weights.n_features, weights.n_fields, weights.n_factors
        with torch.random.fork_rng(devices=[]):  # the draws are overwritten
            module = cls(*sizes, weights.kind, weights.n_outputs, sparse)
        assign(module.intercept, weights.intercept)
        assign(module.linear.weight, weights.linear)
        assign(module.factors.weight, weights.factors)
        if isinstance(module.interaction, FwFMInteraction):
            assign(module.interaction.weight, weights.term.field_weights_in(weights.shared))
        return module

    def to_weights(self) -> Weights:
        """A copy of the weights, as the kernels take them."""
        weights = Weights.zeros(
            self.model, self.n_factors, self.n_fields, *self.linear.weight.shape
        )
        weights.intercept[:] = as_array(self.intercept)
        weights.linear[:] = as_array(self.linear.weight)
        weights.factors[:] = as_array(self.factors.weight).reshape(weights.factors.shape)
        if isinstance(self.interaction, FwFMInteraction):
            field_weights = weights.term.field_weights_in(weights.shared)
            assert field_weights is not None
            field_weights[:] = as_array(self.interaction.field_weights())
        return weights
