"""Raw tables with their test rows, as `benchmarks.defaults` reads them from a folder.

The folder has NAME/train.parquet and NAME/test.parquet for any of `KNOWN`. Further tables are in
tables/NAME, and tables/index.json gives the target, kind and numeric columns of each.
"""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

KNOWN = {
    "ml100k": {"target": "rating", "kind": "regression", "numeric": ["time", "age", "year"]},
    "ml1m": {"target": "rating", "kind": "regression", "numeric": []},
    "criteo": {"target": "click", "kind": "binary", "numeric": [f"I{n}" for n in range(1, 14)]},
    "amazon": {"target": "ACTION", "kind": "binary", "numeric": []},
    "frappe": {"target": "used", "kind": "binary", "numeric": []},
}


@dataclass(frozen=True)
class RawTable:
    folder: Path
    target: str
    kind: str
    """"regression", "binary" or "multiclass"."""
    numeric: list[str]
    """The columns that are quantities. Only the peers are told."""

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def is_regression(self) -> bool:
        return self.kind == "regression"

    @cached_property
    def train(self) -> tuple[pd.DataFrame, np.ndarray]:
        return self._read("train")

    @cached_property
    def test(self) -> tuple[pd.DataFrame, np.ndarray]:
        return self._read("test")

    def _read(self, part: str) -> tuple[pd.DataFrame, np.ndarray]:
        rows = pd.read_parquet(self.folder / f"{part}.parquet")
        return rows, rows.pop(self.target).to_numpy()

    def predict(self, estimator, rows) -> np.ndarray:
        return estimator.predict(rows) if self.is_regression else estimator.predict_proba(rows)

    def compute_loss(self, predictions: np.ndarray, y: np.ndarray | None = None) -> float:
        """Log loss, or the RMSE of predictions clipped to the training range, on the test rows."""
        y, y_train = self.test[1] if y is None else y, self.train[1]
        if self.is_regression:
            clipped = np.clip(predictions, y_train.min(), y_train.max())
            return float(np.sqrt(np.mean((clipped - y) ** 2)))
        classes = np.searchsorted(np.unique(y_train), y)
        return float(-np.log(np.maximum(predictions[np.arange(len(y)), classes], 1e-15)).mean())


def find_tables(data: Path) -> dict[str, RawTable]:
    known = [RawTable(data / name, **KNOWN[name]) for name in KNOWN if (data / name).is_dir()]
    index = json.loads((data / "tables" / "index.json").read_text())
    further = [RawTable(data / "tables" / name, **facts) for name, facts in index.items()]
    return {table.name: table for table in known + further}
