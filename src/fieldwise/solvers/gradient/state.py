"""Check what a gradient solver left for `partial_fit`: it may have come from a file."""

import numpy as np

from fieldwise.model.terms.base import CELL
from fieldwise.solvers.sgd.kernel import RULES
from fieldwise.training.job import Fit


def check_state(fit: Fit) -> None:
    if fit.solver not in RULES:
        return
    for name, (shape, dtype) in _layout(fit).items():
        array = fit.state.get(name)
        fits = array is not None and (array.shape, array.dtype) == (shape, dtype)
        if not fits or not np.isfinite(fit.state[name]).all():
            raise ValueError(
                f"the model's training state is damaged: {name!r} does not fit its weights. It "
                "can still predict, but partial_fit cannot go on from it: use fit"
            )


def _layout(fit: Fit) -> dict[str, tuple[tuple[int, ...], type]]:
    weights, has_duals = fit.model.weights, not RULES[fit.solver].is_descent
    layout: dict[str, tuple[tuple[int, ...], type]] = {
        "counts": ((weights.n_features,), np.int64),
        "pair_counts": ((weights.pairs.n_keys,), np.int64),
        "slope_square": ((1,), np.float64),
    }
    for block, n_items, stride in [
        ("features", weights.n_features, weights.term.stride),
        ("pairs", weights.pairs.n_keys, 0),
        ("shared", 1, weights.shared.shape[1]),
    ]:
        widths = {"cells": CELL, "weight_duals": has_duals, "vector_duals": has_duals * stride}
        for name, width in widths.items():
            layout[f"{block}.{name}"] = (n_items, weights.n_outputs * width), np.float32
    return layout
