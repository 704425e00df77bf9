"""Update rules: AdaGrad on the embedding rows in a batch, and Adam on all other parameters."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam

from fieldwise.nn.data import Batch
from fieldwise.nn.layers import FieldEmbedding


class Touched(NamedTuple):
    """The distinct features of a batch, and which of them each entry is."""

    features: Tensor
    places: Tensor
    values: Tensor | None

    @classmethod
    def of(cls, batch: Batch) -> "Touched":
        features, places = torch.unique(batch.ids.flatten(), return_inverse=True)
        return cls(features, places, None if batch.values is None else batch.values.view(-1, 1))


class RowAdaGrad:
    """One sum of squared gradients for each feature. A step reads and writes only its batch's."""

    def __init__(
        self, embedding: FieldEmbedding, first_sum: float | None = None, longest: float = math.inf
    ) -> None:
        """Sums start at `first_sum`, or at the mean square of the first entries' gradients.

        No step moves a vector further than `longest`.
        """
        self._longest = longest
        self.table, self._first_sum = embedding.weight.detach(), first_sum
        self._sums = self.table.new_zeros(len(self.table))

    def step(
        self, touched: Touched, gradients: Tensor, rate: float, penalties: Tensor | None = None
    ) -> None:
        """`gradients` are by entry, of its vector times its value; L2 `penalties` by feature."""
        features, places, values = touched
        gradients = gradients.reshape(len(places), self.table.shape[1])
        gradients = gradients if values is None else gradients * values
        if self._first_sum is None:
            self._first_sum = float(gradients.square().sum()) / max(1, len(places)) + 1e-12
        summed = gradients.new_zeros(len(features), gradients.shape[1])
        summed.index_add_(0, places, gradients)
        squares = (summed * summed).sum(1)
        sums = self._sums.index_select(0, features) + squares
        self._sums.index_copy_(0, features, sums)
        divisors = torch.maximum(sums + self._first_sum, squares * (rate / self._longest) ** 2)
        paces = (rate * divisors.rsqrt())[:, None]
        rows = self.table.index_select(0, features)
        if penalties is not None:
            rows *= (1 - paces * penalties[:, None]).clamp_(min=0)
        self.table.index_copy_(0, features, rows.addcmul_(summed, paces, value=-1))


class Adam:
    """PyTorch's fused step, without `torch.optim.Adam`, which takes two seconds to import."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.parameters = list(parameters)
        self._means = [torch.zeros_like(one) for one in self.parameters]
        self._squares = [torch.zeros_like(one) for one in self.parameters]
        self._counts = [one.new_zeros(()) for one in self.parameters]

    @torch.no_grad()
    def step(self, gradients: Iterable[Tensor], rate: float) -> None:
        adam(
            self.parameters,
            [gradient.contiguous() for gradient in gradients],
            self._means,
            self._squares,
            [],
            self._counts,
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.99,
            lr=rate,
            weight_decay=0,
            eps=1e-8,
            maximize=False,
        )
