"""Measure the networks, from a raw table in memory to test predictions.

    pip install -r benchmarks/requirements.txt
    python -m benchmarks.networks --data FOLDER
    python -m benchmarks.networks --data FOLDER --parts modules --device cuda

deepctr    Our default DeepFM beside DeepCTR-Torch's, with our 16 factors and with its own 4.
table      An FM, and each kind of network on it.
modules    FM and FFM trained and scored through the PyTorch modules, beside the kernels.
transform  Embedding and predicting a table at its size and at ten times that.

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

from benchmarks.measure import PeakMemory, best_seconds, in_fresh_process, log_loss, timed
from benchmarks.report import print_table

TARGETS = {"frappe": "used", "criteo": "click", "ml100k": "rating"}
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
    table, target = pq.read_table(folder / f"{split}.parquet"), TARGETS[folder.name]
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


def _scaling(folder: Path, copies: int) -> list[str]:
    train, y = _load(folder, "train")
    model = _estimator("DeepFM", y, max_iter=1, early_stopping=False).fit(train, y)
    rows, memory = pa.concat_tables([train] * copies), PeakMemory()
    seconds = [best_seconds(partial(method, rows)) for method in (model.transform, model.predict)]
    sizes = [4e-6 * len(rows) * len(model.get_feature_names_out()), memory.megabytes()]
    return [f"{len(rows):,}", *(f"{one:.3f}" for one in seconds), *(f"{one:.0f}" for one in sizes)]


def transform(options: argparse.Namespace) -> None:
    header = ["", "rows", "transform s", "DeepFM predict s", "result MB", "peak MB"]
    rows = [
        [name, *in_fresh_process(_scaling, options.data / name, copies, threads=options.threads)]
        for name in options.datasets
        for copies in (1, 10)
    ]
    print_table([header, *rows])


def main() -> None:
    parts = {part.__name__: part for part in (deepctr, table, modules, transform)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, help="holds NAME/train.parquet")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--datasets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--peer-factors", nargs="+", type=int, default=[16, 4])
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
