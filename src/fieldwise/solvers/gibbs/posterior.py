"""Summarise a sampler's kept sweeps as an ordinary `Model`: the posterior mean and its variance.

Prior covariates fold into the weights of their keys, so the model scores as any other does.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from fieldwise.encoding.column_encoders import SplineEncoder
from fieldwise.kernels.threads import run_all, split_range
from fieldwise.model.model import Model
from fieldwise.model.variance import PredictiveVariance
from fieldwise.model.weights import Weights
from fieldwise.solvers.crosses.keys import build_crosses
from fieldwise.solvers.gibbs.design import Column, Design
from fieldwise.solvers.gibbs.regression import INCLUSION_PROBABILITY, VARIANCE
from fieldwise.solvers.gibbs.sampler import GibbsSampler, Output
from fieldwise.training.job import Fit
from fieldwise.training.validation import Measure

MAX_VARIANCE_ROWS = 5000
"""The rows that `fit_variance_scales` needs at most."""


def build_fit(
    sampler: GibbsSampler,
    model: Model,
    measure: Measure,
    chosen: dict[str, Any],
    state: dict[str, np.ndarray],
) -> Fit:
    """The solver's result. `measure` is from the holdout; an `eval_set` takes its place."""
    job = sampler.job
    if job.validation is not None:
        measure = job.measure(model.score_rows(job.validation.rows), job.validation)
    sampler.history[-1] |= measure.metrics
    previous = job.previous.history if job.previous else []
    history = previous + [
        entry | {"epoch": entry["epoch"] + len(previous)} for entry in sampler.history
    ]
    chosen = chosen | {"model": job.settings.model, "left_out": list(job.unjoined_sides)}
    job.progress.report(history[-1])
    return Fit(model, job.settings.solver, history, len(history), chosen, state)


# The posterior mean of the factors


class FactorSketch:
    """The mean of many FMs as one FM of a given `rank`.

    Pair weights are V Vᵀ, so their mean over draws is that of the draws' factors stacked side by
    side. A truncated SVD, repeated as draws arrive, keeps the stack only a few draws wide.
    """

    def __init__(self, counts: np.ndarray, n_factors: int, rank: int, n_threads: int) -> None:
        """`counts` weighs each vector in the SVD."""
        self.root_counts = np.sqrt(counts + 1, dtype=np.float32)[:, None]
        self.rank, self.n_threads = rank, n_threads
        self.stack = np.zeros((len(counts), rank + max(3 * n_factors, 32)), np.float32)
        self.n_filled = self.n_draws = 0

    @classmethod
    def from_sampler(cls, sampler: GibbsSampler, n_factors: int, rank: int) -> Self:
        """An empty sketch for what `Factors.compute_prediction_vectors` returns."""
        design, key_counts, side_counts = sampler.design, [], []
        for column in design.factored_columns:
            counts, covariates = np.append(column.keys.counts, 0), sampler.covariates[column]
            key_counts.append(counts)
            side_counts.append(counts @ covariates.matrix[:, covariates.side_columns].power(2))
        real_counts = design.real_matrix.power(2).sum(axis=0)
        counts = np.concatenate([*key_counts, real_counts, *side_counts])
        return cls(counts, n_factors, rank, sampler.job.n_threads)

    def add(self, vectors: np.ndarray) -> None:
        np.multiply(vectors, self.root_counts, out=self._take_columns(vectors.shape[1]))
        self.n_draws += 1

    def merge(self, other: FactorSketch) -> None:
        """Add the draws of another chain."""
        other._truncate()
        self._take_columns(other.n_filled)[:] = other.stack[:, : other.n_filled]
        self.n_draws += other.n_draws

    def compute_mean(self) -> np.ndarray:
        self._truncate()
        return self.stack[:, : self.n_filled] / self.root_counts / np.float32(self.n_draws**0.5)

    def _take_columns(self, width: int) -> np.ndarray:
        if self.n_filled + width > self.stack.shape[1]:
            self._truncate()
        self.n_filled += width
        return self.stack[:, self.n_filled - width : self.n_filled]

    def _truncate(self) -> None:
        """Project the stack onto its top right singular vectors."""
        spans = split_range(len(self.stack), 2048) or [(0, 0)]
        chunks = [self.stack[start:stop] for start, stop in spans]
        filled = slice(self.n_filled)
        grams = run_all(lambda chunk: chunk[:, filled].T @ chunk[:, filled], chunks, self.n_threads)
        _, eigenvectors = np.linalg.eigh(np.sum(grams, axis=0))
        basis = np.ascontiguousarray(eigenvectors[:, ::-1][:, : self.rank])
        self.n_filled = basis.shape[1]

        def project(chunk: np.ndarray) -> None:
            chunk[:, : self.n_filled] = chunk[:, filled] @ basis

        run_all(project, chunks, self.n_threads)


