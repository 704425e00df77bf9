"""Write small models in the current file format, with rows and their scores.

Run this once, when a format is released. Its folder then stays as it is.
"""

import json
from pathlib import Path

import numpy as np

from fieldwise import FMClassifier, FMRegressor
from fieldwise.model.archive import FORMAT_VERSION

N_ROWS = 60
rng = np.random.default_rng(0)
TABLE = {
    "user": rng.choice(["u1", "üser two", "007", "12"], N_ROWS).tolist(),
    "item": rng.choice([5, -900, 10**12], N_ROWS).tolist(),
    "member": (rng.random(N_ROWS) < 0.5).tolist(),
    "price": rng.lognormal(3, 1, N_ROWS).round(2).tolist(),
    "weight": rng.normal(70, 10, N_ROWS).round(1).tolist(),
    "tags": [rng.choice(list("abc"), rng.integers(3)).tolist() for _ in range(N_ROWS)],
}
DAYS = (np.datetime64("2020-01-01") + rng.integers(900, size=N_ROWS)).tolist()
NEW_ROWS = {name: [*cells[:5], None] for name, cells in TABLE.items()}
NEW_ROWS |= {"user": ["u1", "üser two", "007", 12, "unseen", None]}
NEW_ROWS |= {"day": [*map(str, DAYS[:5]), None]}
MATRIX = rng.normal([0, 50, 0], [1, 5, 1000], (N_ROWS, 3)).round(2)
COUNTS = rng.integers(3, size=N_ROWS)

SMALL = {"solver": "adagrad", "n_factors": 3, "max_iter": 5, "l2": 0.1, "random_state": 0}
CASES = {
    "ffm": (FMClassifier("ffm", continuous="weight", **SMALL), TABLE, COUNTS > 0),
    "fm": (FMRegressor("fm", hash_size=8, **SMALL), TABLE | {"day": DAYS}, 10 + 5 * COUNTS),
    "fwfm": (FMClassifier("fwfm", **SMALL), MATRIX, np.array(["a", "b", "c"])[COUNTS]),
    "poly2": (FMRegressor("poly2", loss="poisson", **SMALL | {"solver": "ftrl"}), MATRIX, COUNTS),
}

if __name__ == "__main__":
    folder = Path(__file__).parent / f"format_{FORMAT_VERSION}"
    folder.mkdir(exist_ok=True)
    for name, (estimator, data, y) in CASES.items():
        estimator.fit(data, y).save(folder / f"{name}.fm")
        rows = NEW_ROWS if isinstance(data, dict) else data[:6].tolist()
        expected = {
            "rows": rows,
            "targets": y[:6].tolist(),
            "raw_scores": estimator.raw_score(rows).tolist(),
        }
        (folder / f"{name}.json").write_text(json.dumps(expected) + "\n")
