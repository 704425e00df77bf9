"""What FMs and networks share to train in PyTorch: the epoch loop, the losses and optimisers."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, NoReturn, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.adam import adam

from fieldwise.kernels.threads import resolve_n_jobs
from fieldwise.model.losses import Link
from fieldwise.model.model import Model
from fieldwise.model.weights import Weights
from fieldwise.nn.data import Batch, DeviceRows
from fieldwise.nn.layers import FieldEmbedding
from fieldwise.nn.modules import as_array
from fieldwise.progress import Progress
from fieldwise.solvers.sgd.epochs import DivergenceError
from fieldwise.training.examples import Examples
from fieldwise.training.validation import EarlyStopping, Measure

_FINAL_DECAY = 0.2
"""In each epoch the learning rate decays linearly to this fraction, to end with little noise."""
_PATIENCE_STEPS = 150
"""The patience of early stopping, in batches."""
_MIN_THREADED_STEP_COST = 1e8
"""In cheaper steps, threads spend as long waking as they save."""


class DeviceExamples:
    """Examples with a copy of their rows, targets and weights on a device."""

    def __init__(self, examples: Examples, model: Model, device: torch.device) -> None:
        self.examples, self.link = examples, model.link
        self.rows = DeviceRows(examples.rows, model.weights.n_fields, device)
        self.targets = torch.tensor(examples.targets, dtype=torch.float32, device=device)
        self.sample_weight = self.targets.new_tensor(examples.sample_weight)

    def compute_loss(self, scores: Tensor, indices: Tensor) -> Tensor:
        """The summed loss of a batch."""
        return sum_losses(self.link, scores, self.targets[indices], self.sample_weight[indices])

    def measure(self, scores: Tensor, metric: str) -> Measure:
        return Measure.from_scores(as_array(scores), self.examples, self.link, metric)


class Learner(ABC):
    """A module with its optimisers and its rows: what the `TrainingLoop` trains."""

    module: nn.Module

    def __init__(
        self, model: Model, train: Examples, validation: Examples | None, device: torch.device
    ) -> None:
        self.train = DeviceExamples(train, model, device)
        self.validation = DeviceExamples(validation, model, device) if validation else None

    @abstractmethod
    def step(self, indices: Tensor, batch: Batch, decay: float) -> Tensor:
        """Train on a batch at `decay` times the learning rate; return its scores before that."""

    @abstractmethod
    def score_validation(self, validation: DeviceExamples) -> Tensor:
        """The scores (rows, outputs) of the validation rows."""

    def copy_state(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self.module.state_dict().items()}


@dataclass(frozen=True)
class TrainingLoop:
    """Epochs of shuffled mini-batches, with early stopping."""

    max_iter: int | None
    batch_size: int
    early_stopping: bool
    eval_metric: str
    progress: Progress
    overfits_fast: bool
    """True for a network, which gets fewer epochs and less patience than an FM."""

    def run(self, learner: Learner, rng: np.random.Generator) -> tuple[list[dict[str, float]], int]:
        """Train, and leave the module at its best epoch. Returns the history and that epoch."""
        train, validation = learner.train, learner.validation
        stopping, stops_when_worse = self._plan_stopping(train, validation)
        self.progress.start("Training in PyTorch", stopping.max_epochs * len(train.rows))
        history: list[dict[str, float]] = []
        for epoch in range(1, stopping.max_epochs + 1):
            start_time = time.perf_counter()
            measure = train.measure(self._run_epoch(learner, rng), "loss")
            metrics = {"epoch": epoch, "train_loss": train.link.to_user_loss(measure.loss)}
            if validation and np.isfinite(measure.loss):
                measure = validation.measure(learner.score_validation(validation), self.eval_metric)
                metrics |= measure.metrics
            if not np.isfinite(measure.loss):
                raise DivergenceError(f"training diverged in epoch {epoch}: lower learning_rate")
            history.append(metrics | {"seconds": time.perf_counter() - start_time})
            self.progress.report(history[-1])
            if stopping.update(epoch, measure):
                best_state = learner.copy_state()
            is_overfitting = stops_when_worse and stopping.best.clearly_beats(measure)
            if is_overfitting or stopping.should_stop(epoch):
                break
        learner.module.load_state_dict(best_state)
        return history, stopping.best_epoch

    def _plan_stopping(
        self, train: DeviceExamples, validation: DeviceExamples | None
    ) -> tuple[EarlyStopping, bool]:
        """The stopping rule, and whether the first significantly worse epoch also ends the run."""
        n_steps = math.ceil(len(train.rows) / self.batch_size)
        min_epochs, min_patience = (2, 2) if self.overfits_fast else (10, 3)
        fixed_epochs = int(np.clip(min_epochs * 100 // n_steps, min_epochs, 15 * min_epochs))
        max_epochs = self.max_iter or (100 if self.early_stopping else fixed_epochs)
        patience = max(min_patience, min(10, round(_PATIENCE_STEPS / n_steps)))
        stopping = EarlyStopping(self.early_stopping, max_epochs, patience)
        if not (self.overfits_fast and self.early_stopping and self.eval_metric == "loss"):
            return stopping, False  # the two rules below are for a network's loss, and not its AUC
        if validation and train.link.is_classifier:
            # If a few validation rows are all classified correctly, more confidence always gains.
            stopping.min_gain = 0.5 / len(validation.rows)
        return stopping, patience == min_patience  # the epochs are long

    def _run_epoch(self, learner: Learner, rng: np.random.Generator) -> Tensor:
        """Returns each row's score from just before the step on it."""
        train, n_rows = learner.train, len(learner.train.rows)
        scores = train.targets.new_empty(n_rows, train.link.n_outputs)
        batches = train.rows.batches(self.batch_size, rng.permutation(n_rows))
        for step, (indices, batch) in enumerate(batches):
            decay = 1 - (1 - _FINAL_DECAY) * step * self.batch_size / n_rows
            with torch.enable_grad():
                scores.index_copy_(0, indices, learner.step(indices, batch, decay).detach())
            self.progress.advance(len(indices))
        return scores


