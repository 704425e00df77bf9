"""Run kernels on Python threads, so that no threading layer can clash with a fork."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

from joblib import cpu_count

from fieldwise.interrupts import stoppable

Task = TypeVar("Task")
Result = TypeVar("Result")


@cache
def _usable_cores() -> int:
    return cpu_count()  # honours affinity and container quotas


def thread_count(n_jobs: int | None) -> int:
    """The threads that `n_jobs` stands for; negative values count back from the cores."""
    if n_jobs is None:
        limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        return max(1, min(int(limit), _usable_cores())) if limit.isdigit() else _usable_cores()
    return n_jobs if n_jobs > 0 else max(1, _usable_cores() + 1 + n_jobs)


@cache
def _pool(n_threads: int, process: int) -> ThreadPoolExecutor:
    # Keyed by process: a forked child has none of its parent's threads.
    return ThreadPoolExecutor(n_threads, thread_name_prefix="fieldwise")


def run_all(work: Callable[[Task], Result], tasks: Iterable[Task], n_threads: int) -> list[Result]:
    """Apply `work`, which must not itself use threads, to each task; results come in order.

    Ctrl-C or an error drops the tasks that have not begun.
    """
    work, tasks = stoppable(work), list(tasks)
    if n_threads == 1 or len(tasks) < 2:
        return [work(task) for task in tasks]
    return list(_pool(n_threads, os.getpid()).map(work, tasks))


def spans(n_items: int, size: int) -> list[tuple[int, int]]:
    """Cut `range(n_items)` into (start, stop) pieces of at most `size`."""
    size = max(1, size)
    return [(start, min(start + size, n_items)) for start in range(0, n_items, size)]
