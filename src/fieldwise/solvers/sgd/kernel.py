"""Update rules. A new one is three pieces and an entry in `RULES`.

A cell holds the weight, the summed squares of its gradients, one such sum for the whole vector
(one per coordinate would double memory and its traffic), and the share of the L2 penalty that the
item pays at each visit. Sums count from 1, so first steps are at most `rate` times the gradient.


The training kernel: for each row, score it, take the loss's gradient and step."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import float32

from fieldwise.kernels.compiling import piece, specialised
from fieldwise.kernels.elementary import approx_rsqrt
from fieldwise.kernels.memory import LINE_FLOATS
from fieldwise.kernels.rows import unsigned, value_at
from fieldwise.kernels.vectors import (
    FLUSH_SUBNORMALS,
    load,
    prefetch,
    soft_threshold,
    store,
    swap_float_mode,
)
from fieldwise.model.losses import loss_and_gradient
from fieldwise.model.scoring import build_row_scorer
from fieldwise.model.terms import TERMS
from fieldwise.model.terms.base import CELL, Span, UpdateRule, unit_at

WEIGHT, WEIGHT_SQUARES, VECTOR_SQUARES, PENALTY_SHARE = range(CELL)


class Step(NamedTuple):
    """Float32 settings for one group of parameters."""

    rate: np.float32
    l2: np.float32
    threshold: np.float32
    """FTRL's L1, in the units of its duals."""
    braking: np.float32
    """The weight of squared gradients in their sums: how soon adaptive steps shorten."""


class Steps(NamedTuple):
    linear: Step
    interactions: Step
    shared: Step


@piece
def _accumulate(block: Any, unit: int, slot: int, square: Any, step: Any) -> Any:
    """Add `square` to one of a cell's sums, and return the sum."""
    at = unsigned(unit * CELL + slot)
    summed = block.cells[at] + square * step.braking
    block.cells[at] = summed
    return summed


@piece
def _l2(block: Any, unit: int, step: Any) -> Any:
    return step.l2 * block.cells[unsigned(unit * CELL + PENALTY_SHARE)]


@piece
def _descent(block: Any, unit: int, rate: Any, step: Any) -> Any:
    kept = float32(1) - rate * _l2(block, unit, step)
    return rate, kept if kept > 0 else float32(0)


@piece
def _descend_weight(block: Any, unit: int, gradient: Any, pace: Any) -> None:
    rate, kept = pace
    at = unsigned(unit * CELL)
    block.cells[at] = block.cells[at] * kept - gradient * rate


@piece
def _descend_vector(block: Any, position: int, current: Any, gradient: Any, pace: Any) -> None:
    rate, kept = pace
    store(block.vectors, position, current * kept - gradient * rate)


@piece
def _sgd_weight(block: Any, unit: int, gradient: Any, step: Any) -> None:
    _descend_weight(block, unit, gradient, _descent(block, unit, step.rate, step))


@piece
def _sgd_pace(block: Any, unit: int, square: Any, step: Any) -> Any:
    return _descent(block, unit, step.rate, step)


@piece
def _adagrad_weight(block: Any, unit: int, gradient: Any, step: Any) -> None:
    rate = step.rate * approx_rsqrt(
        _accumulate(block, unit, WEIGHT_SQUARES, gradient * gradient, step)
    )
    _descend_weight(block, unit, gradient, _descent(block, unit, rate, step))


@piece
def _adagrad_pace(block: Any, unit: int, square: Any, step: Any) -> Any:
    rate = step.rate * approx_rsqrt(_accumulate(block, unit, VECTOR_SQUARES, square, step))
    return _descent(block, unit, rate, step)


# FTRL-Proximal (McMahan et al. 2013), with that paper's z kept as the dual u = -rate * z:
#     u += (√n_new - √n_old) w - rate * (g + l2 w);    w = shrink(u, threshold) / √n_new
@piece
def _ftrl_pace_of(block: Any, unit: int, slot: int, square: Any, step: Any) -> Any:
    before = math.sqrt(block.cells[unsigned(unit * CELL + slot)])
    after = math.sqrt(_accumulate(block, unit, slot, square, step))
    decay = step.rate * _l2(block, unit, step)
    pull = after - before - (decay if decay < before else before)
    return pull, step.rate, step.threshold, float32(1) / after


