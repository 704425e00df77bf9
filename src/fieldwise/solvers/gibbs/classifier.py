"""Calibrate a sampled classifier, and stack it with a target-encoding model where that gains.

The target-encoding regression is fitted out of fold on the training rows. The calibration, the
blend and any correction are fitted on the holdout. All fold into the model's weights, and add these
keys to the state, and so to the model file, where "rate" stands for target encoding:

    calibration        the scale of the score, then a shift for each output
    blend              as `fit_blend` returns it, for the calibrated score and the target encoding
    rate_coefficients  of the `TargetEncodingModel`
    rate_rows          the size of the batch that they were fitted to, up to a limit
    rate_sizes         the number of keys of each column, then of each cross
    rate_sums          their target statistics
"""

from dataclasses import replace

import numpy as np

from fieldwise.model.model import Model
from fieldwise.solvers.crosses.keys import Cross, Keys
from fieldwise.solvers.crosses.target_encoding import (
    ALL_INPUTS,
    FEW_INPUTS,
    MAX_FIT_ROWS,
    TargetEncodingModel,
    TargetStatistics,
)
from fieldwise.solvers.gibbs.posterior import build_crosses
from fieldwise.solvers.gibbs.sampler import GibbsSampler, Predictions
from fieldwise.solvers.gibbs.warm_start import State, WarmStartState
from fieldwise.training.examples import Examples
from fieldwise.training.stacking import NO_BLEND, fit_blend, fit_calibration, fit_correction

_MIN_EVENTS_FOR_STACKING = 100
"""Holdout rows of the rarer class."""
_MAX_WEAK_CROSSES = 250
_MAX_WEAK_CODES = 8_000_000
"""Rows times crosses. With more rows, the sampler itself finds the crosses that matter."""


def calibrate_and_stack(
    sampler: GibbsSampler,
    model: Model,
    state: State,
    holdout: Predictions | None,
    warm_start: WarmStartState | None,
    cross_gains: dict[Cross, float] | None,
) -> tuple[Model, State]:
    """The final classifier and its state. Without a `holdout`, previous choices stand.

    `cross_gains` has what screening measured, or is None for a model without target encoding.
    """
    train = replace(sampler.job.train, sample_weight=sampler.sample_weight.astype(np.float64))
    previous = warm_start.state if warm_start else {}
    calibration = _update_calibration(sampler, train, holdout, previous)
    state = state | {"calibration": calibration}
    blend, target_model = previous.get("blend", NO_BLEND), None
    if cross_gains is not None and len(sampler.outputs) == 1:
        target_model = _build_target_model(sampler, train, warm_start)
    if target_model:
        n_fit_rows = previous.get("rate_rows", np.zeros(1, np.int64))
        if holdout and _can_refit(train, holdout, n_fit_rows[0]):
            n_fit_rows = np.array([min(len(train), 4 * MAX_FIT_ROWS)])
            weak_crosses = (
                {} if warm_start else _select_weak_crosses(sampler, train, cross_gains or {})
            )
            sampled = target_model.statistics
            stacked = replace(target_model, statistics=[*sampled, *weak_crosses.values()])
            blend = _fit_stack(sampler, train, holdout, calibration, stacked)
            if blend[-1]:
                pruned = {cross: statistics.prune() for cross, statistics in weak_crosses.items()}
                target_model = replace(stacked, statistics=[*sampled, *pruned.values()])
                if pruned:
                    keys = {cross: statistics.keys for cross, statistics in pruned.items()}
                    model, state = _add_weak_crosses(sampler, model, state, keys)
        state |= {"blend": blend, "rate_rows": n_fit_rows, **_save_target_model(target_model)}
    return _fold_into_model(model, calibration, blend, target_model), state


def _update_calibration(
    sampler: GibbsSampler, train: Examples, holdout: Predictions | None, previous: State
) -> np.ndarray:
    """The holdout's calibration, averaged with the previous one if these rows are the fewer."""
    calibration = previous.get("calibration", np.append(1.0, np.zeros(len(sampler.outputs))))
    if holdout is None:
        return calibration
    labels, sample_weight = train.targets[holdout.rows], train.sample_weight[holdout.rows]
    latest = np.append(*fit_calibration(holdout.scores, holdout.means, labels, sample_weight))
    share = min(1, 2 * len(train) / (len(train) + sampler.n_previous_rows))
    return share * latest + (1 - share) * calibration


