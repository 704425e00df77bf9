"""The files from which a killed fit resumes.

A file's name is a digest of the rows and the settings, so a fit never resumes another's work.
"""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from fieldwise.archive import Content, ModelFileError, read_archive
from fieldwise.training.job import Job

_PATTERN = "*run-*.checkpoint"
"""Also matches the temporary file that a kill in mid-write leaves."""


def name_checkpoint(job: Job, description: str, arrays: Iterable[np.ndarray | None]) -> Path:
    """The file for the job's rows. `description` and `arrays` hold all else that matters."""
    assert job.settings.checkpoint is not None
    arrays, digest = list(arrays), hashlib.sha256(description.encode())
    for examples in filter(None, (job.train, job.validation)):
        arrays += [*examples.rows, examples.targets, examples.sample_weight]
    for array in arrays:
        digest.update(b"" if array is None else np.ascontiguousarray(array).data)
    return job.settings.checkpoint / f"run-{digest.hexdigest()[:20]}.checkpoint"


def read_checkpoint(path: Path) -> Content | None:
    """None if there is no such file or it is damaged, since the work can be done again."""
    try:
        return read_archive(path)
    except FileNotFoundError, ModelFileError:
        return None


def clear_checkpoints(folder: Path) -> None:
    for path in folder.glob(_PATTERN):
        path.unlink()
    with suppress(OSError):  # it holds other files
        folder.rmdir()
