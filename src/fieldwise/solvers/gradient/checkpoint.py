"""Save a run after each epoch, so that the same fit goes on from there after being killed.

A file's name is a digest of the rows and the settings: a fit never takes up another's work.
"""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from fieldwise.archive import read_archive, write_archive
from fieldwise.training.job import Job

_PATTERN = "*run-*.checkpoint"
"""Also matches the draft that a kill in mid-write leaves."""


class Checkpoint:
    def __init__(self, job: Job, counts: np.ndarray, settings: Any) -> None:
        """`counts` are of the features in all rows, and `settings` are the run's own."""
        assert job.settings.checkpoint is not None
        shape = (
            job.settings.model,
            job.settings.solver,
            job.settings.n_factors,
            job.link,
            job.seed,
            job.settings.eval_metric,
        )
        digest = hashlib.sha256(repr((shape, settings)).encode())
        digest.update(counts.data)
        for examples in filter(None, (job.train, job.validation)):
            for array in (*examples.rows, examples.targets, examples.sample_weight):
                digest.update(b"" if array is None else np.ascontiguousarray(array).data)
        self.path = job.settings.checkpoint / f"run-{digest.hexdigest()[:20]}.checkpoint"

    def read(self) -> dict[str, Any] | None:
        return read_archive(self.path) if self.path.exists() else None

    def write(self, content: dict[str, Any]) -> None:
        write_archive(self.path, content)


def clear_checkpoints(folder: Path) -> None:
    for path in folder.glob(_PATTERN):
        path.unlink()
    with suppress(OSError):  # it holds other files
        folder.rmdir()
