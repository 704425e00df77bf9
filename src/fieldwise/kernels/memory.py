"""Memory: check that an allocation fits, align an array, and make read-only views."""

import math
import os
from contextlib import suppress
from pathlib import Path

import numpy as np

LINE_FLOATS = 16
"""float32 numbers in a cache line."""

_CGROUP_LIMITS = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"]
_ALWAYS_FITS_BYTES = 1 << 26
_MAX_MEMORY_SHARE = 0.85


def read_memory_limit() -> float:
    """Bytes of memory of the machine or the container; infinite if the system does not tell."""
    limits = [float("inf")]
    with suppress(AttributeError, ValueError):  # Windows refuses large allocations by itself
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def require_memory(n_bytes: int, purpose: str, remedy: str) -> None:
    """Raise `MemoryError` if allocating `n_bytes` would get the process killed."""
    if n_bytes <= _ALWAYS_FITS_BYTES:
        return
    limit = read_memory_limit()
    if n_bytes > _MAX_MEMORY_SHARE * limit:
        raise MemoryError(
            f"{purpose} needs {n_bytes:,} bytes ({n_bytes / 2**30:.1f} GiB), and this machine has "
            f"{limit / 2**30:.1f} GiB in all. {remedy}"
        )


def aligned_zeros(shape: tuple[int, ...]) -> np.ndarray:
    """A float32 array of zeros that starts on a cache line."""
    size = math.prod(shape)
    buffer = np.zeros(size + LINE_FLOATS, np.float32)
    start = -buffer.ctypes.data // 4 % LINE_FLOATS
    return buffer[start : start + size].reshape(shape)


def as_readonly(array: np.ndarray) -> np.ndarray:
    """A contiguous read-only view.

    Arrow's arrays are read-only, and Numba would compile a kernel again for writable ones.
    """
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view
