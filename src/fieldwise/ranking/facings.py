"""For each model, vectors of two halves whose dot product is their factors' interaction."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fieldwise.model.weights import Weights
from fieldwise.ranking.halves import Half

Facing = Callable[[Half, slice, Weights, int, bool], list[np.ndarray]]
"""(half, rows, weights, output, whether it is the queries) -> blocks of the rows' vectors."""


def _no_factors(half: Half, span: slice, weights: Weights, output: int, _: bool) -> list[Any]:
    return []


def _fm(half: Half, span: slice, weights: Weights, output: int, _: bool) -> list[Any]:
    return [half.summed(span, weights.factors[:, output])]


def _fwfm(half: Half, span: slice, weights: Weights, output: int, is_query: bool) -> list[Any]:
    """A candidate has a vector for each of its fields, and a query one to face each of those."""
    own = np.flatnonzero(half.is_own)
    sums = [half.summed(span, weights.factors[:, output], field) for field in own]
    if not is_query:
        return sums
    strengths: Any = weights.term.field_weights_in(weights.shared[output])
    return [sum(map(np.multiply, row[own], sums)) for row in strengths[~half.is_own]]


def _ffm(half: Half, span: slice, weights: Weights, output: int, is_query: bool) -> list[Any]:
    """A vector for each of the queries' fields with each of the candidates'."""
    own, others = np.flatnonzero(half.is_own), np.flatnonzero(~half.is_own)
    sums = [half.summed(span, weights.factors[:, output], field) for field in own]
    if is_query:
        return [one[:, other] for one in sums for other in others]
    return [one[:, other] for other in others for one in sums]


FACINGS: dict[str, Facing] = {
    "linear": _no_factors,
    "poly2": _no_factors,
    "fm": _fm,
    "fwfm": _fwfm,
    "ffm": _ffm,
}
