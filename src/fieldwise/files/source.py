"""`Files`: the paths of data files and the options for reading them.

The command line imports this module at start-up, so it must not import NumPy or Arrow.
"""

import glob
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

FORMATS = ("csv", "parquet", "libsvm", "libffm")
STANDARD_STREAM = Path("-")

_MIN_MEMORY = 1 << 20
_MAX_DEFAULT_MEMORY = 8 << 30
_INTERPRETER_BYTES = 300 << 20
"""The memory that Python and the imported libraries take."""


class DataFileError(ValueError):
    """A data file that cannot be read. The message names the file and, if it can, the line."""


class DataFile(NamedTuple):
    """One regular file on disk."""

    path: Path
    name: str
    """The name for messages. It differs from `path` for the copy of a pipe."""


@dataclass(frozen=True)
class Files:
    """Data files with options for reading them. A path alone stands for `Files(path)`.

    Parameters
    ----------
    paths : path, glob or folder, or a list of them
        Names that end in .gz, .bz2, .xz, .zst or .lz4 are decompressed. "-" is standard input.
    format : "csv", "parquet", "libsvm" or "libffm"
        By default, it is detected from the first lines.
    separator : str
        The character between the cells of a CSV file. By default, it is detected.
    quote : str
        The character around cells that hold a separator; "" if cells are never quoted.
    header : bool
        Whether a CSV file names its columns. If it does not, they are column0, column1 and so on.
    decimal : "." or ","
    date_format : str
        For `strptime`, such as "%d/%m/%Y".
    encoding : str
        Of a CSV file, such as "cp1252" or "utf-16".
    ignore : column names
        Columns not to train on.
    allow_repeats : bool
        Whether a libsvm line may hold an index twice; both entries then count.
    memory : int or str
        The memory limit for rows, in bytes or such as "2GB"; the model comes on top. Larger data
        is trained on out of core, through a temporary file. By default half of the machine's
        memory, and at most 8 GiB.
    """

    paths: str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
    _: KW_ONLY
    format: str | None = None
    separator: str | None = None
    quote: str = '"'
    header: bool | None = None
    decimal: str | None = None
    date_format: str | None = None
    encoding: str = "utf-8"
    ignore: Sequence[str] | str = ()
    allow_repeats: bool = False
    memory: int | str | None = None

    def __post_init__(self) -> None:
        for name, choices in [("format", FORMATS), ("decimal", (".", ","))]:
            if (value := getattr(self, name)) not in (None, *choices):
                raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
        for name, value in [("separator", self.separator), ("quote", self.quote)]:
            if value and not (len(value) == 1 and value.isascii() and value not in "\r\n"):
                raise ValueError(f"{name} must be one ASCII character, not {value!r}")
        try:
            "".encode(self.encoding)
        except LookupError:
            raise ValueError(f"encoding {self.encoding!r} is unknown") from None
        if self.memory is not None and self.memory_bytes < _MIN_MEMORY:
            raise ValueError(f"memory must be at least 1MB, not {self.memory!r}")

    @cached_property
    def memory_bytes(self) -> int:
        """`memory` in bytes, or its default on this machine."""
        if self.memory is None:
            from fieldwise.kernels.memory import read_memory_limit  # `--help` does without NumPy

            spare = (read_memory_limit() - _INTERPRETER_BYTES) / 2
            return int(min(max(spare, 16 * _MIN_MEMORY), _MAX_DEFAULT_MEMORY))
        size = re.fullmatch(r"(\d+\.?\d*) ?([KMGT]?)I?B?", str(self.memory).upper())
        if not size:
            raise ValueError(f"memory must be a size such as '500MB' or '2GB', not {self.memory!r}")
        return int(float(size[1]) * 1024 ** " KMGT".index(size[2] or " "))

    @property
    def batch_bytes(self) -> int:
        """The bytes to read at a time. Several batches are in flight, and they grow when parsed."""
        return min(self.memory_bytes // 64, 8 << 20)

    def expand_paths(self) -> list[Path]:
        """The files that `paths` match, in the order that they are read in."""
        patterns = [self.paths] if isinstance(self.paths, str | os.PathLike) else self.paths
        if not patterns:
            raise ValueError("the list of files is empty")
        return [path for pattern in patterns for path in _expand_pattern(os.fspath(pattern))]

    @contextmanager
    def open(self) -> Iterator[list[DataFile]]:
        """Yield the files. Pipes are copied to temporary files, so that they can be read twice."""
        with ExitStack() as copies:
            yield [
                DataFile(path, str(path))
                if path != STANDARD_STREAM and path.is_file()
                else copies.enter_context(_copy_pipe(path))
                for path in self.expand_paths()
            ]


def is_files(data: Any) -> bool:
    """Whether `data` names files: a `Files`, a path, or a list of paths."""
    if isinstance(data, list | tuple):
        return len(data) > 0 and all(isinstance(item, str | os.PathLike) for item in data)
    return isinstance(data, Files | str | os.PathLike)


def as_files(data: Any) -> Files:
    return data if isinstance(data, Files) else Files(data)


def format_option(name: str) -> str:
    """Spell an option of `Files` for a message: as in Python, and as on the command line."""
    return f"{name} (--{name.replace('_', '-')})"


def _expand_pattern(pattern: str) -> list[Path]:
    path = Path(os.path.expanduser(pattern))  # noqa: PTH111  (Path raises for an unknown user)
    if path == STANDARD_STREAM or (path.exists() and not path.is_dir()):
        return [path]
    if path.is_dir():  # Spark and others leave markers such as _SUCCESS beside the shards
        matches = [shard for shard in path.iterdir() if not shard.name.startswith(("_", "."))]
    else:
        matches = list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not (matches := sorted(match for match in matches if match.is_file())):
        problem = "the folder holds no files" if path.is_dir() else "there is no such file"
        raise FileNotFoundError(f"cannot read {pattern}: {problem}")
    return matches


@contextmanager
def _copy_pipe(pipe: Path) -> Iterator[DataFile]:
    is_stdin = pipe == STANDARD_STREAM
    with tempfile.TemporaryDirectory(prefix="fieldwise-") as folder:
        copy = Path(folder, pipe.name)
        source = nullcontext(sys.stdin.buffer) if is_stdin else pipe.open("rb")
        with source as reader, copy.open("wb") as writer:
            shutil.copyfileobj(reader, writer, 1 << 20)
        yield DataFile(copy, "standard input" if is_stdin else str(pipe))
