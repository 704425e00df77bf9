"""Poly2: Σ over i<j of wᵢⱼxᵢxⱼ, with a weight for each pair of features that occurs in training.

A `KeyIndex` numbers the pairs by their key, `i << 32 | j` with i < j.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numba import float32

from fieldwise.kernels.compiling import Compiled, kernel, piece
from fieldwise.kernels.key_index import find_key, prefetch_key
from fieldwise.kernels.memory import require_memory
from fieldwise.kernels.rows import Rows, feature_at, unsigned, value_at
from fieldwise.kernels.threads import split_range
from fieldwise.model.terms.base import Term, UpdateRule, cell_size


@piece
def _key_at(features: Any, first: int, second: int) -> int:
    i, j = feature_at(features, first), feature_at(features, second)
    return i << 32 | j if i < j else j << 32 | i


@kernel
def _write_keys(starts: Any, features: Any, first_row: int, stop_row: int, keys: Any) -> None:
    at = 0
    for row in range(first_row, stop_row):
        for first in range(starts[row], starts[row + 1]):
            for second in range(starts[row], first):
                keys[at] = _key_at(features, first, second)
                at += 1


def pair_keys(rows: Rows) -> Iterator[np.ndarray]:
    """Yield the key of every pair of features in every row, in batches."""
    lengths = np.diff(rows.starts)
    n_pairs = lengths * (lengths - 1) // 2
    max_pairs = int(n_pairs.max(initial=1))
    require_memory(
        48 * max_pairs, f"Poly2 on a row of {lengths.max():,} features", "Use model='fm'."
    )
    for first, stop in split_range(rows.n_rows, (1 << 20) // max_pairs):
        keys = np.empty(n_pairs[first:stop].sum(), np.int64)
        _write_keys(rows.starts, rows.features, first, stop, keys)
        yield keys


def split_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return keys >> 32, keys & 0xFFFFFFFF


class Poly2(Term):
    has_pairs = True

    def cost(self, row_length: float) -> float:
        return 3 * row_length**2

    @staticmethod
    def forward(width: int, rule: UpdateRule | None) -> Compiled:
        cell = cell_size(rule)

        @piece
        def forward(rows: Any, span: Any, params: Any, output: int, scratch: Any) -> Any:
            score = float32(0)
            for first in range(span.start, span.stop):
                if first + 1 < span.stop:
                    for second in range(span.start, first + 1):
                        prefetch_key(params.pair_slots, _key_at(rows.features, first + 1, second))
                for second in range(span.start, first):
                    pair = find_key(params.pair_slots, _key_at(rows.features, first, second))
                    if pair >= 0:
                        value = value_at(rows.values, first) * value_at(rows.values, second)
                        unit = pair * params.n_outputs + output
                        score += params.pairs.cells[unsigned(unit * cell)] * value
            return score

        return forward

    @staticmethod
    def backward(width: int, rule: UpdateRule) -> Compiled:
        step_weight = rule.step_weight

        @piece
        def backward(
            rows: Any, span: Any, params: Any, output: int, scratch: Any, dloss: Any, steps: Any
        ) -> None:
            for first in range(span.start, span.stop):
                for second in range(span.start, first):
                    pair = find_key(params.pair_slots, _key_at(rows.features, first, second))
                    if pair >= 0:
                        value = value_at(rows.values, first) * value_at(rows.values, second)
                        unit = pair * params.n_outputs + output
                        step_weight(params.pairs, unit, dloss * value, steps.interactions)

        return backward
