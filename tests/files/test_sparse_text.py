"""The parser of libsvm and libffm text."""

import io
import math
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_svmlight_file
from support.mutations import mutations

from fieldwise import DataFileError, Files
from fieldwise.encoding.sparse_rows import INDEX_BITS, MAX_INDEX
from fieldwise.files import sparse_text
from fieldwise.files.source import DataFile
from fieldwise.files.sparse_text import PADDING, count_delimiters
from fieldwise.kernels.rows import MAX_FIELDS

NUMBER = re.compile(rb"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def parse(content, has_fields, allow_repeats=True):
    text = np.frombuffer(bytearray(content + b"\n" + bytes(PADDING)), np.uint8)
    return sparse_text.parse_block(text, has_fields, allow_repeats)


def parse_slowly(content, has_fields):
    """Rows as (line, label, sorted entries), and the line of the first error if there is one."""
    rows = []
    for line, text in enumerate(re.split(rb"\r\n|\r|\n", content)):
        tokens = re.findall(rb"[^ \t]+", text.partition(b"#")[0])
        label, entries = math.nan, []
        for position, token in enumerate(tokens):
            *names, value = token.split(b":")
            if re.fullmatch(rb"qid:\d+", token) and not entries:
                continue
            is_label = position == 0 and not names
            is_entry = len(names) == 1 + has_fields and all(name.isdigit() for name in names)
            if not ((is_label or is_entry) and NUMBER.fullmatch(value)) or math.isinf(float(value)):
                return rows, line
            if is_label:
                label = float(value)
                continue
            field, index = int(names[0]) * has_fields, int(names[-1])
            if field >= MAX_FIELDS or index > MAX_INDEX:
                return rows, line
            entries.append((field << INDEX_BITS | index, float(value)))
        if tokens:
            rows.append((line, label, sorted(entries)))
    return rows, None


def check_against_reference(content, has_fields):
    parsed, (expected, error_line) = parse(content, has_fields), parse_slowly(content, has_fields)
    assert (parsed.n_lines if parsed.problem else None) == error_line, content
    if error_line is not None:
        return
    starts, keys, values, _ = parsed.rows
    values = np.ones(len(keys)) if values is None else values
    assert parsed.lines.tolist() == [line for line, _, _ in expected]
    assert_allclose(parsed.labels, [label for _, label, _ in expected], rtol=1e-15, atol=1e-290)
    for start, stop, (_, _, entries) in zip(starts[:-1], starts[1:], expected, strict=True):
        assert keys[start:stop].tolist() == [key for key, _ in entries]
        sorted_values = values[start:stop][np.lexsort((values[start:stop], keys[start:stop]))]
        assert_allclose(sorted_values, [value for _, value in entries], rtol=1e-15, atol=1e-290)


def format_numbers(numbers):
    forms = st.sampled_from(["{!r}", "{:g}", "{:+.3f}", "{:.18e}", "{:.5E}"])
    return st.just("1") | st.builds(str.format, forms, numbers)


floats = format_numbers(st.floats(-1e30, 1e30).filter(lambda number: not 0 < abs(number) < 1e-200))
gaps = st.sampled_from([" ", " ", "\t", "  \t "])


@st.composite
def libsvm_lines(draw):
    indices = sorted(draw(st.sets(st.integers(0, 20) | st.integers(0, 2**31 - 2), max_size=6)))
    tokens = [draw(floats), *draw(st.sampled_from([[], ["qid:12"]]))]
    tokens += [f"{index}:{draw(floats)}" for index in indices]
    line = "".join(token + draw(gaps) for token in tokens)[: draw(st.sampled_from([None, -1]))]
    return line + draw(st.sampled_from(["\n", "\r\n", "# 1:2\n", "\n\n# note\n"]))


@given(st.lists(libsvm_lines(), min_size=1, max_size=5))
def test_libsvm_text_reads_as_scikit_learn_reads_it(lines):
    content = "".join(lines).encode()
    X, y = load_svmlight_file(io.BytesIO(content), zero_based=True)
    (starts, keys, values, _), labels, *_ = parse(content, has_fields=False, allow_repeats=False)
    assert_array_equal(starts, X.indptr)
    assert_array_equal(keys, X.indices)
    assert_allclose(np.ones(len(keys)) if values is None else values, X.data, rtol=1e-15)
    assert_allclose(labels, y, rtol=1e-15)


@given(st.integers(-(10**15) + 1, 10**15 - 1), st.integers(-22, 22))
def test_up_to_fifteen_digits_give_the_nearest_float(digits, power):
    assert parse(f"{digits}e{power}".encode(), False).labels[0] == float(f"{digits}e{power}")


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 10**15), floats), max_size=60))
def test_entries_of_any_order_and_size_equal_the_reference_parser(entries):
    tokens = [":".join(map(str, entry)) for entry in entries]
    check_against_reference(" ".join(["1", *tokens]).encode(), has_fields=True)


