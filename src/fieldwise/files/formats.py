"""What the parsers of all formats share: batches, decompression, detection and column selection."""

import codecs
import lzma
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from fieldwise.encoding.tables import format_names
from fieldwise.files.source import DataFile, DataFileError, Files, format_option
from fieldwise.kernels.rows import MAX_FIELDS

SPARSE_FORMATS = ("libsvm", "libffm")
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4", ".xz": None}
"""Arrow's codec for each suffix. It has none for xz."""

_HEAD_BYTES = 1 << 18
_LABEL = re.compile(rb"[-+]?[\d.]+(e[-+]?\d+)?", re.IGNORECASE)
_ENTRY = re.compile(rb"(qid|-?\d+):[^\s,;]*")
_PARQUET_MAGIC = b"PAR1"
_UNREADABLE_MAGIC = {
    b"PK\x03\x04": "a zip archive or a spreadsheet: unpack it, or save it as CSV",
    b"\x1f\x8b": "compressed: end its name in .gz, or decompress it",
    b"\x28\xb5\x2f\xfd": "compressed: end its name in .zst, or decompress it",
    b"\xfd7zXZ": "compressed: end its name in .xz, or decompress it",
}


@dataclass(frozen=True)
class Batch:
    """Consecutive rows of one file, as its parser returns them."""

    data: Any
    """An Arrow table, or `SparseRows`."""
    locate: Callable[[int], str]
    """Returns the file and line of a row of the batch. It may be slow: it is for messages."""
    n_file_bytes: int
    """The bytes that these rows take on disk, for the progress bar."""
    labels: np.ndarray | None = None
    """The labels of libsvm and libffm lines, with NaN where a line has none."""
    separator: str | None = None
    """Set only for a CSV file, whose cells are all still text."""
    sample_weight: np.ndarray | None = None
    """Set only if the weights came as an array, and not as a column."""

    def filter(self, mask: np.ndarray) -> Self:
        """Select rows. The result cannot locate them in the file."""
        return replace(
            self,
            data=self.data.filter(mask),
            locate=lambda row: "a row",
            labels=None if self.labels is None else self.labels[mask],
            sample_weight=None if self.sample_weight is None else self.sample_weight[mask],
        )

    def make_error(self, row: int, problem: str, column: str | None = None) -> DataFileError:
        location = self.locate(int(row)) + ("" if column is None else f", column {column!r}")
        return DataFileError(f"{location}: {problem}")


def quote_text(text: str) -> str:
    """Quote a user's text, and truncate it to fit in a message."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


class Stream(NamedTuple):
    content: pa.NativeFile
    tell: Callable[[], int]
    """Returns the position in the file on disk, which may be compressed."""


@contextmanager
def open_stream(file: DataFile, encoding: str = "utf-8") -> Iterator[Stream]:
    """Open a file's content, decompressed and transcoded from `encoding` to UTF-8."""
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


def read_head(file: DataFile, n_bytes: int, encoding: str) -> bytes:
    with open_stream(file, encoding) as stream:
        return stream.content.read(n_bytes)


def is_compressed(path: Path) -> bool:
    """Whether the file is compressed as a whole: a.parquet.gz is often plain Parquet."""
    if path.suffix.lower() not in COMPRESSIONS:
        return False
    with path.open("rb") as file:
        return file.read(4) != _PARQUET_MAGIC


def get_format_suffix(path: Path) -> str:
    """Return the suffix before that of any compression: ".csv" for a.csv.gz."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def detect_format(data_files: list[DataFile], files: Files) -> str:
    """Return the format that all the files must share."""
    examples = {files.format or _sniff_format(file, files.encoding): file for file in data_files}
    known = {name: file for name, file in examples.items() if name}
    if len(known) > 1:
        conflict = " and ".join(f"{file.name} is {name}" for name, file in known.items())
        raise DataFileError(
            f"{conflict}: the files must have one format, or set {format_option('format')}"
        )
    return next(iter(known), "libsvm")


def _sniff_format(file: DataFile, encoding: str) -> str | None:
    """Guess from the first lines. An empty file, or one of labels alone, fits any format: None."""
    head = read_head(file, _HEAD_BYTES, encoding).removeprefix(codecs.BOM_UTF8)
    suffix = get_format_suffix(file.path)
    if head.startswith(_PARQUET_MAGIC) or suffix == ".parquet":
        return "parquet"
    for magic, problem in _UNREADABLE_MAGIC.items():
        if head.startswith(magic):
            raise DataFileError(f"{file.name} is {problem}")
    if suffix in (".csv", ".tsv"):
        return "csv"
    lines = [tokens for line in head.splitlines() if (tokens := line.partition(b"#")[0].split())]
    lines = [tokens for tokens in lines if len(tokens) > 1 or not _LABEL.fullmatch(tokens[0])]
    if not lines:
        return None
    tokens = lines[0][:-1] if len(lines[0]) > 2 else lines[0]  # the last token may be truncated
    entries = [token for token in tokens if _ENTRY.fullmatch(token)]
    if 2 * len(entries) < len(tokens) or (len(tokens) > 2 and not _ENTRY.fullmatch(tokens[1])):
        return "csv"
    # A majority vote, so that the parser reports one damaged token as such.
    colons = [token.count(b":") for line in lines[:20] for token in line if token[:4] != b"qid:"]
    return "libffm" if colons.count(2) > colons.count(1) else "libsvm"


class ColumnSelection(NamedTuple):
    """The columns to read from a table."""

    names: Sequence[str]
    """The columns that the file must have."""
    with_others: bool = False
    """Whether to read its other columns too."""
    is_positional: bool = False
    """Whether a file without a header, and with just as many columns, holds them in this order."""


def normalize_name(name: str) -> str:
    """Fold letter case and spacing, in which a column's name may differ from file to file."""
    return "_".join(name.casefold().split())


def match_columns(
    header: Sequence[str], selection: ColumnSelection, file_name: str, hint: str = ""
) -> dict[str, int]:
    """Map each selected column's name to its position in `header`, in the file's order.

    An exact match wins over one by `normalize_name`. Unnamed columns are skipped: they are the
    index that pandas and R write, or follow a trailing separator.
    """
    if len(header) > MAX_FIELDS:
        raise DataFileError(
            f"{file_name} has {len(header):,} columns, and the limit is {MAX_FIELDS:,}"
        )
    exact: dict[str, list[int]] = {}
    loose: dict[str, list[int]] = {}
    for position, name in enumerate(header):
        exact.setdefault(name, []).append(position)
        loose.setdefault(normalize_name(name), []).append(position)
    matches = {
        name: exact.get(name) or loose.get(normalize_name(name), []) for name in selection.names
    }
    if missing := [name for name in selection.names if not matches[name]]:
        raise DataFileError(
            f"{file_name} has no column {format_names(missing)}; "
            f"it has {format_names(header)}{hint}"
        )
    if selection.with_others:
        taken = {position for positions in matches.values() for position in positions}
        for name, positions in exact.items():
            if name and positions[0] not in taken:
                matches[name] = positions
    if repeated := [name for name, positions in matches.items() if len(positions) > 1]:
        raise DataFileError(f"{file_name} has more than one column named {format_names(repeated)}")
    return {name: matches[name][0] for name in sorted(matches, key=matches.__getitem__)}
