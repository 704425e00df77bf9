"""The encoders as ONNX operators: from a graph's inputs to features and their values.

N counts rows. Entries are tensors of the shape (N, length), padded with the value 0.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from fieldwise.encoding.column_encoders import (
    FIRST_ID,
    MISSING,
    RARE,
    BinEncoder,
    ColumnEncoder,
    HashEncoder,
    NumericEncoder,
    ScaleEncoder,
    SplineEncoder,
    Vocabulary,
)
from fieldwise.encoding.encoder import Encoder
from fieldwise.encoding.ids import BOOLEAN_IDS, NUMERIC_ID, to_keys
from fieldwise.encoding.sparse_encoder import LINEAR_TWIN, ImportedEncoder, SparseEncoder
from fieldwise.encoding.sparse_rows import INDEX_BITS
from fieldwise.encoding.tables import MAX_MICROS, TICKS_PER_SECOND, format_names
from fieldwise.exporting.graph import Graph, Tensor
from fieldwise.exporting.inputs import NO_DATE, InputKind, plan_table_inputs

MATRIX_INPUTS = ["X", "indices", "values", "fields"]

_MICROS_PER_HOUR = 3_600_000_000
_MICROS_PER_DAY = 24 * _MICROS_PER_HOUR
_COLUMN_INPUTS = {
    "ids": (object, "Ids as text; the empty text is a missing one."),
    "lists": (object, "Lists of ids as text, padded with the empty text."),
    "numbers": (np.float64, "Numbers; NaN is a missing one."),
    "dates": (np.int64, "Microseconds since 1970 in UTC; the lowest int64 is a missing date."),
}


# Tables


@dataclass(frozen=True)
class CodeBlock:
    """The entries of one column encoder, as tensors."""

    features: slice
    field: int
    codes: Tensor
    """Counted from the first of `features`."""
    values: Tensor | None = None
    """None if each row has one entry, of value 1."""

    @property
    def entries(self) -> tuple[Tensor, Tensor | None]:
        return self.codes + self.features.start, self.values


@dataclass(frozen=True)
class SideListBlock:
    """The entries of a side table's column of lists, which may be very long.

    They stay in a matrix, so that their weights can be summed for each side row beforehand.
    """

    features: slice
    field: int
    matrix: sparse.csr_array
    """(side rows, features)"""
    side_rows: Tensor
    """(N, 1)"""

    @cached_property
    def entries(self) -> tuple[Tensor, Tensor | None]:
        graph, starts = self.side_rows.graph, self.matrix.indptr.astype(np.int64)
        lengths = graph.add_node("Gather", np.diff(starts), self.side_rows)
        # With a further row of length 1, there is a maximum even if N is 0.
        max_length = lengths.apply("Pad", [1, 0, 0, 0], 1).apply("ReduceMax", keepdims=0)
        steps = graph.add_node("Range", 0, max_length, 1)
        positions = graph.add_node("Gather", starts, self.side_rows) + steps
        positions = steps.apply("Less", lengths).where(positions, self.matrix.nnz)
        codes = graph.gather(np.append(self.matrix.indices, 0).astype(np.int32), positions, "i8")
        values = graph.gather(np.append(self.matrix.data, 0).astype(np.float32), positions)
        return codes + self.features.start, values


type Block = CodeBlock | SideListBlock


def encode_table(graph: Graph, encoder: Encoder) -> Iterator[Block]:
    """Add the inputs, and yield a block for each column encoder, with `graph.subject` set to it."""
    main_encoders = encoder.inputs.column_encoders
    if hashed := [main.column for main in main_encoders if isinstance(main, HashEncoder)]:
        raise ValueError(
            f"ONNX has no operator that hashes the ids of {format_names(hashed)}: fit without "
            "hash_size"
        )
    inputs, cells = plan_table_inputs(encoder), {}
    for column, (name, kind) in inputs.items():
        dtype, doc = _COLUMN_INPUTS[kind]
        if kind == "lists":
            cells[column] = graph.add_input(name, dtype, ["rows", f"length of {name}"], doc)
        else:
            cells[column] = graph.add_input(name, dtype, ["rows"], doc).unsqueeze(1)
    ranges = itertools.starmap(slice, itertools.pairwise(encoder.offsets.tolist()))
    layout = zip(ranges, encoder.column_encoder_fields.tolist(), strict=True)
    for column_encoder in main_encoders:
        column = column_encoder.column
        graph.subject = f"the column {column!r}"
        codes, values = _encode_column(column_encoder, cells[column], inputs[column].kind)
        yield CodeBlock(*next(layout), codes, values)
    for side in encoder.sides:
        graph.subject = f"the side table of {side.key!r}"
        side_rows = (_look_up_ids(side.ids, cells[side.key]) - (FIRST_ID - 1)).apply("Max", 0)
        matrix = side.rows.to_matrix(side.encoder.n_features)
        for start, stop in itertools.pairwise(side.encoder.offsets.tolist()):
            yield _join_side_column(*next(layout), matrix[:, start:stop], side_rows)


def _join_side_column(
    features: slice, field: int, matrix: sparse.csr_array, side_rows: Tensor
) -> Block:
    if (np.diff(matrix.indptr) != 1).any():
        return SideListBlock(features, field, matrix, side_rows)
    codes = side_rows.graph.gather(matrix.indices.astype(np.int32), side_rows, "i8")
    values = None if (matrix.data == 1).all() else side_rows.graph.gather(matrix.data, side_rows)
    return CodeBlock(features, field, codes, values)


def _encode_column(
    encoder: ColumnEncoder, cells: Tensor, kind: InputKind
) -> tuple[Tensor, Tensor | None]:
    """Return the codes and values of some cells (N, length)."""
    match encoder:
        case Vocabulary():
            codes = _look_up_ids(encoder, cells)
            return _deduplicate(codes) if encoder.is_list else (codes, None)
        case BinEncoder():
            edges = np.append(-np.inf, encoder.edges)  # NaN reaches no edge, and so gets MISSING
            is_reached = _read_numbers(encoder, cells, kind).apply("GreaterOrEqual", edges)
            return is_reached.cast("i8").sum(1, keepdims=True), None
        case SplineEncoder():
            return _interpolate(encoder.knots, _read_numbers(encoder, cells, kind))
        case ScaleEncoder():
            numbers = _read_numbers(encoder, cells, kind)
            is_missing = numbers.apply("IsNaN")
            clipped = numbers.apply("Max", float(encoder.low)).apply("Min", float(encoder.high))
            values = (clipped - float(encoder.centre)) / float(encoder.scale)
            values = values.cast("f4").cast("f8")  # rounded as in `Rows`
            return is_missing.where(MISSING, 1), is_missing.where(1.0, values)
    raise _make_unsupported_error(encoder)


def _make_unsupported_error(encoder: ColumnEncoder) -> NotImplementedError:
    return NotImplementedError(
        f"column {encoder.column!r} is read in a way that cannot be exported"
    )


def _interpolate(knots: np.ndarray, numbers: Tensor) -> tuple[Tensor, Tensor]:
    """Return the codes and values (N, 2) of a spline: each number's lower knot, then its upper."""
    graph, halves = numbers.graph, knots / 2
    n_reached = numbers.apply("GreaterOrEqual", knots).cast("i8").sum(1, keepdims=True)
    lows = graph.gather(np.append(0, halves), n_reached)
    widths = graph.gather(np.pad(np.diff(halves), 1), n_reached)  # 0 outside the knots and for NaN
    shares = widths.apply("Greater", 0.0).where((numbers / 2.0 - lows) / widths, 0.0).cast("f4")
    lower = numbers.apply("Less", knots[:1]).where(1, n_reached)
    codes = graph.concat([lower, (lower + 1).apply("Min", len(knots))])
    return codes, graph.concat([graph.add_node("Sub", np.float32(1), shares), shares]).cast("f8")


