import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import samples, textbook
from support.quality import loss_of

from fieldwise import FMRegressor, load
from fieldwise.solvers import dispatch

SOLVERS = {
    "auto": {"model": "auto", "solver": "auto", "max_iter": 80},
    "als": {"solver": "als"},
    "adagrad": {},
    "ffm": {"model": "ffm"},
}


@pytest.fixture(params=SOLVERS)
def estimator(request):
    return samples.regressor(**SOLVERS[request.param])


@pytest.mark.parametrize("n_rows", [900, 5000], ids=["joined to rows", "read by id"])
def test_a_film_that_no_row_holds_is_scored_by_its_stored_genre(estimator, n_rows, tmp_path):
    table, y, sides = samples.films(n_rows)
    is_old = table["film"] % 4 > 0
    without = loss_of(estimator.fit(table[is_old], y[is_old]), table[~is_old], y[~is_old])
    estimator.fit(table[is_old], y[is_old], side_tables=sides).save(tmp_path / "model.fm")
    assert loss_of(estimator, table[~is_old], y[~is_old]) < 0.8 * without
    assert estimator.feature_names_in_.tolist() == ["user", "film"]
    assert_array_equal(load(tmp_path / "model.fm").predict(table), estimator.predict(table))
    expected = textbook.public_scores(estimator, table[:5])
    assert_allclose(estimator.predict(table[:5]), expected, atol=1e-4)
    alike = sides["film"].query("genre == 'w' and film % 4 > 0")[:5].assign(user=0)
    assert len(set(estimator.predict(alike))) == 5


def test_a_side_table_may_have_extra_ids_lack_some_and_come_in_any_order(estimator):
    table, y, sides = samples.films(3000)
    films = sides["film"]
    extra = pd.DataFrame({"film": [900, 901], "genre": ["w", "x"]})
    partial = pd.concat([extra, films[films["film"] % 3 > 0][::-1]])
    estimator.fit(table, y, side_tables={"film": partial})
    assert samples.feature_names(estimator, {"user": [0] * 3, "film": [3, 4, 901]}) == [
        ["user=0", "film=3", "film.genre=(missing)"],
        ["user=0", "film=4", f"film.genre={films['genre'][4]}"],
        ["user=0", "film=(rare)", "film.genre=x"],
    ]
    assert estimator.score(table, y) > 0.6


def test_side_tables_are_replaced_for_one_call_or_by_partial_fit(estimator):
    table, y, sides = samples.films(3000)
    estimator.fit(table, y, side_tables=sides)
    rows = {"user": [0, 0], "film": ["new", "newer"]}
    newer = {"film": pl.DataFrame({"genre": ["w", "z"], "film": ["new", "newer"]})}
    assert np.ptp(estimator.predict(rows, side_tables=newer)) > 0.1
    assert np.ptp(estimator.predict(rows)) == 0
    both = pd.concat([sides["film"].astype(str), newer["film"].to_pandas()]).set_index("film")
    estimator.partial_fit(*samples.films(3000, seed=1)[:2], side_tables={"film": both})
    assert np.ptp(estimator.predict(rows)) > 0.1


def test_an_eval_set_is_joined_too(estimator):
    table, y, sides = samples.films(3000)
    validation = samples.films(500, seed=1)[:2]
    estimator.fit(table, y, eval_set=validation, side_tables=sides)
    reported = estimator.history_[estimator.best_iteration_ - 1]["validation_loss"]
    assert reported == pytest.approx(loss_of(estimator, *validation), abs=1e-6)


@pytest.mark.parametrize("solver", ["mcmc", "als"])
def test_rows_do_not_carry_the_side_features(solver, monkeypatch):
    jobs, fit = [], dispatch.SOLVERS[solver]
    monkeypatch.setitem(dispatch.SOLVERS, solver, lambda job: jobs.append(job) or fit(job))
    table, y, sides = samples.films(4000)
    sides["film"]["tags"] = [list(range(film % 7, 40)) for film in range(120)]
    samples.regressor(solver=solver, max_iter=10, l2=5).fit(table, y, side_tables=sides)
    assert len(jobs[0].train.rows.features) == 2 * len(table)


@pytest.mark.parametrize(
    ("sides", "message"),
    [
        ({"movie": {"movie": [1], "g": ["a"]}}, "side_tables names 'movie'"),
        ({"film": {"id": [1], "g": ["a"]}}, "needs a column 'film'"),
        ({"film": {"film": [1]}}, "at least one more"),
        ({"film": {"film": [1, 2, 1], "g": list("abc")}}, "the id 1 again in row 3"),
        ({"film": {"film": [1, None], "g": list("ab")}}, "no id in row 2"),
        ([{"film": [1], "g": ["a"]}], "must be a dict"),
    ],
)
def test_a_bad_side_table_is_named(sides, message):
    with pytest.raises((ValueError, TypeError), match=message):
        FMRegressor().fit(*samples.films(100)[:2], side_tables=sides)
