"""Move data and errors between the driver and the executors, within Spark's limits on size."""

import json
import os
import pickle
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import itemgetter
from typing import Any, Self
from weakref import WeakKeyDictionary

import pyarrow as pa
from py4j.protocol import Py4JJavaError
from pyspark import RDD, Broadcast, SparkContext, StorageLevel, TaskContext
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame

from fieldwise.encoding.tables import CellError
from fieldwise.kernels.memory import read_memory_limit
from fieldwise.kernels.threads import split_range
from fieldwise.model.model import ScoreError

PIECE_BYTES = 32 << 20
"""The size of one broadcast, and of one block of a shuffle."""
_MAX_RESULT_BYTES = 128 << 20
_TASK_OVERHEAD_BYTES = 8 << 10
"""Spark adds its own metrics to each task's result."""
_UNCHECKED_TASK_BYTES = 64 << 20
"""So much memory is taken to be there, without asking the executors."""
_TABLE_ROWS = 1 << 16
_USER_ERRORS = (ValueError, TypeError, MemoryError)
_ERROR_TAG = re.compile(r'fieldwise raised (\w+) (".*")$', re.MULTILINE)

_unpickled: WeakKeyDictionary[Broadcast, Any] = WeakKeyDictionary()
"""A process keeps a broadcast for as long as its tasks use it."""


def get_context(frame: DataFrame) -> SparkContext:
    if not isinstance(frame, DataFrame):
        raise TypeError(
            f"expected a Spark data frame, not {type(frame).__name__}: FMClassifier and "
            "FMRegressor take other tables"
        )
    context = frame.sparkSession.sparkContext
    if str(context.master).startswith("local") and "PYSPARK_PYTHON" not in os.environ:
        context.pythonExec = sys.executable  # Spark's default, "python3", may lack fieldwise
    return context


# Limits


def read_size_setting(context: SparkContext, name: str, default: str, unit: str = "b") -> int:
    """Return a size in Spark's configuration, in bytes. A bare number counts in `unit`."""
    text = context.getConf().get(name, default)
    parse = context._jvm.org.apache.spark.network.util.JavaUtils.byteStringAsBytes  # type: ignore[union-attr]
    return parse(text + unit * text.isdigit())


