"""Implicit feedback as tables with the columns `user` and `item`, split into train and test."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from fieldwise import random_split

ITEM_COLUMNS = {"lastfm": "artist", "ml100k": "movie", "ml1m": "movie", "frappe": "item"}
GENERATED = ("tastes", "niches")
FRAPPE_CONTEXTS = ["daytime", "weekday", "isweekend", "homework", "weather", "country", "city"]


class Split(NamedTuple):
    train: pd.DataFrame
    test: pd.DataFrame

    def numbered(self) -> tuple[pd.Index, pd.Index, sparse.csr_matrix]:
        """The users, the items and their pairs in train, as the peers take them."""
        (rows, users), (columns, items) = (
            pd.factorize(self.train[name]) for name in ("user", "item")
        )
        pairs = sparse.csr_matrix(
            (np.ones(len(rows), "f4"), (rows.astype("i4"), columns.astype("i4")))
        )
        return users, items, pairs.sign()


def tables(name: str, data: Path) -> Split:
    """With all of their columns. Of frappe, only the rows of apps that were used."""
    parts = [pd.read_parquet(data / name / f"{part}.parquet") for part in Split._fields]
    parts = [part.rename(columns={ITEM_COLUMNS[name]: "item"}) for part in parts]
    return Split(*(part[part["used"] == 1] if name == "frappe" else part for part in parts))


def pairs(name: str, data: Path | None) -> Split:
    """The test rows are those whose user and item are in train."""
    if name in GENERATED:
        train, test = random_split(_generated(name), random_state=0)
    elif data is None:
        raise FileNotFoundError(f"{name} is read from files: give the folder that holds them")
    else:
        train, test = (part[["user", "item"]] for part in tables(name, data))
    return Split(train, test[test["user"].isin(train["user"]) & test["item"].isin(train["item"])])


def _generated(name: str) -> pd.DataFrame:
    """Users draw items by a softmax, with a long tail of popularity.

    tastes  4,000 users take about 45 of 3,000 items each, by 24 normal factors.
    niches  10,000 users take about 8 of 4,000 items each, from a few of 60 groups.
    """
    rng = np.random.default_rng(7)
    n_users, n_items, usual = (4_000, 3_000, 35) if name == "tastes" else (10_000, 4_000, 6)
    if name == "tastes":
        liking = 0.4 * rng.normal(size=(n_users, 24)) @ rng.normal(size=(24, n_items))
    else:
        shares = rng.dirichlet(np.full(60, 0.025), n_users)
        liking = np.log(shares + 3e-4)[:, rng.integers(60, size=n_items)]
    liking += rng.gumbel(size=liking.shape) - 0.7 * np.log(np.arange(n_items) + 5)
    counts = rng.lognormal(np.log(usual), 0.7, n_users).clip(3, n_items / 4).astype(int)
    items = [
        np.argpartition(-row, count)[:count] for row, count in zip(liking, counts, strict=True)
    ]
    return pd.DataFrame(
        {"user": np.repeat(np.arange(n_users), counts), "item": np.concatenate(items)}
    )
