"""Seeded implicit feedback with planted tastes."""

import numpy as np
import pandas as pd

from fieldwise import FMRecommender

N_GENRES = 4


def recommender(**settings):
    """Tests stay with one vector width, since each compiles a kernel."""
    return FMRecommender(**{"n_factors": 8, "random_state": 0} | settings)


def plays(n_users=200, n_items=80, per_user=8, seed=0):
    """User `u<n>` and item n have the genre n % 4. Users take their genre, and low ids more."""
    rng, items = np.random.default_rng(seed), np.arange(n_items)
    fits = np.arange(n_users)[:, None] % N_GENRES == items % N_GENRES
    liking = 3.5 * fits - 0.5 * np.log(items + 4) + rng.gumbel(size=fits.shape)
    taken = np.argsort(-liking, axis=1)[:, :per_user]
    users = np.repeat([f"u{number}" for number in range(n_users)], per_user)
    return pd.DataFrame({"user": users, "item": taken.ravel()})


def side_tables(n_users=200, n_items=80):
    users, items = np.arange(n_users), np.arange(n_items)
    return {
        "user": pd.DataFrame({"user": [f"u{n}" for n in users], "taste": genres(users)}),
        "item": pd.DataFrame({"item": items, "genre": genres(items)}),
    }


def genres(numbers):
    return np.array(["folk", "jazz", "pop", "rock"])[np.asarray(numbers) % N_GENRES]


def with_daytimes(table, seed=0):
    """Items 0-3, 8-11 and so on are mostly taken in the morning."""
    is_usual = np.random.default_rng(seed).random(len(table)) < 0.95
    return table.assign(daytime=np.where(is_for_mornings(table["item"]) == is_usual, "am", "pm"))


def is_for_mornings(items):
    return np.asarray(items) // N_GENRES % 2 == 0


def lists_of(table, user="user", item="item"):
    return table.groupby(user, sort=False)[item].agg(list).to_dict()
