"""Alternating least squares for implicit feedback (iALS), over all pairs of users and items.

A sweep solves for the item factors with the user factors fixed, and then the reverse. Scores and
penalties do not change when all factors are rotated together, so each half of a sweep first rotates
them to the eigenvectors of the fixed side's Gramian, which the kernel needs to be diagonal.

With side tables, an id's factors are the sum of its features' factors and a residual, and the id's
penalty applies to the residual alone. Given the ids' factors, the features' factors are therefore a
ridge regression, which reads no interaction.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from fieldwise.kernels.memory import aligned_zeros
from fieldwise.kernels.rows import Rows
from fieldwise.kernels.threads import run_all, split_range
from fieldwise.kernels.vectors import padded_width
from fieldwise.model.weights import aligned_copy
from fieldwise.recommend.indexing import replace_values
from fieldwise.recommend.kernel import OMITTED, LeastSquares, as_frozen_rows, solve_least_squares

USERS, ITEMS = range(2)
"""The two sides, as axes of the user-item matrix."""
CG_STEPS = 2
"""Steps of conjugate gradients for each least-squares problem of a sweep."""
_CONVERGED_CG_STEPS = 40
"""Enough for the regression on features to converge."""
_ITEM_INIT_RANGE = 0.15
_CHUNK_ROWS = 2048
_INITIAL_FEATURE_PENALTY, _MIN_FEATURE_PENALTY, _MAX_FEATURE_PENALTY = 5.0, 1.0, 1e6
"""A penalty of n weighs as much as n ids that have the feature."""
_EVIDENCE_ITERATIONS = 6
_MAX_ROW_LENGTH_FOR_GRAMIAN = 32


@dataclass(frozen=True)
class Hyperparameters:
    """The hyperparameters of the iALS loss, whether the user or the search set them."""

    confidence: float
    """α: an observed pair counts 1 + α times as much as an unobserved one."""
    l2: float
    """The penalty of an id with the typical number of pairs."""
    l2_power: float = 0.4
    """Frequency-scaled regularization: an id's penalty grows as this power of its pairs."""
    weight_power: float = 1.0
    """Strengths are raised to this power, which flattens them if it is below 1."""
    feature_trust: float = 0.0
    """An id's prior mean is this fraction of the factors that its features predict."""
    context_l2: float = 0.5
    """The penalty of a context value, relative to that of users with as many pairs in all."""

    def to_dict(self) -> dict[str, float]:
        """The values under their public names, as in `settings_`, `history_` and model files."""
        return {
            "confidence": self.confidence,
            "l2": self.l2,
            "l2_power": self.l2_power,
            "weight_power": self.weight_power,
            "feature_trust": self.feature_trust,
            "context_l2": self.context_l2,
        }

    def scale_penalty(self, degrees: np.ndarray, typical_degree: float) -> np.ndarray:
        """Return λ for ids with `degrees` pairs each."""
        ratios = np.maximum(degrees, 1) / typical_degree
        return (self.l2 * ratios**self.l2_power).astype(np.float32)


def compute_typical_degree(degrees: np.ndarray) -> float:
    """Return the geometric mean of the ids' numbers of pairs, weighted by those numbers."""
    return float(np.exp(np.average(np.log(np.maximum(degrees, 1)), weights=degrees)))


@dataclass(frozen=True, eq=False)
class Problem:
    """The matrix that ALS factorizes. Its lists have an entry for each side."""

    strengths: sparse.csr_array
    """(users, items): the strength of each observed pair, with a mean of 1."""

    @cached_property
    def rows(self) -> list[Rows]:
        return [as_frozen_rows(self.strengths), as_frozen_rows(self.strengths.T.tocsr())]

    @cached_property
    def degrees(self) -> list[np.ndarray]:
        """Each id's number of pairs."""
        return [np.diff(rows.starts) for rows in self.rows]

    @cached_property
    def typical_degrees(self) -> list[float]:
        return [compute_typical_degree(degrees) for degrees in self.degrees]

    @cached_property
    def rms_strength(self) -> float:
        """The root mean square of the strengths, which is 1 if they are all equal."""
        return float(np.sqrt(np.square(self.strengths.data).mean(dtype=np.float64)))

    def temper(self, power: float) -> Problem:
        """Raise the strengths to `power`, and scale them back to a mean of 1."""
        if power == 1:
            return self
        values = self.strengths.data ** np.float32(power)
        mean = float(values.mean(dtype=np.float64))
        return Problem(replace_values(self.strengths, values / mean))

    def compute_penalties(self, hyperparameters: Hyperparameters, side: int) -> np.ndarray:
        return hyperparameters.scale_penalty(self.degrees[side], self.typical_degrees[side])

    def sweep(self, hyperparameters: Hyperparameters, state: State) -> None:
        """Run one iteration of ALS on `state`, in place."""
        for side in (ITEMS, USERS):
            self.update_side(hyperparameters, state, side)

    def update_side(self, hyperparameters: Hyperparameters, state: State, side: int) -> None:
        penalties = self.compute_penalties(hyperparameters, side)
        state.solve(side, self.rows[side], state.factors[1 - side], penalties, hyperparameters)


