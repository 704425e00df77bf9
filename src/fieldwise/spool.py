"""A list of pickled objects in a temporary file, for data that does not fit in memory."""

import os
import pickle
import tempfile
import weakref
from array import array
from threading import Lock
from typing import Any


class Spool:
    """A thread-safe list on disk.

    Its file has no name, so the system removes it however the process ends.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="fieldwise-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array("q")
        self._lock = Lock()

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: int) -> Any:
        with self._lock:
            self._file.seek(self._offsets[index])
            return pickle.load(self._file)

    def append(self, item: Any) -> None:
        with self._lock:
            self._offsets.append(self._file.seek(0, os.SEEK_END))
            try:
                pickle.dump(item, self._file, protocol=5)
                self._file.flush()
            except OSError as error:
                raise OSError(
                    f"cannot keep rows in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to "
                    "a folder with more room"
                ) from None

    def pop(self) -> Any:
        """Remove and return the last item, and free its disk space."""
        item = self[-1]
        with self._lock:
            self._file.truncate(self._offsets.pop())
        return item
