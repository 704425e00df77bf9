"""Move data between the driver and the executors, in pieces that stay below Spark's limits."""

import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any
from weakref import WeakKeyDictionary

import pyarrow as pa
from pyspark import RDD, Broadcast, SparkContext, StorageLevel, TaskContext
from pyspark.sql import DataFrame

from fieldwise.kernels.threads import split_range
from fieldwise.spark.errors import marking_refusals

Emit = Callable[[Iterator[pa.Table], int], Iterable[tuple[int, Any]]]
"""Takes a partition's rows and its number, and gives (key, item) pairs."""

_MOST_JOB_BYTES = 128 << 20
_TASK_BYTES = 8 << 10
"""Spark adds its own figures to each result."""
PIECE_BYTES = 32 << 20
_TABLE_ROWS = 1 << 16


def context_of(frame: DataFrame) -> SparkContext:
    if not isinstance(frame, DataFrame):
        raise TypeError(
            f"expected a Spark data frame, not {type(frame).__name__}: FMClassifier and "
            "FMRegressor take other tables"
        )
    context = frame.sparkSession.sparkContext
    if str(context.master).startswith("local") and "PYSPARK_PYTHON" not in os.environ:
        context.pythonExec = sys.executable  # Spark's default, "python3", may lack fieldwise
    return context


def configured_bytes(context: SparkContext, name: str, default: str, unit: str = "b") -> int:
    """A size in Spark's configuration. A bare number counts in `unit`."""
    text = context.getConf().get(name, default)
    parse = context._jvm.org.apache.spark.network.util.JavaUtils.byteStringAsBytes  # type: ignore[union-attr]
    return parse(text + unit * text.isdigit())


def job_bytes(context: SparkContext) -> int:
    """What one job may send to the driver: it passes through the driver's Java heap."""
    limit = configured_bytes(context, "spark.driver.maxResultSize", "1g")
    return max(2 * _TASK_BYTES, min(_MOST_JOB_BYTES, limit // 2 or _MOST_JOB_BYTES))


def collected(rdd: RDD, partition_bytes: float) -> Iterator[Any]:
    """The items of partitions of at most `partition_bytes` each, in as many jobs as it takes."""
    per_job = int(job_bytes(rdd.context) // (partition_bytes + _TASK_BYTES))
    if per_job == 0:
        yield from fetched(rdd)
        return
    for span in split_range(rdd.getNumPartitions(), per_job):
        yield from rdd.context.runJob(rdd, lambda items: items, range(*span))


def fetched(rdd: RDD) -> Iterator[Any]:
    """The items of partitions of any size. They wait on the executors, and come in pieces."""
    context, n_partitions = rdd.context, rdd.getNumPartitions()
    most = job_bytes(context)
    first = max(_TASK_BYTES, most // n_partitions - _TASK_BYTES)
    packed = rdd.glom().map(lambda items: pickle.dumps(items, pickle.HIGHEST_PROTOCOL))
    packed.persist(StorageLevel.MEMORY_AND_DISK)
    try:
        heads = collected(packed.map(lambda payload: (len(payload), payload[:first])), first)
        for partition, (n_bytes, head) in enumerate(heads):
            pieces = [head]
            for start in range(len(head), n_bytes, most):
                cut = packed.map(itemgetter(slice(start, start + most)))
                pieces += context.runJob(cut, lambda items: items, [partition])
            yield from pickle.loads(b"".join(pieces))
    finally:
        packed.unpersist()


def only(rdd: RDD, partitions: Sequence[int]) -> RDD:
    """Some of the partitions. PySpark lacks this, and would start a task for each of the others."""
    jvm: Any = rdd.context._jvm
    chosen = jvm.PythonUtils.toSeq(list(partitions)).toSet()
    pruned = jvm.org.apache.spark.rdd.PartitionPruningRDD.create(rdd._jrdd.rdd(), chosen)
    return RDD(pruned.toJavaRDD(), rdd.context, rdd._jrdd_deserializer)


def exchanged(frame: DataFrame, emit: Emit, n_keys: int) -> RDD:
    """Partition k holds the items that `emit` gives the key k, in no set order."""

    names = frame.columns

    def send(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        partition = TaskContext.get().partitionId()  # type: ignore[union-attr]
        tables = (table.rename_columns(names) for table in _as_tables(batches))
        with marking_refusals():
            for key, item in emit(tables, partition):
                payload = pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
                yield pa.record_batch({"key": pa.array([key], pa.int32()), "item": [payload]})

    plain = frame.toDF(*(f"c{at}" for at in range(len(names))))  # mapInArrow trips over dots
    sent = plain.mapInArrow(send, "key int, item binary").repartitionById(n_keys, "key")
    return sent.rdd.map(lambda row: pickle.loads(row.item))


def _as_tables(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Spark's batches are too short for the encoder to reach its speed."""
    waiting: list[pa.RecordBatch] = []
    for batch in batches:
        waiting.append(batch)
        if sum(map(len, waiting)) >= _TABLE_ROWS:
            table, waiting = pa.Table.from_batches(waiting), []
            yield table
    if sum(map(len, waiting)):
        yield pa.Table.from_batches(waiting)


class Shipment:
    """An object for the executors. Each process unpacks it once, not once in every task."""

    def __init__(self, context: SparkContext, item: Any) -> None:
        payload = pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
        self.n_bytes = len(payload)
        pieces = split_range(len(payload), PIECE_BYTES)
        self._pieces = [context.broadcast(payload[start:stop]) for start, stop in pieces]

    @property
    def item(self) -> Any:
        if (first := self._pieces[0]) not in _unpacked:
            _unpacked[first] = pickle.loads(b"".join(piece.value for piece in self._pieces))
        return _unpacked[first]

    def __enter__(self) -> "Shipment":
        return self

    def __exit__(self, *_: object) -> None:
        for piece in self._pieces:
            piece.destroy()


_unpacked: WeakKeyDictionary[Broadcast, Any] = WeakKeyDictionary()
"""A process keeps a broadcast for as long as its tasks use it."""
