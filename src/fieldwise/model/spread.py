"""How unsure a model is of its scores."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Spread:
    """Variances in the kernels' units, which add up over a row just as linear weights do:

    variance of the score = base + Σ features[i] xᵢ² + Σ crosses[the row's combinations]
    """

    noise: float
    """The variance of a regression's target around its true score."""
    base: np.ndarray
    """float32 (outputs,)"""
    features: np.ndarray
    """float32 (features, outputs)"""
    crosses: np.ndarray
    """float32, shaped like the crosses' weights."""

    def rescaled(self, factor: float) -> "Spread":
        """The spread of scores that are `factor` times these."""
        square = np.float32(factor**2)
        return Spread(
            self.noise * factor**2,
            self.base * square,
            self.features * square,
            self.crosses * square,
        )
