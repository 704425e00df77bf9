"""The compiled parts of SGD: update rules, the training kernel, shuffling and initialisation.

`model/terms/base.py` explains blocks, units and cells. During training, a cell holds:

    WEIGHT              the scalar weight
    WEIGHT_ACCUMULATOR  the sum of that weight's squared gradients, as in AdaGrad
    VECTOR_ACCUMULATOR  one such sum for the whole vector; one per coordinate would double the
                        memory and its traffic
    PENALTY_SHARE       the share of the L2 penalty that the item pays in each row that holds it

Accumulators start at 1, so the first steps are at most the learning rate times the gradient. A new
update rule is three pieces and an entry in `RULES`.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import float32

from fieldwise.kernels.compiling import kernel, piece, specialised
from fieldwise.kernels.elementary import approx_rsqrt
from fieldwise.kernels.key_index import mix64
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
from fieldwise.model.losses import POISSON, SQUARED, loss_and_gradient
from fieldwise.model.scoring import build_row_scorer
from fieldwise.model.terms import TERMS
from fieldwise.model.terms.base import CELL, Span, UpdateRule, unit_at

WEIGHT, WEIGHT_ACCUMULATOR, VECTOR_ACCUMULATOR, PENALTY_SHARE = range(CELL)
ACCUMULATORS = (WEIGHT_ACCUMULATOR, VECTOR_ACCUMULATOR)
N_NOISE_OFFSETS = 1 << 15
NO_LIMIT = np.float32(np.inf)


class Step(NamedTuple):
    """The current hyperparameters of one group of parameters."""

    rate: np.float32
    """The learning rate."""
    l2: np.float32
    threshold: np.float32
    """FTRL's L1 penalty, in the units of its duals."""
    accumulator_scale: np.float32
    """Multiplies squared gradients as they accumulate: the larger, the sooner steps shrink."""
    max_descent: np.float32 = NO_LIMIT
    """A bound on rate * |gradient|², which is how far one unit's step lowers the row's loss.

    The training kernel takes it as a multiple of a row's Newton step: see `_limit_to_row`.
    """


class Steps(NamedTuple):
    linear: Step
    interactions: Step
    shared: Step
    """For the intercept, and FwFM's field weights."""


# Update rules


@piece
def _accumulate(block: Any, unit: int, slot: int, squared_gradient: Any, step: Any) -> Any:
    """Add to one of a cell's accumulators, and return its new value."""
    at = unsigned(unit * CELL + slot)
    accumulator = block.cells[at] + squared_gradient * step.accumulator_scale
    block.cells[at] = accumulator
    return accumulator


@piece
def _l2(block: Any, unit: int, step: Any) -> Any:
    return step.l2 * block.cells[unsigned(unit * CELL + PENALTY_SHARE)]


@piece
def _clip_rate(rate: Any, squared_gradient: Any, max_descent: Any) -> Any:
    return max_descent / squared_gradient if rate * squared_gradient > max_descent else rate


@piece
def _with_weight_decay(block: Any, unit: int, rate: Any, squared_gradient: Any, step: Any) -> Any:
    """The step size of a descent rule: (rate, decay)."""
    rate = _clip_rate(rate, squared_gradient, step.max_descent)
    decay = float32(1) - rate * _l2(block, unit, step)
    return rate, decay if decay > 0 else float32(0)


@piece
def _descend_weight(block: Any, unit: int, gradient: Any, step_size: Any) -> None:
    rate, decay = step_size
    at = unsigned(unit * CELL)
    block.cells[at] = block.cells[at] * decay - gradient * rate


@piece
def _descend_vector(block: Any, position: int, current: Any, gradient: Any, step_size: Any) -> None:
    rate, decay = step_size
    store(block.vectors, position, current * decay - gradient * rate)


@piece
def _sgd_weight(block: Any, unit: int, gradient: Any, step: Any) -> None:
    step_size = _with_weight_decay(block, unit, step.rate, gradient * gradient, step)
    _descend_weight(block, unit, gradient, step_size)


@piece
def _sgd_step_size(block: Any, unit: int, squared_gradient: Any, step: Any) -> Any:
    return _with_weight_decay(block, unit, step.rate, squared_gradient, step)


