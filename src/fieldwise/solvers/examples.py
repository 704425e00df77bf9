"""Rows with their targets, as solvers take them."""

from dataclasses import dataclass

import numpy as np

from fieldwise.kernels.rows import Rows


@dataclass(frozen=True)
class Examples:
    rows: Rows
    targets: np.ndarray
    """float64: class numbers, or targets brought to unit size by the `Link`."""
    sample_weight: np.ndarray
    """float64 sample weights with a mean of 1."""
    mean_weight: float = 1.0
    """What the user's weights were divided by, so that `partial_fit` can weigh calls together."""

    def __len__(self) -> int:
        return len(self.targets)

    def targets_of(self, chosen: np.ndarray) -> "Examples":
        """For measuring scores that are known already: the rows are not copied."""
        return Examples(
            self.rows.take(chosen[:0]), self.targets[chosen], self.sample_weight[chosen]
        )

    def take(self, chosen: np.ndarray) -> "Examples":
        return Examples(self.rows.take(chosen), self.targets[chosen], self.sample_weight[chosen])
