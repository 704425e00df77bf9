import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import samples, textbook
from support.quality import loss_of

from fieldwise import FMRegressor, load
from fieldwise.cli import main
from fieldwise.encoding import history
from fieldwise.solvers import dispatch

PAST_ONLY = {"user": "user", "item": "film", "time": "day", "past_only": True}


def dated(n_rows, seed=0):
    table, y, sides = samples.films(n_rows, seed, n_users=20, n_films=30)
    days = np.random.default_rng(seed).integers(90, size=n_rows) + 90 * seed
    return table.assign(day=np.datetime64("2020-01-01") + days), y, sides


def by_name(names, row, field):
    return {name: value for name, value in zip(names, row, strict=True) if value and field in name}


def expected(films, field="(history)"):
    films = set(films) or {"(missing)"}
    return pytest.approx({f"user.{field}={film}": len(films) ** -0.5 for film in films})


@pytest.fixture
def jobs(monkeypatch):
    """The job of each fit, recorded at the last step that all solvers share."""
    seen, attach = [], dispatch.attach_background
    monkeypatch.setattr(
        dispatch, "attach_background", lambda fit, job: seen.append(job) or attach(fit, job)
    )
    return seen


@pytest.mark.parametrize("max_items", [50, 3])
def test_past_only_rows_hold_what_came_strictly_before_them(jobs, max_items, monkeypatch):
    monkeypatch.setattr(history, "MAX_JOINED_ITEMS", max_items)
    table, y, _ = dated(200)
    names = FMRegressor(user_history=PAST_ONLY, n_factors=3).fit(table, y).encoded_names_
    matrix = jobs[0].train.rows.to_matrix(len(names)).toarray()
    in_order = table.sort_values("day", kind="stable")
    for row, (user, _, day) in zip(matrix, table.itertuples(index=False), strict=True):
        films = in_order[(in_order["user"] == user) & (in_order["day"] < day)]["film"].tolist()
        assert by_name(names, row, "(history)") == expected(films[-max_items:])
        assert by_name(names, row, "(last)") == expected(films[-1:], "(last)")


@pytest.mark.parametrize("solver", ["mcmc", "als", "adagrad"])
def test_new_rows_get_the_whole_history_also_after_a_load_and_more_rows(solver, tmp_path):
    (table, y, sides), (later, later_y, _) = dated(400), dated(100, seed=1)
    estimator = samples.regressor(solver=solver, max_iter=20, user_history=("user", "film", "day"))
    estimator.fit(table, y, side_tables=sides).save(tmp_path / "model.fm")
    estimator, later = load(tmp_path / "model.fm"), later.replace({"user": {0: 77}})
    later = later[later["film"].isin(table["film"])]
    estimator.partial_fit(later, later_y[later.index])
    rows = later[:4].assign(user=[1, 77, 78, None])
    both = pd.concat([table, later]).sort_values("day", kind="stable")
    for user, row in zip(rows["user"], estimator.encode(rows).toarray(), strict=True):
        films = both[both["user"] == user]["film"].tolist()
        assert by_name(estimator.encoded_names_, row, "(history)") == expected(films)
        assert by_name(estimator.encoded_names_, row, "(last)") == expected(films[-1:], "(last)")
    assert "day" in estimator.encoded_names_
    predicted = estimator.predict(rows, side_tables=sides)
    assert_allclose(predicted, textbook.public_scores(estimator, rows), atol=1e-4)
    assert_allclose(estimator.explain(rows).sum(axis=1), predicted, atol=1e-4)
    assert_allclose(list(map(estimator.predict_one, rows.to_dict("records"))), predicted, atol=1e-4)


def test_the_samplers_rows_hold_no_history_and_nothing_of_the_targets(jobs):
    table, y, _ = dated(400)
    for targets in (y, y[::-1]):
        estimator = FMRegressor(user_history=("user", "film", "day"), max_iter=2)
        names = estimator.fit(table, targets).encoded_names_
    is_history = np.array([name.startswith(("user.(history)", "user.(last)")) for name in names])
    assert is_history.any()
    assert not is_history[jobs[-1].train.rows.features].any()
    assert_array_equal(jobs[0].train.rows.features, jobs[1].train.rows.features)


@pytest.mark.parametrize("solver", ["mcmc", "als", "adagrad"])
def test_what_users_chose_to_rate_helps_to_predict_their_ratings(solver):
    rng = np.random.default_rng(0)
    user, is_fan = np.repeat(np.arange(1500), 8), rng.random(1500) < 0.5
    film = 2 * rng.integers(20, size=len(user)) + (is_fan[user] ^ (rng.random(len(user)) < 0.1))
    table, y = pd.DataFrame({"user": user, "film": film}), is_fan[user] + rng.normal(size=len(user))
    held = np.arange(len(y)) % 8 < 3
    with_history, without = (
        loss_of(estimator.fit(table[~held], y[~held]), table[held], y[held])
        for estimator in (
            samples.regressor(solver=solver, user_history=option)
            for option in (["user", "film"], None)
        )
    )
    assert with_history < 0.98 * without


def test_training_rows_have_the_features_that_they_get_as_new_rows(jobs):
    table, y, _ = dated(200)
    estimator = samples.regressor(user_history=("user", "film", "day")).fit(table, y)
    trained = jobs[0].train.rows.to_matrix(len(estimator.encoded_names_))
    assert_allclose(trained.toarray(), estimator.encode(table).toarray())


def test_the_command_line_takes_a_history(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table, y, _ = dated(200)
    table.assign(y=y).to_csv("rows.csv", index=False)
    command = "train rows.csv -t y -o m.fm --n-factors 3 --user-history user,film,day --past-only"
    assert main(command.split()) == 0
    assert load("m.fm").user_history == PAST_ONLY
    assert "user.(last)" in load("m.fm").field_names_


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"user_history": "user"}, "must name"),
        ({"user_history": ("user", "user")}, "must name"),
        ({"user_history": ("user", "movie")}, "names 'movie'"),
        ({"user_history": ("user", "film"), "hash_size": 9}, "hash_size"),
        ({"user_history": PAST_ONLY, "solver": "mcmc"}, "solver='adagrad'"),
    ],
)
def test_a_bad_history_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        FMRegressor(**settings).fit(*dated(50)[:2])
