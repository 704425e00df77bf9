"""Look the keys of libsvm and libffm entries up at a third of a hash table's cost.

Files mostly number their indices densely. A table addressed by the index itself then has no
collisions, and so no mispredicted branches; only keys that do collide go on to a hash table.
"""

from typing import Any

import numpy as np

from fieldwise.encoding.sparse_rows import INDEX_BITS
from fieldwise.kernels.compiling import kernel, piece
from fieldwise.kernels.key_index import KeyIndex, frozen, number_of
from fieldwise.kernels.rows import unsigned

_MOST_RECENT = 1 << 21


class KeyFinder:
    """Finds positions in some distinct keys."""

    def __init__(self, keys: np.ndarray) -> None:
        self._keys = frozen(np.append(keys, -1))  # where free slots point
        self._positions = np.full(2 << len(keys).bit_length(), len(keys), np.int32)
        is_displaced = np.empty(len(keys), bool)
        _place(self._keys, self._positions, is_displaced)
        self._displaced = np.append(np.flatnonzero(is_displaced), -1)
        self._slots = KeyIndex(keys[is_displaced]).slots

    def find(self, keys: np.ndarray) -> np.ndarray:
        """The int32 position of each key, or -1."""
        found = np.empty(len(keys), np.int32)
        _find(self._keys, self._positions, self._slots, self._displaced, frozen(keys), found)
        return found


class RecentKeys:
    """Thins a stream of keys out, down to little more than the distinct ones."""

    def __init__(self, n_entries: int) -> None:
        self._recent = np.full(min(2 << n_entries.bit_length(), _MOST_RECENT), -1, np.int64)

    def without_repeats(self, keys: np.ndarray) -> np.ndarray:
        kept = np.empty(len(keys), np.int64)
        return kept[: _drop_recent(self._recent, frozen(keys), kept)]


@piece
def _slot(table: Any, key: int) -> Any:
    """Fields start far apart, for files that number the indices of each from 0."""
    return unsigned((key + (key >> INDEX_BITS) * 0x9E3779B1) & (len(table) - 1))


@kernel
def _place(keys: Any, positions: Any, is_displaced: Any) -> None:
    for position in range(len(is_displaced)):
        slot = _slot(positions, keys[position])
        is_displaced[position] = positions[slot] != len(is_displaced)
        if not is_displaced[position]:
            positions[slot] = position


@kernel
def _find(known: Any, positions: Any, slots: Any, displaced: Any, keys: Any, found: Any) -> None:
    for entry in range(len(keys)):
        key = keys[entry]
        position = np.int64(positions[_slot(positions, key)])
        if known[unsigned(position)] != key or key < 0:
            position = displaced[number_of(slots, key)]
        found[entry] = position


@kernel
def _drop_recent(recent: Any, keys: Any, kept: Any) -> int:
    n_kept = 0
    for entry in range(len(keys)):
        slot = _slot(recent, keys[entry])
        if recent[slot] != keys[entry]:
            recent[slot] = kept[unsigned(n_kept)] = keys[entry]
            n_kept += 1
    return n_kept
