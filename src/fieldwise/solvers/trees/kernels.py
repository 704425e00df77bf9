"""Newton boosting of oblivious trees, on histograms.

`codes` is uint8 (rows, inputs): the number of each input's thresholds that a row lies above. A
split (input, bin) is true for the rows whose code is above that bin.

Finding splits costs rows × inputs, so it reads a sample of the inputs, which also regularises. It
weighs all outputs by one hessian, their mean; a leaf's values use each output's own.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import float32

from fieldwise.kernels.compiling import kernel, piece, specialised
from fieldwise.kernels.elementary import exp
from fieldwise.kernels.memory import aligned_zeros
from fieldwise.kernels.rows import unsigned
from fieldwise.kernels.vectors import broadcast, load, padded_width, store, sum_lanes
from fieldwise.model.losses import LOGISTIC, SQUARED
from fieldwise.model.trees import DEPTH, N_LEAVES

N_BINS = 128


class Ensemble(NamedTuple):
    """The rows and scores of trees in training. Arrays by output have that axis first."""

    codes: np.ndarray
    codes_by_input: np.ndarray
    """The transpose of `codes`."""
    n_bins: np.ndarray
    """By input."""
    targets: np.ndarray
    sample_weight: np.ndarray
    """float32, for the leading rows. The others are only scored."""
    scores: np.ndarray
    gradients: np.ndarray
    """Of the log likelihood."""
    hessians: np.ndarray
    row_leaves: np.ndarray
    """uint8"""


@kernel
def compute_derivatives(ensemble: Any, loss: int) -> None:
    targets, weights, scores = ensemble.targets, ensemble.sample_weight, ensemble.scores
    gradients, hessians, one = ensemble.gradients, ensemble.hessians, float32(1)
    if loss == SQUARED:
        for row in range(len(weights)):
            gradients[0, row] = weights[row] * (targets[row] - scores[0, row])
            hessians[0, row] = weights[row]
        return
    for output in range(len(scores)):
        for row in range(len(weights)):
            hessians[output, row] = exp(min(max(scores[output, row], float32(-30)), float32(30)))
    normalisers = gradients[-1]  # overwritten last
    for row in range(len(weights)):
        normalisers[row] = one if loss == LOGISTIC else float32(0)
    for output in range(len(scores)):
        for row in range(len(weights)):
            normalisers[row] += hessians[output, row]
    for output in range(len(scores)):
        label = one if loss == LOGISTIC else float32(output)
        for row in range(len(weights)):
            probability = hessians[output, row] / normalisers[row]
            gradients[output, row] = weights[row] * (float32(targets[row] == label) - probability)
            hessians[output, row] = weights[row] * probability * (one - probability)


class SplitScratch(NamedTuple):
    """Working memory for finding splits. A *vector* holds the hessian, then the gradients."""

    vectors: np.ndarray
    """(training rows, width)"""
    rows: np.ndarray
    histograms: np.ndarray
    """(sampled inputs, leaves / 2, bins, width), cumulated over the bins."""
    gains: np.ndarray

    @classmethod
    def create(cls, n_rows: int, n_inputs: int, n_outputs: int) -> SplitScratch:
        width = 2 if n_outputs == 1 else padded_width(1 + n_outputs)
        return cls(
            aligned_zeros((n_rows, width)),
            np.zeros(n_rows + 1, np.int32),
            aligned_zeros((n_inputs, N_LEAVES // 2, N_BINS, width)),
            np.zeros(N_BINS, np.float32),
        )


@specialised
def build_split_kernel(width: int) -> Callable[..., None]:
    """Build the kernel that chooses a tree's `splits`, (depth, 2), greedily among `inputs`."""

    @piece
    def fill_histograms(
        ensemble: Any, inputs: Any, scratch: Any, n_rows: int, first_leaf: int, stop_leaf: int
    ) -> None:
        """Sum the first `n_rows` of `scratch.rows`, whose leaves are in the given range."""
        histograms = scratch.histograms
        for slot in range(len(inputs)):
            for leaf in range(first_leaf, stop_leaf):
                for bin_ in range(ensemble.n_bins[inputs[slot]]):
                    store(histograms[slot, leaf], bin_ * width, broadcast(0, width))
        for index in range(n_rows):
            row = np.int64(scratch.rows[index])
            vector, codes = load(scratch.vectors, row * width, width), ensemble.codes[unsigned(row)]
            cell = np.int64(ensemble.row_leaves[unsigned(row)]) * N_BINS
            for slot in range(len(inputs)):
                at = (cell + codes[unsigned(inputs[slot])]) * width
                store(histograms, at, load(histograms, at, width) + vector)
                cell += N_LEAVES // 2 * N_BINS
        for slot in range(len(inputs)):
            for leaf in range(first_leaf, stop_leaf):
                histogram, total = histograms[slot, leaf], broadcast(0, width)
                for bin_ in range(ensemble.n_bins[inputs[slot]]):
                    total += load(histogram, bin_ * width, width)
                    store(histogram, bin_ * width, total)

    @piece
    def split_histograms(ensemble: Any, inputs: Any, scratch: Any, splits: Any, level: int) -> None:
        """Sum the rows on the smaller side of a split. The other side is the rest of each leaf."""
        leaves, n_parents = ensemble.row_leaves[: len(scratch.vectors)], 1 << level
        codes, limit = ensemble.codes_by_input[splits[level, 0]], np.uint8(splits[level, 1])
        n_above = n_rows = 0
        for row in range(len(leaves)):
            n_above += codes[row] > limit
        is_above_smaller = 2 * n_above < len(leaves)
        for row in range(len(leaves)):
            is_summed = (codes[row] > limit) == is_above_smaller
            leaves[row] |= np.uint8(n_parents * is_summed)
            scratch.rows[unsigned(n_rows)] = row
            n_rows += is_summed
        fill_histograms(ensemble, inputs, scratch, n_rows, n_parents, 2 * n_parents)
        for slot in range(len(inputs)):
            for leaf in range(n_parents):
                parent = scratch.histograms[slot, leaf]
                child = scratch.histograms[slot, n_parents + leaf]
                for at in range(0, ensemble.n_bins[inputs[slot]] * width, width):
                    store(parent, at, load(parent, at, width) - load(child, at, width))

    @piece
    def score_leaf(sums: Any, hessian: Any, l2: Any) -> Any:
        return (sum_lanes(sums * sums) - hessian * hessian) / (abs(hessian) + l2)

    @piece
    def add_gains(histogram: Any, n_bins: int, l2: Any, gains: Any) -> None:
        total = load(histogram, (n_bins - 1) * width, width)
        total_hessian = histogram[n_bins - 1, 0]
        for bin_ in range(n_bins - 1):
            below, hessian = load(histogram, bin_ * width, width), histogram[bin_, 0]
            gain_above = score_leaf(total - below, total_hessian - hessian, l2)
            gains[bin_] += score_leaf(below, hessian, l2) + gain_above

    def find_splits(ensemble: Any, inputs: Any, l2: float, scratch: Any, splits: Any) -> None:
        vectors, gains, n_outputs = scratch.vectors, scratch.gains, len(ensemble.scores)
        for row in range(len(vectors)):
            vectors[row, 0] = ensemble.row_leaves[row] = 0
            scratch.rows[row] = row
        for output in range(n_outputs):
            for row in range(len(vectors)):
                vectors[row, 0] += ensemble.hessians[output, row] / float32(n_outputs)
                vectors[row, 1 + output] = ensemble.gradients[output, row]
        fill_histograms(ensemble, inputs, scratch, len(vectors), 0, 1)
        for level in range(DEPTH):
            best_gain, splits[level, 0], splits[level, 1] = -np.inf, inputs[0], 0
            for slot in range(len(inputs)):
                n_bins = ensemble.n_bins[inputs[slot]]
                gains[:n_bins] = 0
                for leaf in range(1 << level):
                    add_gains(scratch.histograms[slot, leaf], n_bins, float32(l2), gains)
                for bin_ in range(n_bins - 1):
                    if gains[bin_] > best_gain:
                        best_gain = gains[bin_]
                        splits[level, 0], splits[level, 1] = inputs[slot], bin_
            if level + 1 < DEPTH:
                split_histograms(ensemble, inputs, scratch, splits, level)

    return find_splits