def choose_batch_size(n_rows: int) -> int:
    return int(np.clip(2 * n_rows**0.5, 16, 4096))


def refuse_out_of_core(n_rows: int) -> NoReturn:
    raise MemoryError(
        f"PyTorch trains on rows that are in memory, and these {n_rows:,} take more than the "
        "files' memory allows: raise it (--memory), or train on fewer rows"
    )


@contextmanager
def use_threads(n_jobs: int | None, step_cost: float) -> Iterator[None]:
    """Set PyTorch's thread count. `step_cost` is one batch's, in multiply-adds of a matmul."""
    previous = torch.get_num_threads()
    is_serial = n_jobs is None and step_cost < _MIN_THREADED_STEP_COST
    torch.set_num_threads(1 if is_serial else resolve_n_jobs(n_jobs))
    try:
        yield
    finally:
        torch.set_num_threads(previous)


def count_features(examples: Examples, weights: Weights) -> np.ndarray:
    """The number of rows that hold each feature."""
    return np.bincount(examples.rows.features, minlength=weights.n_features)


def randomise_weights(
    weights: Weights, train: Examples, std: float, seed: int, with_linear: bool
) -> None:
    """Draw normal factors, and optionally linear weights, for the features that `train` holds."""
    rng, seen = np.random.default_rng(seed), np.flatnonzero(count_features(train, weights))
    for array in [weights.factors, weights.linear] if with_linear else [weights.factors]:
        array[seen] = std * rng.standard_normal((len(seen), *array.shape[1:]), np.float32)


