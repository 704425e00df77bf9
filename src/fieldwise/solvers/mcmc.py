"""The plan of a fit by MCMC, which is the default fit.

1. Burn in a Gibbs sampler without the validation rows, and select its crosses. Predict those rows
   by each learner: the sampler, with factors and without; boosted trees; and for two classes a
   regression on target encodings.
2. Stack each sampler with the other learners, and keep the better stack.
3. Train its learners on all rows, and add them up to one model.

The learners of each step run side by side. A named model is the sampler alone, for which stacking
is calibration. So is a batch of `partial_fit`, unless it is far larger than all before it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fieldwise.kernels.threads import limit_blas_threads, run_concurrently
from fieldwise.model.model import Model, add_models, scale_model
from fieldwise.solvers.crosses.target_encoding import can_encode_targets
from fieldwise.solvers.gibbs import chain
from fieldwise.solvers.gibbs.chain import Schedule
from fieldwise.solvers.gibbs.checkpoint import ChainCheckpoint
from fieldwise.solvers.gibbs.design import build_design
from fieldwise.solvers.gibbs.extrapolation import TimeAxis, centre_unseen_values, memorise_entities
from fieldwise.solvers.gibbs.posterior import (
    MAX_VARIANCE_ROWS,
    build_fit,
    build_predictive_variance,
    fit_variance_scales,
)
from fieldwise.solvers.gibbs.sampler import GibbsSampler
from fieldwise.solvers.gibbs.warm_start import WarmStartState, save_state, scale_state
from fieldwise.solvers.learners import (
    Learner,
    LearnerStack,
    SamplerPredictions,
    encode_targets,
    fit_trees,
    stack_learners,
)
from fieldwise.solvers.stack_state import StackedParts, migrate_target_encoding
from fieldwise.solvers.trees.boosting import can_boost
from fieldwise.training.holdout import ValidationSet, count_events
from fieldwise.training.job import NO_ROWS, Fit, Job
from fieldwise.training.validation import UNMEASURED

_MIN_EVENTS_FOR_CLOSE_CALL = 1000
_ROWS_FOR_EQUAL_TRUST = 200
"""With so many held-out rows, their errors count as much as the sampler's own noise variance."""


class _Trial(NamedTuple):
    """What a sampler's first averaged sweeps showed."""

    variance_scales: np.ndarray
    excess_loss: float = np.inf
    """The share by which their Monte Carlo error raised its loss."""
    predictions: SamplerPredictions | None = None
    expected_error: float | None = None
    """The mean squared error that it expects of the held-out rows."""


class _Candidate(NamedTuple):
    """A sampler that has burnt in."""

    sampler: GibbsSampler
    trial: _Trial


def fit(job: Job) -> Fit:
    settings, schedule = job.settings, Schedule.from_job(job)
    is_auto = settings.model == "auto" and settings.l2 is None and settings.fit_linear
    job.progress.start("Sampling", schedule.total)
    with limit_blas_threads():
        sampler, parts = _create_sampler(job, is_auto)
        chooses_terms = is_auto and sampler.can_add_effects
        validation = job.take_validation_set() if schedule.validation > 1 else None
        axis = TimeAxis.find(job, sampler.design) if chooses_terms else None
        plan = _Plan(
            job, schedule, chooses_terms, validation, axis, parts, ChainCheckpoint.from_job(job)
        )
        candidates, learners = plan.predict_validation_rows(sampler)
        best, stack = plan.select_stack(candidates, learners)
        del sampler, candidates
        return plan.finish(best, stack)


