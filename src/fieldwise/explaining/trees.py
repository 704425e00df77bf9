"""Attribute a model's trees to groups of features.

Each of a tree's three splits belongs to a group. If the groups of a coalition S keep a row's values
and the others take the background's, the splits within S keep their bits of the row's leaf, and
the other bits are drawn by the background's leaf counts. So value(S) depends on the row only
through its leaf, and so does any linear combination of such values. A Shapley value or an
interaction effect of a tree is thus another tree, with the same splits and other leaves.
"""

import numpy as np

from fieldwise.explaining.crosses import Weighting, iter_coalitions
from fieldwise.kernels.rows import Rows
from fieldwise.model.model import Background
from fieldwise.model.trees import N_LEAVES, Trees, iter_input_blocks


class TreeAttribution:
    """The trees that give each result of a `weighting`. Its arguments are `CrossAttribution`'s."""

    def __init__(
        self,
        trees: Trees,
        offsets: np.ndarray,
        background: Background,
        feature_groups: np.ndarray,
        weighting: Weighting,
        *,
        is_independent: bool,
    ) -> None:
        assert background.leaf_counts is not None
        # Normalize by each tree's own total: those that `partial_fit` grew have seen fewer rows.
        frequencies = background.leaf_counts.astype(np.float64)
        frequencies /= frequencies.sum(axis=1, keepdims=True)
        self.mean = np.einsum("tl,tlc->c", frequencies, trees.leaves)
        """(outputs,): what the trees add to the background's mean score."""

        split_groups = feature_groups[offsets[trees.columns]].tolist()
        tree_groups = [sorted(set(groups)) for groups in split_groups]
        # Trees whose splits rank alike by group have the same coalitions and coefficients.
        by_ranks: dict[tuple[int, ...], list[int]] = {}
        for tree, groups in enumerate(tree_groups):
            by_ranks.setdefault(tuple(map(groups.index, split_groups[tree])), []).append(tree)
        sources, results, leaves = [], [], []
        for ranks, alike in by_ranks.items():
            by_result = _combine_coalitions(
                trees.leaves[alike], frequencies[alike], ranks, weighting, is_independent
            )
            leaves.append(by_result.reshape(-1, *trees.leaves.shape[1:]))
            for tree in alike:
                tree_results = _list_results(weighting, tree_groups[tree])
                sources += [tree] * len(tree_results)
                results += tree_results
        self._trees = trees.take(np.array(sources, np.intp), np.concatenate(leaves))
        self._results, self._offsets = np.array(results, np.int64), offsets

    def add_to(self, out: np.ndarray, first_row: int, rows: Rows, scale: float) -> None:
        """Add the values of row r to `out[result * outputs + output, first_row + r]`."""
        out = out[:, first_row : first_row + rows.n_rows]
        for block, inputs in iter_input_blocks(rows, self._offsets, self._trees.positions):
            sums = np.zeros((len(out), inputs.shape[1]))
            self._trees.add_by_group(sums, inputs, self._results)
            out[:, block] += scale * sums


def _list_results(weighting: Weighting, groups: list[int]) -> list[int]:
    """The coalition of all groups adds to every result."""
    return [result for result, _ in weighting(groups, groups)]


def _combine_coalitions(
    leaves: np.ndarray,
    frequencies: np.ndarray,
    ranks: tuple[int, ...],
    weighting: Weighting,
    is_independent: bool,
) -> np.ndarray:
    """Return (trees, results, leaves, outputs), for trees whose splits' groups have `ranks`."""
    results = _list_results(weighting, sorted(set(ranks)))
    combined = np.zeros((len(leaves), len(results), *leaves.shape[1:]))
    coalitions = iter_coalitions(dict(enumerate(ranks)), weighting, is_independent)
    for _, draws, coefficients in coalitions:
        values = leaves
        for splits in draws:
            values = _marginalize(values, frequencies, splits)
        for result, coefficient in coefficients:
            combined[:, results.index(result)] += coefficient * values
    return combined


def _marginalize(
    leaves: np.ndarray, frequencies: np.ndarray, splits: tuple[int, ...]
) -> np.ndarray:
    """Average each leaf over background rows, from which it takes the bits of `splits`."""
    mask, numbers = sum(1 << split for split in splits), np.arange(N_LEAVES)
    mixed = (numbers[:, None] & ~mask) | (numbers & mask)  # (the row's leaf, the background's)
    return np.einsum("trbc,tb->trc", leaves[:, mixed], frequencies)
