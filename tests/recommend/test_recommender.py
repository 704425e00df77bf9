import pickle
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.model_selection import GridSearchCV, ShuffleSplit
from support.interactions import (
    genres,
    is_for_mornings,
    lists_of,
    plays,
    recommender,
    side_tables,
    with_daytimes,
)

from fieldwise import FMRecommender, ModelFileError, load, random_split, ranking_measures
from fieldwise.archive import read_archive, write_archive

SEEN = lists_of(plays())
ROCK = pd.DataFrame({"user": "new", "item": [3, 7, 11]})


@pytest.fixture(scope="module")
def plain():
    return recommender().fit(plays())


@pytest.fixture(scope="module")
def with_sides():
    """Its side tables also have four users and four items without interactions."""
    return recommender().fit(with_daytimes(plays()), side_tables=side_tables(204, 84))


def test_lists_leave_out_seen_items_and_come_best_first(plain):
    top = plain.recommend(["u5", "u2"])
    assert list(top.columns) == ["user", "item", "score"]
    assert top["user"].tolist() == ["u5"] * 10 + ["u2"] * 10
    for user, items in lists_of(top).items():
        others = [item for item in plain.items_ if item not in SEEN[user]]
        scores = plain.predict({"user": [user] * len(others), "item": others})
        assert items == np.array(others)[np.argsort(-scores)[:10]].tolist()
    assert set(plain.recommend("u5", exclude_seen=False)["item"]) & set(SEEN["u5"])


def test_lists_are_shorter_if_fewer_items_remain(plain):
    assert len(plain.recommend("u0", n=10**12)) == len(plain.items_) - len(SEEN["u0"])
    free = min(set(plain.items_) - set(SEEN["u0"]))
    assert plain.recommend("u0", candidates=[*SEEN["u0"], free, free])["item"].tolist() == [free]
    assert len(plain.recommend([])) == len(plain.recommend("u0", candidates=[])) == 0


@pytest.mark.parametrize("user", ["u0", "u7", "u202", "stranger"])  # u202 has only a side row
@pytest.mark.parametrize("options", [{}, {"exclude_seen": False}, {"n": 1000}])
def test_recommend_one_matches_recommend(with_sides, user, options):
    table = with_sides.recommend(user, **options)
    assert len(table) >= 10
    assert with_sides.recommend_one(user, **options) == list(
        zip(table["item"], table["score"], strict=True)
    )


def test_recommend_one_refuses_anything_but_one_id(with_sides):
    with pytest.raises(TypeError, match="one id, not a list"):
        with_sides.recommend_one(["u0"])
    with pytest.raises(ValueError, match="the id is missing"):
        with_sides.recommend_one(None)
    with pytest.raises(ValueError, match="n must be"):
        with_sides.recommend_one("u0", n=0)


def test_it_learns_tastes(plain):
    top = plain.recommend(n=5)
    assert np.mean(genres(top["item"]) == genres(top["user"].str[1:].astype(int))) > 0.95
    similar = plain.similar_items([0, 1], n=5)
    assert list(similar.columns) == ["item", "similar", "score"]
    assert (similar["item"] % 4 == similar["similar"] % 4).all()
    assert (similar["item"] != similar["similar"]).all() and similar["score"].between(0.5, 1).all()


def test_vectors_multiply_to_the_scores(with_sides):
    users = ["u1", "u202", "stranger", "new"]
    call = {"context": {"daytime": "am"}, "interactions": ROCK}
    products = with_sides.user_vectors(users, **call) @ with_sides.item_vectors().T
    top = with_sides.recommend(users, n=99, exclude_seen=False, **call)
    scores = top.pivot(index="user", columns="item", values="score").loc[users, with_sides.items_]
    np.testing.assert_allclose(products, scores, atol=1e-5)
    again = with_sides.predict(top.assign(daytime="am"), interactions=ROCK)
    np.testing.assert_allclose(again, top["score"], atol=1e-5)


def test_a_cold_start_user_gets_the_popular_items(plain):
    top, counts = plain.recommend("stranger", n=5), plays()["item"].value_counts()
    np.testing.assert_allclose(top["score"], counts[:5] / 200)
    assert counts[top["item"]].tolist() == counts[:5].tolist()


