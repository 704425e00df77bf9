"""Measure operations, and keep each result in a file of its own."""

import json
import os
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

from numba.core.event import install_recorder  # noqa: TID251

from benchmarks.cache import cached
from benchmarks.measure import Usage, repeated, run_fieldwise, run_script, usage_of
from benchmarks.operations.catalogue import OPERATIONS, Peer, Prepare, Task
from benchmarks.operations.workload import SIZES, Workload

_MOST_TENTH_SECONDS = 5


class Case(NamedTuple):
    operation: str
    shape: str
    is_peer: bool = False

    @property
    def peer(self) -> Peer | None:
        return OPERATIONS[self.operation].shapes[self.shape]

    @property
    def prepare(self) -> Prepare:
        return self.peer.prepare if self.is_peer else OPERATIONS[self.operation].prepare

    def is_too_slow(self, work: Path, size: str) -> bool:
        tenth = size == "large" and self.result(work, "tenth")
        return bool(tenth) and tenth.cpu_seconds > _MOST_TENTH_SECONDS

    def path(self, work: Path, size: str) -> Path:
        tool = self.peer.name if self.is_peer else "fieldwise"
        return work / "results" / f"{self.operation} - {self.shape} - {size} - {tool}.json"

    def result(self, work: Path, size: str) -> Usage | None:
        path = self.path(work, size)
        return Usage(*json.loads(path.read_text())) if path.exists() else None


def measure(cases: list[Case], size: str, work: Path) -> list[str]:
    """Return what failed. The cases share a shape, and a process so that its rows are read once."""
    _silence()
    failures = []
    load, warm_up = (Workload(cases[0].shape, name, work) for name in (size, SIZES[0]))
    for case in cases:
        path = case.path(work, size)
        try:
            _usage(case.prepare(warm_up))
            seconds, *_ = cached(path, partial(_best, case, load), refresh=True)
            print(f"{path.stem}: {seconds:.3f} s", file=sys.stderr)
        except Exception as error:
            failures.append(f"{path.stem}: {error!r}")
    return failures


def prepare(cases: list[Case], size: str, work: Path) -> None:
    """Write the rows, fit the models and compile the kernels that `measure` needs."""
    _silence()
    load, warm_up = (Workload(cases[0].shape, name, work) for name in (size, SIZES[0]))
    for case in cases:
        _usage(case.prepare(warm_up))
        case.prepare(load)


def _silence() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # the peers print from C++
    os.environ["TQDM_DISABLE"] = "1"
    warnings.simplefilter("ignore")


def _usage(task: Task) -> Usage:
    if isinstance(task, str):
        return run_script(task)
    return usage_of(task) if callable(task) else run_fieldwise(task)


def _best(case: Case, load: Workload) -> Usage:
    def once() -> Usage:
        task = case.prepare(load)
        with install_recorder("numba:compile") as compiled:
            usage = _usage(task)
        # More rows may call for kernels that the warm-up did not.
        return once() if compiled.buffer else usage

    return min(repeated(once))
