"""Decorators that compile kernels on first use and cache them on disk.

A *kernel* is called from Python. A *piece* is inlined into kernels. Neither allocates: callers
pass every buffer, so Numba's reference counting is off.
"""

import hashlib
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba

from fieldwise.atomic import atomic_write
from fieldwise.kernels.numba_internals import (
    INLINE_FLAGS,
    KERNEL_FLAGS,
    attach_store,
    compile_with_gil,
    list_cache_folders,
)

type Compiled = Callable[..., Any]

_OPTIONS = {
    **KERNEL_FLAGS,
    "error_model": "numpy",
    # Not "nnan" or "ninf": divergence must stay visible.
    "fastmath": {"arcp", "contract", "nsz", "reassoc"},
}
PIECE_OPTIONS = _OPTIONS | INLINE_FLAGS

_SOURCE_ROOT = Path(__file__).parents[2]
_IMPORT = re.compile(r"^from (fieldwise[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def piece(function: Callable[..., Any]) -> Compiled:
    """Compile `function` into the kernels that call it."""
    return numba.njit(**PIECE_OPTIONS)(function)


def kernel(function: Callable[..., Any]) -> Compiled:
    """Compile `function` to run without the GIL."""
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    attach_store(dispatcher, _DiskCache(function))
    return dispatcher


def specialised(build: Callable[..., Callable[..., Any]]) -> Callable[..., Compiled]:
    """Turn a factory of closures into a factory of kernels, one per set of constant arguments."""

    @cache
    def build_kernel(*constants: int | str) -> Compiled:
        function = build(*constants)
        # The name keys the disk cache and the symbols in LLVM's process-wide table.
        function.__qualname__ = "_".join([build.__name__, *map(str, constants)])
        return kernel(function)

    return build_kernel


def compile_entry_point(function: Compiled, *arguments: Any) -> Compiled:
    """Compile the kernel `function` for exactly the types of `arguments`, with no check of them.

    That spares the microseconds of dispatching on types. The result keeps the GIL: taking that
    back from busy threads would take far longer than a short call.
    """
    return compile_with_gil(function, tuple(map(numba.typeof, arguments)))


class _DiskCache:
    """One file per compiled version of a kernel: a line with a checksum, then the payload.

    It reads from every cache folder and writes to the first writable one, so a read-only image
    uses the kernels that were compiled into it. The checksum covers the payload and the text of
    every source that the kernel's module imports, so file times do not matter.

    Numba's own cache skips read-only folders, notices changes to the kernel's file alone, misses
    on closures over pieces, and lets two processes claim one file for different signatures.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def load(self, key: str) -> bytes | None:
        for path in self._list_paths(key):
            with suppress(OSError):
                checksum, _, payload = path.read_bytes().partition(b"\n")
                if checksum == self._compute_checksum(payload):
                    return payload
        return None

    def save(self, key: str, payload: bytes) -> None:
        for path in self._list_paths(key):
            with suppress(OSError):  # a read-only or full disk must not fail a fit
                path.parent.mkdir(parents=True, exist_ok=True)
                with atomic_write(path) as temporary:
                    temporary.write_bytes(self._compute_checksum(payload) + b"\n" + payload)
                return

    def _list_paths(self, key: str) -> list[Path]:
        function = self.function
        if not _read_source(function.__module__):  # a change to it would go unnoticed
            return []
        key += f"{function.__module__}:{function.__code__.co_firstlineno}"
        name = f"{function.__qualname__}.{_hash(key.encode())}.nbc"
        return [folder / name for folder in list_cache_folders(function)]

    def _compute_checksum(self, payload: bytes) -> bytes:
        return _hash(_hash_sources(self.function.__module__).encode() + payload).encode()


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


@cache
def _hash_sources(module: str) -> str:
    """Hash the source of `module` and of all that it imports from this package, transitively."""
    sources: dict[str, bytes] = {}
    pending = [module]
    while pending:
        if (name := pending.pop()) not in sources:
            sources[name] = _read_source(name)
            pending += _list_imports(name)
    return _hash(b"".join(sources[name] for name in sorted(sources)))


@cache
def _list_imports(module: str) -> list[str]:
    """The dotted names that `module` imports from this package, modules or not."""
    imports = []
    for parent, names in _IMPORT.findall(_read_source(module).decode()):
        imports += [parent, *(f"{parent}.{child}" for child in re.findall(r"\w+", names))]
    return imports


@cache
def _read_source(module: str) -> bytes:
    """The text of a module of this package; empty for any other name."""
    stem = _SOURCE_ROOT.joinpath(*module.split("."))
    if module.partition(".")[0] == "fieldwise":
        for path in (stem.with_suffix(".py"), stem / "__init__.py"):
            with suppress(OSError):  # the loader also reads from a zip file
                return __spec__.loader.get_data(str(path))  # type: ignore[union-attr]
    return b""
