import io
import json
from pathlib import Path

import pandas as pd
import pytest
from support.interactions import genres, plays, recommender, side_tables, with_daytimes

from fieldwise import load

TRAIN = "train-recommender plays.csv --n-factors 8 --random-state 0 -o r.fm"


def table(outcome):
    assert outcome.status == 0, outcome.err
    return pd.read_csv(io.StringIO(outcome.out))


def assert_same(printed, expected):
    pd.testing.assert_frame_equal(printed, expected, check_dtype=False, rtol=1e-5)


@pytest.fixture
def fitted(run):
    with_daytimes(plays()).to_csv("plays.csv", index=False)
    side_tables(n_items=84)["item"].to_csv("items.csv", index=False)
    outcome = run(f"{TRAIN} --side-table item=items.csv")
    assert "80 ids, and 4 by features alone" in outcome.out, outcome.err
    return load("r.fm")


def test_it_trains_and_lists_as_python_does(run, fitted):
    sides = {"item": side_tables(n_items=84)["item"]}
    expected = recommender().fit(with_daytimes(plays()), side_tables=sides).recommend(n=3)
    assert_same(table(run("recommend r.fm -n 3")), expected)
    Path("users.csv").write_text("user,daytime\nu1,am\nu1,pm\nstranger,am\n")
    assert_same(table(run("recommend r.fm users.csv")), fitted.recommend(pd.read_csv("users.csv")))
    printed = table(run("recommend r.fm --user u2 --context daytime=pm --no-exclude-seen"))
    assert_same(printed, fitted.recommend("u2", exclude_seen=False, context={"daytime": "pm"}))
    assert_same(table(run("recommend r.fm --similar-to 5")), fitted.similar_items(5))


def test_it_serves_new_users_and_items(run, fitted):
    Path("fresh.csv").write_text("user,item\nnew,3\nnew,7\n")
    Path("new.csv").write_text("item,genre\n900,folk\n903,rock\n")
    assert set(genres(table(run("recommend r.fm --interactions fresh.csv -n 4"))["item"])) == {
        "rock"
    }
    printed = table(run("recommend r.fm --interactions fresh.csv --candidates new.csv"))
    assert printed["item"].tolist() == [903, 900]
    assert (
        run("recommend r.fm --user u0 -n 99 --side-table item=new.csv -o top.parquet").status == 0
    )
    assert {900, 903} < set(pd.read_parquet("top.parquet")["item"])


def test_spaces_and_letter_case_in_files_do_not_count(run, fitted):
    Path("clean.csv").write_text("daytime,user\nam,u1\n")
    Path("typed.csv").write_text("Daytime, User\nam , u1\n")
    assert run("recommend r.fm typed.csv") == run("recommend r.fm clean.csv")
    Path("plays.csv").write_text(Path("plays.csv").read_text().replace("u1,", "u1 ,", 3))
    assert "200 ids" in run(TRAIN).out


def test_split_train_evaluate_and_inspect(run):
    plays().assign(day=range(1600)).to_csv("all.csv", index=False)
    assert run("split all.csv --train=plays.csv --test test.csv --time day --user user").status == 0
    assert (len(pd.read_csv("plays.csv")), len(pd.read_csv("test.csv"))) == (1200, 400)
    assert json.loads(run(f"{TRAIN} --json").out)["n_pairs"] == 1200
    expected = load("r.fm").evaluate("test.csv", k=5)
    metrics = json.loads(run("evaluate r.fm test.csv -k 5 --json").out)
    assert (metrics["ndcg"], metrics["lists"]) == (expected["ndcg"], 200)
    assert "recall@10" in run("evaluate r.fm test.csv").out
    assert "day   not used" in run("inspect r.fm").out


def test_it_ranks_by_a_classifier(run, trained):
    Path("users.csv").write_text("user\nu1\nu2\n")
    Path("items.csv").write_text("item,price\n1,20.5\n2,900\n3,4\n")
    Path("seen.csv").write_text("user,item\nu1,3\n")
    command = "recommend m.fm users.csv --candidates items.csv --context city=x --exclude seen.csv"
    tables = [pd.read_csv(f"{name}.csv") for name in ("users", "items", "seen")]
    call = {"exclude": tables[2], "context": {"city": "x"}, "label": 0}
    expected = load("m.fm").recommend(tables[0], 10, tables[1], **call)
    assert len(expected) == 5
    assert_same(table(run(f"{command} --label 0")), expected)
    assert "needs a file of users, and --candidates" in run("recommend m.fm").err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train-recommender plays.csv --item song -o x.fm", "no column 'song'"),
        ("train-recommender plays.csv --weight daytime -o x.fm", "is not a number"),
        ("train-recommender plays.csv -o plays.csv", "it is an input"),
        ("predict r.fm plays.csv", "use `fieldwise recommend`"),
        ("recommend r.fm items.csv", "no column 'user'"),
        ("recommend r.fm --context am", "must be like daytime=morning"),
        ("recommend r.fm --label 1", "--label does not apply to a recommender"),
        ("recommend r.fm -o r.fm", "it is an input"),
        ("evaluate r.fm plays.csv", "no held-out pair is left"),
        ("split plays.csv --train=x.csv --test x.csv", "must be different files"),
    ],
)
def test_failures_name_their_cause(run, fitted, command, message):
    outcome = run(command)
    assert outcome.status == 1 and message in outcome.err
    assert not list(Path().glob("x.*"))


def test_options_for_another_kind_of_model_are_refused(run, trained):
    plays().to_csv("plays.csv", index=False)
    assert run(TRAIN).status == 0
    assert "--known-only does not apply" in run("evaluate m.fm clicks.csv --known-only").err
    assert "is a recommender" in run("train clicks.csv --continue-from r.fm -o n.fm").err
