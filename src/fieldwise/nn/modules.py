"""Whole models as PyTorch modules: the FM family, FNN and DeepFM. Each scores a `Batch`."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from fieldwise.estimators.exchange import build_estimator, require_model, to_raw_weights
from fieldwise.model.model import Model, ScoreError
from fieldwise.model.network import Layer, Network
from fieldwise.model.weights import Weights
from fieldwise.nn.data import Batch, DeviceRows
from fieldwise.nn.layers import (
    FFMInteraction,
    FieldEmbedding,
    FMInteraction,
    FwFMInteraction,
    sum_by_field,
)

TORCH_MODELS = ("linear", "fm", "ffm", "fwfm")
_INPUT_STD = 0.5
"""What the MLP's inputs are standardised to."""
_RARE_ID_ROWS = 40
"""Dropout's extra rate for an id is a half if it occurs in `_RARE_ID_ROWS * rate` rows."""
_N_MASK_OFFSETS = 1 << 16


def as_array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().float().numpy().copy()


def _assign(parameter: Tensor, array: Any) -> None:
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
        if model not in TORCH_MODELS:
            raise ValueError(f"model must be one of {TORCH_MODELS}, not {model!r}")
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
        """The scores (rows, outputs), from the result of `entries`."""
        sums = sum_by_field(linear, lengths).sum(1)
        return self.intercept + sums + self.interaction(factors, lengths)

    @classmethod
    def from_model(cls, model: Any, sparse: bool = False) -> Self:
        """A copy of a fitted `FMClassifier` or `FMRegressor`.

        On the batches of `encode(model, X)`, it gives `model.raw_score(X)`.
        """
        return cls.from_weights(to_raw_weights(require_model(model, TORCH_MODELS)), sparse)

    def to_model(self, like: Any) -> Any:
        """An ordinary fitted estimator with these weights.

        It takes its columns, classes and loss from the fitted model `like`, which must be the one
        that encoded the module's rows.
        """
        return build_estimator(self.to_weights(), like)

    @classmethod
    def from_weights(cls, weights: Weights, sparse: bool = False) -> Self:
        """A module with a copy of the kernels' weights."""
        sizes = weights.n_features, weights.n_fields, weights.n_factors
        with torch.random.fork_rng(devices=[]):  # leave the user's random state alone
            module = cls(*sizes, weights.kind, weights.n_outputs, sparse)
        _assign(module.intercept, weights.intercept)
        _assign(module.linear.weight, weights.linear)
        _assign(module.factors.weight, weights.factors)
        if isinstance(module.interaction, FwFMInteraction):
            _assign(module.interaction.weight, weights.term.field_weights_in(weights.shared))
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


class Dropout:
    """Inverted dropout of an MLP's hidden units and input features, with its own random state."""

    def __init__(self, rate: float, counts: Tensor, seed: int) -> None:
        """`counts` has the number of training rows that hold each feature."""
        self._rate, self._rng = rate, np.random.default_rng(seed)
        self._generator = torch.Generator(counts.device).manual_seed(seed)
        # Rare ids are dropped more often: an FM overfits them, so their vectors leak the target.
        self._keep_probabilities = (1 - rate) * counts / (counts + _RARE_ID_ROWS * rate)
        self._mask_pool = counts.new_empty(0)

    def draw_entry_mask(self, ids: Tensor) -> Tensor:
        """A multiplier for each entry: 0 if it is dropped."""
        is_kept = self._draw_uniform(ids.shape) < self._keep_probabilities.take(ids)
        return is_kept / (1 - self._rate)

    def drop_units(self, activations: Tensor) -> Tensor:
        """Drawing a mask costs as much as a small layer, so each is a random window of one pool."""
        size = activations.numel()
        if len(self._mask_pool) < size + _N_MASK_OFFSETS:
            is_kept = self._draw_uniform([size + _N_MASK_OFFSETS]) >= self._rate
            self._mask_pool = is_kept / (1 - self._rate)
        start = int(self._rng.integers(_N_MASK_OFFSETS))
        return activations * self._mask_pool[start : start + size].view_as(activations)

    def _draw_uniform(self, shape: Sequence[int]) -> Tensor:
        return torch.rand(shape, generator=self._generator, device=self._mask_pool.device)


