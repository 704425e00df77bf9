"""A hash table from 64-bit keys to dense indices, for vocabularies and for pairs of features.

It uses open addressing with linear probing. `slots` has a power of two of (key, index + 1) rows,
and (0, 0) is a free slot.
"""

from typing import Any

import numpy as np

from fieldwise.kernels.compiling import kernel, piece
from fieldwise.kernels.memory import as_readonly, require_memory
from fieldwise.kernels.rows import unsigned
from fieldwise.kernels.vectors import prefetch

_PREFETCH_DISTANCE = 16
_BATCH_SIZE = 1 << 16
"""Keys that are inserted between two checks of the load factor."""


class KeyIndex:
    """Gives keys the indices 0, 1, 2, ... in the order of their first insertion."""

    def __init__(self, keys: np.ndarray | None = None) -> None:
        self.slots = np.zeros((2, 2), np.int64)
        self.n_keys = 0
        if keys is not None and len(keys):
            self._reserve(len(keys))
            self.insert(keys)

    def insert(self, keys: np.ndarray) -> np.ndarray:
        """The int32 index of each key; new keys get the next indices."""
        indices = np.empty(len(keys), np.int32)
        for start in range(0, len(keys), _BATCH_SIZE):
            batch = slice(start, start + _BATCH_SIZE)
            self._reserve(self.n_keys + len(indices[batch]))
            self.n_keys = _insert(self.slots, self.n_keys, as_readonly(keys[batch]), indices[batch])
        return indices

    def find(self, keys: np.ndarray) -> np.ndarray:
        """The int32 index of each key, or -1."""
        indices = np.empty(len(keys), np.int32)
        _find(self.slots, as_readonly(keys), indices)
        return indices

    def keys(self) -> np.ndarray:
        """All keys, in the order of their indices."""
        used = self.slots[self.slots[:, 1] > 0]
        keys = np.empty(self.n_keys, np.int64)
        keys[used[:, 1] - 1] = used[:, 0]
        return keys

    def _reserve(self, n_keys: int) -> None:
        """Grow, if `n_keys` would take the load factor above 2/3."""
        if 3 * n_keys > 2 * len(self.slots):
            capacity = 1 << (3 * n_keys // 2).bit_length()
            remedy = "Raise min_frequency, or choose a model without pair weights."
            require_memory(40 * capacity, f"An index of {n_keys:,} ids or pairs", remedy)
            old_slots, self.slots = self.slots, np.zeros((capacity, 2), np.int64)
            _rehash(old_slots, self.slots)


@piece
def mix64(key: Any) -> Any:
    """A one-to-one hash of 64 bits: the finaliser of SplitMix64. Saved models depend on it."""
    bits = np.uint64(key)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@piece
def _home_slot(slots: np.ndarray, key: int) -> Any:
    """The slot where probing for `key` starts."""
    return np.int64(mix64(key)) & (len(slots) - 1)


@piece
def _probe(slots: np.ndarray, key: int) -> Any:
    """The slot that holds `key`, or the free one where it belongs."""
    slot = _home_slot(slots, key)
    while slots[unsigned(slot), 0] != key and slots[unsigned(slot), 1] != 0:
        slot = (slot + 1) & (len(slots) - 1)
    return unsigned(slot)


@piece
def prefetch_key(slots: np.ndarray, key: int) -> None:
    prefetch(slots, 2 * _home_slot(slots, key))


@piece
def find_key(slots: np.ndarray, key: int) -> int:
    """The index of `key`, or -1."""
    return slots[_probe(slots, key), 1] - 1


@kernel
def _find(slots: np.ndarray, keys: np.ndarray, indices: np.ndarray) -> None:
    for i in range(len(keys)):
        prefetch_key(slots, keys[min(i + _PREFETCH_DISTANCE, len(keys) - 1)])
        indices[i] = find_key(slots, keys[i])


@kernel
def _insert(slots: np.ndarray, n_keys: int, keys: np.ndarray, indices: np.ndarray) -> int:
    for i in range(len(keys)):
        prefetch_key(slots, keys[min(i + _PREFETCH_DISTANCE, len(keys) - 1)])
        slot = _probe(slots, keys[i])
        if slots[slot, 1] == 0:
            n_keys += 1
            slots[slot, 0] = keys[i]
            slots[slot, 1] = n_keys
        indices[i] = slots[slot, 1] - 1
    return n_keys


@kernel
def _rehash(old_slots: np.ndarray, slots: np.ndarray) -> None:
    for i in range(len(old_slots)):
        if old_slots[i, 1] != 0:
            slot = _probe(slots, old_slots[i, 0])
            slots[slot, 0] = old_slots[i, 0]
            slots[slot, 1] = old_slots[i, 1]
