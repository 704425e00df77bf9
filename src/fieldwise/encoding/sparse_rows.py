"""Rows as libsvm and libffm files hold them: real values under a field and an index.

An entry's *key* is `field << INDEX_BITS | index`; libsvm entries are all in field 0.


Look the keys of libsvm and libffm entries up at a fraction of a hash table's cost.

Files mostly number their indices densely. A table addressed by the index itself then has no
collisions, and a slot need only hold the field to prove a match, so far more of it stays in the
cache. Keys that collide, or whose index lies past the table, take a slower way.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fieldwise.kernels.compiling import kernel, piece
from fieldwise.kernels.key_index import KeyIndex
from fieldwise.kernels.memory import as_readonly
from fieldwise.kernels.rows import Rows, concatenate_rows, unsigned
from fieldwise.kernels.vectors import prefetch

INDEX_BITS = 48
MAX_INDEX = 2**INDEX_BITS - 1


@dataclass(frozen=True, eq=False)
class SparseRows:
    chunks: list[Rows]
    """With int64 keys as features, in order within each row, and float64 values."""
    has_fields: bool

    @cached_property
    def offsets(self) -> np.ndarray:
        """Each chunk's first row, then the number of rows."""
        return np.cumsum([0, *(chunk.n_rows for chunk in self.chunks)])

    def __len__(self) -> int:
        return int(self.offsets[-1])

    @property
    def shape(self) -> tuple[int, None]:
        """The rows have no width: any index may come."""
        return len(self), None

    @property
    def has_values(self) -> bool:
        """Whether any value may be other than 1."""
        return any(chunk.values is not None for chunk in self.chunks)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for chunk in self.chunks for array in chunk if array is not None)

    def span(self, start: int, stop: int) -> Rows:
        """Some consecutive rows; a view if one chunk holds them."""
        first = min(int(np.searchsorted(self.offsets, start, "right")), len(self.chunks)) - 1
        last = max(int(np.searchsorted(self.offsets, stop, "left")), first + 1)
        pairs = zip(self.chunks[first:last], self.offsets[first:last], strict=True)
        parts = (
            slice_rows(chunk, max(0, start - at), min(chunk.n_rows, stop - at))
            for chunk, at in pairs
        )
        return concatenate_rows(parts, stop - start)

    def filter(self, kept: np.ndarray) -> "SparseRows":
        masks = np.split(kept, self.offsets[1:-1])
        pairs = zip(self.chunks, masks, strict=True)
        return replace(self, chunks=[chunk.take(np.flatnonzero(mask)) for chunk, mask in pairs])


def slice_rows(rows: Rows, start: int, stop: int) -> Rows:
    """A view of the rows from `start` up to `stop`."""
    entries = slice(rows.starts[start], rows.starts[stop])
    values = None if rows.values is None else rows.values[entries]
    starts = rows.starts[start : stop + 1] - entries.start
    return Rows(starts, rows.features[entries], values, rows.fields[entries])


def filter_entries(rows: Rows, kept: np.ndarray) -> Rows:
    starts = np.concatenate([[0], np.cumsum(kept)])[rows.starts]
    values = None if rows.values is None else rows.values[kept]
    fields = rows.fields[kept] if len(rows.fields) else rows.fields
    return Rows(starts, rows.features[kept], values, fields)


_MOST_SLOTS_PER_KEY = 32
_MOST_MARKS = 1 << 24
_SAMPLE = 1 << 16
_LOOK_AHEAD = 64