class ProcrustesMean:
    """The factors' mean and precision, with each draw first rotated to match the draws so far."""

    def __init__(self) -> None:
        self.n_draws = 0
        self.vectors, self.precisions = np.zeros((2, 1), np.float32)

    def add(self, vectors: np.ndarray, precisions: np.ndarray, n_draws: int = 1) -> None:
        """Add a draw, or the mean of several."""
        if self.n_draws:
            rotation = self._find_rotation(vectors)
            vectors, precisions = vectors @ rotation, precisions @ rotation**2
        self.n_draws += n_draws
        share = n_draws / self.n_draws
        self.vectors = self.vectors + share * (vectors - self.vectors)
        self.precisions = self.precisions + share * (precisions - self.precisions)

    def align(self, vectors: np.ndarray) -> np.ndarray:
        """The entities' part of a sketch's mean `vectors`, rotated to match the draws."""
        entities = vectors[: len(self.vectors)]
        return entities @ self._find_rotation(entities)

    def _find_rotation(self, vectors: np.ndarray) -> np.ndarray:
        weighted = vectors * self.precisions.mean(axis=1, keepdims=True)
        covariance = weighted.T @ self.vectors
        tie_break = 1e-6 * np.eye(*covariance.shape)  # keeps unused lanes where they are
        left, _, right = np.linalg.svd(covariance + tie_break, full_matrices=False)
        return (left @ right).astype(np.float32)


# The posterior mean as a model


def build_model(sampler: GibbsSampler, vectors: list[np.ndarray]) -> Model:
    """`vectors` has each output's mean factors in the layout of `scatter_vectors`, or is empty."""
    job, encoder = sampler.job, sampler.job.encoder
    side_fields = _list_side_fields(sampler)
    if vectors:
        kind, rank = "fwfm" if side_fields else "fm", vectors[0].shape[1]
    else:
        kind, rank = "poly2" if job.settings.model == "poly2" else "linear", 0
    n_fields, n_outputs = len(encoder.field_names), len(sampler.outputs)
    weights = Weights.zeros(kind, rank, n_fields, encoder.n_features, n_outputs)
    weights.pairs = sampler.design.pairs
    weights.pair_weights = np.zeros((weights.pairs.n_keys, n_outputs), np.float32)
    for index, output in enumerate(sampler.outputs):
        weights.intercept[index], linear = _compute_linear_weights(sampler, output)
        weights.linear[:, index] = linear[: encoder.n_features]
        weights.pair_weights[:, index] = linear[encoder.n_features :]
        if vectors:
            scatter_vectors(sampler, vectors[index], weights.factors[:, index])
    if (field_weights := weights.term.field_weights_in(weights.shared)) is not None:
        for fields in side_fields:  # an id and its side features act as one vector
            field_weights[:, fields[:, None], fields] = 0
    cross_means = [
        [effect.compute_means(sampler.n_kept)[0] for effect in output.crosses.values()]
        for output in sampler.outputs
    ]
    unseen, cross_weights = _subtract_unseen(cross_means)
    weights.intercept += unseen
    crosses = build_crosses(sampler.cross_keys, cross_weights) if sampler.cross_keys else None
    _extend_splines(weights, sampler)
    if not (job.train.targets.any() or job.link.is_classifier or sampler.n_previous_rows):
        weights = weights.rescale(0)  # a constant target: all else is the draws' noise
    return Model(encoder, weights, job.link, crosses)


