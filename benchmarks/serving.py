"""Time scoring and explaining, and check ONNX graphs, on the public tables.

    pip install -r benchmarks/requirements.txt
    python -m benchmarks.serving --data FOLDER
    python -m benchmarks.serving --data FOLDER --parts onnx --runtime /other/venv/bin/python

Models are fitted once, at their defaults or if named for five epochs, and kept in `--work`.

score     frappe's test rows beside CatBoost and LightGBM: one row at a time, and as a pandas batch
          on all cores.
explain   `explain` beside `raw_score`, after a first call of each.
onnx      The largest difference between ONNX Runtime and fieldwise, on test rows of which a tenth
          of the cells are null and a tenth of the ids unseen. `--runtime` is a Python without
          fieldwise. The exit status is 1 if a difference passes 1e-5.
"""

import argparse
import pickle
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.data.tables import PUBLIC_TARGETS
from benchmarks.measure import best_seconds, log_loss, timed
from benchmarks.options import WORK, add_data, new_parser
from benchmarks.peers import boosting
from benchmarks.report import print_table
from fieldwise import FMClassifier, FMRegressor, load
from fieldwise.kernels.threads import resolve_n_jobs

TARGETS = PUBLIC_TARGETS | {"lastfm": "plays"}
NAMED_MODELS = ("linear", "poly2", "fm", "ffm", "fwfm")
_TOLERANCE, _N_SINGLE_ROWS = 1e-5, 5000
_FIVE_EPOCHS = {"solver": "adagrad", "max_iter": 5, "early_stopping": False}
_RUN_GRAPH = """
import importlib.util, pickle, sys, onnxruntime
inputs = pickle.load(sys.stdin.buffer)
values = onnxruntime.InferenceSession(sys.argv[1]).run(None, inputs)[-2]
pickle.dump((values, importlib.util.find_spec("fieldwise") is None), sys.stdout.buffer)
"""


def split(options: argparse.Namespace, name: str, part: str) -> tuple[pd.DataFrame, np.ndarray]:
    table = pd.read_parquet(options.data / name / f"{part}.parquet")
    y = table.pop(TARGETS[name]).to_numpy()
    return table, np.log(y) if name == "lastfm" else y


def model_path(options: argparse.Namespace, name: str, model: str = "auto") -> Path:
    path = options.work / f"{name}{'' if model == 'auto' else '-' + model}.fm"
    if not path.exists():
        kind = FMRegressor if name in ("ml100k", "ml1m", "lastfm") else FMClassifier
        estimator = kind(model, random_state=0, **{} if model == "auto" else _FIVE_EPOCHS)
        sides = None
        if name == "ml1m":
            folder = options.data / name
            sides = {key: pd.read_parquet(folder / f"{key}s.parquet") for key in ("user", "movie")}
        estimator.fit(*split(options, name, "train"), side_tables=sides)
        estimator.save(path, training_state=False)
    return path


def each_call(function: Callable[[object], object], rows: list) -> np.ndarray:
    """The median and the 99th percentile, in microseconds."""
    function(rows[0])
    clock, spans = time.perf_counter_ns, []
    for row in rows:
        start = clock()
        function(row)
        spans.append(clock() - start)
    return np.percentile(spans, [50, 99]) / 1000


