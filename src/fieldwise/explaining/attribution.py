"""The kernel that attributes a score's linear and pairwise terms to groups of features.

Let s(i, j) be the strength of a pair, m the background's mean row, and Gᵢ(x) = Σ s(i, j)xⱼ over
j ≠ i, the gradient of the pairwise terms. Up to a constant, the Shapley value of feature i is

    wᵢxᵢ + (xᵢ − mᵢ) Gᵢ(x + m) / 2

and since no term has more than two features, a group's value is the sum over its features.

With factors vᵢ, let U hold each field's sum of xⱼvⱼ. Gᵢ is the dot product of vᵢ and the gradient
with respect to its field's sum, less the pair of i with itself. That *field gradient* is U itself
for FM, which has one field; r·U for FwFM; and U transposed for FFM. The mᵢvᵢ of one group in one
field are summed beforehand, so a row costs its entries and those sums, however many features the
mean row has.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from numba import float32

from fieldwise.kernels.compiling import Compiled, piece, specialised
from fieldwise.kernels.key_index import find_key, prefetch_key
from fieldwise.kernels.memory import LINE_FLOATS, aligned_zeros, as_readonly
from fieldwise.kernels.rows import Rows, feature_at, field_at, unsigned
from fieldwise.kernels.vectors import (
    broadcast,
    load,
    load_tile,
    prefetch,
    store,
    store_tile,
    sum_lanes,
    tile_side,
    transpose_tile,
)
from fieldwise.model.terms.base import NO_FLOATS
from fieldwise.model.weights import Weights

_PREFETCH_DISTANCE = 8


class MeanFactors(NamedTuple):
    """The sums of mᵢvᵢ, one for each pair of a group and a field that occurs in the mean row."""

    vectors: np.ndarray
    """float32 (sums, outputs, stride)"""
    fields: np.ndarray
    groups: np.ndarray
    by_field: np.ndarray
    """float32 (outputs, `count_field_sums`, stride): `vectors` summed over the groups."""

    @classmethod
    def zeros(cls, weights: Weights) -> Self:
        """Those of m = 0, with which each feature of a pair gets half of its term."""
        n_outputs, stride, empty = weights.n_outputs, weights.term.stride, np.zeros(0, np.int32)
        by_field = aligned_zeros((n_outputs, count_field_sums(weights), stride))
        return cls(aligned_zeros((0, n_outputs, stride)), empty, empty, by_field)


def count_field_sums(weights: Weights) -> int:
    """Count the rows of U: the fields that the term tells apart, FFM's padding included."""
    term = weights.term
    if weights.kind == "ffm":
        return term.stride // term.width
    return weights.n_fields if term.uses_fields else 1


def add_attributions(
    weights: Weights,
    rows: Rows,
    slot_groups: np.ndarray,
    mean_factors: MeanFactors,
    out: np.ndarray,
    *,
    first_row: int = 0,
    sum_rows: bool = False,
    scale: float = 1.0,
) -> None:
    """Add `scale` times the values of row r to `out[group * outputs + output, first_row + r]`.

    `slot_groups` is int32 (features, slots per feature). With `sum_rows`, every r counts as 0.
    """
    term, n_sums = weights.term, count_field_sums(weights)
    scratch = aligned_zeros((2 * n_sums * term.stride,))  # U, then the field gradients
    addresses = scratch.ctypes.data + 4 * term.stride * np.arange(2 * n_sums)
    # An empty array for values of 1 spares compiling a second kernel.
    values = NO_FLOATS if rows.values is None else rows.values
    rows = Rows(*map(as_readonly, (rows.starts, rows.features, values, rows.fields)))
    slot_groups, placement = as_readonly(slot_groups), (first_row, int(not sum_rows), float(scale))
    run = attribute_rows(weights.kind, term.width)
    params = weights.to_parameters()
    run(rows, params, slot_groups, mean_factors, scratch, addresses, placement, out)


@piece
def _value_at(rows: Any, entry: int) -> Any:
    return rows.values[unsigned(entry)] if len(rows.values) else float32(1)


def _build_field_gradients(kind: str, width: int) -> Compiled:
    """Build the piece that turns U, the first half of `scratch`, into the field gradients."""
    side = tile_side(width)

    @piece
    def copy(params: Any, output: int, scratch: Any, addresses: Any) -> None:
        store(scratch, width, load(scratch, 0, width))

    @piece
    def mix(params: Any, output: int, scratch: Any, addresses: Any) -> None:
        n_fields = params.n_fields
        padded = (n_fields + LINE_FLOATS - 1) // LINE_FLOATS * LINE_FLOATS
        for field in range(n_fields):
            gradient, row = broadcast(0, width), (output * n_fields + field) * padded
            for other in range(n_fields):
                weight = params.shared.vectors[unsigned(row + other)]
                gradient += load(scratch, other * width, width) * weight
            store(scratch, (n_fields + field) * width, gradient)

    @piece
    def transpose(params: Any, output: int, scratch: Any, addresses: Any) -> None:
        n_fields = len(addresses) // 2
        for f in range(0, n_fields, side):
            for g in range(0, n_fields, side):
                tile = transpose_tile(load_tile(addresses, g, f * width, width), width)
                store_tile(addresses, n_fields + f, g * width, width, tile)

    return {"fm": copy, "fwfm": mix, "ffm": transpose}[kind]


