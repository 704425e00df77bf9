"""Refuse an allocation that would get the process killed."""

import os
from contextlib import suppress
from pathlib import Path

_CONTAINER_LIMITS = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"]
_ALWAYS_FITS = 1 << 26


def usable_bytes() -> float:
    """The memory of the machine or the container; infinite where the system does not tell."""
    limits = [float("inf")]
    with suppress(AttributeError, ValueError):  # Windows refuses large allocations by itself
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def require_memory(n_bytes: int, purpose: str, remedy: str) -> None:
    """Raise `MemoryError` if `n_bytes` cannot fit."""
    if n_bytes > _ALWAYS_FITS and n_bytes > 0.85 * (usable := usable_bytes()):
        raise MemoryError(
            f"{purpose} needs {n_bytes:,} bytes ({n_bytes / 2**30:.1f} GiB), and this machine has "
            f"{usable / 2**30:.1f} GiB in all. {remedy}"
        )