def get_result_limit(context: SparkContext) -> int:
    """Return the bytes that one Spark job may send to the driver, through its Java heap."""
    limit = read_size_setting(context, "spark.driver.maxResultSize", "1g")
    return max(2 * _TASK_OVERHEAD_BYTES, min(_MAX_RESULT_BYTES, limit // 2 or _MAX_RESULT_BYTES))


def require_task_memory(context: SparkContext, n_bytes: int, purpose: str, remedy: str) -> None:
    """Raise `MemoryError` unless each of an executor's tasks can have `n_bytes` in Python."""
    if n_bytes <= _UNCHECKED_TASK_BYTES:
        return
    settings = context.getConf()
    is_local = str(context.master).partition("[")[0] == "local"
    n_cores = context.defaultParallelism if is_local else settings.get("spark.executor.cores", "1")
    n_tasks = max(1, int(n_cores) // int(settings.get("spark.task.cpus", "1")))
    allowed: float = read_size_setting(context, "spark.executor.pyspark.memory", "0", unit="m")
    if not allowed:
        [total] = context.parallelize([0], 1).map(lambda _: read_memory_limit()).collect()
        allowed = total - read_size_setting(context, "spark.executor.memory", "1g", unit="m")
    if n_bytes * n_tasks > allowed:
        raise MemoryError(
            f"{purpose} needs {n_bytes:,} bytes ({n_bytes / 2**30:.1f} GiB) for each of an "
            f"executor's {n_tasks} tasks, and its Python processes have {allowed / 2**30:.1f} GiB "
            f"in all. Raise spark.executor.pyspark.memory or spark.task.cpus, or {remedy}."
        )


# Errors


@contextmanager
def tag_user_errors() -> Iterator[None]:
    """On an executor: tag errors for `unwrap_user_errors`. A data frame has no row numbers."""
    try:
        yield
    except _USER_ERRORS as error:
        kind, text = next(kind for kind in _USER_ERRORS if isinstance(error, kind)), str(error)
        if isinstance(error, CellError):
            text = f"column {error.column!r}: {error.problem}"
        elif isinstance(error, ScoreError):
            text = f"a row {error.problem}"
        raise kind(f"fieldwise raised {kind.__name__} {json.dumps(text)}") from None


@contextmanager
def unwrap_user_errors() -> Iterator[None]:
    """On the driver: raise a tagged error as itself, without Spark's page of tracebacks."""
    try:
        yield
    except (Py4JJavaError, PySparkException) as error:
        if tag := _ERROR_TAG.search(str(error)):
            kind = next(kind for kind in _USER_ERRORS if kind.__name__ == tag[1])
            raise kind(json.loads(tag[2])) from None
        raise


# From the driver to the executors


class LargeBroadcast[T]:
    """A value of any size, broadcast in pieces. A process unpickles it once, not in every task."""

    def __init__(self, context: SparkContext, value: T) -> None:
        payload = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        self.n_bytes = len(payload)
        spans = split_range(len(payload), PIECE_BYTES)
        self._pieces = [context.broadcast(payload[start:stop]) for start, stop in spans]

    @property
    def value(self) -> T:
        if (first := self._pieces[0]) not in _unpickled:
            _unpickled[first] = pickle.loads(b"".join(piece.value for piece in self._pieces))
        return _unpickled[first]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for piece in self._pieces:
            piece.destroy()


# From the executors to the driver


def collect_bounded(rdd: RDD, partition_bytes: float) -> Iterator[Any]:
    """Collect partitions of at most `partition_bytes` each, in as many Spark jobs as it takes."""
    per_job = int(get_result_limit(rdd.context) // (partition_bytes + _TASK_OVERHEAD_BYTES))
    if per_job == 0:
        yield from collect_in_pieces(rdd)
        return
    for span in split_range(rdd.getNumPartitions(), per_job):
        yield from rdd.context.runJob(rdd, lambda items: items, range(*span))


def collect_in_pieces(rdd: RDD) -> Iterator[Any]:
    """Collect partitions of any size. They wait on the executors, pickled, and come in pieces."""
    context, limit = rdd.context, get_result_limit(rdd.context)
    head_bytes = max(_TASK_OVERHEAD_BYTES, limit // rdd.getNumPartitions() - _TASK_OVERHEAD_BYTES)
    payloads = rdd.glom().map(lambda items: pickle.dumps(items, pickle.HIGHEST_PROTOCOL))
    payloads.persist(StorageLevel.MEMORY_AND_DISK)
    try:
        heads = payloads.map(lambda payload: (len(payload), payload[:head_bytes]))
        for partition, (n_bytes, head) in enumerate(collect_bounded(heads, head_bytes)):
            pieces = [head]
            for start in range(len(head), n_bytes, limit):
                piece = payloads.map(itemgetter(slice(start, start + limit)))
                pieces += context.runJob(piece, lambda items: items, [partition])
            yield from pickle.loads(b"".join(pieces))
    finally:
        payloads.unpersist()


# Among the executors


def select_partitions(rdd: RDD, partitions: Sequence[int]) -> RDD:
    """Prune the other partitions. PySpark lacks this, and would start a task for each of them."""
    jvm: Any = rdd.context._jvm
    selected = jvm.PythonUtils.toSeq(list(partitions)).toSet()
    pruned = jvm.org.apache.spark.rdd.PartitionPruningRDD.create(rdd._jrdd.rdd(), selected)
    return RDD(pruned.toJavaRDD(), rdd.context, rdd._jrdd_deserializer)


def map_and_shuffle(
    frame: DataFrame,
    mapper: Callable[[Iterator[pa.Table], int], Iterable[tuple[int, Any]]],
    n_keys: int,
) -> RDD:
    """Map each partition's rows and its number to (key, item) pairs, and shuffle those by key.

    Partition k of the result holds the items with the key k, in no set order.
    """
    names = frame.columns

    def map_partition(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        partition = TaskContext.get().partitionId()  # type: ignore[union-attr]
        tables = (table.rename_columns(names) for table in _combine_batches(batches))
        with tag_user_errors():
            for key, item in mapper(tables, partition):
                payload = pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
                yield pa.record_batch({"key": pa.array([key], pa.int32()), "item": [payload]})

    renamed = frame.toDF(*(f"c{at}" for at in range(len(names))))  # mapInArrow trips over dots
    pairs = renamed.mapInArrow(map_partition, "key int, item binary")
    return pairs.repartitionById(n_keys, "key").rdd.map(lambda row: pickle.loads(row.item))


def _combine_batches(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Spark's batches are too short for the encoder to reach its speed."""
    buffer: list[pa.RecordBatch] = []
    for batch in batches:
        buffer.append(batch)
        if sum(map(len, buffer)) >= _TABLE_ROWS:
            table, buffer = pa.Table.from_batches(buffer), []
            yield table
    if sum(map(len, buffer)):
        yield pa.Table.from_batches(buffer)
