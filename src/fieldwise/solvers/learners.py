"""The default fit's learners beside the sampler, and their stack on the validation rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from fieldwise.model.model import Model
from fieldwise.solvers.crosses.keys import Cross, Keys
from fieldwise.solvers.crosses.target_encoding import (
    TargetRegression,
    fit_target_encoding,
)
from fieldwise.solvers.gibbs.design import Design
from fieldwise.solvers.trees.boosting import BoostedTrees
from fieldwise.training.holdout import ValidationSet
from fieldwise.training.job import Job
from fieldwise.training.stacking import Stack, fit_correction, fit_stack, match_probabilities
from fieldwise.training.validation import Measure

_MAX_WEAK_KEYS = 250_000
"""Of all weak crosses together; or half the rows, if that is more."""


class SamplerPredictions(NamedTuple):
    scores: np.ndarray
    """The posterior mean of the validation rows' scores."""
    means: np.ndarray
    """The posterior mean of their predictions."""
    trend: np.ndarray | None
    """What following the trend in time would add to the scores."""


class Learner(NamedTuple):
    """A learner other than the sampler."""

    name: str
    scores: np.ndarray
    """For the validation rows, which it has not seen."""
    finish: Callable[[], Model] | None = None
    """Returns trees as trained on all rows, and caches them."""
    regression: TargetRegression | None = None
    """A target encoding, which has seen all rows already."""

    @classmethod
    def from_regression(cls, regression: TargetRegression) -> Learner:
        scores = regression.validation_inputs @ regression.coefficients[:, None]
        return cls("target encoding", scores, regression=regression)


def fit_trees(job: Job, validation: ValidationSet) -> Learner | None:
    trees = BoostedTrees(job, validation)
    scores = trees.fit_splits()
    return None if scores is None else Learner("trees", scores, cache(trees.fit_leaves))


def encode_targets(
    job: Job,
    validation: ValidationSet,
    design: Design,
    crosses: dict[Cross, Keys],
    weak_crosses: list[Cross],
) -> Learner:
    """Target-encode the columns, the sampler's `crosses`, and the `weak_crosses` that fit."""
    columns: dict[Cross, Keys] = {(column.group,): column.keys for column in design.all_columns}
    weak, room = {}, max(_MAX_WEAK_KEYS, design.n_rows // 2)
    for cross in weak_crosses:
        if (keys := design.build_cross_keys(cross)).n_keys <= room:
            weak[cross], room = keys, room - keys.n_keys
    regression = fit_target_encoding(job, validation, design.group_of, columns | crosses, weak)
    return Learner.from_regression(regression)


class LearnerStack(NamedTuple):
    sampler_weight: float
    learners: list[tuple[Learner, float]]
    """Those that have a weight, with it."""
    kept: list[Learner]
    """The same learners as they were given, for stacking them again."""
    shift: np.ndarray
    trend_share: float
    measure: Measure
    error_ratio: float
    """The stack's validation loss over that of the sampler alone."""

    @property
    def scale(self) -> float:
        """The weight of the sampler and the trees together."""
        return self.sampler_weight + sum(weight for one, weight in self.learners if one.finish)

    def describe(self) -> dict[str, float]:
        """For `Fit.chosen`."""
        chosen = {f"weight of {learner.name}": float(weight) for learner, weight in self.learners}
        if not np.isclose(self.sampler_weight, 1):
            chosen = {"weight of the sampler": self.sampler_weight} | chosen
        return chosen | ({"share of the trend": self.trend_share} if self.trend_share else {})


def stack_learners(
    job: Job, validation: ValidationSet, sampler: SamplerPredictions, learners: list[Learner]
) -> LearnerStack:
    """A regression on target encodings must be the last of the `learners`."""
    alone = Stack(np.ones(1), np.zeros(job.link.n_outputs), 0, sampler.scores)
    if job.link.is_classifier:
        alone = match_probabilities(sampler.scores, sampler.means, validation, job.link)
    scores = np.array([alone.scores, *(learner.scores for learner in learners)])
    stack, final, optimism = fit_stack(scores, validation, job.link, sampler.trend), learners, 0.0
    if learners and (regression := learners[-1].regression) and regression.has_many_events:
        stack, regression, optimism = _refit_regression(stack, regression, alone.scores, validation)
        final = [*learners[:-1], Learner.from_regression(regression)]
    measure, before = (job.measure(one.scores, validation.examples) for one in (stack, alone))
    measure.metrics["validation_loss"] += optimism
    used = np.flatnonzero(stack.weights[1:])
    return LearnerStack(
        sampler_weight=float(stack.weights[0] * alone.weights[0]),
        learners=[(final[index], stack.weights[1 + index]) for index in used],
        kept=[learners[index] for index in used],
        shift=stack.shift + stack.weights[0] * alone.shift,
        trend_share=stack.trend_share,
        measure=measure,
        error_ratio=(measure.loss + 1e-12) / (before.loss + 1e-12),
    )


def _refit_regression(
    stack: Stack,
    regression: TargetRegression,
    sampler_scores: np.ndarray,
    validation: ValidationSet,
) -> tuple[Stack, TargetRegression, float]:
    """Correct the regression's coefficients by what the stack gets wrong.

    Also returns by how much fitting so many coefficients flatters the validation loss.
    """
    examples, inputs = validation.examples, regression.validation_inputs
    correction = fit_correction(
        inputs, sampler_scores[:, 0], stack.scores[:, 0], examples.targets, examples.sample_weight
    )
    if correction is None or stack.weights[0] + correction.base_coefficient <= 0:
        return stack, regression, 0
    weights = stack.weights.copy()
    weights[0] += correction.base_coefficient
    weights[-1] = weights[-1] or 1
    coefficients = (
        stack.weights[-1] * regression.coefficients + correction.coefficients
    ) / weights[-1]
    scores = stack.scores + correction.base_coefficient * sampler_scores
    scores += inputs @ correction.coefficients[:, None]
    optimism = correction.degrees_of_freedom / examples.sample_weight.sum()
    refitted = replace(regression, coefficients=coefficients)
    return stack._replace(weights=weights, scores=scores), refitted, optimism
