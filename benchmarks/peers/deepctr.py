"""DeepCTR-Torch's DeepFM, from a raw table to predictions, with early stopping.

It keeps its defaults (layers of 256 and 128, Adam, batches of 256) and its own `EarlyStopping`.
Its columns are prepared by hand: it is told which are ids, ids seen once share a vector, and
numbers are log-scaled and standardised.
"""

import contextlib
import io
import sys
import types
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

_PATIENCE = 2


def _package() -> Any:
    # On import, the package's `utils` would go online to look for a newer version.
    offline = types.SimpleNamespace(check_version=lambda version: None)
    sys.modules.setdefault("deepctr_torch.utils", offline)
    import deepctr_torch

    return deepctr_torch


def fit_and_predict(
    train: pa.Table,
    y: np.ndarray,
    test: pa.Table,
    ids: Collection[str],
    is_binary: bool,
    n_factors: int,
    seed: int,
) -> np.ndarray:
    """The test predictions of the epoch that is best on a tenth of the training rows."""
    package = _package()
    order = np.random.default_rng(seed).permutation(len(y))  # it holds the last rows out
    frames, y = (train.take(order).to_pandas(), test.to_pandas()), y[order]
    columns, encoders = {}, {}
    for field in train.schema:
        name, cells = field.name, frames[0][field.name]
        if pa.types.is_list(field.type):
            columns[name], encoders[name] = _lists(package.inputs, cells, n_factors)
        elif name in ids or pa.types.is_large_string(field.type):
            columns[name], encoders[name] = _ids(package.inputs, cells, n_factors)
        else:
            columns[name], encoders[name] = _numbers(package.inputs, cells)
    rows, new_rows = (
        {name: encode(frame[name]) for name, encode in encoders.items()} for frame in frames
    )
    features, offset = list(columns.values()), 0 if is_binary else y.mean()
    model = package.models.DeepFM(
        features, features, task="binary" if is_binary else "regression", seed=seed
    )
    loss = "binary_crossentropy" if is_binary else "mse"
    model.compile("adam", loss, metrics=[loss])
    stopping = package.callbacks.EarlyStopping(
        f"val_{loss}", patience=_PATIENCE, restore_best_weights=True
    )
    with contextlib.redirect_stdout(io.StringIO()):
        model.fit(
            rows,
            (y - offset).astype(np.float32),
            epochs=50,
            verbose=0,
            validation_split=0.1,
            callbacks=[stopping],
        )
    return offset + model.predict(new_rows, 4096)[:, 0]


Encode = Callable[[pd.Series], np.ndarray]


def _ids(inputs: Any, cells: pd.Series, n_factors: int) -> tuple[Any, Encode]:
    counts = cells.value_counts(dropna=False)
    known = counts.index[counts > 1]
    feature = inputs.SparseFeat(cells.name, len(known) + 1, n_factors)
    return feature, lambda cells: known.get_indexer(cells) + 1


def _lists(inputs: Any, cells: pd.Series, n_factors: int) -> tuple[Any, Encode]:
    known, longest = pd.Index(cells.explode().dropna().unique()), int(cells.map(len).max())

    def encode(cells: pd.Series) -> np.ndarray:
        items = cells.explode()
        places = items.groupby(level=0).cumcount().to_numpy()
        padded = np.zeros((len(cells), max(longest, places.max() + 1)), np.int64)
        padded[items.index, places] = known.get_indexer(items) + 1
        return padded[:, :longest]

    feature = inputs.SparseFeat(cells.name, len(known) + 1, n_factors)
    return inputs.VarLenSparseFeat(feature, longest, "mean"), encode


def _numbers(inputs: Any, cells: pd.Series) -> tuple[Any, Encode]:
    def logs(cells: pd.Series) -> np.ndarray:
        numbers = pd.to_numeric(cells).fillna(0).to_numpy(np.float64)
        return np.sign(numbers) * np.log1p(np.abs(numbers))

    mean, spread = logs(cells).mean(), logs(cells).std()
    return inputs.DenseFeat(cells.name, 1), lambda cells: (logs(cells) - mean) / spread
