"""Warm starts: the weights, optimiser state and hyperparameters that `partial_fit` goes on from.

`workspace` lists the keys of the optimiser state.
"""

import numpy as np

from fieldwise.model.losses import LOGITS_PER_PROBIT
from fieldwise.model.terms.base import CELL
from fieldwise.model.weights import Weights, invert_index_map
from fieldwise.solvers.sgd.epochs import InMemoryDataset, run_epochs
from fieldwise.solvers.sgd.kernel import RULES, VECTOR_ACCUMULATOR, WEIGHT_ACCUMULATOR
from fieldwise.solvers.sgd.schedule import Hyperparameters
from fieldwise.solvers.sgd.workspace import InitialState, OptimiserState, require_training_memory
from fieldwise.training.job import IMPORTED, Fit, Job

_ASSUMED_EPOCHS = 5
_MIN_ASSUMED_ROWS = 100_000
"""An imported model is taken to have seen the new rows so many times, and so many rows at least."""
_ABSENT_FEATURE_COUNT = 0.2
"""The rows per epoch that are assumed for an imported feature that the new rows do not hold."""
_MAX_MEASURED_ROWS = 20_000


def prepare_warm_start(job: Job, previous: Fit) -> tuple[InitialState, Hyperparameters]:
    """Carry `previous` over to the job's features, solver and link."""
    _check_state(previous)
    weights, link = previous.model.weights.reindex(job.new_to_old), previous.model.link
    state = _reindex_state(previous.state, job.new_to_old)
    if previous.solver != job.settings.solver or link != job.link:
        state = {key: array for key, array in state.items() if key.endswith("counts")}
        old_scale = LOGITS_PER_PROBIT if link.is_probit else link.scale
        weights = weights.rescale(old_scale / job.link.scale)
    require_training_memory(weights, job.settings.solver, n_snapshots=1)
    multipliers = previous.chosen.get("multipliers", ())
    if previous.solver == IMPORTED:
        state, values = _estimate_imported_state(job, weights), job.train.rows.values
        # Default penalties are for values of unit size; normalised rows need far larger weights.
        l2_multiplier = 1.0 if values is None or not len(values) else float(np.mean(values**2))
        multipliers = (1.0, l2_multiplier)
    hyperparameters = Hyperparameters.from_settings(job.settings, *multipliers)
    return InitialState.from_job(job, weights, state), hyperparameters


def _check_state(fit: Fit) -> None:
    """Check a gradient solver's state against its weights: it may have come from a file."""
    if fit.solver not in RULES:
        return
    for key, layout in _describe_state(fit).items():
        array = fit.state.get(key)
        if array is None or (array.shape, array.dtype) != layout or not np.isfinite(array).all():
            raise ValueError(
                f"the model's training state is damaged: {key!r} does not fit its weights. It "
                "can still predict, but partial_fit cannot go on from it: use fit"
            )


def _describe_state(fit: Fit) -> dict[str, tuple[tuple[int, ...], type]]:
    """Return the shape and the type that each array of the state must have."""
    weights, has_duals = fit.model.weights, not RULES[fit.solver].is_descent
    layouts: dict[str, tuple[tuple[int, ...], type]] = {
        "counts": ((weights.n_features,), np.int64),
        "pair_counts": ((weights.pairs.n_keys,), np.int64),
        "slope_square": ((1,), np.float64),
    }
    for block, n_items, stride in [
        ("features", weights.n_features, weights.term.stride),
        ("pairs", weights.pairs.n_keys, 0),
        ("shared", 1, weights.shared.shape[1]),
    ]:
        widths = {"cells": CELL, "weight_duals": has_duals, "vector_duals": has_duals * stride}
        for key, width in widths.items():
            layouts[f"{block}.{key}"] = (n_items, weights.n_outputs * width), np.float32
    return layouts


def _reindex_state(state: OptimiserState, new_to_old: np.ndarray) -> OptimiserState:
    """Return the state for `Weights.reindex(new_to_old)`, in which new features have no rows."""
    if "counts" not in state:
        return {}
    old_to_new = invert_index_map(new_to_old)
    counts = np.zeros(len(new_to_old), np.int64)
    counts[old_to_new] = state["counts"]
    return state | {"counts": counts, "old_to_new": old_to_new}


def _estimate_imported_state(job: Job, weights: Weights) -> OptimiserState:
    """Estimate the optimiser state that an imported model lacks.

    With none, its weights would count as those of one row, and the first steps and penalties would
    wipe them out. So the model is taken to have seen rows like the new ones, only far more of them.
    An epoch at a learning rate of zero measures the gradients on a sample of those.
    """
    initial, n_rows = InitialState.from_job(job, weights), job.n_rows
    stride = 1 + len(job.train) // _MAX_MEASURED_ROWS
    sample = InMemoryDataset(job.train, np.arange(0, len(job.train), stride))
    no_steps = Hyperparameters(0, 0, 0, job.settings.fit_linear)
    state = run_epochs(initial, no_steps, sample, 1, is_trial=True).optimiser_state

    job_counts = initial.counts - 1  # without a state, each feature starts at one row
    n_epochs, is_old = max(_ASSUMED_EPOCHS, _MIN_ASSUMED_ROWS / n_rows), job.new_to_old >= 0
    counts = (n_epochs * np.maximum(job_counts, _ABSENT_FEATURE_COUNT) * is_old).astype(np.int64)
    for block, n_assumed, n_measured in [
        ("features", counts, max(1, job_counts.sum() * len(sample) / n_rows)),
        ("shared", np.array([n_epochs * n_rows]), len(sample)),
    ]:
        for slot, key in [
            (WEIGHT_ACCUMULATOR, "weight_duals"),
            (VECTOR_ACCUMULATOR, "vector_duals"),
        ]:
            accumulators = state[f"{block}.cells"][:, slot::CELL]
            assumed = 1 + n_assumed[:, None] * (accumulators - 1).sum(dtype=float) / n_measured
            state[f"{block}.{key}"] *= np.sqrt(assumed / accumulators)  # FTRL's weights must stay
            accumulators[...] = assumed
    return state | {"counts": counts}
