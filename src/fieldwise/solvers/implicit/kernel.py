"""Move each entity's vector p towards its best, given the vectors q of the other side.

An entity is a user, an item or a value of a context. With an entry of strength g for each pair
that was taken, and s the pair's score, p minimises

    mass · pᵀGp + ridge · |p|² − 2⟨pull, p⟩ + Σ over entries of g(αs² − 2(1 + α)s)

where G = Σ qqᵀ stands for all pairs, taken or not (Hu, Koren and Volinsky 2008). Callers turn the
axes so that G is diagonal. A step of conjugate gradients then costs k per entry and nothing in k²,
and the diagonal is so good a preconditioner that two steps do for a sweep.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numba import float32
from scipy import sparse

from fieldwise.kernels.compiling import piece, specialised
from fieldwise.kernels.memory import LINE_FLOATS, aligned_zeros, as_readonly
from fieldwise.kernels.rows import unsigned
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

NOTHING = np.zeros(0, np.float32)
_CHUNK_FLOATS = 1 << 22
_AHEAD = 8


class Entries(NamedTuple):
    """Each entity's taken pairs, in CSR form."""

    starts: np.ndarray
    others: np.ndarray
    strengths: np.ndarray

    @classmethod
    def of(cls, pairs: sparse.csr_array) -> "Entries":
        kinds = zip((pairs.indptr, pairs.indices, pairs.data), ("i8", "i4", "f4"), strict=True)
        return cls(*(as_readonly(array.astype(kind, copy=False)) for array, kind in kinds))

    def chunks(self, width: int) -> list[tuple[int, int]]:
        """Runs of entities with about a millisecond of work each."""
        work = self.starts + 8 * np.arange(len(self.starts))
        cuts = np.searchsorted(work, np.arange(0, work[-1], _CHUNK_FLOATS // max(32, width)))
        edges = np.unique(np.append(cuts, len(work) - 1)).tolist()
        return list(pairwise(edges))


class System(NamedTuple):
    """The rest of the formula, in float32."""

    others: np.ndarray
    spectrum: np.ndarray
    """The diagonal of G."""
    confidence: np.float32
    """α"""
    ridges: np.ndarray
    pulls: np.ndarray = NOTHING
    """Flat (entities, width), or empty for zeros."""
    masses: np.ndarray = NOTHING
    """Empty for ones."""
    offsets: np.ndarray = NOTHING
    """What each entry's score holds beside ⟨p, q⟩, or empty for zeros."""


def solve(
    entries: Entries, system: System, vectors: np.ndarray, steps: int, n_threads: int
) -> None:
    """Improve `vectors` in place."""
    width = vectors.shape[1]
    run, system = _conjugate_gradients(width), system._replace(others=as_readonly(system.others))

    def solve_chunk(span: tuple[int, int]) -> None:
        run(entries, system, *span, vectors, steps, aligned_zeros((width,)))

    run_all(solve_chunk, entries.chunks(width), n_threads)


def entry_scores(entries: Entries, own: np.ndarray, others: np.ndarray, n_threads: int) -> Any:
    """⟨p, q⟩ of each entry."""
    run, scores = _dot_products(own.shape[1]), np.empty(len(entries.others), np.float32)
    chunks = entries.chunks(own.shape[1])
    run_all(lambda span: run(entries, *span, own, others, scores), chunks, n_threads)
    return scores


@piece
def _other_at(entries: Any, entry: int) -> Any:
    return np.int64(entries.others[unsigned(entry)])


@specialised
def _conjugate_gradients(width: int) -> Callable[..., None]:
    def run(
        entries: Any, system: Any, first: int, stop: int, vectors: Any, steps: int, inverse: Any
    ) -> None:
        mode = swap_float_mode(FLUSH_SUBNORMALS)
        others, alpha, last = system.others, system.confidence, len(entries.others) - 1
        for entity in range(first, stop):
            start, end = entries.starts[entity], entries.starts[entity + 1]
            mass = system.masses[entity] if len(system.masses) else float32(1)
            diagonal = load(system.spectrum, 0, width) * mass + system.ridges[entity]
            vector = load(vectors, entity * width, width)
            residual, squares = broadcast(0, width), broadcast(0, width)
            for entry in range(start, end):
                coming = _other_at(entries, min(entry + _AHEAD, last)) * width
                for line in range(0, width, LINE_FLOATS):
                    prefetch(others, coming + line)
                other = load(others, _other_at(entries, entry) * width, width)
                score = sum_lanes(other * vector)
                if len(system.offsets):
                    score += system.offsets[unsigned(entry)]
                weighted = other * entries.strengths[unsigned(entry)]
                residual += weighted * (float32(1) + alpha - alpha * score)
                squares += weighted * other
            residual -= diagonal * vector
            if len(system.pulls):
                residual += load(system.pulls, entity * width, width)
            store(inverse, 0, diagonal + squares * alpha)
            for lane in range(width):
                inverse[lane] = float32(1) / inverse[lane]
            direction = residual * load(inverse, 0, width)
            size = sum_lanes(residual * direction)
            for _ in range(steps):
                if size < float32(1e-20):
                    break
                bent = broadcast(0, width)
                for entry in range(start, end):
                    other = load(others, _other_at(entries, entry) * width, width)
                    bent += other * (
                        entries.strengths[unsigned(entry)] * sum_lanes(other * direction)
                    )
                bent = bent * alpha + diagonal * direction
                length = size / sum_lanes(bent * direction)
                vector += direction * length
                residual -= bent * length
                scaled = residual * load(inverse, 0, width)
                earlier, size = size, sum_lanes(residual * scaled)
                direction = scaled + direction * (size / earlier)
            store(vectors, entity * width, vector)
        swap_float_mode(mode)

    return run


@specialised
def _dot_products(width: int) -> Callable[..., None]:
    def run(entries: Any, first: int, stop: int, own: Any, others: Any, scores: Any) -> None:
        for entity in range(first, stop):
            vector = load(own, entity * width, width)
            for entry in range(entries.starts[entity], entries.starts[entity + 1]):
                other = load(others, _other_at(entries, entry) * width, width)
                scores[unsigned(entry)] = sum_lanes(vector * other)

    return run
