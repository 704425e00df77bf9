"""Generated tables of awkward shapes and of any size. Each has the target `y`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.data import generated

TARGET = "y"
Random = np.random.Generator


class Shape(NamedTuple):
    make: Callable[[int, Random], dict]
    large_rows: int
    """5 million, or as many as give 50 million cells; a list's items and classes multiply them."""


def _tail(n_ids: int, n_rows: int, rng: Random) -> np.ndarray:
    """Ids from 0, of which a few are frequent and most are rare."""
    return (max(n_ids, 3) * rng.random(n_rows) ** 3).astype(np.int64)


def as_text(ids: np.ndarray) -> pa.Array:
    scrambled = ids * 2_654_435_761 % 2**32  # one to one, and tells nothing of frequency
    return pc.binary_join_element_wise("id", pa.array(scrambled).cast(pa.string()), "-")


def _labels(ids: list[np.ndarray], rng: Random, n_classes: int = 2) -> np.ndarray:
    """From an effect of each id, and a product for the first two columns."""
    first, second, *others = (rng.normal(size=column.max() + 1)[column] for column in ids)
    scores = first * second + (first + sum(others)) / np.sqrt(len(ids))
    scores += rng.logistic(size=len(scores))
    return np.searchsorted(np.quantile(scores, np.arange(1, n_classes) / n_classes), scores)


def _mixed(n_rows: int, rng: Random) -> dict:
    """Ten columns: text ids and whole-number ids that grow with the rows, numbers and a date."""
    sizes = {"user": n_rows // 40, "item": n_rows // 250, "city": 900, "site": 70, "device": 5}
    ids = {name: _tail(size, n_rows, rng) for name, size in sizes.items()}
    seconds = rng.integers(1_700_000_000, 1_705_000_000, n_rows)
    return {name: as_text(column) for name, column in ids.items()} | {
        "shop_id": _tail(3000, n_rows, rng),
        "age": rng.integers(16, 90, n_rows),
        "price": rng.lognormal(3, 1, n_rows).round(2),
        "rating": pa.array(rng.normal(4, 0.5, n_rows).round(3), mask=rng.random(n_rows) < 0.2),
        "time": seconds.astype("datetime64[s]"),
        TARGET: _labels(list(ids.values()), rng),
    }


def _ratings(n_rows: int, rng: Random) -> dict:
    table, y = generated.ratings(n_rows, rng)
    return {**table, TARGET: y.round(2)}


def _id_columns(sizes: np.ndarray, n_rows: int, rng: Random, n_classes: int = 2) -> dict:
    ids = [_tail(size, n_rows, rng) for size in sizes]
    columns = {f"c{number}": as_text(column) for number, column in enumerate(ids)}
    return columns | {TARGET: _labels(ids, rng, n_classes)}


def _wide(n_rows: int, rng: Random) -> dict:
    return _id_columns(np.geomspace(3, 1000, 200), n_rows, rng)


def _classes(n_rows: int, rng: Random) -> dict:
    return _id_columns(np.geomspace(5, 5000, 10), n_rows, rng, n_classes=20)


def _lists(n_rows: int, rng: Random) -> dict:
    """A user, and about 100 of 20,000 tags; one list in 200 has over 500."""
    lengths = rng.lognormal(4.35, 0.72, n_rows).astype(np.int32)
    starts = np.concatenate([[0], np.cumsum(lengths)])
    users, tags = _tail(n_rows // 40, n_rows, rng), _tail(20_000, starts[-1], rng)
    names = as_text(np.arange(20_000)).take(tags)
    return {
        "user": as_text(users),
        "tags": pa.ListArray.from_arrays(starts.astype(np.int32), names),
        TARGET: _labels([users, tags[starts[:-1]]], rng),
    }


def _dense(n_rows: int, rng: Random) -> dict:
    """Ten real columns, off centre and of many scales, which Python gets as a NumPy matrix."""
    numbers = rng.standard_normal((10, n_rows), np.float32)
    scores = numbers[0] * numbers[1] + numbers[2] + rng.logistic(size=n_rows)
    columns = {f"x{power}": (column + 1) * 3.0**power for power, column in enumerate(numbers)}
    return columns | {TARGET: (scores > 0).astype(np.int64)}


def _ids(n_rows: int, rng: Random) -> dict:
    """Two columns in which no text repeats."""
    columns = {name: as_text(rng.permutation(n_rows)) for name in ("visit", "token")}
    return columns | {TARGET: rng.integers(2, size=n_rows)}


def _plays(n_rows: int, rng: Random) -> dict:
    """Implicit feedback: 25 rows for each user and 100 for each item. Users fall into 50 tastes."""
    users = (n_rows // 25 * rng.random(n_rows) ** 1.5).astype(np.int64)
    n_items = max(n_rows // 100, 100)
    items = (_tail(n_items, n_rows, rng) + users % 50 * (n_items // 50)) % n_items
    return {"user": as_text(users), "item": items, TARGET: rng.geometric(0.3, n_rows)}


SHAPES = {
    "mixed": Shape(_mixed, 5_000_000),
    "ratings": Shape(_ratings, 5_000_000),
    "wide": Shape(_wide, 250_000),
    "lists": Shape(_lists, 500_000),
    "dense": Shape(_dense, 5_000_000),
    "ids": Shape(_ids, 5_000_000),
    "classes": Shape(_classes, 250_000),
    "plays": Shape(_plays, 5_000_000),
}
