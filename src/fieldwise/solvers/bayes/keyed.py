"""A weight for each key of a column or a cross: its parents' regression, plus a part of its own.

Own parts are Student-t with 5 degrees of freedom and scale τ, or all zero. Rows enter only through
each key's summed precision P and residual, so τ and the parents are drawn with the own parts
integrated out. That, and over-relaxing the own parts, is what lets hundreds of overlapping effects
mix in a few hundred sweeps.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numba import float32

from fieldwise.kernels.compiling import kernel, piece
from fieldwise.kernels.elementary import log
from fieldwise.kernels.rows import unsigned
from fieldwise.solvers.bayes.likelihoods import Working
from fieldwise.solvers.bayes.noise import gamma_3, normal, uniform
from fieldwise.solvers.bayes.parents import Parents
from fieldwise.solvers.bayes.regression import draw_coefficients
from fieldwise.solvers.crosses.keys import Keys

_OVER_RELAXATION = -0.85
_USUAL_SCALE, _SCALE_DOUBT = 0.15, 1.3
"""Where it is not zero, log τ has this median and this spread."""


class _Arrays(NamedTuple):
    """Float32, with a number per key."""

    totals: np.ndarray
    own: np.ndarray
    tails: np.ndarray
    """Each key's own variance over τ²."""
    earlier: np.ndarray
    """(keys, 2): the precision, and precision times estimate, that earlier rows gave."""
    sums: np.ndarray
    """(3, keys): over kept sweeps, the own part's mean, then what `earlier` will be next."""
    gathered: np.ndarray
    """(keys, 2)"""
    precisions: np.ndarray
    estimates: np.ndarray
    shrunk: np.ndarray
    surprises: np.ndarray


@dataclass(frozen=True)
class Prior:
    """How weights are held back: by priors that are learned, or by a ridge penalty `l2`."""

    l2: float | None = None


class KeyedWeights:
    def __init__(self, keys: Keys, parents: Parents, prior: Prior) -> None:
        self.keys, self.parents = keys, parents
        size = keys.n_keys + 1  # the last stands for every key not seen
        shapes = {"earlier": (size, 2), "sums": (3, size), "gathered": (size, 2)}
        self.arrays = _Arrays(*(np.zeros(shapes.get(name, size), "f4") for name in _Arrays._fields))
        self.arrays.tails[:] = 1
        self.coefficients = parents.blank_coefficients()
        self.variance = np.array([_USUAL_SCALE**2, 0.0])
        """τ², and its sum over kept sweeps."""
        self.is_learned = prior.l2 is None
        self.keeps_scale = self.is_asleep = False
        if prior.l2 is not None:
            self.variance[0] = 1 / max(prior.l2, 1e-6)
            self.parents.fix_priors(self.coefficients, self.variance[0])

    def draw(
        self, working: Working, seed: int, keep: bool, share_used: float, has_tails: bool = True
    ) -> None:
        """`share_used` is the prior chance that τ is not zero."""
        odds = math.inf if self.keeps_scale else math.log(share_used / (1 - share_used))
        odds = odds if self.is_learned else math.nan
        rows = (self.keys.codes, working.residuals, working.precisions)
        _draw(
            *rows,
            self.arrays,
            self.parents.columns,
            self.coefficients,
            self.variance,
            odds,
            has_tails,
            seed,
            keep,
        )

    def drift(self) -> float:
        """How far the weights have moved the mean score of the earlier rows."""
        precisions, pulls = self.arrays.earlier.T
        return float((precisions * self.arrays.totals - pulls).sum() / (precisions.sum() + 1e-20))

    def remove_from(self, working: Working) -> None:
        working.residuals += self.arrays.totals[self.keys.codes]

    def forget_sweeps(self) -> None:
        self.arrays.sums[:] = self.coefficients.sums[:] = self.variance[1] = 0

    def means(self, n_kept: int) -> tuple[np.ndarray, np.ndarray]:
        """Each key's weight for new rows, side features apart, and the parents' coefficients."""
        coefficients = self.coefficients.sums[:, 0] / n_kept
        return self.arrays.sums[0] / n_kept + self.parents.for_new_rows @ coefficients, coefficients

    def variances(self, n_kept: int) -> tuple[np.ndarray, float]:
        """Each key's variance, given all other effects; and a priori."""
        prior = self.variance[1] / n_kept * (5 / 3 if self.is_learned else 1)
        return prior / (1 + prior * self.arrays.sums[1] / n_kept), prior

    def is_idle(self, n_kept: int) -> bool:
        """Whether the kept sweeps gave it nothing but its constant."""
        trends = np.abs(self.coefficients.sums[1:, 0]).sum() / n_kept
        return bool(self.variance[1] / n_kept < 0.02**2 and trends < 0.03)


