"""Refuse work that would get an executor killed."""

from pyspark import SparkContext

from fieldwise.kernels.memory import read_memory_limit
from fieldwise.spark.transport import configured_bytes

_ALWAYS_FITS = 64 << 20


def require_task_memory(context: SparkContext, n_bytes: int, purpose: str, remedy: str) -> None:
    """Raise `MemoryError` unless each of an executor's tasks can have `n_bytes` in Python."""
    if n_bytes <= _ALWAYS_FITS:
        return
    settings = context.getConf()
    is_local = str(context.master).partition("[")[0] == "local"
    n_cores = context.defaultParallelism if is_local else settings.get("spark.executor.cores", "1")
    n_tasks = max(1, int(n_cores) // int(settings.get("spark.task.cpus", "1")))
    allowed: float = configured_bytes(context, "spark.executor.pyspark.memory", "0", unit="m")
    if not allowed:
        [whole] = context.parallelize([0], 1).map(lambda _: read_memory_limit()).collect()
        allowed = whole - configured_bytes(context, "spark.executor.memory", "1g", unit="m")
    if n_bytes * n_tasks > allowed:
        raise MemoryError(
            f"{purpose} needs {n_bytes:,} bytes ({n_bytes / 2**30:.1f} GiB) for each of an "
            f"executor's {n_tasks} tasks, and its Python processes have {allowed / 2**30:.1f} GiB "
            f"in all. Raise spark.executor.pyspark.memory or spark.task.cpus, or {remedy}."
        )