@pytest.mark.parametrize("has_fields", [False, True])
def test_mutated_text_is_read_or_refused_as_by_the_reference_parser(has_fields):
    content = b"+1 @9:1 @2:1 @123456789:1\r\n# note\n-1.5 qid:3 @4:2.5e-3\t@7:-.5 #x\n\n@1:1\n0\n"
    for mutated in mutations(content.replace(b"@", b"5:" * has_fields), 3000):
        check_against_reference(mutated, has_fields)


@given(st.binary(max_size=50), st.integers(1, 2000))
def test_delimiters_are_counted(content, n_copies):
    text = np.frombuffer(bytearray(content * n_copies), np.uint8)
    assert count_delimiters(text) == (
        np.isin(text, list(b"\n\v\f\r")).sum(),
        (text == ord(":")).sum(),
    )


def read(path, content, **options):
    path.write_bytes(content)
    files = Files(path, **{"memory": "1MB"} | options)
    return list(sparse_text.read_sparse_text(DataFile(path, path.name), files, False, n_threads=2))


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
def test_rows_and_their_lines_carry_across_blocks(tmp_path, end):
    lines = [b"%d %d:1" % (row, row) for row in range(9000)]
    batches = read(tmp_path / "a.svm", b"\xef\xbb\xbf" + (end + end).join(lines))
    assert len(batches) > 3
    assert_array_equal(np.concatenate([batch.labels for batch in batches]), range(9000))
    assert batches[3].locate(5) == f"a.svm, line {2 * int(batches[3].labels[5]) + 1}"
    with pytest.raises(DataFileError, match=r"a\.svm, line 9001: 'x'"):
        read(tmp_path / "a.svm", end.join([*lines, b"1 x"]))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"1 3:14:1", "'3:14:1' is not of the form index:value"),
        (b"1 3:nan", "'3:nan' is not of the form"),
        (b"1 -3:1", "'-3:1' is not of the form"),
        (b"1 3:1e999", "'3:1e999' has a value that is too large"),
        (b"1,0 3:1", "'1,0' is not a label"),
        (b"1 18446744073709551617:1", "'18446744073709551617:1' has an index above the limit"),
        (b"1 3:1 2:1 3:1", "index 3 occurs twice.*allow_repeats"),
    ],
)
def test_a_malformed_line_is_named_with_its_token(tmp_path, line, message):
    with pytest.raises(DataFileError, match=rf"a\.svm, line 2: {message}"):
        read(tmp_path / "a.svm", b"1 1:1\n" + line + b"\n0 x")


def test_a_line_past_the_limit_is_refused_without_reading_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(sparse_text, "MAX_LINE_BYTES", 40_000)
    with pytest.raises(DataFileError, match="line 2: the line is longer than the limit of 40,000"):
        read(tmp_path / "a.svm", b"1 1:1\n1" + b" 1:1" * 20_000 + b"\n")