def test_fold_in_serves_a_new_user_with_no_refit(plain):
    before = plain.recommend("new")
    top = plain.recommend(n=5, interactions=ROCK)
    assert set(top["user"]) == {"new"} and set(genres(top["item"])) == {"rock"}
    assert not set(top["item"]) & set(ROCK["item"])
    assert plain.recommend("new", interactions=ROCK.assign(item=999)).equals(before)


def test_folding_in_a_history_gives_the_vector_that_training_gave():
    table = plays().assign(n=np.arange(1600) % 7 + 1)
    fitted = recommender(weight="n", max_iter=60).fit(table)
    history = table[table["user"] == "u9"]
    twin = fitted.user_vectors("twin", interactions=history.assign(user="twin"))
    np.testing.assert_allclose(twin, fitted.user_vectors("u9"), atol=2e-3)
    more = ROCK.assign(user="u9", n=9)
    whole = fitted.user_vectors("twin", interactions=pd.concat([history, more]).assign(user="twin"))
    np.testing.assert_allclose(fitted.user_vectors("u9", interactions=more), whole, atol=1e-5)


def test_new_users_follow_their_features(with_sides):
    by_call = {"user": {"user": ["new"], "taste": ["jazz"]}}
    for top in (
        with_sides.recommend("u201", 5),
        with_sides.recommend("new", 5, side_tables=by_call),
        with_sides.recommend(pd.DataFrame({"taste": ["jazz"]}), 5),
    ):
        assert set(genres(top["item"])) == {"jazz"}
    assert top["user"].tolist() == [0] * 5
    assert with_sides.recommend("u7", side_tables=by_call).equals(with_sides.recommend("u7"))


def test_new_items_follow_their_features(with_sides):
    new = pd.DataFrame({"item": [900, 901, 902, 903], "genre": genres(range(4))})
    users, stored = ["u0", "u1", "u2", "u3"], [80, 81, 82, 83]
    assert with_sides.recommend(users, 1, stored)["item"].tolist() == stored
    assert with_sides.recommend(users, 1, new)["item"].tolist() == new["item"].tolist()
    assert with_sides.recommend("u1", 1, new.set_index("item"))["item"].tolist() == [901]
    assert with_sides.recommend(users, 1, new[["genre"]])["item"].tolist() == [0, 1, 2, 3]
    everything = with_sides.recommend("u2", 999, side_tables={"item": new})["item"].tolist()
    assert everything.index(902) < everything.index(901) and 80 in everything
    near = with_sides.similar_items(901, 3, side_tables={"item": new})["similar"]
    assert set(genres(near)) == {"jazz"}
    session = {"user": ["new"], "item": [903]}
    top = with_sides.recommend("new", 999, interactions=session, side_tables={"item": new})["item"]
    assert set(genres(top[:5])) == {"rock"} and 903 not in set(top)


def test_scores_by_id_use_the_stored_features(with_sides):
    pairs = pd.DataFrame({"user": "u0", "item": [0, 4, 8]})
    scores = with_sides.predict(pairs)
    assert len(set(scores.round(4))) == 3
    np.testing.assert_allclose(
        with_sides.predict(pairs, side_tables=side_tables()), scores, atol=1e-6
    )
    changed = {"item": {"item": [0, 4, 8], "genre": ["pop"] * 3}}
    assert (with_sides.predict(pairs, side_tables=changed) < scores - 0.1).all()


def test_a_side_table_may_lack_items_and_spell_ids_otherwise():
    items = side_tables(n_items=84)["item"][10:].astype({"item": str})
    fitted = recommender().fit(plays(), side_tables={"item": items})
    assert sorted(fitted.items_) == list(range(84))
    # Items 0 to 9 have no row, and 80 to 83 nothing else.
    for candidates in (range(4, 8), range(80, 84)):
        best = fitted.recommend(["u0", "u1", "u2", "u3"], 1, list(candidates), exclude_seen=False)
        assert best["item"].tolist() == list(candidates)