def _deduplicate(codes: Tensor) -> tuple[Tensor, Tensor]:
    """Give each distinct code the value 1 once, and the missing code only if it is alone."""
    ordered, _ = codes.pad(1, 0, MISSING).sort()
    is_new = ordered.slice(1).apply("Greater", ordered.slice(0, -1)).cast("f8")
    is_empty = ordered.slice(-1).apply("Equal", MISSING).cast("f8")
    return ordered, codes.graph.concat([is_empty, is_new])


def _read_numbers(encoder: NumericEncoder, cells: Tensor, kind: InputKind) -> Tensor:
    if kind == "ids" and encoder.measure == "number":
        return _parse_ids(cells)
    if kind == "numbers" and encoder.measure == "number":
        return cells
    if kind == "numbers":  # Unix times
        is_missing = cells.apply("IsNaN")
        micros = is_missing.where(0.0, cells) * (1e6 / TICKS_PER_SECOND[encoder.source])
        micros = micros.apply("Max", -MAX_MICROS).apply("Min", MAX_MICROS).apply("Round").cast("i8")
    elif kind == "dates":
        is_missing = cells.apply("Equal", NO_DATE)
        micros = is_missing.where(0, cells)
    else:
        raise _make_unsupported_error(encoder)
    match encoder.measure:
        case "number" | "time":
            numbers = micros.cast("f8") / 1e6
        case "hour":
            numbers = micros // _MICROS_PER_HOUR % 24
        case "weekday":
            numbers = (micros // _MICROS_PER_DAY + 3) % 7 + 1
        case "month":
            numbers = _to_month(micros // _MICROS_PER_DAY)
        case _:
            raise _make_unsupported_error(encoder)
    return is_missing.where(np.nan, numbers.cast("f8"))


def _parse_ids(texts: Tensor) -> Tensor:
    """As `ids_as_numbers`. Only numbers reach the cast, which fails on other text."""
    numbers = texts.apply("RegexFullMatch", pattern=NUMERIC_ID).where(texts, "NaN").cast("f8")
    for number, word in enumerate(BOOLEAN_IDS):
        spellings = "".join(f"[{letter}{letter.upper()}]" for letter in word)
        numbers = texts.apply("RegexFullMatch", pattern=spellings).where(float(number), numbers)
    return numbers


def _to_month(days: Tensor) -> Tensor:
    """Howard Hinnant's `civil_from_days`: years start in March, and come in eras of 400."""
    day = (days + 719_468) % 146_097
    year = (day - day / 1460 + day / 36_524 - day / 146_096) / 365
    day_of_year = day - (year * 365 + year / 4 - year / 100)
    return ((day_of_year * 5 + 2) / 153 + 2) % 12 + 1


# Ids as text, by the rules of `encoding/ids.py` on when two texts are the same id


def _build_range_pattern(limit: int) -> str:
    """Build a regular expression for the whole numbers from 1 to `limit`, which has 19 digits."""
    digits = str(limit)
    # Each of these matches the numbers that first fall below the limit at one digit.
    smaller = [
        f"{digits[:place]}[{int(place == 0)}-{int(digit) - 1}][0-9]{{{len(digits) - place - 1}}}"
        for place, digit in enumerate(digits)
        if digit != "0"
    ]
    return f"(?:[1-9][0-9]{{0,17}}|{'|'.join(smaller)}|{digits})"


_INT64_PATTERN = f"(?:0|{_build_range_pattern(2**63 - 1)}|-{_build_range_pattern(2**63)})"


def _look_up_ids(vocabulary: Vocabulary, texts: Tensor) -> Tensor:
    """Return the code of each of `texts`, which are (N, length)."""
    keys, ids = to_keys(vocabulary.ids)[0], vocabulary.ids.cast(pa.large_string())
    matches = pc.match_substring_regex(ids, rf"^(?:{_INT64_PATTERN}(?:\.0+)?|(?i:true|false))$")
    is_integer = pc.and_(matches, pc.string_is_ascii(ids)).to_numpy(zero_copy_only=False)
    canonical = pc.if_else(is_integer, pa.array(keys).cast(ids.type), ids).to_pylist()
    codes, aliases = FIRST_ID + np.arange(len(ids)), {"": MISSING}
    for key, word in enumerate(BOOLEAN_IDS):
        for code in codes[is_integer & (keys == key)]:
            all_cases = itertools.product(*zip(word, word.upper(), strict=True))
            aliases |= dict.fromkeys(map("".join, all_cases), code)
    if is_integer.any():
        texts = _strip_decimal_zeros(texts)
    known_texts = np.array([*canonical, *aliases], object)
    return texts.look_up(known_texts, np.append(codes, list(aliases.values())), RARE)


def _strip_decimal_zeros(texts: Tensor) -> Tensor:
    """Turn "7.00" into "7"."""
    has_zeros = texts.apply("RegexFullMatch", pattern=rf"{_INT64_PATTERN}\.0+")
    dotted = texts.apply("StringConcat", ".")  # so that even the empty text has a first piece
    pieces, _ = texts.graph.add_multi_node("StringSplit", 2, dotted, delimiter=".", maxsplit=1)
    stems = pieces.apply("Slice", [0], [1], [2]).apply("Reshape", texts.apply("Shape"), allowzero=1)
    return has_zeros.where(stems, texts)


# Matrices, and libsvm and libffm rows


def encode_dense(graph: Graph, encoder: Encoder) -> Tensor:
    """Add the input `X`, and return it centred and scaled."""
    matrix = graph.add_input("X", np.float64, ["rows", encoder.n_features], "Finite numbers.")
    return (matrix - encoder.centres) * encoder.multipliers


def encode_lists(
    graph: Graph, encoder: Encoder, with_fields: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Add the inputs for lists of entries, and return their features, values and fields.

    The fields are None where the features imply them.
    """
    shape = ["rows", "length"]
    # One more entry of padding, so that no list is empty.
    keys = graph.add_input("indices", np.int64, shape, "Padded with -1.").pad(0, 1, -1)
    values = graph.add_input("values", np.float64, shape, "Finite numbers.").pad(0, 1, 0.0)
    is_padding, fields = keys.apply("Less", 0), None
    values = is_padding.where(0.0, values)
    if with_fields:
        fields = graph.add_input("fields", np.int64, shape, "As in a libffm file.").pad(0, 1, 0)
    match encoder:
        case SparseEncoder() if encoder.hash_size:
            raise ValueError("ONNX has no operator that hashes 'indices': fit without hash_size")
        case ImportedEncoder():
            keys, values = _normalise(encoder.normalization, keys, values)
            if fields:
                fields = fields.apply("Min", len(encoder.field_names) - 1).apply("Max", 0)
            return *_mask_unknown(encoder, _look_up_keys(encoder, keys), values), fields
        case SparseEncoder():
            if fields:
                keys = is_padding.where(keys, keys + fields * 2**INDEX_BITS)
            keys = _look_up_keys(encoder, keys)
    features, values = _mask_unknown(encoder, keys, values)
    features, values = _sum_duplicates(*_subtract_centres(encoder, features, values))
    return features, values * graph.add_node("Gather", encoder.multipliers, features), None


def _normalise(normalization: str, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Divide each row by its norm, as `ImportedEncoder` does."""
    if normalization == "none":
        return keys, values
    squares = (values * values).sum(1, keepdims=True)
    norms = squares.apply("Greater", 0.0).where(squares, 1.0).apply("Sqrt")
    values /= norms
    if normalization == "unit":
        return keys, values
    twins = keys.apply("Less", 0).where(keys, keys + LINEAR_TWIN)
    return keys.graph.concat([keys, twins]), keys.graph.concat([values / norms, values])


def _look_up_keys(encoder: SparseEncoder, keys: Tensor) -> Tensor:
    if encoder.keys[-1] == encoder.n_features - 1:  # each key is its own feature
        return keys
    return keys.look_up(encoder.keys, np.arange(encoder.n_features), -1)


def _mask_unknown(encoder: Encoder, features: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Turn each entry whose feature is out of range into feature 0 with the value 0."""
    is_known = features.apply("GreaterOrEqual", 0)
    is_known = is_known.apply("And", features.apply("Less", encoder.n_features))
    return is_known.where(features, 0), is_known.where(values, 0.0)


def _subtract_centres(encoder: Encoder, features: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Append an entry for each centred column, whose value is minus its centre."""
    if len(centred := encoder.centred) == 0:
        return features, values
    graph, zeros = features.graph, features.slice(0, 1) * 0
    shifts = zeros.cast("f8") - encoder.centres[centred]
    return graph.concat([features, zeros + centred]), graph.concat([values, shifts])


def _sum_duplicates(features: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Add up the entries of each feature in a row."""
    ordered, positions = features.sort()
    is_new = ordered.slice(1).apply("Greater", ordered.slice(0, -1)).cast("i8").pad(1, 0, 0)
    targets, zeros = is_new.apply("CumSum", 1), features * 0
    values = values.apply("GatherElements", positions, axis=1)
    return (
        zeros.apply("ScatterElements", targets, ordered, axis=1, reduction="max"),
        zeros.cast("f8").apply("ScatterElements", targets, values, axis=1, reduction="add"),
    )
