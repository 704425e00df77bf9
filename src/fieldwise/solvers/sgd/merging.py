"""Parameter merging: combine the updates that workers made from one start, as if made in sequence.

**Each feature.** For one weight or vector, let G be its gradient accumulator before a round, ΔG
what some rows add to that, and s the shares of the L2 penalty that they pay. The step sizes on
those rows, each times the hessian that it meets, add up to about

    τ = 2 rate (c ΔG / accumulator_scale + l2 s) / (√G + √(G + ΔG))

While τ is small, the weight stays far from the rows' optimum, and the workers' deltas should be
added. Where it is large, each worker has got there, and they should be averaged. So each worker
multiplies its delta by

    gain(ΔG, s) = (√G + √(G + ΔG)) (1 + τ⁴)^¼

and the sum is divided by gain(ΣΔG, Σs). The first factor gives all workers the pooled step size.

**Each column.** An error that all rows share moves all features a little, and every worker corrects
the whole of it. Added up, that overshoots once for each worker. So a column's mean over the rows
moves only as far as it did for the average worker; frequent features take back the excess.

An *update* has, for each item and output, a cell (gain times the weight's delta, ΔG of the weight,
ΔG of the vector, s), then gain times the vector's delta. Updates add up in any grouping.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fieldwise.kernels.compiling import kernel
from fieldwise.kernels.memory import as_readonly
from fieldwise.kernels.rows import unsigned
from fieldwise.model.terms.base import CELL, ParameterBlock
from fieldwise.solvers.sgd.kernel import ACCUMULATORS, PENALTY_SHARE, WEIGHT, Step

# Like `ACCUMULATORS` and every `steps` below, these are for the weights and then for the vectors.
_DELTAS = (slice(WEIGHT, WEIGHT + 1), slice(CELL, None))
"""Where an update holds them."""
_HESSIAN_SCALES = (2.0, 1.0)
"""c: the hessian per squared gradient."""


class ColumnLayout(NamedTuple):
    """How a block's items group into the columns that each row picks from."""

    offsets: np.ndarray
    """Each column's first item, then the number of items."""
    frequencies: np.ndarray
    """The share of the rows that hold each item."""


class FeatureSums(NamedTuple):
    """Numbers for some of the features, such as updates or counts, which add up over workers."""

    features: np.ndarray
    """Ascending."""
    values: np.ndarray
    """2-D, with a row for each feature."""

    def split(self, edges: np.ndarray) -> list[FeatureSums]:
        """Split into feature ranges: range i is from `edges[i]` up to `edges[i + 1]`."""
        bounds = pairwise(np.searchsorted(self.features, edges))
        return [FeatureSums(self.features[a:b], self.values[a:b]) for a, b in bounds]


def sum_by_feature(terms: Sequence[FeatureSums]) -> FeatureSums:
    if len(terms) == 1:
        return terms[0]
    features = np.sort(np.concatenate([term.features for term in terms]), kind="stable")
    features = features[np.diff(features, prepend=-1) != 0]
    sums = np.zeros((len(features), terms[0].values.shape[1]), terms[0].values.dtype)
    for term in terms:
        _add_values(as_readonly(term.features), as_readonly(term.values), features, sums)
    return FeatureSums(features, sums)


@kernel
def _add_values(features: Any, values: Any, all_features: Any, sums: Any) -> None:
    position = 0
    for row in range(len(features)):
        while all_features[unsigned(position)] != features[row]:
            position += 1
        for column in range(values.shape[1]):
            sums[unsigned(position), column] += values[row, column]


def compute_update(
    before: ParameterBlock, after: ParameterBlock, counts: np.ndarray, steps: tuple[Step, Step]
) -> np.ndarray:
    """Return one worker's update, with a row per item. `counts` are its rows that held each."""
    before, after = _view_by_unit(before), _view_by_unit(after)
    update = np.empty((*before.cells.shape[:2], CELL + before.vectors.shape[2]), np.float32)
    update[..., :CELL] = after.cells - before.cells
    update[..., PENALTY_SHARE] = before.cells[..., PENALTY_SHARE] * counts[:, None]
    gains = _compute_gains(before.cells, update, steps)
    for at, old, new, gain in zip(_DELTAS, _undo_l1(before), _undo_l1(after), gains, strict=True):
        update[..., at] = (new - old) * gain[..., None]
    return update.reshape(len(update), update.shape[1] * update.shape[2])