class KeyFinder:
    """Finds positions in some distinct keys. A slot is `tag << bits | position`."""

    def __init__(self, keys: np.ndarray) -> None:
        last = min(int((keys & MAX_INDEX).max(initial=0)), _MOST_SLOTS_PER_KEY * len(keys))
        self._slots = np.zeros(1 << max(last, 2 * len(keys)).bit_length(), np.uint32)
        self._stride, self._bits = _field_stride(keys), len(keys).bit_length()
        is_displaced = np.empty(len(keys), bool)
        _place(self._slots, self._stride, self._bits, as_readonly(keys), is_displaced)
        self._displaced = np.append(np.flatnonzero(is_displaced), -1)
        self._index = KeyIndex(keys[is_displaced])

    def find(self, keys: np.ndarray) -> np.ndarray:
        """The int32 position of each key, or -1."""
        found = np.empty(len(keys), np.int32)
        _find(self._slots, self._stride, self._bits, as_readonly(keys), found)
        if self._index.n_keys:
            missed = np.flatnonzero(found < 0)
            found[missed] = self._displaced[self._index.find(keys[missed])]
        return found


def find_distinct_keys(batches: Iterable[np.ndarray], n_entries: int) -> np.ndarray:
    """In ascending order. Marks on the keys already seen thin them out before the sort."""
    marks = np.zeros(min(2 << n_entries.bit_length(), _MOST_MARKS), np.uint16)
    found, n_waiting, stride = [np.zeros(0, np.int64)], 0, None
    for keys in filter(len, batches):
        stride = _field_stride(keys[:_SAMPLE]) if stride is None else stride
        kept = np.empty(len(keys), np.int64)
        found.append(kept[: _drop_marked(marks, stride, as_readonly(keys), kept)].copy())
        n_waiting += len(found[-1])
        if n_waiting > len(marks) // 4 + len(found[0]):
            found, n_waiting = [merge_keys(found)], 0
    return merge_keys(found)


def merge_keys(parts: list[np.ndarray]) -> np.ndarray:
    """`np.unique`, which is far slower."""
    keys = np.concatenate(parts)
    keys.sort()
    return keys[np.append(True, keys[1:] != keys[:-1])[: len(keys)]]


def _field_stride(keys: np.ndarray) -> int:
    """Fields start far apart in a table if the file numbers the indices of each from 0."""
    is_shared = len(merge_keys([keys & MAX_INDEX])) < 0.9 * len(merge_keys([keys]))
    return 0x9E3779B1 if is_shared else 0


@piece
def _slot(table: Any, stride: int, key: int) -> Any:
    return (key + (key >> INDEX_BITS) * stride) & (len(table) - 1)


@piece
def _tag(table: Any, key: int) -> Any:
    """What tells the key from all others in its slot, from 1; or -1, which no slot holds."""
    return (key >> INDEX_BITS) + 1 if key & MAX_INDEX < len(table) else -1


@piece
def _prefetch_later(table: Any, stride: int, keys: Any, entry: int) -> None:
    prefetch(table, _slot(table, stride, keys[unsigned(min(entry + _LOOK_AHEAD, len(keys) - 1))]))


@kernel
def _place(slots: Any, stride: int, bits: int, keys: Any, is_displaced: Any) -> None:
    for position in range(len(keys)):
        slot, tag = _slot(slots, stride, keys[position]), _tag(slots, keys[position])
        is_displaced[position] = slots[slot] != 0 or not 0 < tag < 1 << (32 - bits)
        if not is_displaced[position]:
            slots[slot] = tag << bits | position


@kernel
def _find(slots: Any, stride: int, bits: int, keys: Any, found: Any) -> None:
    for entry in range(len(keys)):
        _prefetch_later(slots, stride, keys, entry)
        key = keys[entry]
        held = np.int64(slots[unsigned(_slot(slots, stride, key))])
        found[entry] = held & ((1 << bits) - 1) if held >> bits == _tag(slots, key) else -1


@kernel
def _drop_marked(marks: Any, stride: int, keys: Any, kept: Any) -> int:
    n_kept = 0
    for entry in range(len(keys)):
        _prefetch_later(marks, stride, keys, entry)
        key = keys[entry]
        slot, tag = unsigned(_slot(marks, stride, key)), _tag(marks, key)
        if marks[slot] != tag:
            marks[slot], kept[unsigned(n_kept)] = max(tag, 0), key
            n_kept += 1
    return n_kept
