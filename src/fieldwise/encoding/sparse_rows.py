"""Rows as libsvm and libffm files hold them, and fast look-ups of their keys.

An entry is a real value under the *key* `field << INDEX_BITS | index`. All libsvm entries are in
field 0.

Files mostly number their indices densely, so the look-ups use direct-mapped tables, which the
index itself addresses. Such a table has no collisions then, and a slot need only hold the field,
its *tag*, to prove a match. Far more of it stays in the CPU's cache than of a hash table. Keys that
do collide, or whose index lies past the table, take a slower path.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from fieldwise.kernels.compiling import kernel, piece
from fieldwise.kernels.key_index import KeyIndex
from fieldwise.kernels.memory import as_readonly
from fieldwise.kernels.rows import Rows, concatenate_rows, unsigned
from fieldwise.kernels.vectors import prefetch

INDEX_BITS = 48
MAX_INDEX = 2**INDEX_BITS - 1

_MAX_SLOTS_PER_KEY = 32
_MAX_FILTER_SLOTS = 1 << 24
_SAMPLE_KEYS = 1 << 16
_PREFETCH_DISTANCE = 64


@dataclass(frozen=True, eq=False)
class SparseRows:
    """Rows of keys and values that have not been encoded yet."""

    chunks: list[Rows]
    """With int64 keys as their features, sorted within each row, and float64 values."""
    has_fields: bool

    @cached_property
    def offsets(self) -> np.ndarray:
        """Each chunk's first row, then the number of rows."""
        return np.cumsum([0, *(chunk.n_rows for chunk in self.chunks)])

    def __len__(self) -> int:
        return int(self.offsets[-1])

    @property
    def shape(self) -> tuple[int, None]:
        """The rows have no width, since any index may occur."""
        return len(self), None

    @property
    def has_values(self) -> bool:
        """Whether any value may be other than 1."""
        return any(chunk.values is not None for chunk in self.chunks)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for chunk in self.chunks for array in chunk if array is not None)

    def span(self, start: int, stop: int) -> Rows:
        """The rows from `start` up to `stop`: a view, if one chunk holds them."""
        first = min(int(np.searchsorted(self.offsets, start, "right")), len(self.chunks)) - 1
        end = max(int(np.searchsorted(self.offsets, stop, "left")), first + 1)
        slices = (
            chunk.slice(max(0, start - offset), min(chunk.n_rows, stop - offset))
            for chunk, offset in zip(self.chunks[first:end], self.offsets[first:end], strict=True)
        )
        return concatenate_rows(slices, stop - start)

    def filter(self, mask: np.ndarray) -> Self:
        """Keep the rows that `mask` selects."""
        pairs = zip(self.chunks, np.split(mask, self.offsets[1:-1]), strict=True)
        return replace(self, chunks=[chunk.take(np.flatnonzero(keep)) for chunk, keep in pairs])


def filter_entries(rows: Rows, mask: np.ndarray) -> Rows:
    """Keep all rows, but only the entries that `mask` selects."""
    starts = np.concatenate([[0], np.cumsum(mask)])[rows.starts]
    values = None if rows.values is None else rows.values[mask]
    fields = rows.fields[mask] if len(rows.fields) else rows.fields
    return Rows(starts, rows.features[mask], values, fields)


