"""Rows of numbers for some features: what workers send, and what adds up from it."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from fieldwise.kernels.compiling import kernel
from fieldwise.kernels.memory import as_readonly
from fieldwise.kernels.rows import unsigned


class Sparse(NamedTuple):
    features: np.ndarray
    """Ascending."""
    numbers: np.ndarray
    """2-D, with a row for each feature."""

    def cut(self, edges: np.ndarray) -> list["Sparse"]:
        """The shards: shard i holds the features from `edges[i]` up to `edges[i + 1]`."""
        bounds = np.searchsorted(self.features, edges)
        return [Sparse(self.features[a:b], self.numbers[a:b]) for a, b in pairwise(bounds)]


def summed(terms: Sequence[Sparse]) -> Sparse:
    if len(terms) == 1:
        return terms[0]
    features = np.sort(np.concatenate([term.features for term in terms]), kind="stable")
    features = features[np.diff(features, prepend=-1) != 0]
    numbers = np.zeros((len(features), terms[0].numbers.shape[1]), terms[0].numbers.dtype)
    for term in terms:
        _add_rows(as_readonly(term.features), as_readonly(term.numbers), features, numbers)
    return Sparse(features, numbers)


@kernel
def _add_rows(features: Any, numbers: Any, all_features: Any, sums: Any) -> None:
    place = 0
    for row in range(len(features)):
        while all_features[unsigned(place)] != features[row]:
            place += 1
        for column in range(numbers.shape[1]):
            sums[unsigned(place), column] += numbers[row, column]
