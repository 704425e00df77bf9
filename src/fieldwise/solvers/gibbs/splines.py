"""Smooth effects of quantities: Bayesian P-splines (Lang and Brezger 2004).

The weights of a spline's knots are a random walk, whose steps are Student-t with a learned scale τ.
So a knot with few rows follows its neighbours, a curve can still jump, and past the last row it
holds its level. The posterior precision is tridiagonal, so τ is drawn with the weights integrated
out, and then all weights at once.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fieldwise.kernels.compiling import kernel, piece
from fieldwise.kernels.rows import unsigned
from fieldwise.solvers.gibbs.likelihoods import WorkingResponse
from fieldwise.solvers.gibbs.random_numbers import draw_kernel_seed, gamma_3, normal, uniform

_FLAT_SCALE = 1e-3
"""The τ of a spline that adds nothing."""
_MEDIAN_SCALE, _LOG_SCALE_STD = 0.3, 1.3
"""The hyperprior of any other τ is log-normal. τ is the size of the whole walk."""
_LEVEL_VARIANCE = 4.0
_MAX_SCALE_STEPS = 6
_DIAGONAL, _OFF_DIAGONAL, _INFORMATION = range(3)


class SplineBasis(NamedTuple):
    """One column's rows, each between a lower knot and the next."""

    lower: np.ndarray
    """int32; the number of knots for a missing cell."""
    shares: np.ndarray
    """float32: the value of the upper knot."""
    steps: np.ndarray
    """Each interval's share of the walk's variance."""

    @classmethod
    def from_matrix(cls, matrix: sparse.csc_array, knots: np.ndarray) -> SplineBasis:
        """`matrix` is (rows, knots)."""
        n_knots = len(knots)
        positions = matrix @ np.arange(n_knots, dtype=np.float64)
        lower = np.minimum(positions.astype(np.int32), n_knots - 1)
        shares = (positions - lower).astype(np.float32)
        lower[matrix.sum(axis=1) == 0] = n_knots
        # An interval is long by its width or by its rows, so that skewed numbers bend anywhere too.
        widths, masses = np.diff(knots / 2), matrix.sum(axis=0) + 1.0
        masses = masses[1:] + masses[:-1]
        return cls(lower, shares, (widths / widths.sum() + masses / masses.sum()) / 2)


class SplineWeights:
    """The weights of one column's knots."""

    def __init__(self, basis: SplineBasis) -> None:
        self.basis, n_knots = basis, len(basis.steps) + 1
        self.values = np.zeros(n_knots)
        self.scale = np.array([_MEDIAN_SCALE])
        self.local_variances = np.ones(n_knots - 1)
        self.previous_evidence = np.zeros((n_knots, 2))
        self.sums = np.zeros((n_knots, 3))
        """The mean and the evidence, summed over kept sweeps."""

    @property
    def is_included(self) -> bool:
        return bool(self.scale[0] > _FLAT_SCALE)

    def draw(
        self,
        response: WorkingResponse,
        rng: np.random.Generator | None,
        keep: bool,
        inclusion_probability: float,
    ) -> None:
        _draw_spline(
            self.basis,
            response.residuals,
            response.precisions,
            self.values,
            self.scale,
            self.local_variances,
            self.previous_evidence,
            self.sums,
            np.zeros((8, len(self.values) + 2)),
            math.log(inclusion_probability / (1 - inclusion_probability)),
            draw_kernel_seed(rng),
            keep,
        )

    def list_sums(self) -> list[np.ndarray]:
        return [self.sums]

    def compute_means(self, n_kept: int) -> np.ndarray:
        return self.sums[:, 0] / n_kept

    def compute_variances(self, n_kept: int) -> np.ndarray:
        """Roughly each weight's variance, given all others."""
        return 1 / (self.sums[:, 1] / n_kept + len(self.values) / self.scale[0] ** 2)


