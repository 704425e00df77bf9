"""FFM (Juan et al. 2016): Σ over i<j of ⟨v[i, f(j)], v[j, f(i)]⟩xᵢxⱼ.

Let A[f, g] = Σ xᵢv[i, g] over the row's features in field f. Then

    score = Σ over f<g of ⟨A[f, g], A[g, f]⟩ + the pairs within each field
    gradient for v[i, g] = xᵢ(A[g, f(i)] − [g = f(i)] xᵢv[i, g])

so a feature's whole gradient is one row of A transposed. A is read in square tiles that fill whole
cache lines and transpose in registers; fields are padded to whole tiles with zeros.

Each row of A is accessed through an address. If a field has one feature, of value 1, its row is
that feature's factors, and the pass `row = decay * row − rate * transposed row` updates them in
place. The row of any other field is *summed* in scratch. There the same pass, with decay = 0 and
rate = −1, leaves the transposed row, from which its features are then updated one by one.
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
from fieldwise.model.terms.base import Factors, Term, UpdateRule, unit_ahead, unit_at

# Rows of scratch, each `stride` long. Those from _SUMS on are the summed fields' rows of A.
_ZEROS, _DIAGONAL, _DECAYS, _RATES, _NORM, _SUMS = range(6)


@piece
def _scratch_row(params: Any, output: int, scratch: Any, row: int) -> int:
    return output * scratch.size + row * params.stride


@piece
def _prefetch_ahead(rows: Any, span: Any, params: Any, output: int, entry: int, credit: int) -> Any:
    """Prefetch up to `credit` floats of a later row. Return the next entry and the credit left.

    Interleaved with the tiles, prefetching overlaps the arithmetic; one burst would stall it.
    """
    while credit >= params.stride and entry < span.stop:
        ahead = unit_ahead(rows, entry, span, params, output) * params.stride
        for line in range(0, params.stride, LINE_FLOATS):
            prefetch(params.features.vectors, ahead + line)
        entry, credit = entry + 1, credit - params.stride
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
        def gather_fields(rows: Any, span: Any, params: Any, output: int, scratch: Any) -> Any:
            """Set the addresses of A's rows, and return the score of the pairs within fields."""
            vectors, stride = params.features.vectors, params.stride
            floats = scratch.floats
            addresses = scratch.addresses
            first = output * scratch.n_addresses
            zeros = row_address(floats, _scratch_row(params, output, scratch, _ZEROS), stride)
            for field in range(scratch.n_addresses):
                addresses[unsigned(first + field)] = zeros
            within = broadcast(0, width)
            for entry in range(span.start, span.stop):
                field = field_at(rows.fields, entry, span.start)
                value = value_at(rows.values, entry)
                at = unit_at(rows, entry, params, output) * stride
                if in_place and value == 1 and addresses[unsigned(first + field)] == zeros:
                    addresses[unsigned(first + field)] = row_address(vectors, at, stride)
                    continue
                summed = _scratch_row(params, output, scratch, _SUMS + field)
                for column in range(0, stride, lanes):
                    so_far = load_tile(addresses, first + field, column, lanes)
                    updated = so_far + load(vectors, at + column, lanes) * value
                    store(floats, summed + column, updated)
                scaled = load(vectors, at + field * width, width) * value
                diagonal = load(floats, summed + field * width, width)
                within += scaled * (diagonal - scaled)
                diagonals = _scratch_row(params, output, scratch, _DIAGONAL)
                store(floats, diagonals + field * width, diagonal)
                addresses[unsigned(first + field)] = row_address(floats, summed, stride)
            return sum_lanes(within)

        @piece
        def forward(rows: Any, span: Any, params: Any, output: int, scratch: Any) -> Any:
            within = gather_fields(rows, span, params, output, scratch)
            addresses, first = scratch.addresses, output * scratch.n_addresses
            entry, credit = span.start, 4 * params.stride
            if not training:
                entry, credit = _prefetch_ahead(rows, span, params, output, entry, credit)
            across, squares = broadcast(0, tile), broadcast(0, tile)
            for f in range(0, scratch.n_addresses, side):
                for g in range(0, f, side):
                    if not training:
                        entry, credit = _prefetch_ahead(rows, span, params, output, entry, credit)
                        credit += 2 * tile
                    lower = load_tile(addresses, first + f, g * width, width)
                    upper = load_tile(addresses, first + g, f * width, width)
                    mirrored = transpose_tile(upper, width)
                    across += lower * mirrored
                    if training:
                        squares += lower * lower + mirrored * mirrored
                diagonal = load_tile(addresses, first + f, f * width, width)
                mirrored = transpose_off_diagonal(diagonal, width)
                across += diagonal * mirrored * 0.5
                squares += mirrored * mirrored
            if training:
                norm = sum_lanes(squares) / float32(span.stop - span.start)
                scratch.floats[unsigned(_scratch_row(params, output, scratch, _NORM))] = norm
            return within + sum_lanes(across)

        return forward

    @staticmethod
    def backward(width: int, rule: UpdateRule) -> Compiled:
        side = tile_side(width)
        lanes = side * width
        compute_step_size, step_vector = rule.step_size, rule.step_vector

        @piece
        def step_tiles(rows: Any, span: Any, params: Any, output: int, scratch: Any) -> None:
            """For every row of A: row = decay * row - rate * transposed row, off the diagonal."""
            floats = scratch.floats
            addresses = scratch.addresses
            first = output * scratch.n_addresses
            decays = _scratch_row(params, output, scratch, _DECAYS)
            rates = _scratch_row(params, output, scratch, _RATES)
            entry, credit = _prefetch_ahead(
                rows, span, params, output, span.start, 4 * params.stride
            )
            for f in range(0, scratch.n_addresses, side):
                decays_f = broadcast_rows(floats, decays + f, width)
                rates_f = broadcast_rows(floats, rates + f, width)
                for g in range(0, f, side):
                    entry, credit = _prefetch_ahead(rows, span, params, output, entry, credit)
                    credit += 2 * side * lanes
                    lower = load_tile(addresses, first + f, g * width, width)
                    upper = load_tile(addresses, first + g, f * width, width)
                    stepped = lower * decays_f - transpose_tile(upper, width) * rates_f
                    store_tile(addresses, first + f, g * width, width, stepped)
                    stepped = upper * broadcast_rows(floats, decays + g, width)
                    rates_g = broadcast_rows(floats, rates + g, width)
                    stepped -= transpose_tile(lower, width) * rates_g
                    store_tile(addresses, first + g, f * width, width, stepped)
                diagonal = load_tile(addresses, first + f, f * width, width)
                stepped = diagonal * decays_f - transpose_off_diagonal(diagonal, width) * rates_f
                store_tile(addresses, first + f, f * width, width, stepped)

        @piece
        def backward(
            rows: Any, span: Any, params: Any, output: int, scratch: Any, dloss: Any, steps: Any
        ) -> None:
            block, stride, floats = params.features, params.stride, scratch.floats
            decays = _scratch_row(params, output, scratch, _DECAYS)
            rates = _scratch_row(params, output, scratch, _RATES)
            square = dloss * dloss * floats[unsigned(_scratch_row(params, output, scratch, _NORM))]
            first, n_summed = output * scratch.n_addresses, 0
            for field in range(0, scratch.n_addresses, LINE_FLOATS):  # absent fields stay zeros
                store(floats, decays + field, broadcast(0, LINE_FLOATS))
                store(floats, rates + field, broadcast(0, LINE_FLOATS))
            for entry in range(span.start, span.stop):
                field = field_at(rows.fields, entry, span.start)
                unit = unit_at(rows, entry, params, output)
                feature_row = row_address(block.vectors, unit * stride, stride)
                if scratch.addresses[unsigned(first + field)] == feature_row:
                    step_size = compute_step_size(block, unit, square, steps.interactions)
                    floats[unsigned(rates + field)] = step_size[0] * dloss
                    floats[unsigned(decays + field)] = step_size[1]
                else:
                    floats[unsigned(rates + field)] = -1
                    n_summed += 1
            step_tiles(rows, span, params, output, scratch)
            for entry in range(span.start, span.stop if n_summed else span.start):
                field = field_at(rows.fields, entry, span.start)
                value = value_at(rows.values, entry)
                unit = unit_at(rows, entry, params, output)
                at, summed = unit * stride, _scratch_row(params, output, scratch, _SUMS + field)
                summed_row = row_address(floats, summed, stride)
                if scratch.addresses[unsigned(first + field)] != summed_row:
                    continue  # updated in place
                diagonal = _scratch_row(params, output, scratch, _DIAGONAL) + field * width
                scaled = load(block.vectors, at + field * width, width) * value
                others = load(floats, diagonal, width) - scaled
                store(floats, summed + field * width, others)
                scale = dloss * value
                norm = square * value * value + sum_lanes(others * others) * scale * scale
                step_size = compute_step_size(block, unit, norm, steps.interactions)
                for column in range(0, stride, lanes):
                    current = load(block.vectors, at + column, lanes)
                    gradient = load(floats, summed + column, lanes) * scale
                    step_vector(block, at + column, current, gradient, step_size)

        return backward
