"""Keep NumPy's matrix products on the threads that call them."""

from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController()


def one_blas_thread() -> Any:
    """BLAS threads would spin beside ours, and could change sums with their number."""
    return _libraries().limit(limits=1, user_api="blas")