def _extend_splines(weights: Weights, sampler: GibbsSampler) -> None:
    """Give a last knot that no row has reached, a time's future, the weights of the one before."""
    design = sampler.design
    for group, encoder in enumerate(design.column_encoders):
        if isinstance(encoder, SplineEncoder) and len(encoder.knots) > 1:
            last = design.find_features(group)[-1]
            if not design.is_seen[last]:
                weights.linear[last] = weights.linear[last - 1]
                weights.vectors[last] = weights.vectors[last - 1]


def scatter_vectors(sampler: GibbsSampler, vectors: np.ndarray, out: np.ndarray) -> None:
    """Write `vectors` to the features that they belong to.

    They are by entity, and may go on by side feature, as `Factors.compute_prediction_vectors`.
    """
    design, first = sampler.design, 0
    for column in design.factored_columns:
        _scatter_keys(design, column, vectors[first : first + column.keys.n_keys + 1], out)
        first += column.keys.n_keys + 1
    sides = [sampler.covariates[column].side_features for column in design.factored_columns]
    rest = vectors[first:]
    out[np.concatenate([design.real_features, *sides])[: len(rest)]] = rest


def _scatter_keys(design: Design, column: Column, by_key: np.ndarray, out: np.ndarray) -> None:
    """Write a number or vector for each key to its feature, and the last to all unseen features."""
    out[design.find_features(column.group)] = by_key[-1]
    out[column.keys.features] = by_key[:-1]


def _compute_linear_weights(sampler: GibbsSampler, output: Output) -> tuple[float, np.ndarray]:
    """The intercept, and a weight for each of the design's features."""
    design, n_kept = sampler.design, sampler.n_kept
    linear = np.zeros(design.n_features)
    real = np.concatenate([weights.compute_means(n_kept) for weights in output.real_weights])
    intercept, linear[design.real_features[: len(real) - 1]] = real[0], real[1:]
    for column, effect in zip(design.columns, output.columns, strict=False):
        by_key, coefficients = effect.compute_means(n_kept)
        linear[effect.covariates.side_features] = coefficients[effect.covariates.side_columns]
        if (within := output.within_ids.get(column.group)) and column.side is not None:
            differences = within.compute_means(n_kept)
            linear[within.features] += differences
            by_key[:-1] -= column.side[:, within.features] @ differences
        # The column's constant belongs in the intercept, since only their sum is identified.
        _scatter_keys(design, column, by_key - coefficients[0], linear)
        intercept += coefficients[0]
    return intercept, linear


def _list_side_fields(sampler: GibbsSampler) -> list[np.ndarray]:
    """For each id that has side features, its field and theirs."""
    fields = sampler.job.encoder.fields
    return [
        np.unique(fields[[column.keys.features[0], *covariates.side_features]])
        for column, covariates in sampler.covariates.items()
        if len(covariates.side_columns)
    ]


