"""Every use of Numba's private parts: its options, its disk cache and its code generation.

They can change in any release, so `pyproject.toml` bounds Numba's version to those that the tests
have run on, and bans their import elsewhere. To raise the bound, check this module.
"""

import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import numba
from llvmlite import ir
from numba import types
from numba.core import caching, cgutils, event
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps
from numba.core.typing.templates import AbstractTemplate, infer_global

from fieldwise.interrupts import interruptible

# With `_nrt` off there is no reference counting, which costs an atomic operation per array.
KERNEL_FLAGS = {"_nrt": False, "no_cfunc_wrapper": True}
INLINE_FLAGS = {"forceinline": True, "no_cpython_wrapper": True}

_LOCATORS = [
    caching.UserProvidedCacheLocator,
    caching.InTreeCacheLocator,
    caching.UserWideCacheLocator,
]
_INT64 = ir.IntType(64)


class Store(Protocol):
    """Keeps the compiled versions of one kernel."""

    def load(self, key: str) -> bytes | None: ...

    def save(self, key: str, payload: bytes) -> None: ...


class _CacheAdapter(caching.NullCache):
    """A `Store` behind the interface that a dispatcher expects of its cache."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba's own cache first imports all that compiling takes, which is a quarter of a second.
        payload = self.store.load(_make_key(signature, context.codegen()))
        return None if payload is None else CompileResult._rebuild(context, *pickle.loads(payload))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if not compiled.library.has_dynamic_globals:  # addresses that hold in this process only
            self.store.save(_make_key(signature, compiled.codegen), dumps(compiled._reduce()))


def _make_key(signature: Any, codegen: Any) -> str:
    """All that a kernel's machine code depends on, besides its source."""
    python = sys.implementation.cache_tag, getattr(sys, "abiflags", "")
    cpu = codegen.magic_tuple()
    return f"{signature}{python}{cpu}{numba.config.BOUNDSCHECK}{numba.__version__}"


def attach_store(dispatcher: Any, store: Store) -> None:
    """Make a Numba function look in `store` before it compiles, and compile interruptibly."""
    dispatcher._cache = _CacheAdapter(store)
    # Inside Numba, a Ctrl-C would wait for LLVM, get lost in a callback, or leave it half set up.
    dispatcher.compile = interruptible(dispatcher.compile)


def list_cache_folders(function: Callable[..., Any]) -> list[Path]:
    """Numba's cache folders for `function`, writable or not, in Numba's order of preference.

    They are in `NUMBA_CACHE_DIR` if it is set, beside the source, and in the user's cache folder.
    `NUMBA_CACHE_LOCATOR_CLASSES` narrows them down.
    """
    locators = _LOCATORS if numba.config.CACHE_DIR else _LOCATORS[1:]
    if names := numba.config.CACHE_LOCATOR_CLASSES:
        locators = [locator for locator in locators if locator.__name__ in names]
    source = function.__code__.co_filename
    return [Path(locator(function, source).get_cache_path()) for locator in locators]


def compile_with_gil(dispatcher: Any, signature: tuple[Any, ...]) -> Callable[..., Any]:
    """The bare entry point for `signature` of a Numba function, compiled to keep the GIL."""
    dispatcher.targetoptions["nogil"] = False
    return dispatcher.compile(signature)


@contextmanager
def watch_compiler(notify: Callable[[bool], None]) -> Iterator[None]:
    """Call `notify` with whether Numba is compiling, whenever a compilation starts or ends."""

    class Listener(event.Listener):
        depth = 0  # a kernel's pieces compile within it

        def on_start(self, _: Any) -> None:
            self.depth += 1
            notify(True)

        def on_end(self, _: Any) -> None:
            self.depth -= 1
            notify(self.depth > 0)

    with event.install_listener("numba:compile", Listener()):
        yield


def register_typing(operator: Callable[..., Any], infer: Callable[..., Any]) -> None:
    """Type `operator` by `infer`, which maps argument types to a signature or to None."""

    @infer_global(operator)
    class Template(AbstractTemplate):
        key = operator

        def generic(self, argument_types: tuple[Any, ...], _: Any) -> Any:
            return infer(*argument_types)


def cast(context: Any, builder: ir.IRBuilder, value: ir.Value, source: Any, target: Any) -> Any:
    """Convert `value` from the Numba type `source` to `target`."""
    return context.cast(builder, value, source, target)


def call_llvm(builder: ir.IRBuilder, name: str, returns: ir.Type, args: Any, **flags: Any) -> Any:
    """Call the LLVM intrinsic `name`."""
    function_type = ir.FunctionType(returns, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, args, **flags)


def allocate_variable(builder: ir.IRBuilder, value: ir.Value) -> Any:
    """A pointer to a stack slot that holds `value`; a loop reuses the slot."""
    return cgutils.alloca_once_value(builder, value)


def point_at(context: Any, builder: ir.IRBuilder, sig: Any, args: Any, length: Any) -> Any:
    """A pointer to position `args[1]` of the array `args[0]`.

    With Numba's bounds checks on, `length` elements from there on must lie in the array. It is an
    int or an LLVM value, and 0 turns the check off.
    """
    array = context.make_array(sig.args[0])(context, builder, args[0])
    position = context.cast(builder, args[1], sig.args[1], types.intp)
    if length and context.enable_boundscheck:
        length = _INT64(length) if isinstance(length, int) else length
        is_outside = builder.or_(
            builder.icmp_signed("<", position, _INT64(0)),
            builder.icmp_signed(">", builder.add(position, length), array.nitems),
        )
        with cgutils.if_unlikely(builder, is_outside):
            context.call_conv.return_user_exc(builder, IndexError, ("vector out of bounds",))
    return builder.gep(array.data, [position])
