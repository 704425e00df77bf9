"""Parse libsvm and libffm text, a block of lines to a thread.

    line  = [label] [qid:N] entry* [# comment]      with spaces or tabs between
    entry = index:value  (libsvm)  or  field:index:value  (libffm)

An entry's key is its index, with its field in the bits above `INDEX_BITS`. Integers are parsed
eight bytes at a time (SWAR), with no branch on their length, and the value "1" costs one
comparison. So a block must end in a line end, followed by `PADDING` zeros.
"""

# ruff: noqa: SIM109  (Numba compiles `in` to a loop)

import codecs
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fieldwise.encoding.sparse_rows import INDEX_BITS, MAX_INDEX, SparseRows
from fieldwise.files.formats import Batch, open_stream, quote_text
from fieldwise.files.source import DataFile, DataFileError, Files, format_option
from fieldwise.kernels.compiling import kernel, piece
from fieldwise.kernels.elementary import trailing_zeros
from fieldwise.kernels.rows import MAX_FIELDS, NO_FIELDS, Rows, unsigned
from fieldwise.kernels.threads import map_in_order

MAX_LINE_BYTES = 16 << 20
PADDING = 16

_OK, _BAD_LABEL, _BAD_ENTRY, _LARGE_INDEX, _LARGE_FIELD, _LARGE_VALUE, _REPEATED_INDEX = range(7)
_SPACE, _TAB, _LF, _CR, _HASH, _COLON, _ZERO, _DOT, _MINUS, _PLUS, _E = b" \t\n\r#:0.-+e"
_LOWER_CASE = 0x20
_ONE_AND_SPACE = int.from_bytes(b":1 ", "little")
_QID = int.from_bytes(b"qid:", "little")
_POWERS_OF_TEN = np.array([float(f"1e{power}") for power in range(310)])  # the last is infinite
_TOKEN = re.compile(rb"[^ \t\r\n]{0,100}")
_u64 = np.uint64


class ParsedBlock(NamedTuple):
    rows: Rows
    labels: np.ndarray
    lines: np.ndarray
    """Each row's line in the block, from 0."""
    n_lines: int
    """The number of lines in the block, or of those before the one with the `problem`."""
    problem: str | None


def read_sparse_text(
    file: DataFile, files: Files, has_fields: bool, n_threads: int
) -> Iterator[Batch]:
    """Yield batches of `SparseRows` with their labels: libffm if `has_fields`, else libsvm."""
    allow_repeats = files.allow_repeats or has_fields  # libffm and xLearn count each entry

    def parse(block: tuple[np.ndarray | None, int]) -> tuple[ParsedBlock | None, int]:
        text, n_file_bytes = block
        return None if text is None else parse_block(text, has_fields, allow_repeats), n_file_bytes

    first_line = 1
    for block, n_file_bytes in map_in_order(parse, _read_blocks(file, files), n_threads):
        if block is None:
            problem = f"the line is longer than the limit of {MAX_LINE_BYTES:,} bytes"
            raise DataFileError(f"{file.name}, line {first_line}: {problem}")
        if block.problem:
            raise DataFileError(f"{file.name}, line {first_line + block.n_lines}: {block.problem}")
        locate = partial(_locate_row, file.name, first_line + block.lines)
        yield Batch(SparseRows([block.rows], has_fields), locate, n_file_bytes, block.labels)
        first_line += block.n_lines


def _locate_row(file_name: str, lines: np.ndarray, row: int) -> str:
    return f"{file_name}, line {lines[row]}"


def _read_blocks(file: DataFile, files: Files) -> Iterator[tuple[np.ndarray | None, int]]:
    """Yield padded blocks of whole lines, each with the bytes that it took on disk.

    A line that is too long gives None, so that the errors of earlier blocks are raised first.
    """
    with open_stream(file, files.encoding) as stream:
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
            n_file_bytes, position = stream.tell() - position, stream.tell()
            yield np.frombuffer(block, np.uint8, cut + PADDING), n_file_bytes


