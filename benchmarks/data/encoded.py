"""Encoded data sets, kept in a work folder so that each measuring process only has to read them.

clicks = load_dataset("clicks", data=None, work=work_folder)
X, y = clicks.rows("train")
FMClassifier(model="ffm", fields=clicks.fields).fit(X, y)
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import sparse

from benchmarks.data import one_hot
from benchmarks.data.tables import TARGETS, load_tables


@dataclass(frozen=True)
class Dataset:
    """One-hot rows on disk, in the splits `train`, `validation` and `test`."""

    folder: Path

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def fields(self) -> np.ndarray:
        """The field of each feature."""
        return np.load(self.folder / "fields.npy")

    def features(self, split: str) -> np.ndarray:
        """Each row's feature in each field."""
        return np.load(self.folder / f"{split}-features.npy")

    def labels(self, split: str) -> np.ndarray:
        return np.load(self.folder / f"{split}-labels.npy")

    def rows(self, split: str) -> tuple[sparse.csr_matrix, np.ndarray]:
        """Return a float32 matrix and 0/1 labels."""
        features = self.features(split)
        n_rows, n_fields = features.shape
        starts = np.arange(n_rows + 1, dtype=np.int32) * n_fields
        ones = np.ones(features.size, np.float32)
        X = sparse.csr_matrix((ones, features.ravel(), starts), shape=(n_rows, len(self.fields)))
        return X, self.labels(split)


def load_dataset(name: str, data: Path | str | None, work: Path | str) -> Dataset:
    """Encode a data set into `work/<name>`, unless it is there. Delete that folder to redo it."""
    folder = Path(work).resolve() / name
    if not (folder / "fields.npy").exists():
        tables = load_tables(name, Path(data) if data else None)
        target = TARGETS[name]
        inputs = {split: table.drop_columns(target) for split, table in tables.items()}
        features, fields = one_hot.encode(inputs)
        folder.mkdir(parents=True, exist_ok=True)
        for split, table in tables.items():
            np.save(folder / f"{split}-features.npy", features[split])
            np.save(folder / f"{split}-labels.npy", table[target].to_numpy().astype(np.int8))
        np.save(folder / "fields.npy", fields)  # last, since it marks the folder as complete
    return Dataset(folder)
