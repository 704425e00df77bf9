"""FM (Rendle 2010): Σ over i<j of ⟨vᵢ, vⱼ⟩xᵢxⱼ = (|S|² − Σ|vᵢxᵢ|²) / 2, with S = Σ vᵢxᵢ.

The gradient for vᵢ is xᵢ(S − vᵢxᵢ). A feature's factors are one vector, kept in registers.
"""

from typing import Any

import numpy as np
from numba import float32

from fieldwise.kernels.compiling import Compiled, piece
from fieldwise.kernels.memory import LINE_FLOATS
from fieldwise.kernels.rows import value_at
from fieldwise.kernels.vectors import broadcast, load, prefetch, store, sum_lanes
from fieldwise.model.terms.base import Factors, Term, UpdateRule, unit_ahead, unit_at


class FM(Term):
    has_factors = True

    def pair_strengths(self, left: Factors, right: Factors, shared: np.ndarray) -> np.ndarray:
        return left.factors @ right.factors.T

    def scratch_sizes(self) -> tuple[int, int]:
        return 2 * self.width, 0

    @staticmethod
    def forward(width: int, rule: UpdateRule | None) -> Compiled:
        @piece
        def forward(rows: Any, span: Any, params: Any, output: int, scratch: Any) -> Any:
            vectors = params.features.vectors
            summed, pairs = broadcast(0, width), broadcast(0, width)
            for entry in range(span.start, span.stop):
                ahead = unit_ahead(rows, entry, span, params, output) * width
                for line in range(0, width, LINE_FLOATS):
                    prefetch(vectors, ahead + line)
                at = unit_at(rows, entry, params, output) * width
                scaled = load(vectors, at, width) * value_at(rows.values, entry)
                pairs += scaled * summed  # avoids cancellation in |S|² − Σ|vᵢxᵢ|²
                summed += scaled
            store(scratch.floats, output * scratch.size, summed)
            store(scratch.floats, output * scratch.size + width, pairs)
            return sum_lanes(pairs)

        return forward

    @staticmethod
    def backward(width: int, rule: UpdateRule) -> Compiled:
        compute_step_size, step_vector = rule.step_size, rule.step_vector

        @piece
        def backward(
            rows: Any, span: Any, params: Any, output: int, scratch: Any, dloss: Any, steps: Any
        ) -> None:
            block = params.features
            summed = load(scratch.floats, output * scratch.size, width)
            pairs = load(scratch.floats, output * scratch.size + width, width)
            # Adaptive step sizes use the mean of |S - vᵢxᵢ|² over the row.
            length = float32(span.stop - span.start)
            norm = abs(sum_lanes(summed * summed * (length - float32(1)) - pairs * 2)) / length
            for entry in range(span.start, span.stop):
                unit, value = unit_at(rows, entry, params, output), value_at(rows.values, entry)
                vector = load(block.vectors, unit * width, width)
                gradient = (summed - vector * value) * (dloss * value)
                square = norm * (dloss * value) ** 2
                step_size = compute_step_size(block, unit, square, steps.interactions)
                step_vector(block, unit * width, vector, gradient, step_size)

        return backward
