"""A hash table that numbers 64-bit keys, for vocabularies and for pairs of features.

`slots` has a power of two of (key, number + 1) rows, probed linearly; (0, 0) is a free slot.
"""

from typing import Any

import numpy as np

from fieldwise.kernels.compiling import kernel, piece
from fieldwise.kernels.memory import require_memory
from fieldwise.kernels.rows import unsigned
from fieldwise.kernels.vectors import prefetch

_LOOK_AHEAD = 16
_BATCH = 1 << 16


class KeyIndex:
    """Numbers keys from 0 in the order of their first insertion."""

    def __init__(self, keys: np.ndarray | None = None) -> None:
        self.slots = np.zeros((2, 2), np.int64)
        self.n_keys = 0
        if keys is not None and len(keys):
            self._reserve(len(keys))
            self.insert(keys)

    def insert(self, keys: np.ndarray) -> np.ndarray:
        """The int32 number of each key; new keys get the next numbers."""
        numbers = np.empty(len(keys), np.int32)
        for start in range(0, len(keys), _BATCH):
            batch = slice(start, start + _BATCH)
            self._reserve(self.n_keys + len(numbers[batch]))
            self.n_keys = _insert(self.slots, self.n_keys, frozen(keys[batch]), numbers[batch])
        return numbers

    def find(self, keys: np.ndarray) -> np.ndarray:
        """The int32 number of each key, or -1."""
        numbers = np.empty(len(keys), np.int32)
        _find(self.slots, frozen(keys), numbers)
        return numbers

    def keys(self) -> np.ndarray:
        """All keys, by number."""
        used = self.slots[self.slots[:, 1] > 0]
        keys = np.empty(self.n_keys, np.int64)
        keys[used[:, 1] - 1] = used[:, 0]
        return keys

    def _reserve(self, n_keys: int) -> None:
        if 3 * n_keys > 2 * len(self.slots):
            capacity = 1 << (3 * n_keys // 2).bit_length()
            remedy = "Raise min_frequency, or choose a model without pair weights."
            require_memory(40 * capacity, f"An index of {n_keys:,} ids or pairs", remedy)
            old, self.slots = self.slots, np.zeros((capacity, 2), np.int64)
            _rehash(old, self.slots)


def frozen(array: np.ndarray) -> np.ndarray:
    """A read-only view, as Arrow gives, so that each kernel compiles for one type only."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


@piece
def mixed(key: Any) -> Any:
    """Scramble 64 bits one to one: the finaliser of SplitMix64. Saved models depend on it."""
    bits = np.uint64(key)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@piece
def _home(slots: Any, key: int) -> Any:
    return np.int64(mixed(key)) & (len(slots) - 1)


@piece
def _slot(slots: Any, key: int) -> Any:
    """The slot that holds `key`, or the free one where it belongs."""
    slot = _home(slots, key)
    while slots[unsigned(slot), 0] != key and slots[unsigned(slot), 1] != 0:
        slot = (slot + 1) & (len(slots) - 1)
    return unsigned(slot)


@piece
def prefetch_key(slots: Any, key: int) -> None:
    prefetch(slots, 2 * _home(slots, key))


@piece
def number_of(slots: Any, key: int) -> int:
    """The number of `key`, or -1."""
    return slots[_slot(slots, key), 1] - 1


@kernel
def _find(slots: Any, keys: Any, numbers: Any) -> None:
    for at in range(len(keys)):
        prefetch_key(slots, keys[min(at + _LOOK_AHEAD, len(keys) - 1)])
        numbers[at] = number_of(slots, keys[at])


@kernel
def _insert(slots: Any, n_keys: int, keys: Any, numbers: Any) -> int:
    for at in range(len(keys)):
        prefetch_key(slots, keys[min(at + _LOOK_AHEAD, len(keys) - 1)])
        slot = _slot(slots, keys[at])
        if slots[slot, 1] == 0:
            n_keys += 1
            slots[slot, 0] = keys[at]
            slots[slot, 1] = n_keys
        numbers[at] = slots[slot, 1] - 1
    return n_keys


@kernel
def _rehash(old: Any, slots: Any) -> None:
    for at in range(len(old)):
        if old[at, 1] != 0:
            slot = _slot(slots, old[at, 0])
            slots[slot, 0] = old[at, 0]
            slots[slot, 1] = old[at, 1]