class KeyFinder:
    """Maps each of some distinct keys to its position. A slot holds `tag << bits | position`."""

    def __init__(self, keys: np.ndarray) -> None:
        max_index = min(int((keys & MAX_INDEX).max(initial=0)), _MAX_SLOTS_PER_KEY * len(keys))
        self._slots = np.zeros(1 << max(max_index, 2 * len(keys)).bit_length(), np.uint32)
        self._stride, self._bits = _choose_field_stride(keys), len(keys).bit_length()
        is_overflow = np.empty(len(keys), bool)
        _fill_slots(self._slots, self._stride, self._bits, as_readonly(keys), is_overflow)
        # A hash table holds the keys that got no slot. Its -1 for "not found" picks the last -1.
        self._overflow = KeyIndex(keys[is_overflow])
        self._overflow_positions = np.append(np.flatnonzero(is_overflow), -1)

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Return the int32 position of each key, or -1."""
        positions = np.empty(len(keys), np.int32)
        _find_positions(self._slots, self._stride, self._bits, as_readonly(keys), positions)
        if self._overflow.n_keys:
            missed = np.flatnonzero(positions < 0)
            positions[missed] = self._overflow_positions[self._overflow.find(keys[missed])]
        return positions


def find_distinct_keys(batches: Iterable[np.ndarray], n_entries: int) -> np.ndarray:
    """Return the sorted distinct keys. A table of those seen drops most repeats before the sort."""
    seen = np.zeros(min(2 << n_entries.bit_length(), _MAX_FILTER_SLOTS), np.uint16)
    runs, n_unmerged, stride = [np.zeros(0, np.int64)], 0, None
    for keys in filter(len, batches):
        stride = _choose_field_stride(keys[:_SAMPLE_KEYS]) if stride is None else stride
        unseen = np.empty(len(keys), np.int64)
        n_unseen = _drop_seen(seen, stride, as_readonly(keys), unseen)
        runs.append(unseen[:n_unseen].copy())
        n_unmerged += n_unseen
        if n_unmerged > len(seen) // 4 + len(runs[0]):
            runs, n_unmerged = [merge_keys(runs)], 0
    return merge_keys(runs)


def merge_keys(arrays: list[np.ndarray]) -> np.ndarray:
    """Return the sorted union of some arrays of keys, far faster than `np.unique`."""
    keys = np.concatenate(arrays)
    keys.sort()
    return keys[np.append(True, keys[1:] != keys[:-1])[: len(keys)]]


def _choose_field_stride(keys: np.ndarray) -> int:
    """Space the fields apart in a table if they share indices, as when each counts from 0."""
    shares_indices = len(merge_keys([keys & MAX_INDEX])) < 0.9 * len(merge_keys([keys]))
    return 0x9E3779B1 if shares_indices else 0


@piece
def _slot(table: np.ndarray, stride: int, key: int) -> Any:
    return (key + (key >> INDEX_BITS) * stride) & (len(table) - 1)


@piece
def _tag(table: np.ndarray, key: int) -> Any:
    """The key's field plus 1; or -1, which no slot holds, if its index lies past the table."""
    return (key >> INDEX_BITS) + 1 if key & MAX_INDEX < len(table) else -1


@piece
def _prefetch_ahead(table: np.ndarray, stride: int, keys: np.ndarray, entry: int) -> None:
    later = unsigned(min(entry + _PREFETCH_DISTANCE, len(keys) - 1))
    prefetch(table, _slot(table, stride, keys[later]))


@kernel
def _fill_slots(
    slots: np.ndarray, stride: int, bits: int, keys: np.ndarray, is_overflow: np.ndarray
) -> None:
    for position in range(len(keys)):
        slot, tag = _slot(slots, stride, keys[position]), _tag(slots, keys[position])
        is_overflow[position] = slots[slot] != 0 or not 0 < tag < 1 << (32 - bits)
        if not is_overflow[position]:
            slots[slot] = tag << bits | position


@kernel
def _find_positions(
    slots: np.ndarray, stride: int, bits: int, keys: np.ndarray, positions: np.ndarray
) -> None:
    for entry in range(len(keys)):
        _prefetch_ahead(slots, stride, keys, entry)
        key = keys[entry]
        content = np.int64(slots[unsigned(_slot(slots, stride, key))])
        positions[entry] = (
            content & ((1 << bits) - 1) if content >> bits == _tag(slots, key) else -1
        )


@kernel
def _drop_seen(seen: np.ndarray, stride: int, keys: np.ndarray, unseen: np.ndarray) -> int:
    """Copy to `unseen` each key whose tag is not in its slot, put it there, and count them."""
    n_unseen = 0
    for entry in range(len(keys)):
        _prefetch_ahead(seen, stride, keys, entry)
        key = keys[entry]
        slot, tag = unsigned(_slot(seen, stride, key)), _tag(seen, key)
        if seen[slot] != tag:
            seen[slot], unseen[unsigned(n_unseen)] = max(tag, 0), key
            n_unseen += 1
    return n_unseen
