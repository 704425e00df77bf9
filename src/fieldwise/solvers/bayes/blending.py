"""Finish a sampled classifier: scale its score, and mix in the rate model where that gains."""

from dataclasses import replace

import numpy as np

from fieldwise.model.model import Model
from fieldwise.solvers.bayes.chain import Chain
from fieldwise.solvers.bayes.holdout import Held
from fieldwise.solvers.bayes.memory import Memory
from fieldwise.solvers.bayes.runners_up import runners_up, with_idle_crosses
from fieldwise.solvers.crosses.keys import Cross
from fieldwise.solvers.crosses.target_encoding import (
    ALL_INPUTS,
    FEW_INPUTS,
    MAX_FIT_ROWS,
    TargetEncodingModel,
    TargetStatistics,
)
from fieldwise.training.examples import Examples
from fieldwise.training.stacking import fit_calibration, fit_correction, fit_logistic_ridge

_NO_BLEND = np.array([0.0, 1.0, 0.0])
_PULL_TO_EVEN = 1000
_LEAST_EVENTS_FOR_RATES = 100
"""Held-out rows of the rarer class."""


def finished(
    model: Model,
    state: dict[str, np.ndarray],
    chain: Chain,
    held: Held | None,
    memory: Memory | None,
    gains: dict[Cross, float] | None,
) -> tuple[Model, dict[str, np.ndarray]]:
    """The classifier, and the state behind it. Without `held` rows, earlier choices stand.

    `gains` has what candidate crosses promised, or is None for a model without target rates.
    """
    train = replace(chain.job.train, sample_weight=chain.sample_weight.astype(np.float64))
    earlier = memory.state if memory else {}
    calibration = earlier.get("calibration", np.append(1.0, np.zeros(len(chain.outputs))))
    blend, n_events = earlier.get("blend", _NO_BLEND), 0
    if held:
        labels, weights = train.targets[held.rows], train.sample_weight[held.rows]
        latest = np.append(*fit_calibration(held.scores, held.chances, labels, weights))
        share = min(1, 2 * len(train) / (len(train) + chain.n_earlier_rows))
        calibration = share * latest + (1 - share) * calibration
        n_events = min(labels.sum(), len(labels) - labels.sum())
    has_rates = gains is not None and len(chain.outputs) == 1
    rates = _rate_model(chain, train, memory) if has_rates else None
    # A batch replaces the coefficients only if it can tell them about as well as the last one did.
    n_rows = earlier.get("rate_rows", np.zeros(1, np.int64))
    if rates and held and n_events >= _LEAST_EVENTS_FOR_RATES and 2 * len(train) >= n_rows[0]:
        n_rows = np.array([min(len(train), 4 * MAX_FIT_ROWS)])
        added = runners_up(chain, gains) if gains and not memory else {}
        tallies = [TargetStatistics.from_examples(keys, train, True) for keys in added.values()]
        wider = replace(rates, statistics=rates.statistics + tallies)
        inputs = wider.fit(train, held.rows, chain.rng, chain.job.n_threads)
        ours = calibration[0] * held.scores[:, 0] + calibration[1]
        blend = _best_blend(ours, inputs @ wider.coefficients, labels, weights)
        if wider.n_inputs == ALL_INPUTS:
            blend = _refined(blend, wider, inputs, ours, labels, weights)
        if blend[-1]:
            tallies = [tally.prune() for tally in tallies]
            rates = replace(wider, statistics=rates.statistics + tallies)
            added = {cross: tally.keys for cross, tally in zip(added, tallies, strict=True)}
            model, state = (
                with_idle_crosses(model, state, chain, added) if added else (model, state)
            )
    state = state | {"calibration": calibration}
    if rates:
        state |= {
            "blend": blend,
            "rate_rows": n_rows,
            "rate_coefficients": rates.coefficients,
            "rate_sizes": np.array([tally.keys.n_keys for tally in rates.statistics]),
            "rate_sums": np.concatenate([_in_saved_order(tally) for tally in rates.statistics]),
        }
    shift, own_share, rate_share = blend
    model = _rescaled(model, own_share * calibration[0], calibration[0])
    model.weights.intercept += (shift + own_share * calibration[1:]).astype(np.float32)
    if rates and rate_share:
        _add_rates(model, rates, rate_share)
    return model, state


