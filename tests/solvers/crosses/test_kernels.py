"""The kernels that screen and score crosses, against slow reference implementations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fieldwise.kernels.rows import NO_FIELDS, Rows
from fieldwise.model.crosses import Crosses
from fieldwise.solvers.crosses import screening
from fieldwise.solvers.crosses.keys import Keys
from fieldwise.training.groups import Groups
from fieldwise.training.holdout import RowStructure

N_ROWS = 400


@pytest.mark.parametrize("tested", [None, np.arange(0, N_ROWS, 2)], ids=["all rows", "some rows"])
def test_the_gain_of_a_cross_is_its_two_score_tests(tested):
    rng = np.random.default_rng(0)
    first, second = (
        Keys.from_features([rng.integers(n_keys, size=N_ROWS, dtype=np.int32)])
        for n_keys in (12, 9)
    )
    cells = np.unique(first.codes * 9 + second.codes, return_inverse=True)[1]
    counts = np.bincount(cells)
    gradients = rng.normal(size=N_ROWS) + rng.normal(size=len(counts))[cells] + (counts > 3)[cells]
    rows = np.column_stack([gradients, gradients**2, rng.uniform(0.5, 1, N_ROWS), np.ones(N_ROWS)])
    used = slice(None) if tested is None else tested
    _, cells, counts = np.unique(cells[used], return_inverse=True, return_counts=True)
    sums, squares, hessians, _ = (np.bincount(cells, column) for column in rows[used].T)
    weights = 1 / (1 + 0.1 * hessians) ** 2
    variance = (weights * hessians) ** 2 @ (2 - 2 / counts)
    expected = (weights @ (sums**2 - squares)) ** 2 / (variance + 1) / 2
    buckets = np.log2(counts).astype(int)
    by_bucket = np.bincount(buckets, sums) ** 2 / (np.bincount(buckets, hessians) + 5)
    expected += np.maximum(0, by_bucket - 2).sum() / 2
    gains = screening._measure_gains(
        first, [second], rows.astype("f4"), tested, screening._test_random_effect
    )
    assert gains == pytest.approx([expected], 1e-3)


def test_the_gain_of_an_encoding_is_its_score_test():
    rng = np.random.default_rng(0)
    first, second = rng.integers([[12], [9]], size=(2, N_ROWS), dtype=np.int32)
    gradients, targets = rng.normal(size=(2, N_ROWS))
    cells, terms = first * 9 + second, []
    for cell in np.unique(cells):
        rows = np.flatnonzero(cells == cell)
        others = [targets[rows[rows != row]].sum() / (len(rows) + 6) for row in rows]
        terms.append(gradients[rows] @ others)
    statistics = np.float32([gradients, targets, gradients * targets, np.ones(N_ROWS)]).T.copy()
    base, other = Keys.from_features([first]), Keys.from_features([second])
    gains = screening._measure_gains(base, [other], statistics, None, screening._test_encoding)
    assert gains == pytest.approx([np.sum(terms) ** 2 / np.sum(np.square(terms)) / 2], 1e-3)


def test_screening_finds_the_triple_whose_rows_compete_for_a_click():
    pages = np.indices((12, 6, 5)).reshape(3, -1).repeat(3, axis=1)
    idle = np.random.default_rng(0).integers(8, size=(2, pages.shape[1]))
    columns = {at: Keys.from_features([ids]) for at, ids in enumerate(np.int32([*idle, *pages]))}
    centred = (np.arange(pages.shape[1]) % 3 == 0) - 1 / 3
    screen = screening.CrossScreen(columns, centred, n_threads=1)
    assert screen.rank_encodings({}, centred, centred)[0] == (2, 3, 4)


@pytest.mark.parametrize("n_copies", [1, 8])
def test_a_row_knows_the_observations_of_its_key_in_other_periods(n_copies):
    rng = np.random.default_rng(0)
    ids, periods = rng.integers([[60], [3]], size=(2, N_ROWS), dtype=np.int32)
    originals = np.repeat(np.arange(N_ROWS), n_copies)
    groups = Groups(originals, "copies", None).with_copies(np.zeros(len(originals)))
    forecast = RowStructure(groups, periods[originals] * 1.0, "day", is_forecast=True)
    keys = Keys.from_features([ids[originals]], shares=groups.shares)
    is_known = (ids == ids[:, None]) & (periods != periods[:, None])
    expected = np.bincount(keys.codes[::n_copies], is_known.sum(axis=1)) / keys.counts
    assert_allclose(keys.count_others(forecast), expected, atol=0.5)
    assert_allclose(keys.count_others(RowStructure(groups)), keys.counts - 1)


def test_crosses_add_the_weights_of_a_rows_combinations():
    rng = np.random.default_rng(0)
    offsets = np.array([0, 4, 8, 12])
    features = (rng.integers(4, size=(N_ROWS, 3)) + offsets[:3]).astype(np.int32)
    members = np.unique(
        [*features[:20], *(np.append(row[::2], -1) for row in features[:9])], axis=0
    )
    weights = rng.normal(size=(len(members), 2)).astype(np.float32)
    crosses = Crosses(np.int32([[0, 1, 2], [0, 2, -1]]), members.astype(np.int32), weights)
    sums, starts = np.zeros((N_ROWS, 2), np.float32), 3 * np.arange(N_ROWS + 1)
    crosses.add_to(sums, Rows(starts, features.ravel(), None, NO_FIELDS), offsets, weights)
    holds = [[set(member) <= {*row, -1} for member in members] for row in features]
    assert_allclose(sums, holds @ weights, atol=1e-6)
