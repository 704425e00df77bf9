"""The learning-rate schedule, and the defaults of the learning rates and L2 penalties.

Good values differ a hundredfold between tables, so the defaults follow three measurements:

- the length of a row, since more terms share each error;
- σ, the root mean square of d loss / d score: noisy targets need small steps and strong penalties;
- the norm of the factor vectors, since large ones need long steps to get there.

The constants were fitted on held-out training rows of ten real and generated tables of 2 to 39
columns, and are in units of a row of 10 ids and σ = 0.4.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from fieldwise.solvers.sgd.kernel import Step, Steps
from fieldwise.training.settings import Settings

_FINAL_RATE_SHARE = 0.2
"""The learning rate decays linearly to this share within each epoch, and then restarts."""
_MAX_FITTED_LENGTH = 39
_MAX_NEWTON_STEPS = 2
"""How far the linear weights may move a row's score at default rates, and so may the others."""
_MIN_CLASSIFIER_SQUARED_GRADIENT = 0.02
"""Separable classes drive σ to zero, and would get ever longer steps and more confident scores."""


class _PowerLaw(NamedTuple):
    """A default of `scale * length ** length_power * σ ** noise_power`."""

    scale: float
    length_power: float
    noise_power: float


class _Defaults(NamedTuple):
    """A model's defaults. Names without `linear_` are for its interaction weights."""

    linear_rate: _PowerLaw
    rate: _PowerLaw
    linear_l2: _PowerLaw
    l2: _PowerLaw
    linear_accumulator_scale: _PowerLaw
    accumulator_scale: _PowerLaw
    init_std: _PowerLaw
    count_power: float
    """A feature in n rows pays `l2 * n ** (1 - count_power)`: 1 is a plain ridge penalty."""
    norm_gain: float
    """The learning rate is multiplied by √(1 + norm_gain * the vectors' mean squared norm)."""
    epoch_decay: float
    """On noisy rows, each epoch past the second multiplies the rates by as little as this."""


_FM = _Defaults(
    linear_rate=_PowerLaw(0.08, -0.7, -0.2),
    rate=_PowerLaw(0.4, -0.2, -0.8),
    linear_l2=_PowerLaw(2.1, 0.2, 1.3),
    l2=_PowerLaw(15, 1.4, 2),
    linear_accumulator_scale=_PowerLaw(0.36, 0.2, 0),
    accumulator_scale=_PowerLaw(0.9, -0.15, 0),
    init_std=_PowerLaw(0.03, -0.35, 0),
    count_power=1,
    norm_gain=15,
    epoch_decay=0.5,
)
_DEFAULTS = {
    "linear": _FM._replace(linear_rate=_PowerLaw(0.2, -0.7, -0.5), rate=_PowerLaw(0.2, -0.7, -0.5)),
    "poly2": _FM._replace(rate=_PowerLaw(0.1, -1.4, -1), l2=_PowerLaw(10, 1.5, 1.7)),
    "ffm": _Defaults(
        linear_rate=_PowerLaw(0.11, -0.6, 0),
        rate=_PowerLaw(0.29, -0.55, -0.45),
        linear_l2=_PowerLaw(1.0, 0.6, 1.3),
        l2=_PowerLaw(0.41, 0.15, 1.3),
        linear_accumulator_scale=_PowerLaw(1.6, 0.45, 0),
        accumulator_scale=_PowerLaw(0.21, -0.55, 0),
        init_std=_PowerLaw(0.05, -0.9, 0),
        count_power=0.5,
        norm_gain=4,
        epoch_decay=0.2,
    ),
}


@dataclass(frozen=True)
class Hyperparameters:
    """The user's settings. Where one is None, its default times the matching multiplier applies."""

    learning_rate: float | None
    l1: float
    l2: float | None
    fit_linear: bool
    rate_multiplier: float = 1.0
    l2_multiplier: float = 1.0

    @classmethod
    def from_settings(cls, settings: Settings, *multipliers: float) -> Self:
        learning_rate, l1, l2 = settings.learning_rate, settings.l1, settings.l2
        return cls(learning_rate, l1, l2, settings.fit_linear, *multipliers)


