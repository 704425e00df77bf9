"""Tell a file's format from its first lines.

The bytes of a file, decompressed.

Some rows of a file, which can say where each of them came from.

Match the columns that a file has to those that are asked for."""

import codecs
import lzma
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fieldwise.encoding.tables import format_names
from fieldwise.files.source import DataFile, DataFileError, Files, format_option
from fieldwise.kernels.rows import MAX_FIELDS

SPARSE_FORMATS = ("libsvm", "libffm")

_HEAD_BYTES = 1 << 18
_LONE_LABEL = re.compile(rb"[-+]?[\d.]+(e[-+]?\d+)?", re.IGNORECASE)
_ENTRY = re.compile(rb"(qid|-?\d+):[^\s,;]*")
_FOREIGN = {
    b"PK\x03\x04": "a zip archive or a spreadsheet: unpack it, or save it as CSV",
    b"\x1f\x8b": "compressed: end its name in .gz, or decompress it",
    b"\x28\xb5\x2f\xfd": "compressed: end its name in .zst, or decompress it",
    b"\xfd7zXZ": "compressed: end its name in .xz, or decompress it",
}


def format_of(found: list[DataFile], files: Files) -> str:
    formats = {files.format or _guessed(file, files.encoding): file for file in found}
    # A file of labels alone, or an empty one, fits in with any.
    known = {kind: file for kind, file in formats.items() if kind}
    if len(known) > 1:
        both = " and ".join(f"{file.name} is {kind}" for kind, file in known.items())
        raise DataFileError(
            f"{both}: the files must have one format, or set {format_option('format')}"
        )
    return next(iter(known), "libsvm")


def _guessed(file: DataFile, encoding: str) -> str | None:
    head = head_of(file, _HEAD_BYTES, encoding).removeprefix(codecs.BOM_UTF8)
    suffix = plain_suffix(file.path)
    if head.startswith(PARQUET_MARK) or suffix == ".parquet":
        return "parquet"
    for magic, kind in _FOREIGN.items():
        if head.startswith(magic):
            raise DataFileError(f"{file.name} is {kind}")
    if suffix in (".csv", ".tsv"):
        return "csv"
    lines = [tokens for line in head.splitlines() if (tokens := line.partition(b"#")[0].split())]
    lines = [tokens for tokens in lines if len(tokens) > 1 or not _LONE_LABEL.fullmatch(tokens[0])]
    if not lines:
        return None
    tokens = lines[0][:-1] if len(lines[0]) > 2 else lines[0]  # the head may end within the last
    entries = [token for token in tokens if _ENTRY.fullmatch(token)]
    if 2 * len(entries) < len(tokens) or (len(tokens) > 2 and not _ENTRY.fullmatch(tokens[1])):
        return "csv"
    # By majority, so that one damaged token is reported as such.
    colons = [token.count(b":") for line in lines[:20] for token in line if token[:4] != b"qid:"]
    return "libffm" if colons.count(2) > colons.count(1) else "libsvm"


COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4", ".xz": None}
PARQUET_MARK = b"PAR1"


def plain_suffix(path: Path) -> str:
    """The suffix before that of any compression."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def is_compressed(path: Path) -> bool:
    """A name such as a.parquet.gz often means Parquet's own compression, within the file."""
    if path.suffix.lower() not in COMPRESSIONS:
        return False
    with path.open("rb") as file:
        return file.read(4) != PARQUET_MARK


class Stream(NamedTuple):
    content: pa.NativeFile
    position: Callable[[], int]
    """How far into the file on disk reading has come."""


@contextmanager
def open_stream(file: DataFile, encoding: str = "utf-8") -> Iterator[Stream]:
    """The content is UTF-8 if the file's is in `encoding`."""
    try:
        suffix = file.path.suffix.lower() if is_compressed(file.path) else ""
        raw = pa.OSFile(str(file.path))
        source = lzma.LZMAFile(raw) if suffix == ".xz" else raw  # noqa: SIM115
        content = pa.input_stream(source, compression=COMPRESSIONS.get(suffix))
        if codecs.lookup(encoding).name != "utf-8":
            content = pa.transcoding_input_stream(content, encoding, "utf-8")
        # Arrow may still be reading ahead after an error, so the last reference closes the file.
        yield Stream(content, raw.tell)
    except (OSError, EOFError, lzma.LZMAError, UnicodeError) as error:
        raise DataFileError(f"cannot read {file.name}: {error}") from None


def head_of(file: DataFile, n_bytes: int, encoding: str = "utf-8") -> bytes:
    with open_stream(file, encoding) as stream:
        return stream.content.read(n_bytes)


@dataclass(frozen=True)
class Batch:
    data: Any
    """An Arrow table, or `SparseRows`."""
    place: Callable[[int], str]
    """The file and line of a row of the batch. It may be slow: it is for messages."""
    n_file_bytes: int
    """The share of the file on disk, for progress."""
    labels: np.ndarray | None = None
    """Those of libsvm and libffm lines, with NaN where a line has none."""
    separator: str | None = None
    """That of a CSV file, whose cells are all still text."""
    weights: np.ndarray | None = None
    starts_file: bool = False

    def filter(self, kept: np.ndarray) -> "Batch":
        """Some of the rows, which can no longer say where they came from."""
        labels, weights = (
            None if all_ is None else all_[kept] for all_ in (self.labels, self.weights)
        )
        data = self.data.filter(kept)
        return replace(self, data=data, place=_unknown_place, labels=labels, weights=weights)

    def error(self, row: int, problem: str, column: str | None = None) -> DataFileError:
        where = self.place(int(row)) + ("" if column is None else f", column {column!r}")
        return DataFileError(f"{where}: {problem}")


def _unknown_place(row: int) -> str:
    return "a row"


def shown(text: str) -> str:
    """A user's text, quoted and cut to fit in a message."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


class Wanted(NamedTuple):
    """The columns to read."""

    names: Sequence[str]
    with_others: bool = False
    are_in_order: bool = False
    """Whether a file without a header, and with just as many columns, holds them in this order."""


def folded(name: str) -> str:
    """A name without what people change in passing: letter case and spacing."""
    return "_".join(name.casefold().split())


def matched(header: Sequence[str], wanted: Wanted, file: str, hint: str = "") -> dict[str, int]:
    """The position of each column to read, in the file's order, under its name as it is wanted.

    Columns without a name are the row numbers that pandas and R write, or follow a last separator.
    """
    if len(header) > MAX_FIELDS:
        raise DataFileError(f"{file} has {len(header):,} columns, and the limit is {MAX_FIELDS:,}")
    exact: dict[str, list[int]] = {}
    alike: dict[str, list[int]] = {}
    for position, name in enumerate(header):
        exact.setdefault(name, []).append(position)
        alike.setdefault(folded(name), []).append(position)
    found = {name: exact.get(name) or alike.get(folded(name), []) for name in wanted.names}
    if missing := [name for name in wanted.names if not found[name]]:
        raise DataFileError(
            f"{file} has no column {format_names(missing)}; it has {format_names(header)}{hint}"
        )
    if wanted.with_others:
        taken = {position for positions in found.values() for position in positions}
        found |= {name: places for name, places in exact.items() if name and places[0] not in taken}
    if repeated := [name for name, positions in found.items() if len(positions) > 1]:
        raise DataFileError(f"{file} has more than one column named {format_names(repeated)}")
    positions = {name: places[0] for name, places in found.items()}
    return dict(sorted(positions.items(), key=lambda item: item[1]))