@piece
def _follow(
    weights: Any, at: int, duals: Any, dual_at: int, current: Any, gradient: Any, pace: Any
) -> None:
    pull, rate, threshold, inverse_root = pace
    dual = load(duals, dual_at, current) + current * pull - gradient * rate
    store(duals, dual_at, dual)
    store(weights, at, soft_threshold(dual, threshold) * inverse_root)


@piece
def _ftrl_weight(block: Any, unit: int, gradient: Any, step: Any) -> None:
    pace = _ftrl_pace_of(block, unit, WEIGHT_SQUARES, gradient * gradient, step)
    current = load(block.cells, unit * CELL, 1)
    _follow(block.cells, unit * CELL, block.weight_duals, unit, current, gradient, pace)


@piece
def _ftrl_pace(block: Any, unit: int, square: Any, step: Any) -> Any:
    return _ftrl_pace_of(block, unit, VECTOR_SQUARES, square, step)


@piece
def _ftrl_vector(block: Any, position: int, current: Any, gradient: Any, pace: Any) -> None:
    _follow(block.vectors, position, block.vector_duals, position, current, gradient, pace)


RULES = {
    "adagrad": UpdateRule(_adagrad_weight, _adagrad_pace, _descend_vector, is_descent=True),
    "ftrl": UpdateRule(_ftrl_weight, _ftrl_pace, _ftrl_vector, is_descent=False),
    "sgd": UpdateRule(_sgd_weight, _sgd_pace, _descend_vector, is_descent=True),
}


@piece
def _row_ahead(order: Any, position: int, distance: int) -> int:
    return order[position + distance if position + distance < len(order) else position]


@piece
def _visit(rows: Any, targets: Any, sample_weight: Any, order: Any, position: int) -> Any:
    """The span of the row at `position`. Rows come shuffled, so later ones are fetched now."""
    far = _row_ahead(order, position, 8)
    prefetch(rows.starts, far)
    prefetch(targets, far)
    prefetch(sample_weight, far)
    near = _row_ahead(order, position, 4)
    for entry in range(rows.starts[near], rows.starts[near + 1] + LINE_FLOATS - 1, LINE_FLOATS):
        prefetch(rows.features, entry)
        _prefetch_values(rows.values, entry)
    row = order[position]
    start = rows.starts[row]
    return Span(start, rows.starts[row + 1], rows.starts[_row_ahead(order, position, 1)] - start)


@piece
def _prefetch_values(values: Any, entry: int) -> None:
    if values is not None:
        prefetch(values, entry)


@specialised
def train_rows(kind: str, width: int, solver: str) -> Callable[..., tuple[float, float]]:
    """Build the kernel that trains on the rows in `order`.

    It returns their weighted sums of the loss and of the squared slope, d loss / d score.
    """
    score_row = build_row_scorer(kind, width, RULES[solver])
    step_weight = RULES[solver].step_weight
    step_interactions = TERMS[kind].backward(width, RULES[solver])

    def run(
        rows: Any,
        targets: Any,
        sample_weight: Any,
        order: Any,
        loss: int,
        tables: Any,
        steps: Any,
        scratch: Any,
        slopes: Any,
    ) -> tuple[float, float]:
        summed_loss = summed_squares = 0.0
        float_mode = swap_float_mode(FLUSH_SUBNORMALS)
        for position in range(len(order)):
            span = _visit(rows, targets, sample_weight, order, position)
            row = unsigned(order[position])
            for output in range(tables.n_outputs):
                slopes[output] = score_row(rows, span, tables, output, scratch)
            summed_loss += sample_weight[row] * loss_and_gradient(loss, slopes, targets[row])
            for output in range(tables.n_outputs):
                slope = slopes[output] * sample_weight[row]
                summed_squares += slope * slopes[output]
                step_interactions(rows, span, tables, output, scratch, slope, steps)
                for entry in range(span.start, span.stop):
                    unit, value = unit_at(rows, entry, tables, output), value_at(rows.values, entry)
                    step_weight(tables.features, unit, slope * value, steps.linear)
                step_weight(tables.shared, output, slope, steps.shared)
        swap_float_mode(float_mode)
        return summed_loss, summed_squares

    return run
