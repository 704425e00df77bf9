"""Train FNN or DeepFM from an FM's weights on encoded rows, and calibrate it on a holdout."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from scipy.optimize import OptimizeResult, minimize
from torch import Tensor

from fieldwise.kernels.memory import require_memory
from fieldwise.model.model import Model
from fieldwise.model.network import Network
from fieldwise.model.weights import Weights
from fieldwise.nn.data import Batch, check_device
from fieldwise.nn.modules import Dropout, FactorizationMachine, NetworkModule
from fieldwise.nn.training_loop import (
    ActiveFeatures,
    Adam,
    DeviceExamples,
    Learner,
    RowAdaGrad,
    TrainingLoop,
    count_features,
    sum_losses,
    use_threads,
)
from fieldwise.solvers.sgd.epochs import DivergenceError
from fieldwise.solvers.sgd.workspace import fill_untrained
from fieldwise.training.examples import Examples
from fieldwise.training.settings import draw_seed

_DEFAULT_LEARNING_RATE = 0.002
_FM_SHARE = 0.5
"""Of DeepFM's FM during training. At 1, its fit to those rows leaves the MLP little to learn."""
_PRETRAINED_STEP, _RANDOM_STEP = 0.2, 1.0
"""The embeddings' step at the default learning rate, in their standard deviations."""
_MAX_WEIGHT = 1e6
"""An MLP with a larger weight has diverged."""
_CALIBRATION_L2 = 5.0
"""Shrinks a calibration towards its starting point, as a few dozen rows would."""
_MIN_SHARE = 1e-3
_FEW_ROWS, _CHANCE_GAIN = 100, 1.0
"""On fewer validation rows, this much of the summed loss can be gained by chance."""


@dataclass(frozen=True)
class NetworkSettings:
    """The checked parameters of an FNN or DeepFM estimator. None leaves a choice to the data."""

    is_deepfm: bool
    n_factors: int | None
    hidden_layers: tuple[int, ...]
    freeze_embeddings: bool
    pretrain: bool
    dropout: float | None
    learning_rate: float
    batch_size: int | None
    max_iter: int | None
    early_stopping: bool | None
    validation_fraction: float | None
    eval_metric: str
    device: torch.device
    n_jobs: int | None
    seed: int
    verbose: bool
    class_weight: dict[Any, float] | str | None = None

    @classmethod
    def from_params(cls, params: dict[str, Any], is_deepfm: bool) -> Self:
        """From the result of `check_params`. It checks the device too, and draws the seed."""
        known = {name: params[name] for name in params.keys() & cls.__dataclass_fields__.keys()}
        known["hidden_layers"] = tuple(map(int, params["hidden_layers"]))
        known["learning_rate"] = params["learning_rate"] or _DEFAULT_LEARNING_RATE
        known["device"] = check_device(params["device"])
        return cls(is_deepfm, seed=draw_seed(params["random_state"]), **known)


class Calibration(NamedTuple):
    """The last step of a `NetworkModule`: the weight of each term, and each output's bias."""

    shares: Tensor
    shift: Tensor


class TrainedNetwork(NamedTuple):
    network: Network
    history: list[dict[str, float]]
    best_epoch: int
    calibration: Calibration


def train_network(
    fm: Model,
    train: Examples,
    validation: Examples | None,
    settings: NetworkSettings,
    loop: TrainingLoop,
    calibration: Calibration | None = None,
) -> TrainedNetwork:
    """Train from the embeddings of `fm`. A refit takes the `calibration` of an earlier run."""
    n_weights = _check_size(fm.weights, settings.hidden_layers, loop.batch_size)
    rng = np.random.default_rng(settings.seed)
    with use_threads(settings.n_jobs, loop.batch_size * n_weights):
        learner = _NetworkLearner(fm, train, validation, settings, rng)
        history, best_epoch = loop.run(learner, rng)
    module = learner.module
    if calibration:
        module.shares, module.shift = calibration
    network = module.to_network(fm)
    is_bounded = all(weights.abs().max() < _MAX_WEIGHT for weights in module.weights)
    if not (is_bounded and network.fm.weights.are_finite()):
        raise DivergenceError("training diverged: lower learning_rate")
    if not settings.pretrain:
        fill_untrained(network.fm.weights, fm.encoder, count_features(train, fm.weights))
    return TrainedNetwork(network, history, best_epoch, Calibration(module.shares, module.shift))


def _check_size(weights: Weights, hidden_layers: tuple[int, ...], batch_size: int) -> float:
    """Raise `MemoryError` unless training fits in memory. Returns the MLP's number of weights."""
    width = weights.n_outputs + weights.factors[0].size
    sizes = np.array([weights.n_fields * width, *hidden_layers, weights.n_outputs], float)
    n_weights = float(sizes[:-1] @ sizes[1:])
    n_floats = 6 * (n_weights + batch_size * sizes.sum()) + 4 * weights.n_features * width
    purpose = f"A network with {int(sizes[0]):,} inputs and hidden layers of {hidden_layers}"
    require_memory(4 * int(n_floats), purpose, "Lower n_factors, hidden_layers or batch_size.")
    return n_weights


