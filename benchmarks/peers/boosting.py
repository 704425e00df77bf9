"""CatBoost and LightGBM classifiers on tables of ids, saved so that a new process can load them."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd


def fit_catboost(rows: pd.DataFrame, labels: np.ndarray, path: Path, threads: int) -> None:
    """At its defaults."""
    from catboost import CatBoostClassifier

    model = CatBoostClassifier(verbose=False, allow_writing_files=False, thread_count=threads)
    model.fit(rows, labels, cat_features=list(rows)).save_model(str(path))


def load_catboost(path: Path) -> Any:
    from catboost import CatBoostClassifier

    return CatBoostClassifier().load_model(str(path))


def fit_lightgbm(rows: pd.DataFrame, labels: np.ndarray, path: Path, threads: int) -> None:
    """At its defaults, but for stopping early on the last tenth of the rows."""
    import lightgbm

    rows, cut = rows.astype("category"), len(rows) - len(rows) // 10
    train = lightgbm.Dataset(rows[:cut], labels[:cut])
    lightgbm.train(
        {"objective": "binary", "verbose": -1, "num_threads": threads},
        train,
        num_boost_round=5000,
        valid_sets=[train.create_valid(rows[cut:], labels[cut:])],
        callbacks=[lightgbm.early_stopping(50, verbose=False)],
    ).save_model(path)


def load_lightgbm(path: Path) -> Any:
    import lightgbm

    return lightgbm.Booster(model_file=path)
