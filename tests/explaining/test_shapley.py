"""Explanations against their definitions, from `raw_score` on mixed rows alone."""

import itertools
import math

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from support import zoo


def dense(data):
    return data.toarray() if sparse.issparse(data) else data


def mixed_score(estimator, row, drawn):
    """The mean score (outputs,) of `row` with each of `drawn`'s columns from its cells there."""
    n_rows = len(next(iter(drawn.values()), [0]))
    if isinstance(row, pd.DataFrame):
        rows = row.iloc[[0] * n_rows].reset_index(drop=True)
        rows = rows.assign(**{rows.columns[at]: own.array for at, own in drawn.items()})
    else:
        rows = np.repeat(row, n_rows, axis=0)
        for at, cells in drawn.items():
            rows[:, at] = cells
    return np.atleast_1d(estimator.raw_score(rows).mean(axis=0))


def column(data, at):
    return data.iloc[:, at] if isinstance(data, pd.DataFrame) else data[:, at]


def brute_force(estimator, row, background, groups):
    """(outputs, players + 1), by every coalition of the `groups` of columns."""
    n = len(groups)
    worth = {}
    for flags in itertools.product([False, True], repeat=n):
        absent = [at for group, flag in zip(groups, flags, strict=True) if not flag for at in group]
        worth[flags] = mixed_score(estimator, row, {at: column(background, at) for at in absent})
    values = [
        sum(
            (worth[(*flags[:player], True, *flags[player + 1 :])] - score)
            / (n * math.comb(n - 1, sum(flags)))
            for flags, score in worth.items()
            if not flags[player]
        )
        for player in range(n)
    ]
    return np.column_stack([*values, worth[(False,) * n]])


def stacked(tables):
    """(rows, outputs, columns)"""
    return np.stack(list(tables.values()) if isinstance(tables, dict) else [tables], axis=1)


def tolerance(estimator):
    return 2e-5 * estimator._task.link.scale


@pytest.mark.parametrize("name", [*zoo.TABLES, *zoo.MATRICES, "hashed table"])
def test_values_are_the_shapley_values_against_training_rows_and_given_ones(name):
    estimator, train, new = zoo.case(name)
    groups = [[at] for at in range(new.shape[1])]
    for at, given, background in [(0, None, train), (1, None, train), (2, new[10:], new[10:])]:
        row = new[at : at + 1]
        expected = brute_force(estimator, dense(row), dense(background), groups)
        found = stacked(estimator.explain(row, background=given))[0]
        assert_allclose(found, expected, atol=tolerance(estimator))


@pytest.mark.parametrize("name", ["ffm fields", "fwfm sparse"])
def test_the_fields_of_a_matrix_as_players(name):
    estimator, train, new = zoo.case(name)
    expected = brute_force(estimator, dense(new[:1]), dense(train), [[0, 1], [2], [3, 4]])
    found = estimator.explain(new[:1], by="field")
    assert list(found) == ["0", "1", "2", "(baseline)"]
    assert_allclose(found, expected, atol=tolerance(estimator))


def test_an_imported_ffm_whose_index_is_in_several_fields(tmp_path):
    estimator = zoo.imported_case("libffm-nonorm.model", "").estimator
    row, others = (
        ["0:1:1 0:2:2", "1:3:1", "2:4:3"],
        [["0:3:2", "1:1:1", ""], ["", "1:3:2", "2:1:1"]],
    )

    class Lines:
        def raw_score(self, rows):
            (tmp_path / "rows.ffm").write_text("".join(f"0 {' '.join(own)}\n" for own in rows))
            return estimator.raw_score(tmp_path / "rows.ffm")

    row, others = np.array([row], object), np.array(others, object)
    expected = brute_force(Lines(), row, others, [[0], [1], [2]])
    (tmp_path / "others.ffm").write_text("".join(f"0 {' '.join(own)}\n" for own in others))
    Lines().raw_score(row)
    found = estimator.explain(tmp_path / "rows.ffm", background=tmp_path / "others.ffm")
    assert_allclose(found[["0", "1", "2", "(baseline)"]], expected, atol=1e-5)


@pytest.mark.parametrize("by", ["column", "field"])
@pytest.mark.parametrize("name", zoo.ALL)
def test_values_and_baseline_sum_to_the_raw_score(name, by):
    estimator, train, new = zoo.case(name)
    raw = estimator.raw_score(new)
    for given in (None, new):
        values = stacked(estimator.explain(new, by=by, background=given))
        assert_allclose(values.sum(axis=2).reshape(raw.shape), raw, 1e-5, tolerance(estimator))
        rows = train if given is None else given
        # An imported model knows no rows, and is compared with the empty one.
        mean = estimator.intercept_ if rows is None else estimator.raw_score(rows).mean(axis=0)
        assert_allclose(values[0, :, -1], mean, 1e-5, tolerance(estimator))


@pytest.mark.parametrize("name", [*zoo.TABLES, "fm dense", "poly2 dense"])
def test_pairwise_parts_are_second_differences(name):
    estimator, train, new = zoo.case(name)
    row, background = new[3:4], train[:12]
    label = getattr(estimator, "classes_", [None])[-1]
    parts = estimator.explain_pairs(row, background=background, label=label)
    values = estimator.explain(row, background=background, label=label)
    strengths = estimator.interaction_strengths(row, background=background, label=label)
    found = {(first, second): value for first, second, value in parts.dropna().to_numpy()}
    left, right = (background.take(own, axis=0) for own in np.divmod(np.arange(144), 12))
    for (i, first), (j, second) in itertools.combinations(enumerate(values.columns[:-1]), 2):
        one, other = {i: column(left, i)}, {j: column(right, j)}
        scores = [mixed_score(estimator, row, own)[-1] for own in ({}, one, other, one | other)]
        expected = np.dot(scores, [1, -1, -1, 1])
        assert found.get((first, second), 0) == pytest.approx(expected, abs=tolerance(estimator))
        sizes = [strengths.loc[first, second], strengths.loc[second, first]]
        assert sizes == pytest.approx([abs(expected)] * 2, abs=tolerance(estimator))
    assert parts["value"].sum() == pytest.approx(values.to_numpy().sum(), abs=tolerance(estimator))
    assert parts["value"][:-1].abs().is_monotonic_decreasing