def parse_block(text: np.ndarray, has_fields: bool, allow_repeats: bool) -> ParsedBlock:
    """Parse the bytes of whole lines, which `PADDING` zeros follow, up to the first error."""
    max_rows, n_colons = count_delimiters(text)
    labels, lines = np.empty(max_rows), np.empty(max_rows, np.int64)
    starts = np.empty(max_rows + 1, np.int64)
    keys = np.empty(n_colons // (1 + has_fields), np.int64)
    values = np.empty(len(keys))
    status, detail, n_rows, n_lines, has_values = _parse_lines(
        text, has_fields, allow_repeats, labels, lines, starts, keys, values
    )
    entries = slice(starts[n_rows])
    rows = Rows(
        starts[: n_rows + 1], keys[entries], values[entries] if has_values else None, NO_FIELDS
    )
    problem = None if status == _OK else _describe_error(status, detail, text, has_fields)
    return ParsedBlock(rows, labels[:n_rows], lines[:n_rows], n_lines, problem)


def _describe_error(status: int, detail: int, text: np.ndarray, has_fields: bool) -> str:
    if status == _REPEATED_INDEX:
        return (
            f"index {detail} occurs twice, and tools differ on what that means; to count both, set "
            f"{format_option('allow_repeats')}"
        )
    token = _TOKEN.findall(text[detail : detail + 100].tobytes())[0].decode(errors="replace")
    form = "field:index:value" if has_fields else "index:value"
    problems = {
        _BAD_LABEL: "is not a label: that is one finite number",
        _BAD_ENTRY: f"is not of the form {form}, with a number as the value",
        _LARGE_INDEX: f"has an index above the limit of {MAX_INDEX:,}",
        _LARGE_FIELD: f"has a field above the limit of {MAX_FIELDS - 1:,}",
        _LARGE_VALUE: "has a value that is too large",
    }
    return f"{quote_text(token)} {problems[status]}"


@piece
def _load_byte(text: Any, at: int) -> Any:
    return np.int64(text[unsigned(at)])


@piece
def _load_word(text: Any, at: int) -> Any:
    """Load eight bytes, little-endian. LLVM compiles the loop to one load."""
    word = _u64(0)
    for offset in range(8):
        word |= _u64(text[unsigned(at) + unsigned(offset)]) << _u64(8 * offset)
    return word


@piece
def _is_digit(byte: int) -> Any:
    return unsigned(byte - _ZERO) < unsigned(10)


@piece
def _is_token_end(byte: int) -> Any:
    return byte == _SPACE or byte == _LF or byte == _CR or byte == _TAB or byte == _HASH


@piece
def _parse_integer(text: Any, at: Any) -> tuple[Any, Any]:
    """Parse the digits from `at` on. Return their value, saturated past `MAX_INDEX`, and end."""
    digits = _load_word(text, at) ^ _u64(0x3030303030303030)
    non_digits = ((digits + _u64(0x7676767676767676)) | digits) & _u64(0x8080808080808080)
    length = np.int64(trailing_zeros(non_digits)) >> 3
    # Shift the other bytes out, then combine adjacent groups of one, two and four digits.
    digits <<= _u64((64 - 8 * length) & 63)
    digits = (digits * _u64(10 << 8 | 1)) >> _u64(8) & _u64(0x00FF00FF00FF00FF)
    digits = (digits * _u64(100 << 16 | 1)) >> _u64(16) & _u64(0x0000FFFF0000FFFF)
    number, at = np.int64((digits * _u64(10_000 << 32 | 1)) >> _u64(32)), at + length
    while length == 8 and _is_digit(_load_byte(text, at)):
        number = 10 * number + _load_byte(text, at) - _ZERO if number <= MAX_INDEX else number
        at += 1
    return number, at


@piece
def _parse_float(text: Any, start: int) -> tuple[float, int]:
    """Parse the number at `start`. Return it and its end, or `start` if the token is no number.

    Up to 15 digits the result is the nearest float64, and beyond that within a few ulps.
    Magnitudes under 1e-290 may come out as 0.
    """
    sign = _load_byte(text, start)
    at = first = start + (sign == _MINUS or sign == _PLUS)
    mantissa = exponent = n_dots = 0
    while True:
        byte = _load_byte(text, at)
        if _is_digit(byte):
            fits = mantissa < 10**17
            mantissa = 10 * mantissa + byte - _ZERO if fits else mantissa
            exponent += 1 - n_dots - fits
        elif byte == _DOT and n_dots == 0:
            n_dots = 1
        else:
            break
        at += 1
    is_number = at - first > n_dots
    if byte | _LOWER_CASE == _E:
        power_sign = _load_byte(text, at + 1)
        first = at + 1 + (power_sign == _MINUS or power_sign == _PLUS)
        power, at = _parse_integer(text, first)
        exponent += -power if power_sign == _MINUS else power
        is_number &= at > first
    magnitude = np.float64(mantissa)
    if exponent > 0 and mantissa:
        magnitude *= _POWERS_OF_TEN[min(exponent, 309)]
    elif exponent < 0:
        magnitude /= _POWERS_OF_TEN[min(-exponent, 309)]
    is_number &= _is_token_end(_load_byte(text, at))
    return -magnitude if sign == _MINUS else magnitude, at if is_number else start


@piece
def _sort_entries(keys: Any, values: Any, has_values: bool, start: int, stop: int) -> None:
    """Sort a row's entries by key. Shell sort needs no memory, and is fast on short rows."""
    gap = 1
    while 9 * gap < stop - start:
        gap = 3 * gap + 1
    while gap:
        for entry in range(start + gap, stop):
            key, value, at = keys[entry], values[entry] if has_values else 1.0, entry
            while at - gap >= start and keys[unsigned(at - gap)] > key:
                keys[unsigned(at)] = keys[unsigned(at - gap)]
                if has_values:
                    values[unsigned(at)] = values[unsigned(at - gap)]
                at -= gap
            keys[unsigned(at)] = key
            if has_values:
                values[unsigned(at)] = value
        gap //= 3


@kernel
def count_delimiters(text: Any) -> tuple[Any, Any]:
    """Count the bytes from LF to CR, and the colons: upper bounds on the rows and entries."""
    n_controls = n_colons = np.int64(0)
    for first in range(0, len(text), 1 << 14):
        controls = colons = np.int16(0)  # narrow sums fill more SIMD lanes
        for at in range(first, min(first + (1 << 14), len(text))):
            byte = text[unsigned(at)]
            controls = np.int16(controls + np.int16(np.uint8(byte - np.uint8(_LF)) <= _CR - _LF))
            colons = np.int16(colons + np.int16(byte == _COLON))
        n_controls, n_colons = n_controls + controls, n_colons + colons
    return n_controls, n_colons


@kernel
def _parse_lines(
    text: Any,
    has_fields: bool,
    allow_repeats: bool,
    labels: Any,
    lines: Any,
    starts: Any,
    keys: Any,
    values: Any,
) -> tuple[int, int, int, int, bool]:
    """Fill the arrays, each row's entries sorted by key; `values` only if some value is not 1.

    A row without a label gets NaN. Parsing stops at the first error. Returns the status; the
    offset of the bad token, or the repeated key; the numbers of rows and of lines parsed; and
    whether `values` was filled.
    """
    at = row = line = entry = 0
    has_values = False
    starts[0] = 0
    while at < len(text) - PADDING:
        label, row_start, is_first, is_sorted, previous = np.nan, entry, True, True, -1
        while True:
            token = at
            key, at = _parse_integer(text, at)
            if at == token or _load_byte(text, at) != _COLON:
                at, byte = token, _load_byte(text, token)
                if byte == _SPACE or byte == _TAB:
                    at += 1
                    continue
                if _is_token_end(byte):
                    break
                if _load_word(text, at) & _u64(0xFFFFFFFF) == _QID and entry == row_start:
                    _, at = _parse_integer(text, at + 4)
                    if at == token + 4 or not _is_token_end(_load_byte(text, at)):
                        return _BAD_ENTRY, token, row, line, False
                elif is_first and entry == row_start:
                    label, at = _parse_float(text, at)
                    if at == token or abs(label) == np.inf:
                        return _BAD_LABEL, token, row, line, False
                else:
                    return _BAD_ENTRY, token, row, line, False
                is_first = False
                continue
            index = key
            if has_fields:
                first = at + 1
                index, at = _parse_integer(text, first)
                if at == first or _load_byte(text, at) != _COLON:
                    return _BAD_ENTRY, token, row, line, False
                if key >= MAX_FIELDS:
                    return _LARGE_FIELD, token, row, line, False
                key = key << INDEX_BITS | index
            if index > MAX_INDEX:
                return _LARGE_INDEX, token, row, line, False
            if _load_word(text, at) & _u64(0xFFFFFF) == _ONE_AND_SPACE:
                value, at = 1.0, at + 3
            else:
                first = at + 1
                value, at = _parse_float(text, first)
                if at == first:
                    return _BAD_ENTRY, token, row, line, False
                if abs(value) == np.inf:
                    return _LARGE_VALUE, token, row, line, False
                at += _load_byte(text, at) == _SPACE
                if value != 1 and not has_values:
                    has_values = True
                    for earlier in range(entry):
                        values[unsigned(earlier)] = 1
            keys[unsigned(entry)] = key
            if has_values:
                values[unsigned(entry)] = value
            is_sorted &= key > previous
            previous, entry = key, entry + 1
        if not is_sorted:
            _sort_entries(keys, values, has_values, row_start, entry)
            for later in range(row_start + 1, row_start if allow_repeats else entry):
                if keys[later] == keys[later - 1]:
                    return _REPEATED_INDEX, keys[later], row, line, False
        if entry > row_start or not is_first:
            labels[row], lines[row], starts[row + 1] = label, line, entry
            row += 1
        while _load_byte(text, at) != _LF and _load_byte(text, at) != _CR:  # a comment
            at += 1
        at += 1 + (_load_byte(text, at) == _CR and _load_byte(text, at + 1) == _LF)
        line += 1
    return _OK, 0, row, line, has_values
