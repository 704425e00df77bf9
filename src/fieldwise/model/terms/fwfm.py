"""FwFM (Pan et al. 2018): Σ over i<j of r[f(i), f(j)]⟨vᵢ, vⱼ⟩xᵢxⱼ, with r symmetric.

Let E[f] = Σ vᵢxᵢ over the row's features in field f, Q[f] = Σ |vᵢxᵢ|², and M = r E. Then

    score = Σ (⟨E[f], M[f]⟩ − r[f, f] Q[f]) / 2
    gradient for vᵢ = xᵢ(M[f(i)] − r[f(i), f(i)] vᵢxᵢ)
    gradient for r[f, g] = ⟨E[f], E[g]⟩, and (|E[f]|² − Q[f]) / 2 for r[f, f]

r is the shared vector, with rows padded to whole cache lines. Scratch holds E, M, Q lane by lane,
E transposed, then the gradient of r.
"""

from typing import Any

import numpy as np
from numba import float32

from fieldwise.kernels.compiling import Compiled, piece
from fieldwise.kernels.memory import LINE_FLOATS
from fieldwise.kernels.rows import field_at, unsigned, value_at
from fieldwise.kernels.vectors import broadcast, load, prefetch, store, sum_lanes
from fieldwise.model.terms.base import Factors, Term, UpdateRule, unit_ahead, unit_at


@piece
def _padded(n_fields: int) -> int:
    return (n_fields + LINE_FLOATS - 1) // LINE_FLOATS * LINE_FLOATS


class FwFM(Term):
    has_factors = True
    uses_fields = True

    @property
    def _padded_fields(self) -> int:
        return _padded.py_func(self.n_fields)  # type: ignore[attr-defined]

    def initial_shared(self) -> np.ndarray:
        shared = np.zeros(self.n_fields * self._padded_fields, np.float32)
        self.field_weights_in(shared)[:] = 1  # start as an FM
        return shared

    def field_weights_in(self, shared: np.ndarray) -> np.ndarray:
        by_field = shared.reshape(*shared.shape[:-1], self.n_fields, self._padded_fields)
        return by_field[..., : self.n_fields]

    def pair_strengths(self, left: Factors, right: Factors, shared: np.ndarray) -> np.ndarray:
        by_fields = self.field_weights_in(shared)[np.ix_(left.fields, right.fields)]
        return by_fields * (left.factors @ right.factors.T)

    def scratch_sizes(self) -> tuple[int, int]:
        return (4 * self.width + self.n_fields) * self._padded_fields, 0

    def cost(self, row_length: float) -> float:
        return (row_length + self.n_fields**2 / 4) * (1 + self.width / 16)

    @staticmethod
    def forward(width: int, rule: UpdateRule | None) -> Compiled:
        @piece
        def forward(rows: Any, span: Any, params: Any, output: int, scratch: Any) -> Any:
            vectors = params.features.vectors
            weights = params.shared.vectors
            floats = scratch.floats
            n_fields, padded = params.n_fields, _padded(params.n_fields)
            sums = output * scratch.size
            mixes, squares = sums + padded * width, sums + 2 * padded * width
            for field in range(n_fields):
                store(floats, sums + field * width, broadcast(0, width))
                store(floats, squares + field * width, broadcast(0, width))
            for entry in range(span.start, span.stop):
                ahead = unit_ahead(rows, entry, span, params, output) * width
                for line in range(0, width, LINE_FLOATS):
                    prefetch(vectors, ahead + line)
                scaled = load(vectors, unit_at(rows, entry, params, output) * width, width)
                scaled *= value_at(rows.values, entry)
                at = field_at(rows.fields, entry, span.start) * width
                store(floats, sums + at, load(floats, sums + at, width) + scaled)
                store(floats, squares + at, load(floats, squares + at, width) + scaled * scaled)
            score = broadcast(0, width)
            for field in range(n_fields):
                row, at = (output * n_fields + field) * padded, field * width
                even, odd = broadcast(0, width), broadcast(0, width)
                # Two accumulators hide the latency of adding; padding makes an odd count safe.
                for other in range(0, n_fields, 2):
                    pair = sums + other * width
                    even += load(floats, pair, width) * weights[unsigned(row + other)]
                    odd += load(floats, pair + width, width) * weights[unsigned(row + other + 1)]
                store(floats, mixes + at, even + odd)
                score += load(floats, sums + at, width) * (even + odd)
                score -= load(floats, squares + at, width) * weights[unsigned(row + field)]
            return float32(0.5) * sum_lanes(score)

        return forward

    @staticmethod
    def backward(width: int, rule: UpdateRule) -> Compiled:
        compute_step_size, step_vector = rule.step_size, rule.step_vector

        @piece
        def step_field_weights(
            params: Any, output: int, scratch: Any, dloss: Any, steps: Any
        ) -> None:
            floats, n_fields, padded = scratch.floats, params.n_fields, _padded(params.n_fields)
            sums = output * scratch.size
            squares, columns = sums + 2 * padded * width, sums + 3 * padded * width
            gradients, size = sums + 4 * padded * width, n_fields * padded
            for field in range(n_fields):
                for lane in range(width):
                    factor = floats[unsigned(sums + field * width + lane)]
                    floats[unsigned(columns + lane * padded + field)] = factor
            for field in range(n_fields):
                row = gradients + field * padded
                for others in range(0, padded, LINE_FLOATS):
                    dots = broadcast(0, LINE_FLOATS)
                    for lane in range(width):
                        factor = floats[unsigned(sums + field * width + lane)]
                        dots += load(floats, columns + lane * padded + others, LINE_FLOATS) * factor
                    store(floats, row + others, dots)
                self_pairs = sum_lanes(load(floats, squares + field * width, width))
                diagonal = unsigned(row + field)
                floats[diagonal] = float32(0.5) * (floats[diagonal] - self_pairs)
            norm = broadcast(0, LINE_FLOATS)
            for at in range(0, size, LINE_FLOATS):
                line = load(floats, gradients + at, LINE_FLOATS)
                norm += line * line
            # One step size for the whole matrix keeps it symmetric.
            square = sum_lanes(norm) * dloss * dloss
            step_size = compute_step_size(params.shared, output, square, steps)
            for at in range(0, size, LINE_FLOATS):
                current = load(params.shared.vectors, output * size + at, LINE_FLOATS)
                gradient = load(floats, gradients + at, LINE_FLOATS) * dloss
                step_vector(params.shared, output * size + at, current, gradient, step_size)

        @piece
        def backward(
            rows: Any, span: Any, params: Any, output: int, scratch: Any, dloss: Any, steps: Any
        ) -> None:
            block, n_fields, padded = params.features, params.n_fields, _padded(params.n_fields)
            mixes = output * scratch.size + padded * width
            for entry in range(span.start, span.stop):
                field = field_at(rows.fields, entry, span.start)
                value = value_at(rows.values, entry)
                unit = unit_at(rows, entry, params, output)
                vector = load(block.vectors, unit * width, width)
                diagonal = (output * n_fields + field) * padded + field
                self_pair = vector * (params.shared.vectors[unsigned(diagonal)] * value)
                mix = load(scratch.floats, mixes + field * width, width)
                gradient = (mix - self_pair) * (dloss * value)
                square = sum_lanes(gradient * gradient)
                step_size = compute_step_size(block, unit, square, steps.interactions)
                step_vector(block, unit * width, vector, gradient, step_size)
            step_field_weights(params, output, scratch, dloss, steps.shared)

        return backward