def fill_uniform(factors: np.ndarray, limit: float, rng: np.random.Generator) -> None:
    """Fill `factors` with draws between -`limit` and `limit`."""
    factors[:] = 2 * limit * (rng.random(factors.shape, np.float32) - 0.5)


@dataclass(eq=False)
class State:
    """The factors of a fit in progress: float32, padded with zeros to a SIMD width."""

    n_factors: int
    n_threads: int
    factors: list[np.ndarray]
    """The user factors and the item factors."""
    regressions: dict[int, FeatureRegression] = field(default_factory=dict)
    """By side, once its features are in use."""
    feature_factors: dict[int, np.ndarray] = field(default_factory=dict)
    """By side: the coefficients of its regression."""
    context_factors: list[np.ndarray] = field(default_factory=list)
    """For each context column, the factors of its values."""

    @classmethod
    def random(cls, shape: tuple[int, int], n_factors: int, seed: int, n_threads: int) -> Self:
        """Random item factors, and user factors of zero."""
        factors = [aligned_zeros((size, padded_width(n_factors))) for size in shape]
        fill_uniform(factors[ITEMS][:, :n_factors], _ITEM_INIT_RANGE, np.random.default_rng(seed))
        return cls(n_factors, n_threads, factors)

    @property
    def _arrays(self) -> list[np.ndarray]:
        return [*self.factors, *self.feature_factors.values(), *self.context_factors]

    def copy(self) -> Self:
        return replace(
            self,
            factors=list(map(aligned_copy, self.factors)),
            feature_factors={side: array.copy() for side, array in self.feature_factors.items()},
            context_factors=list(map(aligned_copy, self.context_factors)),
        )

    def truncate(self, n_factors: int) -> Self:
        """Return a copy that keeps the leading principal axes only."""
        truncated = replace(self.copy(), n_factors=n_factors)
        for array in truncated._arrays:
            array[:, n_factors:] = 0
        return truncated

    def diagonalize(self, fixed: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        """Rotate `fixed`, and all factors with it, so that its Gramian is diagonal; return that.

        `weights` are those of the rows of `fixed` in the Gramian. Eigenvalues come largest first.
        """
        k, width = self.n_factors, fixed.shape[1]

        def compute_gramian(span: tuple[int, int]) -> np.ndarray:
            chunk = fixed[slice(*span)]
            chunk = chunk if weights is None else chunk * np.sqrt(weights[slice(*span), None])
            return chunk.T @ chunk

        def rotate(chunk: np.ndarray) -> None:
            chunk[...] = chunk @ rotation

        gramians = run_all(compute_gramian, split_range(len(fixed), _CHUNK_ROWS), self.n_threads)
        eigenvalues, axes = np.linalg.eigh(np.array(gramians, np.float64).sum(axis=0)[:k, :k])
        diagonal, rotation = np.zeros(width, np.float32), np.zeros((width, width), np.float32)
        diagonal[:k], rotation[:k, :k] = np.maximum(eigenvalues[::-1], 0), axes[:, ::-1]
        arrays = [fixed, *(array for array in self._arrays if array is not fixed)]
        chunks = [
            array[slice(*span)] for array in arrays for span in split_range(len(array), _CHUNK_ROWS)
        ]
        run_all(rotate, chunks, self.n_threads)
        return diagonal

    def solve(
        self,
        side: int,
        rows: Rows,
        fixed_factors: np.ndarray,
        penalties: np.ndarray,
        hyperparameters: Hyperparameters,
        weights: np.ndarray | None = None,
    ) -> None:
        """Update the factors of one side. `weights` are as `diagonalize` takes them."""
        gramian = self.diagonalize(fixed_factors, weights)
        prior_terms = self.compute_prior_terms(side, penalties, hyperparameters.feature_trust)
        alpha = np.float32(hyperparameters.confidence)
        system = LeastSquares(fixed_factors, gramian, alpha, penalties, prior_terms)
        solve_least_squares(rows, system, self.factors[side], CG_STEPS, self.n_threads)

    def compute_prior_terms(self, side: int, penalties: np.ndarray, trust: float) -> np.ndarray:
        """Update the side's regression, and return λ · prior mean: the kernel's linear terms."""
        if side not in self.regressions or not trust:
            return OMITTED
        self._regress(side, CG_STEPS)
        terms = self.regressions[side].features @ self.feature_factors[side]
        terms *= trust * penalties[:, None]
        return terms.ravel()

    def fit_feature_factors(self, regressions: dict[int, FeatureRegression]) -> None:
        """Solve each side's regression to convergence. The first call tunes their penalties."""
        for side, regression in regressions.items():
            if side not in self.regressions:
                self.regressions[side] = regression.tune_penalties(self.factors[side])
            self._regress(side, _CONVERGED_CG_STEPS)

    def _regress(self, side: int, n_steps: int) -> None:
        regression, initial = self.regressions[side], self.feature_factors.get(side)
        self.feature_factors[side] = regression.solve(self.factors[side], initial, n_steps)


@dataclass(frozen=True, eq=False)
class FeatureRegression:
    """A ridge regression of the user factors, or the item factors, on a side table's features."""

    features: sparse.csr_array
    """float32 (ids, features). The last feature is the intercept's constant."""
    groups: np.ndarray
    """Each feature's group. The features of a group share a penalty."""
    penalties: np.ndarray
    """Each feature's penalty."""

    @classmethod
    def from_features(cls, features: sparse.csr_array, groups: np.ndarray) -> Self:
        """`groups` leaves out the intercept, which gets a group of its own."""
        groups = np.append(groups, groups.max() + 1)
        return cls(features, groups, np.full(len(groups), _INITIAL_FEATURE_PENALTY, np.float32))

    @cached_property
    def _gramian(self) -> sparse.csr_array | None:
        """XᵀX, unless long rows make a product with it cost more than two with X."""
        n_products = (np.diff(self.features.indptr) ** 2.0).sum()
        if n_products > _MAX_ROW_LENGTH_FOR_GRAMIAN * self.features.nnz:
            return None
        return (self.features.T @ self.features).tocsr()

    @cached_property
    def _gramian_diagonal(self) -> np.ndarray:
        return self.features.power(2).sum(axis=0)

    def solve(self, targets: np.ndarray, initial: np.ndarray | None, n_steps: int) -> np.ndarray:
        """Return the coefficients, by preconditioned conjugate gradients on all targets at once."""
        features, penalties, gramian = self.features, self.penalties[:, None], self._gramian

        def multiply(vectors: np.ndarray) -> np.ndarray:
            product = features.T @ (features @ vectors) if gramian is None else gramian @ vectors
            return product + penalties * vectors

        residual = features.T @ targets
        coefficients = np.zeros_like(residual) if initial is None else initial.copy()
        residual -= multiply(coefficients)
        jacobi = 1 / (self._gramian_diagonal[:, None] + penalties)
        direction = residual * jacobi
        squared_norm = (residual * direction).sum(axis=0)
        for _ in range(n_steps):
            product = multiply(direction)
            step_size = _divide_safely(squared_norm, (product * direction).sum(axis=0))
            coefficients += direction * step_size
            residual -= product * step_size
            previous_norm, squared_norm = squared_norm, (residual * residual * jacobi).sum(axis=0)
            direction = residual * jacobi + direction * _divide_safely(squared_norm, previous_norm)
        return coefficients

    def tune_penalties(self, targets: np.ndarray) -> Self:
        """Set each group's penalty by MacKay's evidence updates, which shrink noise away."""
        tuned, coefficients, diagonal = self, None, self._gramian_diagonal
        for _ in range(_EVIDENCE_ITERATIONS):
            coefficients = tuned.solve(targets, coefficients, _CONVERGED_CG_STEPS // 4)
            # Effective degrees of freedom: each group's, and those left for the residuals.
            group_dof = np.bincount(self.groups, diagonal / (diagonal + tuned.penalties))
            residual_dof = max(len(targets) - group_dof.sum(), len(targets) / 4)
            noise = np.square(targets - self.features @ coefficients).sum() / residual_dof
            signal = np.bincount(self.groups, np.square(coefficients).sum(axis=1))
            penalties = noise * group_dof / (signal + 1e-30)
            penalties = penalties.clip(_MIN_FEATURE_PENALTY, _MAX_FEATURE_PENALTY)
            penalties[-1] = _MIN_FEATURE_PENALTY  # the intercept's
            tuned = replace(self, penalties=penalties[self.groups].astype(np.float32))
        return tuned


def _divide_safely(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divide, with 0 where the denominator vanishes, as it does for a converged target."""
    out = np.zeros_like(numerator)
    return np.divide(numerator, denominator, out=out, where=denominator > 1e-30)
