"""Write the generated CSV files that the manual's examples read."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from scipy.special import expit

N_ROWS, N_NEW_ROWS, N_USERS, N_ITEMS = 4000, 20, 40, 30
GENRES = np.array(["action", "comedy", "drama", "romance"])
STYLES = np.array(["folk", "jazz", "pop", "rock"])


def clicks(n_rows: int, rng: np.random.Generator) -> pa.Table:
    """Clicks follow a user's taste for an item, the device and the price."""
    tastes = rng.normal(size=(N_USERS, 2)) @ rng.normal(size=(2, N_ITEMS))
    user, item, device = (rng.integers(n_ids, size=n_rows) for n_ids in (N_USERS, N_ITEMS, 3))
    price = rng.lognormal(3, 1, n_rows).round(2)
    score = 1.5 * tastes[user, item] - 0.5 * device - 0.6 * (np.log(price) - 3)
    return pa.table(
        {
            "user": [f"u{number}" for number in user],
            "item_id": 100 + item,
            "device": np.array(["phone", "tablet", "desktop"])[device],
            "price": pa.array(price, mask=rng.random(n_rows) < 0.03),
            "click": (rng.random(n_rows) < expit(score)).astype(int),
        }
    )


def ratings(rng: np.random.Generator, n_users: int = 80, n_movies: int = 60) -> dict[str, pa.Table]:
    """Ratings follow a user's taste for a movie's genres, and the young like action."""
    ages, has_genre = rng.integers(16, 70, n_users), rng.random((n_movies, len(GENRES))) < 0.4
    tastes = rng.normal(0, 0.6, (n_users, len(GENRES))) + np.outer(40 - ages, [0.03, 0, 0, 0])
    user, movie = np.divmod(rng.permutation(n_users * n_movies)[:2000], n_movies)
    score = 3.4 + (tastes @ has_genre.T)[user, movie] + rng.normal(0, 0.5, n_movies)[movie]
    stars = rng.normal(score, 0.5).round().clip(1, 5).astype(int)
    days = np.datetime64("2024-01-01") + np.sort(rng.integers(365, size=len(user)))
    genres = ["|".join(GENRES[has]) for has in has_genre]
    years = rng.integers(1970, 2024, n_movies)
    return {
        "ratings": pa.table({"user": user, "movie": movie, "time": days, "rating": stars}),
        "users": pa.table({"user": range(n_users), "age": ages}),
        "movies": pa.table({"movie": range(n_movies), "year": years, "genres": genres}),
    }


def plays(rng: np.random.Generator, n_users: int = 120, n_songs: int = 80) -> dict[str, pa.Table]:
    """Each user mostly plays songs of one style."""
    style = np.arange(n_songs) % len(STYLES)
    leaning = 3 * (rng.integers(len(STYLES), size=(n_users, 1)) == style) + rng.normal(size=n_songs)
    song = np.argsort(-rng.gumbel(leaning), axis=1)[:, :10].ravel()
    columns = {
        "user": [f"u{number}" for number in np.arange(n_users).repeat(10)],
        "song": song,
        "plays": rng.geometric(0.3, len(song)),
        "daytime": rng.choice(["am", "pm"], len(song)),
    }
    songs = pa.table({"song": range(n_songs), "genre": STYLES[style]})
    return {"plays": pa.table(columns), "songs": songs}


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    table = clicks(N_ROWS + N_NEW_ROWS, rng)
    tables = {"clicks": table[:N_ROWS], "new_rows": table[N_ROWS:].drop_columns("click")}
    options = pyarrow.csv.WriteOptions(quoting_style="none")
    for name, table in (tables | ratings(rng) | plays(rng)).items():
        pyarrow.csv.write_csv(table, Path(__file__).with_name(f"{name}.csv"), options)
