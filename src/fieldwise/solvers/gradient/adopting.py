"""Make up the training state that an imported model lacks.

With none, its weights would count as those of one row, and the first steps and penalties would
wipe them out. So the model is taken to have seen rows like the new ones, only far more of them.
"""

import numpy as np

from fieldwise.kernels.rows import Rows
from fieldwise.model.terms.base import CELL
from fieldwise.solvers.sgd.kernel import VECTOR_SQUARES, WEIGHT_SQUARES

_TIMES_AS_MANY = 5
_LEAST_ROWS = 100_000
_SHARE_IF_ABSENT = 0.2
"""Of a visit: what a feature counts for that the new rows do not hold."""


def penalty_multiplier(rows: Rows) -> float:
    """Default penalties are for values of unit size; normalised rows need far larger weights."""
    return 1.0 if rows.values is None or not len(rows.values) else float(np.mean(rows.values**2))


def assumed_state(
    measured: dict[str, np.ndarray],
    n_measured: int,
    n_rows: int,
    visits: np.ndarray,
    is_old: np.ndarray,
) -> dict[str, np.ndarray]:
    """`measured` is the state after steps of size zero on `n_measured` of the `n_rows` new rows.

    `visits` counts each feature in all of those, and `is_old` tells which the model had before.
    """
    times = max(_TIMES_AS_MANY, _LEAST_ROWS / n_rows)
    counts = (times * np.maximum(visits, _SHARE_IF_ABSENT) * is_old).astype(np.int64)
    state = measured | {"counts": counts}
    for block, before, n_visits in [
        ("features", counts, max(1, visits.sum() * n_measured / n_rows)),
        ("shared", np.array([times * n_rows]), n_measured),
    ]:
        cells = state[f"{block}.cells"]
        for slot, duals in [(WEIGHT_SQUARES, "weight_duals"), (VECTOR_SQUARES, "vector_duals")]:
            sums = 1 + before[:, None] * (cells[:, slot::CELL] - 1).sum(dtype=float) / n_visits
            state[f"{block}.{duals}"] *= np.sqrt(sums / cells[:, slot::CELL])  # FTRL's weights stay
            cells[:, slot::CELL] = sums
    return state
