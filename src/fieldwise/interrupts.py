"""Long work and the main thread: Ctrl-C stops the work at once, and that thread's end does not.

Python handles a signal only between the main thread's bytecodes, and one sort or compilation can
take many seconds. So such work runs on a thread of its own while the main thread waits. Ctrl-C
cancels it cooperatively: nobody waits for it, and it ends at its next `raise_if_cancelled`.
"""

import sys
import threading
from collections.abc import Callable
from concurrent import futures
from contextvars import ContextVar, copy_context
from functools import wraps
from importlib import import_module

_cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)
_import_lock = threading.Lock()
_POLL_SECONDS = 0.1
"""A signal does not end a wait on Windows, nor if another thread receives it."""


def interruptible[**P, R](work: Callable[P, R]) -> Callable[P, R]:
    """Make Ctrl-C end a call of `work` at once.

    `work` may then outlive the call, so it must change nothing that its caller goes on using.
    """

    @wraps(work)
    def run_and_wait(*args: P.args, **kwargs: P.kwargs) -> R:
        raise_if_cancelled()
        if not _needs_own_thread():
            return work(*args, **kwargs)
        cancelled, context = threading.Event(), copy_context()
        context.run(_cancelled.set, cancelled)
        executor = futures.ThreadPoolExecutor(1, thread_name_prefix="fieldwise")
        try:
            future = executor.submit(lambda: context.run(work, *args, **kwargs))
            while not futures.wait([future], _POLL_SECONDS).done:
                pass
        except BaseException:
            cancelled.set()
            raise
        finally:
            executor.shutdown(wait=not cancelled.is_set())
        try:
            return future.result()
        finally:
            del future  # or an error would hold the work's memory in a reference cycle

    return run_and_wait


def _needs_own_thread() -> bool:
    """Only the main thread handles signals, and a profiler would see nothing but its wait.

    In an exit handler the main thread counts as ended, and executors refuse work.
    """
    main = threading.main_thread()
    return threading.current_thread() is main and main.is_alive() and not sys.getprofile()


def raise_if_cancelled() -> None:
    """Raise `CancelledError` if Ctrl-C has ended the `interruptible` call that this is part of."""
    if (cancelled := _cancelled.get()) and cancelled.is_set():
        raise futures.CancelledError


def bind_context[**P, R](task: Callable[P, R]) -> Callable[P, R]:
    """Bind `task` to this thread's context, so that other threads see its cancellation too."""
    context = copy_context()

    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        copy = context.copy()  # a context can be entered by one thread at a time
        copy.run(raise_if_cancelled)
        return copy.run(task, *args, **kwargs)

    return run


def import_executors() -> None:
    """Import Python's executors, as joblib, Arrow and we do, even if the main thread has ended.

    Call it before a lazy import of those. Each executor's module registers a hook for the main
    thread's end, which Python refuses afterwards. Running the hook at once instead leaves the
    module as an earlier import would have.
    """
    for name in ("concurrent.futures.thread", "concurrent.futures.process"):
        try:
            import_module(name)
        except RuntimeError:
            with _import_lock:
                register = vars(threading)["_register_atexit"]
                vars(threading)["_register_atexit"] = lambda hook: hook()
                try:
                    import_module(name)
                finally:
                    vars(threading)["_register_atexit"] = register
