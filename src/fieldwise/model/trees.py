"""Oblivious trees of depth 3: crosses over ranges of up to three columns of a table.

Each column encoder gives the trees one *input*: Σ positionᵢ·xᵢ over its features. All nodes on one
level of an oblivious tree make the same split, so a tree is three comparisons and eight leaves:

    leaf = Σⱼ 2ʲ·(input[columns[j]] > thresholds[j])

Every scorer sums an input in float64, where a product of two float32 numbers is exact, so that all
of them take the same side of a threshold.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fieldwise.kernels.compiling import kernel, piece
from fieldwise.kernels.memory import as_readonly
from fieldwise.kernels.rows import Rows, unsigned, value_at
from fieldwise.kernels.threads import split_range

DEPTH = 3
N_LEAVES = 2**DEPTH

_BLOCK_ROWS = 512
"""The inputs and sums of this many rows stay in the cache while all trees pass over them."""
_MAX_SELECTED_OUTPUTS = 8
"""With more outputs, vectorising over them beats vectorising over rows."""


@dataclass(frozen=True, eq=False)
class Trees:
    """The trees of a model, which has None rather than zero trees.

    In its methods, `offsets` has each column encoder's first feature.
    """

    positions: np.ndarray
    """float32 (features,): each feature's coefficient in the input of its column encoder."""
    columns: np.ndarray
    """int32 (trees, 3): the column encoder whose input each split reads. One may repeat."""
    thresholds: np.ndarray
    """float32 (trees, 3)"""
    leaves: np.ndarray
    """float32 (trees, 8, outputs)"""

    def add_to(self, scores: np.ndarray, rows: Rows, offsets: np.ndarray) -> None:
        """Add each row's leaves to `scores`, which is (rows, outputs)."""
        n_outputs, one_group = scores.shape[1], np.zeros(len(self.columns), np.int64)
        for block, inputs in iter_input_blocks(rows, offsets, self.positions):
            n_rows = inputs.shape[1]
            if n_outputs <= _MAX_SELECTED_OUTPUTS:
                sums = np.zeros((n_outputs, n_rows), np.float32)
                self.add_by_group(sums, inputs, one_group)
                scores[block] += sums.T
            else:
                sums = np.zeros((n_rows, n_outputs), np.float32)
                _add_by_row(*self.get_arrays(), inputs, np.empty(n_rows, np.int32), sums)
                scores[block] += sums

    def add_by_group(self, sums: np.ndarray, inputs: np.ndarray, groups: np.ndarray) -> None:
        """Add tree t's leaves to `sums[groups[t] * outputs + output, row]`."""
        row_leaves = np.empty(inputs.shape[1], np.int32)
        _add_by_group(*self.get_arrays(), groups, inputs, row_leaves, sums)

    def count_leaves(self, rows: Rows, offsets: np.ndarray) -> np.ndarray:
        """int64 (trees, 8): how many of `rows` fall into each leaf."""
        columns, thresholds, _ = self.get_arrays()
        counts = np.zeros((len(columns), N_LEAVES), np.int64)
        for _, inputs in iter_input_blocks(rows, offsets, self.positions):
            _count_leaves(columns, thresholds, inputs, np.empty(inputs.shape[1], np.int32), counts)
        return counts

    def take(self, indices: np.ndarray, leaves: np.ndarray) -> Trees:
        """The splits of the trees at `indices`, with new `leaves`."""
        leaves = leaves.astype(np.float32, order="C")
        return Trees(self.positions, self.columns[indices], self.thresholds[indices], leaves)

    def number_inputs(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the column encoders that some split reads, and `columns` as positions in them."""
        return np.unique(self.columns, return_inverse=True)

    def get_arrays(self) -> tuple[np.ndarray, ...]:
        """`columns`, `thresholds` and `leaves`, as kernels take them."""
        return tuple(map(as_readonly, (self.columns, self.thresholds, self.leaves)))


NO_TREES = Trees(
    np.zeros(0, np.float32),
    np.zeros((0, DEPTH), np.int32),
    np.zeros((0, DEPTH), np.float32),
    np.zeros((0, N_LEAVES, 0), np.float32),
)
"""A placeholder for code that needs arrays."""


def iter_input_blocks(
    rows: Rows, offsets: np.ndarray, positions: np.ndarray
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield each block of rows, and its `compute_inputs`."""
    for start, stop in split_range(rows.n_rows, _BLOCK_ROWS):
        yield slice(start, stop), compute_inputs(rows.slice(start, stop), offsets, positions)


def compute_inputs(rows: Rows, offsets: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """float64 (column encoders, rows): the trees' inputs."""
    inputs = np.zeros((len(offsets) - 1, rows.n_rows))
    _sum_inputs(rows.starts, rows.features, rows.values, offsets, as_readonly(positions), inputs)
    return inputs


@piece
def add_row_inputs(
    features: Any, values: Any, start: int, stop: int, offsets: Any, positions: Any, inputs: Any
) -> None:
    """Add a row's entries to its `inputs`. Features ascend, so one pass is enough."""
    column = 0
    for entry in range(start, stop):
        feature = features[unsigned(entry)]
        while feature >= offsets[unsigned(column + 1)]:
            column += 1
        position = np.float64(positions[unsigned(feature)])
        inputs[unsigned(column)] += position * np.float64(value_at(values, entry))


@kernel
def _sum_inputs(
    starts: Any, features: Any, values: Any, offsets: Any, positions: Any, inputs: Any
) -> None:
    for row in range(len(starts) - 1):
        start, stop = starts[row], starts[row + 1]
        add_row_inputs(features, values, start, stop, offsets, positions, inputs[:, row])


@piece
def find_leaf(first: float, second: float, third: float, thresholds: Any) -> Any:
    """A tree's leaf, given the input and the threshold of each of its splits."""
    return (first > thresholds[0]) + 2 * (second > thresholds[1]) + 4 * (third > thresholds[2])


@piece
def add_row_leaves(columns: Any, thresholds: Any, leaves: Any, inputs: Any, scores: Any) -> None:
    """Add the leaves of a single row, whose `inputs` are (column encoders,), to its `scores`."""
    first_score = np.float32(0)  # kept in a register, since most models have no other
    for tree in range(len(columns)):
        splits = columns[tree]
        first, second = inputs[unsigned(splits[0])], inputs[unsigned(splits[1])]
        leaf = unsigned(find_leaf(first, second, inputs[unsigned(splits[2])], thresholds[tree]))
        first_score += leaves[tree, leaf, 0]
        for output in range(1, len(scores)):
            scores[unsigned(output)] += leaves[tree, leaf, unsigned(output)]
    scores[0] += first_score


@piece
def find_row_leaves(columns: Any, thresholds: Any, inputs: Any, row_leaves: Any) -> None:
    """Write each row's leaf of one tree."""
    first, second, third = inputs[columns[0]], inputs[columns[1]], inputs[columns[2]]
    limits = thresholds[0], thresholds[1], thresholds[2]
    for row in range(len(row_leaves)):
        row_leaves[row] = find_leaf(first[row], second[row], third[row], limits)


@kernel
def _count_leaves(columns: Any, thresholds: Any, inputs: Any, row_leaves: Any, counts: Any) -> None:
    for tree in range(len(columns)):
        find_row_leaves(columns[tree], thresholds[tree], inputs, row_leaves)
        for row in range(len(row_leaves)):
            counts[tree, unsigned(row_leaves[row])] += 1


@kernel
def _add_by_group(
    columns: Any, thresholds: Any, leaves: Any, groups: Any, inputs: Any, row_leaves: Any, sums: Any
) -> None:
    """Selecting a leaf among eight registers vectorises over rows; indexing would not."""
    n_outputs = leaves.shape[2]
    for tree in range(len(columns)):
        find_row_leaves(columns[tree], thresholds[tree], inputs, row_leaves)
        for output in range(n_outputs):
            table, totals = leaves[tree, :, output], sums[groups[tree] * n_outputs + output]
            v0, v1, v2, v3 = table[0], table[1], table[2], table[3]
            v4, v5, v6, v7 = table[4], table[5], table[6], table[7]
            for row in range(len(row_leaves)):
                leaf = row_leaves[row]
                low = (v3 if leaf & 1 else v2) if leaf & 2 else (v1 if leaf & 1 else v0)
                high = (v7 if leaf & 1 else v6) if leaf & 2 else (v5 if leaf & 1 else v4)
                totals[row] += high if leaf & 4 else low


@kernel
def _add_by_row(
    columns: Any, thresholds: Any, leaves: Any, inputs: Any, row_leaves: Any, sums: Any
) -> None:
    """`sums` is (rows, outputs)."""
    for tree in range(len(columns)):
        find_row_leaves(columns[tree], thresholds[tree], inputs, row_leaves)
        for row in range(len(row_leaves)):
            leaf = unsigned(row_leaves[row])
            for output in range(sums.shape[1]):
                sums[row, output] += leaves[tree, leaf, output]
