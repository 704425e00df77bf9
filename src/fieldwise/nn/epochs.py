"""The training loop on a device: epochs of batches, and early stopping."""

import time
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from fieldwise.model.losses import Link
from fieldwise.model.weights import Weights
from fieldwise.nn.data import Batch, DeviceRows
from fieldwise.nn.losses import summed_loss
from fieldwise.nn.modules import as_array
from fieldwise.progress import Progress
from fieldwise.solvers.sgd.epochs import DivergenceError
from fieldwise.training.examples import Examples
from fieldwise.training.validation import UNMEASURED, Measure

_FINAL_RATE = 0.2
"""Steps fall to this share within each epoch, so that an epoch ends on quiet weights."""
_PATIENT_STEPS = 150
_LEAST_GAIN = 2e-4
"""Of the metric; smaller gains are kept, but do not earn further epochs."""


class DeviceExamples:
    def __init__(self, examples: Examples, n_fields: int, device: torch.device) -> None:
        self.examples, self.rows = examples, DeviceRows(examples.rows, n_fields, device)
        self.targets, self.sample_weight = (
            torch.tensor(array, dtype=torch.float32, device=device)
            for array in (examples.targets, examples.sample_weight)
        )

    def loss(self, link: Link, scores: Tensor, chosen: Tensor) -> Tensor:
        return summed_loss(link.loss, scores, self.targets[chosen], self.sample_weight[chosen])


def feature_counts(examples: Examples, weights: Weights) -> np.ndarray:
    """The rows that hold each feature."""
    return np.bincount(examples.rows.features, minlength=weights.n_features)


def randomise(
    weights: Weights, train: Examples, spread: float, seed: int, with_linear: bool
) -> None:
    """Draw the factors of the features that `train` holds."""
    rng, used = np.random.default_rng(seed), np.flatnonzero(feature_counts(train, weights))
    for array in [weights.factors, *[weights.linear] * with_linear]:
        array[used] = spread * rng.standard_normal((len(used), *array.shape[1:]), np.float32)


class Learner(Protocol):
    def step(self, chosen: Tensor, batch: Batch, fall: float) -> Tensor:
        """Train on a batch at `fall` times the full steps; return its scores before that."""

    def held_scores(self) -> Tensor:
        """The scores of the held-out rows."""

    def keep(self) -> None:
        """Take the present weights as the best."""


def default_batch_size(n_rows: int) -> int:
    return int(np.clip(2 * n_rows**0.5, 16, 4096))


def snapshot(module: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


@dataclass(frozen=True)
class Epochs:
    link: Link
    max_iter: int | None
    batch_size: int
    stop_early: bool
    eval_metric: str
    progress: Progress
    overfits_fast: bool
    """A network does: where its epochs are long, the first clear loss ends the run."""

    def run(
        self,
        learner: Learner,
        train: DeviceExamples,
        held: DeviceExamples | None,
        rng: np.random.Generator,
    ) -> tuple[list[dict[str, float]], int]:
        """The history, and the epoch that the learner kept."""
        n_steps = -(-len(train.rows) // self.batch_size)
        n_epochs = self.max_iter or (100 if self.stop_early else self._blind_epochs(n_steps))
        patience = min(10, round(_PATIENT_STEPS / n_steps))
        is_impatient = self.overfits_fast and self.stop_early and patience <= 2
        is_impatient &= self.eval_metric == "loss"  # AUC has no measure of chance
        patience = max(patience, 2 if self.overfits_fast else 3)
        # Where a few held-out rows are all classed rightly, growing ever surer keeps gaining.
        floor = 0.5 / len(held.rows) if held and self.link.is_classifier else 0
        floor *= self.overfits_fast and self.eval_metric == "loss"
        self.progress.start("Training in PyTorch", n_epochs * len(train.rows))
        history: list[dict[str, float]] = []
        least, best, last_gain = UNMEASURED, 0, 0
        for epoch in range(1, n_epochs + 1):
            began = time.perf_counter()
            measure = self._measure(self._epoch(learner, train, rng), train, "loss")
            figures = {"epoch": epoch, "train_loss": self.link.to_user_loss(measure.loss)}
            if held and np.isfinite(measure.loss):
                measure = self._measure(learner.held_scores(), held, self.eval_metric)
                figures |= measure.metrics
            if not np.isfinite(measure.loss):
                raise DivergenceError(f"training diverged in epoch {epoch}: lower learning_rate")
            history.append(figures | {"seconds": time.perf_counter() - began})
            self.progress.report(history[-1])
            gain = least.loss - measure.loss
            if not self.stop_early or gain > max(floor, _LEAST_GAIN * abs(measure.loss)):
                last_gain = epoch
            if gain > 0 if self.stop_early else epoch == n_epochs:
                least, best = measure, epoch
                learner.keep()
            if epoch - last_gain >= patience or (is_impatient and least.clearly_beats(measure)):
                break
        return history, best

    def _blind_epochs(self, n_steps: int) -> int:
        """How long to train with no rows to stop on."""
        least = 2 if self.overfits_fast else 10
        return int(np.clip(least * 100 // n_steps, least, 15 * least))

    def _epoch(self, learner: Learner, train: DeviceExamples, rng: np.random.Generator) -> Tensor:
        """Each row's score on the way."""
        n_rows = len(train.rows)
        scores = train.targets.new_empty(n_rows, self.link.n_outputs)
        batches = train.rows.batches(self.batch_size, rng.permutation(n_rows))
        for number, (chosen, batch) in enumerate(batches):
            fall = 1 - (1 - _FINAL_RATE) * number * self.batch_size / n_rows
            with torch.enable_grad():
                scores.index_copy_(0, chosen, learner.step(chosen, batch, fall).detach())
            self.progress.advance(len(chosen))
        return scores

    def _measure(self, scores: Tensor, rows: DeviceExamples, metric: str) -> Measure:
        return Measure.from_scores(as_array(scores), rows.examples, self.link, metric)