def _create_sampler(job: Job, is_auto: bool) -> tuple[GibbsSampler, StackedParts]:
    """The sampler, and the rest of the model that it goes on from."""
    parts, l2 = StackedParts.create_plain(job.link.n_outputs), job.settings.l2
    if job.previous is None:
        return GibbsSampler(job, build_design(job, is_auto), l2, is_sampling=True), parts
    previous = migrate_target_encoding(job.previous)
    warm_start = WarmStartState(previous, job)
    sampler = GibbsSampler(job, warm_start.restore_design(), l2, is_sampling=True)
    sampler.n_previous_rows = int(previous.state["n_rows"][0])
    if not (is_auto and sampler.can_add_effects):
        parts = StackedParts.from_previous(previous, job, sampler.design.group_of)
        warm_start.state = scale_state(warm_start.state, parts.share)
        parts = replace(parts, share=1.0)
    warm_start.restore_sampler(sampler)
    if warm_start.n_factors:
        warm_start.restore_factors(sampler, l2)
    if parts.offset:
        for response, offsets in zip(sampler.responses, parts.compute_offsets(job).T, strict=True):
            response.residuals -= offsets
    return sampler, parts


@dataclass(frozen=True)
class _Plan:
    """The steps of one fit."""

    job: Job
    schedule: Schedule
    chooses_terms: bool
    """False for a named model, and for a batch that only updates a model."""
    validation: ValidationSet | None
    axis: TimeAxis | None
    previous_parts: StackedParts
    checkpoint: ChainCheckpoint

    # 1. Predict the validation rows

    def predict_validation_rows(
        self, sampler: GibbsSampler
    ) -> tuple[list[_Candidate], list[Learner]]:
        """Returns the samplers to choose from, and the other learners."""
        job, validation = self.job, self.validation
        tasks: list[Callable[[], Any]] = [partial(self._run_samplers, sampler)]
        if self.chooses_terms and validation and can_boost(job):
            tasks.append(partial(fit_trees, job, validation))
        (candidates, encodings), *trees = run_concurrently(tasks, job.n_threads)
        return candidates, [learner for learner in trees if learner] + encodings

    def _select_crosses(self, sampler: GibbsSampler) -> None:
        sampler.hold_out(self.validation.held_out if self.validation else NO_ROWS)
        sampler.run(self.schedule.initial)
        if self.chooses_terms and sampler.design.column_encoders:
            chain.select_crosses(sampler, self.schedule.cross_rounds)

    def _run_samplers(self, sampler: GibbsSampler) -> tuple[list[_Candidate], list[Learner]]:
        """Returns the sampler, a baseline without factors if it needs one, and any encoding."""
        self.checkpoint.run("crosses", sampler, [partial(self._select_crosses, sampler)])
        job, design, model = self.job, sampler.design, self.job.settings.model
        may_have_factors = model == "auto" and sampler.can_add_effects and chain.has_pairs(design)
        adds_factors = (model == "fm" or may_have_factors) and not sampler.factors
        needs_baseline = not (job.settings.n_factors or chain.are_factors_harmless(design))
        tasks: list[Callable[[], Any]] = [partial(self._validate, sampler, adds_factors)]
        if self.chooses_terms and self.validation and adds_factors and needs_baseline:
            tasks.append(partial(self._validate, sampler.fork(), adds_factors=False))
        n_samplers = len(tasks)
        may_encode = self.chooses_terms and design.all_columns and can_encode_targets(job)
        if may_encode and self.validation:
            crosses = dict(sampler.cross_keys)  # which the sampler changes meanwhile
            weak = chain.select_weak_crosses(sampler) if design.column_encoders else []
            tasks.append(partial(encode_targets, job, self.validation, design, crosses, weak))
        results = run_concurrently(tasks, job.n_threads)
        return results[:n_samplers], results[n_samplers:]

    def _validate(self, sampler: GibbsSampler, adds_factors: bool) -> _Candidate:
        name = "factors" if adds_factors else "linear"
        step = partial(self._run_trial, sampler, adds_factors)
        trial = _Trial(*self.checkpoint.run(name, sampler, [step]))
        if trial.predictions:  # a list, if it comes from a file
            trial = trial._replace(predictions=SamplerPredictions(*trial.predictions))
        return _Candidate(sampler, trial)

    def _run_trial(self, sampler: GibbsSampler, adds_factors: bool) -> _Trial:
        job, schedule, validation = self.job, self.schedule, self.validation
        if adds_factors:
            chain.start_factors(sampler, schedule.burn_in)
        else:
            sampler.run(schedule.burn_in)
        if schedule.validation < 2:
            return _Trial(np.ones(job.link.n_outputs))

        # Without held-out rows, the spread of the training rows' scores has to do.
        rows = np.arange(min(len(job.train), MAX_VARIANCE_ROWS))
        if validation and len(validation.held_out):
            rows = validation.held_out
        needs_model = bool(validation and (self.axis or not len(validation.held_out)))
        moments = chain.average_predictions(sampler, rows, schedule.validation, needs_model)
        variance_scales = fit_variance_scales(sampler, rows, moments.variances)
        if not job.previous:
            chain.drop_negligible_crosses(sampler, protected=set())
        if validation is None:
            return _Trial(variance_scales)
        trial, model = _Trial(variance_scales, moments.excess_loss), moments.model
        trend = self.axis.extrapolate(model, validation) if self.axis and model else None
        if model and not len(validation.held_out):
            return trial._replace(predictions=self._predict_eval_set(sampler, model, trend))
        return trial._replace(
            predictions=SamplerPredictions(moments.scores, moments.means, trend),
            expected_error=float(moments.variances.mean()) + sampler.likelihood.noise_variance,
        )

    def _predict_eval_set(
        self, sampler: GibbsSampler, posterior_mean: Model, trend: np.ndarray | None
    ) -> SamplerPredictions:
        assert self.validation
        plain = StackedParts.create_plain(self.job.link.n_outputs)
        model = replace(plain, offset=self.previous_parts.offset).combine(posterior_mean)
        centre_unseen_values(model, self.job, sampler.design)
        scores = model.score_rows(self.validation.examples.rows)
        return SamplerPredictions(scores, self.job.link.predictions(scores), trend)

    # 2. Stack

    def select_stack(
        self, candidates: list[_Candidate], learners: list[Learner]
    ) -> tuple[_Candidate, LearnerStack | None]:
        """The better candidate, and its stack. On few events, factors must win clearly."""
        stacks = [
            stack_learners(self.job, self.validation, candidate.trial.predictions, learners)
            for candidate in candidates
            if self.validation and candidate.trial.predictions
        ]
        if not (stacks and self.validation):
            return candidates[0], None
        with_factors, without = stacks[0].measure, stacks[-1].measure
        factors_win = with_factors.loss < without.loss
        if count_events(self.validation.examples.targets) < _MIN_EVENTS_FOR_CLOSE_CALL:
            factors_win = with_factors.clearly_beats(without)
        best = 0 if factors_win else -1
        return candidates[best], stacks[best]

    # 3. Train on all rows

    def finish(self, best: _Candidate, stack: LearnerStack | None) -> Fit:
        job, sampler = self.job, best.sampler
        sampler.progress = job.progress
        n_sweeps = self._count_kept_sweeps(best, stack)
        twins = chain.TwinChains(sampler, self.schedule)
        tasks: list[Callable[[], Any]] = [
            partial(twins.average_all_rows, n_sweeps, self.checkpoint)
        ]
        tasks += [learner.finish for learner in stack.kept if learner.finish] if stack else []
        posterior = run_concurrently(tasks, job.n_threads)[0]
        state = save_state(sampler, posterior.factors)
        variance = build_predictive_variance(
            sampler, best.trial.variance_scales, sampler.likelihood.noise_variance
        )
        if stack and job.link.is_classifier:
            stack = self._restack(twins, best, stack, posterior.model)

        parts = self._weigh_parts(stack, sampler, posterior.model) if stack else self.previous_parts
        model = parts.combine(posterior.model)
        if entities := memorise_entities(model, job):
            parts = parts.add_to_offset(scale_model(entities, 1 / parts.calibration[0]))
            model = add_models(model, entities)
        centre_unseen_values(model, job, sampler.design)

        # The variance is the sampler's, on the scale of the stack's scores or errors.
        ratio = parts.calibration[0]
        if stack and not job.link.is_classifier:
            ratio = self._compute_variance_ratio(best, stack) ** 0.5
        padding = ((0, model.n_combinations - len(variance.crosses)), (0, 0))
        variance = replace(variance, crosses=np.pad(variance.crosses, padding)).rescale(ratio)
        model, state = replace(model, variance=variance), state | parts.to_state(model)
        measure, chosen = (stack.measure, stack.describe()) if stack else (UNMEASURED, {})
        return build_fit(sampler, model, measure, chosen, state)

    def _compute_variance_ratio(self, best: _Candidate, stack: LearnerStack) -> float:
        """The stack's squared error over what the sampler expects, as far as the holdout tells."""
        if not (self.chooses_terms and self.validation and best.trial.expected_error):
            return stack.error_ratio
        n_rows = len(self.validation.held_out)
        trust = n_rows / (n_rows + _ROWS_FOR_EQUAL_TRUST)
        return (
            trust * 2 * stack.measure.loss / best.trial.expected_error
            + (1 - trust) * stack.error_ratio
        )

    def _count_kept_sweeps(self, best: _Candidate, stack: LearnerStack | None) -> int:
        job, schedule = self.job, self.schedule
        n_other_sweeps = best.sampler.n_sweeps + schedule.transition
        if job.link.is_classifier and self.validation and len(self.validation.held_out):
            n_other_sweeps += schedule.transition + schedule.validation  # for `_restack`
        # The errors of many batches would add up.
        if job.settings.max_iter or job.is_incremental or stack is None:
            return schedule.total - n_other_sweeps
        # The weight is not squared, since a few sweeps miss the errors that mix slowly.
        excess_loss = best.trial.excess_loss * stack.sampler_weight / stack.error_ratio
        return min(schedule.total - n_other_sweeps, schedule.count_enough_sweeps(excess_loss))

    def _restack(
        self, twins: chain.TwinChains, best: _Candidate, stack: LearnerStack, posterior_mean: Model
    ) -> LearnerStack:
        """A classifier's scores grow along the chain, so it is stacked by those of the kept sweeps.

        For held-out rows, they are the mean of the scores before those sweeps and after them.
        """
        sampler, early, validation = best.sampler, best.trial.predictions, self.validation
        assert early and validation
        if len(rows := validation.held_out):
            late_scores, late_means = twins.average_held_out(rows)
            scores, means = (early.scores + late_scores) / 2, (early.means + late_means) / 2
            predictions = SamplerPredictions(scores, means, early.trend)
        else:
            predictions = self._predict_eval_set(sampler, posterior_mean, early.trend)
        return stack_learners(self.job, validation, predictions, stack.kept)

    def _weigh_parts(
        self, stack: LearnerStack, sampler: GibbsSampler, posterior_mean: Model
    ) -> StackedParts:
        parts, total = self.previous_parts, stack.scale
        if parts.encoding:  # the sampler's calibration alone says nothing of its weight beside that
            return parts
        # A small batch of `partial_fit` only nudges the calibration.
        n_rows = len(self.job.train)
        trust = min(1, 2 * n_rows / (n_rows + sampler.n_previous_rows))
        calibration = trust * np.append(total, stack.shift) + (1 - trust) * parts.calibration
        parts = replace(parts, calibration=calibration, share=stack.sampler_weight / total)
        for learner, weight in stack.learners:
            if learner.finish:
                parts = parts.add_to_offset(scale_model(learner.finish(), weight / total))
            elif regression := learner.regression:
                coefficients = weight * regression.coefficients
                parts = replace(parts, encoding=replace(regression, coefficients=coefficients))
        if self.axis and stack.trend_share:
            trend = self.axis.build_trend(posterior_mean)
            parts = parts.add_to_offset(scale_model(trend, stack.trend_share / total))
        return parts