class NetworkModule(nn.Module):
    """FNN or DeepFM, in the kernels' units: score = `shift` + Σ `shares` * terms.

    The first term is a multilayer perceptron (MLP) on the FM's field embeddings, which are
    standardised by `means` and `scales`. DeepFM has the FM's score as a second term.
    """

    means: Tensor
    scales: Tensor
    shares: Tensor
    shift: Tensor

    def __init__(
        self, fm: FactorizationMachine, hidden_layers: Sequence[int], fm_share: float
    ) -> None:
        """The layers are left empty, for `initialise` or `from_network` to fill."""
        super().__init__()
        self.fm, n_outputs = fm, len(fm.intercept)
        input_shape = (fm.n_fields, n_outputs, 1 + fm.factors.shape[1:].numel())
        sizes = [math.prod(input_shape), *hidden_layers, n_outputs]
        self.weights = nn.ParameterList(torch.empty(shape) for shape in itertools.pairwise(sizes))
        self.biases = nn.ParameterList(torch.zeros(size) for size in sizes[1:])
        self.register_buffer("means", torch.zeros(input_shape))
        self.register_buffer("scales", torch.ones(input_shape))
        self.register_buffer("shares", torch.tensor([1.0, fm_share] if fm_share else [1.0]))
        self.register_buffer("shift", torch.zeros(n_outputs))

    @torch.no_grad()
    def initialise(self, sample: Batch, intercept: np.ndarray, rng: np.random.Generator) -> float:
        """Draw the layers, and standardise their input on `sample`.

        `intercept` is the best constant score. Returns the embeddings' standard deviation.
        """
        for weights in self.weights:
            _assign(weights, rng.uniform(-1, 1, weights.shape) / len(weights) ** 0.5)
        if len(self.shares) > 1:
            self.weights[-1].zero_()
        _assign(self.biases[-1], intercept * (1 - float(self.shares[1:].sum())))
        entries = _concatenate_entries(*self.fm.entries(sample.ids, sample.values))
        embeddings = sum_by_field(entries, sample.lengths)
        variances, self.means = torch.var_mean(embeddings, 0, correction=0)
        # Linear weights and factors get a scale each, as their sizes differ a hundredfold by table.
        for part in (slice(1), slice(1, None)):
            self.scales[..., part] = _INPUT_STD / (variances[..., part].mean() + 1e-6).sqrt()
        return float((variances.mean() + 1e-6).sqrt())

    def forward(
        self, ids: Tensor, values: Tensor | None = None, lengths: Tensor | None = None
    ) -> Tensor:
        """The scores (rows, outputs) of a `Batch`."""
        batch = Batch(ids, values, lengths)
        return self.combine_terms(self.compute_terms(*self.fm.entries(ids, values), batch))

    def compute_terms(
        self, linear: Tensor, factors: Tensor, batch: Batch, dropout: Dropout | None = None
    ) -> Tensor:
        """The score's terms (rows, outputs, terms), from each entry's wᵢxᵢ and vᵢxᵢ."""
        entries = _concatenate_entries(linear, factors)
        if dropout:
            entries = entries * dropout.draw_entry_mask(batch.ids)[..., None, None]
        embeddings = sum_by_field(entries, batch.lengths)
        units = torch.addcmul(-self.means * self.scales, embeddings, self.scales).flatten(1)
        for depth, (weights, biases) in enumerate(zip(self.weights, self.biases, strict=True)):
            if depth:
                units = dropout.drop_units(units.relu()) if dropout else units.relu()
            units = torch.addmm(biases, units, weights)
        if len(self.shares) == 1:
            return units[..., None]
        return torch.stack([units, self.fm.score_entries(linear, factors, batch.lengths)], -1)

    def combine_terms(self, terms: Tensor) -> Tensor:
        return self.shift + (terms * self.shares).sum(-1)

    @classmethod
    def from_network(cls, network: Network) -> Self:
        fm = FactorizationMachine.from_weights(network.fm.weights)
        module = cls(fm, [len(layer.biases) for layer in network.layers[:-1]], network.fm_share)
        for depth, layer in enumerate(network.layers):
            _assign(module.weights[depth], layer.weights)
            _assign(module.biases[depth], layer.biases)
        return module

    @torch.no_grad()
    def to_network(self, like: Model) -> Network:
        """The network for the kernels, with standardisation and calibration folded into the MLP."""
        weights, biases = list(self.weights), list(self.biases)
        weights[0] = weights[0] * self.scales.view(-1, 1)
        biases[0] = biases[0] - self.means.flatten() @ weights[0]
        weights[-1] = weights[-1] * self.shares[0]
        biases[-1] = biases[-1] * self.shares[0] + self.shift
        layers = [Layer(*map(as_array, pair)) for pair in zip(weights, biases, strict=True)]
        fm = Model(like.encoder, self.fm.to_weights(), like.link)
        return Network(fm, layers, float(self.shares[1:].sum()))


def _concatenate_entries(linear: Tensor, factors: Tensor) -> Tensor:
    """Each entry's wᵢxᵢ followed by its vᵢxᵢ, of shape (entries..., outputs, 1 + factors)."""
    return torch.cat([linear[..., None], factors.flatten(linear.ndim)], -1)


def score_on_device(network: Network, rows: DeviceRows) -> np.ndarray:
    """The scores (rows, outputs) in the kernels' units, computed on the device of `rows`."""
    scores = as_array(rows.scores(NetworkModule.from_network(network).to(rows.device)))
    if not np.isfinite(scores).all():
        raise ScoreError(int(np.argmin(np.isfinite(scores).all(axis=1))))
    return scores