def test_the_context_steers_the_list(with_sides):
    users = [f"u{number}" for number in range(40)]
    am, pm = (with_sides.recommend(users, 3, context={"daytime": time}) for time in ("am", "pm"))
    assert is_for_mornings(am["item"]).mean() > 0.8 > 0.2 > is_for_mornings(pm["item"]).mean()
    each = with_sides.recommend(pd.DataFrame({"user": "u0", "daytime": ["am", "pm"]}), 3)
    assert list(each.columns) == ["user", "daytime", "item", "score"]
    assert each["item"].tolist() == [*am["item"][:3], *pm["item"][:3]]
    assert with_sides.recommend(["u0", "u0"], 3, context={"daytime": ["am", "pm"]}).equals(each)
    assert with_sides.recommend(users, context={"daytime": "noon"}).equals(
        with_sides.recommend(users)
    )


def test_a_context_counts_where_every_pair_is_observed():
    rng = np.random.default_rng(0)
    table = with_daytimes(
        pd.DataFrame(rng.integers([50, 8], size=(4000, 2)), columns=["user", "item"])
    )
    top = recommender().fit(table).recommend(n=4, exclude_seen=False, context={"daytime": "am"})
    assert is_for_mornings(top["item"]).all()


def test_features_help_items_with_few_interactions():
    train, test = random_split(plays(150, 200, 4), 0.25, user="user", random_state=0)
    with_features = recommender().fit(train, side_tables=side_tables(150, 200))
    assert with_features.score(test) > 1.2 * recommender().fit(train).score(test)


def test_only_recurring_categories_are_inferred_as_context():
    table = with_daytimes(plays()).assign(
        rating=np.arange(1600) % 5, genre=genres(plays()["item"]), order=np.arange(1600).astype(str)
    )
    assert list(recommender(search=False).fit(table)._fit.unused_columns) == [
        "rating",
        "genre",
        "order",
    ]
    named = recommender(context="rating", search=False).fit(table).summary()
    assert "rating   context, 5 ids" in named and "daytime  not used" in named


def test_weights_count_and_their_unit_does_not():
    two = pd.DataFrame({"user": ["a", "a", "b", "b"], "item": [0, 1, 0, 1], "n": [50, 1, 1, 50]})
    table = pd.concat(
        [plays().assign(n=2), two, pd.DataFrame({"user": ["a"], "item": [4], "n": 0})]
    )
    fitted = recommender(weight="n").fit(table)
    top = fitted.recommend(["a", "b"], 3)
    assert genres(top["item"]).tolist() == ["folk"] * 3 + ["jazz"] * 3
    assert 4 in set(fitted.recommend("a", 99)["item"])
    assert (
        recommender(weight="n")
        .fit(table.assign(n=table["n"] * 2.0**900))
        .recommend(["a", "b"], 3)
        .equals(top)
    )


def test_the_search_finds_a_better_penalty_than_a_bad_one():
    train, test = random_split(plays(600, 120, 12), user="user", random_state=0)
    fitted = recommender().fit(train)
    assert len(fitted.history_) > 4 and len({trial["l2"] for trial in fitted.history_}) > 2
    assert fitted.score(test) > 1.1 * recommender(l2=0.01, confidence=40).fit(train).score(test)
    fixed = recommender(l2=7, confidence=2).fit(train)
    assert (fixed.settings_["l2"], fixed.settings_["confidence"], fixed.history_) == (7, 2, [])
    assert recommender(l2=7).fit(train).settings_["l2"] == 7


def test_the_search_lowers_the_rank_of_simple_tastes():
    fitted = FMRecommender(random_state=0).fit(plays(900, 200, 25))
    assert {trial["n_factors"] for trial in fitted.history_} >= {32, 16}
    assert fitted.user_vectors().shape == (900, fitted.settings_["n_factors"] + 1)


def test_evaluate_measures_the_lists_that_recommend_gives():
    train, test = random_split(with_daytimes(plays()), random_state=0)
    fitted = recommender().fit(train)
    strangers = pd.DataFrame({"user": ["x", "u1"], "item": [0, 999], "daytime": "am"})
    more = pd.concat([test, strangers])
    expected = ranking_measures(fitted.recommend(more["user"].unique(), 5), more, k=5)
    expected["lists"] = more["user"].nunique()
    assert fitted.evaluate(pd.concat([more, train]), 5) == pytest.approx(expected)
    assert fitted.evaluate(more, known_only=True) == fitted.evaluate(test, known_only=True)
    assert fitted.evaluate(test, by_context=True)["ndcg"] > 1.1 * fitted.score(test)
    assert fitted.evaluate(test, candidates=[0, 1])["recall"] == 1