def score(options: argparse.Namespace) -> list[list[str]]:
    table, y = split(options, "frappe", "test")
    paths = {"fieldwise": model_path(options, "frappe")}
    for peer, fit in [("CatBoost", boosting.fit_catboost), ("LightGBM", boosting.fit_lightgbm)]:
        paths[peer] = options.work / f"frappe.{peer.lower()}"
        if not paths[peer].exists():
            fit(*split(options, "frappe", "train"), paths[peer], resolve_n_jobs(None))
    ours, rows = load(paths["fieldwise"]), table[:_N_SINGLE_ROWS].to_dict("records")
    catboost = boosting.load_catboost(paths["CatBoost"])
    lightgbm = boosting.load_lightgbm(paths["LightGBM"])
    # LightGBM's raw rows would each need a data frame, so it gets their codes.
    known = zip(table, lightgbm.pandas_categorical, strict=True)
    codes = np.column_stack([pd.Index(ids).get_indexer(table[name]) for name, ids in known])
    tools = {
        "fieldwise": (ours.predict_proba_one, rows, lambda: ours.predict_proba(table)[:, 1]),
        "CatBoost": (
            lambda row: catboost.predict_proba(row, thread_count=1),
            [list(row.values()) for row in rows],
            lambda: catboost.predict_proba(table)[:, 1],
        ),
        "LightGBM": (
            lambda row: lightgbm.predict(row, num_threads=1),
            list(codes[:_N_SINGLE_ROWS, None].astype(float)),
            lambda: lightgbm.predict(table.astype("category")),
        ),
    }

    figures, lines = {}, [["", "row µs", "p99 µs", "batch ms", "test loss"]]
    for tool, (one, inputs, batch) in tools.items():
        loss = log_loss(y, batch())
        figures[tool] = np.append(each_call(one, inputs), 1000 * best_seconds(batch))
        lines.append([tool, *(f"{figure:.2f}" for figure in figures[tool]), f"{loss:.4f}"])
    for peer in ("CatBoost", "LightGBM"):
        ratios = figures[peer] / figures["fieldwise"]
        lines.append([f"{peer} / ours", *(f"{ratio:.1f}x" for ratio in ratios), ""])
    return lines


def cases() -> list[tuple[str, str]]:
    named = [(name, model) for name in ("frappe", "criteo") for model in NAMED_MODELS]
    return [(name, "auto") for name in TARGETS] + named


def explain(options: argparse.Namespace) -> list[list[str]]:
    lines = [["", "predict ms", "explain ms", "ratio", "first explain ms"]]
    for name, model in cases():
        path, table = model_path(options, name, model), split(options, name, "test")[0]
        load(path).explain(table[:1])  # reads the kernels
        estimator = load(path)
        first = timed(partial(estimator.explain, table))[0]
        predicting, explaining = (
            min(timed(partial(method, table))[0] for _ in range(9))
            for method in (estimator.raw_score, estimator.explain)
        )
        times = [f"{1000 * seconds:.1f}" for seconds in (predicting, explaining, first)]
        lines.append(
            [f"{name} {estimator.model_}", *times[:2], f"{explaining / predicting:.1f}x", times[2]]
        )
    return lines


def with_gaps(table: pd.DataFrame) -> pd.DataFrame:
    rng, table = np.random.default_rng(0), table.convert_dtypes()
    for name, cells in table.items():
        draws = rng.random(len(table))
        if pd.api.types.is_integer_dtype(cells):
            cells = cells.mask(draws > 0.9, 10**12)
        elif isinstance(cells.dtype, pd.StringDtype):
            cells = cells.mask(draws > 0.9, "never seen")
        table[name] = cells.mask(draws < 0.1, None)
    return table


def onnx(options: argparse.Namespace) -> list[list[str]]:
    lines = [["", "rows", "largest difference", "MB", "export s", "without fieldwise"]]
    for name, model in cases():
        estimator, test = load(model_path(options, name, model)), split(options, name, "test")[0]
        table, path = pd.concat([test[:3000], with_gaps(test)]), options.work / "model.onnx"
        seconds = timed(partial(estimator.to_onnx, path))[0]
        output = subprocess.check_output(
            [options.runtime, "-I", "-c", _RUN_GRAPH, path],
            input=pickle.dumps(estimator.onnx_inputs(table)),
        )
        values, is_alone = pickle.loads(output)
        ours = getattr(estimator, "predict_proba", estimator.predict)(table)
        options.differences.append(difference := np.abs(values - ours).max())
        size = f"{path.stat().st_size / 1e6:.1f}"
        figures = [f"{len(table):,}", f"{difference:.1e}", size, f"{seconds:.1f}", str(is_alone)]
        lines.append([f"{name} {estimator.model_}", *figures])
    return lines


PARTS = {part.__name__: part for part in (score, explain, onnx)}


def main() -> int:
    parser = new_parser(PARTS, WORK / "serving")
    add_data(parser)
    parser.add_argument("--runtime", default=sys.executable)
    options = parser.parse_args(namespace=argparse.Namespace(differences=[]))
    options.work.mkdir(parents=True, exist_ok=True)
    for part in options.parts:
        print(f"\n{part}")
        print_table(PARTS[part](options))
    return int(not all(difference <= _TOLERANCE for difference in options.differences))


if __name__ == "__main__":
    sys.exit(main())
