"""Alternating least squares: the posterior mode under ridge penalties that a holdout selects."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fieldwise.kernels.threads import limit_blas_threads
from fieldwise.model.model import Model, add_models
from fieldwise.progress import Progress
from fieldwise.solvers.gibbs.design import Design, build_design
from fieldwise.solvers.gibbs.extrapolation import centre_unseen_values, memorise_entities
from fieldwise.solvers.gibbs.factors import choose_n_factors
from fieldwise.solvers.gibbs.posterior import build_fit, build_model, build_predictive_variance
from fieldwise.solvers.gibbs.sampler import GibbsSampler
from fieldwise.solvers.gibbs.warm_start import WarmStartState, save_state
from fieldwise.training.job import Fit, Job
from fieldwise.training.validation import UNMEASURED, Measure, hill_climb

_DEFAULT_MAX_SWEEPS = 100
_MIN_SWEEPS = 12
"""Before convergence is tested. A trial of the search runs as many, or twice for a classifier."""
_TOLERANCE = 3e-5
"""Sweeps end once the training loss changes by less than this share."""
_MAX_SEARCH_STEPS = 10


class _Penalties(NamedTuple):
    linear: float
    factors: float


class _Trial(NamedTuple):
    l2: float
    measure: Measure


def fit(job: Job) -> Fit:
    with limit_blas_threads():
        return _solve(job)


def _solve(job: Job) -> Fit:
    warm_start = WarmStartState(job.previous, job) if job.previous else None
    design = warm_start.restore_design() if warm_start else build_design(job, is_auto=False)
    n_factors = choose_n_factors(job, design) if job.settings.model in ("auto", "fm") else 0
    penalties, measure = _choose_penalties(job, design, n_factors)

    max_sweeps = job.settings.max_iter or _DEFAULT_MAX_SWEEPS
    job.progress.start("Training", max_sweeps)
    sampler = GibbsSampler(job, design, penalties.linear, is_sampling=False)
    if warm_start:
        warm_start.restore_sampler(sampler)
        if n_factors:
            warm_start.restore_factors(sampler, penalties.factors)
    elif n_factors:
        sampler.add_factors(n_factors, penalties.factors)
    _run_to_convergence(sampler, max_sweeps)

    scales = np.ones(len(sampler.outputs))
    variance = build_predictive_variance(sampler, scales, sampler.likelihood.noise_variance)
    if not job.link.is_classifier:  # the sweeps took the noise variance to be 1
        variance = variance.rescale(_estimate_noise_variance(sampler, measure) ** 0.5)
    model = replace(_build_mode(sampler), variance=variance)
    if entities := memorise_entities(model, job):
        model = replace(add_models(model, entities), variance=variance)
    centre_unseen_values(model, job, design)
    posteriors = [
        (factors.state.vectors, factors.compute_posterior_precisions())
        for factors in sampler.factors
    ]
    chosen = {"linear l2": float(penalties.linear), "l2": float(penalties.factors)}
    return build_fit(sampler, model, measure, chosen, save_state(sampler, posteriors))


def _build_mode(sampler: GibbsSampler) -> Model:
    return build_model(
        sampler, [factors.compute_prediction_vectors() for factors in sampler.factors]
    )


def _run_to_convergence(sampler: GibbsSampler, max_sweeps: int) -> None:
    """The last sweep is the only one kept."""
    for sweep in range(max_sweeps):
        sampler.reset_sums()
        sampler.sweep(keep=True)
        losses = [entry["train_loss"] for entry in sampler.history[-3:]]
        if sweep >= _MIN_SWEEPS and np.ptp(losses) <= _TOLERANCE * losses[-1]:
            break


def _estimate_noise_variance(sampler: GibbsSampler, measure: Measure) -> float:
    """The mean of the training error, which is too low, and the holdout's, which is too high."""
    n_rows, squares = sampler.likelihood.noise_evidence
    training_error = max(1e-12, squares / n_rows)
    return training_error if measure is UNMEASURED else (training_error + 2 * measure.loss) / 2


def _choose_penalties(job: Job, design: Design, n_factors: int) -> tuple[_Penalties, Measure]:
    """The user's penalty, the previous fit's, or else a search for each in turn."""
    train, link, settings = job.train, job.link, job.settings
    if settings.l2 is not None:
        return _Penalties(settings.l2, settings.l2), UNMEASURED
    if job.previous:
        return _Penalties(job.previous.chosen["linear l2"], job.previous.chosen["l2"]), UNMEASURED
    gradient = link.mean_squared_gradient(train.targets, train.sample_weight) ** 0.5
    rows_per_feature = len(train.rows.features) / max(1, job.encoder.n_features)
    start = _Penalties(5 * gradient + 0.01, gradient * max(1, rows_per_feature) ** 0.5 + 0.01)
    if (validation := job.take_validation_set()) is None:
        return _Penalties(start.linear / 5, start.factors / 5), UNMEASURED
    quiet_job, (examples, rows, _) = replace(job, progress=Progress()), validation

    def validate(linear_l2: float, factor_l2: float | None = None) -> Measure:
        """Without `factor_l2`, the model has no factors."""
        sampler = GibbsSampler(quiet_job, design, linear_l2, is_sampling=False)
        sampler.hold_out(rows)
        if factor_l2 is not None:
            sampler.add_factors(n_factors, factor_l2)
        _run_to_convergence(sampler, _MIN_SWEEPS * (1 + link.is_classifier))
        if len(rows):
            return job.measure(sampler.get_scores(rows), examples)
        return job.measure(_build_mode(sampler).score_rows(examples.rows), examples)

    job.progress.start("Choosing the penalties", 2)
    linear = _search_l2(start.linear, validate)
    job.progress.advance(1)
    last = _search_l2(start.factors, lambda l2: validate(linear.l2, l2)) if n_factors else linear
    return _Penalties(linear.l2, last.l2), last.measure


def _search_l2(start: float, validate: Callable[[float], Measure]) -> _Trial:
    """Halve the penalty, or else double it, for as long as the validation loss falls."""

    def run_trial(best: _Trial, position: int) -> _Trial:
        l2 = start * 2.0**position
        return _Trial(l2, validate(l2))

    def is_better(trial: _Trial, best: _Trial) -> bool:
        return trial.measure.loss < best.measure.loss - 1e-4 * abs(best.measure.loss)

    def is_plateau(trial: _Trial, best: _Trial, position: int) -> bool:
        """On the way down, a flat stretch only means that the factors are still zero."""
        is_worse = trial.measure.loss > best.measure.loss + 1e-3 * abs(best.measure.loss)
        return position < 0 and not is_worse

    first = _Trial(start, validate(start))
    return hill_climb(first, run_trial, is_better, (-1, 1), _MAX_SEARCH_STEPS, is_plateau)[0]
