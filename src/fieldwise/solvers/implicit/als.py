"""Sweeps of ALS: the vectors of all items given the users', then the reverse.

Scores and penalties stay the same when all vectors turn together, so each half of a sweep first
turns them to the axes that make the fixed side's Gram matrix diagonal, as the kernel wants it.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from fieldwise.kernels.memory import aligned_zeros
from fieldwise.kernels.threads import run_all, split_range
from fieldwise.kernels.vectors import padded_width
from fieldwise.model.weights import aligned_copy
from fieldwise.solvers.implicit.features import Regression
from fieldwise.solvers.implicit.kernel import NOTHING, Entries, System, solve
from fieldwise.solvers.implicit.problem import Problem, Settings

USERS, ITEMS = range(2)
STEPS = 2
_CHUNK_ROWS = 2048


def random_vectors(
    size: int, n_factors: int, width: int, reach: float, rng: np.random.Generator
) -> np.ndarray:
    vectors = aligned_zeros((size, width))
    vectors[:, :n_factors] = 2 * reach * (rng.random((size, n_factors), np.float32) - 0.5)
    return vectors


@dataclass(eq=False)
class Factors:
    """A fit in progress. Vectors are float32, padded with zeros to a vector width."""

    n_factors: int
    n_threads: int
    vectors: list[np.ndarray]
    """The users' and the items'."""
    regressions: dict[int, Regression] = field(default_factory=dict)
    """For each side that has features."""
    coefficients: dict[int, np.ndarray] = field(default_factory=dict)
    """The vectors of those features."""
    contexts: list[np.ndarray] = field(default_factory=list)
    """The vectors of each context column's values."""

    @classmethod
    def random(cls, shape: tuple[int, int], n_factors: int, seed: int, n_threads: int) -> "Factors":
        width, rng = padded_width(n_factors), np.random.default_rng(seed)
        items = random_vectors(shape[ITEMS], n_factors, width, 0.15, rng)
        return cls(n_factors, n_threads, [aligned_zeros((shape[USERS], width)), items])

    def copy(self) -> "Factors":
        return replace(
            self,
            vectors=list(map(aligned_copy, self.vectors)),
            coefficients={side: array.copy() for side, array in self.coefficients.items()},
            contexts=list(map(aligned_copy, self.contexts)),
        )

    def truncated(self, n_factors: int) -> "Factors":
        """A copy with only the leading axes."""
        kept = replace(self.copy(), n_factors=n_factors)
        for array in kept._arrays():
            array[:, n_factors:] = 0
        return kept

    def _arrays(self) -> list[np.ndarray]:
        return [*self.vectors, *self.coefficients.values(), *self.contexts]

    def turn(self, fixed: np.ndarray, masses: np.ndarray | None = None) -> np.ndarray:
        """Turn `fixed` and all vectors to its principal axes; return its Gram's diagonal."""
        k, width = self.n_factors, fixed.shape[1]

        def gram(span: tuple[int, int]) -> np.ndarray:
            rows = fixed[slice(*span)]
            rows = rows if masses is None else rows * np.sqrt(masses[slice(*span), None])
            return rows.T @ rows

        def turn_chunk(chunk: np.ndarray) -> None:
            chunk[...] = chunk @ rotation

        grams = run_all(gram, split_range(len(fixed), _CHUNK_ROWS), self.n_threads)
        sizes, axes = np.linalg.eigh(np.array(grams, np.float64).sum(axis=0)[:k, :k])
        spectrum, rotation = np.zeros(width, np.float32), np.zeros((width, width), np.float32)
        spectrum[:k], rotation[:k, :k] = np.maximum(sizes[::-1], 0), axes[:, ::-1]
        arrays = [fixed, *(array for array in self._arrays() if array is not fixed)]
        chunks = [
            one[slice(*span)] for one in arrays for span in split_range(len(one), _CHUNK_ROWS)
        ]
        run_all(turn_chunk, chunks, self.n_threads)
        return spectrum

    def regress(self, side: int, steps: int) -> None:
        start = self.coefficients.get(side)
        self.coefficients[side] = self.regressions[side].solved(self.vectors[side], start, steps)

    def prior_pulls(self, side: int, ridges: np.ndarray, trust: float) -> np.ndarray:
        """The kernel's pulls towards what the features predict."""
        if side not in self.regressions or not trust:
            return NOTHING
        self.regress(side, STEPS)
        means = self.regressions[side].rows @ self.coefficients[side]
        means *= trust * ridges[:, None]
        return means.ravel()

    def improve(
        self,
        side: int,
        entries: Entries,
        others: np.ndarray,
        spectrum: np.ndarray,
        ridges: np.ndarray,
        settings: Settings,
    ) -> None:
        pulls = self.prior_pulls(side, ridges, settings.feature_trust)
        system = System(others, spectrum, np.float32(settings.confidence), ridges, pulls)
        solve(entries, system, self.vectors[side], STEPS, self.n_threads)


def half_sweep(problem: Problem, settings: Settings, factors: Factors, side: int) -> None:
    others = factors.vectors[1 - side]
    spectrum, ridges = factors.turn(others), problem.ridges(settings, side)
    factors.improve(side, problem.entries[side], others, spectrum, ridges, settings)


def sweep(problem: Problem, settings: Settings, factors: Factors) -> None:
    for side in (ITEMS, USERS):
        half_sweep(problem, settings, factors, side)
