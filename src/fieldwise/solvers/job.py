"""What a solver is asked to do, and what it gives back."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fieldwise.encoding.encoder import Encoder
from fieldwise.model.losses import Link
from fieldwise.model.model import Model
from fieldwise.progress import Progress
from fieldwise.solvers.examples import Examples
from fieldwise.solvers.spill import Spill

IMPORTED = "imported"
"""The solver of a model that another tool trained."""


@dataclass(frozen=True)
class Job:
    """The data, and the estimator's checked settings; None leaves a choice to the solver."""

    model: str
    solver: str
    n_factors: int | None
    max_iter: int | None
    learning_rate: float | None
    l1: float
    l2: float | None
    fit_linear: bool
    early_stopping: bool | None
    validation_fraction: float | None
    eval_metric: str
    n_threads: int
    lock_free: bool
    """Whether threads may race, at the price of a fit that does not repeat exactly."""
    seed: int
    progress: Progress
    encoder: Encoder
    link: Link
    train: Examples
    validation: Examples | None
    spill: Spill | None = None
    """All training rows, if they do not fit in memory; `train` is then an even sample of them."""
    checkpoint: Path | None = None
    """A folder to save each epoch in."""
    left_out: tuple[str, ...] = ()
    """The names of side tables that `train` lacks, for a solver that reads them by id."""

    @cached_property
    def constant_loss(self) -> float:
        """The loss of the best constant prediction, as `history_` reports losses."""
        targets, weights = self.train.targets, self.train.sample_weight
        if self.link.is_classifier:
            shares = np.bincount(targets.astype(np.intp), weights) / weights.sum()
            return max(1e-9, float(-shares @ np.log(shares + 1e-300)))
        losses = self.link.row_losses(np.zeros((len(targets), 1)), targets)
        return self.link.to_user_loss(max(1e-9, np.average(losses, weights=weights)))


@dataclass(frozen=True)
class Fit:
    model: Model
    solver: str
    history: list[dict[str, float]]
    best_iteration: int
    chosen: dict[str, Any] = field(default_factory=dict)
    """Settings as they were used, for the summary and for `partial_fit`."""
    state: dict[str, np.ndarray] = field(default_factory=dict)
    """The solver's own arrays, for `partial_fit`."""
