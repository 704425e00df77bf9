"""Train a perceptron on an FM's embeddings."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fieldwise.kernels.memory import require_memory
from fieldwise.model.model import Model
from fieldwise.model.network import Network
from fieldwise.model.weights import Weights
from fieldwise.nn.data import Batch
from fieldwise.nn.devices import using_threads
from fieldwise.nn.dropout import Dropout
from fieldwise.nn.epochs import DeviceExamples, Epochs, feature_counts, snapshot
from fieldwise.nn.losses import calibration
from fieldwise.nn.modules import FactorizationMachine
from fieldwise.nn.networks import NetworkModule
from fieldwise.nn.optimisers import Adam, RowAdaGrad, Touched
from fieldwise.solvers.sgd.epochs import DivergenceError
from fieldwise.solvers.sgd.workspace import fill_untrained
from fieldwise.training.examples import Examples

LEARNING_RATE = 0.002
_FM_SHARE = 0.5
"""Of DeepFM's FM in training. At 1, its fit to those rows leaves the perceptron little to learn."""
_EMBEDDING_STEP = 0.2
"""In spreads of the embeddings, at the default learning rate."""
_RANDOM_STEP = 1.0


@dataclass(frozen=True)
class Plan:
    hidden_layers: tuple[int, ...]
    adds_fm: bool
    freeze_embeddings: bool
    is_random: bool
    dropout: float
    learning_rate: float
    device: torch.device
    n_jobs: int | None
    seed: int
    calibration: list[float] | None = None
    """Shares and then shifts to end with, where no rows are held out to fit them."""


@dataclass(frozen=True)
class Trained:
    network: Network
    history: list[dict[str, float]]
    best_iteration: int
    calibration: list[float]


def train_network(
    start: Model, train: Examples, held: Examples | None, plan: Plan, epochs: Epochs
) -> Trained:
    rng = np.random.default_rng(plan.seed)
    with using_threads(plan.n_jobs, _checked_step_cost(start.weights, plan, epochs.batch_size)):
        learner = _Learner(start, train, held, plan, epochs, rng)
        history, best = epochs.run(learner, learner.train, learner.held, rng)
    module = learner.module
    module.load_state_dict(learner.best)
    if plan.calibration:
        numbers = module.shift.new_tensor(plan.calibration)
        module.shares, module.shift = numbers.split([len(module.shares), len(module.shift)])
    numbers = torch.cat([module.shares, module.shift])
    network = module.to_network(start)
    if not (network.fm.weights.are_finite() and all(map(_is_tame, module.weights))):
        raise DivergenceError("training diverged: lower learning_rate")
    if plan.is_random:
        fill_untrained(network.fm.weights, start.encoder, feature_counts(train, start.weights))
    return Trained(network, history, best, numbers.tolist())


def _is_tame(weights: Tensor) -> bool:
    return bool(weights.abs().max() < 1e6)


def _checked_step_cost(weights: Weights, plan: Plan, batch_size: int) -> float:
    """The multiplications of a batch's way through the layers, if the network fits in memory."""
    width = weights.n_outputs + weights.factors[0].size
    sizes = np.array([weights.n_fields * width, *plan.hidden_layers, weights.n_outputs], float)
    n_weights = float(sizes[:-1] @ sizes[1:])
    floats = 6 * (n_weights + batch_size * sizes.sum()) + 4 * weights.n_features * width
    purpose = f"A network with {int(sizes[0]):,} inputs and hidden layers of {plan.hidden_layers}"
    require_memory(4 * int(floats), purpose, "Lower n_factors, hidden_layers or batch_size.")
    return batch_size * n_weights


class _Learner:
    def __init__(
        self,
        start: Model,
        train: Examples,
        held: Examples | None,
        plan: Plan,
        epochs: Epochs,
        rng: np.random.Generator,
    ) -> None:
        self.plan, self.link, self.calibrates = plan, start.link, epochs.stop_early
        n_fields = start.weights.n_fields
        self.train = DeviceExamples(train, n_fields, plan.device)
        self.held = DeviceExamples(held, n_fields, plan.device) if held else None
        fm = FactorizationMachine.from_weights(start.weights).requires_grad_(False)
        self.module = NetworkModule(fm, plan.hidden_layers, _FM_SHARE * plan.adds_fm)
        sample = self.train.rows[rng.permutation(len(train))[: self.train.rows.batch_size_for(fm)]]
        constant = self.link.best_constant(train.targets, train.sample_weight)
        spread = self.module.to(plan.device).start(sample, constant, rng)

        self.dropout = None
        if plan.dropout:
            counts = self.train.targets.new_tensor(feature_counts(train, start.weights))
            self.dropout = Dropout(plan.dropout, counts, plan.seed)
        fm.interaction.requires_grad_(plan.adds_fm)
        self.adam = Adam(one for one in self.module.parameters() if one.requires_grad)
        self.tables = [] if plan.freeze_embeddings else [fm.linear, fm.factors]
        self.adagrads = [RowAdaGrad(table) for table in self.tables]
        step = _RANDOM_STEP if plan.is_random else _EMBEDDING_STEP
        self.step_size = spread * step * plan.learning_rate / LEARNING_RATE
        self.fitted = {"shares": self.module.shares, "shift": self.module.shift}
        self.best: dict[str, Tensor] = {}

    def step(self, chosen: Tensor, batch: Batch, fall: float) -> Tensor:
        entries = self.module.fm.entries(batch.ids, batch.values)
        moving = [one.requires_grad_() for one in entries[: len(self.tables)]]
        scores = self.module.score_terms(self.module.terms(*entries, batch, self.dropout))
        loss = self.train.loss(self.link, scores, chosen)
        gradients = torch.autograd.grad(loss, [*moving, *self.adam.parameters])
        self.adam.step(gradients[len(moving) :], fall * self.plan.learning_rate)
        if moving:
            touched = Touched.of(batch)
            for adagrad, gradient in zip(self.adagrads, gradients, strict=False):
                rate = fall * self.step_size * adagrad.table.shape[1] ** 0.5
                adagrad.step(touched, gradient, rate)
        return scores

    @torch.no_grad()
    def held_scores(self) -> Tensor:
        assert self.held
        module, held = self.module, self.held
        batches = held.rows.batches(held.rows.batch_size_for(module.fm))
        terms = torch.cat([module.terms(*module.fm.entries(*one[:2]), one) for _, one in batches])
        if not (self.calibrates and terms.isfinite().all()):
            return module.score_terms(terms)
        shares, shift = calibration(
            self.link.loss, terms, module.shares, held.targets, held.sample_weight
        )
        self.fitted = {"shares": shares, "shift": shift}
        return terms @ shares + shift

    def keep(self) -> None:
        self.best = snapshot(self.module) | self.fitted