def _build_target_model(
    sampler: GibbsSampler, train: Examples, warm_start: WarmStartState | None
) -> TargetEncodingModel | None:
    """The target statistics of all rows so far, with the previous coefficients or zeros."""
    encoded = [(column.keys, False) for column in sampler.design.all_columns]
    encoded += [(effect.keys, effect.is_weak) for effect in sampler.outputs[0].crosses.values()]
    if not encoded or (warm_start and "rate_sums" not in warm_start.state):
        return None
    statistics = [TargetStatistics.from_examples(keys, train, is_weak) for keys, is_weak in encoded]
    coefficients = np.zeros(1 + FEW_INPUTS * len(statistics))
    if warm_start:
        sizes, previous = warm_start.state["rate_sizes"], warm_start.state["rate_coefficients"]
        all_sums = warm_start.state["rate_sums"] * warm_start.weight_ratio
        for current, sums in zip(statistics, np.split(all_sums, np.cumsum(sizes)), strict=False):
            current.sums[: len(sums)] += sums
        coefficients = np.zeros(1 + len(previous[1:]) // len(sizes) * len(statistics))
        coefficients[: len(previous)] = previous
    rows, positives = statistics[0].sums.sum(axis=0, dtype=np.float64)
    return TargetEncodingModel(statistics, float((positives + 0.5) / (rows + 1)), coefficients)


def _save_target_model(target_model: TargetEncodingModel) -> State:
    def order_sums(statistics: TargetStatistics) -> np.ndarray:
        """A column's keys are restored in the order of their features."""
        keys, sums = statistics.keys, statistics.sums
        return sums[np.argsort(keys.features)] if keys.members.shape[1] == 1 else sums[:-1]

    return {
        "rate_coefficients": target_model.coefficients,
        "rate_sizes": np.array([statistics.keys.n_keys for statistics in target_model.statistics]),
        "rate_sums": np.concatenate(list(map(order_sums, target_model.statistics))),
    }


def _can_refit(train: Examples, holdout: Predictions, n_previous_fit_rows: int) -> bool:
    """A batch replaces the coefficients only if it estimates them about as well as the last did."""
    labels = train.targets[holdout.rows]
    n_events = min(labels.sum(), len(labels) - labels.sum())
    return n_events >= _MIN_EVENTS_FOR_STACKING and 2 * len(train) >= n_previous_fit_rows


def _select_weak_crosses(
    sampler: GibbsSampler, train: Examples, gains: dict[Cross, float]
) -> dict[Cross, TargetStatistics]:
    """The most promising pairs that the sampler lacks, if it has any crosses of its own.

    Each is too weak to sample, yet together their target encodings tell something.
    """
    design, n_sampled = sampler.design, len(sampler.cross_keys)
    pairs = [cross for cross in gains if len(cross) == 2 and cross not in sampler.cross_keys]
    pairs = sorted((cross for cross in pairs if gains[cross] > 0), key=lambda cross: -gains[cross])
    room = _MAX_WEAK_CODES // design.n_rows - n_sampled // 3
    return {
        cross: TargetStatistics.from_examples(design.build_cross_keys(cross), train, is_weak=True)
        for cross in pairs[: max(0, min(_MAX_WEAK_CROSSES, room, 25 * n_sampled))]
    }


def _fit_stack(
    sampler: GibbsSampler,
    train: Examples,
    holdout: Predictions,
    calibration: np.ndarray,
    target_model: TargetEncodingModel,
) -> np.ndarray:
    """Fit the coefficients of `target_model`, and return its blend with the sampler's score."""
    labels, sample_weight = train.targets[holdout.rows], train.sample_weight[holdout.rows]
    inputs = target_model.fit(train, holdout.rows, sampler.rng, sampler.job.n_threads)
    sampler_scores = calibration[0] * holdout.scores[:, 0] + calibration[1]
    encoding_scores = inputs @ target_model.coefficients
    blend = fit_blend(sampler_scores, encoding_scores, labels, sample_weight)
    if target_model.n_inputs != ALL_INPUTS:
        return blend
    # With many events, refit the coefficients to what the blend still gets wrong.
    shift, sampler_share, encoding_share = blend
    scores = shift + sampler_share * sampler_scores + encoding_share * encoding_scores
    correction = fit_correction(inputs, sampler_scores, scores, labels, sample_weight)
    if correction is None or sampler_share + correction[1] <= 0:
        return blend
    coefficients = encoding_share * target_model.coefficients + correction[0]
    target_model.coefficients = coefficients / (encoding_share or 1)
    return np.array([shift, sampler_share + correction[1], encoding_share or 1])


def _add_weak_crosses(
    sampler: GibbsSampler, model: Model, state: State, weak_keys: dict[Cross, Keys]
) -> tuple[Model, State]:
    """The model and its state, with further crosses that have no weight, variance or evidence."""
    assert model.crosses and model.variance
    sizes = [keys.n_keys for keys in weak_keys.values()]

    def pad(array: np.ndarray, n_zeros: int = sum(sizes)) -> np.ndarray:
        return np.concatenate([array, np.zeros((n_zeros, *array.shape[1:]), array.dtype)])

    counts = [state["cross_counts"], *(keys.counts for keys in weak_keys.values())]
    state = state | {
        "cross_sizes": np.append(state["cross_sizes"], sizes),
        "cross_counts": np.concatenate(counts).astype(np.int32),
        "cross_evidence": pad(state["cross_evidence"]),
        "variances": pad(state["variances"], len(weak_keys)),
    }
    crosses = build_crosses(sampler.cross_keys | weak_keys, pad(model.crosses.weights))
    variance = replace(model.variance, crosses=pad(model.variance.crosses))
    return replace(model, crosses=crosses, variance=variance), state


def _fold_into_model(
    model: Model,
    calibration: np.ndarray,
    blend: np.ndarray,
    target_model: TargetEncodingModel | None,
) -> Model:
    """The model whose own score is the blend of the calibrated one and the target encoding's."""
    shift, sampler_share, encoding_share = blend
    scale, crosses = sampler_share * calibration[0], model.crosses
    weights = model.weights.rescale(scale)
    weights.intercept += (shift + sampler_share * calibration[1:]).astype(np.float32)
    if crosses:
        crosses = replace(crosses, weights=crosses.weights * np.float32(scale))
    if target_model and encoding_share:
        weights.intercept += np.float32(encoding_share * target_model.coefficients[0])
        first = 0
        key_weights = target_model.compute_key_weights()
        for statistics, by_key in zip(target_model.statistics, key_weights, strict=True):
            keys = statistics.keys
            if crosses and keys.members.shape[1] > 1:
                crosses.weights[first : first + keys.n_keys, 0] += encoding_share * by_key[:-1]
                first += keys.n_keys
            else:
                weights.linear[keys.features, 0] += encoding_share * by_key[:-1]
    variance = model.variance and model.variance.rescale(calibration[0])
    return replace(model, weights=weights, crosses=crosses, variance=variance)
