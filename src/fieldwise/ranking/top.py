"""The best candidates of each query by dot product, without ever holding all scores.

Candidates are packed in *panels*: for each coordinate in turn, that of `_PANEL` candidates. A tile
of queries times a panel stays in registers, and a block of panels in the CPU's cache. Each sum runs
in one order, so a query gets the same list, bit for bit, whichever others come with it.

While it grows, a list is a heap of int64 *entries*: the score's bits above the candidate's
position, inverted, so that one comparison also settles ties.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import float32
from scipy import sparse

from fieldwise.kernels.compiling import kernel, piece
from fieldwise.kernels.memory import aligned_zeros, require_memory
from fieldwise.kernels.rows import unsigned
from fieldwise.kernels.threads import run_all, split_range
from fieldwise.kernels.vectors import broadcast, load, outer, store
from fieldwise.ranking.lanes import lanes_above, lowest_bit

_PANEL, _TILE = 32, 8
_SUMS = _PANEL * _TILE
_BLOCK = 16 * _PANEL
_CHUNK_PRODUCTS = 1 << 28
"""A few milliseconds of work."""
_CHUNK_SCORES = 1 << 22
_NO_OFFSETS = np.zeros((0, 0), np.float32)


class Candidates(NamedTuple):
    panels: np.ndarray
    """float32 (panels, coordinates, `_PANEL`)"""
    size: int

    @classmethod
    def of(cls, vectors: np.ndarray) -> "Candidates":
        size, depth = vectors.shape
        n_whole, n_left = divmod(size, _PANEL)
        panels = aligned_zeros((n_whole + 1, depth, _PANEL))
        by_candidate = panels.transpose(0, 2, 1)
        by_candidate[:-1] = vectors[: size - n_left].reshape(n_whole, _PANEL, depth)
        by_candidate[-1, :n_left] = vectors[size - n_left :]
        return cls(panels, size)


class Queries(NamedTuple):
    vectors: np.ndarray
    offsets: np.ndarray = _NO_OFFSETS
    """float32 (queries, candidates), added to the dot products."""


class Excluded(NamedTuple):
    """All that `top_n` reads of a sparse matrix, which takes longer to build than one list."""

    indptr: np.ndarray
    indices: np.ndarray


class Top(NamedTuple):
    """Each query's list, best first. Of equal scores, the earlier candidate comes first."""

    places: np.ndarray
    """int32 (queries, n): positions among the candidates, then -1 where none is left."""
    scores: np.ndarray

    def flattened(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The query, the candidate and the score of each entry."""
        queries = np.arange(len(self.places), dtype=np.int32)
        if (self.places[:, -1:] >= 0).all():
            return (
                np.repeat(queries, self.places.shape[1]),
                self.places.ravel(),
                self.scores.ravel(),
            )
        found = self.places >= 0
        return np.repeat(queries, found.sum(axis=1)), self.places[found], self.scores[found]


def top_n(
    queries_in: Callable[[slice], Queries],
    n_queries: int,
    candidates: Candidates,
    n: int,
    excluded: sparse.csr_array | Excluded | None,
    n_threads: int,
    n_dense: int = 0,
) -> Top:
    """`excluded` is (queries, candidates), with sorted indices. Scores must be finite.

    `queries_in` gets few enough queries to hold `n_dense` numbers for each with each candidate.
    """
    n = min(n, candidates.size)
    purpose = f"A list of {n:,} items for each of {n_queries:,} users"
    require_memory(32 * n * n_queries, purpose, "Lower n, or pass the users in parts.")
    top = Top(np.empty((n_queries, n), np.int32), np.empty((n_queries, n), np.float32))
    depth = candidates.panels.shape[1]

    def rank(span: tuple[int, int]) -> None:
        (first, stop), queries = span, queries_in(slice(*span))
        n_tiles = -(-(stop - first) // _TILE)
        padded = np.zeros((n_tiles * _TILE, depth), np.float32)
        padded[: stop - first] = queries.vectors
        tiles = padded.reshape(n_tiles, _TILE, depth).transpose(0, 2, 1).copy()
        starts, banned = np.zeros(stop - first + 1, np.int64), np.zeros(0, np.int32)
        if excluded is not None:
            starts[:] = excluded.indptr[first : stop + 1] - excluded.indptr[first]
            banned = excluded.indices[excluded.indptr[first] : excluded.indptr[stop]].astype("i4")
        heaps = np.full((stop - first, n + 1), _NO_ENTRY)
        heaps[:, n] = np.iinfo(np.int64).max
        cursors, scratch = starts[:-1].copy(), aligned_zeros((_TILE * _BLOCK + _SUMS,))
        _rank(tiles, candidates, queries.offsets, cursors, starts[1:], banned, scratch, heaps)
        entries = np.sort(heaps[:, :n])[:, ::-1]
        top.places[first:stop] = ~entries.astype(np.int32)
        top.scores[first:stop] = _flipped((entries >> 32).astype(np.int32)).view(np.float32)

    size = min(max(_CHUNK_PRODUCTS // (candidates.panels.size + 1), 8 * _TILE), 1024)
    size = min(size, _CHUNK_SCORES // max(1, n_dense * candidates.size))
    run_all(rank, split_range(n_queries if n else 0, size), n_threads)
    return top


def _flipped(bits: Any) -> Any:
    """Turn a float32's bits into an integer that sorts as the float does, or back."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


_flip = piece(_flipped)
_NO_ENTRY = int(_flipped(np.float32(-np.inf).view(np.int32))) << 32


@piece
def _replace_worst(heaps: Any, query: int, entry: int) -> None:
    """A heap has its least entry first, and one spare place at the end that never moves."""
    row, size, at, child = unsigned(query), heaps.shape[1] - 1, 0, 1
    while child < size:
        child += heaps[row, unsigned(child + 1)] < heaps[row, unsigned(child)]
        if heaps[row, unsigned(child)] >= entry:
            break
        heaps[row, unsigned(at)] = heaps[row, unsigned(child)]
        at, child = child, 2 * child + 1
    heaps[row, unsigned(at)] = entry


@piece
def _least_score(heaps: Any, query: int) -> Any:
    return np.int32(_flip(heaps[unsigned(query), 0] >> 32)).view(np.float32)


@piece
def _score_block(tiles: Any, tile: int, panels: Any, first: int, size: int, scratch: Any) -> None:
    """Leave a row of `_BLOCK` scores in scratch for each query of the tile."""
    depth, spare = panels.shape[1], _TILE * _BLOCK
    for start in range(0, size, _PANEL):
        sums, own, theirs = broadcast(0, _SUMS), tile * depth * _TILE, (first + start) * depth
        for axis in range(depth):
            panel = load(panels, theirs + axis * _PANEL, _PANEL)
            sums += outer(tiles, own + axis * _TILE, _TILE, panel)
        store(scratch, spare, sums)
        for row in range(_TILE):
            store(scratch, row * _BLOCK + start, load(scratch, spare + row * _PANEL, _PANEL))


@kernel
def _rank(
    tiles: Any,
    candidates: Any,
    offsets: Any,
    cursors: Any,
    ends: Any,
    banned: Any,
    scratch: Any,
    heaps: Any,
) -> None:
    never = float32(-np.inf)
    for first in range(0, candidates.size, _BLOCK):
        size = min(_BLOCK, candidates.size - first)
        for query in range(len(heaps)):
            if query % _TILE == 0:
                _score_block(tiles, query // _TILE, candidates.panels, first, size, scratch)
            row = query % _TILE * _BLOCK
            for at in range(size if len(offsets) else 0):
                scratch[unsigned(row + at)] += offsets[query, unsigned(first + at)]
            for at in range(size, _BLOCK):
                scratch[unsigned(row + at)] = never
            cursor = cursors[query]
            while cursor < ends[query] and banned[unsigned(cursor)] < first + size:
                scratch[unsigned(row + banned[unsigned(cursor)] - first)] = never
                cursor += 1
            cursors[query], least = cursor, _least_score(heaps, query)
            for start in range(0, size, _PANEL):
                hopeful = lanes_above(load(scratch, row + start, _PANEL), least)
                while hopeful:
                    at, hopeful = start + lowest_bit(hopeful), hopeful & (hopeful - 1)
                    score = scratch[unsigned(row + at)]
                    if score > least:
                        order = _flip(np.int64(np.float32(score).view(np.int32)))
                        _replace_worst(heaps, query, order << 32 | ~(first + at) & 0xFFFFFFFF)
                        least = _least_score(heaps, query)
