"""Split the linear and pairwise terms of rows' scores among the owners of their features.

Let s(i, j) be the strength of a pair, m the background's mean row, and Gᵢ(x) = Σ s(i, j)xⱼ over
j ≠ i. Up to a constant, the Shapley value of feature i is

    wᵢxᵢ + (xᵢ − mᵢ) Gᵢ(x + m) / 2

and since no term has more than two features, an owner's value is the sum over its features.

With factors, Gᵢ is the dot product of i's factors and the *pull* on its field, less i's pair with
itself. The pull comes from the fields' sums U of xⱼ times factors: FM has one field and U itself,
FwFM r·U, and FFM U transposed. The mᵢ of an owner's features in one field add up to one *probe*,
so a row costs its entries and the probes, however many features there are.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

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

_AHEAD = 8


class Probes(NamedTuple):
    vectors: np.ndarray
    """float32 (probes, outputs, stride)"""
    fields: np.ndarray
    owners: np.ndarray
    by_field: np.ndarray
    """float32 (outputs, `n_sums`, stride): their sums."""

    @classmethod
    def none(cls, weights: Weights) -> "Probes":
        """For m = 0, which splits each pair evenly."""
        n_outputs, stride, nothing = weights.n_outputs, weights.term.stride, np.zeros(0, np.int32)
        by_field = aligned_zeros((n_outputs, n_sums(weights), stride))
        return cls(aligned_zeros((0, n_outputs, stride)), nothing, nothing, by_field)


def n_sums(weights: Weights) -> int:
    """The fields that the term tells apart, FFM's padding included."""
    term = weights.term
    if weights.kind == "ffm":
        return term.stride // term.width
    return weights.n_fields if term.uses_fields else 1


def add_split(
    weights: Weights,
    rows: Rows,
    owners: np.ndarray,
    probes: Probes,
    out: np.ndarray,
    first: int | None,
    scale: float = 1.0,
) -> None:
    """Add `scale` times the values of row r to `out[owner * outputs + output, first + r]`.

    `owners` is int32 (features, slots per feature). If `first` is None, all rows add to column 0.
    """
    term, n_rows = weights.term, n_sums(weights)
    floats = aligned_zeros((2 * n_rows * term.stride,))
    addresses = floats.ctypes.data + 4 * term.stride * np.arange(2 * n_rows)
    # An empty array for values of 1 spares compiling a second kernel.
    values = NO_FLOATS if rows.values is None else rows.values
    rows = Rows(*map(as_readonly, (rows.starts, rows.features, values, rows.fields)))
    place = (first or 0, int(first is not None), float(scale))
    run = split_rows(weights.kind, term.width)
    run(rows, weights.tables(), as_readonly(owners), probes, floats, addresses, place, out)


@piece
def _value_at(rows: Any, entry: int) -> Any:
    return rows.values[unsigned(entry)] if len(rows.values) else float32(1)


def _pull(kind: str, width: int) -> Compiled:
    """Build the piece that turns the first half of `floats`, U, into the second, the pulls."""
    side = tile_side(width)

    @piece
    def copy(tables: Any, output: int, floats: Any, addresses: Any) -> None:
        store(floats, width, load(floats, 0, width))

    @piece
    def mix(tables: Any, output: int, floats: Any, addresses: Any) -> None:
        n_fields = tables.n_fields
        padded = (n_fields + LINE_FLOATS - 1) // LINE_FLOATS * LINE_FLOATS
        for field in range(n_fields):
            pull, row = broadcast(0, width), (output * n_fields + field) * padded
            for other in range(n_fields):
                weight = tables.shared.vectors[unsigned(row + other)]
                pull += load(floats, other * width, width) * weight
            store(floats, (n_fields + field) * width, pull)

    @piece
    def transpose(tables: Any, output: int, floats: Any, addresses: Any) -> None:
        n_fields = len(addresses) // 2
        for f in range(0, n_fields, side):
            for g in range(0, n_fields, side):
                tile = transpose_tile(load_tile(addresses, g, f * width, width), width)
                store_tile(addresses, n_fields + f, g * width, width, tile)

    return {"fm": copy, "fwfm": mix, "ffm": transpose}[kind]


