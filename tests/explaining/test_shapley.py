"""Explanations against their definitions, computed by brute force from `raw_score` alone."""

import itertools
import math

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from support import zoo


def as_dense(data):
    return data.toarray() if sparse.issparse(data) else data


def score_with_draws(estimator, row, drawn):
    """Average the scores (outputs,) of `row`, with the columns in `drawn` set to those cells."""
    n_rows = len(next(iter(drawn.values()), [0]))
    if isinstance(row, pd.DataFrame):
        rows = row.iloc[[0] * n_rows].reset_index(drop=True)
        rows = rows.assign(**{rows.columns[at]: cells.array for at, cells in drawn.items()})
    else:
        rows = np.repeat(row, n_rows, axis=0)
        for at, cells in drawn.items():
            rows[:, at] = cells
    return np.atleast_1d(estimator.raw_score(rows).mean(axis=0))


def get_column(data, at):
    return data.iloc[:, at] if isinstance(data, pd.DataFrame) else data[:, at]


def enumerate_coalitions(estimator, row, background, groups):
    """Return (outputs, groups + 1): the Shapley values over all coalitions, then the baseline."""
    n = len(groups)
    coalition_values = {}
    for flags in itertools.product([False, True], repeat=n):
        absent = [at for group, flag in zip(groups, flags, strict=True) if not flag for at in group]
        coalition_values[flags] = score_with_draws(
            estimator, row, {at: get_column(background, at) for at in absent}
        )
    values = [
        sum(
            (coalition_values[(*flags[:group], True, *flags[group + 1 :])] - score)
            / (n * math.comb(n - 1, sum(flags)))
            for flags, score in coalition_values.items()
            if not flags[group]
        )
        for group in range(n)
    ]
    return np.column_stack([*values, coalition_values[(False,) * n]])


def stack_tables(tables):
    """(rows, outputs, columns)"""
    return np.stack(list(tables.values()) if isinstance(tables, dict) else [tables], axis=1)


def get_tolerance(estimator):
    return 2e-5 * estimator._task.link.scale


@pytest.mark.parametrize("name", [*zoo.TABLES, *zoo.MATRICES, "hashed table"])
def test_values_are_the_shapley_values_against_training_rows_and_given_ones(name):
    estimator, train, new = zoo.case(name)
    groups = [[at] for at in range(new.shape[1])]
    for at, argument, background in [(0, None, train), (1, None, train), (2, new[10:], new[10:])]:
        row = new[at : at + 1]
        expected = enumerate_coalitions(estimator, as_dense(row), as_dense(background), groups)
        actual = stack_tables(estimator.explain(row, background=argument))[0]
        assert_allclose(actual, expected, atol=get_tolerance(estimator))


@pytest.mark.parametrize("name", ["ffm fields", "fwfm sparse"])
def test_the_fields_of_a_matrix_as_feature_groups(name):
    estimator, train, new = zoo.case(name)
    expected = enumerate_coalitions(
        estimator, as_dense(new[:1]), as_dense(train), [[0, 1], [2], [3, 4]]
    )
    actual = estimator.explain(new[:1], by="field")
    assert list(actual) == ["0", "1", "2", "(baseline)"]
    assert_allclose(actual, expected, atol=get_tolerance(estimator))


def test_an_imported_ffm_whose_index_is_in_several_fields(tmp_path):
    estimator = zoo.imported_case("libffm-nonorm.model", "").estimator
    row, others = (
        ["0:1:1 0:2:2", "1:3:1", "2:4:3"],
        [["0:3:2", "1:1:1", ""], ["", "1:3:2", "2:1:1"]],
    )

    class Lines:
        def raw_score(self, rows):
            (tmp_path / "rows.ffm").write_text("".join(f"0 {' '.join(line)}\n" for line in rows))
            return estimator.raw_score(tmp_path / "rows.ffm")

    row, others = np.array([row], object), np.array(others, object)
    expected = enumerate_coalitions(Lines(), row, others, [[0], [1], [2]])
    (tmp_path / "others.ffm").write_text("".join(f"0 {' '.join(line)}\n" for line in others))
    Lines().raw_score(row)
    actual = estimator.explain(tmp_path / "rows.ffm", background=tmp_path / "others.ffm")
    assert_allclose(actual[["0", "1", "2", "(baseline)"]], expected, atol=1e-5)


@pytest.mark.parametrize("by", ["column", "field"])
@pytest.mark.parametrize("name", zoo.ALL)
def test_values_and_baseline_sum_to_the_raw_score(name, by):
    estimator, train, new = zoo.case(name)
    raw = estimator.raw_score(new)
    for argument in (None, new):
        values = stack_tables(estimator.explain(new, by=by, background=argument))
        assert_allclose(values.sum(axis=2).reshape(raw.shape), raw, 1e-5, get_tolerance(estimator))
        rows = train if argument is None else argument
        # An imported model knows no rows, and is compared with the empty one.
        mean = estimator.intercept_ if rows is None else estimator.raw_score(rows).mean(axis=0)
        assert_allclose(values[0, :, -1], mean, 1e-5, get_tolerance(estimator))


@pytest.mark.parametrize("name", [*zoo.TABLES, "fm dense", "poly2 dense"])
def test_interaction_effects_are_second_differences(name):
    estimator, train, new = zoo.case(name)
    row, background = new[3:4], train[:12]
    label = getattr(estimator, "classes_", [None])[-1]
    parts = estimator.explain_pairs(row, background=background, label=label)
    values = estimator.explain(row, background=background, label=label)
    strengths = estimator.interaction_strengths(row, background=background, label=label)
    actual = {(first, second): value for first, second, value in parts.dropna().to_numpy()}
    left, right = (background.take(indices, axis=0) for indices in np.divmod(np.arange(144), 12))
    for (i, first), (j, second) in itertools.combinations(enumerate(values.columns[:-1]), 2):
        draw_i, draw_j = {i: get_column(left, i)}, {j: get_column(right, j)}
        draws = [{}, draw_i, draw_j, draw_i | draw_j]
        scores = [score_with_draws(estimator, row, drawn)[-1] for drawn in draws]
        expected = np.dot(scores, [1, -1, -1, 1])
        assert actual.get((first, second), 0) == pytest.approx(
            expected, abs=get_tolerance(estimator)
        )
        sizes = [strengths.loc[first, second], strengths.loc[second, first]]
        assert sizes == pytest.approx([abs(expected)] * 2, abs=get_tolerance(estimator))
    assert parts["value"].sum() == pytest.approx(
        values.to_numpy().sum(), abs=get_tolerance(estimator)
    )
    assert parts["value"][:-1].abs().is_monotonic_decreasing
