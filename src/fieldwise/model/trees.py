"""Oblivious trees of depth 3: crosses over ranges of up to three columns of a table.

Each column encoder gives the trees one *input*: Σ positionᵢ·xᵢ over its features. All nodes on one
level of an oblivious tree make the same split, so a tree is three comparisons and eight leaves:

    leaf = Σⱼ 2ʲ·(input[columns[j]] > thresholds[j])

Every scorer sums an input in float64, where a product of two float32 numbers is exact, so that all
of them take the same side of a threshold.
"""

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
    """The trees of a model. In its methods, `offsets` has each column encoder's first feature."""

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
        arrays = tuple(map(as_readonly, (self.columns, self.thresholds, self.leaves)))
        n_outputs = scores.shape[1]
        for start, stop in split_range(rows.n_rows, _BLOCK_ROWS):
            inputs = compute_inputs(rows.slice(start, stop), offsets, self.positions)
            row_leaves = np.empty(stop - start, np.int32)
            if n_outputs <= _MAX_SELECTED_OUTPUTS:
                sums = np.zeros((n_outputs, stop - start), np.float32)
                _add_by_output(*arrays, inputs, row_leaves, sums)
                scores[start:stop] += sums.T
            else:
                sums = np.zeros((stop - start, n_outputs), np.float32)
                _add_by_row(*arrays, inputs, row_leaves, sums)
                scores[start:stop] += sums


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
def find_row_leaves(columns: Any, thresholds: Any, inputs: Any, row_leaves: Any) -> None:
    """Write each row's leaf of one tree."""
    first, second, third = inputs[columns[0]], inputs[columns[1]], inputs[columns[2]]
    limits = thresholds[0], thresholds[1], thresholds[2]
    for row in range(len(row_leaves)):
        row_leaves[row] = find_leaf(first[row], second[row], third[row], limits)


@kernel
def _add_by_output(
    columns: Any, thresholds: Any, leaves: Any, inputs: Any, row_leaves: Any, sums: Any
) -> None:
    """`sums` is (outputs, rows). Selecting among eight registers vectorises; indexing does not."""
    for tree in range(len(columns)):
        find_row_leaves(columns[tree], thresholds[tree], inputs, row_leaves)
        for output in range(len(sums)):
            table, totals = leaves[tree, :, output], sums[output]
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
