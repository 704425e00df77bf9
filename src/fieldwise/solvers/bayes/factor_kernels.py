"""Draw each entity's whole vector at once.

An *entity* is a key of a column, or a loose feature. Given all others, its vector v enters each of
its rows as x⟨v, h⟩, where h is the sum of the row's other vectors. Its posterior is normal, with

    precision = Σ ω x² h hᵀ + Λ        precision · mean = Σ ω x h (e + x⟨v, h⟩) + Λ · prior mean

h comes from one of two places. With few columns it is summed afresh from their vectors, which stay
in the CPU's cache. Otherwise each row's sum is kept, and updated after each column. Either way a
column's entities only read the rows, so threads share them without conflict.

A row's *record* is its residual, its precision, then, without kept sums, its entity in each column
as int32 bits; the residual then leaves all factors out.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import float32

from fieldwise.kernels.compiling import Compiled, piece, specialised
from fieldwise.kernels.memory import LINE_FLOATS, aligned_zeros
from fieldwise.kernels.rows import unsigned, value_at
from fieldwise.kernels.vectors import broadcast, load, outer, prefetch, store, sum_lanes
from fieldwise.solvers.bayes.noise import normal

RESIDUAL, PRECISION, FIRST_ENTITY = range(3)
_BATCH = 64
_AHEAD = 16
_JITTER = 1e-5
"""A ridge of this share of the trace keeps Cholesky stable in float32, however exact the rows."""


class Entities(NamedTuple):
    """The rows of a run of entities, in CSC form."""

    starts: np.ndarray
    rows: np.ndarray
    values: np.ndarray | None
    first: int
    """The number of the first among all entities."""
    column: int


class State(NamedTuple):
    """Float32 arrays, but for `entities`, the int32 view of `records`."""

    vectors: np.ndarray
    prior_means: np.ndarray
    earlier: np.ndarray
    """(entities, 2, width): the diagonal precision of the posterior after earlier rows, and its
    product with the mean. Unless zero, it takes the prior's place. Empty without such rows."""
    strengths: np.ndarray
    """(entities, width): where the diagonal of each posterior precision is left."""
    records: np.ndarray
    entities: np.ndarray
    sums: np.ndarray


@cache
def _masks(width: int) -> np.ndarray:
    return np.triu(np.ones((width, width), np.float32)).ravel()


def new_scratch(width: int) -> np.ndarray:
    scratch = aligned_zeros(((_BATCH + 3 * width + 3) * width,))
    scratch[-width * width :] = _masks(width)
    return scratch