@piece
def _adagrad_weight(block: Any, unit: int, gradient: Any, step: Any) -> None:
    accumulator = _accumulate(block, unit, WEIGHT_ACCUMULATOR, gradient * gradient, step)
    rate = step.rate * approx_rsqrt(accumulator)
    step_size = _with_weight_decay(block, unit, rate, gradient * gradient, step)
    _descend_weight(block, unit, gradient, step_size)


@piece
def _adagrad_step_size(block: Any, unit: int, squared_gradient: Any, step: Any) -> Any:
    accumulator = _accumulate(block, unit, VECTOR_ACCUMULATOR, squared_gradient, step)
    rate = step.rate * approx_rsqrt(accumulator)
    return _with_weight_decay(block, unit, rate, squared_gradient, step)


# FTRL-Proximal (McMahan et al. 2013), with that paper's z kept as the dual u = -rate * z:
#     u += (√n_new - √n_old) w - rate * (g + l2 w);    w = soft_threshold(u, threshold) / √n_new
@piece
def _ftrl_accumulate(block: Any, unit: int, slot: int, squared_gradient: Any, step: Any) -> Any:
    """Update n, and return the step size: (w's coefficient, rate, threshold, 1 / √n_new)."""
    old_root = math.sqrt(block.cells[unsigned(unit * CELL + slot)])
    new_root = math.sqrt(_accumulate(block, unit, slot, squared_gradient, step))
    rate = _clip_rate(step.rate, squared_gradient, step.max_descent * new_root)
    penalty = rate * _l2(block, unit, step)
    coefficient = new_root - old_root - (penalty if penalty < old_root else old_root)
    return coefficient, rate, step.threshold, float32(1) / new_root


@piece
def _ftrl_update(
    weights: Any, at: int, duals: Any, dual_at: int, current: Any, gradient: Any, step_size: Any
) -> None:
    coefficient, rate, threshold, inverse_root = step_size
    dual = load(duals, dual_at, current) + current * coefficient - gradient * rate
    store(duals, dual_at, dual)
    store(weights, at, soft_threshold(dual, threshold) * inverse_root)


@piece
def _ftrl_weight(block: Any, unit: int, gradient: Any, step: Any) -> None:
    step_size = _ftrl_accumulate(block, unit, WEIGHT_ACCUMULATOR, gradient * gradient, step)
    current = load(block.cells, unit * CELL, 1)
    _ftrl_update(block.cells, unit * CELL, block.weight_duals, unit, current, gradient, step_size)


@piece
def _ftrl_step_size(block: Any, unit: int, squared_gradient: Any, step: Any) -> Any:
    return _ftrl_accumulate(block, unit, VECTOR_ACCUMULATOR, squared_gradient, step)


@piece
def _ftrl_vector(block: Any, at: int, current: Any, gradient: Any, step_size: Any) -> None:
    _ftrl_update(block.vectors, at, block.vector_duals, at, current, gradient, step_size)


RULES = {
    "adagrad": UpdateRule(_adagrad_weight, _adagrad_step_size, _descend_vector, is_descent=True),
    "ftrl": UpdateRule(_ftrl_weight, _ftrl_step_size, _ftrl_vector, is_descent=False),
    "sgd": UpdateRule(_sgd_weight, _sgd_step_size, _descend_vector, is_descent=True),
}


# The training kernel