@kernel
def _draw_spline(
    basis: Any,
    residuals: Any,
    precisions: Any,
    values: Any,
    scale: Any,
    local_variances: Any,
    previous_evidence: Any,
    sums: Any,
    scratch: Any,
    log_odds: float,
    seed: int,
    keep: bool,
) -> None:
    """`scratch` is zeros, (8, knots + 2). `log_odds` is the prior's against a flat spline."""
    n_knots, system, factor, changes = len(values), scratch[:3], scratch[3:6], scratch[6]
    _sum_rows(basis, residuals, precisions, system)
    for knot in range(n_knots):
        below = system[_OFF_DIAGONAL, knot - 1] if knot else 0.0
        above = system[_OFF_DIAGONAL, knot] if knot + 1 < n_knots else 0.0
        if keep:  # with each row of the Gram matrix lumped into its diagonal
            lumped = system[_DIAGONAL, knot] + below + above
            sums[knot, 1] += lumped + previous_evidence[knot, 0]
            sums[knot, 2] += system[_INFORMATION, knot] + lumped * values[knot]
            sums[knot, 2] += previous_evidence[knot, 1]
        neighbours = below * values[max(knot - 1, 0)] + above * values[min(knot + 1, n_knots - 1)]
        system[_INFORMATION, knot] += system[_DIAGONAL, knot] * values[knot] + neighbours
        system[_INFORMATION, knot] += previous_evidence[knot, 1]
        system[_DIAGONAL, knot] += previous_evidence[knot, 0]

    variances = scratch[7, : n_knots - 1]
    for step in range(n_knots - 1):
        variances[step] = basis.steps[step] * local_variances[step]
    scale[0] = _draw_scale(system, variances, scale[0], factor, log_odds, seed)

    # Solve backwards, for the mean and for a draw.
    _factorize(system, variances, scale[0], factor)
    mean = draw = 0.0
    for knot in range(n_knots - 1, -1, -1):
        whitened, coupling = factor[_INFORMATION, knot], factor[_OFF_DIAGONAL, knot]
        mean = (whitened - coupling * mean) / factor[_DIAGONAL, knot]
        draw = (whitened + normal(seed + 2**40, knot) - coupling * draw) / factor[_DIAGONAL, knot]
        changes[knot], values[knot] = draw - values[knot], draw
        sums[knot, 0] += keep * mean
    for step in range(n_knots - 1):
        square = (values[step + 1] - values[step]) ** 2 / (scale[0] ** 2 * basis.steps[step])
        local_variances[step] = (2.5 + square / 2) / (gamma_3(seed + 2**41, step) + 1e-3)
    for row in range(len(residuals)):
        low, high = changes[unsigned(basis.lower[row])], changes[unsigned(basis.lower[row] + 1)]
        residuals[row] -= low + basis.shares[row] * (high - low)


@piece
def _sum_rows(basis: Any, residuals: Any, precisions: Any, system: Any) -> None:
    """Add up the rows' tridiagonal Gram matrix, and their weighted residuals by knot."""
    for row in range(len(residuals)):
        low, high = unsigned(basis.lower[row]), unsigned(basis.lower[row] + 1)
        share = np.float64(basis.shares[row])
        upper = precisions[row] * share
        lower = precisions[row] - upper
        system[_DIAGONAL, low] += lower - lower * share
        system[_DIAGONAL, high] += upper * share
        system[_OFF_DIAGONAL, low] += lower * share
        system[_INFORMATION, low] += lower * residuals[row]
        system[_INFORMATION, high] += upper * residuals[row]


@piece
def _factorize(system: Any, variances: Any, scale: float, factor: Any) -> float:
    """Cholesky-factor the posterior precision, whiten the information, and return the log of the
    marginal likelihood.
    """
    log_likelihood = coupling = whitened = below = 0.0
    n_knots = len(variances) + 1
    for knot in range(n_knots):
        above = 1 / (scale * scale * variances[knot]) if knot + 1 < n_knots else 0.0
        diagonal = system[_DIAGONAL, knot] + below + above + (knot == 0) / _LEVEL_VARIANCE
        pivot = math.sqrt(max(diagonal - coupling * coupling, 1e-12 * diagonal))
        whitened = (system[_INFORMATION, knot] - coupling * whitened) / pivot
        coupling = (system[_OFF_DIAGONAL, knot] - above) / pivot if above else 0.0
        factor[_DIAGONAL, knot], factor[_OFF_DIAGONAL, knot] = pivot, coupling
        factor[_INFORMATION, knot] = whitened
        log_likelihood += whitened * whitened / 2 + math.log((math.sqrt(above) or 1.0) / pivot)
        below = above
    return log_likelihood


@piece
def _draw_scale(
    system: Any, variances: Any, scale: float, factor: Any, log_odds: float, seed: int
) -> float:
    """Metropolis steps, each of which proposes a fresh τ from its hyperprior."""
    log_likelihood = _factorize(system, variances, scale, factor)
    for step in range(0, 2 * _MAX_SCALE_STEPS, 2):
        proposed = _FLAT_SCALE
        if uniform(seed, step) * (1 + math.exp(-log_odds)) < 1:
            proposed += _MEDIAN_SCALE * math.exp(_LOG_SCALE_STD * normal(seed, step))
        proposed_log_likelihood = _factorize(system, variances, proposed, factor)
        if math.log(uniform(seed, step + 1)) < proposed_log_likelihood - log_likelihood:
            scale, log_likelihood = proposed, proposed_log_likelihood
    return scale
