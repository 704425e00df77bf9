from math import log2

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fieldwise import random_split, ranking_measures, time_split

PAIRS = st.tuples(st.integers(0, 3), st.integers(0, 6))


def as_table(pairs):
    return {"user": [f"u{user}" for user, _ in pairs], "item": [item for _, item in pairs]}


def textbook(items, relevant, k):
    ranks = [
        rank for rank, item in enumerate(items[:k], 1) if item in relevant - {*items[: rank - 1]}
    ]
    n_ideal = min(k, len(relevant))
    return [
        len(ranks) / k,
        len(ranks) / len(relevant),
        sum(1 / log2(rank + 1) for rank in ranks) / sum(1 / log2(i + 2) for i in range(n_ideal)),
        sum(n_hits / rank for n_hits, rank in enumerate(ranks, 1)) / n_ideal,
    ]


@given(st.lists(PAIRS), st.lists(PAIRS, min_size=1), st.integers(1, 8))
def test_measures_are_the_textbooks(recommended, held_out, k):
    by_user = [
        textbook([i for u, i in recommended if u == user], {i for u, i in held_out if u == user}, k)
        for user in {user for user, _ in held_out}
    ]
    measures = ranking_measures(as_table(recommended), as_table(held_out), k=k)
    assert list(measures) == ["precision", "recall", "ndcg", "map"]
    assert list(measures.values()) == pytest.approx(np.mean(by_user, axis=0))


def log(n_rows=200):
    rng = np.random.default_rng(0)
    days = rng.integers(50, size=n_rows)
    columns = {"row": np.arange(n_rows), "user": rng.integers(40, size=n_rows), "day": days}
    return pd.DataFrame(columns | {"time": np.datetime64("2024-01-01") + days})


@pytest.mark.parametrize("library", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_a_random_split_keeps_the_library_and_every_row(library):
    table = library(log())
    train, test = random_split(table, 0.25, random_state=1)
    assert type(train) is type(test) is type(table)
    rows = [np.asarray(part["row"]).tolist() for part in (train, test)]
    assert len(rows[1]) == 50 and sorted(rows[0] + rows[1]) == list(range(200))
    assert np.asarray(random_split(table, 0.25, random_state=1)[1]["row"]).tolist() == rows[1]
    assert np.asarray(random_split(table, 0.25, random_state=2)[1]["row"]).tolist() != rows[1]


def test_a_split_by_user_leaves_each_a_row_to_train_on():
    train, test = random_split(log(), 0.9, user="user", random_state=0)
    assert set(train["user"]) == set(log()["user"]) and len(test) > 140


@pytest.mark.parametrize("time", ["day", "time", "text"])
def test_a_split_by_time_tests_on_later_rows_only(time):
    table = log().assign(text=lambda frame: frame["time"].astype(str))
    train, test = time_split(table, time, 0.2)
    assert train["day"].max() < test["day"].min() and 30 <= len(test) <= 40
    train, test = time_split(table, time, 0.3, user="user")
    last = train.groupby("user")["day"].max()
    assert (test["day"] > test["user"].map(last)).all() and train["day"].max() > test["day"].min()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: time_split(log(), "when"), "no column 'when'"),
        (lambda: time_split({"day": [1, None, 3]}, "day"), "row 2 .* time is missing"),
        (lambda: time_split({"day": [1] * 9}, "day"), "one time"),
        (lambda: random_split(log(), 20), "test_fraction must be between"),
        (lambda: random_split(log(0)), "no row is left"),
        (lambda: ranking_measures(as_table([]), as_table([])), "held_out has no rows"),
        (lambda: ranking_measures(log(), as_table([(1, 1)])), "recommended has no column 'item'"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
