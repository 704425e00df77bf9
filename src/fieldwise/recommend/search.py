"""Choose the recommender's hyperparameters by coordinate search on held-out pairs.

Each hyperparameter in turn is tried a step up and a step down. A trial is a few sweeps, with a warm
start from the best fit so far, and is measured by each held-out user's NDCG. A hyperparameter moves
only as far as the gain is significant in a paired test over the users, so that small data stays
near the defaults.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import sparse

from fieldwise.recommend.als import ITEMS, USERS, Hyperparameters, Problem, State
from fieldwise.recommend.contexts import ContextProblem, QueryTable
from fieldwise.recommend.evaluation import compute_ndcg, find_hits
from fieldwise.recommend.indexing import filter_entries, to_row_indices
from fieldwise.recommend.job import RecommenderJob
from fieldwise.recommend.top_n import Candidates, find_top_n
from fieldwise.training.validation import compare_paired, hill_climb

FEATURE_TRUSTS = (0.5, 1.0)
_WEIGHT_POWERS = (0.5, 0.25)
"""Not 0, so that weights always count."""
_MIN_RMS_STRENGTH = 1.02
"""More even strengths are not worth tempering."""
_MIN_FACTORS, _MIN_CONFIDENCE = 8, 0.05
_NDCG_CUTOFF = 20
"""Longer lists would measure with less noise, but favour more confidence than short ones want."""
_MIN_HOLDOUT_PAIRS = 200
_VALIDATION_PRODUCTS = 4e9
"""The multiplications that measuring one trial may cost."""
_FIRST_TRIAL_SWEEPS, _TRIAL_SWEEPS = 6, 2
_MAX_STEPS, _MIN_STEP = 3, 0.15

type _Move = Callable[[Hyperparameters, float], Hyperparameters]
"""Moves one hyperparameter by some number of grid steps, up or down."""


class Solution(NamedTuple):
    """Fitted factors, their hyperparameters, and the trials that chose those."""

    hyperparameters: Hyperparameters
    state: State
    history: list[dict[str, float]]


class _Holdout(NamedTuple):
    queries: np.ndarray
    """The users to measure or, with contexts, the rows of the `QueryTable`."""
    relevant: sparse.csr_array
    """(queries, items): the held-out pairs."""
    seen: sparse.csr_array
    """(queries, items): the training pairs, which lists leave out."""


class _Trial(NamedTuple):
    hyperparameters: Hyperparameters
    state: State
    ndcg: np.ndarray
    """For each query of the holdout."""

    def clearly_beats(self, other: _Trial) -> bool:
        gain, standard_error = compare_paired(self.ndcg, other.ndcg)
        return gain > standard_error


def search_hyperparameters(job: RecommenderJob) -> Solution | None:
    """Return the best trial, as a warm start for training on all pairs.

    Return None if nothing is left to choose, or if the data is too small to tell.
    """
    settings = job.settings
    if not (_list_moves(job) or job.regressions or job.queries or settings.n_factors is None):
        return None
    is_held_out = _split_holdout(job)
    if np.count_nonzero(is_held_out) < _MIN_HOLDOUT_PAIRS:
        return None
    return _Search(job, is_held_out).run()


def _split_holdout(job: RecommenderJob) -> np.ndarray:
    """Return a mask over the pairs: some of those of a sample of users, who each keep one."""
    strengths, degrees = job.problem.strengths, job.problem.degrees[USERS]
    rng, users = np.random.default_rng(job.seed), to_row_indices(strengths)
    is_sampled = np.zeros(len(degrees), bool)
    is_sampled[_sample_queries(job, np.flatnonzero(degrees > 1), rng)] = True
    is_held_out = rng.random(strengths.nnz, np.float32) < job.settings.validation_fraction
    is_held_out &= is_sampled[users]
    n_held_out = np.bincount(users[is_held_out], minlength=len(degrees))
    return is_held_out & (n_held_out < degrees)[users]


def _sample_queries(
    job: RecommenderJob, queries: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Draw as many queries as it is affordable to measure after each trial."""
    products_per_query = job.problem.strengths.shape[ITEMS] * max(job.max_factors, 256)
    size = int(np.clip(_VALIDATION_PRODUCTS / products_per_query, 1_000, 10_000))
    return rng.permutation(queries)[:size]