@kernel
def add_tree(ensemble: Any, splits: Any, learning_rate: float, l2: float, leaves: Any) -> None:
    """Write the Newton step of each of `leaves`, (leaves, outputs), and add it to the scores."""
    row_leaves, zero = ensemble.row_leaves, float32(0)
    row_leaves[:] = 0
    for level in range(DEPTH):
        codes, limit = ensemble.codes_by_input[splits[level, 0]], np.uint8(splits[level, 1])
        for row in range(len(row_leaves)):
            row_leaves[row] |= np.uint8(1 << level) if codes[row] > limit else np.uint8(0)
    for output in range(len(ensemble.scores)):
        gradients, hessians = ensemble.gradients[output], ensemble.hessians[output]
        scores = ensemble.scores[output]
        # A masked pass for each leaf vectorises, and so beats one pass that indexes by leaf.
        for leaf in range(N_LEAVES):
            gradient = hessian = zero
            for row in range(len(ensemble.sample_weight)):
                is_inside = float32(row_leaves[row] == np.uint8(leaf))
                gradient += is_inside * gradients[row]
                hessian += is_inside * hessians[row]
            step = leaves[leaf, output] = float32(learning_rate * gradient / (hessian + l2))
            for row in range(len(row_leaves)):
                scores[row] += step if row_leaves[row] == np.uint8(leaf) else zero
