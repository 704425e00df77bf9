"""Blocked Gibbs sampling of factors: each entity's whole vector is drawn at once.

An *entity* is a key of a one-hot column, or a real-valued feature. Given all others, its vector v
enters each of its rows as x⟨v, h⟩, where h is the sum of the row's other vectors. With the row's
precision ω and residual e, and the prior precision Λ, its posterior is normal:

    precision = Σ ω x² h hᵀ + Λ        information = Σ ω x h (e + x⟨v, h⟩) + Λ · prior mean

h comes from one of two places. With few columns it is summed afresh from their vectors, which stay
in the CPU's cache. Otherwise each row's sum is cached, as in libFM, and updated after each column.
Either way a column's entities only read the rows, so threads share them without conflict.

A row's *record* is its residual and its precision. Without cached sums, its entity in each column
follows as int32 bits, and the residual leaves all factors out.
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
from fieldwise.model.weights import aligned_copy
from fieldwise.solvers.gibbs.random_numbers import normal

RESIDUAL, PRECISION, FIRST_ENTITY = range(3)
"""The slots of a record."""
KNOT_RIDGE = 0.05
"""The prior precision of a knot's vector, over that of its difference from a neighbour's."""
_BATCH_ROWS = 64
_PREFETCH_ROWS = 16
_JITTER = 1e-5
"""A ridge of this share of the trace keeps Cholesky stable in float32, however exact the rows."""


class Entities(NamedTuple):
    """The rows of each entity of a block, in CSC form."""

    starts: np.ndarray
    rows: np.ndarray
    values: np.ndarray | None
    first: int
    """The number of the first among all entities."""
    block: int
    are_knots: bool
    """Whether they are a spline's, whose vectors are a random walk."""


class FactorState(NamedTuple):
    """Float32 arrays, but for `entities`, the int32 view of `records`."""

    vectors: np.ndarray
    prior_means: np.ndarray
    previous_posteriors: np.ndarray
    """(entities, 2, width): the diagonal precision and the information after previous rows. Unless
    zero, it takes the prior's place. Empty without such rows."""
    data_precisions: np.ndarray
    """(entities, width): the diagonal of each posterior precision at its last draw, without Λ."""
    records: np.ndarray
    entities: np.ndarray
    row_sums: np.ndarray
    """(rows, width): the cached sums. Empty if there are none."""

    def __deepcopy__(self, memo: dict[int, Any]) -> FactorState:
        """NumPy's copies would be neither aligned nor views of each other."""
        copies = {name: aligned_copy(array) for name, array in self._asdict().items()}
        return FactorState(**copies | {"entities": copies["records"].view(np.int32)})


def create_scratch(width: int) -> np.ndarray:
    """A thread's working memory for `build_vector_kernel`.

    In order: a batch of vectors h, the Gram matrix, its Cholesky factor, three vectors, and an
    upper triangle of ones.
    """
    scratch = aligned_zeros(((_BATCH_ROWS + 3 * width + 3) * width,))
    scratch[-width * width :] = _build_triangle(width)
    return scratch


@cache
def _build_triangle(width: int) -> np.ndarray:
    return np.triu(np.ones((width, width), np.float32)).ravel()


@specialised
def build_vector_kernel(width: int, caches_sums: bool, shares_rows: bool) -> Callable[..., Any]:
    """Build the kernel that draws the vectors of entities `first` to `stop` of a block.

    If the block `shares_rows` among its entities, each updates its rows at once. The kernel returns
    the precision and the information that the rows give a common scale on all deviations from the
    prior mean.
    """
    sum_rows = _build_row_summer(width, caches_sums)
    multiply_gram, draw_normal = _build_linear_algebra(width)
    gram = _BATCH_ROWS * width

    def draw_vectors(
        entities: Any,
        first: int,
        stop: int,
        state: Any,
        prior_precisions: Any,
        n_factors: int,
        is_sampling: bool,
        seed: int,
        scratch: Any,
    ) -> tuple[float, float]:
        scale_precision = scale_information = 0.0
        for index in range(first, stop):
            entity = entities.first + index
            old = load(state.vectors, entity * width, width)
            prior_mean = load(state.prior_means, entity * width, width)
            information = sum_rows(entities, index, state, scratch)
            if caches_sums:
                information += multiply_gram(scratch, old)
            ridge, previous = load(prior_precisions, 0, width), state.previous_posteriors
            if shares_rows and entities.are_knots:
                prior_mean, n_neighbours = broadcast(0, width), float32(KNOT_RIDGE)
                for neighbour in (index - 1, index + 1):
                    if 0 <= neighbour < len(entities.starts) - 1:
                        prior_mean += load(
                            state.vectors, (entities.first + neighbour) * width, width
                        )
                        n_neighbours += float32(1)
                prior_mean, ridge = prior_mean * (float32(1) / n_neighbours), ridge * n_neighbours
            if len(previous) and previous[entity, 0, 0] > 0:
                ridge = broadcast(0, width)
                information += load(previous, (2 * entity + 1) * width, width)
                for lane in range(width):
                    scratch[gram + lane * (width + 1)] += previous[entity, 0, lane]
            for lane in range(width):
                state.data_precisions[entity, lane] = scratch[gram + lane * (width + 1)]
            trace = sum_lanes(load(state.data_precisions, entity * width, width))
            ridge += broadcast(1, width) * (float32(_JITTER) * trace)
            total, entity_seed = information + ridge * prior_mean, seed + entity * width
            new = draw_normal(scratch, total, ridge, n_factors, is_sampling, entity_seed)
            store(state.vectors, entity * width, new)
            weighted = multiply_gram(scratch, new - prior_mean)
            scale_precision += sum_lanes(weighted * (new - prior_mean))
            scale_information += sum_lanes(information * (new - prior_mean) - weighted * prior_mean)
            if shares_rows:
                for entry in range(entities.starts[index], entities.starts[index + 1]):
                    value = value_at(entities.values, entry)
                    row = np.int64(entities.rows[unsigned(entry)])
                    _update_row(state, row, old * value, new * value, width)
        return scale_precision, scale_information

    return draw_vectors


