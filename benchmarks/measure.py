"""Timing, memory and loss, taken the same way for every tool. Memory is read from Linux's /proc."""

import ctypes
import gc
import multiprocessing
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

MAX_REPEATS = 5
_REPEAT_SECONDS = 1.0
# A process starts with its parent's peak memory, so a command gets a small parent.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call([sys.executable, *sys.argv[1:]], stdout=2)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start, used.ru_utime, used.ru_maxrss * 1024 / 1e6)
sys.exit(status)
"""


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    """In user mode, over all threads."""
    megabytes: float
    """Peak resident memory."""


def in_fresh_process[T](function: Callable[..., T], *arguments: object, threads: int) -> T:
    """Call `function` in a new interpreter, where no earlier run has left memory or threads."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, initializer=_limit_openmp, initargs=(threads,)) as pool:
        return pool.submit(function, *arguments).result()


def _limit_openmp(threads: int) -> None:
    # OpenMP reads this once, when it loads: runners therefore import their tool in the call.
    os.environ["OMP_NUM_THREADS"] = str(threads)


def timed[T](function: Callable[[], T]) -> tuple[float, T]:
    """Return a call's wall-clock seconds and its result."""
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def repeated[T](run: Callable[[], T]) -> list[T]:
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


def usage_of(function: Callable[[], object]) -> Usage:
    """Memory that earlier calls freed is first given back, so that it hides nothing."""
    gc.collect()
    pa.default_memory_pool().release_unused()
    ctypes.CDLL(None).malloc_trim(0)
    memory, before = PeakMemory(), resource.getrusage(resource.RUSAGE_SELF).ru_utime
    seconds, _ = timed(function)
    cpu_seconds = resource.getrusage(resource.RUSAGE_SELF).ru_utime - before
    return Usage(seconds, cpu_seconds, memory.megabytes())


def run_fieldwise(arguments: list) -> Usage:
    """Run a command, from the interpreter's start to its exit."""
    return _run_python(["-m", "fieldwise", *arguments], {})


def run_script(code: str, **variables: str) -> Usage:
    return _run_python(["-c", code], variables)


def _run_python(arguments: list, variables: dict[str, str]) -> Usage:
    # An installed package has its bytecode on disk.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | variables
    command = [sys.executable, "-c", _LAUNCHER, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    if process.returncode:
        raise RuntimeError(process.stderr)
    return Usage(*map(float, process.stdout.split()))


def log_loss(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """Mean loss of P(label = 1), clipped so that a tool that rounds to 0 or 1 stays finite."""
    positive = np.clip(probabilities.astype(np.float64), 1e-7, 1 - 1e-7)
    return float(-np.log(np.where(labels > 0, positive, 1 - positive)).mean())
