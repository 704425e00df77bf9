"""Runs of a row's entries, and what each adds to the score. N counts rows and C outputs.

Weights are stored as float32, and summed as doubles.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from scipy import sparse

from fieldwise.exporting.graph import Graph, Value
from fieldwise.model.weights import Weights


class Sums(NamedTuple):
    own: Value
    """(N, C): the linear terms, less half of each feature's pair with itself."""
    factors: Value | None
    """(N, 1, C × factors): the sum of xᵢ times i's factors."""


class Block(Protocol):
    """Entries of one field."""

    @property
    def field(self) -> int: ...

    @property
    def entries(self) -> tuple[Value, Value | None]:
        """Features and values (N, length), with values of 0 as padding; None stands for ones."""

    def sums(self, weights: Weights) -> Sums: ...


def self_strengths(weights: Weights, features: slice, fields: np.ndarray) -> np.ndarray:
    """(features, C): s(i, i), which squaring the fields' sums counts and the model does not."""
    factors = weights.factors[features]
    if factors.ndim == 4:
        factors = factors[np.arange(len(factors)), :, fields]
    squares = np.einsum("ick,ick->ic", factors, factors, dtype=np.float64)
    by_fields = weights.term.field_weights_in(weights.shared)
    return squares if by_fields is None else squares * by_fields[:, fields, fields].T


def flat_factors(weights: Weights, features: slice) -> np.ndarray:
    factors = weights.factors[features]
    return factors.reshape(len(factors), -1)


def gathered(graph: Graph, table: np.ndarray, places: Value) -> Value:
    return graph.node("Gather", table, places).cast("f8")


@dataclass(frozen=True)
class Listed:
    features: slice
    field: int
    codes: Value
    """(N, length), counting from the first of `features`."""
    values: Value | None = None
    """None if there is one entry, of value 1."""

    @property
    def entries(self) -> tuple[Value, Value | None]:
        return self.codes + self.features.start, self.values

    def sums(self, weights: Weights) -> Sums:
        graph, linear = self.codes.graph, weights.linear[self.features]
        halves, factors = None, None
        if weights.n_factors:
            halves = self_strengths(weights, self.features, np.full(len(linear), self.field)) / 2
            factors = gathered(graph, flat_factors(weights, self.features), self.codes)
        if self.values is None:
            own = linear if halves is None else linear - halves
            return Sums(gathered(graph, own, self.codes).then("Squeeze", [1]), factors)
        values, terms = self.values.with_axes(2), gathered(graph, linear, self.codes)
        if halves is not None and factors:
            terms -= gathered(graph, halves, self.codes) * values
            factors = (factors * values).sum(1, keep=True)
        return Sums((terms * values).sum(1), factors)


@dataclass(frozen=True)
class Stored:
    """Lists that a side table holds. They are summed beforehand, since they may be very long."""

    features: slice
    field: int
    matrix: sparse.csr_array
    """(side rows, features)"""
    rows: Value
    """(N, 1)"""

    @cached_property
    def entries(self) -> tuple[Value, Value | None]:
        graph, starts = self.rows.graph, self.matrix.indptr.astype(np.int64)
        lengths = graph.node("Gather", np.diff(starts), self.rows)
        longest = lengths.then("Pad", [1, 0, 0, 0], 1).then("ReduceMax", keepdims=0)
        steps = graph.node("Range", 0, longest, 1)
        places = graph.node("Gather", starts, self.rows) + steps
        places = steps.then("Less", lengths).choose(places, self.matrix.nnz)
        codes = graph.node("Gather", np.append(self.matrix.indices, 0).astype(np.int32), places)
        values = gathered(graph, np.append(self.matrix.data, 0).astype(np.float32), places)
        return codes.cast("i8") + self.features.start, values

    def sums(self, weights: Weights) -> Sums:
        graph, matrix = self.rows.graph, self.matrix.astype(np.float64)
        own, factors = matrix @ weights.linear[self.features], None
        if weights.n_factors:
            fields = np.full(matrix.shape[1], self.field)
            own -= matrix.power(2) @ self_strengths(weights, self.features, fields) / 2
            factors = gathered(graph, matrix @ flat_factors(weights, self.features), self.rows)
        return Sums(gathered(graph, own, self.rows).then("Squeeze", [1]), factors)
