"""The bytes of a file, decompressed."""

import codecs
import lzma
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from fieldwise.files.source import DataFile, DataFileError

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
def opened(file: DataFile, encoding: str = "utf-8") -> Iterator[Stream]:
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
    with opened(file, encoding) as stream:
        return stream.content.read(n_bytes)