def _in_saved_order(tally: TargetStatistics) -> np.ndarray:
    """A column's keys come back from memory in the order of their features."""
    members = tally.keys.members
    return tally.sums[np.argsort(members[:, 0])] if members.shape[1] == 1 else tally.sums[:-1]


def _rate_model(chain: Chain, train: Examples, memory: Memory | None) -> TargetEncodingModel | None:
    all_keys = [column.keys for column in chain.design.one_hot] + list(chain.cross_keys.values())
    if not all_keys or (memory and "rate_sums" not in memory.state):
        return None
    state = (
        memory.state if memory else {"rate_sums": np.zeros((0, 2)), "rate_sizes": np.zeros(0, int)}
    )
    crosses = chain.outputs[0].crosses.values()
    are_weak = [False] * len(chain.design.one_hot) + [cross.is_asleep for cross in crosses]
    sums = state["rate_sums"] * (memory.worth if memory else 1)
    earlier = np.split(sums, np.cumsum(state["rate_sizes"]))  # ends with an empty one
    tallies = [
        TargetStatistics.from_examples(keys, train, is_weak)
        for position, (keys, is_weak) in enumerate(zip(all_keys, are_weak, strict=True))
    ]
    for tally, before in zip(tallies, earlier, strict=False):
        tally.sums[: len(before)] += before
    rows, positives = tallies[0].sums.sum(axis=0, dtype=np.float64)
    known = state.get("rate_coefficients", np.zeros(0))
    n_inputs = len(known[1:]) // len(state["rate_sizes"]) if memory else FEW_INPUTS
    coefficients = np.zeros(1 + n_inputs * len(tallies))
    coefficients[: len(known)] = known
    return TargetEncodingModel(tallies, float((positives + 0.5) / (rows + 1)), coefficients)


def _best_blend(
    ours: np.ndarray, theirs: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """The shift and the shares of both scores, unless chance could give as much gain."""
    middle = ours.mean()
    inputs = np.column_stack([np.ones(len(ours)), ours - middle, theirs - ours]).astype(np.float32)
    shift, stretch, share = found = fit_logistic_ridge(inputs, labels, weights, 5, offsets=ours)
    before, after = (
        weights @ (np.logaddexp(0, s) - labels * s) for s in (ours, ours + inputs @ found)
    )
    if before - after < 1.5 or share <= 0 or 1 + stretch <= 0:
        return _NO_BLEND
    even = (ours + theirs) / 2  # once both count, few rows cannot tell much better than that
    shift, stretch, share = fit_logistic_ridge(inputs, labels, weights, _PULL_TO_EVEN, offsets=even)
    share = np.clip(share + 0.5, 0, 0.9 * (1 + stretch))
    return np.array([shift - stretch * middle, 1 + stretch - share, share])


def _refined(
    blend: np.ndarray,
    rates: TargetEncodingModel,
    inputs: np.ndarray,
    ours: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
) -> np.ndarray:
    """Refit the `rates` to say what the sampler's score leaves out, and return the new blend."""
    shift, own_share, share = blend
    scores = shift + own_share * ours + share * (inputs @ rates.coefficients)
    found = fit_correction(inputs, ours, scores, labels, weights)
    if found is None or own_share + found[1] <= 0:
        return blend
    rates.coefficients = (share * rates.coefficients + found[0]) / (share or 1)
    return np.array([shift, own_share + found[1], share or 1])


def _rescaled(model: Model, factor: float, spread_factor: float) -> Model:
    crosses = model.crosses and replace(
        model.crosses, weights=model.crosses.weights * np.float32(factor)
    )
    spread = model.variance and model.variance.rescale(spread_factor)
    return replace(model, weights=model.weights.rescale(factor), crosses=crosses, variance=spread)


def _add_rates(model: Model, rates: TargetEncodingModel, share: float) -> None:
    model.weights.intercept += np.float32(share * rates.coefficients[0])
    first = 0
    for tally, weights in zip(rates.statistics, rates.compute_key_weights(), strict=True):
        if model.crosses and tally.keys.members.shape[1] > 1:
            model.crosses.weights[first : first + tally.keys.n_keys, 0] += share * weights[:-1]
            first += tally.keys.n_keys
        else:
            model.weights.linear[tally.keys.members[:, 0], 0] += share * weights[:-1]
