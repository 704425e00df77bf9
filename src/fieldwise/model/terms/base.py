"""The interface of an interaction term, and the memory layout that its compiled pieces share.

Parameters come in three *blocks*: one with an item per feature, one with an item per pair of
features, and one with a single item that all rows share. A *unit* is one item for one output
(class): item i of output c is unit `i * n_outputs + c`. Each unit has a *cell*, which starts with
its scalar weight, and a vector of `stride` floats: a feature's factors, or FwFM's field weights.
The shared block's scalar weight is the intercept.

A term supplies two pieces:

    forward(rows, span, params, output, scratch)
        returns the row's interactions, and leaves in `scratch` what the backward pass needs
    backward(rows, span, params, output, scratch, dloss, steps)
        passes each parameter's gradient to the update rule; `dloss` is d loss / d score
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numba import float32

from fieldwise.kernels.compiling import Compiled, piece
from fieldwise.kernels.memory import aligned_zeros
from fieldwise.kernels.rows import feature_at
from fieldwise.kernels.vectors import padded_width

NO_FLOATS = np.empty(0, np.float32)
CELL = 4
"""Floats in a cell during training: the weight, then the update rule's state. Otherwise 1."""


class ParameterBlock(NamedTuple):
    """The parameters of one block, as flat float32 arrays."""

    cells: np.ndarray
    vectors: np.ndarray = NO_FLOATS
    weight_duals: np.ndarray = NO_FLOATS
    vector_duals: np.ndarray = NO_FLOATS
    """The duals are for an update rule with state for each parameter, such as FTRL's z."""


class Parameters(NamedTuple):
    """All parameters, as kernels take them."""

    features: ParameterBlock
    pairs: ParameterBlock
    shared: ParameterBlock
    pair_slots: np.ndarray
    n_outputs: int
    n_fields: int
    stride: int


class Span(NamedTuple):
    """The entries of one row."""

    start: int
    stop: int
    ahead: int
    """The distance from an entry to the matching entry of a later row, which is prefetched."""


class Scratch(NamedTuple):
    """One thread's working memory: for each output, `size` floats and `n_addresses` integers."""

    floats: np.ndarray
    addresses: np.ndarray
    size: int
    n_addresses: int


class Factors(NamedTuple):
    """Some features' unpadded factors for one output, and their fields."""

    factors: np.ndarray
    fields: np.ndarray


class UpdateRule(NamedTuple):
    """An optimiser (SGD, AdaGrad or FTRL), as compiled pieces."""

    step_weight: Compiled
    """(block, unit, gradient, steps): update the scalar weight."""
    step_size: Compiled
    """(block, unit, |the vector's gradient|², steps): adapt and return the vector's step size."""
    step_vector: Compiled
    """(block, position, current values, gradient, step size): update a slice of the vector."""
    is_descent: bool
    """Whether a step size is (rate, decay), and the update `decay * v - rate * gradient`."""


def cell_size(rule: UpdateRule | None) -> int:
    return CELL if rule else 1


@piece
def unit_at(rows: Any, entry: int, params: Any, output: int) -> int:
    return feature_at(rows.features, entry) * params.n_outputs + output


@piece
def unit_ahead(rows: Any, entry: int, span: Any, params: Any, output: int) -> int:
    """The unit to prefetch: that of the matching entry of a later row."""
    ahead = entry + span.ahead
    return unit_at(rows, ahead if ahead < len(rows.features) else entry, params, output)


@dataclass(frozen=True)
class Term:
    """The base of all terms. By itself it has no interactions: the linear model."""

    n_factors: int
    n_fields: int

    has_factors: ClassVar[bool] = False
    has_pairs: ClassVar[bool] = False
    uses_fields: ClassVar[bool] = False

    @staticmethod
    def default_factors(n_fields: int) -> int:
        return 16

    @property
    def width(self) -> int:
        """SIMD lanes of one factor vector; those past `n_factors` stay zero."""
        return padded_width(self.n_factors) if self.has_factors else 0

    @property
    def stride(self) -> int:
        """Floats of factors per feature and output."""
        return self.width

    def factors_in(self, vectors: np.ndarray) -> np.ndarray:
        """The factors without their padding, as a view of `vectors` (..., stride)."""
        return vectors[..., : self.n_factors]

    def initial_shared(self) -> np.ndarray:
        """The shared vector of one output before training."""
        return np.zeros(0, np.float32)

    def field_weights_in(self, shared: np.ndarray) -> np.ndarray | None:
        """FwFM's (fields, fields) weights, as a view of the shared vector."""
        return None

    def pair_strengths(self, left: Factors, right: Factors, shared: np.ndarray) -> np.ndarray:
        """The coefficient of xᵢxⱼ that the factors give, for each left i and right j."""
        return np.zeros((len(left.fields), len(right.fields)))

    def scratch_sizes(self) -> tuple[int, int]:
        """The floats (a multiple of `width`) and the addresses of scratch that one output needs."""
        return 0, 0

    def new_scratch(self, n_outputs: int) -> Scratch:
        size, n_addresses = self.scratch_sizes()
        floats = aligned_zeros((n_outputs * size,))
        return Scratch(floats, np.zeros(n_outputs * n_addresses, np.int64), size, n_addresses)

    def cost(self, row_length: float) -> float:
        """Estimate the SIMD operations per row and output, to size chunks of work."""
        return row_length * (1 + self.stride / 16)

    @staticmethod
    def forward(width: int, rule: UpdateRule | None) -> Compiled:
        """Build the forward piece: for training by `rule`, or for scoring alone."""

        @piece
        def forward(rows: Any, span: Any, params: Any, output: int, scratch: Any) -> Any:
            return float32(0)

        return forward

    @staticmethod
    def backward(width: int, rule: UpdateRule) -> Compiled:
        @piece
        def backward(
            rows: Any, span: Any, params: Any, output: int, scratch: Any, dloss: Any, steps: Any
        ) -> None:
            pass

        return backward
