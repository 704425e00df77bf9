"""Deal rows into slices: what one worker trains on in one round."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fieldwise.kernels.compiling import kernel
from fieldwise.kernels.key_index import KeyIndex, mix64
from fieldwise.kernels.memory import as_readonly
from fieldwise.kernels.rows import count_features, unsigned
from fieldwise.training.examples import Examples, concatenate_examples


class Hand(NamedTuple):
    """Some rows on their way to one slice."""

    examples: Examples
    lots: np.ndarray


def in_lot_order(hands: list[Hand]) -> Examples:
    """The same rows in the same order, however the hands arrived."""
    lots = np.concatenate([hand.lots for hand in hands])
    return concatenate_examples([hand.examples for hand in hands]).take(np.argsort(lots))


def contents_of(examples: Examples) -> np.ndarray:
    """A 64-bit hash of each row."""
    rows = examples.rows
    # In float32, since the last bits follow the order in which their means were summed.
    pairs = np.column_stack([examples.targets, examples.sample_weight]).astype(np.float32)
    contents = pairs.view(np.int64).ravel()
    _mix_in(rows.starts, rows.features, contents)
    if rows.values is not None:
        _mix_in(rows.starts, rows.values.view(np.int32), contents)
    return contents


@kernel
def _mix_in(starts: Any, entries: Any, contents: Any) -> None:
    for row in range(len(contents)):
        content = mix64(contents[row])
        for entry in range(starts[row], starts[row + 1]):
            content = mix64(content ^ unsigned(entries[unsigned(entry)]))
        contents[row] = content


class Dealer:
    """Draws a lot for each row of one partition, from its content and not from its position.

    A partition that is read again may come in another order, and must be dealt as before. Equal
    rows are told apart by how many of them came earlier.
    """

    def __init__(self, seed: int, partition: int) -> None:
        self._salt = seed << 32 | partition
        self._index, self._counts = KeyIndex(), np.zeros(0, np.int64)

    def lots(self, contents: np.ndarray) -> np.ndarray:
        """A number from 0 to below 1 for each row, whose int64 hashes are `contents`."""
        numbers = self._index.insert(contents)
        if self._index.n_keys > len(self._counts):
            self._counts = np.pad(self._counts, (0, 2 * self._index.n_keys - len(self._counts)))
        lots = contents.astype(np.uint64)
        _draw(numbers, self._counts, self._salt, lots)
        return (lots >> 11) * 2.0**-53


@kernel
def _draw(numbers: Any, counts: Any, salt: int, lots: Any) -> None:
    for row in range(len(lots)):
        number = unsigned(numbers[row])
        counts[number] += 1
        lots[row] = mix64(lots[row] ^ mix64(mix64(salt) + unsigned(counts[number])))


@dataclass(frozen=True)
class Slice:
    """Examples whose features are renumbered from 0, so that a worker holds only those."""

    features: np.ndarray
    """The model's number of each, ascending."""
    examples: Examples

    @classmethod
    def of(cls, examples: Examples) -> "Slice":
        index = KeyIndex()
        numbers = index.insert(examples.rows.features.astype(np.int64))
        order = np.argsort(keys := index.keys())
        ranks = np.empty(len(order), np.int32)
        ranks[order] = np.arange(len(order))
        rows = examples.rows._replace(features=ranks[numbers])
        return cls(keys[order].astype(np.int32), replace(examples, rows=rows))

    def counts(self) -> np.ndarray:
        counts = np.zeros(len(self.features), np.int64)
        count_features(as_readonly(self.examples.rows.features), counts)
        return counts