@dataclass
class Schedule:
    """Gives the learning rates and penalties at each point of a run, from what it has observed."""

    hyperparameters: Hyperparameters
    model: str
    solver: str
    is_regression: bool
    n_rows: int
    row_size: float
    """The mean of Σx² over a row: for ids, the number of columns."""
    n_dense_features: int
    """Those that nearly all rows hold."""
    mean_squared_gradient: float
    """σ², as a moving average."""
    mean_squared_norm: float = 0.0
    """Of the factor vectors in a row."""

    def __post_init__(self) -> None:
        variance = self.mean_squared_gradient = max(self.mean_squared_gradient, 1e-4)
        # Where a class is rare, σ is small from the start, but not because the data is clean.
        self._gradient_floor = max(variance / 100, 0.05 - variance)
        if not self.is_regression:
            self._gradient_floor = max(self._gradient_floor, _MIN_CLASSIFIER_SQUARED_GRADIENT)
        self._defaults = _DEFAULTS.get(self.model, _FM)
        self._length = max(self.row_size, 2.0) / 10
        # Longer steps make longer vectors, and on separable classes nothing else stops that.
        is_capped = not self.is_regression and self.model in ("fm", "fwfm")
        self._max_rate = 6 / max(1, self._length) ** 2 + 0.25 if is_capped else np.inf
        self._epoch_decay = 1.0

    @property
    def init_std(self) -> float:
        """The standard deviation of the initial factors."""
        return self._evaluate(self._defaults.init_std)

    def compute_penalty_shares(self, counts: np.ndarray) -> np.ndarray:
        """The share of `l2` that an item pays in each of the `counts` rows that hold it."""
        power = self._defaults.count_power if self.hyperparameters.l2 is None else 1
        return 1 / np.maximum(counts, 1).astype(np.float32) ** power

    def start_epoch(self, epoch: int, relative_loss: float, n_weights: int) -> None:
        """Decay the default learning rates where later epochs would mostly overfit.

        They do if weights far outnumber rows and the target is noisy, which shows in a high
        `relative_loss`: the first epoch's loss over that of the best constant.
        """
        noisiness = min(1, max(0, (relative_loss - 0.6) / 0.25))
        capacity = min(1, max(0, (n_weights / self.n_rows - 2) / 6))
        if self.hyperparameters.learning_rate is None:
            power = noisiness * capacity * max(0, epoch - 2)
            self._epoch_decay = self._defaults.epoch_decay**power

    def observe(self, squared_gradient_sum: float, n_rows: int) -> None:
        """Update σ² with the rows that were just trained on."""
        weight, mean = min(1.0, 4 * n_rows / max(self.n_rows, 200)), squared_gradient_sum / n_rows
        self.mean_squared_gradient += weight * (mean - self.mean_squared_gradient)

    def compute_learning_rates(self) -> tuple[float, float]:
        """For linear and for interaction weights, at the start of an epoch."""
        if (rate := self.hyperparameters.learning_rate) is not None:
            return rate, rate
        linear_rate, rate = map(self._evaluate, (self._defaults.linear_rate, self._defaults.rate))
        # The law is for ids. It would leave hundreds of dense columns far from converged.
        linear_rate *= max(1, self.n_dense_features / _MAX_FITTED_LENGTH) ** 0.35
        if self.solver == "sgd":  # its steps do not adapt to the gradients
            scale = 0.05 if self.is_regression else 0.2
            linear_rate, rate = scale * min(linear_rate, 0.5), scale * min(rate, 0.5)
        else:
            rate *= (1 + self._defaults.norm_gain * min(self.mean_squared_norm, 25)) ** 0.5
            rate *= 1.4 if self.is_regression else 1
        multiplier = self.hyperparameters.rate_multiplier
        return linear_rate * multiplier, min(rate * multiplier, self._max_rate)

    def compute_penalties(self) -> tuple[float, float]:
        """`l2` for linear and for interaction weights."""
        if (l2 := self.hyperparameters.l2) is not None:
            return l2, l2
        linear_l2, l2 = map(self._evaluate, (self._defaults.linear_l2, self._defaults.l2))
        multiplier = self.hyperparameters.l2_multiplier
        return linear_l2 * multiplier, l2 * multiplier

    def compute_steps(self, epoch_fraction: float) -> Steps:
        """The training kernel's hyperparameters, when `epoch_fraction` of the epoch is done."""
        decay = (1 - (1 - _FINAL_RATE_SHARE) * epoch_fraction) * self._epoch_decay
        shared_rate, rate = self.compute_learning_rates()
        linear_l2, l2 = self.compute_penalties()
        linear_scale, scale, limit = 1.0, 1.0, math.inf
        if self.hyperparameters.learning_rate is None:
            limit = _MAX_NEWTON_STEPS
            linear_scale = self._evaluate(self._defaults.linear_accumulator_scale)
            scale = self._evaluate(self._defaults.accumulator_scale)
        linear_rate, l1 = shared_rate * self.hyperparameters.fit_linear, self.hyperparameters.l1
        return Steps(
            linear=_to_step(linear_rate * decay, linear_l2, linear_rate * l1, linear_scale, limit),
            interactions=_to_step(rate * decay, l2, rate * l1, scale, limit),
            shared=_to_step(shared_rate * decay, 0, 0, linear_scale),
        )

    def _evaluate(self, law: _PowerLaw) -> float:
        noise = min(max(self.mean_squared_gradient, self._gradient_floor), 4) ** 0.5 / 0.4
        return law.scale * self._length**law.length_power * noise**law.noise_power


def _to_step(*values: float) -> Step:
    return Step(*map(np.float32, values))