def _subtract_unseen(by_output: list[list[np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """Split numbers by output, cross and key into the sum for unseen keys, and the differences."""
    unseen = [sum(by_key[-1] for by_key in by_cross) for by_cross in by_output]
    differences = [
        np.concatenate([[], *(by_key[:-1] - by_key[-1] for by_key in by_cross)])
        for by_cross in by_output
    ]
    return np.array(unseen, np.float32), np.column_stack(differences).astype(np.float32)


# The predictive variance


class _Variances(NamedTuple):
    """One output's conditional variances: those of each weight, given all others.

    Each array has two rows, which split a variance by its source. The first is the prior's share:
    all of it for a key without rows. These shares are independent, so they add up over a row. The
    second is the data's share. Their sum ignores the posterior correlations between weights, so
    `fit_variance_scales` corrects it.
    """

    intercept: np.ndarray
    features: np.ndarray
    crosses: list[np.ndarray]


def fit_variance_scales(
    sampler: GibbsSampler, rows: np.ndarray, actual_variances: np.ndarray
) -> np.ndarray:
    """Moment matching: the scale of the data's share of `_Variances`, for each output.

    At that scale, a row's summed variances equal the variance of its sampled scores, on average.
    """
    job, rows = sampler.job, rows[:MAX_VARIANCE_ROWS]
    squares = job.train.take(rows).rows.to_matrix(job.encoder.n_features).power(2)
    mean_variances, scales = actual_variances[:MAX_VARIANCE_ROWS].mean(axis=0), []
    for output, actual in zip(sampler.outputs, mean_variances, strict=True):
        variances = _compute_variances(sampler, output)
        means = variances.intercept + (squares @ variances.features.T).mean(axis=0)
        for by_key, keys in zip(variances.crosses, sampler.cross_keys.values(), strict=True):
            means += by_key[:, keys.codes[rows]].mean(axis=1)
        scales.append(np.clip((actual - means[0]) / means[1], 0.1, 3))
    return np.array(scales)


def build_predictive_variance(
    sampler: GibbsSampler, scales: np.ndarray, noise_variance: float
) -> PredictiveVariance:
    """The posterior's uncertainty, as one variance per feature and per key of a cross."""
    intercepts, features, crosses = [], [], []
    for output, scale in zip(sampler.outputs, scales, strict=True):
        variances, mix = _compute_variances(sampler, output), np.array([1, scale])
        intercepts.append(mix @ variances.intercept)
        features.append(mix @ variances.features)
        crosses.append([mix @ by_key for by_key in variances.crosses])
    unseen, by_combination = _subtract_unseen(crosses)
    base = unseen + np.array(intercepts, np.float32)
    by_feature = np.column_stack(features).astype(np.float32)
    return PredictiveVariance(noise_variance, base, by_feature, by_combination)


def _compute_variances(sampler: GibbsSampler, output: Output) -> _Variances:
    design, n_kept = sampler.design, sampler.n_kept
    features = np.zeros((2, design.n_features))
    real = np.concatenate([weights.compute_variances(n_kept) for weights in output.real_weights])
    features[1, design.real_features[: len(real) - 1]] = real[1:]
    sparse_groups = np.unique(design.group_of[design.sparse_features])
    for group, prior in zip(sparse_groups, output.sparse.coefficients.priors, strict=False):
        unseen = np.setdiff1d(design.find_features(group), design.real_features)
        features[0, unseen] = prior[VARIANCE] * prior[INCLUSION_PROBABILITY]
    by_column = {column: np.zeros((2, column.keys.n_keys + 1)) for column in design.columns}
    for column, effect in zip(design.columns, output.columns, strict=False):
        by_column[column] += _split_variances(*effect.compute_variances(n_kept))
    if factors := output.factors:
        precision = float(output.response.precisions.sum())
        precision *= 1 + sampler.n_previous_rows / design.n_rows
        by_block = [_split_variances(*block) for block in factors.compute_variances(precision)]
        for column, by_key in zip(design.factored_columns, by_block, strict=False):
            by_column[column] += by_key
        real_blocks = by_block[len(design.factored_columns) :]
        features[:, design.real_features] += np.hstack([features[:, :0], *real_blocks])
    for column, by_key in by_column.items():
        _scatter_keys(design, column, by_key.T, features.T)
    crosses = [
        _split_variances(*effect.compute_variances(n_kept)) for effect in output.crosses.values()
    ]
    n_features = sampler.job.encoder.n_features
    return _Variances(np.array([0, real[0]]), features[:, :n_features], crosses)


def _split_variances(variances: np.ndarray, prior_variance: float) -> np.ndarray:
    """With data of precision τ, 1/v = 1/prior + τ. So v = v²/prior + v²τ: the two shares."""
    from_prior = variances**2 / (prior_variance + 1e-30)
    return np.array([from_prior, variances - from_prior])
