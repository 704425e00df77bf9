"""Sum a chain's uncertainty up as one variance per feature and combination.

A weight's variance given all others is known. For a key without rows it is the prior's, and simply
adds up. For the others it counts the same evidence several times over, or misses how weights move
together, so that part is scaled until it matches the variance that the draws' scores really had.
"""

from typing import NamedTuple

import numpy as np

from fieldwise.model.variance import PredictiveVariance
from fieldwise.solvers.bayes.chain import Chain, Output
from fieldwise.solvers.bayes.export import by_feature, relative_to_unseen
from fieldwise.solvers.bayes.holdout import Held
from fieldwise.solvers.bayes.regression import SHARE_USED, VARIANCE


class _Variances(NamedTuple):
    """Each array has two rows: the part that is still the prior's, and the part to be scaled."""

    constant: np.ndarray
    features: np.ndarray
    crosses: list[np.ndarray]


def _split(variances: np.ndarray, prior: float) -> np.ndarray:
    unlearned = variances**2 / (prior + 1e-30)
    return np.array([unlearned, variances - unlearned])


def _variances(chain: Chain, output: Output) -> _Variances:
    design, n_kept = chain.design, chain.n_kept
    features = np.zeros((2, len(design.part_of)))
    loose = np.concatenate([output.dense.variances(n_kept), output.sparse.variances(n_kept)])
    features[1, design.loose_features[: len(loose) - 1]] = loose[1:]
    sparse_parts = np.unique(design.part_of[design.loose_features[design.n_dense :]])
    for part, prior in zip(sparse_parts, output.sparse.coefficients.priors, strict=False):
        unseen = np.setdiff1d(design.features_of(part), design.loose_features)
        features[0, unseen] = prior[VARIANCE] * prior[SHARE_USED]
    by_column = [np.zeros((2, column.keys.n_keys + 1)) for column in design.columns]
    for by_key, effect in zip(by_column, output.columns, strict=False):
        by_key += _split(*effect.variances(n_kept))
    if factors := output.factors:
        precision = float(output.working.precisions.sum()) * (
            1 + chain.n_earlier_rows / design.n_rows
        )
        by_run = [_split(*variances) for variances in factors.variances(precision)]
        factored = [
            own for own, it in zip(by_column, design.columns, strict=True) if it.has_factors
        ]
        for by_key, added in zip(factored, by_run, strict=False):
            by_key += added
        features[:, design.loose_features] += np.hstack([features[:, :0], *by_run[len(factored) :]])
    for column, by_key in zip(design.columns, by_column, strict=True):
        by_feature(design, column, by_key.T, features.T)
    crosses = [_split(*effect.variances(n_kept)) for effect in output.crosses.values()]
    return _Variances(np.array([0, loose[0]]), features[:, : chain.job.encoder.n_features], crosses)


def fitted_scales(chain: Chain, held: Held) -> np.ndarray:
    """The scale for each output, from the sweeps that `held` watched."""
    rows, scales = held.rows[:5000], []
    squares = chain.job.train.take(rows).rows.to_matrix(chain.job.encoder.n_features).power(2)
    for output, actual in zip(chain.outputs, held.variances[:5000].mean(axis=0), strict=True):
        parts = _variances(chain, output)
        means = parts.constant + (squares @ parts.features.T).mean(axis=0)
        for by_key, keys in zip(parts.crosses, chain.cross_keys.values(), strict=True):
            means += by_key[:, keys.codes[rows]].mean(axis=1)
        scales.append(np.clip((actual - means[0]) / means[1], 0.1, 3))
    return np.array(scales)


def spread_of(chain: Chain, scales: np.ndarray, noise: float) -> PredictiveVariance:
    by_output = [_variances(chain, output) for output in chain.outputs]
    mixes = list(zip([np.array([1, scale]) for scale in scales], by_output, strict=True))
    unseen, crosses = relative_to_unseen(
        [[mix @ by_key for by_key in parts.crosses] for mix, parts in mixes]
    )
    base = unseen + np.array([mix @ parts.constant for mix, parts in mixes], np.float32)
    features = np.column_stack([mix @ parts.features for mix, parts in mixes])
    return PredictiveVariance(noise, base, features.astype(np.float32), crosses)