def _build_factor_attribution(kind: str, width: int) -> Compiled:
    """Build the piece that attributes one row's factorized pairs, for one output."""
    compute_gradients = _build_field_gradients(kind, width)
    is_ffm, is_fwfm = kind == "ffm", kind == "fwfm"
    lanes = tile_side(width) * width if is_ffm else width

    @piece
    def multiply(left: Any, at: int, right: Any, right_at: int, stride: int) -> Any:
        sums = load(left, at, lanes) * load(right, right_at, lanes)
        for column in range(lanes, stride if is_ffm else 0, lanes):
            sums += load(left, at + column, lanes) * load(right, right_at + column, lanes)
        return sums

    @piece
    def attribute(
        rows: Any,
        row: int,
        params: Any,
        output: int,
        groups: Any,
        mean_factors: Any,
        scratch: Any,
        addresses: Any,
        half: float,
        out: Any,
    ) -> None:
        vectors, n_outputs = params.features.vectors, params.n_outputs
        n_floats = len(scratch) // 2  # of U, and so the start of the field gradients
        stride = params.stride if is_ffm else width
        start, stop = rows.starts[row], rows.starts[row + 1]
        for at in range(0, n_floats, lanes):
            store(scratch, at, load(mean_factors.by_field, output * n_floats + at, lanes))
        for entry in range(start, stop):
            field = field_at(rows.fields, entry, start) if is_ffm or is_fwfm else 0
            at = (feature_at(rows.features, entry) * n_outputs + output) * stride
            ahead = min(entry + _PREFETCH_DISTANCE, len(rows.features) - 1)
            upcoming = feature_at(rows.features, ahead)
            for column in range(0, stride, LINE_FLOATS):
                prefetch(vectors, (upcoming * n_outputs + output) * stride + column)
            for column in range(0, stride, lanes):
                scaled = load(vectors, at + column, lanes) * _value_at(rows, entry)
                to = field * stride + column
                store(scratch, to, load(scratch, to, lanes) + scaled)
        compute_gradients(params, output, scratch, addresses)
        for entry in range(start, stop):
            field = field_at(rows.fields, entry, start) if is_ffm or is_fwfm else 0
            feature, value = feature_at(rows.features, entry), _value_at(rows, entry)
            at = (feature * n_outputs + output) * stride
            factors = load(vectors, at + field * width * is_ffm, width)
            self_pair = sum_lanes(factors * factors) * value
            if is_fwfm:
                padded = (params.n_fields + LINE_FLOATS - 1) // LINE_FLOATS * LINE_FLOATS
                diagonal_at = (output * params.n_fields + field) * padded + field
                self_pair *= params.shared.vectors[diagonal_at]
            gradient_at = n_floats + field * stride
            gradient = sum_lanes(multiply(vectors, at, scratch, gradient_at, stride)) - self_pair
            group = groups[unsigned(feature), unsigned(field if groups.shape[1] > 1 else 0)]
            out[unsigned(group * n_outputs + output)] += half * (value * gradient)
        for position in range(len(mean_factors.groups)):
            at = (position * n_outputs + output) * stride
            gradient_at = n_floats + mean_factors.fields[position] * stride
            gradient = sum_lanes(multiply(mean_factors.vectors, at, scratch, gradient_at, stride))
            out[unsigned(mean_factors.groups[position] * n_outputs + output)] -= half * gradient

    return attribute


@piece
def _pair_key_at(rows: Any, first: int, second: int) -> int:
    i, j = feature_at(rows.features, first), feature_at(rows.features, second)
    return min(i, j) << 32 | max(i, j)


@piece
def _attribute_pairs(rows: Any, row: int, params: Any, groups: Any, half: float, out: Any) -> None:
    """Halve each of Poly2's pairs. Its pairs with m are linear in x: `Explainer` adds them."""
    start, stop, n_outputs = rows.starts[row], rows.starts[row + 1], params.n_outputs
    for first in range(start, stop):
        for second in range(start, first + 1 if first + 1 < stop else start):
            prefetch_key(params.pair_slots, _pair_key_at(rows, first + 1, second))
        first_at = groups[unsigned(rows.features[first]), 0] * n_outputs
        for second in range(start, first):
            pair = find_key(params.pair_slots, _pair_key_at(rows, first, second))
            second_at = groups[unsigned(rows.features[second]), 0] * n_outputs
            value = half * _value_at(rows, first) * _value_at(rows, second)
            for output in range(n_outputs if pair >= 0 else 0):
                share = value * params.pairs.cells[unsigned(pair * n_outputs + output)]
                out[unsigned(first_at + output)] += share
                out[unsigned(second_at + output)] += share


@specialised
def attribute_rows(kind: str, width: int) -> Callable[..., None]:
    has_pairs, has_factors = kind == "poly2", width > 0
    # Without factors it is never called, and any piece serves as a placeholder.
    attribute_factors = _build_factor_attribution(kind, width) if has_factors else _pair_key_at

    def run(
        rows: Any,
        params: Any,
        groups: Any,
        mean_factors: Any,
        scratch: Any,
        addresses: Any,
        placement: Any,
        out: Any,
    ) -> None:
        (first_row, step, scale), n_outputs = placement, params.n_outputs
        half = scale / 2
        for row in range(len(rows.starts) - 1):
            row_out, start = out[:, first_row + step * row], rows.starts[row]
            for entry in range(start, rows.starts[row + 1]):
                feature = feature_at(rows.features, entry)
                slot = field_at(rows.fields, entry, start) if groups.shape[1] > 1 else 0
                group = groups[unsigned(feature), unsigned(slot)]
                for output in range(n_outputs):
                    weight = params.features.cells[unsigned(feature * n_outputs + output)]
                    row_out[unsigned(group * n_outputs + output)] += (
                        scale * weight * _value_at(rows, entry)
                    )
            if has_pairs:
                _attribute_pairs(rows, row, params, groups, half, row_out)
            if has_factors:
                for output in range(n_outputs):
                    attribute_factors(
                        rows,
                        row,
                        params,
                        output,
                        groups,
                        mean_factors,
                        scratch,
                        addresses,
                        half,
                        row_out,
                    )

    return run
