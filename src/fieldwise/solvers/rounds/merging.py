"""Merge what workers learned from one start, much as if they had taken turns.

**Each feature.** For one weight or vector, let G be its summed squared gradients before a round,
ΔG what some rows add to that, and s the shares of the L2 penalty that they pay. The steps on those
rows, each times the curvature that it meets, add up to about

    τ = 2 rate (c ΔG / braking + l2 s) / (√G + √(G + ΔG))

While τ is small, the weight stays far from the rows' optimum, and the workers' moves should be
added. Where it is large, each worker has got there, and they should be averaged. So each worker
multiplies its move by

    gain(ΔG, s) = (√G + √(G + ΔG)) (1 + τ⁴)^¼

and the sum is divided by gain(ΣΔG, Σs). The first factor gives all workers the pooled step size.

**Each column.** An error that all rows share moves all features a little, and every worker mends
the whole of it. Added up, that overshoots once for each worker. So a column's mean over the rows
moves only as far as it did for the average worker; frequent features give back the excess.

A *change* has, for each item and output, a cell (gain times the weight's move, ΔG of the weight,
ΔG of the vector, s), then gain times the vector's move. Changes add up in any grouping.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from fieldwise.model.terms.base import CELL, Block
from fieldwise.solvers.rounds.sums import Sparse
from fieldwise.solvers.sgd.kernel import PENALTY_SHARE, VECTOR_SQUARES, WEIGHT, WEIGHT_SQUARES, Step

_SQUARES = (WEIGHT_SQUARES, VECTOR_SQUARES)
_MOVES = (slice(WEIGHT, WEIGHT + 1), slice(CELL, None))
_CURVATURES = (2.0, 1.0)
"""c, for weights and for vectors. Like the two above, and `steps`, in that order."""


class Columns(NamedTuple):
    offsets: np.ndarray
    """The first item of each run of items that a row picks from, then the number of items."""
    shares: np.ndarray
    """The share of the rows that hold each item."""


def change_between(
    before: Block, after: Block, visits: np.ndarray, steps: tuple[Step, Step]
) -> np.ndarray:
    """`visits` counts the rows that held each item."""
    start, end = _by_unit(before), _by_unit(after)
    change = np.empty((*start.cells.shape[:2], CELL + start.vectors.shape[2]), np.float32)
    change[..., :CELL] = end.cells - start.cells
    change[..., PENALTY_SHARE] = start.cells[..., PENALTY_SHARE] * visits[:, None]
    gains = _gains(start.cells, change, steps)
    for at, old, new, gain in zip(_MOVES, _unshrunk(start), _unshrunk(end), gains, strict=True):
        change[..., at] = (new - old) * gain[..., None]
    return change.reshape(len(change), change.shape[1] * change.shape[2])


def merge(
    block: Block, shards: list[Sparse], n_workers: int, columns: Columns, steps: tuple[Step, Step]
) -> None:
    """Change `block` by the shards of the workers' summed changes from it."""
    units = _by_unit(block)
    n_outputs, width = units.cells.shape[1], CELL + units.vectors.shape[2]
    excesses = np.zeros((len(columns.offsets) - 1, n_outputs, width))
    freedoms, prepared = np.zeros_like(excesses), []
    for items, numbers in shards:
        change = numbers.reshape(len(items), n_outputs, width)
        cells, shares = units.cells.take(items, axis=0), columns.shares[items, None]
        gains = _gains(cells, change, steps)
        one_workers = _gains(cells, change[..., :CELL] / n_workers, steps)
        bounds = np.searchsorted(items, columns.offsets)
        for at, gain, own in zip(_MOVES, gains, one_workers, strict=True):
            surplus = shares * (1 / gain - 1 / (n_workers * own))
            for output in range(n_outputs):
                by_column = _summing(surplus[:, output], bounds)
                excesses[:, output, at] += (by_column @ change[:, output])[:, at]
            freedoms[..., at] += (_summing(shares[:, 0], bounds) @ (shares / gain))[..., None]
        prepared.append((items, change, gains, np.diff(bounds)))
    refunds = (excesses / np.maximum(freedoms, 1e-300)).astype(np.float32)
    for items, change, gains, lengths in prepared:
        moves = np.repeat(refunds, lengths, axis=0)
        moves *= -columns.shares[items, None, None]
        moves += change
        touched = Block(*(array.take(items, axis=0) for array in units))
        merged = _unshrunk(touched)
        for values, at, slot, gain in zip(merged, _MOVES, _SQUARES, gains, strict=True):
            values += moves[..., at] / gain[..., None]
            touched.cells[..., slot] += change[..., slot]
        if touched.weight_duals.size:
            _shrink(touched, merged, steps)
        for array, own in zip(units, touched, strict=True):
            array[items] = own


def _summing(factors: np.ndarray, bounds: np.ndarray) -> sparse.csr_array:
    """Row i adds up the items from `bounds[i]` up to `bounds[i + 1]`, times their factors."""
    shape = (len(bounds) - 1, len(factors))
    return sparse.csr_array((factors, np.arange(len(factors)), bounds), shape)


def _by_unit(block: Block) -> Block:
    """Views with the axes (item, output, number)."""
    n_items, n_outputs = len(block.cells), block.cells.shape[1] // CELL
    return Block(*(one.reshape(n_items, n_outputs, one.shape[1] // n_outputs) for one in block))


def _groups(units: Block) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """The values, duals and G of the weights, and of the vectors."""
    weights, squares = units.cells[..., _MOVES[0]], units.cells[..., None]
    return [
        (weights, units.weight_duals, squares[:, :, WEIGHT_SQUARES]),
        (units.vectors, units.vector_duals, squares[:, :, VECTOR_SQUARES]),
    ]


def _unshrunk(units: Block) -> list[np.ndarray]:
    """Views of the weights and vectors; for FTRL, what they would be without its L1."""
    if not units.weight_duals.size:
        return [values for values, _, _ in _groups(units)]
    return [duals / np.sqrt(squares) for _, duals, squares in _groups(units)]


def _shrink(units: Block, unshrunk: list[np.ndarray], steps: tuple[Step, Step]) -> None:
    for (values, duals, squares), given, step in zip(_groups(units), unshrunk, steps, strict=True):
        root = np.sqrt(squares)
        duals[...] = given * root
        values[...] = (duals - np.clip(duals, -step.threshold, step.threshold)) / root


def _gains(cells: np.ndarray, change: np.ndarray, steps: tuple[Step, Step]) -> list[np.ndarray]:
    def gain(slot: int, step: Step, curvature: float) -> np.ndarray:
        roots = np.sqrt(cells[..., slot]) + np.sqrt(cells[..., slot] + change[..., slot])
        met = curvature / step.braking * change[..., slot] + step.l2 * change[..., PENALTY_SHARE]
        tau = np.minimum(2 * step.rate * met / roots, 1e9)
        return roots * np.sqrt(np.sqrt(1 + np.square(np.square(tau))))

    return list(map(gain, _SQUARES, steps, _CURVATURES))