@specialised
def build_training_kernel(kind: str, width: int, solver: str) -> Callable[..., tuple[float, float]]:
    """Build the kernel that scores each row in `order`, and steps against the loss's gradient.

    It returns the rows' weighted sums of the loss and of (d loss / d score)². `outputs` is a buffer
    for one row's scores, which `loss_and_gradient` replaces with those derivatives.
    """
    score_row = build_row_scorer(kind, width, RULES[solver])
    step_weight = RULES[solver].step_weight
    step_interactions = TERMS[kind].backward(width, RULES[solver])

    def train_rows(
        rows: Any,
        targets: Any,
        sample_weight: Any,
        order: Any,
        loss: int,
        params: Any,
        steps: Any,
        scratch: Any,
        outputs: Any,
    ) -> tuple[float, float]:
        loss_sum = squared_gradient_sum = 0.0
        float_mode = swap_float_mode(FLUSH_SUBNORMALS)
        for position in range(len(order)):
            span = _fetch_row(rows, targets, sample_weight, order, position)
            row = unsigned(order[position])
            for output in range(params.n_outputs):
                outputs[output] = score_row(rows, span, params, output, scratch)
            loss_sum += sample_weight[row] * loss_and_gradient(loss, outputs, targets[row])
            for output in range(params.n_outputs):
                dloss = outputs[output] * sample_weight[row]
                squared_gradient_sum += dloss * outputs[output]
                newton_step = outputs[output] / _bound_hessian(loss, outputs[output], targets[row])
                row_steps = _limit_to_row(steps, dloss * newton_step, span, rows.values)
                step_interactions(rows, span, params, output, scratch, dloss, row_steps)
                for entry in range(span.start, span.stop):
                    unit, value = unit_at(rows, entry, params, output), value_at(rows.values, entry)
                    step_weight(params.features, unit, dloss * value, row_steps.linear)
                step_weight(params.shared, output, dloss, steps.shared)
        swap_float_mode(float_mode)
        return loss_sum, squared_gradient_sum

    return train_rows


@piece
def _bound_hessian(loss: int, gradient: Any, target: Any) -> Any:
    """A bound on d² loss / d score², between the score and the one that fits the target."""
    if loss == POISSON:  # the larger of the predicted mean and the target
        return target + max(gradient, float32(0)) + float32(1e-9)
    return float32(1) if loss == SQUARED else float32(0.25)


@piece
def _limit_to_row(steps: Any, newton_descent: Any, span: Any, values: Any) -> Any:
    """Share among a row's entries the descent of a Newton step on its score.

    A product of real values has a curvature without bound. One row of large values would otherwise
    overshoot by so much that it wrecks the factors and inflates their accumulators for good.
    """
    linear, interactions, shared = steps
    if values is None:  # ids need no limit, and this constant one compiles to nothing
        return Steps(_with_limit(linear, NO_LIMIT), _with_limit(interactions, NO_LIMIT), shared)
    share = newton_descent / float32(max(span.stop - span.start, 1))
    return Steps(
        _with_limit(linear, linear.max_descent * share),
        _with_limit(interactions, interactions.max_descent * share),
        shared,
    )


@piece
def _with_limit(step: Any, max_descent: Any) -> Any:
    return Step(step.rate, step.l2, step.threshold, step.accumulator_scale, max_descent)


@piece
def _fetch_row(rows: Any, targets: Any, sample_weight: Any, order: Any, position: int) -> Any:
    """Return the span of the row at `position`. Rows come shuffled, so prefetch later ones."""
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
def _row_ahead(order: Any, position: int, distance: int) -> int:
    return order[position + distance if position + distance < len(order) else position]


@piece
def _prefetch_values(values: Any, entry: int) -> None:
    if values is not None:
        prefetch(values, entry)


# Random numbers


def shuffle(indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a shuffled copy. With short rows, NumPy's shuffle would take a fifth of an epoch."""
    order = np.empty(len(indices), np.int64)
    _fisher_yates(indices, int(rng.integers(2**62)), order)
    return order


@kernel
def _fisher_yates(indices: Any, seed: int, order: Any) -> None:
    for at in range(len(indices)):
        other = (mix64(seed + at) >> unsigned(32)) * unsigned(at + 1) >> unsigned(32)
        order[at] = order[other]
        order[other] = indices[at]


@kernel
def fill_noise(vectors: Any, features: Any, noise: Any, std: Any, add: bool, seed: int) -> None:
    """Set each feature's vector to `std` times a random stretch of `noise`, or `add` that to it."""
    for feature in features:
        row, offset = unsigned(feature), mix64(feature + (seed << 32)) % unsigned(N_NOISE_OFFSETS)
        for column in range(vectors.shape[1]):
            value = noise[offset + unsigned(column)] * std[column]
            # Reading fresh memory before writing it would fault each page twice.
            vectors[row, column] = vectors[row, column] + value if add else value
