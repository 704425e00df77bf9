"""A whole fit: choose the settings that were left open, then sweep over all pairs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from fieldwise.kernels.memory import require_memory
from fieldwise.kernels.threads import limit_blas_threads
from fieldwise.kernels.vectors import padded_width
from fieldwise.progress import Progress
from fieldwise.ranking.pairs import entries_where
from fieldwise.solvers.implicit.als import USERS, Factors, half_sweep, sweep
from fieldwise.solvers.implicit.contexts import ContextProblem, Situations
from fieldwise.solvers.implicit.features import FULL_STEPS, Regression
from fieldwise.solvers.implicit.problem import Problem, Settings
from fieldwise.solvers.implicit.search import (
    LEAST_HELD_OUT,
    Search,
    Trial,
    Validation,
    held_out,
    is_better,
    most_queries,
)

_FIRST_SWEEPS, _SWEEPS_AFTER_SEARCH, _SWEEPS = 6, 6, 12
_LEAST_FACTORS, _LEAST_CONFIDENCE = 8, 0.05
_TRUSTS = (0.5, 1.0)
_SMALL_WORK = 2e6
"""Below this many pairs times factors, a second thread costs more than it gains."""


@dataclass(frozen=True, eq=False)
class Job:
    """None leaves a setting open."""

    problem: Problem
    regressions: dict[int, Regression]
    situations: Situations | None
    n_factors: int | None
    max_iter: int | None
    l2: float | None
    l2_power: float | None
    confidence: float | None
    search: bool
    validation_fraction: float
    seed: int
    n_threads: int
    progress: Progress

    @property
    def most_factors(self) -> int:
        return self.n_factors or (128 if min(self.problem.pairs.shape) >= 256 else 32)


class Solution(NamedTuple):
    vectors: list[np.ndarray]
    """Of users, in their usual contexts, and of items. The items' Gram matrix is diagonal."""
    coefficients: dict[int, np.ndarray]
    contexts: tuple[Any, ...]
    """The vectors of the contexts' values, and the users' habits; empty without contexts."""
    settings: Settings
    n_sweeps: int
    history: list[dict[str, float]]


def fit(job: Job) -> Solution:
    _require_memory(job)
    if job.problem.pairs.nnz * job.most_factors < _SMALL_WORK:
        job = replace(job, n_threads=1)
    with limit_blas_threads():
        searched = _searched(job) if job.search else None
        settings, factors, history = searched or (_usual(job), None, [])
        n_sweeps = job.max_iter or (_SWEEPS_AFTER_SEARCH if searched else _SWEEPS)
        job.progress.start("Training", n_sweeps)
        problem = job.problem.tempered(settings.weight_power)
        factors = factors or _started(job, problem, settings)
        in_context = job.situations and ContextProblem(problem, job.situations)
        if in_context and not factors.contexts:
            factors = in_context.started(factors, job.seed)
        for number in range(n_sweeps):
            if job.regressions and not searched and number == (n_sweeps + 1) // 2:
                _regress(job, factors)  # their penalties are judged on vectors fitted without them
                settings = replace(settings, feature_trust=_TRUSTS[0])
            (in_context.sweep if in_context else partial(sweep, problem))(settings, factors)
            job.progress.advance(1)
            job.progress.report({"sweep": number + 1})
        k = factors.n_factors
        contexts: tuple[Any, ...] = ()
        if in_context:
            habits, context_vectors = in_context.habits(), np.vstack(factors.contexts)
            factors.vectors[USERS] += habits @ context_vectors
            contexts = (context_vectors[:, :k].copy(), habits)
        _regress(job, factors)
    vectors = [np.ascontiguousarray(array[:, :k]) for array in factors.vectors]
    if not all(np.isfinite(array).all() for array in vectors):
        raise ValueError("the fit did not stay finite: raise l2, or lower confidence")
    coefficients = {side: array[:, :k].copy() for side, array in factors.coefficients.items()}
    return Solution(vectors, coefficients, contexts, settings, n_sweeps, history)


def _require_memory(job: Job) -> None:
    n_ids, k = sum(job.problem.pairs.shape), job.most_factors
    n_situations = len(job.situations.codes[0]) if job.situations else 0
    n_vectors = n_ids * (4 if job.search else 2) + 3 * n_situations
    purpose = f"A recommender of {n_ids:,} users and items with {k} factors"
    purpose += f", in {n_situations:,} distinct situations," * bool(n_situations)
    remedy = "Lower n_factors" + ", or name fewer columns as context" * bool(n_situations) + "."
    require_memory(4 * padded_width(k) * n_vectors, purpose, remedy)


def _usual(job: Job) -> Settings:
    problem = job.problem
    confidence = problem.usual_confidence() if job.confidence is None else job.confidence
    settings = Settings(confidence, job.l2 or problem.usual_l2(confidence, job.most_factors))
    return settings if job.l2_power is None else replace(settings, l2_power=job.l2_power)


def _started(job: Job, problem: Problem, settings: Settings) -> Factors:
    factors = Factors.random(problem.pairs.shape, job.most_factors, job.seed, job.n_threads)
    half_sweep(problem, settings, factors, USERS)
    return factors


def _regress(job: Job, factors: Factors) -> None:
    for side, regression in job.regressions.items():
        if side not in factors.regressions:
            factors.regressions[side] = regression.with_penalties_for(factors.vectors[side])
        factors.regress(side, FULL_STEPS)


