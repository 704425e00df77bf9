"""Fit a model by Markov chain Monte Carlo: burn-in, model selection, and the posterior mean."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fieldwise.kernels.threads import limit_blas_threads
from fieldwise.solvers.crosses.keys import Cross
from fieldwise.solvers.crosses.screening import CrossScreen
from fieldwise.solvers.gibbs.classifier import calibrate_and_stack
from fieldwise.solvers.gibbs.design import Design, build_design
from fieldwise.solvers.gibbs.factors import choose_n_factors
from fieldwise.solvers.gibbs.posterior import (
    MAX_VARIANCE_ROWS,
    FactorSketch,
    ProcrustesMean,
    build_fit,
    build_model,
    build_predictive_variance,
    fit_variance_scales,
)
from fieldwise.solvers.gibbs.sampler import (
    MIN_ROWS_FOR_HOLDOUT,
    NO_ROWS,
    GibbsSampler,
    Predictions,
)
from fieldwise.solvers.gibbs.warm_start import WarmStartState, save_state
from fieldwise.training.job import Fit, Job
from fieldwise.training.stacking import fit_calibration
from fieldwise.training.validation import UNMEASURED, Measure, split_holdout

_SWEEPS_PER_ROUND = 5
_CROSSES_PER_ROUND = 9
_MAX_CROSS_KEYS = 3_000_000
_MAX_CROSS_CODES = 300_000_000
"""Rows times crosses times outputs."""
_FEW_COLUMNS = 6
_FEW_ROWS = 20_000
_STRICT_Z_SCORE, _LENIENT_Z_SCORE = 2.5, 1.0
"""What factors must reach on the holdout. Two columns of recurring ids need only the second."""


@dataclass(frozen=True)
class Schedule:
    """How many sweeps each step of `fit` gets. The posterior mean gets all that remain."""

    total: int
    initial: int
    """With linear effects alone, before any crosses or factors are chosen."""
    cross_rounds: int
    """The most rounds of cross selection, each of `_SWEEPS_PER_ROUND` sweeps."""
    factor_trial: int
    """To test whether factors gain on the holdout; 0 if the total is too small for a test."""
    factor_head_start: int
    """For untested factors to find their signal, while crosses are set aside."""
    burn_in: int
    """The least for the whole burn-in, the steps above included."""
    holdout: int
    """To average the predictions for a holdout."""
    transition: int
    """To adapt after the holdout has changed."""

    @classmethod
    def from_job(cls, job: Job, is_auto: bool) -> Self:
        total = job.settings.max_iter or _choose_n_sweeps(job)
        return cls(
            total=total,
            initial=min(8 if is_auto else 2, total // 12),
            cross_rounds=min(10, total // 7 // _SWEEPS_PER_ROUND),
            factor_trial=min(48, total // 5) if total >= 100 else 0,
            factor_head_start=min(12, total // 16),
            burn_in=total // 6,
            holdout=total // 8,
            transition=min(6, total // 25),
        )


def fit(job: Job) -> Fit:
    with limit_blas_threads():
        return _sample(job)


def _sample(job: Job) -> Fit:
    settings, is_classifier = job.settings, job.link.is_classifier
    is_auto = settings.model == "auto" and settings.l2 is None and settings.fit_linear
    schedule = Schedule.from_job(job, is_auto)
    job.progress.start("Sampling", schedule.total)

    # 1. Set up the sampler, from the previous fit if there is one.
    warm_start = WarmStartState(job.previous, job) if job.previous else None
    design = warm_start.restore_design(is_auto) if warm_start else build_design(job, is_auto)
    sampler = GibbsSampler(job, design, settings.l2, is_sampling=True)
    if warm_start:
        warm_start.restore_sampler(sampler)
        if warm_start.n_factors:
            warm_start.restore_factors(sampler, settings.l2)

    # 2. Burn in with a holdout set aside, and select crosses and factors.
    first_holdout, second_holdout = _split_holdouts(sampler)
    sampler.hold_out(first_holdout)
    cross_gains = _burn_in(sampler, schedule, first_holdout, is_auto)

    # 3. Predict the holdout, and fit the predictive variance to how much those draws vary.
    holdout, variance_scales = None, np.ones(len(sampler.outputs))
    if schedule.holdout > 1:
        # Without rows to spare, the variance of the training rows' scores has to do.
        fallback_rows = np.arange(min(design.n_rows, MAX_VARIANCE_ROWS))
        rows = first_holdout if len(first_holdout) else fallback_rows
        predictions = sampler.average_predictions(rows, schedule.holdout)
        variance_scales = fit_variance_scales(sampler, predictions)
        if not warm_start:
            _drop_negligible_crosses(sampler, protected=set())
        holdout = predictions if len(first_holdout) else None

    # 4. Take the posterior mean, over sweeps on all rows.
    sampler.hold_out(NO_ROWS)
    sampler.run(schedule.transition)
    n_reserved = schedule.transition + schedule.holdout if holdout and is_classifier else 0
    vectors, posteriors = _average_sweeps(sampler, schedule.total - sampler.n_sweeps - n_reserved)
    noise_variance = sampler.likelihood.noise_variance
    variance = build_predictive_variance(sampler, variance_scales, noise_variance)
    model = replace(build_model(sampler, vectors), variance=variance)
    state, chosen = save_state(sampler, posteriors), {}

    # 5. Calibrate a classifier, and stack it with target encoding. The scale of its scores drifts
    # along the chain, so one holdout is predicted before the kept sweeps and one after.
    if is_classifier:
        if holdout:
            sampler.hold_out(second_holdout)
            sampler.run(schedule.transition)
            predictions = sampler.average_predictions(second_holdout, schedule.holdout)
            holdout = holdout.concatenate(predictions)
        model, state = calibrate_and_stack(sampler, model, state, holdout, warm_start, cross_gains)
        chosen["score scale"] = float(state["calibration"][0])
        if encoding_share := float(state.get("blend", [0])[-1]):
            chosen["share of target rates"] = encoding_share
    measure = _measure_holdout(job, holdout) if holdout else UNMEASURED
    return build_fit(sampler, model, measure, chosen, state)


def _choose_n_sweeps(job: Job) -> int:
    """More rows need fewer sweeps; a classifier mixes more slowly than a regression."""
    n_rows = len(job.train)
    if n_rows < 2000 or not job.link.is_classifier:
        return 200 if n_rows < 2_000_000 else 120
    return int(np.clip(450 * (30_000 / n_rows) ** 0.3, 120, 450))


def _split_holdouts(sampler: GibbsSampler) -> tuple[np.ndarray, np.ndarray]:
    """Two disjoint sets of rows to hold out in turn."""
    job, fraction = sampler.job, sampler.job.settings.validation_fraction
    if len(job.train) < MIN_ROWS_FOR_HOLDOUT:
        return NO_ROWS, NO_ROWS
    rest, first = split_holdout(job.train.targets, job.link, fraction, sampler.rng)
    if len(rest) == 0:
        raise ValueError(f"validation_fraction={fraction} leaves no rows to train on")
    return first, np.sort(sampler.rng.permutation(rest)[: min(len(first), len(rest) // 2)])


def _burn_in(
    sampler: GibbsSampler, schedule: Schedule, holdout_rows: np.ndarray, is_auto: bool
) -> dict[Cross, float] | None:
    """Settle the model's structure and priors. If `is_auto`, return the screened crosses' gains."""
    sampler.run(schedule.initial)
    cross_gains = {}
    if is_auto and sampler.can_add_effects and sampler.design.column_encoders:
        cross_gains = _select_crosses(sampler, schedule.cross_rounds)
    _select_factors(sampler, schedule, holdout_rows, is_auto)
    sampler.run(max(0, schedule.burn_in - sampler.n_sweeps))
    return cross_gains if is_auto else None


def _average_sweeps(
    sampler: GibbsSampler, n_sweeps: int
) -> tuple[list[np.ndarray], list[tuple[np.ndarray, np.ndarray]]]:
    """Run and keep `n_sweeps`. Returns the factors for `build_model` and for `save_state`."""
    sampler.reset_sums()
    rank = sampler.job.settings.n_factors
    sketches = [
        FactorSketch.from_sampler(sampler, factors.n_factors, rank or 2 * factors.n_factors)
        for factors in sampler.factors
    ]
    means = [ProcrustesMean() for _ in sketches]
    for sweep in range(n_sweeps):
        sampler.sweep(keep=True)
        for factors, sketch, mean in zip(sampler.factors, sketches, means, strict=True):
            sketch.add(factors.compute_prediction_vectors())
            if sweep % 3 == 0:
                mean.add(factors.state.vectors, factors.compute_posterior_precisions())
    vectors = [sketch.compute_mean() for sketch in sketches]
    # With dense features the draws wander too far for their mean vectors to give their mean scores.
    posteriors = [
        (mean.align(sketched) if sampler.design.n_dense else mean.vectors, mean.precisions)
        for mean, sketched in zip(means, vectors, strict=True)
    ]
    return vectors, posteriors


def _measure_holdout(job: Job, holdout: Predictions) -> Measure:
    """Measure the posterior mean score; a classifier's is calibrated first."""
    examples, scores = job.train.take_targets(holdout.rows), holdout.scores
    if job.link.is_classifier:
        scale, shift = fit_calibration(
            scores, holdout.means, examples.targets, examples.sample_weight
        )
        scores = scale * scores + shift
    return job.measure(scores, examples)