def _list_moves(job: RecommenderJob) -> list[_Move]:
    """Return a move for each hyperparameter that the user left open, in the order of the search."""
    settings = job.settings

    def move_l2(start: Hyperparameters, steps: float) -> Hyperparameters:
        return replace(start, l2=start.l2 * 1.3**steps)

    def move_confidence(start: Hyperparameters, steps: float) -> Hyperparameters:
        confidence = max((1 + start.confidence) * 1.8**steps - 1, _MIN_CONFIDENCE)
        growth = (1 + confidence) / (1 + start.confidence)  # the noise grows with the weights
        return replace(start, confidence=confidence, l2=settings.l2 or start.l2 * growth)

    def move_l2_power(start: Hyperparameters, steps: float) -> Hyperparameters:
        return replace(start, l2_power=min(max(start.l2_power + 0.3 * steps, 0.0), 1.0))

    fixed_values = {
        move_l2: settings.l2,
        move_confidence: settings.confidence,
        move_l2_power: settings.l2 or settings.l2_power,
    }
    return [move for move, value in fixed_values.items() if value is None]


def _move_context_l2(start: Hyperparameters, steps: float) -> Hyperparameters:
    return replace(start, context_l2=start.context_l2 * 4.0**steps)


class _Search:
    """Runs the trials. Each `_tune` method takes the best trial so far, and returns the new one."""

    def __init__(self, job: RecommenderJob, is_held_out: np.ndarray) -> None:
        self.job, self.is_held_out = job, is_held_out
        self.train = Problem(filter_entries(job.problem.strengths, ~is_held_out))
        self.temper = lru_cache(1)(self.train.temper)
        self.context_problem: ContextProblem | None = None
        relevant = filter_entries(job.problem.strengths, is_held_out)
        users = np.flatnonzero(np.diff(relevant.indptr))
        self.holdout = _Holdout(users, relevant[users], self.train.strengths[users])
        self.history: list[dict[str, float]] = []

    def run(self) -> Solution:
        job, settings, moves = self.job, self.job.settings, _list_moves(self.job)
        # Held-out pairs pass for negatives, and that noise calls for a higher penalty.
        correction = (self.train.strengths.nnz / job.problem.strengths.nnz) ** 0.5
        start = job.choose_defaults()
        start = self._replace_l2(start, start.l2 / correction)
        job.progress.start("Choosing settings", 4 * len(moves) + 4)
        best = self._run_trial(start, job.initialize_state(self.train, start), _FIRST_TRIAL_SWEEPS)
        if settings.confidence is None and job.problem.rms_strength > _MIN_RMS_STRENGTH:
            best = self._tune_weight_power(best)
        for move in moves[:2]:
            best = self._tune_along(best, move)
        if settings.n_factors is None and not job.queries:  # contexts may need axes of their own
            best = self._tune_rank(best)
        for move in moves[2:]:
            best = self._tune_along(best, move)
        if job.regressions:
            best = self._tune_feature_trust(best)
        if job.queries:
            best = self._tune_context_l2(best, job.queries)
        l2 = best.hyperparameters.l2 * correction
        return Solution(self._replace_l2(best.hyperparameters, l2), best.state, self.history)

    def _replace_l2(self, hyperparameters: Hyperparameters, l2: float) -> Hyperparameters:
        """Set `l2`, unless the user has fixed it."""
        return replace(hyperparameters, l2=self.job.settings.l2 or l2)

    def _run_trial(
        self, hyperparameters: Hyperparameters, start: State, n_sweeps: int = _TRIAL_SWEEPS
    ) -> _Trial:
        state = start.copy()
        problem = self.context_problem or self.temper(hyperparameters.weight_power)
        for _ in range(n_sweeps):
            problem.sweep(hyperparameters, state)
        ndcg = self._measure(state)
        record = {"n_factors": state.n_factors, **hyperparameters.to_dict()}
        self.history.append(record | {"validation_ndcg": float(ndcg.mean())})
        self.job.progress.report(self.history[-1])
        self.job.progress.advance(1)
        return _Trial(hyperparameters, state, ndcg)

    def _measure(self, state: State) -> np.ndarray:
        """Return the NDCG of each query of the holdout."""
        (queries, relevant, seen), k = self.holdout, state.n_factors
        if self.context_problem:
            query_vectors = self.context_problem.queries.embed(state, queries)
        else:
            query_vectors = state.factors[USERS][queries]
        candidates = Candidates.from_vectors(state.factors[ITEMS][:, :k])
        top = find_top_n(query_vectors[:, :k], candidates, _NDCG_CUTOFF, seen, state.n_threads)
        hits = find_hits(top.indices, relevant)
        return compute_ndcg(hits, np.diff(relevant.indptr), _NDCG_CUTOFF)

    def _tune_along(self, start: _Trial, move: _Move) -> _Trial:
        """Walk to the best whole step of `move`, then refine it by parabolic interpolation."""
        ndcg_by_position = {0: start.ndcg}

        def run_trial(best: _Trial, position: int) -> _Trial:
            trial = self._run_trial(move(start.hyperparameters, position), best.state)
            ndcg_by_position[position] = trial.ndcg
            return trial

        best, position = hill_climb(start, run_trial, _Trial.clearly_beats, (1, -1), _MAX_STEPS)
        if abs(position) == _MAX_STEPS:
            return best
        below, above = ndcg_by_position[position - 1], ndcg_by_position[position + 1]
        slope, standard_error = compare_paired(above, below)
        if abs(slope) <= standard_error:
            return best
        curvature = max(float(np.mean(2 * best.ndcg - above - below)), abs(slope))
        shrinkage = 1 - (standard_error / slope) ** 2  # the less sure the slope, the shorter
        if abs(step := slope / curvature / 2 * shrinkage) < _MIN_STEP:
            return best
        return self._run_trial(move(best.hyperparameters, step), best.state)

    def _tune_weight_power(self, best: _Trial) -> _Trial:
        """Flatten the strengths for as long as that helps. The penalty follows their RMS."""
        for power in _WEIGHT_POWERS:
            previous_rms = self.temper(best.hyperparameters.weight_power).rms_strength
            l2 = best.hyperparameters.l2 * self.temper(power).rms_strength / previous_rms
            hyperparameters = self._replace_l2(best.hyperparameters, l2)
            trial = self._run_trial(replace(hyperparameters, weight_power=power), best.state)
            if not trial.clearly_beats(best):
                break
            best = trial
        return best

    def _tune_rank(self, best: _Trial) -> _Trial:
        """Halve the factors until that clearly hurts. Fewer need less of a penalty."""
        trial = best
        while (n_factors := trial.state.n_factors // 2) >= _MIN_FACTORS:
            l2 = trial.hyperparameters.l2 * 0.9
            hyperparameters = self._replace_l2(trial.hyperparameters, l2)
            trial = self._run_trial(hyperparameters, trial.state.truncate(n_factors))
            if best.clearly_beats(trial):
                break
            if trial.clearly_beats(best):
                best = trial
        return best

    def _tune_feature_trust(self, best: _Trial) -> _Trial:
        """Trust the features more for as long as that does no harm."""
        best.state.fit_feature_factors(self.job.regressions)
        for trust in FEATURE_TRUSTS:
            trial = self._run_trial(replace(best.hyperparameters, feature_trust=trust), best.state)
            if trial.ndcg.mean() < best.ndcg.mean():
                break
            best = trial
        return best

    def _tune_context_l2(self, best: _Trial, queries: QueryTable) -> _Trial:
        """Add the contexts. From here on, trials have a list for each held-out user and context."""
        job, train = self.job, self.temper(best.hyperparameters.weight_power)
        relevant = queries.distribute(filter_entries(job.problem.strengths, self.is_held_out))
        rng = np.random.default_rng(job.seed)
        sample = _sample_queries(job, np.flatnonzero(np.diff(relevant.indptr)), rng)
        self.holdout = _Holdout(sample, relevant[sample], train.strengths[queries.users[sample]])
        self.context_problem = ContextProblem(train, queries)
        state = self.context_problem.add_context_factors(best.state, job.seed)
        return self._tune_along(self._run_trial(best.hyperparameters, state), _move_context_l2)
