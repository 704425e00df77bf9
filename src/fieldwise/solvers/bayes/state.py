"""Check what MCMC or ALS left for `partial_fit`: it may have come from a file."""

import numpy as np

from fieldwise.training.job import Fit

_LARGEST = 1e30
_COUNTS = (
    "n_rows",
    "part_of",
    "key_counts",
    "loose_features",
    "n_dense",
    "dependents",
    "cross_sizes",
    "cross_counts",
    "rate_sizes",
    "rate_rows",
)
_NEVER_NEGATIVE = (*_COUNTS, "noise_evidence", "variances", "rate_sums", "weight")


def check_state(fit: Fit) -> None:
    """Raises `ValueError` or `KeyError`. `memory.py` and `blending.py` say what the arrays are."""
    state, shapes = fit.state, _shapes(fit)
    for name, array in state.items():
        lowest = 0 if name in _NEVER_NEGATIVE else -_LARGEST
        _require(array.shape == shapes.get(name, array.shape), name)
        _require(name not in _COUNTS or array.dtype.kind == "i", name)
        _require(((array >= lowest) & (array <= _LARGEST)).all(), name)
    _require(state["cross_sizes"].sum() == len(state["cross_counts"]), "cross_sizes")
    for name in ("evidence", "cross_evidence"):
        _require((state[name][:, 0] >= 0).all(), name)
    _require(state.get("calibration", [1])[0] > 0, "calibration")
    _require(state.get("blend", [0, 1])[1] > 0, "blend")


def _require(holds: object, name: str) -> None:
    if not holds:
        raise ValueError(f"{name!r} does not fit its weights")


def _shapes(fit: Fit) -> dict[str, tuple[int, ...]]:
    state, weights, crosses = fit.state, fit.model.weights, fit.model.crosses
    n_features, n_outputs = weights.n_features + weights.pairs.n_keys, weights.n_outputs
    n_crosses, n_combinations = (len(crosses.columns), len(crosses.members)) if crosses else (0, 0)
    shapes = {
        "n_rows": (1,),
        "n_dense": (1,),
        "rate_rows": (1,),
        "weight": (2,),
        "noise_evidence": (2,),
        "part_of": (weights.n_features,),
        "key_counts": (n_features,),
        "evidence": (n_features, 2, n_outputs),
        "cross_sizes": (n_crosses,),
        "cross_counts": (n_combinations,),
        "cross_evidence": (n_combinations, 2, n_outputs),
        "calibration": (1 + n_outputs,),
        "blend": (3,),
    }
    if "rate_sums" in state:
        n_columns = len(np.unique(state["part_of"][state["key_counts"][: weights.n_features] > 0]))
        n_tallies = n_columns + n_crosses
        shapes |= {
            "rate_sizes": (n_tallies,),
            "rate_sums": (int(state["rate_sizes"].sum()), 2),
            "rate_coefficients": (1 + state["rate_coefficients"].size // n_tallies * n_tallies,),
        }
        _require(
            np.array_equal(state["rate_sizes"][n_columns:], state["cross_sizes"]), "rate_sizes"
        )
    return shapes