# Selecting crosses


def _select_crosses(sampler: GibbsSampler, n_rounds: int) -> dict[Cross, float]:
    """Stepwise selection: each round adds the most promising crosses, and drops negligible ones.

    Returns the gain that screening last measured for each candidate.
    """
    job, n_outputs = sampler.job, len(sampler.outputs)
    columns = {column.group: column.keys for column in sampler.design.all_columns}
    screen = CrossScreen(columns, job.train.targets, job.n_threads)
    previous_crosses = set(sampler.cross_keys) if sampler.n_previous_rows else set()
    for round_ in range(n_rounds):
        gradients, hessians = sampler.likelihood.compute_gradients(
            round_ % n_outputs, sampler.responses, sampler.train_weight
        )
        n_before = len(sampler.cross_keys)
        for cross in screen.select(sampler.cross_keys, gradients, hessians, _CROSSES_PER_ROUND):
            if _has_room_for_cross(sampler):
                sampler.add_cross(cross)
        if len(sampler.cross_keys) == n_before and round_ + 1 >= n_outputs:
            break
        sampler.sweep()
        sampler.reset_sums()
        for _ in range(_SWEEPS_PER_ROUND - 1):
            sampler.sweep(keep=True)
        _drop_negligible_crosses(sampler, protected=previous_crosses)
    return screen.gains