def merge_updates(
    block: ParameterBlock,
    updates: list[FeatureSums],
    n_workers: int,
    columns: ColumnLayout,
    steps: tuple[Step, Step],
) -> None:
    """Apply to `block` the sum of the workers' `updates`, which comes in feature ranges."""
    units = _view_by_unit(block)
    n_outputs, width = units.cells.shape[1], CELL + units.vectors.shape[2]
    # How far each column's mean would overshoot, and how far a correction of 1 would move it.
    excesses = np.zeros((len(columns.offsets) - 1, n_outputs, width))
    sensitivities, ranges = np.zeros_like(excesses), []
    for items, sums in updates:
        update = sums.reshape(len(items), n_outputs, width)
        cells, frequencies = units.cells.take(items, axis=0), columns.frequencies[items, None]
        gains = _compute_gains(cells, update, steps)
        worker_gains = _compute_gains(cells, update[..., :CELL] / n_workers, steps)
        bounds = np.searchsorted(items, columns.offsets)
        for at, gain, worker_gain in zip(_DELTAS, gains, worker_gains, strict=True):
            surplus = frequencies * (1 / gain - 1 / (n_workers * worker_gain))
            for output in range(n_outputs):
                excess = _sum_by_column(update[:, output], surplus[:, output], bounds)
                excesses[:, output, at] += excess[:, at]
            sensitivity = _sum_by_column(frequencies / gain, frequencies[:, 0], bounds)
            sensitivities[..., at] += sensitivity[..., None]
        ranges.append((items, update, gains, np.diff(bounds)))
    corrections = (excesses / np.maximum(sensitivities, 1e-300)).astype(np.float32)

    for items, update, gains, column_sizes in ranges:
        deltas = np.repeat(corrections, column_sizes, axis=0)
        deltas *= -columns.frequencies[items, None, None]
        deltas += update
        merged = ParameterBlock(*(array.take(items, axis=0) for array in units))
        parameters = _undo_l1(merged)
        for values, at, slot, gain in zip(parameters, _DELTAS, ACCUMULATORS, gains, strict=True):
            values += deltas[..., at] / gain[..., None]
            merged.cells[..., slot] += update[..., slot]
        if merged.weight_duals.size:
            _apply_l1(merged, parameters, steps)
        for array, merged_array in zip(units, merged, strict=True):
            array[items] = merged_array


def _compute_gains(
    cells: np.ndarray, update: np.ndarray, steps: tuple[Step, Step]
) -> list[np.ndarray]:
    def compute_gain(slot: int, step: Step, hessian_scale: float) -> np.ndarray:
        roots = np.sqrt(cells[..., slot]) + np.sqrt(cells[..., slot] + update[..., slot])
        loss_hessians = hessian_scale / step.accumulator_scale * update[..., slot]
        hessians = loss_hessians + step.l2 * update[..., PENALTY_SHARE]
        tau = np.minimum(2 * step.rate * hessians / roots, 1e9)
        return roots * np.sqrt(np.sqrt(1 + np.square(np.square(tau))))

    return list(map(compute_gain, ACCUMULATORS, steps, _HESSIAN_SCALES, strict=True))


def _sum_by_column(values: np.ndarray, weights: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Row i is the weighted sum of the `values` from `bounds[i]` up to `bounds[i + 1]`."""
    shape = (len(bounds) - 1, len(weights))
    return sparse.csr_array((weights, np.arange(len(weights)), bounds), shape) @ values


def _view_by_unit(block: ParameterBlock) -> ParameterBlock:
    """Return views with the axes (item, output, number)."""
    n_items, n_outputs = len(block.cells), block.cells.shape[1] // CELL
    return ParameterBlock(
        *(array.reshape(n_items, n_outputs, array.shape[1] // n_outputs) for array in block)
    )


def _list_groups(units: ParameterBlock) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Return the values, duals and accumulators of the weights, and of the vectors."""
    values = units.cells[..., _DELTAS[0]], units.vectors
    duals = units.weight_duals, units.vector_duals
    accumulators = (units.cells[..., slot, None] for slot in ACCUMULATORS)
    return list(zip(values, duals, accumulators, strict=True))


def _undo_l1(units: ParameterBlock) -> list[np.ndarray]:
    """Return views of the weights and vectors; for FTRL, their values before soft thresholding."""
    if not units.weight_duals.size:
        return [values for values, _, _ in _list_groups(units)]
    return [duals / np.sqrt(accumulators) for _, duals, accumulators in _list_groups(units)]


def _apply_l1(
    units: ParameterBlock, parameters: list[np.ndarray], steps: tuple[Step, Step]
) -> None:
    """The inverse of `_undo_l1`: set FTRL's duals and values from `parameters`."""
    for group, unthresholded, step in zip(_list_groups(units), parameters, steps, strict=True):
        values, duals, accumulators = group
        root = np.sqrt(accumulators)
        duals[...] = unthresholded * root
        values[...] = (duals - np.clip(duals, -step.threshold, step.threshold)) / root
