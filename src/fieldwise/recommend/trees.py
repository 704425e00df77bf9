"""Factorize a model's trees between queries and candidates.

A tree that reads both sides has two splits on one of them, and a *lone split* on the other. With b
for the lone split's bit,

    tree = (its leaf at b = 0) + b · (its leaf at b = 1 − its leaf at b = 0)

and both brackets depend on the two other splits alone. The first is a bias of their side, and the
second term is one coordinate of a dot product. Trees with the same lone split share a coordinate.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from fieldwise.kernels.rows import Rows
from fieldwise.model.trees import N_LEAVES, Trees, compute_inputs, iter_input_blocks


def select_bias_trees(trees: Trees, has_column: np.ndarray) -> Trees:
    """What the trees add within the side that has the column encoders in the mask `has_column`."""
    is_own = has_column[trees.columns]
    selected = np.flatnonzero(is_own.sum(axis=1) >= 2)
    return trees.take(selected, _fix_splits(trees.leaves[selected], ~is_own[selected], 0))


def _fix_splits(leaves: np.ndarray, is_fixed: np.ndarray, bit: int) -> np.ndarray:
    """The leaves of trees whose splits in the mask `is_fixed` (trees, 3) always give `bit`."""
    masks = np.packbits(is_fixed, axis=1, bitorder="little").astype(np.intp)
    numbers = (np.arange(N_LEAVES) & ~masks) | (masks * bit)
    return np.take_along_axis(leaves, numbers[:, :, None], axis=1)


class _Coordinates(NamedTuple):
    """The coordinates whose lone splits are on one side."""

    columns: np.ndarray
    thresholds: np.ndarray
    differences: list[Trees]
    """For each output, what a set bit adds. These trees read the other side."""
    tree_coordinates: np.ndarray

    @classmethod
    def build(cls, trees: Trees, has_column: np.ndarray) -> Self:
        is_own = has_column[trees.columns]
        selected = np.flatnonzero(is_own.sum(axis=1) == 1)
        shared, is_lone = trees.take(selected, trees.leaves[selected]), is_own[selected]
        splits = np.column_stack([shared.columns[is_lone], shared.thresholds[is_lone]])
        splits, tree_coordinates = np.unique(splits, axis=0, return_inverse=True)
        steps = _fix_splits(shared.leaves, is_lone, 1) - _fix_splits(shared.leaves, is_lone, 0)
        by_output = np.split(steps, steps.shape[2], axis=2)
        differences = [replace(shared, leaves=leaves.copy()) for leaves in by_output]
        return cls(splits[:, 0].astype(np.intp), splits[:, 1], differences, tree_coordinates)

    def compute_bits(self, inputs: np.ndarray) -> np.ndarray:
        """float32 (coordinates, rows), for the side of the lone splits."""
        return (inputs[self.columns] > self.thresholds[:, None]).astype(np.float32)

    def sum_differences(self, inputs: np.ndarray, output: int) -> np.ndarray:
        """float32 (coordinates, rows), for the other side."""
        sums = np.zeros((len(self.columns), inputs.shape[1]), np.float32)
        self.differences[output].add_by_group(sums, inputs, self.tree_coordinates)
        return sums


@dataclass(frozen=True, eq=False)
class SharedTrees:
    """What the trees add to a query and a candidate, beyond `select_bias_trees` of each.

    Candidates are embedded anew for each batch of queries, a block at a time: all their vectors
    would take kilobytes for each candidate and output.
    """

    of_queries: _Coordinates
    of_candidates: _Coordinates
    query_inputs: np.ndarray
    candidate_blocks: list[tuple[slice, np.ndarray]]

    @classmethod
    def build(
        cls,
        trees: Trees,
        offsets: np.ndarray,
        is_query: np.ndarray,
        queries: Rows,
        candidates: Rows,
    ) -> Self | None:
        """`is_query` is a mask over the column encoders. None if no tree reads both sides."""
        of_queries = _Coordinates.build(trees, is_query)
        of_candidates = _Coordinates.build(trees, ~is_query)
        if len(of_queries.columns) + len(of_candidates.columns) == 0:
            return None
        query_inputs = compute_inputs(queries, offsets, trees.positions)
        candidate_blocks = list(iter_input_blocks(candidates, offsets, trees.positions))
        return cls(of_queries, of_candidates, query_inputs, candidate_blocks)

    def add_to(self, scores: np.ndarray, batch: slice, output: int) -> None:
        """Add to `scores`, which is (queries of the batch, candidates)."""
        query_inputs = np.ascontiguousarray(self.query_inputs[:, batch])
        bits = self.of_queries.compute_bits(query_inputs).T
        differences = self.of_candidates.sum_differences(query_inputs, output).T
        for block, inputs in self.candidate_blocks:
            scores[:, block] += bits @ self.of_queries.sum_differences(inputs, output)
            scores[:, block] += differences @ self.of_candidates.compute_bits(inputs)
