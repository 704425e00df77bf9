"""FFM (Juan et al. 2016): Σ over i<j of ⟨v[i, f(j)], v[j, f(i)]⟩xᵢxⱼ.

Let A[f, g] = Σ xᵢv[i, g] over the row's features in field f. Then

    score = Σ over f<g of ⟨A[f, g], A[g, f]⟩ + the pairs within each field
    gradient for v[i, g] = xᵢ(A[g, f(i)] − [g = f(i)] xᵢv[i, g])

so a feature's whole gradient is one row of A transposed. A is read in square tiles that fill whole
cache lines and transpose in registers; fields are padded to whole tiles with zeros.

A's rows are reached by address. Where a field has one feature, of value 1, its row is that
feature's factors themselves, and the pass `row = kept * row − rate * transposed row` trains it in
place. Any other field is *summed* in scratch: there the same pass, with kept = 0 and rate = −1,
leaves the transposed row, with which its features are then trained one by one.
"""

from typing import Any

import numpy as np
from numba import float32

from fieldwise.kernels.compiling import Compiled, piece
from fieldwise.kernels.memory import LINE_FLOATS
from fieldwise.kernels.rows import field_at, unsigned, value_at
from fieldwise.kernels.vectors import (
    broadcast,
    broadcast_rows,
    load,
    load_tile,
    prefetch,
    row_address,
    store,
    store_tile,
    sum_lanes,
    tile_side,
    transpose_off_diagonal,
    transpose_tile,
)
from fieldwise.model.terms.base import Factors, Term, UpdateRule, coming_unit, unit_at

# Rows of scratch, each `stride` long. Those from _SUMS on are the summed fields' rows of A.
_ZEROS, _DIAGONAL, _KEPT, _RATES, _NORM, _SUMS = range(6)


@piece
def _scratch_row(tables: Any, output: int, scratch: Any, row: int) -> int:
    return output * scratch.size + row * tables.stride


@piece
def _fetch_coming(rows: Any, span: Any, tables: Any, output: int, entry: int, credit: int) -> Any:
    """Prefetch about `credit` floats of a coming row from `entry` on; return what is left of both.

    Spread between the tiles, fetching overlaps the arithmetic; in one burst it would stall it.
    """
    while credit >= tables.stride and entry < span.stop:
        coming = coming_unit(rows, entry, span, tables, output) * tables.stride
        for line in range(0, tables.stride, LINE_FLOATS):
            prefetch(tables.features.vectors, coming + line)
        entry, credit = entry + 1, credit - tables.stride
    return entry, credit