def _has_room_for_cross(sampler: GibbsSampler) -> bool:
    n_rows, n_outputs = sampler.design.n_rows, len(sampler.outputs)
    n_keys = sum(keys.n_keys for keys in sampler.cross_keys.values()) * n_outputs
    n_codes = len(sampler.cross_keys) * n_rows * n_outputs
    return n_keys < max(_MAX_CROSS_KEYS, n_rows) and n_codes < _MAX_CROSS_CODES


def _drop_negligible_crosses(sampler: GibbsSampler, protected: set[Cross]) -> None:
    for cross in [cross for cross in sampler.cross_keys if cross not in protected]:
        if all(output.crosses[cross].is_negligible(sampler.n_kept) for output in sampler.outputs):
            sampler.drop_cross(cross)


# Selecting factors


def _select_factors(
    sampler: GibbsSampler, schedule: Schedule, holdout_rows: np.ndarray, is_auto: bool
) -> None:
    """Add factors for the model "fm", and for "auto" unless they fail a test on the holdout."""
    settings, design = sampler.job.settings, sampler.design
    has_pairs = len(design.factored_columns) + len(design.real_features) > 1
    wants_factors = settings.model == "fm" or (
        settings.model == "auto" and sampler.can_add_effects and has_pairs
    )
    if not wants_factors or sampler.factors:
        return
    n_factors = choose_n_factors(sampler.job, design)
    can_test = (
        is_auto and settings.n_factors is None and len(holdout_rows) and schedule.factor_trial
    )
    if can_test and not _are_factors_harmless(design):
        _try_factors(sampler, holdout_rows, n_factors, schedule.factor_trial)
    else:
        _start_factors(sampler, n_factors, schedule.factor_head_start)


