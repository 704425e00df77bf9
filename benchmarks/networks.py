"""Measure the networks, from a raw table in memory to test predictions.

    pip install -r benchmarks/requirements.txt
    python -m benchmarks.networks --data FOLDER
    python -m benchmarks.networks --data FOLDER --parts modules --device cuda

deepctr    Our default DeepFM beside DeepCTR-Torch's, with our 16 factors and with its own 4.
table      An FM, and each kind of network on it.
modules    FM and FFM trained and scored through the PyTorch modules, beside the kernels.

Each figure comes from a process of its own, after imports and a small fit to load the kernels.
The loss is log loss, or RMSE on ml100k; loss and time are means over `--seeds`.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.data.tables import PUBLIC_TARGETS
from benchmarks.measure import in_fresh_process, log_loss, timed
from benchmarks.options import add_data, new_parser
from benchmarks.report import print_table

_SETS = ("frappe", "criteo", "ml100k")
_INTEGER_IDS = ("user", "movie")
_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "FM (AdaGrad)": ("FM", {"model": "fm", "solver": "adagrad"}),
    "FNN, frozen": ("FNN", {"freeze_embeddings": True}),
    "FNN, unfrozen": ("FNN", {}),
    "FNN, random embeddings": ("FNN", {"pretrain": False}),
    "DeepFM": ("DeepFM", {}),
    "default (auto)": ("FM", {}),
}

Predict = Callable[[pa.Table, np.ndarray, pa.Table, int], np.ndarray]
"""(training rows, their targets, test rows, seed) -> predictions"""


def _load(folder: Path, split: str) -> tuple[pa.Table, np.ndarray]:
    table, target = pq.read_table(folder / f"{split}.parquet"), PUBLIC_TARGETS[folder.name]
    return table.drop_columns(target), table[target].to_numpy()


def _is_binary(y: np.ndarray) -> bool:
    return bool(y.max() <= 1)


def _estimator(kind: str, y: np.ndarray, **settings: Any) -> Any:
    import fieldwise.nn

    module = fieldwise if kind == "FM" else fieldwise.nn
    return getattr(module, kind + ("Classifier" if _is_binary(y) else "Regressor"))(**settings)


def _predictions(model: Any, test: pa.Table) -> np.ndarray:
    return model.predict_proba(test)[:, 1] if hasattr(model, "classes_") else model.predict(test)


def _ours(name: str, device: str, train: pa.Table, y: np.ndarray, test: pa.Table, seed: int) -> Any:
    kind, settings = _MODELS[name]
    settings = settings if kind == "FM" else settings | {"device": device}
    return _predictions(_estimator(kind, y, random_state=seed, **settings).fit(train, y), test)


def _deepctr(n_factors: int, train: pa.Table, y: np.ndarray, test: pa.Table, seed: int) -> Any:
    from benchmarks.peers import deepctr

    return deepctr.fit_and_predict(train, y, test, _INTEGER_IDS, _is_binary(y), n_factors, seed)


def _formula(
    model: str, device: str | None, train: pa.Table, y: np.ndarray, test: pa.Table, seed: int
) -> Any:
    from fieldwise import nn

    estimator = _estimator("FM", y, model=model, solver="adagrad", random_state=seed)
    if device is None:
        return _predictions(estimator.fit(train, y), test)
    module = nn.FactorizationMachine.from_model(
        nn.fit_on_device(estimator, train, y, device=device)
    )
    scores = nn.encode(estimator, test, device).scores(module.to(device))
    return (scores.sigmoid() if _is_binary(y) else scores).cpu().numpy()


def _measured(predict: Predict, folder: Path, n_seeds: int) -> tuple[float, float]:
    """Mean test loss and seconds."""
    (train, y), (test, truth) = _load(folder, "train"), _load(folder, "test")
    sample = np.random.default_rng(0).choice(len(y), 2000, replace=False)
    predict(train.take(sample), y[sample], test[:100], 0)
    results = []
    for seed in range(n_seeds):
        seconds, predictions = timed(partial(predict, train, y, test, seed))
        error = np.sqrt(np.mean((predictions - truth) ** 2))
        results.append((log_loss(truth, predictions) if _is_binary(y) else error, seconds))
    loss, seconds = np.mean(results, axis=0)
    return loss, seconds


def _compare(options: argparse.Namespace, runners: dict[str, Predict]) -> None:
    """Ratios are to the first runner's time."""
    for dataset in options.datasets:
        arguments = options.data / dataset, options.seeds
        results = {
            name: in_fresh_process(_measured, predict, *arguments, threads=options.threads)
            for name, predict in runners.items()
        }
        first = next(iter(results.values()))[1]
        rows = [
            [name, f"{loss:.4f}", f"{seconds:.2f}", f"{seconds / first:.1f}x"]
            for name, (loss, seconds) in results.items()
        ]
        print_table([[dataset, "test loss", "seconds", "time"], *rows])


def deepctr(options: argparse.Namespace) -> None:
    peers = {f"DeepCTR-Torch, k={k}": partial(_deepctr, k) for k in options.peer_factors}
    _compare(options, {"fieldwise DeepFM": partial(_ours, "DeepFM", "cpu"), **peers})


def table(options: argparse.Namespace) -> None:
    _compare(options, {name: partial(_ours, name, options.device) for name in _MODELS})


def modules(options: argparse.Namespace) -> None:
    for model in ("fm", "ffm"):
        places = {"kernels": None, f"PyTorch on {options.device}": options.device}
        _compare(
            options,
            {f"{model}, {name}": partial(_formula, model, at) for name, at in places.items()},
        )


def main() -> None:
    parts = {part.__name__: part for part in (deepctr, table, modules)}
    parser = new_parser(parts)
    add_data(parser)
    parser.add_argument("--datasets", nargs="+", choices=_SETS, default=_SETS)
    parser.add_argument("--peer-factors", nargs="+", type=int, default=[16, 4])
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