class FFM(Term):
    has_factors = True
    uses_fields = True

    @staticmethod
    def default_factors(n_fields: int) -> int:
        return 16 if n_fields <= 12 else 8 if n_fields <= 24 else 4

    @property
    def _padded_fields(self) -> int:
        side = tile_side(self.width)
        return -(-self.n_fields // side) * side

    @property
    def stride(self) -> int:
        return self._padded_fields * self.width

    def factors_in(self, vectors: np.ndarray) -> np.ndarray:
        by_field = vectors.reshape(*vectors.shape[:-1], self._padded_fields, self.width)
        return by_field[..., : self.n_fields, : self.n_factors]

    def pair_strengths(self, left: Factors, right: Factors, shared: np.ndarray) -> np.ndarray:
        return np.einsum(
            "ijk,jik->ij", left.factors[:, right.fields], right.factors[:, left.fields]
        )

    def scratch_sizes(self) -> tuple[int, int]:
        return (_SUMS + self._padded_fields) * self.stride, self._padded_fields

    def cost(self, row_length: float) -> float:
        return (row_length + self.n_fields) * self.stride / 32

    @staticmethod
    def forward(width: int, rule: UpdateRule | None) -> Compiled:
        side, training = tile_side(width), rule is not None
        lanes = side * width
        tile = side * lanes
        in_place = rule is None or rule.is_descent

        @piece
        def point_at_fields(rows: Any, span: Any, tables: Any, output: int, scratch: Any) -> Any:
            """Set the addresses of A's rows, and return the score of the pairs within fields."""
            vectors, stride = tables.features.vectors, tables.stride
            floats, addresses, first = (
                scratch.floats,
                scratch.addresses,
                output * scratch.n_addresses,
            )
            zeros = row_address(floats, _scratch_row(tables, output, scratch, _ZEROS), stride)
            for field in range(scratch.n_addresses):
                addresses[unsigned(first + field)] = zeros
            within = broadcast(0, width)
            for entry in range(span.start, span.stop):
                field, value = (
                    field_at(rows.fields, entry, span.start),
                    value_at(rows.values, entry),
                )
                at = unit_at(rows, entry, tables, output) * stride
                if in_place and value == 1 and addresses[unsigned(first + field)] == zeros:
                    addresses[unsigned(first + field)] = row_address(vectors, at, stride)
                    continue
                summed = _scratch_row(tables, output, scratch, _SUMS + field)
                for column in range(0, stride, lanes):
                    so_far = load_tile(addresses, first + field, column, lanes)
                    store(
                        floats, summed + column, so_far + load(vectors, at + column, lanes) * value
                    )
                own = load(vectors, at + field * width, width) * value
                diagonal = load(floats, summed + field * width, width)
                within += own * (diagonal - own)
                store(
                    floats,
                    _scratch_row(tables, output, scratch, _DIAGONAL) + field * width,
                    diagonal,
                )
                addresses[unsigned(first + field)] = row_address(floats, summed, stride)
            return sum_lanes(within)

        @piece
        def forward(rows: Any, span: Any, tables: Any, output: int, scratch: Any) -> Any:
            within = point_at_fields(rows, span, tables, output, scratch)
            addresses, first = scratch.addresses, output * scratch.n_addresses
            entry, credit = span.start, 4 * tables.stride
            if not training:
                entry, credit = _fetch_coming(rows, span, tables, output, entry, credit)
            across, squares = broadcast(0, tile), broadcast(0, tile)
            for f in range(0, scratch.n_addresses, side):
                for g in range(0, f, side):
                    if not training:
                        entry, credit = _fetch_coming(rows, span, tables, output, entry, credit)
                        credit += 2 * tile
                    lower = load_tile(addresses, first + f, g * width, width)
                    facing = transpose_tile(
                        load_tile(addresses, first + g, f * width, width), width
                    )
                    across += lower * facing
                    if training:
                        squares += lower * lower + facing * facing
                diagonal = load_tile(addresses, first + f, f * width, width)
                facing = transpose_off_diagonal(diagonal, width)
                across += diagonal * facing * 0.5
                squares += facing * facing
            if training:
                norm = sum_lanes(squares) / float32(span.stop - span.start)
                scratch.floats[unsigned(_scratch_row(tables, output, scratch, _NORM))] = norm
            return within + sum_lanes(across)

        return forward

    @staticmethod
    def backward(width: int, rule: UpdateRule) -> Compiled:
        side = tile_side(width)
        lanes = side * width
        pace_for, step_vector = rule.pace, rule.step_vector

        @piece
        def step_tiles(rows: Any, span: Any, tables: Any, output: int, scratch: Any) -> None:
            """For every row of A: row = kept * row - rate * transposed row, off the diagonal."""
            floats, addresses, first = (
                scratch.floats,
                scratch.addresses,
                output * scratch.n_addresses,
            )
            kept = _scratch_row(tables, output, scratch, _KEPT)
            rates = _scratch_row(tables, output, scratch, _RATES)
            entry, credit = _fetch_coming(rows, span, tables, output, span.start, 4 * tables.stride)
            for f in range(0, scratch.n_addresses, side):
                kept_f = broadcast_rows(floats, kept + f, width)
                rates_f = broadcast_rows(floats, rates + f, width)
                for g in range(0, f, side):
                    entry, credit = _fetch_coming(rows, span, tables, output, entry, credit)
                    credit += 2 * side * lanes
                    lower = load_tile(addresses, first + f, g * width, width)
                    upper = load_tile(addresses, first + g, f * width, width)
                    stepped = lower * kept_f - transpose_tile(upper, width) * rates_f
                    store_tile(addresses, first + f, g * width, width, stepped)
                    stepped = upper * broadcast_rows(floats, kept + g, width)
                    stepped -= transpose_tile(lower, width) * broadcast_rows(
                        floats, rates + g, width
                    )
                    store_tile(addresses, first + g, f * width, width, stepped)
                diagonal = load_tile(addresses, first + f, f * width, width)
                stepped = diagonal * kept_f - transpose_off_diagonal(diagonal, width) * rates_f
                store_tile(addresses, first + f, f * width, width, stepped)

        @piece
        def backward(
            rows: Any, span: Any, tables: Any, output: int, scratch: Any, slope: Any, steps: Any
        ) -> None:
            block, stride, floats = tables.features, tables.stride, scratch.floats
            kept = _scratch_row(tables, output, scratch, _KEPT)
            rates = _scratch_row(tables, output, scratch, _RATES)
            square = slope * slope * floats[unsigned(_scratch_row(tables, output, scratch, _NORM))]
            first, n_summed = output * scratch.n_addresses, 0
            for field in range(0, scratch.n_addresses, LINE_FLOATS):  # absent fields stay zeros
                store(floats, kept + field, broadcast(0, LINE_FLOATS))
                store(floats, rates + field, broadcast(0, LINE_FLOATS))
            for entry in range(span.start, span.stop):
                field, unit = (
                    field_at(rows.fields, entry, span.start),
                    unit_at(rows, entry, tables, output),
                )
                own_row = row_address(block.vectors, unit * stride, stride)
                if scratch.addresses[unsigned(first + field)] == own_row:
                    pace = pace_for(block, unit, square, steps.interactions)
                    floats[unsigned(rates + field)] = pace[0] * slope
                    floats[unsigned(kept + field)] = pace[1]
                else:
                    floats[unsigned(rates + field)] = -1
                    n_summed += 1
            step_tiles(rows, span, tables, output, scratch)
            for entry in range(span.start, span.stop if n_summed else span.start):
                field, value = (
                    field_at(rows.fields, entry, span.start),
                    value_at(rows.values, entry),
                )
                unit = unit_at(rows, entry, tables, output)
                at, facing = unit * stride, _scratch_row(tables, output, scratch, _SUMS + field)
                if scratch.addresses[unsigned(first + field)] != row_address(
                    floats, facing, stride
                ):
                    continue
                diagonal = _scratch_row(tables, output, scratch, _DIAGONAL) + field * width
                own = load(block.vectors, at + field * width, width) * value
                others = load(floats, diagonal, width) - own
                store(floats, facing + field * width, others)
                scale = slope * value
                norm = square * value * value + sum_lanes(others * others) * scale * scale
                pace = pace_for(block, unit, norm, steps.interactions)
                for column in range(0, stride, lanes):
                    current = load(block.vectors, at + column, lanes)
                    gradient = load(floats, facing + column, lanes) * scale
                    step_vector(block, at + column, current, gradient, pace)

        return backward