@piece
def _gain(arrays: Any, old: Any, new: Any) -> Any:
    """The change in log likelihood, own parts integrated out, as τ² goes from `old` to `new`."""
    gain, one = float32(0), float32(1)
    for key in range(len(arrays.own)):
        scaled = arrays.precisions[key] * arrays.tails[key]
        before, after = one + scaled * old, one + scaled * new
        fit = arrays.estimates[key] ** 2 * arrays.precisions[key] * scaled * (new - old)
        gain += fit / (before * after) - log(after / before)
    return gain / 2


@piece
def _drawn_variance(arrays: Any, variance: float, odds: float, seed: int) -> float:
    """Metropolis steps on τ²: along log τ, and between zero and the rest of its prior."""
    n_keys, usual = len(arrays.own), 2 * math.log(_USUAL_SCALE)
    for step in range(0, 2 * min(12, 1 + 3000 // n_keys), 2):
        kind, move = uniform(seed, step), normal(seed, step)
        if variance == 0:
            proposed, prior = math.exp(usual + 2 * _SCALE_DOUBT * move), odds
        elif kind < 0.25:
            proposed, prior = 0.0, -odds
        else:
            proposed = variance * math.exp(move * 2 * (1 + n_keys) ** (-0.7 * (kind - 0.25)))
            prior = (math.log(variance) - usual) ** 2 - (math.log(proposed) - usual) ** 2
            prior /= 8 * _SCALE_DOUBT**2
        if variance == 0 and kind >= 0.25:  # leaving zero is tried as often as entering it
            continue
        gain = _gain(arrays, float32(variance), float32(proposed))
        if math.log(uniform(seed, step + 1)) < gain + prior:
            variance = proposed
    return variance


@kernel
def _draw(
    codes: Any,
    residuals: Any,
    precisions: Any,
    arrays: Any,
    parents: Any,
    coefficients: Any,
    variance: Any,
    odds: float,
    has_tails: bool,
    seed: int,
    keep: bool,
) -> None:
    """`odds` is the log prior odds that τ is not zero, infinite to keep τ, NaN for a ridge."""
    one, tiny, n_keys = float32(1), float32(1e-20), len(arrays.own)
    gathered = arrays.gathered
    for key in range(n_keys):
        gathered[key, 0] = arrays.earlier[key, 0]
        gathered[key, 1] = arrays.earlier[key, 1] - arrays.earlier[key, 0] * arrays.totals[key]
    for row in range(len(codes)):
        slot = unsigned(codes[row])
        gathered[slot, 0] += precisions[row]
        gathered[slot, 1] += precisions[row] * residuals[row]

    # Estimates are of the own part. Its surprise, the standardised distance from its conditional
    # mean, is independent of τ and the parents, and so can be carried across their draws.
    square = float32(variance[0])
    for key in range(n_keys):
        precision = arrays.precisions[key] = gathered[key, 0]
        estimate = arrays.estimates[key] = arrays.own[key] + gathered[key, 1] / (precision + tiny)
        spread = square * arrays.tails[key] / (one + precision * square * arrays.tails[key])
        distance = arrays.own[key] - estimate * precision * spread
        arrays.surprises[key] = distance / math.sqrt(spread + tiny)
    was_zero = square == 0
    if math.isfinite(odds):
        variance[0] = _drawn_variance(arrays, variance[0], odds, seed)
    square = float32(variance[0])
    for key in range(n_keys):
        precision = arrays.precisions[key]
        arrays.shrunk[key] = precision / (one + precision * square * arrays.tails[key])
        arrays.own[key] = arrays.estimates[key] - arrays.own[key]  # for now, the total's residual
    draw_coefficients(parents, coefficients, arrays.estimates, arrays.shrunk, seed - 2**40, keep)

    carried = float32(0 if was_zero or seed < 0 else _OVER_RELAXATION)
    fresh = float32(0 if seed < 0 else math.sqrt(1 - carried**2))
    kept = float32(keep)
    for key in range(n_keys):
        prior = square * arrays.tails[key]
        mean = arrays.estimates[key] * arrays.shrunk[key] * prior
        surprise = carried * arrays.surprises[key] + fresh * normal(seed + 2**40, key)
        own = mean + surprise * math.sqrt(prior / (one + arrays.precisions[key] * prior))
        change = arrays.own[key] - arrays.estimates[key] + own
        arrays.surprises[key] = mean
        arrays.estimates[key] = arrays.own[key] + arrays.totals[key]
        arrays.own[key], arrays.shrunk[key] = own, change
    for key in range(n_keys):
        arrays.totals[key] += arrays.shrunk[key]
        arrays.sums[0, key] += kept * arrays.surprises[key]
        arrays.sums[1, key] += kept * arrays.precisions[key]
        arrays.sums[2, key] += kept * arrays.precisions[key] * arrays.estimates[key]
    variance[1] += kept * square
    if has_tails and square > 0 and not math.isnan(odds):
        for key in range(n_keys):
            rate = float32(2.5) + float32(0.5) * arrays.own[key] ** 2 / square
            arrays.tails[key] = rate / (gamma_3(seed + 2**41, key) + float32(1e-3))
    for row in range(len(codes)):
        residuals[row] -= arrays.shrunk[unsigned(codes[row])]