class _NetworkLearner(Learner):
    """Adam on the MLP, and row-wise AdaGrad on the embeddings unless they are frozen."""

    module: NetworkModule

    def __init__(
        self,
        model: Model,
        train: Examples,
        validation: Examples | None,
        settings: NetworkSettings,
        rng: np.random.Generator,
    ) -> None:
        super().__init__(model, train, validation, settings.device)
        self.settings, rows = settings, self.train.rows
        fm = FactorizationMachine.from_weights(model.weights).requires_grad_(False)
        fm_share = _FM_SHARE if settings.is_deepfm else 0
        self.module = NetworkModule(fm, settings.hidden_layers, fm_share).to(settings.device)
        sample = rows[rng.permutation(len(train))[: rows.batch_size_for(fm)]]
        intercept = model.link.best_constant(train.targets, train.sample_weight)
        embedding_std = self.module.initialise(sample, intercept, rng)
        self.calibration = Calibration(self.module.shares, self.module.shift)

        self.dropout = None
        if settings.dropout:
            counts = self.train.targets.new_tensor(count_features(train, model.weights))
            self.dropout = Dropout(settings.dropout, counts, settings.seed)
        fm.interaction.requires_grad_(settings.is_deepfm)
        self.adam = Adam(self.module)
        embeddings = [] if settings.freeze_embeddings else [fm.linear, fm.factors]
        self.adagrads = [RowAdaGrad(embedding) for embedding in embeddings]
        step = _PRETRAINED_STEP if settings.pretrain else _RANDOM_STEP
        self.embedding_rate = embedding_std * step * settings.learning_rate / _DEFAULT_LEARNING_RATE

    def step(self, indices: Tensor, batch: Batch, decay: float) -> Tensor:
        module = self.module
        entries = module.fm.entries(batch.ids, batch.values)
        trainable = [tensor.requires_grad_() for tensor in entries] if self.adagrads else []
        scores = module.combine_terms(module.compute_terms(*entries, batch, self.dropout))
        loss = self.train.compute_loss(scores, indices)
        gradients = torch.autograd.grad(loss, [*trainable, *self.adam.parameters])
        self.adam.step(gradients[len(trainable) :], decay * self.settings.learning_rate)
        if trainable:
            active = ActiveFeatures.from_batch(batch)
            for adagrad, gradient in zip(self.adagrads, gradients, strict=False):
                rate = decay * self.embedding_rate * adagrad.table.shape[1] ** 0.5
                adagrad.step(active, gradient, rate)
        return scores

    @torch.no_grad()
    def score_validation(self, validation: DeviceExamples) -> Tensor:
        """With early stopping, it calibrates on these rows first. Training goes on uncalibrated."""
        module, rows = self.module, validation.rows
        terms = torch.cat(
            [
                module.compute_terms(*module.fm.entries(batch.ids, batch.values), batch)
                for _, batch in rows.batches(rows.batch_size_for(module.fm))
            ]
        )
        if self.settings.early_stopping is False or not terms.isfinite().all():
            return module.combine_terms(terms)
        self.calibration = _calibrate(terms, module.shares, validation)
        return terms @ self.calibration.shares + self.calibration.shift

    def copy_state(self) -> dict[str, Tensor]:
        return super().copy_state() | self.calibration._asdict()


def _calibrate(terms: Tensor, shares: Tensor, validation: DeviceExamples) -> Calibration:
    """Fit the shares of `terms` (rows, outputs, terms) and a shift, as in Platt scaling.

    The MLP trains on rows that its embeddings were fitted to, so it comes out overconfident.
    """
    n_rows, n_outputs, n_terms = terms.shape
    terms, targets, sample_weight = (
        tensor.cpu().double() for tensor in (terms, validation.targets, validation.sample_weight)
    )
    start = torch.cat([shares.cpu().double(), terms.new_zeros(n_outputs)])

    @torch.enable_grad()
    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        coefficients = start.new_tensor(point, requires_grad=True)
        scores = terms @ coefficients[:n_terms] + coefficients[n_terms:]
        loss = sum_losses(validation.link, scores, targets, sample_weight)
        loss = (loss + _CALIBRATION_L2 * (coefficients - start).square().sum() / 2) / n_rows
        return loss.item(), torch.autograd.grad(loss, coefficients)[0].numpy()

    def solve(max_share: float | None) -> OptimizeResult:
        bounds = [(_MIN_SHARE, max_share)] * n_terms + [(None, None)] * n_outputs
        return minimize(objective, start.numpy(), jac=True, bounds=bounds, options={"ftol": 1e-7})

    best = solve(None)
    if n_rows < _FEW_ROWS:  # shrink towards a constant, by the share of the gain that may be chance
        constant = solve(_MIN_SHARE)
        penalty = _CALIBRATION_L2 * np.square(constant.x - start.numpy())[:n_terms].sum() / 2
        gain = (constant.fun - best.fun) * n_rows - penalty
        best.x += min(1, _CHANCE_GAIN / max(gain, 1e-9)) * (constant.x - best.x)
    coefficients = torch.from_numpy(best.x).to(shares)
    return Calibration(coefficients[:n_terms], coefficients[n_terms:])
