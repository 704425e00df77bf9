"""Write the generated sample: `clicks.csv` to train on, and `new_rows.csv` to predict."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from scipy.special import expit

N_ROWS, N_NEW_ROWS, N_USERS, N_ITEMS = 4000, 20, 40, 30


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


if __name__ == "__main__":
    table, folder = clicks(N_ROWS + N_NEW_ROWS, np.random.default_rng(0)), Path(__file__).parent
    options = pyarrow.csv.WriteOptions(quoting_style="none")
    pyarrow.csv.write_csv(table[:N_ROWS], folder / "clicks.csv", options)
    pyarrow.csv.write_csv(table[N_ROWS:].drop_columns("click"), folder / "new_rows.csv", options)
