"""Tell a file's format from its first lines."""

import codecs
import re

from fieldwise.files.source import DataFile, DataFileError, Files, option
from fieldwise.files.streams import PARQUET_MARK, head_of, plain_suffix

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
        raise DataFileError(f"{both}: the files must have one format, or set {option('format')}")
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
