"""One shape at one size, in each form that an operation takes. Files are made on first use."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

import fieldwise
from benchmarks.data.shapes import SHAPES, TARGET
from benchmarks.measure import run_fieldwise
from fieldwise.atomic import atomic_write

SIZES = ("small", "tenth", "large")
N_FACTORS, EPOCHS, SWEEPS = 7, 2, 6
N_ASKED = 2000
"""Rows, users or items of the operations that take a fixed number of them."""
_GRADIENT = {"n_factors": N_FACTORS, "max_iter": EPOCHS, "early_stopping": False}
SETTINGS: dict[str, dict[str, Any]] = {
    "default": {"max_iter": SWEEPS},
    **{
        model: {"model": model, "solver": "adagrad", **_GRADIENT}
        for model in ("linear", "poly2", "fm", "ffm", "fwfm")
    },
    **{solver: {"model": "fm", "solver": solver, **_GRADIENT} for solver in ("ftrl", "sgd")},
    **{
        solver: {"model": "fm", "solver": solver, "n_factors": N_FACTORS, "max_iter": SWEEPS}
        for solver in ("als", "mcmc")
    },
    **{network: {"max_iter": 1, "early_stopping": False} for network in ("deepfm", "fnn")},
    "recommender": {"weight": TARGET, "n_factors": 23, "max_iter": SWEEPS, "search": False},
}


@dataclass
class Workload:
    shape: str
    size: str
    work: Path

    @property
    def n_rows(self) -> int:
        large = SHAPES[self.shape].large_rows
        return {"small": 1000, "tenth": large // 10, "large": large}[self.size]

    def output(self, suffix: str) -> Path:
        return self.work / f"output{suffix}"

    def file(self, name: str, write: Callable[[Path], object]) -> Path:
        path = self.work / f"{self.shape}-{self.n_rows}" / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as draft:
                write(draft)
        return path

    @property
    def parquet(self) -> Path:
        def write(path: Path) -> None:
            columns = SHAPES[self.shape].make(self.n_rows, np.random.default_rng(0))
            pq.write_table(pa.table(columns), path)

        return self.file("rows.parquet", write)

    @property
    def csv(self) -> Path:
        options = pyarrow.csv.WriteOptions(quoting_style="none")
        return self.file(
            "rows.csv",
            lambda path: pyarrow.csv.write_csv(pq.read_table(self.parquet), path, options),
        )

    @property
    def libffm(self) -> Path:
        command = ["convert", self.parquet, "--target", TARGET, "--min-frequency", 1, "--output"]
        return self.file("rows.ffm", lambda path: run_fieldwise([*command, path]))

    @property
    def libffm_model(self) -> Path:
        """Random weights in libffm's layout, with an index for every tenth row."""

        def write(path: Path) -> None:
            shape = (self.n_rows // 10, 10, 4)
            numbers = np.ones((*shape[:2], 2, 4), np.float32)
            numbers[:, :, 0] = np.random.default_rng(0).normal(0, 0.1, shape)
            path.write_bytes(struct.pack("iiiB", *shape, True) + numbers.tobytes())

        return self.file("libffm.model", write)

    @cached_property
    def frame(self) -> pd.DataFrame:
        """With the target. Lists stay in Arrow: as Python objects they would take gigabytes."""
        return pq.read_table(self.parquet).to_pandas(
            types_mapper=lambda kind: pd.ArrowDtype(kind) if pa.types.is_list(kind) else None
        )

    @cached_property
    def X(self) -> Any:
        table = self.frame.drop(columns=TARGET)
        return np.ascontiguousarray(table) if self.shape == "dense" else table

    @cached_property
    def y(self) -> np.ndarray:
        return self.frame[TARGET].to_numpy()

    @property
    def is_regression(self) -> bool:
        return self.shape == "ratings"

    @cached_property
    def single_rows(self) -> list:
        some = self.X[:N_ASKED]
        rows = some.tolist() if self.shape == "dense" else pa.table(some).to_pylist()
        return rows * (N_ASKED // len(rows))

    def asked(self, column: str) -> pd.DataFrame:
        return self.frame[[column]].drop_duplicates()[:N_ASKED]

    @cached_property
    def side_tables(self) -> dict[str, pd.DataFrame]:
        """A category, a number and a short list for each user and item."""
        rng, tables = np.random.default_rng(0), {}
        for name in ("user", "item"):
            ids = self.frame[name].unique()
            tables[name] = pd.DataFrame(
                {
                    name: ids,
                    "kind": rng.integers(30, size=len(ids)).astype(str),
                    "size": rng.random(len(ids)),
                    "tags": rng.integers(200, size=(len(ids), 3)).tolist(),
                }
            )
        return tables

    def new(self, name: str, **changes: Any) -> Any:
        """An estimator with the settings of that name."""
        settings = SETTINGS[name] | changes
        if name == "recommender":
            return fieldwise.FMRecommender(**settings)
        if self.shape == "ids":
            settings["min_frequency"] = 1  # or none would be kept
        if self.is_regression:
            settings["categorical"] = ["user", "item"]
        task = "Regressor" if self.is_regression else "Classifier"
        if name in ("deepfm", "fnn"):
            from fieldwise import nn

            kind = getattr(nn, {"deepfm": "DeepFM", "fnn": "FNN"}[name] + task)
            return kind(fm=self.new("fm"), **SETTINGS[name])
        return getattr(fieldwise, f"FM{task}")(**settings)

    def model_file(self, name: str) -> Path:
        def write(path: Path) -> None:
            rows = [self.frame] if name == "recommender" else [self.X, self.y]
            self.new(name).fit(*rows).save(path)

        return self.file(f"{name}.fm", write)

    def model(self, name: str) -> Any:
        """Freshly loaded, so that a call pays for whatever the first one builds."""
        return fieldwise.load(self.model_file(name))
