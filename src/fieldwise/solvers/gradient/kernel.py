"""The training kernel: for each row, score it, take the loss's gradient and step."""

from collections.abc import Callable
from typing import Any

from fieldwise.kernels.compiling import piece, specialised
from fieldwise.kernels.memory import LINE_FLOATS
from fieldwise.kernels.rows import unsigned, value_at
from fieldwise.kernels.vectors import FLUSH_SUBNORMALS, prefetch, swap_float_mode
from fieldwise.model.losses import loss_and_gradient
from fieldwise.model.scoring import build_row_scorer
from fieldwise.model.terms import TERMS
from fieldwise.model.terms.base import Span, unit_at
from fieldwise.solvers.gradient.rules import RULES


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
