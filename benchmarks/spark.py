"""Spark training beside one machine's, and beside MLlib's FMClassifier, in one local session.

workers: the test loss and the passes on 2, 8 and 32 partitions, with as many workers and, where it
is one, with the default, against FMClassifier with the same solver. All stop early on the same
twentieth of the training rows.

mllib: both start from the same Parquet files in a warm session, and times include encoding. MLlib
(StringIndexer, OneHotEncoder, FMClassifier with AdamW) runs at each step size and number of
iterations; its time is that of the run with the best test loss. Ours is that of the fewest epochs
that reach this loss.

rounds: the bytes and seconds of the rounds of one epoch.
"""

import itertools
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml import classification as mllib
from pyspark.ml.evaluation import MulticlassClassificationEvaluator
from pyspark.ml.feature import OneHotEncoder, StringIndexer, VectorAssembler
from pyspark.sql import DataFrame, SparkSession, functions

from benchmarks.data import click_log
from benchmarks.data.tables import GENERATED, TARGETS
from benchmarks.measure import log_loss, timed
from benchmarks.options import WORK, add_data, new_parser
from fieldwise import FMClassifier
from fieldwise.solvers.sgd import solver
from fieldwise.solvers.sgd.rounds import RoundTask
from fieldwise.spark import SparkFMClassifier
from fieldwise.spark.encoding import _MAX_SHARD_ENTRIES
from fieldwise.spark.rounds import SparkRound

_N_ROWS, _N_TEST_ROWS, _N_FIELDS = 5_000_000, 500_000, 13
_MODELS = {"frappe": "ffm", GENERATED: "fm"}
_SETTINGS = {"solver": "adagrad", "random_state": 0}


class Case:
    def __init__(self, spark: SparkSession, name: str, folder: Path) -> None:
        self.name, self.target, self.folder = name, TARGETS[name], folder
        self.train = spark.read.parquet(str(folder / "train.parquet"))
        self.test = pq.read_table(folder / "test.parquet")

    def loss(self, local: FMClassifier) -> float:
        return log_loss(self.test[self.target].to_numpy(), local.predict_proba(self.test)[:, 1])

    def fitted(self, frame: DataFrame, **settings: object) -> FMClassifier:
        estimator = SparkFMClassifier(labelCol=self.target, **_SETTINGS, **settings)
        return estimator.fit(frame).to_local()


def compare_workers(case: Case, model: str, counts: list[int]) -> None:
    frame = case.train.withColumn("held", functions.rand(0) < 0.05)
    train, held = (frame.where(frame.held == it).drop("held").toArrow() for it in (False, True))
    is_small = train.num_rows * train.num_columns < _MAX_SHARD_ENTRIES
    alone = FMClassifier(model, **_SETTINGS)
    base = case.loss(alone.fit(train, case.target, eval_set=held))

    def show(label: str, local: FMClassifier) -> None:
        loss, passes = case.loss(local), f"{local.n_iter_} passes, best at {local.best_iteration_}"
        print(f"{case.name} {model}, {label}: {loss:.4f} ({loss / base - 1:+.2%}) in {passes}")

    show("one machine", alone)
    if is_small:
        with mock.patch.object(solver, "_MAX_SEARCH_COST", 0):
            show("one machine without its search", alone.fit(train, case.target, eval_set=held))
    del train, alone
    for count in counts:
        settings = {"model": model, "validationIndicatorCol": "held"}
        parts = frame.repartition(count)
        if is_small:
            show(f"{count} partitions, one worker", case.fitted(parts, **settings))
        show(f"{count} workers", case.fitted(parts, n_workers=count, **settings))


def compare_mllib(case: Case, steps: list[float], iterations: list[int]) -> None:
    few = case.train.limit(2000)  # so that neither pays for starting processes or for compiling
    for n_workers in (1, 2):
        case.fitted(few, model="fm", max_iter=1, n_workers=n_workers, rounds_per_epoch=1)
    _mllib_fit(few, case.target, 0.1, 5)
    test = case.train.sparkSession.read.parquet(str(case.folder / "test.parquet"))
    measure = MulticlassClassificationEvaluator(
        labelCol=case.target, metricName="logLoss", eps=1e-7
    )
    runs = []
    for step, n_iterations in itertools.product(steps, iterations):
        seconds, model = timed(lambda: _mllib_fit(case.train, case.target, step, n_iterations))  # noqa: B023
        runs.append((measure.evaluate(model.transform(test)), seconds))
        figures = f"{runs[-1][0]:.4f} in {seconds:.1f} s"
        print(f"{case.name} MLlib, step {step}, {n_iterations} iterations: {figures}")
    best, its_seconds = min(runs)
    for n_epochs in (1, 2, 3, 4, 6, 8, 12, 16):
        settings = {"model": "fm", "max_iter": n_epochs, "early_stopping": False}
        seconds, local = timed(lambda: case.fitted(case.train, **settings))  # noqa: B023
        if (loss := case.loss(local)) <= best:
            break
    outcome = f"{its_seconds / seconds:.1f}x sooner" if loss <= best else "not reached"
    print(f"{case.name} ours, {n_epochs} epochs: {loss:.4f} in {seconds:.1f} s, {outcome}")
    seconds, local = timed(lambda: case.fitted(case.train, model="fm"))
    print(f"{case.name} ours, defaults: {case.loss(local):.4f} in {seconds:.1f} s")


