"""Keep NumPy's matrix products on the threads that call them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from threading import Lock

from threadpoolctl import ThreadpoolController

_lock, _limit, _n_holders = Lock(), ExitStack(), 0


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController()


@contextmanager
def one_blas_thread() -> Iterator[None]:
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
