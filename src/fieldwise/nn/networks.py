"""FNN and DeepFM as one PyTorch module, in the kernels' units."""

import itertools
import math
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from fieldwise.model.model import Model
from fieldwise.model.network import Layer, Network
from fieldwise.nn.data import Batch
from fieldwise.nn.dropout import Dropout
from fieldwise.nn.layers import sum_by_field
from fieldwise.nn.modules import FactorizationMachine, as_array, assign

_INPUT_SPREAD = 0.5


class NetworkModule(nn.Module):
    """The score is `shift` plus `shares` of its terms: the perceptron, and in DeepFM the FM."""

    centres: Tensor
    gains: Tensor
    shares: Tensor
    shift: Tensor

    def __init__(self, fm: FactorizationMachine, hidden: Sequence[int], fm_share: float) -> None:
        """The layers are left for `start` or `of` to fill."""
        super().__init__()
        self.fm, n_outputs = fm, len(fm.intercept)
        inputs = (fm.n_fields, n_outputs, 1 + fm.factors.shape[1:].numel())
        sizes = [math.prod(inputs), *hidden, n_outputs]
        self.weights = nn.ParameterList(torch.empty(pair) for pair in itertools.pairwise(sizes))
        self.biases = nn.ParameterList(torch.zeros(size) for size in sizes[1:])
        self.register_buffer("centres", torch.zeros(inputs))
        self.register_buffer("gains", torch.ones(inputs))
        self.register_buffer("shares", torch.tensor([1.0, fm_share] if fm_share else [1.0]))
        self.register_buffer("shift", torch.zeros(n_outputs))

    @classmethod
    def of(cls, network: Network) -> Self:
        fm = FactorizationMachine.from_weights(network.fm.weights)
        module = cls(fm, [len(layer.biases) for layer in network.layers[:-1]], network.fm_share)
        for weights, biases, layer in zip(
            module.weights, module.biases, network.layers, strict=True
        ):
            assign(weights, layer.weights)
            assign(biases, layer.biases)
        return module

    @torch.no_grad()
    def start(self, sample: Batch, constant: np.ndarray, rng: np.random.Generator) -> float:
        """Draw the layers and standardise their input. Returns the embeddings' spread."""
        for weights in self.weights:
            assign(weights, rng.uniform(-1, 1, weights.shape) / len(weights) ** 0.5)
        if len(self.shares) > 1:
            self.weights[-1].zero_()
        assign(self.biases[-1], constant * (1 - float(self.shares[1:].sum())))
        entries = self.fm.entries(sample.ids, sample.values)
        sums = sum_by_field(_joined(*entries), sample.lengths)
        variances, self.centres = torch.var_mean(sums, 0, correction=0)
        # An FM's weights and its factors each have a size, which differs a hundredfold by table.
        for kind in (slice(1), slice(1, None)):
            self.gains[..., kind] = _INPUT_SPREAD / (variances[..., kind].mean() + 1e-6).sqrt()
        return float((variances.mean() + 1e-6).sqrt())

    def terms(
        self, linear: Tensor, factors: Tensor, batch: Batch, dropout: Dropout | None = None
    ) -> Tensor:
        """(rows, outputs, terms), from each entry's wᵢxᵢ and vᵢxᵢ."""
        entries = _joined(linear, factors)
        if dropout:
            entries = entries * dropout.entries(batch.ids)[..., None, None]
        sums = sum_by_field(entries, batch.lengths)
        units = torch.addcmul(-self.centres * self.gains, sums, self.gains).flatten(1)
        for number, (weights, biases) in enumerate(zip(self.weights, self.biases, strict=True)):
            if number:
                units = dropout.units(units.relu()) if dropout else units.relu()
            units = torch.addmm(biases, units, weights)
        if len(self.shares) == 1:
            return units[..., None]
        return torch.stack([units, self.fm.score_entries(linear, factors, batch.lengths)], -1)

    def score_terms(self, terms: Tensor) -> Tensor:
        return self.shift + (terms * self.shares).sum(-1)

    def forward(
        self, ids: Tensor, values: Tensor | None = None, lengths: Tensor | None = None
    ) -> Tensor:
        """(rows, outputs)"""
        terms = self.terms(*self.fm.entries(ids, values), Batch(ids, values, lengths))
        return self.score_terms(terms)

    @torch.no_grad()
    def to_network(self, like: Model) -> Network:
        """With the input's scaling and the shares folded into the layers."""
        weights, biases = list(self.weights), list(self.biases)
        weights[0] = weights[0] * self.gains.view(-1, 1)
        biases[0] = biases[0] - self.centres.flatten() @ weights[0]
        weights[-1] = weights[-1] * self.shares[0]
        biases[-1] = biases[-1] * self.shares[0] + self.shift
        layers = [Layer(*map(as_array, pair)) for pair in zip(weights, biases, strict=True)]
        fm = Model(like.encoder, self.fm.to_weights(), like.link)
        return Network(fm, layers, float(self.shares[1:].sum()))


def _joined(linear: Tensor, factors: Tensor) -> Tensor:
    """(entries..., outputs, 1 + factors)"""
    return torch.cat([linear[..., None], factors.flatten(linear.ndim)], -1)
