"""From a table's columns to blocks of entries: the encoder's parts, as operators."""

from collections.abc import Iterator

import numpy as np

from fieldwise.encoding.column_encoders import (
    FIRST_ID,
    MISSING,
    BinEncoder,
    ColumnEncoder,
    HashEncoder,
    ScaleEncoder,
    Vocabulary,
)
from fieldwise.encoding.side_tables import JoinedEncoder, SideTable
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.encoding.tables import format_names
from fieldwise.exporting.blocks import Block, Listed, Stored
from fieldwise.exporting.graph import Graph, Value
from fieldwise.exporting.ids import vocabulary_codes
from fieldwise.exporting.inputs import NO_DATE, Input, table_inputs

_HOUR = 3_600_000_000
_FORMS = {
    "ids": (object, "Ids as text; the empty text is a missing one."),
    "lists": (object, "Lists of ids as text, padded with the empty text."),
    "numbers": (np.float64, "Numbers; NaN is a missing one."),
    "dates": (np.int64, "Microseconds since 1970 in UTC; the lowest int64 is a missing date."),
}


def table_blocks(graph: Graph, encoder: TableEncoder) -> Iterator[Block]:
    """One for each part, in order. `graph.subject` follows them."""
    if hashed := [
        part.column for part in encoder.inputs.column_encoders if isinstance(part, HashEncoder)
    ]:
        raise ValueError(
            f"ONNX has no operator that hashes the ids of {format_names(hashed)}: fit without hash_size"
        )
    inputs, columns = table_inputs(encoder), {}
    for column, (name, kind) in inputs.items():
        dtype, meaning = _FORMS[kind]
        shape = ["rows", f"length of {name}"] if kind == "lists" else ["rows"]
        cells = graph.input(name, dtype, shape, meaning)
        columns[column] = cells if kind == "lists" else cells.with_axes(1)
    places = zip(
        encoder.offsets.tolist(),
        encoder.offsets[1:].tolist(),
        encoder.column_encoder_fields.tolist(),
        strict=False,
    )
    for part in encoder.inputs.column_encoders:
        graph.subject = f"the column {part.column!r}"
        start, stop, field = next(places)
        entries = _entries(part, columns[part.column], inputs[part.column])
        yield Listed(slice(start, stop), field, *entries)
    for side in encoder.sides if isinstance(encoder, JoinedEncoder) else []:
        graph.subject = f"the side table of {side.key!r}"
        codes = vocabulary_codes(side.ids, columns[side.key])
        rows = (codes - (FIRST_ID - 1)).then("Max", 0)
        yield from _side_blocks(side, rows, [next(places) for _ in side.encoder.column_encoders])


def _side_blocks(
    side: SideTable, rows: Value, places: list[tuple[int, int, int]]
) -> Iterator[Block]:
    matrix, first = side.rows.to_matrix(side.encoder.n_features), places[0][0]
    for start, stop, field in places:
        own = matrix[:, start - first : stop - first]
        if (np.diff(own.indptr) != 1).any():
            yield Stored(slice(start, stop), field, own, rows)
            continue
        codes = rows.graph.node("Gather", own.indices.astype(np.int32), rows).cast("i8")
        is_ones = (own.data == 1).all()
        values = None if is_ones else rows.graph.node("Gather", own.data, rows).cast("f8")
        yield Listed(slice(start, stop), field, codes, values)


def _entries(part: ColumnEncoder, cells: Value, source: Input) -> tuple[Value, Value | None]:
    """Codes and values, from cells (N, length)."""
    if isinstance(part, Vocabulary):
        codes = vocabulary_codes(part, cells)
        return _as_set(codes) if part.is_list else (codes, None)
    if not isinstance(part, BinEncoder | ScaleEncoder):
        raise NotImplementedError(
            f"column {part.column!r} is read in a way that cannot be exported"
        )
    numbers = _numbers(part, cells, source)
    is_missing = numbers.then("IsNaN")
    if isinstance(part, ScaleEncoder):
        held = numbers.then("Max", float(part.low)).then("Min", float(part.high))
        values = ((held - float(part.centre)) / float(part.scale)).cast("f4").cast("f8")
        return is_missing.choose(MISSING, 1), is_missing.choose(1.0, values)
    edges = np.append(-np.inf, part.edges)  # NaN is at or above none
    return numbers.then("GreaterOrEqual", edges).cast("i8").sum(1, keep=True), None


def _as_set(codes: Value) -> tuple[Value, Value]:
    """Each code counts once, and the missing one only if it is alone."""
    ordered = codes.padded(1, 0, MISSING).sorted()[0]
    is_new = ordered.cut(1).then("Greater", ordered.cut(0, -1)).cast("f8")
    is_empty = ordered.cut(-1).then("Equal", MISSING).cast("f8")
    return ordered, codes.graph.joined([is_empty, is_new])


def _numbers(part: BinEncoder | ScaleEncoder, cells: Value, source: Input) -> Value:
    if source.kind == "numbers":
        return cells
    if source.kind == "ids" and part.reading == "number":
        return cells.then("Equal", "").choose("NaN", cells).cast("f8")
    if source.kind != "dates" or part.reading not in ("number", "time", "month", "weekday", "hour"):
        raise NotImplementedError(
            f"column {part.column!r} is read in a way that cannot be exported"
        )
    is_missing = cells.then("Equal", NO_DATE)
    micros = is_missing.choose(0, cells)
    if part.reading in ("number", "time"):
        numbers = micros.cast("f8") / 1e6
    elif part.reading == "hour":
        numbers = micros // _HOUR % 24
    elif part.reading == "weekday":
        numbers = (micros // (24 * _HOUR) + 3) % 7 + 1
    else:
        numbers = _month(micros // (24 * _HOUR))
    return is_missing.choose(np.nan, numbers.cast("f8"))


def _month(days: Value) -> Value:
    """By years that start in March, in eras of 400: Howard Hinnant's `civil_from_days`."""
    day = (days + 719_468) % 146_097
    year = (day - day / 1460 + day / 36_524 - day / 146_096) / 365
    day_of_year = day - (year * 365 + year / 4 - year / 100)
    return ((day_of_year * 5 + 2) / 153 + 2) % 12 + 1