def sum_losses(link: Link, scores: Tensor, targets: Tensor, sample_weight: Tensor) -> Tensor:
    """The link's weighted loss, up to a constant, of scores (rows, outputs) in kernel units."""
    if link.loss == "softmax":
        losses = functional.cross_entropy(scores, targets.long(), reduction="none")
    elif link.loss == "logistic":
        logits = scores[:, 0]
        losses = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    elif link.loss == "poisson":
        losses = functional.poisson_nll_loss(scores[:, 0], targets, reduction="none")
    else:
        losses = functional.mse_loss(scores[:, 0], targets, reduction="none") / 2
    return losses @ sample_weight


class ActiveFeatures(NamedTuple):
    """The distinct features of a batch."""

    features: Tensor
    inverse: Tensor
    """Each entry's position in `features`."""
    values: Tensor | None
    """Each entry's value, as a column."""

    @classmethod
    def from_batch(cls, batch: Batch) -> Self:
        features, inverse = torch.unique(batch.ids.flatten(), return_inverse=True)
        return cls(features, inverse, None if batch.values is None else batch.values.view(-1, 1))


class RowAdaGrad:
    """Sparse row-wise AdaGrad: one accumulator per feature, and a step touches only active rows."""

    def __init__(
        self,
        embedding: FieldEmbedding,
        initial_accumulator: float | None = None,
        max_step: float = math.inf,
    ) -> None:
        """`initial_accumulator` defaults to the mean squared gradient of the first batch's entries.

        `max_step` clips the norm of a vector's update.
        """
        self.table = embedding.weight.detach()
        self._initial_accumulator, self._max_step = initial_accumulator, max_step
        self._accumulators = self.table.new_zeros(len(self.table))

    def step(
        self, active: ActiveFeatures, gradients: Tensor, rate: float, l2: Tensor | None = None
    ) -> None:
        """`gradients` are with respect to each entry's vᵢxᵢ; `l2` has a penalty per feature."""
        features, inverse, values = active
        gradients = gradients.reshape(len(inverse), self.table.shape[1])
        gradients = gradients if values is None else gradients * values
        if self._initial_accumulator is None:
            mean_square = float(gradients.square().sum()) / max(1, len(inverse))
            self._initial_accumulator = mean_square + 1e-12
        by_feature = gradients.new_zeros(len(features), gradients.shape[1])
        by_feature.index_add_(0, inverse, gradients)
        squares = (by_feature * by_feature).sum(1)
        accumulators = self._accumulators.index_select(0, features) + squares
        self._accumulators.index_copy_(0, features, accumulators)
        clipping = squares * (rate / self._max_step) ** 2
        divisors = torch.maximum(accumulators + self._initial_accumulator, clipping)
        step_sizes = (rate * divisors.rsqrt())[:, None]
        rows = self.table.index_select(0, features)
        if l2 is not None:
            rows *= (1 - step_sizes * l2[:, None]).clamp_(min=0)
        self.table.index_copy_(0, features, rows.addcmul_(by_feature, step_sizes, value=-1))


class Adam:
    """PyTorch's fused Adam step, without `torch.optim.Adam`, which takes two seconds to import."""

    def __init__(self, module: nn.Module) -> None:
        """It updates those of the module's parameters that require gradients."""
        self.parameters: list[Tensor] = [
            tensor for tensor in module.parameters() if tensor.requires_grad
        ]
        self._first_moments = [torch.zeros_like(tensor) for tensor in self.parameters]
        self._second_moments = [torch.zeros_like(tensor) for tensor in self.parameters]
        self._step_counts = [tensor.new_zeros(()) for tensor in self.parameters]

    @torch.no_grad()
    def step(self, gradients: Iterable[Tensor], rate: float) -> None:
        adam(
            self.parameters,
            [gradient.contiguous() for gradient in gradients],
            self._first_moments,
            self._second_moments,
            [],
            self._step_counts,
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.99,
            lr=rate,
            weight_decay=0,
            eps=1e-8,
            maximize=False,
        )
