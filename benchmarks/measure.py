"""Timing, memory and loss, taken the same way for every tool. Memory is read from Linux's /proc."""

import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np

T = TypeVar("T")

MAX_REPEATS = 5
_REPEAT_SECONDS = 1.0


def in_fresh_process(function: Callable[..., T], *arguments: object, threads: int) -> T:
    """Call `function` in a new interpreter, where no earlier run has left memory or threads."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, initializer=_limit_openmp, initargs=(threads,)) as pool:
        return pool.submit(function, *arguments).result()


def _limit_openmp(threads: int) -> None:
    # OpenMP reads this once, when it loads: runners therefore import their tool in the call.
    os.environ["OMP_NUM_THREADS"] = str(threads)


def timed(function: Callable[[], T]) -> tuple[float, T]:
    """Return a call's wall-clock seconds and its result."""
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def repeated(run: Callable[[], T]) -> list[T]:
    """Return the results of a few runs if they are short, and of one if not."""
    deadline = time.perf_counter() + _REPEAT_SECONDS
    results = [run()]
    while len(results) < MAX_REPEATS and time.perf_counter() < deadline:
        results.append(run())
    return results


def best_seconds(function: Callable[[], object]) -> float:
    return min(repeated(lambda: timed(function)[0]))


class PeakMemory:
    """The most resident memory that this process has taken on since the object was made."""

    def __init__(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        self._baseline = self._peak_bytes()

    def megabytes(self) -> float:
        return (self._peak_bytes() - self._baseline) / 1e6

    @staticmethod
    def _peak_bytes() -> int:
        status = Path("/proc/self/status").read_text()
        return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def log_loss(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """Mean loss of P(label = 1), clipped so that a tool that rounds to 0 or 1 stays finite."""
    positive = np.clip(probabilities.astype(np.float64), 1e-7, 1 - 1e-7)
    return float(-np.log(np.where(labels > 0, positive, 1 - positive)).mean())