def test_threads_do_not_change_the_fit():
    table = pd.DataFrame(
        np.random.default_rng(0).integers(5000, size=(300_000, 2)), columns=["user", "item"]
    )
    one, two = (recommender(n_jobs=n, search=False, max_iter=2).fit(table) for n in (1, 2))
    assert (one.item_vectors() == two.item_vectors()).all()


def test_more_pairs_than_an_int32_counts():
    rng, n_users, n_items = np.random.default_rng(0), 45_000, 50_000
    items = np.append(np.arange(n_items), rng.zipf(1.3, 130_000) % n_items)
    table = pd.DataFrame({"user": np.arange(len(items)) % n_users, "item": items})
    fitted = recommender(search=False, max_iter=2).fit(table)
    fitted.recommend([0, 1], n=5)
    tracemalloc.start()
    try:
        top = fitted.recommend(np.arange(n_users), n=5)
        assert tracemalloc.get_traced_memory()[1] < 100e6  # all scores would take 9 GB
    finally:
        tracemalloc.stop()
    assert len(top) == 5 * n_users and (top["score"][-5000:] != 0).all()
    for user in (0, 44_000, n_users - 1):
        assert fitted.recommend(user, n=5).equals(top[5 * user :][:5].reset_index(drop=True))


def test_results_carry_the_original_ids_in_the_callers_library():
    table = {"who": ["007", "007", "7", "7", "x"], "what": [5, 10**12, 5, 900, 2**62 + 1]}
    fitted = recommender(user="who", item="what").fit(pl.DataFrame(table))
    top = fitted.recommend(pl.DataFrame({"who": ["007"]}))
    assert top.columns == ["who", "what", "score"] and top["what"].to_list() == [900, 2**62 + 1]
    assert fitted.recommend(pa.table({"who": [7]}), 1).to_pylist()[0]["what"] == 10**12
    for users in ("x", {"x"}, np.array(["x"]), pd.Series(["x"]), iter(["x"])):
        assert fitted.recommend(users)["who"].tolist() == ["x"] * 3


@pytest.mark.parametrize(
    "table", [{"user": [1], "item": [1]}, {"user": [1, 2, 3], "item": [4] * 3}]
)
def test_the_smallest_tables_fit(table):
    fitted = recommender().fit(table, side_tables={"item": {"item": table["item"][:1], "x": [1.5]}})
    assert len(fitted.recommend(1)) == 0 and fitted.recommend(9)["score"].tolist() == [1]


@pytest.mark.parametrize("first", [np.uint64(2**63), np.float32(0.1), 0.5])
def test_ids_that_are_no_int64_keep_their_type(first, tmp_path):
    ids = (first + np.arange(3, dtype=np.asarray(first).dtype))[[0, 1, 1, 2]]
    recommender().fit({"user": ids[::-1], "item": ids}).save(tmp_path / "m.fm")
    fitted = load(tmp_path / "m.fm")
    top = fitted.recommend(exclude_seen=False)
    assert set(top["user"]) == set(top["item"]) == set(ids.tolist()) == set(fitted.items_.tolist())
    assert (top["score"] > 0.1).sum() == 3


def test_a_user_whose_factors_vanish_gets_the_popular_items():
    top = recommender(l2=1e9).fit(plays()).recommend(["u0", "stranger"], exclude_seen=False)
    assert top["item"][:10].tolist() == top["item"][10:].tolist()


def test_scikit_learn_can_search_its_settings():
    search = GridSearchCV(
        recommender(confidence=2), {"l2": [1e5, 10]}, cv=ShuffleSplit(1, random_state=0)
    )
    assert search.fit(plays()).best_params_ == {"l2": 10}


def test_saving_and_pickling_keep_everything(with_sides, tmp_path):
    with_sides.save(tmp_path / "m.fm")
    call = {"users": ["u1", "u203", "new", "x"], "context": {"daytime": "pm"}, "interactions": ROCK}
    for twin in (load(tmp_path / "m.fm"), pickle.loads(pickle.dumps(with_sides))):
        assert twin.recommend(**call).equals(with_sides.recommend(**call))
        assert (twin.get_params(), twin.summary()) == (
            with_sides.get_params(),
            with_sides.summary(),
        )