def _moves(job: Job) -> list[Callable[[Settings, float], Settings]]:
    """A step along each open setting, in the order of the search."""

    def l2(settings: Settings, steps: float) -> Settings:
        return replace(settings, l2=settings.l2 * 1.3**steps)

    def confidence(settings: Settings, steps: float) -> Settings:
        alpha = max((1 + settings.confidence) * 1.8**steps - 1, _LEAST_CONFIDENCE)
        growth = (1 + alpha) / (1 + settings.confidence)  # the noise grows with the weights
        return replace(settings, confidence=alpha, l2=job.l2 or settings.l2 * growth)

    def l2_power(settings: Settings, steps: float) -> Settings:
        return replace(settings, l2_power=min(max(settings.l2_power + 0.3 * steps, 0.0), 1.0))

    moves = [(l2, job.l2), (confidence, job.confidence), (l2_power, job.l2 or job.l2_power)]
    return [move for move, given in moves if given is None]


def _searched(job: Job) -> tuple[Settings, Factors, list[dict[str, float]]] | None:
    """None if nothing is open, or if the data is too small to tell settings apart."""
    moves, is_uneven = _moves(job), job.confidence is None and job.problem.unevenness > 1.02
    if not (moves or job.regressions or job.situations or job.n_factors is None):
        return None
    held = held_out(job.problem, job.validation_fraction, job.most_factors, job.seed)
    if np.count_nonzero(held) < LEAST_HELD_OUT:
        return None
    kept = Problem(entries_where(job.problem.pairs, ~held))
    validation, settings = Validation.of(job.problem, held, kept), _usual(job)
    # Held-out pairs pass for pairs that were not taken: that noise calls for a higher penalty.
    relief = (kept.pairs.nnz / job.problem.pairs.nnz) ** 0.5
    settings = replace(settings, l2=job.l2 or settings.l2 / relief)
    tempered = lru_cache(1)(kept.tempered)
    search = Search(
        lambda settings, factors: sweep(tempered(settings.weight_power), settings, factors),
        lambda factors: validation.gains(factors.vectors[USERS][validation.queries], factors),
        job.progress,
    )
    job.progress.start("Choosing settings", 4 * len(moves) + 4)
    best = search.tried(settings, _started(job, kept, settings), _FIRST_SWEEPS)
    if is_uneven:
        best = _with_best_weighting(job, search, best, tempered)
    for move in moves[:2]:
        best = search.along(best, move)
    if job.n_factors is None and not job.situations:  # contexts may need axes of their own
        best = _with_best_rank(job, search, best)
    for move in moves[2:]:
        best = search.along(best, move)
    if job.regressions:
        _regress(job, best.factors)
        for trust in _TRUSTS:
            trial = search.tried(replace(best.settings, feature_trust=trust), best.factors)
            if trial.gains.mean() < best.gains.mean():
                break
            best = trial
    if job.situations:
        in_context = ContextProblem(tempered(best.settings.weight_power), job.situations)
        best = _with_contexts(job, in_context, held, search, best)
    settings = replace(best.settings, l2=job.l2 or best.settings.l2 * relief)
    return settings, best.factors, search.history


def _with_best_weighting(
    job: Job, search: Search, best: Trial, tempered: Callable[[float], Problem]
) -> Trial:
    """Even the strengths out while that helps, but never so far that weights count for nothing."""
    for power in (0.5, 0.25):
        before = tempered(best.settings.weight_power).unevenness
        l2 = job.l2 or best.settings.l2 * tempered(power).unevenness / before
        trial = search.tried(replace(best.settings, weight_power=power, l2=l2), best.factors)
        if not is_better(trial, best):
            break
        best = trial
    return best


def _with_best_rank(job: Job, search: Search, best: Trial) -> Trial:
    """Halve the factors until that clearly hurts. Fewer need less of a penalty."""
    trial = best
    while (n_factors := trial.factors.n_factors // 2) >= _LEAST_FACTORS:
        settings = replace(trial.settings, l2=job.l2 or trial.settings.l2 * 0.9)
        trial = search.tried(settings, trial.factors.truncated(n_factors))
        if is_better(best, trial):
            break
        best = trial if is_better(trial, best) else best
    return best


def _with_contexts(
    job: Job, kept: ContextProblem, held: np.ndarray, plain: Search, best: Trial
) -> Trial:
    """Choose the contexts' penalty on lists for the situations of the held-out pairs."""
    situations = kept.situations
    relevant = situations.within(entries_where(job.problem.pairs, held))
    queries = np.random.default_rng(job.seed).permutation(np.flatnonzero(np.diff(relevant.indptr)))
    queries = queries[: most_queries(relevant.shape[1], job.most_factors)]
    excluded = kept.problem.pairs[situations.codes[0][queries]]
    validation = Validation(queries, relevant[queries], excluded)
    search = replace(
        plain,
        sweep=kept.sweep,
        gains=lambda factors: validation.gains(situations.vectors(factors, queries), factors),
    )

    def context_l2(settings: Settings, steps: float) -> Settings:
        return replace(settings, context_l2=settings.context_l2 * 4.0**steps)

    return search.along(
        search.tried(best.settings, kept.started(best.factors, job.seed)), context_l2
    )