def _are_factors_harmless(design: Design) -> bool:
    """Among a few one-hot columns, useless factors cost little time or accuracy.

    Among many columns, or real-valued features, they overfit.
    """
    max_columns = _FEW_COLUMNS if design.n_rows >= 5000 else 2
    return len(design.factored_columns) <= max_columns and len(design.real_features) == 0


def _find_recurring_ids(design: Design) -> set[int]:
    """The groups with many ids that recur, as users and items do, if there are few columns."""
    if len(design.factored_columns) > _FEW_COLUMNS:
        return set()
    return {
        column.group
        for column in design.factored_columns
        if 20 <= column.keys.n_keys <= design.n_rows / 5 and not column.is_binned
    }


def _start_factors(sampler: GibbsSampler, n_factors: int, n_sweeps: int) -> None:
    """Add factors, and run `n_sweeps` without the crosses if those could mask the factors' signal.

    Factors that explain no residual in their first sweeps get a tiny prior variance, and never
    recover. That is a risk with few rows, or with a cross of the recurring ids themselves.
    """
    sampler.add_factors(n_factors, sampler.job.settings.l2)
    crosses, ids = list(sampler.cross_keys), _find_recurring_ids(sampler.design)
    crosses_may_mask = sampler.design.n_rows < _FEW_ROWS or any(map(ids.issuperset, crosses))
    if crosses_may_mask and crosses and not sampler.n_previous_rows:
        for cross in crosses:
            sampler.drop_cross(cross)
        sampler.run(n_sweeps)
        for cross in crosses:
            sampler.add_cross(cross)


def _try_factors(sampler: GibbsSampler, rows: np.ndarray, n_factors: int, n_sweeps: int) -> None:
    """Add factors for `n_sweeps` in all, and keep them if they pass a test on holdout `rows`."""
    # A fifth of the sweeps predicts without factors, and the last two fifths measure them.
    fifth, end = max(1, n_sweeps // 5), sampler.n_sweeps + n_sweeps
    baseline = sampler.average_predictions(rows, fifth)
    _start_factors(sampler, n_factors, 3 * fifth // 2)
    pair_scores = np.zeros_like(baseline.scores)
    while sampler.n_sweeps < end:
        sampler.sweep()
        if sampler.n_sweeps > end - 2 * fifth:
            pair_scores += np.column_stack(
                [factors.pair_scores[rows] for factors in sampler.factors]
            )
    if not _are_factors_significant(sampler, baseline, pair_scores):
        sampler.drop_factors()


def _are_factors_significant(
    sampler: GibbsSampler, baseline: Predictions, pair_scores: np.ndarray
) -> bool:
    """A score test of whether `pair_scores` explain the residuals of the `baseline`.

    That is far less noisy than comparing two losses.
    """
    train, rows, n_outputs = sampler.job.train, baseline.rows, len(sampler.outputs)
    targets = train.targets[rows][:, None]
    observed = targets == np.arange(n_outputs) if n_outputs > 1 else targets
    residuals = observed - baseline.means.reshape(len(rows), -1)[:, -n_outputs:]
    # What the factors merely took over from other effects is projected out.
    known = np.column_stack([np.ones(len(rows)), baseline.scores])
    novel = pair_scores - known @ np.linalg.lstsq(known, pair_scores)[0]
    products = (residuals * novel).sum(axis=1) * train.sample_weight[rows]
    z_score = _LENIENT_Z_SCORE if len(_find_recurring_ids(sampler.design)) > 1 else _STRICT_Z_SCORE
    return bool(products.sum() > z_score * np.linalg.norm(products))
