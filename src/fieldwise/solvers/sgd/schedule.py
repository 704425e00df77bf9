"""Step sizes and penalties: their defaults, and how they move during training.

Good values differ a hundredfold between tables, so the defaults follow three measurements:

- the length of a row, since more terms share each error;
- σ, the typical slope of the loss: noisy targets need small steps and strong penalties;
- the size of the factors, since large ones need long steps to get there.

The constants were fitted on held-out training rows of ten real and generated tables of 2 to 39
columns, and are in units of a row of 10 ids and σ = 0.4.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fieldwise.solvers.sgd.kernel import Step, Steps

_FINAL_RATE = 0.2
"""The step falls to this share within each epoch, so that an epoch ends on quiet weights."""
_LEAST_CLASS_SQUARE = 0.02
"""Separable classes drive σ to zero, and would get ever longer steps and surer scores."""


class _Law(NamedTuple):
    """A default of `scale * length ** length_power * σ ** noise_power`."""

    scale: float
    length_power: float
    noise_power: float


class _Defaults(NamedTuple):
    linear_rate: _Law
    rate: _Law
    linear_l2: _Law
    l2: _Law
    linear_braking: _Law
    braking: _Law
    spread: _Law
    count_power: float
    """A feature in n rows pays `l2 * n ** (1 - count_power)`: 1 is a plain ridge penalty."""
    growth: float
    """The step is multiplied by √(1 + growth * a vector's squared length)."""
    cooling: float
    """On noisy rows, each epoch past the second multiplies the step by as little as this."""


_FM = _Defaults(
    linear_rate=_Law(0.08, -0.7, -0.2),
    rate=_Law(0.4, -0.2, -0.8),
    linear_l2=_Law(2.1, 0.2, 1.3),
    l2=_Law(15, 1.4, 2),
    linear_braking=_Law(0.36, 0.2, 0),
    braking=_Law(0.9, -0.15, 0),
    spread=_Law(0.03, -0.35, 0),
    count_power=1,
    growth=15,
    cooling=0.5,
)
_DEFAULTS = {
    "linear": _FM._replace(linear_rate=_Law(0.2, -0.7, -0.5), rate=_Law(0.2, -0.7, -0.5)),
    "poly2": _FM._replace(rate=_Law(0.1, -1.4, -1), l2=_Law(10, 1.5, 1.7)),
    "ffm": _Defaults(
        linear_rate=_Law(0.11, -0.6, 0),
        rate=_Law(0.29, -0.55, -0.45),
        linear_l2=_Law(1.0, 0.6, 1.3),
        l2=_Law(0.41, 0.15, 1.3),
        linear_braking=_Law(1.6, 0.45, 0),
        braking=_Law(0.21, -0.55, 0),
        spread=_Law(0.05, -0.9, 0),
        count_power=0.5,
        growth=4,
        cooling=0.2,
    ),
}


@dataclass(frozen=True)
class Hyperparameters:
    """The user's settings; where one is None, its default times the matching multiplier."""

    learning_rate: float | None
    l1: float
    l2: float | None
    fit_linear: bool
    rate_multiplier: float = 1.0
    l2_multiplier: float = 1.0


@dataclass
class Schedule:
    hyperparameters: Hyperparameters
    model: str
    solver: str
    is_regression: bool
    n_rows: int
    row_size: float
    """The mean of Σx² over a row: for ids, the number of columns."""
    slope_square: float
    """σ², a running mean."""
    mean_squared_norm: float = 0.0
    """The mean squared length of the vectors in a row."""
    _cooling: float = 1.0

    def __post_init__(self) -> None:
        self.slope_square = max(self.slope_square, 1e-4)
        # Where a class is rare, σ is small from the start, but not because the data is clean.
        self._least_square = max(self.slope_square / 100, 0.05 - self.slope_square)
        if not self.is_regression:
            self._least_square = max(self._least_square, _LEAST_CLASS_SQUARE)
        self._defaults = _DEFAULTS.get(self.model, _FM)
        self._length = max(self.row_size, 2.0) / 10
        # Longer steps make longer vectors, and on separable classes nothing else stops that.
        is_free = self.is_regression or self.model not in ("fm", "fwfm")
        self._most_rate = np.inf if is_free else 6 / max(1, self._length) ** 2 + 0.25

    @property
    def init_std(self) -> float:
        return self._default(self._defaults.spread)

    def penalty_shares(self, counts: np.ndarray) -> np.ndarray:
        """The share of `l2` that items in `counts` rows pay at each visit."""
        power = self._defaults.count_power if self.hyperparameters.l2 is None else 1
        return 1 / np.maximum(counts, 1).astype(np.float32) ** power

    def start_epoch(self, epoch: int, unexplained: float, n_weights: int) -> None:
        """`unexplained` is the first epoch's loss over a constant's.

        Where it is high and weights far outnumber rows, later epochs mostly learn rows by heart.
        """
        noisiness = min(1, max(0, (unexplained - 0.6) / 0.25))
        room = min(1, max(0, (n_weights / self.n_rows - 2) / 6))
        if self.hyperparameters.learning_rate is None:
            self._cooling = self._defaults.cooling ** (noisiness * room * max(0, epoch - 2))

    def observe(self, summed_squares: float, n_rows: int) -> None:
        """Take in the summed squared slopes of the rows just trained on."""
        weight = min(1.0, 4 * n_rows / max(self.n_rows, 200))
        self.slope_square += weight * (summed_squares / n_rows - self.slope_square)

    def _default(self, law: _Law) -> float:
        noise = min(max(self.slope_square, self._least_square), 4) ** 0.5 / 0.4
        return law.scale * self._length**law.length_power * noise**law.noise_power

    def learning_rates(self) -> tuple[float, float]:
        """The steps for linear and for interaction weights at the start of an epoch."""
        if self.hyperparameters.learning_rate is not None:
            return self.hyperparameters.learning_rate, self.hyperparameters.learning_rate
        linear, rate = map(self._default, (self._defaults.linear_rate, self._defaults.rate))
        if self.solver == "sgd":  # its steps never shrink with the gradients
            scale = 0.05 if self.is_regression else 0.2
            linear, rate = scale * min(linear, 0.5), scale * min(rate, 0.5)
        else:
            rate *= (1 + self._defaults.growth * min(self.mean_squared_norm, 25)) ** 0.5
            rate *= 1.4 if self.is_regression else 1
        multiplier = self.hyperparameters.rate_multiplier
        return linear * multiplier, min(rate * multiplier, self._most_rate)

    def penalties(self) -> tuple[float, float]:
        """`l2` for linear and for interaction weights."""
        if self.hyperparameters.l2 is not None:
            return self.hyperparameters.l2, self.hyperparameters.l2
        linear, l2 = map(self._default, (self._defaults.linear_l2, self._defaults.l2))
        return linear * self.hyperparameters.l2_multiplier, l2 * self.hyperparameters.l2_multiplier

    def steps(self, share_of_epoch: float) -> Steps:
        fall = (1 - (1 - _FINAL_RATE) * share_of_epoch) * self._cooling

        (linear_rate, rate), (linear_l2, l2) = self.learning_rates(), self.penalties()
        linear_braking = braking = 1.0
        if self.hyperparameters.learning_rate is None:
            linear_braking = self._default(self._defaults.linear_braking)
            braking = self._default(self._defaults.braking)
        own_rate, l1, single = (
            linear_rate * self.hyperparameters.fit_linear,
            self.hyperparameters.l1,
            np.float32,
        )
        return Steps(
            linear=Step(*map(single, (own_rate * fall, linear_l2, own_rate * l1, linear_braking))),
            interactions=Step(*map(single, (rate * fall, l2, rate * l1, braking))),
            shared=Step(*map(single, (linear_rate * fall, 0, 0, linear_braking))),
        )
