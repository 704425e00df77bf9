"""Read libsvm and libffm files, a block of lines to a thread."""

import codecs
import re
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from fieldwise.encoding.sparse_rows import MAX_INDEX, SparseRows
from fieldwise.files import sparse_kernel
from fieldwise.files.batch import Batch, shown
from fieldwise.files.source import DataFile, DataFileError, Files, option
from fieldwise.files.sparse_kernel import PADDING, count_marks, parse_lines
from fieldwise.files.streams import opened
from fieldwise.kernels.pipeline import in_order
from fieldwise.kernels.rows import MAX_FIELDS, NO_FIELDS, Rows

MAX_LINE_BYTES = 16 << 20
_TOKEN = re.compile(rb"[^ \t\r\n]{0,100}")


class Parsed(NamedTuple):
    rows: Rows
    labels: np.ndarray
    lines: np.ndarray
    """Each row's line in the block, from 0."""
    n_lines: int
    """The lines of the block, or those before the one with the problem."""
    problem: str | None


def sparse_batches(
    file: DataFile, files: Files, has_fields: bool, n_threads: int
) -> Iterator[Batch]:
    allow_repeats = files.allow_repeats or has_fields  # libffm and xLearn count each entry

    def parse(block: tuple[np.ndarray | None, int]) -> tuple[Parsed | None, int]:
        text, n_file_bytes = block
        return None if text is None else parsed(text, has_fields, allow_repeats), n_file_bytes

    first_line = 1
    for block, n_file_bytes in in_order(parse, _blocks(file, files), n_threads):
        if block is None:
            problem = f"the line is longer than the limit of {MAX_LINE_BYTES:,} bytes"
            raise DataFileError(f"{file.name}, line {first_line}: {problem}")
        if block.problem:
            raise DataFileError(f"{file.name}, line {first_line + block.n_lines}: {block.problem}")
        place = partial(_place, file.name, first_line + block.lines)
        yield Batch(SparseRows([block.rows], has_fields), place, n_file_bytes, block.labels)
        first_line += block.n_lines


def parsed(text: np.ndarray, has_fields: bool, allow_repeats: bool) -> Parsed:
    """`text` holds whole lines, and then `PADDING` zeros."""
    most_rows, n_colons = count_marks(text)
    labels, lines = np.empty(most_rows), np.empty(most_rows, np.int64)
    starts = np.empty(most_rows + 1, np.int64)
    keys = np.empty(n_colons // (1 + has_fields), np.int64)
    values = np.empty(len(keys))
    code, where, n_rows, n_lines, has_values = parse_lines(
        text, has_fields, allow_repeats, labels, lines, starts, keys, values
    )
    entries = slice(starts[n_rows])
    rows = Rows(
        starts[: n_rows + 1], keys[entries], values[entries] if has_values else None, NO_FIELDS
    )
    problem = _problem(code, text, where, has_fields) if code else None
    return Parsed(rows, labels[:n_rows], lines[:n_rows], n_lines, problem)


def _problem(code: int, text: np.ndarray, where: int, has_fields: bool) -> str:
    if code == sparse_kernel.REPEATED_INDEX:
        return (
            f"index {where} occurs twice, and tools differ on what that means; to count both, set "
            f"{option('allow_repeats')}"
        )
    token = _TOKEN.findall(text[where : where + 100].tobytes())[0].decode(errors="replace")
    form = "field:index:value" if has_fields else "index:value"
    problems = {
        sparse_kernel.BAD_LABEL: "is not a label: that is one finite number",
        sparse_kernel.BAD_ENTRY: f"is not of the form {form}, with a number as the value",
        sparse_kernel.LARGE_INDEX: f"has an index above the limit of {MAX_INDEX:,}",
        sparse_kernel.LARGE_FIELD: f"has a field above the limit of {MAX_FIELDS - 1:,}",
        sparse_kernel.LARGE_VALUE: "has a value that is too large",
    }
    return f"{shown(token)} {problems[code]}"


def _place(name: str, lines: np.ndarray, row: int) -> str:
    return f"{name}, line {lines[row]}"


def _blocks(file: DataFile, files: Files) -> Iterator[tuple[np.ndarray | None, int]]:
    """Runs of whole lines for `parsed`, or None for too long a line, and their file bytes."""
    with opened(file, files.encoding) as stream:
        rest, position, is_last = stream.content.read(3).removeprefix(codecs.BOM_UTF8), 0, False
        while not is_last:
            if len(rest) > MAX_LINE_BYTES:
                yield None, 0
                return
            size = min(len(rest) + max(files.batch_bytes, len(rest)), MAX_LINE_BYTES + 1)
            block = bytearray(size + 1 + PADDING)
            block[: len(rest)] = rest
            end = len(rest) + stream.content.readinto(memoryview(block)[len(rest) : size])
            if is_last := end == len(rest):
                block[end], end = ord("\n"), end + 1
            # A final \r may be half of \r\n.
            cut = block.rfind(b"\n", 0, end) + 1 or block.rfind(b"\r", 0, end - 1) + 1
            rest = block[cut:end]
            block[cut : cut + PADDING] = bytes(PADDING)
            n_file_bytes, position = stream.position() - position, stream.position()
            yield np.frombuffer(block, np.uint8, cut + PADDING), n_file_bytes