def _gram_builder(width: int, keeps_sums: bool) -> Compiled:
    height = max(1, min(width, 128 // width))  # eight registers of sums, and a power of two
    tile, gram = height * width, _BATCH * width

    @piece
    def others_and_residual(state: Any, row: int, own: Any, column: int) -> Any:
        residual = state.records[unsigned(row), RESIDUAL]
        if keeps_sums:
            return load(state.sums, row * width, width) - own, residual
        others, pairs = broadcast(0, width), broadcast(0, width)
        for slot in range(FIRST_ENTITY, state.records.shape[1]):
            if slot != FIRST_ENTITY + column:
                vector = load(
                    state.vectors,
                    np.int64(state.entities[unsigned(row), unsigned(slot)]) * width,
                    width,
                )
                pairs += vector * others
                others += vector
        return others, residual - sum_lanes(pairs) if state.records.shape[1] > 4 else residual

    @piece
    def build_gram(entities: Any, index: int, state: Any, scratch: Any) -> Any:
        """Leave Σ ω x² h hᵀ in scratch, and return Σ ω x h e."""
        own, pull = (
            load(state.vectors, (entities.first + index) * width, width),
            broadcast(0, width),
        )
        for at in range(gram, gram + width * width, tile):
            store(scratch, at, broadcast(0, tile))
        stop, last = entities.starts[index + 1], len(entities.rows) - 1
        for start in range(entities.starts[index], stop, _BATCH):
            # A batch is summed apart: float32 would lose single rows beside a sum of millions.
            size, batch_pull = min(_BATCH, stop - start), broadcast(0, width)
            for offset in range(size):
                entry = start + offset
                coming = np.int64(entities.rows[unsigned(min(entry + _AHEAD, last))])
                prefetch(state.records, coming * state.records.shape[1])
                for line in range(0, width if keeps_sums else 0, LINE_FLOATS):
                    prefetch(state.sums, coming * width + line)
                row, value = (
                    np.int64(entities.rows[unsigned(entry)]),
                    value_at(entities.values, entry),
                )
                others, residual = others_and_residual(state, row, own * value, entities.column)
                root = math.sqrt(state.records[unsigned(row), PRECISION])
                others *= root * value
                batch_pull += others * (root * residual)
                store(scratch, offset * width, others)
            pull += batch_pull
            for first in range(0, width, height):
                block, place = broadcast(0, tile), gram + first * width
                for at in range(0, size * width, width):
                    block += outer(scratch, at + first, height, load(scratch, at, width))
                store(scratch, place, load(scratch, place, tile) + block)
        return pull

    return build_gram


def _solver(width: int) -> tuple[Compiled, Compiled]:
    gram = _BATCH * width
    root = gram + width * width
    numbers = root + width * width
    inverses, result, masks = numbers + width, numbers + 2 * width, numbers + 3 * width

    @piece
    def times_gram(scratch: Any, vector: Any) -> Any:
        store(scratch, numbers, vector)
        product = broadcast(0, width)
        for row in range(width):
            product += load(scratch, gram + row * width, width) * scratch[numbers + row]
        return product

    @piece
    def drawn(scratch: Any, pull: Any, ridge: Any, n_factors: int, seed: int) -> Any:
        """A draw from the normal of precision `gram + diag(ridge)` and precision · mean `pull`."""
        store(scratch, inverses, ridge)
        store(scratch, numbers, pull)
        for row in range(n_factors):
            store(scratch, root + row * width, load(scratch, gram + row * width, width))
        for row in range(n_factors):  # Cholesky, with the forward solve
            at = root + row * width
            pivot = abs(scratch[at + row]) + scratch[inverses + row]
            inverse = scratch[inverses + row] = float32(1) / math.sqrt(pivot)
            vector = load(scratch, at, width) * load(scratch, masks + row * width, width) * inverse
            store(scratch, at, vector)
            for later in range(row + 1, n_factors):
                below = root + later * width
                store(scratch, below, load(scratch, below, width) - vector * scratch[at + later])
            solved = scratch[result + row] = scratch[numbers + row] * inverse
            store(scratch, numbers, load(scratch, numbers, width) - vector * solved)
        noisy = float32(seed >= 0)
        for row in range(width):
            scratch[result + row] += noisy * normal(seed, row)
        vector = broadcast(0, width)
        for row in range(n_factors - 1, -1, -1):
            known = sum_lanes(load(scratch, root + row * width, width) * vector)
            number = (scratch[result + row] - known) * scratch[inverses + row]
            unit = load(scratch, masks + row * width, width)
            if row + 1 < width:
                unit -= load(scratch, masks + (row + 1) * width, width)
            vector += unit * number
        return vector

    return times_gram, drawn


@specialised
def draw_vectors(width: int, keeps_sums: bool, overlap: bool) -> Callable[..., Any]:
    """Build the kernel that draws entities `first` to `stop` of a run.

    If they `overlap`, sharing rows, each updates its rows at once. The kernel returns the precision
    and the pull that the rows put on a stretch of all deviations from the prior mean.
    """
    build_gram, (times_gram, drawn) = _gram_builder(width, keeps_sums), _solver(width)
    gram = _BATCH * width

    def run(
        entities: Any,
        first: int,
        stop: int,
        state: Any,
        ridges: Any,
        n_factors: int,
        seed: int,
        scratch: Any,
    ) -> tuple[float, float]:
        stretch_precision = stretch_pull = 0.0
        for index in range(first, stop):
            entity = entities.first + index
            old = load(state.vectors, entity * width, width)
            prior = load(state.prior_means, entity * width, width)
            pull = build_gram(entities, index, state, scratch)
            if keeps_sums:
                pull += times_gram(scratch, old)
            ridge = load(ridges, 0, width)
            if len(state.earlier) and state.earlier[entity, 0, 0] > 0:
                ridge = broadcast(0, width)
                pull += load(state.earlier, (2 * entity + 1) * width, width)
                for row in range(width):
                    scratch[gram + row * (width + 1)] += state.earlier[entity, 0, row]
            for row in range(width):
                state.strengths[entity, row] = scratch[gram + row * (width + 1)]
            trace = sum_lanes(load(state.strengths, entity * width, width))
            ridge += broadcast(1, width) * (float32(_JITTER) * trace)
            own_seed = seed + entity * width if seed >= 0 else -1
            new = drawn(scratch, pull + ridge * prior, ridge, n_factors, own_seed)
            store(state.vectors, entity * width, new)
            weighted = times_gram(scratch, new - prior)
            stretch_precision += sum_lanes(weighted * (new - prior))
            stretch_pull += sum_lanes(pull * (new - prior) - weighted * prior)
            if overlap:
                for entry in range(entities.starts[index], entities.starts[index + 1]):
                    value = value_at(entities.values, entry)
                    _replace(
                        state,
                        np.int64(entities.rows[unsigned(entry)]),
                        old * value,
                        new * value,
                        width,
                    )
        return stretch_precision, stretch_pull

    return run


@piece
def _replace(state: Any, row: int, old: Any, new: Any, width: int) -> None:
    """Put the vector `new` in the place of `old` in a row's kept sum and residual."""
    others = load(state.sums, row * width, old) - old
    state.records[unsigned(row), RESIDUAL] -= sum_lanes(others * (new - old))
    store(state.sums, row * width, others + new)


@specialised
def replace_in_rows(width: int) -> Callable[..., None]:
    def run(codes: Any, first: int, stop: int, old: Any, new: Any, state: Any) -> None:
        for row in range(first, stop):
            at = np.int64(codes[row]) * width
            _replace(state, row, load(old, at, width), load(new, at, width), width)

    return run


@specialised
def exchange_with_records(width: int) -> Callable[..., None]:
    """Build the kernel that moves residuals into the records, or back, where no sums are kept."""

    def run(
        first: int,
        stop: int,
        state: Any,
        pair_scores: Any,
        residuals: Any,
        precisions: Any,
        inwards: bool,
    ) -> None:
        for row in range(first, stop):
            if inwards:
                state.records[row, RESIDUAL] = residuals[row] + pair_scores[row]
                state.records[row, PRECISION] = precisions[row]
                continue
            summed, pairs = broadcast(0, width), broadcast(0, width)
            for slot in range(FIRST_ENTITY, state.records.shape[1]):
                vector = load(state.vectors, np.int64(state.entities[row, slot]) * width, width)
                pairs += vector * summed
                summed += vector
            pair_scores[row] = sum_lanes(pairs)
            residuals[row] = state.records[row, RESIDUAL] - pair_scores[row]

    return run


@specialised
def draw_parent_vectors(width: int) -> Callable[..., None]:
    """Build the kernel that regresses a column's vectors on their parents, each factor apart."""

    def run(
        columns: Any,
        coefficients: Any,
        ridges: Any,
        deviations: Any,
        precisions: Any,
        seed: int,
        scratch: Any,
    ) -> None:
        for group in range(len(columns.group_starts) - 1):
            for column in range(columns.group_starts[group], columns.group_starts[group + 1]):
                first, stop = columns.starts[column], columns.starts[column + 1]
                pull, squares = broadcast(0, width), float32(0)
                for entry in range(first, stop):
                    value = columns.values[entry]
                    pull += load(deviations, np.int64(columns.rows[entry]) * width, width) * value
                    squares += value * value
                old = load(coefficients, column * width, width)
                store(scratch, 0, pull + old * squares)
                for lane in range(width):
                    precision = squares * precisions[lane] + ridges[group, lane]
                    noise = normal(seed + column * width, lane) if seed >= 0 else float32(0)
                    drawn = scratch[lane] * precisions[lane] + noise * math.sqrt(precision)
                    coefficients[column, lane] = drawn / precision if precisions[lane] > 0 else 0
                change = load(coefficients, column * width, width) - old
                for entry in range(first, stop):
                    at = np.int64(columns.rows[entry]) * width
                    store(
                        deviations, at, load(deviations, at, width) - change * columns.values[entry]
                    )

    return run
