"""Decorators that compile kernels on first use and keep them on disk.

A *kernel* is called from Python. A *piece* is inlined into kernels. Neither allocates: callers
pass every buffer, so Numba's reference counting, an atomic operation per array, is off.
"""

import hashlib
import os
import pickle
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

from fieldwise.atomic import atomic_write
from fieldwise.interrupts import interruptible

Compiled = Callable[..., Any]

_OPTIONS = {
    "_nrt": False,
    "error_model": "numpy",
    # Not "nnan" or "ninf": divergence must stay visible.
    "fastmath": {"arcp", "contract", "nsz", "reassoc"},
    "no_cfunc_wrapper": True,
}
PIECE_OPTIONS = {**_OPTIONS, "forceinline": True, "no_cpython_wrapper": True}
_SOURCE_ROOT = Path(__file__).parents[2]


def piece(function: Callable[..., Any]) -> Compiled:
    """Compile `function` into the kernels that call it."""
    return numba.njit(**PIECE_OPTIONS)(function)


def kernel(function: Callable[..., Any]) -> Compiled:
    """Compile `function` to run without the GIL."""
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    with suppress(RuntimeError):  # no folder is writable: compile in every process
        dispatcher._cache = _KernelCache(function)
    # Inside Numba, a Ctrl-C would wait for LLVM, get lost in a callback, or leave it half set up.
    dispatcher.compile = interruptible(dispatcher.compile)
    return dispatcher


def specialised(build: Callable[..., Callable[..., Any]]) -> Callable[..., Compiled]:
    """Turn a builder of closures into a builder of kernels, one per set of plain arguments."""

    @cache
    def build_kernel(*settings: int | str) -> Compiled:
        function = build(*settings)
        # The name keys the disk cache and the symbols in LLVM's process-wide table.
        function.__qualname__ = "_".join([build.__name__, *map(str, settings)])
        return kernel(function)

    return build_kernel


class _KernelCache(FunctionCache):
    """Numba's disk cache with one file per compiled kernel and no shared index.

    Numba's own notices changes to the kernel's file alone, misses on closures over pieces, and
    lets two processes claim one file for different signatures.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _CacheFiles(Path(self.cache_path), function)

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba's own first imports all that compiling takes, which is a quarter of a second.
        return self._load_overload(signature, context)

    def _index_key(self, signature: Any, codegen: Any) -> str:
        target = (codegen.magic_tuple(), numba.config.BOUNDSCHECK, numba.__version__)
        return f"{self._impl.filename_base}{signature}{target}"


class _CacheFiles:
    def __init__(self, folder: Path, function: Callable[..., Any]) -> None:
        self.folder = folder
        self.function = function

    def _path(self, key: str) -> Path:
        return self.folder / f"{self.function.__qualname__}.{_digest(key.encode())}.nbc"

    def _stamp(self, payload: bytes) -> bytes:
        return _digest(_sources_digest(self.function.__module__).encode() + payload).encode()

    def load(self, key: str) -> Any:
        with suppress(OSError):
            stamp, _, payload = self._path(key).read_bytes().partition(b"\n")
            if stamp == self._stamp(payload):
                return pickle.loads(payload)
        return None

    def save(self, key: str, compiled: Any) -> None:
        payload = dumps(compiled)
        with suppress(OSError), atomic_write(self._path(key)) as draft:  # a full disk costs no fit
            draft.write_bytes(self._stamp(payload) + b"\n" + payload)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


@cache
def _sources_digest(module: str) -> str:
    """Digest the source of `module` and of all that it imports from this package."""
    sources: dict[str, bytes] = {}
    pending = [module]
    while pending:
        if (name := pending.pop()) not in sources:
            sources[name], imported = _source(name)
            pending += imported
    return _digest(b"".join(sources[name] for name in sorted(sources)))


@cache
def _source(name: str) -> tuple[bytes, list[str]]:
    """A module's text and what it may import; nothing for a name that is no module."""
    stem = _SOURCE_ROOT / name.replace(".", os.sep)
    path = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
    text, imported = path.read_bytes() if path.is_file() else b"", []
    for parent, names in _IMPORT.findall(text.decode()):
        imported += [parent, *(f"{parent}.{child}" for child in re.findall(r"\w+", names))]
    return text, imported


_IMPORT = re.compile(r"^from (fieldwise[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def compile_entry_point(kernel: Any, *arguments: Any) -> Compiled:
    kernel.targetoptions["nogil"] = False
    return kernel.compile(tuple(map(numba.typeof, arguments)))