def _build_row_summer(width: int, caches_sums: bool) -> Compiled:
    height = max(1, min(width, 128 // width))  # eight registers of sums, and a power of two
    tile, gram = height * width, _BATCH_ROWS * width

    @piece
    def read_row(state: Any, row: int, excluded: Any, block: int) -> Any:
        """h and e. Without cached sums, e leaves out the pairs of this `block`'s entity."""
        residual = state.records[unsigned(row), RESIDUAL]
        if caches_sums:
            return load(state.row_sums, row * width, width) - excluded, residual
        others, pairs = broadcast(0, width), broadcast(0, width)
        for slot in range(FIRST_ENTITY, state.records.shape[1]):
            if slot != FIRST_ENTITY + block:
                entity = np.int64(state.entities[unsigned(row), unsigned(slot)])
                vector = load(state.vectors, entity * width, width)
                pairs += vector * others
                others += vector
        return others, residual - sum_lanes(pairs) if state.records.shape[1] > 4 else residual

    @piece
    def sum_rows(entities: Any, index: int, state: Any, scratch: Any) -> Any:
        """Leave the Gram matrix Σ ω x² h hᵀ in scratch, and return Σ ω x h e."""
        vector = load(state.vectors, (entities.first + index) * width, width)
        information = broadcast(0, width)
        for at in range(gram, gram + width * width, tile):
            store(scratch, at, broadcast(0, tile))
        stop, last = entities.starts[index + 1], len(entities.rows) - 1
        for start in range(entities.starts[index], stop, _BATCH_ROWS):
            # A batch is summed apart: float32 would lose single rows beside a sum of millions.
            size, batch_information = min(_BATCH_ROWS, stop - start), broadcast(0, width)
            for offset in range(size):
                entry = start + offset
                ahead = np.int64(entities.rows[unsigned(min(entry + _PREFETCH_ROWS, last))])
                prefetch(state.records, ahead * state.records.shape[1])
                for line in range(0, width if caches_sums else 0, LINE_FLOATS):
                    prefetch(state.row_sums, ahead * width + line)
                row = np.int64(entities.rows[unsigned(entry)])
                value = value_at(entities.values, entry)
                others, residual = read_row(state, row, vector * value, entities.block)
                root = math.sqrt(state.records[unsigned(row), PRECISION])
                others *= root * value
                batch_information += others * (root * residual)
                store(scratch, offset * width, others)
            information += batch_information
            for first in range(0, width, height):
                products, target = broadcast(0, tile), gram + first * width
                for at in range(0, size * width, width):
                    products += outer(scratch, at + first, height, load(scratch, at, width))
                store(scratch, target, load(scratch, target, tile) + products)
        return information

    return sum_rows


def _build_linear_algebra(width: int) -> tuple[Compiled, Compiled]:
    # Offsets into the scratch space.
    gram = _BATCH_ROWS * width
    cholesky = gram + width * width
    operand = cholesky + width * width
    diagonal, whitened, triangle = operand + width, operand + 2 * width, operand + 3 * width

    @piece
    def multiply_gram(scratch: Any, vector: Any) -> Any:
        store(scratch, operand, vector)
        product = broadcast(0, width)
        for row in range(width):
            product += load(scratch, gram + row * width, width) * scratch[operand + row]
        return product

    @piece
    def draw_normal(
        scratch: Any, information: Any, ridge: Any, n_factors: int, is_sampling: bool, seed: int
    ) -> Any:
        """A draw from the normal of precision `gram + diag(ridge)`, or else its mean."""
        store(scratch, diagonal, ridge)  # each entry gives way to the factor's inverse diagonal
        store(scratch, operand, information)
        for row in range(n_factors):
            store(scratch, cholesky + row * width, load(scratch, gram + row * width, width))
        for row in range(n_factors):  # Cholesky, with the forward solve
            at = cholesky + row * width
            pivot = abs(scratch[at + row]) + scratch[diagonal + row]
            inverse = scratch[diagonal + row] = float32(1) / math.sqrt(pivot)
            vector = (
                load(scratch, at, width) * load(scratch, triangle + row * width, width) * inverse
            )
            store(scratch, at, vector)
            for later in range(row + 1, n_factors):
                below = cholesky + later * width
                store(scratch, below, load(scratch, below, width) - vector * scratch[at + later])
            solved = scratch[whitened + row] = scratch[operand + row] * inverse
            store(scratch, operand, load(scratch, operand, width) - vector * solved)
        noise_scale = float32(is_sampling)
        for row in range(width):
            scratch[whitened + row] += noise_scale * normal(seed, row)
        vector = broadcast(0, width)
        for row in range(n_factors - 1, -1, -1):  # the backward solve
            known = sum_lanes(load(scratch, cholesky + row * width, width) * vector)
            solved = (scratch[whitened + row] - known) * scratch[diagonal + row]
            unit = load(scratch, triangle + row * width, width)
            if row + 1 < width:
                unit -= load(scratch, triangle + (row + 1) * width, width)
            vector += unit * solved
        return vector

    return multiply_gram, draw_normal


@piece
def _update_row(state: Any, row: int, old: Any, new: Any, width: int) -> None:
    """Put the vector `new` in the place of `old` in a row's cached sum and residual."""
    others = load(state.row_sums, row * width, old) - old
    state.records[unsigned(row), RESIDUAL] -= sum_lanes(others * (new - old))
    store(state.row_sums, row * width, others + new)


@specialised
def build_cache_kernel(width: int) -> Callable[..., None]:
    """Build the kernel that updates the cached sums after a column's vectors have been drawn."""

    def update_rows(codes: Any, first: int, stop: int, old: Any, new: Any, state: Any) -> None:
        for row in range(first, stop):
            at = np.int64(codes[row]) * width
            _update_row(state, row, load(old, at, width), load(new, at, width), width)

    return update_rows


@specialised
def build_record_kernel(width: int) -> Callable[..., None]:
    """Build the kernel that moves residuals into the records, or back, without cached sums."""

    def exchange_residuals(
        first: int,
        stop: int,
        state: Any,
        pair_scores: Any,
        residuals: Any,
        precisions: Any,
        to_records: bool,
    ) -> None:
        for row in range(first, stop):
            if to_records:
                state.records[row, RESIDUAL] = residuals[row] + pair_scores[row]
                state.records[row, PRECISION] = precisions[row]
                continue
            total, pairs = broadcast(0, width), broadcast(0, width)
            for slot in range(FIRST_ENTITY, state.records.shape[1]):
                vector = load(state.vectors, np.int64(state.entities[row, slot]) * width, width)
                pairs += vector * total
                total += vector
            pair_scores[row] = sum_lanes(pairs)
            residuals[row] = state.records[row, RESIDUAL] - pair_scores[row]

    return exchange_residuals


@specialised
def build_covariate_kernel(width: int) -> Callable[..., None]:
    """Build the kernel that regresses a column's vectors on its covariates, each factor apart."""

    def draw_coefficients(
        columns: Any,
        coefficients: Any,
        prior_precisions: Any,
        deviations: Any,
        precisions: Any,
        is_sampling: bool,
        seed: int,
        scratch: Any,
    ) -> None:
        for group in range(len(columns.group_starts) - 1):
            for column in range(columns.group_starts[group], columns.group_starts[group + 1]):
                first, stop = columns.starts[column], columns.starts[column + 1]
                products, squares = broadcast(0, width), float32(0)
                for entry in range(first, stop):
                    at, value = np.int64(columns.rows[entry]) * width, columns.values[entry]
                    products += load(deviations, at, width) * value
                    squares += value * value
                old = load(coefficients, column * width, width)
                store(scratch, 0, products + old * squares)
                for lane in range(width):
                    precision = squares * precisions[lane] + prior_precisions[group, lane]
                    noise = normal(seed + column * width, lane) if is_sampling else float32(0)
                    scaled = scratch[lane] * precisions[lane] + noise * math.sqrt(precision)
                    coefficients[column, lane] = scaled / precision if precisions[lane] > 0 else 0
                change = load(coefficients, column * width, width) - old
                for entry in range(first, stop):
                    at, value = np.int64(columns.rows[entry]) * width, columns.values[entry]
                    store(deviations, at, load(deviations, at, width) - change * value)

    return draw_coefficients
