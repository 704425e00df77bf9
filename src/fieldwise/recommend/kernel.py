"""The kernel of implicit ALS: each entity's least-squares problem, by conjugate gradients.

An entity is a user, an item or a value of a context. Its row of a sparse matrix has a strength g
for each observed pair. Given the fixed factors q of the other side, its own factors p minimise

    w · pᵀGp + λ|p|² − 2⟨b, p⟩ + Σ over its observed pairs of g(αs² − 2(1 + α)s)

where s is the pair's score, and the Gramian G = Σ qqᵀ stands for all pairs, observed or not (Hu,
Koren and Volinsky 2008). Callers rotate the factors so that G is diagonal. A step then costs O(k)
per pair and nothing in k², and the diagonal (Jacobi) preconditioner is so good that two steps do
for a sweep.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numba import float32
from scipy import sparse

from fieldwise.kernels.compiling import specialised
from fieldwise.kernels.memory import LINE_FLOATS, aligned_zeros, as_readonly
from fieldwise.kernels.rows import Rows, feature_at, unsigned
from fieldwise.kernels.threads import run_all
from fieldwise.kernels.vectors import (
    FLUSH_SUBNORMALS,
    broadcast,
    load,
    prefetch,
    store,
    sum_lanes,
    swap_float_mode,
)

OMITTED = np.zeros(0, np.float32)
"""Stands for an optional array of `LeastSquares`, so that one compiled kernel serves all calls."""
_CHUNK_FLOATS = 1 << 22
_PREFETCH_DISTANCE = 8


class LeastSquares(NamedTuple):
    """The formula's terms other than the strengths, in float32."""

    fixed_factors: np.ndarray
    """q"""
    gramian: np.ndarray
    """The diagonal of G."""
    confidence: np.float32
    """α"""
    penalties: np.ndarray
    """λ of each entity."""
    linear_terms: np.ndarray = OMITTED
    """b of each entity, as a flat (entities, width) array; zeros if omitted."""
    gramian_weights: np.ndarray = OMITTED
    """w of each entity; ones if omitted."""
    score_offsets: np.ndarray = OMITTED
    """Added to ⟨p, q⟩ to give each pair's score; zeros if omitted."""


def as_frozen_rows(strengths: sparse.csr_array) -> Rows:
    """The matrix as read-only `Rows`, the one type that these kernels are compiled for."""
    arrays: Any = Rows.from_matrix(strengths)
    return Rows._make(map(as_readonly, arrays))


def solve_least_squares(
    rows: Rows, system: LeastSquares, factors: np.ndarray, n_steps: int, n_threads: int
) -> None:
    """Update `factors` in place, by `n_steps` of conjugate gradients from their present values."""
    width = factors.shape[1]
    run = _conjugate_gradients(width)
    system = system._replace(fixed_factors=as_readonly(system.fixed_factors))

    def solve_chunk(span: tuple[int, int]) -> None:
        run(rows, system, *span, factors, n_steps, aligned_zeros((width,)))

    run_all(solve_chunk, _split_into_chunks(rows, width), n_threads)


def score_pairs(
    rows: Rows, factors: np.ndarray, fixed_factors: np.ndarray, n_threads: int
) -> np.ndarray:
    """Return ⟨p, q⟩ for each observed pair."""
    width, scores = factors.shape[1], np.empty(len(rows.features), np.float32)
    run, chunks = _dot_products(width), _split_into_chunks(rows, width)
    run_all(lambda span: run(rows, *span, factors, fixed_factors, scores), chunks, n_threads)
    return scores


def _split_into_chunks(rows: Rows, width: int) -> list[tuple[int, int]]:
    """Return spans of entities with about a millisecond of work each."""
    work = rows.starts + 8 * np.arange(len(rows.starts))  # an entity costs as much as 8 pairs
    cuts = np.searchsorted(work, np.arange(0, work[-1], _CHUNK_FLOATS // max(32, width)))
    return list(pairwise(np.unique(np.append(cuts, rows.n_rows)).tolist()))


@specialised
def _conjugate_gradients(width: int) -> Callable[..., None]:
    def run(
        rows: Any, system: Any, first: int, stop: int, factors: Any, n_steps: int, jacobi: Any
    ) -> None:
        """`jacobi` is scratch memory for the preconditioner: the inverse of the diagonal."""
        float_mode = swap_float_mode(FLUSH_SUBNORMALS)
        fixed, alpha, last = system.fixed_factors, system.confidence, len(rows.features) - 1
        for entity in range(first, stop):
            start, end = rows.starts[entity], rows.starts[entity + 1]
            weight = system.gramian_weights[entity] if len(system.gramian_weights) else float32(1)
            diagonal = load(system.gramian, 0, width) * weight + system.penalties[entity]
            p = load(factors, entity * width, width)
            residual, squares = broadcast(0, width), broadcast(0, width)
            for entry in range(start, end):
                upcoming = feature_at(rows.features, min(entry + _PREFETCH_DISTANCE, last)) * width
                for line in range(0, width, LINE_FLOATS):
                    prefetch(fixed, upcoming + line)
                q = load(fixed, feature_at(rows.features, entry) * width, width)
                score = sum_lanes(q * p)
                if len(system.score_offsets):
                    score += system.score_offsets[unsigned(entry)]
                weighted = q * rows.values[unsigned(entry)]
                residual += weighted * (float32(1) + alpha - alpha * score)
                squares += weighted * q
            residual -= diagonal * p
            if len(system.linear_terms):
                residual += load(system.linear_terms, entity * width, width)
            store(jacobi, 0, diagonal + squares * alpha)
            for lane in range(width):
                jacobi[lane] = float32(1) / jacobi[lane]
            direction = residual * load(jacobi, 0, width)
            squared_norm = sum_lanes(residual * direction)
            for _ in range(n_steps):
                if squared_norm < float32(1e-20):
                    break
                product = broadcast(0, width)  # of the system's matrix and the direction
                for entry in range(start, end):
                    q = load(fixed, feature_at(rows.features, entry) * width, width)
                    product += q * (rows.values[unsigned(entry)] * sum_lanes(q * direction))
                product = product * alpha + diagonal * direction
                step_size = squared_norm / sum_lanes(product * direction)
                p += direction * step_size
                residual -= product * step_size
                preconditioned = residual * load(jacobi, 0, width)
                previous_norm, squared_norm = squared_norm, sum_lanes(residual * preconditioned)
                direction = preconditioned + direction * (squared_norm / previous_norm)
            store(factors, entity * width, p)
        swap_float_mode(float_mode)

    return run


@specialised
def _dot_products(width: int) -> Callable[..., None]:
    def run(rows: Any, first: int, stop: int, factors: Any, fixed: Any, scores: Any) -> None:
        for entity in range(first, stop):
            p = load(factors, entity * width, width)
            for entry in range(rows.starts[entity], rows.starts[entity + 1]):
                q = load(fixed, feature_at(rows.features, entry) * width, width)
                scores[unsigned(entry)] = sum_lanes(p * q)

    return run
