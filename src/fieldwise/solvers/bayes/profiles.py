"""Describe an id by the company it keeps: which films a user rated says much about the ratings.

The profile is a few singular vectors of the id's co-occurrences with another id column. It uses no
targets, and is folded into the id's own weights, so the model stays a plain FM.
"""

import numpy as np
from scipy import sparse
from sklearn.utils.extmath import randomized_svd

from fieldwise.solvers.bayes.design import Design

_RANK = 48
_LEAST_KEYS, _MOST_KEYS = 200, 2_000_000
_LEAST_ROWS_PER_KEY = 15


def add_profiles(design: Design) -> None:
    """Profile the two largest id columns by each other."""
    most = min(_MOST_KEYS, design.n_rows / _LEAST_ROWS_PER_KEY)
    large = [column for column in design.columns if _LEAST_KEYS <= column.keys.n_keys <= most]
    if len(large) < 2:
        return
    first, second = sorted(large, key=lambda column: -column.keys.n_keys)[:2]
    entries = (np.ones(design.n_rows, np.float32), (first.keys.codes, second.keys.codes))
    met = sparse.csr_array(entries, (first.keys.n_keys, second.keys.n_keys))
    met.data[:] = 1
    scales = [(met.sum(axis=axis) + 10) ** -0.5 for axis in (1, 0)]
    met = sparse.diags_array(scales[0]) @ met @ sparse.diags_array(scales[1])
    left, _, right = randomized_svd(met, _RANK + 1, n_iter=3, random_state=0)
    for column, vectors, scale in [(first, left, scales[0]), (second, right.T, scales[1])]:
        profile = vectors[:, 1:] * scale[:, None] ** 0.5  # the first only tells the count
        column.profile = (profile - profile.mean(axis=0)) / (profile.std(axis=0) + 1e-12)
