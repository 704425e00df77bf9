"""Overlap making items, working on them and using the results, with few of them in memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from fieldwise.interrupts import stoppable

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_order(
    work: Callable[[Item], Result], items: Iterable[Item], n_threads: int, ahead: int | None = None
) -> Iterator[Result]:
    """Yield `work(item)` for each item, while threads work on up to `ahead` of the next ones."""
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(n_threads, thread_name_prefix="fieldwise")
    try:
        for item in items:
            pending.append(pool.submit(stoppable(work), item))
            if len(pending) > (n_threads + 1 if ahead is None else ahead):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
