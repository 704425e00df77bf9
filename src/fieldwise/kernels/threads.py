"""Run kernels on Python threads, so that no threading layer can clash with a fork.

Overlap making items, working on them and using the results, with few of them in memory.

Keep NumPy's matrix products on the threads that call them."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from threading import Lock
from typing import TypeVar

from joblib import cpu_count
from threadpoolctl import ThreadpoolController

from fieldwise.interrupts import bind_context

Task = TypeVar("Task")
Result = TypeVar("Result")


@cache
def _usable_cores() -> int:
    return cpu_count()  # honours affinity and container quotas


def resolve_n_jobs(n_jobs: int | None) -> int:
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
    work, tasks = bind_context(work), list(tasks)
    if n_threads == 1 or len(tasks) < 2:
        return [work(task) for task in tasks]
    return list(_pool(n_threads, os.getpid()).map(work, tasks))


def split_range(n_items: int, size: int) -> list[tuple[int, int]]:
    """Cut `range(n_items)` into (start, stop) pieces of at most `size`."""
    size = max(1, size)
    return [(start, min(start + size, n_items)) for start in range(0, n_items, size)]


Item = TypeVar("Item")


def map_in_order(
    work: Callable[[Item], Result], items: Iterable[Item], n_threads: int, ahead: int | None = None
) -> Iterator[Result]:
    """Yield `work(item)` for each item, while threads work on up to `ahead` of the next ones."""
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(n_threads, thread_name_prefix="fieldwise")
    try:
        for item in items:
            pending.append(pool.submit(bind_context(work), item))
            if len(pending) > (n_threads + 1 if ahead is None else ahead):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


_lock, _limit, _n_holders = Lock(), ExitStack(), 0


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """BLAS threads would spin beside ours, and could change sums with their number.

    The limit is the process's, so of calls that overlap, the last to end lifts it.
    """
    global _n_holders
    with _lock:
        if _n_holders == 0:
            _limit.enter_context(_libraries().limit(limits=1, user_api="blas"))
        _n_holders += 1
    try:
        yield
    finally:
        with _lock:
            _n_holders -= 1
            if _n_holders == 0:
                _limit.close()
