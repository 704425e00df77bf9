"""Exact maximum inner product search: each query's top N candidates, never holding all scores.

The scores are a blocked matrix product. Candidates are packed in *panels*, which hold each
coordinate of `_PANEL` candidates side by side. A *tile* of `_TILE` queries times a panel stays in
registers, and a *block* of `_BLOCK` candidates in the CPU's cache. Each sum runs in one order, so a
query gets the same list, bit for bit, in any batch.

Each query's best candidates so far are a min-heap of int64 keys. A key has the score's bits in its
upper half and the candidate's inverted index in its lower, so one comparison also breaks ties.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from numba import float32
from scipy import sparse

from fieldwise.kernels.compiling import kernel, piece
from fieldwise.kernels.elementary import trailing_zeros
from fieldwise.kernels.memory import aligned_zeros, require_memory
from fieldwise.kernels.rows import unsigned
from fieldwise.kernels.threads import run_all, split_range
from fieldwise.kernels.vectors import broadcast, load, mask_above, outer, store

_PANEL, _TILE = 32, 8
_SUMS = _PANEL * _TILE
_BLOCK = 16 * _PANEL
_BATCH_PRODUCTS = 1 << 28
"""Multiplications for one batch of queries: a few milliseconds of work."""
_BATCH_DENSE_SCORES = 1 << 22
_MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 8 * _TILE, 1024
_NO_OFFSETS = np.zeros((0, 0), np.float32)


class Candidates(NamedTuple):
    """Candidate vectors, packed for the kernel."""

    panels: np.ndarray
    """float32 (panels, coordinates, `_PANEL`)"""
    size: int

    @classmethod
    def from_vectors(cls, vectors: np.ndarray) -> Self:
        size, n_dims = vectors.shape
        n_full, remainder = divmod(size, _PANEL)
        panels = aligned_zeros((n_full + 1, n_dims, _PANEL))
        by_candidate = panels.transpose(0, 2, 1)
        by_candidate[:-1] = vectors[: size - remainder].reshape(n_full, _PANEL, n_dims)
        by_candidate[-1, :remainder] = vectors[size - remainder :]
        return cls(panels, size)


class Queries(NamedTuple):
    """A batch of query vectors."""

    vectors: np.ndarray
    offsets: np.ndarray = _NO_OFFSETS
    """float32 (queries, candidates), added to the dot products."""


class SparsityPattern(NamedTuple):
    """Stands in for a CSR matrix of exclusions, which takes longer to build than one list."""

    indptr: np.ndarray
    indices: np.ndarray


class TopLists(NamedTuple):
    """Each query's list, best first. Of equal scores, the earlier candidate comes first."""

    indices: np.ndarray
    """int32 (queries, n): the candidates, padded with -1 where too few are left."""
    scores: np.ndarray

    def flatten(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the query, the candidate and the score of each entry."""
        queries = np.arange(len(self.indices), dtype=np.int32)
        if (self.indices[:, -1:] >= 0).all():
            n = self.indices.shape[1]
            return np.repeat(queries, n), self.indices.ravel(), self.scores.ravel()
        is_entry = self.indices >= 0
        lengths = is_entry.sum(axis=1)
        return np.repeat(queries, lengths), self.indices[is_entry], self.scores[is_entry]


def find_top_n(
    query_vectors: np.ndarray,
    candidates: Candidates,
    n: int,
    excluded: sparse.csr_array | SparsityPattern | None,
    n_threads: int,
) -> TopLists:
    """`excluded` is (queries, candidates), with sorted indices. Scores must be finite."""
    n_queries = len(query_vectors)
    return find_top_n_in_batches(
        lambda batch: Queries(query_vectors[batch]), n_queries, candidates, n, excluded, n_threads
    )


def find_top_n_in_batches(
    build_queries: Callable[[slice], Queries],
    n_queries: int,
    candidates: Candidates,
    n: int,
    excluded: sparse.csr_array | SparsityPattern | None,
    n_threads: int,
    n_dense: int = 0,
) -> TopLists:
    """As `find_top_n`, for queries that are built one batch at a time.

    Batches are small enough for `build_queries` to hold `n_dense` (queries, candidates) arrays.
    """
    n = min(n, candidates.size)
    purpose = f"A list of {n:,} items for each of {n_queries:,} users"
    require_memory(32 * n * n_queries, purpose, "Lower n, or pass the users in parts.")
    top = TopLists(np.empty((n_queries, n), np.int32), np.empty((n_queries, n), np.float32))
    n_dims = candidates.panels.shape[1]

    def rank_batch(span: tuple[int, int]) -> None:
        start, stop = span
        queries, size = build_queries(slice(start, stop)), stop - start
        n_tiles = -(-size // _TILE)
        padded = np.zeros((n_tiles * _TILE, n_dims), np.float32)
        padded[:size] = queries.vectors
        tiles = padded.reshape(n_tiles, _TILE, n_dims).transpose(0, 2, 1).copy()
        indptr, indices = np.zeros(size + 1, np.int64), np.zeros(0, np.int32)
        if excluded is not None:
            indptr[:] = excluded.indptr[start : stop + 1] - excluded.indptr[start]
            indices = excluded.indices[excluded.indptr[start] : excluded.indptr[stop]].astype("i4")
        heaps = np.full((size, n + 1), _EMPTY_KEY)
        heaps[:, n] = np.iinfo(np.int64).max
        cursors, scratch = indptr[:-1].copy(), aligned_zeros((_TILE * _BLOCK + _SUMS,))
        _rank(tiles, candidates, queries.offsets, cursors, indptr[1:], indices, scratch, heaps)
        keys = np.sort(heaps[:, :n])[:, ::-1]
        top.indices[start:stop] = ~keys.astype(np.int32)
        top.scores[start:stop] = _flip_negatives((keys >> 32).astype(np.int32)).view(np.float32)

    batch_size = min(
        max(_BATCH_PRODUCTS // (candidates.panels.size + 1), _MIN_BATCH_SIZE),
        _MAX_BATCH_SIZE,
        _BATCH_DENSE_SCORES // max(1, n_dense * candidates.size),
    )
    run_all(rank_batch, split_range(n_queries if n else 0, batch_size), n_threads)
    return top


def _flip_negatives(bits: Any) -> Any:
    """Turn a float32's bits into an integer that sorts as the float does, or back."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


_flip_negatives_inline = piece(_flip_negatives)
_EMPTY_KEY = int(_flip_negatives(np.float32(-np.inf).view(np.int32))) << 32
"""The key of a score of -∞ and a candidate of -1."""


@kernel
def _rank(
    tiles: Any,
    candidates: Any,
    offsets: Any,
    cursors: Any,
    ends: Any,
    excluded: Any,
    scratch: Any,
    heaps: Any,
) -> None:
    """Fill each query's heap. Its exclusions are `excluded[cursors[query] : ends[query]]`."""
    masked = float32(-np.inf)
    for first in range(0, candidates.size, _BLOCK):
        size = min(_BLOCK, candidates.size - first)
        for query in range(len(heaps)):
            if query % _TILE == 0:
                _score_block(tiles, query // _TILE, candidates.panels, first, size, scratch)
            row = query % _TILE * _BLOCK
            for column in range(size if len(offsets) else 0):
                scratch[unsigned(row + column)] += offsets[query, unsigned(first + column)]
            for column in range(size, _BLOCK):
                scratch[unsigned(row + column)] = masked
            cursor = cursors[query]
            while cursor < ends[query] and excluded[unsigned(cursor)] < first + size:
                scratch[unsigned(row + excluded[unsigned(cursor)] - first)] = masked
                cursor += 1
            cursors[query], threshold = cursor, _peek_min_score(heaps, query)
            for start in range(0, size, _PANEL):
                # Few scores pass the threshold, so one comparison tests a whole panel.
                mask = mask_above(load(scratch, row + start, _PANEL), threshold)
                while mask:
                    column, mask = start + trailing_zeros(mask), mask & (mask - 1)
                    score = scratch[unsigned(row + column)]
                    if score > threshold:
                        bits = _flip_negatives_inline(np.int64(np.float32(score).view(np.int32)))
                        _replace_min(heaps, query, bits << 32 | ~(first + column) & 0xFFFFFFFF)
                        threshold = _peek_min_score(heaps, query)


@piece
def _score_block(tiles: Any, tile: int, panels: Any, first: int, size: int, scratch: Any) -> None:
    """Leave a row of `_BLOCK` scores in `scratch` for each query of the tile."""
    n_dims, spill = panels.shape[1], _TILE * _BLOCK
    for start in range(0, size, _PANEL):
        sums = broadcast(0, _SUMS)
        tile_start, panel_start = tile * n_dims * _TILE, (first + start) * n_dims
        for dim in range(n_dims):
            panel = load(panels, panel_start + dim * _PANEL, _PANEL)
            sums += outer(tiles, tile_start + dim * _TILE, _TILE, panel)
        store(scratch, spill, sums)
        for row in range(_TILE):
            store(scratch, row * _BLOCK + start, load(scratch, spill + row * _PANEL, _PANEL))


@piece
def _peek_min_score(heaps: Any, query: int) -> Any:
    return np.int32(_flip_negatives_inline(heaps[unsigned(query), 0] >> 32)).view(np.float32)


@piece
def _replace_min(heaps: Any, query: int, key: int) -> None:
    """Replace the heap's root and sift down. A sentinel at the end spares a bounds test."""
    row, size, parent, child = unsigned(query), heaps.shape[1] - 1, 0, 1
    while child < size:
        child += heaps[row, unsigned(child + 1)] < heaps[row, unsigned(child)]
        if heaps[row, unsigned(child)] >= key:
            break
        heaps[row, unsigned(parent)] = heaps[row, unsigned(child)]
        parent, child = child, 2 * child + 1
    heaps[row, unsigned(parent)] = key
