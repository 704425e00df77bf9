"""Step sizes and penalties: their defaults, and how they move during training.

A feature seen in n rows is penalised by `l2 * √n * |θ|² / 2`, on the summed loss. Noise gives its
gradient a size of σ√n, where σ is the typical slope of the loss, so a default `l2` of about σ
removes what noise alone would build and keeps the rest, for rare and frequent features alike. σ is
measured as training goes. The constants were fitted on held-out training rows of ten real and
generated tables, of 2 to 39 columns.
"""

from dataclasses import dataclass

import numpy as np

from fieldwise.solvers.gradient.rules import Step, Steps

_FINAL_RATE = 0.2
"""The step falls to this share within each epoch, so that an epoch ends on quiet weights."""


@dataclass(frozen=True)
class Tuning:
    """The user's settings; where one is None, its default times the matching multiplier."""

    learning_rate: float | None
    l1: float
    l2: float | None
    fit_linear: bool
    rate_multiplier: float = 1.0
    l2_multiplier: float = 1.0


@dataclass
class Schedule:
    tuning: Tuning
    model: str
    solver: str
    is_regression: bool
    n_rows: int
    row_size: float
    """The mean of Σx² over a row: for ids, the number of columns."""
    slope_square: float
    """σ², a running mean."""

    def __post_init__(self) -> None:
        self.slope_square = max(self.slope_square, 1e-6)
        self._least_square = self.slope_square / 100

    @property
    def _size(self) -> float:
        return max(self.row_size, 1.0) / 10

    @property
    def initial_spread(self) -> float:
        return 0.04 * self._size**-0.5

    def observe(self, summed_squares: float, n_rows: int) -> None:
        weight = min(1.0, 4 * n_rows / max(self.n_rows, 200))
        self.slope_square += weight * (summed_squares / n_rows - self.slope_square)

    def rates(self) -> tuple[float, float]:
        """The steps for linear and for interaction weights at the start of an epoch."""
        if self.tuning.learning_rate is not None:
            return self.tuning.learning_rate, self.tuning.learning_rate
        size, noise = self._size, self._noise / 0.4
        linear = 0.06 * size**-0.8
        if self.model == "poly2":
            interactions = linear
        elif self.model == "ffm":
            interactions = 0.4 * size**-0.8 * noise**-0.4
        else:
            interactions = 0.2 * size**-1.2 * noise**-0.4
        if self.solver == "sgd":  # its steps never shrink with the gradients
            scale = 0.03 if self.is_regression else 0.15
            linear, interactions = scale * linear, scale * interactions
        elif self.is_regression and self.model != "poly2":
            interactions *= 2
        return linear * self.tuning.rate_multiplier, interactions * self.tuning.rate_multiplier

    def penalties(self) -> tuple[float, float]:
        """`l2` for linear and for interaction weights."""
        if self.tuning.l2 is not None:
            return self.tuning.l2, self.tuning.l2
        size, scale = self._size, self._noise * self.tuning.l2_multiplier
        linear = 1.6 * size**0.5
        interactions = {"poly2": linear, "ffm": size**0.2}.get(self.model, 2 * size**0.5)
        return scale * linear, scale * interactions

    @property
    def _noise(self) -> float:
        return float(np.sqrt(max(self.slope_square, self._least_square)))

    def steps(self, share_of_epoch: float) -> Steps:
        fall = 1 - (1 - _FINAL_RATE) * share_of_epoch

        def step(rate: float, l2: float, l1: float) -> Step:
            return Step(np.float32(rate * fall), np.float32(l2), np.float32(rate * l1))

        (linear_rate, rate), (linear_l2, l2) = self.rates(), self.penalties()
        return Steps(
            linear=step(linear_rate * self.tuning.fit_linear, linear_l2, self.tuning.l1),
            interactions=step(rate, l2, self.tuning.l1),
            shared=step(linear_rate, 0, 0),
        )
