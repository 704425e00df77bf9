"""Let Ctrl-C through at once, whatever native code is running.

Python handles a signal only between the main thread's bytecodes, and one sort or compilation can
take many seconds. So such work runs on a thread of its own while the main thread waits. After a
Ctrl-C nobody waits for it, and it ends at its next `raise_if_cancelled`.
"""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextvars import ContextVar, copy_context
from functools import wraps
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)
_WAIT_SECONDS = 0.1
"""A signal does not end a wait on Windows, nor one that another thread receives."""


def interruptible(work: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`work` may outlive the call, so it must change nothing that its caller goes on using."""

    @wraps(work)
    def waiting(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        raise_if_cancelled()
        # A profiler would see nothing but the wait.
        if threading.current_thread() is not threading.main_thread() or sys.getprofile():
            return work(*arguments, **options)
        abandoned, context = threading.Event(), copy_context()
        context.run(_abandoned.set, abandoned)
        worker = ThreadPoolExecutor(1, thread_name_prefix="fieldwise")
        try:
            outcome = worker.submit(lambda: context.run(work, *arguments, **options))
            while not wait([outcome], _WAIT_SECONDS).done:
                pass
        except BaseException:
            abandoned.set()
            raise
        finally:
            worker.shutdown(wait=not abandoned.is_set())
        try:
            return outcome.result()
        finally:
            del outcome  # or an error would hold the work's memory in a cycle

    return waiting


def raise_if_cancelled() -> None:
    if (abandoned := _abandoned.get()) and abandoned.is_set():
        raise CancelledError


def bind_context(task: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`task` for other threads, where it is abandoned together with this thread's work."""
    context = copy_context()

    def run(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        own = context.copy()
        own.run(raise_if_cancelled)
        return own.run(task, *arguments, **options)

    return run
