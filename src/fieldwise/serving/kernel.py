"""Score one encoded row in a single call of compiled code."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np

from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.kernels.compiling import Compiled, specialised
from fieldwise.kernels.rows import NO_FIELDS, Rows, unsigned
from fieldwise.kernels.vectors import prefetch
from fieldwise.model.crosses import (
    NO_COMBINATIONS,
    Crosses,
    combination_key,
    home_bucket,
    look_up_position,
    look_up_weight,
    scatter_row,
)
from fieldwise.model.model import Model
from fieldwise.model.scoring import build_row_scorer
from fieldwise.model.terms.base import NO_FLOATS, Span


def entry_point(kernel: Compiled, *arguments: Any) -> Compiled:
    """`kernel` for exactly the types of `arguments`, which it then takes on trust.

    That spares the microseconds of finding the types. It keeps the GIL: taking that back from
    busy threads would take far longer than the call.
    """
    kernel.targetoptions["nogil"] = False  # type: ignore[attr-defined]
    return kernel.compile(tuple(map(numba.typeof, arguments)))  # type: ignore[attr-defined]


@specialised
def score_one(kind: str, width: int) -> Callable[..., None]:
    score_row = build_row_scorer(kind, width, None)

    def run(
        tables: Any,
        crosses: Any,
        scratch: Any,
        work: Any,
        scores: Any,
        features: Any,
        values: Any,
        fields: Any,
    ) -> None:
        index, parts, cross_weights, offsets = crosses
        by_part, keys, homes = work[0], work[1], work[2]
        if len(parts):
            scatter_row(features, 0, len(features), offsets, by_part)
        for cross in range(len(parts)):  # their cache misses overlap the rest of the score
            own = parts[cross]
            keys[cross] = combination_key(by_part[own[0]], by_part[own[1]], by_part[own[2]])
            homes[cross] = home_bucket(index, keys[cross])
            prefetch(index.positions, homes[cross])
        rows, span = Rows(offsets, features, values, fields), Span(0, len(features), 0)
        for output in range(len(scores)):
            scores[output] = score_row(rows, span, tables, output, scratch)
        for cross in range(len(parts)):
            if len(scores) == 1:
                scores[0] += look_up_weight(index, keys[cross], homes[cross])
            else:
                number = look_up_position(index, keys[cross], homes[cross])
                for output in range(len(scores) if number >= 0 else 0):
                    scores[output] += cross_weights[unsigned(number), output]

    return run


class RowKernel:
    """Each call borrows working memory of its own, so threads can share one of these."""

    def __init__(self, model: Model, has_values: bool) -> None:
        weights = model.weights
        crosses = model.crosses or Crosses(NO_COMBINATIONS, NO_COMBINATIONS, weights.linear[:0])
        offsets = model.encoder.offsets if isinstance(model.encoder, TableEncoder) else [0]
        self._weights, self._n_slots = weights, max(len(offsets), len(crosses.columns))
        arrays = map(np.ascontiguousarray, (crosses.columns, crosses.weights, offsets))
        self._constants = weights.tables(), (crosses.index, *arrays)
        row = np.zeros(0, np.int32), NO_FLOATS if has_values else None, NO_FIELDS
        kernel = score_one(weights.kind, weights.term.width)
        self._run = entry_point(kernel, *self._constants, *self._new_memory(), *row)
        self._idle: list[tuple[Compiled, np.ndarray]] = []

    def _new_memory(self) -> tuple[Any, np.ndarray, np.ndarray]:
        n_outputs = self._weights.n_outputs
        work = np.full((3, self._n_slots), -1, np.int64)  # the last part stays -1, for padding
        return self._weights.term.new_scratch(n_outputs), work, np.empty(n_outputs, np.float32)

    def scores(
        self, features: np.ndarray, values: np.ndarray | None, fields: np.ndarray
    ) -> list[float]:
        """Kernel scores of contiguous int32 features, float32 values and int16 fields."""
        try:
            run, scores = borrowed = self._idle.pop()
        except IndexError:
            memory = self._new_memory()
            run, scores = borrowed = partial(self._run, *self._constants, *memory), memory[-1]
        run(features, values, fields)
        result = scores.tolist()
        self._idle.append(borrowed)
        return result
