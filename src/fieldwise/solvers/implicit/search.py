"""Choose the settings on pairs that are held out of the training rows.

Each setting in turn is tried a step up and a step down, for a few sweeps from the present fit. A
setting moves only as far as the gain stands out from the noise between users, so that small data
stays near the usual settings.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy import sparse

from fieldwise.progress import Progress
from fieldwise.ranking.pairs import entries_where
from fieldwise.ranking.top import Candidates, Queries, top_n
from fieldwise.recommend.evaluation import hits_in, ndcg
from fieldwise.solvers.implicit.als import ITEMS, Factors
from fieldwise.solvers.implicit.problem import Problem, Settings

DEPTH = 20
"""Longer lists would measure with less noise, but favour more confidence than short ones want."""
LEAST_HELD_OUT = 200
TRIAL_SWEEPS = 2
_MOST_STEPS = 3
_PRODUCTS = 4e9
"""What measuring one trial may cost."""


def held_out(problem: Problem, fraction: float, n_factors: int, seed: int) -> np.ndarray:
    """Which pairs to hold out: some of those of some users, who each keep at least one."""
    rng, (n_users, n_items) = np.random.default_rng(seed), problem.pairs.shape
    able = np.flatnonzero(problem.counts[0] > 1)
    is_measured = np.zeros(n_users, bool)
    is_measured[rng.permutation(able)[: most_queries(n_items, n_factors)]] = True
    held = (rng.random(problem.pairs.nnz, np.float32) < fraction) & is_measured[problem.users]
    n_held = np.bincount(problem.users[held], minlength=n_users)
    return held & (n_held < problem.counts[0])[problem.users]


def most_queries(n_items: int, n_factors: int) -> int:
    return int(np.clip(_PRODUCTS / (n_items * max(n_factors, 256)), 1_000, 10_000))


class Validation(NamedTuple):
    queries: np.ndarray
    relevant: sparse.csr_array
    excluded: sparse.csr_array

    @classmethod
    def of(cls, problem: Problem, held: np.ndarray, kept: Problem) -> "Validation":
        relevant = entries_where(problem.pairs, held)
        users = np.flatnonzero(np.diff(relevant.indptr))
        return cls(users, relevant[users], kept.pairs[users])

    def gains(self, vectors: np.ndarray, factors: Factors) -> np.ndarray:
        """The NDCG of each query, given their vectors."""
        k = factors.n_factors
        candidates = Candidates.of(factors.vectors[ITEMS][:, :k])
        top = top_n(
            lambda span: Queries(vectors[span, :k]),
            len(vectors),
            candidates,
            DEPTH,
            self.excluded,
            factors.n_threads,
        )
        return ndcg(hits_in(top.places, self.relevant), np.diff(self.relevant.indptr), DEPTH)


class Trial(NamedTuple):
    settings: Settings
    factors: Factors
    gains: np.ndarray


def _lead(first: np.ndarray, second: np.ndarray) -> tuple[float, float]:
    """By how much the first gains are higher, and the standard error of that."""
    return float(np.mean(first - second)), float(np.std(first - second) / np.sqrt(len(first)))


def is_better(trial: Trial, other: Trial) -> bool:
    lead, error = _lead(trial.gains, other.gains)
    return lead > error


@dataclass(eq=False)
class Search:
    sweep: Callable[[Settings, Factors], None]
    gains: Callable[[Factors], np.ndarray]
    progress: Progress
    history: list[dict[str, float]] = field(default_factory=list)

    def tried(self, settings: Settings, start: Factors, sweeps: int = TRIAL_SWEEPS) -> Trial:
        factors = start.copy()
        for _ in range(sweeps):
            self.sweep(settings, factors)
        trial = Trial(settings, factors, self.gains(factors))
        figures = {"n_factors": factors.n_factors, **vars(settings)}
        self.history.append(figures | {"validation_ndcg": float(trial.gains.mean())})
        self.progress.report(self.history[-1])
        self.progress.advance(1)
        return trial

    def along(self, present: Trial, moved: Callable[[Settings, float], Settings]) -> Trial:
        """Walk to the best whole step of `moved`, then to the top of the parabola through it."""
        origin, at = present.settings, 0
        known = {0: present.gains}
        for _ in range(_MOST_STEPS):
            best, start = at, present.factors
            for step in (at + 1, at - 1):
                if step not in known:
                    trial = self.tried(moved(origin, step), start)
                    known[step] = trial.gains
                    if is_better(trial, present):
                        best, present = step, trial
                        break
            if best == at:
                return self._at_top(present, moved, known[at - 1], known[at + 1])
            at = best
        return present

    def _at_top(
        self,
        present: Trial,
        moved: Callable[[Settings, float], Settings],
        below: np.ndarray,
        above: np.ndarray,
    ) -> Trial:
        slope, error = _lead(above, below)
        bend = max(float(np.mean(2 * present.gains - above - below)), abs(slope))
        if abs(slope) <= error:
            return present
        step = slope / bend / 2 * (1 - (error / slope) ** 2)
        if abs(step) < 0.15:
            return present
        return self.tried(moved(present.settings, step), present.factors)