def _factor_splitter(kind: str, width: int) -> Compiled:
    pull, is_ffm, is_fwfm = _pull(kind, width), kind == "ffm", kind == "fwfm"
    lanes = tile_side(width) * width if is_ffm else width

    @piece
    def products(left: Any, at: int, floats: Any, field_at: int, stride: int) -> Any:
        sums = load(left, at, lanes) * load(floats, field_at, lanes)
        for column in range(lanes, stride if is_ffm else 0, lanes):
            sums += load(left, at + column, lanes) * load(floats, field_at + column, lanes)
        return sums

    @piece
    def split(
        rows: Any,
        row: int,
        tables: Any,
        output: int,
        owners: Any,
        probes: Any,
        floats: Any,
        addresses: Any,
        half: float,
        out: Any,
    ) -> None:
        vectors, n_outputs, pulls = tables.features.vectors, tables.n_outputs, len(floats) // 2
        stride = tables.stride if is_ffm else width
        start, stop = rows.starts[row], rows.starts[row + 1]
        for at in range(0, pulls, lanes):
            store(floats, at, load(probes.by_field, output * pulls + at, lanes))
        for entry in range(start, stop):
            field = field_at(rows.fields, entry, start) if is_ffm or is_fwfm else 0
            at = (feature_at(rows.features, entry) * n_outputs + output) * stride
            coming = feature_at(rows.features, min(entry + _AHEAD, len(rows.features) - 1))
            for column in range(0, stride, LINE_FLOATS):
                prefetch(vectors, (coming * n_outputs + output) * stride + column)
            for column in range(0, stride, lanes):
                own = load(vectors, at + column, lanes) * _value_at(rows, entry)
                to = field * stride + column
                store(floats, to, load(floats, to, lanes) + own)
        pull(tables, output, floats, addresses)
        for entry in range(start, stop):
            field = field_at(rows.fields, entry, start) if is_ffm or is_fwfm else 0
            feature, value = feature_at(rows.features, entry), _value_at(rows, entry)
            at = (feature * n_outputs + output) * stride
            own = load(vectors, at + field * width * is_ffm, width)
            itself = sum_lanes(own * own) * value
            if is_fwfm:
                padded = (tables.n_fields + LINE_FLOATS - 1) // LINE_FLOATS * LINE_FLOATS
                itself *= tables.shared.vectors[(output * tables.n_fields + field) * padded + field]
            slope = (
                sum_lanes(products(vectors, at, floats, pulls + field * stride, stride)) - itself
            )
            owner = owners[unsigned(feature), unsigned(field if owners.shape[1] > 1 else 0)]
            out[unsigned(owner * n_outputs + output)] += half * (value * slope)
        for probe in range(len(probes.owners)):
            at, to = (probe * n_outputs + output) * stride, pulls + probes.fields[probe] * stride
            slope = sum_lanes(products(probes.vectors, at, floats, to, stride))
            out[unsigned(probes.owners[probe] * n_outputs + output)] -= half * slope

    return split


@piece
def _pair_key(rows: Any, first: int, second: int) -> int:
    i, j = feature_at(rows.features, first), feature_at(rows.features, second)
    return min(i, j) << 32 | max(i, j)


@piece
def _split_pairs(rows: Any, row: int, tables: Any, owners: Any, half: float, out: Any) -> None:
    """Poly2's pairs, evenly: its part that has m is linear in the row, and added elsewhere."""
    start, stop, n_outputs = rows.starts[row], rows.starts[row + 1], tables.n_outputs
    for first in range(start, stop):
        for second in range(start, first + 1 if first + 1 < stop else start):
            prefetch_key(tables.pair_slots, _pair_key(rows, first + 1, second))
        one = owners[unsigned(rows.features[first]), 0] * n_outputs
        for second in range(start, first):
            pair = find_key(tables.pair_slots, _pair_key(rows, first, second))
            other = owners[unsigned(rows.features[second]), 0] * n_outputs
            value = half * _value_at(rows, first) * _value_at(rows, second)
            for output in range(n_outputs if pair >= 0 else 0):
                share = value * tables.pairs.cells[unsigned(pair * n_outputs + output)]
                out[unsigned(one + output)] += share
                out[unsigned(other + output)] += share


@specialised
def split_rows(kind: str, width: int) -> Callable[..., None]:
    has_pairs, has_factors = kind == "poly2", width > 0
    split_factors = _factor_splitter(kind, width) if has_factors else _pair_key

    def run(
        rows: Any,
        tables: Any,
        owners: Any,
        probes: Any,
        floats: Any,
        addresses: Any,
        place: Any,
        out: Any,
    ) -> None:
        (first, step, scale), n_outputs = place, tables.n_outputs
        for row in range(len(rows.starts) - 1):
            own, start = out[:, first + step * row], rows.starts[row]
            for entry in range(start, rows.starts[row + 1]):
                feature = feature_at(rows.features, entry)
                slot = field_at(rows.fields, entry, start) if owners.shape[1] > 1 else 0
                owner = owners[unsigned(feature), unsigned(slot)]
                for output in range(n_outputs):
                    weight = tables.features.cells[unsigned(feature * n_outputs + output)]
                    own[unsigned(owner * n_outputs + output)] += (
                        scale * weight * _value_at(rows, entry)
                    )
            if has_pairs:
                _split_pairs(rows, row, tables, owners, scale / 2, own)
            if has_factors:
                for output in range(n_outputs):
                    split_factors(
                        rows, row, tables, output, owners, probes, floats, addresses, scale / 2, own
                    )

    return run