def _mllib_fit(frame: DataFrame, target: str, step: float, n_iterations: int) -> PipelineModel:
    names = [name for name in frame.columns if name != target]
    indexed, hot = ([f"{name}_{stage}" for name in names] for stage in ("index", "hot"))
    stages = [
        StringIndexer(inputCols=names, outputCols=indexed, handleInvalid="keep"),
        OneHotEncoder(inputCols=indexed, outputCols=hot, handleInvalid="keep"),
        VectorAssembler(inputCols=hot, outputCol="features"),
        mllib.FMClassifier(labelCol=target, stepSize=step, maxIter=n_iterations, seed=0),
    ]
    return Pipeline(stages=stages).fit(frame)


def measure_rounds(case: Case, counts: list[int]) -> None:
    for count in counts:
        sums: Counter[str] = Counter()
        with (
            mock.patch.object(SparkRound, "train", _watch_train(sums)),
            mock.patch.object(RoundTask, "merge", _watch_merge(sums)),
        ):
            settings = {"n_workers": count, "max_iter": 1, "early_stopping": False}
            seconds, local = timed(lambda: case.fitted(case.train, **settings))  # noqa: B023
        n_rounds = sums.pop("rounds")
        means = ", ".join(f"{name} {total / n_rounds:.2f}" for name, total in sums.items())
        print(
            f"{case.name}, {count} workers, {len(local.linear_weights_):,} features: "
            f"{seconds - local.history_[0]['seconds']:.1f} s outside the {n_rounds} rounds; a "
            f"round: {means}",
        )


def _watch_train(sums: Counter[str]):
    train = SparkRound.train

    def watched(round_, task, features):
        began = time.perf_counter()
        with round_.broadcast(features):
            sums["s to broadcast"] += time.perf_counter() - began
        seconds, results = timed(lambda: train(round_, task, features))
        feature_bytes = 4 + sum(array[0].nbytes for array in features)
        sums["rounds"] += 1
        sums["MB broadcast, and collected"] += round_.n_active_features * feature_bytes / 1e6
        sums["MB from all workers"] += round_.n_shard_features * feature_bytes / 1e6
        sums["s to broadcast, train and collect"] += seconds
        return results

    return watched


def _watch_merge(sums: Counter[str]):
    merge = RoundTask.merge

    def watched(*arguments):
        seconds, result = timed(lambda: merge(*arguments))
        sums["s to merge"] += seconds
        return result

    return watched


def _click_files(work: Path) -> Path:
    folder = work / f"{GENERATED}-{_N_FIELDS}-columns"
    if not (folder / "test.parquet").exists():
        folder.mkdir(parents=True, exist_ok=True)
        log = pa.Table.from_batches(click_log.click_batches(_N_ROWS + _N_TEST_ROWS, 0, _N_FIELDS))
        pq.write_table(log[:_N_ROWS], folder / "train.parquet", row_group_size=250_000)
        pq.write_table(log[_N_ROWS:], folder / "test.parquet")
    return folder


def main() -> None:
    parser = new_parser(["workers", "mllib", "rounds"], WORK)
    add_data(parser, required=False)
    parser.add_argument("--sets", nargs="+", default=list(_MODELS), choices=_MODELS)
    parser.add_argument("--workers", nargs="+", type=int, default=[2, 8, 32])
    parser.add_argument("--steps", nargs="+", type=float, default=[0.01, 0.03, 0.1])
    parser.add_argument("--iterations", nargs="+", type=int, default=[10, 30, 100])
    options = parser.parse_args()
    settings = {
        "spark.driver.memory": "6g",
        "spark.driver.maxResultSize": "2g",
        "spark.python.unix.domain.socket.enabled": True,
        "spark.ui.enabled": False,
        "spark.ui.showConsoleProgress": False,
        "spark.log.level": "ERROR",
    }
    spark = SparkSession.builder.master("local[*]").config(map=settings).getOrCreate()
    for name in options.sets:
        case = Case(
            spark, name, _click_files(options.work) if name == GENERATED else options.data / name
        )
        if "workers" in options.parts:
            compare_workers(case, _MODELS[name], options.workers)
        if "mllib" in options.parts:
            compare_mllib(case, options.steps, options.iterations)
        if "rounds" in options.parts:
            measure_rounds(case, options.workers)


if __name__ == "__main__":
    main()
