"""Objects kept in a temporary file."""

import os
import pickle
import tempfile
import weakref
from array import array
from threading import Lock
from typing import Any


class Spool:
    """The file has no name, so the system removes it however the process ends."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="fieldwise-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._starts = array("q")
        self._lock = Lock()

    def __len__(self) -> int:
        return len(self._starts)

    def append(self, item: Any) -> None:
        with self._lock:
            self._starts.append(self._file.seek(0, os.SEEK_END))
            try:
                pickle.dump(item, self._file, protocol=5)
                self._file.flush()
            except OSError as error:
                raise OSError(
                    f"cannot keep rows in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to "
                    "a folder with more room"
                ) from None

    def __getitem__(self, index: int) -> Any:
        with self._lock:
            self._file.seek(self._starts[index])
            return pickle.load(self._file)

    def pop(self) -> Any:
        """Take the last item out, and give its room back."""
        item = self[-1]
        with self._lock:
            self._file.truncate(self._starts.pop())
        return item
