"""Run kernels in parallel on Python threads, so that no threading layer can clash with a fork."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from threading import Lock, Thread
from typing import Any

from joblib import cpu_count
from threadpoolctl import ThreadpoolController

from fieldwise.interrupts import bind_context

_blas_lock, _blas_limit, _n_blas_holders = Lock(), ExitStack(), 0


def resolve_n_jobs(n_jobs: int | None) -> int:
    """The number of threads that `n_jobs` stands for; negative values count back from the cores."""
    if n_jobs is None:
        limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        return max(1, min(int(limit), _count_cores())) if limit.isdigit() else _count_cores()
    return n_jobs if n_jobs > 0 else max(1, _count_cores() + 1 + n_jobs)


@cache
def _count_cores() -> int:
    return cpu_count()  # honours affinity and container quotas


def split_range(n_items: int, size: int) -> list[tuple[int, int]]:
    """Cut `range(n_items)` into (start, stop) chunks of at most `size`."""
    size = max(1, size)
    return [(start, min(start + size, n_items)) for start in range(0, n_items, size)]


def run_all[T, R](work: Callable[[T], R], tasks: Iterable[T], n_threads: int) -> list[R]:
    """A parallel map: `work(task)` for each task, in order. `work` must not itself use threads.

    Ctrl-C or an error drops the tasks that have not begun.
    """
    work, tasks = bind_context(work), list(tasks)
    if n_threads == 1 or len(tasks) < 2:
        return [work(task) for task in tasks]
    pool = _get_shared_pool(n_threads, os.getpid())
    futures = [pool.submit(work, task) for task in tasks]
    try:
        return [future.result() for future in futures]
    except BaseException:
        while futures:  # emptied, or the error would hold the results in a reference cycle
            futures.pop().cancel()
        raise


def run_concurrently[R](tasks: Sequence[Callable[[], R]], n_threads: int) -> list[R]:
    """Run a few long tasks on threads of their own, so that each may call `run_all`."""
    if n_threads == 1 or len(tasks) < 2:
        return [task() for task in tasks]
    return list(map_in_order(lambda task: task(), tasks, n_threads, ahead=len(tasks)))


def map_in_order[T, R](
    work: Callable[[T], R], items: Iterable[T], n_threads: int, ahead: int | None = None
) -> Iterator[R]:
    """A lazy parallel map: yield `work(item)` while threads work on up to `ahead` further items.

    It overlaps making items, working on them and using the results, with few of them in memory.
    """
    pending: deque[Future[R]] = deque()
    pool = _ThreadPool(n_threads)
    try:
        for item in items:
            pending.append(pool.submit(bind_context(work), item))
            if len(pending) > (n_threads + 1 if ahead is None else ahead):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
        pool.close()


class _ThreadPool:
    """A `ThreadPoolExecutor` that goes on working after the main thread has ended.

    The executor then refuses work, although Python waits for other threads, and one may be in the
    middle of a fit. From then on, tasks go to a backlog, whose threads end whenever it is empty,
    so that they never keep the process alive.
    """

    def __init__(self, n_threads: int) -> None:
        self._executor = ThreadPoolExecutor(n_threads, thread_name_prefix="fieldwise")
        self._backlog: deque[tuple[Future[Any], Callable[[Any], Any], Any]] = deque()
        self._n_spare_threads = n_threads
        self._lock = Lock()

    def submit[T, R](self, work: Callable[[T], R], task: T) -> Future[R]:
        try:
            return self._executor.submit(work, task)
        except RuntimeError as error:
            if not str(error).startswith("cannot schedule new futures"):
                raise
        self._executor.shutdown()  # its last tasks come first, and count against `n_threads`
        future: Future[R] = Future()
        with self._lock:
            if self._n_spare_threads:
                Thread(target=self._drain_backlog, name="fieldwise").start()
                self._n_spare_threads -= 1
            self._backlog.append((future, work, task))
        return future

    def close(self) -> None:
        """Let idle threads end, without waiting for busy ones."""
        self._executor.shutdown(wait=False)

    def _drain_backlog(self) -> None:
        while True:
            with self._lock:
                if not self._backlog:
                    self._n_spare_threads += 1
                    return
                future, work, task = self._backlog.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work(task))
                except BaseException as error:
                    future.set_exception(error)


@cache
def _get_shared_pool(n_threads: int, process_id: int) -> _ThreadPool:
    """The process is part of the key, since a forked child has none of its parent's threads."""
    return _ThreadPool(n_threads)


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Keep NumPy's matrix products on the threads that call them.

    BLAS threads would spin beside ours, and their number could change the rounding of sums. The
    limit is process-wide, so of calls that overlap, the last to end lifts it.
    """
    global _n_blas_holders
    with _blas_lock:
        if _n_blas_holders == 0:
            _blas_limit.enter_context(_find_thread_libraries().limit(limits=1, user_api="blas"))
        _n_blas_holders += 1
    try:
        yield
    finally:
        with _blas_lock:
            _n_blas_holders -= 1
            if _n_blas_holders == 0:
                _blas_limit.close()


@cache
def _find_thread_libraries() -> ThreadpoolController:
    return ThreadpoolController()