@pytest.mark.parametrize(
    ("part", "name", "damage"),
    [
        ("taken", "columns", lambda array: array + 50),
        ("taken", "columns", lambda array: array[::-1]),
        ("taken", "starts", lambda array: array[:-1]),
        ("items", "vectors", lambda array: array[1:]),
        ("items", "feature_vectors", lambda array: array * np.nan),
        ("users", "vectors", lambda array: array[:, 1:]),
        ("context", "vectors", lambda array: array[1:]),
        ("settings", "l2", lambda value: 0),
    ],
)
def test_a_file_that_does_not_add_up_is_refused(with_sides, tmp_path, part, name, damage):
    with_sides.save(tmp_path / "m.fm")
    content = read_archive(tmp_path / "m.fm")
    content[part][name] = damage(content[part][name])
    write_archive(tmp_path / "bad.fm", content)
    with pytest.raises(ModelFileError, match="is damaged"):
        load(tmp_path / "bad.fm")


GOOD = {"user": ["a", "b", "b"], "item": [1, 2, 3], "n": [1, 2, 3]}


@pytest.mark.parametrize(
    ("settings", "changes", "sides", "message"),
    [
        ({"item": "song"}, {}, None, "no column 'song'; it has 'user', 'item', 'n'"),
        ({"weight": "plays"}, {}, None, "no column 'plays'"),
        ({"context": ["hour"]}, {}, None, "no column 'hour'"),
        ({"context": "user"}, {}, None, "'user' cannot be a context"),
        ({"context": "n"}, {"n": [[1], [2], []]}, None, "a context must be one id"),
        ({"lists": "item.tags"}, {}, None, "lists names 'item.tags'"),
        ({"item": "user"}, {}, None, "must be different columns"),
        ({"l2": 0}, {}, None, "l2 must be a number from 1e-6"),
        ({}, {"user": ["a", None, "b"]}, None, "column 'user', row 2 .* the id is missing"),
        ({}, {"item": [1, 2, np.nan]}, None, "column 'item', row 3 .* the id is missing"),
        ({}, {"item": [[1], [2], [3]]}, None, "'item' holds lists"),
        ({}, dict.fromkeys(GOOD, ()), None, "no rows"),
        ({"weight": "n"}, {"n": [1, -2, 3]}, None, "column 'n', row 2 .* weight is negative"),
        ({"weight": "n"}, {"n": [1, 2, None]}, None, "row 3 .* weight is missing"),
        ({"weight": "n"}, {"n": [0, 0, 0]}, None, "every weight is zero"),
        ({}, {}, {"item": {"item": [1, 2, 1], "x": list("abc")}}, "has the id 1 again in row 3"),
        ({}, {}, {"item": {"item": [8, 9], "x": list("ab")}}, "has none of the ids"),
        ({}, {}, {"n": {"n": [1], "x": ["a"]}}, "only 'user', 'item' can have one"),
    ],
)
def test_bad_training_input_names_its_cause(settings, changes, sides, message):
    with pytest.raises((ValueError, TypeError), match=message):
        recommender(**settings).fit(GOOD | changes, side_tables=sides)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"n": 0}, "n must be a whole number"),
        ({"users": ["u1", None]}, "row 2 .* the id is missing"),
        ({"users": {"person": ["u1"]}}, "users has no column 'user'"),
        ({"users": np.zeros((2, 2))}, "users must be a list"),
        ({"context": {"hour": 3}}, "'hour' is not a context of this model, which has 'daytime'"),
        ({"users": ["u1"], "context": {"daytime": ["am", "pm"]}}, "2 values for 1 users"),
        ({"interactions": {"user": ["u1"]}}, "interactions has no column 'item'"),
        ({"side_tables": {"item": {"item": [1], "x": [1]}}}, "lacks the column 'genre'"),
    ],
)
def test_a_bad_request_names_its_cause(with_sides, call, message):
    with pytest.raises(ValueError, match=message):
        with_sides.recommend(**call)


def test_nothing_is_similar_to_an_unknown_item(plain):
    with pytest.raises(ValueError, match="the item 999 has no interactions"):
        plain.similar_items([1, 999])
