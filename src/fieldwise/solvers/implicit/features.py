"""Regress the vectors of users, or of items, on their features.

A vector is its features' vectors plus a part of its own, and only that part bears the id's penalty.
Given the whole vectors, the features' are therefore a ridge regression, which reads no interaction.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

_FIRST_PENALTY, _LEAST_PENALTY, _MOST_PENALTY = 5.0, 1.0, 1e6
"""In ids' worth of evidence."""
_SHORT_ROW = 32
FULL_STEPS = 40


@dataclass(frozen=True, eq=False)
class Regression:
    rows: sparse.csr_array
    """float32 (ids, features). The last feature is a constant."""
    groups: np.ndarray
    """The features of a group share a penalty."""
    penalties: np.ndarray
    """Of each feature."""

    @classmethod
    def on(cls, rows: sparse.csr_array, groups: np.ndarray) -> "Regression":
        groups = np.append(groups, groups.max() + 1)
        return cls(rows, groups, np.full(len(groups), _FIRST_PENALTY, np.float32))

    @cached_property
    def _squares(self) -> np.ndarray:
        return self.rows.power(2).sum(axis=0)

    @cached_property
    def _gram(self) -> Any:
        """XᵀX, unless long rows make it dearer than X."""
        is_small = (np.diff(self.rows.indptr) ** 2.0).sum() <= _SHORT_ROW * self.rows.nnz
        return (self.rows.T @ self.rows).tocsr() if is_small else None

    def solved(self, vectors: np.ndarray, start: np.ndarray | None, steps: int) -> np.ndarray:
        """The features' vectors, by conjugate gradients on all coordinates side by side."""
        penalties, gram = self.penalties[:, None], self._gram

        def times_system(direction: np.ndarray) -> np.ndarray:
            bent = self.rows.T @ (self.rows @ direction) if gram is None else gram @ direction
            return bent + penalties * direction

        def ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
            return np.divide(above, below, out=np.zeros_like(above), where=below > 1e-30)

        residual = self.rows.T @ vectors
        solution = np.zeros_like(residual) if start is None else start.copy()
        residual -= times_system(solution)
        inverse = 1 / (self._squares[:, None] + penalties)
        direction = residual * inverse
        size = (residual * direction).sum(axis=0)
        for _ in range(steps):
            bent = times_system(direction)
            length = ratio(size, (bent * direction).sum(axis=0))
            solution += direction * length
            residual -= bent * length
            earlier, size = size, (residual * residual * inverse).sum(axis=0)
            direction = residual * inverse + direction * ratio(size, earlier)
        return solution

    def with_penalties_for(self, vectors: np.ndarray) -> "Regression":
        """Set each group's penalty by MacKay's rule, so that a column of noise is shrunk away."""
        fitted, solution = self, None
        for _ in range(6):
            solution = fitted.solved(vectors, solution, FULL_STEPS // 4)
            freedom = np.bincount(self.groups, self._squares / (self._squares + fitted.penalties))
            left = max(len(vectors) - freedom.sum(), len(vectors) / 4)
            noise = np.square(vectors - self.rows @ solution).sum() / left
            signal = np.bincount(self.groups, np.square(solution).sum(axis=1))
            penalties = (noise * freedom / (signal + 1e-30)).clip(_LEAST_PENALTY, _MOST_PENALTY)
            penalties[-1] = _LEAST_PENALTY
            fitted = replace(self, penalties=penalties[self.groups].astype(np.float32))
        return fitted
